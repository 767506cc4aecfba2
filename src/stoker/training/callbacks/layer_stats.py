"""How large each layer's gradient, update and attention logits are. Nothing here changes the training.

Each function measures this rank's part of the model, in a pause. Squares add up over the ranks.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker import kernels
from stoker.model import Transformer, layer_of
from stoker.model.layers import Attention
from stoker.model.view import FullSequenceView
from stoker.parallel.assembly import Assembly
from stoker.training.trainer import Trainer

Array = NDArray[np.float64]

_SAMPLE = 2048  # values of each parameter


def _counted(trainer: Trainer) -> list[str]:
    """The parameters of which no other rank counts the same values."""
    if isinstance(trainer.model, Assembly) and trainer.model.mesh.place.replica:
        return []
    return [name for name, part in trainer.optimizer.parts.items() if not part.twin and all(part.shape)]


def _by_layer(names: list[str], values: Any, layers: int) -> Array:
    """A sum for each layer, and a last one for the parameters outside the layers."""
    places = np.array([layers if (layer := layer_of(name)) is None else layer for name in names], dtype=np.int64)
    return np.bincount(places, values, layers + 1).astype(np.float64)


def gradient_squares(trainer: Trainer) -> Array:
    """Of the last step, times a factor that all ranks share."""
    names = _counted(trainer)
    norms = torch.stack(torch._foreach_norm([trainer.optimizer.grads[name] for name in names])) if names else None
    return _by_layer(names, [] if norms is None else norms.cpu().double().square(), trainer.settings.model.layers)


def _strided(weight: Tensor) -> Tensor:
    """A stride that shares a factor with the length of the rows would miss most columns."""
    strides = count(max(1, weight.numel() // _SAMPLE))
    return weight.view(-1)[:: next(stride for stride in strides if math.gcd(stride, weight.shape[-1]) == 1)]


class WeightSample:
    """The same few values of each layer's fp32 weights, whenever it is taken."""

    def __init__(self, trainer: Trainer) -> None:
        master, self._layers = trainer.optimizer.master, trainer.settings.model.layers
        self._names = [name for name in _counted(trainer) if layer_of(name) is not None]
        self._views = [_strided(master[name]) for name in self._names]
        sizes = np.array([len(view) for view in self._views], dtype=np.int64)
        self._starts = sizes.cumsum() - sizes
        self._stands_for = np.array([master[name].numel() for name in self._names]) / sizes

    def take(self) -> Array:
        return torch.cat(self._views).cpu().numpy().astype(np.float64) if self._views else np.zeros(0)

    def squares(self, sample: Array) -> Array:
        """An estimate of each layer's squared norm, from a sample or from the difference of two."""
        sums = np.add.reduceat(np.square(sample), self._starts) * self._stands_for
        return _by_layer(self._names, sums, self._layers)[:-1]


@dataclass(frozen=True)
class _Watched:
    """A view that also reports the largest logit among the pairs of positions that see each other."""

    view: FullSequenceView
    report: Callable[[Tensor], None]

    def attend(self, qkv: Tensor, kv_heads: int, *rest: Any) -> Tensor:
        _, length, fused, size = qkv.shape
        q, k, _ = qkv[0].transpose(0, 1).float().split([fused - 2 * kv_heads, kv_heads, kv_heads])
        logits = (q.unflatten(0, (kv_heads, -1)) @ k[:, None].mT).amax((0, 1))  # (queries, keys)
        position = torch.arange(length, device=qkv.device)
        hidden = position > position[:, None]
        if self.view.starts is not None:
            hidden |= position < self.view.starts[0, :, None]
        self.report(logits.masked_fill(hidden, -math.inf).max() / math.sqrt(size))
        return self.view.attend(qkv, kv_heads, *rest)


@torch.no_grad()
def attention_logits(model: Transformer | Assembly, ids: list[int]) -> Array:
    """The largest of each layer on one short sequence, or -inf for a layer on another rank. All ranks call it."""
    largest = torch.full((model.spec.layers,), -math.inf, device=model.device)

    def watch(layer: int, _: Attention, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        x, view, *rest = inputs
        return x, _Watched(view, partial(largest.__setitem__, layer)), *rest

    mixers = {int(name.split(".")[-2]): each for name, each in model.named_modules() if isinstance(each, Attention)}
    hooks = [mixer.register_forward_pre_hook(partial(watch, layer)) for layer, mixer in mixers.items()]
    try:
        with kernels.use("reference"):  # too few tokens to repay compiling
            if isinstance(model, Assembly):
                model.next_logits(ids)
            else:
                model(torch.tensor([ids], device=model.device))
    finally:
        for hook in hooks:
            hook.remove()
    return largest.cpu().numpy().astype(np.float64)
