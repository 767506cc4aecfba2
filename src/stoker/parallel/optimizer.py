"""The optimizer of one rank, which holds a shard of some parameters.

AdamW needs nothing from other ranks but the gradient's norm, and LAMB adds each tensor's. Muon and Shampoo need whole
matrices. Each matrix therefore has an owner, which keeps its state, receives its gradient and returns its step.
Under expert parallelism, a rank's experts are whole already.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count

import torch
import torch.distributed as dist
from torch import Tensor

from stoker import kernels
from stoker.checkpoint.pieces import Piece
from stoker.model import ModelSpec, ParameterInfo, trained_table
from stoker.optim import Optimizer, OptimizerSettings
from stoker.optim.layout import Layout, by_matrix
from stoker.optim.matrices import Matrices
from stoker.optim.parts import Part
from stoker.parallel.mesh import Mesh, Place, model_parts

_ROUND = 2**26  # the weights that an owner takes at once, unless one matrix has more

Round = list[list[str]]  # each owner's matrices


def _shards(spec: ModelSpec, mesh: Mesh, place: Place) -> dict[str, Part]:
    parts, trained = model_parts(spec, mesh.settings, place), trained_table(spec)
    return {name: part.shard(place.shard, mesh.shard.size) for name, part in parts.items() if name in trained}


def _rounds(matrices: Mapping[str, ParameterInfo], owners: int) -> Iterator[Round]:
    """A round's matrices are alike, so that its owners finish together. Owners take turns, to share the state."""
    alike: dict[object, list[str]] = defaultdict(list)
    for name, info in matrices.items():
        alike[info.shape, info.segments].append(name)
    turns = count()
    for names in alike.values():
        at_once = owners * max(1, _ROUND // matrices[names[0]].size)
        for start in range(0, len(names), at_once):
            owned: Round = [[] for _ in range(owners)]
            for name in names[start : start + at_once]:
                owned[next(turns) % owners].append(name)
            yield owned


class ShardedOptimizer(Optimizer):
    def __init__(
        self,
        spec: ModelSpec,
        settings: OptimizerSettings,
        mesh: Mesh,
        device: torch.device,
        dtype: torch.dtype,
        fp8: bool,
    ) -> None:
        self._mesh = mesh
        self._holders = [_shards(spec, mesh, mesh.place_of(rank)) for rank in mesh.holders.ranks]
        parts, offload = self._holders[mesh.holders.index], mesh.settings.offload
        cast = mesh.settings.stage not in (1, 2)  # those cast a shard as they gather it
        super().__init__(trained_table(spec), settings, device, dtype, fp8, offload=offload, parts=parts, cast=cast)
        counted = [mesh.place.replica == 0 and not part.twin for part in parts.values()]
        self._counted = torch.tensor(counted, device=device)[:, None]
        self._rows = torch.tensor([row for row, name in enumerate(self._table) if name in parts], device=device)

    def _own_matrices(self) -> list[Matrices]:
        table, settings, holders = self._table, self.settings, self._mesh.holders
        matrices = {name: table[name] for name in self.parts if by_matrix(table[name], settings)}
        apart = [name for name, info in matrices.items() if self._mesh.settings.keeps_apart(info)]
        self._experts = {name: self._of_own_experts(name, matrices.pop(name)) for name in apart}
        self._rounds = list(_rounds(matrices, holders.size))
        wholes = ({name: Part.whole(table[name]) for name in owned[holders.index]} for owned in self._rounds)
        self._layouts = [Layout(table, parts, settings) for parts in wholes]
        return [Matrices(table, each, settings, self._home, self._device, self._muon_dtype) for each in self._layouts]

    def _of_own_experts(self, name: str, info: ParameterInfo) -> Matrices:
        mine = replace(
            info, shape=self.parts[name].shape, segments=info.segments[: len(info.segments) // self._mesh.shard.size]
        )
        layout = Layout({name: mine}, {name: Part.whole(mine)}, self.settings)
        return Matrices({name: mine}, layout, self.settings, self._home, self._device, self._muon_dtype)

    @property
    def _matrix_moments(self) -> dict[str, Tensor]:
        return super()._matrix_moments | {n: m for each in self._experts.values() for n, m in each.moments.items()}

    def _moment_piece(self, name: str, moment: Tensor) -> Piece:
        before = self._mesh.shard.index * len(moment) if name.rpartition(".")[0] in self._experts else 0
        return Piece(name, (before, *[0] * (moment.dim() - 1)), moment)

    def pieces(self) -> tuple[list[Piece], list[Piece]]:
        place = self._mesh.place
        same_on_all = {} if self._mesh.holders.index else self._of_the_precision
        if place.pipeline:
            same_on_all.pop("loss_scale", None)
        return ([], []) if place.replica else self._pieces(twins=False, extra=same_on_all)

    def _clip(self, divisor: Tensor) -> Tensor:
        """Replicas agree, but each waits for the sum, so that all ranks have the same bits."""
        counted = self._grad[self._layout.twins_end :]
        norm = divisor.new_zeros(1)
        if len(counted) and not self._mesh.place.replica:
            norm = kernels.clip_scale(counted, divisor.to(self._home), math.inf)[:1].to(self._device)
        total = self._mesh.world.sum(norm.double().square()).sqrt() * divisor
        return kernels.clip_scale(total.float(), divisor, self.settings.clip or math.inf)

    def _advance_fp8(self) -> None:
        """All parts of a tensor share its scale, as on one device."""
        peaks = self._fp8.state[..., 1].contiguous()
        for axis in (axis for axis in (self._mesh.holders, self._mesh.replica) if axis.size > 1):
            dist.all_reduce(peaks, dist.ReduceOp.MAX, axis.group)
        self._fp8.state[..., 1] = peaks
        super()._advance_fp8()

    def _over_shards(self, values: Tensor) -> Tensor:
        return self._mesh.shard.sum(values.to(self._device)).to(values.device)

    def _over_ranks(self, rows: Tensor) -> Tensor:
        table = torch.zeros(len(self._table), rows.shape[1], device=self._device)
        table[self._rows] = rows.to(self._device) * self._counted
        return self._mesh.world.sum(table)[self._rows].to(rows.device)

    def _update_matrices(self, rate: Tensor, step: Tensor, scale: Tensor) -> None:
        for name, matrices in self._experts.items():
            (group,), span = matrices.groups, self._layout.spans[name]
            direction = matrices.direction(0, self._grad[span], scale, step)
            self._descend(span, direction, rate, group.rule.lr, group.rule.shrink)
        holders = self._mesh.holders
        for owned, layout, matrices in zip(self._rounds, self._layouts, self._matrices, strict=True):
            names = [name for names in owned for name in names]
            theirs = [(name, parts[name]) for parts in self._holders for name in owned[holders.index]]
            to_owners = [sum(self.grads[name].numel() for name in names) for names in owned]
            sizes = [math.prod(part.shape) for _, part in theirs]
            from_holders = [sum(math.prod(parts[n].shape) for n in owned[holders.index]) for parts in self._holders]

            shards = torch.cat([self.grads[name].flatten() for name in names]).to(self._device)
            received, flat = shards.new_empty(sum(sizes)), shards.new_empty(layout.size)
            wholes, pairs = layout.views(flat), list[tuple[Tensor, Tensor]]()
            for (name, part), values in zip(theirs, received.split(sizes or 1), strict=False):
                pairs += part.pairs(values.view(part.shape), wholes[name])

            dist.all_to_all_single(received, shards, from_holders, to_owners, holders.group)
            for part_values, whole in pairs:
                whole.copy_(part_values)
            for index, group in enumerate(matrices.groups):
                flat[group.span].copy_(matrices.direction(index, flat[group.span], scale, step)).mul_(group.rule.lr)
            for part_values, whole in pairs:
                part_values.copy_(whole)
            dist.all_to_all_single(shards, received, to_owners, from_holders, holders.group)

            shrink = self.settings.lr * self.settings.weight_decay
            for name, steps in zip(names, shards.split([self.grads[name].numel() for name in names]), strict=True):
                self._descend(self._layout.spans[name], steps, rate, 1.0, shrink)
