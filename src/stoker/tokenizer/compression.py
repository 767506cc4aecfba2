"""How many bytes of text a token holds, by vocabulary size and source."""

import json
from collections.abc import Mapping, Sequence

from stoker.tokenizer.codec import Tokenizer
from stoker.tokenizer.training import MIN_VOCAB_SIZE


def bytes_per_token(tokenizer: Tokenizer, samples: Mapping[str, Sequence[str]]) -> dict[int, dict[str, float]]:
    """By rising vocabulary size, then by source. A source with no tokens is left out.

    Stoker's BPE and unigram tokenizers are also measured at each power of two below their size.
    """
    powers = range(MIN_VOCAB_SIZE.bit_length(), (tokenizer.vocab_size - 1).bit_length())
    smaller = [2**power for power in powers] if tokenizer.kind in ("bpe", "unigram") else []
    table = {size: _measure(_first_tokens(tokenizer, size), samples) for size in smaller}
    return table | {tokenizer.vocab_size: _measure(tokenizer, samples)}


def _measure(tokenizer: Tokenizer, samples: Mapping[str, Sequence[str]]) -> dict[str, float]:
    tokenizer.expect(sum(len(text) for texts in samples.values() for text in texts))
    tokens = {source: sum(len(tokenizer.encode_array(text)) for text in texts) for source, texts in samples.items()}
    return {name: sum(len(text.encode()) for text in samples[name]) / count for name, count in tokens.items() if count}


def _first_tokens(tokenizer: Tokenizer, size: int) -> Tokenizer:
    """BPE's ids are in the order of learning, and unigram's in order of probability."""
    parts = tokenizer.parts()
    model = parts["model"]
    parts["added_tokens"] = [token for token in parts["added_tokens"] if token["id"] < size]
    if tokenizer.kind == "unigram":
        model["vocab"] = model["vocab"][:size]
    else:
        vocab = model["vocab"] = {spelling: i for spelling, i in model["vocab"].items() if i < size}
        model["merges"] = [[a, b] for a, b in model["merges"] if a + b in vocab and a in vocab and b in vocab]
    return Tokenizer(json.dumps(parts))
