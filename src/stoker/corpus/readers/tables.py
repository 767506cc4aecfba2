"""The one door to every format of records."""

import re
from collections.abc import Iterator

from stoker.corpus.decoding import NotText
from stoker.corpus.readers.columnar import arrow_tables, parquet_tables
from stoker.corpus.readers.json_tables import HELD_OUT, json_tables
from stoker.corpus.readers.recognition import format_of
from stoker.corpus.readers.spreadsheets import csv_tables, workbook_tables
from stoker.corpus.readers.table import IsKnown, Table
from stoker.corpus.unpacking import Stream
from stoker.errors import StokerError

__all__ = ["Table", "open_tables"]

# What `datasets` saves beside its tables.
_DESCRIPTIONS = re.compile(r"dataset_(infos?|dict)\.json")
_CACHES = re.compile(r"cache-[0-9a-f]{16}\w*\.arrow")


def open_tables(stream: Stream, is_known: IsKnown, ragged: bool = False) -> Iterator[Table] | None:
    """None if the stream is not in a format of records.

    `is_known` helps to find a header, and to tell a record from an object that wraps a list of records.
    With `ragged`, a row that is shorter than its table gives a short record, and not an error.
    """
    _refuse_bookkeeping(stream)
    match format_of(stream):
        case "csv":
            return csv_tables(stream, is_known, ragged)
        case "xlsx":
            return workbook_tables(stream, is_known)
        case "json":
            return json_tables(stream, is_known)
        case "parquet":
            return parquet_tables(stream, is_known)
        case "arrow":
            return arrow_tables(stream, is_known)
    return None


def _refuse_bookkeeping(stream: Stream) -> None:
    name = stream.name.rpartition("/")[2]
    if name == "dataset_dict.json" and not stream.file.named:
        splits = re.findall(r'"([^"]*)"', stream.head.decode(errors="replace").partition("[")[2])
        if len(splits) > 1 and any(map(HELD_OUT.fullmatch, splits)):  # the model would learn its own test
            folder = stream.label.removesuffix(name)
            raise StokerError(
                f"{folder} is a data set with splits ({', '.join(splits)}). "
                f"Name the folder of each that you want, as in {folder}{splits[0]}, and give a held-out one as --val."
            )
    is_state = name == "state.json" and b'"_data_files"' in stream.head
    is_cache = _CACHES.fullmatch(name) and not stream.file.named
    if is_state or is_cache or _DESCRIPTIONS.fullmatch(name):
        raise NotText(
            f"{stream.label} is part of a saved data set's bookkeeping, not its data. Give the data set's folder.",
            "generated",
        )
