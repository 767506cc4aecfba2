"""Gopher's quality rules."""

import numpy as np

from stoker.compiled import compiled
from stoker.corpus.web.characters import LETTER, PUNCTUATION, Kinds
from stoker.corpus.web.words import Integers, Words, key_of

TOO_LONG = "gopher: too many words"
MIN_WORDS, MAX_WORDS = 50, 100_000
STOP_WORDS = ("the", "be", "to", "of", "and", "that", "have", "with")

_STOP_KEYS = np.array([key_of(word) for word in STOP_WORDS], np.int64)
_ENGLISH_WORD_LENGTH = (3.0, 10.0)
# Wide enough for Chinese at one end and Greenlandic at the other.
_ANY_WORD_LENGTH = (1.5, 25.0)


def check_length(words: Words) -> str | None:
    count = len(words.kinds) - np.count_nonzero(words.kinds & PUNCTUATION)
    if count < MIN_WORDS:
        return "gopher: too few words"
    return TOO_LONG if count > MAX_WORDS else None


def check(text: str, words: Words, english: bool) -> str | None:
    """The first rule of Rae et al. 2021, appendix A.1.1, that a document breaks, if it passed `check_length`."""
    tokens = len(words.keys)
    count, characters, alphabetic, stop_words = _count(words.lengths, words.keys, words.kinds)
    shortest, longest = _ENGLISH_WORD_LENGTH if english else _ANY_WORD_LENGTH
    if characters / count < shortest:
        return "gopher: words too short"
    if characters / count > longest:
        return "gopher: words too long"
    if text.count("#") / tokens > 0.1:
        return "gopher: too many hash signs"
    ellipses = text.count("...") + text.count("…")
    if ellipses / tokens > 0.1:
        return "gopher: too many ellipses"
    lines = text.splitlines()
    if sum(line.lstrip().startswith(("•", "-")) for line in lines) / len(lines) > 0.9:
        return "gopher: mostly bullet points"
    if ellipses and sum(line.rstrip().endswith(("...", "…")) for line in lines) / len(lines) > 0.3:
        return "gopher: lines end in ellipses"
    # How much punctuation is normal depends on the language, so only English is charged for it.
    if alphabetic / (tokens if english else count) < 0.8:
        return "gopher: too few alphabetic words"
    if english and stop_words.bit_count() < 2:
        return "gopher: too few stop words"
    return None


@compiled
def _count(lengths: Integers, keys: Integers, kinds: Kinds) -> tuple[int, int, int, int]:
    """Words other than punctuation, their characters, those with a letter, and a bit for each stop word seen."""
    count = characters = alphabetic = stop_words = 0
    for word in range(len(keys)):
        if not kinds[word] & PUNCTUATION:
            count += 1
            characters += lengths[word]
            alphabetic += kinds[word] & LETTER != 0
            for bit in range(len(_STOP_KEYS)):
                stop_words |= (keys[word] == _STOP_KEYS[bit]) << bit
    return count, characters, alphabetic, stop_words
