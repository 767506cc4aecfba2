"""The base of an adapter's run, which the run keeps so that it opens without the model that it came from."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stoker.checkpoint import base
from stoker.checkpoint.bundle import Origin
from stoker.checkpoint.run_folder import RunFolder
from stoker.checkpoint.saving import require_space
from stoker.interop import open_model
from stoker.messages import log
from stoker.model import trained_table
from stoker.model.adapters.merging import fingerprint
from stoker.parallel.context import DistContext
from stoker.training.base import open_start, starting_weights
from stoker.training.settings import RunSettings


def kept_base(
    run: RunFolder, settings: RunSettings, start: Mapping[str, Tensor], device: torch.device, ranks: DistContext
) -> Mapping[str, Tensor]:
    """`start`, with its frozen weights read from the run, so that every job and rank has the same bits."""
    if not settings.checkpoint.save:
        return start
    if ranks.is_main and not base.has_base(run):
        _write(run, settings, start, device)
        base.mend_checkpoints(run)
    ranks.barrier()
    layers: list[Any] = [base.open_base(run).trusted(), start]
    return ChainMap(*layers)


def mend_base(run: RunFolder, settings: RunSettings, device: torch.device) -> None:
    """Before anything judges the run's checkpoints, since damage to the one file that they share spoils them all."""
    if not (settings.adapter and run.folders()):
        return
    if not base.has_base(run) and (start := open_start(settings)):
        log.warning("%s is missing or damaged. Writing it again from %s.", run.base, settings.base.model)
        _write(run, settings, starting_weights(start, settings.model, start.tokenizer), device)
    base.mend_checkpoints(run)


def _write(run: RunFolder, settings: RunSettings, start: Mapping[str, Tensor], device: torch.device) -> None:
    spec, name = settings.model, settings.base.model or ""
    continues = next(iter(trained_table(spec))) in start  # an adapter, whose base is then this run's too
    origin = open_model(name, merge=False).origin if continues else Origin(name, fingerprint(spec, start))
    dtypes = base.stored_dtypes(spec, start)
    require_space(run.path, base.base_bytes(spec, dtypes))
    base.write_base(run, spec, start, dtypes, origin or Origin("", ""), device)
