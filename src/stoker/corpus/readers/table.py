"""What every format of records is read as."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

Numbered = tuple[int, Any]  # a JSON value, after its line or its place in the file
IsKnown = Callable[[str], bool]  # whether Stoker or the user gives a field's name a meaning


@dataclass
class Table:
    """Records that are read once, and before the next table of the same file is asked for."""

    name: str  # for ids: the stream's name, and the sheet of a workbook
    label: str  # for messages
    unit: str  # what the records' numbers count: "line", "row" or "record"
    records: Iterator[Numbered]
    # JSON Lines is left for workers to parse: blocks of whole lines, each with its first line's number.
    lines: Iterator[tuple[int, str]] | None = None
    all_strings: bool = False  # the format has no types, so a number is a string too
    media: tuple[str, ...] = ()  # columns of pictures or sound, which are never read
    unwanted: set[str] = field(default_factory=set)  # filled by the caller; columnar formats then skip these columns
    is_aside: bool = False  # one record of the prose that stands beside a wrapped list, such as its description
