"""Which documents are copies or near copies of earlier ones."""

from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.corpus.spool import Mask, Part, Spool, as_compared
from stoker.corpus.tasks import Tasks, save_array, writing

Indices = NDArray[np.int64]

_MARGIN = 0.15  # similarity is only estimated, so a family also takes in pairs a little below the threshold


class Duplicates(NamedTuple):
    """By document."""

    families: Indices  # the first document that a chain of similar ones leads to
    originals: Indices  # the earlier document that it repeats, which repeats no other; or itself
    similarities: NDArray[np.float32]


def find_duplicates(spool: Spool, alive: Mask, val: Mask, threshold: float, tasks: Tasks) -> Duplicates:
    """Among the `alive` documents. Exact copies are found first, by their digests.

    The `val` documents come first, and one that is similar to any of them has that one as its original.
    """
    copies, candidates = np.arange(len(spool)), np.flatnonzero(alive)
    _, firsts, back = np.unique(spool.digests[candidates], return_index=True, return_inverse=True)
    copies[candidates] = candidates[firsts[back]]
    families, originals, similarities = np.arange(len(spool)), np.arange(len(spool)), np.ones(len(spool), np.float32)
    if len(firsts) > 1:
        from stoker.corpus import minhash

        distinct = alive & (copies == np.arange(len(spool)))
        jobs = [(part, distinct[spool.documents_of(number)]) for number, part in enumerate(spool.parts)]
        tasks.map("hashing", _sign, jobs)
        tasks.once("signatures", lambda: _gather(spool, tasks.folder))
        if len(signed := np.load(tasks.folder / "signed")):
            tasks.map(
                "comparing", _compare, [(tasks.folder, band, threshold - _MARGIN) for band in range(minhash.BANDS)]
            )
            parents = np.arange(len(signed))
            for band in range(minhash.BANDS):
                minhash.connect(parents, np.load(tasks.folder / f"pairs-{band}"))
            order, families[signed] = np.argsort(parents, kind="stable"), signed[parents]
            for only_val in [False, True] if val.any() else [False]:
                chosen, agreements = minhash.choose_originals(
                    _signatures(tasks.folder), parents, order, val[signed], only_val, threshold
                )
                has = chosen != np.arange(len(signed))
                originals[signed[has]], similarities[signed[has]] = signed[chosen[has]], agreements[has]
            freed = np.flatnonzero(
                originals[originals] != originals
            )  # their originals turned out to repeat validation text
            originals[freed], similarities[freed] = freed, 1
    return Duplicates(families[copies], originals[copies], similarities[copies])


def _sign(part: Part, wanted: Mask) -> None:
    from stoker.corpus.minhash import NO_SKETCH, SKETCH, sketch

    texts = map(as_compared, part.texts(), part.notes())
    signed = [sketch(text) if want else NO_SKETCH for text, want in zip(texts, wanted, strict=True)]
    save_array(part.file("signatures"), np.array(signed, np.uint32).reshape(-1, SKETCH))


def _gather(spool: Spool, folder: Path) -> None:
    """Writes the documents that have a signature: their numbers, their signatures, and each band's keys."""
    from stoker.corpus import minhash

    signed, unfinished = [], minhash.NO_SKETCH
    with ExitStack() as stack:
        names = ["signatures", *(f"keys-{band}" for band in range(minhash.BANDS))]
        whole, *bands = (stack.enter_context(writing(folder / name)) for name in names)
        for number, part in enumerate(spool.parts):
            documents, firsts = np.unique(spool.documents_of(number), return_index=True)
            if not len(documents):
                continue
            signatures = np.minimum.reduceat(np.load(part.file("signatures")), firsts)
            signatures[0], unfinished = np.minimum(signatures[0], unfinished), minhash.NO_SKETCH
            if spool.starts[documents[-1] + 1] > spool.text.edges[number + 1]:  # it goes on in the next part
                documents, signatures, unfinished = documents[:-1], signatures[:-1], signatures[-1]
            keep = (signatures != minhash.NO_SKETCH).any(axis=1)
            signed.append(documents[keep])
            short = signatures[keep].astype(np.uint16)
            for file, content in zip([whole, *bands], [short, *minhash.band_keys(short)], strict=True):
                file.write(content.tobytes())
    save_array(folder / "signed", np.concatenate(signed))


def _signatures(folder: Path) -> NDArray[np.uint16]:
    from stoker.corpus.minhash import SKETCH

    return np.asarray(np.memmap(folder / "signatures", np.uint16, "r")).reshape(-1, SKETCH)


def _compare(folder: Path, band: int, threshold: float) -> None:
    from stoker.corpus.minhash import similar_pairs

    keys = np.fromfile(folder / f"keys-{band}", np.uint64)
    pairs = similar_pairs(_signatures(folder), keys, np.argsort(keys, kind="stable"), threshold)
    save_array(folder / f"pairs-{band}", pairs)
