"""A .json file: JSON Lines, a list of records, an object that wraps one such list, or a single record."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from stoker.corpus.decoding import NotText, read_text
from stoker.corpus.readers.json_lines import DECODER, invalid, line_blocks
from stoker.corpus.readers.raw import Raw, Wanted, check_size
from stoker.corpus.readers.records import USUAL_FIELDS, batches, choose_field, folded, sample_of
from stoker.corpus.unpacking import Stream
from stoker.errors import StokerError

_LONG_LIST = 2**22  # characters past which a list in an object is taken for the records, and is streamed
_TWO_LINES = re.compile(r"\s*\{[^\n]*\}[ \t]*\n\s*\{")
_VISIBLE = re.compile(r"[^ \t\n\x1a]")
_TEXT_KEY = re.compile(rf'"({"|".join(USUAL_FIELDS)})"\s*:', re.IGNORECASE)
_MARGIN = 16  # a number, a literal or an escape that a block's end cuts fails this near to the end
_TOO_LONG = object()


def scan_json(stream: Stream, wanted: Wanted) -> Iterator[Raw]:
    blocks = read_text(stream)
    start = next(blocks, "")
    if _TWO_LINES.match(start):
        yield from line_blocks(chain([start], blocks), stream, wanted, insist=False)
        return
    records = enumerate(_Parser(chain([start], blocks), stream.label, wanted).records(), 1)
    sample = sample_of(records)
    yield from batches(chain(sample, records), choose_field(sample, wanted, stream.label, "record"), stream, "record")


class _Parser:
    """Walks the outer brackets itself and leaves each record to `json`, so a list may have any length."""

    def __init__(self, blocks: Iterator[str], label: str, wanted: Wanted) -> None:
        self._blocks, self._label, self._wanted = blocks, label, wanted
        self._text, self._at, self._line = "", 0, 1  # the line is that of the text's start
        self._is_data, self._last_size = False, 0

    def records(self) -> Iterator[Any]:
        while opening := self._peek():
            if opening == "[":
                yield from self._list()
            elif opening == "{":
                yield from self._object()
            else:
                yield self._value()

    def _list(self) -> Iterator[Any]:
        for _ in self._items("]"):
            yield self._value()
            self._is_data = True

    def _object(self) -> Iterator[Any]:
        fields, streamed = dict[str, Any](), list[str]()
        size = 0
        for _ in self._items("}"):
            if self._peek() != '"':
                raise self._error("Expecting a name in double quotes", self._at)
            name = self._value()
            self._expect(":")
            value = self._value(_LONG_LIST if self._peek() == "[" else None)
            if value is _TOO_LONG and not streamed:
                yield from self._list()
            if value is _TOO_LONG:
                streamed.append(name)
            else:
                fields[name] = value
                size += len(name) + self._last_size
                check_size(size, self._label, "line", self._line)
            if streamed and len(lists := streamed + self._lists(fields)) > 1:
                raise StokerError(f"{self._label} holds several lists: {', '.join(lists)}. Save each as a file.")
        if not streamed:
            lists = self._lists(fields)
            yield from fields[lists[0]] if len(lists) == 1 and not self._has_text(fields) else [fields]

    def _has_text(self, fields: dict[str, Any]) -> bool:
        names = [folded(self._wanted.field)] if self._wanted.field else USUAL_FIELDS
        return any(folded(name) in names and isinstance(value, str) for name, value in fields.items())

    def _lists(self, fields: dict[str, Any]) -> list[str]:
        """The lists of records. Strings count only under a telling name, since settings have lists of them too."""
        telling = {folded(self._wanted.field or "data"), *USUAL_FIELDS, "texts", "documents"}
        firsts = {name: value[0] for name, value in fields.items() if isinstance(value, list) and value}
        return [
            name
            for name, first in firsts.items()
            if isinstance(first, dict) or (isinstance(first, str) and folded(name) in telling)
        ]

    def _items(self, closing: str) -> Iterator[None]:
        """Stop before each item of the list or object that opens here."""
        self._at += 1
        while self._peek() != closing:
            yield
            if self._peek() != closing:
                self._expect(",")
        self._at += 1

    def _expect(self, mark: str) -> None:
        if self._peek() != mark:
            raise self._error(f"Expecting '{mark}'", self._at)
        self._at += 1

    def _peek(self) -> str:
        while not (visible := _VISIBLE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = visible.start()
        return visible[0]

    def _value(self, longest: int | None = None) -> Any:
        self._peek()
        ended = False
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
                if ended or end < len(self._text) - _MARGIN:
                    self._last_size, self._at = end - self._at, end
                    return value
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos >= len(self._text) - _MARGIN
                if ended or not cut:
                    self._is_data |= cut
                    raise self._error(error.msg.removesuffix(" starting at"), error.pos) from None
            except (RecursionError, ValueError) as error:
                raise self._error(str(error), self._at) from None
            if longest and len(self._text) - self._at > longest:
                return _TOO_LONG
            ended = not self._read_more()

    def _read_more(self) -> bool:
        """Double what is unread, so that parsing a long value again and again takes linear time."""
        self._line += self._text.count("\n", 0, self._at)
        parts, size = [self._text[self._at :]], 0
        check_size(len(parts[0]), self._label, "line", self._line)
        for block in self._blocks:
            parts.append(block)
            if (size := size + len(block)) > min(len(parts[0]), _LONG_LIST):
                break
        self._text, self._at = "".join(parts), 0
        return size > 0

    def _error(self, problem: str, at: int) -> StokerError:
        """What goes wrong before any record shows is somebody's settings, perhaps with comments."""
        message = invalid(self._label, self._line + self._text.count("\n", 0, at), problem)
        is_data = self._is_data or at >= len(self._text) or _TEXT_KEY.search(self._text)
        return StokerError(message) if is_data else NotText(message, "no text field")
