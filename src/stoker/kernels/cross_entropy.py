"""The output head fused with its loss, so that the logits of a whole batch never exist."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.kernels.backend import insists, runs_triton, widen

Reduction = Literal["sum", "none"]


def linear_cross_entropy(
    x: Tensor, weight: Tensor, targets: Tensor, reduction: Reduction = "sum", *, cap: float = 0.0, z_loss: float = 0.0
) -> Tensor:
    """Cross-entropy of the logits `x @ weight.T`, in nats and in fp32: the sum, or one for each row.

    x: (..., width). weight: (vocabulary, width). targets: (...) int64, negative where a row has no
    label. A target past the vocabulary gives NaN on the Triton path, which cannot raise without
    waiting for the GPU.

    With a `cap`, a logit z counts as `cap * tanh(z / cap)` (Gemma 2). Each labelled row also pays `z_loss`
    times the square of its logits' log-sum-exp (PaLM).
    """
    if reduction not in ("sum", "none"):
        raise ValueError(f"reduction must be 'sum' or 'none', not {reduction!r}")
    check_loss(x, weight, targets, cap, z_loss)
    if not runs_triton(x):
        return linear_cross_entropy_reference(x, weight, targets, reduction, cap=cap, z_loss=z_loss)
    from stoker.kernels.gpu.cross_entropy import row_losses, summed_loss

    rows, labels, weight = x.reshape(-1, x.shape[-1]), targets.flatten(), weight.to(x.dtype)
    if reduction == "sum" and torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        return summed_loss(rows, weight, labels, weight.requires_grad, insists(), cap, z_loss)[0]
    losses = row_losses(rows, weight, labels, insists(), cap, z_loss)[0].view(targets.shape)
    return losses.sum() if reduction == "sum" else losses


def check_loss(x: Tensor, weight: Tensor, targets: Tensor, cap: float, z_loss: float) -> None:
    if targets.shape != x.shape[:-1] or weight.shape[1:] != x.shape[-1:]:
        raise ValueError(f"x {tuple(x.shape)}, weight {tuple(weight.shape)} and targets do not fit together")
    if not (0 <= cap < math.inf and 0 <= z_loss < math.inf):
        raise ValueError(f"cap and z_loss must be finite and at least 0, not {cap} and {z_loss}")


def capped_logits(x: Tensor, weight: Tensor, cap: float) -> Tensor:
    """What the references score: (rows, vocabulary), in at least fp32."""
    logits = widen(F.linear(x.reshape(-1, x.shape[-1]), weight.to(x.dtype)))
    return cap * torch.tanh(logits / cap) if cap else logits


def linear_cross_entropy_reference(
    x: Tensor, weight: Tensor, targets: Tensor, reduction: Reduction = "sum", *, cap: float = 0.0, z_loss: float = 0.0
) -> Tensor:
    logits, labels = capped_logits(x, weight, cap), targets.flatten().clamp(min=-1)
    losses = F.cross_entropy(logits, labels, ignore_index=-1, reduction=reduction)
    if z_loss:
        penalties = z_loss * logits.logsumexp(1).square() * (labels >= 0)
        losses = losses + (penalties.sum() if reduction == "sum" else penalties)
    return losses if reduction == "sum" else losses.view(targets.shape)
