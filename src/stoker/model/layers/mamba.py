"""Mamba's selective state space (Gu and Dao 2023)."""

import math

import torch
from torch import Tensor

from stoker import kernels
from stoker.kernels.backend import upcast
from stoker.model.context import LayerContext
from stoker.model.layers.s4 import LARGEST_STEP, SMALLEST_STEP
from stoker.model.linear import Linear
from stoker.model.spec import LayerSpec, ModelSpec
from stoker.model.sublayer import Costs, Precision, Sublayer, parameter
from stoker.registry import register

_USUAL_MODES = 16


def initial_steps(count: int, depth: float) -> Tensor:
    """Step sizes that are evenly spaced in ratio, as they are before the softplus."""
    return (SMALLEST_STEP * (LARGEST_STEP / SMALLEST_STEP) ** torch.linspace(0, 1, count)).expm1().log()


def _initial_rates(count: int, depth: float) -> Tensor:
    """S4D-Real's."""
    return (torch.arange(count) + 1.0).log()


@register("mixer", "mamba")
class Mamba(Sublayer):
    verified = True

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__()
        channels, taps = spec.ssm.expand * spec.width, spec.ssm.taps
        modes, step_rank = self.modes(spec), self.step_rank(spec)
        self.selected = (step_rank, modes, modes)  # the step sizes, B and C
        self.input = Linear(spec.width, (channels, channels))
        self.conv = parameter("bias", channels, taps, std=(3 * taps) ** -0.5)
        self.conv_bias = parameter("bias", channels)
        self.select = Linear(channels, self.selected)
        self.step = Linear(step_rank, channels)
        self.step.bias = parameter("bias", channels, special_init=initial_steps)
        self.log_rate = parameter("bias", channels, modes, special_init=_initial_rates)
        self.skip = parameter("gain", channels)
        self.out = Linear(channels, spec.width, writes_residual=True)

        self.state_shapes = {"conv": (taps - 1, channels), "scan": (channels, modes)}
        self.state_flops = 4 * channels * modes

    @staticmethod
    def modes(spec: ModelSpec | LayerSpec) -> int:
        return spec.ssm.modes or _USUAL_MODES

    @staticmethod
    def step_rank(spec: ModelSpec | LayerSpec) -> int:
        return spec.ssm.step_rank or math.ceil(spec.width / 16)

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        x, gate = self.input(x).chunk(2, -1)
        x = context.view.scan("conv", kernels.causal_conv, x, self.conv, self.conv_bias, True)
        step, b, c = self.select(x).split(self.selected, -1)
        rate = -upcast(self.log_rate).exp()
        mixed = context.view.scan("scan", kernels.selective_scan, x, self.step(step), rate, b, c, self.skip, gate)
        return self.out(mixed)

    def training_costs(self, precision: Precision) -> Costs:
        channels, modes = self.log_rate.shape
        saved = 5 * channels + sum(self.selected)
        return Costs(precision.itemsize * saved, scan_bytes=146 * channels * (1 + modes / _USUAL_MODES) / 2)
