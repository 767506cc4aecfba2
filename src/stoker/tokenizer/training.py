"""Train a character, BPE or unigram tokenizer, and measure how many bytes of text its tokens hold."""

import io
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from stoker.tokenizer.codec import Tokenizer
from stoker.tokenizer.definition import FALLBACK_TOKENS, MIN_VOCAB_SIZE, SEPARATOR, WORD_PATTERN, spell

DISTINCT_BYTES = 2**23  # of the distinct words that a trainer sees
_SAMPLE_BYTES_PER_TOKEN = 2048
_LEAST_SAMPLE = 2**23
_LARGEST_SAMPLE = {"bpe": 2**27, "unigram": 2**26}  # the unigram trainer needs about 16 bytes for each

# SentencePiece gives these characters meanings of its own, so control codes stand in for them while it trains.
_RESERVED = " \t\n\r\0\u2581\u2585"
_STAND_INS = "\1\2\3\4\5\6\7"
_HIDE, _SHOW = str.maketrans(_RESERVED, _STAND_INS), str.maketrans(_STAND_INS, _RESERVED)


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


def _with_digits_apart(words: dict[str, int]) -> dict[bytes, int]:
    """Each digit stays a token, as in Qwen and SmolLM2: Ollama cuts numbers so, whatever the model's file says."""
    pieces: dict[bytes, int] = {}
    for word, count in words.items():
        if unicodedata.category(word[0])[0] == "N":
            for digit in map(str.encode, word):
                pieces[digit] = pieces.get(digit, 0) + count
        else:
            pieces[word.encode()] = count
    return pieces


def train_unigram(texts: Iterable[str], vocab_size: int, several_documents: bool) -> Tokenizer:
    """A unigram language model (Kudo 2018) of at most `vocab_size` tokens, in which other characters are bytes.

    It is lossless because nothing is normalised, a space is spelt as itself, and the word rule cuts the
    spelling of the separator and of every fallback token apart.
    """
    from stoker.tokenizer.counting import common_words

    room = vocab_size - MIN_VOCAB_SIZE
    words = _learnable(common_words(texts, DISTINCT_BYTES), alphabet_size=room // 2)
    pieces = _learn_pieces(words, room) if words else []
    vocab = [(spelling, 0.0) for spelling in [SEPARATOR, *FALLBACK_TOKENS]] + pieces
    # The model must name an unknown token, though with every byte present it never gives one.
    backend = tokenizers.Tokenizer(models.Unigram(vocab, unk_id=0, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(WORD_PATTERN), behavior="isolated")
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens([SEPARATOR])
    return Tokenizer(backend.to_str(), begin_id=0 if several_documents else None, end_id=0)


def _learnable(words: dict[str, int], alphabet_size: int) -> Counter[str]:
    """The words, cut at the characters that are too rare to get a token."""
    characters: Counter[str] = Counter()
    for word, count in words.items():
        for char in word:
            characters[char] += count
    alphabet = [char for char, count in characters.most_common(alphabet_size) if count > 1 and char not in _STAND_INS]
    runs: Counter[str] = Counter()
    if not alphabet:
        return runs
    run = re.compile(f"[{re.escape(''.join(alphabet))}]+")
    for word, count in words.items():
        for found in run.findall(word):
            runs[found] += count
    return runs


def _learn_pieces(words: Counter[str], size: int) -> list[tuple[str, float]]:
    """Pieces and their log-probabilities, the likeliest first."""
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.Train(
        sentence_iterator=(f"{word.translate(_HIDE)}\t{count}" for word, count in sorted(words.items())),
        input_format="tsv",
        model_writer=model,
        vocab_size=size + 1,  # with its own unknown token
        hard_vocab_limit=False,
        bos_id=-1,
        eos_id=-1,
        character_coverage=1.0,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        split_by_unicode_script=False,
        split_by_number=False,
        num_threads=1,  # its sums, and so its vocabulary, depend on the number of threads
        minloglevel=2,
    )
    learnt = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    # Multiples of 1/1024 pass through JSON and add up exactly, so every reader breaks ties alike.
    pieces = [
        (learnt.IdToPiece(i).translate(_SHOW), round(learnt.GetScore(i) * 1024) / 1024) for i in range(1, len(learnt))
    ]
    return sorted(pieces, key=lambda piece: (-piece[1], piece[0]))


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
