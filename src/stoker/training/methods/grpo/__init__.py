"""Reinforcement learning from a checkable reward, `--reward`, by GRPO (Shao et al. 2024).

This file has the settings, the loss and the method. `rewards.py` has the prompts and the user's reward, and
`rollouts.py` samples completions from the model as it trains. Every run imports this file for its settings, so those
two and the engine are imported only where they are used.
"""

import math
from typing import TYPE_CHECKING, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from stoker import hardware, kernels
from stoker.checkpoint.bundle import Bundle
from stoker.checkpoint.run_folder import RunFolder
from stoker.config import Count, Section, Table, flatten, nest
from stoker.data import Dataset
from stoker.errors import StokerError
from stoker.messages import log, plural
from stoker.model import Transformer, build, trained_count
from stoker.registry import register
from stoker.scoring.perplexity import Windows
from stoker.tokenizer import Tokenizer
from stoker.training.callback import Callback, RunContext, StepRecord
from stoker.training.data_source import DataSource
from stoker.training.guard.spike_detector import Bounds, SpikeDetector
from stoker.training.methods.base import Functions, Planner, TrainingData, TrainingMethod
from stoker.training.objective import Batch, Objective
from stoker.training.prompts import Stops
from stoker.training.settings import RunSettings, section

if TYPE_CHECKING:
    from stoker.training.resolve import RunRequest
    from stoker.training.trainer import Trainer

LENGTH_MULTIPLE = 16  # of a batch's sequences
_REWARD = "reinforce.reward"
_NEEDS_REWARD = "needs a reward. Give --reward FILE.py:NAME."
_GROUPS = {"cuda": 32, "other": 8}  # in each rank's batch
_RATE_FACTOR = 0.03  # on fine-tuning's rates: a gradient from a few rewards is mostly noise
# Of the sections `data` and `base`, only these settings have a part.
_USED = (
    "data.text_field",
    "data.field",
    "data.ignore_field",
    "data.format",
    "data.val_fraction",
    "base.model",
    "base.general",
    "base.compare",
)
_UNUSED = ("train.z_loss", "train.max_epochs", "train.mask_documents", "train.begin_sequences", "train.wrap_text")


class ReinforceSettings(Section):
    reward: str | None = Field(None, min_length=1)  # FILE.py:NAME, or "answer" to check against each prompt's own
    group: int = Field(8, ge=2)  # the completions of each prompt, which are compared with one another
    max_tokens: Count = 256  # of a completion
    temperature: float = Field(1.0, ge=0.01, le=100)
    stop: Stops = ()
    kl: float = Field(0.04, ge=0)  # the weight of the divergence from the starting model; 0: that model is not kept
    equal: Literal["completions", "tokens"] = "completions"  # what weighs the same in the loss

    @classmethod
    def of(cls, settings: RunSettings) -> Self:
        return cls.parse(section(settings.model_dump(), "reinforce"))

    @model_validator(mode="after")
    def _has_a_reward(self) -> Self:
        if self.reward is None and (changed := list(self.model_dump(exclude_defaults=True))):
            raise ValueError(f"reinforce.{changed[0]} {_NEEDS_REWARD}")
        return self


class GRPOLoss(Objective):
    """Equations 3 and 4 of the paper. A batch's targets are its completions' tokens, and its extra is their advantages.

    Each batch is sampled from the present weights and makes one update, as in the paper. The ratio of the new policy to
    the old is then 1, and is never clipped. A group's advantages add up to 0, so the loss's value is its KL term alone.
    """

    def __init__(self, options: ReinforceSettings, vocab_size: int) -> None:
        self._options, self._vocab_size = options, vocab_size
        self._reference: Transformer | None = None

    def set_reference(self, policy: Transformer) -> None:
        """Take the present weights as those that the KL term pulls towards.

        Frozen weights are shared with the policy, so with an adapter the reference costs almost nothing.
        """
        if self._options.kl:
            weights = {
                name: weight.detach().clone() if weight.requires_grad else weight.detach()
                for name, weight in policy.named_parameters()
            }
            self._reference = build(policy.spec, weights).eval()

    def loss(self, model: Transformer, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        (advantages,) = batch.extras
        reference = self._reference_logprobs(batch)
        logprobs = self._logprobs(model, hidden, batch.targets)
        losses = -advantages[:, None] * (logprobs - logprobs.detach())  # the ratio's gradient, at a ratio of 1
        if reference is not None:
            log_ratio = (reference - logprobs).clamp(max=20)  # beyond that, one token would overflow the gradient
            losses = losses + self._options.kl * (log_ratio.expm1() - log_ratio)
        lengths = (batch.targets >= 0).sum(1)
        if self._options.equal == "tokens":
            return losses.sum(), lengths.sum()
        return (losses.sum(1) / lengths.clamp(min=1)).sum(), (lengths > 0).sum()

    def label_weights(self, batch: Batch) -> Tensor:
        labelled = super().label_weights(batch)
        return labelled if self._options.equal == "tokens" else labelled / labelled.sum(1, keepdim=True).clamp(min=1)

    @torch.no_grad()
    def _reference_logprobs(self, batch: Batch) -> Tensor | None:
        if self._reference is None:
            return None
        return self._logprobs(self._reference, self._reference(batch.tokens), batch.targets)

    def _logprobs(self, model: Transformer, hidden: Tensor, targets: Tensor) -> Tensor:
        """Those that the engine drew from: at its temperature, and without a model's spare rows. 0 without a label."""
        hidden, head = model.head_operands(hidden)
        temperature = self._options.temperature
        if temperature != 1:
            hidden = hidden / temperature
        cap = model.spec.logit_cap / temperature
        return -kernels.linear_cross_entropy(hidden, head[: self._vocab_size], targets, "none", cap=cap)


class NonFiniteDetector(SpikeDetector):
    """A policy's loss and gradient have no usual level, so only what is not finite counts as trouble.

    The loss rises as the policy leaves its start, and the gradient jumps from nothing whenever one completion of a hard
    prompt is right, which is the very step to learn from.
    """

    @property
    def bounds(self) -> Bounds:
        return Bounds(-math.inf, None, None)

    def _estimate(self, tolerance: float) -> None:
        """With no level there is no suspicion of a slow climb."""


class GRPOPlanner(Planner):
    """Reads prompts in place of text, and replaces the defaults for continuing a model."""

    def __init__(self, request: "RunRequest", table: Table) -> None:
        super().__init__(request, table)
        self._asked = {key for key, value in flatten(request.asked).items() if value is not None}

    def open_source(self, settings: RunSettings, base: Bundle | None, device: torch.device) -> DataSource:
        """It also runs the reward's file."""
        from stoker.training.methods.grpo.rewards import Reward, RewardPrompts

        options, request = ReinforceSettings.of(settings), self.request
        if options.reward is None:
            raise StokerError(f"GRPO {_NEEDS_REWARD}")
        if base is None:
            raise StokerError("--reward improves a model that can already answer. Give it --from MODEL.")
        self._check_asked(settings, options.group)
        reward = Reward(options.reward, request.functions.get(_REWARD))
        return RewardPrompts(request.sources, request.out, settings, reward)

    def _check_asked(self, settings: RunSettings, group: int) -> None:
        for key in ("batch_size", "first_batch_size"):
            if f"train.{key}" in self._asked and (size := getattr(settings.train, key)) % group:
                raise StokerError(
                    f"train.{key}={size} counts completions, so it must be a multiple of reinforce.group={group}."
                )
        for key in sorted(self._asked):
            if key in _UNUSED or (key.startswith(("data.", "base.")) and key not in _USED):
                raise StokerError(f"{key} has no part in a run with --reward. Leave it out.")

    def adjust(self, settings: RunSettings, data: Dataset, tokenizer: Tokenizer, device: torch.device) -> RunSettings:
        options = ReinforceSettings.of(settings)
        longest = max(data.manifest[split]["longest"] for split in ("train", "val")) + options.max_tokens
        groups = _GROUPS["cuda" if device.type == "cuda" else "other"] * settings.parallel.data
        defaults = {
            "train.context": min(settings.model.context, padded_length(longest)),
            "train.batch_size": groups * options.group,
            "train.max_epochs": None,
            "model.dropout": 0.0,  # the loss must see the policy that the engine drew from
            "model.attention_dropout": None,
            "optimizer.weight_decay": 0.0,
        }
        for key in ("lr", "adamw_lr"):
            defaults[f"optimizer.{key}"] = float(f"{_RATE_FACTOR * getattr(settings.optimizer, key):.2g}")
        return settings.changed(nest({key: value for key, value in defaults.items() if key not in self._asked}))


def padded_length(tokens: int) -> int:
    return LENGTH_MULTIPLE * math.ceil(tokens / LENGTH_MULTIPLE)


@register("method", "grpo")
class GRPO(TrainingMethod):
    """The validation loss is that of the held-out prompts' own text, so it shows drift. The reward shows progress."""

    Options = ReinforceSettings
    section = "reinforce"
    planner = GRPOPlanner
    detector = NonFiniteDetector
    learns_text = False
    has_plain_loss = False

    @classmethod
    def check(cls, settings: RunSettings) -> None:
        from stoker.engine.sampling import MAX_CHOICES

        if cls.group_size(settings) > MAX_CHOICES:
            raise ValueError(f"reinforce.group can be at most {MAX_CHOICES}. Lower it.")
        if settings.optimizer.average:
            raise ValueError(
                "optimizer.average is chosen by the validation loss, and --reward ranks models by their reward. "
                "Leave one of them out."
            )
        if settings.parallel.splits_model:
            raise ValueError(
                "With --reward each rank samples from the whole model, and parallel.tensor, parallel.pipeline, "
                "parallel.expert and parallel.zero=3 split it. "
                "Use parallel.zero=2, parallel.offload or an adapter to save memory."
            )
        if settings.model.experts.capacity:
            raise ValueError(
                "With --reward a model must train as it samples, and model.experts.capacity drops tokens only in "
                "training. Set model.experts.capacity=0."
            )
        if settings.report.noise_every:
            raise ValueError("report.noise_every needs fixed samples, so it cannot be used with --reward.")

    @classmethod
    def read_data(cls, data: Dataset, settings: RunSettings, tokenizer: Tokenizer) -> TrainingData:
        """Its rows are the prompts alone, since completions need a model to write them."""
        from stoker.training.methods.grpo.rewards import read_prompts
        from stoker.training.methods.grpo.rollouts import PromptSampler

        options, train, val = ReinforceSettings.of(settings), read_prompts(data, "train"), read_prompts(data, "val")
        texts = (tokenizer.encode_array(prompt.text) for prompt, _ in val)
        windows = Windows(texts, data.val.text_bytes, tokenizer, settings.context) if val else None
        if windows and not windows.tokens:
            raise StokerError(
                "Every held-out prompt is a single token, which is too short to score. Use longer prompts."
            )
        log.info(
            f"Reward: {options.reward}, on {plural(len(train), 'prompt')} and {len(val):,} held out. "
            f"A step samples {options.group} completions of each of {settings.train.batch_size // options.group}."
        )
        prompts = PromptSampler(train, settings.train.seed, options.group)
        return TrainingData(prompts, GRPOLoss(options, tokenizer.vocab_size), windows, (val or train)[0].ids)

    @classmethod
    def pass_tokens(cls, data: Dataset, settings: RunSettings) -> list[int]:
        return [data.manifest["train"]["documents"] * cls.group_size(settings) * settings.context]

    @classmethod
    def group_size(cls, settings: RunSettings) -> int:
        return ReinforceSettings.of(settings).group

    def __init__(
        self, settings: RunSettings, data: Dataset, run: RunFolder, device: torch.device, functions: Functions
    ) -> None:
        from stoker.training.methods.grpo.rewards import Reward, read_prompts
        from stoker.training.methods.grpo.rollouts import PromptSampler, Rollouts

        super().__init__(settings, data, run, device, functions)
        options, prompts = ReinforceSettings.of(settings), self.rows
        assert options.reward and isinstance(prompts, PromptSampler)
        self._held_out = read_prompts(data, "val")
        self._reward = Reward(options.reward, functions.get(_REWARD))
        self._reward.detect_number_format(prompt for prompt, _ in [*prompts.records, *self._held_out])
        self.rows = self._rollouts = Rollouts(prompts, self._reward, self.tokenizer, options)
        # The engine's cache is not counted, since it has the share of memory that a step leaves spare.
        weight_bytes = trained_count(settings.model) * hardware.pick_dtype(settings.train.precision, device).itemsize
        if options.kl:
            self.held_bytes += weight_bytes

    def setup(self, trainer: "Trainer") -> None:
        self._rollouts.setup(trainer)
        assert isinstance(self.objective, GRPOLoss)
        self.objective.set_reference(self._rollouts.policy.network)

    def callbacks(self, run: RunContext) -> list[Callback]:
        from stoker.training.methods.grpo.rollouts import HeldOutReward

        own: list[Callback] = [self._rollouts]
        if self._held_out:
            own.insert(0, HeldOutReward(self._held_out, self._rollouts.policy, self._reward, run))
        return own + super().callbacks(run)

    def extra_metrics(self, record: StepRecord) -> dict[str, float]:
        return self._rollouts.metrics(record)
