"""The optimizer, which owns the weights. It sums and clips the gradients, and has the rules update their parameters."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from stoker import hardware, kernels
from stoker.checkpoint.storage import StoredTensors, TensorChunk
from stoker.model import ParameterInfo
from stoker.optim.flat_buffers import FlatBuffers, FlatLayout, ParamGroup
from stoker.optim.loss_scale import LossScale
from stoker.optim.rule import Placement, Rule, StepInputs
from stoker.optim.settings import OptimizerSettings
from stoker.optim.shards import ShardSpec

_SWAP_CHUNK = 2**24  # elements, so that a swap needs little memory


def optimizer_state_bytes(table: Mapping[str, ParameterInfo], settings: OptimizerSettings) -> int:
    """The size of the rules' state and the moving average, without the master weights."""
    total = 0
    for info in table.values():
        rule = settings.rule.group_specs(info, settings)[0].rule
        total += rule.state_bytes(info, settings)
        if settings.average:
            total += 4 * info.size
    return total


class Optimizer:
    """Build the model on `weights`, then alternate `accumulate` and `update`.

    `master`, `grads` and `weights` are views of the flat buffers, by parameter name. `shards` is for a subclass that
    holds only some of the model. With `offload`, only `weights` is on the device.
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
        shards: Mapping[str, ShardSpec] | None = None,
        cast: bool = True,
    ) -> None:
        self.settings = settings
        self.shards = shards or {name: ShardSpec.whole(info) for name, info in table.items()}
        self._table = table
        self._device = device

        self.loss_scale = LossScale(device) if dtype == torch.float16 else None
        in_fp8 = [name for name in self.shards if fp8 and table[name].role == "matrix"]  # the head needs 16 bits
        self._fp8 = kernels.Fp8Scales(len(in_fp8), device)
        self.fp8_scales = {name: self._fp8[index] for index, name in enumerate(in_fp8)}

        self._layout = FlatLayout(table, self.shards, settings)
        self._buffers = FlatBuffers(self._layout, device, dtype, offload, cast)
        self.master = self._buffers.masters
        self.grads = self._buffers.grads
        self.weights = self.master if self._buffers.copy is None else self._layout.views(self._buffers.copy)
        # The moving average of the master weights. While the model has that, this holds the last weights.
        self._alternate = torch.zeros_like(self._buffers.master) if settings.average else None

        self._state_device = torch.device("cpu") if offload else device
        # A rule's matmuls need range more than precision, so they never run in fp16.
        rule_dtype = hardware.pick_dtype("auto", device) if self.loss_scale else dtype
        self._placement = Placement(device, self._state_device, rule_dtype)
        self._rules: list[Rule] = []
        self._updates: list[Callable[[FlatBuffers, StepInputs], None]] = []
        for rule_class in dict.fromkeys(group.spec.rule for group in self._layout.groups):
            self._add_rule(rule_class)

    # The step

    def accumulate(self, grads: Mapping[str, Tensor], first: bool) -> None:
        """Add one micro-batch's gradients in fp32. The `first` of a step replaces those of the last step."""
        if self._buffers.offload:
            for name, grad in grads.items():
                self._buffers.offload.accumulate(self.grads[name], grad, first)
            return
        sums = [self.grads[name] for name in grads]
        if first:
            torch._foreach_copy_(sums, list(grads.values()))
        else:
            torch._foreach_add_(sums, list(grads.values()))

    def wait_for_grads(self) -> None:
        """Make `grads` safe to use from the current stream, or with offload from the CPU."""
        if self._buffers.offload:
            self._buffers.offload.wait()
            for gap in self._layout.gaps:  # weights passed through them on their way to the device
                self._buffers.grad[gap] = 0

    def update(
        self, lr_scale: Tensor, step: Tensor, divisor: Tensor, skip_above_norm: Tensor | float = math.inf
    ) -> Tensor:
        """Take update number `step` on the gradients over `divisor`, at `lr_scale` times the peak rate.

        Returns the gradient norm before clipping. Unless it is below `skip_above_norm`, the weights stay as they are.
        The arguments and the result are tensors on the device, so nothing waits.
        """
        self.wait_for_grads()
        signs = self._take_signs()
        norm, grad_scale = self._norm_and_scale(divisor)
        taken = norm < skip_above_norm
        lr_scale = lr_scale * taken
        grad_scale = grad_scale.where(taken, torch.nan)
        if self.loss_scale:
            step = step - self.loss_scale.skipped
            self.loss_scale.adjust(norm.isfinite())
        if self.fp8_scales:
            self._advance_fp8()

        lr_scale, step, grad_scale = (value.to(self._state_device) for value in (lr_scale, step, grad_scale))
        for group, sign in signs:
            kernels.muon_apply(self._buffers.master[group.span], None, sign, lr_scale, group.spec.lr, 0.0)
        inputs = StepInputs(lr_scale, step, grad_scale, self._sum_over_shards)
        for update in self._updates:
            update(self._buffers, inputs)
        return norm

    def _take_signs(self) -> list[tuple[ParamGroup, Tensor]]:
        """The directions of the experts' balance biases, which move by the sign of their gradient under every rule.

        It leaves gradients of zero, which add nothing to the norm. The rule then only copies the biases to the model.
        Each layer's signs lose their mean. That changes no choice of experts, but most loads are below the fair share,
        so all the biases would rise together without end, until 16 bits could not tell them apart.
        """
        names = [name for name in self.shards if self._table[name].sign_step]
        if not names:
            return []
        totals = self._sum_over_data_shards(torch.stack([self.grads[name].sign_().sum() for name in names]))
        for name, total in zip(names, totals, strict=True):
            self.grads[name].sub_(total, alpha=1 / self._table[name].size)
        signs = []
        for group in self._layout.groups:
            if group.spec.by_sign:
                signs.append((group, self._buffers.grad[group.span].clone()))
                self._buffers.grad[group.span] = 0
        return signs

    # The moving average

    def update_average(self, share: float) -> None:
        """Move the average by this share of the way to the weights. Nothing waits for the device."""
        assert self._alternate is not None
        self._alternate.lerp_(self._buffers.master, share)

    def swap_average(self) -> None:
        """Exchange the weights and their average, in place."""
        assert self._alternate is not None
        self.wait_for_grads()
        masters, alternates = self._buffers.master.split(_SWAP_CHUNK), self._alternate.split(_SWAP_CHUNK)
        for master, alternate in zip(masters, alternates, strict=True):
            held = master.clone()
            master.copy_(alternate)
            alternate.copy_(held)
        self._buffers.sync_params()

    def _alternate_chunks(self, with_replicated: bool) -> Iterator[TensorChunk]:
        if self._alternate is None:
            return
        for name, local in self._layout.views(self._alternate).items():
            if with_replicated or not self.shards[name].replicated:
                yield from self.shards[name].chunks(f"{name}.alternate", local)

    # The methods that `ShardedOptimizer` extends over the ranks

    def _add_rule(self, rule_class: type[Rule]) -> None:
        rule = rule_class(self.settings, self._layout, self._placement)
        self._rules.append(rule)
        self._updates.append(rule.update)

    def _norm_and_scale(self, divisor: Tensor) -> Tensor:
        max_norm = self.settings.clip or math.inf
        return kernels.clip_scale(self._buffers.grad, divisor.to(self._state_device), max_norm).to(self._device)

    def _advance_fp8(self) -> None:
        self._fp8.advance()

    def _sum_over_data_shards(self, values: Tensor) -> Tensor:
        return values

    def _sum_over_shards(self, rows: Tensor) -> Tensor:
        return rows

    def _saved_precision_state(self) -> dict[str, Tensor]:
        return self._precision_state()

    # The state

    def _precision_state(self) -> dict[str, Tensor]:
        """The state that a checkpoint lacks if it was saved in another precision."""
        state = {f"{name}.fp8": scales for name, scales in self.fp8_scales.items()}
        if self.loss_scale:
            state["loss_scale"] = self.loss_scale.state
        return state

    @property
    def state(self) -> dict[str, Tensor]:
        """This rank's state by the names that it is stored under, which do not depend on the layout."""
        state = {name: tensor for rule in self._rules for name, tensor in rule.state_dict().items()}
        return state | self._precision_state()

    @contextmanager
    def preserving_state(self) -> Iterator[None]:
        """Let the updates that are skipped in this block leave no trace, not even in the scales of FP8 and fp16."""
        volatile = list(self._precision_state().values())
        for rule in self._rules:
            volatile += rule.volatile_state()
        copies = [tensor.clone() for tensor in volatile]
        yield
        for tensor, copy in zip(volatile, copies, strict=True):
            tensor.copy_(copy)

    def weight_norm(self) -> float:
        weights = self._buffers.copy if self._buffers.offload else self._buffers.master  # those on the device
        return torch.linalg.vector_norm(weights).item()

    def chunks(self) -> tuple[list[TensorChunk], list[TensorChunk]]:
        """The weights and the state that this rank saves."""
        weights: list[TensorChunk] = []
        for name, shard in self.shards.items():
            if not shard.replicated:
                weights += shard.chunks(name, self.master[name])
        state = [chunk for rule in self._rules for chunk in rule.state_chunks()]
        state += [TensorChunk.whole(name, tensor) for name, tensor in self._saved_precision_state().items()]
        state += self._alternate_chunks(with_replicated=False)
        return weights, state

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Start from these whole weights. All happens in place, so a captured graph stays valid."""
        self._reset_precision()
        for name, weight in weights:
            self.shards[name].copy_from_whole(self.master[name], weight)
        for rule in self._rules:
            rule.reset()
        if self._alternate is not None:
            self._alternate.zero_()
        self._buffers.sync_params()

    def restore(self, weights: StoredTensors, state: StoredTensors) -> None:
        """Take this rank's shards from a checkpoint of any layout, in place."""
        self._reset_precision()
        for name, shard in self.shards.items():
            for chunk in shard.chunks(name, self.master[name]):
                weights.load_into(chunk)
        for rule in self._rules:
            rule.restore(state)
        for chunk in self._alternate_chunks(with_replicated=True):
            state.load_into(chunk)
        for name, tensor in self._precision_state().items():
            if name in state:
                state.load_into(TensorChunk.whole(name, tensor))
        self._buffers.sync_params()

    def _reset_precision(self) -> None:
        self.wait_for_grads()
        self._fp8.reset()
        if self.loss_scale:
            self.loss_scale.reset()
