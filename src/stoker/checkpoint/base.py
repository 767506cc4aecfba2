"""The frozen weights of an adapter's run. They are written once, and each checkpoint has a hard link to them."""

import filecmp
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stoker.checkpoint import folder, tensor_file
from stoker.checkpoint.bundle import BASE, Origin
from stoker.checkpoint.folder import MANIFEST, PARTIAL, DamageError
from stoker.checkpoint.pieces import StoredTensors
from stoker.checkpoint.run_folder import RunFolder
from stoker.model import ModelSpec, frozen_table


def _manifest(run: RunFolder) -> dict[str, Any]:
    return folder.read_record(run.base / MANIFEST, "stoker-base")


def open_base(run: RunFolder) -> StoredTensors:
    return StoredTensors(run.base, [BASE], _manifest(run))


def has_base(run: RunFolder) -> bool:
    try:
        open_base(run).verify()
    except DamageError:
        return False
    return True


def stored_dtypes(spec: ModelSpec, weights: Mapping[str, Tensor]) -> dict[str, torch.dtype]:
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
    """One weight at a time, packed on `device`."""
    table = frozen_table(spec)

    def data() -> Iterator[memoryview]:
        for name, dtype in dtypes.items():
            yield table[name].stored(weights[name], device).to("cpu", dtype).flatten().view(torch.uint8).numpy().data

    header = tensor_file.encode_header((name, dtype, table[name].stored_shape) for name, dtype in dtypes.items())
    folder.remove(run.base)
    with folder.staged(run.base) as scratch:
        sums = tensor_file.write_file(scratch / BASE, header, data())
        fields = {"origin": origin._asdict(), "headers": {BASE: sums["header"]}}
        folder.seal(scratch, "stoker-base", fields, {BASE: sums["file"]})


def mend_checkpoints(run: RunFolder) -> None:
    """Link the run's base, which must be sound, into each checkpoint whose own copy is damaged or gone."""
    manifest, runs = _manifest(run), [run, *run.earlier_ends()]
    for checkpoint in (checkpoint for each in runs for checkpoint in each.folders()):
        with suppress(DamageError):
            checksums = folder.read_record(checkpoint / MANIFEST, "stoker-model")["xxh3_128"]
            if checksums.get(BASE) == manifest["xxh3_128"][BASE] and not _is_sound(checkpoint, run):
                (new := checkpoint / f".{BASE}{PARTIAL}").unlink(missing_ok=True)
                folder.link(run.base / BASE, new)
                new.replace(checkpoint / BASE)


def _is_sound(checkpoint: Path, run: RunFolder) -> bool:
    own, kept = checkpoint / BASE, run.base / BASE
    return own.is_file() and (own.samefile(kept) or filecmp.cmp(own, kept, shallow=False))


def link_base(run: RunFolder, checkpoint: Path) -> tuple[dict[str, str], dict[str, Any]]:
    """Returns the file's checksums, as `write_file` does, and its origin."""
    manifest = _manifest(run)
    folder.link(run.base / BASE, checkpoint / BASE)
    return {"file": manifest["xxh3_128"][BASE], "header": manifest["headers"][BASE]}, manifest["origin"]
