"""Open any kind of MODEL, and export it."""

import os
import re
from pathlib import Path

from stoker.corpus import Source, local_path
from stoker.errors import StokerError
from stoker.interop import huggingface
from stoker.messages import log
from stoker.store.bundle import Bundle, load_bundle
from stoker.store.folder import MANIFEST, require_vacant
from stoker.store.run import RunFolder


def open_model(model: Source) -> Bundle:
    """A run folder (its best checkpoint), one checkpoint, a Hugging Face folder, or a hub name."""
    name = os.fspath(model)
    path = local_path(name)
    run = RunFolder(path)
    if run.exists():
        if best := run.best():
            if (path / "best").is_symlink() and not (path / "best").exists():
                log.warning("The best checkpoint of %s is gone. Using %s.", path, best.name)
            return load_bundle(best)
        if run.has_saved():
            raise StokerError(f"The checkpoints of {path} are gone. Put them back, or give one's own folder.")
        raise StokerError(f"The run {path} has no checkpoint yet. Continue it with the same `train` command.")
    if (path / huggingface.CONFIG).is_file():
        return huggingface.read_folder(path, name)
    if (path / MANIFEST).is_file() and (path / "model.safetensors").is_file():
        return load_bundle(path)
    if path.exists():
        raise StokerError(f"{path} is not a model. Give a run folder, a checkpoint or a Hugging Face folder.")
    # A mistyped folder should not be sent to the hub, so only owner/name is looked up there.
    if isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not path.parent.exists():
        return huggingface.read_folder(huggingface.download(name), name)
    raise StokerError(f"The model {path} does not exist. Give a run folder, or a hub name as owner/name.")


def export(model: Source, out: Source, *, format: str = "hf") -> Path:
    """Write `model` as a folder that transformers' AutoModelForCausalLM and AutoTokenizer load."""
    if format != "hf":
        raise StokerError(f"Unknown export format '{format}'. The one format is hf.")
    folder = local_path(out)
    require_vacant(folder)
    huggingface.write_folder(open_model(model), folder)
    return folder
