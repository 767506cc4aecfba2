"""What the training loop shares with those that watch it and steer it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from stoker.errors import StokerError
from stoker.scoring import Score

if TYPE_CHECKING:
    from stoker.training.trainer import Trainer


@dataclass(frozen=True)
class Rewarded(Score):
    reward: float  # the mean on the held-out prompts


def read_score(stored: dict[str, Any]) -> Score:
    return (Rewarded if "reward" in stored else Score)(**stored)


@dataclass
class State:
    """With the weights and the moments, this is all that a checkpoint needs."""

    step: int = 0
    cursor: int = 0  # the index of the next sample
    train_seconds: float = 0.0
    val: Score | None = None  # of the weights as they are now
    retries: int = 0  # how many of the guard's retries these weights already follow
    detector: dict[str, Any] | None = None  # what the guard has learnt of the steps so far


@dataclass(frozen=True)
class StepRecord:
    step: int
    loss: float
    lr: float
    grad_norm: float | None  # None: it overflowed in fp16, and the update was skipped
    tokens: int  # since the start of the run
    skipped: bool = False  # the gradient was not finite, so nothing changed

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss + (self.grad_norm or 0))


Notes = Callable[[StepRecord], dict[str, float]]  # what else there is to log of a step, such as its reward


class NotFiniteError(StokerError):
    """All ranks raise it together."""


class Callback:
    """Watches the loop, and may have it pause between steps. Time in a pause is not training time."""

    def on_step_end(self, record: StepRecord) -> None:
        """Called for each step in order. On a GPU it lags a few steps, so that nothing has to wait."""

    def should_sync(self, step: int) -> bool:
        return False

    def on_sync(self, trainer: "Trainer") -> None:
        """Called on every callback, in order, when any asked for a pause and after the last step."""


class Pilot:
    """Chooses each step's samples and rate, and answers trouble. This one goes straight on, and gives up."""

    def prepare(self) -> None:
        """Called before the first step, and after each pause."""

    def steer(self, state: State) -> tuple[int, float]:
        """For the next step: its first sample, and a factor on its rate."""
        return state.cursor, 1.0

    def observe(self, record: StepRecord) -> bool:
        """As for a callback. Returns whether training can go on."""
        return record.finite

    def should_sync(self, step: int) -> bool:
        return False

    def review(self, finite: bool) -> bool:
        """At a pause, given whether the weights are finite. Returns whether the callbacks may have them."""
        return True

    def rescue(self, error: NotFiniteError) -> None:
        raise error
