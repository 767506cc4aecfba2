"""Text on its way through a model of which one block at a time is on the device, and what each matrix sees of it.

A block runs as a pipeline's stage of one layer, so this is the model's own forward pass. Between blocks, the residual
stream waits in host memory, and one batch of it visits the device.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

from stoker.kernels import onednn
from stoker.model import ModelSpec, Transformer
from stoker.model.linear import Linear
from stoker.model.transformer import materialise
from stoker.scoring import Windows

BATCH_TOKENS = {"cuda": 2**13, "mps": 2**12, "cpu": 2**11}
_PANELS = 6  # of columns, in which the second moments are summed


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in full fp32, whichever kernels the model runs on."""
    return onednn.linear(x, weight, None) if onednn.is_faster(x, weight) else x @ weight.T


@dataclass(frozen=True)
class Placement:
    """Where the forward pass runs, and in what."""

    device: torch.device
    dtype: torch.dtype

    def put(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, self.dtype if weight.is_floating_point() else weight.dtype)

    def stage(self, spec: ModelSpec, weights: Mapping[str, Tensor], layer_idx: int) -> Transformer:
        """A model of one block. The first has the embedding too, and the last has the last norm and the head."""
        with torch.device("meta"):
            stage = Transformer(spec, range(layer_idx, layer_idx + 1))
        return materialise(stage, {name: self.put(weights[name]) for name in stage.state_dict()}, {}).eval()


@dataclass
class Batch:
    tokens: Tensor  # (rows, length)
    targets: Tensor  # negative in the padding
    residual: Tensor | None = None  # (rows, length, width): before the next block; after the last, the hidden states

    def through(self, stage: Transformer) -> Tensor:
        residual = None if self.residual is None else self.residual.to(stage.device)
        return stage(self.tokens.to(stage.device), residual=residual)


class Activations:
    """The residual stream of a whole text between two blocks, as batches in host memory."""

    def __init__(self, windows: Windows, device: torch.device) -> None:
        batches = windows.batches(BATCH_TOKENS[device.type])
        self._batches = [Batch(*windows.tensors(batch, torch.device("cpu"))) for batch in batches]

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._batches)

    def advance(self, stage: Transformer) -> None:
        for batch in self:
            batch.residual = batch.through(stage).cpu()


@dataclass
class InputStats:
    """Of one matrix, in fp32. A change D to the matrix adds `trace(D @ moments @ D.T)` to its squared error."""

    sizes: Tensor  # (columns,): the sum of |x|
    peaks: Tensor  # (columns,): the largest |x|
    moments: Tensor | None  # (columns, columns): the sum of x xᵀ, which is the error's Hessian up to a factor

    @classmethod
    def empty(cls, columns: int, device: torch.device, with_moments: bool) -> Self:
        zeros = partial(torch.zeros, device=device)
        return cls(zeros(columns), zeros(columns), zeros(columns, columns) if with_moments else None)

    def add(self, x: Tensor) -> None:
        """x: (tokens, columns)."""
        x = x.float()
        sizes = x.abs()
        self.sizes += sizes.sum(0)
        self.peaks = torch.maximum(self.peaks, sizes.amax(0))
        if self.moments is not None:
            step = -(-x.shape[1] // _PANELS)
            for start in range(0, x.shape[1], step):
                self.moments[start:, start : start + step].addmm_(x[:, start:].T, x[:, start : start + step])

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


class _ObservedLinear(Linear):
    """It reports its inputs, which a fused kernel would never form."""

    fusable = False

    def __init__(self, linear: Linear, observe: Callable[[Tensor], None]) -> None:
        self._take_over(linear)
        self._observe = observe

    def forward(self, x: Tensor) -> Tensor:
        self._observe(x)
        return super().forward(x)


def collect_stats(
    stage: Transformer, activations: Activations, with_moments: bool, advance: bool
) -> dict[str, InputStats]:
    """Run the text through a stage of one block, which is used up. The keys are the linear layers' names in it."""
    block = next(iter(stage.blocks))
    stats: dict[str, InputStats] = {}

    def observe(name: str, x: Tensor) -> None:
        if x.shape[:2] == batch.tokens.shape:  # a plug-in may give a layer other rows than the tokens'
            x = x.flatten(0, 1)[unpadded]
        stats[name].add(x.flatten(0, -2))

    for name, linear in list(block.named_modules()):
        if isinstance(linear, Linear) and name.startswith(("mixer.", "feed_forward.")):
            stats[name] = InputStats.empty(linear.in_features, stage.device, with_moments)
            block.set_submodule(name, _ObservedLinear(linear, partial(observe, name)))
    for batch in activations:
        unpadded = (batch.targets >= 0).flatten().nonzero()[:, 0].to(stage.device)
        residual = batch.through(stage)
        if advance:
            batch.residual = residual.cpu()
    for each in stats.values():
        each.finish()
    return stats
