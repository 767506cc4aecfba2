"""A model as Stoker stores it: spec, weights and tokenizer. A checkpoint adds the optimizer's state."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from stoker.checkpoint.folder import MANIFEST, read_record, seal, staged, verify
from stoker.checkpoint.pieces import StoredTensors
from stoker.checkpoint.tokenizer_file import TOKENIZER, read_tokenizer, write_tokenizer
from stoker.errors import StokerError
from stoker.model import AdapterSettings, ModelSpec
from stoker.quant import Quantization
from stoker.tokenizer import Tokenizer

WEIGHTS, MOMENTS, BASE = "model.safetensors", "optimizer.safetensors", "base.safetensors"


class Origin(NamedTuple):
    """The model that an adapter was made for."""

    name: str
    fingerprint: str


@dataclass(frozen=True)
class Bundle:
    """A stored model's `weights` are read anew each time that one is asked for."""

    spec: ModelSpec
    weights: Mapping[str, Tensor]
    tokenizer: Tokenizer
    origin: Origin | None = None  # with an adapter
    sampling: Mapping[str, Any] = field(default_factory=dict)  # its defaults, as `checkpoint.sampling` describes them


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


def _stored(folder: Path, manifest: Mapping[str, Any], *prefixes: str) -> StoredTensors:
    return StoredTensors(folder, [name for name in manifest["xxh3_128"] if name.startswith(prefixes)], manifest)


def load_bundle(folder: Path) -> Bundle:
    """Its files are verified now, and each weight is read when it is asked for."""
    manifest = read_record(folder / MANIFEST, "stoker-model")
    weights = _stored(folder, manifest, "model", BASE)
    verify(folder, manifest, [TOKENIZER])
    tokenizer = read_tokenizer(folder, manifest["tokenizer"])
    weights.verify()
    spec = ModelSpec.parse(manifest["spec"], "model.").adapted(AdapterSettings.parse(manifest.get("adapter", {})))
    spec = spec.quantized(Quantization.parse(manifest.get("quantization", {})))
    origin = Origin(**manifest["origin"]) if manifest.get("origin") else None
    return Bundle(spec, weights, tokenizer, origin, manifest.get("sampling", {}))


def spec_fields(spec: ModelSpec) -> dict[str, Any]:
    """For a manifest."""
    fields = {"spec": spec.model_dump()} | ({"adapter": spec.adapter.model_dump()} if spec.adapter else {})
    quantization = spec.quantization.model_dump()
    return fields | ({"quantization": quantization} if quantization != Quantization().model_dump() else {})


def write_bundle(bundle: Bundle, out: Path) -> None:
    """A checkpoint without the state of its training."""
    with staged(out) as scratch:
        write_tensors(scratch / WEIGHTS, bundle.weights)
        origin = {"origin": bundle.origin._asdict()} if bundle.origin else {}
        fields = spec_fields(bundle.spec) | origin | {"tokenizer": write_tokenizer(scratch, bundle.tokenizer)}
        if bundle.sampling:
            fields["sampling"] = dict(bundle.sampling)
        seal(scratch, "stoker-model", fields)


def open_checkpoint(folder: Path) -> tuple[StoredTensors, StoredTensors]:
    """The weights and the moments. Each file is verified when it is first used."""
    manifest = read_record(folder / MANIFEST, "stoker-model")
    return _stored(folder, manifest, "model"), _stored(folder, manifest, "optimizer")
