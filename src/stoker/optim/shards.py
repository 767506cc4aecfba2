"""Which part of a parameter one rank holds."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from stoker.checkpoint.storage import TensorChunk, region
from stoker.model import ParameterInfo


@dataclass(frozen=True)
class ShardSpec:
    """Some ranges of the whole tensor's rows, one after another, and one range of each further dimension."""

    rows: tuple[range, ...]
    columns: tuple[range, ...]  # empty for a vector
    replicated: bool = False  # another rank has the same values, and it counts them in norms and saves them

    @classmethod
    def whole(cls, info: ParameterInfo) -> Self:
        return cls((range(info.shape[0]),), tuple(range(size) for size in info.stored_shape[1:]))

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(map(len, self.rows)), *map(len, self.columns)

    def shard(self, index: int, count: int) -> Self:
        """Cut the rows as `torch.chunk` and FSDP do, so the last shards may be short or empty."""
        size = -(-self.shape[0] // count)
        start = index * size
        kept = []
        for rows in self.rows:
            if inside := rows[max(0, start) : max(0, start + size)]:
                kept.append(inside)
            start -= len(rows)
        return replace(self, rows=tuple(kept))

    def chunks(self, name: str, local: Tensor) -> Iterator[TensorChunk]:
        """Views of `local`, which has this shard's shape, each with its offsets in the whole tensor."""
        column_offsets = [columns.start for columns in self.columns]
        start = 0
        for rows in self.rows:
            yield TensorChunk(name, (rows.start, *column_offsets), local[start : start + len(rows)])
            start += len(rows)

    def pairs(self, local: Tensor, whole: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of the same values in the shard and in the whole tensor."""
        for chunk in self.chunks("", local):
            yield chunk.tensor, whole[region(chunk.offsets, chunk.tensor.shape)]

    def copy_from_whole(self, local: Tensor, whole: Tensor) -> None:
        for target, source in self.pairs(local, whole):
            target.copy_(source)


def shard_frozen(
    weights: Iterable[tuple[str, Tensor]],
    table: Mapping[str, ParameterInfo],
    shards: Mapping[str, ShardSpec],
    device: torch.device,
    dtype: torch.dtype,
) -> dict[str, Tensor]:
    """This rank's shards of the weights that do not train, and so have no master copy, gradient or state.

    Each whole weight is packed as it comes, so the unpacked model never exists.
    """
    frozen = {}
    for name, weight in weights:
        info, shard = table[name], shards[name]
        whole = info.stored(weight, device)
        frozen[name] = torch.empty(shard.shape, device=device, dtype=torch.uint8 if info.packing else dtype)
        shard.copy_from_whole(frozen[name], whole)
    return frozen
