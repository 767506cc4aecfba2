"""Notes and warnings for the user. They go to stderr through the `stoker` logger."""

import logging
import sys

log = logging.getLogger("stoker")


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
