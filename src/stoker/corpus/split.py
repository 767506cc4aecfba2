"""Hold out validation text that training never sees."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.corpus.duplicates import Duplicates, Indices
from stoker.corpus.spool import Mask, Spans, Spool
from stoker.messages import log

_FEW_VERSIONS = 3  # of one text, of which all but the first go if its tail is held out


class HeldOut(NamedTuple):
    spans: Spans
    copies: NDArray[np.int64]  # documents that repeat a text whose tail is held out, and so have to go


def hold_out(spool: Spool, pool: Mask, found: Duplicates, fraction: float, max_bytes: float, must: bool) -> HeldOut:
    """Whole groups of similar documents from the `pool`; or the tail of a single text.

    Groups are families. Text from a template may be one huge family, so then they are clusters around an original, and
    if many documents still share one, only exact copies stay together. Unless some text `must` be held out, none is
    where every group is too large.
    """
    documents = np.flatnonzero(pool)
    wanted = min(spool.sizes[documents].sum() * fraction, max_bytes)
    for leaders in (found.families[documents], found.originals[documents], documents):
        group, sizes, held = choose_groups(spool.digests[leaders], spool.sizes[documents], wanted)
        if enough := not must or sizes[held].sum() >= wanted / 5:
            break
        smallest = np.argmin(np.where(held, np.inf, sizes))
        members = documents[group == smallest]
        if len(np.unique(spool.digests[members])) <= _FEW_VERSIONS:
            break
    if leaders is documents:
        log.warning("The documents are near duplicates of each other, so the validation loss will be too low.")
    if not enough:  # the other groups are all too large, so take the smallest
        if held.sum() + 1 == len(sizes) or sizes[smallest] > 4 * max_bytes:
            start, end = spool.spans(members[:1])[0].tolist()
            cut = spool.character_start(max(start + int((end - start) * (1 - fraction)), end - int(max_bytes)))
            return HeldOut(np.array([[cut, end]]), members[1:])
        held[smallest] = True
    return HeldOut(spool.spans(documents[held[group]]), documents[:0])


def choose_groups(digests: NDArray[Any], lengths: NDArray[Any], wanted: float) -> tuple[Indices, NDArray[Any], Mask]:
    """Each text's group, each group's bytes, and the groups that make up about `wanted` bytes.

    `digests` has, for each text, that of the one which leads its group.
    """
    group = np.unique(digests, return_inverse=True)[1]
    sizes, total = np.bincount(group, lengths), 0.0
    held = np.zeros(len(sizes), np.bool_)
    for index in np.flatnonzero(sizes <= 1.5 * wanted):  # the order of hashes is random, and the same on every run
        if total >= wanted:
            break
        if total + sizes[index] <= 1.5 * wanted:
            held[index] = True
            total += sizes[index]
    return group, sizes, held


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
