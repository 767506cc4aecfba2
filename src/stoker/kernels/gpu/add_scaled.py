"""The Triton kernel for `add_scaled`.

y = x + e ∘ s        de = dy ∘ s        ds = Σ dy ∘ e
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import Pointer, Scalar, ceil_div, empty_like, launch, multiprocessors, row_tile
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.gpu.rows import sum_rows
from stoker.kernels.overlap import on_side_stream

_TILE_ELEMENTS = 2048


@triton.jit(do_not_specialize=["rows"])
def _add_scaled_kernel(
    out: Pointer,
    partials: Pointer,
    x: Pointer,
    other: Pointer,
    scales: Pointer,
    rows: Scalar,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The programs take turns at tiles of BLOCK_M whole rows.

    With `partials` it goes backward: x is then dy, `out` is de, and each program adds up its own ds into a row of them.
    """
    column = tl.arange(0, BLOCK_N)[None, :]
    s = tl.load(scales + column, column < WIDTH, other=0.0).to(tl.float32)
    ds = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(tl.program_id(0) * BLOCK_M, rows, tl.num_programs(0) * BLOCK_M):
        row = tl.arange(0, BLOCK_M)[:, None].to(tl.int64) + start
        offsets, mask = row * WIDTH + column, (row < rows) & (column < WIDTH)
        tile = tl.load(x + offsets, mask, other=0.0).to(tl.float32)
        e = tl.load(other + offsets, mask, other=0.0).to(tl.float32)
        if partials is None:
            tl.store(out + offsets, tile + e * s, mask)
        else:
            tl.store(out + offsets, tile * s, mask)
            ds += tile * e
    if partials is not None:
        tl.store(partials + tl.program_id(0) * WIDTH + column, tl.sum(ds, 0, keep_dims=True), column < WIDTH)


def _programs(x: Tensor) -> int:
    width = x.shape[-1]
    return min(ceil_div(x.numel() // width, row_tile(width, _TILE_ELEMENTS)["BLOCK_M"]), 7 * multiprocessors(x))


def _launch(out: Tensor, partials: Tensor | None, x: Tensor, other: Tensor, scales: Tensor) -> None:
    width, tensors = len(scales), (x.contiguous(), other.contiguous(), scales.contiguous())
    tile = row_tile(width, _TILE_ELEMENTS)
    launch(_add_scaled_kernel, _programs(x), out, partials, *tensors, x.numel() // width, width, **tile)


@custom_op("add_scaled", fake=empty_like)
def add_scaled(x: Tensor, other: Tensor, scales: Tensor) -> Tensor:
    out = empty_like(x)
    _launch(out, None, x, other, scales)
    return out


def _empty_gradients(d_y: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return empty_like(d_y), d_y.new_empty(_programs(d_y), d_y.shape[-1], dtype=torch.float32)


@custom_op("add_scaled_backward", fake=_empty_gradients)
def add_scaled_backward(d_y: Tensor, other: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Returns de, and rows whose sum is ds."""
    d_other, partials = _empty_gradients(d_y)
    _launch(d_other, partials, d_y, other, scales)
    return d_other, partials


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


def _gradient(ctx: Any, d_y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    other, scales = ctx.saved_tensors
    d_other, partials = add_scaled_backward(d_y, other, scales)
    return d_y, d_other, on_side_stream(sum_rows, partials, scales.dtype)


add_scaled.register_autograd(_gradient, setup_context=_save)
