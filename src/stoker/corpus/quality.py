"""A quality classifier as for GPT-3 (Brown et al. 2020, appendix A): logistic regression on hashed words, which
learns to tell the user's good examples from the pool. A document stays with a probability that rises with its score.

Much of a small pool is also training data, labelled bad. So there are two classifiers, each learns from half of
both sets, and a document is scored by the one that never saw it.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stoker.compiled import compiled
from stoker.corpus.spool import Mask, Part, Spool
from stoker.corpus.tasks import Tasks, save_array
from stoker.corpus.words import Hashes, mix, ngrams, words
from stoker.errors import StokerError
from stoker.messages import log

FEATURES = 2**20
LEAST_PASSAGES = 10  # of each kind, in each half

_PASSAGE_BYTES = 1500  # documents are judged by passages, so that their length says nothing
_MOST_PASSAGES = 8000  # of each kind
_SCORED_PASSAGES = 16
_QUOTE_WORDS, _QUOTE_SLOTS = 8, 2**26
_FORMS = [re.compile(form) for form in (rb"\n\s*", rb"[A-Z]+", rb"[0-9]+", rb"[,.]")]
_LEVELS = np.geomspace(0.01, 1, 24)
_EPOCHS = 5

Features = NDArray[np.int32]
Scores = NDArray[np.float32]


def _passages(text: bytes, most: int) -> list[bytes]:
    """Up to `most`, spread evenly."""
    count = max(1, round(len(text) / _PASSAGE_BYTES))
    size, numbers = -(-len(text) // count), np.linspace(0, count, min(count, most), endpoint=False).astype(int)
    return [text[at : at + size].decode(errors="ignore").encode() for at in (numbers * size).tolist()]


def _features(passage: bytes) -> Features:
    """Its distinct words and pairs of words, and its form: how often a word has a line, a capital, a digit or a comma.

    A rate is a feature for each of the levels that it reaches.
    """
    hashes = words(passage).hashes
    counts = [len(pattern.findall(passage)) for pattern in _FORMS]
    form = np.flatnonzero(np.array(counts)[:, None] > _LEVELS * len(hashes))
    content = (np.concatenate([hashes, ngrams(hashes, 2)]) % FEATURES).astype(np.int64)
    return np.unique(np.concatenate([form, content])).astype(np.int32)


def _quotes(passage: bytes) -> Hashes:
    return ngrams(words(passage).hashes, _QUOTE_WORDS) % _QUOTE_SLOTS


def _unlike(examples: Sequence[bytes], passages: Iterable[bytes]) -> Iterator[bytes]:
    """Good examples often come from the pool, and must not be learnt as bad there too."""
    seen = np.zeros(_QUOTE_SLOTS, np.bool_)
    for example in examples:
        seen[_quotes(example)] = True
    for passage in passages:
        found = seen[_quotes(passage)]
        if 5 * found.sum() <= len(found):
            yield passage


@compiled
def _logit(weights: NDArray[np.float64], features: Features) -> float:
    total = 0.0
    for feature in features:
        total += weights[feature]
    return total / np.sqrt(max(1, len(features)))


@compiled
def _descend(features: Features, edges: NDArray[np.int64], good: int) -> NDArray[np.float64]:
    """Stochastic gradient descent. The first `good` passages are good, and both kinds are drawn equally often."""
    weights, count = np.zeros(FEATURES), len(edges) - 1
    steps = 2 * _EPOCHS * max(good, count - good)
    for step in range(steps):
        draw, label = int(mix(np.uint64(step + 1)) >> np.uint64(1)), step % 2
        passage = draw % good if label else good + draw % (count - good)
        mine = features[edges[passage] : edges[passage + 1]]
        error = label - 1 / (1 + np.exp(-_logit(weights, mine)))
        weights[mine] += 4 * (1 - step / steps) * error / np.sqrt(max(1, len(mine)))
    return weights


def _calibrate(good: NDArray[np.float64], pool: NDArray[np.float64]) -> tuple[float, float]:
    """The slope and the offset that turn held-out logits into probabilities (Platt 1999), by Newton's method."""
    x = np.stack([np.concatenate([good, pool]), np.ones(len(good) + len(pool))], axis=1)
    share = np.repeat([1 / len(good), 1 / len(pool)], [len(good), len(pool)])
    target, line = np.repeat([0.98, 0.02], [len(good), len(pool)]), np.zeros(2)
    for _ in range(20):
        p = 1 / (1 + np.exp(-(x @ line).clip(-30, 30)))
        line += np.linalg.solve(x.T * (share * p * (1 - p)) @ x + 1e-6 * np.eye(2), x.T @ (share * (target - p)))
    return max(0.0, line[0]), line[1]


class Classifier:
    """`table` has a row for each half: its weights, then a slope, an offset and the probability of a good passage."""

    def __init__(self, table: NDArray[np.float64]) -> None:
        self.table = table

    @classmethod
    def train(cls, good: Iterable[bytes], pool: Sequence[Iterable[bytes]]) -> "Classifier":
        """`pool` has two halves."""
        examples = _thinned(passage for text in good for passage in _passages(text, _MOST_PASSAGES))
        goods = [
            list(map(_features, half)) for half in (examples[: len(examples) // 2], examples[len(examples) // 2 :])
        ]
        pools = [
            list(map(_features, _thinned(_unlike(examples, (each for text in half for each in _passages(text, 4))))))
            for half in pool
        ]
        for what, halves in (("--quality gives", goods), ("The sources give", pools)):
            if min(map(len, halves)) < LEAST_PASSAGES:
                raise StokerError(
                    f"{what} too little to train a quality classifier on: {sum(map(len, halves))} passages. "
                    f"It needs about {4 * LEAST_PASSAGES} documents, or for --quality as many pages of text."
                )
        table, areas = np.empty((2, FEATURES + 3)), []
        for half in (0, 1):
            seen = goods[1 - half] + pools[1 - half]
            weights = _descend(np.concatenate(seen), np.cumsum([0, *map(len, seen)]), len(goods[1 - half]))
            held = [np.array([_logit(weights, each) for each in kind[half]]) for kind in (goods, pools)]
            slope, offset = _calibrate(*held)
            areas.append(np.searchsorted(np.sort(held[1]), held[0]).mean() / len(held[1]))
            # The pool holds good text too, so scores are relative to a good passage's (Elkan and Noto 2008).
            table[half] = *weights, slope, offset, 1 / (1 + np.exp(-slope * np.quantile(held[0], 0.1) - offset))
        log.info(
            "The quality classifier ranks a good passage above one of the pool %.0f%% of the time.", 50 * sum(areas)
        )
        return cls(table)

    def logit(self, text: bytes, half: int) -> float:
        weights, (slope, offset, _) = self.table[half, :FEATURES], self.table[half, FEATURES:]
        return (
            slope * np.mean([_logit(weights, _features(each)) for each in _passages(text, _SCORED_PASSAGES)]) + offset
        )

    def score(self, text: bytes, half: int) -> float:
        """Above 0. Nine in ten good passages reach 1."""
        return float(1 / (1 + np.exp(-max(-30, self.logit(text, half)))) / self.table[half, -1])


def _thinned(passages: Iterable[bytes]) -> list[bytes]:
    """Evenly spaced ones, in bounded memory."""
    kept, stride = [], 1
    for number, passage in enumerate(passages):
        if number % stride == 0:
            kept.append(passage)
        if len(kept) > _MOST_PASSAGES:
            kept, stride = kept[::2], 2 * stride
    return kept


def _score_part(part: Part, classifier: Path) -> None:
    model, rows = Classifier(np.asarray(np.load(classifier, "r"))), part.rows()
    scores = [
        model.score(text, int(row["digest"]) % 2) if row["opens"] and not row["dropped"] else np.nan
        for row, text in zip(rows, part.texts(), strict=True)
    ]
    save_array(part.file("scores"), np.array(scores, np.float32)[rows["opens"]])


def score_documents(spool: Spool, pool: Mask, good: Iterable[bytes], tasks: Tasks) -> Scores:
    """A document in pieces is judged by its first."""

    def half(parity: int) -> Iterable[bytes]:
        documents = np.flatnonzero(pool & (spool.digests % 2 == parity))
        rows = spool.first_rows[documents[:: 1 + len(documents) // _MOST_PASSAGES]]
        return spool.text.read(np.stack([spool.offsets[rows], spool.offsets[rows + 1]], axis=1))

    path = tasks.folder / "classifier"
    tasks.once("classifier", lambda: save_array(path, Classifier.train(good, [half(0), half(1)]).table))
    tasks.map("scoring", _score_part, [(part, path) for part in spool.parts])
    return np.concatenate([np.load(part.file("scores")) for part in spool.parts])


def resample(scores: Scores, digests: NDArray[np.uint64], alpha: float) -> Mask:
    """GPT-3's rule, `pareto(alpha) > 1 - score`, with the draw taken from the text so that copies get the same."""
    draws = (digests >> np.uint64(1) & np.uint64(2**24 - 1)) / 2**24
    return draws < (2 - scores.astype(np.float64).clip(max=1)) ** -alpha
