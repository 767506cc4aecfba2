"""Which reader a file gets, and what becomes of a file with no text."""

import re
from collections.abc import Callable, Iterator
from functools import partial

from stoker.corpus import project, remote
from stoker.corpus.decoding import NotText, empty
from stoker.corpus.readers.documents import scan_document
from stoker.corpus.readers.html import looks_like_page, main_text, scan_html
from stoker.corpus.readers.raw import Document, IsKnown, Item, Raw, Table, skipped
from stoker.corpus.readers.records import extract_records, open_tables, scan_table, table_strings
from stoker.corpus.readers.text import scan_text
from stoker.corpus.readers.warc import scan_warc
from stoker.corpus.sources import SourceFile, shown
from stoker.corpus.unpacking import Stream, streams
from stoker.records import Reading
from stoker.records.usage import Usage

_WARC = re.compile(rb"WARC/\d\.\d+\r?\n[\w-]+:")

TableReader = Callable[[Table], Iterator[Raw]]


def scan(file: SourceFile, reading: Reading | None = None) -> Iterator[Raw]:
    """The serial half of reading: a file as stretches that `extract` takes one by one, in bounded memory.

    A named file with no text raises `NotText`. Any other, and a member of an archive, gives a "skipped" Raw.
    """
    reading = reading or Reading()
    return _scan(file, reading.knows, partial(scan_table, reading=reading))


def scan_every_string(file: SourceFile) -> Iterator[Raw]:
    """As `scan`, but a record's text is all its strings, whatever they mean."""

    def texts(table: Table) -> Iterator[Raw]:
        return (Raw("text", text, {"id": table.name, "piece": None}) for text in table_strings(table))

    return _scan(file, Reading().knows, texts)


def _scan(file: SourceFile, is_known: IsKnown, read_table: TableReader) -> Iterator[Raw]:
    found, first_skip = False, None
    for stream in streams(file):
        try:
            for raw in _scan_stream(stream, is_known, read_table):
                if raw.kind == "skipped":
                    first_skip = first_skip or raw
                else:
                    found = True
                yield raw
        except NotText as why:
            stream.raise_damage()
            if file.named and not stream.is_member:
                raise
            raw = skipped(stream.name, why)
            first_skip = first_skip or raw
            yield raw
    if found:
        return
    if file.named and first_skip:
        raise NotText(f"{shown(file.path)} holds no text. {first_skip.meta['message']}", first_skip.meta["reason"])
    if file.named:
        raise empty(shown(file.path))
    if not first_skip:
        yield skipped(file.name, empty(shown(file.path)))


def extract(raw: Raw, usage: Usage | None = None) -> Iterator[Item]:
    """What a Raw holds, blank documents too. The result depends on nothing else. `usage` learns the fields read."""
    if raw.kind == "text":
        yield Document(raw.meta["id"], raw.payload, raw.meta["piece"])
    elif raw.kind == "html":
        yield Document(raw.meta["id"], main_text(raw.payload))
    elif raw.kind in ("jsonl", "rows"):
        yield from extract_records(raw, usage or Usage())


def _scan_stream(stream: Stream, is_known: IsKnown, read_table: TableReader) -> Iterator[Raw]:
    head, suffix, path = stream.head, stream.suffix, stream.file.path
    if reason := project.left_out(stream):
        raise project.skip(stream, reason)
    if not head:
        raise empty(stream.label)
    if suffix in (".warc", ".wet") or _WARC.match(head):
        return scan_warc(stream)
    if (tables := open_tables(stream, is_known)) is not None:
        return _scan_tables(tables, stream, read_table)
    if (document := scan_document(stream)) is not None:
        return document
    # On disk, page.php is source code. From a server, it is the page.
    served = isinstance(path, str) and remote.is_web(path) and not stream.is_member and suffix != ".txt"
    if suffix in (".html", ".htm", ".xhtml") or ((served or not suffix) and looks_like_page(head)):
        return scan_html(stream)
    return scan_text(stream)


def _scan_tables(tables: Iterator[Table], stream: Stream, read_table: TableReader) -> Iterator[Raw]:
    """A sheet with no text is skipped, as a file in a folder is."""
    found, reasons = False, []
    for table in tables:
        try:
            for raw in read_table(table):
                found = True
                yield raw
        except NotText as why:
            reasons.append((table.name, why))
    if not found:
        raise reasons[0][1] if reasons else empty(stream.label)
    yield from (skipped(name, why) for name, why in reasons)
