"""How a task is put to a model."""

import re
from typing import Any

from pydantic import Field, field_validator

from stoker.config import Count, Section
from stoker.corpus.settings import FieldNames
from stoker.records import Reading


class TaskSettings(Section):
    limit: int | None = Field(None, gt=0)  # score only the first rows
    shots: int = Field(0, ge=0, le=1024)  # solved examples before each question
    examples: str | None = None  # the file of those; None: the task's other rows
    template: str | None = None  # the prompt, with fields in braces
    separator: str | None = None  # between a prompt and its answer; None: a space, unless one is there
    chat: bool = False  # ask as the user of a chat
    max_tokens: int = Field(256, gt=0)  # of a generated answer
    stop: tuple[str, ...] | None = None  # None: at the start of another question
    answer: str | None = None  # a regular expression: its last match in a reply is the final answer
    field: FieldNames = ()  # each is ROLE=NAME
    ignore_field: FieldNames = ()
    seed: int = Field(0, ge=0, lt=2**63)  # of the examples and of any sampling

    @field_validator("stop", "files", mode="before", check_fields=False)
    @classmethod
    def _listed(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @field_validator("answer")
    @classmethod
    def _compiles(cls, answer: str) -> str:
        try:
            return re.compile(answer).pattern
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"it is no regular expression: {error}") from None

    def reading(self) -> Reading:
        return Reading(self.field, self.ignore_field)

    @property
    def pattern(self) -> re.Pattern[str] | None:
        return None if self.answer is None else re.compile(self.answer)


class TrainingTasks(TaskSettings):
    """The tasks that a run is scored on as it goes."""

    files: tuple[str, ...] = ()
    every_steps: Count | None = None  # None: up to 10 times, at a small share of the training's cost
    limit: int | None = Field(500, gt=0)
