"""Tensor parallelism (Shoeybi et al. 2019) with sequence parallelism (Korthikanti et al. 2022).

Each rank has some of the heads, of the feed-forward's units and of the vocabulary, so it is a narrower model that
runs the same kernels. Between sublayers it has some of the residual's rows: a sublayer all-gathers them, and its
partial outputs are reduce-scattered. The rows are a run of the flattened batch, so no collective transposes.

The length of the inputs must be a multiple of the number of ranks.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from stoker.kernels.split_loss import split_cross_entropy
from stoker.model import ModelSpec, Transformer, parameter_table
from stoker.parallel.dims import split_evenly

# PyTorch 2.13 renames these.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def narrow_spec(spec: ModelSpec, tp: DeviceMesh) -> ModelSpec:
    """The spec of the narrower model that this rank runs."""
    return spec.tp_shard(tp.size(), len(_vocab_shards(spec, tp)[tp.get_local_rank()]))


def apply_tp(stage: Transformer, spec: ModelSpec, tp: DeviceMesh) -> None:
    """Add the collectives to a stage on the meta device, which was built from `narrow_spec(spec, tp)`."""
    rank, vocab_shards = tp.get_local_rank(), _vocab_shards(spec, tp)

    for block in stage.blocks:
        for sublayer in (block.mixer, block.feed_forward):
            if isinstance(sublayer, nn.Module):
                sublayer.register_forward_pre_hook(lambda _, args: (all_gather_rows(args[0], tp), *args[1:]))
                sublayer.register_forward_hook(lambda _, args, output: reduce_scatter_rows(output, tp))
    for module in stage.modules():
        if hasattr(module, "set_tp_rank"):  # its dropout masks depend on which rows or heads it has
            module.set_tp_rank(rank, tp.size())  # type: ignore[operator]

    if rank > 0:  # what is added to a sum over the ranks is added once, by the first
        stage.positions = stage.embedding_ngrams = None
        table = parameter_table(spec)
        for name, _ in list(stage.named_parameters()):
            if table[name].split == "first":
                module_name, _, attribute = name.rpartition(".")
                stage.get_submodule(module_name).register_parameter(attribute, None)

    stage.embed = partial(_vocab_parallel_embed, stage, vocab_shards[rank], tp)  # type: ignore[method-assign]
    stage.head_ops = VocabParallelHead(stage.head_ops, vocab_shards, tp)  # type: ignore[assignment]
    for token_rows in (stage.embedding_rows, stage.head_rows):
        if token_rows is not None:
            token_rows.first_token = vocab_shards[rank].start


def _vocab_shards(spec: ModelSpec, tp: DeviceMesh) -> list[range]:
    return [split_evenly(spec.vocab_size, rank, tp.size()) for rank in range(tp.size())]


def _vocab_parallel_embed(
    stage: Transformer, vocab: range, tp: DeviceMesh, tokens: Tensor, positions: Tensor, ngrams: Tensor | None
) -> Tensor:
    """Each rank embeds the tokens that are in its part of the vocabulary, and gives zeros for the others."""
    local_ids = (tokens - vocab.start).clamp(0, len(vocab) - 1)
    is_local = local_ids + vocab.start == tokens
    x = stage.look_up(local_ids) * is_local[..., None]
    if stage.positions is not None:
        x = x + stage.positions(positions)
    return reduce_scatter_rows(x if ngrams is None else x + ngrams, tp)


class VocabParallelHead(nn.Module):
    """Takes the place of `head_ops`. It is given this rank's rows of the hidden states and its part of the weight."""

    def __init__(self, head: Any, vocab_shards: list[range], tp: DeviceMesh) -> None:
        super().__init__()
        self.local_head, self.cap = head, head.cap
        self._vocab_shards, self._tp = vocab_shards, tp
        self._largest_shard = max(len(shard) for shard in vocab_shards)

    def loss(self, hidden: Tensor, weight: Tensor, targets: Tensor, z_loss: float) -> Tensor:
        """The loss of all rows over the whole vocabulary, which is the same on every rank."""
        return split_cross_entropy(
            all_gather_rows(hidden, self._tp),
            weight,
            targets,
            self._vocab_shards[self._tp.get_local_rank()].start,
            self._largest_shard,
            partial(_stack_ranks, tp=self._tp),
            cap=self.cap,
            z_loss=z_loss,
        )

    def logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        """The logits of all rows over the whole vocabulary. They have no gradient."""
        local = self.local_head.logits(all_gather_rows(hidden, self._tp), weight).detach()
        padded = _stack_ranks(F.pad(local, (0, self._largest_shard - len(weight))), self._tp)
        pieces = [logits[..., : len(shard)] for logits, shard in zip(padded, self._vocab_shards, strict=True)]
        return torch.cat(pieces, -1)


def all_gather_rows(x: Tensor, tp: DeviceMesh) -> Tensor:
    """From (batch, length / ranks, width) to (batch, length, width)."""
    return _AllGatherRows.apply(x, tp)


def reduce_scatter_rows(x: Tensor, tp: DeviceMesh) -> Tensor:
    """From each rank's (batch, length, width) to this rank's rows of their sum, (batch, length / ranks, width)."""
    return _ReduceScatterRows.apply(x, tp)


def _stack_ranks(tensor: Tensor, tp: DeviceMesh) -> Tensor:
    """Every rank's tensor, along a new first dimension."""
    stacked = tensor.new_empty(tp.size(), *tensor.shape)
    _all_gather(stacked.view(-1), tensor.reshape(-1), tp.get_group())
    return stacked


class _AllGatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tp: DeviceMesh) -> Tensor:
        ctx.tp = tp
        return _stack_ranks(x, tp).view(len(x), -1, x.shape[2]).detach()  # autograd takes no view from a Function

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return reduce_scatter_rows(grad, ctx.tp), None


class _ReduceScatterRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tp: DeviceMesh) -> Tensor:
        ctx.tp = tp
        rows = x.new_empty(len(x), x.shape[1] // tp.size(), x.shape[2])
        _reduce_scatter(rows.view(-1), x.reshape(-1), group=tp.get_group())
        return rows

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return all_gather_rows(grad, ctx.tp), None
