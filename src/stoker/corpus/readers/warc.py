"""Web archives: the pages of a WARC file and the texts of a WET file.

warcio parses each record. Its iterator takes a cut-off file for a whole one, so the loop is here.
"""

import io
import zlib
from collections.abc import Iterator
from itertools import count
from typing import Any

from stoker.corpus.decoding import NotText, decode_page, empty
from stoker.corpus.readers import html
from stoker.corpus.readers.raw import MAX_RECORD, Raw, check_size, skipped
from stoker.corpus.remote import without_user
from stoker.corpus.unpacking import BLOCK, Damaged, Stream, as_damage

_PAGES = ("text/html", "application/xhtml+xml")
_TEXTS = ("text/plain", "text/markdown")


class _Input:
    """What warcio reads from. It would read a line, or headers, of any length."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._block, self.header_bytes = stream, io.BytesIO(), 0

    def read(self, size: int) -> bytes:
        data = self._block.read(size)
        while len(data) < size and (more := self._stream.read(size - len(data))):
            data += more
        return data

    def readline(self, size: int = BLOCK) -> bytes:
        line = self._block.readline(size)
        while not line.endswith(b"\n") and len(line) < min(size, BLOCK) and (block := self._stream.read(2**16)):
            self._block = io.BytesIO(block)
            line += self._block.readline(size - len(line))
        self.header_bytes += len(line)
        if self.header_bytes >= BLOCK:
            raise ValueError("a record's headers are over 1 MiB")
        return line


def scan_warc(stream: Stream) -> Iterator[Raw]:
    from warcio.recordloader import ArcWarcRecordLoader

    loader, source = ArcWarcRecordLoader(verify_http=False, arc2warc=False), _Input(stream)
    for number in count(1):
        try:
            with as_damage(stream.label):
                source.header_bytes = 0
                while (line := source.readline()).isspace():
                    pass
                if not line:
                    return
                if not line.startswith(b"WARC/"):
                    raise ValueError("no WARC record begins here")
                record = loader.parse_record_stream(source, line, "warc", no_record_parse=True)
                if not (record.rec_headers.get_header("Content-Length") or "").isdigit():
                    raise ValueError("the record has no length")
                raw = _content(record, loader, stream, number)
                while record.raw_stream.read(BLOCK):
                    pass
                if record.raw_stream.limit or not source.readline().isspace():
                    raise ValueError("the record does not have the length that it states")
        except Damaged as error:
            raise Damaged(stream.label, error.cause, f" at record {number}") from None
        if raw:
            yield raw


def _content(record: Any, loader: Any, stream: Stream, number: int) -> Raw | None:
    """None for the records that describe a crawl: requests, metadata and the like."""
    url = record.rec_headers.get_header("WARC-Target-URI") or ""
    if record.rec_type not in ("response", "resource", "conversion") or url.startswith(("dns:", "metadata:")):
        return None
    name, label = without_user(url) or f"{stream.name}:{number}", f"{stream.label}, record {number},"
    http = loader.load_http_headers(record.rec_type, url, record.raw_stream, record.length)
    content_type = (http.get_header("Content-Type") if http else record.content_type) or ""
    media = content_type.partition(";")[0].strip().lower()
    try:
        if http and not http.get_statuscode().startswith("2"):
            raise NotText(f"{label} is a response with the status {http.get_statuscode()}.")
        if media and media not in _PAGES + _TEXTS:
            raise NotText(f"{label} is {media}, not a page or plain text.", "binary")
        data = record.raw_stream.read(MAX_RECORD + 1)
        check_size(len(data), stream.label, "record", number)
        if http:
            data = _body(data, http, label)
            check_size(len(data), stream.label, "record", number)
            stream.expansion.count(stream.layer + 1, len(data))
        if media in _PAGES or (not media and html.looks_like_page(data)):
            return html.page(data, name, label, content_type)
        if not (text := decode_page(data, label, html.header_charsets(content_type))).strip():
            raise empty(label)
        return Raw("text", text, {"id": name, "piece": None})
    except NotText as why:
        return skipped(name, why)


def _body(data: bytes, http: Any, label: str) -> bytes:
    """Undo HTTP's chunks and compression. Some crawlers did so already, and left the headers as they were."""
    from warcio.bufferedreaders import ChunkedDataReader

    if "chunked" in (http.get_header("Transfer-Encoding") or "").lower():
        data = ChunkedDataReader(io.BytesIO(data)).read()
    coding = (http.get_header("Content-Encoding") or "").lower()
    if coding in ("br", "zstd") and not html.looks_like_page(data):
        raise NotText(f"{label} is a response compressed with {coding}, which Stoker cannot read.", "binary")
    if coding in ("gzip", "x-gzip", "deflate"):
        framings = [32 + zlib.MAX_WBITS]
        if coding == "deflate":  # some servers leave its header out
            framings.append(-zlib.MAX_WBITS)
        for framing in framings:
            try:
                return zlib.decompressobj(framing).decompress(data, MAX_RECORD + 1)
            except zlib.error:
                continue
    return data
