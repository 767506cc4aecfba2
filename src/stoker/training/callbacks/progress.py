"""Live progress on stderr: a bar on a terminal, and plain lines elsewhere."""

import logging
import math
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress
from rich.console import Console
from rich.table import Column

from stoker import hardware
from stoker.messages import count, log
from stoker.model import flops_per_token
from stoker.training.callback import Notes
from stoker.training.trainer import Callback, StepRecord, Trainer

_BAR_SECONDS, _LINE_SECONDS = 0.25, 5.0


class Progress(Callback):
    """It must be the last callback, so that the others' pauses stay out of its rate."""

    def __init__(self, trainer: Trainer, steps: int, notes: Notes | None = None) -> None:
        self._steps, self._settings, self._notes = steps, trainer.settings, notes
        peak_flops = hardware.peak_flops(trainer.device, trainer.dtype) * trainer.ranks.world_size
        self._peak_rate = peak_flops / flops_per_token(trainer.settings.trained_spec)  # tokens each second
        self._recent: deque[tuple[float, float]] = deque(maxlen=50)  # each step's loss and seconds
        self._last_step = self._last_shown = time.perf_counter()
        self._step = trainer.state.step
        self._bar: progress.Progress | None = None

    @contextmanager
    def showing(self) -> Iterator[None]:
        if not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)):
            yield
            return
        text = progress.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
        console = Console(file=sys.stderr, highlight=False)
        columns = (progress.BarColumn(bar_width=None), text)
        self._bar = progress.Progress(*columns, console=console, auto_refresh=False, redirect_stdout=False)
        self._task = self._bar.add_task("starting", total=self._steps)
        with self._bar:
            yield

    def on_step_end(self, record: StepRecord) -> None:
        now = time.perf_counter()
        went_back, self._step = record.step <= self._step, record.step
        if went_back:  # the losses are void, and the rollback is no step's time
            self._recent = deque([(record.loss, min(seconds for _, seconds in self._recent))], self._recent.maxlen)
        else:
            self._recent.append((record.loss, now - self._last_step))
        self._last_step = now
        if now - self._last_shown < (_BAR_SECONDS if self._bar else _LINE_SECONDS) and record.step < self._steps:
            return
        self._last_shown = now
        losses = [loss for loss, _ in self._recent if math.isfinite(loss)][-10:] or [math.nan]
        seconds = sum(seconds for _, seconds in self._recent) / len(self._recent)
        rate = self._settings.train.batch_at(record.step) * self._settings.context / seconds
        left = timedelta(seconds=round((self._steps - record.step) * seconds))
        reward = self._notes(record).get("reward") if self._notes else None
        level = f"loss {sum(losses) / len(losses):.3f}" if reward is None else f"reward {reward:.3f}"
        line = (
            f"step {record.step}/{self._steps}  {level}  {count(rate)} tokens/s  "
            f"{rate / self._peak_rate:.0%} of peak  {left} left"
        )
        if self._bar:
            self._bar.update(self._task, completed=record.step, description=line, refresh=True)
        else:
            log.info("%s", line)

    def on_sync(self, trainer: Trainer) -> None:
        self._last_step = time.perf_counter()
