"""One optimizer step: run eagerly, replayed as a CUDA graph, or shared among ranks."""

import gc
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from stoker import hardware
from stoker.kernels.overlap import overlapping
from stoker.model import Transformer
from stoker.model.view import RouterStats
from stoker.optim import Optimizer
from stoker.parallel.assembly import Assembly
from stoker.training.objective import Batch, Objective, label_weights


class Step:
    """Forward, backward, clipping and update. Nothing in it waits for the device."""

    def __init__(
        self, model: Transformer | Assembly, optimizer: Optimizer, objective: Objective, micro_batch_size: int
    ) -> None:
        self._model, self._optimizer, self._objective = model, optimizer, objective
        self._micro_batch_size, self._device = micro_batch_size, model.device
        self._parameters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        # The tokens that chose each expert on this rank, until someone clears it.
        self.loads = torch.zeros(model.spec.layers, model.spec.experts.count, dtype=torch.int64, device=model.device)

    def __call__(self, batch: Batch, rate: float, number: int, limit: float = math.inf) -> Tensor:
        """Take update `number` on a batch from the CPU, unless its gradient's norm reaches `limit`.

        Returns [mean loss, gradient norm] on the device.
        """
        inputs = self._inputs(batch, rate, number, limit)
        return self._compute(*(tensor.to(self._device, non_blocking=tensor.is_pinned()) for tensor in inputs))

    def _inputs(self, batch: Batch, *numbers: float) -> list[Tensor]:
        inputs = [*(torch.tensor(number, dtype=torch.float32) for number in numbers), *batch]
        return [tensor.contiguous().pin_memory() for tensor in inputs] if self._device.type == "cuda" else inputs

    def _overlapping(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _compute(self, rate: Tensor, number: Tensor, limit: Tensor, *batch: Tensor) -> Tensor:
        # In fp16 the backward pass starts from the loss scale over the step's size, and `update` undoes that.
        loss_scale = self._optimizer.loss_scale
        upstream = loss_scale.scale / batch[0].numel() if loss_scale else None
        loss, labels = self._backpropagate(batch, upstream)
        tokens = labels.clamp(min=1).float()
        with self._overlapping():
            norm = self._optimizer.update(rate, number, tokens if upstream is None else tokens * upstream, limit)
        return torch.stack([loss / tokens, norm])

    def _backpropagate(self, batch: Sequence[Tensor], upstream: Tensor | None) -> tuple[Tensor, Tensor]:
        assert isinstance(self._model, Transformer)
        losses, counts = list[Tensor](), list[Tensor]()
        for part in zip(*(tensor.split(self._micro_batch_size) for tensor in batch), strict=True):
            loss, count = self._loss(self._model, part, upstream)
            self._backward(loss, upstream, first=not losses)
            losses.append(loss.detach())
            counts.append(count)
        return torch.stack(losses).sum(), torch.stack(counts).sum()

    def _loss(
        self, model: Transformer, part: Sequence[Tensor], upstream: Tensor | None, residual: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """On a pipeline's earlier stages, the residual stream takes the place of the loss."""
        batch = Batch(*part)
        tokens, context = self._objective.inputs(batch)
        if self.loads.numel():
            weights = label_weights(self._objective, batch)
            stats = RouterStats(weights if upstream is None else weights * upstream, self.loads)
            context = replace(context, router_stats=stats)
        hidden = model(tokens, context, residual)
        return self._objective.loss(model, hidden, batch) if model.last else (hidden, hidden)

    def _backward(self, loss: Tensor, upstream: Tensor | None, first: bool) -> None:
        with self._overlapping():
            grads = torch.autograd.grad(loss, list(self._parameters.values()), upstream)
        self._optimizer.accumulate(dict(zip(self._parameters, grads, strict=True)), first)


class OffloadedStep(Step):
    """Each gradient leaves for the host as soon as it exists, so the device never holds them all."""

    def _backward(self, loss: Tensor, upstream: Tensor | None, first: bool) -> None:
        def send(name: str, weight: Tensor) -> None:
            grad, weight.grad = weight.grad, None
            assert grad is not None
            self._optimizer.accumulate({name: grad}, first)

        hooks = [w.register_post_accumulate_grad_hook(partial(send, name)) for name, w in self._parameters.items()]
        try:
            self._model.zero_grad()  # of a pass that ran out of memory
            loss.backward(upstream)
        finally:
            for hook in hooks:
                hook.remove()


class SharedStep(Step):
    """The batch is this rank's rows. The result is that of all ranks' rows."""

    _model: Assembly

    def _backpropagate(self, batch: Sequence[Tensor], upstream: Tensor | None) -> tuple[Tensor, Tensor]:
        loss_of = partial(self._loss, upstream=upstream)
        return self._model.backpropagate(loss_of, batch, self._micro_batch_size, upstream)

    def _compute(self, *inputs: Tensor) -> Tensor:
        result = super()._compute(*inputs)
        self._model.zero.publish()
        return result


class GraphedStep(Step):
    """The first call runs eagerly, which compiles the kernels, and records the whole step as a graph.

    Each later call copies its inputs into fixed buffers and replays it: one launch for the step. The
    result is overwritten by the next call. A batch of another size starts this again.
    """

    _graph: torch.cuda.CUDAGraph | None = None
    _result: Tensor

    def __call__(self, batch: Batch, rate: float, number: int, limit: float = math.inf) -> Tensor:
        inputs = self._inputs(batch, rate, number, limit)
        if self._graph is None or len(batch.tokens) != len(self._buffers[-1]):
            return self._record(inputs)
        for buffer, tensor in zip(self._buffers, inputs, strict=True):
            buffer.copy_(tensor, non_blocking=True)
        self._graph.replay()
        return self._result

    def _overlapping(self) -> AbstractContextManager[None]:
        """A wide model's kernels are too long to gain from sharing the GPU, and sharing holds more memory."""
        return overlapping(self._device) if self._model.spec.width <= 1024 else nullcontext()

    def _record(self, inputs: list[Tensor]) -> Tensor:
        if self._graph is not None:
            torch.cuda.synchronize()
            del self._graph, self._result
            gc.collect()
            torch.cuda.empty_cache()
        self._buffers = [tensor.to(self._device) for tensor in inputs]
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # libraries make their workspaces for each stream, so warm up on this one
            first = self._compute(*self._buffers)
        graph = torch.cuda.CUDAGraph()
        with hardware.no_collection(), torch.cuda.graph(graph, stream=side):
            self._result = self._compute(*self._buffers)
        self._graph = graph
        return first
