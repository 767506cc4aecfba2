"""AdamW and Muon over flat buffers.

All weights lie in one fp32 buffer, ordered so that parameters with the same rule are neighbours. The
gradients, the moments and the low-precision copy that the model reads have the same layout. A whole
group is then one kernel launch, and same-shaped matrices are one batched matmul.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from stoker import hardware, kernels
from stoker.kernels.overlap import aside
from stoker.model.parameters import GPT2_STD, ParameterInfo
from stoker.optim.loss_scale import LossScale
from stoker.optim.muon import even_out, orthogonalize
from stoker.optim.settings import OptimizerSettings

_ALIGNMENT = 64  # elements; every tensor starts where wide loads and tensor cores want it
_FIRST_MOMENTUM = 0.85


@dataclass(frozen=True)
class _Rule:
    lr: float
    shrink: float  # the share of a weight that decays in one step at the peak rate
    matrix: tuple[int, int] | None = None  # Muon's matrix shape; None for AdamW


def _rule(info: ParameterInfo, rows: int, settings: OptimizerSettings) -> _Rule:
    """The rule for one segment of a parameter. Muon treats the segments of a fused matrix separately."""
    if settings.kind == "muon" and info.role == "matrix":
        columns = info.shape[1]
        lr = settings.lr * math.sqrt(max(1, rows / columns))
        return _Rule(lr, settings.lr * settings.weight_decay, (rows, columns))
    lr, decay = settings.lr, settings.weight_decay
    if settings.kind == "muon":
        lr, decay = settings.adamw_lr, decay if settings.adamw_decay is None else settings.adamw_decay
    if info.role in ("gain", "bias"):
        return _Rule((settings.kind == "muon" and settings.gain_lr) or lr, 0.0)
    # Adam's steps have a fixed size, so an embedding that starts larger needs larger ones.
    return _Rule(lr * info.std / GPT2_STD if info.role == "embedding" else lr, lr * decay)


def _segments(info: ParameterInfo, settings: OptimizerSettings) -> tuple[int, ...]:
    if settings.split_heads and info.head_size:
        return (info.head_size,) * (info.shape[0] // info.head_size)
    return info.segments


@dataclass(frozen=True)
class _Group:
    rule: _Rule
    span: slice
    neurons: slice


def state_bytes(table: Mapping[str, ParameterInfo], settings: OptimizerSettings) -> int:
    """4 bytes each for the weight, its gradient and each moment, and 4 for the model's own gradient and copy."""
    muon = settings.kind == "muon"
    return sum(info.size * (16 if muon and info.role == "matrix" else 20) for info in table.values())


class Optimizer:
    """Owns the weights. Build the model on `weights`, then alternate `accumulate` and `update`."""

    def __init__(
        self,
        table: Mapping[str, ParameterInfo],
        settings: OptimizerSettings,
        device: torch.device,
        dtype: torch.dtype,
        fp8: bool = False,
    ) -> None:
        self.settings, self._table = settings, table
        self.loss_scale = LossScale(device) if dtype == torch.float16 else None
        in_fp8 = [name for name, info in table.items() if fp8 and info.role == "matrix"]  # the head needs 16 bits
        self._fp8 = kernels.Fp8Scales(len(in_fp8), device)
        self.fp8_scales = {name: self._fp8[layer] for layer, name in enumerate(in_fp8)}
        # Muon's iteration needs range more than precision, so it never runs in fp16.
        self._muon_dtype = hardware.pick_dtype("auto", device) if self.loss_scale else dtype
        self._spans: dict[str, slice] = {}
        self._neuron_spans: dict[str, slice] = {}
        self._groups: list[_Group] = []
        end = self._lay_out()
        adamw_end = max((group.span.stop for group in self._groups if group.rule.matrix is None), default=0)

        self._master = torch.zeros(end, device=device)
        self._copy = None if dtype == torch.float32 else torch.zeros(end, device=device, dtype=dtype)
        self._grad = torch.zeros(end, device=device)
        self._mean = torch.zeros(end, device=device)  # Adam's first moment, or Muon's momentum
        self._square = torch.zeros(adamw_end, device=device)
        self._neurons = torch.zeros(self._groups[-1].neurons.stop, device=device)

        self.master, self.grads = self._by_name(self._master), self._by_name(self._grad)
        self.weights = self.master if self._copy is None else self._by_name(self._copy)

    def _lay_out(self) -> int:
        """Place AdamW's parameters, then Muon's, and merge neighbouring segments that share a rule."""

        def order(name: str) -> tuple[object, ...]:
            segments = _segments(self._table[name], self.settings)
            rule = _rule(self._table[name], segments[0], self.settings)
            return rule.matrix or (), rule.lr, rule.shrink, len(set(segments))

        end = neurons = 0
        for name in sorted(self._table, key=order):
            info, first_neuron = self._table[name], neurons
            at = -(-end // _ALIGNMENT) * _ALIGNMENT
            self._spans[name] = slice(at, at + info.size)
            for rows in _segments(info, self.settings):
                rule, start, neuron_start = _rule(info, rows, self.settings), at, neurons
                at += rows * math.prod(info.shape[1:])
                neurons += max(rule.matrix) if rule.matrix and self.settings.even_neurons else 0
                # Padding stays zero under AdamW, but a batch of matrices cannot have gaps.
                if self._groups and self._groups[-1].rule == rule and (rule.matrix is None or start == end):
                    last = self._groups.pop()
                    start, neuron_start = last.span.start, last.neurons.start
                self._groups.append(_Group(rule, slice(start, at), slice(neuron_start, neurons)))
                end = at
            if neurons > first_neuron:
                self._neuron_spans[name] = slice(first_neuron, neurons)
        return end

    def _by_name(self, flat: Tensor) -> dict[str, Tensor]:
        spans = ((name, self._spans[name], info.shape) for name, info in self._table.items())
        return {name: flat[span].view(shape) for name, span, shape in spans if span.stop <= len(flat)}

    @property
    def moments(self) -> dict[str, Tensor]:
        """The optimizer's state by parameter name, so that a stored one does not depend on the layout."""
        buffers = {"mean": self._mean, "square": self._square}
        named = {f"{name}.{kind}": t for kind, flat in buffers.items() for name, t in self._by_name(flat).items()}
        named |= {f"{name}.neurons": self._neurons[span] for name, span in self._neuron_spans.items()}
        return named | self._of_the_precision

    @property
    def _of_the_precision(self) -> dict[str, Tensor]:
        """State that a checkpoint lacks if it was saved in another precision."""
        named = {f"{name}.fp8": scales for name, scales in self.fp8_scales.items()}
        return named | ({"loss_scale": self.loss_scale.state} if self.loss_scale else {})

    def load(self, weights: Iterable[tuple[str, Tensor]], moments: Mapping[str, Tensor] | None = None) -> None:
        """Set the weights, and set or clear the moments, in place: a captured graph stays valid."""
        for name, weight in weights:
            self.master[name].copy_(weight)
        if self._copy is not None:
            self._copy.copy_(self._master)
        self._fp8.reset()
        if self.loss_scale:
            self.loss_scale.reset()
        optional = self._of_the_precision
        for name, moment in self.moments.items():
            if moments is not None and (name in moments or name not in optional):
                moment.copy_(moments[name])
            elif name not in optional:
                moment.zero_()

    def weight_norm(self) -> float:
        return torch.linalg.vector_norm(self._master).item()

    def accumulate(self, grads: Mapping[str, Tensor], first: bool) -> None:
        """Add one micro-batch's gradients in fp32. The `first` of a step replaces the last step's."""
        into = [self.grads[name] for name in grads]
        (torch._foreach_copy_ if first else torch._foreach_add_)(into, list(grads.values()))

    def update(self, rate: Tensor, step: Tensor, divisor: Tensor) -> Tensor:
        """Take update number `step` on the gradients over `divisor`, at `rate` times the peak rate.

        Returns the gradient norm before clipping. All are tensors on the device, so nothing waits.
        """
        norm, scale = kernels.clip_scale(self._grad, divisor, self.settings.clip or math.inf)
        if self.loss_scale:
            finite = norm.isfinite()
            rate, step = rate * finite, step - self.loss_scale.skipped
            self.loss_scale.adjust(finite)
        if self.fp8_scales:
            self._fp8.advance()
        beta = self._momentum(step)
        for group in self._groups:
            aside(self._update_group, group, rate, step, scale, beta)
        return norm

    def _momentum(self, step: Tensor) -> Tensor:
        last, steps = self.settings.momentum, self.settings.momentum_warmup
        return last - max(0, last - _FIRST_MOMENTUM) * (1 - step / max(1, steps)).clamp(min=0)

    def _update_group(self, group: _Group, rate: Tensor, step: Tensor, scale: Tensor, beta: Tensor) -> None:
        settings, rule, span = self.settings, group.rule, group.span
        master, grad, mean = self._master[span], self._grad[span], self._mean[span]
        copy = None if self._copy is None else self._copy[span]
        if rule.matrix is None:
            kernels.adamw_update(
                master, copy, grad, mean, self._square[span], rate, step, scale,
                rule.lr, rule.shrink, *settings.betas, settings.eps,
            )  # fmt: skip
        else:
            direction = torch.empty_like(grad, dtype=self._muon_dtype)
            kernels.muon_momentum(direction, grad, mean, scale, beta)
            direction = orthogonalize(direction.view(-1, *rule.matrix), settings.polar_express)
            if settings.even_neurons:
                direction = even_out(direction, self._neurons[group.neurons])
            kernels.muon_apply(master, copy, direction.flatten(), rate, rule.lr, rule.shrink)
