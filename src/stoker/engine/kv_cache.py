"""What the engine remembers of its sequences: a paged cache for attention, and a state in each slot for scans."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from stoker import kernels
from stoker.model import ModelSpec, Transformer
from stoker.model.view import PagedView


def _in_8_bits(spec: ModelSpec, bits: int) -> bool:
    return (bits or spec.quantization.cache_bits) == 8


def cache_bytes_per_token(model: Transformer, bits: int = 0) -> int:
    """`bits` is `engine.cache_bits`. In 8 bits, each vector has a scale in fp32."""
    shapes = [block.mixer.cache_shape for block in model.blocks if block.mixer.cache_shape]
    if _in_8_bits(model.spec, bits):
        return sum(vectors * (size + 4) for vectors, size in shapes)
    return model.dtype.itemsize * sum(vectors * size for vectors, size in shapes)


def state_bytes_per_sequence(spec: ModelSpec) -> int:
    sublayers = [sublayer for layer in spec.layer_specs for sublayer in layer.sublayers]
    return 4 * sum(math.prod(shape) for sublayer in sublayers for shape in sublayer.state_shapes.values())


class KVCache:
    """Each layer's memory, in the shapes that it declares. None is initialised: a sequence reads only what it wrote."""

    def __init__(self, model: Transformer, num_positions: int, slots: int, bits: int = 0) -> None:
        def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=model.device)

        in_8_bits = _in_8_bits(model.spec, bits)
        dtype = torch.int8 if in_8_bits else model.dtype
        self.num_positions = num_positions
        self.caches = [
            empty(num_positions, *(block.mixer.cache_shape or (0, 0)), dtype=dtype) for block in model.blocks
        ]
        self.states = [
            {name: empty(slots, *shape) for name, shape in block.state_shapes.items()} for block in model.blocks
        ]
        self._scales = [empty(*cache.shape[:2]) if in_8_bits else None for cache in self.caches]
        self._windows = [block.spec.window for block in model.blocks]

    def views(self, pages: kernels.Pages) -> list[PagedView]:
        """One for each layer. Those with the same window share their pages, and all share the stretches."""
        by_window = {window: replace(pages, window=window) for window in set(self._windows)}
        stretches = kernels.Stretches(pages) if any(self.states) else None
        views = []
        for cache, scales, states, window in zip(self.caches, self._scales, self.states, self._windows, strict=True):
            carried = {name: kernels.Carried(state, stretches) for name, state in states.items()} if stretches else {}
            views.append(PagedView(cache, by_window[window], scales, carried))
        return views
