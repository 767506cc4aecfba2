"""A line in metrics.jsonl for each step, and the same figures for TensorBoard and Weights & Biases."""

import json
import math
import os

from stoker.registry import register
from stoker.report.trackers import open_trackers
from stoker.training.callback import Callback, RunContext, StepRecord
from stoker.training.trainer import Trainer


@register("callback", "metrics")
class Metrics(Callback):
    order = 10  # it opens the trackers, which the later callbacks use

    @staticmethod
    def applies(run: RunContext) -> bool:
        return run.dist.is_main

    def __init__(self, run: RunContext) -> None:
        self._run = run
        self._file = run.exit_stack.enter_context(run.folder.metrics.open("a", buffering=1))
        settings = run.settings
        first_step = run.trainer.state.step + 1
        report = settings.report
        trackers = open_trackers(run.folder.path, settings.model_dump(), first_step, report.tensorboard, report.wandb)
        run.logger.tracker = run.exit_stack.enter_context(trackers)

    def on_step_end(self, record: StepRecord) -> None:
        extra = self._run.method.extra_metrics(record)
        line = vars(record) | extra
        if not record.skipped:
            del line["skipped"]
        # JSON has no NaN or infinity.
        line = {key: value if value is None or math.isfinite(value) else None for key, value in line.items()}
        self._file.write(json.dumps(line) + "\n")
        scalars = {"loss": record.loss, "lr": record.lr, "grad_norm": record.grad_norm, **extra}
        self._run.logger.tracker.scalars(record.step, {f"train/{key}": value for key, value in scalars.items()})

    def on_sync(self, trainer: Trainer) -> None:
        os.fsync(self._file.fileno())  # before any checkpoint, so the log never has a gap after a crash
