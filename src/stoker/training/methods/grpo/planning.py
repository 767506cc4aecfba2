"""A run with a reward while it is planned: its checks, its data and its defaults."""

from pathlib import Path

import torch

from stoker.config import Table, flatten, nest
from stoker.corpus import Workers
from stoker.data import Dataset, DataSettings
from stoker.errors import StokerError
from stoker.tokenizer import Tokenizer
from stoker.training.data_source import SourcePaths
from stoker.training.methods.grpo.records import write_problems
from stoker.training.methods.grpo.rewards import Function, Reward
from stoker.training.methods.grpo.rollouts import LENGTH_MULTIPLE
from stoker.training.prompts import PromptFiles, show_prompt
from stoker.training.settings import RunSettings

_GROUPS = {"cuda": 32, "other": 8}  # in each rank's batch
_RATE_FACTOR = 0.03  # on fine-tuning's rates: a gradient from a few rewards is mostly noise
# Of the sections `data` and `base`, only these have a part.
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


class Reinforcement(PromptFiles):
    """Making one checks the request, and runs the reward's file."""

    def __init__(
        self,
        texts: SourcePaths,
        out: Path,
        settings: RunSettings,
        asked: Table,
        function: Function | None,
        launches: bool,
    ) -> None:
        """`function` is a reward that was given from Python. With `launches`, this process starts the ranks."""
        self._asked = {key for key, value in flatten(asked).items() if value is not None}
        self._check(settings)
        if function and launches:
            raise StokerError(
                "Several devices are several processes, and a function cannot be handed to them. "
                "Give the reward as 'FILE.py:NAME', or start the script with torchrun."
            )
        super().__init__(texts, out, settings.data)
        assert settings.reinforce.reward
        self._reward, self._context = Reward(settings.reinforce.reward, function), settings.context

    def uses(self, name: str) -> bool:
        return self._reward.takes(name)

    def _check(self, settings: RunSettings) -> None:
        if not settings.base.model or settings.distill.teacher:
            raise StokerError(
                "--reward improves a model that can already answer. Give it --from MODEL, and no --teacher."
            )
        train, group = settings.train, settings.reinforce.group
        for key in ("batch_size", "first_batch_size"):
            if f"train.{key}" in self._asked and (size := getattr(train, key)) % group:
                raise StokerError(
                    f"train.{key}={size} counts completions, so it must be a multiple of reinforce.group={group}."
                )
        for key in sorted(self._asked):
            if key in _UNUSED or (key.startswith(("data.", "base.")) and key not in _USED):
                raise StokerError(f"{key} has no part in a run with --reward. Leave it out.")

    def prepare(
        self, folder: Path, settings: DataSettings, workers: Workers, vocab_limit: int, tokenizer: Tokenizer | None
    ) -> Dataset:
        assert tokenizer
        if not folder.exists():
            train, val = prompts = self.read(tokenizer)
            for prompt in train + val:
                self._reward.arguments(prompt)
            show_prompt(train[0], tokenizer)
            write_problems(prompts, tokenizer, self._context, settings, folder)
        return Dataset(folder)

    def fitted(self, settings: RunSettings, data: Dataset, device: torch.device) -> RunSettings:
        """`settings` have the defaults for continuing a model. These take their place."""
        longest = max(data.manifest[side]["longest"] for side in ("train", "val")) + settings.reinforce.max_tokens
        groups = _GROUPS["cuda" if device.type == "cuda" else "other"] * settings.parallel.data
        defaults = {
            "train.context": min(settings.model.context, longest + -longest % LENGTH_MULTIPLE),
            "train.batch_size": groups * settings.reinforce.group,
            "train.max_epochs": None,
            "model.dropout": 0.0,  # the loss must see the policy that the engine drew from
            "optimizer.weight_decay": 0.0,
        }
        for key in ("lr", "adamw_lr"):
            defaults[f"optimizer.{key}"] = float(f"{_RATE_FACTOR * getattr(settings.optimizer, key):.2g}")
        return settings.changed(nest({key: value for key, value in defaults.items() if key not in self._asked}))
