"""Parquet, a few rows and only the needed columns at a time."""

from collections.abc import Iterator
from typing import Any

from stoker.corpus.readers.raw import BATCH, Raw, Wanted, check_size
from stoker.corpus.readers.records import USUAL_FIELDS, Numbered, batches, choose_field, folded, sample_of
from stoker.corpus.unpacking import BLOCK, Damaged, Stream, as_damage

_ROWS = 16  # few, since the file states only the average size of a row


def scan_parquet(stream: Stream, wanted: Wanted) -> Iterator[Raw]:
    import pyarrow.parquet

    with stream.seekable() as file:
        with as_damage(stream.label):
            table = pyarrow.parquet.ParquetFile(
                file, buffer_size=BLOCK, pre_buffer=False, page_checksum_verification=True
            )
            types = {field.name: str(field.type) for field in table.schema_arrow}
        telling = [folded(wanted.field)] if wanted.field else USUAL_FIELDS
        # Pictures and sound are never read. Some writers store text as bytes too.
        columns = [name for name, kind in types.items() if "binary" not in kind or folded(name) in telling]
        chosen = choose_field(sample_of(_records(table, columns, stream)), wanted, stream.label, "row", insist=True)
        if chosen.field and not chosen.every_field:
            columns = [name for name in columns if name == chosen.field or folded(name) == "id"]
        yield from batches(_records(table, columns, stream), chosen, stream, "row")


def _records(table: Any, columns: list[str], stream: Stream) -> Iterator[Numbered]:
    number = 0
    try:
        with as_damage(stream.label):
            for index in range(table.num_row_groups):
                rows = _rows_at_once(table.metadata.row_group(index), columns, stream, number + 1)
                for batch in table.iter_batches(rows, [index], columns, use_threads=False):
                    stream.expansion.count(stream.layer + 1, batch.get_total_buffer_size())
                    for record in batch.to_pylist():
                        record = {name: _plain(value) for name, value in record.items()}
                        number += 1
                        yield number, record
    except Damaged as error:
        raise error.after(stream.label, "row", number) from None


def _rows_at_once(group: Any, columns: list[str], stream: Stream, first_row: int) -> int:
    """Check a row group's stated sizes before any of it is expanded."""
    roots = tuple(f"{name}." for name in columns)
    chunks = [c for c in map(group.column, range(group.num_columns)) if f"{c.path_in_schema}.".startswith(roots)]
    stream.expansion.check(sum(chunk.total_uncompressed_size for chunk in chunks))
    rows = _ROWS
    for chunk in chunks:
        average = chunk.total_uncompressed_size // max(group.num_rows, 1)
        check_size(average // 4, stream.label, "row", first_row)  # a character has at most 4 bytes
        rows = min(rows, BATCH // (average + 1))
        dictionary = chunk.data_page_offset - (chunk.dictionary_page_offset or chunk.data_page_offset)
        if 2 * dictionary > chunk.total_compressed_size:  # every row may repeat one text that fills it
            rows = min(rows, 64 * BATCH // (chunk.total_uncompressed_size + 1))
    return max(rows, 1)


def _plain(value: Any) -> Any:
    """As JSON would hold it: dates, decimals and UUIDs become strings."""
    if isinstance(value, bytes):
        return value.decode()
    return value if isinstance(value, str | int | float | list | dict | None) else str(value)
