"""How text becomes prepared data."""

from typing import Self

from pydantic import Field, model_validator

from stoker.config import Count
from stoker.corpus import CleaningSettings
from stoker.tokenizer import MIN_VOCAB_SIZE

USUAL_VOCAB_LIMIT = 32768


class DataSettings(CleaningSettings):
    tokenizer: str = Field("bpe", min_length=1)  # bpe, unigram, char, or a model whose tokenizer to use
    vocab_size: Count | None = None  # None: chosen from the size of the text and of the model
    new_tokens: Count | None = None  # to add to the vocabulary of a model's tokenizer
    ascii_tokens: bool = False  # let those be any words, which changes how English is cut too
    chat_template: str | None = Field(None, min_length=1)  # Jinja; None: the model's own, or else a plain one

    @model_validator(mode="after")
    def _vocabulary_fits(self) -> Self:
        if self.vocab_size and self.tokenizer not in ("bpe", "unigram"):
            origin = "the text" if self.tokenizer == "char" else self.tokenizer
            raise ValueError(f"--vocab-size is for --tokenizer bpe and unigram. This vocabulary comes from {origin}.")
        if self.new_tokens and self.new_tokens > 2**18:
            raise ValueError(f"--new-tokens must be at most {2**18:,}.")
        if self.vocab_size and not MIN_VOCAB_SIZE <= self.vocab_size <= 2**20:
            raise ValueError(f"--vocab-size must be from {MIN_VOCAB_SIZE} (each byte and a separator) to {2**20:,}.")
        return self
