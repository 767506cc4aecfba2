"""Assembles the model and its optimizer for any number of ranks, so that the trainer has one step for all layouts.

    micro_batches = model.begin_step(batch, micro_batch_size)
    for each of them: the forward pass, and model.backward(loss)     # or model.pipeline.step(micro_batches, ...)
    loss, count = model.finish_step(results)
    model.optimizer.update(...)
    model.sync_params()

On one device there is no process group, and nothing of FSDP is imported.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from stoker.kernels.overlap import overlapping
from stoker.model import ForwardContext, ModelSpec, Transformer, build, frozen_table, parameter_table, trained_table
from stoker.model.parameters import TIED
from stoker.model.recompute import Recompute
from stoker.model.recompute import recompute as apply_recompute
from stoker.model.transformer import materialise
from stoker.optim import Optimizer, OptimizerSettings, ShardSpec, shard_frozen
from stoker.parallel.dims import ParallelDims, all_reduce, frozen_shards
from stoker.parallel.settings import ParallelSettings

if TYPE_CHECKING:
    from stoker.parallel.fsdp import ZeroSchedule
    from stoker.parallel.pipeline import Pipeline

Result = TypeVar("Result")
MicroBatch = tuple[Tensor, ...]  # tokens, targets, and any other tensors with a row for each sequence
FirstWeights = Callable[[Collection[str]], Iterable[tuple[str, Tensor]]]  # the whole weights of some names, in turn

_LENGTH_MULTIPLE = 32  # a GPU's libraries plan anew for each shape


def parallelize(
    spec: ModelSpec,
    optimizer_settings: OptimizerSettings,
    settings: ParallelSettings,
    device: torch.device,
    dtype: torch.dtype,
    *,
    first_weights: FirstWeights,
    fp8: bool = False,
    recompute: Recompute = "none",
) -> "ParallelModel":
    """This rank's share of the model and of its optimizer. With a distributed layout, all ranks call it together.

    Only the frozen weights are taken from `first_weights`. Load or restore the optimizer to set the others.
    """

    def load_frozen(shards: Mapping[str, ShardSpec]) -> dict[str, Tensor]:
        frozen = shard_frozen(first_weights(shards), frozen_table(spec), shards, device, dtype)
        torch.cuda.empty_cache()  # or lasting buffers would pin the large blocks that the weights passed through
        return frozen

    if not settings.distributed:
        frozen = load_frozen({name: ShardSpec.whole(info) for name, info in frozen_table(spec).items()})
        optimizer = Optimizer(trained_table(spec), optimizer_settings, device, dtype, fp8, offload=settings.offload)
        model = apply_recompute(build(spec, frozen | optimizer.weights, optimizer.fp8_scales), recompute)
        return ParallelModel(spec, [model], optimizer, device, streams_gradients=settings.offload)

    from stoker.parallel.experts import apply_ep
    from stoker.parallel.optimizer import ShardedOptimizer
    from stoker.parallel.tensor import apply_tp, narrow_spec

    dims = ParallelDims(settings, device)
    frozen = load_frozen(frozen_shards(spec, settings, dims.coords))
    optimizer = ShardedOptimizer(spec, optimizer_settings, dims, device, dtype, fp8)
    expert_params = {name for name, info in parameter_table(spec).items() if settings.is_expert_param(info)}

    # Each stage is cut down on the meta device and gets its weights last, so no rank ever holds the whole model.
    stages = []
    for layers in settings.layers(spec, dims.coords.pp):
        weights = frozen | optimizer.weights
        with torch.device("meta"):
            stage = Transformer(narrow_spec(spec, dims.tp) if settings.tensor > 1 else spec, layers)
        if settings.tensor > 1:
            apply_tp(stage, spec, dims.tp)
        if settings.divides_experts:
            apply_ep(stage, expert_params, dims.ep)
        apply_recompute(stage, recompute)
        if settings.uses_fsdp:
            from stoker.parallel.fsdp import apply_fsdp

            ignored = expert_params if settings.stage == 3 else expert_params | frozen.keys()
            weights = apply_fsdp(stage, dims, dtype, weights, ignored)
        stages.append(materialise(stage, weights, optimizer.fp8_scales))
    return DistributedModel(spec, stages, optimizer, dims, device, dtype)


class ParallelModel(nn.Module):
    """The model that the trainer steps, with its optimizer. This class is all that one device needs."""

    dims: ParallelDims | None = None
    pipeline: "Pipeline | None" = None
    data_rank = 0  # which share of each batch this rank reads
    is_replica = False  # whether an earlier rank's optimizer holds all the same values as this one's
    overlap = False  # whether weights' gradients and the optimizer's groups may run on side streams

    def __init__(
        self,
        spec: ModelSpec,
        stages: Sequence[Transformer],
        optimizer: Optimizer,
        device: torch.device,
        streams_gradients: bool,
    ) -> None:
        """With `streams_gradients`, each gradient goes to the optimizer at once, so the device never holds them all."""
        super().__init__()
        self.spec, self.optimizer, self.device = spec, optimizer, device
        self.stages = cast(Sequence[Transformer], nn.ModuleList(stages))  # several only in an interleaved pipeline
        self._trained = {name: p for stage in stages for name, p in stage.named_parameters() if p.requires_grad}
        self._num_grads: Counter[str] = Counter()  # how many gradients each parameter has given in this step
        self._streams_gradients = streams_gradients
        if streams_gradients:
            # Python's collector does not see through these hooks, so a strong reference would never free the weights.
            weak_self: Any = weakref.proxy(self)
            for name, param in self._trained.items():
                param.register_post_accumulate_grad_hook(partial(ParallelModel._take_grad, weak_self, name))

    def forward(self, tokens: Tensor, context: ForwardContext | None = None) -> Tensor:
        """The hidden states, if there is no pipeline."""
        return self.stages[0](tokens, context)

    def begin_step(self, batch: Sequence[Tensor], micro_batch_size: int) -> list[MicroBatch]:
        """Cut this rank's rows into micro-batches, each of which then needs one backward pass."""
        self._num_grads.clear()
        return list(zip(*(tensor.split(micro_batch_size) for tensor in batch), strict=True))

    def backward(self, loss: Tensor, loss_scale: Tensor | None = None) -> None:
        """Add the gradient of a micro-batch's loss to the optimizer's, in fp32."""
        if self._streams_gradients:
            loss.backward(loss_scale)
            return
        with self.overlapping():
            grads = torch.autograd.grad(loss, list(self._trained.values()), loss_scale, allow_unused=True)
        used = {name: grad for name, grad in zip(self._trained, grads, strict=True) if grad is not None}
        unused = {name: torch.zeros_like(param) for name, param in self._trained.items() if name not in used}
        self.optimizer.accumulate(used | unused, first=not self._num_grads)
        self._num_grads.update(self._trained.keys())

    def _take_grad(self, name: str, param: Tensor) -> None:
        """The hook of a parameter whose gradient is ready. FSDP calls it on its own stream, after reducing."""
        grad, param.grad = param.grad, None
        if grad is not None:
            self._accumulate(name, grad)

    def _accumulate(self, name: str, grad: Tensor) -> None:
        self.optimizer.accumulate({name: grad}, first=self._num_grads[name] == 0)
        self._num_grads[name] += 1

    def finish_step(self, results: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """Complete the optimizer's gradient, and add up the (loss, count) of all micro-batches on all ranks."""
        self._zero_unused_grads()
        losses, counts = zip(*results, strict=True)
        return torch.stack(losses).sum(), torch.stack(counts).sum()

    def _zero_unused_grads(self) -> None:
        """The optimizer still has the last step's gradient of a parameter that no backward pass reached."""
        for name in self._trained:
            if self._num_grads[name] == 0:
                self._accumulate(name, torch.zeros_like(self.optimizer.weights[name]))

    def overlapping(self) -> AbstractContextManager[None]:
        """A context in which work may go to side streams, if `overlap` is set."""
        return overlapping(self.device) if self.overlap else nullcontext()

    def sync_params(self) -> None:
        """Have the model use the optimizer's weights, after they were updated, loaded or restored."""

    def whole(self, fixed_addresses: bool = False) -> Transformer:
        """A plain model with the current weights, for the engine. The layout must not split the model.

        Call it again after each update, on all ranks unless the model is in evaluation mode. Each call returns the same
        module. CUDA graphs need `fixed_addresses`, which under FSDP costs a copy of the trained weights.
        """
        return self.stages[0]

    def loss_sum(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """The summed loss on one of the ranks that share these rows, and zero on the others."""
        model = self.stages[0]
        return model.loss(model(tokens), targets)

    def next_logits(self, ids: Sequence[int]) -> Tensor:
        """The logits of the token after `ids`, with the same bits on every rank. It uses no cache."""
        padding = 0
        if self.device.type != "cpu":
            padding = min(-len(ids) % _LENGTH_MULTIPLE, self.spec.context - len(ids))
        model = self.stages[0]
        hidden = model(F.pad(torch.tensor([ids], device=self.device), (0, padding)))
        return model.logits(hidden[:, len(ids) - 1 : len(ids)])[0, 0]

    def map_logits(
        self, tokens: Tensor, positions: Tensor, function: Callable[[Tensor, slice], Result], chunk: int
    ) -> list[Result] | None:
        """Apply `function` to the fp32 logits at `positions` of the flattened tokens, `chunk` positions at a time.

        Its second argument says which of the positions those are. Only one of the ranks that share these rows gets
        the results. The rows' length must be a multiple of the number of tensor ranks.
        """
        model = self.stages[0]
        hidden = model(tokens).flatten(0, 1)
        chunks = [slice(start, start + chunk) for start in range(0, len(positions), chunk)]
        return [function(model.logits(hidden[None, positions[each]], torch.float32)[0], each) for each in chunks]


class DistributedModel(ParallelModel):
    """One rank's share of the model. All ranks call each method together, and `ParallelModel` says what each does."""

    dims: ParallelDims

    def __init__(
        self,
        spec: ModelSpec,
        stages: Sequence[Transformer],
        optimizer: Optimizer,
        dims: ParallelDims,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(spec, stages, optimizer, device, streams_gradients=True)
        self.dims, self.data_rank, self.is_replica = dims, dims.data_rank, dims.coords.dp_replicate > 0
        settings, table = dims.settings, parameter_table(spec)
        # Of the ranks that share some rows, this one gives their loss.
        self._reports = stages[-1].last and dims.coords.tp == 0

        # FSDP sums the gradients over the data ranks. These need other sums, which `finish_step` completes.
        self._expert_params = {name for name in self._trained if settings.is_expert_param(table[name])}
        self._on_all_tp_ranks = [name for name in self._trained if table[name].split == "every"]
        self._tied = [name for name in TIED if spec.tied_head and name in self._trained]
        self._expert_reductions: list[Any] = []
        self._num_micro_batches = 0

        self._zero: ZeroSchedule | None = None
        if settings.uses_fsdp:
            from stoker.parallel import fsdp

            self._zero = fsdp.ZeroSchedule(stages, settings.stage, optimizer.weights)
        if settings.pipeline > 1:
            from stoker.parallel import pipeline

            self.pipeline = pipeline.Pipeline(stages, dims, device, dtype, self._before_backward)
        self._whole: dict[bool, Transformer] = {}  # by `fixed_addresses`

    def begin_step(self, batch: Sequence[Tensor], micro_batch_size: int) -> list[MicroBatch]:
        if self.pipeline is not None:
            batch, micro_batch_size = self.pipeline.pad(batch, micro_batch_size)
        micro_batches = super().begin_step(batch, micro_batch_size)
        self._num_micro_batches = len(micro_batches)
        if self._zero is not None:
            self._zero.begin_step(len(micro_batches))
        return micro_batches

    def _before_backward(self, stage: Transformer) -> None:
        if self._zero is not None:
            self._zero.before_backward(stage)

    def backward(self, loss: Tensor, loss_scale: Tensor | None = None) -> None:
        self._before_backward(self.stages[0])
        loss.backward(loss_scale)

    def _accumulate(self, name: str, grad: Any) -> None:
        if hasattr(grad, "to_local"):  # FSDP's gradients are DTensors, which it has just reduced
            grad = grad.to_local().view_as(self.optimizer.grads[name])
        super()._accumulate(name, grad)
        is_complete = self._num_grads[name] == self._num_micro_batches
        if is_complete and name in self._expert_params and self.dims.dp_replicate.size() > 1:
            replicas = self.dims.dp_replicate.get_group()
            self._expert_reductions.append(dist.all_reduce(self.optimizer.grads[name], group=replicas, async_op=True))

    def finish_step(self, results: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        self._zero_unused_grads()
        while self._expert_reductions:
            self._expert_reductions.pop().wait()
        self.optimizer.wait_for_grads()
        # Each tensor rank has the gradient of its own rows or heads, and each end of a pipeline that of its own use.
        if self.dims.tp.size() > 1:
            self._sum_grads(self._on_all_tp_ranks, partial(all_reduce, mesh=self.dims.tp))
        if self.pipeline is not None:
            self._sum_grads(self._tied, self.pipeline.sum_over_ends)

        totals = torch.zeros(2, dtype=torch.float64, device=self.device)
        if self._reports:
            losses, counts = zip(*results, strict=True)
            totals[0], totals[1] = torch.stack(losses).double().sum(), torch.stack(counts).double().sum()
        dist.all_reduce(totals)
        loss, count = totals.float()
        return loss, count

    def _sum_grads(self, names: Sequence[str], sum_over_ranks: Callable[[Tensor], Tensor]) -> None:
        grads = [self.optimizer.grads[name].view(-1) for name in names]
        sizes = [len(grad) for grad in grads]
        if sum(sizes) > 0:
            total = sum_over_ranks(torch.cat(grads).to(self.device))
            for grad, summed in zip(grads, total.split(sizes), strict=True):
                grad.copy_(summed)

    def sync_params(self) -> None:
        if self._zero is not None:
            self._zero.sync_params()

    def train(self, mode: bool = True) -> Self:
        """Evaluation starts by gathering the weights, since the ranks may then run different numbers of batches."""
        if not mode and self._zero is not None:
            self._zero.gather()
        return super().train(mode)

    def whole(self, fixed_addresses: bool = False) -> Transformer:
        assert self._zero is not None and not self.dims.settings.splits_model
        self._zero.gather()
        gathered = {name: param.detach() for name, param in self.stages[0].named_parameters()}
        if fixed_addresses not in self._whole:
            # A gathered weight stays the same tensor, but FSDP frees its memory at each update.
            copies = {name: gathered[name].clone() for name in self._trained} if fixed_addresses else {}
            self._whole[fixed_addresses] = build(self.spec, gathered | copies)
        elif fixed_addresses:
            for name in self._trained:
                self._whole[True].get_parameter(name).detach().copy_(gathered[name])
        return self._whole[fixed_addresses]

    def _evaluate(self, tokens: Tensor) -> Tensor | None:
        """The hidden states, if this rank has the last stage."""
        return self.stages[0](tokens) if self.pipeline is None else self.pipeline.evaluate(tokens)

    def loss_sum(self, tokens: Tensor, targets: Tensor) -> Tensor:
        padding = (0, -tokens.shape[1] % self.dims.tp.size())
        hidden = self._evaluate(F.pad(tokens, padding))
        if hidden is None:
            return torch.zeros((), device=self.device)
        loss = self.stages[-1].loss(hidden, F.pad(targets, padding, value=-1))
        return loss if self._reports else torch.zeros_like(loss)

    def next_logits(self, ids: Sequence[int]) -> Tensor:
        tp_size = self.dims.tp.size()
        tokens = F.pad(torch.tensor([ids], device=self.device), (0, -len(ids) % tp_size))
        last = torch.tensor([len(ids) - 1], device=self.device)
        found = self.map_logits(tokens, last, lambda logits, _: logits[0], chunk=1)
        logits = found[0] if found else torch.empty(self.spec.vocab_size, device=self.device)
        dist.broadcast(logits, src=dist.get_world_size() - tp_size)  # the last of the ranks that report
        return logits

    def map_logits(
        self, tokens: Tensor, positions: Tensor, function: Callable[[Tensor, slice], Result], chunk: int
    ) -> list[Result] | None:
        from stoker.parallel.tensor import all_gather_rows

        hidden, tp = self._evaluate(tokens), self.dims.tp
        if hidden is None:
            return None
        if tp.size() > 1:
            hidden = all_gather_rows(hidden, tp)
        hidden, results = hidden.flatten(0, 1), []
        for start in range(0, len(positions), chunk):
            wanted = positions[start : start + chunk]
            # A vocabulary-parallel head gathers its input, so each rank brings an equal share of the positions.
            shares = F.pad(wanted, (0, -len(wanted) % tp.size())).view(tp.size(), 1, -1)
            logits = self.stages[-1].logits(hidden[shares[tp.get_local_rank()]], torch.float32)
            results.append(function(logits[0, : len(wanted)], slice(start, start + chunk)))
        return results if self._reports else None
