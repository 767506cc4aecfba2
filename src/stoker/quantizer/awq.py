"""AWQ (Lin et al. 2024): enlarge the columns whose inputs are large, so that rounding costs them less; then clip.

Both searches judge a candidate by the layer's squared error on the calibration text. That comes from the inputs'
second moments, so its cost does not grow with the text.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.kernels.packed import in_groups
from stoker.quant import Grid, Packing
from stoker.quantizer.layerwise import product
from stoker.quantizer.scale_folding import relative

_STRENGTHS = [step / 20 for step in range(20)]  # 0 is plain rounding
_RANGES = [1 - step / 20 for step in range(10)]  # 1 clips nothing


def best_scales(weight: Tensor, sizes: Tensor, moments: Tensor, packing: Packing) -> Tensor:
    """The best power of the inputs' mean `sizes`."""
    sizes = relative(sizes)
    sizes /= sizes.min().sqrt()  # so that the scales lie evenly around 1

    def error(scales: Tensor) -> float:
        scaled = weight * scales
        change = _change(scaled, packing, packing.fit(scaled)).flatten(1)[:, : len(scales)] / scales
        return product(change, moments).mul_(change).sum().item()

    return min((sizes**strength for strength in _STRENGTHS), key=error)


def clipped_grid(weight: Tensor, moments: Tensor, packing: Packing) -> Grid:
    """For each group, the share of its range that gives the least error in that group's part of the output."""
    columns = weight.shape[1]
    group = min(packing.layout(columns).group, columns)
    squares = (moments[at : at + group, at : at + group] for at in range(0, columns, group))
    blocks = torch.stack([F.pad(square, (0, group - len(square), 0, group - len(square))) for square in squares])
    grids, errors = [packing.fit(weight * share) for share in _RANGES], []
    for grid in grids:
        change = _change(weight, packing, grid).transpose(0, 1)  # (groups, rows, group)
        errors.append((change @ blocks).mul_(change).sum(2).T)
    return best_grid(grids, errors)


def best_grid(grids: list[Grid], errors: list[Tensor]) -> Grid:
    """For each group, the one with the least error. The errors are (rows, groups)."""
    best = torch.stack(errors).argmin(0, keepdim=True)
    return Grid(*(torch.stack(parts).gather(0, best)[0] for parts in zip(*grids, strict=True)))


def _change(weight: Tensor, packing: Packing, grid: Grid) -> Tensor:
    """What rounding adds: (rows, groups, group)."""
    groups = in_groups(weight, packing.layout(weight.shape[1]).group)
    return packing.nearest(groups, grid.scales[..., None], grid.zeros[..., None]).sub_(groups)
