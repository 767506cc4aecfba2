"""Triton kernels for `embed`.

The gradient adds up the rows of dy that share a token. With the tokens sorted, a tile's sums are one matmul
with the matrix of which tokens are equal. A run of one token belongs to the tile where it begins, and that
tile follows it to its end, so there are no atomics and the order of additions is fixed.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import Block, Pointer, Scalar, as_rows, launch, row_tile


@triton.jit(do_not_specialize=["rows", "vocab"])
def _look_up(
    out: Pointer, tokens: Pointer, table: Pointer, rows: Scalar, vocab: Scalar, stride: Scalar,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    token = tl.load(tokens + row, row < rows, other=-1).to(tl.int64)
    known = (token >= 0) & (token < vocab) & (column < WIDTH)
    vector = tl.load(table + token * stride + column, known, other=float("nan"))
    tl.store(out + row * WIDTH + column, vector, (row < rows) & (column < WIDTH))


@triton.jit
def _gather(d_y: Pointer, order: Pointer, at: Block, wanted: Block, column: Block, WIDTH: tl.constexpr) -> Block:
    row = tl.load(order + at, wanted, other=0)
    return tl.load(d_y + row[:, None] * WIDTH + column[None, :], wanted[:, None] & (column < WIDTH)[None, :], other=0.0)


@triton.jit(do_not_specialize=["rows", "vocab"])
def _add_by_token(
    d_table: Pointer, d_y: Pointer, ranked: Pointer, order: Pointer, rows: Scalar, vocab: Scalar,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    first, column = tl.program_id(0) // ACROSS * ROWS, tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    at = first + tl.arange(0, ROWS)
    token = tl.load(ranked + at, at < rows, other=-1)
    begins = (token != tl.load(ranked + at - 1, (at > 0) & (at < rows), other=-1)) & (token >= 0) & (token < vocab)
    if tl.max(begins.to(tl.int32)) > 0:
        tile = _gather(d_y, order, at, at < rows, column, WIDTH)
        sums = tl.dot((token[:, None] == token[None, :]).to(tile.dtype), tile, input_precision="ieee")

        last, beyond = tl.max(token), tl.zeros((4 * ROWS, COLUMNS), tl.float32)
        first += ROWS
        while tl.load(ranked + first, first < rows, other=-1) == last:
            more = first + tl.arange(0, 4 * ROWS)
            same = tl.load(ranked + more, more < rows, other=-1) == last
            beyond += _gather(d_y, order, more, same, column, WIDTH).to(tl.float32)
            first += 4 * ROWS
        sums += tl.where((token == last)[:, None], tl.sum(beyond, 0)[None, :], 0.0)
        target = d_table + token[:, None].to(tl.int64) * WIDTH + column[None, :]
        tl.store(target, sums, begins[:, None] & (column < WIDTH)[None, :])


@torch.library.custom_op("stoker::embed", mutates_args=())
def forward(tokens: Tensor, table: Tensor) -> Tensor:
    out, table = _fake_forward(tokens, table), as_rows(table)
    tile = row_tile(table.shape[1], 2048)
    launch(
        _look_up, triton.cdiv(tokens.numel(), tile["ROWS"]),
        out, tokens.contiguous(), table, tokens.numel(), len(table), table.stride(0), WIDTH=table.shape[1], **tile,
    )  # fmt: skip
    return out


@torch.library.custom_op("stoker::embed_backward", mutates_args=())
def backward(d_y: Tensor, tokens: Tensor, vocab: int) -> Tensor:
    ranked, order = tokens.flatten().int().sort(stable=True)
    d_table, width = d_y.new_zeros(vocab, d_y.shape[-1]), d_y.shape[-1]
    launch(
        _add_by_token, triton.cdiv(len(order), 32) * triton.cdiv(width, 64),
        d_table, d_y.contiguous(), ranked, order, len(order), vocab, WIDTH=width, ROWS=32, COLUMNS=64,
    )  # fmt: skip
    return d_table


def _fake_forward(tokens: Tensor, table: Tensor) -> Tensor:
    return table.new_empty(*tokens.shape, table.shape[1])


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.vocab = inputs[1].shape[0]


forward.register_fake(_fake_forward)
backward.register_fake(lambda d_y, tokens, vocab: d_y.new_empty(vocab, d_y.shape[-1]))
forward.register_autograd(lambda ctx, d_y: (None, backward(d_y, *ctx.saved_tensors, ctx.vocab)), setup_context=_save)
