"""How text is read, cleaned and split."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from stoker.config import Count, Section
from stoker.records.fields import Format, Reading, assignments

# The type of `field` and `ignore_field`, which also take one name alone, or a mapping from roles to names.
FieldNames = Annotated[
    tuple[str, ...], BeforeValidator(lambda given: assignments(given) if isinstance(given, str | Mapping) else given)
]


class FieldSettings(Section):
    """What the user says about the fields of records."""

    text_field: str | None = None
    field: FieldNames = ()  # each is ROLE=NAME
    ignore_field: FieldNames = ()

    @model_validator(mode="after")
    def _roles_are_known(self) -> Self:
        self.reading()
        return self

    def reading(self, for_model: bool = False) -> Reading:
        return Reading.of(self.text_field, self.field, self.ignore_field, for_model=for_model)


class CleaningSettings(FieldSettings):
    format: Format = "auto"  # whether records are read as text or as examples
    clean: Literal["none", "basic", "web"] = "basic"
    language: str = "en"  # those that `web` keeps, with commas between, or "any"
    similarity: float = Field(0.7, ge=0.5, le=1)  # the Jaccard similarity from which documents are near duplicates
    repeat_bytes: int | None = Field(None, ge=32, le=10_000)  # remove repeated passages of at least this length
    quality_alpha: float = Field(9.0, gt=0)  # the higher, the fewer documents of low quality stay
    val_fraction: float = Field(0.1, ge=0, le=0.5)  # 0 holds nothing out
    val_max_bytes: Count = 1_000_000

    @model_validator(mode="after")
    def _languages_are_for_the_web(self) -> Self:
        if self.language != "en" and self.clean != "web":
            raise ValueError("--language is for --clean web. The other levels keep every language.")
        return self

    def reading(self, for_model: bool = False) -> Reading:
        return Reading.of(self.text_field, self.field, self.ignore_field, self.format, for_model)

    @property
    def languages(self) -> list[str]:
        codes = [code.strip().lower() for code in self.language.split(",")]
        return [] if "any" in codes else codes
