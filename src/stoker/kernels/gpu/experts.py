"""`mix_experts`: two grouped matmuls over the buffer of `routing.py`, or for a few rows two matrix-vector passes.

    forward     z = x Uᵀ, h = act(z)        y = h Dᵀ
    backward    dz = (dy D) ∘ act'(z)       dx = dz U        dD = dyᵀ h        dU = dzᵀ x

Each tile of the buffer's rows meets the matrix of its own expert. The kernels work as those of `matmul.py` and
`linear.py` do, but read from the device how many tiles there are.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.backend import activated_width
from stoker.kernels.gpu.activation import activation_and_derivative
from stoker.kernels.gpu.common import (
    Descriptor,
    Pointer,
    Scalar,
    aligned,
    contiguous,
    descriptor,
    has_large_tiles,
    launch,
)
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.gpu.linear import describe_parts
from stoker.kernels.gpu.matmul import PORTABLE, Tiling, load_tile, split_columns, store_tile, tile_origin
from stoker.kernels.gpu.routing import Permutation, permute, sort_by_expert, unpermute
from stoker.kernels.overlap import on_side_stream

TILINGS = {  # tuned on Hopper
    "activation": Tiling(128, 128, 64, 4, 3, 2),  # for SwiGLU, `columns` counts gate and up together
    "narrow": Tiling(128, 128, 64, 4, 3, 2),
    "wide": Tiling(128, 256, 64, 8, 4, 1),
    "narrow derivative": Tiling(128, 128, 32, 4, 4, 2),
    "wide derivative": Tiling(128, 256, 64, 8, 3, 1),
    "few": Tiling(64, 64, 128, 4, 3, 2),  # for experts with few rows, whose time is that of reading the weights
    "tall": Tiling(256, 128, 64, 8, 4, 1),
}


def mix_experts(x: Tensor, chosen: Tensor, gates: Tensor, up: Tensor, down: Tensor, kind: str) -> Tensor:
    count = len(down) // x.shape[1]
    training = torch.is_grad_enabled()
    if chosen.numel() <= count and not training:  # past that, choices share experts, which should be read only once
        hidden = expert_gemv(x, up, chosen, None, count, kind)
        return expert_gemv(hidden, down, chosen, gates, count, "")
    tile_rows = PORTABLE.rows
    if has_large_tiles(x):
        tile_rows = TILINGS["few" if chosen.numel() <= 64 * count else "wide"].rows
    permutation = Permutation(*sort_by_expert(chosen, count, tile_rows))
    return _Experts.apply(x, gates, up, down, permutation, kind, training)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gates: Tensor,
        up: Tensor,
        down: Tensor,
        permutation: Permutation,
        kind: str,
        training: bool,
    ) -> Tensor:
        positions, sources, tile_experts, bounds = permutation
        rows, _ = permute(x, sources, gates.shape[1], None, None)
        h, z = grouped_linear(rows, up, tile_experts, bounds, kind, training)
        results, _ = grouped_linear(h, down, tile_experts, bounds, "", False)
        needs_up, needs_down = ctx.needs_input_grad[2:4]
        kept_rows, kept_h = rows if needs_up else None, h if needs_down else None
        ctx.save_for_backward(kept_rows, kept_h, z, results, gates, up, down, *permutation)
        ctx.kind = kind
        return unpermute(results, positions, gates)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        rows, h, z, results, gates, up, down, positions, sources, tile_experts, bounds = ctx.saved_tensors
        needs_x, _, needs_up, needs_down = ctx.needs_input_grad[:4]
        d_results, d_gates = permute(d_out.to(z.dtype), sources, gates.shape[1], gates, results)
        d_down = on_side_stream(grouped_weight_gradient, d_results, h, bounds) if needs_down else None
        d_z = grouped_input_gradient(d_results, down, z, tile_experts, bounds, ctx.kind)
        d_up = on_side_stream(grouped_weight_gradient, d_z, rows, bounds) if needs_up else None
        d_x = None
        if needs_x:
            d_x = unpermute(grouped_input_gradient(d_z, up, None, tile_experts, bounds, ""), positions, None)
        return d_x, d_gates, d_up, d_down, None, None, None


@triton.jit(do_not_specialize=["steps", "count"])
def _grouped_matmul_kernel(
    out: Descriptor,
    z: Descriptor,
    x: Descriptor,
    weight: Descriptor,
    tile_experts: Pointer,
    bounds: Pointer,
    count: Scalar,
    columns: Scalar,
    steps: Scalar,
    KIND: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """x: the buffer. `weight` holds every expert's matrix. The loop over tiles is the persistent one of `matmul.py`.

    KIND is the activation, or empty. z is written going forward, if it is given, and read going BACKWARD.
    """
    BLOCK_M: tl.constexpr = x.block_shape[1]
    BLOCK_K: tl.constexpr = x.block_shape[2]
    BLOCK_N: tl.constexpr = 2 * out.block_shape[2]
    PARTS: tl.constexpr = weight.block_shape[0]
    rows = tl.load(bounds + count)
    epilogue_tile = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(
        tl.program_id(0), rows // BLOCK_M * tl.cdiv(columns, BLOCK_N), tl.num_programs(0), flatten=True
    ):
        _, row, column = tile_origin(tile, rows, columns, BLOCK_M, BLOCK_N)
        expert = tl.load(tile_experts + row // BLOCK_M)
        acc = tl.zeros((BLOCK_M, PARTS * BLOCK_N), tl.float32)
        for step in range(steps):
            if BACKWARD:
                right = load_tile(weight, expert, step * BLOCK_K, column)
            else:
                right = weight.load([expert * PARTS, column, step * BLOCK_K]).reshape(PARTS * BLOCK_N, BLOCK_K).T
            acc = tl.dot(load_tile(x, 0, row, step * BLOCK_K), right, acc, input_precision="ieee")

        epilogue_tile += tl.num_programs(0)
        _, row, column = tile_origin(epilogue_tile, rows, columns, BLOCK_M, BLOCK_N)
        parts = split_columns(acc)
        if PARTS == 2:
            parts, ups = split_columns(parts[0]), split_columns(parts[1])
        for half in tl.static_range(2):
            first, part = column + half * (BLOCK_N // 2), parts[half]
            if KIND != "" and BACKWARD:
                value, derivative = activation_and_derivative(load_tile(z, 0, row, first), KIND)
                if KIND == "swiglu":
                    store_tile(out, 1, row, first, part * value)
                    derivative *= load_tile(z, 1, row, first)
                part *= derivative
            elif KIND != "":
                if z is not None:
                    store_tile(z, 0, row, first, part)
                # It is rounded as the backward pass will see it.
                part, _derivative = activation_and_derivative(part.to(x.dtype), KIND)
                if PARTS == 2:
                    if z is not None:
                        store_tile(z, 1, row, first, ups[half])
                    part *= ups[half].to(x.dtype)
            store_tile(out, 0, row, first, part)


def _tiling(x: Tensor, tile_rows: int, columns: int, kind: str, backward: bool) -> Tiling:
    if not has_large_tiles(x):
        return PORTABLE
    if tile_rows == TILINGS["few"].rows:
        return TILINGS["few"]
    if kind and not backward:
        return TILINGS["activation"]
    name = "narrow" if columns % 256 else "wide"
    return TILINGS[f"{name} derivative" if kind else name]


def _launch_grouped(
    out: Tensor,
    z: Tensor | None,
    x: Tensor,
    weight: Tensor,
    tile_experts: Tensor,
    bounds: Tensor,
    kind: str,
    backward: bool,
) -> None:
    count, depth = len(bounds) - 1, x.shape[1]
    columns = weight.shape[1] if backward else out.shape[1]
    tiling = _tiling(x, len(x) // len(tile_experts), columns, kind, backward)
    if backward:
        block_n = tiling.columns
        matrices = descriptor(aligned(weight).unflatten(0, (count, depth)), (tiling.depth, block_n))
    else:
        parts = 2 if kind == "swiglu" else 1
        block_n = tiling.columns // parts
        matrices = descriptor(aligned(weight).unflatten(0, (-1, columns)), (parts, block_n, tiling.depth))
    half_tile = (tiling.rows, block_n // 2)
    launch(
        _grouped_matmul_kernel,
        tiling.programs(x, len(tile_experts) * triton.cdiv(columns, block_n)),
        describe_parts(out, columns, half_tile),
        None if z is None else describe_parts(z, columns, half_tile),
        descriptor(x[None], (tiling.rows, tiling.depth)),
        matrices,
        tile_experts,
        bounds,
        count,
        columns,
        triton.cdiv(depth, tiling.depth),
        KIND=kind,
        BACKWARD=backward,
        **tiling.options,
    )


def _empty_outputs(x: Tensor, weight: Tensor, tile_experts: Tensor, bounds: Tensor, kind: str, keep_z: bool) -> Any:
    rows = x.shape[0]
    width = weight.shape[0] // (bounds.shape[0] - 1)
    return x.new_empty(rows, activated_width(width, kind)), x.new_empty(rows if keep_z else 0, width)


@custom_op("grouped_linear", fake=_empty_outputs)
def grouped_linear(
    x: Tensor, weight: Tensor, tile_experts: Tensor, bounds: Tensor, kind: str, keep_z: bool
) -> tuple[Tensor, Tensor]:
    """Returns the result after the activation `kind`, if there is one, and z, which is empty unless `keep_z`."""
    out, z = _empty_outputs(x, weight, tile_experts, bounds, kind, keep_z)
    _launch_grouped(out, z if keep_z else None, x, weight, tile_experts, bounds, kind, backward=False)
    return out, z


def _empty_input_gradient(d_y: Tensor, weight: Tensor, z: Tensor | None, *_: Any) -> Tensor:
    return d_y.new_empty(d_y.shape[0], weight.shape[1] if z is None else z.shape[1])


@custom_op("grouped_input_gradient", fake=_empty_input_gradient)
def grouped_input_gradient(
    d_y: Tensor, weight: Tensor, z: Tensor | None, tile_experts: Tensor, bounds: Tensor, kind: str
) -> Tensor:
    """Returns the gradient of a layer's input, or, given the z whose activation that input was, the gradient of z."""
    out = _empty_input_gradient(d_y, weight, z)
    _launch_grouped(out, z, d_y, weight, tile_experts, bounds, kind, backward=True)
    return out


@triton.jit
def _grouped_weight_gradient_kernel(
    out: Descriptor, d_y: Descriptor, x: Descriptor, bounds: Pointer, rows: Scalar, columns: Scalar
) -> None:
    """out[expert] = dyᵀ x over that expert's rows, as (rows, columns).

    There is a program for each tile: experts differ in their numbers of rows, and the GPU's scheduler evens that out.
    """
    BLOCK_K: tl.constexpr = x.block_shape[1]
    BLOCK_M: tl.constexpr = d_y.block_shape[2]
    BLOCK_N: tl.constexpr = x.block_shape[2]
    expert, row, column = tile_origin(tl.program_id(0), rows, columns, BLOCK_M, BLOCK_N)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(tl.load(bounds + expert), tl.load(bounds + expert + 1), BLOCK_K):
        acc = tl.dot(load_tile(d_y, 0, row, start, True), load_tile(x, 0, start, column), acc, input_precision="ieee")
    parts = split_columns(acc)
    for half in tl.static_range(2):
        store_tile(out, expert, row, column + half * (BLOCK_N // 2), parts[half])


def _empty_weight_gradient(d_y: Tensor, x: Tensor, bounds: Tensor) -> Tensor:
    return x.new_empty((bounds.shape[0] - 1) * d_y.shape[1], x.shape[1])


@custom_op("grouped_weight_gradient", fake=_empty_weight_gradient)
def grouped_weight_gradient(d_y: Tensor, x: Tensor, bounds: Tensor) -> Tensor:
    out = _empty_weight_gradient(d_y, x, bounds)
    count, rows, columns = len(bounds) - 1, d_y.shape[1], x.shape[1]
    tiling = TILINGS["narrow" if rows % 256 else "tall"] if has_large_tiles(x) else PORTABLE
    launch(
        _grouped_weight_gradient_kernel,
        count * triton.cdiv(rows, tiling.rows) * triton.cdiv(columns, tiling.columns),
        descriptor(out.unflatten(0, (-1, rows)), (tiling.rows, tiling.columns // 2)),
        descriptor(d_y[None], (tiling.depth, tiling.rows)),
        descriptor(x[None], (tiling.depth, tiling.columns)),
        bounds,
        rows,
        columns,
        **tiling.options,
    )
    return out


@triton.jit
def _expert_gemv_kernel(
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    chosen: Pointer,
    gates: Pointer,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACTIVE: tl.constexpr,
    KIND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """As in `gemv.py`, each program reads BLOCK_M rows of a matrix, which here is a chosen expert's.

    Without `gates`, x has a row for each token and `out` has one for each choice. With them it is the other way round,
    and a program adds up its token's ACTIVE choices.
    """
    PARTS: tl.constexpr = 2 if KIND == "swiglu" else 1
    TERMS: tl.constexpr = 1 if gates is None else ACTIVE
    out_row = tl.program_id(0) // (OUTPUTS // BLOCK_M)
    row = tl.program_id(0) % (OUTPUTS // BLOCK_M) * BLOCK_M + tl.arange(0, BLOCK_M)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    up_acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for term in tl.range(TERMS, loop_unroll_factor=2):
        choice = out_row * TERMS + term
        expert = tl.load(chosen + choice).to(tl.int64)
        matrix = weight + (tl.maximum(expert, 0) * PARTS * OUTPUTS + row[:, None]) * INPUTS
        source, gate = x + choice // ACTIVE * INPUTS, 1.0
        if gates is not None:
            source = x + choice * INPUTS
            gate = tl.where(expert < 0, 0.0, tl.load(gates + choice).to(tl.float32))
        for start in range(0, INPUTS, BLOCK_N):
            column = start + tl.arange(0, BLOCK_N)[None, :]
            mask = column < INPUTS
            inputs = gate * tl.load(source + column, mask, other=0.0).to(tl.float32)
            acc += inputs * tl.load(matrix + column, mask, other=0.0).to(tl.float32)
            if PARTS == 2:
                up_acc += inputs * tl.load(matrix + OUTPUTS * INPUTS + column, mask, other=0.0).to(tl.float32)
    y = tl.sum(acc, 1)
    if KIND != "":
        y, _ = activation_and_derivative(y, KIND)
    if PARTS == 2:
        y *= tl.sum(up_acc, 1)
    tl.store(out + out_row * OUTPUTS + row, y)


def _empty_gemv(x: Tensor, weight: Tensor, chosen: Tensor, gates: Tensor | None, count: int, kind: str) -> Tensor:
    rows = chosen.numel() if gates is None else chosen.shape[0]
    return x.new_empty(rows, activated_width(weight.shape[0] // count, kind))


@custom_op("expert_gemv", fake=_empty_gemv)
def expert_gemv(x: Tensor, weight: Tensor, chosen: Tensor, gates: Tensor | None, count: int, kind: str) -> Tensor:
    out = _empty_gemv(x, weight, chosen, gates, count, kind)
    block_n = min(1024, triton.next_power_of_2(x.shape[1]))
    block_m = min(8, 1024 // block_n)  # it divides the outputs
    launch(
        _expert_gemv_kernel,
        out.numel() // block_m,
        out,
        x.contiguous(),
        weight.contiguous(),
        chosen.contiguous(),
        contiguous(gates),
        OUTPUTS=out.shape[1],
        INPUTS=x.shape[1],
        ACTIVE=chosen.shape[1],
        KIND=kind,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        num_warps=2,
    )
    return out
