"""Tensors in checksummed safetensors files, which are written in chunks and read back in any other chunks.

A key in a file is a whole tensor's name, or a name and a slice: `head.weight[0:8,4:6]`. The planner of
torch.distributed.checkpoint finds which stored chunks a rank needs. Its own format is not used, because that has no
checksums and keeps its index in a pickle. The safetensors library is not used either, because it would copy all that it
writes, and map all that it reads.
"""

import hashlib
import json
import math
import os
import re
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import xxhash
from torch import Tensor

from stoker.checkpoint.atomic import damaged, verify
from stoker.errors import StokerError

INDEX = "index.json"  # the header of each rank's files, so that a reader opens only those that it needs
BLOCK = 2**25  # the bytes that are read, or hashed and written, at a time
_ALIGNMENT = 4096  # of each tensor in the host's copy, for the GPU's copy engine
_LONGEST_HEADER = 10**8  # the format's own limit
_MOST_OPEN_FILES = 64
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class TensorChunk(NamedTuple):
    """A rectangular part of a whole tensor. It may be on any device, empty or not contiguous."""

    name: str
    offsets: tuple[int, ...]  # where it starts in the whole
    tensor: Tensor

    @classmethod
    def whole(cls, name: str, tensor: Tensor) -> Self:
        return cls(name, (0,) * tensor.ndim, tensor)

    @property
    def key(self) -> str:
        slices = ",".join(f"{side.start}:{side.stop}" for side in region(self.offsets, self.tensor.shape))
        return f"{self.name}[{slices}]"


def region(offsets: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))


def _parse_key(key: str, dimensions: int) -> tuple[str, tuple[int, ...]]:
    """The tensor's name, and the chunk's offsets."""
    if match := re.fullmatch(r"(.*)\[([\d:,]*)\]", key):
        return match[1], tuple(int(start) for start in re.findall(r"(\d+):", match[2]))
    return key, (0,) * dimensions


def _rows_in_a_block(shape: Sequence[int], dtype: torch.dtype) -> int:
    return max(1, BLOCK // max(1, math.prod(shape[1:]) * dtype.itemsize))


# Writing


def tensors_by_key(chunks: Sequence[TensorChunk], alone: bool) -> dict[str, Tensor]:
    """The contents of a file, in order. A process that is `alone` has whole tensors, and stores them by their names."""
    in_parts = {chunk.name for chunk in chunks if any(chunk.offsets)}
    tensors = {}
    for chunk in chunks:
        key = chunk.name if alone and chunk.name not in in_parts else chunk.key
        if chunk.tensor.numel() or key not in tensors:
            tensors[key] = chunk.tensor.detach()
    # The format allows no padding, so the widest types go first to keep every tensor aligned.
    return dict(sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0])))


def encode_header(tensors: Iterable[tuple[str, torch.dtype, tuple[int, ...]]]) -> bytes:
    """The start of a file whose data is that of these tensors, in this order."""
    table: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, dtype, shape in tensors:
        start, end = end, end + math.prod(shape) * dtype.itemsize
        table[key] = {"dtype": DTYPE_CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def snapshot_size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors)


def snapshot(tensors: Iterable[Tensor], buffer: Tensor) -> list[memoryview]:
    """Copy the tensors into a buffer of `snapshot_size` bytes now. Returns a file's data as views of it."""
    blocks = []
    for tensor in tensors:
        data = _copy_as_bytes(tensor, buffer)
        blocks += [data[start : start + BLOCK] for start in range(0, len(data), BLOCK)]
        buffer = buffer[snapshot_size([tensor]) :]
    return blocks


def stream(tensors: Iterable[Tensor]) -> Iterator[memoryview]:
    """A file's data, copied from the tensors as it is asked for. Each block overwrites the one before."""
    buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
    for tensor in tensors:
        for rows in torch.atleast_1d(tensor).split(_rows_in_a_block(tensor.shape, tensor.dtype)):
            if len(buffer) < rows.nbytes:
                buffer = buffer.new_empty(rows.nbytes)
            yield _copy_as_bytes(rows, buffer)


def _copy_as_bytes(tensor: Tensor, buffer: Tensor) -> memoryview:
    """Put the values at the start of a buffer of bytes. They are there when this returns."""
    data = buffer[: tensor.nbytes]
    if len(data):
        data.view(tensor.dtype).view(tensor.shape).copy_(tensor)
    return data.numpy().data


def write_file(path: Path, header: bytes, data: Iterable[memoryview]) -> dict[str, str]:
    """Returns the checksums of the `file` and of its `header`. Hashing and writing both release the GIL."""
    digest = xxhash.xxh3_128(header)
    with path.open("wb") as file:
        file.write(header)
        for block in data:
            digest.update(block)
            file.write(block)
        file.flush()
        os.fsync(file.fileno())
    return {"file": digest.hexdigest(), "header": xxhash.xxh3_128_hexdigest(header)}


# Reading


class _TensorFile:
    """No data is read from it until the whole file has been verified. It is open only while it is read, unless held."""

    def __init__(self, path: Path, manifest: Mapping[str, Any]) -> None:
        self.path = path
        self.trusted = False
        self._checksum = manifest["xxh3_128"][path.name]
        self._header_checksum = manifest.get("headers", {}).get(path.name)
        self._verified: tuple[int, int] | None = None  # the inode and time, since a rollback may save a step again
        self._held: BufferedReader | None = None
        self._lock = threading.Lock()

    def _open(self) -> BufferedReader:
        try:
            return self.path.open("rb")
        except FileNotFoundError:
            raise damaged(self.path) from None

    def hold_open(self) -> None:
        if self._held is None:
            self._held = self._open()
            weakref.finalize(self, self._held.close)

    @contextmanager
    def _reading(self, verified: bool = True) -> Iterator[BufferedReader]:
        with self._lock:
            file = self._held or self._open()
            try:
                if verified and not self.trusted:
                    self._verify(file)
                yield file
            finally:
                if file is not self._held:
                    file.close()

    def _verify(self, file: BufferedReader) -> None:
        status = os.fstat(file.fileno())
        if self._verified != (status.st_ino, status.st_mtime_ns):
            file.seek(0)
            if hashlib.file_digest(file, xxhash.xxh3_128).hexdigest() != self._checksum:  # type: ignore[arg-type]
                raise damaged(self.path)
            self._verified = (status.st_ino, status.st_mtime_ns)

    def verify(self) -> None:
        with self._reading():
            pass

    def header(self) -> bytes:
        """The header's own checksum, if the manifest has one, spares reading the rest of the file."""
        with self._reading(verified=not self._header_checksum) as file:
            file.seek(0)
            length = file.read(8)
            text = file.read(min(int.from_bytes(length, "little"), _LONGEST_HEADER))
        if self._header_checksum not in (None, xxhash.xxh3_128_hexdigest(length + text)):
            raise damaged(self.path)
        return text

    def read(self, position: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        data = torch.empty(math.prod(shape) * dtype.itemsize, dtype=torch.uint8, device="cpu")
        with self._reading() as file:
            file.seek(position)
            if file.readinto(data.numpy().data) != len(data):
                raise damaged(self.path)
        return data.view(dtype).view(shape)


class _StoredChunk(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    dtype: torch.dtype
    file: _TensorFile
    position: int  # of its first byte

    def read_into(self, target: Tensor, offsets: Sequence[int]) -> None:
        """Fill `target` with the values from `offsets` on, reading a block of whole rows at a time."""
        if not self.sizes:
            target.copy_(self.file.read(self.position, (), self.dtype))
            return
        row_bytes = math.prod(self.sizes[1:]) * self.dtype.itemsize
        position = self.position + offsets[0] * row_bytes
        columns = region(offsets[1:], target.shape[1:])
        for block in target.split(_rows_in_a_block(self.sizes, self.dtype)):
            rows = self.file.read(position, (len(block), *self.sizes[1:]), self.dtype)
            block.copy_(rows[:, *columns])
            position += len(block) * row_bytes


class _Read(NamedTuple):
    source: _StoredChunk
    source_offsets: Sequence[int]
    target_region: tuple[slice, ...]


def _plan_reads(chunk: TensorChunk, whole_shape: Sequence[int], stored: Sequence[_StoredChunk]) -> list[_Read]:
    """Importing the planner takes about a second, which a reader of whole tensors is spared."""
    if not any(chunk.offsets) and chunk.tensor.shape == whole_shape:
        return [_Read(each, chunk.offsets, region(each.offsets, each.sizes)) for each in stored]

    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    saved = [ChunkStorageMetadata(torch.Size(each.offsets), torch.Size(each.sizes)) for each in stored]
    metadata = TensorStorageMetadata(TensorProperties(), torch.Size(whole_shape), saved)
    wanted = ChunkStorageMetadata(torch.Size(chunk.offsets), chunk.tensor.shape)
    reads = []
    for item in create_read_items_for_chunk_list(chunk.name, metadata, [wanted]):
        assert item.storage_index.index is not None
        source = stored[item.storage_index.index]
        reads.append(_Read(source, item.storage_offsets, region(item.dest_offsets, item.lengths)))
    return reads


def _covers(reads: Sequence[_Read], shape: Sequence[int]) -> bool:
    """The planner does not notice a gap, and counting the values would let a replica hide one."""
    if any(read.target_region == region([0] * len(shape), shape) for read in reads):
        return True
    covered = torch.zeros(shape, dtype=torch.bool, device="cpu")
    for read in reads:
        covered[read.target_region] = True
    return bool(covered.all())


class StoredTensors(Mapping[str, Tensor]):
    """The tensors in some of a checkpoint's files. Nothing is read until it is asked for, and nothing is cached."""

    def __init__(self, folder: Path, file_names: Sequence[str], manifest: Mapping[str, Any]) -> None:
        self._folder = folder
        self._manifest = manifest
        self._files = [_TensorFile(folder / name, manifest) for name in file_names]

    @cached_property
    def _chunks(self) -> dict[str, list[_StoredChunk]]:
        headers = {}
        if INDEX in self._manifest["xxh3_128"]:
            verify(self._folder, self._manifest, [INDEX])
            headers = json.loads((self._folder / INDEX).read_bytes())
        chunks: dict[str, list[_StoredChunk]] = {}
        for file in self._files:
            header = headers.get(file.path.name) or file.header()
            for key, entry in json.loads(header).items():
                if key != "__metadata__":
                    name, offsets = _parse_key(key, len(entry["shape"]))
                    position = 8 + len(header) + entry["data_offsets"][0]
                    chunk = _StoredChunk(offsets, tuple(entry["shape"]), _DTYPES[entry["dtype"]], file, position)
                    chunks.setdefault(name, []).append(chunk)
        return chunks

    def __iter__(self) -> Iterator[str]:
        return iter(self._chunks)

    def __len__(self) -> int:
        return len(self._chunks)

    def __contains__(self, name: object) -> bool:
        return name in self._chunks

    def __getitem__(self, name: str) -> Tensor:
        tensor = torch.empty(self.shape(name), dtype=self._chunks[name][0].dtype, device="cpu")
        self.load_into(TensorChunk.whole(name, tensor))
        return tensor

    def require(self, name: str) -> Tensor:
        """As `self[name]`, where a missing tensor means that the user has given the wrong checkpoint."""
        if name not in self:
            raise self._lacks(name)
        return self[name]

    def shape(self, name: str) -> tuple[int, ...]:
        # An empty shard may start past the end of its tensor, so it does not count.
        chunks = [chunk for chunk in self._chunks[name] if all(chunk.sizes)] or self._chunks[name]
        regions = [region(chunk.offsets, chunk.sizes) for chunk in chunks]
        return tuple(max(side.stop for side in sides) for sides in zip(*regions, strict=True))

    def load_into(self, chunk: TensorChunk) -> None:
        """Copy the chunk's stored values into its tensor, in that tensor's dtype."""
        target = chunk.tensor.detach()
        if not target.numel():
            return
        stored = [each for each in self._chunks.get(chunk.name, []) if all(each.sizes)]
        if not stored or len(stored[0].sizes) != target.ndim:
            raise self._lacks(chunk.key)
        reads = _plan_reads(chunk, self.shape(chunk.name), stored)
        if not _covers(reads, target.shape):
            raise self._lacks(chunk.key)
        for read in reads:
            read.source.read_into(target[read.target_region], read.source_offsets)

    def _lacks(self, key: str) -> StokerError:
        return StokerError(f"{self._folder} does not hold all of {key}. It is of another model or optimizer.")

    def trusted(self) -> Self:
        """For files that were verified a moment ago, which spares reading them once more."""
        for file in self._files:
            file.trusted = True
        return self

    def verify(self) -> None:
        """Check every file now, and not at its first use.

        Unless they are very many, they then stay open, and so stay readable if a run prunes their checkpoint.
        """
        for file in self._files:
            if len(self._files) <= _MOST_OPEN_FILES:
                file.hold_open()
        for file in self._files:
            file.verify()
        len(self)  # reads the index, which pruning would remove too
