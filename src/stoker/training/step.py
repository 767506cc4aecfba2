"""One optimizer step, run eagerly or replayed as a CUDA graph."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from stoker.kernels.overlap import overlapping
from stoker.model import Transformer
from stoker.optim import Optimizer
from stoker.training.objective import Batch, Objective


class Step:
    """Forward, backward, clipping and update. Nothing in it waits for the device."""

    def __init__(self, model: Transformer, optimizer: Optimizer, objective: Objective, micro_batch_size: int) -> None:
        self._model, self._optimizer, self._objective = model, optimizer, objective
        self._micro_batch_size = micro_batch_size
        self._parameters = dict(model.named_parameters())
        self._device = model.embedding.weight.device

    def __call__(self, batch: Batch, rate: float, number: int) -> Tensor:
        """Take update `number` on a batch from the CPU. Returns [mean loss, gradient norm] on the device."""
        return self._compute(*(tensor.to(self._device) for tensor in self._inputs(batch, rate, number)))

    @staticmethod
    def _inputs(batch: Batch, rate: float, number: int) -> list[Tensor]:
        return [torch.tensor(rate, dtype=torch.float32), torch.tensor(number, dtype=torch.float32), *batch]

    def _overlapping(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _compute(self, rate: Tensor, number: Tensor, *batch: Tensor) -> Tensor:
        losses, counts = list[Tensor](), list[Tensor]()
        # In fp16 the backward pass starts from the loss scale over the step's size, and `update` undoes that.
        loss_scale = self._optimizer.loss_scale
        upstream = loss_scale.scale / batch[0].numel() if loss_scale else None
        for part in zip(*(tensor.split(self._micro_batch_size) for tensor in batch), strict=True):
            loss, count = self._objective(self._model, Batch(*part))
            with self._overlapping():
                grads = torch.autograd.grad(loss, list(self._parameters.values()), upstream)
            self._optimizer.accumulate(dict(zip(self._parameters, grads, strict=True)), first=not losses)
            del grads  # free them before the next forward pass
            losses.append(loss.detach())
            counts.append(count)
        tokens = torch.stack(counts).sum().clamp(min=1).float()
        with self._overlapping():
            norm = self._optimizer.update(rate, number, tokens if upstream is None else tokens * upstream)
        return torch.stack([torch.stack(losses).sum() / tokens, norm])


class GraphedStep(Step):
    """The first call runs eagerly, which compiles the kernels, and records the whole step as a graph.

    Each later call copies its inputs into fixed buffers and replays it: one launch for the step. The
    result is overwritten by the next call.
    """

    _graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, batch: Batch, rate: float, number: int) -> Tensor:
        inputs = self._inputs(batch, rate, number)
        if self._graph is None:
            return self._record(inputs)
        for buffer, tensor in zip(self._buffers, inputs, strict=True):
            buffer.copy_(tensor.contiguous().pin_memory(), non_blocking=True)
        self._graph.replay()
        return self._result

    def _overlapping(self) -> AbstractContextManager[None]:
        """A wide model's kernels are too long to gain from sharing the GPU, and sharing holds more memory."""
        return overlapping(self._device) if self._model.spec.width <= 1024 else nullcontext()

    def _record(self, inputs: list[Tensor]) -> Tensor:
        self._buffers = [tensor.contiguous().to(self._device) for tensor in inputs]
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # libraries make their workspaces for each stream, so warm up on this one
            first = self._compute(*self._buffers)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=side):
            self._result = self._compute(*self._buffers)
        return first
