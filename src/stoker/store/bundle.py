"""A model as Stoker stores it: spec, weights and tokenizer. A checkpoint adds the optimizer's state."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from stoker.errors import StokerError
from stoker.model import ModelSpec
from stoker.store.folder import MANIFEST, read_record, verify
from stoker.store.pieces import StoredTensors
from stoker.store.tokenizer_file import TOKENIZER, read_tokenizer
from stoker.tokenizer import Tokenizer

WEIGHTS, MOMENTS = "model.safetensors", "optimizer.safetensors"


@dataclass(frozen=True)
class Bundle:
    """A stored model's `weights` are read anew each time that one is asked for."""

    spec: ModelSpec
    weights: Mapping[str, Tensor]
    tokenizer: Tokenizer


def file_names(rank: int, ranks: int) -> tuple[str, str]:
    """Where a rank writes its weights and its moments."""
    if ranks == 1:
        return WEIGHTS, MOMENTS
    return f"model-{rank:05d}.safetensors", f"optimizer-{rank:05d}.safetensors"


def write_tensors(path: Path, tensors: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]) -> None:
    # Copies, because safetensors refuses views of one buffer. Tensors that come one at a time are held only once.
    pairs = tensors.items() if isinstance(tensors, Mapping) else tensors
    owned = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in pairs}
    try:
        save_file(owned, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise StokerError(f"Cannot write {path}: {error}. Check the free space on its disk.") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private whatever the umask


def _stored(folder: Path, manifest: Mapping[str, Any], prefix: str) -> StoredTensors:
    return StoredTensors(folder, [name for name in manifest["xxh3_128"] if name.startswith(prefix)], manifest)


def load_bundle(folder: Path) -> Bundle:
    """Its files are verified now, and each weight is read when it is asked for."""
    manifest = read_record(folder / MANIFEST, "stoker-model")
    weights = _stored(folder, manifest, "model")
    verify(folder, manifest, [TOKENIZER])
    tokenizer = read_tokenizer(folder, manifest["tokenizer"])
    weights.verify()
    return Bundle(ModelSpec.parse(manifest["spec"], "model."), weights, tokenizer)


def open_checkpoint(folder: Path) -> tuple[StoredTensors, StoredTensors]:
    """The weights and the moments. Each file is verified when it is first used."""
    manifest = read_record(folder / MANIFEST, "stoker-model")
    return _stored(folder, manifest, "model"), _stored(folder, manifest, "optimizer")
