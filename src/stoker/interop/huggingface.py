"""Hugging Face folders. Only JSON and safetensors are read, so no downloaded code can run."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from stoker.errors import StokerError
from stoker.interop.families import from_config, to_config
from stoker.interop.weights import from_transformers, to_transformers
from stoker.store.bundle import WEIGHTS, Bundle, write_tensors
from stoker.store.folder import staged
from stoker.store.tokenizer_file import TOKENIZER, write_tokenizer
from stoker.tokenizer import Tokenizer

CONFIG = "config.json"


def write_folder(bundle: Bundle, out: Path) -> None:
    spec, tokenizer = bundle.spec, bundle.tokenizer
    dtype = str(bundle.weights["embedding.weight"].dtype).removeprefix("torch.")
    special = {"bos_token": tokenizer.begin_id, "eos_token": tokenizer.end_id, "pad_token": tokenizer.end_id}
    ids = {f"{role}_id": special[role] for role in ("bos_token", "eos_token")}
    generation: dict[str, Any] = {f"{role}_id": token for role, token in special.items() if token is not None}
    if spec.vocab_size > tokenizer.vocab_size:
        generation["suppress_tokens"] = list(range(tokenizer.vocab_size, spec.vocab_size))
    records = {
        CONFIG: to_config(spec) | ids | {"torch_dtype": dtype},
        "generation_config.json": generation,
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",  # which takes tokenizer.json as it is
            "model_max_length": spec.context,
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
            "split_special_tokens": True,  # text that spells one stays text
            **{role: tokenizer.spelling(token) for role, token in special.items() if token is not None},
        },
    }
    with staged(out) as scratch:
        write_tensors(scratch / WEIGHTS, to_transformers(spec, bundle.weights))
        write_tokenizer(scratch, tokenizer)
        for name, record in records.items():
            (scratch / name).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def read_folder(folder: Path, name: str) -> Bundle:
    """`name` is what the user called the model."""
    config = _read_json(folder / CONFIG)
    if "quantization_config" in config:
        raise StokerError(f"{name} is quantised. Give the model that it was made from.")
    spec = from_config(config, name)
    definition = json.dumps(_read_json(folder / TOKENIZER), ensure_ascii=False)
    begin_id, end_id = (_special_id(config.get(key), spec.vocab_size) for key in ("bos_token_id", "eos_token_id"))
    try:
        tokenizer = Tokenizer(definition, begin_id, end_id)
    except Exception as error:  # tokenizers raises nothing narrower
        raise StokerError(f"{folder / TOKENIZER} is not a tokenizer: {error}.") from None
    if tokenizer.vocab_size > spec.vocab_size:
        raise StokerError(f"The tokenizer of {name} has more tokens than its model's {spec.vocab_size:,}.")
    return Bundle(spec, from_transformers(spec, _read_tensors(folder, name), name), tokenizer)


def download(name: str) -> Path:
    """The model's folder in the Hugging Face cache, fetched if need be."""
    import huggingface_hub

    try:
        # The settings come first, so that a model of another kind is refused before its weights download.
        from_config(_read_json(Path(huggingface_hub.hf_hub_download(name, CONFIG))), name)
        wanted = [CONFIG, TOKENIZER, "model*.safetensors", f"{WEIGHTS}.index.json"]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted))
    except StokerError:
        raise
    except Exception as error:  # the hub's HTTP client, and so its errors, differ between releases
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise StokerError(f"{name} is not a folder here, and the Hugging Face hub did not give it: {reason}") from None


def _special_id(entry: Any, vocab_size: int) -> int | None:
    """A home-made model often keeps its class's default ids, which lie outside its vocabulary."""
    tokens = entry if isinstance(entry, list) else [entry]
    return next((token for token in tokens if isinstance(token, int) and 0 <= token < vocab_size), None)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StokerError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    if not isinstance(record, dict):
        raise StokerError(f"{path} does not hold a JSON object.")
    return record


def _read_tensors(folder: Path, name: str) -> dict[str, Tensor]:
    index = folder / f"{WEIGHTS}.index.json"
    files = sorted(set(_read_json(index).get("weight_map", {}).values())) if index.exists() else [WEIGHTS]
    tensors: dict[str, Tensor] = {}
    for file in files:
        if not (folder / file).is_file():
            raise StokerError(f"{name} has no {file}. Stoker reads weights only as safetensors.")
        try:
            tensors |= load_file(folder / file)
        except SafetensorError as error:
            raise StokerError(f"{folder / file} is damaged: {error}.") from None
    return tensors
