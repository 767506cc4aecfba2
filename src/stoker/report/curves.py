"""Which charts a report has, and what goes into each."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from stoker.report.history import History
from stoker.report.logs import Array
from stoker.report.plot import Chart, Line, Mark, chart, smooth
from stoker.report.task_curves import compared_task_charts, task_charts

Curve = tuple[Array, Array]

MARKS = {  # in the order of drawing, so the gravest is on top
    "skip": "Skipped update",
    "spike": "Spike",
    "restart": "Restart",
    "extend": "Extension",
    "rollback": "Rollback",
    "failure": "Failure",
}
COLOURS = 8  # the stylesheet has this many, and three kinds of dash
_LATE = 0.2  # the close-up leaves out this share of the steps
_VITALS = {"tokens_per_second": ("Throughput", "tokens per second"), "memory_gib": ("Memory", "GiB")}
_VALIDATION_TITLES = ("Validation loss", "Validation bits per byte")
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
    return curve[0][curve[0] >= first], curve[1][curve[0] >= first]


def _marks(run: History) -> list[Mark]:
    steps = {kind: [event.step for event in run.events if event.event == kind] for kind in MARKS}
    steps["skip"] = sorted(set(run.skipped_steps) - set(steps["spike"]))
    steps["restart"] = [restart.start.step for restart in run.accounts.restarts]
    # Where it went back to, since that is where the curve takes another course.
    steps["rollback"] = [event.step if event.to_step is None else event.to_step for event in run.accounts.rollbacks]
    return [Mark(step, kind, f"{MARKS[kind]} at step {step:,}") for kind in MARKS for step in steps[kind]]


def _reward_charts(run: History, marks: list[Mark], span: tuple[float, float]) -> list[Chart]:
    """In place of the loss, which under a reward is only the KL term."""

    def noisy(name: str, label: str = "") -> list[Line]:
        return [Line(*_metric(run, name), "c0 raw"), Line(*smooth(*_metric(run, name)), "c0", label)]

    held_out = Line(*_field(run.rewards, "reward"), "c1", "Held out, greedy", dots=True)
    return [
        chart("Reward", [*noisy("reward", "Training"), held_out], "step", note="mean", marks=marks, x_range=span),
        chart("Divergence from the start", noisy("kl"), "step", note="nats per token", x_range=span, from_zero=True),
        chart("Completion length", noisy("completion_tokens"), "step", note="tokens", x_range=span, from_zero=True),
    ]


def training_charts(run: History) -> list[Chart]:
    marks, span, late = _marks(run), (0.0, run.step), _LATE * run.step
    loss, norm, validation = _metric(run, "loss"), _metric(run, "grad_norm"), _field(run.validations, "loss")

    def losses(first: float) -> list[Line]:
        return [
            Line(*_after(first, smooth(*loss)), "c0", "Training"),
            Line(*_after(first, validation), "c1", "Validation", dots=True),
        ]

    norms = [Line(*norm, "c0 raw"), Line(*smooth(*norm), "c0")]
    first = [
        chart("Loss", [Line(*loss, "c0 raw"), *losses(0)], "step", note="nats per token", marks=marks, x_range=span),
        chart("Loss, closer", losses(late), "step", note="after the first fifth", x_range=(late, run.step)),
    ]
    return [
        *(_reward_charts(run, marks, span) if run.rewards else first),
        chart("Gradient norm", norms, "step", note="before clipping", marks=marks, x_range=span),
        chart("Learning rate", [Line(*_metric(run, "lr"), "c0")], "step", x_range=span, from_zero=True),
        *(
            chart(title, [Line(*_field(run.vitals, name), "c0")], "step", note=unit, x_range=span, from_zero=True)
            for name, (title, unit) in _VITALS.items()
        ),
        *task_charts(run.tasks, span),
    ]


def depth_colour(depth: float) -> str:
    """From blue at 0 to orange at 1, at a lightness that shows on both backgrounds."""
    return f"hsl({round(200 + 195 * depth) % 360} 75% 55%)"


def layer_charts(run: History) -> list[Chart]:
    charts = []
    for name, (title, note) in _LAYERS.items():
        vitals = [vital for vital in run.vitals if getattr(vital, name)]
        layers = len(getattr(vitals[-1], name)) if vitals else 0
        steps, sizes = _field([vital for vital in vitals if len(getattr(vital, name)) == layers], name)
        lines = [
            Line(steps, sizes[:, layer], "layer", f"Layer {layer}", colour=depth_colour(layer / max(1, layers - 1)))
            for layer in range(layers)
        ]
        charts.append(chart(title, lines, "step", note=note, x_range=(0, run.step), buckets=120))
    return [each for each in charts if each.traces]


def run_style(index: int) -> str:
    return f"c{index % COLOURS} d{index // COLOURS % 3}"


def comparison_charts(runs: Sequence[History], groups: Mapping[str, Sequence[History]]) -> list[Chart]:
    """Over tokens, because batches may differ, and with bits per byte, because tokenizers may.

    Validation has charts for each of the `groups`, whose runs share a validation text.
    """

    def lines(curve: Callable[[History], Curve], style: str = "", dots: bool = False) -> list[Line]:
        return [
            Line(run.tokens_at(steps), values, f"{run_style(index)} {style}", run.name, dots)
            for index, (run, (steps, values)) in enumerate(zip(runs, map(curve, runs), strict=True))
        ]

    def noisy(name: str) -> list[Line]:
        return lines(lambda run: _metric(run, name), "raw faint") + lines(lambda run: smooth(*_metric(run, name)))

    def validations(title: str, group: Sequence[History]) -> list[Chart]:
        def scores(name: str) -> list[Line]:
            return lines(lambda run: _field(run.validations if run in group else [], name), dots=True)

        losses, bits = (f"{title}: loss", f"{title}: bits per byte") if title else _VALIDATION_TITLES
        return [
            chart(losses, scores("loss"), "tokens", note="nats per token"),
            chart(bits, scores("bits_per_byte"), "tokens"),
        ]

    def vitals(name: str) -> list[Line]:
        return lines(lambda run: _field(run.vitals, name))

    return [
        chart("Training loss", noisy("loss"), "tokens", note="nats per token"),
        *(each for title, group in groups.items() for each in validations(title, group) if each.traces),
        chart("Gradient norm", noisy("grad_norm"), "tokens", note="before clipping"),
        chart("Learning rate", lines(lambda run: _metric(run, "lr")), "tokens", from_zero=True),
        *(chart(title, vitals(name), "tokens", note=unit, from_zero=True) for name, (title, unit) in _VITALS.items()),
        *compared_task_charts([(run, run_style(index)) for index, run in enumerate(runs)]),
    ]
