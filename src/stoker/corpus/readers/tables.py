"""The one door to every format of records."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from stoker.corpus.decoding import read_text
from stoker.corpus.readers import delimited, json_file, parquet
from stoker.corpus.readers.raw import Wanted
from stoker.corpus.readers.table import IsKnown, Table
from stoker.corpus.readers.text import whole_lines
from stoker.corpus.unpacking import Stream

__all__ = ["Table", "open_tables"]

_TWO_LINES = re.compile(r"\s*[{\[][^\n]*[}\]][ \t]*\n\s*[{\[]")


def open_tables(stream: Stream, is_known: IsKnown, ragged: bool = False) -> Iterator[Table] | None:
    """None if the stream is not in a format of records."""
    name, label = stream.name, stream.label
    if stream.head.startswith(b"PAR1\x15"):
        return iter([Table(name, label, "row", _parquet(stream))])
    if stream.suffix in (".csv", ".tsv"):
        lines = delimited._lines(stream)
        start = [line for _, line in zip(range(2000), lines, strict=False)]
        layouts = [layout for mark in ",;\t|" if (layout := delimited._layout(start, mark, Wanted()))]
        if not layouts:
            return iter([Table(name, label, "line", iter(()))])
        layout = max(layouts, key=lambda layout: layout.fit)
        records = delimited._records(chain(start[layout.above :], lines), layout, label)
        return iter([Table(name, label, "line", records, all_strings=True)])
    if stream.suffix not in (".json", ".jsonl", ".ndjson", ".jsonlines"):
        return None
    rest = read_text(stream)
    blocks = chain([first := next(rest, "")], rest)
    if _TWO_LINES.match(first) or (stream.suffix != ".json" and not first.lstrip().startswith("[")):
        return iter([Table(name, label, "line", iter(()), whole_lines(blocks, label))])

    class Parser(json_file._Parser):
        def _has_text(self, fields: dict[str, Any]) -> bool:
            return any(map(is_known, fields))

    return iter([Table(name, label, "record", enumerate(Parser(blocks, label, Wanted()).records(), 1))])


def _parquet(stream: Stream) -> Iterator[tuple[int, Any]]:
    import pyarrow.parquet

    with stream.seekable() as file:
        table = pyarrow.parquet.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)
        columns = [field.name for field in table.schema_arrow if "binary" not in str(field.type)]
        yield from parquet._records(table, columns, stream)
