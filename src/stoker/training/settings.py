"""Everything that decides a run, and how the user's layers of settings combine."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any, Literal, Self

from pydantic import Field, create_model, model_validator

from stoker.config import Count, Seconds, Section, Size, Table, merge
from stoker.data import DataSettings
from stoker.errors import StokerError
from stoker.hardware import Precision
from stoker.kernels.backend import Backend
from stoker.kernels.fp8 import MULTIPLE
from stoker.model import AdapterSettings, ModelSpec
from stoker.model.induction import why_no_induction_heads
from stoker.model.recompute import Recompute
from stoker.optim import OptimizerSettings, Schedule
from stoker.parallel import ParallelSettings
from stoker.registry import METHODS, OPTIMIZERS
from stoker.scoring.settings import TrainingTasks
from stoker.training.methods import AUTO, method_named, options_section, requested_method

BUDGETS = ("time", "tokens", "steps", "epochs")
USUAL_REPLAY_SHARE = 0.25

# These say how to run and not what to compute, so they may change when a run continues.
_CHANGEABLE = (
    "kernels",
    "base.model",  # it may move: a run knows its base by a checksum
    "base.replay",  # likewise
    "base.general",
    "base.compare",
    "train.device",
    "train.precision",
    "train.micro_batch_size",
    "train.cuda_graph",
    "train.profile",
    "train.recompute",
    "eval.every_steps",
    "eval.samples",
    "checkpoint",
    "guard",
    "parallel",
    "report",
    "tasks",
)


def changeable_keys() -> list[str]:
    """The keys and the whole sections that may change when a run continues, with those of the methods."""
    methods = map(method_named, METHODS)
    options = [f"{options_section(method)}.{key}" for method in methods for key in method.changeable_options]
    return [*_CHANGEABLE, *options]


def is_changeable(key: str) -> bool:
    changeable = changeable_keys()
    return key in changeable or key.partition(".")[0] in changeable


class TrainSettings(Section):
    method: str = AUTO  # a registered training method; auto: the built-in one that the data and the settings ask for
    time: Seconds | None = None
    tokens: Count | None = None
    steps: Count | None = None
    epochs: float | None = Field(None, gt=0, le=1e6)  # passes over the data
    max_epochs: float | None = Field(None, gt=0)  # ends a time budget early
    context: int | None = Field(None, ge=2)  # the length of a sequence; None: model.context
    batch_size: Count = 32  # sequences in each optimizer step
    first_batch_size: Count | None = None  # the batch starts at this, and grows by it
    ramp_steps: Count | None = None  # until it is full after this many steps
    micro_batch_size: Count | None = None  # sequences in each forward pass; None: what should fit
    mask_documents: bool = False  # keep attention inside each of the documents that share a sequence
    begin_sequences: bool = False  # start each from the begin token, as scoring and generation do
    wrap_text: bool = False  # read text as a ring, so that a pass has every token; true if passes are asked for
    z_loss: float = Field(0.0, ge=0)  # times the squared log of the softmax's sum (Chowdhery et al. 2022)
    input_noise: float = Field(0.0, ge=0, lt=1)  # the share of the input tokens that others of their sequence replace
    sampled_softmax: bool = False  # score each token against some candidates, and not the whole vocabulary
    softmax_candidates: Size = Field(0, ge=0)  # their number; 0: from the different targets that the data has
    softmax_group: int = Field(0, ge=0)  # the sequences that share their candidates; 0: up to 32,768 tokens
    full_softmax: float = Field(0.07, ge=0, lt=1)  # the share of the run, at its end, that takes the whole vocabulary
    recipe: Literal["portable", "fast"] = "portable"  # `fast` may use layers that only Stoker runs
    induction_heads: bool = False  # a new model starts with a circuit that copies from its context
    bigram_tokens: Size = Field(0, ge=0)  # its tables start from the bigram counts of this many tokens; 0: at random
    recompute: Recompute = "none"
    seed: int = Field(0, ge=0, lt=2**63)
    device: str = "auto"
    precision: Precision = "auto"
    cuda_graph: bool = True
    profile: bool = False

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if sum(getattr(self, budget) is not None for budget in BUDGETS) > 1:
            raise ValueError("Give only one of --time, --tokens, --steps and --epochs.")
        if (self.first_batch_size is None) != (self.ramp_steps is None):
            raise ValueError("A batch ramp needs both train.first_batch_size and train.ramp_steps.")
        if self.first_batch_size and self.batch_size % self.first_batch_size:
            raise ValueError(
                f"train.first_batch_size={self.first_batch_size} must divide train.batch_size={self.batch_size}."
            )
        return self

    def samples_by(self, step: int) -> int:
        """The sequences in all steps up to this one. Each smaller size has an equal share of the ramp."""
        first, ramp = self.first_batch_size or self.batch_size, self.ramp_steps or 0
        rises = self.batch_size // first - 1
        steps_after_rises = (max(0, step - ramp * rise // rises) for rise in range(1, rises + 1))
        return first * (step + sum(steps_after_rises))

    def batch_at(self, step: int) -> int:
        return self.samples_by(step) - self.samples_by(step - 1)


class BaseSettings(Section):
    model: str | None = Field(None, min_length=1)  # the MODEL to start from
    replay: str | None = Field(None, min_length=1)  # a SOURCE of general text, to mix in
    replay_share: float = Field(USUAL_REPLAY_SHARE, gt=0, lt=1)  # of the sequences
    general: str | None = Field(None, min_length=1)  # a SOURCE on which to measure what is forgotten
    compare: bool = True  # score the model before the run, and on general text

    @model_validator(mode="after")
    def _has_model(self) -> Self:
        for key in ("replay", "general"):
            if getattr(self, key) and not self.model:
                raise ValueError(f"--{key} is for continuing a model, so it needs --from MODEL.")
        if self.replay_share != USUAL_REPLAY_SHARE and not self.replay:
            raise ValueError("--replay-share needs --replay SOURCE.")
        if self.general and not self.compare:
            raise ValueError("--general is scored only to compare, and base.compare is false. Leave one of them out.")
        return self


class EvalSettings(Section):
    every_steps: Count | None = None  # None: up to 10 times, at a small share of the training's cost
    samples: int | None = Field(None, ge=0)  # how many to write during the run; None: 4, or fewer in a short time


class CheckpointSettings(Section):
    save: bool = True  # without it, a run leaves no model: it is for measuring
    every_steps: Count | None = None
    every_time: Seconds | None = None  # None: what loses the least, given the cost of a save and `failure_time`
    failure_time: Seconds = 7 * 24 * 3600.0  # the mean time between the failures of one device
    keep: Count = 2  # of the latest, beside the best one and the one before the cool-down
    keep_every: Count | None = None  # also keep for good those at multiples of this step


class GuardSettings(Section):
    enabled: bool = True  # without it, a value that is not finite stops the run
    tolerance: float = Field(6.0, gt=0)  # the standard deviations from the median at which a step is unusual
    patience: Count = 6  # the unusual steps, close together, that start a check for harm
    retries: int = Field(6, ge=0)  # the rollbacks for one trouble, before the run stops
    lr_factor: float = Field(0.25, gt=0, le=1)  # on the rate, at each rollback for one trouble after the first


class ReportSettings(Section):
    tensorboard: bool = True
    wandb: str | None = None  # the project to log to
    vitals_every: Count | None = None  # the steps between measurements of each layer
    noise_every: Count | None = None  # the steps between measurements of the gradient noise scale; None: none


class RunSettings(Section):
    """All the settings of a run. Make them with `parse`, which adds a section for each method that has options."""

    model: ModelSpec = ModelSpec()
    base: BaseSettings = BaseSettings()
    adapter: AdapterSettings = AdapterSettings()
    data: DataSettings = DataSettings()
    train: TrainSettings = TrainSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    schedule: Schedule = Schedule()
    eval: EvalSettings = EvalSettings()
    tasks: TrainingTasks = TrainingTasks()
    checkpoint: CheckpointSettings = CheckpointSettings()
    guard: GuardSettings = GuardSettings()
    parallel: ParallelSettings = ParallelSettings()
    report: ReportSettings = ReportSettings()
    kernels: Backend = "auto"

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> "RunSettings":
        sections = _option_sections(values)
        defaults: Table = {key: {} for key in sections}
        with_options = _with_sections(tuple(sections.items()))
        return super(RunSettings, with_options).parse(defaults | dict(values), prefix)

    def __reduce__(self) -> tuple[Any, ...]:
        return RunSettings.parse, (self.model_dump(),)  # pickle cannot find the subclass that `parse` made

    @classmethod
    def key_names(cls, prefix: str = "") -> Iterator[str]:
        with_options = _with_sections(tuple(_option_sections({}).items())) if cls is RunSettings else cls
        return super(RunSettings, with_options).key_names(prefix)

    @model_validator(mode="after")
    def _adapted(self) -> Self:
        if self.adapter and self.train.precision == "fp8":
            raise ValueError("An adapter's small updates would be lost in the precision fp8. Leave one of them out.")
        self.__dict__["model"] = self.model.adapted(self.adapter)
        return self

    @model_validator(mode="after")
    def _divides(self) -> Self:
        sizes = [size for size in (self.train.batch_size, self.train.first_batch_size) if size]
        if self.context > self.model.context:
            raise ValueError(
                f"train.context={self.context} is longer than the model's context of {self.model.context}. "
                f"To lengthen that, set model.context={self.context}."
            )
        self.parallel.check(self.trained_spec, sizes, MULTIPLE if self.train.precision == "fp8" else 1)
        return self

    @model_validator(mode="after")
    def _suits_the_optimizer(self) -> Self:
        parallel = self.parallel
        if parallel.offload and self.kernels == "own":
            raise ValueError(
                "parallel.offload updates the weights on the CPU, and --kernels own runs only on a GPU. "
                "Leave one of them out."
            )
        sharded = parallel.shards > 1 or parallel.tensor > 1 or parallel.pipeline > 1
        self.optimizer.check(sharded=sharded, offload=parallel.offload, mup=bool(self.model.base_width))
        return self

    @model_validator(mode="after")
    def _suits_the_method(self) -> Self:
        """If the data is left to choose the method, this holds once `train.method` has its name."""
        name = requested_method(self.model_dump())
        method = None if name == AUTO else method_named(name)
        for key in type(self).model_fields.keys() - RunSettings.model_fields.keys():
            given = list(getattr(self, key).model_dump(exclude_defaults=True))
            owner = next(other for other in METHODS if options_section(method_named(other)) == key)
            if given and not (method and key in _inherited_sections(name)):
                chosen = f"this run's is {name}" if method else "a plug-in is never the default"
                raise ValueError(
                    f"{key}.{given[0]} is a setting of the method {owner}, and {chosen}. "
                    f"Leave it out, or give --method {owner} and no other method's settings."
                )
        if method:
            method.check(self)
        if method and self.parallel.tensor > 1 and not method.supports_tensor_parallel:
            raise ValueError(
                f"The method {name} has a loss of its own, and parallel.tensor splits each token's logits among the "
                "ranks. Use parallel.zero or parallel.pipeline. If the loss only calls `model.loss`, its class can "
                "set supports_tensor_parallel = True."
            )
        if method and self.train.sampled_softmax and not method.supports_sampled_softmax:
            raise ValueError(f"train.sampled_softmax is for pretraining, not for the method {name}. Leave it out.")
        if method and self.train.input_noise and not method.learns_text:
            raise ValueError(f"train.input_noise is for learning a text, not for the method {name}. Leave it out.")
        return self

    @model_validator(mode="after")
    def _starts_a_new_model(self) -> Self:
        changed = self.train.model_dump(include={"recipe", "induction_heads", "bigram_tokens"}, exclude_defaults=True)
        if changed and self.base.model:
            raise ValueError(f"train.{min(changed)} is for a new model, so it does not go with --from. Leave it out.")
        if self.train.induction_heads and (lacking := why_no_induction_heads(self.model)):
            raise ValueError(f"train.induction_heads needs {lacking}.")
        return self

    @model_validator(mode="after")
    def _has_halves(self) -> Self:
        if self.report.noise_every and self.train.batch_size < 2:
            raise ValueError("report.noise_every compares a batch with its halves, so it needs train.batch_size >= 2.")
        return self

    @model_validator(mode="after")
    def _fits_fp8(self) -> Self:
        if self.train.precision != "fp8":
            return self
        if obstacle := self.model.lacks("supports_fp8"):
            raise ValueError(f"The precision fp8 is for dense transformers, and this model has {obstacle}.")
        for layer in self.model.distinct_layers:
            widths = {
                "width": layer.width,
                "hidden": layer.hidden,
                "heads × model.head_size": layer.qkv_widths[0],
                "kv_heads × 2 × model.head_size": 2 * layer.qkv_widths[1],
            }
            for name, width in widths.items():
                if width % MULTIPLE:
                    raise ValueError(
                        f"The precision fp8 needs model.{name} to be a multiple of {MULTIPLE}, not {width}."
                    )
        return self

    @property
    def context(self) -> int:
        """The length of the sequences that the run trains on."""
        return self.train.context or self.model.context

    @property
    def trained_spec(self) -> ModelSpec:
        """The model as if that were its context: for the cost of a sequence, and never for the weights."""
        return self.model.model_copy(update={"context": self.context})

    @property
    def step_tokens(self) -> int:
        """Of a full batch."""
        return self.train.batch_size * self.context

    def tokens_by(self, step: int) -> int:
        return self.train.samples_by(step) * self.context

    def steps_for(self, tokens: int) -> int:
        """The most steps that take no more than `tokens`, and at least one."""
        most = tokens // self.step_tokens + (self.train.ramp_steps or 0)
        return max(1, bisect_right(range(most + 1), tokens, key=self.tokens_by) - 1)

    def lower_rates(self) -> str:
        """Advice for a run that diverged."""
        rates = {key: getattr(self.optimizer, key) for key in self.optimizer.rule.rate_settings}
        return "a lower " + " or ".join(f"optimizer.{key} (now {rate:g})" for key, rate in rates.items() if rate)

    def changed(self, values: Mapping[str, Any]) -> "RunSettings":
        return RunSettings.parse(merge(self.model_dump(), values))


def _inherited_sections(name: str) -> set[str]:
    """The sections of a method's options, and of those of the methods that it is a subclass of."""
    method = method_named(name)
    ancestors = (other for other in map(method_named, METHODS) if issubclass(method, other))
    return {key for key in map(options_section, ancestors) if key}


def _option_sections(values: Mapping[str, Any]) -> dict[str, type[Section]]:
    """The options of the built-in methods, and those of the plug-ins that `values` choose or set."""
    requested = requested_method(values)
    wanted = set(values) if requested == AUTO else set(values) | _inherited_sections(requested)
    sections: dict[str, type[Section]] = {}
    for name in sorted(METHODS, key=METHODS.is_plugin):
        method = method_named(name)
        key = options_section(method)
        if method.Options is None or key is None or (METHODS.is_plugin(name) and key not in wanted):
            continue
        if key in dir(RunSettings) or key in RunSettings.model_fields or key.startswith("model_"):
            raise StokerError(
                f"The options of the method '{name}' cannot go by that name, which Stoker uses. Rename it."
            )
        if sections.setdefault(key, method.Options) is not method.Options:
            raise StokerError(f"The method '{name}' shares the section '{key}' with another's options. Rename it.")
    return sections


@cache
def _with_sections(sections: tuple[tuple[str, type[Section]], ...]) -> type[RunSettings]:
    fields: dict[str, Any] = {key: (options, ...) for key, options in sections}
    return create_model("RunSettings", __base__=RunSettings, **fields)


def section(table: Mapping[str, Any], name: str) -> Table:
    """A section of a table that has not been validated yet."""
    found = table.get(name)
    return dict(found) if isinstance(found, Mapping) else {}


def stack(layers: Iterable[Mapping[str, Any]]) -> Table:
    """Merge layers, later ones winning. A new choice also drops the settings that served the old one."""
    merged: Table = {}
    for layer in layers:
        train, optimizer, data = (section(merged, name) for name in ("train", "optimizer", "data"))
        if train and any(section(layer, "train").get(budget) is not None for budget in BUDGETS):
            merged["train"] = {key: value for key, value in train.items() if key not in BUDGETS}
        if _changes(data, section(layer, "data"), "tokenizer"):
            merged["data"] = {key: value for key, value in data.items() if key != "vocab_size"}
        kind = section(layer, "optimizer").get("kind")
        if optimizer and isinstance(kind, str) and kind in OPTIMIZERS.plugins() and kind != optimizer.get("kind"):
            # What was tuned for one of Stoker's rules, such as Muon's momentum, must not reach a user's.
            merged["optimizer"] = {key: value for key, value in optimizer.items() if key in ("clip", "average")}
        elif _changes(optimizer, section(layer, "optimizer"), "kind"):
            merged["optimizer"] = {key: value for key, value in optimizer.items() if key != "lr"}
        merged = merge(merged, layer)
    return merged


def _changes(old: Table, new: Table, key: str) -> bool:
    return key in old and key in new and old[key] != new[key]
