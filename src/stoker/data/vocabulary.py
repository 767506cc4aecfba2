"""Choosing and training the tokenizer of prepared data."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from stoker.corpus import Origin, Selection, local_path
from stoker.data.mixture import mix
from stoker.data.settings import DataSettings
from stoker.messages import log
from stoker.store.run import RunFolder
from stoker.tokenizer import Tokenizer, open_tokenizer, sample_bytes, train_bpe, train_char, train_unigram

TRAINED = ("bpe", "unigram", "char")


def published(name: str, several_documents: bool) -> Tokenizer:
    """The tokenizer of any MODEL, or of prepared data."""
    run = RunFolder(local_path(name))
    best: Path | None = run.best() if run.path.is_dir() and run.exists() else None
    return open_tokenizer(str(best or name), several_documents)


def make_tokenizer(
    selection: Selection, origins: Sequence[Origin], settings: DataSettings, vocab_limit: int, several: bool
) -> Tokenizer:
    """`vocab_limit` caps the size that is chosen when the settings name none."""
    if settings.tokenizer not in TRAINED:
        return published(settings.tokenizer, several)
    if settings.tokenizer == "char":
        pieces = (piece for share in selection.shares() for piece in share.pieces() if "reason" not in piece.note)
        return train_char((piece.train + piece.val for piece in pieces), several)
    size = settings.vocab_size or min(vocab_limit, _vocab_for(int(np.diff(selection.train()).sum())))
    train = train_bpe if settings.tokenizer == "bpe" else train_unigram
    tokenizer = train(_sample(selection, origins, sample_bytes(settings.tokenizer, size)), size, several)
    if settings.vocab_size and tokenizer.vocab_size < size:
        log.warning("The text repeats enough for only %d of %d tokens.", tokenizer.vocab_size, size)
    return tokenizer


def _vocab_for(text_bytes: int) -> int:
    """A power of two that leaves an average token about 64 occurrences to be learnt from."""
    return 2 ** round(math.log2(max(512, text_bytes / 256)))


def _sample(selection: Selection, origins: Sequence[Origin], limit: int) -> Iterator[str]:
    """About `limit` bytes of training text, from each source by its share of the mixture as far as its text goes."""
    spans = [selection.train(source) for source in range(len(origins))]
    sizes = [int(np.diff(each).sum()) for each in spans]
    mixture = mix([origin.name for origin in origins], sizes, [origin.weight for origin in origins])
    for ingredient, text in zip(mixture, (each for each in spans if len(each)), strict=True):
        for window in selection.spool.sample(text, min(limit, sum(sizes)) * ingredient.share + 1):
            # The trainer's time is quadratic in the length of a word, and DNA or base64 is one word.
            yield from (window[at : at + 4096] for at in range(0, len(window), 4096))
