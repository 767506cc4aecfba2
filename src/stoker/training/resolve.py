"""From what the user asked for to what will run: the data, and settings with nothing left open.

A run stores both in its record. Running the same command again finds them; a larger budget extends a finished run;
another command is refused.
"""

import json
import tomllib
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import Any

import torch

from stoker import hardware
from stoker.checkpoint import atomic
from stoker.checkpoint.run_folder import RunFolder
from stoker.config import Table, flatten, nest, preset
from stoker.corpus import Workers
from stoker.data import Dataset, RawText
from stoker.data.overlap import Scored
from stoker.data.settings import USUAL_VOCAB_LIMIT
from stoker.errors import StokerError
from stoker.interop import reopening, warn_unless_exportable
from stoker.kernels import backend
from stoker.messages import log
from stoker.model.checks import check_layers
from stoker.registry import METHODS
from stoker.report import trackers
from stoker.tokenizer import MIN_VOCAB_SIZE, Tokenizer
from stoker.training.budget import Epochs, extend, undo_cooldown
from stoker.training.data_source import (
    REPLAY_FOLDER,
    DataSource,
    SourcePaths,
    TextSource,
    replay_data,
    requested_replay,
    text_tokens,
)
from stoker.training.leaks import ScoredFiles, without_scored
from stoker.training.methods import AUTO, built_in_methods, default_method, method_name, method_named, requested_method
from stoker.training.methods.base import Functions, TrainingMethod
from stoker.training.methods.forgetting import general_text
from stoker.training.pretrained import Continuation, repair_base, requested_base, saved_tokenizer
from stoker.training.recipe import Recipe
from stoker.training.settings import BUDGETS, RunSettings, changeable_keys, is_changeable, section, stack

DEFAULT_TIME = "5m"
_BUDGET_KEYS = [f"train.{budget}" for budget in BUDGETS]
# These name parts, on which other settings depend, so a difference in them is told first.
_PART_KEYS = ("model.mixers", "model.feed_forwards", "optimizer.kind")
_SOURCE_TITLES = {"sources": "the training data", "replay": "--replay"}  # by their keys in the record's `left_out`


@dataclass(frozen=True)
class RunRequest:
    """A `train` command as the user gave it."""

    sources: SourcePaths
    out: Path
    preset: Table  # its settings; empty if none is named
    asked: Table  # the user's own settings, from the file and the flags
    workers: Workers
    local_ranks: int | None = None  # the number of ranks on this machine, if they have been started
    functions: Functions = field(default_factory=dict)


@dataclass(frozen=True)
class ResolvedRun:
    settings: RunSettings
    data: Dataset
    steps: int | None  # None until a time budget has been measured
    samples: int | None = None  # where a budget in passes ends, which may be within the last batch


@contextmanager
def resolve_run(request: RunRequest) -> Iterator[ResolvedRun]:
    """Check a request, claim its folder, and prepare a new run there or find the one that it continues.

    A request that fails the checks writes nothing. The folder stays locked until the block ends.
    """
    resolver, run = _Resolver(request), RunFolder(request.out)
    with run.claim(), reopening():
        yield resolver.with_preset_of(run).resolve(run)


def function_name(function: str | Callable[..., Any], flag: str) -> str:
    """The name by which a run knows a user's function. It is not the code, so one that fails can be repaired."""
    if callable(function):
        return getattr(function, "__name__", type(function).__name__) + "()"
    if not isinstance(function, str):
        raise StokerError(f"{flag} is a function or 'FILE.py:NAME', and not {function!r:.60}.")
    if ":" not in function:  # one of Stoker's own
        return function
    from stoker.engine.user_code import locate

    file, name = locate(function, flag)
    return f"{file}:{name}"


def rank_device(settings: RunSettings, local_rank: int, local_ranks: int) -> torch.device:
    """Each of the ranks on one machine has a GPU of its own."""
    device, asked = hardware.pick_device(settings.train.device), settings.train.device
    if device.type == "mps" and (settings.parallel.distributed or settings.parallel.offload):
        raise StokerError("An Apple GPU trains alone, without the parallel settings. Leave them out.")
    if device.type != "cuda" or local_ranks == 1:
        return device
    if ":" in asked:
        raise StokerError(f"--device {asked} is one GPU. Choose several with CUDA_VISIBLE_DEVICES.")
    if local_ranks > (present := torch.cuda.device_count()):
        raise StokerError(
            f"{local_ranks} ranks need a GPU each, and this machine has {present}. "
            f"The nearest layout that fits is --devices {present}; --device cpu tries this one on the CPU."
        )
    return torch.device("cuda", local_rank)


class _Resolver:
    """Making one checks the request as far as it can be checked before anything is written."""

    def __init__(self, request: RunRequest) -> None:
        self._request = request
        # The planner, the base and the replay each write into the table where their inputs lie.
        self._table = table = stack([{"train": {"time": DEFAULT_TIME}}, request.preset, request.asked])
        self._method_name = requested_method(table)
        method = TrainingMethod if self._method_name == AUTO else method_named(self._method_name)
        self._planner = method.planner(request, table)
        self._base = requested_base(table, bool(request.preset), request.out)
        self._replay = requested_replay(table, request.out, request.sources.exclude)
        if self._base:
            self._base.bundle = method.starting_model(self._base.bundle, table)

        # What chooses the settings that are left open: a base, or else a preset, or else the recipe.
        self._continuation = Continuation(self._base, table) if self._base else None
        self._recipe = None if request.preset or self._base else Recipe(table)
        chooser = self._continuation or self._recipe
        self._settings = settings = chooser.any if chooser else RunSettings.parse(table)
        self._device = rank_device(settings, 0, request.local_ranks or settings.parallel.devices)
        self._dtype = hardware.pick_dtype(settings.train.precision, self._device)
        _check_runnable(settings, self._device)

        self._source = self._planner.open_source(settings, self._base.bundle if self._base else None, self._device)
        self._sources: dict[str, DataSource] = {"sources": self._source}
        if self._replay:
            self._sources["replay"] = self._replay
        self._general_text = general_text(settings)
        self._scored_files = {
            name: ScoredFiles(source.text, settings, _SOURCE_TITLES[name])
            for name, source in self._sources.items()
            if isinstance(source.text, RawText)
        }
        self._removed_passages = False

    def with_preset_of(self, run: RunFolder) -> "_Resolver":
        """If the preset has changed since it began the run in this folder, the request with the preset as it was."""
        record = run.read() if run.folders() else {}
        if "settings" not in record:
            return self
        for file in (resources.files("stoker.config") / "earlier_presets").iterdir():
            is_named = self._request.preset == preset(file.name.removesuffix(".toml"))
            if is_named and self._difference(record, _BUDGET_KEYS):
                earlier = _Resolver(replace(self._request, preset=tomllib.loads(file.read_text(encoding="utf-8"))))
                if not earlier._difference(record, _BUDGET_KEYS):
                    return earlier
        return self

    def resolve(self, run: RunFolder) -> ResolvedRun:
        undo_cooldown(run)
        record = run.read()
        if run.has_saved() and not run.folders():
            raise StokerError(f"The checkpoints of {run.path} are gone. Put them back, or choose another --out.")
        if run.was_extended() or any(each.folders() for each in (run, *run.teacher_runs())):
            self._require_same_command(record, run)
        elif "settings" not in record or self._difference(record) or record.get("left_out", {}) != self._left_out():
            return self._start_run(run)  # nothing was saved, so nothing is lost
        elif isinstance(self._source.text, RawText) and not run.data.exists():
            return self._start_run(run)  # another version may prepare other tokens than the record names
        return self._continue_run(run, record)

    # A new run.

    def _start_run(self, run: RunFolder) -> ResolvedRun:
        run.restart()
        run.write({})
        atomic.remove(run.data)
        if not (_has_budget(self._request.preset) or _has_budget(self._request.asked)):
            log.info("No --time, --tokens, --steps or --epochs was given, so the budget is --time %s.", DEFAULT_TIME)
        for files in self._scored_files.values():
            files.leave_out()
        vocab_limit = self._vocab_limit()
        data, tokenizer = self._prepare_data(run, self._settings, vocab_limit, remove_scored=True)
        self._source.preview(data)
        resolved = _with_budget(self._choose_settings(run, data, tokenizer), data)
        record = {
            "sources": self._source.names,
            "fingerprint": "+".join(source.fingerprint for source in self._sources.values()),
            "base": self._base.identity if self._base else None,
            **self._planner.identity(),
            "request": self._identity(),
            "method_by_recipe": self._method_name == AUTO and resolved.settings.train.method != default_method(data),
            "vocab_limit": vocab_limit,
            "left_out": self._left_out(),
            "removed_passages": self._removed_passages,
            "data": data.identity,
            "steps": resolved.steps,
            "samples": resolved.samples,
            "settings": resolved.settings.model_dump(),
        }
        run.write(record)
        return resolved

    def _vocab_limit(self) -> int:
        limit = USUAL_VOCAB_LIMIT
        if self._recipe:
            card = hardware.nominal_card(self._device, self._dtype)
            limit = self._recipe.vocab_limit(card, self._source.stored_bytes)
        return max(MIN_VOCAB_SIZE, min(limit, self._settings.model.vocab_size or limit))

    def _choose_settings(self, run: RunFolder, data: Dataset, tokenizer: Tokenizer) -> RunSettings:
        """Fill in what had to wait for the data: the model's size, the method and the vocabulary."""
        settings, size = self._settings, tokenizer.vocab_size
        card = hardware.nominal_card(self._device, self._dtype)
        if self._recipe:
            longest = max(data.train.longest_example(), data.val.longest_example()) if data.train.has_replies else 0
            settings = self._recipe.choose(card, size, text_tokens(data), len(data.train), longest)
        if self._continuation:
            settings = self._continuation.choose(card, size, data)
        settings = self._apply_method(settings, data, tokenizer)
        if 0 < settings.model.vocab_size < size:
            raise StokerError(
                f"The tokenizer has {size:,} tokens, more than model.vocab_size={settings.model.vocab_size}. "
                "Lower --vocab-size, or set model.vocab_size=0 to follow the tokenizer."
            )
        settings = settings.changed({"model": {"vocab_size": settings.model.vocab_size or size}})
        if self._base:
            settings = self._base.with_token_rows(settings, data, replay_data(settings, run))
        check_layers(settings.model, settings.kernels, self._device)  # so far it has seen only a first guess
        warn_unless_exportable(settings.model, tokenizer)
        asks_passes = any(section(self._request.asked, "train").get(key) for key in ("epochs", "max_epochs"))
        if asks_passes and "wrap_text" not in section(self._table, "train"):
            settings = settings.changed({"train": {"wrap_text": True}})
        return settings

    def _apply_method(self, settings: RunSettings, data: Dataset, tokenizer: Tokenizer) -> RunSettings:
        name = method_name(settings, data)
        method = method_named(name)
        if not method.accepts(data):
            raise StokerError(
                f"The method {name} cannot learn from this data, which is for {default_method(data)}. "
                "Leave --method out, or give other sources."
            )
        if self._method_name == AUTO:
            self._planner = method.planner(self._request, self._table)
        return self._planner.adjust(settings.changed({"train": {"method": name}}), data, tokenizer, self._device)

    # A stored run.

    def _continue_run(self, run: RunFolder, record: Table) -> ResolvedRun:
        current = _as_stored(self._settings)
        changes = {key: _lookup(current, key) for key in changeable_keys() if key.partition(".")[0] in current}
        settings = RunSettings.parse(record["settings"]).changed(nest(changes))
        for name, files in self._scored_files.items():
            files.leave_out_as_before(record.get("left_out", {}).get(name, []))
        remove_scored = record.get("removed_passages", False) and not run.data.exists()
        data, _ = self._prepare_data(run, settings, record["vocab_limit"], remove_scored)
        if data.identity != record["data"]:
            raise StokerError(f"{run.data} no longer holds the tokens that this run trained on. Restore it.")
        if self._base:
            repair_base(run, settings, self._device, self._base.bundle)
        if difference := self._difference(record):  # only the budget is left to differ
            if record["steps"] is None:  # only teachers have trained
                raise StokerError(
                    f"--out {run.path} holds a run with {difference}. Its teachers are not done, and only a "
                    "finished run takes another budget. Repeat its command to finish it, or choose another --out."
                )
            extend(run, settings, self._settings.train, self._identity(), Epochs(data, settings))
            return self.resolve(run)
        return ResolvedRun(settings, data, record["steps"], record.get("samples"))

    def _require_same_command(self, record: Table, run: RunFolder) -> None:
        if "settings" not in record:
            raise StokerError(f"{run.path / 'run.json'} has lost its settings. Restore it, or choose another --out.")
        # A budget that is only the default or the preset's is no wish for a longer run.
        ignored = _BUDGET_KEYS if _has_budget(self._request.asked) else ()
        if difference := self._difference(record, ignored):
            copies = {"--from": run.start, "--teacher": run.teacher}
            kept = "".join(
                f" Its model from memory is kept, as {flag} {path}." for flag, path in copies.items() if path.exists()
            )
            raise StokerError(
                f"--out {run.path} holds a run with {difference}. Nothing was changed. "
                f"Repeat its command to continue it, or choose another --out.{kept}"
            )

    def _identity(self) -> Table:
        """The settings that were asked for, in one spelling, without those that may change or name the method."""
        current = _as_stored(self._settings)
        keys = sorted(flatten(self._table).keys() - {"train.method"})
        return {key: _lookup(current, key) for key in keys if not is_changeable(key)}

    def _difference(self, record: Table, ignored: Container[str] = ()) -> str | None:
        """Words for the first thing in which a stored run differs from this command, if there is one."""
        if difference := self._method_difference(record):
            return difference
        if record.get("base") != (self._base.identity if self._base else None):
            earlier = section(record["settings"], "base").get("model")
            return f"another base: it started from {earlier} as that was then" if earlier else "no --from"
        if not self._has_fingerprint(record["fingerprint"]):
            return "other text: a source was edited, added, removed, reweighted or put in another order"
        # A setting that only one command spells out is no difference if it has the value that was used.
        stored, current = flatten(record["settings"]) | record["request"], _as_stored(self._settings)
        keys = record["request"].keys() | self._identity().keys()
        for key in sorted(keys, key=lambda key: (key not in _PART_KEYS, key)):
            before, after = stored.get(key), _lookup(current, key)
            if key not in ignored and before != after:
                return f"{key} = {before}, and this command has {after}"
        return None

    def _method_difference(self, record: Table) -> str | None:
        stored, asked = requested_method(record["settings"]), self._method_name
        chosen_by_data = [name for name, method in built_in_methods().items() if method.priority]
        # `auto` stands for any of those, and for the recipe's choice. The data and the settings are compared later.
        if stored == asked or {stored, asked} in [{AUTO, name} for name in chosen_by_data]:
            return self._planner.difference(record)
        if asked == AUTO and record.get("method_by_recipe"):
            return None
        if stored == AUTO:
            return f"another method than {asked}"
        plugin = "" if stored in METHODS else ", from a file that this command does not give as --plugin"
        return f"the method {stored}{plugin}"

    def _has_fingerprint(self, stored: str) -> bool:
        sources, fingerprints = self._sources.values(), stored.split("+")
        return len(sources) == len(fingerprints) and all(map(DataSource.has_fingerprint, sources, fingerprints))

    def _left_out(self) -> dict[str, list[int]]:
        return {name: sorted(files.flags) for name, files in self._scored_files.items() if files.flags}

    # The data.

    def _prepare_data(
        self, run: RunFolder, settings: RunSettings, vocab_limit: int, remove_scored: bool
    ) -> tuple[Dataset, Tokenizer]:
        """Prepare the sources and any replay. Returns the run's own data, and the tokenizer that the model will have.

        With `remove_scored`, passages that the run is scored on are searched for and taken out.
        """
        workers = self._request.workers
        if not self._base:
            data = self._source.prepare(run.data, settings.data, workers, vocab_limit, self._planner.tokenizer)
            return data, data.tokenizer
        data = self._source.prepare(run.data, settings.data, workers, vocab_limit, self._base.bundle.tokenizer)
        self._base.require_ids(data, settings.adapter)
        if remove_scored and self._general_text and isinstance(self._source, TextSource):
            data = self._without(data, Scored(self._general_text), "--general", "sources", run.data)
        tokenizer = saved_tokenizer(self._base.bundle.tokenizer, data)
        if not self._replay:
            return data, tokenizer
        replay = self._replay.prepare_in(run, settings.data, workers, tokenizer)
        self._base.require_ids(replay, settings.adapter, tokenizer)
        if remove_scored:
            validation = Scored.validation_of(data)
            scored = replace(validation, texts=[*validation.texts, *self._general_text])
            title = "the validation text or --general" if self._general_text else "the validation text"
            self._without(replay, scored, title, "replay", run.data / REPLAY_FOLDER)
        return data, saved_tokenizer(tokenizer, replay)

    def _without(self, data: Dataset, scored: Scored, scored_title: str, source: str, out: Path) -> Dataset:
        rest = without_scored(data, scored, scored_title, _SOURCE_TITLES[source], out)
        if rest is not data:
            self._removed_passages = True
        return rest


def _check_runnable(settings: RunSettings, device: torch.device) -> None:
    if not any(getattr(settings.train, budget) for budget in BUDGETS):
        raise StokerError("The run has no budget. Give --time, --tokens, --steps or --epochs.")
    trackers.check(settings.report.tensorboard, settings.report.wandb)
    if settings.tasks.files:
        from stoker.training.task_scoring import task_datasets_of

        task_datasets_of(settings)
    backend.check(settings.kernels, device)
    check_layers(settings.model, settings.kernels, device)


def _has_budget(table: Table) -> bool:
    return any(section(table, "train").get(budget) for budget in BUDGETS)


def _with_budget(settings: RunSettings, data: Dataset) -> ResolvedRun:
    train = settings.train
    if train.epochs:
        budget = Epochs(data, settings).budget(train.epochs)
        return ResolvedRun(settings, data, budget.steps, budget.samples)
    return ResolvedRun(settings, data, settings.steps_for(train.tokens) if train.tokens else train.steps)


def _as_stored(settings: RunSettings) -> Table:
    """The settings as JSON would give them back."""
    return dict(json.loads(json.dumps(settings.model_dump())))


def _lookup(table: Table, key: str) -> Any:
    """The value or the section at a dotted key, or None."""
    value: Any = table
    for part in key.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value
