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
    """Whole documents, with the copies of each kept together; or the tail of a single text.

    A text also counts as single if whatever stands beside it is far too little to validate on.
    """
    sizes: Counter[int] = Counter()
    for document, digest in enumerate(spool.digests):
        sizes[digest] += spool.starts[document + 1] - spool.starts[document]
    wanted = min(sizes.total() * fraction, max_bytes)
    held, total = set(), 0
    for digest in sorted(sizes):  # the order of hashes is random, and the same on every run
        if total < wanted and total + sizes[digest] <= 1.5 * wanted:
            held.add(digest)
            total += sizes[digest]
    if total < wanted / 5:  # the other documents are all too large, so take the smallest
        digest = min(sizes.keys() - held, key=lambda digest: (sizes[digest], digest))
        if len(held) + 1 == len(sizes) or sizes[digest] > 4 * max_bytes:
            return _split_tail(spool, digest, fraction, max_bytes)
        held.add(digest)
    return Split(_spans(spool, held, False), _spans(spool, held, True), dropped=0)


def _split_tail(spool: Spool, digest: int, fraction: float, max_bytes: int) -> Split:
    (start, end), *copies = _spans(spool, {digest}, True)
    cut = spool.character_start(max(start + int((end - start) * (1 - fraction)), end - max_bytes))
    return Split(sorted([(start, cut), *_spans(spool, {digest}, False)]), [(cut, end)], dropped=len(copies))


def split_against(spool: Spool, val: Spool) -> Split:
    """All of `val` for validation, and for training whatever in `spool` is not a copy of it."""
    held = set(val.digests)
    train = _spans(spool, held, False)
    return Split(train, _spans(val, held, True), dropped=len(spool) - len(train))


def _spans(spool: Spool, held: set[int], wanted: bool) -> list[Span]:
    return [spool.span(document) for document, digest in enumerate(spool.digests) if (digest in held) == wanted]


def overlap(spool: Spool, split: Split, val: Spool) -> float:
    """The share of some validation passages that also stand in the training text, as in a book and its chapters.

    Each passage is a search of the whole text, so a large text gets few.
    """
    long_enough = [(start, end) for start, end in split.val if end - start >= 64]
    if not long_enough:
        return 0.0
    runs: list[Span] = []
    for start, end in split.train:
        runs.append((runs.pop()[0] if runs and runs[-1][1] == start else start, end))
    probes, found = max(4, min(100, 2**30 // spool.starts[-1])), 0
    for probe in range(probes):
        document, within = divmod((probe + 0.5) / probes * len(long_enough), 1)
        start, end = long_enough[int(document)]
        at = start + int(within * max(0, end - start - 200))
        passage = val.raw((at, min(end, at + 200)))
        found += any(spool.holds(passage, run) for run in runs)
    return found / probes
