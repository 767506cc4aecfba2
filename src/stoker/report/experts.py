"""How evenly the tokens spread over a mixture's experts. A load of 1 is an expert's fair share."""

import numpy as np

from stoker.report.curves import depth_colour
from stoker.report.history import History
from stoker.report.plot import Chart, Line, chart


def expert_charts(run: History) -> list[Chart]:
    """Each has a line for each layer with experts."""
    vitals = [vital for vital in run.vitals if any(vital.expert_load or ())]
    if not vitals:
        return []
    last = vitals[-1].expert_load or []
    loads = [dict(enumerate(vital.expert_load or ())) for vital in vitals]
    steps = np.array([vital.step for vital in vitals], float)
    least, most, ranked = list[Line](), list[Line](), list[Line]()
    for layer, final in enumerate(last):
        if not final:
            continue
        history = [np.array(load.get(layer) or [np.nan]) for load in loads]
        for lines, x, y in (
            (least, steps, [each.min() for each in history]),
            (most, steps, [each.max() for each in history]),
            (ranked, np.arange(1.0, len(final) + 1), sorted(final, reverse=True)),
        ):
            colour = depth_colour(layer / max(1, len(last) - 1))
            lines.append(Line(x, np.array(y), "layer", f"Layer {layer}", colour=colour))
    at_the_end = f"at step {vitals[-1].step:,}; the least is {np.min([line.y[-1] for line in least]):.2f}"
    return [
        chart("Expert load", ranked, "experts, busiest first", note=at_the_end, x_range=(1, 1), from_zero=True),
        chart("Idlest expert", least, "step", note="load", x_range=(0, run.step), from_zero=True, buckets=120),
        chart("Busiest expert", most, "step", note="load", x_range=(0, run.step), from_zero=True, buckets=120),
    ]
