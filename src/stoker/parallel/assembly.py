"""One rank's share of the model and the optimizer, put together in the one order that works."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from stoker.model import ModelSpec, Transformer
from stoker.model.recompute import Recompute, recompute
from stoker.optim import OptimizerSettings
from stoker.parallel.experts import divide_experts
from stoker.parallel.mesh import Mesh
from stoker.parallel.optimizer import ShardedOptimizer
from stoker.parallel.pipeline import Pipeline
from stoker.parallel.tensor import SplitTransformer
from stoker.parallel.zero import FullySharded, Partitioned, Replicated

# Given a model and a micro-batch, returns the model's result, which on the last stage is a loss sum, and its labels.
Loss = Callable[..., tuple[Tensor, Tensor]]


class Assembly(nn.Module):
    """No rank holds the whole model at any time. All ranks call each method together."""

    last_stage: Transformer

    def __init__(
        self,
        spec: ModelSpec,
        optimizer: OptimizerSettings,
        mesh: Mesh,
        device: torch.device,
        dtype: torch.dtype,
        fp8: bool,
        recomputed: Recompute,
        frozen: Mapping[str, Tensor] | None = None,
    ) -> None:
        """`frozen` has this rank's `frozen_parts`."""
        super().__init__()
        self.spec, self.mesh, self.device, settings = spec, mesh, device, mesh.settings
        with torch.device("meta"):
            stages = [
                SplitTransformer(spec, layers, mesh.tensor) if settings.tensor > 1 else Transformer(spec, layers)
                for layers in settings.layers(spec, mesh.pipeline.index)
            ]
        for stage in stages if settings.divides_experts else ():
            divide_experts(stage, mesh.shard)
        self.stages = nn.ModuleList(recompute(stage.to(dtype), recomputed) for stage in stages)
        self.optimizer = ShardedOptimizer(spec, optimizer, mesh, device, dtype, fp8)
        zero = (Replicated, Partitioned, Partitioned, FullySharded)[settings.stage]
        self.zero = zero(spec, stages, self.optimizer, mesh, device, frozen or {})
        self._pipeline = Pipeline(stages, mesh, device, dtype) if settings.pipeline > 1 else None
        self.__dict__["last_stage"] = stages[-1]
        self._reports = stages[-1].last and not mesh.tensor.index

    def backpropagate(
        self, loss_of: Loss, batch: Sequence[Tensor], micro_batch_size: int, upstream: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Give the optimizer the gradient of this rank's rows and all others'. Returns the loss sum and the labels.

        `batch` is tokens, targets, and any other tensors with a row for each sequence.
        """
        rows, length = batch[0].shape
        count = -(-rows // micro_batch_size)
        if self._pipeline:  # its micro-batches have one shape, so rows without labels fill the last ones
            count = self._pipeline.micro_batches(count)
            micro_batch_size = -(-rows // count)
            fillers = [t.new_full((count * micro_batch_size - rows, *t.shape[1:]), -(t is batch[1])) for t in batch]
            batch = [torch.cat(pair) for pair in zip(batch, fillers, strict=True)]
        parts = list(zip(*(tensor.split(micro_batch_size) for tensor in batch), strict=True))
        totals = torch.zeros(2, dtype=torch.float64, device=self.device)

        def forward(model: Any, number: int, residual: Tensor | None = None) -> Tensor:
            result, labels = loss_of(model, parts[number], residual=residual)
            if result.dim():
                return result
            if self._reports:
                totals.add_(torch.stack([result.detach().double(), labels.double()]))
            return result if upstream is None else result * upstream

        self.zero.begin(count)
        if self._pipeline:
            self._pipeline.train(forward, count, micro_batch_size, length)
        else:
            for number in range(count):
                forward(self.stages[0], number).backward()
        self.zero.finish()
        loss, labels = self.mesh.world.sum(totals).float()
        return loss, labels

    def summed_loss(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """For scoring: the loss sum on one of the ranks that share these rows, and zero on the others."""
        extra = -tokens.shape[1] % self.mesh.tensor.size
        hidden = self.evaluate(F.pad(tokens, (0, extra)))
        loss = None if hidden is None else self.last_stage.loss(hidden, F.pad(targets, (0, extra), value=-1))
        return loss if loss is not None and self._reports else torch.zeros((), device=self.device)

    def next_logits(self, ids: Sequence[int]) -> Tensor:
        """For a sample: the same bits on every rank, so that all write the same text."""
        tokens = torch.tensor([[*ids, *[0] * (-len(ids) % self.mesh.tensor.size)]], device=self.device)
        hidden = self.evaluate(tokens)
        shared = torch.zeros(self.spec.vocab_size, device=self.device)
        if hidden is not None and self.mesh.tensor.size == 1:
            shared.copy_(self.last_stage.logits(hidden[:, -1:])[0, 0])
        elif hidden is not None:
            shared.copy_(self.last_stage.logits(hidden)[0, len(ids) - 1])
        dist.broadcast(shared, self.mesh.world.ranks[-1], self.mesh.world.group)
        return shared

    def evaluate(self, tokens: Tensor) -> Tensor | None:
        """One batch through this rank's stages. Only the last stage has a result: the hidden states."""
        return (self._pipeline.evaluate if self._pipeline else self.stages[0])(tokens)
