"""Read and write Hugging Face folders of any family. Only data and safetensors are read, so no Python in one runs."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from stoker.checkpoint.atomic import staged
from stoker.checkpoint.bundle import SAMPLER_KEYS, WEIGHTS, Bundle, LazyWeights, write_tensors
from stoker.checkpoint.tokenizer_file import write_tokenizer
from stoker.errors import StokerError
from stoker.interop.compressed import PackedShards, Scheme, compressed_tensors, scheme_for, scheme_in, unreadable
from stoker.interop.families import Config, Family, UnsupportedError, choose_family, family_named
from stoker.interop.shards import INDEX, Shards
from stoker.messages import log
from stoker.model import ModelSpec, parameter_table
from stoker.registry import FAMILIES
from stoker.tokenizer.huggingface import (
    CONFIG,
    GENERATION,
    SETTINGS,
    Record,
    read_json,
    read_model_tokenizer,
    tokenizer_settings,
    write_json,
)

# Keys that transformers obeys whatever the class.
_UNSUPPORTED_KEYS = {
    "per_layer_config": "settings that differ by layer",
    "attention_chunk_size": "attention in chunks",
    "kv_sharing_modes": "layers that share their keys and values",
}
_SAMPLING_NUMBERS = (
    *SAMPLER_KEYS,
    "typical_p",
    "top_h",
    "epsilon_cutoff",
    "eta_cutoff",
    "no_repeat_ngram_size",
    "num_beams",
    "length_penalty",
    "min_new_tokens",
    "max_new_tokens",
)


def read_folder(folder: Path, name: str) -> Bundle:
    """`name` is what the user called the model. Everything is checked now, and a weight is read when asked for."""
    config = read_json(folder / CONFIG)
    family, spec = family_in(config, name), spec_in(config, name)
    tokenizer = read_model_tokenizer(folder, name, config, spec.vocab_size)
    scheme = scheme_in(config, name)
    shards = PackedShards(folder, name, scheme) if scheme else Shards(folder, name)
    completed = _completed(config, family)
    spec = family.refine_spec(spec, completed, shards)
    if spec.tied_head and _has_own_head(family, spec, shards):
        log.warning("%s ties its head to its embedding, but the two differ. Using both.", name)
        spec = spec.model_copy(update={"tied_head": False})
    weights = _read_weights(family, spec, completed, shards, name)
    return Bundle(spec, weights, tokenizer, sampling=read_sampling(folder), family=family.name)


def family_in(config: Config, name: str) -> Family:
    """The family that a config.json names, which must generate text and need no code of its own."""
    model_type, code, classes = (config.get(key) for key in ("model_type", "auto_map", "architectures"))
    known = f"Stoker loads: {', '.join(FAMILIES)}."
    if not model_type:
        raise StokerError(f"The config.json of {name} lacks 'model_type'. {known}")
    is_known = isinstance(model_type, str) and model_type in FAMILIES
    needs_code = isinstance(code, dict) and code.keys() & {"AutoConfig", "AutoModelForCausalLM"}
    if needs_code and not (is_known and FAMILIES.is_plugin(model_type)):  # a plug-in takes the place of that code
        raise StokerError(
            f"{name} is a model of type '{model_type}' that needs remote code (auto_map in its config.json), "
            f"which Stoker never runs. {known}"
        )
    if not is_known:
        raise StokerError(
            f"{name} is a model of type '{model_type}'. {known} "
            f"If a plug-in has the family '{model_type}', pass that file as --plugin FILE.py."
        )
    family = family_named(model_type)
    if isinstance(classes, list) and classes and all(re.search("For(?!CausalLM)[A-Z]", str(c)) for c in classes):
        raise StokerError(f"{name} is a {classes[0]}, which does not generate text. Give a {family.architecture}.")
    return family


def spec_in(config: Config, name: str) -> ModelSpec:
    """The model that a config.json describes. A key that Stoker's model cannot obey is refused."""
    family = family_in(config, name)
    _check_file_keys(config, name)
    scheme = scheme_in(config, name)
    if scheme and family.conv1d:
        raise unreadable(name, "by a format that cannot hold its Conv1D layers")
    try:
        settings = _read_settings(family, _completed(config, family), name)
    except UnsupportedError as what:
        raise StokerError(f"{name} has {what}, which Stoker's model does not.") from None
    except KeyError as key:
        raise StokerError(f"The config.json of {name} lacks {key}.") from None
    try:
        spec = ModelSpec.parse(settings, "model.")
    except StokerError as error:
        raise StokerError(f"The config.json of {name} describes no valid model. {error}") from None
    try:
        return spec.quantized(scheme.quantization) if scheme else spec
    except ValueError:
        raise unreadable(name, "and Stoker runs only dense transformers from packed weights") from None


def _completed(config: Config, family: Family) -> Config:
    """With the defaults of its class, and each key under its usual name."""
    renamed = {key: config[alias] for alias, key in family.aliases.items() if config.get(alias) is not None}
    return {**family.defaults, **config, **renamed}


def _check_file_keys(config: Config, name: str) -> None:
    if config.get("configuration_files"):
        raise StokerError(
            f"The config.json of {name} defers to others, in configuration_files. Put the one to use in its place."
        )
    if (weights := config.get("transformers_weights")) not in (None, WEIGHTS, INDEX):
        raise StokerError(
            f"The config.json of {name} names {weights!r} in transformers_weights, and Stoker reads only {WEIGHTS} "
            f"or {INDEX}. Rename the file, and remove that key."
        )


def _read_settings(family: Family, config: Config, name: str) -> Record:
    if not config.get("is_causal", True):
        raise UnsupportedError("attention to later tokens (is_causal is not true)")
    for key, what in _UNSUPPORTED_KEYS.items():
        if config.get(key):
            raise UnsupportedError(f"{what} ({key})")
    for setting, key in family.keys.items():
        if setting in family.required and (type(config[key]) is not int or config[key] < 1):
            raise StokerError(f"The config.json of {name} has {key}={config[key]!r}, which is no positive integer.")
    return family.read_config(config)


def _table_keys(family: Family, spec: ModelSpec, shards: Shards) -> tuple[str, str]:
    """The stored names of the embedding and the head."""
    (embedding,), (head,) = family.tensor_names("embedding.weight", spec), family.tensor_names("head.weight", spec)
    return family.stored_name(embedding, shards), head


def _has_own_head(family: Family, spec: ModelSpec, shards: Shards) -> bool:
    embedding_key, head_key = _table_keys(family, spec, shards)
    if embedding_key not in shards or head_key not in shards:
        return False
    embedding = shards[embedding_key]
    return not torch.equal(shards[head_key].to(embedding.dtype), embedding)


def _read_weights(family: Family, spec: ModelSpec, config: Config, shards: Shards, source: str) -> LazyWeights:
    embedding, head = _table_keys(family, spec, shards)
    keys_of: dict[str, list[str]] = {}
    for name, info in family.stored_parameters(spec, config).items():
        shapes = family.find_tensors(name, info, spec, shards)
        if name == "embedding.weight" and spec.tied_head and embedding not in shards and head in shards:
            shapes = {head: info.shape}  # safetensors keeps either one of two tied tensors
        for key, shape in shapes.items():
            shards.require(key, shape, packed=info.packing is not None)
        keys_of[name] = list(shapes)
    used = {head}.union(*keys_of.values())
    if unused := [key for key in shards if key not in used and not key.endswith(family.buffers)]:
        log.warning("%s has %d tensors that its config.json leaves out, such as %s.", source, len(unused), unused[0])

    table = parameter_table(spec)

    def read(name: str) -> Tensor:
        if name not in keys_of:
            return read("norm.weight").new_zeros(table[name].shape)
        return family.join(name, table[name], [shards[key] for key in keys_of[name]], spec)

    return LazyWeights(table, read)


def read_sampling(folder: Path) -> Record:
    """What the folder's generation_config.json says about decoding. Its token ids belong to the tokenizer."""
    path = folder / GENERATION
    generation = read_json(path, optional=True)
    sampling = {key: generation[key] for key in ("do_sample", *_SAMPLING_NUMBERS) if generation.get(key) is not None}
    for key, value in sampling.items():
        if key == "do_sample":
            if not isinstance(value, bool):
                raise StokerError(f"{path} has do_sample={value!r}. Give true or false.")
        elif type(value) not in (int, float) or not math.isfinite(value):
            raise StokerError(f"{path} has {key}={value!r}. Give a number, or leave the key out.")
    return sampling


def write_folder(bundle: Bundle, out: Path, dtype: torch.dtype | None = None) -> None:
    """With `dtype`, the weights of a model that is not quantised are rounded to it."""
    spec, family = bundle.spec, choose_family(bundle.spec, bundle.tokenizer)
    scheme = scheme_for(spec, family)
    precision = dtype or bundle.weights["embedding.weight"].dtype
    config = family.write_config(spec) | _token_ids(bundle) | {"torch_dtype": str(precision).removeprefix("torch.")}
    if scheme:
        config |= scheme.as_config(head=family.module_names("head.weight", spec)[0])
        if (group := scheme.weights.group_size) and group != scheme.packing.group:
            log.info("The export has groups of %d, which its readers need. The weights are the same.", group)
    for warning in family.export_warnings(spec, bundle.tokenizer):
        log.warning("%s", warning)
    tensors = _exported_tensors(bundle, family, config, scheme)
    if dtype is not None:
        tensors = ((key, tensor.to(dtype)) for key, tensor in tensors)
    with staged(out) as scratch:
        write_tensors(scratch / WEIGHTS, tensors)
        write_json(scratch / CONFIG, config)
        write_tokenizer_files(bundle, scratch)


def _exported_tensors(
    bundle: Bundle, family: Family, config: Config, scheme: Scheme | None
) -> Iterator[tuple[str, Tensor]]:
    spec, weights = bundle.spec, bundle.weights
    dtype = weights["norm.weight"].dtype
    for name, info in family.stored_parameters(spec, config).items():
        weight = weights[name] if name in weights else torch.zeros(info.shape, dtype=dtype)
        for key, part in family.split(name, info, weight, spec).items():
            if scheme and info.packing:
                yield from compressed_tensors(key, part, info.shape[1], scheme)
            else:
                yield key, part


def _token_ids(bundle: Bundle) -> Record:
    return {"bos_token_id": bundle.tokenizer.begin_id, "eos_token_id": bundle.tokenizer.end_id}


def write_tokenizer_files(bundle: Bundle, folder: Path) -> None:
    """The tokenizer, its settings, and generation_config.json."""
    spec, tokenizer = bundle.spec, bundle.tokenizer
    generation = _token_ids(bundle) | {"pad_token_id": tokenizer.end_id}
    if len(tokenizer.stop_ids) > 1:
        generation["eos_token_id"] = sorted(tokenizer.stop_ids, key=lambda token: (token != tokenizer.end_id, token))
    generation |= bundle.sampling
    if spec.vocab_size > tokenizer.vocab_size:
        generation["suppress_tokens"] = list(range(tokenizer.vocab_size, spec.vocab_size))
    write_tokenizer(folder, tokenizer)
    write_json(folder / GENERATION, {key: value for key, value in generation.items() if value is not None})
    write_json(folder / SETTINGS, tokenizer_settings(tokenizer, spec.context))
