"""What a student takes from its teacher."""

from typing import Self

from pydantic import Field, model_validator

from stoker.config import Count, Section
from stoker.parallel import ParallelSettings
from stoker.training.stops import Stops


class DistillSettings(Section):
    teacher: str | None = Field(None, min_length=1)  # a MODEL
    soft: float | None = Field(None, ge=0, le=1)  # the soft targets' share of the loss; None: 0.5, and 0 with answers
    temperature: float = Field(1.0, ge=0.1, le=100)  # of both models, in the soft targets
    layers: Count | None = None  # the student starts as this many of the teacher's layers
    answers: int = Field(0, ge=0, le=128)  # the sources are prompts, and the teacher answers each this many times
    answer_tokens: Count = 512  # the longest answer
    answer_stop: Stops = ()  # for a teacher that does not stop by itself
    answer_temperature: float | None = Field(None, ge=0, le=100)  # None: 0 for one answer, and 1 for several

    @property
    def share(self) -> float:
        return (0.0 if self.answers else 0.5) if self.soft is None else self.soft

    @property
    def sampling_temperature(self) -> float:
        return float(self.answers > 1) if self.answer_temperature is None else self.answer_temperature

    @model_validator(mode="after")
    def _has_a_use(self) -> Self:
        changed = self.model_dump(exclude_defaults=True)
        if changed and self.teacher is None:
            raise ValueError(f"distill.{next(iter(changed))} needs a teacher. Give --teacher MODEL.")
        if not self.answers and (unused := [key for key in changed if key.startswith("answer_")]):
            raise ValueError(f"distill.{unused[0]} is for the teacher's answers. Set distill.answers=1 as well.")
        if self.teacher and not (self.share or self.layers or self.answers):
            raise ValueError("With distill.soft=0, the teacher has no part. Set distill.layers or distill.answers.")
        if self.answers > 1 and not self.sampling_temperature:
            raise ValueError("At distill.answer_temperature=0 all answers to a prompt are the same. Raise it.")
        return self

    def check(self, parallel: ParallelSettings) -> None:
        if self.teacher and self.share and parallel.tensor > 1:
            raise ValueError(
                "Soft targets need a token's whole row of logits on one device, and parallel.tensor splits it. "
                "Use parallel.zero or parallel.pipeline with --teacher."
            )
