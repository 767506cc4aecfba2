"""Logs of one JSON object a line, which grow at their end and are cut back from it."""

import json
import mmap
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

_changing = threading.Lock()


def append(path: Path, fields: Mapping[str, Any]) -> None:
    """JSON has no NaN or infinity, so they become null."""
    line = json.dumps(json.loads(json.dumps(fields), parse_constant=lambda _: None)).encode() + b"\n"
    with _changing, path.open("a+b") as stream:
        if stream.tell():
            stream.seek(-1, os.SEEK_END)
            if stream.read(1) != b"\n":  # a kill or a full disk cut the last line short
                _cut(path, None)
        stream.write(line)


def newest_first(path: Path) -> Iterator[dict[str, Any]]:
    """The lines that can be read."""
    for line in reversed(path.read_bytes().splitlines() if path.exists() else []):
        with suppress(ValueError):
            yield json.loads(line)


def rewind(path: Path, step: int | None = None) -> None:
    """Drop a half-written last line, and the lines at the end whose `step` is later. Only those are read."""
    with _changing:
        if path.exists() and path.stat().st_size:
            _cut(path, step)


def _cut(path: Path, step: int | None) -> None:
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as text:
        end = text.rfind(b"\n") + 1
        while end and step is not None:
            start = text.rfind(b"\n", 0, end - 1) + 1
            if _is_up_to(text[start:end], step):
                break
            end = start
    os.truncate(path, end)


def _is_up_to(line: bytes, step: int) -> bool:
    try:
        return json.loads(line)["step"] <= step
    except ValueError:  # a power cut can leave zeros in place of the last lines
        return False
