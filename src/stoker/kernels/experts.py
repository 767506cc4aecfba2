"""A mixture of experts' two ops: choosing each row's experts, and running them.

`up` and `down` each hold the matrices of all experts, one above another.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.kernels._linear import feed_forward
from stoker.kernels.activation import Activation, check_kind
from stoker.kernels.backend import forces_own, runs_triton, upcast

MAX_EXPERTS = 256  # a kernel holds a row's scores in registers
MULTIPLE = 8  # of an expert's widths, so that each of its rows is aligned


class Gating(NamedTuple):
    """How a router's logits become the choice of experts and their gates."""

    active: int  # the experts of each row
    sigmoid: bool = False  # whether the scores are sigmoids of the logits, and not their softmax
    normalised: bool = True  # whether a row's gates add up to `scale`, or are its scores times that
    scale: float = 1.0

    def log_scores(self, logits: Tensor) -> Tensor:
        return F.logsigmoid(logits) if self.sigmoid else logits.log_softmax(-1)

    def gates(self, logits: Tensor, chosen: Tensor) -> Tensor:
        chosen_scores = self.log_scores(logits).gather(-1, chosen)
        return self.scale * (chosen_scores.softmax(-1) if self.normalised else chosen_scores.exp())


class Routes(NamedTuple):
    logits: Tensor  # (..., count), in fp32
    chosen: Tensor  # (..., active): the experts, best first
    gates: Tensor  # (..., active), in fp32: their weights in the sum


def route(x: Tensor, router: Tensor, bias: Tensor | None, gating: Gating) -> Routes:
    """Score x: (..., width) by router: (count, width), and choose. `bias` counts in the choice and not in the gates."""
    count = len(router)
    if router.shape[1:] != x.shape[-1:] or (bias is not None and bias.shape != (count,)):
        raise ValueError(f"a router of the shape {tuple(router.shape)} does not fit its input or its bias")
    if not 0 < gating.active <= count <= MAX_EXPERTS:
        raise ValueError(f"cannot choose {gating.active} of {count} experts; there may be {MAX_EXPERTS} at most")
    if not runs_triton(x):
        return route_reference(x, router, bias, gating)
    from stoker.kernels.gpu.routing import Router

    results = Router.apply(x.reshape(-1, x.shape[-1]), router.to(x.dtype), bias, gating, forces_own())
    logits, chosen, gates = (each.view(*x.shape[:-1], each.shape[1]) for each in results)
    if logits.requires_grad:  # the kernel's gates have no gradient
        gates = gating.gates(logits, chosen)
    return Routes(logits, chosen, gates)


def route_reference(x: Tensor, router: Tensor, bias: Tensor | None, gating: Gating) -> Routes:
    logits = F.linear(upcast(x), upcast(router.to(x.dtype)))
    priority = logits if bias is None else gating.log_scores(logits).exp() + bias
    chosen = priority.detach().topk(gating.active).indices
    return Routes(logits, chosen, gating.gates(logits, chosen))


def mix_experts(x: Tensor, chosen: Tensor, gates: Tensor, up: Tensor, down: Tensor, kind: Activation) -> Tensor:
    """For each row of x: (..., width), the sum of its `chosen` experts' feed-forwards, each times its gate.

    A choice of -1 adds nothing. No choice is dropped, however uneven they are, and the kernels never wait for them.
    """
    check_kind(kind)
    width = x.shape[-1]
    hidden = down.shape[1]
    count = len(down) // x.shape[-1]
    if up.shape != (count * hidden * (2 if kind == "swiglu" else 1), width) or len(down) % width:
        raise ValueError(f"experts of the shapes {tuple(up.shape)} and {tuple(down.shape)} do not fit their input")
    if chosen.shape != gates.shape or chosen.shape[:-1] != x.shape[:-1]:
        raise ValueError("chosen and gates must have a row for each row of x, and one shape")
    if width % MULTIPLE or hidden % MULTIPLE or count > MAX_EXPERTS:
        raise ValueError(f"experts need widths that are multiples of {MULTIPLE}, and may be {MAX_EXPERTS} at most")
    rows, chosen, gates = (each.reshape(-1, each.shape[-1]) for each in (x, chosen, gates))
    up, down = up.to(x.dtype), down.to(x.dtype)
    if runs_triton(x):
        from stoker.kernels.gpu import experts as gpu

        return gpu.mix_experts(rows, chosen, gates, up, down, kind).view(x.shape)
    return mix_experts_reference(rows, chosen, gates, up, down, kind).view(x.shape)


def mix_experts_reference(
    x: Tensor, chosen: Tensor, gates: Tensor, up: Tensor, down: Tensor, kind: Activation
) -> Tensor:
    """It takes x as a matrix, and waits for the device to learn the choices."""
    count = len(down) // x.shape[1]
    rows, order = sort_by_expert(x, chosen)
    dropped, *groups = rows.split(torch.bincount(chosen.flatten() + 1, minlength=count + 1).tolist())
    results = [
        feed_forward(group, expert_up, None, expert_down, None, kind)
        if len(group) or torch.is_grad_enabled()
        else group
        for group, expert_up, expert_down in zip(groups, up.chunk(count), down.chunk(count), strict=True)
    ]
    return gated_sum(torch.cat([torch.zeros_like(dropped), *results]), order, gates)


def sort_by_expert(x: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a row for each choice, sorted by expert, and the order. The gradient adds in a fixed order."""
    order = chosen.flatten().argsort(stable=True)
    return x[:, None].expand(-1, chosen.shape[1], -1).flatten(0, 1).index_select(0, order), order


def gated_sum(results: Tensor, order: Tensor, gates: Tensor) -> Tensor:
    """Undoes `sort_by_expert`, and adds up each row's results, each times its gate."""
    by_choice = results.index_select(0, order.argsort()).unflatten(0, gates.shape)
    return (by_choice * gates[..., None]).sum(1).to(results.dtype)
