"""The loss of a head whose vocabulary is split between ranks, for tensor parallelism.

No logit leaves its rank. For each row, the ranks trade two numbers: the log-sum-exp of their own logits, and the
target's logit, which is -inf on the ranks that do not hold it.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from stoker.kernels.cross_entropy import capped_logits, check_loss

Gather = Callable[[Tensor], Tensor]


def split_cross_entropy(
    x: Tensor, weight: Tensor, targets: Tensor, first: int, largest: int, gather: Gather,
    *, cap: float = 0.0, z_loss: float = 0.0,
) -> Tensor:  # fmt: skip
    """The summed `linear_cross_entropy` over the whole vocabulary, which is the same on every rank.

    `weight` is this rank's part of the head, from the row `first` on, and `largest` is the most rows that any rank
    has. x and `targets` are the same on every rank. `gather` stacks every rank's tensor on a new first dimension.
    The gradient of x is this part's share, which the caller sums over the ranks. A target that no rank holds gives NaN.
    """
    check_loss(x, weight, targets, cap, z_loss)
    if first < 0 or not 0 < len(weight) <= largest:
        raise ValueError(f"a part has 1 to {largest} rows and starts at 0 or later, not {len(weight)} from {first}")
    return split_cross_entropy_reference(x, weight, targets, first, largest, gather, cap=cap, z_loss=z_loss)


def split_cross_entropy_reference(
    x: Tensor, weight: Tensor, targets: Tensor, first: int, largest: int, gather: Gather,
    *, cap: float = 0.0, z_loss: float = 0.0,
) -> Tensor:  # fmt: skip
    logits, labels = capped_logits(x, weight, cap), targets.flatten()
    column = (labels - first).clamp(0, len(weight) - 1)
    held = column + first == labels
    my_lse, my_pick = logits.logsumexp(1), logits.gather(1, column[:, None])[:, 0]
    lses, picks = gather(torch.stack([my_lse, my_pick.where(held, -torch.inf)]).detach()).unbind(1)
    lse, picked = lses.logsumexp(0), picks.amax(0)

    # Each keeps the whole vocabulary's value, and gains this part's gradient.
    lse = lse + _only_gradient((my_lse - lse).exp())
    picked = picked.where(picked > -torch.inf, torch.nan) + _only_gradient(my_pick * held)
    return (lse - picked + z_loss * lse.square()).where(labels >= 0, 0.0).sum()


def _only_gradient(x: Tensor) -> Tensor:
    return x - x.detach()
