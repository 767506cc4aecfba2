"""What the trainer minimises."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from stoker.model import Transformer


class Batch(NamedTuple):
    tokens: Tensor  # (sequences, length)
    targets: Tensor  # (sequences, length), negative where there is no label
    dropout_keys: Tensor  # (sequences,)


# Returns a loss *sum* and the number of tokens in it. The trainer divides once for the whole step, so
# every token weighs the same however the batch is cut up.
Objective = Callable[[Transformer, Batch], tuple[Tensor, Tensor]]


def next_token(model: Transformer, batch: Batch) -> tuple[Tensor, Tensor]:
    return model(batch.tokens, batch.targets, dropout_keys=batch.dropout_keys), (batch.targets >= 0).sum()
