"""Now and then, a line in vitals.jsonl: speed, memory, energy, and the early signs of trouble in each layer."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import psutil
import torch

from stoker.checkpoint import logs
from stoker.messages import log
from stoker.model.parameters import flops_per_token
from stoker.training.callbacks.builtin import EventLogger
from stoker.training.callbacks.energy import EnergyMeter
from stoker.training.callbacks.layer_stats import Array, WeightSample, attention_logits, gradient_squares
from stoker.training.callbacks.stragglers import Stragglers, probe_seconds
from stoker.training.settings import RunSettings
from stoker.training.trainer import Callback, StepRecord, Trainer

_FEWEST_LINES = 12
_FLOPS_APART = 1e16  # about 25 s of an H100, where a line takes some tens of milliseconds
_STEPS_APART = 1000  # for steps that are too small to fill a device
_PROBE_TOKENS = 512  # the logits of all heads are held at once, and they grow with the square of this


def interval(settings: RunSettings, steps: int) -> int:
    """The steps between two lines. No clock decides it, so all ranks agree."""
    flops = flops_per_token(settings.trained_spec) * settings.step_tokens / settings.parallel.devices
    affordable = min(math.ceil(_FLOPS_APART / flops), _STEPS_APART)
    return settings.report.vitals_every or max(1, min(affordable, steps // _FEWEST_LINES))


def _memory_gib(device: torch.device) -> float:
    used = torch.cuda.max_memory_reserved(device) if device.type == "cuda" else psutil.Process().memory_info().rss
    return float(used) / 2**30


def _rounded(value: Any) -> Any:
    if np.ndim(value):
        return [_rounded(each) for each in value] if np.isfinite(value).any() else None
    return float(f"{value:.5g}") if math.isfinite(value) else None


class SystemMonitor(Callback):
    """Every rank has one. It pauses before and after a step that it measures, and after the job's first step."""

    def __init__(self, trainer: Trainer, steps: int, logger: EventLogger) -> None:
        self._settings = settings = trainer.settings
        self._steps, self._every, self._logger = steps, interval(settings, steps), logger
        self._sample, self._stragglers = WeightSample(trainer), Stragglers(trainer.device)
        self._meter: EnergyMeter | None = None  # until the job's first step is over, with its one-off costs
        length = min(settings.context, _PROBE_TOKENS - _PROBE_TOKENS % settings.parallel.tensor)
        self._ids = trainer.sampler.rows(0, 1)[0][0, :length].tolist()  # always the same, so that a trend shows
        self._record: StepRecord | None = None
        self._before: dict[int, Array] = {}  # a sample of the weights, under the step that will change them
        self._mark = (0, math.inf)  # the step and the training time at the last line
        self._observed = 0  # steps since then

    def on_step_end(self, record: StepRecord) -> None:
        self._record, self._observed = record, self._observed + 1

    def _due(self, step: int) -> bool:
        return step % self._every == 0 or step == self._steps

    def should_sync(self, step: int) -> bool:
        return not self._meter or self._due(step) or self._due(step + 1)

    def on_sync(self, trainer: Trainer) -> None:
        if not self._meter:
            self._meter = EnergyMeter(trainer.device)
            self._speed(trainer)
        step, record, self._record = trainer.state.step, self._record, None
        if record and record.step == step and (self._due(step) or trainer.stopping):  # not after a rollback
            with np.errstate(all="ignore"):  # what is not finite becomes null
                self._write(step, self._measure(trainer, record, self._meter))
            if trainer.ranks.world_size > 1:
                self._name_slow_ranks(trainer)
        self._before = {step + 1: self._sample.take()} if self._due(step + 1) else {}

    def _speed(self, trainer: Trainer) -> float:
        """Tokens per second of training since the last call. NaN across a rollback."""
        state, observed = trainer.state, self._observed
        step, seconds = self._mark
        self._mark, self._observed = (state.step, state.train_seconds), 0
        if state.step - step != observed or state.train_seconds <= seconds:
            return math.nan
        tokens = self._settings.tokens_by(state.step) - self._settings.tokens_by(step)
        return float(tokens / (state.train_seconds - seconds))

    def _measure(self, trainer: Trainer, record: StepRecord, meter: EnergyMeter) -> dict[str, Any]:
        def of_all_ranks(values: Any) -> Array:
            return np.array(trainer.ranks.gather(list(values)))

        unknown = np.full(self._settings.model.layers, np.nan)
        gradient = update = unknown
        with ThreadPoolExecutor(1) as aside:  # the driver can take as long to answer as all the rest
            joules = aside.submit(meter.joules)
            if record.grad_norm is not None and not self._settings.parallel.offload:  # its update overwrites them
                squares = of_all_ranks(gradient_squares(trainer)).sum(0)
                gradient = record.grad_norm * np.sqrt(squares[:-1] / squares.sum())
            if (before := self._before.get(record.step)) is not None:
                samples = (self._sample.take() - before, before)
                change, weights = (of_all_ranks(self._sample.squares(each)).sum(0) for each in samples)
                update = np.sqrt(change / weights)
            logits = of_all_ranks(attention_logits(trainer.model, self._ids)).max(0)
        memory, energy = of_all_ranks([_memory_gib(trainer.device), joules.result()]).T
        whole = {"tokens_per_second": self._speed(trainer), "memory_gib": memory.max(), "joules": energy.sum()}
        if self._settings.model.experts.count:  # since the last line, over the fair share
            own = trainer.take_loads().numpy()
            loads = of_all_ranks(own.flatten().tolist()).sum(0).reshape(own.shape)
            whole["expert_load"] = loads / loads.mean(1, keepdims=True)
        return whole | {"gradient": gradient, "update": update, "attention_logit": logits}

    def _write(self, step: int, measured: dict[str, Any]) -> None:
        if not (run := self._logger.run):
            return
        fields = {name: _rounded(value) for name, value in measured.items()}
        logs.append(run.vitals, {"step": step, "time": round(time.time(), 3), **fields})
        scalars: dict[str, float | None] = {}
        for name, value in fields.items():
            if name == "expert_load":
                scalars |= {f"least_expert_load/layer_{at}": min(row) for at, row in enumerate(value or []) if row}
            elif isinstance(value, list):
                scalars |= {f"{name}/layer_{layer}": each for layer, each in enumerate(value)}
            else:
                scalars[f"vitals/{name}"] = value
        self._logger.tracker.scalars(step, scalars)

    def _name_slow_ranks(self, trainer: Trainer) -> None:
        seconds = [each for (each,) in trainer.ranks.gather([probe_seconds(trainer.device, trainer.dtype)])]
        for rank, ratio in self._stragglers.newly_slow(seconds).items():
            host = trainer.ranks.hosts[rank]
            log.warning("Rank %d on %s takes %.1f times as long as the others, and all wait for it.", rank, host, ratio)
            self._logger.event("slow_rank", step=trainer.state.step, rank=rank, host=host, ratio=round(ratio, 2))
