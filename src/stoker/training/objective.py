"""What the trainer minimises."""

from dataclasses import dataclass
from typing import Protocol, Self

import torch.nn.functional as F
from torch import Tensor

from stoker.model import ForwardContext, Transformer


class Batch(tuple[Tensor, ...]):
    """Tensors with a row for each sequence. `extras` are whatever more an objective needs of its sampler."""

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


class Objective(Protocol):
    """A step computes `loss(model, model(*inputs(batch)), batch)`. In a pipeline, only the last stage has a loss."""

    def inputs(self, batch: Batch) -> tuple[Tensor, ForwardContext]: ...

    def loss(self, model: Transformer, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """A loss *sum* and the number of tokens in it.

        The trainer divides once for the whole step, so every token weighs the same however the batch is cut up.
        """
        ...


def label_weights(objective: Objective, batch: Batch) -> Tensor:
    """Each token's part in the count that the objective returns. Some count sequences, and not tokens."""
    labelled = (batch.targets >= 0).float()
    by_sequence = getattr(objective, "counts_sequences", False)
    return labelled / labelled.sum(1, keepdim=True).clamp(min=1) if by_sequence else labelled


@dataclass(frozen=True)
class CausalLMLoss:
    """Pretraining. With a `separator`, attention does not cross that token into the document before.

    `begin` takes the place of each sequence's first token, so that the model learns to follow it in mid-document.
    """

    separator: int | None = None
    begin: int | None = None
    z_loss: float = 0.0

    def inputs(self, batch: Batch) -> tuple[Tensor, ForwardContext]:
        tokens = batch.tokens if self.begin is None else F.pad(batch.tokens[:, 1:], (1, 0), value=self.begin)
        opens = None if self.separator is None else tokens == self.separator
        return tokens, ForwardContext(opens_document=opens, dropout_seeds=batch.dropout_seeds)

    def loss(self, model: Transformer, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return model.loss(hidden, batch.targets, self.z_loss), (batch.targets >= 0).sum()
