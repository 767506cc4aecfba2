"""Layers of your own, in plain PyTorch: two mixers and a feed-forward.

    stoker train TEXT --out runs/mine --preset tiny --plugin examples/mixer.py \\
        --set model.mixers=min_gru,short_conv --set model.feed_forwards=squared_mlp --set model.options.taps=8
    stoker generate runs/mine --plugin examples/mixer.py

Each maps x of (batch, length, width) to the same shape, and Stoker puts the norm and the residual around it. An
argument of `__init__` without a default gets the layer's setting of that name. One with a default is an option.
Before a run starts, Stoker checks that each layer gives the same for a whole sequence as token by token.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stoker
from stoker.plugin import LayerContext


@stoker.register("mixer", "short_conv")
class ShortConv(nn.Module):
    """The least that a mixer needs is a causal `forward(x)`. It is given whole documents.

    To generate, the engine keeps its inputs and runs it over all of them for each new token, which is simple and slow.
    """

    def __init__(self, width: int, taps: int = 4) -> None:
        super().__init__()
        self.conv = nn.Conv1d(width, width, taps, padding=taps - 1, groups=width)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        mixed = self.conv(x.mT)[..., : x.shape[1]].mT
        return self.out(F.silu(mixed))


@stoker.register("mixer", "min_gru")
class MinGRU(nn.Module):
    """A recurrence (Feng et al. 2024). It declares its state, so each new token costs the same.

    `context.recur` runs `step` along each sequence. It starts every document from zeros, and in generation it keeps
    the state for each request.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.input = nn.Linear(width, 2 * width)
        self.out = nn.Linear(width, width, bias=False)
        self.state_shapes = {"memory": (width,)}

    def step(self, memory: Tensor, candidate: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
        """From the state and one token of each sequence, all (batch, width), to the output and the new state."""
        memory = memory + gate * (candidate - memory)
        return memory, memory

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        candidate, gate = self.input(x).chunk(2, dim=-1)
        return self.out(context.recur("memory", self.step, candidate, torch.sigmoid(gate)))


@stoker.register("feed_forward", "squared_mlp")
class SquaredMLP(nn.Module):
    """A feed-forward treats each token alone."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.relu(self.up(x)).square())
