"""Which reader a file gets, and what becomes of a file with no text."""

import json
import re
from collections.abc import Iterator

from stoker.corpus import remote
from stoker.corpus.decoding import NotText, empty
from stoker.corpus.readers.delimited import scan_delimited
from stoker.corpus.readers.html import check_page, looks_like_page, main_text, scan_html
from stoker.corpus.readers.json_file import scan_json
from stoker.corpus.readers.json_lines import extract_json_lines, scan_json_lines
from stoker.corpus.readers.parquet import scan_parquet
from stoker.corpus.readers.raw import Document, Raw, Wanted, skipped
from stoker.corpus.readers.records import holds_pages
from stoker.corpus.readers.text import scan_text
from stoker.corpus.readers.warc import scan_warc
from stoker.corpus.sources import SourceFile, shown
from stoker.corpus.unpacking import Stream, streams

_RECORD_READERS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".jsonlines"], scan_json_lines),
    **dict.fromkeys([".csv", ".tsv"], scan_delimited),
    ".json": scan_json,
    ".parquet": scan_parquet,
}
_WARC = re.compile(rb"WARC/\d\.\d+\r?\n[\w-]+:")


def scan(file: SourceFile, text_field: str | None = None, every_field: bool = False) -> Iterator[Raw]:
    """The serial half of reading: a file as stretches that `extract` takes one by one, in bounded memory.

    A named file with no text raises `NotText`. Any other, and a member of an archive, gives a "skipped" Raw.
    With `every_field`, a record's text is all its strings.
    """
    found, first_skip = False, None
    for stream in streams(file):
        try:
            for raw in _scan_stream(stream, Wanted(text_field, every_field)):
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


def extract(raw: Raw) -> Iterator[Document]:
    """The documents of a Raw, blank ones too. The result depends on nothing else."""
    if raw.kind == "text":
        yield Document(raw.meta["id"], raw.payload, raw.meta["piece"])
    elif raw.kind == "html":
        yield Document(raw.meta["id"], main_text(raw.payload))
    elif raw.kind == "jsonl":
        documents = extract_json_lines(raw)
        yield from map(_from_page, documents) if holds_pages(raw.meta["field"]) else documents
    elif raw.kind == "rows":
        documents = (Document(*row) for row in json.loads(raw.payload))
        yield from map(_from_page, documents) if raw.meta["html"] else documents


def _from_page(document: Document) -> Document:
    check_page(len(document.text), document.text.count("<"), f"The record {document.id}")
    return Document(document.id, main_text(document.text))


def _scan_stream(stream: Stream, wanted: Wanted) -> Iterator[Raw]:
    head, suffix, path = stream.head, stream.suffix, stream.file.path
    if not head:
        raise empty(stream.label)
    if head.startswith(b"PAR1\x15"):
        return scan_parquet(stream, wanted)
    if suffix in (".warc", ".wet") or _WARC.match(head):
        return scan_warc(stream)
    if suffix in _RECORD_READERS:
        return _RECORD_READERS[suffix](stream, wanted)
    # On disk, page.php is source code. From a server, it is the page.
    served = isinstance(path, str) and remote.is_web(path) and not stream.is_member and suffix != ".txt"
    if suffix in (".html", ".htm", ".xhtml") or ((served or not suffix) and looks_like_page(head)):
        return scan_html(stream)
    return scan_text(stream)
