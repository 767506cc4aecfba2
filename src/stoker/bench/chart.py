"""The roofline chart: the results under the card's limits, and beside it each one's share of them."""

from typing import Any

import numpy as np

from stoker.bench.measure import Result, Roofline
from stoker.bench.peers import COMPILE, CUBLAS, CUDNN, FLASH, FLEX, LIGER, PEFT, STOKER, TRANSFORMERS
from stoker.bench.report import Report
from stoker.figures import BLUE, GREEN, GREY, ORANGE, PURPLE, SKY, VERMILION, panels
from stoker.outputs import ChartFile

# A marker each, so that neither colour blindness nor overlap hides a peer.
_STYLES = {
    STOKER: (VERMILION, "o"),
    COMPILE: (BLUE, "s"),
    TRANSFORMERS: (GREY, "v"),
    LIGER: (GREEN, "^"),
    CUBLAS: (SKY, "D"),
    CUDNN: (SKY, "D"),
    FLASH: (PURPLE, "P"),
    FLEX: (ORANGE, "X"),
}


class Chart(ChartFile):
    def write(self, report: Report) -> None:
        assert report.roofline
        cases: dict[str, list[Result]] = {}
        for result in report.results:
            cases.setdefault(result.case, []).append(result)
        height = max(5.0, 1.5 + 0.15 * (len(report.results) + len(cases)))
        figure, (roof, shares) = panels(2, 2, (6.5, height), width_ratios=(3, 2))
        _draw_roof(roof, report.roofline, cases)
        _draw_shares(shares, report.roofline, cases)
        figure.suptitle(report.title)
        self.save(figure)


def _style(result: Result) -> tuple[str, str]:
    return _STYLES[result.by.replace(f" + {PEFT}", "").removeprefix(f"{TRANSFORMERS} + ")]


def _intensity(result: Result) -> float:
    return result.flops / result.bytes


def _ranges(numbers: list[int]) -> str:
    """Rising numbers, with each run of them on a line as its first and last."""
    firsts, lasts = [n for n in numbers if n - 1 not in numbers], [n for n in numbers if n + 1 not in numbers]
    return "\n".join(f"{a}–{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))


def _draw_roof(axes: Any, roofline: Roofline, cases: dict[str, list[Result]]) -> None:
    from matplotlib.ticker import LogLocator

    results = [result for case in cases.values() for result in case]
    roofs = {"bf16 roofline": (roofline.flops, "-")}
    if roofline.fp8_flops:
        roofs["FP8 roofline"] = (roofline.fp8_flops, "--")
    peak = max(flops for flops, _ in roofs.values())
    span = [*map(_intensity, results), roofline.flops / roofline.bytes, peak / roofline.bytes]
    left, right = min(span) / 2, max(span) * 2
    for name, (flops, line) in roofs.items():
        x = np.array([left, flops / roofline.bytes, right])
        axes.loglog(x, np.minimum(flops, x * roofline.bytes) / 1e12, line, color="black", linewidth=1, label=name)
    for by in dict.fromkeys(result.by for result in results):
        own = [result for result in results if result.by == by]
        colour, marker = _style(own[0])
        points = [_intensity(r) for r in own], [r.flops / r.milliseconds / 1e9 for r in own]
        axes.scatter(*points, marker=marker, s=45, facecolors="none", edgecolors=colour, linewidths=1.5, label=by)

    # Cases that are too close to tell apart share a label, above the roof.
    labels: dict[float, list[int]] = {}
    for number, case in enumerate(cases.values(), 1):
        at = _intensity(case[0])
        near = (other for other in labels if abs(np.log(at / other)) < np.log(right / left) / 60)
        labels.setdefault(next(near, at), []).append(number)
    for at, numbers in labels.items():
        text, place = _ranges(numbers), (at, min(peak, at * roofline.bytes) / 1e12)
        axes.annotate(text, place, (0, 8), textcoords="offset points", ha="center", va="bottom", fontsize=8)

    low, high = axes.get_ylim()
    axes.set(xlim=(left, right), ylim=(low, high * (high / low) ** 0.15), xlabel="FLOPs for each byte moved")
    axes.set_ylabel("TFLOP/s")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if np.ptp(np.log10(axis.get_view_interval())) < 3 else (1,)))
        axis.set_major_formatter("{x:,g}")
        axis.set_minor_formatter("")
    axes.grid(which="minor", alpha=0.2)
    axes.legend(loc="best")


def _draw_shares(axes: Any, roofline: Roofline, cases: dict[str, list[Result]]) -> None:
    row, middles = 0, []
    for case in cases.values():
        middles.append(row + (len(case) - 1) / 2)
        for result in case:
            share = 100 * roofline.share(result)
            bar = axes.barh(row, share, height=0.9, color=_style(result)[0])
            axes.bar_label(bar, [f"{share:.0f}%{' of FP8' * result.fp8}"], padding=3, fontsize=8)
            row += 1
        row += 1
    axes.set_yticks(middles, [f"{number}. {name}" for number, name in enumerate(cases, 1)], fontsize=9)
    spare = max(1, (14 - row) / 2)  # keeps a few bars from filling the height
    axes.set(xlim=(0, max(112, axes.get_xlim()[1] * 1.08)), ylim=(row - 2 + spare, -spare))
    axes.grid(False)
    axes.set_xlabel("Share of the roofline, %")
    axes.axvline(100, color="black", linewidth=1, alpha=0.3, zorder=0)
