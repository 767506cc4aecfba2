"""From what the user asked for to what will run: the data, and settings with nothing left open.

A run stores both. Running the same command again finds them; a larger budget extends a finished run;
another command is refused.
"""

import math
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

import torch

from stoker import hardware
from stoker.checkpoint import folder
from stoker.checkpoint.run_folder import RunFolder
from stoker.config import Section, Table, flatten, nest
from stoker.corpus import Workers
from stoker.data import Dataset, RawText
from stoker.data.overlap import Scored
from stoker.data.preview import show_first
from stoker.data.settings import USUAL_VOCAB_LIMIT
from stoker.errors import StokerError
from stoker.hardware.cards import Card
from stoker.interop import warn_unless_exportable
from stoker.kernels import backend
from stoker.messages import log
from stoker.model.limits import require_kernels
from stoker.report import trackers
from stoker.tokenizer import MIN_VOCAB_SIZE, Tokenizer
from stoker.training.base import requested_base, saved_tokenizer
from stoker.training.callbacks.forgetting import general_text
from stoker.training.callbacks.tasks import task_datasets_of
from stoker.training.continuing import Continuation
from stoker.training.data_source import DataSource, SourcePaths, text_tokens
from stoker.training.epochs import Epochs
from stoker.training.extension import extend, undo_cooldown
from stoker.training.frozen import mend_base
from stoker.training.leaks import ScoredFiles, without_scored
from stoker.training.methods.distill.answers import Answers
from stoker.training.methods.distill.layers import thinned
from stoker.training.methods.distill.teacher import open_teacher
from stoker.training.methods.grpo.planning import Reinforcement
from stoker.training.methods.grpo.rewards import Function
from stoker.training.recipe import Recipe
from stoker.training.replay import REPLAY_FOLDER, replayed, requested_replay
from stoker.training.settings import BUDGETS, CHANGEABLE, RunSettings, is_changeable, section, stack

DEFAULT_TIME = "5m"
_SUBJECTS = {"sources": "the training data", "replay": "--replay"}
_BUDGET_KEYS = [f"train.{budget}" for budget in BUDGETS]


@dataclass(frozen=True)
class ResolvedRun:
    settings: RunSettings
    data: Dataset
    steps: int | None  # None until a time budget has been measured
    samples: int | None = None  # where a budget in passes ends, which may be within the last batch


def rank_device(settings: RunSettings, local_rank: int, neighbours: int) -> torch.device:
    """Each of the ranks on one machine has a GPU of its own."""
    device, asked = hardware.pick_device(settings.train.device), settings.train.device
    if device.type == "mps" and (settings.parallel.distributed or settings.parallel.offload):
        raise StokerError("An Apple GPU trains alone, without the parallel settings. Leave them out.")
    if device.type != "cuda" or neighbours == 1:
        return device
    if ":" in asked:
        raise StokerError(f"--device {asked} is one GPU. Choose several with CUDA_VISIBLE_DEVICES.")
    if neighbours > (present := torch.cuda.device_count()):
        raise StokerError(
            f"{neighbours} ranks need a GPU each, and this machine has {present}. "
            f"The nearest layout that fits is --devices {present}; --device cpu tries this one on the CPU."
        )
    return torch.device("cuda", local_rank)


class Request:
    """A `train` command, checked as far as it can be before anything is written."""

    def __init__(
        self,
        texts: SourcePaths,
        out: Path,
        preset: Table,
        asked: Table,
        workers: Workers,
        neighbours: int | None,
        reward: Function | None = None,
    ) -> None:
        """`neighbours` is the number of ranks on this machine, if they have been started."""
        self._workers = workers
        self._table = stack([{"train": {"time": DEFAULT_TIME}}, preset, asked])
        self._asks_passes = any(section(asked, "train").get(key) for key in ("epochs", "max_epochs"))
        self._teacher = open_teacher(self._table, asked, bool(preset), out)
        self._base = requested_base(self._table, bool(preset), out)
        self._replay = requested_replay(self._table, out, texts.exclude)
        if self._teacher and self._base:
            self._base.bundle = thinned(self._base.bundle, self._teacher.settings.layers)
            self._teacher.require_vocabulary(self._base.bundle.tokenizer)
        self._continuation = self._base and Continuation(self._base, self._table)
        self._recipe = None if preset or self._base else Recipe(self._table)
        chooser = self._continuation or self._recipe
        self.settings = chooser.any if chooser else RunSettings.parse(self._table)
        if not any(getattr(self.settings.train, budget) for budget in BUDGETS):
            raise StokerError("The run has no budget. Give --time, --tokens, --steps or --epochs.")
        self._default_budget = not any(section(t, "train").get(key) for t in (preset, asked) for key in BUDGETS)
        self._asks_budget = any(section(asked, "train").get(key) for key in BUDGETS)
        self.device = rank_device(self.settings, 0, neighbours or self.settings.parallel.devices)
        trackers.check(self.settings.report.tensorboard, self.settings.report.wandb)
        task_datasets_of(self.settings)
        self._dtype = hardware.pick_dtype(self.settings.train.precision, self.device)
        backend.check(self.settings.kernels, self.device)
        require_kernels(self.settings.model, self.settings.kernels, self.device)

        self._text: DataSource | Answers | Reinforcement
        if self.settings.reinforce.reward:
            launches = self.settings.parallel.devices > 1 and not neighbours
            self._text = Reinforcement(texts, out, self.settings, asked, reward, launches)
        elif self._teacher and self.settings.distill.answers:
            self._text = Answers(texts, out, self.settings, self._teacher, self.device)
        else:
            for_sources = section(asked, "data")
            if self._replay or self.settings.base.general or self.settings.tasks.files:  # the fields may be theirs
                for_sources = {key: value for key, value in for_sources.items() if key not in ("field", "ignore_field")}
            self._text = DataSource(texts, out, self.settings.data, for_sources)
        self._fingerprint = "+".join(each.fingerprint for each in (self._text, self._replay) if each)
        self._general = general_text(self.settings)
        self._scored_files = {
            name: ScoredFiles(each.text, self.settings, _SUBJECTS[name])
            for name, each in (("sources", self._text), ("replay", self._replay))
            if each and isinstance(each.text, RawText)
        }
        self._removed_passages = False

    def _value(self, key: str) -> Any:
        value = reduce(getattr, key.split("."), self.settings)
        if isinstance(value, Section):
            return value.model_dump()
        return list(value) if isinstance(value, tuple) else value  # as JSON would give it back

    def _identity(self) -> Table:
        """The settings that were asked for, in one spelling, without those that may change."""
        keys = sorted(key for key in flatten(self._table) if not is_changeable(key))
        return {key: self._value(key) for key in keys}

    def plan(self, run: RunFolder) -> ResolvedRun:
        undo_cooldown(run)
        record = run.read()
        if run.has_saved() and not run.folders():
            raise StokerError(f"The checkpoints of {run.path} are gone. Put them back, or choose another --out.")
        if run.folders() or run.was_extended():
            self._require_same(record, run)
        elif "settings" not in record or self._difference(record) or record.get("left_out", {}) != self._left_out():
            run.restart()  # nothing was saved, so nothing is lost
            run.write({})
            folder.remove(run.data)
            self._store(run, plan := self._new_plan(run))
            return plan
        settings = RunSettings.parse(record["settings"]).changed(nest({k: self._value(k) for k in CHANGEABLE}))
        for name, files in self._scored_files.items():
            files.leave_out_as_before(record.get("left_out", {}).get(name, []))
        search_again = record.get("removed_passages", False) and not run.data.exists()
        data, _ = self._data(run, settings, record["vocab_limit"], search_again)
        if data.identity != record["data"]:
            raise StokerError(f"{run.data} no longer holds the tokens that this run trained on. Restore it.")
        mend_base(run, settings, self.device)
        if self._difference(record):  # only the budget is left to differ
            extend(run, settings, self.settings.train, self._identity(), Epochs(data, settings))
            return self.plan(run)
        return ResolvedRun(settings, data, record["steps"], record.get("samples"))

    def _left_out(self) -> dict[str, list[int]]:
        return {name: sorted(files.flags) for name, files in self._scored_files.items() if files.flags}

    def _store(self, run: RunFolder, plan: ResolvedRun) -> None:
        run.write(
            {
                "sources": self._text.names,
                "fingerprint": self._fingerprint,
                "base": self._base and self._base.identity,
                "teacher": self._teacher and self._teacher.identity,
                "request": self._identity(),
                "vocab_limit": self._vocab_limit(),
                "left_out": self._left_out(),
                "removed_passages": self._removed_passages,
                "data": plan.data.identity,
                "steps": plan.steps,
                "samples": plan.samples,
                "settings": plan.settings.model_dump(),
            }
        )

    def _has_fingerprint(self, stored: str) -> bool:
        parts, stored_parts = [each for each in (self._text, self._replay) if each], stored.split("+")
        return len(parts) == len(stored_parts) and all(
            part.has_fingerprint(one) for part, one in zip(parts, stored_parts, strict=True)
        )

    def _difference(self, record: Table, but: Container[str] = ()) -> str | None:
        if record.get("base") != (self._base and self._base.identity):
            then = section(record["settings"], "base").get("model")
            return f"another base: it started from {then} as that was then" if then else "no --from"
        if record.get("teacher") != (self._teacher and self._teacher.identity):
            then = section(record["settings"], "distill").get("teacher")
            return f"another teacher: it learnt from {then} as that was then" if then else "no --teacher"
        if not self._has_fingerprint(record["fingerprint"]):
            return "other text: a source was edited, added, removed, reweighted or put in another order"
        then, now = record["request"], self._identity()
        # A setting that only one command spells out is no difference if it has the value that was used.
        used = flatten(record["settings"])
        for key in sorted(then.keys() | now.keys()):
            before = then.get(key, used.get(key))
            if key not in but and before != (after := now[key] if key in now else self._value(key)):
                return f"{key} = {before}, and this command has {after}"
        return None

    def _require_same(self, record: Table, run: RunFolder) -> None:
        if "settings" not in record:
            raise StokerError(f"{run.path / 'run.json'} has lost its settings. Restore it, or choose another --out.")
        # A default is no wish for a longer run.
        if difference := self._difference(record, but=_BUDGET_KEYS if self._asks_budget else ()):
            raise StokerError(
                f"--out {run.path} holds a run with {difference}. Nothing was changed. "
                "Repeat its command to continue it, or choose another --out."
            )

    def _machine(self) -> Card:
        return hardware.nominal_card(self.device, self._dtype)

    def _vocab_limit(self) -> int:
        text_bytes = self._text.stored_bytes if isinstance(self._text, DataSource) else math.inf
        limit = self._recipe.vocab_limit(self._machine(), text_bytes) if self._recipe else USUAL_VOCAB_LIMIT
        return max(MIN_VOCAB_SIZE, min(limit, self.settings.model.vocab_size or limit))

    def _data(self, run: RunFolder, settings: RunSettings, vocab_limit: int, search: bool) -> tuple[Dataset, Tokenizer]:
        """The run's own data, and the tokenizer that the model will have. With `search`, scored text is removed."""
        lent = self._teacher.lent_tokenizer if self._teacher else None
        tokenizer = self._base.bundle.tokenizer if self._base else lent
        data = self._text.prepare(run.data, settings.data, self._workers, vocab_limit, tokenizer)
        if not self._base:
            return data, data.tokenizer
        self._base.require_ids(data, settings.adapter)
        if search and self._general and isinstance(self._text, DataSource):
            data = self._without(data, Scored(self._general), "--general", "sources", run.data)
        tokenizer = saved_tokenizer(self._base.bundle.tokenizer, data)
        if self._replay:
            replay = self._replay.beside(run, settings, self._workers, tokenizer)
            self._base.require_ids(replay, settings.adapter, tokenizer)
            if search:
                held_out = Scored.validation_of(data)
                scored = replace(held_out, texts=[*held_out.texts, *self._general])
                what = "the validation text or --general" if self._general else "the validation text"
                self._without(replay, scored, what, "replay", run.data / REPLAY_FOLDER)
            tokenizer = saved_tokenizer(tokenizer, replay)
        return data, tokenizer

    def _without(self, data: Dataset, scored: Scored, what: str, name: str, out: Path) -> Dataset:
        rest = without_scored(data, scored, what, _SUBJECTS[name], out)
        self._removed_passages |= rest is not data
        return rest

    def _new_plan(self, run: RunFolder) -> ResolvedRun:
        if self._default_budget:
            log.info("No --time, --tokens, --steps or --epochs was given, so the budget is --time %s.", DEFAULT_TIME)
        for files in self._scored_files.values():
            files.leave_out()
        data, tokenizer = self._data(run, self.settings, self._vocab_limit(), search=True)
        if not isinstance(self._text, Reinforcement):  # which has shown a prompt
            show_first(data)
        size = tokenizer.vocab_size
        settings = self.settings
        if self._recipe:
            longest = max(side.longest_example() for side in (data.train, data.val)) if data.train.has_replies else 0
            settings = self._recipe.choose(self._machine(), size, text_tokens(data), len(data.train), longest)
        if self._continuation:
            settings = self._continuation.choose(self._machine(), size, data)
        if self._teacher:
            self._teacher.require_vocabulary(tokenizer)
            settings = self._teacher.fitted(settings)
        if isinstance(self._text, Reinforcement):
            settings = self._text.fitted(settings, data, self.device)
        if 0 < settings.model.vocab_size < size:
            raise StokerError(
                f"The tokenizer has {size:,} tokens, more than model.vocab_size={settings.model.vocab_size}. "
                "Lower --vocab-size, or set model.vocab_size=0 to follow the tokenizer."
            )
        settings = settings.changed({"model": {"vocab_size": settings.model.vocab_size or size}})
        if self._base:
            settings = self._base.with_token_rows(settings, data, replayed(settings, run))
        warn_unless_exportable(settings.model, tokenizer)
        if self._asks_passes and "wrap_text" not in section(self._table, "train"):
            settings = settings.changed({"train": {"wrap_text": True}})
        train = settings.train
        if train.epochs:
            budget = Epochs(data, settings).budget(train.epochs)
            return ResolvedRun(settings, data, budget.steps, budget.samples)
        steps = settings.steps_for(train.tokens) if train.tokens else train.steps
        return ResolvedRun(settings, data, steps)
