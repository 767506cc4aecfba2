"""What each rank does with a resolved run: make the method, the trainer and the callbacks, and train."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from stoker import hardware, kernels
from stoker.checkpoint.manager import CheckpointManager
from stoker.checkpoint.run_folder import RunFolder, read_log_backwards
from stoker.data import Dataset
from stoker.errors import StokerError
from stoker.interop import reopening
from stoker.kernels.backend import wants_triton
from stoker.messages import count, log, plural
from stoker.model import active_count, parameter_count, trained_count
from stoker.parallel.context import DistContext
from stoker.report import update_report
from stoker.training.budget import Budget, Epochs, RowsWithinBudget, plan_for_time
from stoker.training.callback import Callback, CallbackStates, EventLogger, RunContext, UserCallback, create_callbacks
from stoker.training.checkpointer import Checkpointer
from stoker.training.guard.guard import Guard
from stoker.training.guard.reporter import AnomalyReporter
from stoker.training.guard.rollback_log import RollbackLog
from stoker.training.methods.base import Functions, TrainingMethod, create_method
from stoker.training.plan import Plan
from stoker.training.pretrained import with_stored_base
from stoker.training.resolve import rank_device
from stoker.training.settings import RunSettings
from stoker.training.trainer import Trainer
from stoker.training.warmup import profile_step, warm_up


@dataclass(frozen=True)
class Job:
    """It is JSON, so that it can go to other processes. The run's record must be stored, and its lock held."""

    run: str
    data: str
    settings: dict[str, Any]

    def execute(self, dist: DistContext, functions: Functions | None = None, callbacks: Sequence[Any] = ()) -> None:
        """`functions` and `callbacks` were given from Python, and so are not in the JSON."""
        settings = RunSettings.parse(self.settings)
        parallel = settings.parallel
        device = rank_device(settings, dist.local_rank, dist.local_size)
        if device.type == "cpu":
            hardware.keep_freed_memory()
        connection = dist.connected(device, parallel.timeout) if parallel.distributed else nullcontext()
        with kernels.use(settings.kernels), hardware.current(device), torch.enable_grad(), reopening(), connection:
            try:
                run = self._set_up(settings, device, dist, functions or {})
                train_run(run, partial(create_callbacks, given=callbacks))
            except torch.OutOfMemoryError:
                smaller = "Lower train.micro_batch_size, or set" if parallel.distributed else "Set"
                raise StokerError(
                    f"{hardware.describe(device)} ran out of memory. If another program is using it, run the same "
                    f"command when it is free. {smaller} train.recompute=full, or choose a smaller model or context."
                ) from None

    def _set_up(
        self, settings: RunSettings, device: torch.device, dist: DistContext, functions: Functions
    ) -> RunContext:
        """Make the method and the trainer, and start the run."""
        data = Dataset(Path(self.data))
        folder = RunFolder(Path(self.run))
        method = create_method(settings, data, folder, device, functions)
        settings, start = method.settings, method.start  # it may have derived its own settings
        if settings.adapter and start:
            start = with_stored_base(folder, settings, start, device, dist)
        trainer = Trainer(settings, method.rows, device, method, dist, start)
        _log_setup(trainer, data)
        method.setup(trainer)
        if fallback := method.fallback:
            del trainer  # for its memory
            method = create_method(fallback, data, folder, device, functions)
            trainer = Trainer(fallback, method.rows, device, method, dist, start)
            method.setup(trainer)
        return start_run(trainer, method, data, folder)


def start_run(trainer: Trainer, method: TrainingMethod, data: Dataset, folder: RunFolder) -> RunContext:
    """Warm up the step, settle the plan, and take the trainer to the run's latest checkpoint."""
    settings, dist = trainer.settings, trainer.dist
    epochs = Epochs(data, settings)
    plan, samples = _warm_up_and_settle_plan(trainer, epochs, folder)
    budget = Budget(plan.steps)
    if samples:
        last_step = epochs.last_step_of(samples)  # a time budget may end before it
        trainer.sampler = RowsWithinBudget(method.rows, samples, settings.train.samples_by(last_step))
        if last_step == plan.steps:
            budget = Budget(plan.steps, samples)
    profile = profile_step(trainer) if settings.train.profile else None

    run = RunContext(trainer, method, plan, epochs, folder, EventLogger(folder if dist.is_main else None))
    saver = CheckpointManager(
        folder, settings.model, method.tokenizer, dist.rank, dist.world_size, dist.attempt, method.sampling
    )
    trainer.resume(_make_guard(run), Checkpointer(folder, saver, run.logger, dist))
    _log_start(run, budget)
    if profile:
        run.logger.event("profile", step=trainer.state.step, milliseconds=profile)
    return run


def train_run(run: RunContext, make_callbacks: Callable[[RunContext], list[Callback]]) -> None:
    """Train, and log how it ended. A stop by a signal raises KeyboardInterrupt, once the run is saved."""
    trainer = run.trainer
    assert trainer.checkpointer
    try:
        with run.exit_stack, trainer.checkpointer.saver:
            callbacks = make_callbacks(run)
            _restore_callbacks(run, callbacks)
            with trainer.evaluating():
                for callback in callbacks:
                    callback.on_train_start(trainer)
            trainer.train(run.plan, callbacks)
        interrupted = trainer.is_interrupted()  # no rank passes this before the last checkpoint is in place
        for callback in callbacks:
            if isinstance(callback, UserCallback):
                callback.raise_error()
    except Exception as error:
        _log_failure(run, error)
        raise

    finished = trainer.state.step == run.steps
    if finished:
        signal = {"reason": trainer.stop_reason} if interrupted and trainer.stop_reason else {}
        run.logger.event("finish", step=run.steps, train_seconds=trainer.state.train_seconds, **signal)
    else:
        _log_stop(run, interrupted)
    with trainer.evaluating():
        for callback in callbacks:
            callback.on_train_end(trainer)
    if interrupted and not finished:
        run.dist.barrier()
        raise KeyboardInterrupt


def _warm_up_and_settle_plan(trainer: Trainer, epochs: Epochs, folder: RunFolder) -> tuple[Plan, int | None]:
    """Return the stored plan, or a first one for a time budget, and the sample at which the run's passes end."""
    dist = trainer.dist
    record = folder.read() if dist.is_main else {}
    if dist.broadcast_object(record.get("steps")) is None:
        limit = epochs.limit()
        changes = plan_for_time(trainer, epochs).as_record() | {"samples": limit.samples if limit else None}
    else:
        if trainer.device.type != "cpu" or trainer.settings.train.profile:
            warm_up(trainer)
        changes = {}
        if stored := record.get("plan"):  # the steps after the latest checkpoint are about to leave the metrics
            logged = next(read_log_backwards(folder.metrics), {}).get("step", 0)
            changes = {"plan": stored | {"reached": max(stored["reached"], logged)}}
    record |= changes
    if changes and dist.is_main:
        folder.write(record)
    settled = dist.broadcast_object({key: record.get(key) for key in ("steps", "plan", "samples")})
    return Plan.from_record(settled), settled["samples"]


def _restore_callbacks(run: RunContext, callbacks: Sequence[Callback]) -> None:
    trainer = run.trainer
    trainer.callback_states = CallbackStates(callbacks)
    # The callbacks refer to the trainer, and a cycle would keep its GPU memory until the next garbage collection.
    run.exit_stack.callback(setattr, trainer, "callback_states", CallbackStates([]))
    missing = trainer.state.callbacks.keys() - trainer.callback_states.names
    if missing and run.dist.is_main:
        log.warning(
            "The run continues without these callbacks, which it had before: %s. To keep them, stop it, and give "
            "their --plugin or `callbacks` again.",
            ", ".join(sorted(missing)),
        )
    trainer.callback_states.load(trainer.state.callbacks)


def _make_guard(run: RunContext) -> Guard:
    dist = run.dist
    rollback_log = RollbackLog(run.folder.rollback_log, run.settings.train, dist)
    reporter = AnomalyReporter(run.folder.blamed, run.method.shown_rows, run.method.tokenizer, run.logger)
    # A run was finished from the step at which it was extended, and may have kept no checkpoint before it.
    floor = dist.broadcast_object(run.folder.last_event("extend").get("step", 0) if dist.is_main else None)
    return Guard(run.settings, run.plan, rollback_log, reporter, run.method.detector, floor, run.trainer.phases.starts)


def _log_setup(trainer: Trainer, data: Dataset) -> None:
    settings = trainer.settings
    spec = settings.model
    held_out = count(len(data.val)) if len(data.val) else "none"
    log.info(
        f"Data:   {count(len(data.train))} tokens to train on and {held_out} to validate, "
        f"in a vocabulary of {data.tokenizer.vocab_size:,}"
    )
    log.info(
        f"Model:  {parameter_count(spec):,} parameters, {plural(spec.layers, 'layer')}, width {spec.width}, "
        f"context {settings.context}, batch {settings.train.batch_size} ({trainer.micro_batch_size} at a time)"
    )
    if spec.experts.count:
        chosen = f"{spec.experts.active} of {spec.experts.count}"
        log.info(f"Experts: {chosen} for each token, so {active_count(spec):,} parameters")
    if spec.adapter:
        log.info(f"Adapter: {spec.adapter.kind}, {trained_count(spec):,} parameters; the others are frozen")
    if optimizer := settings.optimizer.describe():
        log.info(f"Optimizer: {optimizer}")
    precision = hardware.precision_of(trainer.dtype)
    if settings.train.precision == "fp8":
        precision += " with FP8 matmuls"
    path = "Triton kernels" if wants_triton(trainer.device) else "PyTorch's operations"
    if trainer.graph:
        path += " in a CUDA graph"
    elif settings.train.cuda_graph and not settings.optimizer.rule.supports_cuda_graph:
        path += f", without a CUDA graph, which the optimizer {settings.optimizer.kind} does not support"
    log.info(f"Device: {hardware.describe(trainer.device)}, {precision}, {path}")
    if settings.parallel.distributed or settings.parallel.offload:
        log.info(f"Layout: {settings.parallel.describe()}")


def _log_start(run: RunContext, budget: Budget) -> None:
    settings, epochs = run.settings, run.epochs
    step = run.trainer.state.step
    if step:
        log.info(f"Continuing from step {step}.")
    rounded = float(f"{epochs.passes(budget):.3g}")
    plan = f"{plural(run.steps, 'step')}, {count(settings.tokens_by(run.steps))} tokens, {rounded:,g} passes"
    if stage := run.method.stage:  # an ensemble is there to make many passes
        log.info(f"Plan:   {plan}, for {stage.name}")
    else:
        log.info(f"Plan:   {plan}")
        epochs.report(budget)
    run.logger.event(
        "start",
        step=step,
        device=hardware.describe(run.trainer.device),
        parameters=parameter_count(settings.model),
        trained_parameters=trained_count(settings.model),
        devices=run.dist.world_size,
        **epochs.event_fields(budget),
    )
    is_last = not stage or stage.end == 1
    if run.dist.is_main and is_last and run.folder.metrics.exists():  # a run that continues has something to show
        update_report(run.folder.path)


def _log_stop(run: RunContext, interrupted: bool) -> None:
    state = run.trainer.state
    if interrupted:
        run.logger.event("stop", step=state.step, reason=run.trainer.stop_reason)
    else:
        run.logger.event("stop", step=state.step, reason="callback", train_seconds=state.train_seconds)
    if run.settings.checkpoint.save:
        log.info(f"Stopped and saved at step {state.step}. The same command continues the run.")
    else:
        log.info(f"Stopped at step {state.step}. Nothing was saved, because checkpoint.save is false.")


def _log_failure(run: RunContext, error: Exception) -> None:
    is_expected = isinstance(error, StokerError | OSError | torch.OutOfMemoryError)
    if is_expected or run.dist.world_size == 1:  # among several ranks, any other error may echo another rank's death
        message = str(error) if is_expected else f"{type(error).__name__}: {error}"
        with suppress(OSError):  # a full disk may be the failure
            run.logger.event("failure", step=run.trainer.state.step, message=message)
