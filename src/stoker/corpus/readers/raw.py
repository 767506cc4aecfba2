"""What readers give: tables of records, the stretches between the two halves of reading, and documents."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stoker.corpus.decoding import NotText
from stoker.errors import StokerError
from stoker.records import Example

MAX_RECORD = 2**24  # characters in one JSON value, row or WARC text; a text file has no limit
BATCH = 2**20  # characters of records in one Raw

Numbered = tuple[int, Any]  # a JSON value, after its line or its place in the file
IsKnown = Callable[[str], bool]  # whether Stoker or the user gives a field's name a meaning


@dataclass
class Table:
    """Records that are read once, and before the next table of the same file is asked for."""

    name: str  # for ids: the stream's name, and the sheet of a workbook
    label: str  # for messages
    unit: str  # what the records' numbers count: "line", "row" or "record"
    records: Iterator[Numbered]
    # JSON Lines is left for workers to parse: blocks of whole lines, each with its first line's number.
    lines: Iterator[tuple[int, str]] | None = None
    all_strings: bool = False  # the format has no types, so a number is a string too
    media: tuple[str, ...] = ()  # columns of pictures or sound, which are never read
    unwanted: set[str] = field(default_factory=set)  # filled by the caller; columnar formats then skip these columns
    is_aside: bool = False  # one record of the prose that stands beside a wrapped list, such as its description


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
