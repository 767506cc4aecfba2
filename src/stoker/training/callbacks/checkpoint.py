"""When a run saves, and going back to what it saved."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from stoker.checkpoint.bundle import open_checkpoint
from stoker.checkpoint.run_folder import RunFolder
from stoker.checkpoint.saving import Saver, require_space
from stoker.training.callback import read_score
from stoker.training.memory import checkpoint_bytes
from stoker.training.settings import RunSettings
from stoker.training.trainer import Callback, State, Trainer

_FIRST_SAVE = 60.0  # seconds; it measures what a save costs
_SOONEST = 30.0
_SHORT_RUN = 200  # steps, which a rollback may as well take again from the first


def daly_interval(cost: float, between_failures: float) -> float:
    """The training time between saves that loses the least: Young's √(2 δ M), with the next terms of Daly 2006."""
    if cost >= 2 * between_failures:
        return between_failures
    ratio = cost / (2 * between_failures)
    return math.sqrt(2 * cost * between_failures) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - cost


def _keeps_fallbacks(settings: RunSettings, steps: int | None) -> bool:
    return settings.guard.enabled and settings.guard.retries > 0 and (steps is None or steps > _SHORT_RUN)


def fallbacks(saved: Sequence[int], earliest: int) -> list[int]:
    """The checkpoint that a return to step `earliest` needs, and the next, which takes its place as that step moves."""
    return [step for step in saved if step <= earliest][-1:] + [step for step in saved if step > earliest][:1]


def require_disk(settings: RunSettings, steps: int | None, run: RunFolder, written: int) -> None:
    """Room for the latest, the best, the one before the cool-down, the guard's, the pinned and the one in writing."""
    kept = settings.checkpoint
    if kept.save:
        pinned = steps // kept.keep_every if steps and kept.keep_every else 0
        most = min(kept.keep + 3 + 2 * _keeps_fallbacks(settings, steps) + pinned, steps or math.inf)
        require_space(run.path, int(max(1, most - written)) * checkpoint_bytes(settings))


class Checkpoints(Callback):
    """Saves on schedule, after each validation, before the cool-down, at the end and on a stop. It follows them."""

    def __init__(
        self, saver: Saver, settings: RunSettings, steps: int, run: RunFolder, earliest_return: Callable[[], int]
    ) -> None:
        self._saver, self._settings, self._steps, self._run = saver, settings.checkpoint, steps, run
        self._earliest_return = earliest_return if _keeps_fallbacks(settings, steps) else None
        self._between_failures = self._settings.failure_time / settings.parallel.devices
        self._plateau_end = settings.schedule.plateau_end(steps)
        self._saved_at, self._interval = time.monotonic(), self._settings.every_time or _FIRST_SAVE
        self._cost = math.inf  # the first save also makes its buffer, so the cheapest is the cost

    def should_sync(self, step: int) -> bool:
        self._saver.check()
        settings = self._settings
        regular = any(every and step % every == 0 for every in (settings.every_steps, settings.keep_every))
        overdue = time.monotonic() - self._saved_at >= self._interval
        return settings.save and (regular or overdue or step in (self._plateau_end, self._steps))

    def on_sync(self, trainer: Trainer) -> None:
        state, settings = trainer.state, self._settings
        wanted = bool(state.val) or trainer.stopping or self.should_sync(state.step)
        if not (settings.save and trainer.ranks.any(wanted)):
            return
        step, start, released = state.step, time.monotonic(), None
        pinned = {"pinned": True} if settings.keep_every and step % settings.keep_every == 0 else {}
        earliest = self._earliest_return() if self._earliest_return and step < self._steps else None

        def written(seconds: float) -> None:
            held = (released or time.monotonic()) - start  # a save that is not in the background still holds it
            self._run.event("save", step=step, held_seconds=round(held, 3), seconds=round(seconds, 3))
            spared = []
            if earliest is not None:
                spared = fallbacks([each["step"] for each in self._run.checkpoints().values()], earliest)
            self._run.prune(settings.keep, [self._plateau_end, *spared])
            self._cost = min(self._cost, held)
            best = daly_interval(self._cost, self._between_failures)
            self._interval = settings.every_time or max(best, 2 * seconds, _SOONEST)

        self._saver.wait()
        self._interval = math.inf  # until `written`, which only the first rank calls: it keeps the time for all
        self._saver.save(step, *trainer.optimizer.pieces(), asdict(state) | pinned, written)
        self._saved_at = released = time.monotonic()


def read_state(stored: dict[str, Any]) -> State:
    state = State(**{key: value for key, value in stored.items() if key != "pinned"})
    return replace(state, val=read_score(stored["val"]) if stored["val"] else None)


def restore(trainer: Trainer, run: RunFolder, at_most: int | None = None) -> bool:
    """Go to the latest sound checkpoint up to step `at_most`, and forget what came after it.

    Returns whether there was one. If not, the trainer is left as it was. No save may be in flight.
    """
    found = None
    if trainer.ranks.is_main:
        if path := run.sound(at_most):
            found = str(path), run.checkpoints()[path]
        step = found[1]["step"] if found else 0
        run.discard_after(step)
        run.rewind_logs(step)
    if found := trainer.ranks.broadcast_object(found):
        weights, moments = open_checkpoint(Path(found[0]))
        trainer.restore(weights.trusted(), moments.trusted(), read_state(found[1]))  # `sound` has just verified them
    return bool(found)
