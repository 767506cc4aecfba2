"""The charts of a fit, of a sweep of rates, and of trends."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stoker.figures import BLUE, GREY, VERMILION, panels
from stoker.outputs import ChartFile
from stoker.scaling import regression
from stoker.scaling.fitting import Fit
from stoker.scaling.trends import Trends


def draw_fit(fit: Fit, picture: ChartFile) -> None:
    groups, (law, resampled, _), points = regression.isoflop_groups(fit.points), fit.predictor, fit.points
    num_panels = 3 if groups else 2
    figure, (frontier, errors, *curves) = panels(num_panels, num_panels)
    figure.suptitle(str(law))
    dots = frontier.scatter(points.flops, points.loss, c=points.parameters, norm="log", s=16)
    figure.colorbar(dots, ax=frontier, label="Parameters")
    cost = np.median(points.flops / (6 * points.parameters * points.tokens))  # a table may count attention too
    flops = np.geomspace(points.flops.min(), 10 * points.flops.max(), 60)
    best = [each.loss(size := each.best_size(flops / cost), flops / (6 * cost * size)) for each in [law, *resampled]]
    frontier.plot(flops, best[0], color=VERMILION, label="The law, at the best size")
    if resampled:
        band = np.percentile(best[1:], [2.5, 97.5], axis=0)
        frontier.fill_between(flops, *band, color=VERMILION, alpha=0.25, linewidth=0, label="95% interval")
    frontier.set(xscale="log", xlabel="FLOPs", ylabel="Loss")
    frontier.legend()

    off = 100 * (points.loss / law.loss(points.parameters, points.tokens) - 1)
    errors.scatter(points.tokens / points.parameters, off, color=BLUE, s=16)
    errors.axhline(0, color="black", linewidth=1)
    errors.set(xscale="log", xlabel="Tokens for each parameter", ylabel="Loss above the law, %")
    for axes in curves:
        for group in groups:
            label = f"{np.median(group.flops):.2g} FLOPs"
            _isoflop_curve(axes, group.parameters, group.loss, label)
        axes.set(xscale="log", xlabel="Parameters", ylabel="Loss", title="IsoFLOP curves")
        axes.legend(fontsize=8)
    picture.save(figure)


def _isoflop_curve(axes: Any, x: Any, y: Any, label: str) -> None:
    (dots,) = axes.plot(x, y, "o", markersize=4, label=label)
    if lowest := regression.vertex(x, y):
        along = np.geomspace(x.min(), x.max(), 40)
        axes.plot(along, np.polyval(np.polyfit(np.log(x), y, 2), np.log(along)), color=dots.get_color(), linewidth=1)
        axes.plot(*lowest, "k+")


def draw_rates(losses: Mapping[int, Mapping[float, float]], picture: ChartFile) -> None:
    """`losses` is by width, then by rate."""
    figure, (axes,) = panels(1, 1)
    for width, by_rate in losses.items():
        axes.plot(*zip(*sorted(by_rate.items()), strict=True), "o-", label=f"width {width}")
    axes.set(xscale="log", xlabel="optimizer.lr", ylabel="Validation loss")
    axes.legend()
    picture.save(figure)


def draw_trends(trends: Trends, picture: ChartFile) -> None:
    count = len(trends.series)
    figure, all_axes = panels(count, 2 if count == 4 else min(3, count))
    for axes, (name, series) in zip(all_axes, trends.series.items(), strict=True):
        axes.scatter(series.years, series.values, s=9, color=GREY, alpha=0.6, linewidths=0)
        for each in series.trends:
            ends, label = np.array([each.first, each.last]), f"{each.era}: {each.slope:.2f} orders of magnitude a year"
            axes.plot(ends, 10 ** (each.intercept + each.slope * ends), linewidth=2, label=label)
        axes.set_title(name, parse_math=False)  # a column's name may hold dollar signs
        axes.set_ylabel(series.column, parse_math=False)
        axes.set(yscale="log", xlabel="Year")
        axes.locator_params(axis="x", integer=True)
        axes.legend(fontsize=8, loc="upper left")
    picture.save(figure)
