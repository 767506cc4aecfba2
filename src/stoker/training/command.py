"""`stoker train`: prepare, plan, train, and report."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from stoker import config as layers
from stoker import hardware, kernels
from stoker.corpus import Source, Sources, Workers, local_path
from stoker.data import Dataset, Sampler
from stoker.data.inputs import listed
from stoker.data.mixture import report_epochs
from stoker.data.preparation import data_flags
from stoker.errors import StokerError
from stoker.interop import export_obstacle
from stoker.kernels.backend import wants_triton
from stoker.messages import count, log, plural
from stoker.model import parameter_count
from stoker.scoring import Windows
from stoker.store.run import RunFolder
from stoker.training import hooks
from stoker.training.objective import NextToken
from stoker.training.plan import Plan, Request, Texts, text_tokens
from stoker.training.profile import as_table, profile_step
from stoker.training.progress import Progress
from stoker.training.settings import RunSettings, stack
from stoker.training.trainer import Trainer

# A short timing runs a little faster than a long run does, and a budget is a ceiling.
_TIME_MARGIN = 0.97


@dataclass(frozen=True)
class TrainResult:
    """The validation figures are those of the best checkpoint, which is the one that `load` opens."""

    path: str
    parameters: int
    steps: int
    tokens: int
    train_seconds: float
    tokens_per_second: float
    val_loss: float
    val_bits_per_byte: float
    best_step: int

    def __fspath__(self) -> str:
        """A result can stand for its run folder: `stoker.load(stoker.train(...))`."""
        return self.path


def train(
    sources: Sources,
    out: Source,
    *,
    preset: str | None = None,
    time: str | float | None = None,
    tokens: str | int | None = None,
    steps: int | str | None = None,
    val: Sources | None = None,
    seed: int | None = None,
    tokenizer: str | None = None,
    vocab_size: int | str | None = None,
    text_field: str | None = None,
    clean: str | None = None,
    language: str | None = None,
    repeats: int | None = None,
    quality: Sources | None = None,
    exclude: Sources | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    config: Source | None = None,
    settings: Mapping[str, Any] | None = None,
) -> TrainResult:
    """Train a model on `sources` in the run folder `out`, or continue the run that is there.

    Settings come from `preset`, then the TOML file `config`, then the other arguments, then
    `settings`, whose keys are as in `--set`: `{"optimizer.lr": 0.01}`. `time` is '5m' or seconds.
    The arguments from `tokenizer` to `cluster` are those of `prepare`.
    """
    flags = {"train.time": time, "train.tokens": tokens, "train.steps": steps, "train.seed": seed}
    given = {key: value for key, value in flags.items() if value is not None}
    given |= data_flags(tokenizer, vocab_size, text_field, clean, language, repeats)
    from_file = layers.read_toml(local_path(config)) if config else {}
    asked = stack([from_file, layers.nest(given | dict(settings or {}))])
    run = RunFolder(local_path(out))
    texts = Texts(*map(listed, (sources, val, quality, exclude)))
    request = Request(texts, run.path, layers.preset(preset) if preset else {}, asked, Workers(workers, cluster))
    with run.claim():
        plan = request.plan(run)
        latest = run.latest()
        if latest and run.checkpoints()[latest]["step"] == plan.steps:
            log.info("The run in %s is already finished.", run.path)
        else:
            with kernels.use(plan.settings.kernels), hardware.current(request.device), torch.enable_grad():
                try:
                    _train(request, plan, run)
                except torch.OutOfMemoryError:
                    raise StokerError(
                        f"{hardware.describe(request.device)} ran out of memory. If another program is using it, "
                        "run the same command when it is free. Otherwise choose a smaller model or context."
                    ) from None
        run.prune()
        return _result(run, plan.settings)


def _train(request: Request, plan: Plan, run: RunFolder) -> None:
    settings, data, tokenizer = plan.settings, plan.data, plan.data.tokenizer
    sampler = Sampler(data.train, settings.model.context, settings.train.seed, data.mixture)
    windows = _validation_windows(data, settings.model.context)
    if request.device.type == "cpu":
        hardware.keep_freed_memory()
    uses = (settings.train.mask_documents, settings.train.begin_sequences)
    objective = NextToken(*(tokenizer.begin_id if used else None for used in uses))
    trainer = Trainer(settings, sampler, request.device, objective)
    _introduce(trainer, data)
    if plan.steps is None:
        steps = _steps_in_time(trainer, text_tokens(data))
    else:
        steps = plan.steps
        if trainer.device.type != "cpu" or settings.train.profile:
            trainer.warm_up()
    spent = profile_step(trainer.time_steps, trainer.device) if settings.train.profile else None
    if spent:
        log.info("Profile:\n%s", as_table(spent))
        trainer.initialise()
    if latest := run.latest():
        hooks.restore(trainer, run, latest)
        log.info("Continuing from step %d.", trainer.state.step)
    else:
        request.store(run, plan, steps)
    tokens = steps * settings.step_tokens
    log.info("Plan:   %s, %s tokens, %.3g passes", plural(steps, "step"), count(tokens), tokens / len(data.train))
    report_epochs(data.mixture, tokens, "in this run")

    run.rewind_logs(trainer.state.step)
    run.event("start", step=trainer.state.step, steps=steps, device=hardware.describe(trainer.device))
    if spent:
        run.event("profile", step=trainer.state.step, milliseconds=spent)
    interruption, progress = hooks.Interruption(), Progress(trainer, steps)
    try:
        with run.metrics.open("a", buffering=1) as metrics, interruption.listening(), progress.showing():
            around = [
                hooks.Metrics(metrics),
                interruption,
                hooks.Validation(windows, settings, steps, run),
                hooks.Checkpoints(tokenizer, settings, run),
                hooks.Samples(tokenizer, settings.eval.samples, steps, run),
                progress,
            ]
            trainer.run(steps, around)
    except (StokerError, torch.OutOfMemoryError) as failure:
        run.event("failure", step=trainer.state.step, message=str(failure))
        raise
    run.event("finish" if trainer.state.step == steps else "stop", step=trainer.state.step)
    if trainer.state.step < steps:
        log.info("Stopped and saved at step %d. The same command continues the run.", trainer.state.step)
        raise KeyboardInterrupt


def _validation_windows(data: Dataset, context: int) -> Windows:
    after_begin = int(data.tokenizer.begin_id is not None)
    documents = (ids[after_begin:] for ids in data.val.documents())
    windows = Windows(documents, data.val.text_bytes, data.tokenizer, context)
    if not windows.tokens:
        raise StokerError("The validation text is too short to score. Add text, or give more with --val.")
    if windows.tokens < 200:
        log.warning(
            "There are only %d tokens to validate on, so the best checkpoint is a rough choice.", windows.tokens
        )
    return windows


def _steps_in_time(trainer: Trainer, tokens: int) -> int:
    settings = trainer.settings
    budget, max_epochs = settings.train.time, settings.train.max_epochs
    assert budget is not None
    step_seconds = trainer.warm_up(timed_seconds=min(max(0.04 * budget, 0.5), 10.0, budget))
    steps = max(1, int(_TIME_MARGIN * budget / step_seconds))
    if max_epochs and (enough := max(1, round(max_epochs * tokens / settings.step_tokens))) < steps:
        log.warning(
            "The text is small for this budget. Training ends after %g passes over it, in about %.0f s, because "
            "more would only memorise it. Add text, or lift the limit with --set train.max_epochs=none.",
            max_epochs,
            enough * step_seconds,
        )
        return enough
    return steps


def _introduce(trainer: Trainer, data: Dataset) -> None:
    spec, train = trainer.settings.model, trainer.settings.train
    path = "Triton kernels" if wants_triton(trainer.device) else "PyTorch's operations"
    log.info(
        "Data:   %s tokens to train on and %s to validate, %s vocabulary of %d",
        *(count(len(data.train)), count(len(data.val)), data.tokenizer.kind, data.tokenizer.vocab_size),
    )
    log.info(
        "Model:  %s parameters, %s, width %d, context %d, batch %d (%d at a time)",
        *(f"{parameter_count(spec):,}", plural(spec.layers, "layer"), spec.width, spec.context),
        *(train.batch_size, trainer.micro_batch_size),
    )
    log.info(
        "Device: %s, %s%s, %s%s",
        *(hardware.describe(trainer.device), hardware.precision_of(trainer.dtype), " with FP8 matmuls" * trainer.fp8),
        path,
        " in a CUDA graph" if trainer.graphed else "",
    )
    if obstacle := export_obstacle(spec):
        log.warning("This model will not export to transformers: %s.", obstacle)


def _result(run: RunFolder, settings: RunSettings) -> TrainResult:
    states, latest, best = run.checkpoints(), run.latest(), run.best()
    assert latest and best
    last, chosen = hooks.read_state(states[latest]), hooks.read_state(states[best])
    assert chosen.val  # the last step is always validated
    tokens = last.step * settings.step_tokens
    return TrainResult(
        path=str(run.path),
        parameters=parameter_count(settings.model),
        steps=last.step,
        tokens=tokens,
        train_seconds=last.train_seconds,
        tokens_per_second=tokens / last.train_seconds,
        val_loss=chosen.val.loss,
        val_bits_per_byte=chosen.val.bits_per_byte,
        best_step=chosen.step,
    )
