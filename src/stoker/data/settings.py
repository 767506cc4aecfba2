"""How text becomes prepared data."""

from collections.abc import Sequence
from typing import Any, Self

from pydantic import Field, model_validator

from stoker.config import Count
from stoker.corpus import CleaningSettings
from stoker.records.fields import Roles, assignments, listed_names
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


def data_flags(
    tokenizer: str | None,
    vocab_size: int | str | None,
    new_tokens: int | str | None,
    chat_template: str | None,
    text_field: str | None,
    clean: str | None,
    language: str | None,
    repeats: int | None,
) -> dict[str, Any]:
    """The settings behind the arguments that `prepare` and `train` share."""
    flags = {"tokenizer": tokenizer, "vocab_size": vocab_size, "text_field": text_field, "clean": clean}
    flags |= {"language": language, "repeat_bytes": repeats, "new_tokens": new_tokens, "chat_template": chat_template}
    return {f"data.{key}": value for key, value in flags.items() if value is not None}


def field_flags(field: Roles | None, ignore_field: Sequence[str] | None) -> dict[str, Any]:
    flags = {"data.field": assignments(field), "data.ignore_field": listed_names(ignore_field)}
    return {key: list(value) for key, value in flags.items() if value}
