"""The hashes of `stoker.kernels.dropout`, for use inside kernels."""

import triton
import triton.language as tl

from stoker.kernels import rng as dropout
from stoker.kernels.gpu.common import Block, Scalar

MIX_1, MIX_2, GOLDEN = (tl.constexpr(word) for word in (dropout.MIX_1, dropout.MIX_2, dropout.GOLDEN))


@triton.jit
def mix(x: Block) -> Block:
    x = (x ^ ((x >> 16) & 0xFFFF)) * MIX_1
    x = (x ^ ((x >> 13) & 0x7FFFF)) * MIX_2
    return x ^ ((x >> 16) & 0xFFFF)


@triton.jit
def drop(x: Block, key: Block, column: Block, salt: Scalar, threshold: Scalar, boost: Scalar) -> Block:
    keep = mix(mix(mix(key) + salt) + column * GOLDEN) >= threshold
    return tl.where(keep, x * boost, 0.0)


@triton.jit
def query_word(key: Block, salt: Scalar, head: Scalar) -> Block:
    return mix(key + mix(mix(~salt) + head)) | 1


@triton.jit
def position_word(position: Block) -> Block:
    return mix(position + GOLDEN) | 1
