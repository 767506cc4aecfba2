"""Gradient clipping and optimizer updates, in place on contiguous buffers.

Values that change from step to step (`rate`, `step`, `scale`, `beta`) are one-element tensors on the device,
so no update waits for the GPU and a CUDA graph can replay them. Clipping costs no pass of its own:
`clip_scale` gives a factor that the updates apply as they read the gradient. `master` is the fp32
weight, and `copy`, if given, receives it in the dtype that the model computes in.

A gradient that is not finite gives a `scale` of NaN. AdamW then changes nothing, and Muon keeps its momentum and
gives a direction of zero. The references wait for the device to find that out.
"""

import torch
from torch import Tensor

from stoker.kernels.backend import runs_triton, upcast


def _check(first: Tensor, *others: Tensor | None) -> None:
    if not all(t.is_contiguous() and t.shape == first.shape for t in (first, *others) if t is not None):
        raise ValueError("an update needs contiguous buffers of one shape")


def clip_scale(grad: Tensor, divisor: Tensor, max_norm: float) -> Tensor:
    """Returns [the norm of `grad / divisor`, the factor that divides `grad` and clips it to `max_norm`]."""
    _check(grad)
    if runs_triton(grad):
        from stoker.kernels.gpu import update as gpu

        return gpu.clip_scale(grad, divisor, max_norm)
    return clip_scale_reference(grad, divisor, max_norm)


def clip_scale_reference(grad: Tensor, divisor: Tensor, max_norm: float) -> Tensor:
    # The CPU's own norm uses one core and loses several digits. Pieces keep the squares in its cache.
    squares = torch.stack([upcast(piece).square().sum() for piece in grad.flatten().split(2**21)])
    norm = squares.sum().sqrt() / divisor.reshape(())
    scale = (max_norm / (norm + 1e-6)).clamp(max=1) / divisor.reshape(())
    return torch.stack([norm, scale.where(norm.isfinite(), torch.nan)])


def adamw_update(
    master: Tensor,
    copy: Tensor | None,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    rate: Tensor,
    step: Tensor,
    scale: Tensor,
    lr: float,
    shrink: float,
    beta1: float,
    beta2: float,
    eps: float,
) -> None:
    """AdamW (Loshchilov and Hutter 2019) on `grad * scale`, at update number `step`, counted from 1.

    The weights move by `rate * lr` times Adam's direction, and decay by the share `rate * shrink`.
    """
    _check(master, copy, grad, mean, square)
    arguments = (master, copy, grad, mean, square, rate, step, scale, lr, shrink, beta1, beta2, eps)
    if runs_triton(master):
        from stoker.kernels.gpu import update as gpu

        gpu.adamw_update(*arguments)
    else:
        adamw_update_reference(*arguments)


def adamw_update_reference(
    master: Tensor,
    copy: Tensor | None,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    rate: Tensor,
    step: Tensor,
    scale: Tensor,
    lr: float,
    shrink: float,
    beta1: float,
    beta2: float,
    eps: float,
) -> None:
    if scale.isnan():
        return
    grad = grad * scale
    mean.lerp_(grad, 1 - beta1)
    square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    direction = mean / (square / (1 - beta2**step)).sqrt_().add_(eps)
    muon_apply_reference(master, copy, direction.div_(1 - beta1**step), rate, lr, shrink)


def muon_momentum(direction: Tensor, grad: Tensor, momentum: Tensor, scale: Tensor, beta: Tensor) -> None:
    """Advance `momentum` by `grad * scale`, and write Nesterov's look-ahead into `direction`."""
    _check(direction, grad, momentum)
    if runs_triton(grad):
        from stoker.kernels.gpu import update as gpu

        gpu.muon_momentum(direction, grad, momentum, scale, beta)
    else:
        muon_momentum_reference(direction, grad, momentum, scale, beta)


def muon_momentum_reference(direction: Tensor, grad: Tensor, momentum: Tensor, scale: Tensor, beta: Tensor) -> None:
    if scale.isnan():
        direction.zero_()
        return
    grad = grad * scale
    direction.copy_(grad.lerp_(momentum.lerp_(grad, 1 - beta), beta))


def normalize_matrices(x: Tensor, margin: float = 1.0) -> Tensor:
    """Divide each matrix of x: (count, rows, columns) by `margin` times its Frobenius norm. Zeros stay zeros."""
    if runs_triton(x):
        from stoker.kernels.gpu import update as gpu

        return gpu.normalize_matrices(x, margin)
    return normalize_matrices_reference(x, margin)


def normalize_matrices_reference(x: Tensor, margin: float = 1.0) -> Tensor:
    return x / (margin * torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)).clamp(min=1e-7)


def normuon_scale(x: Tensor, moment: Tensor, beta: float = 0.9) -> Tensor:
    """NorMuon (Li et al. 2025): give the neurons along each matrix's longer side steps of like size.

    `moment`, flat, is the running mean of their squared norms, and is advanced. Each matrix keeps its norm.
    """
    if moment.shape != (len(x) * max(x.shape[1:]),) or not moment.is_contiguous():
        raise ValueError("moment must be a contiguous buffer with one element for each neuron")
    if runs_triton(x):
        from stoker.kernels.gpu import update as gpu

        return gpu.normuon_scale(x, moment, beta)
    return normuon_scale_reference(x, moment, beta)


def normuon_scale_reference(x: Tensor, moment: Tensor, beta: float = 0.9) -> Tensor:
    across = 2 if x.shape[1] >= x.shape[2] else 1
    squares = torch.linalg.vector_norm(x, dim=across, keepdim=True, dtype=moment.dtype).square()
    weights = moment.view(squares.shape).lerp_(squares, 1 - beta).clamp(min=1e-10).reciprocal()
    restore = squares.sum((1, 2), keepdim=True) / (squares * weights).sum((1, 2), keepdim=True).clamp(min=1e-10)
    return x * (weights * restore).sqrt().to(x.dtype)


def muon_apply(master: Tensor, copy: Tensor | None, direction: Tensor, rate: Tensor, lr: float, shrink: float) -> None:
    """Decay the weights by the share `rate * shrink`, and move them by `rate * lr` against `direction`."""
    _check(master, copy, direction)
    if runs_triton(master):
        from stoker.kernels.gpu import update as gpu

        gpu.muon_apply(master, copy, direction, rate, lr, shrink)
    else:
        muon_apply_reference(master, copy, direction, rate, lr, shrink)


def muon_apply_reference(
    master: Tensor, copy: Tensor | None, direction: Tensor, rate: Tensor, lr: float, shrink: float
) -> None:
    master.mul_(1 - rate * shrink).addcmul_(direction.to(master.dtype), rate, value=-lr)
    if copy is not None:
        copy.copy_(master)
