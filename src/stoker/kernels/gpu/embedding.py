"""Triton kernels for `embed`.

    y[i] = table[tokens[i]]        d_table[t] = Σ dy[i] over the positions i that hold the token t

With the positions sorted by token, the rows of that sum are one segment, which one program adds up in a fixed order,
without atomics. A frequent token would keep its program busy long after the others, so each full block of a segment
is added up beforehand. Sorting hardly uses the GPU, so it runs beside the look-up.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import Block, Pointer, Scalar, as_rows, launch, multiprocessors, row_tile
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.overlap import SideStreams

BLOCK = tl.constexpr(32)  # sorted positions


@triton.jit(do_not_specialize=["rows", "vocab"])
def _embedding_kernel(
    out: Pointer,
    tokens: Pointer,
    table: Pointer,
    rows: Scalar,
    vocab: Scalar,
    stride: Scalar,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """out: (rows, WIDTH). The programs take turns at tiles of BLOCK_M whole rows."""
    column = tl.arange(0, BLOCK_N)[None, :]
    for start in range(tl.program_id(0) * BLOCK_M, rows, tl.num_programs(0) * BLOCK_M):
        row = tl.arange(0, BLOCK_M)[:, None].to(tl.int64) + start
        token = tl.load(tokens + row, row < rows, other=-1).to(tl.int64)
        known = (token >= 0) & (token < vocab) & (column < WIDTH)
        vector = tl.load(table + token * stride + column, known, other=float("nan"))
        tl.store(out + row * WIDTH + column, vector, (row < rows) & (column < WIDTH))


@triton.jit
def _add_rows(
    acc: Block, x: Pointer, order: Pointer, first: Scalar, end: Scalar, column: Block, WIDTH: tl.constexpr
) -> Block:
    """Adds the rows of x that `order[first:end]` names, or without an order those rows themselves."""
    for start in range(first, end, acc.shape[0]):
        index = start + tl.arange(0, acc.shape[0])[:, None]
        row = index.to(tl.int64) if order is None else tl.load(order + index, index < end, other=0)
        acc += tl.load(x + row * WIDTH + column, (index < end) & (column < WIDTH), other=0.0).to(tl.float32)
    return acc


@triton.jit
def _block_sums_kernel(
    block_sums: Pointer, d_y: Pointer, sorted_tokens: Pointer, order: Pointer, WIDTH: tl.constexpr
) -> None:
    """Each program takes BLOCK sorted positions. If they hold one token, it writes the sum of their rows of dy."""
    first = tl.program_id(0) * BLOCK
    out = block_sums + tl.program_id(0).to(tl.int64) * WIDTH
    if tl.load(sorted_tokens + first) == tl.load(sorted_tokens + first + BLOCK - 1):
        for start in range(0, WIDTH, 256):
            column = start + tl.arange(0, 256)[None, :]
            acc = _add_rows(tl.zeros((BLOCK, 256), tl.float32), d_y, order, first, first + BLOCK, column, WIDTH)
            tl.store(out + column, tl.sum(acc, 0, keep_dims=True), column < WIDTH)


@triton.jit
def _embedding_backward_kernel(
    d_table: Pointer,
    d_y: Pointer,
    block_sums: Pointer,
    bounds: Pointer,
    order: Pointer,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Each program takes BLOCK_N columns of one token, whose sorted positions begin at `bounds[token]`.

    It adds the rows before the segment's first full block, the blocks' sums, and the rows after the last.
    """
    COLUMN_TILES: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    token = tl.program_id(0) // COLUMN_TILES
    column = tl.program_id(0) % COLUMN_TILES * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    first = tl.load(bounds + token)
    end = tl.load(bounds + token + 1)
    first_block, end_block = tl.cdiv(first, BLOCK), end // BLOCK
    acc = tl.zeros((1, BLOCK_N), tl.float32)
    if first_block < end_block:
        acc = _add_rows(acc, d_y, order, first, first_block * BLOCK, column, WIDTH)
        acc = _add_rows(acc, block_sums, None, first_block, end_block, column, WIDTH)
        first = end_block * BLOCK
    acc = _add_rows(acc, d_y, order, first, end, column, WIDTH)
    tl.store(d_table + token.to(tl.int64) * WIDTH + column, acc, column < WIDTH)


def sort_tokens(tokens: Tensor, vocab: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the sorted tokens, the position of each, and where each token's segment begins."""
    dtype = torch.int16 if vocab < 2**16 - 1 else torch.int32  # narrow keys sort faster
    shift = torch.iinfo(dtype).min + 1
    sorted_tokens, order = (tokens.flatten().long().clamp(-1, vocab) + shift).to(dtype).sort(stable=True)
    vocabulary = torch.arange(shift, shift + vocab + 1, device=tokens.device, dtype=dtype)
    return sorted_tokens, order, torch.searchsorted(sorted_tokens, vocabulary, out_int32=True)


def _empty_outputs(tokens: Tensor, table: Tensor, sort: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    out = table.new_empty(*tokens.shape, table.shape[1])
    if sort:
        return out, *sort_tokens(tokens, table.shape[0])
    return out, table.new_empty(0), table.new_empty(0), table.new_empty(0)


@custom_op("embed", fake=_empty_outputs)
def embed(tokens: Tensor, table: Tensor, sort: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the vectors, and then the results of `sort_tokens`, which are empty unless `sort`."""
    out, sorted_tokens, order, bounds = _empty_outputs(tokens, table, sort=False)
    table = as_rows(table)
    rows, (vocab, width) = tokens.numel(), table.shape
    tile = row_tile(width, 4096)
    programs = min(triton.cdiv(rows, tile["BLOCK_M"]), 4 * multiprocessors(table))  # this leaves room for the sort
    with SideStreams(table.device) as streams:
        if sort:
            sorted_tokens, order, bounds = streams.run(sort_tokens, tokens, vocab)
        launch(
            _embedding_kernel, programs, out, tokens.contiguous(), table, rows, vocab, table.stride(0), width, **tile
        )
    return out, sorted_tokens, order, bounds


def _empty_gradient(d_y: Tensor, sorted_tokens: Tensor, order: Tensor, bounds: Tensor) -> Tensor:
    return d_y.new_empty(bounds.shape[0] - 1, d_y.shape[-1])


@custom_op("embed_backward", fake=_empty_gradient)
def embed_backward(d_y: Tensor, sorted_tokens: Tensor, order: Tensor, bounds: Tensor) -> Tensor:
    d_table = _empty_gradient(d_y, sorted_tokens, order, bounds)
    d_y = d_y.contiguous()
    vocab, width = d_table.shape
    block_sums = d_y.new_empty(len(order) // BLOCK.value, width, dtype=torch.float32)
    launch(_block_sums_kernel, len(block_sums), block_sums, d_y, sorted_tokens, order, WIDTH=width)

    block_n = min(1024, triton.next_power_of_2(width))
    programs = vocab * triton.cdiv(width, block_n)
    launch(_embedding_backward_kernel, programs, d_table, d_y, block_sums, bounds, order, width, block_n, num_warps=1)
    return d_table


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[1:])
    ctx.set_materialize_grads(False)


def _gradient(ctx: Any, d_y: Tensor, *_: Any) -> tuple[None, Tensor, None]:
    return None, embed_backward(d_y, *ctx.saved_tensors), None


embed.register_autograd(_gradient, setup_context=_save)
