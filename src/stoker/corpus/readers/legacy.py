"""From files to documents. A text file is one document, and each JSON record is one."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from stoker.corpus.decoding import COMPRESSED_SUFFIXES, NotText, read_text
from stoker.corpus.sources import SourceFile
from stoker.errors import StokerError
from stoker.messages import log, plural

MAX_RECORD = 2**28  # characters in one JSON value; a text file has no limit

_USUAL_FIELDS = ("text", "content", "body", "document")
_SURROGATE = re.compile("[\ud800-\udfff]")

Document = Iterable[str]  # its text in blocks, which must be read before the next document is asked for
Record = tuple[str, Any]  # where it stands, and its value


def read_documents(files: Sequence[SourceFile], text_field: str | None = None) -> Iterator[Document]:
    """Every document that has text. Raises if a named file has none, or if all the files have none."""
    skipped: list[str] = []
    for file in files:
        try:
            documents = filter(None, map(_unless_blank, _documents(file.path, text_field)))
            first = next(documents, None)
            if first is None:
                raise NotText(f"{file.path} is empty: it holds no text.")
        except NotText as reason:
            if file.named:
                raise
            skipped.append(str(reason))
            continue
        yield first
        yield from documents
    if len(skipped) == len(files):
        raise StokerError(f"None of the source's files holds text. {skipped[0]}")
    for message in skipped[:5]:
        log.warning("Skipped a file. %s", message)
    if len(skipped) > 5:
        log.warning("Skipped %s with no text.", plural(len(skipped) - 5, "more file"))


def _unless_blank(document: Document) -> Document | None:
    blocks, leading = iter(document), []
    for block in blocks:
        leading.append(block)
        if block.strip():
            return chain(leading, blocks)
    return None


def _documents(path: Path, text_field: str | None) -> Iterable[Document]:
    suffixes = [suffix for suffix in map(str.lower, path.suffixes) if suffix not in COMPRESSED_SUFFIXES]
    if suffixes[-1:] in ([".jsonl"], [".ndjson"], [".jsonlines"]):
        return _texts(_json_lines(path), text_field, StokerError)
    if suffixes[-1:] == [".json"]:  # in a folder, one with no text field is somebody's settings
        return _texts(_json_file(path), text_field, NotText)
    return [read_text(path)]


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. Only a line feed ends one, not U+2028."""
    number, size, parts = 0, 0, list[str]()
    for block in chain(read_text(path), ["\n"]):
        *ended, rest = block.split("\n")
        for end in ended:
            line = "".join([*parts, end])
            number, size, parts = number + 1, 0, []
            if line.strip():
                yield number, line
        parts.append(rest)
        size += len(rest)
        if size > MAX_RECORD:
            raise StokerError(f"{path}, line {number + 1}, is over the limit of {MAX_RECORD:,} characters.")


def _parse(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        where = f"{path}, line {line + error.lineno - 1},"
        raise StokerError(f"{where} is not valid JSON: {error.msg} at column {error.colno}.") from None
    except (RecursionError, ValueError) as error:
        raise StokerError(f"{path}, line {line}, cannot be read as JSON: {error}.") from None


def _json_lines(path: Path) -> Iterator[Record]:
    return ((f"{path}, line {number},", _parse(line, path, number)) for number, line in _lines(path))


def _json_file(path: Path) -> Iterator[Record]:
    """A .json file holds JSON Lines as often as it holds one array."""
    start = [line.strip() for _, line in islice(_lines(path), 1)]
    if not start or (start[0].startswith("{") and start[0].endswith("}")):
        yield from _json_lines(path)
        return
    blocks, size = [], 0
    for block in read_text(path):
        blocks.append(block)
        if (size := size + len(block)) > MAX_RECORD:
            raise StokerError(f"{path} is over the limit of {MAX_RECORD:,} characters. Save it as JSON Lines.")
    try:
        whole = _parse("".join(blocks), path, 1)
    except StokerError as error:
        raise NotText(str(error)) from None
    for number, value in enumerate(whole if isinstance(whole, list) else [whole], 1):
        yield f"{path}, record {number},", value


def _texts(records: Iterable[Record], field: str | None, no_field: type[StokerError]) -> Iterator[Document]:
    for where, record in records:
        text = record
        if isinstance(record, dict):
            if not field and (field := _obvious_field(record)) and field.strip().lower() not in _USUAL_FIELDS:
                log.info("%s and those after it: reading the field '%s'.", where, field)
            if field not in record:
                problem = f"has no field '{field}'" if field else "has no obvious text field"
                names = ", ".join(list(record)[:20]) or "none"
                raise no_field(f"{where} {problem}. Its fields are: {names}. Choose one with --text-field.")
            text = record[field]
        if text is None:
            continue
        if not isinstance(text, str):
            raise no_field(f"{where} holds a JSON {type(text).__name__} where its text should be.")
        # JSON can spell half of a surrogate pair, which no encoding can write.
        yield [text if text.isascii() else _SURROGATE.sub("\ufffd", text)]


def _obvious_field(record: dict[str, Any]) -> str | None:
    by_lower_case = {name.strip().lower(): name for name in record}
    usual = [by_lower_case[name] for name in _USUAL_FIELDS if name in by_lower_case]
    strings = [name for name, value in record.items() if isinstance(value, str) and name.lower() != "id"]
    # Beside a list, an object or a null, a lone string is more likely a label than the text.
    plain = all(isinstance(value, str | int | float) for value in record.values())
    return usual[0] if usual else strings[0] if len(strings) == 1 and plain else None
