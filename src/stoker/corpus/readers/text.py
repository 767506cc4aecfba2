"""Plain text, Markdown and source code: a file is one document. Also lines, for the formats made of them."""

import re
from collections.abc import Iterable, Iterator

from stoker.corpus.decoding import empty, read_text
from stoker.corpus.readers.raw import Document, Raw, check_size
from stoker.corpus.unpacking import Stream

PIECE = 2**21  # characters

# The last place where no pre-tokenizer's word continues: after a line feed that a visible character follows,
# or else between a letter and a space.
_LAST_EDGES = re.compile(r"(?s).*\n(?=\S)"), re.compile(r"(?s).*[^\W\d_](?= )")


def scan_text(stream: Stream) -> Iterator[Raw]:
    for piece, text in _pieces(read_text(stream)):
        if piece is None and not text.strip():
            raise empty(stream.label)
        yield Raw("text", text, {"id": stream.name, "piece": piece})


def in_pieces(document: Document) -> Iterator[Document]:
    """A long record, cut as a text file of the same text would be. Any other document stays as it is."""
    if len(document.text) <= PIECE:
        yield document
    else:
        yield from (Document(document.id, text, piece) for piece, text in _pieces([document.text]))


def _pieces(blocks: Iterable[str]) -> Iterator[tuple[int | None, str]]:
    held, piece = "", 0
    for block in blocks:
        held += block
        while len(held) > PIECE:
            edges = (edge.match(held, start, PIECE + 1) for start in (PIECE // 2, 0) for edge in _LAST_EDGES)
            cut = next((edge.end() for edge in edges if edge), PIECE)
            yield piece, held[:cut]
            held, piece = held[cut:], piece + 1
    yield piece or None, held


def whole_lines(blocks: Iterable[str], label: str) -> Iterator[tuple[int, str]]:
    """Blocks that end where a line does, each with its first line's number. Only a line feed ends one, not U+2028."""
    line, lines, ended = 1, 0, ""  # held back, so that a last line with no line feed can join them
    size, parts = 0, list[str]()
    for block in blocks:
        end = block.rfind("\n") + 1
        check_size(size + (block.index("\n") if end else len(block)), label, "line", line + lines)
        if end:
            if ended:
                yield line, ended
            line, lines = line + lines, block.count("\n")
            ended, size, parts = "".join([*parts, block[:end]]), 0, []
        parts.append(block[end:])
        size += len(block) - end
    if ended or size:
        yield line, "".join([ended, *parts])
