"""Dropout masks as a pure function of a key for each row.

No mask is stored and no generator has state. The backward pass recomputes the mask, a CUDA graph
replays with new keys, and a row drops the same elements in whichever micro-batch it lands.
"""

import torch
from torch import Tensor

# The multipliers of MurmurHash3's finaliser, and 2**32 over the golden ratio, as signed 32-bit integers.
MIX_1, MIX_2, GOLDEN = (word - 2**32 for word in (0x85EBCA6B, 0xC2B2AE35, 0x9E3779B9))


def _mix(x: Tensor) -> Tensor:
    # PyTorch has no arithmetic on uint32. Products wrap alike; the masks make the shifts logical.
    x = (x ^ ((x >> 16) & 0xFFFF)) * MIX_1
    x = (x ^ ((x >> 13) & 0x7FFFF)) * MIX_2
    return x ^ ((x >> 16) & 0xFFFF)


def threshold(rate: float) -> int:
    """An element is kept if its hash, as a signed 32-bit integer, is at least this."""
    return min(round(rate * 2**32), 2**32 - 1) - 2**31


def keep_mask(keys: Tensor, salt: int, width: int, rate: float) -> Tensor:
    """keys: (...) int32. Returns (..., width) bool. `salt` tells apart sites that share keys."""
    columns = torch.arange(width, device=keys.device, dtype=torch.int32)
    row = _mix(_mix(keys) + salt)
    return _mix(row[..., None] + columns * GOLDEN) >= threshold(rate)
