"""Numbers as people read them, and the table that holds them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

UNKNOWN = "–"
NOT_MEASURED = "not measured"
_AMOUNT = re.compile(rf"{UNKNOWN}|{NOT_MEASURED}|(≥ |[+-])?\d[\w.,% +-]{{0,20}}")


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def numeric_columns(self) -> list[int]:
        columns = enumerate(zip(*self.rows, strict=True))
        return [index for index, cells in columns if all(map(_AMOUNT.fullmatch, cells))]


def figure(value: float, style: str = ".4g") -> str:
    return format(value, style) if math.isfinite(value) else UNKNOWN


def significant(value: float) -> str:
    """Format with three digits, but never an exponent for a large number."""
    return f"{value:,.0f}" if value >= 999.5 else figure(value, ".3g")


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.2g} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s" if rest else f"{minutes} min"
    hours, rest = divmod(round(seconds / 60), 60)
    if hours < 48:
        return f"{hours} h {rest} min" if rest else f"{hours} h"
    return f"{seconds / 86400:.1f} days"


def rate_cut(factor: float, total: float) -> str:
    """Describe a cut of the rate, for the command and the report. `total` includes the cuts before this one."""
    in_all = "" if math.isclose(factor, total) else f", to {total:.3g} times the planned rate"
    return f"multiplied by {factor:.3g}{in_all}"


def energy(joules: float) -> str:
    watt_hours = joules / 3600
    for unit, size in (("MWh", 1e6), ("kWh", 1e3)):
        if watt_hours >= 0.9995 * size:
            return f"{watt_hours / size:.3g} {unit}"
    return f"{watt_hours:.3g} Wh"


def moment(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).strftime("%Y-%m-%d %H:%M UTC")
