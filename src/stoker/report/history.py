"""Everything that a run folder says about its run. Reading takes no lock, so the run may be going on."""

from pathlib import Path
from typing import Any

import numpy as np

from stoker.checkpoint.folder import read_record
from stoker.checkpoint.run_folder import RunFolder
from stoker.config import flatten
from stoker.errors import StokerError
from stoker.report import timeline
from stoker.report.logs import Array, Event, Vital, read_lines, read_metrics


class History:
    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name
        self.record = _read_record(path)
        self.status = RunFolder(path).status()
        self.settings = flatten(self.record.get("settings", {}))
        self.metrics, bad_metrics = read_metrics(path / "metrics.jsonl")
        self.events, bad_events = read_lines(path / "events.jsonl", Event)
        self.all_vitals, bad_vitals = read_lines(path / "vitals.jsonl", Vital)
        damage = {"metrics.jsonl": bad_metrics, "events.jsonl": bad_events, "vitals.jsonl": bad_vitals}
        self.damaged_lines = {log: lines for log, lines in damage.items() if lines}

        self.validations = timeline.surviving_events(self.events, "validation")
        self.rewards = timeline.surviving_events(self.events, "reward")
        self.samples = timeline.surviving_events(self.events, "sample")
        self.tasks: list[Event] = []
        for task in dict.fromkeys(event.task for event in self.events if event.task):
            self.tasks += timeline.surviving_events([each for each in self.events if each.task in ("", task)], "task")
        self.vitals = timeline.surviving_vitals(self.all_vitals, self.events)
        self.accounts = timeline.account(self.events, (vital.time for vital in self.all_vitals))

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
        latest = self.last("start", "extend")
        return (latest and latest.steps) or self.record.get("steps")

    @property
    def best(self) -> Event | None:
        scored = [event for event in self.validations if np.isfinite(event.loss)]
        rewards = {event.step: event.reward for event in self.rewards}
        return min(scored, key=lambda event: -rewards.get(event.step, -np.inf) if rewards else event.loss, default=None)

    @property
    def best_sample(self) -> Event | None:
        """What the model of the best step wrote, at that step or when the run had ended."""
        afterwards = timeline.surviving_events(self.events, "best_sample")
        return next((each for each in [*self.samples, *afterwards] if self.best and each.step == self.best.step), None)

    def tokens_at(self, steps: Any) -> Array:
        """A batch may grow during a run. Past the end of the metrics, it keeps its last size."""
        known = np.isfinite(self.metrics["tokens"]) & (self.metrics["step"] > 0)
        step, first = np.unique(self.metrics["step"][known], return_index=True)
        step, tokens = np.append(0, step), np.append(0, self.metrics["tokens"][known][first])
        context = self.settings.get("train.context") or self.settings.get("model.context", np.nan)
        planned = self.settings.get("train.batch_size", np.nan) * context
        size = (tokens[-1] - tokens[-2]) / (step[-1] - step[-2]) if len(step) > 1 else planned
        wanted = np.asarray(steps, float)
        return np.asarray(np.interp(wanted, step, tokens) + size * (wanted - step[-1]).clip(min=0))

    def training_loss(self, step: int) -> float:
        """The median over the `smoothing(step)` steps up to this one."""
        steps = self.metrics["step"]
        losses = self.metrics["loss"][(step - smoothing(step) < steps) & (steps <= step)]
        finite = losses[np.isfinite(losses)]
        return float(np.median(finite)) if len(finite) else np.nan


def smoothing(step: int) -> int:
    return max(1, min(100, step // 20))


def _read_record(path: Path) -> dict[str, Any]:
    if not (path / "run.json").is_file():
        what = "has no run.json" if path.is_dir() else "is a file" if path.exists() else "does not exist"
        raise StokerError(f"{path} is not a run: it {what}. Give the folder that `stoker train` had as --out.")
    return read_record(path / "run.json", "stoker-run")
