"""Pipelines, on PyTorch's schedules: GPipe (Huang et al. 2019), and 1F1B, plain or interleaved (Narayanan et al. 2021).

Every stage reads the batch for itself, so only the stream and its gradient travel.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stoker.model import Transformer
from stoker.parallel.mesh import Mesh

# Given a model and a micro-batch's number, returns what the model returns. The last stage's is a loss.
Forward = Callable[[Transformer, int, Tensor | None], Tensor]


class _Stage(nn.Module):
    """It also hides FSDP from the schedule, which would keep whole gradients until the step ends."""

    def __init__(self, model: Transformer, run: Forward) -> None:
        super().__init__()
        self.model, self._run = model, run

    def forward(self, *stream: Tensor, number: Tensor) -> Tensor:
        return self._run(self.model, int(number), stream[0] if stream else None).contiguous()


class Pipeline:
    def __init__(self, stages: Sequence[Transformer], mesh: Mesh, device: torch.device, dtype: torch.dtype) -> None:
        self._stages, self._settings, self._axis = stages, mesh.settings, mesh.pipeline
        self._device, self._dtype = device, dtype
        self._numbers = range(self._axis.index, self._settings.stages, self._axis.size)
        self._schedules: dict[tuple[int, ...], Any] = {}

    def micro_batches(self, least: int) -> int:
        """A count that the schedule takes."""
        size = self._axis.size
        return least + -least % size if self._settings.schedule == "interleaved" else max(least, size)

    def _stream(self, rows: int, length: int) -> Tensor:
        shape = (rows, length // self._settings.tensor, self._stages[0].spec.width)
        return torch.empty(shape, device=self._device, dtype=self._dtype)

    def train(self, forward: Forward, count: int, rows: int, length: int) -> None:
        """The forward and backward passes of `count` micro-batches of one shape."""
        if (count, rows, length) not in self._schedules:
            self._schedules.clear()  # its buffers are for the old shape
            self._schedules[count, rows, length] = self._schedule(count, rows, length)
        self._forward, numbers = forward, torch.arange(count)
        try:
            self._schedules[count, rows, length].step(number=numbers, target=numbers, return_outputs=False)
        except RuntimeError as wrapped:  # the schedule hides a stage's error, such as running out of memory
            raise (wrapped.__cause__ or wrapped) from None

    def _schedule(self, count: int, rows: int, length: int) -> Any:
        from torch.distributed import pipelining

        stages, stream = [], self._stream(rows, length).requires_grad_()
        loss = torch.zeros((), device=self._device, requires_grad=True)
        for number, model in zip(self._numbers, self._stages, strict=True):
            module = _Stage(model, lambda *arguments: self._forward(*arguments))
            shapes = ((stream,) if number else (), (loss if model.last else stream,))  # so nothing runs to find them
            place = (number, self._settings.stages, self._device)
            stages.append(pipelining.PipelineStage(module, *place, *shapes, group=self._axis.group))
        options: dict[str, Any] = {"loss_fn": lambda loss, _: loss, "scale_grads": False}
        if self._settings.schedule == "interleaved":
            return pipelining.ScheduleInterleaved1F1B([*stages], count, **options)
        kind = pipelining.ScheduleGPipe if self._settings.schedule == "gpipe" else pipelining.Schedule1F1B
        return kind(stages[0], count, **options)

    def evaluate(self, tokens: Tensor) -> Tensor | None:
        """One batch of any shape through the stages in turn. Only the last rank has a result."""
        ranks, index, group = self._axis.ranks, self._axis.index, self._axis.group
        for number, model in zip(self._numbers, self._stages, strict=True):
            stream = self._stream(*tokens.shape) if number else None
            if stream is not None:
                dist.recv(stream, ranks[index - 1], group)
            result = model(tokens, None, stream)
            if model.last:
                return result
            dist.send(result.contiguous(), ranks[(index + 1) % len(ranks)], group)
        return None
