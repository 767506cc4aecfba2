"""What an evaluation found, as JSON, as a table and as a chart."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import cycle
from statistics import fmean
from typing import Any

from stoker.figures import COLOURS, panels
from stoker.messages import plural
from stoker.scoring.accuracy import TaskScore
from stoker.scoring.perplexity import TextScore
from stoker.scoring.test_time_compute import Point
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
_LINE_STYLES = {"greedy": "*", "best-of": "o-", "vote": "s--", "beam": "^:"}


@dataclass(frozen=True)
class Evaluation:
    """One model's results. The keys of `as_json` are attributes too, such as `accuracy` and `bits_per_byte`."""

    model: str
    text: TextScore | None = None
    tasks: list[TaskScore] = field(default_factory=list)
    searches: list[Point] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        found = {"model": self.model} | (asdict(self.text) if self.text else {})
        tasks = [task.as_json() for task in self.tasks]
        if len(tasks) == 1:
            found |= tasks[0]
        elif tasks:
            errors = [task["accuracy_stderr"] for task in tasks]
            found["accuracy"] = fmean(task["accuracy"] for task in tasks)
            found["accuracy_stderr"] = None if None in errors else math.hypot(*errors) / len(tasks)
        lists = {"tasks": tasks, "searches": list(map(asdict, self.searches))}
        return found | {key: value for key, value in lists.items() if value}

    def __getattr__(self, name: str) -> Any:
        found = {} if name.startswith("_") else self.as_json()
        if name not in found:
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
    rows = [["", "", *(evaluation.model for evaluation in evaluations)]]
    keys = dict.fromkeys(key for column in reversed(columns) for key in column)  # the first has no gains
    last_group = None
    for group, label in keys:
        cells = [column.get((group, label), "") for column in columns]
        rows.append([group if group != last_group else "", label, *cells])
        last_group = group
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _cells(evaluation: Evaluation) -> Iterator[tuple[tuple[str, str], str]]:
    """Each cell of one model's column, after its row's group and label."""
    if text := evaluation.text:
        yield from _measures(text.scope, asdict(text))
        yield (text.scope, "size"), f"{text.tokens:,} tokens, {text.bytes:,} bytes"
    for task in evaluation.tasks:
        shots = f", {task.shots}-shot" if task.shots else ""
        group = f"{task.task} ({task.kind}, {plural(task.rows, 'row')}{shots})"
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


def as_chart(evaluations: Sequence[Evaluation]) -> Any:
    """Accuracy against test-time FLOPs: a panel for each task, a colour for each model, a marker for each strategy."""
    tasks = list(dict.fromkeys(point.task for point in evaluations[0].searches))
    several_models = len(evaluations) > 1
    figure, all_axes = panels(len(tasks), 1, (7.5, 4.8))
    for task, axes in zip(tasks, all_axes, strict=True):
        lines, labels, colours = [], [], cycle(COLOURS)
        for evaluation in evaluations:
            model_colour = next(colours) if several_models else None  # one model has a colour for each strategy
            for strategy, style in _LINE_STYLES.items():
                points = [point for point in evaluation.searches if (point.task, point.strategy) == (task, strategy)]
                if points:
                    lines.append(_line(axes, points, style, model_colour or next(colours)))
                    labels.append(f"{evaluation.model}, {strategy}" if several_models else strategy)
        axes.set(xscale="log", xlabel="FLOPs for each question", ylabel="Accuracy, % (± one standard error)")
        axes.set_title(task if several_models else f"{evaluations[0].model} on {task}", parse_math=False)
        axes.grid(which="minor", alpha=0.2)
        for text in axes.legend(lines, labels, title="Numbers are samples", title_fontsize=8).get_texts():
            text.set_parse_math(False)  # a name may have dollar signs
    return figure


def _line(axes: Any, points: Sequence[Point], style: str, colour: str) -> Any:
    x, y = [point.flops for point in points], [100 * point.accuracy for point in points]
    for point, position in zip(points, zip(x, y, strict=True), strict=True):
        if point.strategy != "greedy":
            axes.annotate(str(point.samples), position, (5, -11), textcoords="offset points", fontsize=8, color=colour)
    errors = [100 * (point.accuracy_stderr or 0) for point in points]
    return axes.errorbar(x, y, errors, fmt=style, color=colour, markersize=11 if style == "*" else 6, elinewidth=0.7)
