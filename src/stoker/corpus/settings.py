"""How text is read, cleaned and split."""

from typing import Literal, Self

from pydantic import Field, model_validator

from stoker.config import Count, Section


class CleaningSettings(Section):
    text_field: str | None = None
    clean: Literal["none", "basic", "web"] = "basic"
    language: str = "en"  # those that `web` keeps, with commas between, or "any"
    similarity: float = Field(0.7, ge=0.5, le=1)  # the Jaccard similarity from which documents are near duplicates
    repeat_bytes: int | None = Field(None, ge=32, le=10_000)  # remove repeated passages of at least this length
    quality_alpha: float = Field(9.0, gt=0)  # the higher, the fewer documents of low quality stay
    val_fraction: float = Field(0.1, gt=0, le=0.5)
    val_max_bytes: Count = 1_000_000

    @model_validator(mode="after")
    def _languages_are_for_the_web(self) -> Self:
        if self.language != "en" and self.clean != "web":
            raise ValueError("--language is for --clean web. The other levels keep every language.")
        return self

    @property
    def languages(self) -> list[str]:
        codes = [code.strip().lower() for code in self.language.split(",")]
        return [] if "any" in codes else codes
