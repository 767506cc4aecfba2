"""Now and then, a line in vitals.jsonl: speed, memory, energy, and the early signs of trouble in each layer.

With several ranks, it also names one whose device has become slow.
"""

import math
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
import psutil
import pynvml
import torch

from stoker.checkpoint.run_folder import append_to_log
from stoker.messages import log
from stoker.model import flops_per_token
from stoker.registry import register
from stoker.training.callback import Callback, RunContext, StepRecord, affordable_times
from stoker.training.layer_stats import Array, WeightSample, attention_logits, gradient_squares
from stoker.training.settings import RunSettings
from stoker.training.trainer import Trainer

_MIN_LINES = 12  # unless the time budget is only a few seconds
_LINE_SECONDS = 0.03
_FLOPS_APART = 1e16  # about 25 s of an H100, where a line takes some tens of milliseconds
_STEPS_APART = 1000  # for steps that are too small to fill a device
_PROBE_TOKENS = 512  # the logits of all heads are held at once, and they grow with the square of this
_TIMINGS = 7  # the fastest counts, so that another program's turn on the device does not
_SLOW_IN_A_ROW = 3


def interval(settings: RunSettings, steps: int, lines: int = _MIN_LINES) -> int:
    """Return the steps between two lines. No clock decides it, so all ranks agree."""
    flops = flops_per_token(settings.trained_spec) * settings.step_tokens / settings.parallel.devices
    affordable = min(math.ceil(_FLOPS_APART / flops), _STEPS_APART)
    return settings.report.vitals_every or max(1, min(affordable, steps // lines))


@register("callback", "monitor")
class SystemMonitor(Callback):
    """It syncs before and after a step that it measures, and after the job's first step."""

    order = 30

    def __init__(self, run: RunContext) -> None:
        self._run = run
        self._lines = affordable_times(run, _LINE_SECONDS, _MIN_LINES)
        self._every = interval(run.settings, run.steps, self._lines)
        self._weight_sample = WeightSample(run.trainer)
        self._stragglers = Stragglers(run.trainer.device)
        self._meter: EnergyMeter | None = None  # until the job's first step is over, with its one-off costs
        length = min(run.settings.context, _PROBE_TOKENS - _PROBE_TOKENS % run.settings.parallel.tensor)
        self._probe_ids = run.trainer.sampler.rows(0, 1)[0][0, :length].tolist()  # the same each time, for a trend
        self._record: StepRecord | None = None
        self._weights_before: dict[int, Array] = {}  # a sample of the weights, under the step that will change them
        self._last_line = (0, math.inf)  # its step and its training time
        self._steps_since_line = 0

    def on_step_end(self, record: StepRecord) -> None:
        self._record = record
        self._steps_since_line += 1

    def _is_due(self, step: int) -> bool:
        return step % self._every == 0 or step == self._run.steps

    def should_sync(self, step: int) -> bool:
        return not self._meter or self._is_due(step) or self._is_due(step + 1)

    def on_sync(self, trainer: Trainer) -> None:
        self._every = interval(trainer.settings, self._run.steps, self._lines)  # the plan may have been revised
        if not self._meter:
            self._meter = EnergyMeter(trainer.device)
            self._take_speed(trainer)
        step = trainer.state.step
        record = self._record
        self._record = None
        if record and record.step == step and (self._is_due(step) or trainer.stopping):  # not after a rollback
            with np.errstate(all="ignore"):  # what is not finite becomes null
                self._write(step, self._measure(trainer, record, self._meter))
            if trainer.dist.world_size > 1:
                self._name_slow_ranks(trainer)
        self._weights_before = {step + 1: self._weight_sample.take()} if self._is_due(step + 1) else {}

    def _take_speed(self, trainer: Trainer) -> float:
        """Return the tokens per second of training since the last call, or NaN across a rollback."""
        state = trainer.state
        last_step, last_seconds = self._last_line
        rolled_back = state.step - last_step != self._steps_since_line
        self._last_line = (state.step, state.train_seconds)
        self._steps_since_line = 0
        if rolled_back or state.train_seconds <= last_seconds:
            return math.nan
        tokens = trainer.settings.tokens_by(state.step) - trainer.settings.tokens_by(last_step)
        return tokens / (state.train_seconds - last_seconds)

    def _measure(self, trainer: Trainer, record: StepRecord, meter: "EnergyMeter") -> dict[str, Any]:
        def gather(values: Any) -> Array:
            return np.array(trainer.dist.gather(list(values)))  # (ranks, values)

        settings = trainer.settings
        gradient = update = np.full(settings.model.layers, np.nan)
        with ThreadPoolExecutor(1) as thread:  # the driver can take as long to answer as all the rest
            joules = thread.submit(meter.joules)
            if record.grad_norm is not None and not settings.parallel.offload:  # its update overwrites the gradients
                squares = gather(gradient_squares(trainer)).sum(0)
                gradient = record.grad_norm * np.sqrt(squares[:-1] / squares.sum())
            before = self._weights_before.get(record.step)
            if before is not None:
                sample = self._weight_sample
                change = gather(sample.squares(sample.take() - before)).sum(0)
                update = np.sqrt(change / gather(sample.squares(before)).sum(0))
            logits = gather(attention_logits(trainer.model, self._probe_ids)).max(0)
        memory, energy = gather([_memory_gib(trainer.device), joules.result()]).T
        measured = {"tokens_per_second": self._take_speed(trainer), "memory_gib": memory.max(), "joules": energy.sum()}
        if settings.model.experts.count:  # since the last line, over the fair share
            loads = gather(trainer.expert_loads.flatten().tolist()).sum(0).reshape(trainer.expert_loads.shape)
            trainer.expert_loads.zero_()
            measured["expert_load"] = loads / loads.mean(1, keepdims=True)
        return measured | {"gradient": gradient, "update": update, "attention_logit": logits}

    def _write(self, step: int, measured: dict[str, Any]) -> None:
        if not self._run.dist.is_main:
            return
        fields = {name: _rounded(value) for name, value in measured.items()}
        append_to_log(self._run.folder.vitals, {"step": step, "time": round(time.time(), 3), **fields})
        scalars: dict[str, float | None] = {}
        for name, value in fields.items():
            if name == "expert_load":
                scalars |= {f"least_expert_load/layer_{at}": min(row) for at, row in enumerate(value or []) if row}
            elif isinstance(value, list):
                scalars |= {f"{name}/layer_{layer}": each for layer, each in enumerate(value)}
            else:
                scalars[f"vitals/{name}"] = value
        self._run.logger.tracker.scalars(step, scalars)

    def _name_slow_ranks(self, trainer: Trainer) -> None:
        seconds = [each for (each,) in trainer.dist.gather([probe_seconds(trainer.device, trainer.dtype)])]
        for rank, ratio in self._stragglers.newly_slow(seconds).items():
            host = trainer.dist.hosts[rank]
            log.warning("Rank %d on %s takes %.1f times as long as the others, and all wait for it.", rank, host, ratio)
            self._run.logger.event("slow_rank", step=trainer.state.step, rank=rank, host=host, ratio=round(ratio, 2))


def _memory_gib(device: torch.device) -> float:
    used = torch.cuda.max_memory_reserved(device) if device.type == "cuda" else psutil.Process().memory_info().rss
    return float(used) / 2**30


def _rounded(value: Any) -> Any:
    if np.ndim(value):
        return [_rounded(each) for each in value] if np.isfinite(value).any() else None
    return float(f"{value:.5g}") if math.isfinite(value) else None


class EnergyMeter:
    """Reads the energy counter in NVIDIA's driver. GPUs before Volta have none, and other makers have no NVML."""

    def __init__(self, device: torch.device) -> None:
        self._handle = None
        if device.type == "cuda":
            # By UUID, because CUDA and NVML number the devices differently.
            uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                self._handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        self._last = self._total()

    def joules(self) -> float:
        """Return the energy since the last call, or since the meter was made. It is NaN if it cannot be read."""
        before, self._last = self._last, self._total()
        return self._last - before if self._last >= before else math.nan

    def _total(self) -> float:
        if self._handle is not None:
            with suppress(pynvml.NVMLError):
                return pynvml.nvmlDeviceGetTotalEnergyConsumption(self._handle) / 1000  # from millijoules
        return math.nan


def probe_seconds(device: torch.device, dtype: torch.dtype) -> float:
    """Return the time of a computation that is the same on every rank, and needs no other."""
    if device.type != "cuda":
        angles = np.arange(10_000.0)
        times = []
        for _ in range(_TIMINGS):
            start = time.perf_counter()
            np.sin(angles)
            times.append(time.perf_counter() - start)
        return min(times)
    matrix = torch.ones(4096, 4096, device=device, dtype=dtype)
    product = torch.empty_like(matrix)
    stream = torch.cuda.current_stream(device)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_TIMINGS + 1)]
    for mark in marks:
        torch.mm(matrix, matrix, out=product)
        mark.record(stream)
    marks[-1].synchronize()
    return float(min(start.elapsed_time(end) for start, end in pairwise(marks))) / 1000


class Stragglers:
    """Finds slow ranks by `probe_seconds`. Ranks wait for each other, so the time of a step cannot tell which."""

    def __init__(self, device: torch.device) -> None:
        # A CPU's core can lose half its speed to the program on its other hardware thread.
        self._limit = 1.5 if device.type == "cuda" else 3.0
        self._strikes: Counter[int] = Counter()
        self._named: set[int] = set()

    def newly_slow(self, seconds: Sequence[float]) -> dict[int, float]:
        """Given each rank's time, return the ranks to name now, and their ratios to the others' median."""
        slow = {}
        for rank, own in enumerate(seconds):
            ratio = own / statistics.median([*seconds[:rank], *seconds[rank + 1 :]])
            self._strikes[rank] = self._strikes[rank] + 1 if ratio > self._limit else 0
            if self._strikes[rank] >= _SLOW_IN_A_ROW and rank not in self._named:
                slow[rank] = ratio
        self._named.update(slow)
        return slow
