"""Removing the text of evaluation sets, by shared runs of words as for GPT-3 (Brown et al. 2020, appendix C)."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from stoker.corpus.spool import merge
from stoker.corpus.tasks import save_array
from stoker.corpus.words import ngrams, words
from stoker.errors import StokerError
from stoker.messages import log, plural

RUN_WORDS = 13
LEAST_WORDS = 8  # a shorter text is too likely to occur by chance


def write_runs(texts: Iterable[str], path: Path) -> list[int]:
    """Saves the sorted hashes of the runs, and returns their lengths. A record's lines also count on their own,
    so that a short question is found without its answers."""
    runs, lengths, unusable = [np.empty(0, np.uint64)], set(), 0
    for text in texts:
        before = len(runs)
        short_lines = text.split("\n") if len(text) < 2**12 else []
        for number, hashes in enumerate(words(each.encode()).hashes for each in [text, *short_lines]):
            if len(hashes) >= LEAST_WORDS and (not number or len(hashes) < RUN_WORDS):
                length = min(len(hashes), RUN_WORDS)
                lengths.add(length)
                runs.append(ngrams(hashes, length))
        unusable += len(runs) == before
    if not lengths:
        raise StokerError(f"--exclude holds no text of {LEAST_WORDS} words or more, so there is nothing to look for.")
    if unusable:
        log.warning("--exclude cannot look for %s of under %d words.", plural(unusable, "text"), LEAST_WORDS)
    save_array(path, np.unique(np.concatenate(runs)))
    return sorted(lengths)


class Excluded:
    def __init__(self, path: Path, lengths: list[int]) -> None:
        self._runs, self._lengths = np.load(path), lengths
        self._maybe = np.zeros(2**24, np.bool_)  # by a hash's top bits; a look-up here is faster than a search
        self._maybe[self._runs >> np.uint64(40)] = True

    def remove(self, text: bytes) -> bytes:
        """`text` without every run of words that an excluded text also has."""
        found, spans = words(text), []
        for length in self._lengths:
            runs = ngrams(found.hashes, length)
            at = np.flatnonzero(self._maybe[runs >> np.uint64(40)])
            at = at[self._runs[np.searchsorted(self._runs, runs[at]) % len(self._runs)] == runs[at]]
            spans.append(np.stack([found.starts[at], found.ends[at + length - 1]], axis=1))
        edges = [0, *merge(np.concatenate(spans)).ravel().tolist(), len(text)]
        return b"".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
