"""A linear layer and a feed-forward, with their gradients. Two of the latter's matmuls have the activation fused in:

    forward     z = x Uᵀ + b            h = act(z)
    backward    dz = (dy D) ∘ act'(z)   db = Σ dz

So h and dh make no trip through memory of their own. z is (rows, parts · hidden): SwiGLU has two parts, gate and up,
which the kernels see as a batch of two matrices. Both kernels have the persistent loop of `matmul.py`.

SwiGLU's up is not stored, because h = silu(gate) ∘ up stands in for it:

    d_gate = dh ∘ h ∘ silu'(gate) / silu(gate) = dh ∘ h ∘ (1 + gate - silu(gate)) / gate

For that, a gate of zero counts as SMALLEST_GATE. fp16 lacks the range for the h of such a gate, so it keeps up.

For the other matmuls, `own` chooses Stoker's kernel over cuBLAS. Under autocast, dy may have another dtype than x.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.backend import activated_width
from stoker.kernels.gpu.activation import activate, activation_and_derivative
from stoker.kernels.gpu.common import (
    Block,
    Descriptor,
    Pointer,
    Scalar,
    aligned,
    ceil_div,
    contiguous,
    descriptor,
    has_large_tiles,
    launch,
)
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.gpu.matmul import (
    PORTABLE,
    Tiling,
    add_bias,
    column_pieces,
    load_tile,
    mm,
    split_columns,
    store_tile,
    tile_origin,
)
from stoker.kernels.gpu.rows import sum_rows
from stoker.kernels.overlap import on_side_stream

# Tuned on Hopper. For SwiGLU's forward pass, `columns` counts gate and up together.
TILINGS = {
    "forward": Tiling(128, 128, 64, 8, 3, 2, piece=64, registers=128),
    "forward, wide SwiGLU": Tiling(128, 256, 64, 8, 3, 1, piece=128),
    "forward, keeping up": Tiling(128, 128, 64, 4, 3, 2, piece=32),
    "backward": Tiling(128, 128, 32, 4, 4, 2, piece=64),
    "backward, narrow SwiGLU": Tiling(64, 128, 64, 4, 3, 2, piece=128),
    "backward, wide SwiGLU": Tiling(128, 128, 32, 8, 4, 2, piece=64, registers=128),
}
WIDEST_NARROW = 512
SMALLEST_GATE = tl.constexpr(2.0**-40)


@triton.jit
def _store_rounded(z: Descriptor, h: Descriptor, part: Scalar, row: Scalar, column: Scalar, tile: Block) -> Block:
    """Stores a tile of z, if that is wanted. Returns it rounded to h's dtype, as the backward pass will see it."""
    tile = tile.to(h.dtype)
    if z is not None:
        store_tile(z, part, row, column, tile)
    return tile


@triton.jit(do_not_specialize=["tiles", "rows", "steps"])
def _up_activation_kernel(
    h: Descriptor,
    z: Descriptor,
    x: Descriptor,
    weight: Descriptor,
    bias: Pointer,
    tiles: Scalar,
    rows: Scalar,
    hidden: Scalar,
    steps: Scalar,
    KIND: tl.constexpr,
    KEEPS_UP: tl.constexpr,
) -> None:
    """x: (rows, width). Writes h: (rows, hidden) and z: (parts, rows, hidden), in tiles of BLOCK_M by BLOCK_N.

    A tile of the weight is BLOCK_N rows, or for SwiGLU that many of the gate's above the same rows of up's.
    """
    BLOCK_M: tl.constexpr = x.block_shape[1]
    BLOCK_K: tl.constexpr = x.block_shape[2]
    BLOCK_N: tl.constexpr = weight.block_shape[1]
    ALL_PARTS: tl.constexpr = weight.block_shape[0] * weight.block_shape[1]
    epilogue_tile = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        _, row, column = tile_origin(tile, rows, hidden, BLOCK_M, BLOCK_N)
        acc = tl.zeros((BLOCK_M, ALL_PARTS), tl.float32)
        for step in range(steps):
            right = weight.load([0, column, step * BLOCK_K]).reshape(ALL_PARTS, BLOCK_K).T
            acc = tl.dot(load_tile(x, 0, row, step * BLOCK_K), right, acc, input_precision="ieee")

        epilogue_tile += tl.num_programs(0)
        _, row, column = tile_origin(epilogue_tile, rows, hidden, BLOCK_M, BLOCK_N)
        PIECE: tl.constexpr = h.block_shape[2]
        if KIND == "swiglu":
            gate_tile, up_tile = split_columns(acc)
            pieces, ups = column_pieces(gate_tile, PIECE), column_pieces(up_tile, PIECE)
        else:
            pieces = column_pieces(acc, PIECE)
        for piece in tl.static_range(BLOCK_N // PIECE):
            first = column + piece * PIECE
            z_tile = add_bias(pieces[piece], bias, first, hidden)
            if KIND == "swiglu" and not KEEPS_UP:
                z_tile = tl.where(tl.abs(z_tile) < SMALLEST_GATE, SMALLEST_GATE, z_tile)
            value, _derivative = activation_and_derivative(_store_rounded(z, h, 0, row, first, z_tile), KIND)
            if KIND == "swiglu":
                up = add_bias(ups[piece], bias, hidden + first, 2 * hidden)
                value *= _store_rounded(z, h, 1, row, first, up) if KEEPS_UP else up
            store_tile(h, 0, row, first, value)


@triton.jit
def _store_gradient(
    d_z: Descriptor, sums: Pointer, part: Scalar, row: Scalar, first: Scalar, hidden: Scalar, tile: Block
) -> None:
    store_tile(d_z, part, row, first, tile)
    if sums is not None:
        column = first + tl.arange(0, tile.shape[1])
        tl.store(sums + part * hidden + column, tl.sum(tile, 0), column < hidden)


@triton.jit(do_not_specialize=["tiles", "rows", "steps"])
def _down_backward_kernel(
    d_z: Descriptor,
    sums: Pointer,
    d_y: Descriptor,
    weight: Descriptor,
    z: Descriptor,
    h: Descriptor,
    tiles: Scalar,
    rows: Scalar,
    hidden: Scalar,
    steps: Scalar,
    KIND: tl.constexpr,
) -> None:
    """d_y: (rows, width). weight: (width, hidden). Writes d_z: (parts, rows, hidden), in tiles of BLOCK_M by BLOCK_N.

    `sums` gets the column sums of dz, in one row for each row of tiles. h is None unless it stands in for up.
    """
    BLOCK_M: tl.constexpr = d_y.block_shape[1]
    BLOCK_N: tl.constexpr = weight.block_shape[2]
    BLOCK_K: tl.constexpr = d_y.block_shape[2]
    epilogue_tile = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        _, row, column = tile_origin(tile, rows, hidden, BLOCK_M, BLOCK_N)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(steps):
            acc = tl.dot(
                load_tile(d_y, 0, row, step * BLOCK_K),
                load_tile(weight, 0, step * BLOCK_K, column),
                acc,
                input_precision="ieee",
            )

        epilogue_tile += tl.num_programs(0)
        _, row, column = tile_origin(epilogue_tile, rows, hidden, BLOCK_M, BLOCK_N)
        tile_sums = None
        if sums is not None:
            tile_sums = sums + row // BLOCK_M * hidden * (2 if KIND == "swiglu" else 1)
        PIECE: tl.constexpr = z.block_shape[2]
        d_h = column_pieces(acc, PIECE)
        for piece in tl.static_range(BLOCK_N // PIECE):
            first = column + piece * PIECE
            z_tile = load_tile(z, 0, row, first)
            value, derivative = activation_and_derivative(z_tile, KIND)
            if h is not None:
                gate = tl.where(z_tile == 0, 1.0, z_tile.to(tl.float32))  # it loads as zero past the matrix's edge
                derivative = (1 + gate - value) / gate
            d_first = d_h[piece] * derivative
            if KIND == "swiglu":
                _store_gradient(d_z, tile_sums, 1, row, first, hidden, d_h[piece] * value)
                d_first *= load_tile(z, 1, row, first) if h is None else load_tile(h, 0, row, first)
            _store_gradient(d_z, tile_sums, 0, row, first, hidden, d_first)


def describe_parts(z: Tensor, hidden: int, tile: tuple[int, int]) -> Any:
    """Describes z: (rows, parts · hidden) as (parts, rows, hidden)."""
    return descriptor(z.unflatten(1, (-1, hidden)).transpose(0, 1), tile)


def h_replaces_up(x: Tensor, kind: str) -> bool:
    """Whether z holds SwiGLU's gate alone, so that `down_backward` needs h."""
    return kind == "swiglu" and x.dtype != torch.float16


def _forward_tiling(x: Tensor, kind: str) -> Tiling:
    if not has_large_tiles(x):
        return PORTABLE
    if h_replaces_up(x, kind):
        return TILINGS["forward" if x.shape[1] <= WIDEST_NARROW else "forward, wide SwiGLU"]
    return TILINGS["forward, keeping up" if kind == "swiglu" else "forward"]


def _backward_tiling(d_y: Tensor, kind: str) -> Tiling:
    if not has_large_tiles(d_y):
        return PORTABLE
    if h_replaces_up(d_y, kind):
        return TILINGS["backward, narrow SwiGLU" if d_y.shape[1] <= WIDEST_NARROW else "backward, wide SwiGLU"]
    return TILINGS["backward"]


def _empty_activations(x: Tensor, weight: Tensor, bias: Tensor | None, kind: str) -> tuple[Tensor, Tensor]:
    rows, hidden = x.shape[0], activated_width(weight.shape[0], kind)
    return x.new_empty(rows, hidden), x.new_empty(rows, hidden if h_replaces_up(x, kind) else weight.shape[0])


@custom_op("up_and_activate", fake=_empty_activations)
def up_and_activate(x: Tensor, weight: Tensor, bias: Tensor | None, kind: str) -> tuple[Tensor, Tensor]:
    """Returns h and z. The hidden width must be a multiple of 8."""
    h, z = _empty_activations(x, weight, bias, kind)
    _launch_up(h, z, x, weight, bias, kind)
    return h, z


def _empty_activated(x: Tensor, weight: Tensor, bias: Tensor | None, kind: str) -> Tensor:
    return x.new_empty(x.shape[0], activated_width(weight.shape[0], kind))


@custom_op("activated_up", fake=_empty_activated)
def activated_up(x: Tensor, weight: Tensor, bias: Tensor | None, kind: str) -> Tensor:
    """Returns h alone, for a pass that has no backward one."""
    h = _empty_activated(x, weight, bias, kind)
    _launch_up(h, None, x, weight, bias, kind)
    return h


def _launch_up(h: Tensor, z: Tensor | None, x: Tensor, weight: Tensor, bias: Tensor | None, kind: str) -> None:
    rows, hidden = h.shape
    tiling = _forward_tiling(x, kind)
    parts = len(weight) // hidden
    columns = tiling.columns // parts
    tiles = triton.cdiv(rows, tiling.rows) * triton.cdiv(hidden, columns)
    piece = (tiling.rows, tiling.piece)
    launch(
        _up_activation_kernel,
        tiling.programs(x, tiles),
        descriptor(h[None], piece),
        None if z is None else describe_parts(z, hidden, piece),
        descriptor(aligned(x)[None], (tiling.rows, tiling.depth)),
        descriptor(aligned(weight).unflatten(0, (-1, hidden)), (parts, columns, tiling.depth)),
        contiguous(bias),
        tiles,
        rows,
        hidden,
        triton.cdiv(x.shape[1], tiling.depth),
        KIND=kind,
        KEEPS_UP=kind == "swiglu" and not h_replaces_up(x, kind),
        **tiling.options,
    )


def _empty_gradients(
    d_y: Tensor, weight: Tensor, z: Tensor, h: Tensor | None, has_bias: bool, kind: str
) -> tuple[Tensor, Tensor]:
    rows, width = z.shape[0], weight.shape[1] * (2 if kind == "swiglu" else 1)
    row_tiles = ceil_div(rows, _backward_tiling(d_y, kind).rows) if has_bias else 0
    return z.new_empty(rows, width), z.new_empty(row_tiles, width, dtype=torch.float32)


@custom_op("down_backward", fake=_empty_gradients)
def down_backward(
    d_y: Tensor, weight: Tensor, z: Tensor, h: Tensor | None, has_bias: bool, kind: str
) -> tuple[Tensor, Tensor]:
    """Returns dz, and rows in fp32 whose sum is db. Without a bias there are no such rows."""
    d_z, sums = _empty_gradients(d_y, weight, z, h, has_bias, kind)
    rows, hidden = len(z), weight.shape[1]
    tiling = _backward_tiling(d_y, kind)
    tiles = triton.cdiv(rows, tiling.rows) * triton.cdiv(hidden, tiling.columns)
    piece = (tiling.rows, tiling.piece)
    launch(
        _down_backward_kernel,
        tiling.programs(z, tiles),
        describe_parts(d_z, hidden, piece),
        sums if has_bias else None,
        descriptor(aligned(d_y)[None], (tiling.rows, tiling.depth)),
        descriptor(aligned(weight)[None], (tiling.depth, tiling.columns)),
        describe_parts(z, hidden, piece),
        descriptor(h[None], piece) if h is not None and h_replaces_up(z, kind) else None,
        tiles,
        rows,
        hidden,
        triton.cdiv(d_y.shape[1], tiling.depth),
        KIND=kind,
        **tiling.options,
    )
    return d_z, sums


class Linear(torch.autograd.Function):
    """`x @ weight.T + bias` for x: (rows, inputs). Nothing waits for the parameters' gradients, so they may overlap."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, own: bool) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.own = own
        return mm(x, weight.T, own, bias)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_grad = ctx.needs_input_grad
        d_y = d_out.to(weight.dtype)
        d_weight = on_side_stream(mm, d_y.T, x, ctx.own) if needs_grad[1] else None
        d_bias = on_side_stream(sum_rows, d_y, d_y.dtype) if needs_grad[2] else None
        d_x = mm(d_y, weight, ctx.own) if needs_grad[0] else None
        return d_x, d_weight, d_bias, None


class FeedForward(torch.autograd.Function):
    """With `recompute`, the backward pass finds h again from z, in place of keeping it, if z has all that h needs."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        up: Tensor,
        up_bias: Tensor | None,
        down: Tensor,
        down_bias: Tensor | None,
        kind: str,
        own: bool,
        recompute: bool,
    ) -> Tensor:
        h, z = up_and_activate(x, up, up_bias, kind)
        keeps_h = h_replaces_up(x, kind) or (ctx.needs_input_grad[3] and not recompute)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, up, down, h if keeps_h else None, z)
        ctx.kind, ctx.own = kind, own
        return mm(h, down.T, own, down_bias)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, up, down, h, z = ctx.saved_tensors
        needs_x, needs_up, needs_up_bias, needs_down, needs_down_bias = ctx.needs_input_grad[:5]
        d_y = d_out.to(z.dtype)
        d_down_bias = on_side_stream(sum_rows, d_y, d_y.dtype) if needs_down_bias else None
        d_down = None
        if needs_down:
            # A recomputed h has no name, so that its memory is free again before dz takes its own.
            d_down = on_side_stream(mm, d_y.T, activate(z, ctx.kind) if h is None else h, ctx.own)
        d_z, sums = down_backward(d_y, down, z, h, needs_up_bias, ctx.kind)
        d_up_bias = on_side_stream(sum_rows, sums, z.dtype) if needs_up_bias else None
        d_up = on_side_stream(mm, d_z.T, x, ctx.own) if needs_up else None
        d_x = mm(d_z, up, ctx.own) if needs_x else None
        return d_x, d_up, d_up_bias, d_down, d_down_bias, None, None, None
