"""The training loop and the training step, for one device or many.

`Trainer.train` is the loop. For each step it calls `next_step`, which reads a batch on the host and launches
`train_step`, the forward pass, backward pass and update, on the device.

The host never waits for the step that it has just launched: a step's inputs and results are tensors on the device, and
the results are read a few steps late. So the whole of `train_step` can be replayed as one CUDA graph. The loop lets the
device catch up only at a *sync*, where the guard reviews the weights and the callbacks validate and save them.
"""

import math
import time
from collections import ChainMap, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stoker import hardware
from stoker.data.sampler import BatchSource
from stoker.messages import log
from stoker.model import ForwardContext, RouterStats, trained_table
from stoker.parallel.context import DistContext
from stoker.parallel.parallelize import parallelize
from stoker.scoring import Score, Windows
from stoker.training import cuda_graph, sizing
from stoker.training.callback import Callback, CallbackStates, NotFiniteError, StepRecord
from stoker.training.checkpointer import Checkpoint, Checkpointer, State
from stoker.training.cuda_graph import Call
from stoker.training.first_weights import FirstWeights
from stoker.training.guard.guard import Continue, Decision, GiveUp, Guard, Probe, RollBack, SkipSync
from stoker.training.guard.spike_detector import LAG
from stoker.training.objective import Batch, Objective
from stoker.training.phases import Phases
from stoker.training.plan import Plan
from stoker.training.settings import RunSettings


class _QueuedStep(NamedTuple):
    step: int
    lr: float
    result: Tensor  # on the host, and valid once `done` has passed
    done: torch.cuda.Event | None


class Trainer:
    """Trains one rank's share of a model. With several ranks, all make one and call its methods together."""

    def __init__(
        self,
        settings: RunSettings,
        sampler: BatchSource,
        device: torch.device,
        objective: Objective,
        dist: DistContext | None = None,
        start: Mapping[str, Tensor] | None = None,
    ) -> None:
        """`start` has the whole weights of a model to continue, but for a new adapter's. Without it, all are random."""
        self.settings = settings
        self.sampler = sampler
        self.device = device
        self.objective = objective
        self.dist = dist or DistContext()
        self.dtype = hardware.pick_dtype(settings.train.precision, device)
        self.micro_batch_size = sizing.micro_batch_size(settings, objective, device, self.dtype, self.dist)

        self._start = _with_new_adapter(start, settings, sampler, device) if start else None
        self._new_weights = FirstWeights(settings, sampler, device)
        # A `ParallelModel`, on one device too. Without a pipeline, its `stages[0]` is the `Transformer`.
        self.model = parallelize(
            settings.model,
            settings.optimizer,
            settings.parallel,
            device,
            self.dtype,
            first_weights=self._first_weights,
            fp8=settings.train.precision == "fp8",
            recompute=settings.train.recompute,
        )
        self.optimizer = self.model.optimizer
        self.graph = cuda_graph.CudaGraph(device) if cuda_graph.can_record(settings, objective, device) else None
        self.model.overlap = self.graph is not None and cuda_graph.can_use_side_streams(settings.model, objective)
        # (layers, experts): the tokens that chose each expert on this rank, until someone clears it.
        shape = (settings.model.layers, settings.model.experts.count)
        self.expert_loads = torch.zeros(shape, dtype=torch.int64, device=device)

        self.phases = Phases(settings.schedule, objective)
        self.step_seconds: list[float] | None = None  # of each phase; empty if not timed, and None before the warm-up
        self._steps_began = 0.0  # on the clock, after the last sync

        self.guard: Guard | None = None
        self.checkpointer: Checkpointer | None = None
        self.callback_states = CallbackStates([])
        self.stop_reason: str | None = None  # why this rank wants to stop
        self.stopping = False  # all ranks have agreed to stop at this sync
        self.reset()

    def train(self, plan: Plan | int, callbacks: Sequence[Callback] = ()) -> None:
        """Train to the end of a plan or a number of steps, or until a stop is requested.

        In a sync, a callback may revise the plan, and the guard may go back to earlier steps.
        """
        if isinstance(plan, int):
            plan = Plan(plan)
        # On a GPU the host runs ahead of the results that it has read, by as many steps as the guard allows for.
        most_queued = LAG if self.device.type == "cuda" else 1
        queued: deque[_QueuedStep] = deque()

        while self.state.step < plan.steps and not self.stopping:
            self.use_average(False)
            if self.guard:
                self.phases.enter(plan.phase_of(self.state.step, self.phases.starts))  # it may probe some batches
                self._carry_out(self.guard.before_steps(self.state.step))
            self._steps_began = time.perf_counter()
            sync = False
            while not sync:
                step = self.state.step + 1
                sync_is_wanted = self._start_sync_vote(step, callbacks)
                queued.append(self._planned_step(plan, step))
                if len(queued) >= most_queued:
                    self._report(queued.popleft(), callbacks)
                sync = sync_is_wanted() or step == plan.steps

            while queued:
                self._report(queued.popleft(), callbacks)
            self.state.train_seconds = self.seconds_so_far()
            self._sync(callbacks)

    def _planned_step(self, plan: Plan, step: int) -> _QueuedStep:
        """Call `next_step` with the phase, the rate and the batch that this step of the run has."""
        settings, state = self.settings, self.state
        self.phases.enter(plan.phase_of(step, self.phases.starts))
        batch_size = settings.train.batch_at(step)
        lr_scale = plan.rate(settings.schedule, step)
        lr_scale *= settings.schedule.for_batch(batch_size, settings.train.batch_size)
        if self.guard:  # its rollbacks may have left out samples and lowered the rate
            state.cursor = self.guard.first_sample(step)
            lr_scale *= self.guard.lr_factor(step)

        on_gpu = self.device.type == "cuda"
        result = self.next_step(lr_scale, batch_size).to("cpu", non_blocking=on_gpu)
        done = torch.cuda.current_stream().record_event() if on_gpu else None
        if share := plan.average_share(settings.optimizer.average, step, state.averaged_at):
            self.optimizer.update_average(share)
            state.averaged_at = step
        return _QueuedStep(step, lr_scale * settings.optimizer.lr, result, done)

    def train_step(self, lr_scale: Tensor, step: Tensor, skip_above_norm: Tensor, *batch: Tensor) -> Tensor:
        """Take one optimizer step on this rank's rows, and return [mean loss, gradient norm] of all ranks' rows.

        Everything is a tensor on the device, and nothing here may wait for it.
        """
        model, optimizer = self.model, self.optimizer
        # In fp16 the backward pass starts from the loss scale over the batch's size, and the update undoes that.
        loss_scale = optimizer.loss_scale.scale / batch[0].numel() if optimizer.loss_scale else None

        def inputs(micro_batch: Any) -> tuple[Tensor, ForwardContext]:
            tokens, context = self.objective.inputs(micro_batch)
            return tokens, self._with_router_stats(self.phases.with_window(context), micro_batch, loss_scale)

        # Forward and backward, a micro-batch at a time. Losses and gradients are sums over the labelled tokens.
        split = partial(model.begin_step, micro_batch_size=self.micro_batch_size)
        micro_batches = self.objective.micro_batches(batch, split, model.data_rank)
        if model.pipeline:  # its schedule interleaves the same passes across the stages
            results = model.pipeline.step(micro_batches, inputs, self.objective.loss, loss_scale)
        else:
            results = []
            for micro_batch in micro_batches:
                hidden = model(*inputs(micro_batch))
                loss, count = self.objective.loss(model.stages[0], hidden, micro_batch)
                del hidden  # or it would stay in memory beside the next micro-batch's activations
                model.backward(loss, loss_scale)
                results.append((loss.detach(), count))
        loss_sum, count = model.finish_step(results)

        # Divide, clip and update. Dividing once gives every token the same weight, however the batch was cut up.
        count = count.clamp(min=1).float()
        divisor = count if loss_scale is None else count * loss_scale
        with model.overlapping():
            grad_norm = optimizer.update(lr_scale, step, divisor, skip_above_norm)
        model.sync_params()
        return torch.stack([loss_sum / count, grad_norm])

    def _with_router_stats(self, context: ForwardContext, batch: Batch, loss_scale: Tensor | None) -> ForwardContext:
        """The routers of a mixture add their own losses' gradients, which must be scaled as the main loss is."""
        if not self.expert_loads.numel():
            return context
        weights = self.objective.label_weights(batch)
        if loss_scale is not None:
            weights = weights * loss_scale
        return replace(context, router_stats=RouterStats(weights, self.expert_loads))

    # From the host to the device, and back.

    def next_step(self, lr_scale: float, batch_size: int) -> Tensor:
        """Launch `train_step` on the next samples, at `lr_scale` times the peak rate.

        The next call may reuse the result.
        """
        batch = self.step_inputs(self.state.cursor, batch_size)
        self.state.step += 1
        self.state.cursor += batch_size
        self.state.val = None
        return self._launch(self.step_call(batch, lr_scale, self.state.step))

    def step_inputs(self, first: int, batch_size: int) -> Sequence[Tensor]:
        """Return this rank's tensors for a batch that begins at sample `first`, on the host."""
        rows = batch_size // self.settings.parallel.data
        samples = range(first, first + batch_size)
        return self.objective.step_inputs(self.sampler, samples, samples[self.model.data_rank * rows :][:rows])

    def step_call(self, batch: Sequence[Tensor], lr_scale: float, step: int, skip_above_norm: float = math.inf) -> Call:
        """Return a call of `train_step` in the present phase, to launch or to record."""
        inputs = [torch.tensor(number, dtype=torch.float32) for number in (lr_scale, step, skip_above_norm)]
        inputs += batch
        if self.device.type == "cuda":  # a copy from memory that is not pinned would wait for the device
            inputs = [tensor.contiguous().pin_memory() for tensor in inputs]
        form = self.phases.form

        def step_in_form(*on_device: Tensor) -> Tensor:
            self.phases.take_form(form)
            return self.train_step(*on_device)

        return Call(self.phases.graph_form, step_in_form, inputs)

    def _launch(self, call: Call) -> Tensor:
        if self.graph:
            return self.graph.run(call)
        return call.function(*(tensor.to(self.device, non_blocking=tensor.is_pinned()) for tensor in call.inputs))

    def _read(self, result: Tensor) -> tuple[float, float | None]:
        """Return the loss and the gradient norm, which is None after a routine overflow in fp16."""
        loss, grad_norm = result.tolist()
        overflowed = self.optimizer.loss_scale and not math.isfinite(grad_norm)
        return loss, None if overflowed else grad_norm

    def _report(self, queued: _QueuedStep, callbacks: Sequence[Callback]) -> None:
        if queued.done is not None:
            queued.done.synchronize()
        loss, grad_norm = self._read(queued.result)
        skipped = grad_norm is not None and not math.isfinite(grad_norm)
        record = StepRecord(queued.step, loss, queued.lr, grad_norm, self.settings.tokens_by(queued.step), skipped)
        if self.guard and self.guard.enabled:
            self.guard.observe(record)
        else:  # with no guard to roll back, such a value ends the run
            self.require_finite(loss + (grad_norm or 0), record.step)
        for callback in callbacks:
            callback.on_step_end(record)

    # Syncs, and the guard's decisions.

    def seconds_so_far(self) -> float:
        """Return the training time, while the loop is between two syncs."""
        return self.state.train_seconds + time.perf_counter() - self._steps_began

    def _start_sync_vote(self, step: int, callbacks: Sequence[Callback]) -> Callable[[], bool]:
        """Return a function that says whether to sync after `step`.

        One rank alone decides when it is asked. Several vote while the step is launched, so that none has to wait.
        """
        if self.dist.world_size == 1:
            return partial(self._wants_sync, step, callbacks)
        return self.dist.start_any(self._wants_sync(step, callbacks))

    def _wants_sync(self, step: int, callbacks: Sequence[Callback]) -> bool:
        if self.stop_reason or (self.guard and self.guard.should_sync(step)):
            return True
        return any(callback.should_sync(step) for callback in callbacks)

    def _sync(self, callbacks: Sequence[Callback]) -> None:
        """Give the weights to the callbacks, but only if they are finite and the guard finds no harm in them."""
        guard = self.guard if self.guard and self.guard.enabled else None
        weight_norm = sum(norm for (norm,) in self.dist.gather([self.optimizer.weight_norm()]))
        if guard:
            if not self._carry_out(guard.review(self.state.step, math.isfinite(weight_norm))):
                return
            self.state.detector = guard.state_dict()
        try:
            self.require_finite(weight_norm, self.state.step)
            self.agree_on_stop()
            with self.evaluating():
                for callback in callbacks:
                    callback.on_sync(self)
        except NotFiniteError:
            if not guard:
                raise
            self._carry_out(guard.after_non_finite())

    def _carry_out(self, decision: Decision) -> bool:
        """Do what the guard has decided. Return whether it let the present weights pass."""
        assert self.guard and self.checkpointer
        while isinstance(decision, Probe):
            decision = self.guard.after_probe([self.probe(first, end - first) for first, end in decision.batches])
        match decision:
            case Continue():
                return True
            case SkipSync():
                pass
            case RollBack():
                self._continue_from(self.checkpointer.roll_back(decision, self.state.train_seconds))
                log.info("Continuing from step %d.", self.state.step)
            case GiveUp():
                self.checkpointer.discard(decision.rollback, self.state.train_seconds)
                raise decision.error
        return False

    def request_stop(self, reason: str = "callback") -> None:
        """Ask, from any hook and any one rank, that the run save and stop. The same command then continues it."""
        if self.stop_reason is None or reason != "callback":  # a signal or an error is the graver reason
            self.stop_reason = reason

    def agree_on_stop(self) -> None:
        self.stopping |= self.dist.any(self.stop_reason is not None)

    def is_interrupted(self) -> bool:
        """Return whether any rank stops for a signal or an error, and not because a callback finds the run done."""
        return self.dist.any(self.stop_reason not in (None, "callback"))

    def require_finite(self, value: float, step: int) -> None:
        """`value` must be the same on all ranks. In a sync, the guard answers the error with a rollback."""
        if not math.isfinite(value):
            self.dist.barrier()
            raise NotFiniteError(
                f"Training diverged at step {step}: the loss, its gradient or the weights are not finite. "
                f"Train into a new --out with {self.settings.lower_rates()}."
            )

    # Measuring the model, in a sync.

    def probe(self, first: int, batch_size: int) -> tuple[float, float | None]:
        """Return the loss and the gradient norm of some samples, by a step whose update is skipped."""
        batch = self.step_inputs(first, batch_size)
        expert_loads = self.expert_loads.clone()
        with self.optimizer.preserving_state():
            result = self._read(self._launch(self.step_call(batch, 0.0, self.state.step + 1, skip_above_norm=0.0)))
        self.expert_loads.copy_(expert_loads)
        return result

    def score(self, windows: Windows) -> Score:
        """Score a text, of which each data-parallel rank takes a share."""
        batches = windows.batches(self.micro_batch_size * self.settings.context)
        data_ranks = self.settings.parallel.data
        batches += [range(0)] * (-len(batches) % data_ranks)  # ranks that shard a model must run it equally often
        nats = windows.nats(self.model.loss_sum, self.device, batches[self.model.data_rank :: data_ranks])
        return windows.from_nats(math.fsum(share for (share,) in self.dist.gather([nats])))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.model.eval()
        try:
            yield
        finally:
            self.model.train()

    # Setting the weights. It all happens in place, so a recorded graph stays valid.

    def resume(self, guard: Guard, checkpointer: Checkpointer) -> None:
        """Go to the run's latest checkpoint that no rollback has undone, and train under the guard from there."""
        self.guard = guard
        self.checkpointer = checkpointer
        checkpoint = checkpointer.rewind()
        if checkpoint is None:
            guard.restart(0, None)
            self.state.retries = guard.num_rollbacks
            return
        state = State.from_json(checkpoint.state)
        if rollback := guard.unfinished_rollback(state.step, state.retries):  # a kill cut it short
            checkpoint = checkpointer.roll_back(rollback, state.train_seconds)
        self._continue_from(checkpoint)

    def _continue_from(self, checkpoint: Checkpoint | None) -> None:
        assert self.guard
        if checkpoint:
            self.restore(checkpoint)
        else:
            self.reset()
        self.guard.restart(self.state.step, self.state.detector)
        self.state.retries = self.guard.num_rollbacks
        self.state.detector = None
        self.callback_states.load(self.state.callbacks)

    def use_average(self, wanted: bool) -> None:
        """Give the model the moving average, or the last weights again. The next step always starts from those."""
        if wanted != self.state.is_average:
            self.optimizer.swap_average()
            self.model.sync_params()
            self.model.train(self.model.training)  # for evaluation, a sharded model gathers the weights
            self.state.is_average = wanted

    def restore(self, checkpoint: Checkpoint) -> None:
        self.optimizer.restore(*checkpoint.open())
        self.model.sync_params()
        self.expert_loads.zero_()
        self.state = State.from_json(checkpoint.state)

    def reset(self) -> None:
        """Go back to step 0 and the first weights."""
        self.optimizer.load(self._first_weights(self.optimizer.shards))
        self.model.sync_params()
        self.expert_loads.zero_()
        self.state = State(train_seconds=self._new_weights.seconds)
        self.phases.enter(0)

    def _first_weights(self, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        if start := self._start:
            return ((name, start[name]) for name in names)
        return self._new_weights(names, self.settings.train.seed)


def _with_new_adapter(
    start: Mapping[str, Tensor], settings: RunSettings, sampler: BatchSource, device: torch.device
) -> Mapping[str, Tensor]:
    """Add the first weights of the run's adapter, unless the model that it continues has them."""
    spec = settings.model
    if not spec.adapter or all(name in start for name in trained_table(spec)):
        return start
    from stoker.model.adapters.starting import new_adapter

    text = sampler.rows(0, 1)[0][0].tolist() if spec.adapter.length else []  # a prefix starts from real text
    mappings: list[Any] = [new_adapter(spec, start, settings.train.seed, text, device), start]
    return ChainMap(*mappings)
