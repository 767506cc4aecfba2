"""Expert parallelism (Lepikhin et al. 2020): experts stay where they are, and tokens travel to them and back.

The ranks that divide the experts are those among which ZeRO shards everything else. So a rank's shard of the experts'
rows is some whole experts, which are never gathered, and whose gradient is complete where it is computed.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stoker.kernels.activation import Activation
from stoker.kernels.experts import by_expert, gated_sum, mix_experts
from stoker.model import Transformer
from stoker.model.experts import MoE
from stoker.parallel.mesh import Axis


class _Exchange(torch.autograd.Function):
    """An all-to-all of rows, given how many go to each rank and come from each."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, leaving: list[int], arriving: list[int], axis: Axis) -> Tensor:
        ctx.way_back, received = (arriving, leaving, axis), rows.new_empty(sum(arriving), rows.shape[1])
        dist.all_to_all_single(received, rows.contiguous(), arriving, leaving, axis.group)
        return received

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        return _Exchange.apply(upstream, *ctx.way_back), None, None, None


def _mix_over(axis: Axis, x: Tensor, chosen: Tensor, gates: Tensor, up: Tensor, down: Tensor, kind: Activation) -> Any:
    """`mix_experts`, of which `up` and `down` are this rank's. It waits for the sizes of the messages."""
    mine, (chosen, gates) = len(down) // x.shape[-1], (each.flatten(0, -2) for each in (chosen, gates))
    rows, order = by_expert(x.flatten(0, -2), chosen)
    sent = torch.bincount(chosen.flatten() + 1, minlength=axis.size * mine + 1)[1:]
    received = torch.empty_like(sent)  # for each rank, for each of this one's experts
    dist.all_to_all_single(received, sent, group=axis.group)
    leaving, arriving = torch.stack([sent, received]).view(2, axis.size, mine).sum(2).tolist()

    dropped, rows = rows.split([len(rows) - sum(leaving), sum(leaving)])
    guests = _Exchange.apply(rows, leaving, arriving, axis)
    experts = (torch.arange(len(received), device=x.device) % mine).repeat_interleave(received, output_size=len(guests))
    results = mix_experts(guests, experts[:, None], gates.new_ones(len(guests), 1), up, down, kind)
    results = _Exchange.apply(results, arriving, leaving, axis)
    return gated_sum(torch.cat([torch.zeros_like(dropped), results]), order, gates).view(x.shape)


def divide_experts(model: Transformer, axis: Axis) -> None:
    """Leave a model on the meta device with this rank's share of each layer's experts."""
    for mixture in (module for module in model.modules() if isinstance(module, MoE)):
        mixture.mix = partial(_mix_over, axis)
        for layer in (mixture.up, mixture.down):
            layer.weight = nn.Parameter(layer.weight.chunk(axis.size)[axis.index], layer.weight.requires_grad)
