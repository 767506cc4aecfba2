"""Make a character or BPE tokenizer from text."""

import unicodedata
from collections import Counter
from collections.abc import Iterable

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from stoker.tokenizer.codec import Tokenizer
from stoker.tokenizer.definition import SEPARATOR, WORD_PATTERN, spell

MIN_VOCAB_SIZE = 257  # every byte, and the separator; the same for BPE and unigram
DISTINCT_BYTES = 2**23  # of the distinct words that a trainer sees
_SAMPLE_BYTES_PER_TOKEN = 2048
_LEAST_SAMPLE = 2**23
_LARGEST_SAMPLE = {"bpe": 2**27, "unigram": 2**26}  # the unigram trainer needs about 16 bytes for each


def sample_bytes(kind: str, vocab_size: int) -> int:
    """How much text to train a 'bpe' or 'unigram' tokenizer on."""
    return min(max(_LEAST_SAMPLE, _SAMPLE_BYTES_PER_TOKEN * vocab_size), _LARGEST_SAMPLE[kind])


def train_char(texts: Iterable[str], several_documents: bool) -> Tokenizer:
    """One token for each character, in code point order. Only several documents need a separator."""
    alphabet: set[str] = set()
    for text in texts:
        alphabet.update(text)
    vocab = {char: i for i, char in enumerate(sorted(alphabet))}
    # Naming an unknown token that is absent makes other readers fail on a new character, not drop it.
    backend = tokenizers.Tokenizer(models.BPE(vocab, [], unk_token="<character outside the vocabulary>"))
    backend.decoder = decoders.Fuse()
    if not several_documents:
        return Tokenizer(backend.to_str())
    backend.add_special_tokens([SEPARATOR])
    return Tokenizer(backend.to_str(), begin_id=len(vocab), end_id=len(vocab))


def train_bpe(texts: Iterable[str], vocab_size: int, several_documents: bool) -> Tokenizer:
    """Byte-level BPE (Sennrich et al. 2016; Radford et al. 2019), of at most `vocab_size` tokens."""
    from stoker.tokenizer.counting import common_words
    from stoker.tokenizer.merges import learn_merges

    words = _with_digits_apart(common_words(texts, DISTINCT_BYTES))
    byte_spellings = spell(bytes(range(256)))
    tokens = [SEPARATOR, *sorted(byte_spellings)]
    byte_ids = np.array([tokens.index(char) for char in byte_spellings])
    symbols = byte_ids[np.frombuffer(b"".join(words), np.uint8)]
    lengths, counts = np.fromiter(map(len, words), np.int64), np.fromiter(words.values(), np.int64)
    merges = learn_merges(tokens, symbols, lengths, counts, max(0, vocab_size - len(tokens)))
    tokens += [left + right for left, right in merges]

    vocab = {token: number for number, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, ignore_merges=True))
    backend.add_special_tokens([SEPARATOR])
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(WORD_PATTERN), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    separator = backend.token_to_id(SEPARATOR)
    return Tokenizer(backend.to_str(), begin_id=separator if several_documents else None, end_id=separator)


def _with_digits_apart(words: dict[str, int]) -> Counter[bytes]:
    """Each digit stays a token, as in Qwen and SmolLM2: Ollama cuts numbers so, whatever the model's file says."""
    pieces: Counter[bytes] = Counter()
    for word, count in words.items():
        is_number = unicodedata.category(word[0]).startswith("N")
        for piece in word if is_number else [word]:
            pieces[piece.encode()] += count
    return pieces
