"""The device mesh, and which part of each parameter each rank holds.

Ranks form a mesh of (pp, dp_replicate, dp_shard, tp). The later dimensions communicate the most, so their ranks are
neighbours. Expert parallelism adds no dimension: the ranks that divide the experts are those of `dp_shard`.
"""

from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from stoker.model import ModelSpec, ParameterInfo, frozen_table, layer_of, parameter_table, trained_table
from stoker.model.parameters import TIED
from stoker.optim import ShardSpec
from stoker.parallel.settings import ParallelSettings


class Coords(NamedTuple):
    """A rank's coordinates in the mesh."""

    pp: int = 0
    dp_replicate: int = 0
    dp_shard: int = 0
    tp: int = 0


class ParallelDims:
    """The mesh of a layout, and its one-dimensional slices through this rank.

    All ranks make it together, once the default process group exists. It has one process group for each dimension,
    and at most one more.
    """

    def __init__(self, settings: ParallelSettings, device: torch.device) -> None:
        self.settings = settings
        shape = (settings.pipeline, settings.data // settings.shards, settings.shards, settings.tensor)
        self.mesh = init_device_mesh(device.type, shape, mesh_dim_names=Coords._fields)
        self.coords = Coords(*(self.mesh.get_local_rank(name) for name in Coords._fields))

        self.pp = self.mesh["pp"]
        self.dp_replicate = self.mesh["dp_replicate"]
        self.dp_shard = self.mesh["dp_shard"]
        self.ep = self.dp_shard
        self.tp = self.mesh["tp"]

        # The ranks that between them hold one whole copy of a stage's parameters.
        if settings.tensor == 1:
            self.dp_shard_tp = self.dp_shard
        elif settings.shards == 1:
            self.dp_shard_tp = self.tp
        else:
            self.dp_shard_tp = self.mesh["dp_shard", "tp"]._flatten("dp_shard_tp")

        if dist.get_backend() != "fake":  # a mesh's groups do not inherit the default group's timeout
            for group in (*self.mesh.get_all_groups(), self.dp_shard_tp.get_group()):
                group.set_timeout(timedelta(seconds=settings.timeout))

    @property
    def data_rank(self) -> int:
        """Which share of each batch this rank reads."""
        return self.coords.dp_replicate * self.settings.shards + self.coords.dp_shard

    def dp_shard_tp_coords(self) -> list[Coords]:
        """The coordinates of the ranks of `dp_shard_tp`, in its order."""
        shards, tensor = self.settings.shards, self.settings.tensor
        return [self.coords._replace(dp_shard=shard, tp=tp) for shard in range(shards) for tp in range(tensor)]


def all_reduce(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """Sum a tensor in place over the ranks of a one-dimensional mesh."""
    if mesh.size() > 1:
        dist.all_reduce(tensor, group=mesh.get_group())
    return tensor


def split_evenly(size: int, index: int, count: int, start: int = 0) -> range:
    """Share `index` of `size` numbers from `start` on, among `count` shares whose sizes differ by one at most."""
    return range(start + size * index // count, start + size * (index + 1) // count)


def local_parts(spec: ModelSpec, settings: ParallelSettings, coords: Coords) -> dict[str, ShardSpec]:
    """The part of each parameter that a rank's pipeline stages and tensor rank give it, before ZeRO shards that."""
    layers = {layer for stage in settings.layers(spec, coords.pp) for layer in stage}
    has_first_stage, has_last_stage = 0 in layers, spec.layers - 1 in layers
    parts = {}
    for name, info in parameter_table(spec).items():
        if info.split == "first" and coords.tp > 0:
            continue
        part = _tp_part(info, coords.tp, settings.tensor)
        layer = layer_of(name)
        if layer is not None:
            is_local = layer in layers
        elif name.startswith(("embedding", "positions")):
            is_local = has_first_stage
        else:
            is_local = has_last_stage
        if is_local:
            parts[name] = part
        elif has_last_stage and spec.tied_head and name in TIED:  # the last stage has a copy, as its head
            parts[name] = replace(part, replicated=True)
    return parts


def _tp_part(info: ParameterInfo, rank: int, size: int) -> ShardSpec:
    whole = ShardSpec.whole(info)
    if size > 1 and info.split == "rows":  # some rows of each segment, such as some heads of each of Q, K and V
        rows, start = [], 0
        for segment in info.segments:
            rows.append(split_evenly(segment, rank, size, start))
            start += segment
        return replace(whole, rows=tuple(rows))
    if size > 1 and info.split == "columns":
        return replace(whole, columns=(split_evenly(info.shape[1], rank, size),))
    return replace(whole, replicated=rank > 0)


def trained_shards(spec: ModelSpec, settings: ParallelSettings, coords: Coords) -> dict[str, ShardSpec]:
    """What a rank's optimizer holds of each parameter that trains."""
    trained = trained_table(spec)
    parts = local_parts(spec, settings, coords)
    return {name: part.shard(coords.dp_shard, settings.shards) for name, part in parts.items() if name in trained}


def frozen_shards(spec: ModelSpec, settings: ParallelSettings, coords: Coords) -> dict[str, ShardSpec]:
    """What a rank holds of each frozen parameter. Only ZeRO 3 and expert parallelism shard those."""
    frozen = frozen_table(spec)
    shards = {}
    for name, part in local_parts(spec, settings, coords).items():
        if name in frozen:
            is_sharded = settings.stage == 3 or settings.is_expert_param(frozen[name])
            shards[name] = part.shard(coords.dp_shard, settings.shards) if is_sharded else part
    return shards
