"""What happens around the steps: logs, validation and stopping."""

import json
import math
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TextIO

from stoker.messages import count, log
from stoker.scoring import Windows
from stoker.training.callback import EventLogger as EventLogger
from stoker.training.callback import Notes
from stoker.training.callback import spread as spread
from stoker.training.settings import RunSettings
from stoker.training.trainer import Callback, StepRecord, Trainer

_SILENT_SECONDS = 5  # a longer wait is announced


class Metrics(Callback):
    def __init__(self, file: TextIO, logger: EventLogger, notes: Notes | None = None) -> None:
        self._file, self._logger, self._notes = file, logger, notes

    def on_step_end(self, record: StepRecord) -> None:
        notes = self._notes(record) if self._notes else {}
        line = {key: value for key, value in vars(record).items() if value is not False} | notes
        if not record.finite:  # JSON has no NaN or infinity
            line |= {key: None for key, value in line.items() if value and not math.isfinite(value)}
        self._file.write(json.dumps(line) + "\n")
        scalars = {"train/loss": record.loss, "train/lr": record.lr, "train/grad_norm": record.grad_norm}
        self._logger.tracker.scalars(record.step, scalars | {f"train/{key}": value for key, value in notes.items()})

    def on_sync(self, trainer: Trainer) -> None:
        os.fsync(self._file.fileno())  # before any checkpoint, so the log never has a gap after a crash


class Validation(Callback):
    """Scores the whole validation text, so that the best checkpoint is chosen by the reported measure."""

    def __init__(
        self, windows: Windows, settings: RunSettings, steps: int, logger: EventLogger, others: int = 0
    ) -> None:
        """`others` is the number of tokens that other callbacks score after each validation."""
        self._windows, self._logger, self._every = windows, logger, settings.eval.every_steps
        # Scoring a token costs a third of training on it, so this keeps validation near 5% of the work.
        affordable = int(0.15 * settings.tokens_by(steps) / (windows.tokens + others))
        self._at = {steps} if self._every else spread(max(1, min(10, affordable)), steps)

    def should_sync(self, step: int) -> bool:
        return step in self._at or bool(self._every and step % self._every == 0)

    def _slow(self, trainer: Trainer) -> bool:
        state = trainer.state
        return state.train_seconds * self._windows.tokens / 3 > _SILENT_SECONDS * trainer.settings.tokens_by(state.step)

    def on_sync(self, trainer: Trainer) -> None:
        state = trainer.state
        if self.should_sync(state.step):
            if self._slow(trainer):
                log.info("step %d: validating on %s tokens", state.step, count(self._windows.tokens))
            state.val = val = trainer.score(self._windows)
            trainer.require_finite(val.loss, state.step)
            self._logger.event("validation", step=state.step, train_seconds=state.train_seconds, **asdict(val))
            scalars = {"validation/loss": val.loss, "validation/bits_per_byte": val.bits_per_byte}
            self._logger.tracker.scalars(state.step, scalars)
            log.info("step %d: validation loss %.4f, %.4f bits per byte", state.step, val.loss, val.bits_per_byte)


class Interruption(Callback):
    """Turns Ctrl-C, SIGTERM or Slurm's warning into a stop at the end of the step. A second Ctrl-C interrupts."""

    reason: str | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        def on_signal(number: int, _: object) -> None:
            self.reason = signal.Signals(number).name
            if number == signal.SIGINT:
                signal.signal(number, signal.default_int_handler)

        numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
        main_thread, defaults = (
            threading.current_thread() is threading.main_thread(),
            (signal.default_int_handler, signal.SIG_DFL),
        )
        ours = {n: signal.signal(n, on_signal) for n in numbers if main_thread and signal.getsignal(n) in defaults}
        try:
            yield
        finally:
            for number, handler in ours.items():
                signal.signal(number, handler)

    def should_sync(self, step: int) -> bool:
        return self.reason is not None

    def on_sync(self, trainer: Trainer) -> None:
        trainer.stopping |= trainer.ranks.any(self.reason is not None)
