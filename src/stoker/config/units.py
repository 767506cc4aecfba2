"""Sizes and durations as people type them."""

import math
import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

_MAGNITUDES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_NUMBER = r"(?:\d+\.?\d*|\.\d+)"
_TIME_UNIT = r"s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:rs?|ours?)?|d(?:ays?)?"


def parse_count(value: Any) -> Any:
    """'2B', '7e9' and '7,000,000' become integers."""
    if not isinstance(value, str):
        return value
    text = re.sub(r"(?<=\d)[,_](?=\d{3}(?!\d))", "", value.strip().lower())
    match = re.fullmatch(rf"({_NUMBER}(?:e\+?\d+)?) ?([kmbgt]?)", text)
    number = float(match[1]) * _MAGNITUDES[match[2]] if match else math.nan
    if not math.isfinite(number) or abs(number - round(number)) > 1e-3:
        raise ValueError("expected a whole number such as 5000, 300M or 2B")
    return round(number)


def parse_duration(value: Any) -> Any:
    """'40s', '5m' and '1h30m' become seconds. Text needs a unit: a bare '5' could mean either."""
    if not isinstance(value, str):
        return value
    text = value.lower().replace(" ", "")
    part = rf"({_NUMBER})({_TIME_UNIT})"
    if not re.fullmatch(f"(?:{part})+", text):
        raise ValueError("expected a duration with its unit, such as 40s, 5m or 1h30m")
    return sum(float(number) * _SECONDS[unit[0]] for number, unit in re.findall(part, text))


Size = Annotated[int, BeforeValidator(parse_count)]
Count = Annotated[int, BeforeValidator(parse_count), Field(gt=0)]
Seconds = Annotated[float, BeforeValidator(parse_duration), Field(gt=0)]
