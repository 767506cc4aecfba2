"""Which charts a report has, and what goes into each."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from stoker.report.history import History
from stoker.report.logs import Array, Event
from stoker.report.plot import Chart, Line, Mark, chart, smooth

Curve = tuple[Array, Array]

MARKS = {  # in the order of drawing, so the gravest is on top
    "skip": "Skipped update",
    "spike": "Spike",
    "restart": "Restart",
    "extend": "Extension",
    "rollback": "Rollback",
    "failure": "Failure",
}
_COLOURS = 8  # the stylesheet has this many, and three kinds of dash
_LATE = 0.2  # the close-up leaves out this share of the steps
_SYSTEM = {"tokens_per_second": ("Throughput", "tokens per second"), "memory_gib": ("Memory", "GiB")}
_TASK_NOTES = {"accuracy": "accuracy, %", "accuracy_norm": "length-normalised accuracy, %"}
_LAYERS = {
    "gradient": ("Gradient", "norm"),
    "update": ("Update", "norm, over the weights' norm"),
    "attention_logit": ("Attention logit", "largest"),
}


def _metric(run: History, name: str) -> Curve:
    return run.metrics["step"], run.metrics[name]


def _field(lines: Sequence[object], name: str) -> Curve:
    steps, values = (np.array([getattr(line, key) for line in lines], float) for key in ("step", name))
    return steps, values


def _after(first: float, curve: Curve) -> Curve:
    steps, values = curve
    return steps[steps >= first], values[steps >= first]


def _task_curve(events: Sequence[Event], task: str, measure: str = "accuracy") -> Curve:
    percent = {event.step: 100 * getattr(event, measure) for event in events if event.task == task}
    return np.array(list(percent), float), np.array(list(percent.values()), float)


def _noisy_lines(run: History, name: str, label: str = "") -> list[Line]:
    """Return a metric at each step, and its running median on top."""
    curve = _metric(run, name)
    return [Line(*curve, "c0 raw"), Line(*smooth(*curve), "c0", label)]


def _marks(run: History) -> list[Mark]:
    steps = {kind: [event.step for event in run.events if event.event == kind] for kind in MARKS}
    steps["skip"] = sorted(set(run.skipped_steps) - set(steps["spike"]))
    steps["restart"] = [restart.start.step for restart in run.time_spent.restarts]
    # Where it went back to, since that is where the curve branches off.
    steps["rollback"] = [event.step if event.to_step is None else event.to_step for event in run.time_spent.rollbacks]
    return [Mark(step, kind, f"{MARKS[kind]} at step {step:,}") for kind in MARKS for step in steps[kind]]


def _loss_charts(run: History) -> list[Chart]:
    loss = _metric(run, "loss")
    smoothed = smooth(*loss)
    validation = _field(run.validations, "loss")

    def from_step(first: float) -> list[Line]:
        return [
            Line(*_after(first, smoothed), "c0", "Training"),
            Line(*_after(first, validation), "c1", "Validation", dots=True),
        ]

    whole = [Line(*loss, "c0 raw"), *from_step(0)]
    late = _LATE * run.step
    return [
        chart("Loss", whole, "step", note="nats per token", marks=_marks(run), x_range=(0, run.step)),
        chart("Loss, closer", from_step(late), "step", note="after the first fifth", x_range=(late, run.step)),
    ]


def _reward_charts(run: History) -> list[Chart]:
    """These take the place of the loss, which under a reward is only the KL term."""
    span = (0, run.step)
    rewards = _noisy_lines(run, "reward", "Training")
    rewards.append(Line(*_field(run.rewards, "reward"), "c1", "Held out, greedy", dots=True))
    divergence = _noisy_lines(run, "kl")
    lengths = _noisy_lines(run, "completion_tokens")
    return [
        chart("Reward", rewards, "step", note="mean", marks=_marks(run), x_range=span),
        chart("Divergence from the start", divergence, "step", note="nats per token", x_range=span, from_zero=True),
        chart("Completion length", lengths, "step", note="tokens", x_range=span, from_zero=True),
    ]


def _task_charts(run: History) -> list[Chart]:
    charts = []
    for task in dict.fromkeys(event.task for event in run.tasks):
        for measure, note in _TASK_NOTES.items():
            line = Line(*_task_curve(run.tasks, task, measure), "c1", task, dots=True)
            charts.append(chart(task, [line], "step", note=note, x_range=(0, run.step), from_zero=True))
    return [each for each in charts if each.traces]


def training_charts(run: History) -> list[Chart]:
    span = (0, run.step)
    charts = _reward_charts(run) if run.rewards else _loss_charts(run)
    norms = _noisy_lines(run, "grad_norm")
    charts.append(chart("Gradient norm", norms, "step", note="before clipping", marks=_marks(run), x_range=span))
    charts.append(chart("Learning rate", [Line(*_metric(run, "lr"), "c0")], "step", x_range=span, from_zero=True))
    for name, (title, unit) in _SYSTEM.items():
        line = Line(*_field(run.monitor_records, name), "c0")
        charts.append(chart(title, [line], "step", note=unit, x_range=span, from_zero=True))
    return charts + _task_charts(run)


def _layer_line(x: Array, y: Any, layer: int, layers: int) -> Line:
    """The colour goes from blue at the first layer to orange at the last, and shows on both backgrounds."""
    hue = round(200 + 195 * (layer / max(1, layers - 1))) % 360
    return Line(x, np.asarray(y), "layer", f"Layer {layer}", colour=f"hsl({hue} 75% 55%)")


def layer_charts(run: History) -> list[Chart]:
    charts = []
    for name, (title, note) in _LAYERS.items():
        records = [record for record in run.monitor_records if getattr(record, name)]
        layers = len(getattr(records[-1], name)) if records else 0
        steps, sizes = _field([record for record in records if len(getattr(record, name)) == layers], name)
        lines = [_layer_line(steps, sizes[:, layer], layer, layers) for layer in range(layers)]
        charts.append(chart(title, lines, "step", note=note, x_range=(0, run.step), buckets=120))
    return [each for each in charts if each.traces]


def expert_charts(run: History) -> list[Chart]:
    """Show how evenly the tokens spread over each layer's experts. A load of 1 is an expert's fair share."""
    records = [record for record in run.monitor_records if any(record.expert_load or ())]
    if not records:
        return []
    steps = np.array([record.step for record in records], float)
    loads = [dict(enumerate(record.expert_load or ())) for record in records]
    layers = len(loads[-1])
    least, most, ranked = [], [], []
    for layer, final in loads[-1].items():
        if not final:  # the layer has no experts
            continue
        history = [np.array(load.get(layer) or [np.nan]) for load in loads]
        least.append(_layer_line(steps, [each.min() for each in history], layer, layers))
        most.append(_layer_line(steps, [each.max() for each in history], layer, layers))
        ranked.append(_layer_line(np.arange(1.0, len(final) + 1), sorted(final, reverse=True), layer, layers))
    at_the_end = f"at step {records[-1].step:,}; the least is {np.min([line.y[-1] for line in least]):.2f}"
    return [
        chart("Expert load", ranked, "experts, busiest first", note=at_the_end, x_range=(1, 1), from_zero=True),
        chart("Idlest expert", least, "step", note="load", x_range=(0, run.step), from_zero=True, buckets=120),
        chart("Busiest expert", most, "step", note="load", x_range=(0, run.step), from_zero=True, buckets=120),
    ]


def run_style(index: int) -> str:
    """Return the CSS classes for the colour and the dash of a run in a comparison."""
    return f"c{index % _COLOURS} d{index // _COLOURS % 3}"


def comparison_charts(runs: Sequence[History], groups: Mapping[str, Sequence[History]]) -> list[Chart]:
    """Plot over tokens, because batches may differ, and add bits per byte, because tokenizers may.

    Validation has charts for each of the `groups`, whose runs share a validation text.
    """

    def lines(curves: Iterable[Curve], style: str = "", dots: bool = False) -> list[Line]:
        """There is one curve for each run."""
        return [
            Line(run.tokens_at(steps), values, f"{run_style(index)} {style}".strip(), run.name, dots)
            for index, (run, (steps, values)) in enumerate(zip(runs, curves, strict=True))
        ]

    def noisy(name: str) -> list[Line]:
        curves = [_metric(run, name) for run in runs]
        return lines(curves, "raw faint") + lines(smooth(*curve) for curve in curves)

    charts = [chart("Training loss", noisy("loss"), "tokens", note="nats per token")]
    for title, group in groups.items():
        prefix = f"{title}:" if title else "Validation"
        for name, words, note in (("loss", "loss", "nats per token"), ("bits_per_byte", "bits per byte", "")):
            scores = [_field(run.validations if run in group else [], name) for run in runs]
            validation = chart(f"{prefix} {words}", lines(scores, dots=True), "tokens", note=note)
            if validation.traces:
                charts.append(validation)
    charts.append(chart("Gradient norm", noisy("grad_norm"), "tokens", note="before clipping"))
    charts.append(chart("Learning rate", lines(_metric(run, "lr") for run in runs), "tokens", from_zero=True))
    for name, (title, unit) in _SYSTEM.items():
        measured = lines(_field(run.monitor_records, name) for run in runs)
        charts.append(chart(title, measured, "tokens", note=unit, from_zero=True))
    for task in dict.fromkeys(event.task for run in runs for event in run.tasks):
        accuracies = lines((_task_curve(run.tasks, task) for run in runs), dots=True)
        charts.append(chart(task, accuracies, "tokens", note=_TASK_NOTES["accuracy"], from_zero=True))
    return charts
