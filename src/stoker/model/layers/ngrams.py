"""Hashed n-gram embeddings (Huang et al. 2025): vectors for a token with the few before it, added to its own."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker import kernels
from stoker.model.context import ForwardContext
from stoker.model.spec import ModelSpec
from stoker.model.sublayer import parameter
from stoker.model.view import SequenceView

# A polynomial hash modulo a prime, whose products fit 64 bits. Stored tables depend on both numbers.
_PRIME, _BASE = 2**31 - 1, 1_327_217_885


class NgramEmbedding(nn.Module):
    """The tables for 2 tokens, 3 tokens and so on lie one above another. They start at zero.

    The context's `earlier_tokens` are (batch, length, order - 1): for each token, the one before it, the one before
    that, and so on, or -1 before the start of its document. A view of whole rows can find them itself.
    """

    def __init__(self, spec: ModelSpec, std: float) -> None:
        """`std` is the token embedding's, which sets the size of its steps."""
        super().__init__()
        self.rows, self.tables = spec.ngram_rows, spec.ngram_order - 1
        self.weight = parameter(
            "embedding", self.tables * self.rows, spec.width, std=std, split="first", special_init=_zeros
        )

    def forward(self, tokens: Tensor, view: SequenceView, context: ForwardContext) -> Tensor:
        earlier = context.earlier_tokens
        if earlier is None:
            if view.has_cache:
                raise ValueError("a model with n-gram tables needs the context's earlier_tokens beside a cache")
            earlier = view.scan("ngrams", partial(earlier_tokens, self.tables), tokens[..., None])
        hashed, rows = tokens.long(), []
        for table in range(self.tables):
            hashed = (hashed * _BASE + earlier[..., table]) % _PRIME
            rows.append(hashed % self.rows + table * self.rows)
        vectors = kernels.embed(torch.stack(rows), self.weight)
        return vectors.squeeze(0) if self.tables == 1 else vectors.sum(0)


def _zeros(width: int, depth: float) -> Tensor:
    return torch.zeros(width)


def earlier_tokens(count: int, tokens: Tensor, opens_document: Tensor | None) -> Tensor:
    """From whole rows of tokens, (batch, length, 1)."""
    shifted = [tokens[..., 0]]
    for _ in range(count):
        before = F.pad(shifted[-1][:, :-1], (1, 0), value=-1)
        shifted.append(before if opens_document is None else before.masked_fill(opens_document, -1))
    return torch.stack(shifted[1:], 2)
