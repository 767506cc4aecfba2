"""Both halves of reading in one process, for callers that want only the texts."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby

from stoker.corpus.decoding import empty
from stoker.corpus.readers.formats import extract, scan
from stoker.corpus.sources import SourceFile, shown
from stoker.errors import StokerError
from stoker.messages import log, plural

_NAMED_SKIPS = 5


def read_documents(files: Sequence[SourceFile], text_field: str | None = None) -> Iterator[Iterable[str]]:
    """Every document that has text, in blocks, which must be read before the next document is asked for.

    Raises if a named file has no text, or if all the files have none.
    """
    reasons, skips, found = list[str](), 0, False

    def skip(message: str) -> None:
        nonlocal skips
        skips += 1
        if len(reasons) < _NAMED_SKIPS:
            reasons.append(message)

    def numbered_pieces(file: SourceFile) -> Iterator[tuple[int, str]]:
        number = 0
        for raw in scan(file, text_field):
            if raw.kind == "skipped":
                skip(raw.meta["message"])
            for document in extract(raw):
                number += not document.piece
                yield number, document.text

    for file in files:
        has_text, skips_before = False, skips
        for _, pieces in groupby(numbered_pieces(file), key=lambda piece: piece[0]):
            if blocks := _unless_blank(text for _, text in pieces):
                found = has_text = True
                yield blocks
        if not has_text and file.named:
            raise empty(shown(file.path))
        if not has_text and skips == skips_before:
            skip(str(empty(shown(file.path))))
    if not found:
        raise StokerError(" ".join(["None of the source's files holds text.", *reasons[:1]]))
    warn_of_skips(reasons, skips)


def warn_of_skips(messages: Sequence[str], skips: int) -> None:
    """Names the first few skipped files, and counts the rest."""
    for message in messages[:_NAMED_SKIPS]:
        log.warning("Skipped a file. %s", message)
    if skips > _NAMED_SKIPS:
        log.warning("Skipped %s with no text.", plural(skips - _NAMED_SKIPS, "more file"))


def _unless_blank(blocks: Iterator[str]) -> Iterable[str] | None:
    leading = []
    for block in blocks:
        leading.append(block)
        if block.strip():
            return chain(leading, blocks)
    return None
