"""Tensors that are stored in pieces, and read back in any other pieces."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from stoker.checkpoint import tensor_file
from stoker.checkpoint.boxes import Box, box_at, cover, overlap, shape_of, slabs, spell, volume, whole, within
from stoker.checkpoint.tensor_file import Slot, TensorFile
from stoker.errors import StokerError


class Piece(NamedTuple):
    """A box of a whole tensor. It may be on any device, empty or not contiguous."""

    name: str
    at: tuple[int, ...]  # where it starts in the whole
    tensor: Tensor

    @property
    def box(self) -> Box:
        return box_at(self.at, self.tensor.shape)


class _Stored(NamedTuple):
    box: Box
    file: TensorFile
    slot: Slot

    def copy(self, part: Box, into: Piece) -> None:
        """Copy `part`, which both boxes hold, a few of the stored rows at a time."""
        for slab in slabs(part[:1] + self.box[1:], tensor_file.CHUNK // self.slot.dtype.itemsize):
            first = (slab[0].start - self.box[0].start) * volume(slab[1:]) if slab else 0
            rows = self.file.read(self.slot, first, volume(slab)).view(shape_of(slab))
            wanted = overlap(slab, part)
            into.tensor.detach()[within(wanted, into.box)].copy_(rows[within(wanted, slab)])


def _parse(key: str, dimensions: int) -> tuple[str, list[int]]:
    """A key is a whole tensor's name, or a name and a box: `head.weight[0:8,4:6]`."""
    if match := re.fullmatch(r"(.*)\[([\d:,]*)\]", key):
        return match[1], [int(start) for start in re.findall(r"(\d+):", match[2])]
    return key, [0] * dimensions


class StoredTensors(Mapping[str, Tensor]):
    """The tensors in some of a checkpoint's files. Nothing is read until it is asked for, and nothing is cached."""

    def __init__(self, folder: Path, names: Sequence[str], manifest: Mapping[str, Any]) -> None:
        self._folder = folder
        self._files = [TensorFile(folder / name, manifest) for name in names]

    @cached_property
    def _index(self) -> dict[str, list[_Stored]]:
        index: dict[str, list[_Stored]] = {}
        for file in self._files:
            for key, slot in file.slots().items():
                name, at = _parse(key, len(slot.shape))
                index.setdefault(name, []).append(_Stored(box_at(at, slot.shape), file, slot))
        return index

    def __iter__(self) -> Iterator[str]:
        return iter(self._index)

    def __len__(self) -> int:
        return len(self._index)

    def __contains__(self, name: object) -> bool:
        return name in self._index

    def __getitem__(self, name: str) -> Tensor:
        tensor = torch.empty(self.shape(name), dtype=self._index[name][0].slot.dtype, device="cpu")
        self.fill(Piece(name, (0,) * tensor.ndim, tensor))
        return tensor

    def shape(self, name: str) -> tuple[int, ...]:
        return shape_of(whole([stored.box for stored in self._index[name]]))

    def fill(self, piece: Piece) -> None:
        """Copy the stored values of the piece's box into its tensor, in that tensor's dtype."""
        sources = [stored for stored in self._index.get(piece.name, []) if len(stored.box) == len(piece.at)]
        parts = cover(piece.box, (stored.box for stored in sources))
        if parts is None:
            raise StokerError(
                f"{self._folder} does not hold all of {piece.name}{spell(piece.box)}. "
                "It is the checkpoint of another model or optimizer."
            )
        for index, part in parts:
            sources[index].copy(part, piece)

    def trusted(self) -> Self:
        """For files that have been verified a moment ago, which spares reading them once more."""
        for file in self._files:
            file.trust()
        return self

    def verify(self) -> None:
        """Check every file now, instead of at its first use."""
        for file in self._files:
            file.verify()
