"""CSV, TSV and XLSX, as spreadsheets and scripts save them. Every cell is read as a string."""

import csv
import datetime
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from stoker.corpus.decoding import read_text
from stoker.corpus.readers.header import SAMPLE_ROWS, Row, find_top, records_of
from stoker.corpus.readers.package import open_package
from stoker.corpus.readers.raw import BATCH, MAX_RECORD, IsKnown, Table, check_size
from stoker.corpus.readers.text import whole_lines
from stoker.corpus.unpacking import BLOCK, Damaged, Stream, as_damage
from stoker.errors import StokerError
from stoker.messages import log, plural

_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*')
_QUOTED = re.compile(r'"(?:[^"]|"")*+"?')
_COVER_ROWS, _COVER_LINE = 4, 40  # the most rows of a cover sheet, and bytes in each
_SHEET_ROWS = 2**20  # the most that the format allows
_NO_VALUE = re.compile(rb'<c r="(\w+)"(?![^<>]*t="str")[^<>]*><f[^<>]*>[^<]*</f>(<v ?/>|<v></v>)?</c>')
_ESCAPE = re.compile(r"_x(00[01][0-9A-F])_")  # how a workbook spells a control character


def csv_tables(stream: Stream, is_known: IsKnown, ragged: bool) -> Iterator[Table]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD))  # `_csv_rows` holds the limit
    blocks = (block for _, block in whole_lines(read_text(stream), stream.label))
    start = list(_lines(next(blocks, "")))
    delimiters = "\t,;|" if stream.suffix == ".tsv" else ",;\t|"  # the first wins a tie
    if start and (stated := _SEPARATOR_LINE.fullmatch(start[0])):
        delimiters, start[0] = stated[1], "\n"
    sample = [line[:BATCH] for line in start[: 4 * SAMPLE_ROWS]]
    _, dialect = max((_try_delimiter(sample, mark, is_known) for mark in delimiters), key=lambda tried: tried[0])
    rows = _csv_rows(chain(start, chain.from_iterable(map(_lines, blocks))), dialect, stream.label)
    records = records_of(rows, is_known, stream.label, "line", ragged)
    yield Table(stream.name, stream.label, "line", records, all_strings=True)


def _lines(block: str) -> Iterator[str]:
    *ended, last = block.split("\n")
    yield from (line + "\n" for line in ended)
    if last := last.removesuffix("\x1a"):  # DOS ends a file with Ctrl-Z
        yield last


def _try_delimiter(lines: list[str], delimiter: str, is_known: IsKnown) -> tuple[tuple[float, ...], dict[str, Any]]:
    """How well the lines form a table with this delimiter, and the options for reading them so."""
    dialect: dict[str, Any] = {"delimiter": delimiter}
    if delimiter == "\t":
        # Many TSV files quote nothing, and then a cell that begins with speech goes on after the closing mark.
        opened = [cell for line in lines for cell in line.rstrip("\n").split("\t") if cell.startswith('"')]
        if 4 * sum(not _QUOTED.fullmatch(cell) for cell in opened) > len(opened):
            dialect["quoting"] = csv.QUOTE_NONE
    parsed = csv.reader(lines, skipinitialspace=True, **dialect)
    rows = list(islice((row for row in parsed if any(map(str.strip, row))), SAMPLE_ROWS))
    if not rows:
        return (0, 0, 0), dialect
    top = find_top(rows, is_known)
    first = rows[top.titles]
    share = sum(len(row) == len(first) for row in rows[top.titles :]) / len(rows)
    has_columns = len(first) > 1 and share >= 0.5
    # Spaces after the delimiter are no part of the cells if the first row has them too.
    spaced = re.compile(f'"?{re.escape(delimiter)} +"?'.join(re.escape(cell[:99]) for cell in first[:3]))
    dialect["skipinitialspace"] = has_columns and any(map(spaced.search, lines[:99]))
    is_named = top.is_sure and (has_columns or any(is_known(cell.strip()) for cell in first if cell.isidentifier()))
    return (is_named and (has_columns or not top.titles), has_columns, share), dialect


def _csv_rows(lines: Iterable[str], dialect: dict[str, Any], label: str) -> Iterator[Row]:
    start, size = 1, 0

    def counted() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line)
            check_size(size, label, "line", start)
            yield line

    reader = csv.reader(counted(), strict=True, **dialect)
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield start, row
            start, size = reader.line_num + 1, 0
    except csv.Error as error:
        problem = "is never closed" if "end of data" in str(error) else "is not closed at the end of its cell"
        raise StokerError(
            f"{label}, line {start}, has a quote that {problem}. Close it, and double each quote inside a cell."
        ) from None


def workbook_tables(stream: Stream, is_known: IsKnown) -> Iterator[Table]:
    """A table for each sheet that is not empty. A formula gives the value that was saved with it."""
    import openpyxl

    with open_package(stream) as package:
        if "xl/workbook.bin" in package.namelist():
            raise StokerError(f"{stream.label} is a binary workbook, which Stoker does not read. Save it as XLSX.")
        _refuse_formulas_without_values(package, stream.label)
        with as_damage(stream.label), warnings.catch_warnings(action="ignore"):  # they are about looks
            workbook = openpyxl.load_workbook(package.fp, read_only=True, data_only=True, keep_links=False)
        labels = {sheet: f"{stream.label}, sheet '{sheet.title}'" for sheet in workbook.worksheets}
        sheets = {sheet: _sheet_rows(sheet, stream, label) for sheet, label in labels.items()}
        starts = {sheet: list(islice(rows, _COVER_ROWS + 1)) for sheet, rows in sheets.items()}
        tables = [sheet for sheet, start in starts.items() if not _is_cover(start, is_known)]
        for sheet, rows in sheets.items():
            if not (sample := starts[sheet] + list(islice(rows, SAMPLE_ROWS))):
                continue
            if tables and sheet not in tables:
                log.info("%s: passed over its %s beside the tables.", labels[sheet], plural(len(sample), "short line"))
                continue
            # A sheet stores no empty cells at the end of a row.
            width = max(len(cells) for _, cells in sample)
            padded = ((number, cells + [""] * (width - len(cells))) for number, cells in chain(sample, rows))
            records = records_of(padded, is_known, labels[sheet], "row", ragged=True)
            yield Table(f"{stream.name}/{sheet.title}", labels[sheet], "row", records, all_strings=True)


def _is_cover(start: list[Row], is_known: IsKnown) -> bool:
    """A few short lines with no header, such as a title and the date of an export."""
    lines = [cell.strip() for _, cells in start for cell in cells if cell.strip()]
    is_short = all(len(line.encode()) <= _COVER_LINE and not is_known(line) for line in lines)
    return len(lines) == len(start) <= _COVER_ROWS and is_short


def _refuse_formulas_without_values(package: zipfile.ZipFile, label: str) -> None:
    """Scripts save them, also for any text that begins with an equals sign, and openpyxl would give an empty cell."""
    for name in (name for name in package.namelist() if name.startswith("xl/worksheets/")):
        with package.open(name) as sheet:
            block = b""
            while more := sheet.read(BLOCK):
                block = block[-(2**16) :] + more  # a cell may lie across two reads
                if b"</f>" in block and (cell := _NO_VALUE.search(block)):
                    raise StokerError(
                        f"{label} has a formula with no saved value, in cell {cell[1].decode()}. "
                        "Open it in a spreadsheet program and save it, or save the table as CSV."
                    )


def _sheet_rows(sheet: Any, stream: Stream, label: str) -> Iterator[Row]:
    sheet.reset_dimensions()  # many writers state them wrongly
    rows = sheet.iter_rows()
    for number in range(1, _SHEET_ROWS + 2):
        with as_damage(label), warnings.catch_warnings(action="ignore"):
            if (row := next(rows, None)) is None:
                return
            cells = [_shown(cell) for cell in row]
        size = sum(map(len, cells))
        check_size(size, label, "row", number)
        stream.expansion.count(stream.layer + 2, size + 8 * len(cells))  # many cells may share one long string
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield number, cells
    raise Damaged(label, f"it has more than {_SHEET_ROWS:,} rows")


def _shown(cell: Any) -> str:
    """A cell much as a spreadsheet shows it, but with dates in ISO's form and no rounding for display."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), value).replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if not isinstance(value, int | float):
        return str(value)
    if cell.number_format.endswith("0%"):
        return f"{100 * value:.15g}%"
    digits = str(value) if isinstance(value, int) else f"{value:.15g}"
    return digits if cell.number_format.strip("0") else digits.zfill(len(cell.number_format))  # as in postcodes
