"""The gradient noise scale (McCandlish et al. 2018): the batch beyond which a larger one saves few steps.

The squared norm of a batch's gradient is, on average, |G|² + S / B: that of the true gradient, and the variance of one
sample's over their number. Two sizes of batch give both, and the scale is S / |G|².
"""

import math
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.data.sampler import BatchSource
from stoker.messages import count, log, plural
from stoker.registry import register
from stoker.training.callback import Callback, RunContext
from stoker.training.trainer import Trainer

_WINDOW = 16  # measurements in an estimate: one alone is far too noisy, and the scale grows as the loss falls
_MIN_MEASUREMENTS = 4


class Measurement(NamedTuple):
    signal: float  # |G|²
    noise: float  # S, of one sequence


class _Repeated:
    """Samples `first` to `first + distinct`, over and over. A smaller batch so keeps its shape and its CUDA graph."""

    def __init__(self, rows: BatchSource, first: int, distinct: int) -> None:
        self._rows = rows.rows(first, distinct)

    def rows(self, first: int, count: int) -> tuple[NDArray[Any], ...]:
        return tuple(each.take(np.arange(first, first + count), axis=0, mode="wrap") for each in self._rows)


def _inverse_size(distinct: int, size: int) -> float:
    """Return the sum of the squares of the samples' weights, which is 1 / distinct if that divides the batch."""
    times, extra = divmod(size, distinct)
    return (extra * (times + 1) ** 2 + (distinct - extra) * times**2) / size**2


def measure(trainer: Trainer, first: int, size: int) -> Measurement | None:
    """Measure on a batch and its two halves, at the cost of three steps. Return None if a gradient overflowed."""
    rows = trainer.sampler
    was_training = trainer.model.training
    half = size // 2
    squares = []
    try:
        trainer.model.train()  # dropout is part of the noise
        for start, distinct in ((first, half), (first + half, half), (first, 2 * half)):
            trainer.sampler = _Repeated(rows, start, distinct)
            _, norm = trainer.probe(0, size)
            squares.append(math.nan if norm is None else norm**2)
    finally:
        trainer.sampler = rows
        trainer.model.train(was_training)
    small, large = _inverse_size(half, size), _inverse_size(2 * half, size)
    noise = ((squares[0] + squares[1]) / 2 - squares[2]) / (small - large)
    return Measurement(squares[2] - noise * large, noise) if math.isfinite(noise) else None


def noise_scale(measurements: list[Measurement]) -> float | None:
    """Return the scale in sequences, or None while the true gradient cannot be told from nothing."""
    if len(measurements) < _MIN_MEASUREMENTS:
        return None
    signals, noises = np.array(measurements).T
    if signals.mean() <= 2 * signals.std(ddof=1) / math.sqrt(len(signals)):
        return None
    return float(noises.mean() / signals.mean())


def advice(scale: float | None, batch_size: int, context: int) -> str:
    """A batch of B needs 1 + scale / B times the fewest steps, and 1 + B / scale times the fewest tokens."""
    if scale is None:
        return (
            "The gradient noise scale could not be told: there were few measurements, or the batch is far below it. "
            "Lower report.noise_every, or raise train.batch_size."
        )
    sequences = plural(max(1, round(scale)), "sequence")
    found = f"The gradient noise scale is about {count(scale * context)} tokens, or {sequences}."
    if batch_size < scale / 2:
        saved = 1 - 2 / (1 + scale / batch_size)
        return f"{found} A batch that large would take {saved:.0%} fewer steps than {batch_size} does, for more tokens."
    if batch_size > 2 * scale:
        saved = 1 - 2 / (1 + batch_size / scale)
        return f"{found} A batch that small would take {saved:.0%} fewer tokens than {batch_size} does, for more steps."
    return f"{found} The batch of {batch_size} is near it, which balances steps and tokens."


@register("callback", "noise_scale")
class NoiseScale(Callback):
    """It measures on the samples that come next, and leaves no trace in the training."""

    order = 90

    @staticmethod
    def applies(run: RunContext) -> bool:
        return run.settings.report.noise_every is not None

    def __init__(self, run: RunContext) -> None:
        assert run.settings.report.noise_every
        self._run = run
        self._every = run.settings.report.noise_every
        self._latest: deque[Measurement] = deque(maxlen=_WINDOW)

    def should_sync(self, step: int) -> bool:
        return step % self._every == 0

    def on_sync(self, trainer: Trainer) -> None:
        settings = trainer.settings
        if self.should_sync(trainer.state.step):
            self._measure(trainer)
        if trainer.state.step == self._run.steps:
            log.info("%s", advice(noise_scale(list(self._latest)), settings.train.batch_size, settings.context))

    def _measure(self, trainer: Trainer) -> None:
        trainer.use_average(False)
        step = trainer.state.step
        batch_size = trainer.settings.train.batch_at(step)
        measurement = measure(trainer, trainer.state.cursor, batch_size) if batch_size > 1 else None
        if measurement is None:
            return
        self._latest.append(measurement)
        if scale := noise_scale(list(self._latest)):
            tokens = scale * trainer.settings.context
            self._run.logger.event("noise", step=step, tokens=round(tokens))
            self._run.logger.tracker.scalars(step, {"train/noise_scale_tokens": tokens})
