"""Make a unigram tokenizer with byte fallback from text."""

import io
import re
from collections import Counter
from collections.abc import Iterable

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from stoker.tokenizer.codec import Tokenizer
from stoker.tokenizer.definition import FALLBACK_TOKENS, SEPARATOR, WORD_PATTERN
from stoker.tokenizer.training import DISTINCT_BYTES, MIN_VOCAB_SIZE

# SentencePiece gives these characters meanings of its own, so control codes stand in for them while it trains.
_RESERVED = " \t\n\r\0\u2581\u2585"
_STAND_INS = "\1\2\3\4\5\6\7"
_HIDE, _SHOW = str.maketrans(_RESERVED, _STAND_INS), str.maketrans(_STAND_INS, _RESERVED)


def train_unigram(texts: Iterable[str], vocab_size: int, several_documents: bool) -> Tokenizer:
    """A unigram language model (Kudo 2018) of at most `vocab_size` tokens, in which other characters are bytes.

    It is lossless because nothing is normalised, a space is spelt as itself, and the word rule cuts the
    spelling of the separator and of every fallback token apart.
    """
    from stoker.tokenizer.counting import common_words

    room = vocab_size - MIN_VOCAB_SIZE
    words = _learnable(common_words(texts, DISTINCT_BYTES), alphabet_size=room // 2)
    pieces = _learn(words, room) if words else []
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


def _learn(words: Counter[str], size: int) -> list[tuple[str, float]]:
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
