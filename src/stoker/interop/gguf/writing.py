"""Write a model as one GGUF file, a tensor at a time."""

import shlex
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import groupby
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_VERSION, GGUFWriter, LlamaFileType

from stoker.checkpoint.atomic import PARTIAL, require_local, sync, take_lock
from stoker.checkpoint.bundle import Bundle, sampler_defaults
from stoker.errors import StokerError
from stoker.interop.families import GGUFArchitecture, choose_gguf
from stoker.interop.gguf import ollama
from stoker.interop.gguf.tensors import (
    BLOCK,
    FLOATS,
    Type,
    context_of,
    encoded,
    entries,
    matrix_type,
    size_of,
    source_tensor,
    type_of,
)
from stoker.interop.gguf.vocabulary import add_vocabulary
from stoker.messages import log
from stoker.model import ModelSpec


def write_file(bundle: Bundle, out: Path, asked: str | None) -> None:
    """`asked` is the type of the matrices, as the user gave it. Ollama's Modelfile goes beside `out`."""
    spec, vocab_size = bundle.spec, bundle.tokenizer.vocab_size
    architecture, matrices = choose_gguf(spec), matrix_type(spec.quantization, asked)
    writer = GGUFWriter(None, architecture.name)
    writer.add_type("model")
    # Readers treat some names specially, as llama.cpp does any with "phi3" in it, so the user's is not used.
    writer.add_name(f"Stoker {architecture.name}")
    writer.add_file_type(LlamaFileType[f"MOSTLY_{matrices.name}"])
    writer.add_quantization_version(GGML_QUANT_VERSION)
    writer.add_vocab_size(vocab_size)
    for warning in [*add_vocabulary(writer, bundle.tokenizer), *ollama.warnings(architecture, bundle.tokenizer)]:
        log.warning("%s", warning)
    _add_settings(writer, architecture, spec)
    _add_sampling(writer, bundle)
    modelfile = out.with_name(out.name.removesuffix(".gguf") + ".Modelfile")
    instructions = ollama.modelfile(bundle, out.name)
    if instructions and not (modelfile.is_file() and modelfile.read_bytes() == instructions):
        _require_no_modelfile(modelfile)

    plan = [(entry, type_of(entry, matrices)) for entry in entries(architecture, spec, vocab_size)]
    for entry, kind in plan:  # with the shape of the values, whatever their type
        writer.add_tensor_info(entry.name, entry.shape, np.dtype(np.float32), size_of(entry, kind), kind)
    if matrices not in FLOATS and (odd := [entry.shape[1] for entry, kind in plan if kind == Type.F16]):
        log.warning("%d matrices stay in F16, since a block of %d does not divide %d columns.", len(odd), BLOCK, odd[0])

    with _staged(out) as scratch, closing(writer):
        writer.write_header_to_file(scratch)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for source, group in groupby(plan, lambda planned: planned[0].source):
            segments = list(group)
            tensor = source_tensor(segments[0][0], spec, bundle.weights)
            marks = bundle.weights.get(source.removesuffix("weight") + "outliers")
            for entry, kind in segments:
                writer.write_tensor_data(encoded(entry, tensor[entry.rows], kind, marks))
    if instructions:
        if not modelfile.exists():
            with _staged(modelfile) as scratch:
                scratch.write_bytes(instructions)
        log.info("For Ollama: ollama create NAME -f %s", shlex.quote(str(modelfile)))


def _add_settings(writer: GGUFWriter, architecture: GGUFArchitecture, spec: ModelSpec) -> None:
    context = context_of(spec)
    if context < spec.context:
        log.warning(
            "llama.cpp has no sliding window for this architecture, so the file's context is the window: %s tokens.",
            f"{context:,}",
        )
    writer.add_context_length(context)
    writer.add_block_count(spec.layers)
    writer.add_embedding_length(spec.width)
    writer.add_feed_forward_length(spec.hidden)
    writer.add_head_count(spec.heads)
    writer.add_head_count_kv(spec.kv_heads)
    writer.add_key_length(spec.head_size)
    writer.add_value_length(spec.head_size)
    if spec.norm == "layernorm":
        writer.add_layer_norm_eps(spec.norm_eps)
    else:
        writer.add_layer_norm_rms_eps(spec.norm_eps)
    if spec.positions == "rotary":
        writer.add_rope_freq_base(spec.rope_base)
        writer.add_rope_dimension_count(spec.head_size)
    architecture.add_settings(writer, spec)


def _add_sampling(writer: GGUFWriter, bundle: Bundle) -> None:
    defaults = sampler_defaults(bundle.sampling)
    if "top_k" in defaults:
        writer.add_sampling_top_k(min(defaults["top_k"], bundle.tokenizer.vocab_size))
    for key, add in [
        ("temperature", writer.add_sampling_temp),
        ("top_p", writer.add_sampling_top_p),
        ("min_p", writer.add_sampling_min_p),
        ("repetition_penalty", writer.add_sampling_penalty_repeat),
    ]:
        if key in defaults:
            add(float(defaults[key]))
    if "repetition_penalty" in defaults:  # transformers counts every earlier token, and llama.cpp only the last 64
        writer.add_sampling_penalty_last_n(bundle.spec.context)


def _require_no_modelfile(path: Path) -> None:
    if path.exists() or path.is_symlink():
        raise StokerError(
            f"{path} exists already, and this export writes Ollama's settings under that name. Nothing was changed. "
            "Move it away, or choose another --out."
        )


def require_free(out: Path) -> None:
    require_local(out)
    if out.exists() or out.is_symlink():
        what = "is a folder" if out.is_dir() else "exists already"
        raise StokerError(f"--out {out} {what}. Nothing was changed. Give the name of a new file, such as model.gguf.")


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """Yields a scratch file's name. It becomes `out` if the block succeeds."""
    scratch = out.with_name(f".{out.name}{PARTIAL}")
    lock = out.with_name(f".lock.{out.name}{PARTIAL}")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with take_lock(lock, f"Another job is writing {out}. Wait for it, or choose another --out."):
            try:
                yield scratch
                sync(scratch)
                require_free(out)
                scratch.rename(out)
                sync(out.parent)
            finally:
                scratch.unlink(missing_ok=True)
                lock.unlink(missing_ok=True)
    except OSError as error:
        raise StokerError(
            f"Cannot write {out}: {error.strerror or error}. Choose a folder that you may write in, with enough space."
        ) from None
