"""JSON Lines, a list of records, an object that wraps such lists, or a single record.

A file that is no longer than one record may be is parsed at once. A longer one is streamed by ijson. The lines of JSON
Lines are parsed apart from the reading of their file, so that workers can share them.
"""

import json
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import chain, islice
from typing import Any, NamedTuple

from stoker.corpus.decoding import NotText, read_text
from stoker.corpus.readers import raw
from stoker.corpus.readers.raw import IsKnown, Table
from stoker.corpus.readers.text import whole_lines
from stoker.corpus.unpacking import Stream
from stoker.errors import StokerError
from stoker.messages import log

_VISIBLE = re.compile(r"[^ \t\n\x1a]")
_TWO_LINES = re.compile(r"\s*+[{\[](?=[^\n]*+\n\s*+[{\[])[^\n]*[}\]][ \t]*\n")
_LAID_OUT = re.compile(r"\s*(\[|\{[ \t]*\n)")  # under a JSON Lines name, this is plain JSON

_CHAT_NAMES = re.compile(r"messages|conversations?|chat|dialog(ue)?", re.IGNORECASE)
_TEXT_LISTS = re.compile(r"data|texts?|documents?|content|body|train|test|prompts", re.IGNORECASE)
HELD_OUT = re.compile(r"(test|val|valid|validation|dev|eval)([\W_]?(set|data))?", re.IGNORECASE)
_DESCRIPTIVE = re.compile(r"title|description|summary|notes?|comments?|source", re.IGNORECASE)
_CREDITS = re.compile(r"licen[cs]|copyright|citation|meta|info|canary|author", re.IGNORECASE)
_LONGEST_TOKEN = 8  # a literal or an escape that is cut off fails this near to the end
_PIECE = 2**16  # characters that ijson parses at once
_PROSE = 40  # characters in a string with spaces

# Python writes these, and ijson refuses them: a field that is not a number, and half of a surrogate pair.
_NOT_A_NUMBER = re.compile(r'":(?<=[^\\\s\[:,]":)\s*(NaN|-?Infinity)')
_CONTROL = re.compile(rb"[\0-\x1f]")
_SURROGATE_START = re.compile(r"\\u[dD]")
_SURROGATES = re.compile(r"(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..", re.IGNORECASE)

DECODER = json.JSONDecoder(strict=False)  # people leave tabs in strings


def json_tables(stream: Stream, is_known: IsKnown) -> Iterator[Table]:
    rest = read_text(stream)
    start = next(rest, "")
    blocks = [start]
    if stream.suffix == ".json" or _LAID_OUT.match(start):
        size = len(start)
        while size <= raw.MAX_RECORD and (block := next(rest, "")):
            blocks.append(block)
            size += len(block)
        start = "".join(blocks)
        if not _TWO_LINES.match(start):
            if len(start) <= raw.MAX_RECORD:
                yield from _parsed_tables(start, stream, is_known)
            else:
                yield from _streamed_tables(start, chain(blocks, rest), stream, is_known)
            return
    yield Table(stream.name, stream.label, "line", iter(()), whole_lines(chain(blocks, rest), stream.label))


def _table(stream: Stream, records: Iterable[Any], part: str = "") -> Table:
    if not part:
        return Table(stream.name, stream.label, "record", enumerate(records, 1))
    return Table(f"{stream.name}/{part}", f"{stream.label}, '{part}'", "record", enumerate(records, 1))


def parse_values(text: str, label: str, is_known: IsKnown) -> list[Any]:
    """A file may hold several, one after another. Invalid JSON that shows no record is somebody's settings."""
    values, at = [], 0
    try:
        while visible := _VISIBLE.search(text, at):
            value, at = DECODER.raw_decode(text, visible.start())
            values.append(value)
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        message = f"{label}, line {error.lineno}, is not valid JSON: {problem}. Repair or remove the record."
        is_cut = problem.startswith("Unterminated") or error.pos > len(text) - _LONGEST_TOKEN
        names = set(re.findall(r'"(\w+)"\s*:', text[: raw.BATCH]))
        has_records = re.match(r'\s*\[\s*["{]', text) or any(map(is_known, names))
        if (is_cut or has_records) and not text.startswith(("//", "/*"), error.pos):
            raise StokerError(message) from None
        raise NotText(message, "no text field") from None
    except (RecursionError, ValueError) as error:
        line = text.count("\n", 0, at) + 1
        raise StokerError(f"{label}, line {line}, is not valid JSON: {error}. Repair or remove the record.") from None
    return values


def _parsed_tables(text: str, stream: Stream, is_known: IsKnown) -> Iterator[Table]:
    values = parse_values(text, stream.label, is_known)
    if len(values) != 1 or not isinstance(values[0], dict):
        spread = (value if isinstance(value, list) and not _is_chat(value) else [value] for value in values)
        yield _table(stream, chain.from_iterable(spread))
        return
    fields = values[0]
    if rows := _rows_of(fields, is_known):
        yield _table(stream, rows)
        return
    lists = {name: value for name, value in fields.items() if isinstance(value, list) and _holds_records(name, value)}
    beside = {name: value for name, value in fields.items() if name not in lists}
    firsts = [records[0] for records in lists.values()]
    is_settings = len(lists) > 1 and all(isinstance(first, dict) and not any(map(is_known, first)) for first in firsts)
    if not lists or is_settings or _own_content(beside, list(lists), is_known):
        yield _table(stream, [fields])
        return
    _refuse_splits(list(lists), stream.label)
    for name, records in lists.items():
        yield _table(stream, records, name if len(lists) > 1 else "")
    yield from _asides(beside, stream)


def _is_chat(values: list[Any]) -> bool:
    turns = (isinstance(value, dict) and str(value.get("role", value.get("from"))).lower() for value in values[:2])
    return any(role in ("user", "human", "assistant", "gpt") for role in turns)


def _rows_of(fields: dict[str, Any], is_known: IsKnown) -> list[dict[str, Any]]:
    """The records of a table that is saved by column or by id, as pandas and others do. Empty for any other object."""
    values = list(fields.values())
    if {"columns", "data"} <= fields.keys() <= {"columns", "data", "index"}:
        names, rows = fields["columns"], fields["data"]
        if all(isinstance(each, list) for each in (names, rows)) and all(isinstance(row, list) for row in rows):
            is_whole = all(len(row) == len(names) for row in rows)
            return [dict(zip(map(str, names), row, strict=True)) for row in rows] if is_whole else []
    if values and all(isinstance(value, dict) for value in values):
        if not any(map(is_known, fields)):
            is_table = len(values) > 1 and all(any(map(is_known, value)) for value in values)
            return [{"id": name} | record for name, record in fields.items()] if is_table else []
        if all(value.keys() == values[0].keys() for value in values) and all(map(str.isdigit, values[0])):
            return [{name: column[row] for name, column in fields.items()} for row in values[0]]
    is_columns = len(values) > 1 and all(isinstance(value, list) and len(value) == len(values[0]) for value in values)
    if is_columns and any(is_known(name) and value and isinstance(value[0], str) for name, value in fields.items()):
        return [dict(zip(fields, row, strict=True)) for row in zip(*values, strict=True)]
    return []


def _holds_records(name: str, values: list[Any]) -> bool:
    """Strings count only under a telling name, since settings have lists of them too."""
    first = values[0] if values else None
    if isinstance(first, dict):
        is_flat = not any(isinstance(value, list) for value in first.values())
        return not _is_chat(values) and not (is_flat and _CHAT_NAMES.fullmatch(name))
    if isinstance(first, list):
        return _is_chat(first)
    return isinstance(first, str) and bool(_TEXT_LISTS.fullmatch(name))


def _own_content(beside: dict[str, Any], lists: list[str], is_known: IsKnown) -> list[str]:
    """The fields that make an object a record. A title belongs with "chapters", and only describes "data"."""
    has_parts = any(is_known(name) and not _CHAT_NAMES.fullmatch(name) for name in lists)
    return [
        name
        for name, value in beside.items()
        if isinstance(value, str | list | dict) and value
        if (is_known(name) or _is_chat(value if isinstance(value, list) else []))
        if has_parts or not _DESCRIPTIVE.fullmatch(name)
    ]


def _refuse_splits(lists: list[str], label: str) -> None:
    if len(lists) > 1 and any(map(HELD_OUT.fullmatch, lists)):
        raise StokerError(f"{label} holds several lists: {', '.join(lists)}. Save each as a file, and name the one.")


def _asides(beside: dict[str, Any], stream: Stream) -> Iterator[Table]:
    """Prose beside the wrapped lists is a record of its own. The other fields there are named."""
    prose = {name: value for name, value in beside.items() if _has_prose(value) and not _CREDITS.search(name)}
    if others := [name[:60] for name in beside if name not in prose]:
        log.info("%s: passed over %s, beside the records.", stream.label, ", ".join(others[:20]))
    if prose:
        table = _table(stream, [prose], ", ".join(prose)[:60])
        table.is_aside = True
        yield table


def _has_prose(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_prose, value.values() if isinstance(value, dict) else value))
    return (
        isinstance(value, str) and len(value.encode(errors="replace")) >= _PROSE and not re.fullmatch("[!-~]*", value)
    )


class _Events:
    """ijson's events for a text, and the values that they spell."""

    def __init__(self, blocks: Iterator[str], label: str) -> None:
        import ijson

        self._blocks, self._label, self._held = blocks, label, ""
        self._in_string = False  # at the end of what has been passed on
        self._events = ijson.basic_parse(self, multiple_values=True)
        self._errors = (ijson.JSONError, RecursionError, ValueError)
        self._number, self._size = 1, 0  # of the record that is being read

    def read(self, size: int) -> bytes:
        """For ijson. A block ends before a comma, so that no number or escape is cut."""
        if not size:
            return b""
        text, self._held = self._held, ""
        for block in self._blocks:
            raw.check_size(self._size, self._label, "record", self._number)
            self._size += len(block)
            cut = block.rfind(",")
            if cut > 0:
                text, self._held = text + block[:cut], block[cut:]
                break
            text += block
        text = _NOT_A_NUMBER.sub('":null', text)
        if _SURROGATE_START.search(text):
            text = _SURROGATES.sub(lambda escape: escape[1] or "\ufffd", text)
        return self._with_controls_escaped(text.rstrip("\x1a").encode())

    def _with_controls_escaped(self, data: bytes) -> bytes:
        """People leave tabs and line feeds in strings, and ijson has no option to accept them."""
        pieces = data.replace(b"\\\\", b"\xfe").replace(b'\\"', b"\xff").split(b'"')  # UTF-8 has neither byte
        strings = slice(0 if self._in_string else 1, None, 2)
        self._in_string ^= len(pieces) % 2 == 0
        if not _CONTROL.search(b"".join(pieces[strings])):
            return data
        pieces[strings] = [_CONTROL.sub(lambda found: b"\\u%04x" % found[0][0], each) for each in pieces[strings]]
        return b'"'.join(pieces).replace(b"\xfe", b"\\\\").replace(b"\xff", b'\\"')

    def until(self, closing: str) -> Iterator[tuple[str, Any]]:
        """The first event of each member of the list or object that is open."""
        try:
            for event in self._events:
                if event[0] == closing:
                    return
                yield event
        except self._errors as error:
            raise self._invalid(error) from None

    def record(self, event: tuple[str, Any]) -> Any:
        try:
            value = self._value(*event)
        except self._errors as error:
            raise self._invalid(error) from None
        self._number, self._size = self._number + 1, 0
        return value

    def _value(self, kind: str, value: Any) -> Any:
        if kind == "start_map":
            value = {}
            while (key := next(self._events))[0] != "end_map":
                value[key[1]] = self._value(*next(self._events))
        elif kind == "start_array":
            value = []
            while (item := next(self._events))[0] != "end_array":
                value.append(self._value(*item))
        return float(value) if type(value) is Decimal else value

    def _invalid(self, error: Exception) -> StokerError:
        problem = str(error).partition("\n")[0].rstrip(".")
        return StokerError(  # ijson parses a block ahead
            f"{self._label}, at or soon after record {self._number}, is not valid JSON: {problem}. "
            "Repair or remove the record."
        )


def _streamed_tables(start: str, blocks: Iterator[str], stream: Stream, is_known: IsKnown) -> Iterator[Table]:
    """`blocks` are all of the text, and `start` is as much as one record may be."""
    pieces = (block[at : at + _PIECE] for block in blocks for at in range(0, len(block), _PIECE))
    events = _Events(pieces, stream.label)
    if not start.lstrip().startswith("{") or re.search(r"\n\}\s*\n\{", start):  # not one object
        members = (events.until("end_array") if event[0] == "start_array" else [event] for event in events.until(""))
        yield _table(stream, map(events.record, chain.from_iterable(members)))
        return

    lists, beside, size = list[str](), dict[str, Any](), 0
    next(events.until(""))
    for _, name in events.until("end_map"):
        event = next(events.until(""))
        if event[0] != "start_array":
            beside[name] = events.record(event)
        elif first := list(map(events.record, islice(events.until("end_array"), 1))):
            records = chain(first, map(events.record, events.until("end_array")))
            if _holds_records(name, first):
                lists.append(name)
                _refuse_splits(lists, stream.label)
                yield _table(stream, records, name if len(lists) > 1 else "")
                for _ in records:  # the caller may have left some
                    pass
                continue
            beside[name] = []
            for item in records:
                beside[name].append(item)
                size += len(repr(item))
                raw.check_size(size, stream.label, "record", 1)
        size += len(name) + (0 if event[0] == "start_array" else len(repr(beside[name])))
        raw.check_size(size, stream.label, "record", 1)
    if own := _own_content(beside, lists, is_known):
        raise StokerError(
            f"{stream.label} is one record, with the field '{own[0]}' beside its lists, and is over the limit of "
            f"{raw.MAX_RECORD:,} characters. Split it, or save the list as a file of its own."
        )
    if next(events.until(""), None):
        raise StokerError(f"{stream.label} goes on after its first object. Save each as a file.")
    yield from _asides(beside, stream)


class InvalidLine(NamedTuple):
    problem: str
    text: str
    is_cut: bool  # it ends the file with no line feed, as in a file that is cut off


def invalid(label: str, line: int, problem: object) -> str:
    return f"{label}, line {line}, is not valid JSON: {problem}. Repair or remove the record."


def parse_lines(lines: str, first: int) -> Iterator[tuple[int, Any]]:
    """Each line's number with its value, or with an `InvalidLine`."""
    each = lines.split("\n")
    for number, line in enumerate(each, first):
        if not line or line.isspace() or line == "\x1a":  # DOS ends a file with Ctrl-Z
            continue
        try:
            value = DECODER.decode(line)
        except json.JSONDecodeError as error:
            problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            value = InvalidLine(problem, line, is_cut=number - first == len(each) - 1)
        except (RecursionError, ValueError) as error:
            value = InvalidLine(str(error), line, is_cut=False)
        yield number, value
