"""A benchmark's results: as a table, as JSON, and as a chart of them under the card's roofline."""

import textwrap
from dataclasses import asdict, dataclass, field
from itertools import cycle
from typing import Any

import numpy as np

from stoker.bench.measure import Result, Roofline
from stoker.bench.peers import COMPILE, CUBLAS, CUDNN, FLASH, FLEX, LIGER, PEFT, STOKER, TRANSFORMERS
from stoker.figures import BLUE, GREEN, GREY, ORANGE, PURPLE, SKY, VERMILION, panels
from stoker.messages import count, plural
from stoker.outputs import ChartFile

_SERVING = """\
The engine was ready in {ready_seconds:.1f} s. Through HTTP, {requests} requests of mixed lengths from \
{concurrency} clients: {output_tokens_per_second:,.0f} tokens/s.
To the first token: median {first_token_median_ms:.1f} ms, 99th percentile {first_token_p99_ms:.1f} ms.
Between tokens: median {between_tokens_median_ms:.1f} ms, 99th percentile {between_tokens_p99_ms:.1f} ms."""

Style = tuple[str, str]  # a colour and a marker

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
_OTHER_STYLES = [(BLUE, "<"), (GREEN, ">"), (PURPLE, "p"), (ORANGE, "h"), (SKY, "d"), (GREY, "*")]


@dataclass(frozen=True)
class Untimed:
    """A case for which an implementation has no result, and why."""

    case: str
    by: str
    reason: str
    failed: bool = False  # whether it was tried


@dataclass
class Report:
    device: str
    roofline: Roofline | None = None  # only on a CUDA GPU
    results: list[Result] = field(default_factory=list)
    untimed: list[Untimed] = field(default_factory=list)
    serving: dict[str, Any] | None = None  # what `measure_latency` found, and `ready_seconds`

    @property
    def title(self) -> str:
        return f"{self.device}: {self.roofline}" if self.roofline else self.device

    def as_json(self) -> dict[str, Any]:
        shares = [{"roofline_share": self.roofline and self.roofline.share(result)} for result in self.results]
        return asdict(self) | {"results": [asdict(r) | share for r, share in zip(self.results, shares, strict=True)]}

    def as_table(self) -> str:
        return "\n".join([self.title, *map(self._row, self.results), *self._notes()])

    def _row(self, result: Result) -> str:
        ours = next((r for r in self.results if (r.case, r.by) == (result.case, STOKER)), None)
        case = result.case if ours in (result, None) else ""
        by = f"{result.by} *" if result.waits_for_gpu else result.by
        cells = [f"{case:<42}{by:<30}{result.milliseconds:9.3f} ms"]
        if self.roofline:
            limit = "FP8 roofline" if result.fp8 else "roofline"
            cells.append(f"{self.roofline.share(result):4.0%} of {limit}")
        if result.tokens_per_second:
            cells.append(f"{count(result.tokens_per_second)} tokens/s")
        memory = result.memory_gib
        if memory is not None:
            cells.append(f"{memory:.1f} GiB" if result.tokens_per_second else f"{memory * 1024:6,.0f} MiB")
        if ours and result is not ours:
            cells.append(f"{result.milliseconds / ours.milliseconds:.2f} × Stoker's time")
        return "  ".join(cells)

    def _notes(self) -> list[str]:
        notes = [_SERVING.format(**self.serving)] if self.serving else []
        if any(result.waits_for_gpu for result in self.results):
            notes.append("* It waits for the GPU, so no CUDA graph can hold it. The time is the sum of its kernels'.")
        groups: dict[tuple[str, str], list[str]] = {}
        for entry in self.untimed:
            groups.setdefault((entry.by, entry.reason), []).append(entry.case)
        for (by, reason), cases in groups.items():
            where = "; ".join(cases) if len(cases) <= 3 else plural(len(cases), "case")
            notes.append(textwrap.fill(f"No result for {by} ({where}): {reason}.", 120, subsequent_indent="  "))
        return ["", *notes] if notes else []


class Chart(ChartFile):
    """Draws the results under the card's limits, and beside that each one's share of them."""

    def write(self, report: Report) -> None:
        assert report.roofline
        cases: dict[str, list[Result]] = {}
        for result in report.results:
            cases.setdefault(result.case, []).append(result)
        height = max(5.0, 1.5 + 0.15 * (len(report.results) + len(cases)))
        figure, (roof, shares) = panels(2, 2, (6.5, height), width_ratios=(3, 2))
        styles = _styles(report.results)
        _draw_roof(roof, report.roofline, cases, styles)
        _draw_shares(shares, report.roofline, cases, styles)
        figure.suptitle(report.title)
        self.save(figure)


def _styles(results: list[Result]) -> dict[str, Style]:
    """Each implementation's style. Variants of a peer have that peer's, and other names take the spare ones."""
    spare = cycle(_OTHER_STYLES)
    styles = {}
    for by in dict.fromkeys(result.by for result in results):
        peer = by.partition(",")[0].replace(f" + {PEFT}", "").removeprefix(f"{TRANSFORMERS} + ")
        styles[by] = _STYLES.get(peer) or next(spare)
    return styles


def _intensity(result: Result) -> float:
    return result.flops / result.bytes


def _ranges(numbers: list[int]) -> str:
    """Rising numbers, with each run of them on a line as its first and last."""
    firsts = [n for n in numbers if n - 1 not in numbers]
    lasts = [n for n in numbers if n + 1 not in numbers]
    return "\n".join(f"{a}–{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))


def _draw_roof(axes: Any, roofline: Roofline, cases: dict[str, list[Result]], styles: dict[str, Style]) -> None:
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
        its_results = [result for result in results if result.by == by]
        colour, marker = styles[by]
        x_values = [_intensity(result) for result in its_results]
        tflops = [result.flops / result.milliseconds / 1e9 for result in its_results]
        axes.scatter(
            x_values, tflops, marker=marker, s=45, facecolors="none", edgecolors=colour, linewidths=1.5, label=by
        )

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


def _draw_shares(axes: Any, roofline: Roofline, cases: dict[str, list[Result]], styles: dict[str, Style]) -> None:
    row, middles = 0, []
    for case in cases.values():
        middles.append(row + (len(case) - 1) / 2)
        for result in case:
            share = 100 * roofline.share(result)
            bar = axes.barh(row, share, height=0.9, color=styles[result.by][0])
            label = f"{share:.0f}% of FP8" if result.fp8 else f"{share:.0f}%"
            axes.bar_label(bar, [label], padding=3, fontsize=8)
            row += 1
        row += 1
    axes.set_yticks(middles, [f"{number}. {name}" for number, name in enumerate(cases, 1)], fontsize=9)
    spare = max(1, (14 - row) / 2)  # keeps a few bars from filling the height
    axes.set(xlim=(0, max(112, axes.get_xlim()[1] * 1.08)), ylim=(row - 2 + spare, -spare))
    axes.grid(False)
    axes.set_xlabel("Share of the roofline, %")
    axes.axvline(100, color="black", linewidth=1, alpha=0.3, zorder=0)
