"""Which part of a parameter one rank holds."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from stoker.checkpoint.pieces import Piece
from stoker.model import ParameterInfo


@dataclass(frozen=True)
class Part:
    """Some runs of the whole tensor's rows, one after another, and of a matrix one run of its columns."""

    rows: tuple[range, ...]
    columns: tuple[range, ...]  # empty for a vector
    twin: bool = False  # another rank has the same values, and counts and saves them

    @classmethod
    def whole(cls, info: ParameterInfo) -> Self:
        return cls((range(info.shape[0]),), tuple(map(range, info.stored_shape[1:])))

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(map(len, self.rows)), *map(len, self.columns)

    def shard(self, index: int, count: int) -> Self:
        """As `torch.chunk` and FSDP cut rows: the last shards may be short or empty."""
        size = -(-self.shape[0] // count)
        start, runs = index * size, []
        for run in self.rows:
            runs.append(run[max(0, start) : max(0, start + size)])
            start -= len(run)
        return replace(self, rows=tuple(filter(None, runs)))

    def pieces(self, name: str, local: Tensor) -> Iterator[Piece]:
        for run, rows in zip(self.rows, local.split([len(run) for run in self.rows] or 1), strict=False):
            yield Piece(name, (run.start, *(columns.start for columns in self.columns)), rows)

    def pairs(self, local: Tensor, whole: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of the same values in the part and in the whole."""
        for _, at, rows in self.pieces("", local):
            yield rows, whole[tuple(slice(start, start + size) for start, size in zip(at, rows.shape, strict=True))]
