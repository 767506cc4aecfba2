"""LoRA adapters in peft's format: its adapter_config.json, reading one onto its base, and writing one.

Stoker's LoRA has one rank and one scale, in every layer. Zeros stand in where peft's has less, and B takes up any
other scale. What peft's has outside the blocks' matrices, such as a trained head, goes into the base.
"""

import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError
from torch import Tensor

from stoker.checkpoint.atomic import staged
from stoker.checkpoint.bundle import Bundle, Origin, write_tensors
from stoker.errors import StokerError
from stoker.interop import huggingface
from stoker.interop.families import Family, choose_family, family_named
from stoker.interop.shards import opened
from stoker.messages import log
from stoker.model import AdapterSettings, ModelSpec, ParameterInfo, layer_of, parameter_table
from stoker.model.adapters.merging import Merged, fingerprint
from stoker.model.parameters import TOKEN_ROWS
from stoker.tokenizer import Tokenizer
from stoker.tokenizer.huggingface import (
    SETTINGS,
    read_json,
    read_model_tokenizer,
    read_template,
    vocabulary_files,
    write_json,
)

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ORIGIN, INCLUDED_BASE = "stoker_base.json", "base"
_PREFIX = "base_model.model."  # of every tensor's name
_TOKEN_ROWS_KEY = "token_adapter.trainable_tokens_delta"  # despite the name, the rows take the place of the base's
_MERGE_IT = "Save it as a whole model with peft's merge_and_unload(), and give that."
_EMBEDDING, _HEAD = "embedding.weight", "head.weight"

# The tensors show what these did, or they mattered only in training. Any other switch is a variant, such as DoRA.
_HARMLESS = {
    "auto_mapping",
    "ensure_weight_tying",
    "fan_in_fan_out",
    "inference_mode",
    "init_lora_weights",
    "layers_pattern",
    "merge_weights",
    "runtime_config",
    "eva_config",
    "corda_config",
    "loftq_config",
}
_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")  # the other initialisations change its weights

_Positive = Annotated[float, Field(gt=0, strict=True, allow_inf_nan=False)]
_Modules = list[str] | re.Pattern[str]  # the ends of their names, or a pattern for the whole
_Factors = tuple[Tensor, Tensor]  # A and B


class LoraConfig(BaseModel):
    """Which modules a LoRA adapts, and with what rank and scale. The names and the defaults are peft's."""

    base_model_name_or_path: str = ""
    revision: str | None = None  # of the base
    r: _Positive = 8
    lora_alpha: _Positive = 8
    use_rslora: bool = False
    rank_pattern: dict[re.Pattern[str], _Positive] = {}
    alpha_pattern: dict[re.Pattern[str], _Positive] = {}
    target_modules: _Modules | None = None
    exclude_modules: _Modules = []
    modules_to_save: list[str] = []
    layers_to_transform: list[int] | int = []
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] = []  # a list is the embedding's

    def tokens_of(self, module: str) -> list[int]:
        """The tokens whose rows the adapter replaces in an embedding or a head."""
        indices = self.trainable_token_indices
        if isinstance(indices, list):
            return indices
        return next((tokens for end, tokens in indices.items() if _among([end], module)), [])

    def rank(self, module: str) -> float:
        return _first_match(self.rank_pattern, module, self.r)

    def scale(self, module: str = "") -> float:
        alpha = _first_match(self.alpha_pattern, module, self.lora_alpha)
        rank = self.rank(module)
        return float(alpha / (rank**0.5 if self.use_rslora else rank))

    def adapts(self, module: str, layer: int | None) -> bool | None:
        """Whether it adapts a block's matrix, or None if the file leaves that to peft's own lists."""
        targets, layers = self.target_modules, self.layers_to_transform
        if _among(self.exclude_modules, module) or any(f".{saved}." in f".{module}." for saved in self.modules_to_save):
            return False
        if targets is None or targets == re.compile("all-linear"):
            return None
        if isinstance(targets, list) and module not in targets and layers != []:
            return _among(targets, module) and layer in ([layers] if isinstance(layers, int) else layers)
        return _among(targets, module)


def _among(modules: _Modules, module: str) -> bool:
    if isinstance(modules, list):
        return any(f".{module}".endswith(f".{end}") for end in modules)
    return bool(modules.fullmatch(module))


def _first_match(patterns: dict[re.Pattern[str], float], module: str, default: float) -> float:
    starts = [0, *(dot.end() for dot in re.finditer(r"\.", module))] if module else []
    return next((value for key, value in patterns.items() if any(key.fullmatch(module, at) for at in starts)), default)


def read_config(folder: Path, name: str) -> LoraConfig:
    file = folder / ADAPTER_CONFIG
    record: dict[str, Any] = {key: value for key, value in read_json(file).items() if value is not None}
    if record.get("peft_type") != "LORA" or record.get("task_type", "CAUSAL_LM") != "CAUSAL_LM":
        what = f"the type {record.get('peft_type')}, for the task {record.get('task_type')}"
        raise StokerError(f"{name} is an adapter of {what}. Of peft's, Stoker loads LORA for CAUSAL_LM.")
    switches = [key for key, value in record.items() if value and isinstance(value, bool | list | dict)]
    variants = [key for key in switches if key not in _HARMLESS and key not in LoraConfig.model_fields]
    if record.get("init_lora_weights") not in _KEEP_THE_BASE:
        variants.append("init_lora_weights")
    if variants:
        what = f"{variants[0]}={record[variants[0]]}"
        raise StokerError(f"{name} is a LoRA with {what}, which Stoker's does not compute. {_MERGE_IT}")
    try:
        config = LoraConfig.model_validate(record)
    except ValidationError as error:
        fault = error.errors()[-1]
        key = str(fault["loc"][0])
        raise StokerError(f"{file} has {key}={record[key]!r}. {fault['msg']}.") from None
    if not config.base_model_name_or_path:
        raise StokerError(f"{name} is an adapter that names no base. Set base_model_name_or_path in {file}.")
    return config


class _AdapterFile:
    """The adapter's file, from which each tensor is taken once."""

    def __init__(self, folder: Path, name: str, config: LoraConfig, base_name: str) -> None:
        self._config, self._name, self._base_name, self._file = config, name, base_name, folder / ADAPTER_CONFIG
        if not (folder / ADAPTER_WEIGHTS).is_file():
            raise StokerError(f"{name} has no {ADAPTER_WEIGHTS}. Stoker reads weights only as safetensors.")
        with opened(folder / ADAPTER_WEIGHTS) as stored:
            used = (key for key in stored.keys() if ".original_module." not in key)  # noqa: SIM118
            wrapper = re.compile(r"\.((token_adapter\.)?base_layer|modules_to_save)\.")
            keys = {key: wrapper.sub(".", key.removeprefix(_PREFIX)) for key in used}
            self.unused = {short: stored.get_tensor(key).float() for key, short in keys.items()}
        self.wrapped = {short for key, short in keys.items() if ".base_layer." in key}  # the base's own, and no copies
        if not self.unused:
            raise StokerError(f"{folder / ADAPTER_WEIGHTS} holds no tensors.")

    def another_base(self, how: str) -> StokerError:
        return StokerError(
            f"{self._name} is an adapter for another base than {self._base_name}: {how}. "
            f"Its base is named by base_model_name_or_path in {self._file}."
        )

    def in_block(self, module: str, layer: int | None, shape: tuple[int, ...]) -> _Factors | None:
        update, listed = self.update(module, shape), self._config.adapts(module, layer)
        if listed and not update:
            raise self.another_base(f"it has no update for the base's {module}, which is among its target_modules")
        if update and listed is False:
            raise StokerError(f"{self._name} has an update for {module}, which {self._file} leaves out of its targets.")
        return update

    def update(self, module: str, shape: tuple[int, ...], key: str = "lora_{}.weight") -> _Factors | None:
        """A, and B times its scale, if the module of this shape, (outputs, inputs), has them."""
        a, b = (self.unused.pop(f"{module}.{key.format(side)}", None) for side in "AB")
        if a is None and b is None:
            return None
        if a is None or b is None or a.dim() != 2 or b.shape[1:] != a.shape[:1] or not len(a):
            raise StokerError(f"In {self._name}, the two factors of {module} are incomplete or do not fit each other.")
        if (len(b), a.shape[1]) != shape:
            raise self.another_base(f"it has {module} as {(len(b), a.shape[1])}, and the base has it as {shape}")
        if len(a) != (rank := self._config.rank(module)):
            raise StokerError(f"In {self._name}, {module} has the rank {len(a)}, and {self._file} says {rank:g}.")
        return a, b * self._config.scale(module)

    def with_token_rows(self, module: str, table: Tensor) -> Tensor:
        """`table`, with the rows that the adapter has for `module`."""
        rows, tokens = self.unused.pop(f"{module}.{_TOKEN_ROWS_KEY}"), self._config.tokens_of(module)
        if not tokens or rows.shape != (len(tokens), table.shape[1]) or max(tokens) >= len(table):
            raise self.another_base(f"its rows of {module} do not fit the base and its trainable_token_indices")
        return table.index_copy(0, torch.tensor(tokens), rows)

    def require_all_used(self) -> None:
        if key := next(iter(self.unused), None):
            if ".lora_" in key:
                raise self.another_base(f"the base has no {key.partition('.lora_')[0]}")
            raise StokerError(f"{self._name} replaces {key}, where Stoker takes only a low-rank update. {_MERGE_IT}")


def _family_of(base: Bundle) -> Family:
    """peft names the modules of the class that the base was saved as."""
    return family_named(base.family) if base.family else choose_family(base.spec)


def read_folder(folder: Path, name: str, config: LoraConfig, base: Bundle, base_name: str) -> Bundle:
    """The adapter in `folder`, on its base."""
    try:
        base.spec.adapted(AdapterSettings(kind="lora"))
    except ValueError as refusal:
        raise StokerError(f"{name} is a LoRA, and its base {base_name} cannot take one: {refusal}") from None
    family, file = _family_of(base), _AdapterFile(folder, name, config, base_name)
    origin = Origin(base_name, fingerprint(base.spec, base.weights))
    if read_json(folder / ORIGIN, optional=True).get("fingerprint", origin.fingerprint) != origin.fingerprint:
        raise file.another_base(f"its weights differ. To use the two together anyway, delete {folder / ORIGIN}")

    updates = dict(_read_updates(family, base.spec, file))
    replaced = _read_replaced(family, base, file)
    spec, changed = _update_tables(family, base, file, replaced)
    file.require_all_used()
    is_same_base = not changed
    if updates:
        rank = max(len(a) for a, _ in updates.values())
        targets = {target for _, target in updates}
        try:
            adapter = AdapterSettings.parse({"kind": "lora", "rank": rank, "targets": sorted(targets)})
        except StokerError as error:
            raise StokerError(f"{name} cannot be loaded. {error}") from None
        spec = spec.adapted(adapter.model_copy(update={"alpha": float(f"{config.scale() * rank:.12g}")}))
        changed |= _stacked_factors(spec, updates)

    tokenizer = _read_tokenizer(folder, name, base.tokenizer, family, spec.vocab_size)
    if tokenizer.vocab_size > spec.vocab_size:
        raise file.another_base("its embedding has too few rows for the base's tokens")
    return replace(
        base,
        spec=spec,
        weights=ChainMap(changed, base.weights),  # type: ignore[arg-type]
        tokenizer=tokenizer,
        origin=origin if is_same_base else None,
        sampling=huggingface.read_sampling(folder) or base.sampling,
    )


def _read_tokenizer(folder: Path, name: str, base: Tokenizer, family: Family, vocab_size: int) -> Tokenizer:
    """Training may have added tokens or a chat template to the base's."""
    if vocabulary_files(folder):
        ends = [base.end_id, *sorted(base.stop_ids)]
        config = {"model_type": family.name, "bos_token_id": base.begin_id, "eos_token_id": ends}
        return read_model_tokenizer(folder, name, config, vocab_size)
    if template := read_template(folder, read_json(folder / SETTINGS, optional=True)):
        return base.changed(chat_template=template)
    return base


_Segment = tuple[str, str]  # a block's matrix, and one of its targets


def _matrices(spec: ModelSpec) -> Iterator[tuple[str, ParameterInfo, dict[str, slice]]]:
    """Each matrix that a LoRA may adapt: its name, its entry in the table, and the rows of each of its targets."""
    for name, info in parameter_table(spec).items():
        if info.lora_targets:
            segments = zip(info.lora_targets, info.segments, accumulate(info.segments), strict=True)
            yield name, info, {target: slice(stop - size, stop) for target, size, stop in segments}


def _modules(family: Family, name: str, spec: ModelSpec, rows: Mapping[str, slice]) -> dict[str, list[str]]:
    """The family's modules for a matrix, and the targets in each. A fused module has them all."""
    modules = family.module_names(name, spec)
    if len(modules) == 1:
        return {modules[0]: list(rows)}
    return {module: [target] for module, target in zip(modules, rows, strict=True)}


def _read_updates(family: Family, spec: ModelSpec, file: _AdapterFile) -> Iterator[tuple[_Segment, _Factors]]:
    """The targets of a fused module share their A."""
    for name, info, rows in _matrices(spec):
        for module, targets in _modules(family, name, spec, rows).items():
            start, stop = rows[targets[0]].start, rows[targets[-1]].stop
            if update := file.in_block(module, layer_of(name), (stop - start, info.shape[1])):
                a, b = update
                b = family.import_weight(name, F.pad(b, (0, 0, start, info.shape[0] - stop)), spec)
                for target in targets:
                    yield (name, target), (a, b[rows[target]])


def _stacked_factors(spec: ModelSpec, updates: Mapping[_Segment, _Factors]) -> dict[str, Tensor]:
    """Stoker's `lora_a` and `lora_b`, in which a matrix's targets lie one above another, each at the full rank."""
    adapter, factors = spec.adapter, {}
    for name, info, rows in _matrices(spec):
        a_parts, b_parts = [], []
        for target, span in rows.items():
            if target in adapter.targets:
                no_update = torch.zeros(0, info.shape[1]), torch.zeros(span.stop - span.start, 0)
                a, b = updates.get((name, target), no_update)
                missing = adapter.rank - len(a)
                a_parts.append(F.pad(a, (0, 0, 0, missing)))
                b_parts.append(F.pad(b, (0, missing)) / adapter.scale)
        if a_parts:
            module = name.removesuffix(".weight")
            factors[f"{module}.lora_a"], factors[f"{module}.lora_b"] = torch.cat(a_parts), torch.cat(b_parts)
    return factors


def _untied_table(spec: ModelSpec) -> dict[str, ParameterInfo]:
    return parameter_table(spec.model_copy(update={"tied_head": False}))


def _read_replaced(family: Family, base: Bundle, file: _AdapterFile) -> dict[str, Tensor]:
    """The embeddings, the head, the norms and the biases that the adapter has whole."""
    spec, replaced = base.spec, {}
    if spec.tied_head:  # the base's own tensor is saved once for the two
        (embedding,), (head,) = family.tensor_names(_EMBEDDING, spec), family.tensor_names(_HEAD, spec)
        for key, other in ((embedding, head), (head, embedding)):
            if key in file.wrapped:
                file.unused.setdefault(other, file.unused[key])
    for name, info in _untied_table(spec).items():
        keys = family.tensor_names(name, spec)
        if info.role == "matrix" or not any(key in file.unused for key in keys):
            continue
        if name in (_EMBEDDING, _HEAD):  # which may have grown
            replaced[name] = file.unused.pop(keys[0])
            if replaced[name].shape[1:] != info.shape[1:]:
                raise file.another_base(f"{keys[0]} has another shape")
            continue
        parts = []
        for key, own in family.split(name, info, base.weights[name].float(), spec).items():
            parts.append(file.unused.pop(key, own))  # it may replace only some segments
            if parts[-1].shape != own.shape:
                raise file.another_base(f"{key} has another shape")
        replaced[name] = family.join(name, info, parts, spec)
    return replaced


def _update_tables(
    family: Family, base: Bundle, file: _AdapterFile, replaced: Mapping[str, Tensor]
) -> tuple[ModelSpec, dict[str, Tensor]]:
    """Apply the trained rows and low-rank updates of the embeddings and the head.

    Returns the spec that the result needs, and all the weights that differ from the base's.
    """
    spec, changed = base.spec, dict(replaced)

    def current(name: str) -> Tensor:
        if name in changed:
            return changed[name]
        return base.weights[_EMBEDDING if name == _HEAD and spec.tied_head else name].float()

    def is_tied() -> bool:
        return spec.tied_head and torch.equal(current(_EMBEDDING), current(_HEAD))

    (embedding_module,), (head_module,) = family.module_names(_EMBEDDING, spec), family.module_names(_HEAD, spec)
    if f"{embedding_module}.{_TOKEN_ROWS_KEY}" in file.unused:
        was_tied = is_tied()
        changed[_EMBEDDING] = file.with_token_rows(embedding_module, current(_EMBEDDING))
        if was_tied:
            changed[_HEAD] = changed[_EMBEDDING]
    if f"{head_module}.{_TOKEN_ROWS_KEY}" in file.unused:
        changed[_HEAD] = file.with_token_rows(head_module, current(_HEAD))

    for name, info in _untied_table(spec).items():
        if info.role not in ("embedding", "head"):
            continue
        (module,) = family.module_names(name, spec)
        if not any(key.startswith(f"{module}.lora_") for key in file.unused):
            continue
        table = current(name)
        if info.role == "head":
            if update := file.update(module, tuple(table.shape)):
                changed[name] = table + update[1] @ update[0]
        elif update := file.update(module, tuple(table.T.shape), "lora_embedding_{}"):
            changed[name] = (table + (update[1] @ update[0]).T).contiguous()

    if _EMBEDDING in changed or _HEAD in changed:
        head, tied = current(_HEAD), is_tied()
        if current(_EMBEDDING).shape != head.shape:
            raise file.another_base("their vocabularies have different sizes")
        spec = spec.model_copy(update={"vocab_size": len(head), "tied_head": tied})
        if tied:
            changed.pop(_HEAD, None)
        else:
            changed[_HEAD] = head
    return spec, changed


def write_folder(bundle: Bundle, out: Path, published_base: Bundle | None) -> None:
    """`published_base` is what transformers will find under the name of the bundle's origin.

    Without one, the folder gets a copy of the base.
    """
    spec, adapter = bundle.spec, bundle.spec.adapter
    weights = Merged(spec, bundle.weights, base_only=True)
    base = Bundle(weights.spec, weights, bundle.tokenizer, sampling=bundle.sampling)
    family = _family_of(published_base) if published_base else choose_family(base.spec, base.tokenizer)
    origin = bundle.origin if published_base else None
    base_name = origin.name if origin else str(out.resolve() / INCLUDED_BASE)

    tensors, ranks = {}, {}
    for module, (a, b) in _exported_factors(family, bundle):
        tensors[f"{_PREFIX}{module}.lora_A.weight"] = a
        tensors[f"{_PREFIX}{module}.lora_B.weight"] = b
        if len(a) != adapter.rank:
            ranks[_within_block(module)] = len(a)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "target_modules": target_modules(family, spec),
        "rank_pattern": ranks,
        "alpha_pattern": {module: adapter.scale * rank for module, rank in ranks.items()},
        "fan_in_fan_out": family.conv1d,
        "inference_mode": True,
    }
    if adapter.tokens:  # peft stores the rows themselves, and gives a tied head the embedding's
        merged, tokens = Merged(spec, bundle.weights), list(adapter.tokens)
        rows = {family.module_names(name, spec)[0]: merged[name][tokens] for name in TOKEN_ROWS if name in merged}
        config["trainable_token_indices"] = {module.rpartition(".")[2]: tokens for module in rows}
        tensors |= {f"{_PREFIX}{module}.{_TOKEN_ROWS_KEY}": each for module, each in rows.items()}

    with staged(out) as scratch:
        write_tensors(scratch / ADAPTER_WEIGHTS, tensors)
        write_json(scratch / ADAPTER_CONFIG, config)
        huggingface.write_tokenizer_files(bundle, scratch)
        if origin:
            write_json(scratch / ORIGIN, {"fingerprint": origin.fingerprint})
        else:
            huggingface.write_folder(base, scratch / INCLUDED_BASE)
    if not origin:
        log.info("transformers would not find the adapter's base as it was trained on, so it is in %s.", base_name)
    elif adapter.packing:
        log.info(
            "The adapter was trained on %s in 4 bits. --format hf merges it with exactly those weights.", base_name
        )


def _within_block(module: str) -> str:
    """A module's name after the number of its layer."""
    return re.split(r"\.\d+\.", module, maxsplit=1)[1]


def target_modules(family: Family, spec: ModelSpec) -> list[str]:
    """The names in peft of what the spec's LoRA adapts."""
    adapted = [
        _within_block(module)
        for name, _, rows in _matrices(spec)
        for module, targets in _modules(family, name, spec, rows).items()
        if any(target in spec.adapter.targets for target in targets)
    ]
    return list(dict.fromkeys(adapted))


def _exported_factors(family: Family, bundle: Bundle) -> Iterator[tuple[str, _Factors]]:
    """Each adapted module with its A and B. In a fused module, the targets' updates become one of a higher rank."""
    spec, rank = bundle.spec, bundle.spec.adapter.rank
    for name, info, rows in _matrices(spec):
        adapted = [target for target in rows if target in spec.adapter.targets]
        if not adapted:
            continue
        own_module = name.removesuffix(".weight")
        sizes = [rows[target].stop - rows[target].start for target in adapted]
        a_of = dict(zip(adapted, bundle.weights[f"{own_module}.lora_a"].split(rank), strict=True))
        b_of = dict(zip(adapted, bundle.weights[f"{own_module}.lora_b"].split(sizes), strict=True))
        for module, targets in _modules(family, name, spec, rows).items():
            if not (own := [target for target in targets if target in adapted]):
                continue
            b = b_of[own[0]].new_zeros(info.shape[0], len(own), rank)
            for index, target in enumerate(own):
                b[rows[target], index] = b_of[target]
            b = family.export_weight(name, b.flatten(1), spec)
            if len(targets) < len(rows):
                b = b[rows[own[0]]]
            yield module, (torch.cat([a_of[target] for target in own]), b)
