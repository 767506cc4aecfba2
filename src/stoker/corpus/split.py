"""Hold out validation text that training never sees."""

from collections import Counter
from dataclasses import dataclass

from stoker.corpus.spool import Span, Spool


@dataclass(frozen=True)
class Split:
    train: list[Span]
    val: list[Span]
    dropped: int  # documents that are copies of validation text


def split_spool(spool: Spool, fraction: float, max_bytes: int) -> Split:
    """The tail of a single text, or else whole documents. Copies of a document stay together."""
    if len(set(spool.digests)) == 1:
        start, end = spool.span(0)
        cut = spool.character_start(max(start + int((end - start) * (1 - fraction)), end - max_bytes))
        return Split([(start, cut)], [(cut, end)], dropped=len(spool) - 1)

    sizes: Counter[int] = Counter()
    for document, digest in enumerate(spool.digests):
        sizes[digest] += spool.starts[document + 1] - spool.starts[document]
    wanted = min(sizes.total() * fraction, max_bytes)
    held, total = set(), 0
    for digest in sorted(sizes):  # the order of hashes is random, and the same on every run
        if total < wanted and total + sizes[digest] <= 1.5 * wanted:
            held.add(digest)
            total += sizes[digest]
    if total < wanted / 10 and len(held) + 1 < len(sizes):  # a few large documents, none of which fits
        held.add(min(sizes.keys() - held, key=lambda digest: (sizes[digest], digest)))
    return Split(_spans(spool, held, False), _spans(spool, held, True), dropped=0)


def split_against(spool: Spool, val: Spool) -> Split:
    """All of `val` for validation, and for training whatever in `spool` is not a copy of it."""
    held = set(val.digests)
    train = _spans(spool, held, False)
    return Split(train, _spans(val, held, True), dropped=len(spool) - len(train))


def _spans(spool: Spool, held: set[int], wanted: bool) -> list[Span]:
    return [spool.span(document) for document, digest in enumerate(spool.digests) if (digest in held) == wanted]
