"""What happens around the steps: logs, validation, samples, checkpoints and stopping."""

import json
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TextIO

from stoker.engine import LanguageModel
from stoker.messages import log
from stoker.scoring import Score, Windows
from stoker.store.bundle import Bundle, load_bundle, load_moments, save_checkpoint
from stoker.store.run import RunFolder
from stoker.tokenizer import Tokenizer
from stoker.training.settings import RunSettings
from stoker.training.trainer import Hook, State, StepRecord, Trainer


def _spread(times: int, steps: int) -> set[int]:
    """Steps at equal distances, the last of them the run's last."""
    return {round(steps * turn / times) for turn in range(1, times + 1)}


class Metrics(Hook):
    def __init__(self, file: TextIO) -> None:
        self._file = file

    def observe(self, record: StepRecord) -> None:
        self._file.write(json.dumps(vars(record)) + "\n")

    def paused(self, trainer: Trainer) -> None:
        os.fsync(self._file.fileno())  # before any checkpoint, so the log never has a gap after a crash


class Validation(Hook):
    """Scores the whole validation text, so that the best checkpoint is chosen by the reported measure."""

    def __init__(self, windows: Windows, settings: RunSettings, steps: int, run: RunFolder) -> None:
        self._windows, self._run, self._every = windows, run, settings.eval.every_steps
        # Scoring a token costs a third of training on it, so this keeps validation near 5% of the work.
        affordable = int(0.15 * steps * settings.step_tokens / windows.tokens)
        self._at = {steps} if self._every else _spread(max(1, min(10, affordable)), steps)

    def wants_pause(self, step: int) -> bool:
        return step in self._at or bool(self._every and step % self._every == 0)

    def paused(self, trainer: Trainer) -> None:
        state = trainer.state
        if self.wants_pause(state.step):
            batch_tokens = trainer.micro_batch_size * trainer.settings.model.context
            state.val = val = self._windows.score(trainer.model, batch_tokens)
            trainer.require_finite(val.loss, state.step)
            self._run.event("validation", step=state.step, train_seconds=state.train_seconds, **asdict(val))
            log.info("step %d: validation loss %.4f, %.4f bits per byte", state.step, val.loss, val.bits_per_byte)


class Samples(Hook):
    def __init__(self, tokenizer: Tokenizer, times: int, steps: int, run: RunFolder) -> None:
        self._tokenizer, self._run = tokenizer, run
        self._at = _spread(min(times, steps), steps)

    def wants_pause(self, step: int) -> bool:
        return step in self._at

    def paused(self, trainer: Trainer) -> None:
        step = trainer.state.step
        if self.wants_pause(step):
            writer = LanguageModel(trainer.model, self._tokenizer, "reference")  # too few tokens to repay compiling
            text = writer.generate(max_tokens=160 if self._tokenizer.kind == "char" else 64, seed=step)
            self._run.event("sample", step=step, text=text)
            log.info("step %d: sample\n%s", step, "\n".join(f"  | {line}" for line in text.strip().split("\n")))


class Checkpoints(Hook):
    """Saves on schedule, after each validation and on a stop. It must follow those hooks."""

    def __init__(self, tokenizer: Tokenizer, settings: RunSettings, run: RunFolder) -> None:
        self._tokenizer, self._settings, self._run = tokenizer, settings.checkpoint, run
        self._saved_at = time.monotonic()

    def wants_pause(self, step: int) -> bool:
        every = self._settings.every_steps
        return bool(every and step % every == 0) or time.monotonic() - self._saved_at >= self._settings.every_time

    def paused(self, trainer: Trainer) -> None:
        state, optimizer = trainer.state, trainer.optimizer
        if state.val or trainer.stopping or self.wants_pause(state.step):
            bundle = Bundle(trainer.settings.model, optimizer.master, self._tokenizer)
            save_checkpoint(self._run.checkpoint(state.step), bundle, optimizer.moments, asdict(state))
            self._run.event("save", step=state.step)
            self._run.prune()
            self._saved_at = time.monotonic()


def read_state(stored: dict[str, Any]) -> State:
    return replace(State(**stored), val=Score(**stored["val"]) if stored["val"] else None)


def restore(trainer: Trainer, run: RunFolder, checkpoint: Path) -> None:
    trainer.optimizer.load(load_bundle(checkpoint).weights.items(), load_moments(checkpoint))
    trainer.state = read_state(run.checkpoints()[checkpoint])


class Interruption(Hook):
    """Turns the first Ctrl-C into a stop at the end of the step. A second one interrupts at once."""

    asked = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        def on_signal(*_: object) -> None:
            self.asked = True
            signal.signal(signal.SIGINT, signal.default_int_handler)

        main_thread = threading.current_thread() is threading.main_thread()
        ours = main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if ours:
            signal.signal(signal.SIGINT, on_signal)
        try:
            yield
        finally:
            if ours:
                signal.signal(signal.SIGINT, signal.default_int_handler)

    def wants_pause(self, step: int) -> bool:
        return self.asked

    def paused(self, trainer: Trainer) -> None:
        trainer.stopping |= self.asked
