"""Expert parallelism (Lepikhin et al. 2020): experts stay where they are, and tokens travel to them and back.

The ranks that divide the experts are those among which ZeRO shards everything else. So a rank's shard of the experts'
rows is some whole experts, which are never gathered, and whose gradient is complete where it is computed.
"""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from stoker.errors import StokerError
from stoker.kernels.activation import Activation
from stoker.kernels.experts import gated_sum, mix_experts, sort_by_expert
from stoker.model import Transformer


def apply_ep(stage: Transformer, expert_params: Collection[str], ep: DeviceMesh) -> None:
    """Leave a stage on the meta device with this rank's share of each layer's experts."""
    for name, param in list(stage.named_parameters()):
        if name not in expert_params:
            continue
        module_name, _, attribute = name.rpartition(".")
        shard = param.chunk(ep.size())[ep.get_local_rank()]
        setattr(stage.get_submodule(module_name), attribute, nn.Parameter(shard, param.requires_grad))

        sublayer: Any = stage.get_submodule(".".join(name.split(".")[:3]))  # blocks.N.feed_forward
        if getattr(sublayer, "mix", None) is None:
            raise StokerError(
                f"parallel.expert cannot divide {name}, because its layer does not run its experts through a `mix` "
                "attribute, as the kind 'experts' does. Leave out parallel.expert."
            )
        sublayer.mix = partial(mix_experts_parallel, ep)


def mix_experts_parallel(
    ep: DeviceMesh, x: Tensor, chosen: Tensor, gates: Tensor, up: Tensor, down: Tensor, activation: Activation
) -> Tensor:
    """`mix_experts`, where `up` and `down` hold only this rank's experts. The host waits for the messages' sizes."""
    num_local_experts = len(down) // x.shape[-1]
    chosen, gates = chosen.flatten(0, -2), gates.flatten(0, -2)
    rows, order = sort_by_expert(x.flatten(0, -2), chosen)  # a dropped choice is expert -1, so those rows come first

    # Both counts are (ranks * local experts,).
    send_counts = torch.bincount(chosen.flatten() + 1, minlength=ep.size() * num_local_experts + 1)[1:]
    receive_counts = torch.empty_like(send_counts)
    dist.all_to_all_single(receive_counts, send_counts, group=ep.get_group())
    counts = torch.stack([send_counts, receive_counts]).view(2, ep.size(), num_local_experts)
    send_sizes, receive_sizes = counts.sum(2).tolist()

    dropped, rows = rows.split([len(rows) - sum(send_sizes), sum(send_sizes)])
    received_tokens = _AllToAll.apply(rows, send_sizes, receive_sizes, ep)
    experts = torch.arange(len(receive_counts), device=x.device) % num_local_experts
    experts = experts.repeat_interleave(receive_counts, output_size=len(received_tokens))
    unit_gates = gates.new_ones(len(received_tokens), 1)  # the real gates apply once the results are back
    results = mix_experts(received_tokens, experts[:, None], unit_gates, up, down, activation)
    results = _AllToAll.apply(results, receive_sizes, send_sizes, ep)
    return gated_sum(torch.cat([torch.zeros_like(dropped), results]), order, gates).view(x.shape)


class _AllToAll(torch.autograd.Function):
    """An exchange of rows, given how many go to each rank and how many come from each."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, send_sizes: list[int], receive_sizes: list[int], ep: DeviceMesh) -> Tensor:
        ctx.send_sizes, ctx.receive_sizes, ctx.ep = send_sizes, receive_sizes, ep
        received = rows.new_empty(sum(receive_sizes), rows.shape[1])
        dist.all_to_all_single(received, rows.contiguous(), receive_sizes, send_sizes, ep.get_group())
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(grad, ctx.receive_sizes, ctx.send_sizes, ctx.ep), None, None, None
