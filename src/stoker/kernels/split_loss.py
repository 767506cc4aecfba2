"""The fused head and loss for tensor parallelism, which splits the vocabulary between ranks."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from stoker.kernels.backend import forces_own, runs_triton
from stoker.kernels.cross_entropy import capped_logits, check_loss, only_gradient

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
    """The summed `linear_cross_entropy` of a head that tensor parallelism has sharded. Every rank gets the same sum.

    `weight` is this rank's shard of the head, from the row `first` on, and `largest` is the most rows that any rank
    has. x and `targets` are the same on every rank. `gather` stacks every rank's tensor on a new first dimension.
    The gradient of x is this shard's part, which the caller sums over the ranks. A target that no rank holds gives NaN.

    No logit leaves its rank. For each row, the ranks exchange two numbers: the log-sum-exp of their own logits, and the
    target's logit, which is -inf on the ranks that do not hold it.
    """
    check_loss(x, weight, targets, cap, z_loss)
    if first < 0 or not 0 < len(weight) <= largest:
        raise ValueError(f"a part has 1 to {largest} rows and starts at 0 or later, not {len(weight)} from {first}")
    if not runs_triton(x):
        return split_cross_entropy_reference(x, weight, targets, first, largest, gather, cap=cap, z_loss=z_loss)
    from stoker.kernels.gpu import cross_entropy as gpu

    rows = x.reshape(-1, x.shape[-1])
    labels = _local_targets(targets, first, len(weight))
    combine = partial(_combine_shards, gather)
    return gpu.VocabParallelLoss.apply(
        rows,
        weight.to(x.dtype),
        labels,
        largest,
        combine,
        torch.is_grad_enabled(),
        forces_own(),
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
    logits = capped_logits(x, weight, cap)
    labels = _local_targets(targets, first, len(weight))
    local_lse = logits.logsumexp(1)
    is_local = labels < len(weight)
    local_logit = logits.gather(1, labels.clamp(0, len(weight) - 1)[:, None])[:, 0]
    lse, target_logit = _combine_shards(gather, local_lse.detach(), local_logit.detach(), is_local)

    # Each keeps the whole vocabulary's value, and gains this shard's gradient.
    lse = lse + only_gradient((local_lse - lse).exp())
    target_logit = target_logit + only_gradient(local_logit * is_local)
    return (lse - target_logit + z_loss * lse.square()).where(labels >= 0, 0.0).sum()


def _local_targets(targets: Tensor, first: int, size: int) -> Tensor:
    """Each row's target among this shard's logits: -1 with no label, and `size` if another shard holds it."""
    labels = targets.flatten()
    return (labels - first).clamp(max=size).where(labels >= first, size).where(labels >= 0, -1)


def _combine_shards(gather: Gather, lse: Tensor, target_logit: Tensor, is_local: Tensor) -> tuple[Tensor, Tensor]:
    """From this shard's log-sum-exp and target's logit for each row, returns those of the whole vocabulary."""
    lses, target_logits = gather(torch.stack([lse, target_logit.where(is_local, -torch.inf)])).unbind(1)
    target_logit = target_logits.amax(0)
    return lses.logsumexp(0), target_logit.where(target_logit > -torch.inf, torch.nan)
