"""Notes and warnings for the user. They go to stderr through the `stoker` logger."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

log = logging.getLogger("stoker")

Item = TypeVar("Item")
_PROGRESS_SECONDS = 15.0


class _Stderr(logging.Handler):
    """Looks up `sys.stderr` on each message, because a live progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(printable(prefix + record.getMessage()), file=sys.stderr, flush=True)


log.addHandler(_Stderr())
log.setLevel(logging.INFO)
log.propagate = False

_CONTROLS = {code: f"\\x{code:02x}" for code in [*range(32), *range(127, 160)] if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot command a terminal."""
    return text.translate(_CONTROLS)


def count(number: float) -> str:
    """A size for reading: 10770816 becomes '10.8M'."""
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{unit}"
    return f"{number:.0f}"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def with_progress(items: Iterable[Item], title: str, total: int | None = None) -> Iterator[Item]:
    """Yield the items, and if the work on them turns out to be long, say now and then how much is left."""
    if total is None:
        items = list(items)
        total = len(items)
    start = last_note = time.monotonic()
    for done, item in enumerate(items):
        now = time.monotonic()
        if done and now - last_note > _PROGRESS_SECONDS:
            last_note = now
            seconds = (now - start) * (total - done) / done
            left = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
            log.info("%s: %d%%, about %s left", title, 100 * done // total, left)
        yield item
