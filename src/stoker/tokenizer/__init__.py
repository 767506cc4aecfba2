"""Train or open tokenizers, encode text and chats, and decode text as it is generated."""

from stoker.tokenizer.codec import Tokenizer
from stoker.tokenizer.compression import bytes_per_token
from stoker.tokenizer.loading import open_tokenizer
from stoker.tokenizer.streaming import StreamDecoder
from stoker.tokenizer.training import MIN_VOCAB_SIZE, sample_bytes, train_bpe, train_char
from stoker.tokenizer.unigram import train_unigram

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
