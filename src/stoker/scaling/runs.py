"""A sweep's folder: its data, its design, and its runs, each of which is trained once."""

import csv
import io
import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stoker.checkpoint import atomic
from stoker.checkpoint.run_folder import RunFolder
from stoker.config import Table, flatten
from stoker.corpus import Sources
from stoker.data import Dataset, only_prepared, prepare
from stoker.data.inputs import check_apart
from stoker.errors import StokerError
from stoker.messages import count, log
from stoker.training import recipe
from stoker.training.api import train
from stoker.training.callback import NotFiniteError
from stoker.training.data_source import text_tokens
from stoker.training.settings import RunSettings, is_changeable, section, stack

DESIGN = "sweep.json"
_FORMAT, _LOCK = "stoker-sweep", ".lock"
_WORTH_SAVING = 120.0  # seconds; a shorter run starts again if it is interrupted
NEEDS_VALIDATION = "Runs are compared by their loss on validation text."
_QUIET = {"eval": {"samples": 0}, "report": {"tensorboard": False}, "checkpoint": {"keep": 1}}


def require_pretraining(asked: Table, command: str) -> None:
    for name in ("base", "adapter", "distill", "reinforce", "ensemble"):
        if section(asked, name):
            raise StokerError(f"`{command}` is for models that train from scratch, so it takes no {name} settings.")


def read_design(path: Path) -> Table:
    """Empty unless `path` is a sweep's folder."""
    if not (path / DESIGN).is_file():
        return {}
    try:
        design = json.loads((path / DESIGN).read_bytes())
    except ValueError:
        design = None
    if not isinstance(design, dict) or design.get("format") != _FORMAT or "request" not in design:
        raise StokerError(f"{path / DESIGN} is damaged, or not a sweep's. Restore it, or choose another folder.")
    return design


class SweepFolder:
    """Use it inside `claim`. `asked` is the user's settings, and `request` whatever else decides the runs."""

    def __init__(self, path: Path, asked: Table, request: Table) -> None:
        self.path, self._changeable = path, {key: value for key, value in flatten(asked).items() if is_changeable(key)}
        deciding = {key: value for key, value in flatten(asked).items() if key not in self._changeable}
        self._request = json.loads(json.dumps(request | deciding))
        self.design: Table = {}

    @contextmanager
    def claim(self) -> Iterator[None]:
        if not (self.path.is_dir() and (read_design(self.path) or atomic.contents(self.path) == [_LOCK])):
            atomic.require_vacant(self.path)
        self.path.mkdir(parents=True, exist_ok=True)
        with atomic.take_lock(self.path / _LOCK, f"Another sweep is running in {self.path}. Choose another --out."):
            self.design = read_design(self.path)
            then, now = self.design.get("request", {}), self._request
            changed = [key for key in sorted(then | now) if then.get(key) != now.get(key)]
            if changed and self.design.get("losses"):
                raise StokerError(
                    f"--out {self.path} holds a sweep with {changed[0]} = {then.get(changed[0])}, and this command has "
                    f"{now.get(changed[0])}. Nothing was changed. Repeat its command, or choose another --out."
                )
            if changed:  # no run has finished, so nothing is lost
                for name in ("data", "runs"):
                    atomic.remove(self.path / name)
                self.design = {}
                self.store(format=_FORMAT, recipe=recipe.VERSION, request=now, losses={})
            elif not self.design.get("losses"):
                self.store(recipe=recipe.VERSION)
            yield

    def store(self, **fields: Any) -> None:
        self.design |= fields
        atomic.replace_text(self.path / DESIGN, json.dumps(self.design, indent=1) + "\n")

    def data(
        self, sources: Sources, val: Sources | None, settings: Table, vocab_size: Callable[[float], int]
    ) -> Dataset:
        """Prepared for all runs. If the settings leave it open, `vocab_size` gives that for a text of some tokens."""
        if prepared := only_prepared(sources, val):
            if settings:
                raise StokerError(f"{prepared} is already prepared, so data.{next(iter(settings))} cannot change.")
            check_apart(self.path, [prepared])
        elif settings.get("tokenizer", "bpe") in ("bpe", "unigram") and not settings.get("vocab_size"):
            first = self._prepare(sources, val, settings, self.design.get("vocab_size") or vocab_size(math.inf))
            if "runs" not in self.design and (size := vocab_size(text_tokens(first))) < first.tokenizer.vocab_size:
                log.info("The text is too small for models that suit this vocabulary, so it gets one of %d.", size)
                atomic.remove(self.path / "data")
                self._prepare(sources, val, settings, size)
        else:
            prepare(sources, self.path / "data", val=val, settings={"data": settings})
        data = Dataset(prepared or self.path / "data")
        if not len(data.val):
            raise StokerError(f"{NEEDS_VALIDATION} {data.folder} has none. Prepare it without data.val_fraction=0.")
        if self.design["losses"] and self.design["identity"] != data.identity:
            raise StokerError(f"--out {self.path} holds a sweep on other data. Choose another --out.")
        self.store(data=str(prepared.resolve()) if prepared else "data", identity=data.identity)
        return data

    def _prepare(self, sources: Sources, val: Sources | None, settings: Table, vocab_size: int) -> Dataset:
        self.store(vocab_size=vocab_size)
        prepare(sources, self.path / "data", val=val, settings={"data": settings | {"vocab_size": vocab_size}})
        return Dataset(self.path / "data")

    def loss(self, run: Table, place: str, preset: str | None = None) -> float:
        """The validation loss at the end of a run of the design. NaN if it diverged."""
        if (name := run["name"]) not in self.design["losses"]:
            saving = {"checkpoint": {"save": run["seconds"] > _WORTH_SAVING}, "eval": {"every_steps": 2**62}}
            earlier = {} if preset else self._earlier_recipe(run)
            settings = flatten(stack([earlier, run["settings"], _QUIET, saving])) | self._changeable
            level = log.level
            log.info("%s: %s parameters, %s tokens", place, count(run["parameters"]), count(run["tokens"]))
            log.setLevel(max(level, logging.WARNING))
            try:
                data, out = self.path / self.design["data"], self.path / "runs" / name
                loss: float | None = train(data, out, preset=preset, settings=settings).val_loss
            except NotFiniteError:
                loss = None
                log.warning("%s diverged.", name)
            finally:
                log.setLevel(level)
            self.store(losses=self.design["losses"] | {name: loss})
            if RunFolder(out).last_event("finish").get("reason"):  # the run took the signal, and had no step left
                raise KeyboardInterrupt
        return self.design["losses"][name] or math.nan

    def _earlier_recipe(self, run: Table) -> Table:
        """In a sweep that an earlier recipe began, that recipe's choices, from the finished run that is most alike."""
        finished = [each for each in self.design["runs"] if each["name"] in self.design["losses"]]
        if self.design.get("recipe") == recipe.VERSION or not finished:
            return {}
        if RunFolder(self.path / "runs" / run["name"]).folders():  # it continues with those that it stored
            return {}
        alike = min(finished, key=lambda each: sum(abs(math.log(each[k] / run[k])) for k in ("parameters", "tokens")))
        used = RunSettings.parse(RunFolder(self.path / "runs" / alike["name"]).read()["settings"]).model_dump()
        for key in ("weight_decay", "adamw_decay"):  # they follow the tokens of a step
            if used["optimizer"][key]:
                used["optimizer"][key] *= (run["tokens"] / run["steps"]) / (alike["tokens"] / alike["steps"])
        train = {key: value for key, value in used["train"].items() if not is_changeable(f"train.{key}")}
        model = {key: used["model"][key] for key in ("qk_norm", "rope_base")}
        return {"model": model, "train": train, "optimizer": used["optimizer"], "schedule": used["schedule"]}

    def write_table(self, name: str, columns: Sequence[str], runs: Sequence[Mapping[str, Any]]) -> None:
        """Of those that have finished."""
        losses, text = self.design["losses"], io.StringIO()
        rows = [[*(run[key] for key in columns), losses[run["name"]]] for run in runs if run["name"] in losses]
        csv.writer(text, lineterminator="\n").writerows([[*columns, "loss"], *rows])
        atomic.replace_text(self.path / name, text.getvalue())
