"""Parquet and Arrow, a few rows and only the wanted columns at a time."""

import io
import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

import numpy as np

from stoker.corpus.readers.raw import BATCH, IsKnown, Numbered, Table, check_size
from stoker.corpus.unpacking import BLOCK, Damaged, Stream, as_damage
from stoker.errors import StokerError

_ROWS = 16  # few, since a file states at most the average size of a row
_FRAME_MARKS = (0xFD2FB528, 0x184D2204)  # zstd's and LZ4's


def parquet_tables(stream: Stream, is_known: IsKnown) -> Iterator[Table]:
    import pyarrow.parquet

    with stream.seekable() as source:
        with as_damage(stream.label):
            file = pyarrow.parquet.ParquetFile(
                source, buffer_size=BLOCK, pre_buffer=False, page_checksum_verification=True
            )
        yield _table(stream, file.schema_arrow, partial(_parquet_batches, file, stream), is_known)


def _parquet_batches(file: Any, stream: Stream, columns: list[str], skip: int) -> Iterator[Any]:
    """From the row after the first `skip`. A row group's stated sizes are checked before any of it is expanded."""
    roots, first = tuple(f"{name}." for name in columns), 0
    for index in range(file.num_row_groups):
        group, at = file.metadata.row_group(index), first
        first += group.num_rows
        if first <= skip:
            continue
        chunks = map(group.column, range(group.num_columns))
        wanted = [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(roots)]
        stream.expansion.check(sum(chunk.total_uncompressed_size for chunk in wanted))
        rows = _ROWS
        for chunk in wanted:
            average = chunk.total_uncompressed_size // max(group.num_rows, 1)
            check_size(average // 4, stream.label, "row", at + 1)  # a character has at most 4 bytes
            rows = min(rows, BATCH // (average + 1))
            dictionary = chunk.data_page_offset - (chunk.dictionary_page_offset or chunk.data_page_offset)
            if 2 * dictionary > chunk.total_compressed_size:  # every row may repeat one text that fills it
                rows = min(rows, 64 * BATCH // (chunk.total_uncompressed_size + 1))
        for batch in file.iter_batches(max(rows, 1), [index], columns, use_threads=False):
            stream.expansion.count(stream.layer + 1, batch.get_total_buffer_size())
            yield batch if at >= skip else batch.slice(min(skip - at, batch.num_rows))
            at += batch.num_rows


def arrow_tables(stream: Stream, is_known: IsKnown) -> Iterator[Table]:
    import pyarrow.ipc

    if stream.head.startswith(b"FEA1"):
        raise StokerError(f"{stream.label} is in Feather's first format. Save it as Feather version 2, or as Parquet.")
    with stream.seekable() as source:
        is_file = stream.head.startswith(b"ARROW1")
        open_reader = pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream

        def reader_of(fields: list[int]) -> Any:
            source.seek(0)
            options = pyarrow.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
            return open_reader(_CheckedArrow(source, stream), options=options)

        def batches(columns: list[str], skip: int) -> Iterator[Any]:
            reader = reader_of([schema.names.index(name) for name in columns])
            for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
                batch.validate(full=True)  # the format has no checksums, and a wrong offset would read other memory
                stream.expansion.check(batch.num_rows)
                for start in range(skip, batch.num_rows, _ROWS):
                    yield batch.slice(start, _ROWS).select(columns)
                skip = max(0, skip - batch.num_rows)

        with as_damage(stream.label):
            schema = reader_of([]).schema
        yield _table(stream, schema, batches, is_known)


class _CheckedArrow(io.RawIOBase):
    """pyarrow takes the end of the file for the end of a stream, and expands a buffer to whatever size it states."""

    def __init__(self, source: IO[bytes], stream: Stream) -> None:
        self._source, self._stream = source, stream

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._source.seek(offset, whence)

    def tell(self) -> int:
        return self._source.tell()

    def read(self, size: int = -1) -> bytes:
        self._stream.expansion.check(size)
        data = self._source.read(size)
        if len(data) < size:
            raise Damaged(self._stream.label, "it has no end mark")
        # A compressed buffer is its expanded size in eight bytes, then a frame. No machine would grant 2**44 bytes.
        words = np.frombuffer(data, "<u8", len(data) // 8)
        sizes = words[:-1][np.isin(words[1:].astype(np.uint32), _FRAME_MARKS)]
        self._stream.expansion.check(int(sizes[sizes < 2**44].sum()))
        return data


def _table(stream: Stream, schema: Any, batches: Callable[[list[str], int], Iterator[Any]], is_known: IsKnown) -> Table:
    """`batches(columns, skip)` reads those columns from the row after the first `skip`."""

    def holds_text(field: Any) -> bool:
        """Some writers store text as bytes."""
        if field.type.num_fields or not is_known(field.name):
            return False
        with as_damage(stream.label):
            batch = next(batches([field.name], 0), None)
            values = batch.column(0).drop_null().to_pylist() if batch else []
        return all(value.decode(errors="ignore").encode() == value for value in values)

    media = tuple(field.name for field in schema if _has_bytes(field.type) and not holds_text(field))
    converters = {field.name: convert for field in schema if (convert := _converter(field.type))}
    unwanted: set[str] = set()

    def records() -> Iterator[Numbered]:
        number, ended = 0, False
        try:
            with as_damage(stream.label):
                while not ended:
                    left_out, ended = {*media, *unwanted}, True
                    for batch in batches([name for name in schema.names if name not in left_out], number):
                        rows = batch.to_pylist()
                        # In Arrow, many rows may share one long string.
                        size = sum(len(value) for row in rows for value in row.values() if isinstance(value, str))
                        stream.expansion.count(stream.layer + 2, size + len(rows))
                        for record in rows:
                            for name in converters.keys() & record.keys():
                                record[name] = _converted(converters[name], record[name])
                            number += 1
                            yield number, record
                        if not unwanted <= left_out:
                            ended = False
                            break
        except Damaged as error:
            raise error.after(stream.label, "row", number) from None
        except MemoryError:
            raise Damaged(stream.label, "it states a size that memory cannot hold") from None

    return Table(stream.name, stream.label, "row", records(), media=media, unwanted=unwanted)


def _has_bytes(kind: Any) -> bool:
    if kind.num_fields:
        return any(_has_bytes(kind.field(index).type) for index in range(kind.num_fields))
    return "binary" in str(kind)


def _converted(convert: Callable[[Any], Any] | None, value: Any) -> Any:
    return value if convert is None or value is None else convert(value)


def _converter(kind: Any) -> Callable[[Any], Any] | None:
    """From what pyarrow gives for this type to a JSON value. None if it is one already."""
    from pyarrow import types

    if hasattr(kind, "extension_name"):
        special: dict[str, Callable[[Any], Any]] = {"arrow.json": json.loads, "arrow.uuid": str}
        return special.get(kind.extension_name) or _converter(kind.storage_type)
    if types.is_dictionary(kind):
        return _converter(kind.value_type)
    if types.is_map(kind):
        item = _converter(kind.item_type)
        return lambda pairs: {str(key): _converted(item, value) for key, value in pairs}
    if types.is_struct(kind):
        fields = {field.name: _converter(field.type) for field in kind}
        if any(fields.values()):
            return lambda record: {name: _converted(fields[name], value) for name, value in record.items()}
    elif hasattr(kind, "value_type"):
        if item := _converter(kind.value_type):
            return lambda values: [_converted(item, value) for value in values]
    elif _has_bytes(kind):
        return bytes.decode
    elif types.is_temporal(kind) or types.is_decimal(kind):
        return str
    return None
