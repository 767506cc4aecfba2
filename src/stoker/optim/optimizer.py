"""The optimizer, over flat buffers.

All weights lie in one fp32 buffer, ordered so that parameters with the same rule are neighbours. The
gradients, the moments and the low-precision copy that the model reads have the same layout. A whole
group is then one kernel launch, and same-shaped matrices are one batched matmul.
"""

import math
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from stoker import hardware, kernels
from stoker.checkpoint.pieces import Piece, StoredTensors
from stoker.kernels.overlap import aside
from stoker.model import ParameterInfo
from stoker.optim import lamb
from stoker.optim.layout import Group, Layout, by_matrix, elementwise_rule, matrix_rules
from stoker.optim.loss_scale import LossScale
from stoker.optim.matrices import Matrices, state_sizes
from stoker.optim.offload import CHUNK, OffloadStream, host_adamw
from stoker.optim.parts import Part
from stoker.optim.settings import OptimizerSettings
from stoker.pinning import pinned


def moment_bytes(table: Mapping[str, ParameterInfo], settings: OptimizerSettings) -> int:
    def floats(info: ParameterInfo) -> int:
        if not by_matrix(info, settings):
            return 2 * info.size
        return sum(sum(state_sizes(rule.matrix, settings).values()) for rule in matrix_rules(info, settings))

    return 4 * sum(map(floats, table.values()))


class Optimizer:
    """Owns the weights. Build the model on `weights`, then alternate `accumulate` and `update`.

    `parts` is for a subclass that holds only some of the model. With `offload`, only `weights` is on the device.
    """

    def __init__(
        self,
        table: Mapping[str, ParameterInfo],
        settings: OptimizerSettings,
        device: torch.device,
        dtype: torch.dtype,
        fp8: bool = False,
        *,
        offload: bool = False,
        parts: Mapping[str, Part] | None = None,
        cast: bool = True,
    ) -> None:
        self.settings, self._table, self._device = settings, table, device
        self.parts = parts = parts or {name: Part.whole(info) for name, info in table.items()}
        self.loss_scale = LossScale(device) if dtype == torch.float16 else None
        in_fp8 = [name for name in parts if fp8 and table[name].role == "matrix"]  # the head needs 16 bits
        self._fp8 = kernels.Fp8Scales(len(in_fp8), device)
        self.fp8_scales = {name: self._fp8[layer] for layer, name in enumerate(in_fp8)}
        # Muon's iteration needs range more than precision, so it never runs in fp16.
        self._muon_dtype = hardware.pick_dtype("auto", device) if self.loss_scale else dtype

        self._layout = layout = Layout(table, parts, settings)
        self._bus = OffloadStream(device) if offload else None
        self._home = torch.device("cpu") if offload else device
        self._master = torch.zeros(layout.size, device=self._home)
        copied = offload or (cast and dtype != torch.float32)
        self._copy = torch.zeros(layout.size, device=device, dtype=dtype) if copied else None
        self._grad = pinned(layout.size, torch.float32).zero_() if offload else torch.zeros_like(self._master)
        self._mean, self._square = (torch.zeros(layout.elementwise_end, device=self._home) for _ in range(2))
        self._matrices = self._own_matrices()

        self.master, self.grads = layout.views(self._master), layout.views(self._grad)
        self.weights = self.master if self._copy is None else layout.views(self._copy)

    def _own_matrices(self) -> list[Matrices]:
        return [Matrices(self._table, self._layout, self.settings, self._home, self._device, self._muon_dtype)]

    @property
    def moments(self) -> dict[str, Tensor]:
        """The optimizer's state by parameter name, so that a stored one does not depend on the layout."""
        named = {f"{name}.{kind}": moment for name, kind, moment in self._elementwise_moments()}
        return named | self._matrix_moments | self._of_the_precision

    def _elementwise_moments(self) -> Iterator[tuple[str, str, Tensor]]:
        for kind, flat in (("mean", self._mean), ("square", self._square)):
            for name, moment in self._layout.views(flat).items():
                if not by_matrix(self._table[name], self.settings):
                    yield name, kind, moment

    @property
    def _matrix_moments(self) -> dict[str, Tensor]:
        return {name: moment for matrices in self._matrices for name, moment in matrices.moments.items()}

    @property
    def _of_the_precision(self) -> dict[str, Tensor]:
        """State that a checkpoint lacks if it was saved in another precision."""
        named = {f"{name}.fp8": scales for name, scales in self.fp8_scales.items()}
        return named | ({"loss_scale": self.loss_scale.state} if self.loss_scale else {})

    def pieces(self) -> tuple[list[Piece], list[Piece]]:
        """The weights and the moments that this rank saves."""
        return self._pieces(twins=False, extra=self._of_the_precision)

    def _pieces(self, twins: bool, extra: Mapping[str, Tensor]) -> tuple[list[Piece], list[Piece]]:
        parts = {name: part for name, part in self.parts.items() if twins or not part.twin}
        weights = [piece for name, part in parts.items() for piece in part.pieces(name, self.master[name])]
        moments = [self._moment_piece(name, moment) for name, moment in self._matrix_moments.items()]
        moments += [Piece(name, (0,) * whole.dim(), whole) for name, whole in extra.items()]
        for name, kind, moment in self._elementwise_moments():
            moments += parts[name].pieces(f"{name}.{kind}", moment) if name in parts else []
        return weights, moments

    def _moment_piece(self, name: str, moment: Tensor) -> Piece:
        return Piece(name, (0,) * moment.dim(), moment)

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Start from these whole weights. All happens in place, so a captured graph stays valid."""
        self._reset()
        for name, weight in weights:
            for mine, given in self.parts[name].pairs(self.master[name], weight):
                mine.copy_(given)
        for moment in (self._mean, self._square, *self._matrix_moments.values()):
            moment.zero_()
        self._publish(slice(0, self._layout.size))

    def restore(self, weights: StoredTensors, moments: StoredTensors) -> None:
        """Take this rank's parts from a checkpoint of any layout, in place."""
        self._reset()
        extra = {name: state for name, state in self._of_the_precision.items() if name in moments}
        for stored, pieces in zip((weights, moments), self._pieces(twins=True, extra=extra), strict=True):
            for piece in pieces:
                stored.fill(piece)
        self._publish(slice(0, self._layout.size))

    def _reset(self) -> None:
        self.settle()
        self._fp8.reset()
        if self.loss_scale:
            self.loss_scale.reset()

    def _publish(self, span: slice) -> None:
        if self._copy is not None and self._bus:
            self._bus.send(self._copy[span], self._master[span], self._grad[span])
        elif self._copy is not None:
            self._copy[span].copy_(self._master[span])

    def weight_norm(self) -> float:
        return torch.linalg.vector_norm(self._master if self._copy is None or not self._bus else self._copy).item()

    def accumulate(self, grads: Mapping[str, Tensor], first: bool) -> None:
        """Add one micro-batch's gradients in fp32. The `first` of a step replaces the last step's."""
        if self._bus:
            for name, grad in grads.items():
                self._bus.add(self.grads[name], grad, first)
        else:
            into = [self.grads[name] for name in grads]
            (torch._foreach_copy_ if first else torch._foreach_add_)(into, list(grads.values()))

    def settle(self) -> None:
        """Make `grads` safe to use from the current stream, or with offload from the CPU."""
        if self._bus:
            self._bus.wait()
            for gap in self._layout.gaps:  # weights passed through them
                self._grad[gap] = 0

    def update(self, rate: Tensor, step: Tensor, divisor: Tensor, limit: Tensor | float = math.inf) -> Tensor:
        """Take update number `step` on the gradients over `divisor`, at `rate` times the peak rate.

        Returns the gradient norm before clipping. If it is not below `limit`, nothing changes.
        All are tensors on the device, so nothing waits.
        """
        self.settle()
        signs = self._take_signs()
        norm, scale = self._clip(divisor)
        rate, scale = rate * (norm < limit), scale.where(norm < limit, torch.nan)
        if self.loss_scale:
            step = step - self.loss_scale.skipped
            self.loss_scale.adjust(norm.isfinite())
        if self.fp8_scales:
            self._advance_fp8()
        rate, step, scale = (value.to(self._home) for value in (rate, step, scale))
        for group, sign in signs:
            kernels.muon_apply(self._master[group.span], None, sign, rate, group.rule.lr, 0.0)
        if self.settings.kind == "lamb":
            self._update_lamb(rate, step, scale)
            return norm
        for group in (group for group in self._layout.groups if not group.rule.matrix):
            aside(self._update_adamw, group, rate, step, scale)
        self._update_matrices(rate, step, scale)
        return norm

    def _take_signs(self) -> list[tuple[Group, Tensor]]:
        """It leaves gradients of zero, which add nothing to the norm, and which the other rules only publish.

        Each layer's signs lose their mean. That changes no choice of experts, but most loads are below the fair share,
        so all the biases would rise together without end, until 16 bits could not tell them apart.
        """
        if not (names := [name for name in self.parts if self._table[name].sign_step]):
            return []
        totals = self._over_shards(torch.stack([self.grads[name].sign_().sum() for name in names]))
        for name, total in zip(names, totals, strict=True):
            self.grads[name].sub_(total, alpha=1 / self._table[name].size)
        signs = [(group, self._grad[group.span].clone()) for group in self._layout.groups if group.rule.by_sign]
        for group, _ in signs:
            self._grad[group.span] = 0
        return signs

    def _over_shards(self, values: Tensor) -> Tensor:
        return values

    def _clip(self, divisor: Tensor) -> Tensor:
        return kernels.clip_scale(self._grad, divisor.to(self._home), self.settings.clip or math.inf).to(self._device)

    def _advance_fp8(self) -> None:
        self._fp8.advance()

    def _over_ranks(self, rows: Tensor) -> Tensor:
        return rows

    def _update_adamw(self, group: Group, rate: Tensor, step: Tensor, scale: Tensor) -> None:
        settings, rule, span = self.settings, group.rule, group.span
        if self._bus:
            for start in range(span.start, span.stop, CHUNK):
                chunk = slice(start, min(start + CHUNK, span.stop))
                master, grad, mean, square = (t[chunk] for t in (self._master, self._grad, self._mean, self._square))
                host_adamw(master, grad, mean, square, rate, step, scale, rule, settings)
                self._publish(chunk)
        else:
            kernels.adamw_update(
                self._master[span],
                None if self._copy is None else self._copy[span],
                self._grad[span],
                self._mean[span],
                self._square[span],
                rate,
                step,
                scale,
                rule.lr,
                rule.shrink,
                *settings.betas,
                settings.eps,
            )

    def _update_lamb(self, rate: Tensor, step: Tensor, scale: Tensor) -> None:
        state = (self.master, self.grads, self._layout.views(self._mean), self._layout.views(self._square))
        infos = {name: self._table[name] for name in self.parts}
        layers = [
            lamb.Layer(elementwise_rule(info, self.settings), info.size, *(each[name] for each in state))
            for name, info in infos.items()
        ]
        lamb.update(layers, rate, step, scale, self.settings, self._over_ranks)
        self._publish(slice(0, self._layout.size))

    def _update_matrices(self, rate: Tensor, step: Tensor, scale: Tensor) -> None:
        (matrices,) = self._matrices

        def update(index: int, group: Group, rate: Tensor, step: Tensor, scale: Tensor) -> None:
            direction = matrices.direction(index, self._grad[group.span], scale, step)
            self._descend(group.span, direction, rate, group.rule.lr, group.rule.shrink)

        for index, group in enumerate(matrices.groups):
            aside(update, index, group, rate, step, scale)

    def _descend(self, span: slice, direction: Tensor, rate: Tensor, lr: float, shrink: float) -> None:
        copy = None if self._copy is None or self._bus else self._copy[span]
        kernels.muon_apply(self._master[span], copy, direction.to(self._home), rate, lr, shrink)
        if self._bus:
            self._publish(span)
