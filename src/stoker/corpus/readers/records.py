"""From a table of records, in any format, to documents and examples, or to rows for a task or a set of prompts."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from itertools import chain, islice
from typing import Any

from stoker.corpus.decoding import NotText, empty
from stoker.corpus.project import left_out
from stoker.corpus.readers.columnar import arrow_tables, parquet_tables
from stoker.corpus.readers.html import check_page, main_text
from stoker.corpus.readers.json_tables import HELD_OUT, InvalidLine, invalid, json_tables, parse_lines
from stoker.corpus.readers.raw import BATCH, Document, Dropped, IsKnown, Item, Numbered, Raw, Table, check_size
from stoker.corpus.readers.recognition import format_of
from stoker.corpus.readers.spreadsheets import csv_tables, workbook_tables
from stoker.corpus.sources import SourceFile, shown
from stoker.corpus.unpacking import Stream, streams
from stoker.errors import StokerError
from stoker.messages import log
from stoker.records import BadRecord, Reading, Row, Schema, documents, examples, names, schema
from stoker.records.usage import Usage
from stoker.records.values import as_text, count_words, strings, well_formed

_SAMPLE = 500  # records, or fewer if they fill a batch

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


def _values(table: Table) -> Iterator[Numbered]:
    if table.lines is None:
        return table.records
    return chain.from_iterable(parse_lines(lines, first) for first, lines in table.lines)


def _first_values(table: Table) -> list[Numbered]:
    """The table can then be read from its start again."""
    if table.lines is not None:
        first, lines = next((block for block in table.lines if not block[1].isspace()), (1, ""))
        table.lines = chain([(first, lines)], table.lines)
        return list(islice(parse_lines(lines, first), _SAMPLE))
    values, size = [], 0
    for numbered in islice(table.records, _SAMPLE):
        values.append(numbered)
        if (size := size + sum(map(len, strings(numbered[1])))) > BATCH:
            break
    table.records = chain(values, table.records)
    return values


class _Sampled:
    """Some values of a table, and what they show about its fields."""

    def __init__(self, table: Table, values: list[Numbered], reading: Reading) -> None:
        self.table, self.values = table, values
        found = ((self.where(number), schema.as_fields(value)) for number, value in values)
        self.sample = [(where, record) for where, record in found if record is not None]
        self.schema = schema.infer(self.sample, reading, table.all_strings, columnar=table.unit == "row")
        self.is_one_object = table.unit == "record" and len(values) == 1

    def where(self, number: int) -> str:
        return f"{self.table.label}, {self.table.unit} {number}"

    def refuse_media(self, reading: Reading) -> None:
        for name in self.table.media:
            if names.key_of(name) not in reading.ignored_keys:
                raise examples.media_error(self.table.label, name)


def scan_table(table: Table, reading: Reading) -> Iterator[Raw]:
    """The serial half: it learns the fields from the first records, and passes the records on in batches."""
    sampled = _Sampled(table, _first_values(table), reading)
    if not sampled.values:
        raise empty(table.label)
    if table.is_aside and (reading.text_fields or not any(sampled.schema.content.values())):
        _pass_over(table)
        return
    found = schema.for_training(sampled.schema, sampled.sample, reading)
    if found.has_examples:
        sampled.refuse_media(reading)
    else:
        _require_text(sampled, reading)
        table.unwanted |= _never_text(sampled, reading)
    meta: dict[str, Any] = {"name": table.name, "label": table.label, "unit": table.unit}
    meta |= {"schema": asdict(found), "reading": asdict(reading)}
    if table.lines is not None:
        yield from (Raw("jsonl", lines, meta | {"line": first}) for first, lines in table.lines)
        return
    batch, size = list[str](), 0
    for number, record in table.records:
        if table.unwanted and isinstance(record, dict):
            record = {name: value for name, value in record.items() if name not in table.unwanted}
        batch.append(json.dumps([number, record], ensure_ascii=False))
        check_size(len(batch[-1]), table.label, table.unit, number)
        if (size := size + len(batch[-1])) >= BATCH:
            yield Raw("rows", well_formed(f"[{','.join(batch)}]"), meta)
            batch, size = [], 0
    if batch:
        yield Raw("rows", well_formed(f"[{','.join(batch)}]"), meta)


def _pass_over(aside: Table) -> None:
    fields = [name for _, record in aside.records for name in record]
    log.info("%s: passed over %s beside the records.", aside.label, ", ".join(f"'{name[:60]}'" for name in fields[:12]))


def _require_text(sampled: _Sampled, reading: Reading) -> None:
    """Records with no text at all are someone's settings or measurements, which a folder may well hold."""
    for number, value in sampled.values:
        if isinstance(value, InvalidLine):
            raise StokerError(invalid(sampled.table.label, number, value.problem))
    if all(isinstance(value, str | None) for _, value in sampled.values):
        return
    if not sampled.sample:
        number, value = next(each for each in sampled.values if not isinstance(each[1], str | None))
        problem = _not_a_record(sampled.where(number), value)
        has_prose = any(count_words(text) >= 4 for _, value in sampled.values for text in strings(value))
        raise StokerError(problem) if has_prose else NotText(problem, "no text field")
    fields = list(dict.fromkeys(name for _, record in sampled.sample for name in record))
    has_text = any(sampled.schema.content.values())
    missing = [wanted for wanted in reading.text_fields if not documents.named_field(fields, wanted)]
    if missing or not (has_text or reading.text_fields):
        lacks = f"has no field '{missing[0]}'" if missing else "has no obvious text field"
        listed = well_formed(", ".join(name[:60] for name in fields[:40])) or "none"
        problem = f"{sampled.sample[0][0]}, {lacks}. Its fields are: {listed}. Choose one with --text-field."
        raise StokerError(problem) if has_text and not sampled.is_one_object else NotText(problem, "no text field")
    if not reading.text_fields and not sampled.is_one_object:
        schema.refuse_unclear_text(sampled.schema, sampled.sample, reading)


def _never_text(sampled: _Sampled, reading: Reading) -> set[str]:
    """The columns that need not be read. A record's `id` is needed, and so is a field that may yet hold a sentence."""
    fields = {name for _, record in sampled.sample for name in record if names.key_of(name) != "id"}
    if reading.text_fields:
        return fields - {documents.named_field(list(fields), wanted) for wanted in reading.text_fields}
    passed = {name for name in fields if not sampled.schema.content.get(name) and not reading.knows(name)}
    return {name for name in passed if names.is_label(name) or names.is_metadata(name)}


def _not_a_record(where: str, value: Any) -> str:
    return f"{where}, holds a JSON {type(value).__name__} where its text should be. Make it a string."


def extract_records(raw: Raw, usage: Usage) -> Iterator[Item]:
    """The half that can run anywhere."""
    name, label, unit, found = raw.meta["name"], raw.meta["label"], raw.meta["unit"], Schema(**raw.meta["schema"])
    asked = raw.meta["reading"]
    reading = Reading(tuple(asked["roles"]), tuple(asked["ignored"]), asked["format"], asked["for_model"])
    plain, id_field = None, None
    for number, value in parse_lines(raw.payload, raw.meta["line"]) if raw.kind == "jsonl" else json.loads(raw.payload):
        if plain and isinstance(value, dict) and (text := plain.text(value)) is not None:
            yield Document(_own_id(value.get(id_field)) or f"{name}:{number}", text)
            continue
        where = f"{label}, {unit} {number}"
        try:
            if isinstance(value, InvalidLine):
                problem = invalid(label, number, value.problem)
                raise StokerError(problem) if value.is_cut else BadRecord(problem)
            if isinstance(value, str | None):
                yield Document(f"{name}:{number}", as_text(value))
                continue
            if (record := schema.as_fields(value)) is None:
                raise BadRecord(_not_a_record(where, value))
            row = Row(record, where, found, reading)
            item = _document(row, f"{name}:{number}") if documents.is_document(row) else examples.as_example(row)
        except BadRecord as error:
            if not found.has_examples:
                raise StokerError(str(error)) from None
            text = value.text if isinstance(value, InvalidLine) else as_text(value)
            yield Dropped(where, error.reason, text, str(error))
        else:
            usage.add(row)
            if isinstance(item, Document) and record is value:
                plain, id_field = documents.PlainText(row), row.name("id")
            yield item


def _own_id(value: Any) -> str:
    return well_formed(str(value)) if isinstance(value, str | int | float) else ""


def _document(row: Row, place: str) -> Document | Dropped:
    identity = _own_id(row.fields.get("id")) or place

    def page_text(markup: str) -> str:
        check_page(len(markup), markup.count("<"), f"The record {identity}")
        return main_text(markup)

    is_kept = documents.says_to_keep(row)
    text = documents.take_document(row, page_text)
    return Document(identity, text) if is_kept else Dropped(identity, examples.LABELLED_BAD, text)


def valid_values(table: Table) -> Iterator[Numbered]:
    for number, value in _values(table):
        if isinstance(value, InvalidLine):
            raise StokerError(invalid(table.label, number, value.problem))
        yield number, value


def table_strings(table: Table) -> Iterator[str]:
    """All the strings of each record, whatever its fields are, as lines of one text."""
    return (well_formed("\n".join(strings(value))) for _, value in valid_values(table))


def read_rows(
    files: Sequence[SourceFile], reading: Reading, otherwise: Callable[[SourceFile], None] | None = None
) -> Iterator[Row]:
    """For tasks and prompts, which are held in memory, so each table's fields are judged by all its records.

    Files that are not records are passed over, or given to `otherwise`.
    """
    for file in files:
        had_tables = False
        for stream in streams(file):
            if left_out(stream) or not stream.head:
                continue
            try:
                for table in open_tables(stream, reading.knows) or ():
                    for row in _rows(table, reading):
                        had_tables = True
                        yield row
            except NotText:
                if file.named and not stream.is_member:
                    raise
        if not had_tables and otherwise and not file.left_out:
            otherwise(file)
        elif not had_tables and file.named:
            raise StokerError(f"{shown(file.path)} has no records. Give a JSON Lines, JSON, CSV or Parquet file.")


def _rows(table: Table, reading: Reading) -> Iterator[Row]:
    if table.is_aside:
        _pass_over(table)
        return iter(())
    sampled = _Sampled(table, list(valid_values(table)), reading)
    sampled.refuse_media(reading)
    for number, value in sampled.values:
        if not isinstance(value, dict) and schema.as_fields(value) is None:
            raise StokerError(f"{sampled.where(number)}, is not an object with named fields.")
    return (Row(record, where, sampled.schema, reading) for where, record in sampled.sample)
