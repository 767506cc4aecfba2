"""Windows of text on their way through a model, of which only one block is on the device at a time.

A block runs as a pipeline's stage of one layer, so this is the model's own forward pass. Between blocks, the residual
stream waits in host memory, and one batch of it visits the device.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from stoker.kernels import onednn
from stoker.model import ModelSpec, Transformer
from stoker.model.transformer import materialise
from stoker.scoring import Windows

BATCH_TOKENS = {"cuda": 2**13, "mps": 2**12, "cpu": 2**11}


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in full fp32, whichever kernels the model runs on."""
    return onednn.linear(x, weight, None) if onednn.is_faster(x, weight) else x @ weight.T


@dataclass(frozen=True)
class Place:
    """Where the forward pass runs, and in what."""

    device: torch.device
    dtype: torch.dtype

    def put(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, self.dtype if weight.is_floating_point() else weight.dtype)

    def stage(self, spec: ModelSpec, weights: Mapping[str, Tensor], layer: int) -> Transformer:
        """The first has the embedding too, and the last has the last norm and the head."""
        with torch.device("meta"):
            stage = Transformer(spec, range(layer, layer + 1))
        return materialise(stage, {name: self.put(weights[name]) for name in stage.state_dict()}, {}).eval()


@dataclass
class Batch:
    tokens: Tensor  # (rows, length)
    targets: Tensor  # negative in the padding
    stream: Tensor | None = None  # (rows, length, width): before the next block; after the last, the hidden states

    def through(self, stage: Transformer) -> Tensor:
        stream = None if self.stream is None else self.stream.to(stage.device)
        return stage(self.tokens.to(stage.device), None, stream)


class Walk:
    def __init__(self, windows: Windows, device: torch.device) -> None:
        runs = windows.batches(BATCH_TOKENS[device.type])
        self._batches = [Batch(*windows.tensors(run, torch.device("cpu"))) for run in runs]

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._batches)

    def advance(self, stage: Transformer) -> None:
        for batch in self:
            batch.stream = batch.through(stage).cpu()
