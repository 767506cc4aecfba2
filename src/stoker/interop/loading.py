"""Open any kind of MODEL: a run, a checkpoint, a Hugging Face or peft folder, a hub name, or a model in memory."""

import difflib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Protocol, runtime_checkable

from torch import nn

from stoker.checkpoint.atomic import MANIFEST, DamageError, holds
from stoker.checkpoint.bundle import Bundle, load_bundle
from stoker.checkpoint.run_folder import RunFolder, RunStatus
from stoker.corpus import Source, local_path
from stoker.errors import StokerError
from stoker.interop import hub, huggingface, peft
from stoker.interop.peft import ADAPTER_CONFIG, INCLUDED_BASE
from stoker.messages import log
from stoker.model import ModelSpec
from stoker.model.adapters.merging import Merged
from stoker.tokenizer.huggingface import CONFIG, read_json

_reopening = ContextVar("reopening", default=False)
_unsaved: ContextVar[Mapping[Path, Bundle] | None] = ContextVar("unsaved", default=None)


@runtime_checkable
class InMemoryModel(Protocol):
    """What `stoker.load` returns. The user may have trained it further since."""

    def to_bundle(self) -> Bundle: ...


Model = Source | InMemoryModel


def model_name(model: Model) -> str:
    """What messages call it."""
    return "The loaded model" if isinstance(model, InMemoryModel) else os.fspath(model)


def open_model(model: Model, *, merge: bool = True) -> Bundle:
    """A run gives its best checkpoint. With `merge`, a LoRA comes as the plain model that computes the same."""
    if isinstance(model, nn.Module):
        raise StokerError("Give the model that `load` returned and not its network, which has no tokenizer.")
    bundle = model.to_bundle() if isinstance(model, InMemoryModel) else _open(model)
    return merged(bundle) if merge else bundle


def read_spec(model: Model) -> ModelSpec:
    """The spec alone, with any LoRA merged. Of a Hugging Face model it reads only config.json."""
    if not isinstance(model, InMemoryModel):
        name, path = os.fspath(model), local_path(model)
        config = None
        if (path / CONFIG).is_file():
            config = path / CONFIG
        elif not path.exists() and isinstance(model, str) and (repository := hub.repository(name)):
            config = hub.download_config(repository)
        if config:
            return huggingface.spec_in(read_json(config), name)
    return open_model(model).spec


@contextmanager
def before_saving(bundles: Mapping[Path, Bundle]) -> Iterator[None]:
    """Let each of these paths open as its model, which is still in memory and is yet to be written there."""
    token = _unsaved.set(bundles)
    try:
        yield
    finally:
        _unsaved.reset(token)


@contextmanager
def reopening() -> Iterator[None]:
    """For a command that has opened its models once, and so has already said which of them are unfinished."""
    token = _reopening.set(True)
    try:
        yield
    finally:
        _reopening.reset(token)


def merged(bundle: Bundle) -> Bundle:
    """With a LoRA, and the rows of an adapter's tokens, added into the weights."""
    if not (bundle.spec.adapter.low_rank or bundle.spec.adapter.tokens):
        return bundle
    weights = Merged(bundle.spec, bundle.weights)
    return replace(bundle, spec=weights.spec, weights=weights, origin=None)


def _open(model: Source, as_base: bool = False, revision: str | None = None) -> Bundle:
    name = os.fspath(model)
    path = local_path(name)
    unsaved = _unsaved.get()
    if unsaved and path in unsaved:
        return unsaved[path]
    run = RunFolder(path)
    if run.exists():
        return _open_run(run)
    if (path / CONFIG).is_file() or (path / ADAPTER_CONFIG).is_file():
        return _open_folder(path, name, as_base)
    manifest = path / MANIFEST  # if it is damaged, the weights beside it tell that this is a checkpoint
    if holds(manifest, "stoker-model") or (manifest.is_file() and any(path.glob("model*.safetensors"))):
        bundle = load_bundle(path)
        if (owner := RunFolder(path.resolve().parent.parent)).exists():
            _warn_if_unfinished(owner, owner.status(), path.resolve().name)
        return bundle
    if path.exists():
        raise StokerError(f"{path} is not a model. {_advice(path)}")
    if isinstance(model, str) and (repository := hub.repository(name)):
        folder = hub.download(repository, revision)
        return _open_folder(folder, name, as_base or _is_whole(folder))  # whatever else the cache has beside it
    near = difflib.get_close_matches(path.name, [folder.name for folder in path.parent.glob("*/")], 1)
    hint = f"Did you mean {path.with_name(near[0])}? " if near else ""
    raise StokerError(f"The model {path} does not exist. {hint}Give a run folder, or a hub name as owner/name.")


def _is_whole(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and any(folder.glob("model*.safetensors"))


def _open_folder(folder: Path, name: str, as_base: bool) -> Bundle:
    """A folder that holds both a whole model and an adapter is the adapter's base."""
    whole = _is_whole(folder)
    if not (folder / ADAPTER_CONFIG).is_file() or (as_base and whole):
        return huggingface.read_folder(folder, name)
    if as_base:
        raise StokerError(f"{name} is an adapter itself. Merge it with `stoker export`, and name that.")
    config = peft.read_config(folder, name)
    named = config.base_model_name_or_path
    beside = [folder] if whole else [path for path in (folder / INCLUDED_BASE, folder / named) if path.is_dir()]
    source = str(beside[0]) if beside else named
    if whole:
        log.warning(
            "%s holds a whole model and an adapter, which is applied to it. If the model has it merged in already, "
            "move %s away.",
            name,
            ADAPTER_CONFIG,
        )
    try:
        base = merged(_open(source, as_base=True, revision=config.revision))
    except StokerError as error:
        keys = "base_model_name_or_path" + (" and revision" if config.revision else "")
        raise StokerError(
            f"{name} is an adapter, and the base that its {ADAPTER_CONFIG} names in {keys} does not open. {error}"
        ) from None
    if base.spec.adapter:
        raise StokerError(f"{name} is an adapter, and its base {source} has a {base.spec.adapter.kind} of its own.")
    if base.spec.quantization:
        raise StokerError(
            f"{name} is an adapter, and its base {source} is quantised. Name the original in its {ADAPTER_CONFIG}."
        )
    path = local_path(source)
    return peft.read_folder(folder, name, config, base, str(path.resolve()) if path.exists() else source)


def _advice(path: Path) -> str:
    """What to give in place of a path that is no model."""
    if path.suffix.lower() == ".gguf":
        return "Stoker writes GGUF files, but does not read them. Give the model that it was made from."
    if path.is_file() and path.with_name(CONFIG).is_file():
        return f"Give its folder, {path.parent}."
    if any(path.glob("*.safetensors")):
        return f"It has weights, but it has no {CONFIG}."
    return "Give a run folder, a checkpoint or a Hugging Face folder."


def _open_run(run: RunFolder) -> Bundle:
    """Its best checkpoint that is intact. It changes nothing, because a job may be training there."""
    damage: dict[Path, DamageError] = {}
    status = run.status()
    # Listed anew each time, since that job may prune. A manifest that is damaged may have been the best one's.
    while untried := [path for path in _unranked_first(run, status) if path not in damage]:
        try:
            bundle = load_bundle(untried[0])
        except DamageError as error:
            damage[untried[0]] = error
            continue
        findings = [error.finding for path, error in damage.items() if path.exists()]
        name, owner = untried[0].name, untried[0].parent.parent
        if any(owner == teacher.path for teacher in run.teacher_runs()):
            name += f" of its teacher {owner.name}"
        elif owner != run.path:
            name += f" of {owner.name}, the model that had finished before the run was extended"
        elif (run.path / "best").is_symlink() and not (run.path / "best").exists():
            findings.append(f"The best checkpoint of {run.path} is gone")
        for finding in findings:
            log.warning("%s. Using %s.", finding, name)
        _warn_if_unfinished(run, status, name)
        return bundle
    if damage:
        raise next(iter(damage.values()))
    if run.has_saved():
        raise StokerError(f"The checkpoints of {run.path} are gone. Put them back, or give one's own folder.")
    if status.finished:
        raise StokerError(f"The run {run.path} has no checkpoint, since it was trained with checkpoint.save=false.")
    raise StokerError(f"The run {run.path} has no checkpoint yet: it {status.describe()}. {_next_step(status)}")


def _unranked_first(run: RunFolder, status: RunStatus) -> list[Path]:
    """An extension first undoes the cool-down, so until it finishes, the model that had finished competes."""
    ranked = run.ranked() if status.finished else run.ranked_with_earlier_ends()
    return [path for path in run.folders() if path not in ranked] + ranked


def _warn_if_unfinished(run: RunFolder, status: RunStatus, checkpoint: str) -> None:
    if _reopening.get() or status.finished:
        return
    if status.state == "stopped" and status.reason == "callback":
        log.info("A callback stopped the run %s at step %s. Using %s.", run.path, f"{status.step:,}", checkpoint)
    else:
        log.warning(
            "The run %s is unfinished: it %s. Using %s. %s", run.path, status.describe(), checkpoint, _next_step(status)
        )


def _next_step(status: RunStatus) -> str:
    if status.state == "training":
        return "Open it again when it has finished."
    if status.state == "failed":
        return "`stoker report` shows the cause. Once that is mended, the same `train` command continues the run."
    return "Continue it with the same `train` command."
