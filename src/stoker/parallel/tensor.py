"""Tensor parallelism (Shoeybi et al. 2019) with sequence parallelism (Korthikanti et al. 2022).

Each rank has some of the heads, of the feed-forward's units and of the vocabulary, so it is a narrower model that
runs the same kernels. Between sublayers it has some of the stream's rows: a sublayer gathers them all, and its
partial outputs are summed and scattered. The rows are a run of the flattened batch, so no collective transposes.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import Function

from stoker.kernels.dropout import salt_from_head
from stoker.kernels.split_loss import split_cross_entropy
from stoker.model import ModelSpec, Transformer
from stoker.model.layers import Add, Attention, FeedForward
from stoker.parallel.mesh import Axis, evenly, reduce_scatter


def _gather(x: Tensor, axis: Axis) -> Tensor:
    return axis.stack(x).view(len(x), -1, x.shape[2])


def _scatter(x: Tensor, axis: Axis) -> Tensor:
    mine = x.new_empty(len(x), x.shape[1] // axis.size, x.shape[2])
    reduce_scatter(mine.view(-1), x.reshape(-1), group=axis.group)
    return mine


class _Collective(Function):
    """Gathering and scattering are each other's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis, gathers: bool) -> Tensor:
        ctx.axis, ctx.gathers = axis, gathers
        return (_gather if gathers else _scatter)(x, axis).detach()  # autograd takes no view from a Function

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return (_scatter if ctx.gathers else _gather)(upstream, ctx.axis), None, None


class SplitTransformer(Transformer):
    """The length of its inputs must be a multiple of the number of ranks."""

    def __init__(self, spec: ModelSpec, layers: range, axis: Axis) -> None:
        self._axis = axis
        self._vocabularies = [evenly(spec.vocab_size, index, axis.size) for index in range(axis.size)]
        self._vocabulary, self._largest = self._vocabularies[axis.index], max(map(len, self._vocabularies))
        sizes = {key: getattr(spec, key) // axis.size for key in ("heads", "kv_heads", "hidden")}
        super().__init__(spec.model_copy(update=sizes | {"vocab_size": len(self._vocabulary)}), layers)
        if axis.index:
            self.positions = None
        for rows in filter(None, (self.embedding_rows, self.head_rows)):
            rows.first_token = self._vocabulary.start
        for module in self.modules():
            if isinstance(module, Add):
                module.own_rows = lambda keys: keys.reshape(axis.size, len(keys), -1)[axis.index]
            elif isinstance(module, Attention):
                module.site = salt_from_head(module.site, axis.index * self.spec.heads)
                self._split(module, module.out)
            elif isinstance(module, FeedForward):
                self._split(module, module.down)

    def _split(self, sublayer: nn.Module, output: nn.Linear) -> None:
        sublayer.register_forward_pre_hook(lambda _, inputs: (self._all_rows(inputs[0]), *inputs[1:]))
        sublayer.register_forward_hook(lambda _, inputs, partial: self._own_rows(partial))
        if self._axis.index:
            output.register_parameter("bias", None)

    def _all_rows(self, x: Tensor) -> Tensor:
        return _Collective.apply(x, self._axis, True)

    def _own_rows(self, partial: Tensor) -> Tensor:
        return _Collective.apply(partial, self._axis, False)

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        local = (tokens - self._vocabulary.start).clamp(0, len(self._vocabulary) - 1)
        x = self.look_up(local) * (local + self._vocabulary.start == tokens)[..., None]
        return self._own_rows(x if self.positions is None else x + self.positions(positions))

    def loss(self, hidden: Tensor, targets: Tensor, z_loss: float = 0.0) -> Tensor:
        hidden, head = self.head_operands(hidden)
        part = (self._vocabulary.start, self._largest, self._axis.stack)
        return split_cross_entropy(self._all_rows(hidden), head, targets, *part, cap=self.spec.logit_cap, z_loss=z_loss)

    def logits(self, hidden: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """They have no gradient."""
        mine = super().logits(self._all_rows(hidden), dtype)
        stacked = self._axis.stack(F.pad(mine.detach(), (0, self._largest - len(self._vocabulary))))
        return torch.cat([each[..., : len(ids)] for each, ids in zip(stacked, self._vocabularies, strict=True)], -1)
