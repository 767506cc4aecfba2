"""The output head fused with its loss, so that the logits of a whole batch never exist.

The loss is the cross-entropy, the same over some candidates, or a distillation loss.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.kernels.backend import forces_own, runs_triton, upcast

Reduction = Literal["sum", "none"]

CHUNK_LOGITS = 2**22  # of distillation's reference, which holds several fp32 tensors of this size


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
    from stoker.kernels.gpu import cross_entropy as gpu

    rows = x.reshape(-1, x.shape[-1])
    labels = targets.flatten()
    weight = weight.to(x.dtype)
    if reduction == "sum" and torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        return gpu.summed_loss(rows, weight, labels, weight.requires_grad, forces_own(), cap, z_loss, None)[0]
    losses = gpu.row_losses(rows, weight, labels, forces_own(), cap, z_loss)[0].view(targets.shape)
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
    return _cross_entropy(capped_logits(x, weight, cap), targets, reduction, z_loss)


def _cross_entropy(logits: Tensor, targets: Tensor, reduction: Reduction, z_loss: float) -> Tensor:
    labels = targets.flatten().clamp(min=-1)
    losses = F.cross_entropy(logits, labels, ignore_index=-1, reduction=reduction)
    if z_loss:
        penalties = z_loss * logits.logsumexp(1).square() * (labels >= 0)
        losses = losses + (penalties.sum() if reduction == "sum" else penalties)
    return losses if reduction == "sum" else losses.view(targets.shape)


@dataclass(frozen=True)
class Candidates:
    """The tokens that a sampled softmax scores. Each group of consecutive rows has its own."""

    ids: Tensor  # (groups, candidates) int64. A group's are all different, and include its targets.
    bias: Tensor  # (groups, candidates) fp32, which is added to the logits after any cap
    sizes: Sequence[int]  # the rows of each group


def sampled_cross_entropy(
    x: Tensor, weight: Tensor, targets: Tensor, candidates: Candidates, *, cap: float = 0.0, z_loss: float = 0.0
) -> Tensor:
    """The summed `linear_cross_entropy` over the candidates' logits alone (Jean et al. 2015).

    If each one's bias is the log of one over its probability of being chosen, the softmax's sum is an unbiased estimate
    of the whole vocabulary's. A target that is no candidate is like one past the vocabulary.
    """
    check_loss(x, weight, targets, cap, z_loss)
    ids, sizes = candidates.ids, list(candidates.sizes)
    if ids.shape[:-1] != (len(sizes),) or candidates.bias.shape != ids.shape or sum(sizes) != targets.numel():
        raise ValueError(f"candidates {tuple(ids.shape)}, their bias and the groups {sizes} do not fit the targets")
    if not runs_triton(x):
        return sampled_cross_entropy_reference(x, weight, targets, candidates, cap=cap, z_loss=z_loss)
    from stoker.kernels.gpu import cross_entropy as gpu
    from stoker.kernels.gpu.candidates import CandidateRows

    places = _candidate_places(ids, len(weight))
    heads = CandidateRows.apply(weight.to(x.dtype), ids, places[:, :-1])
    losses = [
        gpu.summed_loss(rows, head, labels, head.requires_grad, forces_own(), cap, z_loss, bias)[0]
        for rows, head, labels, bias in _groups(x, heads, targets, places, candidates)
    ]
    return sum(losses[1:], losses[0])


def sampled_cross_entropy_reference(
    x: Tensor, weight: Tensor, targets: Tensor, candidates: Candidates, *, cap: float = 0.0, z_loss: float = 0.0
) -> Tensor:
    places = _candidate_places(candidates.ids, len(weight))
    heads = F.embedding(candidates.ids, weight)
    losses = [
        _cross_entropy(capped_logits(rows, head, cap) + bias, labels, "sum", z_loss)
        for rows, head, labels, bias in _groups(x, heads, targets, places, candidates)
    ]
    return sum(losses[1:], losses[0])


def _candidate_places(ids: Tensor, vocab: int) -> Tensor:
    """(groups, vocabulary + 1): each token's place among a group's candidates, or their number if it is none of them.

    The last column is -1, so that the index -1, which is no label, stays so.
    """
    groups, count = ids.shape
    places = ids.new_full((groups, vocab + 1), count)
    places[:, -1].fill_(-1)
    return places.scatter_(1, ids, torch.arange(count, device=ids.device).expand_as(ids))


def _groups(
    x: Tensor, heads: Tensor, targets: Tensor, places: Tensor, candidates: Candidates
) -> list[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """For each group: its rows of x, its candidates' rows of the head, its targets' places, and its bias."""
    rows, sizes = x.reshape(-1, x.shape[-1]), list(candidates.sizes)
    tokens = targets.clamp(min=-1).flatten().split(sizes)
    labels = [group_places[group_tokens] for group_places, group_tokens in zip(places, tokens, strict=True)]
    if len(sizes) == 1:  # the backward pass of a split would copy both gradients
        return [(rows, heads.squeeze(0), labels[0], candidates.bias[0])]
    return list(zip(rows.split(sizes), heads.unbind(), labels, candidates.bias, strict=True))


def only_gradient(x: Tensor) -> Tensor:
    return x - x.detach()


@dataclass(frozen=True)
class SoftTargets:
    """A teacher's logits `x @ weight.T`, before they are computed, and what they count for."""

    x: Tensor  # (..., the teacher's width)
    weight: Tensor  # (vocabulary, the teacher's width). The student's further tokens have no probability.
    share: float = 0.5  # of the loss
    temperature: float = 1.0
    cap: float = 0.0
    hard_value: bool = False  # they count only in the gradient, and the value is that of `linear_cross_entropy`


def linear_distillation(
    x: Tensor, weight: Tensor, targets: Tensor, teacher: SoftTargets, *, cap: float = 0.0, z_loss: float = 0.0
) -> Tensor:
    """The sum over labelled rows of `(1 - share) * cross-entropy + share * T² * KL(teacher ‖ student)`, in fp32.

    Both distributions in the KL term have the temperature T (Hinton et al. 2015). The teacher gets no gradient. The
    other arguments are those of `linear_cross_entropy`. Neither model's logits ever exist in full.
    """
    check_loss(x, weight, targets, cap, z_loss)
    check_loss(teacher.x, teacher.weight, targets, teacher.cap, 0.0)
    if len(teacher.weight) > len(weight):
        raise ValueError(f"the teacher has {len(teacher.weight)} tokens, more than the student's {len(weight)}")
    if not (0 <= teacher.share <= 1 and 0 < teacher.temperature < math.inf):
        raise ValueError("share must be from 0 to 1, and temperature finite and above 0")
    if not runs_triton(x):
        return linear_distillation_reference(x, weight, targets, teacher, cap=cap, z_loss=z_loss)
    from stoker.kernels.gpu import distillation as gpu

    any_grad, weight_grad = _needs_gradients(x, weight)
    loss, *_ = gpu.distilled_loss(
        x.reshape(-1, x.shape[-1]),
        weight.to(x.dtype),
        targets.flatten(),
        weight_grad,
        any_grad,
        teacher.x.reshape(-1, teacher.x.shape[-1]).detach().to(x.dtype),
        teacher.weight.detach().to(x.dtype),
        forces_own(),
        float(teacher.share),
        float(teacher.temperature),
        float(cap),
        float(teacher.cap),
        float(z_loss),
        teacher.hard_value,
    )
    return loss


def linear_distillation_reference(
    x: Tensor, weight: Tensor, targets: Tensor, teacher: SoftTargets, *, cap: float = 0.0, z_loss: float = 0.0
) -> Tensor:
    return _ChunkedDistillation.apply(x, weight, targets, teacher, *_needs_gradients(x, weight), cap, z_loss)


def _needs_gradients(x: Tensor, weight: Tensor) -> tuple[bool, bool]:
    """Whether any gradient is needed, and whether the weight's is."""
    enabled = torch.is_grad_enabled()
    return enabled and (x.requires_grad or weight.requires_grad), enabled and weight.requires_grad


def _distillation_loss(
    logits: Tensor, teacher_logits: Tensor, labels: Tensor, teacher: SoftTargets, z_loss: float
) -> Tensor:
    temperature, labelled = teacher.temperature, labels >= 0
    log_p, log_q = ((each / temperature).log_softmax(1) for each in (teacher_logits, logits))
    divergences = (log_p.exp() * (log_p - log_q[:, : teacher_logits.shape[1]])).sum(1)
    hard = F.cross_entropy(logits, labels.clamp(min=0), reduction="none")
    losses = (1 - teacher.share) * hard + teacher.share * temperature**2 * divergences
    if teacher.hard_value:
        losses = hard.detach() + only_gradient(losses)
    if z_loss:
        losses = losses + z_loss * logits.logsumexp(1).square()
    return losses.where(labelled, 0.0).sum()


class _ChunkedDistillation(torch.autograd.Function):
    """A sum's upstream gradient is one number, so each chunk is differentiated at once, and its logits are dropped."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        targets: Tensor,
        teacher: SoftTargets,
        any_grad: bool,
        weight_grad: bool,
        cap: float,
        z_loss: float,
    ) -> Tensor:
        rows, teacher_rows = (each.detach().reshape(-1, each.shape[-1]) for each in (x, teacher.x))
        head = weight.detach().requires_grad_(weight_grad)
        total, d_x = upcast(x.new_zeros(())), rows.new_zeros(rows.shape)
        d_weight = upcast(head.new_zeros(len(head) if weight_grad else 0, head.shape[1]))
        size = max(128, CHUNK_LOGITS // len(weight))
        for first in range(0, len(rows), size):
            chunk = slice(first, first + size)
            teacher_logits = capped_logits(teacher_rows[chunk], teacher.weight, teacher.cap)
            with torch.set_grad_enabled(any_grad):
                chunk_rows = rows[chunk].requires_grad_(any_grad)
                loss = _distillation_loss(
                    capped_logits(chunk_rows, head, cap), teacher_logits, targets.flatten()[chunk], teacher, z_loss
                )
            total += loss
            if weight_grad:
                d_x[chunk], d_head = torch.autograd.grad(loss, [chunk_rows, head])
                d_weight += d_head
            elif any_grad:
                (d_x[chunk],) = torch.autograd.grad(loss, chunk_rows)
        ctx.save_for_backward(d_x.view(x.shape), d_weight)
        return total

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        d_x, d_weight = ctx.saved_tensors
        d_weight = d_weight * d_loss if ctx.needs_input_grad[1] else None
        return d_x * d_loss, d_weight, None, None, None, None, None, None
