"""Distillation, `--teacher`: a student learns from another model's probabilities, its layers or its answers.

Soft targets are those of Hinton et al. 2015. Starting from the teacher's layers follows Sanh et al. 2019 and Shleifer
and Rush 2020. Learning from its answers is in `answers.py`. Every run imports this file for its settings, so that one
and the engine are imported only where they are used.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from stoker import hardware
from stoker.checkpoint.bundle import Bundle, LazyWeights
from stoker.checkpoint.run_folder import RunFolder
from stoker.config import Count, Section, Table
from stoker.data import Dataset
from stoker.errors import StokerError
from stoker.kernels import SoftTargets, linear_distillation
from stoker.messages import log
from stoker.model import ForwardContext, ModelSpec, Transformer, layer_of, parameter_count
from stoker.registry import register
from stoker.tokenizer import Tokenizer
from stoker.training.data_source import DataSource
from stoker.training.methods.base import Functions, Planner, TrainingMethod
from stoker.training.objective import Batch, Objective
from stoker.training.pretrained import Base
from stoker.training.prompts import Stops
from stoker.training.settings import RunSettings, section

if TYPE_CHECKING:
    from stoker.training.resolve import RunRequest

_NEEDS_TEACHER = "needs a teacher. Give --teacher MODEL."


class DistillSettings(Section):
    teacher: str | None = Field(None, min_length=1)  # a MODEL
    soft: float | None = Field(None, ge=0, le=1)  # the soft targets' share of the loss; None: 0.5, and 0 with answers
    temperature: float = Field(1.0, ge=0.1, le=100)  # of both models, in the soft targets
    layers: Count | None = None  # the student starts as this many of the teacher's layers
    answers: int = Field(0, ge=0, le=128)  # the sources are prompts, and the teacher answers each this many times
    answer_tokens: Count = 512  # the longest answer
    answer_stop: Stops = ()  # for a teacher that does not stop by itself
    answer_temperature: float | None = Field(None, ge=0, le=100)  # None: 0 for one answer, and 1 for several

    @classmethod
    def of(cls, table: Table) -> Self:
        return cls.parse(section(table, "distill"), "distill.")

    @property
    def share(self) -> float:
        """The soft targets' share of the loss."""
        if self.soft is not None:
            return self.soft
        return 0.0 if self.answers else 0.5

    @property
    def sampling_temperature(self) -> float:
        if self.answer_temperature is not None:
            return self.answer_temperature
        return 1.0 if self.answers > 1 else 0.0

    @model_validator(mode="after")
    def _has_a_use(self) -> Self:
        changed = list(self.model_dump(exclude_defaults=True))
        if changed and self.teacher is None:
            raise ValueError(f"distill.{changed[0]} {_NEEDS_TEACHER}")
        if not self.answers and (unused := [key for key in changed if key.startswith("answer_")]):
            raise ValueError(f"distill.{unused[0]} is for the teacher's answers. Set distill.answers=1 as well.")
        if self.teacher and not (self.share or self.layers or self.answers):
            raise ValueError("With distill.soft=0, the teacher has no part. Set distill.layers or distill.answers.")
        if self.answers > 1 and not self.sampling_temperature:
            raise ValueError("At distill.answer_temperature=0 all answers to a prompt are the same. Raise it.")
        return self


class Teacher(Protocol):
    """What soft targets need of a `Transformer`."""

    spec: ModelSpec

    def __call__(self, tokens: Tensor, context: ForwardContext, /) -> Tensor: ...

    def head_operands(self, hidden: Tensor) -> tuple[Tensor, Tensor]: ...


@dataclass(frozen=True)
class DistillationLoss(Objective):
    """The teacher sees what `hard` shows the student, with the same document boundaries and no dropout."""

    hard: Objective
    teacher: Teacher  # in evaluation mode
    vocab_size: int  # the tokenizer's. Either model may have spare rows beyond it.
    share: float
    temperature: float
    z_loss: float = 0.0
    hard_value: bool = False  # the loss that is logged is the cross-entropy alone

    def inputs(self, batch: Batch) -> tuple[Tensor, ForwardContext]:
        return self.hard.inputs(batch)

    def loss(self, model: Transformer, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        soft_targets = self._soft_targets(*self.inputs(batch))
        hidden, head = model.head_operands(hidden)
        cap = model.spec.logit_cap
        loss = linear_distillation(hidden, head, batch.targets, soft_targets, cap=cap, z_loss=self.z_loss)
        return loss, (batch.targets >= 0).sum()

    @torch.no_grad()
    def _soft_targets(self, tokens: Tensor, context: ForwardContext) -> SoftTargets:
        spec = self.teacher.spec
        if context.opens_document is not None and spec.positions == "learned":  # GPT-2 knows only texts that start at 0
            columns = torch.arange(tokens.shape[1], device=tokens.device)
            document_starts = (columns * context.opens_document).cummax(1).values
            context = replace(context, positions=columns - document_starts)
        hidden, head = self.teacher.head_operands(self.teacher(tokens, context))
        head = head[: self.vocab_size]
        return SoftTargets(hidden, head, self.share, self.temperature, spec.logit_cap, self.hard_value)


class DistillationPlanner(Planner):
    """Opens the teacher, checks that it suits the student, and lets it decide the tokenizer and the context."""

    def __init__(self, request: "RunRequest", table: Table) -> None:
        super().__init__(request, table)
        self._options = options = DistillSettings.of(table)
        if options.teacher is None:
            raise StokerError(f"Distillation {_NEEDS_TEACHER}")
        if options.layers and (request.preset or section(table, "base").get("model")):
            other = "--preset" if request.preset else "--from"
            raise StokerError(f"distill.layers and {other} each choose the student. Leave one of them out.")
        self._teacher = teacher = Base(options.teacher)
        if teacher.overlaps(request.out):
            raise StokerError(
                f"--teacher {teacher.name} and --out {request.out} overlap. Choose another --out for the student."
            )
        location = str(teacher.folder or teacher.name)
        table["distill"] = table["distill"] | {"teacher": location}
        if options.layers:  # the student is cut from the teacher, which is then its base too
            table["base"] = section(table, "base") | {"model": location}
        if not any(section(request.asked, "data").get(key) for key in ("tokenizer", "vocab_size")):
            self.tokenizer = teacher.bundle.tokenizer

    def open_source(self, settings: RunSettings, base: Bundle | None, device: torch.device) -> DataSource:
        if base:
            self._require_vocabulary(base.tokenizer)
        if not self._options.answers:
            return super().open_source(settings, base, device)
        from stoker.training.methods.distill.answers import TeacherAnswers

        return TeacherAnswers(self.request.sources, self.request.out, settings, self._options, self._teacher, device)

    def adjust(self, settings: RunSettings, data: Dataset, tokenizer: Tokenizer, device: torch.device) -> RunSettings:
        """Soft targets need sequences that are no longer than the teacher knows."""
        self._require_vocabulary(tokenizer)
        longest = self._teacher.bundle.spec.context
        if settings.context <= longest or not self._options.share:
            return settings
        if any(section(self.request.asked, name).get("context") == settings.context for name in ("model", "train")):
            raise StokerError(
                f"The teacher {self._teacher.name} has a context of {longest:,} tokens, so it cannot teach one of "
                f"{settings.context:,}. Set train.context={longest}."
            )
        log.info("The context is the teacher's, %s tokens.", f"{longest:,}")
        return settings.changed({"train" if settings.base.model else "model": {"context": longest}})

    def identity(self) -> Table:
        return {"teacher": self._teacher.identity}

    def difference(self, record: Table) -> str | None:
        if record.get("teacher") == self._teacher.identity:
            return None
        earlier = DistillSettings.of(record["settings"]).teacher
        return f"another teacher: it learnt from {earlier} as that was then"

    def _require_vocabulary(self, student: Tokenizer) -> None:
        """Soft targets compare the models token by token. The teacher may have further tokens at the end."""
        mismatch = _vocabulary_mismatch(self._teacher.bundle.tokenizer, student) if self._options.share else None
        if mismatch:
            raise StokerError(
                f"The teacher {self._teacher.name} has another vocabulary than the student: {mismatch}. "
                "Soft targets need the same one. A new student on raw text takes the teacher's, if you leave out "
                "--tokenizer and --vocab-size. Any student can learn from the teacher's answers to prompts: "
                "--set distill.answers=1, with distill.soft=0."
            )


def _vocabulary_mismatch(teacher: Tokenizer, student: Tokenizer) -> str | None:
    for token in range(min(teacher.vocab_size, student.vocab_size)):
        if teacher.spelling(token) != student.spelling(token):
            return f"token {token} is {teacher.spelling(token)!r} to it, and {student.spelling(token)!r} to the student"
    if teacher.vocab_size < student.vocab_size:
        return f"it has {teacher.vocab_size:,} tokens, and the student has {student.vocab_size:,}"
    return None


@register("method", "distill")
class Distillation(TrainingMethod):
    """With soft targets, every rank holds the whole teacher."""

    Options = DistillSettings
    changeable_options = ("teacher",)  # it may move, since a run knows its teacher by a checksum
    planner = DistillationPlanner
    has_plain_loss = False

    @classmethod
    def check(cls, settings: RunSettings) -> None:
        if settings.parallel.tensor > 1 and DistillSettings.of(settings.model_dump()).share:
            raise ValueError(
                "Soft targets need a token's whole row of logits on one device, and parallel.tensor splits it. "
                "Use parallel.zero or parallel.pipeline with --teacher."
            )

    @classmethod
    def starting_model(cls, base: Bundle, table: Table) -> Bundle:
        layers = DistillSettings.of(table).layers
        return base if layers is None else keep_layers(base, layers)

    def __init__(
        self, settings: RunSettings, data: Dataset, run: RunFolder, device: torch.device, functions: Functions
    ) -> None:
        super().__init__(settings, data, run, device, functions)
        options = DistillSettings.of(settings.model_dump())
        if not (options.teacher and options.share):
            return
        from stoker.engine.loading import read_to

        teacher, _ = read_to(options.teacher, device, hardware.pick_dtype(settings.train.precision, device))
        teacher.requires_grad_(False)
        self.held_bytes += sum(weight.nbytes for weight in teacher.parameters())
        log.info(
            f"Teacher: {parameter_count(teacher.spec):,} parameters. Its soft targets, at temperature "
            f"{options.temperature:g}, are {100 * options.share:g}% of the loss."
        )
        vocab_size, z_loss = self.tokenizer.vocab_size, settings.train.z_loss
        self.objective = DistillationLoss(
            self.objective, teacher, vocab_size, options.share, options.temperature, z_loss
        )


def spaced_layers(layers: int, among: int) -> list[int]:
    """Indices that are as far apart as they can be, with the first and the last."""
    return [round(index * (among - 1) / max(1, layers - 1)) for index in range(layers)]


def keep_layers(teacher: Bundle, layers: int) -> Bundle:
    """The teacher with only this many of its layers."""
    if layers > teacher.spec.layers:
        raise StokerError(f"distill.layers={layers} is more than the teacher's {teacher.spec.layers}. Lower it.")
    kept = spaced_layers(layers, teacher.spec.layers)
    return replace(teacher, spec=teacher.spec.with_layers(kept), weights=_renumbered(teacher.weights, kept))


def _renumbered(weights: Mapping[str, Tensor], kept: list[int]) -> Mapping[str, Tensor]:
    """The weights of the kept layers, and those outside all layers."""
    old_names = {}
    for name in weights:
        layer = layer_of(name)
        if layer is None:
            old_names[name] = name
        elif layer in kept:
            old_names[name.replace(f".{layer}.", f".{kept.index(layer)}.", 1)] = name
    return LazyWeights(old_names, lambda name: weights[old_names[name]])
