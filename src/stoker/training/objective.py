"""A batch, and the objective that the trainer minimises on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from stoker.data.sampler import BatchSource
from stoker.kernels.cross_entropy import Candidates
from stoker.kernels.dropout import GOLDEN, mix, threshold
from stoker.model import ForwardContext, Transformer


class Batch(tuple[Tensor, ...]):
    """Tensors with a row for each sequence. `extras` are whatever more an objective needs of its sampler."""

    candidates: Candidates | None = None  # of a sampled softmax

    def __new__(cls, tokens: Tensor, targets: Tensor, dropout_seeds: Tensor, *extras: Tensor) -> Self:
        return super().__new__(cls, (tokens, targets, dropout_seeds, *extras))

    @property
    def tokens(self) -> Tensor:
        """(sequences, length)"""
        return self[0]

    @property
    def targets(self) -> Tensor:
        """(sequences, length), negative where there is no label."""
        return self[1]

    @property
    def dropout_seeds(self) -> Tensor:
        """(sequences,)"""
        return self[2]

    @property
    def extras(self) -> tuple[Tensor, ...]:
        return self[3:]


# It cuts tensors with a row for each sequence into the micro-batches of a step.
Split = Callable[[Sequence[Tensor]], Sequence[Sequence[Tensor]]]


class Objective:
    """A step computes `loss(model, model(*inputs(batch)), batch)`. In a pipeline, only the last stage has a loss."""

    supports_cuda_graph = True  # false if it waits for the device, or reads Python values that change between steps
    reuses_weights = False  # it may read the layers' weights, whose gradients then cannot end on a side stream
    held_bytes = 0  # the device memory that it keeps for the whole run, such as a teacher's weights
    token_bytes = 0  # the device memory that it needs for each token of a micro-batch, beyond a fused loss's
    phase_starts: tuple[float, ...] = ()  # the shares of the run, in rising order, at which it takes another form
    phases_differ_in_shape = False  # only the shapes of `step_inputs` tell them apart, and choose a step's CUDA graph

    def set_phase(self, phase: int) -> None:
        """Take the form that holds once `phase` of the `phase_starts` have passed. Each has its own CUDA graph."""

    def step_inputs(self, rows: BatchSource, samples: range, own: range) -> Sequence[Tensor]:
        """The tensors of a step, on the host. The step has `samples` of `rows`, and this rank takes `own` of those."""
        return Batch(*map(torch.from_numpy, rows.rows(own.start, len(own))))

    def micro_batches(self, step_inputs: Sequence[Tensor], split: Split, data_rank: int) -> list[Batch]:
        """Cut up what `step_inputs` gave, which is on the device by then."""
        return [Batch(*micro_batch) for micro_batch in split(step_inputs)]

    def inputs(self, batch: Batch) -> tuple[Tensor, ForwardContext]:
        return batch.tokens, ForwardContext(dropout_seeds=batch.dropout_seeds)

    def loss(self, model: Transformer, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return a loss *sum* and the number of terms in it, both as tensors of no dimensions.

        The trainer divides once for the whole step, so every token weighs the same however the batch is cut up.
        """
        raise NotImplementedError

    def label_weights(self, batch: Batch) -> Tensor:
        """Each token's part in the count that `loss` returns, (sequences, length). The routers' losses follow it."""
        return (batch.targets >= 0).float()


@dataclass(frozen=True)
class CausalLMLoss(Objective):
    """Cross-entropy on running text. With a `separator`, attention does not cross that token into the document before.

    `begin` takes the place of each sequence's first token, so that the model learns to follow it in mid-document.
    """

    separator: int | None = None
    begin: int | None = None
    z_loss: float = 0.0

    def inputs(self, batch: Batch) -> tuple[Tensor, ForwardContext]:
        tokens = batch.tokens if self.begin is None else F.pad(batch.tokens[:, 1:], (1, 0), value=self.begin)
        opens_document = None if self.separator is None else tokens == self.separator
        return tokens, ForwardContext(opens_document=opens_document, dropout_seeds=batch.dropout_seeds)

    def loss(self, model: Transformer, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return model.loss(hidden, batch.targets, self.z_loss), (batch.targets >= 0).sum()


def with_input_noise(tokens: Tensor, dropout_seeds: Tensor, share: float, is_special: NDArray[np.bool_]) -> Tensor:
    """Put another token of the same row in the place of each of a `share` of `tokens`, as the row's seed decides.

    Those that `is_special` marks in the vocabulary neither go nor come, so documents keep their boundaries. All are on
    the host, where NumPy is much the faster at this size.
    """
    noisy, length = tokens.numpy().copy(), tokens.shape[1]
    words = mix(mix(~dropout_seeds.numpy())[:, None] + np.arange(length, dtype=np.int32) * GOLDEN)
    rows, columns = np.nonzero(words < threshold(share))
    distances = 1 + mix(words[rows, columns]) % (length - 1)
    old, new = noisy[rows, columns], noisy[rows, (columns + distances) % length]
    noisy[rows, columns] = np.where(is_special[old] | is_special[new], old, new)
    return torch.from_numpy(noisy)
