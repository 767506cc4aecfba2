"""Add tokens to a model's vocabulary. Every id that it had stays as it was."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import tokenizers

from stoker.errors import StokerError
from stoker.tokenizer.codec import Tokenizer
from stoker.tokenizer.definition import SEPARATOR, steps, unspell

Pair = tuple[str, str]

_SPACE = "\u2581"  # SentencePiece's
_WORD = re.compile(f"{_SPACE}*[^{_SPACE}]{{1,256}}")
_MOST_WORDS = 200_000


def with_end_token(tokenizer: Tokenizer) -> Tokenizer:
    """A model of one long text in characters has no way to stop."""
    if tokenizer.end_id is not None:
        return tokenizer
    backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
    backend.add_special_tokens([SEPARATOR])
    return tokenizer.changed(definition=backend.to_str(), end_id=backend.token_to_id(SEPARATOR))


def with_characters(tokenizer: Tokenizer, texts: Iterable[str]) -> Tokenizer:
    """A character vocabulary with all the characters of `texts`."""
    alphabet = set[str]().union(*map(set, texts))
    return _grown(tokenizer, sorted(alphabet - tokenizer.parts()["model"]["vocab"].keys()))


def require_merges(tokenizer: Tokenizer) -> None:
    model = tokenizer.parts()["model"]
    if tokenizer.kind == "char":
        raise StokerError("A character model takes the new characters of its text by itself. Leave out --new-tokens.")
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise StokerError(
            f"--new-tokens adds merges to a byte-level or SentencePiece BPE, and this tokenizer ({model['type']}) "
            "is neither. Leave it out."
        )


def with_merges(tokenizer: Tokenizer, texts: Iterable[str], count: int, ascii_too: bool = False) -> Tokenizer:
    """Up to `count` more tokens, by going on with BPE's training (Sennrich et al. 2016) where it stopped.

    The new merges rank after the old ones. Unless `ascii_too`, they are learnt from words with other letters than
    English has, and each new token has a byte outside ASCII, so that no text in ASCII changes its ids.
    """
    require_merges(tokenizer)
    backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
    spelt = any(step["type"] == "ByteLevel" for step in steps(tokenizer.parts()["pre_tokenizer"]))

    def text_of(spelling: str) -> str:
        return (unspell(spelling) or b"").decode(errors="replace") if spelt else spelling.replace(_SPACE, " ")

    words = Counter(word for text in texts for word in _words(backend, text))
    words = Counter({word: n for word, n in words.items() if ascii_too or _has_other_letters(text_of(word))})
    if not spelt:  # a character that falls back to bytes must be a token before it can merge
        missing = Counter[str]()
        for word, n in words.items():
            missing.update({char: n for char in word if backend.token_to_id(char) is None and not char.isascii()})
        characters = [char for char, n in missing.most_common(count) if n > 1]
        tokenizer, count = _grown(tokenizer, characters), count - len(characters)
        backend = tokenizers.Tokenizer.from_str(tokenizer.definition)

    def allowed(*pair: str) -> bool:
        ids, joined = [backend.token_to_id(half) for half in pair], "".join(pair)
        odd = any(i is not None and tokenizer.fallback_byte(i) is not None for i in ids) or unknown in pair
        return not odd and backend.token_to_id(joined) is None and (ascii_too or not text_of(joined).isascii())

    unknown = getattr(backend.model, "unk_token", None)
    cut = [([token.value for token in backend.model.tokenize(word)], n) for word, n in words.most_common(_MOST_WORDS)]
    merges = _learn_merges(cut, count, allowed)
    return _grown(tokenizer, ["".join(pair) for pair in merges], merges)


def old_pieces(old: Tokenizer, new: Tokenizer) -> list[list[int]]:
    """For each token that `new` has added, the ids that `old` writes it with. None can write a new special token."""
    model = tokenizers.Tokenizer.from_str(old.definition).model
    special = {token["id"] for token in new.parts()["added_tokens"]}
    return [
        [] if token in special or old.kind == "char" else [piece.id for piece in model.tokenize(new.spelling(token))]
        for token in range(old.vocab_size, new.vocab_size)
    ]


def _words(backend: tokenizers.Tokenizer, text: str) -> list[str]:
    text = backend.normalizer.normalize_str(text) if backend.normalizer else text
    stretches = [each for each, _ in backend.pre_tokenizer.pre_tokenize_str(text)] if backend.pre_tokenizer else [text]
    return [word for stretch in stretches for word in _WORD.findall(stretch)]


def _has_other_letters(text: str) -> bool:
    return not text.isascii() and any(not c.isascii() and unicodedata.category(c)[0] in "LM" for c in text)


def _learn_merges(words: list[tuple[list[str], int]], count: int, allowed: Callable[[str, str], bool]) -> list[Pair]:
    """Each word is its tokens and its count."""
    from stoker.tokenizer.merges import learn_merges

    ids: dict[str, int] = {}
    symbols = np.fromiter((ids.setdefault(token, len(ids)) for word, _ in words for token in word), np.int64)
    lengths = np.array([len(word) for word, _ in words], np.int64)
    counts = np.array([times for _, times in words], np.int64)
    return learn_merges(list(ids), symbols, lengths, counts, count, allowed, ties_by_spelling=True)


def _grown(tokenizer: Tokenizer, tokens: Sequence[str], merges: Sequence[Pair] = ()) -> Tokenizer:
    if not tokens:
        return tokenizer
    parts = tokenizer.parts()
    model = parts["model"]
    # The library numbers the added tokens that are not in the model's vocabulary from its end, which now moves.
    model["vocab"] |= {token["content"]: token["id"] for token in parts["added_tokens"]}
    model["vocab"] |= {token: tokenizer.vocab_size + number for number, token in enumerate(tokens)}
    model["merges"] += map(list, merges)
    return tokenizer.changed(definition=json.dumps(parts, ensure_ascii=False))
