"""A linear layer on one row, as in decoding one request, with the activation that follows it.

The time is that of reading the weights once. Tensor cores add nothing to that, and their tiles make too few programs
to keep the memory busy, so a program here takes one row of the weight, or a few short ones.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.activation import value_and_slope
from stoker.kernels.gpu.common import Block, Pointer, dense, launch
from stoker.kernels.gpu.library import custom_op


@triton.jit
def _biased(total: Block, bias: Pointer, row: Block) -> Block:
    y = tl.sum(total, 1)
    if bias is not None:
        y += tl.load(bias + row).to(tl.float32)
    return y


@triton.jit
def _times_vector(
    out: Pointer, x: Pointer, weight: Pointer, bias: Pointer,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """For SwiGLU the weight has OUTPUTS rows of gates, and then as many of values."""
    mine = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row = tl.minimum(mine, OUTPUTS - 1).to(tl.int64)
    total, second = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for at in range(0, INPUTS, COLUMNS):
        column = at + tl.arange(0, COLUMNS)[None, :]
        inside = column < INPUTS
        inputs = tl.load(x + column, inside, other=0.0).to(tl.float32)
        total += inputs * tl.load(weight + row[:, None] * INPUTS + column, inside, other=0.0).to(tl.float32)
        if KIND == "swiglu":
            values = tl.load(weight + (row[:, None] + OUTPUTS) * INPUTS + column, inside, other=0.0)
            second += inputs * values.to(tl.float32)
    y = _biased(total, bias, row)
    if KIND != "":
        y, _ = value_and_slope(y, KIND)
    if KIND == "swiglu":
        y *= _biased(second, bias, row + OUTPUTS)
    tl.store(out + mine, y, mine < OUTPUTS)


def is_one_row(x: Tensor, weight: Tensor) -> bool:
    return x.numel() == x.shape[-1] > 0 and weight.is_contiguous() and not torch.is_grad_enabled()


def _output(x: Tensor, weight: Tensor, bias: Tensor | None, kind: str) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(weight) // (2 if kind == "swiglu" else 1))


def _tile(inputs: int) -> dict[str, int]:
    columns = min(1024, triton.next_power_of_2(inputs))
    return {"ROWS": min(32, 1024 // columns), "COLUMNS": columns, "num_warps": 2}


@custom_op("times_vector")
def times_vector(x: Tensor, weight: Tensor, bias: Tensor | None, kind: str) -> Tensor:
    """`kind` is an activation, or empty. It has no gradient."""
    out = _output(x, weight, bias, kind)
    outputs, inputs, tile = out.shape[-1], x.shape[-1], _tile(x.shape[-1])
    launch(
        _times_vector, triton.cdiv(outputs, tile["ROWS"]), out, x.contiguous(), weight, dense(bias),
        OUTPUTS=outputs, INPUTS=inputs, KIND=kind, **tile,
    )  # fmt: skip
    return out


times_vector.register_fake(_output)
