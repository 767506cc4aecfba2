"""Live progress on stderr: a bar on a terminal, and plain lines elsewhere."""

import logging
import math
import sys
import time
from collections import deque
from datetime import timedelta

from rich import progress
from rich.console import Console
from rich.table import Column

from stoker import hardware
from stoker.messages import count, log
from stoker.model import flops_per_token
from stoker.registry import register
from stoker.training.callback import Callback, RunContext, StepRecord
from stoker.training.methods.base import Stage
from stoker.training.sampled_softmax import saved_flops
from stoker.training.trainer import Trainer

_BAR_SECONDS = 0.25
_LINE_SECONDS = 5.0


@register("callback", "progress")
class Progress(Callback):
    order = 100  # last, so that the time of the other callbacks stays out of its rate

    @staticmethod
    def applies(run: RunContext) -> bool:
        return run.dist.is_main

    def __init__(self, run: RunContext) -> None:
        self._run = run
        self._stage = run.method.stage or Stage("", 0.0, 1.0)
        peak_flops = hardware.peak_flops(run.trainer.device, run.trainer.dtype) * run.dist.world_size
        spec = run.settings.trained_spec
        saved = saved_flops(run.settings, spec) if run.settings.train.sampled_softmax else 0.0
        self._peak_tokens_per_second = peak_flops / (flops_per_token(spec) - saved)
        self._losses: deque[float] = deque(maxlen=10)  # of the latest steps, if finite
        self._seconds: deque[float] = deque(maxlen=50)  # of the latest steps
        self._step = run.trainer.state.step
        self._step_ended_at = self._shown_at = time.perf_counter()
        self._bar: progress.Progress | None = None
        if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
            self._bar = progress.Progress(
                progress.BarColumn(bar_width=None),
                progress.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
                console=Console(file=sys.stderr, highlight=False),
                auto_refresh=False,
                redirect_stdout=False,
                transient=self._stage.end < 1,  # the next model's bar takes its place
            )
            self._task = self._bar.add_task("starting", total=1)
            self._bar.update(self._task, completed=self._stage.start)
            run.exit_stack.enter_context(self._bar)

    def on_train_start(self, trainer: Trainer) -> None:
        self._step_ended_at = time.perf_counter()

    def on_sync(self, trainer: Trainer) -> None:
        self._step_ended_at = time.perf_counter()

    def on_step_end(self, record: StepRecord) -> None:
        now = time.perf_counter()
        seconds = now - self._step_ended_at
        if record.step <= self._step:  # the losses are void, and the rollback is no step's time
            seconds = min(self._seconds)
            self._losses.clear()
            self._seconds.clear()
        if math.isfinite(record.loss):
            self._losses.append(record.loss)
        self._seconds.append(seconds)
        self._step = record.step
        self._step_ended_at = now
        if now - self._shown_at >= (_BAR_SECONDS if self._bar else _LINE_SECONDS) or record.step == self._run.steps:
            self._shown_at = now
            self._show(record)

    def _show(self, record: StepRecord) -> None:
        run, stage = self._run, self._stage
        seconds = sum(self._seconds) / len(self._seconds)
        rate = run.settings.train.batch_at(record.step) * run.settings.context / seconds
        step_share = (stage.end - stage.start) / run.steps  # of the whole command
        done = stage.start + record.step * step_share
        left = timedelta(seconds=round((1 - done) / step_share * seconds))
        loss = sum(self._losses) / len(self._losses) if self._losses else math.nan
        reward = run.method.extra_metrics(record).get("reward")
        level = f"loss {loss:.3f}" if reward is None else f"reward {reward:.3f}"
        line = (
            f"step {record.step}/{run.steps}  {level}  {count(rate)} tokens/s  "
            f"{rate / self._peak_tokens_per_second:.0%} of peak  {left} left"
        )
        if stage.name:
            line = f"{stage.name}  {line}"
        if self._bar:
            self._bar.update(self._task, completed=done, description=line, refresh=True)
        else:
            log.info("%s", line)
