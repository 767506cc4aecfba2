"""First values that are neither constant nor normal: those that set a recurrence's time scales."""

import math
from typing import Literal

import torch
from torch import Tensor

Start = Literal["steps", "mode_rates", "head_rates", "mixes", "decays", "bonuses"]
STEPS = (1e-3, 1e-1)  # the range of a state-space model's first step sizes


def first_values(start: Start, shape: tuple[int, ...], depth: float) -> Tensor:
    """Each varies along its last dimension. `depth` is the layer over the number of layers."""
    count = shape[-1]
    index, share = torch.arange(count, device="cpu"), torch.linspace(0, 1, count, device="cpu")
    if start == "steps":  # before the softplus
        values = (STEPS[0] * (STEPS[1] / STEPS[0]) ** share).expm1().log()
    elif start == "mode_rates":  # S4D-Real's
        values = (index + 1.0).log()
    elif start == "head_rates":  # from 1 to 16, in an order that does not follow the steps
        values = (1 + 15 * (index * (math.sqrt(5) - 1) / 2 % 1)).log()
    elif start == "mixes":  # the rest are RWKV's: deeper layers look less at the token before, and remember longer
        values = (index / count) ** (1 - depth)
    elif start == "decays":
        values = -5 + 8 * share ** (0.7 + 1.3 * depth)
    else:
        values = math.log(0.3) + 0.5 * ((index + 1) % 3 - 1)
    return values.expand(shape).clone()
