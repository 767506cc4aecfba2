"""Noticing that a source is no longer what it was when it was listed and fingerprinted."""

import io
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import IO, Any

import xxhash

from stoker.errors import StokerError

Stamp = Mapping[str, object]  # what a file system says of a file that an edit would alter: its size, time or ETag


@dataclass
class Snapshot:
    stamp: Stamp = field(default_factory=dict)
    digest: bytes = b""  # of a remote file with no version, once its fingerprint has been taken


def changed(label: str) -> StokerError:
    return StokerError(
        f"{label} changed while Stoker was reading it. Run the command again when nothing writes to it, "
        "or give a copy of it."
    )


def local_stamp(status: os.stat_result) -> Stamp:
    """The time of the last status change also shows a replacement that kept the size and the time of modification."""
    return {"size": status.st_size, "modified": status.st_mtime_ns, "status changed": status.st_ctime_ns}


def require_same(before: Stamp, now: Stamp, label: str) -> None:
    """A server need not tell the same facts in every answer, so only those in both count."""
    if any(now.get(key, value) != value for key, value in before.items()):
        raise changed(label)


class Verified(io.RawIOBase):
    """Passes bytes on, and raises at their end unless they have the digest that they had before."""

    def __init__(self, source: IO[bytes], digest: bytes, label: str) -> None:
        self._source, self._expected, self._label = source, digest, label
        self._hash = xxhash.xxh3_128()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._source.read(len(buffer))
        self._hash.update(data)
        if not data and self._hash.digest() != self._expected:
            raise changed(self._label)
        buffer[: len(data)] = data
        return len(data)
