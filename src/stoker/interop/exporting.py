"""`stoker export`."""

from pathlib import Path

from stoker.adapt import fingerprint
from stoker.corpus import Source, local_path
from stoker.errors import StokerError
from stoker.interop import huggingface, peft_writing
from stoker.interop.models import merged, open_model
from stoker.messages import log
from stoker.store.bundle import Bundle, write_bundle
from stoker.store.folder import require_vacant
from stoker.store.hf_records import CONFIG

_FORMATS = ("hf", "gguf", "peft", "stoker")
_CACHE_FLAGS = {"hf": "vLLM's --kv-cache-dtype fp8", "gguf": "llama.cpp's -ctk q8_0 -ctv q8_0"}
_UNCHANGING = {"context", "dropout", "init", "base_width"}  # what a model computes does not depend on these


def export(model: Source, out: Source, *, format: str | None = None, type: str | None = None) -> Path:
    """Write `model` in `format`: by default `gguf` if `out` ends in .gguf, and otherwise `hf`.

    `hf` is what transformers' AutoModelForCausalLM and AutoTokenizer load, with a LoRA merged in, and a quantised
    model in the compressed-tensors format. `gguf` is one file for llama.cpp, whose matrices are of `type`: f16, q8_0 or
    q4_0. `peft` is a LoRA alone. `stoker` holds any model, with its adapter apart.
    """
    format = format_of(out, format)
    if format not in _FORMATS:
        raise StokerError(f"Unknown export format '{format}'. Choose from: {', '.join(_FORMATS)}.")
    if type is not None and format != "gguf":
        raise StokerError("--type is for GGUF files. For a smaller folder, export what `stoker quantize` writes.")
    path = local_path(out)
    if format == "gguf":
        from stoker.interop import gguf

        gguf.require_free(path)
    else:
        require_vacant(path)
    bundle = open_model(model, merge=False)
    adapter = bundle.spec.adapter
    if format == "stoker":
        write_bundle(bundle, path)
    elif adapter and not adapter.low_rank:
        raise StokerError(
            f"{model} has a {adapter.kind} adapter, and only a LoRA merges into a model or goes into peft's format. "
            "--format stoker writes a folder that every Stoker command opens."
        )
    elif format == "hf":
        huggingface.write_folder(merged(bundle), path)
    elif format == "gguf":
        gguf.write_file(merged(bundle), path, type)
    elif adapter:
        peft_writing.write_folder(bundle, path, _base_is_there(bundle))
    else:
        raise StokerError(f"{model} has no adapter for --format peft. Train one with --set adapter.kind=lora.")
    if bundle.spec.quantization.cache_bits == 8 and format in _CACHE_FLAGS:
        log.info("The 8-bit cache is no part of the export. Ask for one with %s.", _CACHE_FLAGS[format])
    return path


def format_of(out: Source, asked: str | None) -> str:
    return asked if asked is not None else "gguf" if Path(out).suffix.lower() == ".gguf" else "hf"


def _base_is_there(bundle: Bundle) -> bool:
    """Whether transformers would load the adapter's own base by the name that it came from."""
    if not (bundle.origin and bundle.origin.name):
        return False
    name, path = bundle.origin.name, local_path(bundle.origin.name)
    if path.exists() and not (path / CONFIG).is_file():
        return False
    try:
        base = open_model(name, merge=False)
    except StokerError:
        return False
    alike = base.spec.model_dump(exclude=_UNCHANGING) == bundle.spec.model_dump(exclude=_UNCHANGING)
    return alike and not base.origin and fingerprint(base.spec, base.weights) == bundle.origin.fingerprint
