"""Weights that do not train. They have no fp32 master, no gradient and no moments."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from stoker.model import ParameterInfo
from stoker.optim.parts import Part


def hold(
    weights: Iterable[tuple[str, Tensor]],
    table: Mapping[str, ParameterInfo],
    parts: Mapping[str, Part],
    device: torch.device,
    dtype: torch.dtype,
) -> dict[str, Tensor]:
    """This rank's parts of whole weights. Each is packed as it comes, so the unpacked model never exists."""
    held = {}
    for name, weight in weights:
        info, part = table[name], parts[name]
        whole = info.stored(weight, device)
        held[name] = torch.empty(part.shape, device=device, dtype=torch.uint8 if info.packing else dtype)
        for mine, given in part.pairs(held[name], whole):
            mine.copy_(given)
    return held
