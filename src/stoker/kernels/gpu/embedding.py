"""Triton kernels for `embed`.

The gradient of a token is the sum of its rows of dy. With the positions sorted by token, those are one run, and
one program adds them up in a fixed order, without atomics. A frequent token's run would keep that program busy
long after the others, so each full block of a run is added up beforehand. Sorting hardly uses the GPU, so it
happens beside the look-up.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import Block, Pointer, Scalar, as_rows, launch, multiprocessors, row_tile
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.overlap import SideStreams

BLOCK = tl.constexpr(32)


@triton.jit(do_not_specialize=["rows", "vocab"])
def _look_up(
    out: Pointer, tokens: Pointer, table: Pointer, rows: Scalar, vocab: Scalar, stride: Scalar,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, COLUMNS)[None, :]
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = tl.arange(0, ROWS)[:, None].to(tl.int64) + first
        token = tl.load(tokens + row, row < rows, other=-1).to(tl.int64)
        known = (token >= 0) & (token < vocab) & (column < WIDTH)
        vector = tl.load(table + token * stride + column, known, other=float("nan"))
        tl.store(out + row * WIDTH + column, vector, (row < rows) & (column < WIDTH))


@triton.jit
def _add_run(
    total: Block, x: Pointer, order: Pointer, first: Scalar, end: Scalar, column: Block, WIDTH: tl.constexpr
) -> Block:
    """Adds the rows of x that `order[first:end]` names, or without an order those rows themselves."""
    for start in range(first, end, total.shape[0]):
        at = start + tl.arange(0, total.shape[0])[:, None]
        row = at.to(tl.int64) if order is None else tl.load(order + at, at < end, other=0)
        total += tl.load(x + row * WIDTH + column, (at < end) & (column < WIDTH), other=0.0).to(tl.float32)
    return total


@triton.jit
def _add_blocks(blocks: Pointer, d_y: Pointer, ranked: Pointer, order: Pointer, WIDTH: tl.constexpr) -> None:
    first, mine = tl.program_id(0) * BLOCK, blocks + tl.program_id(0).to(tl.int64) * WIDTH
    if tl.load(ranked + first) == tl.load(ranked + first + BLOCK - 1):
        for start in range(0, WIDTH, 256):
            column = start + tl.arange(0, 256)[None, :]
            total = _add_run(tl.zeros((BLOCK, 256), tl.float32), d_y, order, first, first + BLOCK, column, WIDTH)
            tl.store(mine + column, tl.sum(total, 0, keep_dims=True), column < WIDTH)


@triton.jit
def _add_by_token(
    d_table: Pointer, d_y: Pointer, blocks: Pointer, bounds: Pointer, order: Pointer,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    token, column = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first, end = tl.load(bounds + token), tl.load(bounds + token + 1)
    first_block, end_block = tl.cdiv(first, BLOCK), end // BLOCK
    total = tl.zeros((1, COLUMNS), tl.float32)
    if first_block < end_block:
        total = _add_run(total, d_y, order, first, first_block * BLOCK, column, WIDTH)
        total = _add_run(total, blocks, None, first_block, end_block, column, WIDTH)
        first = end_block * BLOCK
    total = _add_run(total, d_y, order, first, end, column, WIDTH)
    tl.store(d_table + token.to(tl.int64) * WIDTH + column, total, column < WIDTH)


def _runs(tokens: Tensor, vocab: int) -> list[Tensor]:
    """The sorted tokens, the position of each, and where each token's run begins. Narrow keys sort faster."""
    dtype = torch.int16 if vocab < 2**16 - 1 else torch.int32
    lowest = torch.iinfo(dtype).min + 1
    ranked, order = (tokens.flatten().long().clamp(-1, vocab) + lowest).to(dtype).sort(stable=True)
    every = torch.arange(lowest, lowest + vocab + 1, device=tokens.device, dtype=dtype)
    return [ranked, order, torch.searchsorted(ranked, every, out_int32=True)]


@custom_op("embed")
def forward(tokens: Tensor, table: Tensor, sort: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the vectors, then the `_runs`, which are empty unless `sort`."""
    out, *runs = _fake_forward(tokens, table, False)
    table, tile = as_rows(table), row_tile(table.shape[1], 4096)
    with SideStreams(table.device) as streams:
        if sort:
            runs = streams.run(_runs, tokens, len(table))
        launch(  # few enough programs to leave room for the sort
            _look_up, min(triton.cdiv(tokens.numel(), tile["ROWS"]), 4 * multiprocessors(table)),
            out, tokens.contiguous(), table, tokens.numel(), len(table), table.stride(0), WIDTH=table.shape[1], **tile,
        )  # fmt: skip
    return out, runs[0], runs[1], runs[2]


@custom_op("embed_backward")
def backward(d_y: Tensor, ranked: Tensor, order: Tensor, bounds: Tensor) -> Tensor:
    d_table, d_y, width = _fake_backward(d_y, ranked, order, bounds), d_y.contiguous(), d_y.shape[-1]
    blocks = d_y.new_empty(len(order) // BLOCK.value, width, dtype=torch.float32)
    columns = min(1024, triton.next_power_of_2(width))
    launch(_add_blocks, len(blocks), blocks, d_y, ranked, order, WIDTH=width)
    launch(
        _add_by_token, len(d_table) * triton.cdiv(width, columns),
        d_table, d_y, blocks, bounds, order, WIDTH=width, COLUMNS=columns, num_warps=1,
    )  # fmt: skip
    return d_table


def _fake_forward(tokens: Tensor, table: Tensor, sort: bool) -> tuple[Tensor, ...]:
    runs = _runs(tokens, table.shape[0]) if sort else [table.new_empty(0) for _ in range(3)]
    return table.new_empty(*tokens.shape, table.shape[1]), *runs


def _fake_backward(d_y: Tensor, ranked: Tensor, order: Tensor, bounds: Tensor) -> Tensor:
    return d_y.new_empty(bounds.shape[0] - 1, d_y.shape[-1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[1:])
    ctx.set_materialize_grads(False)


forward.register_fake(_fake_forward)
backward.register_fake(_fake_backward)
forward.register_autograd(lambda ctx, d_y, *_: (None, backward(d_y, *ctx.saved_tensors), None), setup_context=_save)
