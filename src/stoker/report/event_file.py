"""Writes TensorBoard's event files: protocol buffers in TFRecord frames.

Four kinds of message are enough, so they are spelled out here, and training needs neither TensorBoard nor protobuf.
The field numbers are those of event.proto, summary.proto and tensor.proto in `tensorboard.compat.proto`.
"""

import math
import struct
import time
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import BinaryIO

_FLOAT32_MAX = 3.4028234e38
_SESSION_START, _STRING_TYPE = 1, 7


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def _checksum(data: bytes) -> bytes:
    """CRC-32C, rotated and offset as TFRecord requires."""
    crc, table = 0xFFFFFFFF, _CRC_TABLE
    for byte in data:
        crc = table[crc & 0xFF ^ byte] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _integer(field: int, number: int) -> bytes:
    return _varint(field << 3) + _varint(number)


def _nested(field: int, content: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(content)) + content


@cache
def _scalar_head(name: str) -> bytes:
    """A summary's value, up to the four bytes of its number."""
    return _nested(1, _nested(1, name.encode()) + b"\x15" + bytes(4))[:-4]


def _float32(value: float) -> bytes:
    return struct.pack("<f", math.copysign(math.inf, value) if abs(value) > _FLOAT32_MAX else value)


class EventFile:
    name = "TensorBoard"

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: BinaryIO | None = None

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        summary = b"".join([_scalar_head(name) + _float32(value) for name, value in values.items()])
        self._write(step, _nested(5, summary))

    def text(self, step: int, name: str, text: str) -> None:
        code = "\n".join(f"    {line}" for line in text.splitlines())  # indented, or it would be read as Markdown
        tensor = _integer(1, _STRING_TYPE) + _nested(2, b"") + _nested(8, code.encode())
        metadata = _nested(1, _nested(1, b"text"))
        self._write(step, _nested(5, _nested(1, _nested(1, name.encode()) + _nested(8, tensor) + _nested(9, metadata))))

    def rewind(self, step: int) -> None:
        """At the start of a session, TensorBoard forgets what it has read from that session's first step on."""
        self._write(step + 1, _nested(7, _integer(1, _SESSION_START)))

    def close(self, failed: bool) -> None:
        if self._file:
            self._file.close()

    def _write(self, step: int, content: bytes) -> None:
        if not self._file:
            self._folder.mkdir(exist_ok=True)
            # A new file for each job, since a kill may have torn the last one. They are read in order of name.
            path = self._folder / f"events.out.tfevents.{time.time():.6f}.stoker"
            self._file = path.open("xb", buffering=0)  # so that a kill leaves no gap before the last checkpoint
            self._write(0, _nested(3, b"brain.Event:2"))
        event = struct.pack("<Bd", 1 << 3 | 1, time.time()) + _integer(2, step) + content
        length = struct.pack("<Q", len(event))
        self._file.write(length + _checksum(length) + event + _checksum(event))
