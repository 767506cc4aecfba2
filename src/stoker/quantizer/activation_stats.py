"""What the matrices of one block are multiplied by, summed over the calibration text."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stoker import kernels
from stoker.model import Transformer
from stoker.model.adapters.settings import TARGETS
from stoker.model.layers.dense import FeedForward
from stoker.quantizer.layerwise import Walk

_PANELS = 6


@dataclass
class Inputs:
    """Of one matrix, in fp32. A change D to the matrix adds `trace(D @ moments @ D.T)` to its squared error."""

    sizes: Tensor  # (columns,): the sum of |x|
    peaks: Tensor  # (columns,): the largest |x|
    moments: Tensor | None  # (columns, columns): the sum of x xᵀ, which is the error's Hessian up to a factor

    @classmethod
    def none_yet(cls, columns: int, device: torch.device, with_moments: bool) -> "Inputs":
        zeros = partial(torch.zeros, device=device)
        return cls(zeros(columns), zeros(columns), zeros(columns, columns) if with_moments else None)

    def add(self, x: Tensor) -> None:
        """x: (tokens, columns)."""
        x = x.float()
        self.sizes += (sizes := x.abs()).sum(0)
        self.peaks = torch.maximum(self.peaks, sizes.amax(0))
        if self.moments is not None:
            for at in range(0, x.shape[1], step := -(-x.shape[1] // _PANELS)):
                self.moments[at:, at : at + step].addmm_(x[:, at:].T, x[:, at : at + step])

    def finish(self) -> None:
        """`add` leaves out the moments above the diagonal, which is nearly half of the work."""
        if self.moments is not None:
            self.moments.tril_().add_(self.moments.tril(-1).T)

    def divide(self, scales: Tensor) -> None:
        """As if each column of x had been divided by its scale."""
        self.sizes /= scales
        self.peaks /= scales
        if self.moments is not None:
            self.moments.div_(scales).div_(scales[:, None])

    @property
    def finite(self) -> bool:
        return bool(self.sizes.isfinite().all() and (self.moments is None or self.moments.diagonal().isfinite().all()))


class _Unfused(nn.Module):
    """A feed-forward that calls its two layers, which the fused one never does."""

    def __init__(self, fused: FeedForward) -> None:
        super().__init__()
        self.up, self.down, self.activation = fused.up, fused.down, fused.spec.activation

    def forward(self, x: Tensor, context: Any) -> Tensor:
        return self.down(kernels.activate(self.up(x), self.activation))


def observe(stage: Transformer, walk: Walk, with_moments: bool, advance: bool) -> dict[str, Inputs]:
    """Run the walk through a stage of one block, which is used up. The result's keys are those of `TARGETS`."""
    block: Any = next(iter(stage.blocks))
    block.feed_forward = _Unfused(block.feed_forward)
    seen, real = dict[str, Inputs](), torch.empty(0)
    for matrix in TARGETS:
        layer = block.get_submodule(matrix)
        seen[matrix] = inputs = Inputs.none_yet(layer.in_features, stage.device, with_moments)
        layer.register_forward_pre_hook(lambda _, given, inputs=inputs: inputs.add(given[0].flatten(0, 1)[real]))
    for batch in walk:
        real = (batch.targets >= 0).flatten().nonzero()[:, 0].to(stage.device)
        stream = batch.through(stage)
        if advance:
            batch.stream = stream.cpu()
    for inputs in seen.values():
        inputs.finish()
    return seen
