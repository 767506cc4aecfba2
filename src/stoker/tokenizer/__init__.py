"""Train or open tokenizers, encode text and chats, and decode text as it is generated. Trainers load on first use."""

from typing import TYPE_CHECKING

from stoker.startup import lazy_names
from stoker.tokenizer.codec import Tokenizer
from stoker.tokenizer.definition import MIN_VOCAB_SIZE
from stoker.tokenizer.loading import open_tokenizer
from stoker.tokenizer.streaming import StreamDecoder

if TYPE_CHECKING:
    from stoker.tokenizer.training import bytes_per_token, sample_bytes, train_bpe, train_char, train_unigram
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "bytes_per_token": "training",
            "sample_bytes": "training",
            "train_bpe": "training",
            "train_char": "training",
            "train_unigram": "training",
        },
    )

__all__ = [
    "MIN_VOCAB_SIZE",
    "StreamDecoder",
    "Tokenizer",
    "bytes_per_token",
    "open_tokenizer",
    "sample_bytes",
    "train_bpe",
    "train_char",
    "train_unigram",
]
