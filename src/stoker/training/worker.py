"""What each rank does with a planned run."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from stoker import hardware, kernels
from stoker.checkpoint.run_folder import RunFolder
from stoker.checkpoint.saving import Saver
from stoker.data import Dataset
from stoker.errors import StokerError
from stoker.interop.models import reopening
from stoker.kernels.backend import wants_triton
from stoker.messages import count, log, plural
from stoker.model import active_count, parameter_count, trained_count
from stoker.parallel.context import DistContext
from stoker.report import update_report
from stoker.report.trackers import open_trackers
from stoker.training.callback import Notes
from stoker.training.callbacks.builtin import EventLogger, Interruption, Metrics, Validation
from stoker.training.callbacks.checkpoint import Checkpoints
from stoker.training.callbacks.monitor import SystemMonitor
from stoker.training.callbacks.noise_scale import NoiseScale
from stoker.training.callbacks.progress import Progress
from stoker.training.callbacks.samples import Samples
from stoker.training.callbacks.tasks import Tasks
from stoker.training.epochs import Budget, Epochs, UpTo
from stoker.training.frozen import kept_base
from stoker.training.guard.bad_batches import BadBatchWriter
from stoker.training.guard.guard import Guard
from stoker.training.methods.base import method_for
from stoker.training.methods.grpo.method import grpo_method
from stoker.training.methods.grpo.rewards import Function
from stoker.training.profile import as_table, profile_step
from stoker.training.resolve import rank_device
from stoker.training.settings import RunSettings
from stoker.training.timing import budget_in_time, note_spare_time
from stoker.training.trainer import Callback, Trainer


@dataclass(frozen=True)
class Job:
    """It is JSON, so that it can go to other processes. The run's record must be stored, and its lock held."""

    run: str
    data: str
    settings: dict[str, Any]
    log_level: int

    def as_argument(self) -> str:
        return json.dumps(asdict(self))

    def execute(self, ranks: DistContext, reward: Function | None = None) -> None:
        """`reward` is one that was given from Python, and so is not in the JSON."""
        settings = RunSettings.parse(self.settings)
        device, parallel = rank_device(settings, ranks.local_rank, ranks.local_size), settings.parallel
        with ExitStack() as stack:
            for context in (kernels.use(settings.kernels), hardware.current(device), torch.enable_grad(), reopening()):
                stack.enter_context(context)
            stack.enter_context(ranks.connected(device, parallel.timeout) if parallel.distributed else nullcontext())
            try:
                _train(settings, Dataset(Path(self.data)), RunFolder(Path(self.run)), device, ranks, reward)
            except torch.OutOfMemoryError:
                smaller = "Lower train.micro_batch_size, or set" if parallel.distributed else "Set"
                raise StokerError(
                    f"{hardware.describe(device)} ran out of memory. If another program is using it, run the same "
                    f"command when it is free. {smaller} train.recompute=full, or choose a smaller model or context."
                ) from None


def _train(
    settings: RunSettings,
    data: Dataset,
    run: RunFolder,
    device: torch.device,
    ranks: DistContext,
    reward: Function | None,
) -> None:
    if device.type == "cpu":
        hardware.keep_freed_memory()
    method = (
        grpo_method(settings, data, reward) if settings.reinforce.reward else method_for(settings, data, run, device)
    )
    tokenizer, train = method.tokenizer, settings.train
    start = kept_base(run, settings, method.start, device, ranks) if settings.adapter and method.start else method.start
    trainer = Trainer(settings, method.rows, device, method.objective, ranks, start)
    if method.attach:
        method.attach(trainer)
    _introduce(trainer, data)
    epochs = Epochs(data, settings)
    budget = _budget(trainer, epochs, run)
    steps = budget.steps
    if budget.samples:
        trainer.sampler = UpTo(method.rows, budget.samples, train.samples_by(steps))
    spent = profile_step(trainer.time_steps, device) if train.profile else None
    if spent:
        log.info("Profile:\n%s", as_table(spent))
        trainer.initialise()
    logger = EventLogger(run if ranks.is_main else None)
    saver = Saver(run, settings.model, tokenizer, ranks.rank, ranks.world_size, ranks.attempt, method.sampling)
    blame = BadBatchWriter(run.blamed, method.blamed or method.rows, tokenizer)
    guard = Guard(trainer, steps, run, saver, logger, blame, method.detector)
    guard.resume()
    if trainer.state.step:
        log.info("Continuing from step %d.", trainer.state.step)
    tokens, passes = settings.tokens_by(steps), epochs.passes(budget)
    log.info("Plan:   %s, %s tokens, %s passes", plural(steps, "step"), count(tokens), f"{float(f'{passes:.3g}'):,g}")
    epochs.report(budget)

    logger.event(
        "start",
        step=trainer.state.step,
        device=hardware.describe(device),
        steps=steps,
        parameters=parameter_count(settings.model),
        trained_parameters=trained_count(settings.model),
        devices=ranks.world_size,
        passes=passes,
        pass_tokens=epochs.pass_tokens,
        source_passes=epochs.source_passes(budget),
    )
    if ranks.is_main and run.metrics.exists():  # a run that continues has something to show already
        update_report(run.path)
    if spent:
        logger.event("profile", step=trainer.state.step, milliseconds=spent)
    interruption = Interruption()
    samples = Samples(tokenizer, settings.eval.samples, steps, logger, method.prompt)
    try:
        with interruption.listening(), _watching(trainer, steps, run, logger, method.notes) as (logs, progress), saver:
            validation = []
            if method.validation:
                validation.append(Validation(method.validation, settings, steps, logger, method.also_scored))
            around = [
                *logs,
                interruption,
                SystemMonitor(trainer, steps, logger),
                *validation,
                *(make(trainer, steps, logger) for make in method.callbacks),
                Tasks(tokenizer, trainer, steps, logger),
                Checkpoints(saver, settings, steps, run, guard.earliest_return),
                samples,
                NoiseScale(trainer, steps, logger),
                *progress,
            ]
            for each in progress:  # making the other callbacks may have scored the base, which is no step's time
                each.on_sync(trainer)
            trainer.run(steps, around, guard)
    except Exception as failure:
        expected = isinstance(failure, StokerError | OSError | torch.OutOfMemoryError)
        if expected or ranks.world_size == 1:  # among several ranks, any other error may be the echo of another's death
            message = str(failure) if expected else f"{type(failure).__name__}: {failure}"
            with suppress(OSError):  # a full disk may be the failure
                logger.event("failure", step=trainer.state.step, message=message)
        raise
    if trainer.state.step == steps:
        signalled = {"reason": interruption.reason} if interruption.reason else {}
        logger.event("finish", step=steps, train_seconds=trainer.state.train_seconds, **signalled)
        note_spare_time(trainer, epochs)
        samples.after_the_run(trainer, run)
        return
    logger.event("stop", step=trainer.state.step, reason=interruption.reason)
    if settings.checkpoint.save:
        log.info("Stopped and saved at step %d. The same command continues the run.", trainer.state.step)
    else:
        log.info("Stopped at step %d. Nothing was saved, because checkpoint.save is false.", trainer.state.step)
    ranks.barrier()
    raise KeyboardInterrupt


@contextmanager
def _watching(
    trainer: Trainer, steps: int, run: RunFolder, logger: EventLogger, notes: Notes | None
) -> Iterator[tuple[list[Callback], list[Callback]]]:
    """The callbacks that only the first rank has: those that go before all others, and those that go after."""
    if not trainer.ranks.is_main:
        yield [], []
        return
    settings, progress = trainer.settings, Progress(trainer, steps, notes)
    trackers = (settings.report.tensorboard, settings.report.wandb)
    with (
        run.metrics.open("a", buffering=1) as metrics,
        open_trackers(run.path, settings.model_dump(), trainer.state.step + 1, *trackers) as logger.tracker,
        progress.showing(),
    ):
        yield [Metrics(metrics, logger, notes)], [progress]


def _budget(trainer: Trainer, epochs: Epochs, run: RunFolder) -> Budget:
    """Warm up. A time budget becomes steps once, and is stored."""
    ranks, record = trainer.ranks, run.read() if trainer.ranks.is_main else {}
    steps, samples = ranks.broadcast_object([record.get("steps"), record.get("samples")])
    if steps is None:
        budget = Budget(**ranks.broadcast_object(asdict(budget_in_time(trainer, epochs))))
        if ranks.is_main:
            run.write(record | asdict(budget))
        return budget
    if trainer.device.type != "cpu" or trainer.settings.train.profile:
        trainer.warm_up()
    return Budget(steps, samples)


def _introduce(trainer: Trainer, data: Dataset) -> None:
    spec, train, parallel = trainer.settings.model, trainer.settings.train, trainer.settings.parallel
    path = "Triton kernels" if wants_triton(trainer.device) else "PyTorch's operations"
    log.info(
        "Data:   %s tokens to train on and %s to validate, in a vocabulary of %s",
        *(count(len(data.train)), count(len(data.val)) if len(data.val) else "none", f"{data.tokenizer.vocab_size:,}"),
    )
    log.info(
        "Model:  %s parameters, %s, width %d, context %d, batch %d (%d at a time)",
        *(f"{parameter_count(spec):,}", plural(spec.layers, "layer"), spec.width, trainer.settings.context),
        *(train.batch_size, trainer.micro_batch_size),
    )
    if experts := spec.experts.count:
        log.info(
            "Experts: %d of %d for each token, so %s parameters",
            spec.experts.active,
            experts,
            f"{active_count(spec):,}",
        )
    if spec.adapter:
        trained = trained_count(spec)
        log.info("Adapter: %s, %s parameters; the others are frozen", spec.adapter.kind, f"{trained:,}")
    log.info(
        "Device: %s, %s%s, %s%s",
        *(
            hardware.describe(trainer.device),
            hardware.precision_of(trainer.dtype),
            (" with FP8 matmuls" if trainer.fp8 else ""),
        ),
        path,
        " in a CUDA graph" if trainer.graphed else "",
    )
    if parallel.distributed or parallel.offload:
        log.info("Layout: %s", parallel.describe())
