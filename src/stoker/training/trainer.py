"""The training loop."""

import gc
import math
import statistics
import time
from collections import ChainMap, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from stoker import hardware
from stoker.checkpoint.pieces import StoredTensors
from stoker.data.sampler import BatchSource
from stoker.kernels.backend import wants_triton
from stoker.messages import log
from stoker.model import Transformer, build, frozen_table, initial_weights, trained_table
from stoker.model.adapters.starting import new_adapter
from stoker.model.recompute import recompute
from stoker.optim import Optimizer
from stoker.optim.frozen import hold
from stoker.optim.parts import Part
from stoker.parallel.assembly import Assembly
from stoker.parallel.context import DistContext
from stoker.parallel.mesh import Mesh, frozen_parts
from stoker.scoring import Score, Windows
from stoker.training import memory
from stoker.training.callback import Callback, NotFiniteError, Pilot, State, StepRecord
from stoker.training.guard.spike_detector import LAG
from stoker.training.objective import Batch, Objective
from stoker.training.settings import RunSettings
from stoker.training.step import GraphedStep, OffloadedStep, SharedStep, Step

__all__ = ["Callback", "State", "StepRecord", "Trainer"]

_IN_FLIGHT = LAG - 1  # steps that the CPU may queue ahead of the GPU
_ADAPTING = (".fp8", "loss_scale", ".neurons")  # state that changes even when the update is skipped


class Trainer:
    """With a distributed layout, every rank makes one inside `ranks.connected`, and calls its methods alike."""

    def __init__(
        self,
        settings: RunSettings,
        sampler: BatchSource,
        device: torch.device,
        objective: Objective,
        ranks: DistContext | None = None,
        start: Mapping[str, Tensor] | None = None,
    ) -> None:
        """`start` has the whole weights of a model to continue, but for a new adapter's. Without it, all are random."""
        self.settings, self.device, self.sampler, self.ranks = settings, device, sampler, ranks or DistContext()
        self.dist = self.ranks
        spec, train, parallel = settings.model, settings.train, settings.parallel
        self.dtype, self.fp8 = hardware.pick_dtype(train.precision, device), train.precision == "fp8"
        room = memory.require_room(settings, device, self.dtype, self.ranks.local_size)
        self.micro_batch_size = memory.micro_batch_size(settings, device, self.dtype, room)
        self.model: Transformer | Assembly
        self.optimizer: Optimizer
        self._data_index, self._start = 0, self._with_adapter(start) if start and spec.adapter else start
        if parallel.distributed:
            self.micro_batch_size = int(min(self.ranks.gather([self.micro_batch_size]))[0])
            mesh = Mesh(parallel)
            frozen = self._frozen(frozen_parts(spec, parallel, mesh.place))
            self.model = Assembly(spec, settings.optimizer, mesh, device, self.dtype, self.fp8, train.recompute, frozen)
            self.optimizer, self._data_index = self.model.optimizer, mesh.data_index
        else:
            frozen = self._frozen({name: Part.whole(info) for name, info in frozen_table(spec).items()})
            table, where = trained_table(spec), (device, self.dtype, self.fp8)
            self.optimizer = Optimizer(table, settings.optimizer, *where, offload=parallel.offload)
            model = build(spec, frozen | self.optimizer.weights, self.optimizer.fp8_scales)
            self.model = recompute(model, train.recompute)
        self._plain = device.type == "cuda" and wants_triton(device) and not (parallel.distributed or parallel.offload)
        self.graphed = self._plain and train.cuda_graph and settings.optimizer.kind != "shampoo"
        self._objective = objective
        self._step = self._new_step()
        self.state, self.stopping = State(), False
        self.initialise()

    def _with_adapter(self, start: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        spec = self.settings.model
        if all(name in start for name in trained_table(spec)):
            return start
        text = self.sampler.rows(0, 1)[0][0].tolist() if spec.adapter.length else []
        layers: list[Any] = [new_adapter(spec, start, self.settings.train.seed, text, self.device), start]
        return ChainMap(*layers)

    def _first_weights(self, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        if start := self._start:
            return ((name, start[name]) for name in names)
        return initial_weights(self.settings.model, self.settings.train.seed, self.device, names)

    def _frozen(self, parts: Mapping[str, Part]) -> dict[str, Tensor]:
        held = hold(self._first_weights(parts), frozen_table(self.settings.model), parts, self.device, self.dtype)
        torch.cuda.empty_cache()  # or lasting buffers would pin the large blocks that the weights passed through
        return held

    def _new_step(self) -> Step:
        parallel = self.settings.parallel
        alone = OffloadedStep if parallel.offload else GraphedStep if self.graphed else Step
        kind = SharedStep if parallel.distributed else alone
        return kind(self.model, self.optimizer, self._objective, self.micro_batch_size)

    def initialise(self) -> None:
        self.optimizer.load(self._first_weights(self.optimizer.parts))
        self._begin_at(State())

    def restore(self, weights: StoredTensors, moments: StoredTensors, state: State) -> None:
        self.optimizer.restore(weights, moments)
        self._begin_at(state)

    def _begin_at(self, state: State) -> None:
        self.state = state
        self._step.loads.zero_()
        if isinstance(self.model, Assembly):
            self.model.zero.publish()

    def _batch(self, first: int, size: int) -> Batch:
        return Batch(*map(torch.from_numpy, self.sampler.rows(first, size)))

    def _own_rows(self, first: int, size: int) -> Batch:
        rows = size // self.settings.parallel.data
        return self._batch(first + self._data_index * rows, rows)

    def train_step(self, rate: float, size: int) -> Tensor:
        state, batch = self.state, self._own_rows(self.state.cursor, size)
        state.step, state.cursor, state.val = state.step + 1, state.cursor + size, None
        return self._step(batch, rate, state.step)

    def _read(self, result: Tensor) -> tuple[float, float | None]:
        loss, norm = result.tolist()
        return loss, None if self.optimizer.loss_scale and not math.isfinite(norm) else norm

    def try_batch(self, first: int, size: int) -> tuple[float, float | None]:
        """The loss and the gradient norm of some samples. It leaves no trace."""
        moments = self.optimizer.moments.items()
        touched = [self._step.loads, *(scale for name, scale in moments if name.endswith(_ADAPTING))]
        copies = [each.clone() for each in touched]
        result = self._read(self._step(self._own_rows(first, size), 0.0, self.state.step + 1, limit=0.0))
        for each, before in zip(touched, copies, strict=True):
            each.copy_(before)
        return result

    def take_loads(self) -> Tensor:
        """(layers, experts): the tokens that chose each expert on this rank, since the last call."""
        loads = self._step.loads.to("cpu", copy=True)
        self._step.loads.zero_()
        return loads

    def score(self, windows: Windows) -> Score:
        """In a pause. Ranks that hold shards of one model have to run as many batches, so some may be empty."""
        batches, ranks = (
            windows.batches(self.micro_batch_size * self.settings.context),
            self.settings.parallel.data,
        )
        batches += [range(0)] * (-len(batches) % ranks)
        nats = windows.nats(self.model.summed_loss, self.device, batches[self._data_index :: ranks])
        return windows.from_nats(math.fsum(each for (each,) in self.ranks.gather([nats])))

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
        batch = self._batch(0, self.micro_batch_size)

        def score() -> None:
            with self.evaluating(), torch.no_grad():
                self.model.summed_loss(batch.tokens.to(self.device), batch.targets.to(self.device))

        try:
            if self._plain:
                from stoker.kernels.gpu.common import compiling_ahead

                with compiling_ahead():
                    Step.__call__(self._step, batch, 0.0, 1)
                    score()
                self.initialise()  # that left garbage in the optimizer
            self.time_steps(1)
            score()
        except torch.OutOfMemoryError:
            if self.micro_batch_size == 1 or self.settings.parallel.distributed:  # other ranks are mid-step
                raise
            return False
        return True

    def time_steps(self, steps: int) -> float:
        """The mean seconds of some steps that are no part of the run. Call `initialise` afterwards."""
        start = time.perf_counter()
        for _ in range(steps):
            # Real updates, because matmuls of a new model's zeros run faster.
            self.train_step(0.1, self.settings.train.batch_size)
        hardware.synchronize(self.device)
        return max(self.ranks.gather([time.perf_counter() - start]))[0] / steps

    def run(self, steps: int, callbacks: Sequence[Callback], pilot: Pilot | None = None) -> None:
        """Train until step `steps`, or until a callback sets `stopping`. The guard may go back to earlier steps."""
        pilot = pilot or Pilot()
        while self.state.step < steps and not self.stopping:
            pilot.prepare()
            start = time.perf_counter()
            for record in self._until_pause(steps, callbacks, pilot):
                if not pilot.observe(record):
                    self.require_finite(math.nan, record.step)
                for callback in callbacks:
                    callback.on_step_end(record)
            self.state.train_seconds += time.perf_counter() - start
            norm = sum(each for (each,) in self.ranks.gather([self.optimizer.weight_norm()]))
            if not pilot.review(math.isfinite(norm)):
                continue
            try:
                self.require_finite(norm, self.state.step)  # before anything is saved
                with self.evaluating():
                    for callback in callbacks:
                        callback.on_sync(self)
            except NotFiniteError as error:
                pilot.rescue(error)
        if isinstance(self.model, Assembly):
            self.model.zero.wait()

    def require_finite(self, value: float, step: int) -> None:
        if not math.isfinite(value):
            self.ranks.barrier()
            raise NotFiniteError(
                f"Training diverged at step {step}: the loss, its gradient or the weights are not finite. "
                f"Train into a new --out with {self.settings.lower_rates()}."
            )

    def _until_pause(self, steps: int, callbacks: Sequence[Callback], pilot: Pilot) -> Iterator[StepRecord]:
        settings, state, on_gpu = self.settings, self.state, self.device.type == "cuda"
        pending: deque[tuple[int, float, Tensor, torch.cuda.Event | None]] = deque()
        pausing = False
        while not pausing:
            size, schedule = settings.train.batch_at(state.step + 1), settings.schedule
            state.cursor, factor = pilot.steer(state)
            rate = schedule.rate(state.step + 1, steps) * schedule.for_batch(size, settings.train.batch_size) * factor
            result = self.train_step(rate, size).to("cpu", non_blocking=on_gpu)
            done = torch.cuda.current_stream().record_event() if on_gpu else None
            pending.append((state.step, rate, result, done))
            wanted = pilot.should_sync(state.step) or any(callback.should_sync(state.step) for callback in callbacks)
            pausing = self.ranks.any(wanted) or state.step == steps
            while len(pending) > (_IN_FLIGHT if on_gpu and not pausing else 0):
                step, rate, result, done = pending.popleft()
                if done is not None:
                    done.synchronize()
                loss, norm = self._read(result)
                skipped = norm is not None and not math.isfinite(norm)
                yield StepRecord(step, loss, rate * settings.optimizer.lr, norm, settings.tokens_by(step), skipped)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.model.eval()
        try:
            yield
        finally:
            self.model.train()
