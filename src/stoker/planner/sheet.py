"""A table of numbers in a CSV or TSV file, which may be compressed."""

import csv
import io
import math
import re
from collections.abc import Iterable
from statistics import median_low
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.corpus import Source, as_paths, find_files, shown
from stoker.corpus.decoding import empty, read_text
from stoker.corpus.unpacking import streams
from stoker.errors import StokerError
from stoker.messages import plural
from stoker.planner import amounts

Array = NDArray[np.float64]

MOST_TEXT = 2**26
_TITLE_ROWS = 30  # the most that may stand above the header
_MISSING = re.compile(r"|[-–—?]+|#?n/?a|[-+]?inf(inity)?|nan|null|none|unknown|#[\w/]+[!?]", re.IGNORECASE)
_SUMMARY = re.compile(r"(grand |sub)?total|sum|average|mean", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def folded(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


def whole_text(source: Source) -> tuple[str, str]:
    """The name of one file, for messages, and its text."""
    first, *others = find_files(as_paths([source]))
    if others:
        raise StokerError(f"{source} holds several files. Name the one table.")
    for stream in streams(first):
        if stream.suffix in (".xlsx", ".xls", ".ods", ".numbers"):
            raise StokerError(f"{stream.label} is a workbook. Save the sheet as CSV.")
        text = io.StringIO()
        for block in read_text(stream):
            if text.write(block) and text.tell() > MOST_TEXT:
                raise StokerError(f"{stream.label} is over the limit of {MOST_TEXT >> 20} MiB for a table.")
        return stream.label, text.getvalue().rstrip("\x1a")
    raise empty(shown(first.path))


def _rows(text: str, delimiter: str) -> list[Row]:
    """From the header on, which is the first row of names that is as full as the usual row. Empty if there is none."""
    reader, rows, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), [], 1
    for cells in reader:
        if any(cells := [cell.strip() for cell in cells]):
            rows.append(Row(line, cells))
        line = reader.line_num + 1
    usual = median_low([row.filled for row in rows[min(_TITLE_ROWS, len(rows) // 2) :]] or [0])
    for index, row in enumerate(rows[:_TITLE_ROWS]):
        full = row.filled >= max(2, usual - (not row.cells[0]))  # a column of row numbers has no name
        if full and all(math.isnan(amounts.number(cell)) for cell in row.cells):
            return rows[index:]
    return []


class Sheet:
    def __init__(self, source: Source) -> None:
        self.label, text = whole_text(source)
        if not text.strip():
            raise empty(self.label)
        csv.field_size_limit(max(csv.field_size_limit(), MOST_TEXT))
        layouts = [rows for delimiter in ",;\t|" if delimiter in text and (rows := _rows(text, delimiter))]
        if not layouts:
            raise StokerError(f"{self.label} has no header. It needs a row that names its columns, of two or more.")
        header, *rows = max(layouts, key=lambda rows: sum(len(row.cells) == len(rows[0].cells) for row in rows))
        self.names, width = header.cells, len(header.cells)
        self.rows: list[Row] = []
        for row in rows:
            note = len(row.cells) == 1 or (
                row.filled == 1 and row.cells[0] and math.isnan(amounts.number(row.cells[0]))
            )
            if note or row.cells == header.cells or _SUMMARY.fullmatch(row.cells[0].rstrip(":")):
                continue
            if any(row.cells[width:]):
                raise StokerError(
                    f"{self.label}, line {row.line}, has {plural(len(row.cells), 'cell')} where the table has {width}. "
                    'Repair the row: a cell that holds the delimiter needs double quotes, as in "7,000,000".'
                )
            self.rows.append(Row(row.line, (row.cells + [""] * width)[:width]))

    def find(self, usual: Iterable[str]) -> str | None:
        """The first of these names that a column has, whatever its case and punctuation. A unit may follow."""
        bare = {folded(re.sub(r"[(\[（].*", "", name)): name for name in reversed(self.names)}
        known = bare | {folded(name): name for name in reversed(self.names)}
        return next((known[folded(name)] for name in usual if folded(name) and folded(name) in known), None)

    def choose(self, flag: str, asked: str | None, usual: Iterable[str] = ()) -> str:
        if name := asked if asked in self.names else self.find([asked] if asked else usual):
            return name
        names = ", ".join(f"'{name}'" for name in self.names if name)
        lacks = f"no column '{asked}'. Give {flag} one of" if asked else f"no usual name for {flag}. Give it one of"
        raise StokerError(f"{self.label} has {lacks}: {names}.")

    def cells(self, name: str) -> list[str]:
        if self.names.count(name) > 1:
            raise StokerError(f"{self.label} has several columns named '{name}'. Rename all but one.")
        column = self.names.index(name)
        return [row.cells[column] for row in self.rows]

    def numbers(self, name: str, small: bool = False) -> Array:
        """NaN where a cell is empty. In a column of `small` numbers, 2,345 can only have a decimal comma."""
        cells = self.cells(name)
        mark = amounts.decimal_mark(cells)
        if small and not mark:
            mark = "," if any("," in cell for cell in cells) else "."
        mark = mark or amounts.decimal_mark(cell for row in self.rows[:200] for cell in row.cells if len(cell) < 40)
        unit = re.search(r"[(\[](?:in )?([kmbt]|thousand|million|billion|trillion)s?[)\]]$", name, re.IGNORECASE)
        values = self._checked(
            name, [amounts.number(cell, mark or ".") for cell in cells], "a number, such as 7B or 2.5"
        )
        if unit:  # as in "Parameters (B)", unless a cell has its own
            values *= [1 if cell[-1:].isalpha() else amounts.number(f"1{unit[1]}") for cell in cells]
        return values

    def years(self, name: str) -> Array:
        cells = self.cells(name)
        if (day_first := amounts.is_day_first(cells)) is None:
            raise StokerError(
                f"{self.label}: the dates in '{name}', such as {max(cells)}, could have the day or the month first. "
                "Write them as 2024-02-01."
            )
        return self._checked(name, [amounts.year(cell, day_first) for cell in cells], "a date, such as 2024-02-01")

    def _checked(self, name: str, values: list[float], kind: str) -> Array:
        for row, cell, value in zip(self.rows, self.cells(name), values, strict=True):
            if math.isnan(value) and not _MISSING.fullmatch(cell):
                raise StokerError(f"{self.label}, line {row.line}: '{cell[:60]}' under '{name}' is not {kind}.")
        return np.array(values, dtype=np.float64)
