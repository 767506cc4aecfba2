"""`mix_experts` on a GPU: dispatch, two grouped matmuls and a gated sum, or for a few rows two matrix-vector passes."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.activation import Activation
from stoker.kernels.gpu import grouped
from stoker.kernels.gpu.activation import value_and_slope
from stoker.kernels.gpu.common import Pointer, dense, launch
from stoker.kernels.gpu.dispatch import Groups, collect, group, spread
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.overlap import on_side_stream


def mix(x: Tensor, chosen: Tensor, gates: Tensor, up: Tensor, down: Tensor, kind: Activation) -> Tensor:
    count, learns = len(down) // x.shape[1], torch.is_grad_enabled()
    if chosen.numel() <= count and not learns:  # past that, choices share experts, which should be read only once
        hidden = _times_chosen(x, up, chosen, None, count, kind)
        return _times_chosen(hidden, down, chosen, gates, count, "")
    groups = Groups(*group(chosen, count, grouped.tile_rows(x, chosen.numel(), count)))
    return _Mix.apply(x, gates, up, down, groups, kind, learns)


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gates: Tensor, up: Tensor, down: Tensor, groups: Groups, kind: str, learns: bool
    ) -> Tensor:
        rows, _ = spread(x, groups.sources, gates.shape[1], None, None)
        h, z = grouped.forward(rows, up, groups.owners, groups.bounds, kind, learns)
        results, _ = grouped.forward(h, down, groups.owners, groups.bounds, "", False)
        wanted, ctx.kind = ctx.needs_input_grad, kind
        ctx.save_for_backward(
            rows if wanted[2] else None, h if wanted[3] else None, z, results, gates, up, down, *groups
        )
        return collect(results, groups.places, gates)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (rows, h, z, results, gates, up, down, places, sources, owners, bounds) = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        d_results, d_gates = spread(upstream.to(z.dtype), sources, gates.shape[1], gates, results)
        d_down = on_side_stream(grouped.weight_gradient, d_results, h, bounds) if wanted[3] else None
        d_z = grouped.backward(d_results, down, owners, bounds, ctx.kind, z)
        d_up = on_side_stream(grouped.weight_gradient, d_z, rows, bounds) if wanted[2] else None
        d_x = collect(grouped.backward(d_z, up, owners, bounds, "", None), places, None) if wanted[0] else None
        return d_x, d_gates, d_up, d_down, None, None, None


@triton.jit
def _chosen_vector(
    out: Pointer, x: Pointer, weight: Pointer, chosen: Pointer, gates: Pointer,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ACTIVE: tl.constexpr, KIND: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Without gates, x has a row for each token and `out` one for each choice. With them it is the other way round."""
    PARTS: tl.constexpr = 2 if KIND == "swiglu" else 1
    TERMS: tl.constexpr = 1 if gates is None else ACTIVE
    target = tl.program_id(0) // (OUTPUTS // ROWS)
    row = tl.program_id(0) % (OUTPUTS // ROWS) * ROWS + tl.arange(0, ROWS)
    total, second = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for term in tl.range(TERMS, loop_unroll_factor=2):
        choice = target * TERMS + term
        expert = tl.load(chosen + choice).to(tl.int64)
        matrix = weight + (tl.maximum(expert, 0) * PARTS * OUTPUTS + row[:, None]) * INPUTS
        source, gate = x + choice // ACTIVE * INPUTS, 1.0
        if gates is not None:
            source, gate = x + choice * INPUTS, tl.where(expert < 0, 0.0, tl.load(gates + choice).to(tl.float32))
        for at in range(0, INPUTS, COLUMNS):
            column = at + tl.arange(0, COLUMNS)[None, :]
            inside = column < INPUTS
            inputs = gate * tl.load(source + column, inside, other=0.0).to(tl.float32)
            total += inputs * tl.load(matrix + column, inside, other=0.0).to(tl.float32)
            if PARTS == 2:
                second += inputs * tl.load(matrix + OUTPUTS * INPUTS + column, inside, other=0.0).to(tl.float32)
    y = tl.sum(total, 1)
    if KIND != "":
        y, _ = value_and_slope(y, KIND)
    if PARTS == 2:
        y *= tl.sum(second, 1)
    tl.store(out + target * OUTPUTS + row, y)


def _output(x: Tensor, weight: Tensor, chosen: Tensor, gates: Tensor | None, count: int, kind: str) -> Tensor:
    outputs = weight.shape[0] // count // (2 if kind == "swiglu" else 1)
    return x.new_empty(chosen.numel() if gates is None else chosen.shape[0], outputs)


@custom_op("times_chosen")
def _times_chosen(x: Tensor, weight: Tensor, chosen: Tensor, gates: Tensor | None, count: int, kind: str) -> Tensor:
    """As in `vector.py`, a program reads a row of a matrix, or a few short ones."""
    out, columns = _output(x, weight, chosen, gates, count, kind), min(1024, triton.next_power_of_2(x.shape[1]))
    rows = min(8, 1024 // columns)  # it divides the outputs
    launch(
        _chosen_vector, out.numel() // rows,
        out, x.contiguous(), weight.contiguous(), chosen.contiguous(), dense(gates),
        OUTPUTS=out.shape[1], INPUTS=x.shape[1], ACTIVE=chosen.shape[1], KIND=kind, ROWS=rows, COLUMNS=columns,
        num_warps=2,
    )  # fmt: skip
    return out


_times_chosen.register_fake(_output)
