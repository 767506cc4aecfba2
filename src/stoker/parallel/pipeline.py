"""Pipelines, on PyTorch's schedules: GPipe (Huang et al. 2019), and 1F1B, plain or interleaved (Narayanan et al. 2021).

Every stage reads the batch for itself, so only the residual and its gradient travel.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining

from stoker.model import ForwardContext, Transformer
from stoker.parallel.dims import ParallelDims

MicroBatch = tuple[Tensor, ...]  # tokens, targets, and any other tensors with a row for each sequence


class _StageModule(nn.Module):
    """What the schedule runs. It hides FSDP, whose gradients the schedule would keep whole until the step ends."""

    def __init__(self, forward: Callable[[int, Tensor | None], Tensor]) -> None:
        super().__init__()
        self._forward = forward

    def forward(self, residual: Tensor | None = None, *, index: Tensor) -> Tensor:
        return self._forward(int(index), residual)


class Pipeline:
    """Runs this rank's stages. All ranks call each method together."""

    def __init__(
        self,
        stages: Sequence[Transformer],
        dims: ParallelDims,
        device: torch.device,
        dtype: torch.dtype,
        before_backward: Callable[[Transformer], None],
    ) -> None:
        self._settings, self._pp = dims.settings, dims.pp
        self._device, self._dtype, self._width = device, dtype, stages[0].spec.width
        self._before_backward = before_backward
        indices = range(dims.coords.pp, self._settings.num_stages, self._pp.size())
        self._stages = dict(zip(indices, stages, strict=True))  # by their places in the whole pipeline
        self._shape: tuple[int, ...] = ()  # the (micro-batches, rows, length) that the schedule was made for
        self._schedule: Any = None
        self._forward: Callable[[Transformer, int, Tensor | None], Tensor]  # of the current step

    def pad(self, batch: Sequence[Tensor], micro_batch_size: int) -> tuple[list[Tensor], int]:
        """Add rows without labels, since a schedule takes only some counts of micro-batches, all of one shape.

        Returns the batch and the size of its micro-batches.
        """
        rows, ranks = len(batch[0]), self._pp.size()
        count = -(-rows // micro_batch_size)
        if self._settings.schedule == "interleaved":
            count += -count % ranks
        count = max(count, ranks)
        micro_batch_size = -(-rows // count)
        padded = []
        for position, tensor in enumerate(batch):
            is_targets = position == 1
            padding = tensor.new_full((count * micro_batch_size - rows, *tensor.shape[1:]), -1 if is_targets else 0)
            padded.append(torch.cat([tensor, padding]))
        return padded, micro_batch_size

    def step(
        self,
        micro_batches: Sequence[MicroBatch],
        inputs_fn: Callable[[Any], tuple[Tensor, ForwardContext]],
        loss_fn: Callable[[Transformer, Tensor, Any], tuple[Tensor, Tensor]],
        loss_scale: Tensor | None = None,
    ) -> list[tuple[Tensor, Tensor]]:
        """The forward and backward passes of a step. On the last stage, it returns each micro-batch's (loss, count)."""
        results = []

        def forward(stage: Transformer, index: int, residual: Tensor | None) -> Tensor:
            tokens, context = inputs_fn(micro_batches[index])
            output = stage(tokens, context, residual)
            if stage.last:
                loss, count = loss_fn(stage, output, micro_batches[index])
                results.append((loss.detach(), count))
                output = loss if loss_scale is None else loss * loss_scale
            output = output.contiguous()
            if output.requires_grad:
                output.register_hook(lambda _: self._before_backward(stage))
            return output

        self._forward = forward
        shape = (len(micro_batches), *micro_batches[0][0].shape)
        if shape != self._shape:
            self._schedule = None  # its buffers are for the old shape
            self._schedule, self._shape = self._make_schedule(*shape), shape
        # The schedule cuts every tensor that it is given into micro-batches, so it is given only their indices.
        indices = torch.arange(len(micro_batches))
        try:
            self._schedule.step(index=indices, target=indices, return_outputs=False)
        except RuntimeError as wrapped:  # the schedule hides a stage's error, such as running out of memory
            raise (wrapped.__cause__ or wrapped) from None
        return results

    def _run_stage(self, stage: Transformer, index: int, residual: Tensor | None) -> Tensor:
        return self._forward(stage, index, residual)

    def _make_schedule(self, count: int, rows: int, length: int) -> Any:
        # With examples of its inputs and outputs, a stage does not have to run to find their shapes.
        residual = self._empty_residual(rows, length).requires_grad_()
        loss = torch.zeros((), device=self._device, requires_grad=True)
        stages: list[Any] = [
            pipelining.PipelineStage(
                _StageModule(partial(self._run_stage, stage)),
                index,
                self._settings.num_stages,
                self._device,
                input_args=(residual,) if index > 0 else (),
                output_args=(loss if stage.last else residual,),
                group=self._pp.get_group(),
            )
            for index, stage in self._stages.items()
        ]
        options: dict[str, Any] = {"loss_fn": lambda loss, _: loss, "scale_grads": False}
        if self._settings.schedule == "interleaved":
            return pipelining.ScheduleInterleaved1F1B(stages, count, **options)
        if self._settings.schedule == "gpipe":
            return pipelining.ScheduleGPipe(stages[0], count, **options)
        return pipelining.Schedule1F1B(stages[0], count, **options)

    def _empty_residual(self, rows: int, length: int) -> Tensor:
        shape = (rows, length // self._settings.tensor, self._width)
        return torch.empty(shape, device=self._device, dtype=self._dtype)

    def evaluate(self, tokens: Tensor) -> Tensor | None:
        """One batch of any shape through the stages in turn. Only the last stage has the hidden states."""
        rank, ranks = self._pp.get_local_rank(), self._pp.size()
        for index, stage in self._stages.items():
            residual = None
            if index > 0:
                residual = self._empty_residual(*tokens.shape)
                self._exchange((rank - 1) % ranks, receive=residual)
            output = stage(tokens, None, residual)
            if stage.last:
                return output
            self._exchange((rank + 1) % ranks, send=output.contiguous())
        return None

    def sum_over_ends(self, tensor: Tensor) -> Tensor:
        """The sum of the first rank's tensor and the last rank's. Only those two call it."""
        theirs = torch.empty_like(tensor)
        self._exchange(self._pp.size() - 1 - self._pp.get_local_rank(), send=tensor, receive=theirs)
        return theirs.add_(tensor)

    def _exchange(self, peer: int, send: Tensor | None = None, receive: Tensor | None = None) -> None:
        """As a batch, like the schedules' messages, so that NCCL uses the same communicator."""
        group = self._pp.get_group()
        operations = []
        if send is not None:
            operations.append(dist.P2POp(dist.isend, send, group=group, group_peer=peer))
        if receive is not None:
            operations.append(dist.P2POp(dist.irecv, receive, group=group, group_peer=peer))
        for work in dist.batch_isend_irecv(operations):
            work.wait()
