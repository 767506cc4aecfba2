"""The head's matmul with the softmax's exponential as its epilogue, so that no kernel passes over the logits z.

    e = exp(z - z[target])        s = Σ e        loss = log s        dz = (e - s onehot(target)) / s

Any shift gives the same softmax, and the target's logit is known before the matmul. The one-hot term changes one
element of a row, and the division by s moves to the small operands: dx = (e' W) / s and dW = e'ᵀ (x / s).
e needs fp32's range, which bf16 has and fp16 lacks. A row whose loss is past 69 nats would overflow even that,
so it is computed again, slowly, from its largest logit. A sampled softmax's bias is part of z.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import (
    LOG2_E,
    Block,
    Descriptor,
    Pointer,
    Scalar,
    aligned,
    descriptor,
    has_large_tiles,
    launch,
    row_tile,
)
from stoker.kernels.gpu.matmul import PORTABLE, Tiling, add_bias, load_tile, split_columns, store_tile, tile_origin

TILING = Tiling(128, 128, 64, 4, 3, 2)  # tuned on Hopper
MAX_SUM = tl.constexpr(2.0**100)


@triton.jit(do_not_specialize=["rows", "vocab"])
def _target_logits_kernel(
    target_logits: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    targets: Pointer,
    rows: Scalar,
    vocab: Scalar,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Writes x[i] · weight[targets[i]]. Each program takes BLOCK_M whole rows.

    A row with no label gets an infinite logit, which makes all of its e zero.
    """
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.arange(0, BLOCK_N)[None, :]
    target = tl.load(targets + row, row < rows, other=-1)
    mask = (target >= 0) & (target < vocab) & (column < WIDTH)
    x_rows = tl.load(x + row * WIDTH + column, mask, 0.0)
    weight_rows = tl.load(weight + target * WIDTH + column, mask, 0.0)
    z = tl.sum(x_rows.to(tl.float32) * weight_rows.to(tl.float32), 1, keep_dims=True)
    if bias is not None:
        z += tl.load(bias + target, (target >= 0) & (target < vocab), other=0.0)
    tl.store(
        target_logits + row, tl.where(target < 0, float("inf"), tl.where(target < vocab, z, float("nan"))), row < rows
    )


@triton.jit(do_not_specialize=["tiles", "rows", "steps", "vocab"])
def _exp_matmul_kernel(
    e: Descriptor,
    sums: Pointer,
    x: Descriptor,
    weight: Descriptor,
    bias: Pointer,
    target_logits: Pointer,
    tiles: Scalar,
    rows: Scalar,
    padded: Scalar,
    steps: Scalar,
    vocab: Scalar,
) -> None:
    """Writes e: (rows, padded) with the persistent loop of `matmul.py`, and each tile's row sums to `sums`.

    sums: (columns of tiles, rows).
    """
    BLOCK_M: tl.constexpr = x.block_shape[1]
    BLOCK_K: tl.constexpr = x.block_shape[2]
    BLOCK_N: tl.constexpr = weight.block_shape[1]
    epilogue_tile = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        _, row, column = tile_origin(tile, rows, padded, BLOCK_M, BLOCK_N)
        z = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(steps):
            z = tl.dot(
                load_tile(x, 0, row, step * BLOCK_K),
                load_tile(weight, 0, step * BLOCK_K, column, True),
                z,
                input_precision="ieee",
            )

        epilogue_tile += tl.num_programs(0)
        _, row, column = tile_origin(epilogue_tile, rows, padded, BLOCK_M, BLOCK_N)
        tile_rows = row + tl.arange(0, BLOCK_M)
        shift = tl.load(target_logits + tile_rows, tile_rows < rows, other=0.0) * LOG2_E
        parts = split_columns(z)
        row_sum = tl.zeros((BLOCK_M,), tl.float32)
        for half in tl.static_range(2):
            first = column + half * (BLOCK_N // 2)
            part = tl.exp2(add_bias(parts[half], bias, first, padded) * LOG2_E - shift[:, None])
            if first + BLOCK_N // 2 > vocab:
                part = tl.where((tl.arange(0, BLOCK_N // 2) < vocab - first)[None, :], part, 0.0)
            store_tile(e, 0, row, first, part)
            row_sum += tl.sum(part, 1)
        tl.store(sums + column // BLOCK_N * rows + tile_rows, row_sum, tile_rows < rows)


@triton.jit
def _logits(
    x: Pointer, weight: Pointer, bias: Pointer, row: Block, first: Scalar, vocab: Scalar, WIDTH: tl.constexpr
) -> Block:
    """The 64 columns from `first` on."""
    column = first + tl.arange(0, 64)
    z = tl.zeros((row.shape[0], column.shape[0]), tl.float32)
    for start in range(0, WIDTH, 32):
        k = start + tl.arange(0, 32)
        left = tl.load(x + row[:, None] * WIDTH + k[None, :], (k < WIDTH)[None, :], other=0.0)
        right_mask = (k < WIDTH)[:, None] & (column < vocab)[None, :]
        right = tl.load(weight + column[None, :].to(tl.int64) * WIDTH + k[:, None], right_mask, other=0.0)
        z = tl.dot(left, right, z, input_precision="ieee")
    return tl.where((column < vocab)[None, :], add_bias(z, bias, first, vocab), float("-inf"))


@triton.jit(do_not_specialize=["rows", "parts", "vocab"])
def _finish_rows_kernel(
    losses: Pointer,
    factors: Pointer,
    e: Pointer,
    sums: Pointer,
    target_logits: Pointer,
    targets: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    rows: Scalar,
    parts: Scalar,
    padded: Scalar,
    vocab: Scalar,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Each program takes BLOCK_M rows. It adds up s, writes the loss and 1 / s, and puts the one-hot term into e.

    If any of its sums is too large, it first computes those rows of e again, shifted by their largest logits.
    """
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    valid, row = row < rows, tl.minimum(row, rows - 1)
    acc = tl.zeros((PARTS, BLOCK_M), tl.float32)
    for start in range(0, parts, PARTS):
        part = start + tl.arange(0, PARTS)[:, None]
        acc += tl.load(sums + part * rows + row[None, :], part < parts, other=0.0)
    row_sum = tl.sum(acc, 0)
    target = tl.load(targets + row)
    target_logit = tl.load(target_logits + row)

    shift = target_logit
    if tl.max(row_sum) > MAX_SUM:
        shift = tl.full((BLOCK_M,), float("-inf"), tl.float32)
        row_sum = tl.zeros((BLOCK_M,), tl.float32)
        for start in range(0, vocab, 64):
            shift = tl.maximum(shift, tl.max(_logits(x, weight, bias, row, start, vocab, WIDTH), 1))
        for start in range(0, padded, 64):
            column = start + tl.arange(0, 64)
            recomputed = tl.exp(_logits(x, weight, bias, row, start, vocab, WIDTH) - shift[:, None])
            tl.store(e + row[:, None] * padded + column[None, :], recomputed, valid[:, None])
            row_sum += tl.sum(recomputed, 1)
        tl.debug_barrier()  # the store below must come after the one above

    labelled = target >= 0
    row_sum = tl.where(labelled, row_sum, 1.0)
    target_gap = tl.where(labelled, shift, 0.0) - tl.where(labelled, target_logit, 0.0)
    tl.store(e + row * padded + target, tl.exp(-target_gap) - row_sum, valid & labelled & (target < vocab))
    tl.store(losses + row, tl.log(row_sum) + target_gap, valid)
    tl.store(factors + row, tl.where(labelled, 1 / row_sum, 0.0), valid)


def unscaled_gradient(
    e: Tensor,
    losses: Tensor,
    factors: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    vocab: int,
) -> Tensor:
    """Fills `losses`, and fills `e` and `factors` such that row i of dz is `factors[i] * e[i]`.

    All are contiguous, and the weight and the bias are padded to a multiple of 64 rows, which lets loads be vectors.
    """
    rows, width = x.shape
    padded = len(weight)
    target_logits = torch.empty_like(losses)
    tile = row_tile(width, 2048)
    programs = triton.cdiv(rows, tile["BLOCK_M"])
    launch(_target_logits_kernel, programs, target_logits, x, weight, bias, targets, rows, vocab, WIDTH=width, **tile)

    tiling = TILING if has_large_tiles(x) else PORTABLE
    parts = triton.cdiv(padded, tiling.columns)
    tiles = triton.cdiv(rows, tiling.rows) * parts
    sums = losses.new_empty(parts, rows)
    launch(
        _exp_matmul_kernel,
        tiling.programs(x, tiles),
        descriptor(e[None], (tiling.rows, tiling.columns // 2)),
        sums,
        descriptor(aligned(x)[None], (tiling.rows, tiling.depth)),
        descriptor(aligned(weight)[None], (tiling.columns, tiling.depth)),
        bias,
        target_logits,
        tiles,
        rows,
        padded,
        triton.cdiv(width, tiling.depth),
        vocab,
        **tiling.options,
    )
    launch(
        _finish_rows_kernel,
        triton.cdiv(rows, 16),
        losses,
        factors,
        e,
        sums,
        target_logits,
        targets,
        x,
        weight,
        bias,
        rows,
        parts,
        padded,
        vocab,
        WIDTH=width,
        BLOCK_M=16,
        PARTS=128,
    )
    return e
