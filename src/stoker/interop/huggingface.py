"""Hugging Face folders. Only data and safetensors are read, so no downloaded Python can run."""

from pathlib import Path

import torch

from stoker.checkpoint.bundle import WEIGHTS, Bundle, write_tensors
from stoker.checkpoint.folder import staged
from stoker.checkpoint.hf_records import CONFIG, GENERATION, Record, read_json, write_json
from stoker.checkpoint.hf_tokenizer import SETTINGS, read_model_tokenizer, splits_as_qwen, tokenizer_settings
from stoker.checkpoint.sampling import read_sampling
from stoker.checkpoint.tokenizer_file import write_tokenizer
from stoker.interop.compressed import PackedShards, scheme_for, scheme_in
from stoker.interop.families import family_of, from_config, to_config
from stoker.interop.shards import Shards
from stoker.interop.weights import from_transformers, to_transformers
from stoker.messages import log


def write_folder(bundle: Bundle, out: Path, dtype: torch.dtype | None = None) -> None:
    """With `dtype`, the weights of a model that is not quantised are rounded to it."""
    family, precision = _family(bundle), dtype or bundle.weights["embedding.weight"].dtype
    config = to_config(bundle.spec, family) | _ids(bundle) | {"torch_dtype": str(precision).removeprefix("torch.")}
    if scheme := scheme_for(bundle.spec):
        config |= scheme.as_config()
        if (group := scheme.weights.group_size) and group != scheme.packing.group:
            log.info("The export has groups of %d, which its readers need. The weights are the same.", group)
    if family == "mamba2" and bundle.spec.ssm.groups > 1:
        log.warning(
            "Load this export with transformers 5.27 or later. Older ones, such as 5.17, may normalise Mamba-2's "
            "%d groups as one, which changes the logits.",
            bundle.spec.ssm.groups,
        )
    tensors = to_transformers(bundle.spec, bundle.weights, family)
    if dtype is not None:
        tensors = ((name, tensor.to(dtype)) for name, tensor in tensors)
    with staged(out) as scratch:
        write_tensors(scratch / WEIGHTS, tensors)
        write_json(scratch / CONFIG, config)
        write_tokenizer_files(bundle, scratch)


def _ids(bundle: Bundle) -> Record:
    return {"bos_token_id": bundle.tokenizer.begin_id, "eos_token_id": bundle.tokenizer.end_id}


def write_tokenizer_files(bundle: Bundle, folder: Path) -> None:
    spec, tokenizer = bundle.spec, bundle.tokenizer
    stops = sorted(tokenizer.stop_ids, key=lambda token: (token != tokenizer.end_id, token))
    generation = _ids(bundle) | {"pad_token_id": tokenizer.end_id} | ({"eos_token_id": stops} if len(stops) > 1 else {})
    generation |= bundle.sampling
    if spec.vocab_size > tokenizer.vocab_size:
        generation["suppress_tokens"] = list(range(tokenizer.vocab_size, spec.vocab_size))
    write_tokenizer(folder, tokenizer)
    write_json(folder / GENERATION, {key: value for key, value in generation.items() if value is not None})
    write_json(folder / SETTINGS, tokenizer_settings(tokenizer, spec.context))


def _family(bundle: Bundle) -> str:
    """For a Qwen2 model, transformers 5 cuts words by Qwen's rule whatever `tokenizer.json` says."""
    spec, family = bundle.spec, family_of(bundle.spec)
    if family != "qwen2" or splits_as_qwen(bundle.tokenizer):
        return family
    if not spec.window and spec.width % spec.heads == 0:
        return "llama"
    log.warning("Open this export's tokenizer with PreTrainedTokenizerFast: AutoTokenizer would treat it as Qwen's.")
    return family


def read_folder(folder: Path, name: str) -> Bundle:
    """`name` is what the user called the model. Everything is checked now, and a weight is read when asked for."""
    config = read_json(folder / CONFIG)
    spec = from_config(config, name)
    tokenizer = read_model_tokenizer(folder, name, config, spec.vocab_size)
    scheme = scheme_in(config, name)
    shards = PackedShards(folder, name, scheme) if scheme else Shards(folder, name)
    return Bundle(*from_transformers(spec, shards, config, name), tokenizer, sampling=read_sampling(folder))
