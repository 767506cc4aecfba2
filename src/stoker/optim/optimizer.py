"""AdamW and Muon over flat buffers.

All weights lie in one fp32 buffer, ordered so that parameters with the same rule are neighbours. The
gradients, the moments and the low-precision copy that the model reads have the same layout. A whole
group is then one kernel launch, and same-shaped matrices are one batched matmul.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from stoker import hardware, kernels
from stoker.config import Section
from stoker.model.parameters import GPT2_STD, ParameterInfo
from stoker.optim.loss_scale import LossScale
from stoker.optim.muon import orthogonalize

_ALIGNMENT = 64  # elements; every tensor starts where wide loads and tensor cores want it

Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimizerSettings(Section):
    kind: Literal["muon", "adamw"] = "muon"
    lr: float = Field(0.0, ge=0)  # the peak rate; 0: the usual one for the kind
    adamw_lr: float = Field(4e-3, gt=0)  # under Muon, for embeddings, the head, gains and biases
    weight_decay: float = Field(0.1, ge=0)
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    eps: float = Field(1e-8, gt=0)
    momentum: Beta = 0.95  # Muon's
    clip: float = Field(1.0, ge=0)  # the largest gradient norm; 0: no clipping

    @model_validator(mode="after")
    def _usual_rate(self) -> Self:
        if "lr" in self.model_fields_set and not self.lr:
            raise ValueError("optimizer.lr must be above 0.")
        self.derive("lr", 0.02 if self.kind == "muon" else 1e-3)
        return self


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
    lr = settings.adamw_lr if settings.kind == "muon" else settings.lr
    shrink = lr * settings.weight_decay if info.role not in ("gain", "bias") else 0.0
    # Adam's steps have a fixed size, so an embedding that starts larger needs larger ones.
    return _Rule(lr * info.std / GPT2_STD if info.role == "embedding" else lr, shrink)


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
    ) -> None:
        self.settings, self._table = settings, table
        self.loss_scale = LossScale(device) if dtype == torch.float16 else None
        # Muon's iteration needs range more than precision, so it never runs in fp16.
        self._muon_dtype = hardware.pick_dtype("auto", device) if self.loss_scale else dtype
        self._spans: dict[str, slice] = {}
        self._groups: list[tuple[_Rule, slice]] = []
        end = self._lay_out()
        adamw_end = max((span.stop for rule, span in self._groups if rule.matrix is None), default=0)

        self._master = torch.zeros(end, device=device)
        self._copy = None if dtype == torch.float32 else torch.zeros(end, device=device, dtype=dtype)
        self._grad = torch.zeros(end, device=device)
        self._mean = torch.zeros(end, device=device)  # Adam's first moment, or Muon's momentum
        self._square = torch.zeros(adamw_end, device=device)

        self.master, self.grads = self._by_name(self._master), self._by_name(self._grad)
        self.weights = self.master if self._copy is None else self._by_name(self._copy)

    def _lay_out(self) -> int:
        """Place AdamW's parameters, then Muon's, and merge neighbouring segments that share a rule."""

        def order(name: str) -> tuple[object, ...]:
            info = self._table[name]
            rule = _rule(info, info.segments[0], self.settings)
            return rule.matrix or (), rule.lr, rule.shrink, len(set(info.segments))

        end = 0
        for name in sorted(self._table, key=order):
            info = self._table[name]
            at = -(-end // _ALIGNMENT) * _ALIGNMENT
            self._spans[name] = slice(at, at + info.size)
            for rows in info.segments:
                rule, start = _rule(info, rows, self.settings), at
                at += rows * math.prod(info.shape[1:])
                # Padding stays zero under AdamW, but a batch of matrices cannot have gaps.
                if self._groups and self._groups[-1][0] == rule and (rule.matrix is None or start == end):
                    start = self._groups.pop()[1].start
                self._groups.append((rule, slice(start, at)))
                end = at
        return end

    def _by_name(self, flat: Tensor) -> dict[str, Tensor]:
        spans = ((name, self._spans[name], info.shape) for name, info in self._table.items())
        return {name: flat[span].view(shape) for name, span, shape in spans if span.stop <= len(flat)}

    @property
    def moments(self) -> dict[str, Tensor]:
        """The optimizer's state by parameter name, so that a stored one does not depend on the layout."""
        buffers = {"mean": self._mean, "square": self._square}
        named = {f"{name}.{kind}": t for kind, flat in buffers.items() for name, t in self._by_name(flat).items()}
        return named | ({"loss_scale": self.loss_scale.state} if self.loss_scale else {})

    def load(self, weights: Iterable[tuple[str, Tensor]], moments: Mapping[str, Tensor] | None = None) -> None:
        """Set the weights, and set or clear the moments, in place: a captured graph stays valid."""
        for name, weight in weights:
            self.master[name].copy_(weight)
        if self._copy is not None:
            self._copy.copy_(self._master)
        for name, moment in self.moments.items():
            if self.loss_scale and name == "loss_scale" and name not in (moments or {}):
                self.loss_scale.reset()
            elif moments is None:
                moment.zero_()
            else:
                moment.copy_(moments[name])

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
        settings = self.settings
        norm, scale = kernels.clip_scale(self._grad, divisor, settings.clip or math.inf)
        if self.loss_scale:
            finite = norm.isfinite()
            rate, step = rate * finite, step - self.loss_scale.skipped
            self.loss_scale.adjust(finite)
        for rule, span in self._groups:
            master, grad, mean = self._master[span], self._grad[span], self._mean[span]
            copy = None if self._copy is None else self._copy[span]
            if rule.matrix is None:
                kernels.adamw_update(
                    master, copy, grad, mean, self._square[span], rate, step, scale,
                    rule.lr, rule.shrink, *settings.betas, settings.eps,
                )  # fmt: skip
            else:
                direction = torch.empty_like(grad, dtype=self._muon_dtype)
                kernels.muon_momentum(direction, grad, mean, scale, settings.momentum)
                direction = orthogonalize(direction.view(-1, *rule.matrix)).flatten()
                kernels.muon_apply(master, copy, direction, rate, rule.lr, rule.shrink)
        return norm
