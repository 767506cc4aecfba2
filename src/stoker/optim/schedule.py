"""The learning rate over a run, as a share of its peak."""

import math
from typing import Literal

from pydantic import Field

from stoker.config import Section


class Schedule(Section):
    """A linear warm-up, a plateau, then a cool-down. Lengths are shares of the run, so any budget fits."""

    kind: Literal["linear", "cosine"] = "linear"
    warmup: float = Field(0.02, ge=0, le=1)
    cooldown: float = Field(1.0, ge=0, le=1)  # it never begins before the warm-up ends
    floor: float = Field(0.0, ge=0, le=1)  # the share of the peak that the cool-down heads for

    def rate(self, step: int, steps: int) -> float:
        """The share of the peak rate for update number `step`, from 1 to `steps`. It is never 0."""
        warmup = round(self.warmup * steps)
        if step <= warmup:
            return step / warmup
        cooldown = min(round(self.cooldown * steps), steps - warmup)
        left = min(1.0, (steps - step + 1) / max(cooldown, 1))
        if self.kind == "cosine":
            left = (1 - math.cos(math.pi * left)) / 2
        return self.floor + (1 - self.floor) * left
