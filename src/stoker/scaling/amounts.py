"""Numbers and dates as people and spreadsheets write them."""

import math
import re
import unicodedata
from collections.abc import Iterable
from datetime import date, datetime, timedelta

from stoker.errors import StokerError

_POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12, "bn": 9}
_POWERS |= {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_PLAIN = re.compile(rf"([-+]?(?:\d+\.?\d*|\.\d+))(?:e([-+]?\d{{1,3}}))?({'|'.join(_POWERS)})")
_NOISE = re.compile(r"[\s'’_$€£=\"]|usd|eur")
_DECIMAL = r"(?:(?:^-?0|^|\d{{4}}){0}\d|\d{0}(?:\d{{1,2}}(?![\d.,])|\d{{4}}|\d+[a-z]))|\d{1}\d{{3}}[.,]\d"
_SHOWS = {mark: re.compile(_DECIMAL.format(f"[{mark}]", f"[{other}]")) for mark, other in (".,", ",.")}
_SLASHED = re.compile(r"(\d{1,2})([/.-])(\d{1,2})\2\d{2,4}\b")
_FIRST_SERIAL = date(1899, 12, 30)  # day 0 of a spreadsheet


def _bare(text: str) -> str:
    return _NOISE.sub("", unicodedata.normalize("NFKC", text).lower().replace("−", "-"))


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The one that most of these numbers show. 1,234 and 1.234 show none."""
    numbers = [cell for cell in map(_bare, cells) if not math.isnan(number(cell, ".")) or number(cell, ",") >= 0]
    votes = {mark: sum(bool(shows.search(cell)) for cell in numbers) for mark, shows in _SHOWS.items()}
    return None if votes["."] == votes[","] else max(votes, key=votes.__getitem__)


def number(text: str, mark: str = ".") -> float:
    """'7B', '7e9', '7,000,000,000' and '7 billion' are all 7e9. NaN for what is no number."""
    grouping = "[,]" if mark == "." else "[.]"
    bare = re.sub(rf"(?<=\d){grouping}(?=(?:\d\d{grouping})*\d{{3}}(?!\d))", "", _bare(text))
    if not (match := _PLAIN.fullmatch(bare.replace(mark, "."))):
        return math.nan
    return float(f"{match[1]}e{int(match[2] or 0) + _POWERS[match[3]]}")


def amount(flag: str, value: str | float, least: float = 0.0, most: float = 1e40, or_zero: bool = False) -> float:
    """The value of a flag."""
    found = number(value) if isinstance(value, str) else float(value)
    if not (found > 0 or (or_zero and found == 0)):
        raise StokerError(f"{flag} needs a number above 0, such as 500, 7B, 7e9 or 7,000,000,000, and not '{value}'.")
    if not least <= found <= most:
        raise StokerError(f"{flag} must be between {least:g} and {most:g}, and is {value}.")
    return found


def is_day_first(cells: Iterable[str]) -> bool | None:
    """Of dates such as 01/02/2024. None if it matters and none of them tells."""
    dates = [(int(m[1]), m[2], int(m[3])) for cell in cells if (m := _SLASHED.match(cell))]
    if any(first > 12 or mark == "." for first, mark, _ in dates):
        return True
    return False if any(second > 12 for *_, second in dates) or all(a == b for a, _, b in dates) else None


def year(text: str, day_first: bool) -> float:
    """A date as a year and its fraction. A bare year or month counts from its middle. NaN for what is no date."""
    from dateutil import parser

    plain = number(text.replace(",", "."))
    if 1000 <= plain < 3000:
        return plain + 0.5 if plain.is_integer() else plain
    try:
        if 3000 <= plain < 80_000:
            day = _FIRST_SERIAL + timedelta(days=plain)
        elif 1e8 < plain < 1e10:  # seconds since 1970
            day = date(1970, 1, 1) + timedelta(seconds=plain)
        else:
            in_order = re.match(r"\d{4}", text) is not None
            day = parser.parse(text, default=datetime(1, 7, 15), dayfirst=day_first and not in_order, ignoretz=True)
            if day > datetime.now() and str(day.year) not in text:  # a year of two digits
                day = day.replace(year=day.year - 100)
    except (ValueError, OverflowError):
        return math.nan
    return day.year + (day.timetuple().tm_yday - 1) / 365.25 if day.year > 1 else math.nan
