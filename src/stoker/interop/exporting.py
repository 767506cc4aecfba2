"""`stoker export`: choose the format, refuse what it cannot hold, and write."""

from pathlib import Path

import torch

from stoker.checkpoint.atomic import require_vacant
from stoker.checkpoint.bundle import Bundle, write_bundle
from stoker.corpus import Source, local_path
from stoker.errors import StokerError
from stoker.interop import huggingface, peft
from stoker.interop.families import choose_family, choose_gguf, export_obstacle, gguf_obstacle
from stoker.interop.loading import InMemoryModel, Model, merged, model_name, open_model
from stoker.messages import log
from stoker.model import ModelSpec, frozen_table
from stoker.model.adapters.merging import fingerprint
from stoker.tokenizer import Tokenizer
from stoker.tokenizer.huggingface import CONFIG

_FORMATS = ("hf", "gguf", "peft", "stoker")
_DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
_CACHE_FLAGS = {"hf": "vLLM's --kv-cache-dtype fp8", "gguf": "llama.cpp's -ctk q8_0 -ctv q8_0"}
# They do not change what a model computes.
_INERT_SETTINGS = {"context", "dropout", "attention_dropout", "init", "base_width"}


def export(model: Model, out: Source, *, format: str | None = None, type: str | None = None) -> Path:
    """Write `model` in `format`: by default `gguf` if `out` ends in .gguf, and otherwise `hf`.

    `hf` is what transformers' AutoModelForCausalLM and AutoTokenizer load, with a LoRA merged in, and a quantised
    model in the compressed-tensors format. It keeps the precision of the model, or of a LoRA's base, unless `type` is
    f32 or bf16. `gguf` is one file for llama.cpp, whose matrices are of `type`: f16, bf16, q8_0 or q4_0. `peft` is a
    LoRA alone. `stoker` holds any model, with its adapter apart.

    `model` may be one that `load` returned, and is then written with the weights that it has now.
    """
    format = format_of(out, format)
    if format not in _FORMATS:
        raise StokerError(f"Unknown export format '{format}'. Choose from: {', '.join(_FORMATS)}.")
    if type is not None and format != "gguf" and not (format == "hf" and type.lower() in _DTYPES):
        raise StokerError(
            "--type is for GGUF files, and for --format hf it is f32 or bf16. "
            "For a smaller folder, export what `stoker quantize` writes."
        )
    path = local_path(out)
    if format == "gguf":
        from stoker.interop import gguf

        gguf.require_free(path)
    else:
        require_vacant(path)
    bundle = open_model(model, merge=False)
    _require_exportable(model, bundle.spec, format)
    if format == "stoker":
        write_bundle(bundle, path)
    elif format == "hf":
        huggingface.write_folder(merged(bundle), path, _folder_dtype(bundle, type))
    elif format == "gguf":
        gguf.write_file(merged(bundle), path, type)
    else:
        peft.write_folder(bundle, path, _published_base(bundle))
    if bundle.spec.quantization.cache_bits == 8 and format in _CACHE_FLAGS:
        log.info("The 8-bit cache is no part of the export. Ask for one with %s.", _CACHE_FLAGS[format])
    return path


def _require_exportable(model: Model, spec: ModelSpec, format: str) -> None:
    """Refuse a model that the format cannot hold, before any weight is read."""
    name = model_name(model)
    if format == "stoker":
        return
    if obstacle := _adapter_obstacle(spec):
        raise StokerError(f"{name} has {obstacle}. --format stoker writes a folder that every Stoker command opens.")
    if format == "peft" and not spec.adapter:
        if isinstance(model, InMemoryModel):
            raise StokerError(
                f"{name} has no adapter for --format peft, since `load` merges a LoRA into the weights. "
                "Export it in another format, or export the run that it came from."
            )
        raise StokerError(f"{name} has no adapter for --format peft. Train one with --set adapter.kind=lora.")
    if format == "gguf":
        choose_gguf(spec)
    else:
        choose_family(spec)


def format_of(out: Source, asked: str | None) -> str:
    if asked is not None:
        return asked
    return "gguf" if Path(out).suffix.lower() == ".gguf" else "hf"


def warn_unless_exportable(spec: ModelSpec, tokenizer: Tokenizer) -> None:
    """For a run that is about to train: says which of the usual exports would refuse its model, and why."""
    from stoker.interop import gguf

    if obstacle := _adapter_obstacle(spec):
        log.warning("This model will not export to transformers or GGUF: it has %s.", obstacle)
        return
    if obstacle := export_obstacle(spec):
        log.warning("This model will not export to transformers: %s.", obstacle)
    if obstacle := gguf_obstacle(spec):
        log.warning("This model will not export to GGUF, for llama.cpp and Ollama: %s.", obstacle)
    if obstacle := gguf.tokenizer_obstacle(tokenizer):
        log.warning("This model will not export to GGUF, for llama.cpp and Ollama, with its tokenizer: %s.", obstacle)


def _adapter_obstacle(spec: ModelSpec) -> str | None:
    if spec.adapter and not spec.adapter.low_rank:
        return f"a {spec.adapter.kind} adapter, and only a LoRA merges into a model or goes into peft's format"
    return None


def _folder_dtype(bundle: Bundle, asked: str | None) -> torch.dtype | None:
    """None leaves each weight as it is. A LoRA is merged in fp32, and the sum is rounded once, to its base's dtype."""
    if asked is not None:
        if bundle.spec.quantization:
            raise StokerError("A quantised model keeps its own types in --format hf. Leave out --type.")
        return _DTYPES[asked.lower()]
    if not bundle.spec.adapter:
        return None
    # An adapter may bring embeddings of its own in fp32, so they speak for the base only when its matrices are packed.
    unpacked = (name for name, info in frozen_table(bundle.spec).items() if info.role == "matrix" and not info.packing)
    return bundle.weights[next(unpacked, "embedding.weight")].dtype


def _published_base(bundle: Bundle) -> Bundle | None:
    """The adapter's own base, if transformers would load it by the name that it came from."""
    if not (bundle.origin and bundle.origin.name):
        return None
    name, path = bundle.origin.name, local_path(bundle.origin.name)
    if path.exists() and not (path / CONFIG).is_file():
        return None
    try:
        base = open_model(name, merge=False)
    except StokerError:
        return None
    if base.origin or base.spec.model_dump(exclude=_INERT_SETTINGS) != bundle.spec.model_dump(exclude=_INERT_SETTINGS):
        return None
    return base if fingerprint(base.spec, base.weights) == bundle.origin.fingerprint else None
