"""The head's rows for the candidates of a sampled softmax.

    heads[g, c] = weight[ids[g, c]]        d_weight[t] = Σ d_heads[g, places[g, t]] over the groups g that have t

It is `embed`, but a group's ids are all different and their places are known, so the gradient needs no sort.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import Pointer, Scalar, launch, row_tile
from stoker.kernels.gpu.library import custom_op


@triton.jit(do_not_specialize=["groups", "count", "vocab", "stride"])
def _candidate_rows_backward_kernel(
    d_weight: Pointer,
    d_heads: Pointer,
    places: Pointer,
    groups: Scalar,
    count: Scalar,
    vocab: Scalar,
    stride: Scalar,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Each program writes BLOCK_M whole rows of d_weight. A place of `count` means that the group lacks the token."""
    token = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.arange(0, BLOCK_N)[None, :]
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for group in range(groups):
        place = tl.load(places + group * stride + token, token < vocab, other=count)
        mask = (place < count) & (column < WIDTH)
        acc += tl.load(d_heads + (group * count + place) * WIDTH + column, mask, other=0.0).to(tl.float32)
    tl.store(d_weight + token * WIDTH + column, acc, (token < vocab) & (column < WIDTH))


def _empty_gradient(d_heads: Tensor, places: Tensor) -> Tensor:
    return d_heads.new_empty(places.shape[1], d_heads.shape[2])


@custom_op("candidate_rows_backward", fake=_empty_gradient)
def candidate_rows_backward(d_heads: Tensor, places: Tensor) -> Tensor:
    d_weight = _empty_gradient(d_heads, places)
    (groups, count, width), vocab = d_heads.shape, len(d_weight)
    tile = row_tile(width, 2048)
    launch(
        _candidate_rows_backward_kernel,
        triton.cdiv(vocab, tile["BLOCK_M"]),
        d_weight,
        d_heads.contiguous(),
        places,
        groups,
        count,
        vocab,
        places.stride(0),
        WIDTH=width,
        **tile,
    )
    return d_weight


class CandidateRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, places: Tensor) -> Tensor:
        """ids: (groups, candidates). places: (groups, vocabulary). Returns (groups, candidates, width)."""
        ctx.save_for_backward(places)
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, d_heads: Tensor) -> tuple[Tensor, None, None]:
        return candidate_rows_backward(d_heads, *ctx.saved_tensors), None, None
