"""JSON Lines. Scanning parses only enough lines to choose the text field."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from stoker.corpus.decoding import empty, read_text
from stoker.corpus.readers.raw import Document, Raw, Wanted
from stoker.corpus.readers.records import Numbered, choose_field, document, sample_of
from stoker.corpus.readers.text import whole_lines
from stoker.corpus.unpacking import Stream
from stoker.errors import StokerError

DECODER = json.JSONDecoder(strict=False)  # people leave tabs in strings


def scan_json_lines(stream: Stream, wanted: Wanted) -> Iterator[Raw]:
    return line_blocks(read_text(stream), stream, wanted, insist=True)


def line_blocks(blocks: Iterable[str], stream: Stream, wanted: Wanted, insist: bool) -> Iterator[Raw]:
    chosen = None
    for line, lines in whole_lines(blocks, stream.label):
        if lines.isspace():
            continue
        if chosen is None:
            chosen = choose_field(sample_of(_records(lines, stream.label, line)), wanted, stream.label, "line", insist)
        yield Raw("jsonl", lines, {"name": stream.name, "label": stream.label, "line": line, **chosen._asdict()})
    if chosen is None:
        raise empty(stream.label)


def extract_json_lines(raw: Raw) -> Iterator[Document]:
    name, label, wanted = raw.meta["name"], raw.meta["label"], Wanted(raw.meta["field"], raw.meta["every_field"])
    for number, record in _records(raw.payload, label, raw.meta["line"]):
        yield document(record, wanted, name, label, "line", number)


def invalid(label: str, line: int, problem: object) -> str:
    return f"{label}, line {line}, is not valid JSON: {problem}. Repair or remove the record."


def _records(lines: str, label: str, first: int) -> Iterator[Numbered]:
    for number, line in enumerate(lines.split("\n"), first):
        if line and not line.isspace() and line != "\x1a":  # DOS ends a file with Ctrl-Z
            yield number, _parse(line, label, number)


def _parse(line: str, label: str, number: int) -> Any:
    try:
        return DECODER.decode(line)
    except json.JSONDecodeError as error:
        raise StokerError(invalid(label, number, f"{error.msg.removesuffix(' at')} at column {error.colno}")) from None
    except (RecursionError, ValueError) as error:
        raise StokerError(invalid(label, number, error)) from None
