"""The learning rate over a run, as a share of its peak."""

import math
from typing import Literal

from pydantic import Field

from stoker.config import Count, Section


class Schedule(Section):
    """A linear warm-up, a plateau, then a cool-down. Lengths are shares of the run, so any budget fits."""

    kind: Literal["linear", "cosine"] = "linear"
    warmup: float = Field(0.02, ge=0, le=1)
    cooldown: float = Field(1.0, ge=0, le=1)  # it never begins before the warm-up ends
    floor: float = Field(0.0, ge=0, le=1)  # the share of the peak that the cool-down heads for
    batch_scaling: Literal["none", "sqrt", "linear"] = "none"  # how the rate follows the size of each step's batch
    tuned_batch_size: Count | None = None  # the batch that optimizer.lr suits; None: train.batch_size
    first_window: Count | None = None  # the most positions that a token attends to early in the run
    window_share: float = Field(0.5, gt=0, lt=1)  # of the run, in which that holds

    def for_batch(self, size: int, full_size: int) -> float:
        """The factor on the rate: linear (Goyal et al. 2017), or the root, which suits Adam (Malladi et al. 2022)."""
        exponent = {"none": 0, "sqrt": 0.5, "linear": 1}[self.batch_scaling]
        return (size / (self.tuned_batch_size or full_size)) ** exponent

    def warmup_steps(self, steps: int) -> int:
        return round(self.warmup * steps)

    def plateau_end(self, steps: int) -> int:
        """The last step before the cool-down."""
        return max(steps - round(self.cooldown * steps), self.warmup_steps(steps))

    def rate(self, step: float, steps: int, stride: float = 1) -> float:
        """The share of the peak rate for update number `step`, from 1 to `steps`. It is never 0.

        An update may stand for more or less than one step of the schedule. It then covers `stride` of them.
        """
        warmup = self.warmup_steps(steps)
        if step <= warmup:
            return step / warmup
        cooldown = steps - self.plateau_end(steps)
        left = min(1.0, (steps - step + stride) / max(cooldown, 1))
        if self.kind == "cosine":
            left = (1 - math.cos(math.pi * left)) / 2
        return self.floor + (1 - self.floor) * left
