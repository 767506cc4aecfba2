"""What the Matplotlib charts share. Matplotlib is an extra and is slow to import, so it is imported only to draw."""

import math
from typing import Any

# Okabe and Ito's colours, which readers with colour blindness can tell apart.
BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"
COLOURS = (BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY, "#000000")
GREY = "#888888"


def panels(count: int, columns: int, size: tuple[float, float] = (5, 4.2), **layout: Any) -> tuple[Any, list[Any]]:
    """A figure and its axes, row by row. `size` is one panel's, in inches."""
    from matplotlib.figure import Figure

    rows = math.ceil(count / columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    places = figure.add_gridspec(rows, columns, **layout)
    all_axes = [figure.add_subplot(places[index]) for index in range(count)]
    for axes in all_axes:
        axes.grid(alpha=0.2)
    return figure, all_axes
