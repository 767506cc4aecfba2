"""The base class of training methods: all that differs between pretraining, fine-tuning, distillation and GRPO.

A method is used in three phases. Its class methods check the settings and describe the data. Its `Planner` helps
`resolve_run` in the one process that prepares the run. Then each rank makes an instance, and trains with it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.checkpoint.bundle import Bundle
from stoker.checkpoint.run_folder import RunFolder
from stoker.config import Section, Table
from stoker.data import Dataset
from stoker.data.packing import Blend
from stoker.data.sampler import BatchSource
from stoker.errors import StokerError
from stoker.kernels.backend import upcast
from stoker.messages import count, log
from stoker.model import ForwardContext, Transformer
from stoker.scoring.perplexity import Windows
from stoker.tokenizer import Tokenizer
from stoker.training.callback import Callback, RunContext, StepRecord
from stoker.training.data_source import DataSource, TextSource, replay_data
from stoker.training.guard.spike_detector import SpikeDetector
from stoker.training.methods import default_method, forgetting, method_class, method_named, options_section
from stoker.training.objective import Batch, Objective, Split, with_input_noise
from stoker.training.pretrained import Base, saved_tokenizer, starting_weights
from stoker.training.sampled_softmax import with_sampled_softmax
from stoker.training.settings import RunSettings, section

if TYPE_CHECKING:
    from stoker.training.resolve import RunRequest
    from stoker.training.trainer import Trainer

# Functions that were given from Python, by the key of the setting that holds their name.
Functions = Mapping[str, Callable[..., Any]]

_BYTES_PER_LOGIT = 16  # in fp32: the logit, its log-probability, and the gradient of each
_FEW_VALIDATION_TOKENS = 200


@dataclass(frozen=True)
class TrainingData:
    """Prepared data as a method reads it."""

    rows: BatchSource
    objective: Objective  # the plain loss on these rows, which also knows their positions and document boundaries
    validation: Windows | None  # None: nothing is held out
    prompt: Sequence[int] = ()  # for the samples that the model writes
    as_packed: BatchSource | None = None  # `rows` in the form of packed examples; None: they have that form


@dataclass(frozen=True)
class Stage:
    """One model's part of a command that trains several in turn, for the progress display."""

    name: str
    start: float  # the shares of the whole at which it starts and ends
    end: float


class Planner:
    """A method's part in resolving a run. This one reads text, and changes nothing."""

    tokenizer: Tokenizer | None = None  # for a new model, in place of one that is trained on the text

    def __init__(self, request: "RunRequest", table: Table) -> None:
        """`table` has the stacked settings, not yet validated. A planner may write to it."""
        self.request = request

    def open_source(self, settings: RunSettings, base: Bundle | None, device: torch.device) -> DataSource:
        """Check the request and its sources. Nothing may be written yet."""
        asked = section(self.request.asked, "data")
        if settings.base.replay or settings.base.general or settings.tasks.files:  # the fields may be theirs
            asked = {key: value for key, value in asked.items() if key not in ("field", "ignore_field")}
        return TextSource(self.request.sources, self.request.out, settings.data, asked)

    def adjust(self, settings: RunSettings, data: Dataset, tokenizer: Tokenizer, device: torch.device) -> RunSettings:
        """Put the method's own defaults in a new run's settings, once the model has been chosen."""
        return settings

    def identity(self) -> Table:
        """Entries for the run's record, by which `difference` later recognises the method's other inputs."""
        return {}

    def difference(self, record: Table) -> str | None:
        """Words for how a stored run's inputs differ from this command's, if they do."""
        return None


class TrainingMethod(Objective):
    """Trains on text or on examples, whichever the data holds, by their cross-entropy.

    For another loss, override one of two methods. `token_loss` is the simpler, and works on logits in plain PyTorch.
    `loss` gets the hidden states, and so can use the fused kernels. Validation stays the plain cross-entropy.
    """

    # The method's own settings. `--set NAME.key=value` sets them, a run stores them, and `self.options` has them.
    Options: ClassVar[type[Section] | None] = None
    section: ClassVar[str]  # the name of their section, if it is not the method's
    changeable_options: ClassVar[tuple[str, ...]] = ()  # those that may change when a run continues

    # A subclass with a loss of its own gets the cautious value of each of these three, unless it states another.
    makes_logits: ClassVar[bool] = False  # it holds a micro-batch's whole logits, which need memory
    supports_tensor_parallel: ClassVar[bool] = True  # only `model.loss` is right on a split vocabulary
    supports_sampled_softmax: ClassVar[bool] = False  # its loss is the cross-entropy of text, which can be estimated

    planner: ClassVar[type[Planner]] = Planner
    detector: ClassVar[type[SpikeDetector]] = SpikeDetector  # what the guard takes for trouble
    priority: ClassVar[int] = 0  # of the built-in methods that accept some data, the highest is its default
    has_plain_loss: ClassVar[bool] = True  # its loss is the cross-entropy, so `token_loss` can take its place
    learns_text: ClassVar[bool] = True  # false if the data only poses problems, so that no pass can memorise it

    stage: Stage | None = None  # if the command trains other models too
    fallback: RunSettings | None = None  # `setup` sets it to have the run trained by these settings' method instead

    def __init_subclass__(cls) -> None:
        own = vars(cls)
        parent = next(base for base in cls.__mro__[1:] if issubclass(base, TrainingMethod))
        if cls.token_loss is not parent.token_loss and not cls.has_plain_loss:
            raise StokerError(f"{cls.__name__} inherits a loss that `token_loss` cannot replace. Override `loss`.")
        if cls.loss is not parent.loss or cls.token_loss is not parent.token_loss:
            cls.reuses_weights = True
            cls.makes_logits = own.get("makes_logits", True)
            cls.supports_tensor_parallel = own.get("supports_tensor_parallel", False)
            cls.supports_sampled_softmax = own.get("supports_sampled_softmax", False)
        if cls.loss is not parent.loss:
            cls.loss = _checked(cls.loss)  # type: ignore[method-assign]

    # Before training.

    @classmethod
    def check(cls, settings: RunSettings) -> None:
        """Raise a ValueError with the reason if the method cannot run with these settings."""

    @classmethod
    def accepts(cls, data: Dataset) -> bool:
        return True

    @classmethod
    def read_data(cls, data: Dataset, settings: RunSettings, tokenizer: Tokenizer) -> TrainingData:
        return method_named(default_method(data)).read_data(data, settings, tokenizer)

    @classmethod
    def pass_tokens(cls, data: Dataset, settings: RunSettings) -> list[int]:
        """For each source of the data, the tokens that the trainer counts in one pass over it, padding included."""
        return method_named(default_method(data)).pass_tokens(data, settings)

    @classmethod
    def group_size(cls, settings: RunSettings) -> int:
        """The number of consecutive sequences that go together, so that no budget may end among them."""
        return 1

    @classmethod
    def starting_model(cls, base: Bundle, table: Table) -> Bundle:
        """What the run starts from, given its base. `table` has the settings, which may not be validated yet."""
        return base

    # On each rank.

    def __init__(
        self, settings: RunSettings, data: Dataset, run: RunFolder, device: torch.device, functions: Functions
    ) -> None:
        self.settings = settings
        key = options_section(type(self))
        self.options: Any = getattr(settings, key) if key else None
        base, replay = self._open_base(), replay_data(settings, run)
        self.tokenizer = saved_tokenizer(base.tokenizer, data, replay) if base else data.tokenizer
        if settings.train.begin_sequences and not (base or data.train.has_replies):
            self.tokenizer = self.tokenizer.with_prompt_prefix()  # the model will never see a text without it

        own = self.read_data(data, settings, self.tokenizer)
        held_out = {}
        if own.validation and self.learns_text:
            held_out[forgetting.DOMAIN] = (data, own.validation)
            if (few := own.validation.tokens) < _FEW_VALIDATION_TOKENS:
                log.warning("There are only %d tokens to validate on, so the best checkpoint is a rough choice.", few)
        if replay:
            general = self._read_replay(replay)
            own = _blend(own, general, settings)
            if general.validation:
                held_out[forgetting.REPLAY] = (replay, general.validation)

        self.rows, self.validation, self.prompt = own.rows, own.validation, own.prompt
        self.shown_rows = own.rows  # what the guard writes out of a batch that did harm
        self.objective = own.objective  # what `inputs` and `loss` compute, unless a subclass overrides them
        if settings.train.sampled_softmax:
            self.objective = with_sampled_softmax(self.objective, self.rows, settings)
        self.phase_starts = self.objective.phase_starts
        self.phases_differ_in_shape = self.objective.phases_differ_in_shape
        self.start = starting_weights(base, settings.model, self.tokenizer) if base else None
        self.sampling = base.sampling if base else None  # the base's defaults, which are saved with the model
        self._comparison = forgetting.comparison(base, self.tokenizer, held_out, settings) if base else None
        self.extra_validation_tokens = self._comparison.general_tokens if self._comparison else 0
        if self.makes_logits:
            self.token_bytes += _BYTES_PER_LOGIT * settings.model.vocab_size

    def _open_base(self) -> Bundle | None:
        settings = self.settings
        if settings.base.model is None:
            return None
        return self.starting_model(Base(settings.base.model, settings.adapter).bundle, settings.model_dump())

    def _read_replay(self, replay: Dataset) -> TrainingData:
        if not replay.train.has_replies and len(replay.train) <= self.settings.context:
            raise StokerError(f"--replay has only {len(replay.train):,} tokens, too few for one sequence. Add text.")
        general = TrainingMethod.read_data(replay, self.settings, self.tokenizer)
        percent = 100 * self.settings.base.replay_share
        log.info("Replay: %g%% of the sequences, from %s tokens", percent, count(len(replay.train)))
        return general

    def setup(self, trainer: "Trainer") -> None:
        """Called once on each rank, while the trainer has the run's first weights, even if the run continues."""

    def callbacks(self, run: RunContext) -> list[Callback]:
        """The method's own callbacks, which come after validation and before the checkpoints."""
        return [forgetting.Forgetting(self._comparison, run)] if self._comparison else []

    def extra_metrics(self, record: StepRecord) -> dict[str, float]:
        """What a step's line of `metrics.jsonl` says beside its loss."""
        return {}

    # In each step.

    def set_phase(self, phase: int) -> None:
        self.objective.set_phase(phase)

    def step_inputs(self, rows: BatchSource, samples: range, own: range) -> Sequence[Tensor]:
        inputs = self.objective.step_inputs(rows, samples, own)
        if not (share := self.settings.train.input_noise):
            return inputs
        batch = Batch(*inputs)
        return [with_input_noise(batch.tokens, batch.dropout_seeds, share, self._is_special), *batch[1:]]

    @cached_property
    def _is_special(self) -> NDArray[np.bool_]:
        """(vocabulary,): the tokens that mark documents and turns."""
        marks = {*self.tokenizer.special_ids, self.tokenizer.begin_id, self.tokenizer.end_id}
        return np.array([token in marks for token in range(self.settings.model.vocab_size)])

    def micro_batches(self, step_inputs: Sequence[Tensor], split: Split, data_rank: int) -> list[Batch]:
        return self.objective.micro_batches(step_inputs, split, data_rank)

    def inputs(self, batch: Batch) -> tuple[Tensor, ForwardContext]:
        return self.objective.inputs(batch)

    def label_weights(self, batch: Batch) -> Tensor:
        return self.objective.label_weights(batch)

    def loss(self, model: Transformer, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the sum of the losses and their number. `batch.targets` is negative where there is no label.

        `hidden` is (sequences, length, width). `model.loss(hidden, targets)` is the fused cross-entropy's sum,
        `model.logits(hidden)` gives the logits, and `model.head_operands(hidden)` gives a fused kernel its operands.
        """
        if type(self).token_loss is TrainingMethod.token_loss:
            return self.objective.loss(model, hidden, batch)
        # Every position is scored and then masked, because selecting the labelled ones would wait for the device.
        logits, targets = upcast(model.logits(hidden)).flatten(0, 1), batch.targets.flatten()
        losses = self.token_loss(logits, targets.clamp(min=0))
        if not isinstance(losses, Tensor) or losses.shape != targets.shape:
            raise StokerError(
                f"{type(self).__name__}.token_loss must return one loss for each token, and not their mean or sum. "
                'Give PyTorch\'s losses reduction="none".'
            )
        if z_loss := self.settings.train.z_loss:
            losses = losses + z_loss * logits.logsumexp(1).square()
        labelled = targets >= 0
        return torch.where(labelled, losses, 0).sum(), labelled.sum()

    def token_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """From fp32 logits, (tokens, vocabulary), and their targets, (tokens,), to each token's loss, (tokens,)."""
        return torch.nn.functional.cross_entropy(logits, targets, reduction="none")


def create_method(
    settings: RunSettings, data: Dataset, run: RunFolder, device: torch.device, functions: Functions
) -> TrainingMethod:
    """The method of a resolved run, as one rank trains with it."""
    return method_class(settings, data)(settings, data, run, device, functions)


def _checked(loss: Callable[..., Any]) -> Callable[..., tuple[Tensor, Tensor]]:
    """Hold a subclass's `loss` to its contract. Nothing here waits for the device."""

    @wraps(loss)
    def checked_loss(self: TrainingMethod, model: Transformer, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        match loss(self, model, hidden, batch):
            case (Tensor(ndim=0) as total, Tensor(ndim=0) | int() as terms):
                if hidden.requires_grad and not total.requires_grad:
                    raise StokerError(f"{type(self).__name__}.loss has no gradient. Compute it from `hidden`.")
                return upcast(total), terms if isinstance(terms, Tensor) else torch.full((), terms, device=total.device)
        raise StokerError(
            f"{type(self).__name__}.loss must return a pair: the sum of the losses, as a tensor of no dimensions, "
            "and their number, such as (batch.targets >= 0).sum()."
        )

    return checked_loss


def _blend(main: TrainingData, replay: TrainingData, settings: RunSettings) -> TrainingData:
    """One objective takes the rows of both, so text that goes beside examples takes their form."""
    share, seed = settings.base.replay_share, settings.train.seed
    if main.as_packed and replay.as_packed:
        return replace(main, rows=Blend(main.rows, replay.rows, share, seed))
    rows = Blend(main.as_packed or main.rows, replay.as_packed or replay.rows, share, seed)
    return replace(main, rows=rows, objective=replay.objective if main.as_packed else main.objective)
