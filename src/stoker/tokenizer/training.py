"""Make a character or BPE tokenizer from text."""

import unicodedata
from collections.abc import Iterable, Iterator

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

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

    backend = tokenizers.Tokenizer(models.BPE(ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.CharDelimiterSplit(" ")
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[SEPARATOR],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(_spelt_out(common_words(texts, DISTINCT_BYTES)), trainer)
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(WORD_PATTERN), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    separator = backend.token_to_id(SEPARATOR)
    return Tokenizer(backend.to_str(), begin_id=separator if several_documents else None, end_id=separator)


def _spelt_out(words: dict[str, int]) -> Iterator[str]:
    """The trainer takes text, not counts. No byte-level spelling has a space in it."""
    for word, count in words.items():
        # Each digit stays a token, as in Qwen and SmolLM2: Ollama cuts numbers so, whatever the model's file says.
        pieces = list(word) if unicodedata.category(word[0]).startswith("N") else [word]
        spelt = "".join(spell(piece.encode()) + " " for piece in pieces)
        for done in range(0, count, 256):
            yield spelt * min(256, count - done)
