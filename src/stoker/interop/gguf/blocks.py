"""A tensor's values in one of GGUF's types.

A block of 32 weights is an fp16 scale, in Q4_1 an fp16 offset, and the codes. Stoker's groups are whole blocks, and
fp16 has more digits than the bf16 of its scales, so the integer levels of a quantised model carry over.
"""

import math

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quantize
from numpy.typing import NDArray
from torch import Tensor

from stoker.errors import StokerError
from stoker.interop.gguf.architecture import Entry
from stoker.messages import log
from stoker.quant import Packing, Quantization

Type = GGMLQuantizationType

BLOCK = 32
_CHOICES = {"f16": Type.F16, "q8_0": Type.Q8_0, "q4_0": Type.Q4_0, "bf16": Type.BF16}
FLOATS = (Type.F16, Type.BF16)


def _own_type(packing: Packing | None) -> Type | None:
    """The smallest type that has these levels."""
    if packing is None or packing.outliers or packing.code not in ("int4", "int8"):
        return None
    return Type.Q8_0 if packing.code == "int8" else Type.Q4_0 if packing.symmetric else Type.Q4_1


def matrix_type(quantization: Quantization, asked: str | None) -> Type:
    """Of the blocks' matrices."""
    if asked is not None and asked.lower() not in _CHOICES:
        raise StokerError(f"Unknown --type '{asked}'. Choose from: {', '.join(_CHOICES)}.")
    own, method = _own_type(quantization.packing), quantization.method
    kind = _CHOICES[asked.lower()] if asked else own or Type.F16
    if quantization and kind == Type.Q4_0 != own:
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
        return _carried_over(packing, rows, entry.shape[1], kind).numpy()
    return quantize(values.numpy(), kind)


def _carried_over(packing: Packing, data: Tensor, columns: int, kind: Type) -> Tensor:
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
