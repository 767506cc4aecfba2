"""A mixture of experts (Shazeer et al. 2017), as in Mixtral, Switch (Fedus et al. 2022) and DeepSeek-V3.

Balance and capacity are reckoned within each sequence, so training does not depend on how a batch is cut up.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from stoker.kernels.experts import MULTIPLE, Routes, mix_experts, route
from stoker.model.context import LayerContext, RouterStats
from stoker.model.layers.dense import FeedForward
from stoker.model.linear import Linear
from stoker.model.spec import LayerSpec, ModelSpec
from stoker.model.sublayer import Costs, Precision, Sublayer, parameter
from stoker.registry import register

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


@register("feed_forward", "experts")
class MoE(Sublayer):
    """Each expert's matrices are segments of `up` and `down`, so Muon and Shampoo take them one by one."""

    verified = True

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__()
        self.spec, experts = spec, spec.experts
        self.expert_up_widths = replace(spec, hidden=experts.hidden).up_widths
        self.balance = parameter("balance", experts.count, sign_step=experts.bias_step) if experts.bias_step else None
        self.router = Linear(spec.width, experts.count)
        routed: dict[str, Any] = {"experts": experts.count, "active": experts.active}
        self.up = Linear(spec.width, self.expert_up_widths * experts.count, **routed)
        self.down = Linear(experts.hidden, (spec.width,) * experts.count, writes_residual=True, **routed)
        self.shared = None
        if experts.shared:
            self.shared = FeedForward(replace(spec, hidden=experts.shared * experts.hidden, bias=False))
        self.mix: Callable[..., Tensor] = mix_experts  # under expert parallelism, one that reaches the other ranks

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        routes = route(x, self.router.weight, self.balance, self.spec.experts.gating)
        _, chosen, gates = routes
        if context.router_stats is not None:
            chosen, gates = self._balance_load(routes, context.router_stats)
        y = self.mix(x, chosen, gates, self.up.weight, self.down.weight, self.spec.activation)
        return y if self.shared is None else y + self.shared(x, context)

    def _balance_load(self, routes: Routes, stats: RouterStats) -> tuple[Tensor, Tensor]:
        """The choices within each expert's capacity, and gates that carry the auxiliary losses' gradients."""
        experts, (logits, chosen, gates) = self.spec.experts, routes
        weights = stats.weights[..., None]
        one_hot = torch.zeros_like(logits).scatter_(-1, chosen, 1.0)  # (batch, length, experts)
        loads = (one_hot * (weights > 0)).sum(1)  # (batch, experts)
        shares = loads / loads.sum(1, keepdim=True).clamp(min=1)
        # Each token's part in Switch's loss, which is 1 at an even load, and in the z-loss (Zoph et al. 2022).
        probabilities = (experts.gating.log_scores(logits) if experts.scores == "sigmoid" else logits).softmax(-1)
        penalties = probabilities * (experts.balance_loss * experts.count * shares[:, None])
        penalty, load = (weights * penalties).sum(), loads.sum(0)
        if experts.z_loss:
            penalty = penalty + experts.z_loss * (stats.weights * logits.logsumexp(-1).square()).sum()
        if self.balance is not None:
            # Its gradient is then the excess load, which is added up over micro-batches and ranks as any other is.
            penalty = penalty + (self.balance * (_VOTE * (experts.count * load - load.sum()))).sum()
        if experts.capacity:  # earlier tokens come first, so none depends on a later one
            room = math.ceil(experts.capacity * chosen.shape[1] * experts.active / experts.count)
            arrivals = one_hot.mT.contiguous().cumsum(-1).mT
            chosen = chosen.where(arrivals.gather(-1, chosen) <= room, -1)
        return chosen, _AddAuxLoss.apply(gates, penalty, lambda: stats.loads[self.spec.layer_idx].add_(load.long()))

    @classmethod
    def derive_settings(cls, spec: ModelSpec) -> dict[str, Any]:
        given = spec.experts
        count, active, hidden = given.count or 8, given.active or 2, given.hidden or spec.hidden
        if count < max(2, active):
            raise ValueError(
                f"model.experts.count={count} must be at least 2, and at least model.experts.active={active}."
            )
        for key, size in (("width", spec.width), ("experts.hidden" if given.hidden else "hidden", hidden)):
            if size % MULTIPLE:
                raise ValueError(f"Experts need model.{key} to be a multiple of {MULTIPLE}, not {size}.")
        return {"experts": given.model_copy(update={"count": count, "active": active, "hidden": hidden})}

    def training_costs(self, precision: Precision) -> Costs:
        experts, width = self.spec.experts, self.spec.width
        one_expert = sum(self.expert_up_widths) + experts.hidden
        routes = 2 * experts.count + 14 * experts.active  # scores, choices and gates, which are wider than an element
        saved = experts.active * (2 * width + one_expert) + experts.shared * one_expert + routes
        return Costs(precision.itemsize * saved, routed_elements=experts.active * width)
