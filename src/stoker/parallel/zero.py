"""Data parallelism and ZeRO (Rajbhandari et al. 2020): gradients to the optimizer's shards, and weights back.

    stage 0   every rank has everything
    stage 1   the optimizer's state is sharded; gradients are reduced once in a step
    stage 2   gradients are sharded too, so they are reduced after each micro-batch
    stage 3   weights are sharded too, and FSDP2 gathers each block as it is needed

A gradient starts on its way as soon as the backward pass has it, and a block waits only for its own weights.
Gradients are summed in fp32 and never averaged: the step divides once, by its number of labels.
"""

import warnings
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stoker.model import ModelSpec, Transformer, layer_of, parameter_table
from stoker.model.layers import Linear
from stoker.model.parameters import TIED
from stoker.model.transformer import materialise
from stoker.optim import Optimizer
from stoker.parallel.mesh import Mesh, all_gather, reduce_scatter

_IN_FLIGHT = 8  # gradients being reduced, each of which holds a buffer


class Replicated:
    """Stage 0, and what all stages share. It gives `stages`, which are on the meta device, their weights."""

    def __init__(
        self,
        spec: ModelSpec,
        stages: Sequence[Transformer],
        optimizer: Optimizer,
        mesh: Mesh,
        device: torch.device,
        frozen: Mapping[str, Tensor],
    ) -> None:
        self._stages, self._optimizer, self._mesh, self._device = stages, optimizer, mesh, device
        self._arrived: Counter[str] = Counter()
        self._expected, self._reducing = 0, list[Any]()
        # Each tensor rank has the gradient of its own rows or heads, and each end of a pipeline that of its own use.
        table = parameter_table(spec)
        self._partial = [name for name in optimizer.parts if table[name].split == "every"]
        self._tied = [name for name in TIED if spec.tied_head and name in optimizer.parts]
        self._apart = {name for name, info in table.items() if mesh.settings.keeps_apart(info)}
        weights = self._weights(frozen)
        for stage in stages:
            materialise(stage, weights, optimizer.fp8_scales)
        self._parameters = {name: w for stage in stages for name, w in stage.named_parameters() if w.requires_grad}
        for name, parameter in self._parameters.items():
            parameter.register_post_accumulate_grad_hook(partial(self._take, name))

    def _weights(self, frozen: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return {**frozen, **self._optimizer.weights}

    def begin(self, micro_batches: int) -> None:
        self._arrived.clear()
        self._expected = micro_batches

    def _take(self, name: str, parameter: Tensor) -> None:
        grad, parameter.grad = parameter.grad, None
        assert grad is not None
        self._arrived[name] += 1
        reduce = partial(Replicated._reduce, self) if name in self._apart else self._reduce
        reduce(name, grad, self._arrived[name] == 1, self._arrived[name] == self._expected)

    def _reduce(self, name: str, grad: Tensor, first: bool, last: bool) -> None:
        self._optimizer.accumulate({name: grad}, first)
        if last and self._mesh.replica.size > 1 and grad.numel():
            total = self._optimizer.grads[name]
            self._reducing.append(dist.all_reduce(total, group=self._mesh.replica.group, async_op=True))

    def finish(self) -> None:
        """After this, the optimizer has the step's whole gradient."""
        assert all(self._arrived[name] == self._expected for name in self._parameters), "a gradient is missing"
        while self._reducing:
            self._reducing.pop().wait()
        self._optimizer.settle()
        for axis, names in ((self._mesh.tensor, self._partial), (self._mesh.ends, self._tied)):
            grads = [self._optimizer.grads[name].view(-1) for name in names]
            if axis.size > 1 and any(grad.numel() for grad in grads):
                total = axis.sum(torch.cat(grads).to(self._device))
                for grad, summed in zip(grads, total.split(list(map(len, grads))), strict=True):
                    grad.copy_(summed)

    def publish(self) -> None:
        """Give the model the optimizer's new weights."""

    def wait(self) -> None:
        """End all communication that is under way."""


class Partitioned(Replicated):
    """Stages 1 and 2."""

    def _weights(self, frozen: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        self._padded: dict[str, Tensor] = {}  # (shards, rows of one shard, ...)
        self._own_experts: dict[str, Tensor] = {}
        self._others: dict[str, Tensor] = {}  # in stage 1, the sums so far of the other ranks' shards
        self._scattering: deque[Callable[[], None]] = deque()
        self._gathering: dict[int | None, list[Any]] = {}  # by layer
        weights, shards = dict(frozen), self._mesh.shard.size
        for stage in self._stages:
            stage.register_forward_pre_hook(lambda *_: self._wait_for(None))
            for layer, block in stage.blocks.named_children():
                block.register_forward_pre_hook(lambda *_, layer=int(layer): self._wait_for(layer))  # type: ignore[misc]
            for name, meta in (pair for pair in stage.named_parameters() if pair[0] not in frozen):
                if name in self._apart:
                    weights[name] = self._own_experts[name] = torch.zeros_like(meta, device=self._device)
                    continue
                shape = (shards, -(-len(meta) // shards), *meta.shape[1:])
                self._padded[name] = torch.zeros(shape, dtype=meta.dtype, device=self._device)
                weights[name] = self._padded[name].flatten(0, 1)[: len(meta)]
        return weights

    def _reduce(self, name: str, grad: Tensor, first: bool, last: bool) -> None:
        axis, rows = self._mesh.shard, len(self._optimizer.grads[name])
        whole = torch.empty_like(self._padded[name], dtype=torch.float32)
        whole.flatten(0, 1)[: len(grad)] = grad
        whole.flatten(0, 1)[len(grad) :] = 0
        sides = (whole[: axis.index], whole[axis.index + 1 :])
        if name in self._others:
            for side, sums in zip(sides, self._others.pop(name).tensor_split([axis.index]), strict=True):
                side += sums
        if self._mesh.settings.stage == 1 and not last:
            self._others[name] = torch.cat(sides)
            super()._reduce(name, whole[axis.index, :rows], first, last)
            return

        mine = torch.empty_like(whole[0])
        work = reduce_scatter(mine.view(-1), whole.view(-1), group=axis.group, async_op=True)

        def receive() -> None:
            work.wait()
            Replicated._reduce(self, name, mine[:rows], first, last)

        self._scattering.append(receive)
        if len(self._scattering) > _IN_FLIGHT:
            self._scattering.popleft()()

    def finish(self) -> None:
        while self._scattering:
            self._scattering.popleft()()
        super().finish()

    def publish(self) -> None:
        self.wait()
        axis = self._mesh.shard
        for name, weight in self._own_experts.items():
            weight.copy_(self._optimizer.weights[name])
        for name in sorted(self._padded, key=lambda name: layer_of(name) is not None):
            padded, shard = self._padded[name], self._optimizer.weights[name]
            padded[axis.index, : len(shard)] = shard
            work = all_gather(padded.view(-1), padded[axis.index].view(-1), axis.group, async_op=True)
            self._gathering.setdefault(layer_of(name), []).append(work)

    def _wait_for(self, layer: int | None) -> None:
        for work in self._gathering.pop(layer, []):
            work.wait()

    def wait(self) -> None:
        for layer in list(self._gathering):
            self._wait_for(layer)


class FullySharded(Replicated):
    """Stage 3. FSDP's shards are the optimizer's own low-precision weights, and the frozen ones."""

    def _weights(self, frozen: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
        from torch.distributed.tensor import DTensor

        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # no block changes its input
        mesh = DeviceMesh.from_group(self._mesh.shard.group, self._device.type)
        policy = MixedPrecisionPolicy(reduce_dtype=torch.float32, cast_forward_inputs=False)
        self._units: list[Any] = []
        shards = {**frozen, **self._optimizer.weights}
        for stage in self._stages:
            for name, module in stage.named_modules():
                if isinstance(module, Linear) and module.layout:  # FSDP takes only floats, but copies their bits
                    module.weight = nn.Parameter(module.weight.view(torch.float32), requires_grad=False)
                    shards[f"{name}.weight"] = frozen[f"{name}.weight"].view(torch.float32)
            # The head is read by the stage's own forward pass, so it belongs to the stage, and a tied embedding too.
            apart: list[nn.Module] = [stage.embedding] if stage.embedding and not stage.spec.tied_head else []
            experts = {weight for name, weight in stage.named_parameters() if name in self._apart}
            self._units += [
                fully_shard(unit, mesh=mesh, mp_policy=policy, ignored_params=experts)
                for unit in (*apart, *stage.blocks, stage)
            ]
        for unit in self._units if mesh.size() > 1 else ():  # one rank's mean is its sum, and dividing costs a pass
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        metas: dict[str, Any] = {name: meta for stage in self._stages for name, meta in stage.named_parameters()}
        return shards | {
            name: DTensor.from_local(shards[name], mesh, meta.placements, shape=meta.shape, stride=meta.stride())
            for name, meta in metas.items()
            if name not in self._apart
        }

    def _reduce(self, name: str, grad: Any, first: bool, last: bool) -> None:
        super()._reduce(name, grad.to_local().view_as(self._optimizer.grads[name]), first, last)

    @torch.no_grad()
    def publish(self) -> None:
        for unit in self._units:
            unit.reshard()  # a forward pass with no backward one leaves old weights gathered
        for name, weight in (pair for pair in self._optimizer.weights.items() if pair[0] not in self._apart):
            local = self._parameters[name].to_local()  # type: ignore[attr-defined]
            if weight.numel() and local.data_ptr() != weight.data_ptr():  # FSDP pads a short shard, in a copy
                local.copy_(weight)
