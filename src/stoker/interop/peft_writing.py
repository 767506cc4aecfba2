"""A LoRA as a folder that peft loads."""

from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

import torch
from torch import Tensor

from stoker.checkpoint.bundle import Bundle, write_tensors
from stoker.checkpoint.folder import staged
from stoker.checkpoint.hf_records import write_json
from stoker.interop import huggingface
from stoker.interop.families import to_config
from stoker.interop.peft_config import ADAPTER_CONFIG
from stoker.interop.peft_reading import ADAPTER_WEIGHTS, INCLUDED_BASE, ORIGIN, PREFIX, TOKEN_ROWS_KEY
from stoker.interop.weights import their_names, ungrouped
from stoker.messages import log
from stoker.model import ModelSpec, frozen_table
from stoker.model.adapters.merging import Merged
from stoker.model.adapters.settings import TARGETS
from stoker.model.parameters import TOKEN_ROWS


def write_folder(bundle: Bundle, out: Path, base_is_there: bool) -> None:
    """Unless transformers will find the base under the name of the bundle's origin, the folder gets a copy of it."""
    adapter, base = bundle.spec.adapter, Merged(bundle.spec, bundle.weights, base_only=True)
    gpt2, modules = to_config(base.spec)["model_type"] == "gpt2", list(_modules(bundle))
    wider = {module.split(".", 3)[3]: len(a) for module, a, _ in modules if len(a) != adapter.rank}
    origin = bundle.origin if base_is_there else None
    name = origin.name if origin else str(out.resolve() / INCLUDED_BASE)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": name,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "target_modules": target_modules(bundle.spec),
        "rank_pattern": wider,
        "alpha_pattern": {target: adapter.scale * rank for target, rank in wider.items()},
        "fan_in_fan_out": gpt2,
        "inference_mode": True,
    }
    factors = {f"{PREFIX}{module}.lora_A.weight": a for module, a, _ in modules}
    factors |= {f"{PREFIX}{module}.lora_B.weight": b for module, _, b in modules}
    if adapter.tokens:
        rows = _token_rows(bundle)
        config["trainable_token_indices"] = {module.rpartition(".")[2]: list(adapter.tokens) for module in rows}
        factors |= {f"{PREFIX}{module}.{TOKEN_ROWS_KEY}": each for module, each in rows.items()}
    with staged(out) as scratch:
        write_tensors(scratch / ADAPTER_WEIGHTS, factors)
        write_json(scratch / ADAPTER_CONFIG, config)
        huggingface.write_tokenizer_files(bundle, scratch)
        if origin:
            write_json(scratch / ORIGIN, {"fingerprint": origin.fingerprint})
        else:
            included = Bundle(base.spec, base, bundle.tokenizer, sampling=bundle.sampling)
            huggingface.write_folder(included, scratch / INCLUDED_BASE)
    if not origin:
        log.info("transformers would not find the adapter's base as it was trained on, so it is in %s.", name)
    elif adapter.packing:
        log.info("The adapter was trained on %s in 4 bits. --format hf merges it with exactly those weights.", name)


def _token_rows(bundle: Bundle) -> dict[str, Tensor]:
    """By their module in transformers. peft stores the rows themselves, and gives a tied head the embedding's."""
    merged, tokens = Merged(bundle.spec, bundle.weights), list(bundle.spec.adapter.tokens or ())
    tables = [name for name in TOKEN_ROWS if name in merged]
    return {their_names(name, bundle.spec)[0].removesuffix(".weight"): merged[name][tokens] for name in tables}


def target_modules(spec: ModelSpec) -> list[str]:
    """The names in peft of what a LoRA adapts."""
    table, modules = frozen_table(spec), []
    for matrix, targets in TARGETS.items():
        name = f"blocks.0.{matrix}.weight"
        theirs = [key.split(".", 3)[3].removesuffix(".weight") for key in their_names(name, spec)]
        pairs = zip(targets[-len(table[name].segments) :], cycle(theirs), strict=False)
        modules += [module for target, module in pairs if target in spec.adapter.targets]
    return list(dict.fromkeys(modules))


def _modules(bundle: Bundle) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each adapted module's name in transformers, its A and its B."""
    spec, merged = bundle.spec, Merged(bundle.spec, bundle.weights)
    for name, info in frozen_table(spec).items():
        if info.role != "matrix" or not (weight := merged.frozen(name)).spans:
            continue
        modules = [key.removesuffix(".weight") for key in their_names(name, spec)]
        if len(modules) == len(info.segments):
            by_start = {sum(info.segments[:index]): module for index, module in enumerate(modules)}
            yield from ((by_start[rows.start], a, b) for rows, a, b in weight.updates())
        else:  # GPT-2 has one module for Q, K and V, so their updates become one of a higher rank
            wide = torch.zeros(info.shape[0], len(weight.spans), spec.adapter.rank)
            for index, (rows, _, b) in enumerate(weight.updates()):
                wide[rows, index] = b
            yield modules[0], torch.cat([a for _, a, _ in weight.updates()]), ungrouped(wide.flatten(1), spec)
