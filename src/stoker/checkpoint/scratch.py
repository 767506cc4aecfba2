"""The folder in which the ranks of one save meet, with nothing between them but the file system.

A save ends when the folder is renamed: by rank 0 to the checkpoint's name, or by any rank to say that it failed.
Only one rename can succeed, so all ranks learn the same outcome, and a rename needs no free space.
"""

import json
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from stoker.checkpoint.folder import PARTIAL, contents, replace_text
from stoker.errors import StokerError

PATIENCE = 600.0  # seconds in which nothing is written, after which the ranks that are awaited count as dead
_NOTE_PATIENCE = 2.0  # seconds for the rank that failed to say why


class Scratch:
    def __init__(self, stem: Path, rank: int, ranks: int) -> None:
        self.path = stem.with_name(stem.name + PARTIAL)
        self._failed = stem.with_name(f"{stem.name}.failed{PARTIAL}")
        self._rank = rank
        self._markers = [f"rank-{each}.json" for each in range(ranks)]

    def begin(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self.require_alive()

    def require_alive(self) -> None:
        if self._failed.exists():
            raise StokerError("another rank failed. Check the free space on the disk")

    def mark(self, fields: dict[str, Any]) -> None:
        """Say that this rank's files are on the disk."""
        replace_text(self.path / self._markers[self._rank], json.dumps(fields))

    def collect(self) -> dict[str, Any]:
        """Wait for every rank's marker, and take them out of the folder. Returns their fields."""
        self._wait(lambda: set(self._markers) <= set(contents(self.path)))
        fields: dict[str, Any] = {}
        for name in self._markers:
            fields |= json.loads((self.path / name).read_bytes())
            (self.path / name).unlink()
        return fields

    def await_rename(self, own_file: str) -> None:
        """Watch a file leave, and not the checkpoint arrive: it may be there from before, or be pruned at once."""
        self._wait(lambda: not (self.path / own_file).exists())
        self.require_alive()

    def _wait(self, done: Callable[[], bool]) -> None:
        pause, since, written = 0.001, time.monotonic(), self._written()
        while not done():
            self.require_alive()
            if time.monotonic() - since > PATIENCE:
                if self._written() == written:
                    raise StokerError(f"another rank has died or hangs: nothing was written for {PATIENCE:.0f} s")
                since, written = time.monotonic(), self._written()
            time.sleep(pause := min(1.5 * pause, 0.1))

    def _written(self) -> int:
        with suppress(OSError):
            return sum(file.stat().st_size for file in self.path.glob("*.safetensors"))
        return 0

    def abandon(self, reason: str) -> str:
        """End the save on all ranks, and delete its files. Returns the reason of the rank that failed first.

        Each rank leaves a note that it knows, and the last one removes the notes.
        """
        first = not self._failed.exists() and self._declare_failure()
        shutil.rmtree(self.path, ignore_errors=True)  # a rank that came late has made it again
        with suppress(OSError):
            for file in self._failed.iterdir():
                if file.suffix != ".note":
                    file.unlink(missing_ok=True)
            if not first:
                reason = self._first_reason() or reason
        with suppress(OSError):  # on a full disk the note stays empty, and still counts
            (self._failed / f"{self._rank}.note").write_text(reason, encoding="utf-8")
        with suppress(OSError):
            if len(list(self._failed.glob("*.note"))) == len(self._markers):
                shutil.rmtree(self._failed, ignore_errors=True)
        return reason

    def _declare_failure(self) -> bool:
        with suppress(OSError):
            self.path.mkdir(parents=True, exist_ok=True)
            self.path.rename(self._failed)
            return True
        with suppress(OSError):  # a disk with no room for a folder may have it for an empty file
            self._failed.touch(exist_ok=False)
            return True
        return False

    def _first_reason(self) -> str | None:
        deadline = time.monotonic() + _NOTE_PATIENCE
        while self._failed.is_dir() and time.monotonic() < deadline:
            for note in self._failed.glob("*.note"):
                if reason := note.read_text(encoding="utf-8", errors="replace"):
                    return reason
            time.sleep(0.01)
        return None
