"""Gets the workers ready for the later stages of preparation, while the files are read or PyTorch is imported.

Numba compiles a function at its first call, and keeps the code on disk. Each warm-up runs one stage on a few words, so
on a new machine the stages compile side by side and once, where each worker would otherwise compile them all in turn.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, chain, islice
from pathlib import Path

import numpy as np

from stoker.corpus import Source, Workers, local_path
from stoker.corpus.tasks import LARGE_BYTES, start_spare_workers, stop_spare_workers
from stoker.data.dataset import is_prepared
from stoker.data.inputs import with_weight
from stoker.errors import StokerError

_TEXT = "one two three four five six seven eight nine ten one two"
_MOST_LISTED = 5000  # files, whose sizes are added up to see whether the sources are large


def _signatures() -> None:
    from stoker.corpus.minhash import sketch

    sketch(_TEXT.encode())


def _comparisons() -> None:
    from stoker.corpus import minhash

    signatures, order = np.zeros((2, minhash.SKETCH), np.uint16), np.arange(2)
    keys = minhash.band_keys(signatures)
    signatures.flags.writeable = False  # as when they are mapped from their file, for which Numba compiles apart
    minhash.connect(order.copy(), minhash.similar_pairs(signatures, keys[0], order, 0.5))
    minhash.choose_originals(signatures, order, order, np.zeros(2, np.bool_), False, 0.5)


def _training() -> None:
    from stoker.tokenizer import train_bpe

    train_bpe([_TEXT], 260, several_documents=True)


def _encoding() -> None:
    from stoker.tokenizer.fast_bpe import FastEncoder

    FastEncoder({"type": "BPE", "vocab": {}, "ignore_merges": False}, "llama3", None).encode(_TEXT.encode())


def _runtime() -> None:
    """Numba loads most of itself at the first call of any compiled function."""
    import stoker.data.encoding  # noqa: F401
    from stoker.corpus.words import ngrams

    ngrams(np.zeros(1, np.uint64), 1)


WARM_UPS = (_signatures, _comparisons, _training, _encoding, _runtime)


@contextmanager
def workers_ahead(sources: Sequence[Source], data: Path, workers: Workers) -> Iterator[None]:
    """Start the workers now, if a command is about to prepare much local text into the folder `data`."""
    is_main_rank = os.environ.get("RANK", "0") == "0"
    if is_main_rank and not workers.cluster and not data.exists() and _are_large(sources):
        start_spare_workers(workers, WARM_UPS)
    try:
        yield
    finally:
        stop_spare_workers()


def _are_large(sources: Sequence[Source]) -> bool:
    """A quick guess. What is wrong with a source is reported when it is listed in earnest."""
    try:
        paths = [local_path(with_weight(source)[0]) for source in sources]
        files = (file for path in paths if not is_prepared(path) for file in chain([path], path.rglob("*")))
        sizes = (file.stat().st_size for file in islice(files, _MOST_LISTED) if file.is_file())
        return any(total >= LARGE_BYTES for total in accumulate(sizes))
    except (OSError, StokerError):
        return False
