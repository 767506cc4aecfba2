"""How large each layer's gradient, update and attention logits are. Nothing here changes the training.

Each function measures this rank's part of the model, in a sync. Squares add up over the ranks.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker import kernels
from stoker.model import LayerContext, layer_of
from stoker.model.layers.attention import Attention
from stoker.parallel.parallelize import ParallelModel
from stoker.training.trainer import Trainer

Array = NDArray[np.float64]

_SAMPLE = 2048  # values of each parameter


def _counted(trainer: Trainer) -> list[str]:
    """Return the parameters of which no other rank counts the same values."""
    if trainer.model.is_replica:
        return []
    return [name for name, shard in trainer.optimizer.shards.items() if not shard.replicated and all(shard.shape)]


def _by_layer(names: list[str], values: Any, layers: int) -> Array:
    """Return a sum for each layer, and a last one for the parameters outside the layers."""
    places = np.array([layers if layer is None else layer for layer in map(layer_of, names)], dtype=np.int64)
    return np.bincount(places, values, layers + 1).astype(np.float64)


def gradient_squares(trainer: Trainer) -> Array:
    """Return the last step's squared gradient norms by layer, times a factor that all ranks share."""
    names = _counted(trainer)
    squares: Any = []
    if names:
        norms = torch._foreach_norm([trainer.optimizer.grads[name] for name in names])
        squares = torch.stack(norms).cpu().double().square()
    return _by_layer(names, squares, trainer.settings.model.layers)


def _strided(weight: Tensor) -> Tensor:
    """A stride that shares a factor with the length of the rows would miss most columns."""
    stride = max(1, weight.numel() // _SAMPLE)
    while math.gcd(stride, weight.shape[-1]) != 1:
        stride += 1
    return weight.view(-1)[::stride]


class WeightSample:
    """The same few values of each layer's fp32 weights, whenever it is taken."""

    def __init__(self, trainer: Trainer) -> None:
        master = trainer.optimizer.master
        self._layers = trainer.settings.model.layers
        self._names = [name for name in _counted(trainer) if layer_of(name) is not None]
        self._views = [_strided(master[name]) for name in self._names]
        sizes = np.array([len(view) for view in self._views], dtype=np.int64)
        self._starts = sizes.cumsum() - sizes
        self._stands_for = np.array([master[name].numel() for name in self._names]) / sizes

    def take(self) -> Array:
        return torch.cat(self._views).cpu().numpy().astype(np.float64) if self._views else np.zeros(0)

    def squares(self, sample: Array) -> Array:
        """Estimate each layer's squared norm, from a sample or from the difference of two."""
        sums = np.add.reduceat(np.square(sample), self._starts) * self._stands_for
        return _by_layer(self._names, sums, self._layers)[:-1]


@dataclass(frozen=True)
class _LogitRecorder:
    """A view that also reports the largest logit among the pairs of positions that see each other."""

    view: Any  # a FullSequenceView
    length: int  # of the sequence, without the padding that may follow it
    report: Callable[[Tensor], None]

    def attend(self, qkv: Tensor, kv_heads: int, *rest: Any, **options: Any) -> Tensor:
        fused, size = qkv.shape[2:]
        q, k, _ = qkv[0, : self.length].transpose(0, 1).float().split([fused - 2 * kv_heads, kv_heads, kv_heads])
        logits = (q.unflatten(0, (kv_heads, -1)) @ k[:, None].mT).amax((0, 1))  # (queries, keys)
        position = torch.arange(self.length, device=qkv.device)
        hidden = position > position[:, None]
        if self.view.starts is not None:
            hidden |= position < self.view.starts[0, : self.length, None]
        self.report(logits.masked_fill(hidden, -math.inf).max() / math.sqrt(size))
        return self.view.attend(qkv, kv_heads, *rest, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.view, name)


@torch.no_grad()
def attention_logits(model: ParallelModel, ids: list[int]) -> Array:
    """Return each layer's largest on one short sequence, or -inf for a layer on another rank. All ranks call it."""
    largest = torch.full((model.spec.layers,), -math.inf, device=model.device)

    def watch(layer: int, _: Attention, inputs: tuple[Tensor, LayerContext]) -> tuple[Tensor, LayerContext]:
        x, context = inputs
        recorder: Any = _LogitRecorder(context.view, len(ids), partial(largest.__setitem__, layer))
        return x, replace(context, view=recorder)

    mixers = {int(name.split(".")[-2]): each for name, each in model.named_modules() if isinstance(each, Attention)}
    hooks = [mixer.register_forward_pre_hook(partial(watch, layer)) for layer, mixer in mixers.items()]
    try:
        with kernels.use("reference"):  # too few tokens to repay compiling
            model.next_logits(ids)
    finally:
        for hook in hooks:
            hook.remove()
    return largest.cpu().numpy().astype(np.float64)
