"""Accuracy against test-time FLOPs: a panel for each task, a colour for each model, a marker for each strategy."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

from stoker.figures import COLOURS, panels
from stoker.scoring.results import Evaluation

_STYLES = {"greedy": "*", "best-of": "o-", "vote": "s--", "beam": "^:"}


def draw(evaluations: Sequence[Evaluation]) -> Any:
    tasks = list(dict.fromkeys(point.task for point in evaluations[0].searches))
    figure, all_axes = panels(len(tasks), 1, (7.5, 4.8))
    for task, axes in zip(tasks, all_axes, strict=True):
        lines, labels, colours = [], [], cycle(COLOURS)
        for evaluation in evaluations:
            shared = next(colours) if len(evaluations) > 1 else None
            for strategy, style in _STYLES.items():
                if own := [each for each in evaluation.searches if (each.task, each.strategy) == (task, strategy)]:
                    lines.append(_line(axes, own, style, shared or next(colours)))
                    labels.append(f"{evaluation.model}, {strategy}" if shared else strategy)
        axes.set(xscale="log", xlabel="FLOPs for each question", ylabel="Accuracy, % (± one standard error)")
        axes.set_title(task if len(evaluations) > 1 else f"{evaluations[0].model} on {task}", parse_math=False)
        axes.grid(which="minor", alpha=0.2)
        for text in axes.legend(lines, labels, title="Numbers are samples", title_fontsize=8).get_texts():
            text.set_parse_math(False)  # a name may have dollar signs
    return figure


def _line(axes: Any, points: Sequence[Any], style: str, colour: str) -> Any:
    x, y = [point.flops for point in points], [100 * point.accuracy for point in points]
    for point, place in zip(points, zip(x, y, strict=True), strict=True):
        if point.strategy != "greedy":
            axes.annotate(str(point.samples), place, (5, -11), textcoords="offset points", fontsize=8, color=colour)
    errors = [100 * (point.accuracy_stderr or 0) for point in points]
    return axes.errorbar(x, y, errors, fmt=style, color=colour, markersize=11 if style == "*" else 6, elinewidth=0.7)
