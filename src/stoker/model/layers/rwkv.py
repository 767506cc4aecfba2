"""RWKV-4's mixer and its feed-forward (Peng et al. 2023). Both blend each token with the one before it."""

import math

import torch
from torch import Tensor

from stoker import kernels
from stoker.kernels.backend import upcast
from stoker.model.context import LayerContext
from stoker.model.linear import Linear, fused_feed_forward
from stoker.model.spec import LayerSpec
from stoker.model.sublayer import Costs, Precision, Sublayer, parameter
from stoker.registry import register


def _initial_mixes(count: int, depth: float) -> Tensor:
    """Deeper layers look less at the token before."""
    return (torch.arange(count) / count) ** (1 - depth)


def _initial_decays(count: int, depth: float) -> Tensor:
    """Deeper layers remember longer."""
    return -5 + 8 * torch.linspace(0, 1, count) ** (0.7 + 1.3 * depth)


def _initial_bonuses(count: int, depth: float) -> Tensor:
    return math.log(0.3) + 0.5 * ((torch.arange(count) + 1) % 3 - 1)


def _token_shift(x: Tensor, mixes: Tensor, context: LayerContext, name: str) -> list[Tensor]:
    """For each row of `mixes`, a blend of each token with the one before it."""
    taps = torch.stack([1 - mixes, mixes], 2)
    return [context.view.scan(f"{name}{index}", kernels.causal_conv, x, each) for index, each in enumerate(taps)]


@register("mixer", "rwkv")
class TimeMix(Sublayer):
    verified = True

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__()
        width = spec.width
        self.mixes = parameter("bias", (1, 1, 1), width, special_init=_initial_mixes)
        self.log_decay = parameter("bias", width, special_init=_initial_decays)
        self.bonus = parameter("bias", width, special_init=_initial_bonuses)
        self.key = Linear(width, width)
        self.value = Linear(width, width)
        self.gate = Linear(width, width)
        self.out = Linear(width, width, writes_residual=True)

        self.state_shapes = {"scan": (3, width), "time0": (1, width), "time1": (1, width), "time2": (1, width)}
        self.state_flops = 12 * width

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        k, v, gate = _token_shift(x, self.mixes, context, "time")
        decay = -upcast(self.log_decay).exp()
        mean = context.view.scan("scan", kernels.wkv, self.key(k), self.value(v), decay, self.bonus)
        return self.out(self.gate(gate).sigmoid() * mean)

    def training_costs(self, precision: Precision) -> Costs:
        width = self.out.in_features
        return Costs(precision.itemsize * 8 * width, scan_bytes=69 * width)


@register("feed_forward", "rwkv")
class ChannelMix(Sublayer):
    verified = True

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__()
        self.spec, width = spec, spec.width
        self.mixes = parameter("bias", (1, 1), width, special_init=_initial_mixes)
        self.gate = Linear(width, width)
        self.up = Linear(width, spec.up_widths)
        self.down = Linear(spec.hidden, width, writes_residual=True)

        self.state_shapes = {"channel0": (1, width), "channel1": (1, width)}

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        x, gate = _token_shift(x, self.mixes, context, "channel")
        y = fused_feed_forward(x, self.up, self.down, self.spec.activation)
        return self.gate(gate).sigmoid() * y

    def training_costs(self, precision: Precision) -> Costs:
        return Costs(precision.itemsize * (4 * self.spec.width + sum(self.spec.up_widths) + self.spec.hidden))
