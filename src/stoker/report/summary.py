"""A run in figures: the headline, time and energy, and how several runs differ."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.messages import count, plural
from stoker.report.card import passes_so_far, run_settings, validation_identity
from stoker.report.history import History, smoothing
from stoker.report.logs import Event
from stoker.report.outcome import outcome
from stoker.report.words import NOT_MEASURED, UNKNOWN, Table, duration, energy, figure, moment, significant

_COMPARED = (
    "Validation loss",
    "Bits per byte",
    "Steps",
    "Tokens",
    "Running time",
    "Tokens per second",
    "Time lost",
    "Energy",
)


@dataclass(frozen=True)
class Fact:
    """A figure of the headline, with a few words under it."""

    value: str
    detail: str = ""


def _count(number: float) -> str:
    return count(number) if math.isfinite(number) else UNKNOWN


def _finite(values: Any) -> np.ndarray:
    array = np.asarray(values, float)
    return array[np.isfinite(array)]


def _median(values: Any) -> float:
    finite = _finite(values)
    return float(np.median(finite)) if len(finite) else math.nan


def _energy(run: History) -> Fact:
    """Undone steps spent energy too, so they count."""
    joules = _finite([record.joules for record in run.all_monitor_records])
    lines = len(run.all_monitor_records)
    if not len(joules):
        return Fact(NOT_MEASURED)
    if len(joules) < lines:
        return Fact(f"≥ {energy(joules.sum())}", f"measured in {len(joules):,} of {lines:,} intervals")
    if run.teachers:
        return Fact(f"≥ {energy(joules.sum())}", "measured for the student alone")
    return Fact(energy(joules.sum()), "by the devices alone")


def _epochs(passes: float) -> str:
    number = significant(passes)
    return "1 epoch" if number == "1" else f"{number} epochs"


def _time_lost(run: History) -> Fact:
    spent = run.time_spent
    details = []
    if spent.lost_seconds and spent.running_seconds:
        details.append(f"{spent.lost_seconds / spent.running_seconds:.1%}")
    if spent.rollbacks:
        details.append(plural(len(spent.rollbacks), "rollback"))
    if spent.crashes:
        details.append("1 crash" if len(spent.crashes) == 1 else f"{len(spent.crashes):,} crashes")
    return Fact(duration(spent.lost_seconds), " · ".join(details))


def _validation_facts(run: History) -> dict[str, Fact]:
    best = (run.best_teacher or run).best
    if not best:
        why = "nothing was held out" if run.status.finished else "no validation so far"
        return {"Validation loss": Fact(UNKNOWN, why), "Bits per byte": Fact(UNKNOWN)}
    facts = {}
    rewards = {event.step: event.reward for event in run.rewards}
    if best.step in rewards:
        before = f"; {rewards[0]:.4g} at first" if 0 in rewards else ""
        facts["Held-out reward"] = Fact(f"{rewards[best.step]:.4g}", f"the best, at step {best.step:,}{before}")
    which = "of the prompts" if rewards else "the best"
    whose = f" of {run.best_teacher.name}" if run.best_teacher else ""
    facts["Validation loss"] = Fact(f"{best.loss:.4f}", f"{which}, at step {best.step:,}{whose}")
    facts["Bits per byte"] = Fact(figure(best.bits_per_byte, ".4f"), "at the same step")
    return facts


def headline(run: History) -> dict[str, Fact]:
    """Return the figures at the top of the page, by their titles."""
    window = smoothing(run.step)
    training_loss = figure(run.training_loss(run.step), ".4f")
    passes = passes_so_far(run)
    memory = max(_finite([record.memory_gib for record in run.all_monitor_records]), default=None)
    speed = _median([record.tokens_per_second for record in run.monitor_records])
    return _validation_facts(run) | {
        "Training loss": Fact(training_loss, f"median of the last {window}" if window > 1 else ""),
        "Steps": Fact(f"{run.step:,}", f"of {run.planned_steps:,}" if run.planned_steps else ""),
        "Tokens": Fact(_count(float(run.tokens_at(run.step))), _epochs(passes) if passes else ""),
        "Running time": Fact(duration(run.running_seconds), "with the teachers" if run.teachers else ""),
        "Tokens per second": Fact(_count(speed), "median" if math.isfinite(speed) else ""),
        "Memory": Fact(UNKNOWN) if memory is None else Fact(f"{memory:.3g} GiB", "at most"),
        "Time lost": _time_lost(run),
        "Energy": _energy(run),
    }


def _size(start: Event, adapter: str | None) -> str:
    whole = f"{count(start.parameters or 0)} parameters"
    if adapter in (None, "none"):
        return whole
    if start.trained_parameters is None:
        return f"{whole}, of which only an adapter ({adapter}) was trained"
    return f"{count(start.trained_parameters)} trained ({adapter}) of {whole}"


def description(run: History) -> list[str]:
    """Return the phrases under the page's title: the model, its base, the device and the start."""
    starts = [event for event in run.events if event.event == "start"]
    parts = []
    if starts and starts[-1].parameters:
        parts.append(_size(starts[-1], run.settings.get("adapter.kind")))
    layers, width, context = (run.settings.get(f"model.{key}") for key in ("layers", "width", "context"))
    if layers:
        parts.append(f"{plural(layers, 'layer')}, width {width}, context {context}")
    if base := run.settings.get("base.model"):
        parts.append(f"from {base}")
    if used := run.record.get("teachers", {}).get("used"):
        parts.append(f"the student of {plural(len(used), 'teacher')}")
    if starts:
        latest = starts[-1]
        if latest.device:
            parts.append(f"{latest.devices} × {latest.device}" if latest.devices > 1 else latest.device)
        parts.append(f"started {moment(starts[0].time)}")
    return parts


def costs(run: History) -> list[Table]:
    spent = run.time_spent
    used = _energy(run)
    saves = [event for event in run.events if event.event == "save"]
    rows = [
        ["Running", duration(run.running_seconds), "with validation, saves and lost work"],
        ["Lost to rollbacks", duration(spent.rollback_seconds), plural(len(spent.rollbacks), "rollback")],
        ["Lost to crashes", duration(spent.restart_seconds), "the work since the checkpoint"],
        ["Down after crashes", duration(spent.down_seconds), "until the restart; not part of the time lost"],
        ["Held by saves", duration(sum(save.held_seconds for save in saves)), plural(len(saves), "save")],
        ["Energy", used.value, used.detail or "no device reported it"],
    ]
    tables = [Table("", ["What", "Amount", "Note"], rows)]
    profile = run.last("profile")
    if profile and isinstance(profile.milliseconds, dict):
        parts = [[name, figure(time, ".3f")] for name, time in profile.milliseconds.items()]
        tables.append(Table("Where a step's time goes", ["Part", "Milliseconds"], parts))
    return tables


def ensemble(run: History) -> Table:
    """Return a row for each teacher, and one for the student."""
    rows = []
    for model in [*run.teachers, run]:
        best, spent = model.best, model.time_spent
        name = "student" if model is run else model.name
        scores = [f"{best.loss:.4f}", figure(best.bits_per_byte, ".4f")] if best else [UNKNOWN, UNKNOWN]
        steps = f"{model.step:,}"
        rows.append([name.capitalize(), *scores, steps, duration(spent.running_seconds), str(len(spent.rollbacks))])
    return Table("", ["Model", "Validation loss", "Bits per byte", "Steps", "Running time", "Rollbacks"], rows)


def _spelled(value: Any) -> str:
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def settings(run: History) -> dict[str, str]:
    sources = {f"sources.{side}": "\n".join(names) for side, names in run.record.get("sources", {}).items() if names}
    return sources | {key: _spelled(value) for key, value in run_settings(run).items()}


def settings_by_section(run: History) -> dict[str, list[tuple[str, str, bool]]]:
    """Return each setting's key, its value, and whether the command or its preset chose it."""
    sections: dict[str, list[tuple[str, str, bool]]] = {}
    for key, value in settings(run).items():
        section, name = key.split(".", 1) if "." in key else ("general", key)
        sections.setdefault(section, []).append((name, value, key in run.record.get("request", {})))
    return sections


def by_validation_text(runs: Sequence[History]) -> dict[str, list[History]]:
    """Group the runs whose scores can be compared, under a title for each text. A single group has no title."""
    scored = [run for run in runs if run.validations]
    groups: dict[str, list[History]] = {}
    for run in scored:
        groups.setdefault(validation_identity(run), []).append(run)
    if len(groups) < 2:
        return {"": list(runs)}
    titled = {f"Validation text {number}": group for number, group in enumerate(groups.values(), 1)}
    if unscored := [run for run in runs if not run.validations]:
        titled["No validation"] = unscored
    return titled


def side_by_side(title: str, runs: Sequence[History]) -> Table:
    rows = []
    for run in runs:
        facts = headline(run)
        rows.append([run.name, outcome(run).status, *(facts[name].value for name in _COMPARED)])
    return Table(title, ["Run", "Status", *_COMPARED], rows)


def differences(runs: Sequence[History]) -> Table:
    tables = [settings(run) for run in runs]
    keys = dict.fromkeys(key for table in tables for key in table)
    rows = [[key, *(table.get(key, UNKNOWN) for table in tables)] for key in keys]
    return Table("", ["Setting", *(run.name for run in runs)], [row for row in rows if len(set(row[1:])) > 1])
