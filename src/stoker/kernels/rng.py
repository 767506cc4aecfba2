"""Dropout masks as a pure function of a key for each row.

No mask is stored and no generator has state. The backward pass recomputes the mask, a CUDA graph
replays with new keys, and a row drops the same elements in whichever micro-batch it lands.
"""

from typing import TypeVar

import torch
from torch import Tensor

# The multipliers of MurmurHash3's finaliser, and 2**32 over the golden ratio, as signed 32-bit integers.
MIX_1, MIX_2, GOLDEN = (word - 2**32 for word in (0x85EBCA6B, 0xC2B2AE35, 0x9E3779B9))
_UNMIX_1, _UNMIX_2 = (pow(word, -1, 2**32) for word in (MIX_1, MIX_2))

Word = TypeVar("Word", Tensor, int)  # of a Python integer, only the low 32 bits count


def mix(x: Word) -> Word:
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


def keep_mask(keys: Tensor, salt: int, width: int, rate: float) -> Tensor:
    """keys: (...) int32. Returns (..., width) bool. `salt` tells apart sites that share keys."""
    columns = torch.arange(width, device=keys.device, dtype=torch.int32)
    row = mix(mix(keys) + salt)
    return mix(row[..., None] + columns * GOLDEN) >= threshold(rate)


def attention_keep_mask(keys: Tensor, salt: int, heads: int, positions: int, rate: float) -> Tensor:
    """keys: (batch, queries) int32. Returns (batch, heads, queries, positions) bool.

    Scores outnumber activations, so each costs one multiplication: of an odd word for its query and head,
    and an odd word for its position. That is multiply-shift hashing (Dietzfelbinger et al. 1997).
    """
    head, position = (torch.arange(size, device=keys.device, dtype=torch.int32) for size in (heads, positions))
    site = mix(mix(head.new_full((1,), ~salt)) + head)
    query_word = mix(keys[:, None, :] + site[:, None]) | 1
    return query_word[..., None] * (mix(position + GOLDEN) | 1) >= threshold(rate)


def salt_from_head(salt: int, first_head: int) -> int:
    """The salt with which the heads from `first_head` on, numbered from 0, drop what they do among all heads."""
    shifted = ~_unmix(mix(~salt) + first_head)
    return (shifted + 2**31) % 2**32 - 2**31


def row_keys(x: Tensor, shape: torch.Size, rate: float, keys: Tensor | None) -> Tensor | None:
    """The checked keys for rows of this shape: None without dropout, and random if none are given."""
    if not 0 <= rate < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, not {rate}")
    if not rate:
        return None
    if keys is None:
        return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=x.device)
    if keys.shape != shape or keys.dtype != torch.int32:
        raise ValueError(f"keys must be int32 of the shape {tuple(shape)}")
    return keys
