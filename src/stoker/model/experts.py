"""A mixture of experts (Shazeer et al. 2017), as in Mixtral, Switch (Fedus et al. 2022) and DeepSeek-V3.

Balance and capacity are reckoned within each sequence, so training does not depend on how a batch is cut up.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stoker.kernels.experts import Routes, mix_experts, route
from stoker.model.layers import FeedForward, Linear
from stoker.model.spec import ModelSpec
from stoker.model.view import FullSequenceView, RouterStats, SequenceView

_VOTE = 2.0**-12  # of one token in the bias's gradient: exact, and small enough for fp16


class _AddAuxLoss(torch.autograd.Function):
    """Passes the gates on, and has the backward pass that reaches them minimise a penalty too.

    So the penalty is in no reported loss, and need not travel down a pipeline. That pass also counts the load, since
    it comes once however often the forward pass is repeated.
    """

    @staticmethod
    def forward(ctx: Any, gates: Tensor, penalty: Tensor, count: Callable[[], object]) -> Tensor:
        ctx.count = count
        return gates.view_as(gates)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        ctx.count()
        return upstream, upstream.new_ones(()), None


class MoE(nn.Module):
    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__()
        self.spec, self.layer, experts = spec, layer, spec.experts
        self.router = Linear(spec.width, experts.count, bias=False)
        self.balance = nn.Parameter(torch.empty(experts.count)) if experts.bias_step else None
        self.up = Linear(spec.width, experts.count * sum(spec.expert(1).up_widths), bias=False)
        self.down = Linear(experts.hidden, experts.count * spec.width, bias=False)
        self.shared = FeedForward(spec.expert(experts.shared)) if experts.shared else None
        self.mix: Callable[..., Tensor] = mix_experts  # under expert parallelism, one that reaches the other ranks

    def forward(self, x: Tensor, view: SequenceView) -> Tensor:
        routes = route(x, self.router.weight, self.balance, self.spec.experts.gating)
        _, chosen, gates = routes
        if isinstance(view, FullSequenceView) and view.tally:
            chosen, gates = self._in_training(routes, view.tally)
        y = self.mix(x, chosen, gates, self.up.weight, self.down.weight, self.spec.activation)
        return y + self.shared(x) if self.shared else y

    def _in_training(self, routes: Routes, tally: RouterStats) -> tuple[Tensor, Tensor]:
        experts, (logits, chosen, gates), weights = self.spec.experts, routes, tally.weights[..., None]
        marks = torch.zeros_like(logits).scatter_(-1, chosen, 1.0)  # (batch, length, experts)
        loads = (marks * (weights > 0)).sum(1)  # (batch, experts)
        shares = loads / loads.sum(1, keepdim=True).clamp(min=1)
        # Each token's part in Switch's loss, which is 1 at an even load, and in the z-loss (Zoph et al. 2022).
        probabilities = (experts.gating.log_scores(logits) if experts.scores == "sigmoid" else logits).softmax(-1)
        penalties = probabilities * (experts.balance_loss * experts.count * shares[:, None])
        penalty, load = (weights * penalties).sum(), loads.sum(0)
        if experts.z_loss:
            penalty = penalty + experts.z_loss * (tally.weights * logits.logsumexp(-1).square()).sum()
        if self.balance is not None:
            # Its gradient is then the excess load, which is added up over micro-batches and ranks as any other is.
            penalty = penalty + (self.balance * (_VOTE * (experts.count * load - load.sum()))).sum()
        if experts.capacity:  # earlier tokens come first, so none depends on a later one
            room = math.ceil(experts.capacity * chosen.shape[1] * experts.active / experts.count)
            arrivals = marks.mT.contiguous().cumsum(-1).mT
            chosen = chosen.where(arrivals.gather(-1, chosen) <= room, -1)
        return chosen, _AddAuxLoss.apply(gates, penalty, lambda: tally.loads[self.layer].add_(load.long()))
