"""CSV and TSV, as spreadsheets and scripts save them."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from statistics import median_high
from typing import Any, NamedTuple

from stoker.corpus.decoding import empty, read_text
from stoker.corpus.readers.raw import BATCH, MAX_RECORD, Raw, Wanted, check_size
from stoker.corpus.readers.records import USUAL_FIELDS, Numbered, batches, choose_field, folded, sample_of
from stoker.corpus.readers.text import whole_lines
from stoker.corpus.unpacking import Stream
from stoker.errors import StokerError
from stoker.messages import log, plural

_SAMPLE_LINES = 2000
_TITLE_ROWS = 30  # the most that may stand above the header
_NUMBER = re.compile(r"[-+]?\d[\d\s.,:/-]*")  # or a date
_QUOTED = re.compile(r'"(?:[^"]|"")*+"?')


class _Layout(NamedTuple):
    fit: tuple[bool, bool, float]  # names a text field; has several columns; the share of rows as wide as the header
    dialect: dict[str, Any]
    names: list[str]
    has_header: bool
    above: int  # lines before the header, or before the first row if there is none
    titles: int  # the rows among them


def scan_delimited(stream: Stream, wanted: Wanted) -> Iterator[Raw]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD))  # `_rows` holds the limit
    lines = _lines(stream)
    start, size = [], 0
    for line in lines:
        start.append(line)
        size += len(line)
        if len(start) == _SAMPLE_LINES or size > BATCH:
            break
    delimiters = "\t,;|" if stream.suffix == ".tsv" else ",;\t|"  # the first wins a tie
    layouts = [layout for delimiter in delimiters if (layout := _layout(start, delimiter, wanted))]
    if len(layouts) < len(delimiters):
        raise empty(stream.label)
    layout = max(layouts, key=lambda layout: layout.fit)
    records = _records(chain(start[layout.above :], lines), layout, stream.label)
    sample = sample_of(records)
    chosen = choose_field([(line, _typed(record, wanted)) for line, record in sample], wanted, stream.label, "line")
    if layout.titles:
        log.info("%s: passed over %s above the table.", stream.label, plural(layout.titles, "row"))
    yield from batches(chain(sample, records), chosen, stream, "line")


def _lines(stream: Stream) -> Iterator[str]:
    for _, block in whole_lines(read_text(stream), stream.label):
        *ended, rest = block.split("\n")
        yield from (line + "\n" for line in ended)
        if rest := rest.removesuffix("\x1a"):  # DOS ends a file with Ctrl-Z
            yield rest


def _filled(row: list[str]) -> int:
    return sum(1 for cell in row if cell.strip())


def _layout(lines: list[str], delimiter: str, wanted: Wanted) -> _Layout | None:
    """How the table would lie with this delimiter. None if it has only empty cells."""
    dialect: dict[str, Any] = {"delimiter": delimiter}
    if delimiter == "\t" and _quotes_are_text(lines):
        dialect["quoting"] = csv.QUOTE_NONE
    reader = csv.reader((line[:BATCH] for line in lines), skipinitialspace=True, **dialect)
    rows, starts, above = list[list[str]](), list[int](), 0
    for row in reader:
        if _filled(row) and not (not above and re.fullmatch(r'"?sep=."?\s*', lines[0])):
            rows.append(row)
            starts.append(above)
        above = reader.line_num
    if not rows:
        return None
    top, named = _header(rows, wanted)
    header = [cell.strip() for cell in rows[top]]
    has_header = named or _are_names(header)
    names: list[str] = []
    for column, name in enumerate(header, 1):
        names.append(name if has_header and name and name not in names else str(column))
    dialect["skipinitialspace"] = lines[starts[top]].count(f"{delimiter} ") >= len(header) - 1 > 0
    share = sum(len(row) == len(header) for row in rows[top:]) / len(rows)
    return _Layout((named, len(header) > 1 and share >= 0.5, share), dialect, names, has_header, starts[top], top)


def _header(rows: list[list[str]], wanted: Wanted) -> tuple[int, bool]:
    """The header's index, and whether it names a text field. A title fills fewer cells than the rows below it."""
    usual = median_high(map(_filled, rows[min(_TITLE_ROWS, len(rows) // 2) :]))
    # A column of row numbers has no name.
    full = [i for i, row in enumerate(rows[: _TITLE_ROWS + 1]) if _filled(row) + (not row[0].strip()) >= usual]
    fields = {folded(wanted.field)} if wanted.field and not wanted.field.isdigit() else set(USUAL_FIELDS)
    for index in [*full, 0] if _filled(rows[0]) > 1 else full:
        row = rows[index]
        others = {folded(cell) for other in rows if other != row for cell in other} if index else set()
        is_names = not index or _are_names(row)
        if is_names and fields & set(map(folded, row)) - others:  # a value that recurs is no name
            return index, True
    return (full or [0])[0], False


def _are_names(row: list[str]) -> bool:
    return not any(_NUMBER.fullmatch(cell) or len(cell.split()) > 5 for cell in row)


def _quotes_are_text(lines: list[str]) -> bool:
    """Many TSV files quote nothing, and then a cell that begins with speech goes on after the closing mark."""
    opened = [cell for line in lines for cell in line[:BATCH].rstrip("\n").split("\t") if cell.startswith('"')]
    return 4 * sum(not _QUOTED.fullmatch(cell) for cell in opened) > len(opened)


def _typed(record: dict[str, str], wanted: Wanted) -> dict[str, Any]:
    """Every cell is a string. To choose the text, numbers and codes must not count as strings."""
    if len(record) == 1 or wanted.field:
        return record
    return {
        name: 0 if folded(name) not in USUAL_FIELDS and _is_code(cell.strip()) else cell
        for name, cell in record.items()
    }


def _is_code(cell: str) -> bool:
    return (cell.isascii() and " " not in cell) or bool(_NUMBER.fullmatch(cell))


def _records(lines: Iterable[str], layout: _Layout, label: str) -> Iterator[Numbered]:
    rows = _rows(lines, layout, label)
    header = [row for _, row in islice(rows, layout.has_header)]
    names, width = layout.names, len(layout.names)
    least = width - sum(1 for cell in header[0] if not cell.strip()) if header else width
    keys = ["id" if folded(name) == "id" else name for name in names]
    for line, row in rows:
        if not any(map(str.strip, row)) or (width > 1 and row in header):  # files that were joined repeat it
            continue
        if len(row) != width:
            if len(row) < least or _filled(row[width:]):
                raise StokerError(
                    f"{label}, line {line}, has {plural(len(row), 'cell')} where the table has {width}. "
                    "Repair the row: a cell that holds the delimiter or a line break needs double quotes."
                )
            row = (row + [""] * width)[:width]
        yield line, dict(zip(keys, row, strict=True))


def _rows(lines: Iterable[str], layout: _Layout, label: str) -> Iterator[tuple[int, list[str]]]:
    start, size = layout.above + 1, 0

    def counted() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line)
            check_size(size, label, "line", start)
            yield line

    reader = csv.reader(counted(), strict=True, **layout.dialect)
    try:
        for row in reader:
            yield start, row
            start, size = layout.above + reader.line_num + 1, 0
    except csv.Error as error:
        problem = "is never closed" if "end of data" in str(error) else "is not closed at the end of its cell"
        raise StokerError(
            f"{label}, line {start}, has a quote that {problem}. Close it, and double each quote inside a cell."
        ) from None
