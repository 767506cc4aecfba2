"""The flat buffers of the weights and the gradients, and where each parameter lies in them.

Parameters that are updated alike are neighbours. Such a group is then one kernel launch, and its matrices of one
shape are one batched matmul.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from stoker import hardware, kernels
from stoker.kernels.overlap import SideStreams
from stoker.model import ParameterInfo
from stoker.optim.shards import ShardSpec
from stoker.pinning import pinned

if TYPE_CHECKING:
    from stoker.optim.rule import Rule
    from stoker.optim.settings import OptimizerSettings

_ALIGNMENT = 64  # elements; every tensor starts where wide loads and tensor cores want it


@dataclass(frozen=True)
class GroupSpec:
    """How a parameter, or one segment of a fused matrix, is updated."""

    rule: type["Rule"]
    lr: float
    weight_decay: float  # the share of a weight that decays in one step at the peak rate, so it includes that rate
    matrix: tuple[int, int] | None = None  # the shape that a matrix rule works on
    by_sign: bool = False  # for the experts' balance (Wang et al. 2024), whose gradient is their excess load


@dataclass(frozen=True)
class ParamGroup:
    spec: GroupSpec
    span: slice


class FlatLayout:
    """Replicated shards lie first, then what is updated element by element, then what is updated as whole tensors."""

    def __init__(
        self, table: Mapping[str, ParameterInfo], shards: Mapping[str, ShardSpec], settings: "OptimizerSettings"
    ) -> None:
        self.table = table
        self.shards = shards
        self.specs = {name: settings.rule.group_specs(table[name], settings) for name in shards}
        self.spans: dict[str, slice] = {}
        self.groups: list[ParamGroup] = []
        self.replicated_end = 0
        self.elementwise_end = 0

        end = 0
        for name in sorted(shards, key=self._sort_key):
            start = _aligned(end)
            end = start + math.prod(shards[name].shape)
            self.spans[name] = slice(start, end)
            self._add_groups(name)
            if shards[name].replicated:
                self.replicated_end = _aligned(end)
            if not self.specs[name][0].rule.needs_whole_tensors:
                self.elementwise_end = end
        self.size = _aligned(end)
        self.gaps = [slice(span.stop, _aligned(span.stop)) for span in self.spans.values() if span.stop % _ALIGNMENT]

    def _local_specs(self, name: str) -> list[GroupSpec]:
        """A shard of a matrix has no segments. Its owner updates it, in a layout of whole matrices."""
        is_whole = self.shards[name] == ShardSpec.whole(self.table[name])
        return self.specs[name] if is_whole else self.specs[name][:1]

    def _sort_key(self, name: str) -> tuple[object, ...]:
        specs = self._local_specs(name)
        first = specs[0]
        kind = (not self.shards[name].replicated, first.rule.needs_whole_tensors, first.matrix or ())
        return kind, first.lr, first.weight_decay, len(set(specs))

    def _add_groups(self, name: str) -> None:
        specs, span = self._local_specs(name), self.spans[name]
        start = span.start
        for spec in specs:
            stop = span.stop if len(specs) == 1 else start + math.prod(spec.matrix or ())
            last = self.groups[-1] if self.groups else None
            # Padding stays zero under an elementwise rule, but a batch of matrices cannot have gaps.
            if last and last.spec == spec and (spec.matrix is None or start == last.span.stop):
                self.groups[-1] = replace(last, span=slice(last.span.start, stop))
            else:
                self.groups.append(ParamGroup(spec, slice(start, stop)))
            start = stop

    def names_of(self, rule: type["Rule"]) -> list[str]:
        """The parameters that `rule` updates, in the order of `shards`."""
        return [name for name, specs in self.specs.items() if specs[0].rule is rule]

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """The parameters that `flat` is long enough for, each in its shape."""
        return {
            name: flat[self.spans[name]].view(shard.shape)
            for name, shard in self.shards.items()
            if self.spans[name].stop <= len(flat)
        }


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class FlatBuffers:
    """The fp32 master weights, their gradients, and the copy that the model reads, all in one layout.

    With `offload` (Ren et al. 2021), only the copy is on the device, and the CPU updates the weights.
    There is no copy if the model can read the master weights, or without `cast`.
    """

    def __init__(
        self, layout: FlatLayout, device: torch.device, dtype: torch.dtype, offload: bool = False, cast: bool = True
    ) -> None:
        self.layout = layout
        self.offload = OffloadStream(device) if offload else None
        self.master = torch.zeros(layout.size, device="cpu" if offload else device)
        has_copy = offload or (cast and dtype != torch.float32)
        self.copy = torch.zeros(layout.size, device=device, dtype=dtype) if has_copy else None
        self.grad = pinned(layout.size, torch.float32).zero_() if offload else torch.zeros_like(self.master)
        self.masters, self.grads = layout.views(self.master), layout.views(self.grad)

    def sync_params(self, span: slice = slice(None)) -> None:
        """Give the model's copy the values of the master weights."""
        if self.copy is None:
            return
        if self.offload:
            self.offload.send(self.copy[span], self.master[span], staging=self.grad[span])
        else:
            self.copy[span].copy_(self.master[span])

    def descend(self, span: slice, direction: Tensor, lr_scale: Tensor, lr: float, weight_decay: float) -> None:
        """Decay the weights in `span`, move them against `direction`, and update the model's copy."""
        copy = None if self.copy is None or self.offload else self.copy[span]
        kernels.muon_apply(self.master[span], copy, direction.to(self.master.device), lr_scale, lr, weight_decay)
        if self.offload:
            self.sync_params(span)


class OffloadStream:
    """Carries gradients to the host during the backward pass, and weights back during the update."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = SideStreams(device, count=1)  # only one, so that sums keep their order

    def accumulate(self, host_sum: Tensor, grad: Tensor, first: bool) -> None:
        """The device does the addition, because it is the faster, and the CPU then never has to wait for it."""

        def add(grad: Tensor) -> None:
            total = grad.float() if first else host_sum.to(self._device, non_blocking=True, copy=True).add_(grad)
            host_sum.copy_(total, non_blocking=True)

        self._stream.run(add, grad)

    def wait(self) -> None:
        self._stream.join()
        hardware.synchronize(self._device)

    def send(self, copy: Tensor, master: Tensor, staging: Tensor) -> None:
        """`staging` is pinned memory of the same size. Gradients that arrive in it later are ordered after this."""
        cast = staging.view(copy.dtype)[: len(copy)].copy_(master)
        copy.copy_(cast, non_blocking=True)
