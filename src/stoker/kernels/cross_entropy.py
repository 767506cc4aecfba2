"""The output head fused with its loss, so that the logits of a whole batch never exist."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.kernels.backend import insists, runs_triton, widen

Reduction = Literal["sum", "none"]


def linear_cross_entropy(x: Tensor, weight: Tensor, targets: Tensor, reduction: Reduction = "sum") -> Tensor:
    """Cross-entropy of the logits `x @ weight.T`, in nats and in fp32: the sum, or one for each row.

    x: (..., width). weight: (vocabulary, width). targets: (...) int64, negative where a row has no
    label. A target past the vocabulary gives NaN on the Triton path, which cannot raise without
    waiting for the GPU.
    """
    if reduction not in ("sum", "none"):
        raise ValueError(f"reduction must be 'sum' or 'none', not {reduction!r}")
    if targets.shape != x.shape[:-1] or weight.shape[1:] != x.shape[-1:]:
        raise ValueError(f"x {tuple(x.shape)}, weight {tuple(weight.shape)} and targets do not fit together")
    if not runs_triton(x):
        return linear_cross_entropy_reference(x, weight, targets, reduction)
    from stoker.kernels.gpu.cross_entropy import row_losses, summed_loss

    rows, labels, weight = x.reshape(-1, x.shape[-1]), targets.flatten(), weight.to(x.dtype)
    if reduction == "sum" and torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        return summed_loss(rows, weight, labels, weight.requires_grad, insists())[0]
    losses = row_losses(rows, weight, labels, insists())[0].view(targets.shape)
    return losses.sum() if reduction == "sum" else losses


def linear_cross_entropy_reference(x: Tensor, weight: Tensor, targets: Tensor, reduction: Reduction = "sum") -> Tensor:
    logits = widen(F.linear(x.reshape(-1, x.shape[-1]), weight.to(x.dtype)))
    losses = F.cross_entropy(logits, targets.flatten().clamp(min=-1), ignore_index=-1, reduction=reduction)
    return losses if reduction == "sum" else losses.view(targets.shape)
