"""S4D-Lin with a zero-order hold (Gu et al. 2022), gated as in Mehta et al. 2022.

The step and the poles are stored as offsets from their first values, since bf16 would lose a pole's phase.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker import kernels
from stoker.kernels.backend import upcast
from stoker.model.context import LayerContext
from stoker.model.linear import Linear
from stoker.model.spec import LayerSpec
from stoker.model.sublayer import Costs, Precision, Sublayer, parameter
from stoker.registry import register

SMALLEST_STEP, LARGEST_STEP = 1e-3, 1e-1  # of a state-space model's first step sizes
_USUAL_MODES = 32


@register("mixer", "s4")
class DiagonalS4(Sublayer):
    verified = True

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__()
        width, self.modes = spec.width, spec.ssm.modes or _USUAL_MODES
        self.input = Linear(width, (width, width))
        self.step = parameter("bias", width)
        self.skip = parameter("gain", width)
        self.poles = parameter("bias", width, 2 * self.modes)  # as complex pairs, like the readout
        self.readout = parameter("bias", width, 2 * self.modes, std=0.5**0.5)
        self.out = Linear(width, width, writes_residual=True)

        self.state_shapes = {"scan": (width, self.modes, 2)}
        self.state_flops = 8 * width * self.modes

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        x, gate = self.input(x).chunk(2, -1)
        damping, frequency = upcast(self.poles).unflatten(1, (-1, 2)).unbind(2)
        real, imaginary = upcast(self.readout).unflatten(1, (-1, 2)).unbind(2)
        first_steps = torch.linspace(math.log(SMALLEST_STEP), math.log(LARGEST_STEP), len(damping), device=x.device)
        step = (first_steps + upcast(self.step)).exp()[:, None]
        poles = torch.complex(-0.5 * damping.exp(), math.pi * torch.arange(self.modes, device=x.device) + frequency)
        # Each mode stands for its conjugate too.
        weight = 2 * torch.complex(real, imaginary) * (step * poles).expm1() / poles
        mixed = context.view.scan("scan", kernels.diagonal_scan, x, step * poles, weight)
        return self.out(torch.addcmul(mixed, x, self.skip) * F.silu(gate))

    def training_costs(self, precision: Precision) -> Costs:
        channels = self.out.in_features
        return Costs(precision.itemsize * 5 * channels, scan_bytes=117 * channels * (1 + self.modes / _USUAL_MODES) / 2)
