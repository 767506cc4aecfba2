"""The training loop."""

import gc
import math
import statistics
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from stoker import hardware
from stoker.data import Sampler
from stoker.errors import StokerError
from stoker.kernels.backend import wants_triton
from stoker.messages import log
from stoker.model import build, initial_weights, parameter_table
from stoker.optim import Optimizer
from stoker.scoring import Score
from stoker.training import memory
from stoker.training.objective import Batch, Objective
from stoker.training.settings import RunSettings
from stoker.training.step import GraphedStep, Step

_IN_FLIGHT = 4  # steps that the CPU may queue ahead of the GPU


@dataclass
class State:
    """With the weights and the moments, this is all that a checkpoint needs."""

    step: int = 0
    cursor: int = 0  # the index of the next sample
    train_seconds: float = 0.0
    val: Score | None = None  # of the weights as they are now


@dataclass(frozen=True)
class StepRecord:
    step: int
    loss: float
    lr: float
    grad_norm: float | None  # None: it overflowed in fp16, and the update was skipped
    tokens: int  # since the start of the run


class Hook:
    """Watches the loop, and may have it pause between steps. Time in a pause is not training time."""

    def observe(self, record: StepRecord) -> None:
        """Called for each step in order. On a GPU it lags a few steps, so that nothing has to wait."""

    def wants_pause(self, step: int) -> bool:
        return False

    def paused(self, trainer: "Trainer") -> None:
        """Called on every hook, in order, when any asked for a pause and after the last step."""


class Trainer:
    def __init__(self, settings: RunSettings, sampler: Sampler, device: torch.device, objective: Objective) -> None:
        self.settings, self.device, self._sampler = settings, device, sampler
        self.dtype = hardware.pick_dtype(settings.train.precision, device)
        self.micro_batch_size = memory.micro_batch_size(settings, device, self.dtype)
        self.fp8 = settings.train.precision == "fp8"
        self.optimizer = Optimizer(parameter_table(settings.model), settings.optimizer, device, self.dtype, self.fp8)
        self.model = build(settings.model, self.optimizer.weights, self.optimizer.fp8_scales)
        self.graphed = device.type == "cuda" and wants_triton(device) and settings.train.cuda_graph
        self._objective = objective
        self._step = self._new_step()
        self.state, self.stopping = State(), False
        self.initialise()

    def _new_step(self) -> Step:
        kind = GraphedStep if self.graphed else Step
        return kind(self.model, self.optimizer, self._objective, self.micro_batch_size)

    def initialise(self) -> None:
        self.optimizer.load(initial_weights(self.settings.model, self.settings.train.seed, self.device))
        self.state = State()

    def _batch(self, size: int) -> Batch:
        windows = torch.from_numpy(self._sampler.windows(self.state.cursor, size))
        keys = torch.from_numpy(self._sampler.dropout_keys(self.state.cursor, size))
        return Batch(windows[:, :-1], windows[:, 1:], keys)

    def _advance(self, rate: float) -> Tensor:
        state, batch = self.state, self._batch(self.settings.train.batch_size)
        state.step, state.cursor, state.val = state.step + 1, state.cursor + len(batch.tokens), None
        return self._step(batch, rate, state.step)

    def warm_up(self, timed_seconds: float = 0.0) -> float:
        """Compile and record the step, then time it for about `timed_seconds`, then start afresh.

        If memory runs out, the micro-batch shrinks. Returns the seconds that one step takes.
        """
        while not self._fits():
            parts = -(-self.settings.train.batch_size // self.micro_batch_size)
            more_parts = parts + max(1, parts // 2)
            self.micro_batch_size = min(self.micro_batch_size - 1, -(-self.settings.train.batch_size // more_parts))
            log.warning(
                "Out of memory. Trying %d sequences at a time; the batch stays the same.", self.micro_batch_size
            )
            self._step = self._new_step()
            gc.collect()
            torch.cuda.empty_cache()
        timings, spent = [self.time_steps(1) if timed_seconds else 0.0], 0.0
        while spent < timed_seconds:
            steps = max(1, int(timed_seconds / 8 / timings[-1]))
            timings.append(self.time_steps(steps))
            spent += steps * timings[-1]
        self.initialise()
        return statistics.median(timings[len(timings) // 2 :])  # the first steps still grow the heap

    def _fits(self) -> bool:
        """Take a first step and score a batch beside it. Out of memory is an error only at one sequence."""
        batch = self._batch(self.micro_batch_size)

        def score() -> None:
            with self._evaluating(), torch.no_grad():
                self.model(batch.tokens.to(self.device), batch.targets.to(self.device))

        try:
            if self.device.type == "cuda" and wants_triton(self.device):
                from stoker.kernels.gpu.common import compiling_ahead

                with compiling_ahead():
                    Step.__call__(self._step, batch, 0.0, 1)
                    score()
                self.initialise()  # that left garbage in the optimizer
            self.time_steps(1)
            score()
        except torch.OutOfMemoryError:
            if self.micro_batch_size == 1:
                raise
            return False
        return True

    def time_steps(self, steps: int) -> float:
        """The mean seconds of some steps that are no part of the run. Call `initialise` afterwards."""
        start = time.perf_counter()
        for _ in range(steps):
            self._advance(rate=0.1)  # real updates, because matmuls of a new model's zeros run faster
        hardware.synchronize(self.device)
        return (time.perf_counter() - start) / steps

    def run(self, steps: int, hooks: Sequence[Hook]) -> None:
        """Train until step `steps`, or until a paused hook sets `stopping`."""
        while self.state.step < steps and not self.stopping:
            start = time.perf_counter()
            for record in self._until_pause(steps, hooks):
                self.require_finite(record.loss + (record.grad_norm or 0), record.step)
                for hook in hooks:
                    hook.observe(record)
            self.state.train_seconds += time.perf_counter() - start
            self.require_finite(self.optimizer.weight_norm(), self.state.step)  # before anything is saved
            with self._evaluating():
                for hook in hooks:
                    hook.paused(self)

    def require_finite(self, value: float, step: int) -> None:
        if not math.isfinite(value):
            rates = self.settings.optimizer
            others = {"adamw_lr": rates.adamw_lr, "gain_lr": rates.gain_lr} if rates.kind == "muon" else {}
            other = "".join(f" or optimizer.{key} (now {rate:g})" for key, rate in others.items() if rate)
            raise StokerError(
                f"Training diverged at step {step}: the loss, its gradient or the weights are not finite. "
                f"Train into a new --out with a lower optimizer.lr (now {rates.lr:g}){other}."
            )

    def _until_pause(self, steps: int, hooks: Sequence[Hook]) -> Iterator[StepRecord]:
        settings, on_gpu = self.settings, self.device.type == "cuda"
        pending: deque[tuple[int, float, Tensor, torch.cuda.Event | None]] = deque()
        pausing = False
        while not pausing:
            rate = settings.schedule.rate(self.state.step + 1, steps)
            result = self._advance(rate).to("cpu", non_blocking=on_gpu)
            done = torch.cuda.current_stream().record_event() if on_gpu else None
            pending.append((self.state.step, rate, result, done))
            pausing = self.state.step == steps or any(hook.wants_pause(self.state.step) for hook in hooks)
            while len(pending) > (_IN_FLIGHT if on_gpu and not pausing else 0):
                step, rate, result, done = pending.popleft()
                if done is not None:
                    done.synchronize()
                loss, norm = result.tolist()
                if self.optimizer.loss_scale and not math.isfinite(norm):
                    norm = None
                yield StepRecord(step, loss, rate * settings.optimizer.lr, norm, step * settings.step_tokens)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self.model.eval()
        try:
            yield
        finally:
            self.model.train()
