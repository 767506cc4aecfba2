"""The output heads of a student and its teacher, fused with the loss between them (Hinton et al. 2015)."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.kernels.backend import insists, runs_triton, upcast
from stoker.kernels.cross_entropy import capped_logits, check_loss

CHUNK_LOGITS = 2**22  # of the reference, which holds several fp32 tensors of this size


@dataclass(frozen=True)
class SoftTargets:
    """A teacher's logits `x @ weight.T`, before they are computed, and what they count for."""

    x: Tensor  # (..., the teacher's width)
    weight: Tensor  # (vocabulary, the teacher's width). The student's further tokens have no probability.
    share: float = 0.5  # of the loss
    temperature: float = 1.0
    cap: float = 0.0


def linear_distillation(
    x: Tensor, weight: Tensor, targets: Tensor, teacher: SoftTargets, *, cap: float = 0.0, z_loss: float = 0.0
) -> Tensor:
    """The sum over labelled rows of `(1 - share) * cross-entropy + share * T² * KL(teacher ‖ student)`, in fp32.

    Both distributions in the KL term have the temperature T. The teacher gets no gradient. The other arguments are
    those of `linear_cross_entropy`. Rows go through in chunks, so neither model's logits ever exist in full.
    """
    check_loss(x, weight, targets, cap, z_loss)
    check_loss(teacher.x, teacher.weight, targets, teacher.cap, 0.0)
    if len(teacher.weight) > len(weight):
        raise ValueError(f"the teacher has {len(teacher.weight)} tokens, more than the student's {len(weight)}")
    if not (0 <= teacher.share <= 1 and 0 < teacher.temperature < math.inf):
        raise ValueError("share must be from 0 to 1, and temperature finite and above 0")
    if not runs_triton(x):
        return linear_distillation_reference(x, weight, targets, teacher, cap=cap, z_loss=z_loss)
    from stoker.kernels.gpu.distillation import distilled_loss

    theirs = (each.detach().to(x.dtype) for each in (teacher.x.reshape(-1, teacher.x.shape[-1]), teacher.weight))
    numbers = map(float, (teacher.share, teacher.temperature, cap, teacher.cap, z_loss))
    wanted = _wanted(x, weight)
    rows = x.reshape(-1, x.shape[-1])
    return distilled_loss(rows, weight.to(x.dtype), targets.flatten(), *theirs, *wanted, insists(), *numbers)[0]


def linear_distillation_reference(
    x: Tensor, weight: Tensor, targets: Tensor, teacher: SoftTargets, *, cap: float = 0.0, z_loss: float = 0.0
) -> Tensor:
    return _Chunked.apply(x, weight, targets, teacher, *_wanted(x, weight), cap, z_loss)


def _wanted(x: Tensor, weight: Tensor) -> tuple[bool, bool]:
    """Whether any gradient is, and whether the weight's is."""
    enabled = torch.is_grad_enabled()
    return enabled and (x.requires_grad or weight.requires_grad), enabled and weight.requires_grad


def _loss(logits: Tensor, theirs: Tensor, labels: Tensor, teacher: SoftTargets, z_loss: float) -> Tensor:
    heat, labelled = teacher.temperature, labels >= 0
    log_p, log_q = ((each / heat).log_softmax(1) for each in (theirs, logits))
    divergences = (log_p.exp() * (log_p - log_q[:, : theirs.shape[1]])).sum(1)
    hard = F.cross_entropy(logits, labels.clamp(min=0), reduction="none")
    losses = (1 - teacher.share) * hard + teacher.share * heat**2 * divergences
    return (losses + z_loss * logits.logsumexp(1).square() if z_loss else losses).where(labelled, 0.0).sum()


class _Chunked(torch.autograd.Function):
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
        rows, their_rows = (each.detach().reshape(-1, each.shape[-1]) for each in (x, teacher.x))
        head = weight.detach().requires_grad_(weight_grad)
        total, d_x = upcast(x.new_zeros(())), rows.new_zeros(rows.shape)
        d_weight = upcast(head.new_zeros(len(head) * weight_grad, head.shape[1]))
        size = max(128, CHUNK_LOGITS // len(weight))
        for first in range(0, len(rows), size):
            part = slice(first, first + size)
            theirs = capped_logits(their_rows[part], teacher.weight, teacher.cap)
            with torch.set_grad_enabled(any_grad):
                mine = rows[part].requires_grad_(any_grad)
                loss = _loss(capped_logits(mine, head, cap), theirs, targets.flatten()[part], teacher, z_loss)
            total += loss
            if any_grad:
                d_x[part], *more = torch.autograd.grad(loss, [mine, head][: 1 + weight_grad])
                d_weight += more[0] if more else 0
        ctx.save_for_backward(d_x.view(x.shape), d_weight)
        return total

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        d_x, d_weight = ctx.saved_tensors
        return d_x * upstream[0], d_weight * upstream[0] if ctx.needs_input_grad[1] else None, *[None] * 6
