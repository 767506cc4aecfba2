"""A table of numbers, in any format of records."""

import io
import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.corpus import Source, SourceFile, as_paths, find_files, shown
from stoker.corpus.decoding import empty, read_text
from stoker.corpus.readers.records import open_tables, valid_values
from stoker.corpus.readers.spreadsheets import csv_tables
from stoker.corpus.unpacking import streams
from stoker.errors import StokerError
from stoker.records.names import key_of
from stoker.records.usage import Usage
from stoker.records.values import as_text
from stoker.scaling import amounts

Array = NDArray[np.float64]

MOST_TEXT = 2**26
_MISSING = re.compile(r"|[-–—?]+|#?n/?a|[-+]?inf(inity)?|nan|null|none|unknown|#[\w/]+[!?]", re.IGNORECASE)
_SUMMARY = re.compile(r"(grand |sub)?total|sum|average|mean", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]


def _one_file(source: Source) -> SourceFile:
    first, *others = find_files(as_paths([source]))
    if others:
        raise StokerError(f"{source} holds several files. Name the one table.")
    return first


def _check_size(size: int, label: str) -> None:
    if size > MOST_TEXT:
        raise StokerError(f"{label} is over the limit of {MOST_TEXT >> 20} MiB for a table.")


def whole_text(source: Source) -> tuple[str, str]:
    """The name of one file, for messages, and its text."""
    for stream in streams(file := _one_file(source)):
        text = io.StringIO()
        for block in read_text(stream):
            text.write(block)
            _check_size(text.tell(), stream.label)
        return stream.label, text.getvalue().rstrip("\x1a")
    raise empty(shown(file.path))


def _first_table(source: Source, usual: Sequence[str]) -> tuple[str, list[tuple[int, dict[str, str]]]]:
    """A file that is in no format of records by its name, such as runs.txt, is read as CSV."""

    def is_known(name: str) -> bool:
        return key_of(name) in map(key_of, usual)

    for stream in streams(file := _one_file(source)):
        for table in open_tables(stream, is_known, ragged=True) or csv_tables(stream, is_known, True):
            records, size = [], 0
            for number, value in valid_values(table):
                if not isinstance(value, dict):
                    raise StokerError(f"{table.label}, {table.unit} {number}, is not an object with named fields.")
                records.append((number, {name: as_text(cell).strip() for name, cell in value.items()}))
                _check_size(size := size + sum(map(len, records[-1][1].values())) + len(value), table.label)
            if records and not table.is_aside and len({name for _, record in records for name in record}) > 1:
                return table.label, records
        if stream.head.strip():
            raise StokerError(f"{stream.label} has no header with rows below it. A table needs two or more columns.")
    raise empty(shown(file.path))


class Sheet:
    def __init__(self, source: Source, ignored: Sequence[str] = (), usual: Sequence[str] = ()) -> None:
        """`usual` are names that its columns may have, which help to find the header."""
        self.label, records = _first_table(source, usual)
        every = list(dict.fromkeys(name for _, record in records for name in record))
        if every == [str(number + 1) for number in range(len(every))]:
            raise StokerError(f"{self.label} has no header. It needs a row that names its columns, of two or more.")
        self.names = [name for name in every if key_of(name) not in map(key_of, ignored)]
        self.rows: list[Row] = []
        self._usage = Usage()
        self._usage.update((name, False) for name in every)
        for line, record in records:
            first, filled = record.get(every[0], ""), sum(map(bool, record.values()))
            is_note = len(record) == 1 or (filled == 1 and first and math.isnan(amounts.number(first)))
            if not is_note and not _SUMMARY.fullmatch(first.rstrip(":")):
                self.rows.append(Row(line, [record.get(name, "") for name in self.names]))

    def report(self) -> None:
        """Says which columns have been read."""
        self._usage.report(self.label)

    def find(self, usual: Iterable[str]) -> str | None:
        """The first of these names that a column has, whatever its case and punctuation. A unit may follow."""
        bare = {key_of(re.sub(r"[(\[（].*", "", name)): name for name in reversed(self.names)}
        known = bare | {key_of(name): name for name in reversed(self.names)}
        return next((known[key_of(name)] for name in usual if key_of(name) and key_of(name) in known), None)

    def choose(self, flag: str, asked: str | None, usual: Iterable[str] = ()) -> str:
        if name := asked if asked in self.names else self.find([asked] if asked else usual):
            return name
        names = ", ".join(f"'{name}'" for name in self.names if name)
        lacks = f"no column '{asked}'. Give {flag} one of" if asked else f"no usual name for {flag}. Give it one of"
        raise StokerError(f"{self.label} has {lacks}: {names}.")

    def cells(self, name: str) -> list[str]:
        if any(re.fullmatch(rf"{re.escape(name)} \(\d+\)", other) for other in self.names):
            raise StokerError(f"{self.label} has several columns named '{name}'. Rename all but one.")
        column = self.names.index(name)
        self._usage.update([(name, True)])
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
