"""The angles of rotary positions (Su et al. 2021). `kernels.rotate` applies them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.model.context import RopeCache
from stoker.model.spec import RopeScaling


class Rope(NamedTuple):
    """One layer's rotary settings. Layers with equal ones share their angles in a forward pass."""

    size: int
    base: float
    scaling: RopeScaling
    rotary: bool  # if not, every angle is zero: QK-norm is part of the rotary kernel, so it needs angles too

    def at(self, positions: Tensor) -> RopeCache:
        positions = positions if self.rotary else torch.zeros_like(positions)
        return rope_cos_sin(positions, self.size, self.base, self.scaling)


def rope_cos_sin(positions: Tensor, size: int, base: float, scaling: RopeScaling) -> RopeCache:
    """They are computed on each call, because a stored table would be rounded whenever the model is cast to bf16."""
    pairs = torch.arange(0, size, 2, device=positions.device, dtype=torch.float32)
    frequency = 1.0 / base ** (pairs / size)
    if scaling.factor != 1:
        turns = frequency * (scaling.original_context / (2 * math.pi))
        band = scaling.high_freq_factor - scaling.low_freq_factor
        unchanged = ((turns - scaling.low_freq_factor) / band).clamp(0, 1)
        frequency = torch.lerp(frequency / scaling.factor, frequency, unchanged)
    angles = positions[..., None] * frequency
    return angles.cos(), angles.sin()
