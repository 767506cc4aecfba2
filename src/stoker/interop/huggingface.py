"""Hugging Face folders. Only data and safetensors are read, so no downloaded Python can run."""

from pathlib import Path

from stoker.interop.families import family_of, from_config, to_config
from stoker.interop.records import CONFIG, GENERATION, Record, read_json, write_json
from stoker.interop.shards import Shards
from stoker.interop.tokenizer_files import SETTINGS, read_model_tokenizer, splits_as_qwen, tokenizer_settings
from stoker.interop.weights import from_transformers, to_transformers
from stoker.messages import log
from stoker.store.bundle import WEIGHTS, Bundle, write_tensors
from stoker.store.folder import staged
from stoker.store.tokenizer_file import write_tokenizer


def write_folder(bundle: Bundle, out: Path) -> None:
    spec, tokenizer = bundle.spec, bundle.tokenizer
    family = _family(bundle)
    dtype = str(bundle.weights["embedding.weight"].dtype).removeprefix("torch.")
    stops = sorted(tokenizer.stop_ids, key=lambda token: (token != tokenizer.end_id, token))
    ids: Record = {"bos_token_id": tokenizer.begin_id, "eos_token_id": tokenizer.end_id}
    generation = ids | {"pad_token_id": tokenizer.end_id} | ({"eos_token_id": stops} if len(stops) > 1 else {})
    if spec.vocab_size > tokenizer.vocab_size:
        generation["suppress_tokens"] = list(range(tokenizer.vocab_size, spec.vocab_size))
    records = {
        CONFIG: to_config(spec, family) | ids | {"torch_dtype": dtype},
        GENERATION: {key: value for key, value in generation.items() if value is not None},
        SETTINGS: tokenizer_settings(tokenizer, spec.context),
    }
    with staged(out) as scratch:
        write_tensors(scratch / WEIGHTS, to_transformers(spec, bundle.weights, family))
        write_tokenizer(scratch, tokenizer)
        for name, record in records.items():
            write_json(scratch / name, record)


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
    return Bundle(*from_transformers(spec, Shards(folder, name), config, name), tokenizer)
