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


@dataclass(frozen=True)
class Fact:
    value: str
    detail: str = ""


def _count(number: float) -> str:
    return count(number) if math.isfinite(number) else UNKNOWN


def _finite(values: Any) -> np.ndarray:
    array = np.asarray(values, float)
    return array[np.isfinite(array)]


def _median(values: Any) -> float:
    return float(np.median(finite)) if len(finite := _finite(values)) else math.nan


def _energy(run: History) -> Fact:
    """Undone steps spent energy too, so they count."""
    joules, lines = _finite([vital.joules for vital in run.all_vitals]), len(run.all_vitals)
    if not len(joules):
        return Fact(NOT_MEASURED)
    if len(joules) < lines:
        return Fact(f"≥ {energy(joules.sum())}", f"measured in {len(joules):,} of {lines:,} intervals")
    return Fact(energy(joules.sum()), "by the devices alone")


def _epochs(passes: float) -> str:
    number = significant(passes)
    return "1 epoch" if number == "1" else f"{number} epochs"


def headline(run: History) -> dict[str, Fact]:
    best, accounts, planned = run.best, run.accounts, run.planned_steps
    recent, passes = smoothing(run.step), passes_so_far(run)
    unscored = Fact(UNKNOWN, "nothing was held out" if run.status.finished else "no validation so far")
    memory = max(_finite([vital.memory_gib for vital in run.all_vitals]), default=None)
    speed = _median([vital.tokens_per_second for vital in run.vitals])
    share = accounts.lost_seconds / accounts.running_seconds if accounts.running_seconds else 0
    rollbacks, crashes = len(accounts.rollbacks), len(accounts.crashes)
    causes = [
        (f"{share:.1%}" if share else ""),
        plural(rollbacks, "rollback") * bool(rollbacks),
        (f"{crashes:,} crash{'es' * (crashes > 1)}" if crashes else ""),
    ]
    rewards, which = (
        {event.step: event.reward for event in run.rewards},
        "of the prompts" if run.rewards else "the best",
    )
    reward = {}
    if best and best.step in rewards:
        before = f"; {rewards[0]:.4g} at first" if 0 in rewards else ""
        reward["Held-out reward"] = Fact(f"{rewards[best.step]:.4g}", f"the best, at step {best.step:,}{before}")
    return reward | {
        "Validation loss": Fact(f"{best.loss:.4f}", f"{which}, at step {best.step:,}") if best else unscored,
        "Bits per byte": Fact(figure(best.bits_per_byte, ".4f"), "at the same step") if best else Fact(UNKNOWN),
        "Training loss": Fact(
            figure(run.training_loss(run.step), ".4f"), f"median of the last {recent}" if recent > 1 else ""
        ),
        "Steps": Fact(f"{run.step:,}", f"of {planned:,}" if planned else ""),
        "Tokens": Fact(_count(float(run.tokens_at(run.step))), _epochs(passes) if passes else ""),
        "Running time": Fact(duration(accounts.running_seconds)),
        "Tokens per second": Fact(_count(speed), ("median" if math.isfinite(speed) else "")),
        "Memory": Fact(UNKNOWN) if memory is None else Fact(f"{memory:.3g} GiB", "at most"),
        "Time lost": Fact(duration(accounts.lost_seconds), " · ".join(filter(None, causes))),
        "Energy": _energy(run),
    }


def _size(start: Event, adapter: str | None) -> str:
    if not start.parameters:
        return ""
    whole = f"{count(start.parameters)} parameters"
    if adapter in (None, "none"):
        return whole
    if start.trained_parameters is None:
        return f"{whole}, of which only an adapter ({adapter}) was trained"
    return f"{count(start.trained_parameters)} trained ({adapter}) of {whole}"


def description(run: History) -> list[str]:
    start, first = run.last("start"), next((event for event in run.events if event.event == "start"), None)
    layers, width, context = (run.settings.get(f"model.{key}") for key in ("layers", "width", "context"))
    parts = [
        start and _size(start, run.settings.get("adapter.kind")),
        layers and f"{plural(layers, 'layer')}, width {width}, context {context}",
        (base := run.settings.get("base.model")) and f"from {base}",
        start and start.device and (f"{start.devices} × " if start.devices > 1 else "") + start.device,
        first and f"started {moment(first.time)}",
    ]
    return [part for part in parts if part]


def costs(run: History) -> list[Table]:
    accounts, spent = run.accounts, _energy(run)
    saves = [event for event in run.events if event.event == "save"]
    rows = [
        ["Running", duration(accounts.running_seconds), "with validation, saves and lost work"],
        ["Lost to rollbacks", duration(accounts.rollback_seconds), plural(len(accounts.rollbacks), "rollback")],
        ["Lost to crashes", duration(accounts.restart_seconds), "the work since the checkpoint"],
        ["Down after crashes", duration(accounts.down_seconds), "until the restart; not part of the time lost"],
        ["Held by saves", duration(sum(save.held_seconds for save in saves)), plural(len(saves), "save")],
        ["Energy", spent.value, spent.detail or "no device reported it"],
    ]
    tables = [Table("", ["What", "Amount", "Note"], rows)]
    if (profile := run.last("profile")) and isinstance(profile.milliseconds, dict):
        parts = [[name, figure(time, ".3f")] for name, time in profile.milliseconds.items()]
        tables.append(Table("Where a step's time goes", ["Part", "Milliseconds"], parts))
    return tables


def _spelled(value: Any) -> str:
    return value if isinstance(value, str) else "none" if value is None else json.dumps(value, ensure_ascii=False)


def settings(run: History) -> dict[str, str]:
    sources = {f"sources.{side}": "\n".join(names) for side, names in run.record.get("sources", {}).items() if names}
    return sources | {key: _spelled(value) for key, value in run_settings(run).items()}


def settings_by_section(run: History) -> dict[str, list[tuple[str, str, bool]]]:
    """Each setting's key, its value, and whether the command or its preset chose it."""
    sections: dict[str, list[tuple[str, str, bool]]] = {}
    for key, value in settings(run).items():
        section, name = key.split(".", 1) if "." in key else ("general", key)
        sections.setdefault(section, []).append((name, value, key in run.record.get("request", {})))
    return sections


def by_validation_text(runs: Sequence[History]) -> dict[str, list[History]]:
    """The runs whose scores can be compared, under a title for each text. If all can, the one title is empty."""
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
    columns = ["Validation loss", "Bits per byte", "Steps", "Tokens", "Running time", "Tokens per second"]
    columns += ["Time lost", "Energy"]
    rows = []
    for run in runs:
        facts = headline(run)
        rows.append([run.name, outcome(run).status, *(facts[name].value for name in columns)])
    return Table(title, ["Run", "Status", *columns], rows)


def differences(runs: Sequence[History]) -> Table:
    each = [settings(run) for run in runs]
    keys = dict.fromkeys(key for table in each for key in table)
    rows = [[key, *(table.get(key, UNKNOWN) for table in each)] for key in keys]
    return Table("", ["Setting", *(run.name for run in runs)], [row for row in rows if len(set(row[1:])) > 1])
