"""The output head fused with its loss, so that the logits of a whole batch never exist."""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.kernels.backend import insists, runs_triton, upcast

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
    logits = upcast(F.linear(x.reshape(-1, x.shape[-1]), weight.to(x.dtype)))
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


Gather = Callable[[Tensor], Tensor]


def vocab_parallel_cross_entropy(
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    first: int,
    largest: int,
    gather: Gather,
    *,
    cap: float = 0.0,
    z_loss: float = 0.0,
) -> Tensor:
    """The summed `linear_cross_entropy` over the whole vocabulary, which is the same on every rank.

    `weight` is this rank's part of the head, from the row `first` on, and `largest` is the most rows that any rank
    has. x and `targets` are the same on every rank. `gather` stacks every rank's tensor on a new first dimension.
    The gradient of x is this part's share, which the caller sums over the ranks. A target that no rank holds gives NaN.
    """
    check_loss(x, weight, targets, cap, z_loss)
    if first < 0 or not 0 < len(weight) <= largest:
        raise ValueError(f"a part has 1 to {largest} rows and starts at 0 or later, not {len(weight)} from {first}")
    if not runs_triton(x):
        return vocab_parallel_cross_entropy_reference(
            x, weight, targets, first, largest, gather, cap=cap, z_loss=z_loss
        )
    from stoker.kernels.gpu.vocab_parallel_loss import SplitLoss

    rows, columns = x.reshape(-1, x.shape[-1]), _columns(targets, first, len(weight))
    return SplitLoss.apply(
        rows,
        weight.to(x.dtype),
        columns,
        largest,
        partial(_join, gather),
        torch.is_grad_enabled(),
        insists(),
        float(cap),
        float(z_loss),
    )


def vocab_parallel_cross_entropy_reference(
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    first: int,
    largest: int,
    gather: Gather,
    *,
    cap: float = 0.0,
    z_loss: float = 0.0,
) -> Tensor:
    logits, columns = capped_logits(x, weight, cap), _columns(targets, first, len(weight))
    my_lse, held = logits.logsumexp(1), columns < len(weight)
    my_pick = logits.gather(1, columns.clamp(0, len(weight) - 1)[:, None])[:, 0]
    lse, picked = _join(gather, my_lse.detach(), my_pick.detach(), held)

    # Each keeps the whole vocabulary's value, and gains this part's gradient.
    lse, picked = lse + _only_gradient((my_lse - lse).exp()), picked + _only_gradient(my_pick * held)
    return total_loss(lse, picked, columns, z_loss)


def total_loss(lses: Tensor, picked: Tensor, targets: Tensor, z_loss: float) -> Tensor:
    return (lses - picked + z_loss * lses.square()).where(targets >= 0, 0.0).sum()


def _columns(targets: Tensor, first: int, size: int) -> Tensor:
    """Each row's target among this part's logits: -1 with no label, and `size` if another part holds it."""
    labels = targets.flatten()
    return (labels - first).clamp(max=size).where(labels >= first, size).where(labels >= 0, -1)


def _join(gather: Gather, lse: Tensor, picked: Tensor, held: Tensor) -> tuple[Tensor, Tensor]:
    """From this part's log-sum-exp and target's logit for each row, those of the whole vocabulary."""
    lses, picks = gather(torch.stack([lse, picked.where(held, -torch.inf)])).unbind(1)
    picked = picks.amax(0)
    return lses.logsumexp(0), picked.where(picked > -torch.inf, torch.nan)


def _only_gradient(x: Tensor) -> Tensor:
    return x - x.detach()
