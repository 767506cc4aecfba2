"""A model as Stoker stores it: spec, weights and tokenizer. A checkpoint adds the optimizer's state.

An adapter's run writes its frozen base once, and each of its checkpoints has a hard link to that file.
"""

import filecmp
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from stoker.checkpoint import storage
from stoker.checkpoint.atomic import MANIFEST, PARTIAL, DamageError, link, read_record, remove, seal, staged, verify
from stoker.checkpoint.run_folder import RunFolder
from stoker.checkpoint.storage import StoredTensors
from stoker.checkpoint.tokenizer_file import read_tokenizer, write_tokenizer
from stoker.errors import StokerError
from stoker.model import AdapterSettings, ModelSpec, frozen_table
from stoker.quant import Quantization
from stoker.tokenizer import Tokenizer
from stoker.tokenizer.huggingface import TOKENIZER

WEIGHTS, OPTIMIZER_STATE, BASE = "model.safetensors", "optimizer.safetensors", "base.safetensors"
# The keys of generation_config.json that samplers other than transformers' have too.
SAMPLER_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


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
    sampling: Mapping[str, Any] = field(default_factory=dict)  # its defaults, under the keys of generation_config.json
    family: str | None = None  # the `model_type`, if it was read from a Hugging Face folder


class LazyWeights(Mapping[str, Tensor]):
    """Each weight is made when it is asked for, so that a caller who converts them holds the model only once."""

    def __init__(self, names: Iterable[str], read: Callable[[str], Tensor]) -> None:
        self._names, self._read = dict.fromkeys(names), read

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._read(name)


def sampler_defaults(sampling: Mapping[str, Any]) -> dict[str, Any]:
    """A model's sampling defaults for a sampler that has no `do_sample`, and is greedy at a temperature of 0.

    Only a `do_sample` that is spelt out as false asks for that: most base models' files say nothing about sampling.
    """
    defaults = {key: sampling[key] for key in SAMPLER_KEYS if key in sampling}
    if "top_k" in defaults:
        defaults["top_k"] = max(0, int(defaults["top_k"]))  # vLLM spells "no limit" as -1
    if sampling.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults


def file_names(rank: int, world_size: int) -> tuple[str, str]:
    """Where a rank writes its weights and its optimizer's state."""
    if world_size == 1:
        return WEIGHTS, OPTIMIZER_STATE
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
    """The spec as a manifest has it."""
    fields = {"spec": spec.model_dump()}
    if spec.adapter:
        fields["adapter"] = spec.adapter.model_dump()
    if spec.quantization.model_dump() != Quantization().model_dump():
        fields["quantization"] = spec.quantization.model_dump()
    return fields


def write_bundle(bundle: Bundle, out: Path) -> None:
    """A checkpoint without the state of its training."""
    with staged(out) as scratch:
        write_tensors(scratch / WEIGHTS, bundle.weights)
        fields = spec_fields(bundle.spec)
        if bundle.origin:
            fields["origin"] = bundle.origin._asdict()
        fields["tokenizer"] = write_tokenizer(scratch, bundle.tokenizer)
        if bundle.sampling:
            fields["sampling"] = dict(bundle.sampling)
        seal(scratch, "stoker-model", fields)


def open_checkpoint(folder: Path) -> tuple[StoredTensors, StoredTensors]:
    """The weights and the optimizer's state. Each file is verified when it is first used."""
    manifest = read_record(folder / MANIFEST, "stoker-model")
    return _stored(folder, manifest, "model"), _stored(folder, manifest, "optimizer")


def _base_manifest(run: RunFolder) -> dict[str, Any]:
    return read_record(run.base / MANIFEST, "stoker-base")


def open_base(run: RunFolder) -> StoredTensors:
    return StoredTensors(run.base, [BASE], _base_manifest(run))


def has_base(run: RunFolder) -> bool:
    try:
        open_base(run).verify()
    except DamageError:
        return False
    return True


def base_dtypes(spec: ModelSpec, weights: Mapping[str, Tensor]) -> dict[str, torch.dtype]:
    """Bytes if packed, and otherwise the source's own, for which one matrix stands for all. The widest come first."""
    table, usual = frozen_table(spec), weights["embedding.weight"].dtype
    dtypes = {name: usual if info.role not in ("gain", "bias") else weights[name].dtype for name, info in table.items()}
    dtypes |= {name: torch.uint8 for name, info in table.items() if info.packing}
    return dict(sorted(dtypes.items(), key=lambda pair: -pair[1].itemsize))


def base_bytes(spec: ModelSpec, dtypes: Mapping[str, torch.dtype]) -> int:
    return sum(math.prod(info.stored_shape) * dtypes[name].itemsize for name, info in frozen_table(spec).items())


def write_base(
    run: RunFolder,
    spec: ModelSpec,
    weights: Mapping[str, Tensor],
    dtypes: Mapping[str, torch.dtype],
    origin: Origin,
    device: torch.device,
) -> None:
    """Write the frozen weights of an adapter's run one at a time, packing them on `device`."""
    table = frozen_table(spec)

    def data() -> Iterator[memoryview]:
        for name, dtype in dtypes.items():
            yield table[name].stored(weights[name], device).to("cpu", dtype).flatten().view(torch.uint8).numpy().data

    header = storage.encode_header((name, dtype, table[name].stored_shape) for name, dtype in dtypes.items())
    remove(run.base)
    with staged(run.base) as scratch:
        sums = storage.write_file(scratch / BASE, header, data())
        fields = {"origin": origin._asdict(), "headers": {BASE: sums["header"]}}
        seal(scratch, "stoker-base", fields, {BASE: sums["file"]})


def relink_base(run: RunFolder) -> None:
    """Link the run's base, which must be intact, into each checkpoint whose own copy is damaged or gone."""
    manifest = _base_manifest(run)
    checkpoints = [checkpoint for each in (run, *run.earlier_ends()) for checkpoint in each.folders()]
    for checkpoint in checkpoints:
        with suppress(DamageError):
            checksums = read_record(checkpoint / MANIFEST, "stoker-model")["xxh3_128"]
            if checksums.get(BASE) == manifest["xxh3_128"][BASE] and not _has_same_base(checkpoint, run):
                new = checkpoint / f".{BASE}{PARTIAL}"
                new.unlink(missing_ok=True)
                link(run.base / BASE, new)
                new.replace(checkpoint / BASE)


def _has_same_base(checkpoint: Path, run: RunFolder) -> bool:
    own, kept = checkpoint / BASE, run.base / BASE
    return own.is_file() and (own.samefile(kept) or filecmp.cmp(own, kept, shallow=False))


def link_base(run: RunFolder, checkpoint: Path) -> tuple[dict[str, str], dict[str, Any]]:
    """Returns the file's checksums, as `write_file` does, and its origin."""
    manifest = _base_manifest(run)
    link(run.base / BASE, checkpoint / BASE)
    return {"file": manifest["xxh3_128"][BASE], "header": manifest["headers"][BASE]}, manifest["origin"]
