"""The run folder: its record, its checkpoints and its logs."""

import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stoker.errors import StokerError
from stoker.store import folder
from stoker.store.folder import MANIFEST, PARTIAL

_LOCK = ".stoker-lock"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.data = path / "data"
        self.metrics = path / "metrics.jsonl"
        self._record, self._events = path / "run.json", path / "events.jsonl"
        self._checkpoints = path / "checkpoints"

    def exists(self) -> bool:
        """Also true if the record is damaged or gone, so that reading it says so."""
        ours = any(folder.holds(path, "stoker-model") for path in self._checkpoints.glob(f"step-*/{MANIFEST}"))
        return ours or folder.holds(self._record, "stoker-run")

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Hold the folder for one job. It must be new, empty or a run.

        If the job is refused before it has trained, a folder that was new or empty is left as it was.
        """
        new, fresh = not self.path.exists(), not self.exists()
        if fresh and not new and not (self.path.is_dir() and set(folder.contents(self.path)) <= {_LOCK}):
            raise folder.occupied(self.path)
        self.path.mkdir(parents=True, exist_ok=True)
        refusal = f"Another job is training in {self.path}. Stop it, or choose another --out."
        held = folder.take_lock(self.path / _LOCK, refusal)
        try:
            with held:
                if not self.exists():
                    self.write({})
                yield
        except StokerError:
            if fresh and not self.metrics.exists():
                self._vacate(new)
            raise

    def _vacate(self, new: bool) -> None:
        self.restart()
        folder.remove(self.data)
        for path in (self._record, self.path / _LOCK):
            path.unlink(missing_ok=True)
        if new:
            with suppress(OSError):
                self.path.rmdir()

    def read(self) -> dict[str, Any]:
        return folder.read_record(self._record, "stoker-run")

    def write(self, fields: Mapping[str, Any]) -> None:
        folder.write_record(self._record, "stoker-run", fields)

    def has_saved(self) -> bool:
        """Whether the run ever reached a checkpoint, even if that has since been moved."""
        return self._events.exists() and b'"event": "save"' in self._events.read_bytes()

    def restart(self) -> None:
        """Forget the logs of an attempt that never reached a checkpoint."""
        self.metrics.unlink(missing_ok=True)
        self._events.unlink(missing_ok=True)

    def checkpoint(self, step: int) -> Path:
        return self._checkpoints / f"step-{step:07d}"

    def checkpoints(self) -> dict[Path, dict[str, Any]]:
        """Each checkpoint and its training state, oldest first."""
        states = {
            path: folder.read_record(path / MANIFEST, "stoker-model")["state"]
            for path in self._checkpoints.glob("step-*")
            if path.name.removeprefix("step-").isdecimal()  # not a copy that the user keeps here
        }
        return dict(sorted(states.items(), key=lambda item: item[1]["step"]))

    def latest(self) -> Path | None:
        return next(reversed(self.checkpoints()), None)

    def best(self) -> Path | None:
        """The checkpoint with the lowest validation loss; before any validation, the latest."""
        losses = {path: state["val"]["loss"] for path, state in self.checkpoints().items() if state["val"]}
        return min(losses, key=losses.__getitem__, default=self.latest())

    def prune(self) -> None:
        """Keep the best and the latest checkpoint, and link to them by those names."""
        self._take_back_copies()
        keep = {"best": self.best(), "latest": self.latest()}
        for name, target in keep.items():
            link, new_link = self.path / name, self.path / f".{name}{PARTIAL}"
            if target and (link.is_symlink() or not link.exists()):
                with suppress(OSError):  # links are a convenience, and some file systems have none
                    new_link.unlink(missing_ok=True)
                    new_link.symlink_to(target.relative_to(self.path), target_is_directory=True)
                    new_link.replace(link)
        for leftover in self._checkpoints.glob(f".*{PARTIAL}"):
            (shutil.rmtree if leftover.is_dir() else os.unlink)(leftover)
        for path in self.checkpoints().keys() - keep.values():
            folder.remove(path)

    def _take_back_copies(self) -> None:
        """Copying a run can turn its links into folders, which would go stale. One may be the only copy left."""
        for copy in (self.path / "best", self.path / "latest"):
            if not copy.is_symlink() and folder.holds(copy / MANIFEST, "stoker-model"):
                original = self.checkpoint(folder.read_record(copy / MANIFEST, "stoker-model")["state"]["step"])
                if original.exists():
                    folder.remove(copy)
                else:
                    copy.rename(original)

    def rewind_logs(self, step: int) -> None:
        """Drop the metrics of steps after `step`, which will be taken again, and any half-written line."""
        for path, most_lines in ((self.metrics, step), (self._events, None)):
            if path.exists():
                whole_lines = path.read_bytes().split(b"\n")[:-1][:most_lines]
                os.truncate(path, sum(len(line) + 1 for line in whole_lines))

    def event(self, kind: str, **fields: Any) -> None:
        with self._events.open("a", encoding="utf-8") as events:
            events.write(json.dumps({"event": kind, "time": round(time.time(), 3), **fields}) + "\n")
