"""The head's matmul with the softmax's exponential as its epilogue, so that no kernel passes over the logits.

    e = exp(z - z[target])        s = Σ e        loss = log s        dz = (e - s onehot(target)) / s

Any shift gives the same softmax, and the target's logit is known before the matmul. The one-hot term changes one
element of a row, and the division by s moves to the small operands: dx = (e' W) / s and dW = e'ᵀ (x / s).
e needs fp32's range, which bf16 has and fp16 lacks. A row whose loss is past 69 nats would overflow even that,
so it is computed again, slowly, from its largest logit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import (
    LOG2_E,
    Block,
    Pointer,
    Scalar,
    Tiled,
    aligned,
    has_large_tiles,
    launch,
    row_tile,
    tiled,
)
from stoker.kernels.gpu.matmul import PORTABLE, Tiling, get, halves, locate, put

TILING = Tiling(128, 128, 64, 4, 3, 2)  # tuned on Hopper
LARGEST_SUM = tl.constexpr(2.0**100)


@triton.jit(do_not_specialize=["rows", "vocab"])
def _target_logits(
    picked: Pointer, x: Pointer, weight: Pointer, targets: Pointer, rows: Scalar, vocab: Scalar,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A row with no label gets an infinite one, which makes all of its e zero."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    target = tl.load(targets + row, row < rows, other=-1)
    inside = (target >= 0) & (target < vocab) & (column < WIDTH)
    mine, theirs = (
        tl.load(x + row * WIDTH + column, inside, 0.0),
        tl.load(weight + target * WIDTH + column, inside, 0.0),
    )
    z = tl.sum(mine.to(tl.float32) * theirs.to(tl.float32), 1, keep_dims=True)
    tl.store(picked + row, tl.where(target < 0, float("inf"), tl.where(target < vocab, z, float("nan"))), row < rows)


@triton.jit(do_not_specialize=["tiles", "rows", "steps", "vocab"])
def _exponentials(
    e: Tiled, sums: Pointer, x: Tiled, weight: Tiled, picked: Pointer,
    tiles: Scalar, rows: Scalar, padded: Scalar, steps: Scalar, vocab: Scalar,
) -> None:  # fmt: skip
    """`sums` is (columns of tiles, rows)."""
    M: tl.constexpr = x.block_shape[1]
    K: tl.constexpr = x.block_shape[2]
    N: tl.constexpr = weight.block_shape[1]
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        _, row, column = locate(tile, rows, padded, M, N)
        z = tl.zeros((M, N), tl.float32)
        for step in range(steps):
            z = tl.dot(get(x, 0, row, step * K), get(weight, 0, step * K, column, True), z, input_precision="ieee")

        finished += tl.num_programs(0)
        _, row, column = locate(finished, rows, padded, M, N)
        mine = row + tl.arange(0, M)
        shift = tl.load(picked + mine, mine < rows, other=0.0) * LOG2_E
        parts, total = halves(z), tl.zeros((M,), tl.float32)
        for side in tl.static_range(2):
            first = column + side * (N // 2)
            part = tl.exp2(parts[side] * LOG2_E - shift[:, None])
            if first + N // 2 > vocab:
                part = tl.where((tl.arange(0, N // 2) < vocab - first)[None, :], part, 0.0)
            put(e, 0, row, first, part)
            total += tl.sum(part, 1)
        tl.store(sums + column // N * rows + mine, total, mine < rows)


@triton.jit
def _logits(x: Pointer, weight: Pointer, row: Block, column: Block, vocab: Scalar, WIDTH: tl.constexpr) -> Block:
    z = tl.zeros((row.shape[0], column.shape[0]), tl.float32)
    for first in range(0, WIDTH, 32):
        at = first + tl.arange(0, 32)
        left = tl.load(x + row[:, None] * WIDTH + at[None, :], (at < WIDTH)[None, :], other=0.0)
        known = (at < WIDTH)[:, None] & (column < vocab)[None, :]
        right = tl.load(weight + column[None, :].to(tl.int64) * WIDTH + at[:, None], known, other=0.0)
        z = tl.dot(left, right, z, input_precision="ieee")
    return tl.where((column < vocab)[None, :], z, float("-inf"))


@triton.jit(do_not_specialize=["rows", "parts", "vocab"])
def _finish_rows(
    losses: Pointer, factors: Pointer, e: Pointer, sums: Pointer, picked: Pointer, targets: Pointer,
    x: Pointer, weight: Pointer, rows: Scalar, parts: Scalar, padded: Scalar, vocab: Scalar,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    valid, row = row < rows, tl.minimum(row, rows - 1)
    gathered = tl.zeros((PARTS, ROWS), tl.float32)
    for first in range(0, parts, PARTS):
        part = first + tl.arange(0, PARTS)[:, None]
        gathered += tl.load(sums + part * rows + row[None, :], part < parts, other=0.0)
    total, target, own = tl.sum(gathered, 0), tl.load(targets + row), tl.load(picked + row)

    shift = own
    if tl.max(total) > LARGEST_SUM:
        shift, total = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
        for first in range(0, vocab, 64):
            shift = tl.maximum(shift, tl.max(_logits(x, weight, row, first + tl.arange(0, 64), vocab, WIDTH), 1))
        for first in range(0, padded, 64):
            column = first + tl.arange(0, 64)
            again = tl.exp(_logits(x, weight, row, column, vocab, WIDTH) - shift[:, None])
            tl.store(e + row[:, None] * padded + column[None, :], again, valid[:, None])
            total += tl.sum(again, 1)
        tl.debug_barrier()  # the store below must come after the one above

    labelled = target >= 0
    total, below = tl.where(labelled, total, 1.0), tl.where(labelled, shift, 0.0) - tl.where(labelled, own, 0.0)
    tl.store(e + row * padded + target, tl.exp(-below) - total, valid & labelled & (target < vocab))
    tl.store(losses + row, tl.log(total) + below, valid)
    tl.store(factors + row, tl.where(labelled, 1 / total, 0.0), valid)


def unscaled_gradient(
    e: Tensor, losses: Tensor, factors: Tensor, x: Tensor, weight: Tensor, targets: Tensor, vocab: int
) -> Tensor:
    """Fills `losses`, and `e` and `factors` such that row i of dz is `factors[i] * e[i]`.

    All are contiguous, and the weight is padded to a multiple of 64 rows.
    """
    (rows, width), padded = x.shape, len(weight)
    picked, tile = torch.empty_like(losses), row_tile(width, 2048)
    programs = triton.cdiv(rows, tile["ROWS"])
    launch(_target_logits, programs, picked, x, weight, targets, rows, vocab, WIDTH=width, **tile)

    tiling = TILING if has_large_tiles(x) else PORTABLE
    parts = triton.cdiv(padded, tiling.columns)
    tiles, sums = triton.cdiv(rows, tiling.rows) * parts, losses.new_empty(parts, rows)
    launch(
        _exponentials, tiling.programs(x, tiles),
        tiled(e[None], (tiling.rows, tiling.columns // 2)), sums,
        tiled(aligned(x)[None], (tiling.rows, tiling.depth)),
        tiled(aligned(weight)[None], (tiling.columns, tiling.depth)),
        picked, tiles, rows, padded, triton.cdiv(width, tiling.depth), vocab, **tiling.options,
    )  # fmt: skip
    launch(
        _finish_rows, triton.cdiv(rows, 16),
        losses, factors, e, sums, picked, targets, x, weight, rows, parts, padded, vocab,
        WIDTH=width, ROWS=16, PARTS=128,
    )  # fmt: skip
    return e
