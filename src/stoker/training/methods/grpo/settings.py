"""How completions are sampled, and how their rewards become a loss."""

from typing import Literal, Self

from pydantic import Field, model_validator

from stoker.config import Count, Section
from stoker.engine.sampling import MAX_CHOICES
from stoker.parallel import ParallelSettings
from stoker.training.stops import Stops


class ReinforceSettings(Section):
    reward: str | None = Field(None, min_length=1)  # FILE.py:NAME, or "answer" to check against each prompt's own
    group: int = Field(8, ge=2, le=MAX_CHOICES)  # the completions of each prompt, which are compared with one another
    max_tokens: Count = 256  # of a completion
    temperature: float = Field(1.0, ge=0.01, le=100)
    stop: Stops = ()
    kl: float = Field(0.04, ge=0)  # the weight of the divergence from the starting model; 0: that model is not kept
    equal: Literal["completions", "tokens"] = "completions"  # what weighs the same in the loss

    @model_validator(mode="after")
    def _has_a_reward(self) -> Self:
        if self.reward is None and (changed := self.model_dump(exclude_defaults=True)):
            raise ValueError(f"reinforce.{next(iter(changed))} needs a reward. Give --reward FILE.py:NAME.")
        return self

    def check(self, parallel: ParallelSettings) -> None:
        if self.reward and parallel.splits_model:
            raise ValueError(
                "With --reward each rank samples from the whole model, and parallel.tensor, parallel.pipeline, "
                "parallel.expert and parallel.zero=3 split it. "
                "Use parallel.zero=2, parallel.offload or an adapter to save memory."
            )
