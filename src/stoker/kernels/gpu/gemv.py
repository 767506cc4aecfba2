"""A linear layer on one row, as in decoding one request, with the activation that follows it: y = act(W x + b).

The time is that of reading the weights once. Tensor cores add nothing to that, and their tiles make too few programs
to keep the memory busy, so a program here takes one row of the weight, or a few short ones.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.backend import activated_width
from stoker.kernels.gpu.activation import activation_and_derivative
from stoker.kernels.gpu.common import Block, Pointer, contiguous, launch
from stoker.kernels.gpu.library import custom_op


@triton.jit
def _sum_and_add_bias(acc: Block, bias: Pointer, row: Block) -> Block:
    y = tl.sum(acc, 1)
    if bias is not None:
        y += tl.load(bias + row).to(tl.float32)
    return y


@triton.jit
def _gemv_kernel(
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    KIND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """weight: (OUTPUTS, INPUTS), or for SwiGLU that many rows of gates and then as many of up.

    Each program takes BLOCK_M rows, and loops over them BLOCK_N columns at a time.
    """
    output = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    row = tl.minimum(output, OUTPUTS - 1).to(tl.int64)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    up_acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, INPUTS, BLOCK_N):
        column = start + tl.arange(0, BLOCK_N)[None, :]
        mask = column < INPUTS
        inputs = tl.load(x + column, mask, other=0.0).to(tl.float32)
        acc += inputs * tl.load(weight + row[:, None] * INPUTS + column, mask, other=0.0).to(tl.float32)
        if KIND == "swiglu":
            up = tl.load(weight + (row[:, None] + OUTPUTS) * INPUTS + column, mask, other=0.0)
            up_acc += inputs * up.to(tl.float32)
    y = _sum_and_add_bias(acc, bias, row)
    if KIND != "":
        y, _ = activation_and_derivative(y, KIND)
    if KIND == "swiglu":
        y *= _sum_and_add_bias(up_acc, bias, row + OUTPUTS)
    tl.store(out + output, y, output < OUTPUTS)


def is_one_row(x: Tensor, weight: Tensor) -> bool:
    """Whether `gemv` can take this layer's input."""
    return x.numel() == x.shape[-1] > 0 and weight.is_contiguous() and not torch.is_grad_enabled()


def _empty_output(x: Tensor, weight: Tensor, bias: Tensor | None, kind: str) -> Tensor:
    return x.new_empty(*x.shape[:-1], activated_width(weight.shape[0], kind))


@custom_op("gemv", fake=_empty_output)
def gemv(x: Tensor, weight: Tensor, bias: Tensor | None, kind: str) -> Tensor:
    """`kind` is an activation, or empty for none. It has no gradient."""
    out = _empty_output(x, weight, bias, kind)
    outputs, inputs = out.shape[-1], x.shape[-1]
    block_n = min(1024, triton.next_power_of_2(inputs))
    block_m = min(32, 1024 // block_n)
    constants = {"OUTPUTS": outputs, "INPUTS": inputs, "KIND": kind, "BLOCK_M": block_m, "BLOCK_N": block_n}
    programs = triton.cdiv(outputs, block_m)
    launch(_gemv_kernel, programs, out, x.contiguous(), weight, contiguous(bias), num_warps=2, **constants)
    return out
