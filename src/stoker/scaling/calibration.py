"""This machine's device as a card, by measuring it."""

from dataclasses import replace
from functools import cache
from statistics import mean
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stoker import hardware, kernels
from stoker.config import Table
from stoker.cost_model import step_time
from stoker.hardware.cards import Card
from stoker.kernels.backend import wants_triton
from stoker.messages import log
from stoker.scaling.design import Designer
from stoker.training.objective import CausalLMLoss
from stoker.training.settings import RunSettings, stack
from stoker.training.sizing import workload
from stoker.training.trainer import Trainer
from stoker.training.warmup import warm_up

# A model that is large enough to fill the device, and its batch.
_ON_A_GPU = {"vocab_size": 16384, "layers": 4, "width": 768, "context": 1024}, 16
_ELSEWHERE = {"vocab_size": 1024, "layers": 2, "width": 128, "context": 128}, 8
_SECONDS, _TIMED_RUNS = 1.0, 5
_WATTS = {"cuda": 300.0, "mps": 40.0, "cpu": 100.0}  # of a device that is not listed


class _RandomRows:
    def __init__(self, vocab_size: int, context: int) -> None:
        self._vocab_size, self._context = vocab_size, context

    def rows(self, first: int, count: int) -> tuple[NDArray[Any], ...]:
        ids = np.random.default_rng(first).integers(self._vocab_size, size=(count, self._context + 1))
        return ids[:, :-1], ids[:, 1:], np.zeros(count, np.int32)


def measured_card(device: torch.device, dtype: torch.dtype) -> Card:
    """Its rates are those of a matmul and a copy. A few real steps then correct what the model makes of them."""
    log.info("Measuring %s.", hardware.describe(device))
    card, fused = hardware.nominal_card(device, dtype), wants_triton(device)
    if not card.bandwidth:
        source = torch.ones(2**26 if device.type == "cuda" else 2**24, device=device)
        target = torch.empty_like(source)
        copy = 2 * source.nbytes / hardware.best_seconds(lambda: torch.neg(source, out=target), device)
        rates = {"flops": hardware.peak_flops(device, dtype), "bandwidth": copy / step_time.COPY, "sustained": 1.0}
        card = replace(card, **rates, watts=_WATTS[device.type], fp8=hardware.has_fp8(device))  # type: ignore[arg-type]
    model, batch = _ON_A_GPU if fused else _ELSEWHERE
    train = {"batch_size": batch, "precision": hardware.precision_of(dtype)}
    settings = RunSettings.parse({"model": model, "train": train})
    seconds, micro_batch_size = _timed_step(settings, device, _SECONDS)
    work = replace(workload(settings, dtype.itemsize, fused), micro_batch_size=micro_batch_size)
    return replace(card, pace=seconds / sum(step_time.step_time(work, card)))


def _timed_step(settings: RunSettings, device: torch.device, seconds: float) -> tuple[float, int]:
    """Its seconds, and the micro-batch that it had."""
    if device.type == "cpu":
        hardware.keep_freed_memory()  # as a run does
    train = settings.train  # documents' boundaries take other kernels, and more of them
    objective = CausalLMLoss(0 if train.mask_documents else None, 0 if train.begin_sequences else None, train.z_loss)
    with kernels.use(settings.kernels), hardware.current(device), torch.enable_grad():
        trainer = Trainer(settings, _RandomRows(settings.model.vocab_size, settings.context), device, objective)
        return warm_up(trainer, seconds), trainer.micro_batch_size


def retimed(runs: list[Table], designer: Designer, device: torch.device) -> list[Table]:
    """A sweep's runs, with their seconds corrected by real steps of those that are under way at even intervals.

    A model of large kernels says little about small ones, whose time goes to launches and to Python.
    """

    @cache
    def slowness(index: int) -> float:
        run = runs[index]
        table = stack([run["settings"], {"model": {"vocab_size": run["vocab_size"]}}])
        settings = designer.settings(table, run["tokens"])
        return float(_timed_step(settings, device, _SECONDS / 2)[0] * run["steps"] / run["seconds"])

    ends = np.cumsum([run["seconds"] for run in runs])
    moments = ends[-1] * (np.arange(_TIMED_RUNS) + 0.5) / _TIMED_RUNS
    sizes = [(run["parameters"], run["tokens"]) for run in runs]  # runs that differ only in their rate share a timing
    pace = mean(slowness(sizes.index(sizes[index])) for index in np.searchsorted(ends, moments))
    return [run | {"seconds": pace * run["seconds"]} for run in runs]
