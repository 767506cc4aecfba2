"""How a mixer sees the rest of the sequence."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from stoker import kernels
from stoker.kernels.packed import round_rows


class SequenceView(Protocol):
    """One layer's access to other positions. The view owns any state; the mixer owns only weights."""

    has_cache: ClassVar[bool]  # whether it holds earlier calls' tokens

    def attend(
        self, qkv: Tensor, kv_heads: int, dropout: float, keys: Tensor | None, salt: int, prefix: Tensor | None = None
    ) -> Tensor:
        """Causal attention of new tokens over themselves and whatever came before them.

        The arguments and the result are those of `kernels.attend`, or with a `prefix` of `kernels.attend_after`.
        """
        ...

    def attend_shared(self, rows: Tensor, scale: float) -> Tensor:
        """If it `has_cache`. rows: (batch, length, heads + 1, size), whose last is every head's key and value."""
        ...

    def scan(self, name: str, op: Callable[..., Tensor], *operands: Any) -> Tensor:
        """One of the kernels' scans or their convolution, whose state goes by `name` in this layer."""
        ...


class RouterStats(NamedTuple):
    """What a training step shares with the layers that have losses of their own, which are the experts'."""

    weights: Tensor  # (batch, length), in fp32: each token's in the loss that is differentiated; 0 without a label
    loads: Tensor  # (layers, experts): the backward pass adds the labelled tokens that chose each


@dataclass(frozen=True)
class FullSequenceView:
    """The view for training and scoring: each row is complete, and nothing is remembered."""

    starts: Tensor | None  # the first position that each token sees; None: the first of its row
    cache_bits: int = 16  # with 8, keys and values are rounded as the engine's cache would round them
    opens_document: Tensor | None = None
    tally: RouterStats | None = None  # only in a training step
    has_cache: ClassVar[bool] = False

    @classmethod
    def of(
        cls,
        tokens: Tensor,
        window: int,
        opens_document: Tensor | None,
        cache_bits: int = 16,
        tally: RouterStats | None = None,
    ) -> Self:
        if opens_document is None and 0 < window < tokens.shape[1]:
            opens_document = torch.zeros_like(tokens, dtype=torch.bool)
        starts = None if opens_document is None else kernels.visible_from(opens_document, window)
        return cls(starts, cache_bits, opens_document, tally)

    def attend(
        self, qkv: Tensor, kv_heads: int, dropout: float, keys: Tensor | None, salt: int, prefix: Tensor | None = None
    ) -> Tensor:
        if self.cache_bits == 8:
            qkv = torch.cat([qkv[:, :, : -2 * kv_heads], _rounded(qkv[:, :, -2 * kv_heads :])], 2)
            prefix = None if prefix is None else _rounded(prefix)
        attend = kernels.attend if prefix is None else partial(kernels.attend_after, prefix)
        return attend(qkv, kv_heads, starts=self.starts, dropout=dropout, keys=keys, salt=salt)

    def attend_shared(self, rows: Tensor, scale: float) -> Tensor:
        raise TypeError("a whole sequence takes each head's own keys and values")

    def scan(self, name: str, op: Callable[..., Tensor], *operands: Any) -> Tensor:
        return op(*operands, opens_document=self.opens_document)


def _rounded(heads: Tensor) -> Tensor:
    levels, scales = round_rows(heads)
    return (levels * scales).to(heads.dtype)
