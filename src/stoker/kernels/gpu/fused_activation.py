"""The two matmuls of a feed-forward that have an activation as their epilogue.

    forward     z = x Uᵀ + b            h = act(z)
    backward    dz = (dy D) ∘ act'(z)   db = Σ dz

h and dh never make a trip through memory of their own. z is (rows, parts · hidden): SwiGLU has two parts,
gate and up, which the kernels see as a batch of two matrices.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.activation import value_and_slope
from stoker.kernels.gpu.common import Block, Pointer, Scalar, Tiled, aligned, dense, has_large_tiles, launch, tiled
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.gpu.matmul import PORTABLE, Tiling, biased, get, halves, locate, put

# Tuned on Hopper. For SwiGLU's forward pass, `columns` counts gate and up together.
TILINGS = {"forward": Tiling(128, 128, 64, 4, 3, 2), "backward": Tiling(128, 128, 32, 4, 4, 2)}


@triton.jit
def _keep(z: Tiled, part: Scalar, row: Scalar, column: Scalar, tile: Block) -> Block:
    """Store a tile of z, and return it rounded as the backward pass will see it."""
    tile = tile.to(z.dtype)
    put(z, part, row, column, tile)
    return tile


@triton.jit(do_not_specialize=["tiles", "rows", "steps"])
def _up(
    h: Tiled, z: Tiled, x: Tiled, weight: Tiled, bias: Pointer,
    tiles: Scalar, rows: Scalar, hidden: Scalar, steps: Scalar, KIND: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of the weight is N rows, or for SwiGLU N of the gate's above the same N of up's."""
    M: tl.constexpr = x.block_shape[1]
    K: tl.constexpr = x.block_shape[2]
    N: tl.constexpr = weight.block_shape[1]
    WIDE: tl.constexpr = weight.block_shape[0] * weight.block_shape[1]
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        _, row, column = locate(tile, rows, hidden, M, N)
        total = tl.zeros((M, WIDE), tl.float32)
        for step in range(steps):
            right = weight.load([0, column, step * K]).reshape(WIDE, K).T
            total = tl.dot(get(x, 0, row, step * K), right, total, input_precision="ieee")

        finished += tl.num_programs(0)
        _, row, column = locate(finished, rows, hidden, M, N)
        parts = halves(total)
        if KIND == "swiglu":
            parts, ups = halves(parts[0]), halves(parts[1])
        for side in tl.static_range(2):
            first = column + side * (N // 2)
            value, _slope = value_and_slope(_keep(z, 0, row, first, biased(parts[side], bias, first, hidden)), KIND)
            if KIND == "swiglu":
                value *= _keep(z, 1, row, first, biased(ups[side], bias, hidden + first, 2 * hidden))
            put(h, 0, row, first, value)


@triton.jit
def _emit(d_z: Tiled, sums: Pointer, part: Scalar, row: Scalar, first: Scalar, hidden: Scalar, tile: Block) -> None:
    put(d_z, part, row, first, tile)
    if sums is not None:
        column = first + tl.arange(0, tile.shape[1])
        tl.store(sums + part * hidden + column, tl.sum(tile, 0), column < hidden)


@triton.jit(do_not_specialize=["tiles", "rows", "steps"])
def _down_gradient(
    d_z: Tiled, sums: Pointer, d_y: Tiled, weight: Tiled, z: Tiled,
    tiles: Scalar, rows: Scalar, hidden: Scalar, steps: Scalar, KIND: tl.constexpr,
) -> None:  # fmt: skip
    """`sums` has a row of partial sums of dz for each row of tiles."""
    M: tl.constexpr = d_y.block_shape[1]
    N: tl.constexpr = weight.block_shape[2]
    K: tl.constexpr = d_y.block_shape[2]
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        _, row, column = locate(tile, rows, hidden, M, N)
        total = tl.zeros((M, N), tl.float32)
        for step in range(steps):
            total = tl.dot(get(d_y, 0, row, step * K), get(weight, 0, step * K, column), total, input_precision="ieee")

        finished += tl.num_programs(0)
        _, row, column = locate(finished, rows, hidden, M, N)
        mine = None
        if sums is not None:
            mine = sums + row // M * hidden * (2 if KIND == "swiglu" else 1)
        parts = halves(total)
        for side in tl.static_range(2):
            first = column + side * (N // 2)
            value, slope = value_and_slope(get(z, 0, row, first), KIND)
            if KIND == "swiglu":
                _emit(d_z, mine, 1, row, first, hidden, parts[side] * value)
                slope *= get(z, 1, row, first)
            _emit(d_z, mine, 0, row, first, hidden, parts[side] * slope)


def _parts(z: Tensor, hidden: int, tile: tuple[int, int]) -> Any:
    return tiled(z.unflatten(1, (-1, hidden)).transpose(0, 1), tile)


@custom_op("up_and_activate")
def up_and_activate(x: Tensor, weight: Tensor, bias: Tensor | None, kind: str) -> tuple[Tensor, Tensor]:
    """Returns h and z. The hidden width must be a multiple of 8."""
    h, z = _fake_up(x, weight, bias, kind)
    tiling, (rows, hidden) = TILINGS["forward"] if has_large_tiles(x) else PORTABLE, h.shape
    parts = len(weight) // hidden
    columns = tiling.columns // parts
    tiles, half = triton.cdiv(rows, tiling.rows) * triton.cdiv(hidden, columns), (tiling.rows, columns // 2)
    launch(
        _up, tiling.programs(x, tiles),
        tiled(h[None], half), _parts(z, hidden, half), tiled(aligned(x)[None], (tiling.rows, tiling.depth)),
        tiled(aligned(weight).unflatten(0, (-1, hidden)), (parts, columns, tiling.depth)), dense(bias),
        tiles, rows, hidden, triton.cdiv(x.shape[1], tiling.depth), KIND=kind, **tiling.options,
    )  # fmt: skip
    return h, z


@custom_op("down_gradient")
def down_gradient(d_y: Tensor, weight: Tensor, z: Tensor, bias: bool, kind: str) -> tuple[Tensor, Tensor]:
    """Returns dz, and rows in fp32 whose sum is db, of which there are none unless `bias`."""
    tiling, rows, hidden = _backward_tiling(z), len(z), weight.shape[1]
    tiles = triton.cdiv(rows, tiling.rows) * triton.cdiv(hidden, tiling.columns)
    (d_z, sums), half = _fake_down(d_y, weight, z, bias, kind), (tiling.rows, tiling.columns // 2)
    launch(
        _down_gradient, tiling.programs(z, tiles),
        _parts(d_z, hidden, half), sums if bias else None, tiled(aligned(d_y)[None], (tiling.rows, tiling.depth)),
        tiled(aligned(weight)[None], (tiling.depth, tiling.columns)), _parts(z, hidden, half),
        tiles, rows, hidden, triton.cdiv(d_y.shape[1], tiling.depth), KIND=kind, **tiling.options,
    )  # fmt: skip
    return d_z, sums


def _backward_tiling(z: Tensor) -> Tiling:
    return TILINGS["backward"] if has_large_tiles(z) else PORTABLE


def _fake_down(d_y: Tensor, weight: Tensor, z: Tensor, bias: bool, kind: str) -> tuple[Tensor, Tensor]:
    parts = -(-z.shape[0] // _backward_tiling(z).rows) * bias
    return torch.empty_like(z), z.new_empty(parts, z.shape[1], dtype=torch.float32)


def _fake_up(x: Tensor, weight: Tensor, bias: Tensor | None, kind: str) -> tuple[Tensor, Tensor]:
    rows, width = x.shape[0], weight.shape[0]
    return x.new_empty(rows, width // (2 if kind == "swiglu" else 1)), x.new_empty(rows, width)


up_and_activate.register_fake(_fake_up)
down_gradient.register_fake(_fake_down)
