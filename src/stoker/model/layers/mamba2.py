"""Mamba-2 (Dao and Gu 2024): linear attention whose heads decay by a step size that depends on the token."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker import kernels
from stoker.kernels.backend import upcast
from stoker.model.context import LayerContext
from stoker.model.layers.mamba import initial_steps
from stoker.model.linear import Linear
from stoker.model.spec import LayerSpec, ModelSpec
from stoker.model.sublayer import Costs, KernelLimit, Precision, Sublayer, parameter
from stoker.registry import register

_USUAL_MODES = 128


def _initial_rates(count: int, depth: float) -> Tensor:
    """From 1 to 16, in an order that does not follow the steps."""
    return (1 + 15 * (torch.arange(count) * (math.sqrt(5) - 1) / 2 % 1)).log()


@register("mixer", "mamba2")
class Mamba2(Sublayer):
    verified = True

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__()
        self.spec, taps, modes = spec, spec.ssm.taps, self.modes(spec)
        self.channels = channels = spec.ssm.expand * spec.width
        self.heads = heads = channels // spec.head_size
        self.convolved = (channels, spec.ssm.groups * modes, spec.ssm.groups * modes)  # x, B and C
        self.input = Linear(spec.width, (channels, *self.convolved, heads))  # the gate, those three and the steps
        self.conv = parameter("bias", self.convolved, taps, std=(3 * taps) ** -0.5)
        self.conv_bias = parameter("bias", self.convolved)
        self.step_bias = parameter("bias", heads, special_init=initial_steps)
        self.log_rate = parameter("bias", heads, special_init=_initial_rates)
        self.skip = parameter("gain", heads)
        self.norm = parameter("gain", channels)
        self.out = Linear(channels, spec.width, writes_residual=True)

        self.state_shapes = {"conv": (taps - 1, sum(self.convolved)), "scan": (heads, modes, spec.head_size)}
        self.state_flops = 4 * channels * modes

    @staticmethod
    def modes(spec: ModelSpec | LayerSpec) -> int:
        return spec.ssm.modes or _USUAL_MODES

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        view, groups, eps = context.view, self.spec.ssm.groups, self.spec.norm_eps
        gate, x, step = self.input(x).split([self.channels, sum(self.convolved), self.heads], -1)
        x, b, c = view.scan("conv", kernels.causal_conv, x, self.conv, self.conv_bias, True).split(self.convolved, -1)
        x, b, c = x.unflatten(-1, (self.heads, -1)), b.unflatten(-1, (groups, -1)), c.unflatten(-1, (groups, -1))
        step = F.softplus(upcast(step) + self.step_bias)
        decay = step * -upcast(self.log_rate).exp()
        mixed = view.scan("scan", kernels.linear_scan, c, b, x * step[..., None].to(x.dtype), decay)
        gated = torch.addcmul(mixed, x, self.skip[:, None]).flatten(2) * F.silu(gate)
        if groups == 1:
            return self.out(kernels.add_norm(gated, None, self.norm, eps=eps)[0])
        # Not on slices of the gains: their gradients may come on a side stream, which nothing may read from.
        ones = gated.new_ones(self.channels // groups)
        normed, _ = kernels.add_norm(gated.unflatten(-1, (groups, -1)), None, ones, eps=eps)
        return self.out(normed.flatten(2) * self.norm)

    @classmethod
    def check_spec(cls, spec: LayerSpec) -> None:
        channels = spec.ssm.expand * spec.width
        if channels % (spec.head_size * spec.ssm.groups):
            raise ValueError(
                f"mamba2 has model.ssm.expand × model.width = {channels} channels, which do not "
                f"divide into model.ssm.groups={spec.ssm.groups} of heads of model.head_size={spec.head_size}."
            )

    def kernel_limits(self) -> list[KernelLimit]:
        from stoker.kernels.gpu.common import MAX_WIDTH
        from stoker.kernels.gpu.linear_attention import MAX_SIZE

        group_size = self.channels // self.spec.ssm.groups
        return [
            KernelLimit("model.head_size", self.spec.head_size, MAX_SIZE),
            KernelLimit("model.ssm.expand × model.width / model.ssm.groups", group_size, MAX_WIDTH),
        ]

    def training_costs(self, precision: Precision) -> Costs:
        copies = 7 if self.spec.ssm.groups > 1 else 6
        saved = copies * self.channels + 2 * sum(self.convolved) + 8 * self.heads
        scan_bytes = 81 * self.channels * (1 + self.modes(self.spec) / _USUAL_MODES) / 2
        return Costs(precision.itemsize * saved, scan_bytes=scan_bytes)
