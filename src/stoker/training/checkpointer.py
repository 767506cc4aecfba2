"""A run's checkpoints as the ranks use them: their state, the room that they need, and going back to one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from stoker.checkpoint.bundle import open_checkpoint
from stoker.checkpoint.manager import CheckpointManager, require_space
from stoker.checkpoint.run_folder import RunFolder
from stoker.checkpoint.storage import StoredTensors
from stoker.model import trained_count, trained_table
from stoker.optim import optimizer_state_bytes
from stoker.parallel.context import DistContext
from stoker.scoring import Score
from stoker.training.callback import EventLogger, Rewarded
from stoker.training.guard.guard import RollBack
from stoker.training.settings import RunSettings

_SHORT_RUN = 200  # steps, which a rollback may as well take again from the first


def checkpoint_bytes(settings: RunSettings) -> int:
    """Return the size of one checkpoint, without the frozen weights, which all checkpoints share."""
    return 4 * trained_count(settings.model) + optimizer_state_bytes(trained_table(settings.model), settings.optimizer)


def keeps_fallbacks(settings: RunSettings, steps: int | None) -> bool:
    """Return whether two more checkpoints are kept for the guard to roll back to."""
    return settings.guard.enabled and settings.guard.retries > 0 and (steps is None or steps > _SHORT_RUN)


def require_disk(settings: RunSettings, steps: int | None, run: RunFolder, written: int) -> None:
    """Refuse a run whose checkpoints would not fit on the disk. It has `written` of them already."""
    checkpoint = settings.checkpoint
    if not checkpoint.save:
        return
    kept = checkpoint.keep + 3  # the latest, the best, the one before the cool-down, and the one being written
    if keeps_fallbacks(settings, steps):
        kept += 2
    if steps and checkpoint.keep_every:
        kept += steps // checkpoint.keep_every
    missing = max(1, min(kept, steps or math.inf) - written)
    require_space(run.path, int(missing) * checkpoint_bytes(settings))


@dataclass
class State:
    """With the weights and the optimizer's state, this is all that a checkpoint needs."""

    step: int = 0
    cursor: int = 0  # the index of the next sample
    train_seconds: float = 0.0
    val: Score | None = None  # of the weights as they are now
    retries: int = 0  # how many of the guard's rollbacks these weights already follow
    detector: dict[str, Any] | None = None  # the guard's statistics of the steps so far
    averaged_at: int | None = None  # the last step that went into the moving average
    is_average: bool = False  # the model has that average, and the last weights are set aside
    callbacks: dict[str, str] = field(default_factory=dict)  # by name, each one's own state as a JSON text

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "State":
        # "pinned" only tells the run folder never to prune the checkpoint.
        state = cls(**{key: value for key, value in stored.items() if key != "pinned"})
        if val := stored["val"]:  # a run with --reward ranks its checkpoints by that, so their scores have it
            state.val = Rewarded(**val) if "reward" in val else Score(**val)
        return state


class Checkpoint(NamedTuple):
    """A checkpoint whose files the main rank has just verified. It is JSON, so that it can go to the other ranks."""

    path: str
    state: dict[str, Any]

    def open(self) -> tuple[StoredTensors, StoredTensors]:
        """Return the weights and the optimizer's state."""
        weights, optimizer_state = open_checkpoint(Path(self.path))
        return weights.trusted(), optimizer_state.trusted()


class Checkpointer:
    """Every rank has one, and all call its methods together. Only the main rank changes the run folder."""

    def __init__(self, run: RunFolder, saver: CheckpointManager, logger: EventLogger, dist: DistContext) -> None:
        self.saver = saver
        self._run = run
        self._logger = logger
        self._dist = dist

    def rewind(self, at_most: int | None = None) -> Checkpoint | None:
        """Return the latest intact checkpoint up to step `at_most`, and delete what came after it.

        No save may be in flight.
        """
        found = None
        if self._dist.is_main:
            if path := self._run.latest_intact(at_most):
                found = Checkpoint(str(path), self._run.checkpoints()[path])
            step = found.state["step"] if found else 0
            self._run.discard_after(step)
            self._run.rewind_logs(step)
        found = self._dist.broadcast_object(found)
        return Checkpoint(*found) if found else None

    def roll_back(self, rollback: RollBack, train_seconds: float) -> Checkpoint | None:
        """Return the checkpoint to continue from, or None for step 0. The run has trained for `train_seconds`."""
        self.saver.wait()
        self._log(rollback, train_seconds)
        checkpoint = self.rewind(rollback.at_most)
        self._logger.tracker.rewind(checkpoint.state["step"] if checkpoint else 0)
        return checkpoint

    def discard(self, rollback: RollBack, train_seconds: float) -> None:
        """Delete the checkpoints that the guard distrusts as it gives up, and keep the logs."""
        self.saver.wait()
        if self._dist.is_main and any(state["step"] > rollback.at_most for state in self._run.checkpoints().values()):
            self._log(rollback, train_seconds)
            self._run.discard_after(rollback.at_most)
        self._dist.barrier()

    def _log(self, rollback: RollBack, train_seconds: float) -> None:
        """This comes before any checkpoint is deleted: the event tells the next job why there may be none."""
        if not self._dist.is_main:
            return
        earlier = [state for state in self._run.checkpoints().values() if state["step"] <= rollback.at_most]
        target = earlier[-1] if earlier else {"step": 0, "train_seconds": 0.0}
        self._logger.event(
            "rollback",
            step=rollback.step,
            to_step=target["step"],
            lr_factor=rollback.lr_factor,
            skipped=rollback.skipped,
            lost_seconds=round(train_seconds - target["train_seconds"], 3),
        )
