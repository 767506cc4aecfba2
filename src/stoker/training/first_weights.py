"""The weights that a new model starts from: random ones, with induction heads and bigram statistics if asked."""

import time
from collections.abc import Collection, Iterator
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stoker import hardware, kernels
from stoker.data.sampler import BatchSource
from stoker.model import initial_weights, parameter_table
from stoker.model.induction import InductionCircuit
from stoker.optim.rules.muon import orthogonalize
from stoker.training.settings import RunSettings

_EMBEDDING, _HEAD = "embedding.weight", "head.weight"
_COUNTED_SHARE = 0.7  # of an embedding's size, that comes from the counts
_COUNTED_HEAD, _COPYING_HEAD = 0.015, 0.02  # the sizes of the head's two parts
# A tied table starts so small that Adam's first steps would erase it. So it is made larger, and the last norm smaller.
_TIED_SCALE, _TIED_NORM_SCALE = 5.0, 0.3
_ITERATIONS = 3


class FirstWeights:
    """Gives whole fp32 weights by name. They depend only on the settings, the seed and the run's first samples."""

    def __init__(self, settings: RunSettings, sampler: BatchSource, device: torch.device) -> None:
        self._settings, self._sampler, self._device = settings, sampler, device
        self.seconds = 0.0  # spent on counting bigrams, which is training time

    def __call__(self, names: Collection[str], seed: int) -> Iterator[tuple[str, Tensor]]:
        spec, train = self._settings.model, self._settings.train
        weights = initial_weights(spec, seed, self._device, names)
        if not (train.induction_heads or train.bigram_tokens):
            yield from weights
            return
        table = parameter_table(spec)
        std = table[_EMBEDDING].std * (_TIED_SCALE if spec.tied_head else 1.0)
        circuit = InductionCircuit(spec, seed, std) if train.induction_heads else None
        for name, weight in weights:
            if name == _EMBEDDING:
                weight = std * self._unit_embedding(seed)
            elif name == _HEAD:
                if train.bigram_tokens:
                    weight = _COUNTED_HEAD * self._bigram_factors[1]
                if circuit:  # a token that the circuit copies raises its own logit
                    weight += _COPYING_HEAD * self._unit_embedding(seed)
            elif name == "norm.weight" and spec.tied_head:
                weight *= _TIED_NORM_SCALE
            if circuit:
                circuit.write_into(name, table[name], weight)
            yield name, weight

    def _unit_embedding(self, seed: int) -> Tensor:
        spec = self._settings.model
        ((_, random),) = initial_weights(spec, seed, self._device, [_EMBEDDING])
        random /= parameter_table(spec)[_EMBEDDING].std
        if not self._settings.train.bigram_tokens:
            return random
        return (1 - _COUNTED_SHARE**2) ** 0.5 * random + _COUNTED_SHARE * self._bigram_factors[0]

    @cached_property
    def _bigram_factors(self) -> tuple[Tensor, Tensor]:
        start = time.perf_counter()
        spec, device = self._settings.model, self._device if self._device.type == "cuda" else torch.device("cpu")
        rows = -(-self._settings.train.bigram_tokens // self._settings.context)
        tokens, targets = (torch.from_numpy(ids.astype(np.int32)).to(device) for ids in self._sampler.rows(0, rows)[:2])
        labelled = targets >= 0
        before, after = bigram_factors(tokens[labelled], targets[labelled], spec.vocab_size, spec.width)
        hardware.synchronize(device)
        self.seconds = time.perf_counter() - start
        return before.to(self._device), after.to(self._device)


def bigram_factors(first: Tensor, second: Tensor, vocab_size: int, width: int) -> tuple[Tensor, Tensor]:
    """Two tables, (vocabulary, width), whose product is large where one token tends to follow another.

    They span the leading singular vectors of the bigrams' positive pointwise mutual information (Levy and Goldberg
    2014), which subspace iteration finds. A row has a root mean square of 1, or is zero if its token was not seen.
    """
    bigrams, counts = torch.unique(first.long() * vocab_size + second, return_counts=True)
    rows, columns = bigrams // vocab_size, bigrams % vocab_size
    unigrams = torch.bincount(first, minlength=vocab_size) + 1.0
    smoothed = unigrams**0.75 / (unigrams**0.75).sum()
    lift = counts / (unigrams[rows] * smoothed[columns])
    information = torch.log1p(lift / 4) * counts / (counts + 1)  # a bigram that was seen once is weak evidence
    matrix, transposed = (
        _Sparse(rows, columns, information, vocab_size),
        _Sparse(columns, rows, information, vocab_size),
    )

    generator = torch.Generator(first.device).manual_seed(0)
    right = torch.randn(vocab_size, width, generator=generator, device=first.device)
    with kernels.use("reference"):  # used once, so not worth compiling
        for _ in range(_ITERATIONS):
            left = orthogonalize(matrix.times(right)[None], polar_express=True)[0]
            right = orthogonalize(transposed.times(left)[None], polar_express=True)[0]
    return F.rms_norm(left, (width,), eps=1e-12), F.rms_norm(right, (width,), eps=1e-12)


class _Sparse:
    """A square sparse matrix. Unlike those of PyTorch's sparse tensors on a GPU, its products are deterministic."""

    def __init__(self, rows: Tensor, columns: Tensor, values: Tensor, size: int) -> None:
        rows, order = rows.sort(stable=True)
        self._columns, self._values = columns[order], values[order]
        self._offsets = torch.searchsorted(rows, torch.arange(size, device=rows.device))

    def times(self, dense: Tensor) -> Tensor:
        return F.embedding_bag(self._columns, dense, self._offsets, mode="sum", per_sample_weights=self._values)
