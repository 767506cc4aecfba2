"""Linear layers that multiply from packed weights, for inference.

With 8-bit activations, each row of x is first rounded to the weights' own code, with a scale of its own. A few
outlier columns may stay out of that, and are multiplied in 16 bits (Dettmers et al. 2022). No row's result depends on
the others in its batch.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.kernels._linear import torch_linear
from stoker.kernels.activation import Activation, activate_reference, check_kind
from stoker.kernels.backend import forces_own, runs_triton, upcast
from stoker.kernels.packed import FP8, LARGEST, Packed, round_rows, unpack_reference


def _check(weight: Packed, inputs: int, bias: Tensor | None) -> None:
    values, layout, rounds, marks = weight
    if layout.columns != inputs or (bias is not None and bias.shape != values.shape[:1]):
        raise ValueError(f"a weight of the shape {len(values), layout.columns} does not fit its input or its bias")
    if rounds and not (layout.code in LARGEST and layout.groups == 1):
        raise ValueError("rounded inputs need 8-bit weights with one scale for each row")
    if layout.code == FP8 and not rounds:
        raise ValueError("FP8 weights need rounded inputs")
    marks_fit = marks is None or (rounds and marks.shape == (inputs,))
    if bool(layout.outliers) != (marks is not None) or not marks_fit:
        raise ValueError("outliers need rounded inputs, and a mark for each column")


@torch.no_grad()
def packed_linear(x: Tensor, weight: Packed, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`. It has no gradient: `frozen_linear` has."""
    return _layer(x, weight, bias, "")


@torch.no_grad()
def packed_feed_forward(
    x: Tensor, up: Packed, up_bias: Tensor | None, down: Packed, down_bias: Tensor | None, kind: Activation
) -> Tensor:
    """`feed_forward` with packed weights. It has no gradient."""
    check_kind(kind)
    return _layer(_layer(x, up, up_bias, kind), down, down_bias, "")


def _layer(x: Tensor, weight: Packed, bias: Tensor | None, kind: Activation | Literal[""]) -> Tensor:
    _check(weight, x.shape[-1], bias)
    bias = None if bias is None else bias.to(x.dtype)
    if runs_triton(x):
        from stoker.kernels.gpu import quantized as gpu

        values, layout, rounds, marks = weight
        return gpu.packed_layer(x, values, kind, list(layout), rounds, marks, bias, forces_own())
    y = packed_linear_reference(x, weight, bias)
    return activate_reference(y, kind) if kind else y


def packed_linear_reference(x: Tensor, weight: Packed, bias: Tensor | None = None) -> Tensor:
    values, layout, rounds, marks = weight
    if not rounds:
        return torch_linear(x, unpack_reference(values, layout, x.dtype), bias)
    levels, scales = round_rows(x if marks is None else x.masked_fill(marks > 0, 0), layout.code)
    y = torch_linear(levels, unpack_reference(values, layout, levels.dtype), None) * scales
    if marks is not None:
        y += F.linear(upcast(x[..., marks > 0]), layout.sections(values)[2].to(y.dtype))
    return (y if bias is None else y + bias).to(x.dtype)
