"""Everything that a run folder says about its run, and what the order of its events implies.

Rollbacks, crashes and extensions undo steps, so the logs also describe weights that were thrown away. `History` keeps
those apart, and works out how much time they cost. Reading takes no lock, so the run may still be training.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stoker.checkpoint.atomic import MANIFEST, holds, read_record
from stoker.checkpoint.run_folder import RunFolder
from stoker.config import flatten
from stoker.errors import StokerError
from stoker.report.logs import Array, Event, MonitorRecord, read_lines, read_metrics

_ENDINGS = ("finish", "stop", "failure")
_BEFORE_A_START = ("damaged", "extend")  # a new job may log these first, so they are no sign that the old one lived


class PreparedData(NamedTuple):
    folder: Path
    manifest: dict[str, Any]


class History:
    """A run folder, read once."""

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name
        self.record = _read_record(path)
        self.status = RunFolder(path).status(trust_last_event=True)  # a job writes its last page under its own lock
        self.settings = flatten(self.record.get("settings", {}))
        self.metrics, bad_metrics = read_metrics(path / "metrics.jsonl")
        self.events, bad_events = read_lines(path / "events.jsonl", Event)
        self.all_monitor_records, bad_records = read_lines(path / "vitals.jsonl", MonitorRecord)
        damage = {"metrics.jsonl": bad_metrics, "events.jsonl": bad_events, "vitals.jsonl": bad_records}
        self.damaged_lines = {log: lines for log, lines in damage.items() if lines}

        # These leave out the steps that were undone.
        self.validations = surviving_events(self.events, "validation")
        self.rewards = surviving_events(self.events, "reward")
        self.samples = surviving_events(self.events, "sample")
        self.tasks: list[Event] = []
        for task in dict.fromkeys(event.task for event in self.events if event.task):
            self.tasks += surviving_events([event for event in self.events if event.task in ("", task)], "task")
        self.monitor_records = _surviving_monitor_records(self.all_monitor_records, self.events)
        self.time_spent = _time_spent(self.events, (record.time for record in self.all_monitor_records))
        self.teachers = [History(run.path, f"teacher {run.path.name}") for run in RunFolder(path).teacher_runs()]

    def last(self, *kinds: str) -> Event | None:
        return next((event for event in reversed(self.events) if event.event in kinds), None)

    @property
    def step(self) -> int:
        return int(self.metrics["step"][-1]) if len(self.metrics["step"]) else 0

    @property
    def skipped_steps(self) -> list[int]:
        return self.metrics["step"][self.metrics["skipped"] > 0].astype(int).tolist()

    @property
    def planned_steps(self) -> int | None:
        latest = self.last("start", "extend", "plan")
        return (latest and latest.steps) or self.record.get("steps")

    @property
    def best(self) -> Event | None:
        """The validation with the highest held-out reward, or in a run without a reward the lowest loss."""
        scored = [event for event in self.validations if np.isfinite(event.loss)]
        if self.rewards:
            rewards = {event.step: event.reward for event in self.rewards}
            return max(scored, key=lambda event: rewards.get(event.step, -np.inf), default=None)
        return min(scored, key=lambda event: event.loss, default=None)

    @property
    def best_teacher(self) -> "History | None":
        """The teacher of an ensemble that its student has not beaten, and which the run therefore opens as."""
        losses = {run: run.best.loss for run in [*self.teachers, self] if run.best}
        winner = min(losses, key=losses.__getitem__, default=self)
        return None if winner is self else winner

    @property
    def running_seconds(self) -> float:
        """With that of any teachers."""
        return sum(run.time_spent.running_seconds for run in [*self.teachers, self])

    @property
    def best_sample(self) -> Event | None:
        """What the model of the best step wrote, at that step or when the run had ended."""
        best = self.best
        samples = self.samples + surviving_events(self.events, "best_sample")
        return next((sample for sample in samples if best and sample.step == best.step), None)

    @cached_property
    def data(self) -> PreparedData | str:
        """The data that the run trained on, or a sentence that says why it was not found."""
        from stoker.data.dataset import identity_of  # its package takes half a second to import

        if "data" not in self.record:
            return "The data has not been prepared yet."
        reason = "The prepared data was not found. It has been moved or deleted."
        for folder in self._data_candidates():
            if not holds(folder / MANIFEST, "stoker-data"):
                continue
            try:
                manifest = read_record(folder / MANIFEST, "stoker-data")
            except StokerError as error:
                reason = str(error)
                continue
            if identity_of(manifest) == self.record["data"]:
                return PreparedData(folder, manifest)
            reason = f"{folder} now holds other data than this run trained on, so its card is not shown."
        return reason

    def _data_candidates(self) -> list[Path]:
        parents = self.path.resolve().parents
        folders = []
        if self.path.match("finished-*"):  # the copy that an extension keeps shares the data of the run above it
            folders.append(parents[0] / "data")
        if self.path.resolve().match("teachers/*"):  # and so does a teacher
            folders.append(parents[1] / "data")
        sources = self.record.get("sources", {}).get("train", [])
        if len(sources) == 1:  # it is stored as it was typed, so it may be relative to a folder above the run
            folders += [base / sources[0] for base in [*parents, Path()]]
        return [*folders, self.path / "data"]

    def tokens_at(self, steps: Any) -> Array:
        """Return the tokens trained on by these steps. Past the end of the metrics, the batch keeps its last size."""
        known = np.isfinite(self.metrics["tokens"]) & (self.metrics["step"] > 0)
        known_steps, first = np.unique(self.metrics["step"][known], return_index=True)
        known_steps = np.append(0, known_steps)
        tokens = np.append(0, self.metrics["tokens"][known][first])
        if len(known_steps) > 1:
            step_tokens = (tokens[-1] - tokens[-2]) / (known_steps[-1] - known_steps[-2])
        else:
            context = self.settings.get("train.context") or self.settings.get("model.context", np.nan)
            step_tokens = self.settings.get("train.batch_size", np.nan) * context
        steps = np.asarray(steps, float)
        beyond = (steps - known_steps[-1]).clip(min=0)
        return np.asarray(np.interp(steps, known_steps, tokens) + step_tokens * beyond)

    def training_loss(self, step: int) -> float:
        """Return the median over the `smoothing(step)` steps up to this one."""
        steps = self.metrics["step"]
        losses = self.metrics["loss"][(step - smoothing(step) < steps) & (steps <= step)]
        finite = losses[np.isfinite(losses)]
        return float(np.median(finite)) if len(finite) else np.nan


def smoothing(step: int) -> int:
    return max(1, min(100, step // 20))


def _read_record(path: Path) -> dict[str, Any]:
    if (path / "run.json").is_file():
        return read_record(path / "run.json", "stoker-run")
    what = "does not exist"
    if path.exists():
        what = "has no run.json" if path.is_dir() else "is a file"
    raise StokerError(f"{path} is not a run: it {what}. Give the folder that `stoker train` had as --out.")


def _goes_back_to(event: Event) -> float:
    if event.event == "rollback" and event.to_step is not None:
        return event.to_step
    return event.step if event.event in ("start", "extend") else math.inf


def surviving_events(events: Sequence[Event], kind: str) -> list[Event]:
    """Return the events of one kind that describe the weights on the way to the latest ones, one for each step."""
    kept = []
    limit = math.inf
    for event in reversed(events):
        if event.event == kind and event.step <= limit:
            kept.append(event)
            limit = event.step - 1
        limit = min(limit, _goes_back_to(event))
    return kept[::-1]


def _surviving_monitor_records(records: Sequence[MonitorRecord], events: Sequence[Event]) -> list[MonitorRecord]:
    kept = []
    limit = math.inf
    pending = list(events)
    for record in reversed(records):
        while pending and pending[-1].time >= record.time:
            limit = min(limit, _goes_back_to(pending.pop()))
        if record.step <= limit:
            kept.append(record)
            limit = record.step - 1
    return kept[::-1]


@dataclass(frozen=True)
class Restart:
    start: Event
    crashed: bool  # the job before it neither stopped nor finished
    lost_seconds: float  # of work that had to be done again
    down_seconds: float  # between the last sign of life and this start


@dataclass(frozen=True)
class TimeSpent:
    """How long the run's jobs ran, and how much of that was lost."""

    restarts: list[Restart]
    rollbacks: list[Event]
    rollback_seconds: float  # with the steps that the guard discarded when it gave up
    running_seconds: float  # with a job at work, whether or not the work was kept

    @property
    def crashes(self) -> list[Restart]:
        return [restart for restart in self.restarts if restart.crashed]

    @property
    def restart_seconds(self) -> float:
        return sum(restart.lost_seconds for restart in self.restarts)

    @property
    def lost_seconds(self) -> float:
        return self.rollback_seconds + self.restart_seconds

    @property
    def down_seconds(self) -> float:
        return sum(restart.down_seconds for restart in self.crashes)


def _time_spent(events: Sequence[Event], alive_times: Iterable[float]) -> TimeSpent:
    """Replay the events. A crash is dated by the last event, or the last of `alive_times`, before it.

    `work` is the time that went into the present weights, and `work_at` is what it was at each checkpoint. Going
    back loses the difference, so no second is lost twice, even if a crash follows a rollback.
    """
    alive = sorted(alive_times)
    restarts = []
    work = running = 0.0
    work_at = {0: 0.0}
    now: float | None = None
    ending: Event | None = None

    def advance_to(time: float) -> None:
        nonlocal work, running, now
        if now is not None and not ending and time > now:
            work += time - now
            running += time - now
            now = time

    for event in events:
        if event.event == "start":
            if now is not None:
                earlier = bisect_left(alive, event.time)
                advance_to(alive[earlier - 1] if earlier else now)
                crashed = not ending or ending.event == "failure"
                # A clean stop loses work too, if its checkpoint turns out to be damaged.
                fell_back = ending and ending.event == "stop" and event.step < ending.step
                kept = min(work, work_at.get(event.step, work))
                lost = work - kept if crashed or fell_back else 0.0
                restarts.append(Restart(event, crashed, lost, max(0.0, event.time - now)))
                work = kept
            work_at[event.step] = work
            now = event.time
            ending = None
        elif event.event not in _BEFORE_A_START:
            advance_to(event.time)
        if event.event == "save":  # logged when the file is whole, and training went on while it was written
            work_at[event.step] = work - max(0.0, event.seconds - event.held_seconds)
        elif event.event == "rollback":
            work = max(0.0, work - event.lost_seconds)
        elif event.event == "extend":
            work = work_at.get(event.step, work)
        elif event.event in _ENDINGS:
            ending = ending or event
    advance_to(alive[-1] if alive else 0.0)
    undone = _distinct_rollbacks(events)
    # When the guard gives up it also goes back, to leave sound checkpoints, but that is no further try.
    rollbacks = [event for event in undone if event.skipped != []]
    return TimeSpent(restarts, rollbacks, sum(event.lost_seconds for event in undone), running)


def _distinct_rollbacks(events: Sequence[Event]) -> list[Event]:
    """Return the rollback events, each once. A job that completes a rollback which a kill cut short logs it again."""
    found: list[Event] = []
    after_spike = True
    for event in events:
        if event.event == "spike":
            after_spike = True
        elif event.event == "rollback":
            if after_spike or event.step != found[-1].step:
                found.append(event)
            after_spike = False
    return found
