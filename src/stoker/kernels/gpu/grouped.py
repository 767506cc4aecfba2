"""Grouped matmuls over the buffer of `dispatch.py`: each tile of rows meets the matrix of its own expert.

    forward     z = x Uᵀ, h = act(z)        y = h Dᵀ
    backward    dz = (dy D) ∘ act'(z)       dx = dz U        dD = dyᵀ h        dU = dzᵀ x

They work as `matmul.py` and `fused_activation.py` do, but read from the device how many tiles there are.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.activation import value_and_slope
from stoker.kernels.gpu.common import Pointer, Scalar, Tiled, aligned, has_large_tiles, launch, tiled
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.gpu.matmul import PORTABLE, Tiling, get, halves, locate, put

TILINGS = {  # tuned on Hopper. For SwiGLU's `activated`, `columns` counts gate and up together
    "activated": Tiling(128, 128, 64, 4, 3, 2),
    "narrow": Tiling(128, 128, 64, 4, 3, 2),
    "wide": Tiling(128, 256, 64, 8, 4, 1),
    "narrow sloped": Tiling(128, 128, 32, 4, 4, 2),
    "wide sloped": Tiling(128, 256, 64, 8, 3, 1),
    "few": Tiling(64, 64, 128, 4, 3, 2),  # for experts with few rows, whose time is that of reading the weights
    "tall": Tiling(256, 128, 64, 8, 4, 1),
}


def tile_rows(x: Tensor, choices: int, count: int) -> int:
    if not has_large_tiles(x):
        return PORTABLE.rows
    return TILINGS["few" if choices <= 64 * count else "wide"].rows


@triton.jit(do_not_specialize=["steps", "count"])
def _grouped(
    out: Tiled, z: Tiled, x: Tiled, weight: Tiled, owners: Pointer, bounds: Pointer,
    count: Scalar, columns: Scalar, steps: Scalar, KIND: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """KIND is the activation, or empty. z is written going forward, if it is given, and read going backward."""
    M: tl.constexpr = x.block_shape[1]
    K: tl.constexpr = x.block_shape[2]
    N: tl.constexpr = 2 * out.block_shape[2]
    PARTS: tl.constexpr = weight.block_shape[0]
    rows = tl.load(bounds + count)
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), rows // M * tl.cdiv(columns, N), tl.num_programs(0), flatten=True):
        _, row, column = locate(tile, rows, columns, M, N)
        expert = tl.load(owners + row // M)
        total = tl.zeros((M, PARTS * N), tl.float32)
        for step in range(steps):
            if BACKWARD:
                right = get(weight, expert, step * K, column)
            else:
                right = weight.load([expert * PARTS, column, step * K]).reshape(PARTS * N, K).T
            total = tl.dot(get(x, 0, row, step * K), right, total, input_precision="ieee")

        finished += tl.num_programs(0)
        _, row, column = locate(finished, rows, columns, M, N)
        parts = halves(total)
        if PARTS == 2:
            parts, ups = halves(parts[0]), halves(parts[1])
        for side in tl.static_range(2):
            first, part = column + side * (N // 2), parts[side]
            if KIND != "" and BACKWARD:
                value, slope = value_and_slope(get(z, 0, row, first), KIND)
                if KIND == "swiglu":
                    put(out, 1, row, first, part * value)
                    slope *= get(z, 1, row, first)
                part *= slope
            elif KIND != "":
                if z is not None:
                    put(z, 0, row, first, part)
                part, _slope = value_and_slope(part.to(x.dtype), KIND)  # rounded as the backward pass will see it
                if PARTS == 2:
                    if z is not None:
                        put(z, 1, row, first, ups[side])
                    part *= ups[side].to(x.dtype)
            put(out, 0, row, first, part)


def _multiply(
    out: Tensor, z: Tensor | None, x: Tensor, weight: Tensor, owners: Tensor, bounds: Tensor, kind: str, backward: bool
) -> Tensor:
    count, depth, parts = len(bounds) - 1, x.shape[1], 2 if kind == "swiglu" and not backward else 1
    columns = weight.shape[1] if backward else out.shape[1]
    name = "narrow" if columns % 256 else "wide"
    if kind:
        name = f"{name} sloped" if backward else "activated"
    tiling = TILINGS[name if len(x) // len(owners) == TILINGS[name].rows else "few"] if has_large_tiles(x) else PORTABLE
    across = tiling.columns // parts

    def in_parts(result: Tensor) -> Any:
        return tiled(result.unflatten(1, (-1, columns)).transpose(0, 1), (tiling.rows, across // 2))

    if backward:
        matrices = tiled(aligned(weight).unflatten(0, (count, depth)), (tiling.depth, across))
    else:
        matrices = tiled(aligned(weight).unflatten(0, (-1, columns)), (parts, across, tiling.depth))
    launch(
        _grouped, tiling.programs(x, len(owners) * triton.cdiv(columns, across)),
        in_parts(out), None if z is None else in_parts(z), tiled(x[None], (tiling.rows, tiling.depth)), matrices,
        owners, bounds, count, columns, triton.cdiv(depth, tiling.depth),
        KIND=kind, BACKWARD=backward, **tiling.options,
    )  # fmt: skip
    return out


def _outputs(x: Tensor, weight: Tensor, owners: Tensor, bounds: Tensor, kind: str, keeps: bool) -> Any:
    rows, width = x.shape[0], weight.shape[0] // (bounds.shape[0] - 1)
    return x.new_empty(rows, width // (2 if kind == "swiglu" else 1)), x.new_empty(rows * keeps, width)


@custom_op("grouped_linear")
def forward(x: Tensor, weight: Tensor, owners: Tensor, bounds: Tensor, kind: str, keeps: bool) -> tuple[Tensor, Tensor]:
    """Returns the result after the activation `kind`, if there is one, and if it `keeps` that, the one before."""
    out, z = _outputs(x, weight, owners, bounds, kind, keeps)
    return _multiply(out, z if keeps else None, x, weight, owners, bounds, kind, backward=False), z


def _input_gradient(d_y: Tensor, weight: Tensor, owners: Tensor, bounds: Tensor, kind: str, z: Tensor | None) -> Tensor:
    return d_y.new_empty(d_y.shape[0], (weight if z is None else z).shape[1])


@custom_op("grouped_input_gradient")
def backward(d_y: Tensor, weight: Tensor, owners: Tensor, bounds: Tensor, kind: str, z: Tensor | None) -> Tensor:
    """The gradient of a layer's input, or with a `kind` that of the z whose activation was its input."""
    out = _input_gradient(d_y, weight, owners, bounds, kind, z)
    return _multiply(out, z, d_y, weight, owners, bounds, kind, backward=True)


@triton.jit
def _outer(out: Tiled, d_y: Tiled, x: Tiled, bounds: Pointer, rows: Scalar, columns: Scalar) -> None:
    """A program for each tile: experts differ in their numbers of rows, and the GPU's own scheduler evens that out."""
    K: tl.constexpr = x.block_shape[1]
    M: tl.constexpr = d_y.block_shape[2]
    N: tl.constexpr = x.block_shape[2]
    expert, row, column = locate(tl.program_id(0), rows, columns, M, N)
    total = tl.zeros((M, N), tl.float32)
    for at in range(tl.load(bounds + expert), tl.load(bounds + expert + 1), K):
        total = tl.dot(get(d_y, 0, row, at, True), get(x, 0, at, column), total, input_precision="ieee")
    parts = halves(total)
    for side in tl.static_range(2):
        put(out, expert, row, column + side * (N // 2), parts[side])


def _weight_gradient(d_y: Tensor, x: Tensor, bounds: Tensor) -> Tensor:
    return x.new_empty((bounds.shape[0] - 1) * d_y.shape[1], x.shape[1])


@custom_op("grouped_weight_gradient")
def weight_gradient(d_y: Tensor, x: Tensor, bounds: Tensor) -> Tensor:
    out, rows, columns = _weight_gradient(d_y, x, bounds), d_y.shape[1], x.shape[1]
    tiling = TILINGS["narrow" if rows % 256 else "tall"] if has_large_tiles(x) else PORTABLE
    launch(
        _outer, len(out) // rows * triton.cdiv(rows, tiling.rows) * triton.cdiv(columns, tiling.columns),
        tiled(out.unflatten(0, (-1, rows)), (tiling.rows, tiling.columns // 2)),
        tiled(d_y[None], (tiling.depth, tiling.rows)), tiled(x[None], (tiling.depth, tiling.columns)),
        bounds, rows, columns, **tiling.options,
    )  # fmt: skip
    return out


forward.register_fake(_outputs)
backward.register_fake(_input_gradient)
weight_gradient.register_fake(_weight_gradient)
