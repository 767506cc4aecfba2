"""Matmuls: a plain one, a linear layer, and the feed-forward with its activation fused in.

The underscore keeps this module from hiding the function `kernels.linear`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.kernels import fp8 as fp8_ops
from stoker.kernels import onednn
from stoker.kernels.activation import Activation, activate, activate_reference, check_kind, is_recomputed
from stoker.kernels.backend import activated_width, forces_own, is_forward_only, runs_triton


def matmul(a: Tensor, b: Tensor, residual: Tensor | None = None, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    """`alpha * a @ b + beta * residual` for batches of matrices. It has no gradient."""
    if a.dim() != 3 or b.shape[:-1] != (a.shape[0], a.shape[2]) or a.dtype != b.dtype:
        raise ValueError(f"{tuple(a.shape)} and {tuple(b.shape)} are not batches of matrices that multiply")
    if residual is not None and residual.shape != (*a.shape[:2], b.shape[2]):
        raise ValueError("residual must have the shape of the product")
    if runs_triton(a):
        from stoker.kernels.gpu import matmul as gpu
        from stoker.kernels.gpu.common import has_large_tiles

        # On Hopper it is as fast as cuBLAS, one of whose batched kernels dies with an illegal instruction when another
        # process shares the card (nvjet_sm90_tst_192x128_64x5_2x4_h_bx_coopB_NNT, with PyTorch 2.11).
        if forces_own() or has_large_tiles(a):
            return gpu.matmul(a, b, None, residual, alpha, beta)
    return matmul_reference(a, b, residual, alpha, beta)


def matmul_reference(
    a: Tensor, b: Tensor, residual: Tensor | None = None, alpha: float = 1.0, beta: float = 1.0
) -> Tensor:
    if residual is None:
        return a @ b if alpha == 1 else alpha * (a @ b)
    return torch.baddbmm(residual, a, b, alpha=alpha, beta=beta)


def _checked(x: Tensor, width: int, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Returns a layer's weight and bias, checked against its input's width and cast to x's dtype."""
    if weight.shape[1:] != (width,) or (bias is not None and bias.shape != weight.shape[:1]):
        raise ValueError(f"a weight of the shape {tuple(weight.shape)} does not fit its input or its bias")
    return weight.to(x.dtype), None if bias is None else bias.to(x.dtype)


def apply_to_rows(function: type[torch.autograd.Function], x: Tensor, *arguments: object) -> Tensor:
    """Applies a function of (rows, inputs) to an x that has any number of leading dimensions."""
    y = function.apply(x.reshape(-1, x.shape[-1]), *arguments)
    return y.view(*x.shape[:-1], y.shape[1])


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, fp8: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`. With `fp8`, a layer of `Fp8Scales`, it and its gradients are multiplied in FP8."""
    weight, bias = _checked(x, x.shape[-1], weight, bias)
    if fp8 is not None:
        fp8_ops.check(x, weight, fp8)
        return apply_to_rows(fp8_ops.Linear, x, weight, bias, fp8)
    if runs_triton(x):
        from stoker.kernels.gpu.gemv import gemv, is_one_row
        from stoker.kernels.gpu.linear import Linear

        if is_one_row(x, weight):
            return gemv(x, weight, bias, "")
        return apply_to_rows(Linear, x, weight, bias, forces_own())
    return torch_linear(x, weight, bias)


def torch_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The layer by the faster of PyTorch's own two ways."""
    if onednn.is_faster(x, weight):
        return onednn.linear(x, weight, bias)
    return linear_reference(x, weight, bias)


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
    up, up_bias = _checked(x, x.shape[-1], up, up_bias)
    down, down_bias = _checked(x, activated_width(up.shape[0], kind), down, down_bias)
    if fp8 is not None:
        fp8_ops.check(x, up, fp8[0])
        fp8_ops.check(x, down, fp8[1])
        return apply_to_rows(fp8_ops.FeedForward, x, up, up_bias, down, down_bias, kind, *fp8)
    if not (runs_triton(x) or onednn.is_faster(x, up)):
        return feed_forward_reference(x, up, up_bias, down, down_bias, kind)
    if runs_triton(x):
        from stoker.kernels.gpu.gemv import gemv, is_one_row

        if is_one_row(x, up):
            return linear(gemv(x, up, up_bias, kind), down, down_bias)
    if fuses_activation(x, down.shape[1]):
        from stoker.kernels.gpu.linear import FeedForward, activated_up

        if is_forward_only():
            h = activated_up(x.reshape(-1, x.shape[-1]), up, up_bias, kind)
            return linear(h.view(*x.shape[:-1], -1), down, down_bias)
        recompute = is_recomputed(x.shape[-1])
        return apply_to_rows(FeedForward, x, up, up_bias, down, down_bias, kind, forces_own(), recompute)
    return linear(activate(linear(x, up, up_bias), kind), down, down_bias)


def fuses_activation(x: Tensor, hidden: int) -> bool:
    """Whether a feed-forward of this hidden width runs its activation inside its matmuls."""
    return runs_triton(x) and hidden % 8 == 0 and (forces_own() or _fusing_is_faster(x))


def _fusing_is_faster(x: Tensor) -> bool:
    """In a wide model the matmuls dwarf the activation, and cuBLAS's lead on them outweighs fusing it."""
    from stoker.kernels.gpu.common import has_large_tiles

    return (x.requires_grad or is_forward_only()) and has_large_tiles(x) and x.shape[-1] <= 2048


def feed_forward_reference(
    x: Tensor, up: Tensor, up_bias: Tensor | None, down: Tensor, down_bias: Tensor | None, kind: Activation
) -> Tensor:
    return F.linear(activate_reference(F.linear(x, up, up_bias), kind), down, down_bias)
