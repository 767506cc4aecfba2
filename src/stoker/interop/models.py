"""Open any kind of MODEL, and export it."""

import difflib
import os
from pathlib import Path

from stoker.corpus import Source, local_path
from stoker.errors import StokerError
from stoker.interop import hub, huggingface
from stoker.interop.records import CONFIG
from stoker.messages import log
from stoker.store.bundle import Bundle, load_bundle
from stoker.store.folder import MANIFEST, DamageError, holds, require_vacant
from stoker.store.run import RunFolder


def open_model(model: Source) -> Bundle:
    """A run folder (its best checkpoint), one checkpoint, a Hugging Face folder, or a hub name."""
    name = os.fspath(model)
    path = local_path(name)
    run = RunFolder(path)
    if run.exists():
        return _open_run(run)
    if (path / CONFIG).is_file():
        return huggingface.read_folder(path, name)
    manifest = path / MANIFEST  # if it is damaged, the weights beside it tell that this is a checkpoint
    if holds(manifest, "stoker-model") or (manifest.is_file() and any(path.glob("model*.safetensors"))):
        return load_bundle(path)
    if path.exists():
        raise StokerError(f"{path} is not a model. {_advice(path)}")
    if isinstance(model, str) and (repository := hub.repository(name)):
        return huggingface.read_folder(hub.download(repository), name)
    near = difflib.get_close_matches(path.name, [folder.name for folder in path.parent.glob("*/")], 1)
    hint = "".join(f"Did you mean {path.with_name(folder)}? " for folder in near)
    raise StokerError(f"The model {path} does not exist. {hint}Give a run folder, or a hub name as owner/name.")


def _advice(path: Path) -> str:
    if (path / "adapter_config.json").is_file():
        return "It is an adapter: merge it into its base model first."
    if path.is_file() and path.with_name(CONFIG).is_file():
        return f"Give its folder, {path.parent}."
    if any(path.glob("*.safetensors")):
        return f"It has weights, but it has no {CONFIG}."
    return "Give a run folder, a checkpoint or a Hugging Face folder."


def _open_run(run: RunFolder) -> Bundle:
    """Its best checkpoint that is sound. It changes nothing, because a job may be training there."""
    damage: dict[Path, DamageError] = {}
    # Listed anew each time, since that job may prune. A manifest that is damaged may have been the best one's.
    while untried := [path for path in _unranked_first(run) if path not in damage]:
        try:
            bundle = load_bundle(untried[0])
        except DamageError as error:
            damage[untried[0]] = error
            continue
        findings = [error.finding for path, error in damage.items() if path.exists()]
        if (run.path / "best").is_symlink() and not (run.path / "best").exists():
            findings.append(f"The best checkpoint of {run.path} is gone")
        for finding in findings:
            log.warning("%s. Using %s.", finding, untried[0].name)
        return bundle
    if damage:
        raise next(iter(damage.values()))
    if run.has_saved():
        raise StokerError(f"The checkpoints of {run.path} are gone. Put them back, or give one's own folder.")
    raise StokerError(f"The run {run.path} has no checkpoint yet. Continue it with the same `train` command.")


def _unranked_first(run: RunFolder) -> list[Path]:
    folders, ranked = run.folders(), run.ranked()
    return [path for path in folders if path not in ranked] + ranked


def export(model: Source, out: Source, *, format: str = "hf") -> Path:
    """Write `model` as a folder that transformers' AutoModelForCausalLM and AutoTokenizer load."""
    if format != "hf":
        raise StokerError(f"Unknown export format '{format}'. The one format is hf.")
    folder = local_path(out)
    require_vacant(folder)
    huggingface.write_folder(open_model(model), folder)
    return folder
