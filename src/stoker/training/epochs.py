"""Passes over a run's own data, counted in the sequences that the trainer draws.

A pass draws every packed sequence of examples, every window of text or every prompt's group once. Padding and
replayed sequences are no part of it. In a weighted mixture it draws as many sequences, and the weights divide them.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.data import Dataset
from stoker.data.mixture import MixtureComponent, effective_tokens, report_epochs
from stoker.data.packing import Examples, PackedRows
from stoker.data.sampler import BatchSource, take_turns, windows_in_a_pass
from stoker.messages import log
from stoker.training.methods.sft import require_replies
from stoker.training.settings import RunSettings

MANY_EPOCHS = 30  # past this, a model that trains from scratch only memorises
MANY_TUNING_EPOCHS = 10  # and past this, one that is continued


@dataclass(frozen=True)
class Budget:
    steps: int
    samples: int | None = None  # where its last pass ends, which may be within the last batch; None: at its end


class Epochs:
    def __init__(self, data: Dataset, settings: RunSettings) -> None:
        self._settings, context = settings, settings.context
        self._replay_share = settings.base.replay_share if settings.base.replay else 0.0
        self._unit = settings.reinforce.group if settings.reinforce.reward else 1  # the sequences that go together
        sources = data.mixture or [MixtureComponent("", len(data.train), 1.0)]
        if settings.reinforce.reward:
            sizes = [data.manifest["train"]["documents"] * self._unit * context]
        elif data.train.has_replies:
            if not len(examples := Examples(data.train, context)):
                require_replies(examples, "training", context, settings.model.context)
            packed = PackedRows(examples, context, 0, data.mixture)
            sizes = [sequences * context for sequences in packed.sequences]
        elif settings.train.wrap_text:
            sizes = [windows_in_a_pass(source.tokens, context) * context for source in sources]
        else:
            sizes = [source.tokens for source in sources]
        # Each source has the size of its sequences here, and so includes its padding.
        kept = [replace(source, tokens=size) for source, size in zip(sources, sizes, strict=True) if size]
        whole = sum(source.share for source in kept)
        self._sources = [replace(source, share=source.share / whole) for source in kept]
        self._weighted, self._sequences = bool(data.mixture), sum(sizes) / context

    @property
    def pass_tokens(self) -> float:
        """The tokens that the trainer counts in one pass, with the padding and the replayed sequences."""
        return self._sequences * self._settings.context / (1 - self._replay_share)

    def budget(self, epochs: float) -> Budget:
        """The fewest steps that make this many passes."""
        return self._budget_for(epochs * self._sequences)

    def limit(self) -> Budget | None:
        """That of `train.max_epochs`. Weights that favour a small source reach it sooner."""
        if not (epochs := self._settings.train.max_epochs):
            return None
        return self._budget_for(epochs * effective_tokens(self._sources) / self._settings.context)

    def _budget_for(self, own_sequences: float) -> Budget:
        wanted = self._unit * max(1, math.ceil(round(own_sequences / self._unit, 6)))  # 1.1 * 50 is over 55
        samples = bisect_left(range(int(wanted / (1 - self._replay_share)) + 2), wanted, key=self._own)
        return Budget(bisect_left(range(samples + 1), samples, key=self._settings.train.samples_by), samples)

    def _own(self, samples: int) -> int:
        """How many of the first `samples` are not replayed."""
        if not self._replay_share:
            return samples
        (source,), (turn,) = take_turns(np.array([samples], np.uint64), (self._replay_share, 1 - self._replay_share))
        return int(turn) if source else samples - int(turn)

    def passes(self, budget: Budget) -> float:
        return self._own(budget.samples or self._settings.train.samples_by(budget.steps)) / self._sequences

    def source_passes(self, budget: Budget) -> dict[str, float]:
        """Empty unless the sources have weights."""
        tokens = self._own_tokens(budget)
        return {source.name: source.epochs(tokens) for source in self._sources if self._weighted}

    def _own_tokens(self, budget: Budget) -> float:
        return self.passes(budget) * self._sequences * self._settings.context

    def report(self, budget: Budget) -> None:
        """Tell how often each source is repeated, and warn of many passes that nobody has asked for."""
        settings, passes = self._settings, self.passes(budget)
        many = MANY_TUNING_EPOCHS if settings.base.model else MANY_EPOCHS
        if self._weighted:
            report_epochs(self._sources, self._own_tokens(budget), "in this run")
        elif passes > many and not (budget.samples or settings.reinforce.reward):
            log.warning(
                "This budget makes %s passes over the data, and past about %d a model mostly memorises it. "
                "Add data, or give the budget in passes with --epochs.",
                f"{passes:,.0f}",
                many,
            )


class UpTo:
    """Rows whose labels end where the budget does, so that a last batch with room to spare repeats no example.

    The batch keeps its shape. Rows beyond it, which a run reaches if the guard has left some out, are whole again.
    """

    def __init__(self, rows: BatchSource, samples: int, batch_end: int) -> None:
        self._rows, self._spare = rows, (samples, batch_end)

    def rows(self, first: int, count: int) -> tuple[NDArray[Any], ...]:
        tokens, targets, *others = self._rows.rows(first, count)
        start, stop = self._spare
        if first < stop and start < first + count:
            indices = np.arange(first, first + count)[:, None]
            targets = np.where((start <= indices) & (indices < stop), -1, targets)
        return tokens, targets, *others
