"""Assembles the model and its optimizer for any number of ranks, so that the trainer has one step for all layouts.

    micro_batches = model.begin_step(batch, micro_batch_size)
    for each of them: the forward pass, and model.backward(loss)     # or model.pipeline.step(micro_batches, ...)
    loss, count = model.finish_step(results)
    model.optimizer.update(...)
    model.sync_params()

On one device there is no process group, and nothing of FSDP is imported.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker.kernels.overlap import overlapping
from stoker.model import ModelSpec, Transformer, build, frozen_table, trained_table
from stoker.model.context import ForwardContext
from stoker.model.recompute import Recompute
from stoker.model.recompute import recompute as apply_recompute
from stoker.optim import Optimizer, OptimizerSettings
from stoker.optim.frozen import hold
from stoker.optim.parts import Part
from stoker.parallel.settings import ParallelSettings

if TYPE_CHECKING:
    from stoker.parallel.dims import ParallelDims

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

    def load_frozen(shards: Mapping[str, Part]) -> dict[str, Tensor]:
        frozen = hold(first_weights(shards), frozen_table(spec), shards, device, dtype)
        torch.cuda.empty_cache()  # or lasting buffers would pin the large blocks that the weights passed through
        return frozen

    if not settings.distributed:
        frozen = load_frozen({name: Part.whole(info) for name, info in frozen_table(spec).items()})
        optimizer = Optimizer(trained_table(spec), optimizer_settings, device, dtype, fp8, offload=settings.offload)
        model = apply_recompute(build(spec, frozen | optimizer.weights, optimizer.fp8_scales), recompute)
        return ParallelModel(spec, [model], optimizer, device, streams_gradients=settings.offload)

    from stoker.parallel.assembly import Assembly
    from stoker.parallel.mesh import Mesh, frozen_parts

    mesh = Mesh(settings)
    frozen = load_frozen(frozen_parts(spec, settings, mesh.place))
    return _Assembled(Assembly(spec, optimizer_settings, mesh, device, dtype, fp8, recompute, frozen))


class ParallelModel(nn.Module):
    """The model that the trainer steps, with its optimizer. This class is all that one device needs."""

    dims: "ParallelDims | None" = None
    pipeline: Any = None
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
        self.stages = list(stages)
        self._children = nn.ModuleList(stages)
        self._trained = {name: p for stage in stages for name, p in stage.named_parameters() if p.requires_grad}
        self._num_grads: Counter[str] = Counter()  # how many gradients each parameter has given in this step
        self._streams_gradients = streams_gradients
        if streams_gradients:
            for name, param in self._trained.items():
                param.register_post_accumulate_grad_hook(partial(self._take_grad, name))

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
        return overlapping(self.device) if self.overlap else nullcontext()

    def sync_params(self) -> None:
        """Have the model use the optimizer's weights, after they were updated, loaded or restored."""

    def whole(self, fixed_addresses: bool = False) -> Transformer:
        """A plain model with the current weights, for the engine. The layout must not split the model.

        All ranks call it again after each update, and get the same module. CUDA graphs need `fixed_addresses`.
        """
        return self.stages[0]

    def loss_sum(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """The summed loss on one of the ranks that share these rows, and zero on the others."""
        model = self.stages[0]
        return model.loss(model(tokens), targets)

    summed_loss = loss_sum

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


class _Assembled(ParallelModel):
    def __init__(self, assembly: Any) -> None:
        super().__init__(assembly.spec, list(assembly.stages), assembly.optimizer, assembly.device, False)
        self._streams_gradients, self._assembly = True, assembly
        self.data_rank, self.is_replica = assembly.mesh.data_index, assembly.mesh.place.replica > 0
        self.pipeline = _Stepper(assembly._pipeline) if assembly._pipeline else None

    def begin_step(self, batch: Sequence[Tensor], micro_batch_size: int) -> list[MicroBatch]:
        if self.pipeline:
            rows = len(batch[0])
            count = self._assembly._pipeline.micro_batches(-(-rows // micro_batch_size))
            micro_batch_size = -(-rows // count)
            fillers = [t.new_full((count * micro_batch_size - rows, *t.shape[1:]), -(t is batch[1])) for t in batch]
            batch = [torch.cat(pair) for pair in zip(batch, fillers, strict=True)]
        micro_batches = super().begin_step(batch, micro_batch_size)
        self._assembly.zero.begin(len(micro_batches))
        return micro_batches

    def finish_step(self, results: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        self._assembly.zero.finish()
        totals = torch.zeros(2, dtype=torch.float64, device=self.device)
        for loss, count in results if self._assembly._reports else ():
            totals += torch.stack([loss.detach().double(), count.double()])
        loss, count = self._assembly.mesh.world.sum(totals).float()
        return loss, count

    def sync_params(self) -> None:
        self._assembly.zero.publish()
        self._assembly.zero.wait()

    def loss_sum(self, tokens: Tensor, targets: Tensor) -> Tensor:
        return self._assembly.summed_loss(tokens, targets)

    summed_loss = loss_sum

    def next_logits(self, ids: Sequence[int]) -> Tensor:
        return self._assembly.next_logits(ids)

    def map_logits(
        self, tokens: Tensor, positions: Tensor, function: Callable[[Tensor, slice], Result], chunk: int
    ) -> list[Result] | None:
        hidden, axis, results = self._assembly.evaluate(tokens), self._assembly.mesh.tensor, []
        if hidden is None:
            return None
        hidden = (axis.stack(hidden) if axis.size > 1 else hidden).flatten(0, -2)
        for start in range(0, len(positions), chunk):
            some = positions[start : start + chunk]
            share = F.pad(some, (0, -len(some) % axis.size)).view(axis.size, 1, -1)[axis.index]
            logits = self.stages[-1].logits(hidden[share], torch.float32)[0, : len(some)]
            results.append(function(logits, slice(start, start + chunk)))
        return None if axis.index else results


class _Stepper:
    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline

    def step(self, micro_batches: Any, inputs_fn: Any, loss_fn: Any, loss_scale: Tensor | None) -> Any:
        results = []

        def forward(stage: Transformer, index: int, residual: Tensor | None) -> Tensor:
            hidden = stage(*inputs_fn(micro_batches[index]), residual)
            if not stage.last:
                return hidden
            loss, count = loss_fn(stage, hidden, micro_batches[index])
            results.append((loss.detach(), count))
            return loss if loss_scale is None else loss * loss_scale

        self._pipeline.train(forward, len(micro_batches), *micro_batches[0][0].shape)
        return results
