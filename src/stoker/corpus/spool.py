"""Documents as UTF-8 in one temporary file, so that sources are decoded once and read many times."""

import mmap
import re
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

import xxhash

Span = tuple[int, int]  # start and end, in bytes

# Places where no pre-tokenizer's word continues: after a line feed that a visible character follows,
# and between a letter and a space. The second byte ranges begin no Unicode space.
_WORD_EDGE = re.compile(rb"\n(?=[!-~\xc3-\xe0\xe4-\xf4])|[A-Za-z](?= )")
_LONGEST_PIECE = 2**24


class Spool:
    def __init__(self, documents: Iterable[Iterable[str]], folder: Path) -> None:
        self.starts = array("q", [0])  # with one more entry for the end
        self.digests = array("Q")  # equal for documents that differ only in ASCII white space
        with tempfile.TemporaryFile(dir=folder) as file:
            for document in documents:
                digest = xxhash.xxh3_64()
                for block in map(str.encode, document):
                    file.write(block)
                    digest.update(block.translate(None, b" \t\n\r\f\v"))
                self.starts.append(file.tell())
                self.digests.append(digest.intdigest())
            file.flush()
            self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def __len__(self) -> int:
        return len(self.digests)

    def span(self, document: int) -> Span:
        return self.starts[document], self.starts[document + 1]

    def character_start(self, at: int) -> int:
        """The nearest offset at or before `at` that does not cut a character."""
        while at < len(self._bytes) and self._bytes[at] & 0xC0 == 0x80:
            at -= 1
        return at

    def pieces(self, span: Span, size: int = 2**16) -> Iterator[Span]:
        """Cut a span into pieces of `size` or a little more, which encode to the ids of the whole.

        Only 16 MiB with no word edge at all is cut inside a word.
        """
        start, end = span
        while start < end:
            limit = min(end, start + _LONGEST_PIECE)
            edge = _WORD_EDGE.search(self._bytes, min(start + size, limit), limit)
            stop = edge.end() if edge else self.character_start(limit)
            yield start, stop
            start = stop

    def text(self, span: Span) -> str:
        return self.raw(span).decode()

    def raw(self, span: Span) -> bytes:
        return self._bytes[span[0] : span[1]]

    def holds(self, passage: bytes, span: Span) -> bool:
        return self._bytes.find(passage, *span) >= 0
