"""A sampled softmax for pretraining (Jean et al. 2015): a token is scored against some candidates, not all tokens.

Consecutive sequences of a batch form a group, which shares its candidates. Every target of the group is one. The others
are drawn by priority sampling (Duffield et al. 2007), and the exponential of each one's logit is divided by its
probability of being drawn, so the softmax's sum is estimated without bias.

The host draws them with the batch, from the group's targets and its first dropout seed. So they are the same however
the batch is divided among ranks and micro-batches. A step without candidates takes the full softmax. Those are the
run's last steps, and any in which a group has too many different targets.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.data.sampler import BatchSource
from stoker.kernels.cross_entropy import Candidates, sampled_cross_entropy
from stoker.messages import log, plural
from stoker.model import ForwardContext, ModelSpec, Transformer, flops_per_token
from stoker.training.methods import AUTO, method_named, requested_method
from stoker.training.objective import Batch, Objective, Split
from stoker.training.settings import RunSettings

_GROUP_TOKENS = 32_768  # a larger group has more different targets, and so needs more candidates
_SURVEYED_TOKENS, _SURVEYED_GROUPS = 2**22, 256  # the most that are read to count tokens and different targets
_POWER = 0.75  # of a token's count, to give its weight (Mikolov et al. 2013)
_DRAWN_SHARE = 1 / 16  # of the vocabulary, beside a usual group's targets
_MOST_SHARE = 0.5  # of the vocabulary, past which sampling does not pay
_LEAST_SAVING = 1 / 6  # of a step's FLOPs, which makes up for the noise that sampling adds


class CandidateSampler:
    """Chooses `count` different tokens, among which are all of a group's targets."""

    def __init__(self, weights: NDArray[np.float64], count: int) -> None:
        """`weights` has a positive number for each token of the vocabulary, which is larger than `count`."""
        self.count = count
        self.most_targets = count - max(2, count // 16)  # with fewer left to draw, the estimate would be too noisy
        self._weights = weights

    def draw(self, is_target: NDArray[np.bool_], seed: int) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """Return the candidates in rising order, and for each the log of one over its probability of being one."""
        # Unlike its distributions, NumPy's bit generators give the same numbers in every release.
        uniform = (np.random.PCG64(seed % 2**32).random_raw(len(self._weights)) >> 11).view(np.int64) / 2**53
        keys = uniform / self._weights
        keys = np.where(is_target, -1 - keys, keys)
        order = np.argpartition(keys, self.count)
        ids = np.sort(order[: self.count])
        # Whatever the other keys are, a token is chosen if its own is below the first that was left out.
        probabilities = np.minimum(1, keys[order[self.count]] * self._weights[ids])
        probabilities[is_target[ids]] = 1
        return ids, -np.log(probabilities).astype(np.float32)


class SampledLoss(Objective):
    """The cross-entropy `full`, estimated from candidates. A step's last two inputs are their ids and their biases."""

    phases_differ_in_shape = True

    def __init__(self, full: Objective, sampler: CandidateSampler, settings: RunSettings) -> None:
        self._full = full
        self._sampler = sampler
        self._settings = settings
        self._group_size = group_size(settings)
        self._is_sampling = True
        if share := settings.train.full_softmax:
            self.phase_starts = (1 - share,)

    def set_phase(self, phase: int) -> None:
        self._is_sampling = phase == 0

    def step_inputs(self, rows: BatchSource, samples: range, own: range) -> Sequence[Tensor]:
        if not self._is_sampling:
            return [*self._full.step_inputs(rows, samples, own), *self._as_tensors([])]
        # Every rank reads the whole batch, since it may share a group, and since all must take the same softmax.
        arrays = rows.rows(samples.start, len(samples))
        _, targets, seeds, *_ = arrays
        first, end = own.start - samples.start, own.stop - samples.start
        size = self._group_size
        masks = _target_masks(targets, size, self._settings.model.vocab_size)
        drawn = []
        if max(map(np.count_nonzero, masks)) <= self._sampler.most_targets:
            own_groups = range(first // size, math.ceil(end / size))
            drawn = [self._sampler.draw(masks[group], int(seeds[group * size])) for group in own_groups]
        return [*(torch.from_numpy(array[first:end]) for array in arrays), *self._as_tensors(drawn)]

    def _as_tensors(self, drawn: Sequence[tuple[NDArray[Any], NDArray[Any]]]) -> tuple[Tensor, Tensor]:
        """The ids and the biases, each (groups, candidates)."""
        shape = (len(drawn), self._sampler.count)
        ids = np.array([ids for ids, _ in drawn], np.int64).reshape(shape)
        biases = np.array([bias for _, bias in drawn], np.float32).reshape(shape)
        return torch.from_numpy(ids), torch.from_numpy(biases)

    def micro_batches(self, step_inputs: Sequence[Tensor], split: Split, data_rank: int) -> list[Batch]:
        *batch, ids, biases = step_inputs
        micro_batches = self._full.micro_batches(batch, split, data_rank)
        if not len(ids):
            return micro_batches
        rows, length = batch[0].shape
        first = data_rank * rows % self._group_size  # counted from the start of this rank's first group
        for micro_batch in micro_batches:
            end = first + len(micro_batch.tokens)
            # A pipeline may add rows without labels, which join the last group.
            rows_by_group = Counter(min(row // self._group_size, len(ids) - 1) for row in range(first, end))
            groups = slice(min(rows_by_group), max(rows_by_group) + 1)
            sizes = [count * length for count in rows_by_group.values()]
            micro_batch.candidates = Candidates(ids[groups], biases[groups], sizes)
            first = end
        return micro_batches

    def inputs(self, batch: Batch) -> tuple[Tensor, ForwardContext]:
        return self._full.inputs(batch)

    def loss(self, model: Transformer, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        if batch.candidates is None:
            return self._full.loss(model, hidden, batch)
        hidden, head = model.head_operands(hidden)
        cap, z_loss = model.spec.logit_cap, self._settings.train.z_loss
        loss = sampled_cross_entropy(hidden, head, batch.targets, batch.candidates, cap=cap, z_loss=z_loss)
        return loss, (batch.targets >= 0).sum()


def _target_masks(targets: NDArray[np.int64], size: int, vocab_size: int) -> list[NDArray[np.bool_]]:
    """For each group of `size` rows, which tokens are among its targets."""
    masks = []
    for first in range(0, len(targets), size):
        mask = np.zeros(vocab_size + 1, np.bool_)  # the last place is for the positions without a label
        mask[np.maximum(targets[first : first + size], -1)] = True
        masks.append(mask[:-1])
    return masks


# Sizing.


def group_size(settings: RunSettings) -> int:
    """The sequences that share their candidates. A batch's last group may have fewer."""
    train = settings.train
    groups = math.ceil(settings.step_tokens / _GROUP_TOKENS)
    return min(train.batch_size, train.softmax_group or math.ceil(train.batch_size / groups))


def _candidate_count(settings: RunSettings, vocab_size: int, usual: float, many: float) -> int | None:
    """For groups with these numbers of different targets. None if the full softmax is the better."""
    if asked := settings.train.softmax_candidates:
        return asked if asked < vocab_size else None
    drawn = _DRAWN_SHARE * vocab_size
    count = 128 * math.ceil(max(usual + drawn, many + drawn / 2) / 128)  # whole tiles of the kernel
    return count if count <= _MOST_SHARE * vocab_size else None


def with_sampled_softmax(full: Objective, rows: BatchSource, settings: RunSettings) -> Objective:
    """Size the candidates by the run's first samples. If sampling would not pay, say so, and return `full`."""
    if settings.parallel.tensor > 1:  # it is not refused, since any run may continue in any layout
        log.warning("The softmax is not sampled, because parallel.tensor splits the head among the ranks.")
        return full
    vocab_size, size = settings.model.vocab_size, group_size(settings)
    groups = min(_SURVEYED_GROUPS, math.ceil(_SURVEYED_TOKENS / (size * settings.context)))
    targets = rows.rows(0, groups * size)[1]
    different = np.count_nonzero(_target_masks(targets, size, vocab_size), axis=1)
    usual = round(different.mean())
    count = _candidate_count(settings, vocab_size, usual, float(np.quantile(different, 0.99)))
    found = f"about {usual:,} different targets in {plural(size, 'sequence')}"
    if count is None:
        log.info(f"Softmax: not sampled, which would not pay with a vocabulary of {vocab_size:,} and {found}")
        return full

    token_counts = np.bincount(targets[targets >= 0], minlength=vocab_size)
    sampler = CandidateSampler((token_counts + 1.0) ** _POWER, count)
    log.info(f"Softmax: sampled, with {count:,} candidates for {found}")
    if (crowded := np.mean(different > sampler.most_targets)) > 0.1:
        log.warning(
            f"train.softmax_candidates={count} is too few for {crowded:.0%} of the groups of sequences, whose steps "
            "take the slower full softmax. Raise it, or set it to 0."
        )
    return SampledLoss(full, sampler, settings)


def logits_share(settings: RunSettings, spec: ModelSpec) -> float:
    """The share of all logits that a run of `spec` should compute if it samples, before its data is known."""
    vocab_size, tokens = spec.vocab_size, group_size(settings) * settings.context
    if not vocab_size or settings.parallel.tensor > 1:
        return 1.0
    # Heaps' law, as fitted to English, and levelling off at the vocabulary.
    different = -vocab_size * math.expm1(-2.7 * tokens**0.75 / vocab_size)
    count = _candidate_count(settings, vocab_size, different, different) or vocab_size
    full_share = settings.train.full_softmax
    return full_share + (1 - full_share) * count / vocab_size


def saved_flops(settings: RunSettings, spec: ModelSpec) -> float:
    """The part of `flops_per_token` that sampling should save."""
    return 6 * spec.width * spec.vocab_size * (1 - logits_share(settings, spec))


def suits(settings: RunSettings, vocab_size: int) -> bool:
    """Whether a run on text could set `train.sampled_softmax`, and should be the better for it."""
    name = requested_method(settings.model_dump())
    if name != AUTO and not method_named(name).supports_sampled_softmax:
        return False
    spec = settings.trained_spec.model_copy(update={"vocab_size": settings.model.vocab_size or vocab_size})
    return saved_flops(settings, spec) >= _LEAST_SAVING * flops_per_token(spec)
