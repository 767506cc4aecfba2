"""What the engine remembers of its sequences: a paged cache for attention, and a state in each slot for scans."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache as once
from typing import Any, ClassVar

import torch
from torch import Tensor

from stoker import kernels
from stoker.kernels.paged import store
from stoker.model import ModelSpec, Transformer
from stoker.model.recurrent import state_shapes


@dataclass(frozen=True)
class PagedView:
    """The engine's sequence view: one layer's memory, and where this step's rows belong in it."""

    cache: Tensor
    pages: kernels.Pages
    scales: Tensor | None = None  # of a cache in 8 bits
    states: Mapping[str, kernels.Carried] = field(default_factory=dict)
    has_cache: ClassVar[bool] = True

    def attend(
        self, qkv: Tensor, kv_heads: int, dropout: float, keys: Tensor | None, salt: int, prefix: Tensor | None = None
    ) -> Tensor:
        if prefix is not None:  # in every step, because it may be in training
            store(self.cache, self.scales, slice(-len(prefix), None), prefix)
        return kernels.paged_attend(qkv[0], self.cache, self.pages, self.scales)[None]

    def attend_shared(self, rows: Tensor, scale: float) -> Tensor:
        return kernels.paged_attend(rows[0], self.cache, self.pages, self.scales, scale)[None]

    def scan(self, name: str, op: Callable[..., Tensor], *operands: Any) -> Tensor:
        return op(*operands, carried=self.states[name])


def _in_8_bits(spec: ModelSpec, bits: int) -> bool:
    return (bits or spec.quantization.cache_bits) == 8


def cache_bytes_per_token(network: Transformer, bits: int = 0) -> int:
    """`bits` is `engine.cache_bits`."""
    spec, narrow = network.spec, _in_8_bits(network.spec, bits)
    layers = map(spec.cached_heads, range(spec.layers))
    return sum(heads * (size + 4 if narrow else size * network.dtype.itemsize) for heads, size in layers)


def state_bytes_per_sequence(spec: ModelSpec) -> int:
    return 4 * sum(math.prod(shape) for layer in range(spec.layers) for shape in state_shapes(spec, layer).values())


class KVCache:
    """Nothing in it is initialised: a sequence reads only what it has written."""

    def __init__(self, network: Transformer, num_positions: int, slots: int, bits: int = 0) -> None:
        spec, narrow = network.spec, _in_8_bits(network.spec, bits)

        def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=network.device)

        self.num_positions, layers = num_positions, range(spec.layers)
        dtype = torch.int8 if narrow else network.dtype
        self._caches = [empty(num_positions, *spec.cached_heads(layer), dtype=dtype) for layer in layers]
        self._scales = [empty(*cache.shape[:2]) if narrow else None for cache in self._caches]
        self._states = [
            {name: empty(slots, *shape) for name, shape in state_shapes(spec, layer).items()} for layer in layers
        ]

    def views(self, pages: kernels.Pages) -> list[PagedView]:
        stretches = once(lambda: kernels.Stretches(pages))  # for all layers, and only if one has a state
        return [
            PagedView(cache, pages, scales, {name: kernels.Carried(each, stretches()) for name, each in states.items()})
            for cache, scales, states in zip(self._caches, self._scales, self._states, strict=True)
        ]
