"""What passes between the two halves of reading."""

from typing import Any, NamedTuple

from stoker.corpus.decoding import NotText
from stoker.errors import StokerError
from stoker.records import Example

MAX_RECORD = 2**24  # characters in one JSON value, row or WARC text; a text file has no limit
BATCH = 2**20  # characters of records in one Raw


class Raw(NamedTuple):
    """A stretch of a file, decoded but not parsed. It can be stored, or sent to another machine.

    | kind    | payload                          | meta                                     |
    |---------|----------------------------------|------------------------------------------|
    | text    | a document, or a piece           | id, piece                                |
    | html    | a page                           | id                                       |
    | jsonl   | whole lines                      | name, label, unit, schema, reading, line |
    | rows    | JSON: a list of [number, record] | name, label, unit, schema, reading       |
    | skipped | nothing                          | id, reason, message                      |
    """

    kind: str
    payload: str
    meta: dict[str, Any]


class Document(NamedTuple):
    id: str
    text: str
    piece: int | None = None  # 0, 1, ... for the parts of a large text, which share an id


class Dropped(NamedTuple):
    """A record that is not to be learnt."""

    id: str
    reason: str
    text: str
    problem: str = ""  # what is wrong with a bad example; a document that is labelled so has none


Item = Document | Example | Dropped


def skipped(name: str, why: NotText) -> Raw:
    return Raw("skipped", "", {"id": name, "reason": why.reason, "message": str(why)})


def check_size(size: int, label: str, unit: str, number: int) -> None:
    if size > MAX_RECORD:
        raise StokerError(
            f"{label}, {unit} {number}, is over the limit of {MAX_RECORD:,} characters. "
            "Split the record, or save its text as a text file."
        )
