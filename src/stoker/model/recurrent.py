"""Mixers whose memory of the past has one size, however long the sequence is. The view holds that state."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker import kernels
from stoker.kernels.backend import widen
from stoker.model.init import STEPS
from stoker.model.layers import Linear, Rotation
from stoker.model.spec import ModelSpec
from stoker.model.view import SequenceView


def _empty(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


class _Mixer(nn.Module):
    """Between a projection `input`, whose rows are `segments`, and a projection `out` from `channels`."""

    def __init__(self, spec: ModelSpec, kind: str, channels: int) -> None:
        super().__init__()
        self.spec, self.segments = spec, spec.input_widths(kind)
        self.input = Linear(spec.width, sum(self.segments), bias=False)
        self.out = Linear(channels, spec.width, bias=False)


class LinearAttention(_Mixer):
    """Katharopoulos et al. 2020. Each head's output is normalised, which cancels the paper's denominator and bounds
    the gradients (Qin et al. 2022)."""

    def __init__(self, spec: ModelSpec, site: int) -> None:
        super().__init__(spec, "linear", spec.heads * spec.head_size)
        self.norm = _empty(spec.head_size)

    def forward(self, x: Tensor, view: SequenceView, rotation: Rotation | None, keys: Tensor | None) -> Tensor:
        heads, size = self.spec.heads, self.spec.head_size
        qk, v = self.input(x).unflatten(-1, (-1, size)).split([2 * heads, heads], 2)
        qk = (F.elu(qk) + 1) * size**-0.5
        q, k = (qk if rotation is None else kernels.rotate(qk, 0, *rotation)).chunk(2, 2)
        mixed = view.scan("scan", kernels.linear_scan, q, k, v)
        return self.out(kernels.add_norm(mixed, None, self.norm, eps=self.spec.norm_eps)[0].flatten(2))


class DiagonalS4(_Mixer):
    """S4D-Lin with a zero-order hold (Gu et al. 2022), gated as in Mehta et al. 2022.

    The step and the poles are stored as offsets from their first values, since bf16 would lose a pole's phase.
    """

    def __init__(self, spec: ModelSpec, site: int) -> None:
        super().__init__(spec, "s4", spec.width)
        modes = spec.ssm.modes_of("s4")
        self.step, self.skip = _empty(spec.width), _empty(spec.width)
        self.poles, self.readout = _empty(spec.width, 2 * modes), _empty(spec.width, 2 * modes)  # as complex pairs

    def forward(self, x: Tensor, view: SequenceView, rotation: Rotation | None, keys: Tensor | None) -> Tensor:
        x, gate = self.input(x).chunk(2, -1)
        (damping, turning), readout = (widen(w).unflatten(1, (-1, 2)).unbind(2) for w in (self.poles, self.readout))
        steps = torch.linspace(math.log(STEPS[0]), math.log(STEPS[1]), len(damping), device=x.device)
        step = (steps + widen(self.step)).exp()[:, None]
        poles = torch.complex(-0.5 * damping.exp(), math.pi * torch.arange(damping.shape[1], device=x.device) + turning)
        weight = 2 * torch.complex(*readout) * (step * poles).expm1() / poles  # each mode stands for its conjugate too
        mixed = view.scan("scan", kernels.diagonal_scan, x, step * poles, weight)
        return self.out(torch.addcmul(mixed, x, self.skip) * F.silu(gate))


class Mamba(_Mixer):
    """Gu and Dao 2023."""

    def __init__(self, spec: ModelSpec, site: int) -> None:
        channels, modes = spec.ssm.expand * spec.width, spec.ssm.modes_of("mamba")
        super().__init__(spec, "mamba", channels)
        self.conv, self.conv_bias = _empty(channels, spec.ssm.taps), _empty(channels)
        self.selected = (spec.step_rank, modes, modes)
        self.select, self.step = Linear(channels, sum(self.selected), bias=False), Linear(spec.step_rank, channels)
        self.log_rate, self.skip = _empty(channels, modes), _empty(channels)

    def forward(self, x: Tensor, view: SequenceView, rotation: Rotation | None, keys: Tensor | None) -> Tensor:
        x, gate = self.input(x).chunk(2, -1)
        x = view.scan("conv", kernels.causal_conv, x, self.conv, self.conv_bias, True)
        step, b, c = self.select(x).split(self.selected, -1)
        rate = -widen(self.log_rate).exp()
        return self.out(view.scan("scan", kernels.selective_scan, x, self.step(step), rate, b, c, self.skip, gate))


class Mamba2(_Mixer):
    """Dao and Gu 2024."""

    def __init__(self, spec: ModelSpec, site: int) -> None:
        super().__init__(spec, "mamba2", spec.ssm.expand * spec.width)
        channels, *convolved, heads = self.segments
        self.conv, self.conv_bias = _empty(sum(convolved), spec.ssm.taps), _empty(sum(convolved))
        self.step_bias, self.log_rate, self.skip = _empty(heads), _empty(heads), _empty(heads)
        self.norm = _empty(channels)

    def forward(self, x: Tensor, view: SequenceView, rotation: Rotation | None, keys: Tensor | None) -> Tensor:
        channels, *convolved, heads = self.segments
        gate, x, step = self.input(x).split([channels, sum(convolved), heads], -1)
        x, b, c = view.scan("conv", kernels.causal_conv, x, self.conv, self.conv_bias, True).split(convolved, -1)
        x, (b, c) = x.unflatten(-1, (heads, -1)), (each.unflatten(-1, (self.spec.ssm.groups, -1)) for each in (b, c))
        step = F.softplus(widen(step) + self.step_bias)
        decay = step * -widen(self.log_rate).exp()
        mixed = view.scan("scan", kernels.linear_scan, c, b, x * step[..., None].to(x.dtype), decay)
        gated = torch.addcmul(mixed, x, self.skip[:, None]).flatten(2) * F.silu(gate)
        groups, norm = self.spec.ssm.groups, partial(kernels.add_norm, eps=self.spec.norm_eps)
        if groups == 1:
            return self.out(norm(gated, None, self.norm)[0])
        # Not on slices of the gains: their gradients may come on a side stream, which nothing may read from.
        normed, _ = norm(gated.unflatten(-1, (groups, -1)), None, gated.new_ones(channels // groups))
        return self.out(normed.flatten(2) * self.norm)


def _shifted(x: Tensor, mixes: Tensor, view: SequenceView, name: str) -> list[Tensor]:
    """For each row of `mixes`, a blend of each token with the one before it."""
    taps = torch.stack([1 - mixes, mixes], 2)
    return [view.scan(f"{name}{index}", kernels.causal_conv, x, each) for index, each in enumerate(taps)]


class TimeMix(nn.Module):
    """RWKV-4's mixer (Peng et al. 2023)."""

    def __init__(self, spec: ModelSpec, site: int) -> None:
        super().__init__()
        self.mixes, self.log_decay, self.bonus = _empty(3, spec.width), _empty(spec.width), _empty(spec.width)
        self.key, self.value, self.gate, self.out = (Linear(spec.width, spec.width, bias=False) for _ in range(4))

    def forward(self, x: Tensor, view: SequenceView, rotation: Rotation | None, keys: Tensor | None) -> Tensor:
        k, v, gate = _shifted(x, self.mixes, view, "time")
        decay = -widen(self.log_decay).exp()
        mean = view.scan("scan", kernels.wkv, self.key(k), self.value(v), decay, self.bonus)
        return self.out(self.gate(gate).sigmoid() * mean)


class ChannelMix(nn.Module):
    """RWKV-4's feed-forward, which also sees the token before."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.activation, self.mixes = spec.activation, _empty(2, spec.width)
        self.up, self.gate = (Linear(spec.width, rows, bias=False) for rows in (sum(spec.up_widths), spec.width))
        self.down = Linear(spec.hidden, spec.width, bias=False)

    def forward(self, x: Tensor, view: SequenceView) -> Tensor:
        x, gate = _shifted(x, self.mixes, view, "channel")
        y = kernels.feed_forward(x, self.up.weight, None, self.down.weight, None, self.activation)
        return self.gate(gate).sigmoid() * y


def state_shapes(spec: ModelSpec, layer: int) -> dict[str, tuple[int, ...]]:
    """What a layer remembers of one sequence, in fp32, by the names that it gives to `view.scan`."""
    kind, ssm, width, shapes = spec.mixer_of(layer), spec.ssm, spec.width, dict[str, tuple[int, ...]]()
    if kind == "linear":
        shapes = {"scan": (spec.heads, spec.head_size, spec.head_size)}
    elif kind == "s4":
        shapes = {"scan": (width, ssm.modes_of(kind), 2)}
    elif kind == "mamba":
        shapes = {"conv": (ssm.taps - 1, ssm.expand * width), "scan": (ssm.expand * width, ssm.modes_of(kind))}
    elif kind == "mamba2":
        _, *convolved, heads = spec.input_widths(kind)
        shapes = {"conv": (ssm.taps - 1, sum(convolved)), "scan": (heads, ssm.modes_of(kind), spec.head_size)}
    elif kind == "rwkv":
        shapes = {"scan": (3, width)} | {f"time{index}": (1, width) for index in range(3)}
    if spec.feed_forward_of(layer) == "rwkv":
        shapes |= {f"channel{index}": (1, width) for index in range(2)}
    return shapes
