"""One safetensors file, streamed: the library would copy all that it writes, and map all that it reads."""

import hashlib
import json
import math
import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from stoker.checkpoint.folder import damaged

CHUNK = 2**25  # bytes that are read, or hashed and written, at a time
_LONGEST_HEADER = 10**8  # the format's own limit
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
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class Slot(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int  # in the file


def encode_header(tensors: Iterable[tuple[str, torch.dtype, tuple[int, ...]]]) -> bytes:
    """The start of a file whose data is that of these tensors, in this order."""
    table: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, dtype, shape in tensors:
        start, end = end, end + math.prod(shape) * dtype.itemsize
        table[key] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def write_file(path: Path, header: bytes, data: Iterable[memoryview]) -> dict[str, str]:
    """Returns the checksums of the `file` and of its `header`. Hashing and writing both release the GIL."""
    digest = xxhash.xxh3_128(header)
    with path.open("wb") as stream:
        stream.write(header)
        for chunk in data:
            digest.update(chunk)
            stream.write(chunk)
        stream.flush()
        os.fsync(stream.fileno())
    return {"file": digest.hexdigest(), "header": xxhash.xxh3_128_hexdigest(header)}


class TensorFile:
    """It is opened at once, so that it stays readable if its checkpoint is pruned."""

    def __init__(self, path: Path, manifest: Mapping[str, Any]) -> None:
        self._path, self._checksum = path, manifest["xxh3_128"][path.name]
        self._header_checksum = manifest.get("headers", {}).get(path.name)
        self._verified, self._lock = False, threading.Lock()
        try:
            self._stream = path.open("rb")
        except FileNotFoundError:
            raise damaged(path) from None
        weakref.finalize(self, self._stream.close)

    def trust(self) -> None:
        self._verified = True

    def verify(self) -> None:
        with self._lock:
            if not self._verified:
                self._stream.seek(0)
                digest = hashlib.file_digest(self._stream, xxhash.xxh3_128)  # type: ignore[arg-type]
                if digest.hexdigest() != self._checksum:
                    raise damaged(self._path)
                self._verified = True

    def slots(self) -> dict[str, Slot]:
        """What the file holds. The header's own checksum spares a rank from reading the files of all the others."""
        if not self._header_checksum:
            self.verify()
        with self._lock:
            self._stream.seek(0)
            header = self._stream.read(8)
            header += self._stream.read(min(int.from_bytes(header, "little"), _LONGEST_HEADER))
        if self._header_checksum not in (None, xxhash.xxh3_128_hexdigest(header)):
            raise damaged(self._path)
        return {
            key: Slot(_DTYPES[entry["dtype"]], tuple(entry["shape"]), len(header) + entry["data_offsets"][0])
            for key, entry in json.loads(header[8:]).items()
            if key != "__metadata__"
        }

    def read(self, slot: Slot, first: int, count: int) -> Tensor:
        """`count` elements of a tensor, from its element `first`."""
        self.verify()
        data = torch.empty(count * slot.dtype.itemsize, dtype=torch.uint8, device="cpu")
        with self._lock:
            self._stream.seek(slot.offset + first * slot.dtype.itemsize)
            if self._stream.readinto(data.numpy().data) != len(data):
                raise damaged(self._path)
        return data.view(slot.dtype)
