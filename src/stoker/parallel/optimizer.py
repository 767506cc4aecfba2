"""The optimizer of one rank, which holds a shard of some parameters.

An elementwise rule needs nothing from other ranks but sums, such as the gradient's norm. For a rule that needs whole
tensors, each parameter has an owner among the ranks that hold its shards. The owner keeps its state, gathers its
gradient, and sends each rank its part of the result. Under expert parallelism, a rank's matrices of experts are whole.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from stoker import kernels
from stoker.checkpoint.storage import TensorChunk
from stoker.model import ModelSpec, ParameterInfo, trained_table
from stoker.optim import Optimizer, OptimizerSettings, ShardSpec
from stoker.optim.flat_buffers import FlatBuffers, FlatLayout
from stoker.optim.rule import MatrixRule, Rule, StepInputs
from stoker.parallel.dims import ParallelDims, all_reduce, trained_shards

_BUCKET = 2**26  # the weights that an owner gathers at once, unless one tensor has more


class ShardedOptimizer(Optimizer):
    """All ranks call `update` together."""

    def __init__(
        self,
        spec: ModelSpec,
        settings: OptimizerSettings,
        dims: ParallelDims,
        device: torch.device,
        dtype: torch.dtype,
        fp8: bool,
    ) -> None:
        self._dims = dims
        parallel = dims.settings
        self._shards_by_rank = [trained_shards(spec, parallel, coords) for coords in dims.dp_shard_tp_coords()]
        shards = self._shards_by_rank[dims.dp_shard_tp.get_local_rank()]
        table = trained_table(spec)
        cast = parallel.stage == 3 or not parallel.uses_fsdp  # in the other stages, FSDP casts as it gathers
        super().__init__(table, settings, device, dtype, fp8, offload=parallel.offload, shards=shards, cast=cast)

        # For `_sum_over_shards`: the row of each shard in the whole table, and whether this rank counts it.
        self._rows = torch.tensor([row for row, name in enumerate(table) if name in shards], device=device)
        counted = [dims.coords.dp_replicate == 0 and not shard.replicated for shard in shards.values()]
        self._counted = torch.tensor(counted, device=device)[:, None]

    def _add_rule(self, rule_class: type[Rule]) -> None:
        if issubclass(rule_class, MatrixRule):
            self._add_matrix_rule(rule_class)
        elif rule_class.needs_whole_tensors and self._dims.dp_shard_tp.size() > 1:
            self._add_whole_tensor_rule(rule_class)
        else:
            super()._add_rule(rule_class)

    def _parameters_of(self, rule_class: type[Rule]) -> dict[str, ParameterInfo]:
        """What the rule updates on any of the ranks that share this one's parameters. They all find the same."""
        return {
            name: info
            for name, info in self._table.items()
            if any(name in shards for shards in self._shards_by_rank)
            and self.settings.rule.group_specs(info, self.settings)[0].rule is rule_class
        }

    def _buckets(self, table: Mapping[str, ParameterInfo]) -> list["_Bucket"]:
        mesh = self._dims.dp_shard_tp
        return [
            _Bucket(owned, self._shards_by_rank, mesh, self._device) for owned in _assign_owners(table, mesh.size())
        ]

    def _add_matrix_rule(self, rule_class: type[MatrixRule]) -> None:
        matrices = self._parameters_of(rule_class)
        for name, info in list(matrices.items()):
            if self._dims.settings.is_expert_param(info):
                del matrices[name]
                local_segments = info.segments[: len(info.segments) // self._dims.ep.size()]
                local = replace(info, shape=self.shards[name].shape, segments=local_segments)
                layout = FlatLayout({name: local}, {name: ShardSpec.whole(local)}, self.settings)
                rule = rule_class(self.settings, layout, self._placement)
                rule.expert_rank = self._dims.ep.get_local_rank()
                self._rules.append(rule)
                self._updates.append(partial(_update_local_experts, rule))
        for bucket in self._buckets(matrices):
            wholes = {name: ShardSpec.whole(matrices[name]) for name in bucket.owned}
            rule = rule_class(self.settings, FlatLayout(self._table, wholes, self.settings), self._placement)
            self._rules.append(rule)
            self._updates.append(partial(_update_matrices_on_owners, rule, bucket))

    def _add_whole_tensor_rule(self, rule_class: type[Rule]) -> None:
        buckets = self._buckets(self._parameters_of(rule_class))
        wholes = {}
        for name in (name for bucket in buckets for name in bucket.owned):
            # A pipeline's last stage has a copy of a tied embedding, whose state the first stage saves.
            replicated = all(shards[name].replicated for shards in self._shards_by_rank if name in shards)
            wholes[name] = replace(ShardSpec.whole(self._table[name]), replicated=replicated)
        layout = FlatLayout(self._table, wholes, self.settings)
        rule = rule_class(self.settings, layout, self._placement)
        self._rules.append(rule)
        owned = FlatBuffers(layout, self._state_device, torch.float32)
        self._updates.append(partial(_update_tensors_on_owners, rule, owned, buckets))

    def _norm_and_scale(self, divisor: Tensor) -> Tensor:
        """Replicas agree, but each waits for the sum, so that all ranks have the same bits."""
        counted = self._buffers.grad[self._layout.replicated_end :]
        norm = divisor.new_zeros(1)
        if len(counted) and self._dims.coords.dp_replicate == 0:
            norm = kernels.clip_scale(counted, divisor.to(self._state_device), math.inf)[:1].to(self._device)
        total = _sum_over_world(norm.double().square()).sqrt() * divisor
        return kernels.clip_scale(total.float(), divisor, self.settings.clip or math.inf)

    def _advance_fp8(self) -> None:
        """All shards of a tensor share its scale, as on one device."""
        peaks = self._fp8.state[..., 1].contiguous()
        for mesh in (self._dims.dp_shard_tp, self._dims.dp_replicate):
            if mesh.size() > 1:
                dist.all_reduce(peaks, dist.ReduceOp.MAX, mesh.get_group())
        self._fp8.state[..., 1] = peaks
        super()._advance_fp8()

    def _sum_over_data_shards(self, values: Tensor) -> Tensor:
        return all_reduce(values.to(self._device), self._dims.dp_shard).to(values.device)

    def _sum_over_shards(self, rows: Tensor) -> Tensor:
        table = torch.zeros(len(self._table), rows.shape[1], device=self._device)
        table[self._rows] = rows.to(self._device) * self._counted
        return _sum_over_world(table)[self._rows].to(rows.device)

    def _saved_precision_state(self) -> dict[str, Tensor]:
        """All the holders of a matrix have its FP8 scales, and all ranks have the loss scale. The first saves them."""
        state = self._precision_state() if self._dims.dp_shard_tp.get_local_rank() == 0 else {}
        if self._dims.coords.pp > 0:
            state.pop("loss_scale", None)
        return state

    def chunks(self) -> tuple[list[TensorChunk], list[TensorChunk]]:
        return super().chunks() if self._dims.coords.dp_replicate == 0 else ([], [])


def _sum_over_world(tensor: Tensor) -> Tensor:
    if dist.get_world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def _assign_owners(table: Mapping[str, ParameterInfo], ranks: int) -> Iterator[list[list[str]]]:
    """For each bucket, the names that each rank owns.

    A bucket's tensors are alike, so that its owners finish together. The ranks take turns, to share the state evenly.
    """
    alike: dict[object, list[str]] = defaultdict(list)
    for name, info in table.items():
        alike[info.shape, info.segments].append(name)
    turns = cycle(range(ranks))
    for names in alike.values():
        at_once = ranks * max(1, _BUCKET // table[names[0]].size)
        for start in range(0, len(names), at_once):
            owned: list[list[str]] = [[] for _ in range(ranks)]
            for name in names[start : start + at_once]:
                owned[next(turns)].append(name)
            yield owned


class _Bucket:
    """Parameters whose shards go to their owners in one all-to-all, and come back in another."""

    def __init__(
        self,
        owned_by_rank: Sequence[Sequence[str]],
        shards_by_rank: Sequence[Mapping[str, ShardSpec]],
        mesh: DeviceMesh,
        device: torch.device,
    ) -> None:
        self._group = mesh.get_group()
        self._device = device
        self.owned = owned_by_rank[mesh.get_local_rank()]
        local = shards_by_rank[mesh.get_local_rank()]

        def size(shards: Mapping[str, ShardSpec], names: Sequence[str]) -> int:
            return sum(math.prod(shards[name].shape) for name in names if name in shards)

        # The contents of the two messages, in order, and the elements of each that are another rank's.
        self._local = {name: size(local, [name]) for names in owned_by_rank for name in names if name in local}
        self._remote = [(name, shards[name]) for shards in shards_by_rank for name in self.owned if name in shards]
        self._local_splits = [size(local, names) for names in owned_by_rank]
        self._remote_splits = [size(shards, self.owned) for shards in shards_by_rank]

    def _pairs(self, message: Tensor, wholes: Mapping[str, Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of the same values in the owner's message and in its whole tensors."""
        start = 0
        for name, shard in self._remote:
            stop = start + math.prod(shard.shape)
            yield from shard.pairs(message[start:stop].view(shard.shape), wholes[name])
            start = stop

    def gather(self, shards: Mapping[str, Tensor], wholes: Mapping[str, Tensor]) -> None:
        """Fill the `wholes` that this rank owns from all ranks' `shards`."""
        flat = [shards[name].flatten() for name in self._local]
        sent = torch.cat(flat).to(self._device) if flat else torch.empty(0, device=self._device)
        received = sent.new_empty(sum(self._remote_splits))
        dist.all_to_all_single(received, sent, self._remote_splits, self._local_splits, self._group)
        for values, whole in self._pairs(received, wholes):
            whole.copy_(values)

    def scatter(self, wholes: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """This rank's shard of each owner's whole tensors, flat."""
        sent = torch.empty(sum(self._remote_splits), device=self._device)
        for values, whole in self._pairs(sent, wholes):
            values.copy_(whole)
        received = sent.new_empty(sum(self._local_splits))
        dist.all_to_all_single(received, sent, self._local_splits, self._remote_splits, self._group)
        return dict(zip(self._local, received.split_with_sizes(list(self._local.values())), strict=True))


def _update_local_experts(rule: MatrixRule, buffers: FlatBuffers, inputs: StepInputs) -> None:
    (name,), (group,) = rule.names, rule.groups
    span = buffers.layout.spans[name]
    direction = rule.group_direction(0, buffers.grad[span], inputs)
    buffers.descend(span, direction, inputs.lr_scale, group.spec.lr, group.spec.weight_decay)


def _update_matrices_on_owners(rule: MatrixRule, bucket: _Bucket, buffers: FlatBuffers, inputs: StepInputs) -> None:
    """The owners need no weights. They turn gradients into directions, which include each segment's rate."""
    flat = torch.empty(rule.layout.size, device=rule.placement.device)
    wholes = rule.layout.views(flat)
    bucket.gather(buffers.grads, wholes)
    for index, group in enumerate(rule.groups):
        flat[group.span].copy_(rule.group_direction(index, flat[group.span], inputs)).mul_(group.spec.lr)
    for name, direction in bucket.scatter(wholes).items():
        weight_decay = buffers.layout.specs[name][0].weight_decay
        buffers.descend(buffers.layout.spans[name], direction, inputs.lr_scale, 1.0, weight_decay)


def _update_tensors_on_owners(
    rule: Rule, owned: FlatBuffers, buckets: Sequence[_Bucket], buffers: FlatBuffers, inputs: StepInputs
) -> None:
    """The owners run the rule as one device would, on buffers of their whole tensors."""
    for bucket in buckets:
        bucket.gather(buffers.masters, owned.masters)
        bucket.gather(buffers.grads, owned.grads)
    rule.update(owned, inputs)
    for bucket in buckets:
        for name, weight in bucket.scatter(owned.masters).items():
            span = buffers.layout.spans[name]
            buffers.master[span].copy_(weight)
            buffers.sync_params(span)
