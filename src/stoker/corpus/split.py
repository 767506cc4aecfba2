"""Hold out validation text that training never sees."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.corpus.spool import Mask, Spans, Spool


class HeldOut(NamedTuple):
    spans: Spans
    copies: NDArray[np.int64]  # documents that repeat a text whose tail is held out, and so have to go


def hold_out(spool: Spool, pool: Mask, families: NDArray[np.int64], fraction: float, max_bytes: float) -> HeldOut:
    """Whole families of similar documents from the `pool`; or the tail of a single text.

    A text also counts as single if whatever stands beside it is far too little to validate on.
    """
    documents = np.flatnonzero(pool)
    digests, family = np.unique(spool.digests[families[documents]], return_inverse=True)
    sizes = np.bincount(family, spool.sizes[documents])
    wanted, held, total = min(sizes.sum() * fraction, max_bytes), np.zeros(len(digests), np.bool_), 0.0
    for index in np.flatnonzero(sizes <= 1.5 * wanted):  # the order of hashes is random, and the same on every run
        if total >= wanted:
            break
        if total + sizes[index] <= 1.5 * wanted:
            held[index] = True
            total += sizes[index]
    if total < wanted / 5:  # the other documents are all too large, so take the smallest
        smallest = np.argmin(np.where(held, np.inf, sizes))
        if held.sum() + 1 == len(sizes) or sizes[smallest] > 4 * max_bytes:
            members = documents[family == smallest]
            start, end = spool.spans(members[:1])[0].tolist()
            cut = spool.character_start(max(start + int((end - start) * (1 - fraction)), end - int(max_bytes)))
            return HeldOut(np.array([[cut, end]]), members[1:])
        held[smallest] = True
    return HeldOut(spool.spans(documents[held[family]]), documents[:0])


def probes(spool: Spool, val: Spans) -> list[bytes]:
    """Some validation passages to look for in the training text, which may hold a book beside its chapters.

    Each is a search of the whole text, so a large text gets few.
    """
    long_enough = val[val[:, 1] - val[:, 0] >= 64]
    count = max(4, min(100, 2**30 // int(spool.offsets[-1]))) if len(long_enough) else 0
    documents, within = np.divmod((np.arange(count) + 0.5) / max(1, count) * len(long_enough), 1)
    starts, ends = long_enough[documents.astype(int)].T
    starts = starts + (within * np.maximum(0, ends - starts - 200)).astype(int)
    return list(spool.text.read(np.stack([starts, np.minimum(ends, starts + 200)], axis=1)))
