"""The run folder: its record, its checkpoints and its logs."""

import itertools
import json
import math
import mmap
import os
import shutil
import sys
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import xxhash
from filelock import FileLock, Timeout

from stoker.checkpoint import atomic
from stoker.checkpoint.atomic import MANIFEST, PARTIAL, REPLACED, DamageError
from stoker.errors import StokerError
from stoker.messages import log

_LOCK = ".stoker-lock"
_LOCK_WAIT = 2.0  # seconds; a reader of the run's status holds the lock for an instant, and must not turn a job away
_STAGING = ".save-"
_log_lock = threading.Lock()  # the thread that saves checkpoints logs events too


@dataclass(frozen=True)
class RunStatus:
    state: Literal["finished", "training", "stopped", "failed", "killed"]
    step: int  # the last that was logged, which may be past the last checkpoint
    steps: int | None  # None until the run is planned, or a time budget has been measured
    reason: str = ""  # the signal that stopped it, or the message of its failure
    teacher: int = 0  # the one that an ensemble has reached, until its student starts

    @property
    def finished(self) -> bool:
        return self.state == "finished"

    def describe(self) -> str:
        """Words that follow the run's name, such as 'was killed at step 120 of 500'."""
        verb = {"training": "is still training", "stopped": "was stopped", "killed": "was killed"}
        where = f"at step {self.step:,} of {self.steps:,}" if self.steps else "before its first step"
        if self.teacher:
            where = f"at teacher {self.teacher}, before the student's first step"
        return f"{verb.get(self.state, self.state)} {where}"


def _is_held(lock: Path) -> bool:
    """It only reads, so it works in a folder that is read-only."""
    try:
        with lock.open("rb") as file:
            if sys.platform == "win32":
                file.read(1)  # a locked byte cannot be read there
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, PermissionError if sys.platform == "win32" else BlockingIOError)
    return False


def _by_score(states: Mapping[Path, Mapping[str, Any]]) -> list[Path]:
    """By validation loss or held-out reward, and then those that have none, last first."""
    scores = {path: state["val"] for path, state in states.items() if state.get("val")}
    losses = {path: -val["reward"] if "reward" in val else val["loss"] for path, val in scores.items()}
    scored = sorted((path for path in losses if math.isfinite(losses[path])), key=losses.__getitem__)
    return scored + [path for path in reversed(list(states)) if path not in scored]


def _ranked(runs: Iterable["RunFolder"]) -> list[Path]:
    return _by_score({path: state for run in runs for path, state in run.checkpoints().items()})


def _step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def _staging_prefix(attempt: str) -> str:
    return f"{_STAGING}{xxhash.xxh3_64_hexdigest(attempt.encode())}-"


def _delete(leftover: Path) -> None:
    if leftover.is_dir():
        shutil.rmtree(leftover, ignore_errors=True)
    else:
        leftover.unlink(missing_ok=True)


def _hard_link_checkpoint(source: Path, target: Path) -> None:
    target.mkdir(parents=True)
    for name in atomic.contents(source):
        atomic.link(source / name, target / name)
    atomic.sync(target)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.data, self.base = path / "data", path / "frozen"
        self.answers = path / "answers"  # a teacher's, which outlive a restart
        # Copies of the base and the teacher, if they were given as models in memory. They outlive a restart too.
        self.start, self.teacher = path / "start", path / "teacher"
        self.metrics, self.vitals = path / "metrics.jsonl", path / "vitals.jsonl"
        self.rollback_log, self.blamed = path / "guard.json", path / "blamed"
        self._record, self._events = path / "run.json", path / "events.jsonl"
        self._checkpoints, self._teachers = path / "checkpoints", path / "teachers"

    def exists(self) -> bool:
        """Also true if the record is damaged or gone, so that reading it says so."""
        manifests = self._checkpoints.glob(f"step-*/{MANIFEST}")
        has_checkpoint = any(atomic.holds(path, "stoker-model") for path in manifests)
        return has_checkpoint or atomic.holds(self._record, "stoker-run")

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Hold the folder for one job. It must be new, empty or a run.

        If the job is refused before it has trained, a folder that was new or empty is left as it was.
        """
        atomic.require_local(self.path)
        existed, was_a_run = self.path.exists(), self.exists()
        is_empty = self.path.is_dir() and set(atomic.contents(self.path)) <= {_LOCK}
        if existed and not (was_a_run or is_empty):
            raise atomic.occupied(self.path)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / _LOCK).acquire(timeout=_LOCK_WAIT)
        except Timeout:
            raise StokerError(f"Another job is training in {self.path}. Stop it, or choose another --out.") from None
        try:
            with held:
                if not self.exists():
                    self.write({})
                self.remove_unfinished_saves()
                yield
        except StokerError:
            if not (was_a_run or self.metrics.exists() or self.answers.exists() or self._teachers.exists()):
                self._undo_claim(remove_folder=not existed)
            raise

    def _undo_claim(self, remove_folder: bool) -> None:
        self.restart()
        for path in (self.data, self.start, self.teacher):
            atomic.remove(path)
        for path in (self._record, self.path / _LOCK):
            path.unlink(missing_ok=True)
        if remove_folder:
            with suppress(OSError):
                self.path.rmdir()

    def read(self) -> dict[str, Any]:
        return atomic.read_record(self._record, "stoker-run")

    def write(self, fields: Mapping[str, Any]) -> None:
        atomic.write_record(self._record, "stoker-run", fields)

    def status(self, trust_last_event: bool = False) -> RunStatus:
        """How far the run has come, and why it is there. Any process may ask at any time: it writes nothing.

        With `trust_last_event`, a job that has logged its stop or failure counts as ended while it still has the lock.
        """
        held = _is_held(self.path / _LOCK)  # first, or a job that ends meanwhile would pass for a killed one
        last = self.last_event("teacher", "start", "extend", "finish", "stop", "failure")
        try:
            record = self.read()
        except StokerError:  # the checkpoints still open without it
            record = self.last_event("start", "extend", "plan")
        steps = record.get("steps")
        # A kill may come between the last save and the event, and a run that saves nothing has only the event.
        logged_finish = last.get("event") == "finish" and last.get("step") == steps
        if steps and (self.checkpoint(steps).exists() or logged_finish):
            return RunStatus("finished", steps, steps)
        logged = next(read_log_backwards(self.metrics), {}).get("step", 0)
        step = record.get("back_to", max([logged, *map(_step, self.folders())]))
        teacher = self.last_event("teacher", "start").get("number", 0)
        if held and not (trust_last_event and last.get("event") in ("stop", "failure")):
            return RunStatus("training", step, steps, teacher=teacher)
        if last.get("event") == "stop":
            return RunStatus("stopped", step, steps, last.get("reason") or "", teacher)
        if last.get("event") == "failure":
            return RunStatus("failed", step, steps, last.get("message") or "", teacher)
        return RunStatus("killed", step, steps, teacher=teacher)

    def has_saved(self) -> bool:
        """Whether the run should have a checkpoint, even if that has been moved. Going back to step 0 leaves none."""
        return self.last_event("save", "discard").get("event") == "save"

    def restart(self) -> None:
        """Forget the logs and the base of an attempt that never reached a checkpoint."""
        for path in (self.metrics, self.vitals, self._events, self.rollback_log, self.blamed, self.base):
            _delete(path)
        atomic.remove(self._teachers)

    def teacher_run(self, number: int) -> "RunFolder":
        """An ensemble's teachers, from 1, are runs of their own."""
        return RunFolder(self._teachers / str(number))

    def teacher_runs(self) -> list["RunFolder"]:
        """Those that have begun, in order."""
        numbers = sorted(int(path.name) for path in self._teachers.glob("*") if path.name.isdecimal())
        return [run for run in map(self.teacher_run, numbers) if run.exists()]

    def checkpoint(self, step: int) -> Path:
        return self._checkpoints / f"step-{step:07d}"

    def staging_stem(self, attempt: str, number: int) -> Path:
        """The start of the names of the folders in which one launch makes its save number `number`."""
        return self._checkpoints / f"{_staging_prefix(attempt)}{number}"

    def folders(self) -> list[Path]:
        """Every checkpoint, damaged or not, oldest first. A copy that the user keeps beside them does not count."""
        named = self._checkpoints.glob("step-*")
        return sorted((path for path in named if path.name.removeprefix("step-").isdecimal()), key=_step)

    def checkpoints(self) -> dict[Path, dict[str, Any]]:
        """Each checkpoint whose manifest is intact, and its training state, oldest first."""
        states = {}
        for path in self.folders():
            with suppress(DamageError):
                states[path] = atomic.read_record(path / MANIFEST, "stoker-model")["state"]
        return states

    def latest(self) -> Path | None:
        return next(reversed(self.checkpoints()), None)

    def ranked(self) -> list[Path]:
        """The checkpoints by validation loss or held-out reward, and then those that have none, newest first.

        Those of an ensemble's teachers compete too.
        """
        return _ranked([*self.teacher_runs(), self])

    def ranked_with_earlier_ends(self) -> list[Path]:
        """For a run that is under way. Where there is no score, a model that had finished comes first."""
        return _ranked([self, *reversed(self.teacher_runs()), *self.earlier_ends()])

    def best(self) -> Path | None:
        """The checkpoint with the best validation loss or held-out reward; before any validation, the latest."""
        return next(iter(self.ranked()), None)

    def latest_intact(self, at_most: int | None = None) -> Path | None:
        """The latest checkpoint, up to step `at_most`, whose files all verify. Damaged ones on the way are set aside.

        Only the process that holds the lock may call it.
        """
        self._finish_replacements()
        damage: dict[Path, DamageError] = {}
        for path in reversed(self.folders()):
            if at_most is None or _step(path) <= at_most:
                try:
                    manifest = atomic.read_record(path / MANIFEST, "stoker-model")
                    atomic.verify(path, manifest, manifest["xxh3_128"])
                except DamageError as error:
                    damage[path] = error
                else:
                    self._set_aside(damage, path)
                    return path
        if damage:
            which = "" if at_most is None else f" up to step {at_most}"
            raise StokerError(f"Every checkpoint of {self.path}{which} is damaged. {next(iter(damage.values()))}")
        return None

    def _set_aside(self, damage: Mapping[Path, DamageError], fallback: Path) -> None:
        for path, error in damage.items():
            names = (path.with_name(f"{path.name}.damaged-{number}") for number in itertools.count(1))
            aside = path.rename(next(name for name in names if not name.exists()))
            message = f"{error.finding}. Its checkpoint is now {aside.name}. Falling back to {fallback.name}."
            log.warning("%s", message)
            self.event("damaged", step=_step(path), message=message)
        if damage:
            self._update_links()

    def prune(self, keep: int = 2, pinned: Collection[int] = ()) -> None:
        """Keep the best checkpoint, the `keep` latest, those of the steps `pinned`, and those whose state pins them."""
        self._replace_copied_links()
        self._update_links()
        for leftover in self._checkpoints.glob(f".*{PARTIAL}"):
            if not leftover.name.startswith(_STAGING):  # other ranks may be in the next save already
                _delete(leftover)
        states = self.checkpoints()
        best = next(iter(_by_score(states)), None)
        for path in list(states)[: -max(keep, 1)]:
            if path != best and _step(path) not in pinned and not states[path].get("pinned"):
                atomic.remove(path)

    def discard_after(self, step: int) -> None:
        """Newest first, so that a kill leaves the run as it was at some earlier time. No save may be in flight."""
        self._replace_copied_links()
        folders = self.folders()
        if folders and _step(folders[0]) > step:  # so that the next job does not take them for lost
            self.event("discard", step=step)
        for path in reversed(folders):
            if _step(path) > step:
                atomic.remove(path)
        self._update_links()

    def finished(self, steps: int) -> Path:
        return self.path / f"finished-{steps:07d}"

    def earlier_ends(self) -> list["RunFolder"]:
        """The run as it was before each extension, oldest first."""
        return [RunFolder(path) for path in sorted(self.path.glob("finished-*"))]

    def was_extended(self) -> bool:
        return bool(self.earlier_ends())

    def keep_finished(self, steps: int) -> None:
        """Copy the record, the logs, and the best, last and pinned checkpoints, as a run that nothing prunes."""
        if self.finished(steps).exists():  # by an extension that was killed
            return
        with atomic.staged(self.finished(steps)) as scratch:
            self._copy_to(RunFolder(scratch))

    def _copy_to(self, copy: "RunFolder") -> None:
        copy.path.mkdir(parents=True, exist_ok=True)
        for teacher in self.teacher_runs():
            teacher._copy_to(copy.teacher_run(int(teacher.path.name)))
        ends = (self.best(), self.latest())
        for path, state in self.checkpoints().items():
            if path in ends or state.get("pinned"):
                _hard_link_checkpoint(path, copy.checkpoint(_step(path)))
        for path in filter(Path.exists, (self._record, self.metrics, self.vitals, self._events, self.rollback_log)):
            shutil.copyfile(path, copy.path / path.name)
        copy._update_links()

    def remove_unfinished_saves(self, keep_attempt: str | None = None) -> None:
        """Clear up after saves that were killed. Those of `keep_attempt` may be under way, and stay."""
        self._finish_replacements()
        for leftover in self._checkpoints.glob(f"{_STAGING}*{PARTIAL}"):
            if keep_attempt is None or not leftover.name.startswith(_staging_prefix(keep_attempt)):
                _delete(leftover)

    def _finish_replacements(self) -> None:
        for old in list(self._checkpoints.glob(f"step-*{REPLACED}")):
            atomic.finish_publish(old)

    def _update_links(self) -> None:
        for name, target in (("best", self.best()), ("latest", self.latest())):
            link, new_link = self.path / name, self.path / f".{name}{PARTIAL}"
            with suppress(OSError):  # links are a convenience, and some file systems have none
                if target and (link.is_symlink() or not link.exists()):
                    new_link.unlink(missing_ok=True)
                    new_link.symlink_to(target.relative_to(self.path), target_is_directory=True)
                    new_link.replace(link)
                elif link.is_symlink():
                    link.unlink()

    def _replace_copied_links(self) -> None:
        """Copying a run can turn its links into folders, which would go stale. One may be the only copy left."""
        for copy in (self.path / "best", self.path / "latest"):
            if not copy.is_symlink() and atomic.holds(copy / MANIFEST, "stoker-model"):
                with suppress(DamageError):
                    state = atomic.read_record(copy / MANIFEST, "stoker-model")["state"]
                    original = self.checkpoint(state["step"])
                    if original.exists() or any(state in run.checkpoints().values() for run in self.teacher_runs()):
                        atomic.remove(copy)
                    else:
                        copy.rename(original)

    def rewind_logs(self, step: int) -> None:
        """Drop the metrics of steps after `step`, which will be taken again, and any half-written line."""
        _rewind_log(self.metrics, step)
        _rewind_log(self.vitals)
        _rewind_log(self._events)

    def last_event(self, *kinds: str) -> dict[str, Any]:
        """Empty if there is none."""
        return next((event for event in read_log_backwards(self._events) if event["event"] in kinds), {})

    def event(self, kind: str, /, **fields: Any) -> None:
        append_to_log(self._events, {"event": kind, "time": round(time.time(), 3), **fields})


# A log has one JSON object on each line. It grows at its end, and is cut back from there.


def append_to_log(path: Path, fields: Mapping[str, Any]) -> None:
    """Add one line. JSON has no NaN or infinity, so they become null."""
    line = json.dumps(json.loads(json.dumps(fields), parse_constant=lambda _: None)).encode() + b"\n"
    with _log_lock, path.open("a+b") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # a kill or a full disk cut the last line short
                _truncate_log(path, None)
        file.write(line)


def read_log_backwards(path: Path) -> Iterator[dict[str, Any]]:
    """The lines that can be read, newest first."""
    for line in reversed(path.read_bytes().splitlines() if path.exists() else []):
        with suppress(ValueError):
            yield json.loads(line)


def _rewind_log(path: Path, step: int | None = None) -> None:
    """Drop a half-written last line, and the lines at the end whose `step` is later. Only those are read."""
    with _log_lock:
        if path.exists() and path.stat().st_size:
            _truncate_log(path, step)


def _truncate_log(path: Path, step: int | None) -> None:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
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
