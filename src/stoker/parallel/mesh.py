"""The one device mesh, and each rank's part of each parameter."""

import math
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stoker.model import ModelSpec, ParameterInfo, frozen_table, layer_of, parameter_table
from stoker.model.parameters import TIED
from stoker.optim.parts import Part
from stoker.parallel.settings import ParallelSettings

# PyTorch 2.13 renames these.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@dataclass(frozen=True)
class Axis:
    """The ranks that differ from this one only along some of the mesh's dimensions."""

    ranks: list[int]
    index: int
    group: "dist.ProcessGroup"

    @property
    def size(self) -> int:
        return len(self.ranks)

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, along a new first dimension."""
        stacked = tensor.new_empty(self.size, *tensor.shape)
        all_gather(stacked.view(-1), tensor.reshape(-1), self.group)
        return stacked


class Place(NamedTuple):
    """A rank's coordinates. The later ones talk the most, so their ranks are neighbours."""

    pipeline: int
    replica: int
    shard: int
    tensor: int


class Mesh:
    """Every rank makes it at the same time, inside `DistContext.connected`."""

    def __init__(self, settings: ParallelSettings) -> None:
        self.settings, self._rank = settings, dist.get_rank()
        shape = (settings.pipeline, settings.data // settings.shards, settings.shards, settings.tensor)
        self._grid = torch.arange(math.prod(shape)).view(shape)
        self._axes: dict[str, Axis] = {}
        self.place = self.place_of(self._rank)
        self.pipeline, self.replica, self.shard, self.tensor = (self._axis(self._grid, dim) for dim in range(4))
        self.holders = self._axis(self._grid, 2, 3)  # of the parts of one parameter
        self.ends = self._axis(self._grid[sorted({0, settings.pipeline - 1})], 0)  # alone, in the pipeline's middle
        self.world = self._axis(self._grid, 0, 1, 2, 3)
        self.data_index = self.place.replica * settings.shards + self.place.shard

    def place_of(self, rank: int) -> Place:
        return Place(*(self._grid == rank).nonzero()[0].tolist())

    def _axis(self, grid: Tensor, *dims: int) -> Axis:
        size = math.prod(grid.shape[dim] for dim in dims)
        lists = grid.movedim(dims, tuple(range(-len(dims), 0))).reshape(-1, size).tolist()
        if str(lists) not in self._axes:
            timeout = timedelta(seconds=self.settings.timeout)
            group, _ = dist.new_subgroups_by_enumeration(lists, timeout)
            mine = next((ranks for ranks in lists if self._rank in ranks), [self._rank])
            self._axes[str(lists)] = Axis(mine, mine.index(self._rank), group)
        return self._axes[str(lists)]


def evenly(size: int, index: int, count: int, start: int = 0) -> range:
    return range(start + size * index // count, start + size * (index + 1) // count)


def _tensor_part(info: ParameterInfo, index: int, count: int) -> Part:
    whole = Part.whole(info)
    if count > 1 and info.split == "rows":
        starts = accumulate(info.segments, initial=0)
        rows = (evenly(size, index, count, start) for size, start in zip(info.segments, starts, strict=False))
        return replace(whole, rows=tuple(rows))
    if count > 1 and info.split == "columns":
        return replace(whole, columns=(evenly(info.shape[1], index, count),))
    return replace(whole, twin=index > 0)


def model_parts(spec: ModelSpec, settings: ParallelSettings, place: Place) -> dict[str, Part]:
    """What the rank at `place` computes with, or has others compute with. Its optimizer holds one shard of each."""
    layers = {layer for stage in settings.layers(spec, place.pipeline) for layer in stage}
    first, last, parts = 0 in layers, spec.layers - 1 in layers, {}
    for name, info in parameter_table(spec).items():
        layer, part = layer_of(name), _tensor_part(info, place.tensor, settings.tensor)
        here = layer in layers if layer is not None else first if name.startswith(("embedding", "positions")) else last
        if name in TIED and spec.tied_head and last and not first:
            here, part = True, replace(part, twin=True)
        if here and not (info.split == "first" and place.tensor):
            parts[name] = part
    return parts


def frozen_parts(spec: ModelSpec, settings: ParallelSettings, place: Place) -> dict[str, Part]:
    """What the rank at `place` holds of the weights that do not train. Of ZeRO's stages, only 3 shards those."""
    frozen = frozen_table(spec)
    return {
        name: part.shard(place.shard, settings.shards)
        if settings.stage == 3 or settings.keeps_apart(frozen[name])
        else part
        for name, part in model_parts(spec, settings, place).items()
        if name in frozen
    }
