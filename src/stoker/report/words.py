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
    """Three digits, but never an exponent for a large number."""
    return f"{value:,.0f}" if value >= 999.5 else figure(value, ".3g")


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.2g} s"
    for large, small, size, parts, limit in (("min", "s", 1, 60, 60), ("h", "min", 60, 60, 48)):
        whole, rest = divmod(round(seconds / size), parts)
        if whole < limit:
            return f"{whole} {large} {rest} {small}" if rest else f"{whole} {large}"
    return f"{seconds / 86400:.1f} days"


def rate_cut(factor: float, total: float) -> str:
    """The command and the report both say it this way. `total` includes the cuts before this one."""
    in_all = "" if math.isclose(factor, total) else f", to {total:.3g} times the planned rate"
    return f"multiplied by {factor:.3g}{in_all}"


def energy(joules: float) -> str:
    watt_hours = joules / 3600
    unit, size = ("MWh", 1e6) if watt_hours >= 999_500 else ("kWh", 1e3) if watt_hours >= 999.5 else ("Wh", 1)
    return f"{watt_hours / size:.3g} {unit}"


def moment(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).strftime("%Y-%m-%d %H:%M UTC")
