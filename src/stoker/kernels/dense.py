"""Matmuls: a plain one, a linear layer, and the feed-forward with its activation fused in."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.kernels import fp8 as eight_bit
from stoker.kernels import onednn
from stoker.kernels.activation import Activation, activate, activate_reference, check_kind
from stoker.kernels.backend import insists, runs_triton


def matmul(a: Tensor, b: Tensor, residual: Tensor | None = None, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    """`alpha * a @ b + beta * residual` for batches of matrices. It has no gradient."""
    if a.dim() != 3 or b.shape[:-1] != (a.shape[0], a.shape[2]) or a.dtype != b.dtype:
        raise ValueError(f"{tuple(a.shape)} and {tuple(b.shape)} are not batches of matrices that multiply")
    if residual is not None and residual.shape != (*a.shape[:2], b.shape[2]):
        raise ValueError("residual must have the shape of the product")
    if runs_triton(a) and insists():
        from stoker.kernels.gpu.matmul import matmul as own

        return own(a, b, None, residual, alpha, beta)
    return matmul_reference(a, b, residual, alpha, beta)


def matmul_reference(
    a: Tensor, b: Tensor, residual: Tensor | None = None, alpha: float = 1.0, beta: float = 1.0
) -> Tensor:
    if residual is None:
        return a @ b if alpha == 1 else alpha * (a @ b)
    return torch.baddbmm(residual, a, b, alpha=alpha, beta=beta)


def _operands(x: Tensor, width: int, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """A layer's weight and bias, checked against its input's width and cast to x's dtype."""
    if weight.shape[1:] != (width,) or (bias is not None and bias.shape != weight.shape[:1]):
        raise ValueError(f"a weight of the shape {tuple(weight.shape)} does not fit its input or its bias")
    return weight.to(x.dtype), None if bias is None else bias.to(x.dtype)


def times(a: Tensor, b: Tensor, own: bool, bias: Tensor | None = None) -> Tensor:
    """For matrices, inside a gradient's own code. `own` chooses Stoker's matmul over the library's."""
    if own:
        from stoker.kernels.gpu.matmul import matmul

        return matmul(a, b, bias)
    return a @ b if bias is None else torch.addmm(bias, a, b)


def on_rows(layer: Any, x: Tensor, *rest: Any) -> Tensor:
    y = layer.apply(x.reshape(-1, x.shape[-1]), *rest)
    return y.view(*x.shape[:-1], y.shape[1])


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, fp8: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`. With `fp8`, a layer of `Fp8Scales`, it and its gradients are multiplied in FP8."""
    weight, bias = _operands(x, x.shape[-1], weight, bias)
    if fp8 is not None:
        eight_bit.check(x, weight, fp8)
        return on_rows(eight_bit.Linear, x, weight, bias, fp8)
    if runs_triton(x):
        from stoker.kernels.gpu.gemv import is_one_row, times_vector
        from stoker.kernels.gpu.linear import Linear

        if is_one_row(x, weight):
            return times_vector(x, weight, bias, "")
        return on_rows(Linear, x, weight, bias, insists())
    return pytorch_linear(x, weight, bias)


def pytorch_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return (onednn.linear if onednn.is_faster(x, weight) else linear_reference)(x, weight, bias)


def linear_reference(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, weight, bias)


def feed_forward(
    x: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    kind: Activation,
    *,
    fp8: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """`linear(activate(linear(x, up, up_bias), kind), down, down_bias)`, with the activation inside the matmuls.

    `fp8` is as in `linear`, for both layers. The activation is then inside the casts.
    """
    check_kind(kind)
    up, up_bias = _operands(x, x.shape[-1], up, up_bias)
    down, down_bias = _operands(x, up.shape[0] // (2 if kind == "swiglu" else 1), down, down_bias)
    if fp8 is not None:
        eight_bit.check(x, up, fp8[0])
        eight_bit.check(x, down, fp8[1])
        return on_rows(eight_bit.FeedForward, x, up, up_bias, down, down_bias, kind, *fp8)
    if not (runs_triton(x) or onednn.is_faster(x, up)):
        return feed_forward_reference(x, up, up_bias, down, down_bias, kind)
    if runs_triton(x):
        from stoker.kernels.gpu.gemv import is_one_row, times_vector

        if is_one_row(x, up):
            return linear(times_vector(x, up, up_bias, kind), down, down_bias)
    if fuses(x, down.shape[1]):
        from stoker.kernels.gpu.linear import FeedForward

        return on_rows(FeedForward, x, up, up_bias, down, down_bias, kind, insists())
    return linear(activate(linear(x, up, up_bias), kind), down, down_bias)


def fuses(x: Tensor, hidden: int) -> bool:
    return runs_triton(x) and hidden % 8 == 0 and (insists() or _fusing_is_faster(x))


def _fusing_is_faster(x: Tensor) -> bool:
    """In a wide model the matmuls dwarf the activation, and cuBLAS's lead on them outweighs fusing it."""
    from stoker.kernels.gpu.common import has_large_tiles

    return x.requires_grad and has_large_tiles(x) and x.shape[-1] <= 2048


def feed_forward_reference(
    x: Tensor, up: Tensor, up_bias: Tensor | None, down: Tensor, down_bias: Tensor | None, kind: Activation
) -> Tensor:
    return F.linear(activate_reference(F.linear(x, up, up_bias), kind), down, down_bias)
