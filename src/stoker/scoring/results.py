"""What an evaluation found, as JSON and as a table."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any

from stoker.messages import plural
from stoker.scoring.accuracy import TaskScore
from stoker.scoring.test_time_compute import Point
from stoker.scoring.text import TextScore
from stoker.scoring.uncertainty import mean_error

# The label and the format of each measure that the table shows.
_MEASURES = {
    "loss": ("loss", "{:.4f}"),
    "perplexity": ("perplexity", "{:.2f}"),
    "bits_per_byte": ("bits per byte", "{:.4f}"),
    "accuracy": ("accuracy", "{:.2%}"),
    "gain": ("gain over the first", "{:+.2%}"),
    "accuracy_norm": ("length-normalised", "{:.2%}"),
    "word_perplexity": ("perplexity of the word", "{:.2f}"),
    "stopped": ("stopped by itself", "{:.0%}"),
}


@dataclass(frozen=True)
class Evaluation:
    """One model's results. The keys of `as_json` are attributes too, such as `accuracy` and `bits_per_byte`."""

    model: str
    text: TextScore | None = None
    tasks: list[TaskScore] = field(default_factory=list)
    searches: list[Point] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        found = {"model": self.model} | (asdict(self.text) if self.text else {})
        if len(tasks := [task.as_json() for task in self.tasks]) == 1:
            found |= tasks[0]
        elif tasks:
            errors = [task["accuracy_stderr"] for task in tasks]
            found["accuracy"] = fmean(task["accuracy"] for task in tasks)
            found["accuracy_stderr"] = None if None in errors else math.hypot(*errors) / len(tasks)
        lists = {"tasks": tasks, "searches": list(map(asdict, self.searches))}
        return found | {key: value for key, value in lists.items() if value}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in (found := self.as_json()):
            raise AttributeError(f"This evaluation has no {name}.")
        return found[name]

    def against(self, first: "Evaluation") -> "Evaluation":
        """With each task's gain. Its error comes from the differences row by row, so it is small for related models."""
        tasks = []
        for ours, theirs in zip(self.tasks, first.tasks, strict=True):
            gains = [a["correct"] - b["correct"] for a, b in zip(ours.records, theirs.records, strict=True)]
            measures = ours.measures | {"gain": fmean(gains), "gain_stderr": mean_error(gains)}
            tasks.append(replace(ours, measures=measures))
        return replace(self, tasks=tasks)


def as_table(evaluations: Sequence[Evaluation]) -> str:
    """A column for each model. ± is one standard error."""
    columns = [dict(_cells(evaluation)) for evaluation in evaluations]
    rows, group = [["", "", *(evaluation.model for evaluation in evaluations)]], None
    keys = list(dict.fromkeys(key for column in reversed(columns) for key in column))  # the first has no gains
    for key in keys:
        rows.append([key[0] * (key[0] != group), key[1], *(column.get(key, "") for column in columns)])
        group = key[0]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _cells(evaluation: Evaluation) -> Iterator[tuple[tuple[str, str], str]]:
    if text := evaluation.text:
        yield from _measures(text.scope, asdict(text))
        yield (text.scope, "size"), f"{text.tokens:,} tokens, {text.bytes:,} bytes"
    for task in evaluation.tasks:
        group = f"{task.task} ({task.kind}, {plural(task.rows, 'row')}{f', {task.shots}-shot' * bool(task.shots)})"
        yield from _measures(group, task.as_json())
        for point in sorted((each for each in evaluation.searches if each.task == task.task), key=_by_strategy):
            label = "greedy" if point.strategy == "greedy" else f"{point.strategy} {point.samples}"
            yield (group, label), f"{_cell(asdict(point), 'accuracy')}, {point.flops:.2e} FLOPs"
    if len(evaluation.tasks) > 1:
        yield ("mean of the tasks", "accuracy"), _cell(evaluation.as_json(), "accuracy")


def _by_strategy(point: Point) -> tuple[bool, str]:
    return point.strategy != "greedy", point.strategy


def _measures(group: str, values: dict[str, Any]) -> Iterator[tuple[tuple[str, str], str]]:
    return (((group, label), _cell(values, key)) for key, (label, _) in _MEASURES.items() if key in values)


def _cell(values: dict[str, Any], key: str) -> str:
    form, error = _MEASURES[key][1], values.get(f"{key}_stderr")
    return form.format(values[key]) + ("" if error is None else f" ± {form.format(error).strip('+%')}")
