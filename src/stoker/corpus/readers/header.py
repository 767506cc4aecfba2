"""From rows of cells to records: where a table's header is, if it has one."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from statistics import median_high
from typing import NamedTuple

from stoker.corpus.readers.raw import BATCH, IsKnown, Numbered
from stoker.errors import StokerError
from stoker.messages import log, plural

Cells = list[str]
Row = tuple[int, Cells]  # after its number; never blank

SAMPLE_ROWS = 500
_TITLE_ROWS = 30  # the most that may stand above the header
_NUMBER = re.compile(r"[-+$€£]?\.?\d[\d\s.,:/T-]*(e[-+]?\d+|[kKMB%])?")  # or a date


class Top(NamedTuple):
    """The first row of a table."""

    titles: int  # the rows above it
    is_header: bool
    is_sure: bool  # that it is a header


def find_top(rows: Sequence[Cells], is_known: IsKnown) -> Top:
    """A title fills fewer cells than the rows below it. One that fills as many may still have a sure header below."""
    usual = median_high(map(_filled, rows[min(_TITLE_ROWS, len(rows) // 2) :]))
    # A column of row numbers has no name.
    full = [at for at, row in enumerate(rows[: _TITLE_ROWS + 1]) if _filled(row) + (not row[0].strip()) >= usual]
    first = full[0] if full else 0
    names, values = _evidence(rows[first:], is_known)
    if names > values:
        return Top(first, True, True)
    for at in full[1:4]:
        known = sum(_is_name(cell, is_known) for cell in rows[at])
        more_names, more_values = _evidence(rows[at:], is_known)
        if not values and not more_values and 2 * max(known, more_names) >= _filled(rows[at]):
            return Top(at, True, True)
    if not values and all(_shape(cell) not in ("number", "long") for cell in rows[first]):
        return Top(first, True, False)
    # With no header to mark its start, a row of several cells belongs to the table.
    start = next((at for at in range(first) if _filled(rows[at]) > 1 and len(rows[at]) == len(rows[first])), first)
    is_header = _filled(rows[0]) > 1 and all(_is_name(cell, is_known) for cell in rows[0] if cell.strip())
    return Top(0, True, True) if is_header else Top(start, False, False)


def _filled(row: Cells) -> int:
    return sum(1 for cell in row if cell.strip())


def _is_name(cell: str, is_known: IsKnown) -> bool:
    return _shape(cell) == "word" and is_known(cell.strip())


def _shape(cell: str) -> str:
    cell = cell.strip()
    if not cell:
        return "blank"
    if _NUMBER.fullmatch(cell[:40]):
        return "number"
    if len(cell[:61].encode()) > 60 or len(cell.split()) > 5:
        return "long"
    if cell[-1] in ".?!。？！":
        return "sentence"
    return "letter" if len(cell) == 1 and cell.isupper() else "word"


def _evidence(rows: Sequence[Cells], is_known: IsKnown) -> tuple[int, int]:
    """How many of the first row's cells are like names, and how many are like the values below them."""
    first, below = rows[0], [row for row in rows[1:100] if row != rows[0]]
    names = values = numbers = 0
    for index, cell in enumerate(first):
        column = [row[index] for row in below if index < len(row) and row[index].strip()]
        shape, shapes = _shape(cell), list(map(_shape, column))
        if shape == "number":
            numbers += 1
        elif shape == "letter" and {"A", "B"} <= set(first) and first.index(cell) == index and index + 1 < len(first):
            continue  # the names of choices
        elif 10 * column.count(cell) > len(column):
            values += 1
        elif _is_name(cell, is_known) or (shape != "blank" and set(shapes) == {"number"}):
            names += 1
        elif cell.rstrip().endswith("?") and not any("?" in other for other in column):
            continue  # a survey's question, above its answers
        elif shape in ("long", "sentence", "letter") and 2 * shapes.count(shape) > len(shapes):
            values += 1
    if not any(_is_name(cell, is_known) for cell in first):  # beside a known name, a year or an index is a name too
        names -= numbers
    return names, values


def records_of(rows: Iterator[Row], is_known: IsKnown, label: str, unit: str, ragged: bool) -> Iterator[Numbered]:
    """A column with no name is called by its number, and appears only in the records that have something in it."""
    sample, size = [], 0
    for row in rows:
        sample.append(row)
        size += sum(map(len, row[1]))
        if len(sample) == SAMPLE_ROWS or size > BATCH:
            break
    if not sample:
        return
    top = find_top([cells for _, cells in sample], is_known)
    if top.titles:
        log.info("%s: passed over %s above the table.", label, plural(top.titles, "row"))
    first = sample[top.titles][1]
    header = first if top.is_header and len(first) > 1 else None
    names: list[str] = []
    for number, name in enumerate(map(str.strip, first), 1):
        if top.is_header and name:
            names.append(f"{name} ({number})" if name in names else name)
        else:
            names.append(str(number))
    unnamed = [name for name, cell in zip(names, first, strict=True) if top.is_header and not cell.strip()]
    width, least = len(names), len(names) - len(unnamed)

    for number, cells in chain(sample[top.titles + top.is_header :], rows):
        if cells == header:  # files that were joined repeat it
            continue
        if len(cells) != width and (_filled(cells[width:]) or (len(cells) < least and not ragged)):
            raise StokerError(
                f"{label}, {unit} {number}, has {plural(len(cells), 'cell')} where the table has {width}. "
                "Repair the row: a cell that holds the delimiter or a line break needs double quotes."
            )
        record = dict(zip(names, cells, strict=False))
        for name in unnamed:
            if not record.get(name, "").strip():
                record.pop(name, None)
        yield number, record
