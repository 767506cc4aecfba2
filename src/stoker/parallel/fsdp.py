"""Data parallelism and ZeRO (Rajbhandari et al. 2020), all on PyTorch's FSDP2.

             sharded                  weights are gathered    gradients are reduced
    stage 0  nothing                  once in a step          once in a step
    stage 1  the optimizer's state    once in a step          once in a step
    stage 2  also the gradients       once in a step          after each micro-batch
    stage 3  also the weights         before each use         after each micro-batch

Stage 0 is hybrid sharding with one shard, so its gathering is only a cast. Replicas all-reduce once in a step at every
stage. A block is one collective. Gradients are summed in fp32 and never averaged: the step divides once, by its count.

FSDP's shards are the optimizer's own tensors, so an update needs no copy.
"""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from stoker.model import Transformer
from stoker.parallel.dims import ParallelDims


def apply_fsdp(
    stage: Transformer, dims: ParallelDims, dtype: torch.dtype, weights: Mapping[str, Tensor], ignored: Collection[str]
) -> dict[str, Tensor]:
    """Shard a stage that is on the meta device, and return this rank's `weights` as the stage must be given them.

    FSDP leaves the `ignored` parameters alone. It casts the others to `dtype` as it gathers them.
    """
    zero, weights = dims.settings.stage, dict(weights)
    mesh = dims.mesh["dp_replicate", "dp_shard"] if dims.dp_replicate.size() > 1 else dims.dp_shard

    # FSDP takes only floats. It copies their bits, so a packed weight can pass as one where nothing is cast.
    for name, param in list(stage.named_parameters()):
        if name not in ignored and not param.is_floating_point():
            module, _, attribute = name.rpartition(".")
            setattr(stage.get_submodule(module), attribute, nn.Parameter(param.view(torch.float32), False))
            weights[name] = weights[name].view(torch.float32)
    policy = MixedPrecisionPolicy(
        param_dtype=None if zero == 3 else dtype,  # in stage 3 the shards are in `dtype` already
        reduce_dtype=torch.float32,
        cast_forward_inputs=False,  # rotary angles and the router's weights must stay in fp32
    )

    # The stage itself is the root, and has the head. A tied embedding is the head, so it cannot be a unit of its own.
    units: list[nn.Module] = [*stage.blocks, stage]
    if stage.embedding is not None and not stage.spec.tied_head:
        units.insert(0, stage.embedding)
    ignored_params = {param for name, param in stage.named_parameters() if name in ignored}
    for unit in units:
        # The loss reads the head after the root's forward pass, and again before its backward pass, so it stays whole.
        reshards = zero == 3 and unit is not stage
        names = _own_trained_names(unit, ignored_params)
        sharded: Any = fully_shard(
            unit, mesh=mesh, mp_policy=policy, reshard_after_forward=reshards, ignored_params=ignored_params
        )
        sharded.set_reshard_after_backward(reshards, recurse=False)
        if mesh.size() > 1:  # one rank's mean is its sum, and dividing would cost a pass over the gradients
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
        if names:
            unit.register_forward_hook(_ZeroUnusedGrads(names), prepend=True)
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # no block changes its input

    for name, param in stage.named_parameters():
        if isinstance(param, DTensor):
            shape, stride = param.shape, param.stride()
            weights[name] = DTensor.from_local(weights[name], mesh, param.placements, shape=shape, stride=stride)
    return weights


def _own_trained_names(unit: nn.Module, ignored: Collection[Tensor]) -> list[str]:
    """The trained parameters that `fully_shard` is about to take, which are those that no inner unit took."""
    return [
        name
        for name, param in unit.named_parameters()
        if param.requires_grad and param not in ignored and not isinstance(param, DTensor)
    ]


class _DependOn(torch.autograd.Function):
    """Returns `x`, and makes the backward pass visit each of `params` without giving it a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *params: Tensor) -> Tensor:
        ctx.num_params = len(params)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return (grad,) + (None,) * ctx.num_params


class _ZeroUnusedGrads:
    """A unit's forward hook, which gives a gradient of zeros to each parameter that the backward pass leaves without.

    FSDP reduces only the gradients that exist. If a layer used a parameter on some ranks only, their collectives would
    differ in size, and hang. A parameter that was used costs no kernel.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._accumulators: dict[Tensor, Node] = {}  # autograd would drop these nodes, and their hooks with them

    def __call__(self, unit: nn.Module, _: Any, output: Any) -> Any:
        if not torch.is_grad_enabled():
            return output
        params = [unit.get_parameter(name) for name in self._names]  # FSDP has gathered them
        for param in params:
            if param not in self._accumulators:
                self._watch(param)
        if isinstance(output, tuple):
            return _DependOn.apply(output[0], *params), *output[1:]
        return _DependOn.apply(output, *params)

    def _watch(self, param: Tensor) -> None:
        def fill(*_: Any) -> None:
            if param.grad is None:
                param.grad = torch.zeros_like(param)

        self._accumulators[param] = get_gradient_edge(param).node
        self._accumulators[param].register_hook(fill)


class ZeroSchedule:
    """Tells FSDP when to gather and when to reduce, which is all that differs between ZeRO's stages in a step."""

    def __init__(self, stages: Sequence[Transformer], zero: int, weights: Mapping[str, Tensor]) -> None:
        """The stages have been given `weights`, which are the optimizer's."""
        self._zero = zero
        self._units = [unit for stage in stages for unit in stage.modules() if isinstance(unit, FSDPModule)]
        self._backwards_left: dict[Transformer, int] = {}
        self._stages = stages

        # FSDP pads a short shard, and so holds a copy of it.
        self._padded: list[tuple[Tensor, Tensor]] = []
        for stage in stages:
            for name, param in stage.named_parameters():
                if isinstance(param, DTensor) and param.requires_grad and weights[name].numel():
                    local = param.to_local().detach()
                    if local.data_ptr() != weights[name].data_ptr():
                        self._padded.append((local, weights[name]))

    def begin_step(self, num_micro_batches: int) -> None:
        self._backwards_left = dict.fromkeys(self._stages, num_micro_batches)

    def before_backward(self, stage: Any) -> None:
        """Until a stage's last backward pass of the step, put off all reductions, or from stage 2 on the replicas'."""
        self._backwards_left[stage] -= 1
        is_last = self._backwards_left[stage] == 0
        if self._zero <= 1:
            stage.set_requires_gradient_sync(is_last)
        else:
            stage.set_requires_all_reduce(is_last)

    def sync_params(self) -> None:
        """Drop the gathered weights, which are out of date. The next forward pass gathers them a block at a time."""
        for unit in self._units:
            unit.reshard()
        for padded, weight in self._padded:
            padded.copy_(weight)

    def gather(self) -> None:
        """Before stage 3, gather all weights at once. Each rank can then run the model without the others."""
        if self._zero < 3:
            for unit in self._units:
                unit.unshard()
