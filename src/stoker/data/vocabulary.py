"""Choosing and training the tokenizer of prepared data."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stoker.checkpoint.run_folder import RunFolder
from stoker.corpus import Origin, local_path
from stoker.corpus.examples import SIDES, ExamplePart, read_examples
from stoker.corpus.pipeline import Corpus
from stoker.corpus.selection import Selection
from stoker.data.mixture import mix
from stoker.data.model_tokenizer import of_model
from stoker.data.settings import DataSettings
from stoker.errors import StokerError
from stoker.messages import log, plural
from stoker.records import Example
from stoker.tokenizer import Tokenizer, open_tokenizer, sample_bytes, train_bpe, train_char, train_unigram
from stoker.tokenizer.extend_vocab import require_merges, with_characters, with_merges
from stoker.tokenizer.replies import PLAIN_WORDS

TRAINED = ("bpe", "unigram", "char")


def published(name: str, several_documents: bool) -> Tokenizer:
    """The tokenizer of any MODEL, or of prepared data."""
    run = RunFolder(local_path(name))
    best: Path | None = run.best() if run.path.is_dir() and run.exists() else None
    return open_tokenizer(str(best or name), several_documents)


def model_tokenizer(settings: DataSettings, base: Tokenizer | None) -> Tokenizer | None:
    """The tokenizer of the model that the data is for, with its stop tokens and template. None for a new one."""
    if base is None and settings.tokenizer not in TRAINED:
        base = of_model(settings.tokenizer)
    if settings.new_tokens:
        if base is None:
            raise StokerError("--new-tokens adds to a model's vocabulary, so it needs --from or --tokenizer MODEL.")
        require_merges(base)
    return base


def make_tokenizer(
    corpus: Corpus, origins: Sequence[Origin], settings: DataSettings, vocab_limit: int, base: Tokenizer | None
) -> Tokenizer:
    """`vocab_limit` caps the size that is chosen when the settings name none."""
    texts = [_of_documents(corpus.text, origins)] if corpus.text and len(corpus.text.train()) else []
    texts += [_of_examples(corpus.examples)] if corpus.examples else []
    size = sum(each.size for each in texts)

    def sample(limit: int) -> Iterator[str]:
        return (text for each in texts for text in each.sample(max(1, limit * each.size // size)))

    whole = chain(_documents(corpus.text), _messages(corpus.examples, SIDES), [PLAIN_WORDS] if corpus.examples else [])
    text = _Text(whole, sample, size)
    return (
        _grown(base, text, settings) if base else _trained(text, settings, vocab_limit, _are_several(corpus, origins))
    )


def _are_several(corpus: Corpus, origins: Sequence[Origin]) -> bool:
    """One text needs no token between documents."""
    if corpus.examples or corpus.text is None:
        return True
    if len(corpus.text.train()) > 1 or len(corpus.text.val) > 1:
        return True
    return not origins[0].is_val and bool(corpus.text.kept.sum() > 1)


def _documents(selection: Selection | None) -> Iterator[str]:
    pieces = (piece for part in selection.by_part() for piece in part.pieces()) if selection else ()
    return (piece.train + piece.val for piece in pieces if "reason" not in piece.note)


def _messages(parts: Sequence[ExamplePart], sides: Sequence[str]) -> Iterator[str]:
    for each in parts:
        for example, outcome in zip(read_examples(each.part), each.outcomes, strict=True):
            if outcome in sides and isinstance(example, Example):
                yield from example.texts()


def _of_documents(selection: Selection, origins: Sequence[Origin]) -> "_Sampled":
    return _Sampled(partial(_sample, selection, origins), int(np.diff(selection.train()).sum()))


def _of_examples(parts: Sequence[ExamplePart]) -> "_Sampled":
    size = max(1, sum(each.size * each.outcomes.count("train") // len(each.outcomes) for each in parts))
    return _Sampled(lambda limit: islice(_messages(parts, ["train"]), 0, None, 1 + size // limit), size)


class _Sampled(NamedTuple):
    sample: Callable[[int], Iterable[str]]
    size: int


class _Text(NamedTuple):
    whole: Iterable[str]  # with the validation text
    sample: Callable[[int], Iterable[str]]  # about this many bytes of the training text
    size: int  # the training text's bytes


def _trained(text: _Text, settings: DataSettings, vocab_limit: int, several: bool) -> Tokenizer:
    if settings.tokenizer not in TRAINED:
        return published(settings.tokenizer, several)
    if settings.tokenizer == "char":
        return train_char(text.whole, several)
    size = settings.vocab_size or min(vocab_limit, _vocab_for(text.size))
    train = train_bpe if settings.tokenizer == "bpe" else train_unigram
    tokenizer = train(text.sample(sample_bytes(settings.tokenizer, size)), size, several)
    if settings.vocab_size and tokenizer.vocab_size < size:
        log.warning("The text repeats enough for only %d of %d tokens.", tokenizer.vocab_size, size)
    return tokenizer


def _grown(base: Tokenizer, text: _Text, settings: DataSettings) -> Tokenizer:
    if base.kind == "char":
        grown = with_characters(base, text.whole)
    elif settings.new_tokens:
        grown = with_merges(base, text.sample(sample_bytes("bpe", 0)), settings.new_tokens, settings.ascii_tokens)
    else:
        return base
    if added := grown.vocab_size - base.vocab_size:
        log.info("Added %s to the vocabulary.", plural(added, "token"))
    if added < (settings.new_tokens or 0):
        message = f"The text repeats enough for only {added} of {settings.new_tokens} new tokens."
        if not settings.ascii_tokens:
            message += " They are only for other letters than English has, unless you set data.ascii_tokens=true."
        log.warning("%s", message)
    return grown


def _vocab_for(text_bytes: int) -> int:
    """A power of two that leaves an average token some hundreds of occurrences to be learnt from."""
    return 2 ** round(math.log2(max(512, math.sqrt(text_bytes), text_bytes / 1800)))


def _sample(selection: Selection, origins: Sequence[Origin], limit: int) -> Iterator[str]:
    """About `limit` bytes of training text, from each source by its share of the mixture as far as its text goes."""
    spans = [selection.train(source) for source in range(len(origins))]
    sizes = [int(np.diff(each).sum()) for each in spans]
    weights = [origin.weight if size else None for origin, size in zip(origins, sizes, strict=True)]
    mixture = mix([origin.name for origin in origins], sizes, weights)
    for component, text in zip(mixture, (each for each in spans if len(each)), strict=True):
        for window in selection.spool.sample(text, min(limit, sum(sizes)) * component.share + 1):
            # The trainer's time is quadratic in the length of a word, and DNA or base64 is one word.
            yield from (window[at : at + 4096] for at in range(0, len(window), 4096))
