"""Several teachers and then their student, in one run: for when the time outlasts the text.

Models that differ only by their seed memorise a small text in different ways, so the mean of their logits is better
than any of them. A student can learn much of that gain (Hinton et al. 2015), and more if its inputs are noisy, since
the teachers then label text that is new (Xie et al. 2020).

Each teacher is an ordinary run in `teachers/N`, with its own checkpoints, guard and plan. One trainer serves them all,
so the step is compiled, recorded and timed once. The run's settings are a teacher's, but for what `ensemble` changes.
"""

import gc
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import torch
import xxhash
from pydantic import Field
from torch import Tensor

from stoker import hardware
from stoker.checkpoint.bundle import open_checkpoint
from stoker.checkpoint.run_folder import RunFolder
from stoker.config import Count, Section, Table, merge
from stoker.data import Dataset
from stoker.errors import StokerError
from stoker.kernels.backend import forward_only
from stoker.kernels.overlap import SideStreams
from stoker.messages import log, plural
from stoker.model import ForwardContext, ModelSpec, Transformer, build, parameter_count
from stoker.parallel.context import DistContext
from stoker.registry import CALLBACKS, register
from stoker.training.budget import Epochs
from stoker.training.callback import Callback, EventLogger, RunContext
from stoker.training.checkpointer import require_disk
from stoker.training.methods import AUTO
from stoker.training.methods.base import Functions, Stage, TrainingMethod, create_method
from stoker.training.methods.distill import DistillationLoss
from stoker.training.settings import BUDGETS, RunSettings, section
from stoker.training.sizing import state_bytes
from stoker.training.trainer import Trainer
from stoker.training.warmup import warm_up

_USUAL_TEACHERS = 3
_TEACHER_CALLBACKS = ("metrics", "pacing", "signals", "validation", "average", "checkpoint", "progress")
_AT_THE_END = 2**53  # as a number of steps between validations
_LEAST_STUDENT_TIME = 0.05  # of the budget, even if the teachers have overrun it


class EnsembleSettings(Section):
    teachers: int | None = Field(None, ge=1, le=64)  # None: 3. Any setting that is given here chooses the method.
    share: float = Field(0.6, gt=0, lt=1)  # of the budget, for all the teachers together
    min_passes: float = Field(0.0, ge=0)  # with a time budget, there are fewer teachers if each would make fewer
    soft: float = Field(0.9, gt=0, le=1)  # the soft targets' share of the student's loss
    student_dropout: float = Field(0.0, ge=0, lt=1)
    student_decay: float = Field(0.17, ge=0)  # times the teachers' weight decay
    student_noise: float = Field(0.1, ge=0, lt=1)  # its train.input_noise
    teacher_layers: Count | None = None  # None: the student's
    teacher_width: Count | None = None  # likewise; the heads and the feed-forward follow in proportion

    @property
    def count(self) -> int:
        return self.teachers or _USUAL_TEACHERS


def _options(settings: RunSettings) -> EnsembleSettings:
    return EnsembleSettings.parse(section(settings.model_dump(), "ensemble"), "ensemble.")


def student_settings(settings: RunSettings) -> RunSettings:
    """Soft targets regularise the student, so it needs less of the rest. They also need the whole head."""
    options, optimizer = _options(settings), settings.optimizer
    decays = {"weight_decay": optimizer.weight_decay, "adamw_decay": optimizer.adamw_decay}
    return settings.changed(
        {
            "model": {"dropout": options.student_dropout},
            "optimizer": {key: options.student_decay * decay for key, decay in decays.items() if decay},
            "train": {"input_noise": options.student_noise, "sampled_softmax": False},
        }
    )


def _plain(settings: RunSettings, changes: Table) -> RunSettings:
    """The settings of one model that learns from the text alone."""
    return settings.changed(merge({"ensemble": EnsembleSettings().model_dump(), "train": {"method": AUTO}}, changes))


def teacher_settings(
    settings: RunSettings, number: int = 1, student_steps: int = 1, share: float | None = None
) -> RunSettings:
    """A time budget is divided. Any other is the student's, and a teacher's steps are in proportion to those."""
    options = _options(settings)
    share = share or options.share / options.count
    train: Table = dict.fromkeys(BUDGETS)
    if settings.train.time:
        train["time"] = share * settings.train.time
    else:
        train["steps"] = max(1, round(student_steps * share / (1 - options.share)))
    seed = xxhash.xxh3_64_intdigest(f"{settings.train.seed}:teacher {number}".encode()) >> 1
    changes = {
        "model": _teacher_shape(settings.model, options),
        "train": train | {"seed": seed, "profile": False},
        "eval": {"every_steps": _AT_THE_END},
        "checkpoint": {"save": True, "keep": 1, "keep_every": None},
        "report": {"tensorboard": False, "wandb": None},
    }
    return _plain(settings, changes)


def _teacher_shape(spec: ModelSpec, options: EnsembleSettings) -> Table:
    shape = {"layers": options.teacher_layers or spec.layers}
    if not options.teacher_width or options.teacher_width == spec.width:
        return shape
    scale = options.teacher_width / spec.width
    heads = max(1, round(scale * spec.heads))
    kv_heads = heads if spec.kv_heads == spec.heads else math.gcd(heads, spec.kv_heads)
    hidden = 16 * math.ceil(scale * spec.hidden / 16)
    return shape | {"width": options.teacher_width, "heads": heads, "kv_heads": kv_heads, "hidden": hidden}


def _obstacle(settings: RunSettings) -> str | None:
    if settings.base.model:
        return "An ensemble's teachers differ by their first weights, so it cannot start --from a model."
    if settings.parallel.tensor > 1:
        return (
            "An ensemble's soft targets need a token's whole row of logits on one device, and parallel.tensor splits "
            "it. Use parallel.zero or parallel.pipeline."
        )
    return None


def suits(settings: RunSettings) -> bool:
    """Whether the recipe may choose an ensemble. Only a time budget includes the teachers."""
    return bool(settings.train.time) and _obstacle(settings) is None


class MeanOfLogits:
    """Models of one spec as one teacher.

    Their hidden states side by side, times their heads side by side over their number, are the mean of their logits.
    So the loss's kernel runs once. Any cap applies to that mean.
    """

    def __init__(self, models: Sequence[Transformer], side_streams: bool = False) -> None:
        self.spec = models[0].spec
        self._models = models
        self._side_streams = side_streams
        heads = [model.head_operands(torch.empty(0))[1].detach() for model in models]
        self._head = torch.cat(heads, 1) / len(models)

    def __call__(self, tokens: Tensor, context: ForwardContext) -> Tensor:
        with forward_only():
            if self._side_streams:  # one narrow model alone leaves the GPU half empty
                with SideStreams(tokens.device) as streams:
                    hidden = [streams.run(model, tokens, context) for model in self._models]
            else:
                hidden = [model(tokens, context) for model in self._models]
        return torch.cat(hidden, -1)

    def head_operands(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return hidden, self._head


@register("method", "ensemble")
class Ensemble(TrainingMethod):
    """The student's method, which trains the teachers as it is set up. Every rank then holds all of them whole."""

    Options = EnsembleSettings
    has_plain_loss = False
    supports_sampled_softmax = True  # for the teachers

    @classmethod
    def check(cls, settings: RunSettings) -> None:
        if obstacle := _obstacle(settings):
            raise ValueError(obstacle)
        options = _options(settings)
        if options.teacher_layers or options.teacher_width:
            try:
                teacher_settings(settings)
            except StokerError as error:
                raise ValueError(f"With ensemble.teacher_layers and ensemble.teacher_width: {error}") from None

    def __init__(
        self, settings: RunSettings, data: Dataset, run: RunFolder, device: torch.device, functions: Functions
    ) -> None:
        super().__init__(student_settings(settings), data, run, device, functions)
        self._whole = settings
        self._data = data
        self._run = run
        self._teacher_spec = teacher_settings(settings).model
        self._dtype = hardware.pick_dtype(settings.train.precision, device)
        spec, count = self._teacher_spec, self.options.count
        self.held_bytes += count * self._dtype.itemsize * (parameter_count(spec) + spec.vocab_size * spec.width)
        self.token_bytes += count * self._dtype.itemsize * 2 * (spec.width + spec.hidden)

    def setup(self, trainer: Trainer) -> None:
        dist, device = trainer.dist, trainer.device
        outcome = _Teachers(self._whole, self._data, self._run, device, dist).train()
        if device.type == "cuda":  # the teachers' trainer and its graphs give their memory back
            gc.collect()
            torch.cuda.empty_cache()
        rest: Table = {}
        if budget := self._whole.train.time:
            rest["time"] = max(budget - outcome["train_seconds"], _LEAST_STUDENT_TIME * budget)

        if outcome["used"]:
            models = [self._load(self._run.teacher_run(number), device) for number in outcome["used"]]
            teacher = MeanOfLogits(models, side_streams=trainer.model.overlap)
            vocab_size, soft, z_loss = self.tokenizer.vocab_size, self.options.soft, self.settings.train.z_loss
            # What is logged, and what the guard watches, is then the cross-entropy, as in any other run.
            self.objective = DistillationLoss(self.objective, teacher, vocab_size, soft, 1.0, z_loss, hard_value=True)
            trainer.settings = self.settings = self.settings.changed({"train": rest})
            self.stage = Stage("the student", self.options.share, 1.0)
        else:
            log.info(
                f"At this speed the time is too short for teachers of {self.options.min_passes:g} passes each, "
                "so it goes to one plain model."
            )
            self.fallback = _plain(self._whole, {"train": rest})

        if not self.settings.checkpoint.save:
            dist.barrier()  # all ranks have read them
            if dist.is_main:
                for folder in self._run.teacher_runs():
                    folder.discard_after(0)

    def _load(self, teacher: RunFolder, device: torch.device) -> Transformer:
        """It always comes from the disk, so a run that continues has the same bits."""
        checkpoint = teacher.best()
        assert checkpoint
        stored, _ = open_checkpoint(checkpoint)
        weights = {name: weight.to(device).to(self._dtype) for name, weight in stored.items()}
        return build(self._teacher_spec, weights).requires_grad_(False).eval()


class _Teachers:
    """Trains the teachers that have not finished. Every rank has one, and the main rank keeps the run's record.

    There, `teacher_shares` has each one's share of the budget, and `teachers` appears when all are done.
    """

    def __init__(
        self, settings: RunSettings, data: Dataset, run: RunFolder, device: torch.device, dist: DistContext
    ) -> None:
        self._settings = settings
        self._options = _options(settings)
        self._data = data
        self._run = run
        self._device = device
        self._dist = dist
        self._student_steps = self._from_main(lambda: run.read()["steps"]) or 1
        self._first = teacher_settings(settings, 1, self._student_steps)
        self._least_tokens = self._options.min_passes * Epochs(data, self._first).pass_tokens  # for each teacher

    def _from_main(self, function: Callable[[], Any]) -> Any:
        return self._dist.broadcast_object(function() if self._dist.is_main else None)

    def train(self) -> Table:
        """Return the record's `teachers`: the numbers of those that are `used`, and what all have spent."""
        shares = self._plan(1)
        if shares:
            log.info(
                f"Ensemble: {plural(len(shares), 'teacher')} of {parameter_count(self._first.model):,} parameters, for "
                f"{100 * sum(shares):.3g}% of the training, and then their student"
            )
        number = 1
        while number <= len(shares):
            if not self._from_main(partial(_is_finished, self._run.teacher_run(number))):
                self._train_one(number, shares)
            number += 1
            shares = self._plan(number)

        spent = self._spent(len(shares))
        used = self._usable(spent)
        outcome = {
            "used": used if len(used) >= self._fewest else [],
            "tokens": sum(tokens for tokens, _ in spent),
            "train_seconds": sum(seconds for _, seconds in spent),
        }
        self._store(teachers=outcome)
        return outcome

    def _store(self, **fields: Any) -> None:
        if self._dist.is_main:
            self._run.write(self._run.read() | fields)

    def _spent(self, count: int) -> list[tuple[int, float]]:
        """Return the tokens and the seconds of each of the first teachers, which must have finished."""
        runs = [self._run.teacher_run(number) for number in range(1, count + 1)]
        ends = self._from_main(lambda: [list(run.checkpoints().values())[-1] for run in runs])
        return [(self._first.tokens_by(end["step"]), end["train_seconds"]) for end in ends]

    # How many teachers the measured speed affords.

    @property
    def _fewest(self) -> int:
        return min(2, self._options.count)

    def _usable(self, spent: Sequence[tuple[int, float]]) -> list[int]:
        """A teacher that a slowdown has left far short of its passes would only spoil the mean."""
        return [number for number, (tokens, _) in enumerate(spent, 1) if tokens >= self._least_tokens / 2]

    def _plan(self, number: int) -> list[float]:
        """Return the teachers' shares of the budget. Those from `number` on are decided anew, unless it has begun."""
        options, budget = self._options, self._settings.train.time
        record = self._from_main(self._run.read)
        shares: list[float] = record.get("teacher_shares", [options.share / options.count] * options.count)
        is_settled = "teachers" in record or self._from_main(self._run.teacher_run(number).exists)
        if is_settled or not (budget and options.min_passes) or number > len(shares):
            return shares

        spent = self._spent(number - 1)
        tokens, seconds = spent[-1] if spent else (self._first.step_tokens, self._time_a_step(budget))
        left = options.share - sum(shares[: number - 1])
        affordable = left * budget * tokens / seconds / self._least_tokens
        # Once time has gone into the ensemble, a slight slowdown should not undo it.
        more = min(options.count - len(spent), round(affordable) if spent else math.floor(affordable))
        if len(self._usable(spent)) + more < self._fewest:
            more = 0
        shares = shares[: number - 1] + [left / more for _ in range(more)]
        self._store(teacher_shares=shares)
        return shares

    def _time_a_step(self, budget: float) -> float:
        trainer, _ = self._trainer
        return warm_up(trainer, timed_seconds=min(max(0.01 * budget, 0.1), 2.0))

    # Training one.

    @cached_property
    def _trainer(self) -> tuple[Trainer, TrainingMethod]:
        """Both are made for the first teacher even if it has finished, since they keep counts of its rows."""
        first = self._first
        method = create_method(first, self._data, self._run.teacher_run(1), self._device, {})
        method.held_bytes += int(state_bytes(self._settings.model, first.optimizer, first.parallel).device)
        trainer = Trainer(first, method.rows, self._device, method, self._dist)
        method.setup(trainer)
        return trainer, method

    def _train_one(self, number: int, shares: Sequence[float]) -> None:
        """The whole run's events say how far it has come, and what ended it."""
        from stoker.training.worker import start_run, train_run  # it imports the recipe, which imports this

        trainer, method = self._trainer
        trainer.settings = teacher_settings(self._settings, number, self._student_steps, shares[number - 1])
        if number > 1:  # the recorded step gets all that follows from the seed as its input
            rows = method.read_data(self._data, trainer.settings, method.tokenizer).rows
            trainer.sampler = method.rows = method.shown_rows = rows
            trainer.reset()
            trainer.state.train_seconds = 0.0  # any counting was the first teacher's time
        method.stage = Stage(f"teacher {number} of {len(shares)}", sum(shares[: number - 1]), sum(shares[:number]))

        dist, folder = self._dist, self._run.teacher_run(number)
        logger = EventLogger(self._run if dist.is_main else None)
        with folder.claim() if dist.is_main else nullcontext():
            if dist.is_main:
                require_disk(trainer.settings, trainer.settings.train.steps, folder, written=len(folder.folders()))
                whole = self._run.read()
                new = {"sources": whole["sources"], "data": whole["data"], "steps": trainer.settings.train.steps}
                folder.write(new | folder.read() | {"settings": trainer.settings.model_dump()})
            logger.event("teacher", number=number)
            try:
                train_run(start_run(trainer, method, self._data, folder), _teacher_callbacks)
                if trainer.is_interrupted():  # in its last step
                    raise KeyboardInterrupt
            except KeyboardInterrupt:
                logger.event("stop", reason=trainer.stop_reason or "SIGINT")
                raise
            except Exception as error:
                if dist.is_main and (status := folder.status(trust_last_event=True)).state == "failed":
                    logger.event("failure", message=f"Teacher {number}: {status.reason}")
                if isinstance(error, StokerError):
                    error.args = (f"Teacher {number}: {error}",)
                raise


def _teacher_callbacks(run: RunContext) -> list[Callback]:
    kinds = [CALLBACKS[name] for name in _TEACHER_CALLBACKS]
    return [kind(run) for kind in kinds if kind.applies(run)]


def _is_finished(teacher: RunFolder) -> bool:
    """One whose checkpoints are all damaged goes back to its start. It keeps its plan, and so ends as it did."""
    if not teacher.exists():
        return False
    steps = teacher.read().get("steps")
    try:
        latest = teacher.latest_intact()
    except StokerError as error:
        log.warning("%s That teacher is trained again.", error)
        teacher.discard_after(0)
        return False
    if steps is None or latest != teacher.checkpoint(steps):
        return False
    if teacher.last_event("start", "finish").get("event") != "finish":  # a kill came after its last save
        teacher.prune(keep=1)
        teacher.event("finish", step=steps)
    return True
