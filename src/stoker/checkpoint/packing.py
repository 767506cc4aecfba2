"""From a rank's pieces to the bytes of its files, by way of a copy in host memory or a little at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stoker.checkpoint import tensor_file
from stoker.checkpoint.boxes import Box, cover, shape_of, slabs, spell, volume, whole, within
from stoker.checkpoint.pieces import Piece

_ALIGNMENT = 4096  # of each tensor in the host's copy, for the GPU's copy engine


@dataclass(frozen=True)
class Entry:
    """One tensor of a file, and the pieces that make it up."""

    key: str
    box: Box
    pieces: Sequence[Piece]

    @property
    def dtype(self) -> torch.dtype:
        return self.pieces[0].tensor.dtype

    @property
    def size(self) -> int:
        return volume(self.box) * self.dtype.itemsize

    @property
    def padded_size(self) -> int:
        return self.size + -self.size % _ALIGNMENT

    def copy(self, box: Box, buffer: Tensor) -> memoryview:
        """Put the values of `box` at the start of a buffer of bytes. They are there when this returns."""
        parts = cover(box, (piece.box for piece in self.pieces))
        if parts is None:
            raise ValueError(f"The pieces of {self.key} leave a gap in {spell(self.box)}.")
        data = buffer[: volume(box) * self.dtype.itemsize]
        for index, part in parts:
            piece, values = self.pieces[index], data.view(self.dtype).view(shape_of(box))
            values[within(part, box)].copy_(piece.tensor.detach()[within(part, piece.box)])
        return data.numpy().data


def lay_out(pieces: Sequence[Piece], alone: bool) -> list[Entry]:
    """A process that is `alone` joins its pieces into whole tensors. One rank of several keeps each as it is."""
    groups: dict[str, list[Piece]] = {}
    for piece in pieces:
        groups.setdefault(piece.name if alone else piece.name + spell(piece.box), []).append(piece)
    entries = [
        Entry(key, whole([piece.box for piece in group]) if alone else group[0].box, group)
        for key, group in groups.items()
    ]
    # The format allows no padding, so the widest types go first to keep every tensor aligned.
    return sorted(entries, key=lambda entry: (-entry.dtype.itemsize, entry.key))


def header(entries: Sequence[Entry]) -> bytes:
    return tensor_file.encode_header((entry.key, entry.dtype, shape_of(entry.box)) for entry in entries)


def padded_size(entries: Sequence[Entry]) -> int:
    return sum(entry.padded_size for entry in entries)


def snapshot(entries: Sequence[Entry], buffer: Tensor) -> list[memoryview]:
    """Copy everything into `buffer` now. Returns the file's data as views of it."""
    chunks, step = [], tensor_file.CHUNK
    for entry in entries:
        data, buffer = entry.copy(entry.box, buffer), buffer[entry.padded_size :]
        chunks += [data[start : start + step] for start in range(0, len(data), step)]
    return chunks


def stream(entries: Sequence[Entry]) -> Iterator[memoryview]:
    """The file's data, copied from the pieces as it is asked for. Each chunk overwrites the one before."""
    buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
    for entry in entries:
        for slab in slabs(entry.box, tensor_file.CHUNK // entry.dtype.itemsize):
            if len(buffer) < (size := volume(slab) * entry.dtype.itemsize):
                buffer = buffer.new_empty(size)
            yield entry.copy(slab, buffer)
