"""A model's tensors under llama.cpp's names and layouts, and their values in GGUF's types.

A block of 32 weights is an fp16 scale, in Q4_1 an fp16 offset, and the codes. Stoker's groups are whole blocks, and
fp16 has more digits than the bf16 of its scales, so the integer levels of a quantised model carry over.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quantize
from numpy.typing import NDArray
from torch import Tensor

from stoker.errors import StokerError
from stoker.interop.families import GGUFArchitecture
from stoker.messages import log
from stoker.model import ModelSpec, ParameterInfo, RopeScaling, layer_of, parameter_table
from stoker.model.layers.rope import rope_cos_sin
from stoker.quant import Packing, Quantization

Type = GGMLQuantizationType

BLOCK = 32
_CHOICES = {"f16": Type.F16, "q8_0": Type.Q8_0, "q4_0": Type.Q4_0, "bf16": Type.BF16}
FLOATS = (Type.F16, Type.BF16)

# Each of Stoker's modules, and the tensors that hold its segments in llama.cpp.
_NAMES = {
    "embedding": ["token_embd"],
    "positions": ["position_embd"],
    "norm": ["output_norm"],
    "head": ["output"],
    "mixer_norm": ["attn_norm"],
    "mixer.qk_norm": ["attn_q_norm", "attn_k_norm"],
    "mixer.qkv": ["attn_q", "attn_k", "attn_v"],
    "mixer.out": ["attn_output"],
    "feed_forward_norm": ["ffn_norm"],
    "feed_forward.up": ["ffn_gate", "ffn_up"],
    "feed_forward.down": ["ffn_down"],
}
_ROPE_FREQS = "rope_freqs.weight"


class Entry(NamedTuple):
    """One of llama.cpp's tensors. It is some rows of one of Stoker's, so a packed matrix is cut as any other is."""

    name: str
    shape: tuple[int, ...]
    source: str
    info: ParameterInfo
    rows: Tensor | slice


def context_of(spec: ModelSpec) -> int:
    """The file has no sliding window, so it is right only for sequences that fit into one."""
    return min(spec.context, spec.window or spec.context)


def entries(architecture: GGUFArchitecture, spec: ModelSpec, vocab_size: int) -> Iterator[Entry]:
    if spec.positions == "rotary" and spec.rope_scaling.factor != 1:
        shape = (spec.head_size // 2,)
        yield Entry(_ROPE_FREQS, shape, _ROPE_FREQS, ParameterInfo("bias", shape, shape), slice(None))
    # Rows past the tokenizer's `vocab_size` are left out: Stoker never generates them, and llama.cpp would.
    kept_rows = {"embedding": vocab_size, "head": vocab_size, "positions": context_of(spec)}
    names_of = {**_NAMES, **architecture.tensors}
    table = parameter_table(spec.model_copy(update={"bias": True}) if architecture.requires_biases else spec)
    for source, info in table.items():
        prefix, module, kind = "", source, "weight"
        if (layer := layer_of(source)) is not None:
            prefix, module = f"blk.{layer}.", source.split(".", 2)[2]
        if module not in names_of:
            module, _, kind = module.rpartition(".")
        if module not in names_of:
            raise StokerError(f"The GGUF architecture '{architecture.name}' has no name for {source} in its `tensors`.")
        names = names_of[module][-len(info.segments) :]  # a feed-forward without a gate has only the last
        segments = info.segments if len(names) > 1 else (kept_rows.get(module, info.shape[0]),)
        start = 0
        for name, size in zip(names, segments, strict=True):
            rows: Tensor | slice = slice(start, start + size)
            if architecture.interleaved_rotary and name in ("attn_q", "attn_k"):
                rows = torch.arange(start, start + size).view(-1, 2, spec.head_size // 2).mT.flatten()
            entry_shape = info.shape[1:] if module == "mixer.qk_norm" else (size, *info.shape[1:])
            yield Entry(f"{prefix}{name}.{kind}", entry_shape, source, info, rows)
            start += size


def source_tensor(entry: Entry, spec: ModelSpec, weights: Mapping[str, Tensor]) -> Tensor:
    """Biases that the architecture has and the model lacks are zeros."""
    if entry.source == _ROPE_FREQS:  # llama.cpp takes the scaling as a divisor for each frequency
        return _frequencies(spec, RopeScaling()) / _frequencies(spec, spec.rope_scaling)
    return weights[entry.source] if entry.source in weights else torch.zeros(entry.info.shape)


def _frequencies(spec: ModelSpec, scaling: RopeScaling) -> Tensor:
    cos, sin = rope_cos_sin(torch.tensor(1), spec.head_size, spec.rope_base, scaling)
    return torch.atan2(sin, cos)


def _own_type(packing: Packing | None) -> Type | None:
    """The smallest type that has these levels."""
    if packing is None or packing.outliers or packing.code not in ("int4", "int8"):
        return None
    if packing.code == "int8":
        return Type.Q8_0
    return Type.Q4_0 if packing.symmetric else Type.Q4_1


def matrix_type(quantization: Quantization, asked: str | None) -> Type:
    """The type of the blocks' matrices."""
    if asked is not None and asked.lower() not in _CHOICES:
        raise StokerError(f"Unknown --type '{asked}'. Choose from: {', '.join(_CHOICES)}.")
    own, method = _own_type(quantization.packing), quantization.method
    kind = _CHOICES[asked.lower()] if asked else own or Type.F16
    if quantization and kind == Type.Q4_0 and own != Type.Q4_0:
        raise StokerError(
            f"Q4_0 does not have the levels of this {method} model, and rounding it again would add to the error. "
            "Leave out --type, or export the original, or quantise that with --method gptq --group 32 --symmetric."
        )
    if quantization and own is None:
        unpacked = f"unpacked to {kind.name}. --type q8_0 is half the size"
        then = "rounded once more, to Q8_0" if kind == Type.Q8_0 else unpacked
        log.warning("GGUF has no type for %s, so the weights are %s.", method, then)
    return kind


def type_of(entry: Entry, matrices: Type) -> Type:
    """The embedding and the head suffer most from rounding, so they keep at least 8 bits."""
    if len(entry.shape) == 1 or entry.source == "positions.weight":
        return Type.F32
    if matrices in FLOATS:
        return matrices
    if entry.shape[1] % BLOCK:
        return Type.F16
    return matrices if entry.info.role == "matrix" else Type.Q8_0


def size_of(entry: Entry, kind: Type) -> int:
    weights, size = GGML_QUANT_SIZES[kind]
    return math.prod(entry.shape) // weights * size


def encoded(entry: Entry, rows: Tensor, kind: Type, marks: Tensor | None) -> NDArray[np.generic]:
    """`marks` are those of a packed matrix's outliers."""
    packing = entry.info.packing
    values = packing.unpack(rows, entry.shape[1], marks=marks) if packing else rows.float().reshape(entry.shape)
    if not values.abs().max() <= torch.finfo(torch.float32 if kind in (Type.F32, Type.BF16) else torch.float16).max:
        raise StokerError(
            f"{entry.source} has values that are no numbers or too large for GGUF's 16 bits. If the run diverged, "
            "export an earlier checkpoint. Otherwise use --type bf16 or --format hf."
        )
    if packing and _own_type(packing) and kind not in FLOATS:
        return _repacked(packing, rows, entry.shape[1], kind).numpy()
    return quantize(values.numpy(), kind)


def _repacked(packing: Packing, data: Tensor, columns: int, kind: Type) -> Tensor:
    """A packed matrix as GGUF's blocks, with the same levels."""
    levels, grid = packing.parts(data, columns)
    groups = torch.arange(0, columns, BLOCK) // packing.layout(columns).group
    scales, zeros = (part[:, groups, None] for part in grid)  # (rows, blocks, 1)
    levels = levels.unflatten(1, (-1, BLOCK))
    if kind == Type.Q8_0:
        codes = levels.to(torch.int8) - zeros.to(torch.int8)
    else:  # the block's first half is in the low bits
        codes = levels[..., : BLOCK // 2] + 16 * levels[..., BLOCK // 2 :]
    header = torch.cat([scales, -zeros * scales], 2) if kind == Type.Q4_1 else scales
    return torch.cat([header.half().contiguous().view(torch.uint8), codes.view(torch.uint8)], 2)
