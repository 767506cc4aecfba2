"""The hashes of `stoker.kernels.dropout`, for use inside kernels."""

import triton
import triton.language as tl

from stoker.kernels import dropout
from stoker.kernels.gpu.common import Block, Scalar

MIX_1 = tl.constexpr(dropout.MIX_1)
MIX_2 = tl.constexpr(dropout.MIX_2)
GOLDEN = tl.constexpr(dropout.GOLDEN)


@triton.jit
def mix(x: Block) -> Block:
    x = (x ^ ((x >> 16) & 0xFFFF)) * MIX_1
    x = (x ^ ((x >> 13) & 0x7FFFF)) * MIX_2
    return x ^ ((x >> 16) & 0xFFFF)


@triton.jit
def apply_dropout(x: Block, seed: Block, column: Block, salt: Scalar, threshold: Scalar, keep_scale: Scalar) -> Block:
    """Zeroes the elements that `dropout.keep_mask` drops, and multiplies the others by `keep_scale`."""
    keep = mix(mix(mix(seed) + salt) + column * GOLDEN) >= threshold
    return tl.where(keep, x * keep_scale, 0.0)


@triton.jit
def query_hash(seed: Block, salt: Scalar, head: Scalar) -> Block:
    """Attention keeps a score if this times its key's `position_hash` is at least the threshold."""
    return mix(seed + mix(mix(~salt) + head)) | 1


@triton.jit
def position_hash(position: Block) -> Block:
    return mix(position + GOLDEN) | 1
