"""How a mixer sees the rest of the sequence."""

from typing import Protocol

from torch import Tensor

from stoker import kernels


class SequenceView(Protocol):
    """One layer's access to other positions. The view owns any state; the mixer owns only weights."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        """Causal attention of new tokens over themselves and whatever came before them.

        q: (batch, length, heads, size). k, v: (batch, length, kv_heads, size). Returns q's shape.
        """
        ...


class WholeSequence:
    """The view for training and scoring: each row is complete, and nothing is remembered."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        return kernels.attend(q, k, v, dropout)
