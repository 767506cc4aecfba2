"""Train tokenizers, encode text, and decode it as it is generated."""

from stoker.tokenizer.codec import StreamDecoder, Tokenizer
from stoker.tokenizer.training import MIN_BPE_SIZE, train_bpe, train_char

__all__ = ["MIN_BPE_SIZE", "StreamDecoder", "Tokenizer", "train_bpe", "train_char"]
