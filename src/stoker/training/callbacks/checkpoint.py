"""When a run saves, and which checkpoints it keeps."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict

from stoker.registry import register
from stoker.training.callback import Callback, RunContext
from stoker.training.checkpointer import keeps_fallbacks
from stoker.training.trainer import Trainer

_FIRST_SAVE_SECONDS = 60.0  # that save measures what one costs
_SHORTEST_INTERVAL = 30.0


def daly_interval(cost: float, between_failures: float) -> float:
    """Return the time between saves that loses the least: Young's √(2 δ M), with the next terms of Daly 2006."""
    if cost >= 2 * between_failures:
        return between_failures
    ratio = cost / (2 * between_failures)
    return math.sqrt(2 * cost * between_failures) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - cost


def fallbacks(saved: Sequence[int], earliest: int) -> list[int]:
    """Return the checkpoint that a rollback to step `earliest` needs, and the next, which will take its place."""
    return [step for step in saved if step <= earliest][-1:] + [step for step in saved if step > earliest][:1]


@register("callback", "checkpoint")
class Checkpoints(Callback):
    """Saves on schedule, after each validation, before the cool-down, at the end and on a stop."""

    order = 70

    def __init__(self, run: RunContext) -> None:
        assert run.trainer.checkpointer
        self._run = run
        self._saver = run.trainer.checkpointer.saver
        self._settings = run.settings.checkpoint
        self._interval = self._settings.every_time or _FIRST_SAVE_SECONDS
        self._saved_at = math.inf
        self._cost = math.inf  # the first save also makes its buffer, so the cheapest is the cost

    @property
    def _plateau_end(self) -> int:
        if (stage := self._run.method.stage) and stage.end < 1:  # a teacher is never extended
            return 0
        return self._run.plan.plateau_end(self._run.settings.schedule)

    def on_train_start(self, trainer: Trainer) -> None:
        self._saved_at = time.monotonic()

    def should_sync(self, step: int) -> bool:
        if not self._settings.save:
            return False
        self._saver.check()
        regular = any(every and step % every == 0 for every in (self._settings.every_steps, self._settings.keep_every))
        overdue = time.monotonic() - self._saved_at >= self._interval
        return regular or overdue or step in (self._plateau_end, self._run.steps)

    def on_sync(self, trainer: Trainer) -> None:
        trainer.agree_on_stop()  # an earlier callback may have asked for it in this very sync
        wanted = bool(trainer.state.val) or trainer.stopping or self.should_sync(trainer.state.step)
        if self._settings.save and trainer.dist.any(wanted):
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        step = trainer.state.step
        trainer.state.callbacks = trainer.callback_states.collect()
        state = asdict(trainer.state)
        if self._settings.keep_every and step % self._settings.keep_every == 0:
            state["pinned"] = True
        earliest_rollback = None
        if trainer.guard and step < self._run.steps and keeps_fallbacks(trainer.settings, self._run.steps):
            earliest_rollback = trainer.guard.earliest_rollback_step()
        plateau_end = self._plateau_end  # the writing thread must not read a plan that may be changing
        start = time.monotonic()
        released = None

        def on_written(seconds: float) -> None:
            """Only the main rank's writing thread calls it, so that rank keeps the time for all."""
            held = (released or time.monotonic()) - start  # a save that is not in the background still holds training
            self._run.logger.event("save", step=step, held_seconds=round(held, 3), seconds=round(seconds, 3))
            self._prune(plateau_end, earliest_rollback)
            self._cost = min(self._cost, held)
            best = daly_interval(self._cost, self._settings.failure_time / self._run.settings.parallel.devices)
            self._interval = self._settings.every_time or max(best, 2 * seconds, _SHORTEST_INTERVAL)

        self._saver.wait()
        self._interval = math.inf  # until `on_written`
        self._saver.save(step, *trainer.optimizer.chunks(), state, on_written)
        self._saved_at = released = time.monotonic()

    def _prune(self, plateau_end: int, earliest_rollback: int | None) -> None:
        folder = self._run.folder
        spared = [plateau_end]
        if earliest_rollback is not None:
            spared += fallbacks([state["step"] for state in folder.checkpoints().values()], earliest_rollback)
        folder.prune(self._settings.keep, spared)
