"""The loss of a head whose vocabulary is split between ranks, for tensor parallelism.

No logit leaves its rank. For each row, the ranks trade two numbers: the log-sum-exp of their own logits, and the
target's logit, which is -inf on the ranks that do not hold it.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from stoker.kernels.backend import insists, runs_triton
from stoker.kernels.cross_entropy import capped_logits, check_loss

Gather = Callable[[Tensor], Tensor]


def split_cross_entropy(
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
        return split_cross_entropy_reference(x, weight, targets, first, largest, gather, cap=cap, z_loss=z_loss)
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


def split_cross_entropy_reference(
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
