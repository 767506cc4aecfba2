"""Random numbers as a hash of a seed for each row, for dropout's masks and for sampling.

No mask is stored and no generator has state. The backward pass recomputes the mask, a CUDA graph replays with new
seeds, and a row drops the same elements in whichever micro-batch it lands. The ops call these seeds `keys`.
"""

from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# The multipliers of MurmurHash3's finaliser, and 2**32 over the golden ratio, as signed 32-bit integers.
MIX_1, MIX_2, GOLDEN = (word - 2**32 for word in (0x85EBCA6B, 0xC2B2AE35, 0x9E3779B9))
_UNMIX_1, _UNMIX_2 = (pow(word, -1, 2**32) for word in (MIX_1, MIX_2))
ALMOST_ONE = 1 - 2**-24  # the largest fp32 below 1, which bounds a uniform number

Word = TypeVar("Word", Tensor, NDArray[np.int32], int)  # of a Python integer, only the low 32 bits count


def mix(x: Word) -> Word:
    """MurmurHash3's finaliser, a bijection on 32 bits."""
    # PyTorch has no arithmetic on uint32. Products wrap alike; the masks make the shifts logical.
    x = (x ^ ((x >> 16) & 0xFFFF)) * MIX_1
    x = (x ^ ((x >> 13) & 0x7FFFF)) * MIX_2
    return x ^ ((x >> 16) & 0xFFFF)


def _unmix(x: int) -> int:
    """The inverse of `mix`."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * _UNMIX_2
    x = (x ^ ((x >> 13) & 0x7FFFF) ^ ((x >> 26) & 0x3F)) * _UNMIX_1
    return x ^ ((x >> 16) & 0xFFFF)


def threshold(rate: float) -> int:
    """An element is kept if its hash, as a signed 32-bit integer, is at least this."""
    return min(round(rate * 2**32), 2**32 - 1) - 2**31


def keep_mask(seeds: Tensor, salt: int, width: int, rate: float) -> Tensor:
    """seeds: (...) int32. Returns (..., width) bool. `salt` tells apart layers that share seeds."""
    columns = torch.arange(width, device=seeds.device, dtype=torch.int32)
    row = mix(mix(seeds) + salt)
    return mix(row[..., None] + columns * GOLDEN) >= threshold(rate)


def attention_keep_mask(seeds: Tensor, salt: int, heads: int, positions: int, rate: float) -> Tensor:
    """seeds: (batch, queries) int32. Returns (batch, heads, queries, positions) bool.

    Scores outnumber activations, so each costs one multiplication: of an odd word for its query and head,
    and an odd word for its position. That is multiply-shift hashing (Dietzfelbinger et al. 1997).
    """
    head, position = (torch.arange(size, device=seeds.device, dtype=torch.int32) for size in (heads, positions))
    head_hash = mix(mix(head.new_full((1,), ~salt)) + head)
    query_word = mix(seeds[:, None, :] + head_hash[:, None]) | 1
    return query_word[..., None] * (mix(position + GOLDEN) | 1) >= threshold(rate)


def salt_from_head(salt: int, first_head: int) -> int:
    """The salt with which the heads from `first_head` on, numbered from 0, drop what they do among all heads."""
    shifted = ~_unmix(mix(~salt) + first_head)
    return (shifted + 2**31) % 2**32 - 2**31


def row_seeds(x: Tensor, shape: torch.Size, rate: float, seeds: Tensor | None) -> Tensor | None:
    """Returns the checked seeds for rows of this shape: None without dropout, and random if none are given."""
    if not 0 <= rate < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, not {rate}")
    if not rate:
        return None
    if seeds is None:
        return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=x.device)
    if seeds.shape != shape or seeds.dtype != torch.int32:
        raise ValueError(f"keys must be int32 of the shape {tuple(shape)}")
    return seeds
