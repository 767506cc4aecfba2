"""The parts of a block. None of them initialises its weights: `parameters.py` describes that."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stoker import kernels
from stoker.kernels.packed import Layout
from stoker.kernels.quantized import Packed, packed_feed_forward, packed_linear
from stoker.model.spec import ModelSpec
from stoker.model.view import SequenceView

Rotation = tuple[Tensor, Tensor]  # cos and sin: ([batch,] length, head_size / 2), in fp32


class Linear(nn.Linear):
    scales: Tensor | None = None  # its layer of a `kernels.Fp8Scales`, if training multiplies in FP8
    layout: Layout | None = None  # if the weight is packed
    spans: tuple[tuple[int, int], ...] = ()  # the rows that have a low-rank update
    scale = 1.0  # of that update
    rounds = False  # whether its inputs are rounded to 8 bits
    outliers: Tensor | None  # a mark for each input, if some stay in 16 bits

    def adapt(self, spec: ModelSpec, matrix: str, segments: tuple[int, ...]) -> None:
        """Make it what the spec's quantisation and adapter ask of a block's `matrix`."""
        adapter, self.rounds = spec.adapter, spec.quantization.activations
        if packing := spec.quantization.packing or adapter.packing:
            marks = torch.empty(self.in_features, dtype=torch.uint8) if packing.outliers else None
            self.register_buffer("outliers", marks)
            packed = torch.empty(packing.shape(self.out_features, self.in_features), dtype=torch.uint8)
            self.weight, self.layout = nn.Parameter(packed, requires_grad=False), packing.layout(self.in_features)
        if spans := adapter.spans(matrix, segments):
            self.spans, self.scale = spans, adapter.scale
            self.lora_a = nn.Parameter(torch.empty(len(spans) * adapter.rank, self.in_features))
            self.lora_b = nn.Parameter(torch.empty(sum(stop - start for start, stop in spans), adapter.rank))

    @property
    def plain(self) -> bool:
        return not (self.layout or self.spans)

    @property
    def frozen(self) -> kernels.Frozen:
        a, b = (self.lora_a, self.lora_b) if self.spans else (None, None)
        return kernels.Frozen(self.weight, a, b, self.spans, self.scale, self.layout)

    @property
    def packed(self) -> Packed | None:
        """The weight, if it is packed and nothing needs a gradient through it."""
        if not self.layout or self.spans or (torch.is_grad_enabled() and not self.rounds):
            return None
        return Packed(self.weight, self.layout, self.rounds, self.outliers)

    @property
    def fp8(self) -> Tensor | None:
        return self.scales if self.training else None

    def reset_parameters(self) -> None:
        """PyTorch's initial values would only be overwritten."""

    def forward(self, x: Tensor) -> Tensor:
        if self.plain:
            return kernels.linear(x, self.weight, self.bias, fp8=self.fp8)
        if packed := self.packed:
            return packed_linear(x, packed, self.bias)
        return kernels.frozen_linear(x, self.frozen, self.bias)


class Embedding(nn.Module):
    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(count, width))

    def forward(self, tokens: Tensor) -> Tensor:
        return kernels.embed(tokens, self.weight)


class Add(nn.Module):
    """Adds the previous sublayer's output to the stream, through dropout. An `x` of None is already in it."""

    def __init__(self, spec: ModelSpec, site: int) -> None:
        super().__init__()
        self.spec, self.site = spec, site
        self.own_rows: Callable[[Tensor], Tensor] = lambda keys: keys  # those of the rows that this rank holds

    def _dropout(self, keys: Tensor | None) -> dict[str, Any]:
        if not (self.training and self.spec.dropout):
            return {}
        return {"dropout": self.spec.dropout, "keys": None if keys is None else self.own_rows(keys), "salt": self.site}

    def add(self, x: Tensor | None, stream: Tensor | None, keys: Tensor | None) -> Tensor:
        if x is not None and (dropout := self._dropout(keys)):
            return kernels.add_norm(x, stream, x.new_ones(self.spec.width), **dropout)[1]
        first, *rest = (term for term in (x, stream) if term is not None)
        return sum(rest, first)


class AddNorm(Add):
    """Adds, and normalises the sum in the same pass. Returns the normalised sum and the sum."""

    def __init__(self, spec: ModelSpec, site: int) -> None:
        super().__init__(spec, site)
        self.weight = nn.Parameter(torch.empty(spec.width))
        self.bias = nn.Parameter(torch.empty(spec.width)) if spec.bias and spec.norm == "layernorm" else None

    def forward(self, x: Tensor | None, stream: Tensor | None, keys: Tensor | None) -> tuple[Tensor, Tensor]:
        options: dict[str, Any] = {"center": self.spec.norm == "layernorm", "eps": self.spec.norm_eps}
        if x is None:
            return kernels.add_norm(self.add(x, stream, keys), None, self.weight, self.bias, **options)
        return kernels.add_norm(x, stream, self.weight, self.bias, **options, **self._dropout(keys))


class Attention(nn.Module):
    def __init__(self, spec: ModelSpec, site: int) -> None:
        super().__init__()
        self.spec, self.site = spec, site
        self.qk_norm = nn.Parameter(torch.empty(2, spec.head_size)) if spec.qk_norm else None  # Q's and K's gain
        self.qkv = Linear(spec.width, sum(spec.qkv_widths), bias=spec.bias or spec.qkv_bias)
        self.out = Linear(spec.qkv_widths[0], spec.width, bias=spec.bias)
        self.qkv.adapt(spec, "mixer.qkv", spec.qkv_widths)
        self.out.adapt(spec, "mixer.out", (spec.width,))
        length = spec.adapter.length  # keys above values, with a column for each position
        self.prefix = nn.Parameter(torch.empty(sum(spec.qkv_widths[1:]), length)) if length else None

    def forward(self, x: Tensor, view: SequenceView, rotation: Rotation | None, keys: Tensor | None) -> Tensor:
        spec = self.spec
        qkv = self.qkv(x).unflatten(-1, (-1, spec.head_size))  # (batch, length, heads + 2 kv_heads, size)
        if rotation is not None:
            qkv = kernels.rotate(qkv, spec.kv_heads, *rotation, self.qk_norm, spec.norm_eps)
        prefix = [] if self.prefix is None else [self.prefix.T.unflatten(1, (-1, spec.head_size))]
        mixed = view.attend(qkv, spec.kv_heads, spec.dropout if self.training else 0.0, keys, self.site, *prefix)
        return self.out(mixed.flatten(2))


class FeedForward(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.activation = spec.activation
        self.up = Linear(spec.width, sum(spec.up_widths), bias=spec.bias)
        self.down = Linear(spec.hidden, spec.width, bias=spec.bias)
        self.up.adapt(spec, "feed_forward.up", spec.up_widths)
        self.down.adapt(spec, "feed_forward.down", (spec.width,))

    def forward(self, x: Tensor) -> Tensor:
        up, down = self.up, self.down
        if (first := up.packed) and (second := down.packed):
            return packed_feed_forward(x, first, up.bias, second, down.bias, self.activation)
        if not (up.plain and down.plain):
            return kernels.frozen_feed_forward(x, up.frozen, up.bias, down.frozen, down.bias, self.activation)
        fp8 = None if up.fp8 is None or down.fp8 is None else (up.fp8, down.fp8)
        return kernels.feed_forward(x, up.weight, up.bias, down.weight, down.bias, self.activation, fp8=fp8)


class Bottleneck(nn.Module):
    """An adapter on a sublayer's output (Houlsby et al. 2019)."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.narrow, self.widen = Linear(spec.width, spec.adapter.rank), Linear(spec.adapter.rank, spec.width)

    def forward(self, x: Tensor) -> Tensor:
        narrow, widen = self.narrow, self.widen
        return x + kernels.feed_forward(x, narrow.weight, narrow.bias, widen.weight, widen.bias, "gelu")


def rotation_at(positions: Tensor, spec: ModelSpec, size: int = 0) -> Rotation:
    """Computed on each call. A stored table would be rounded whenever the model is cast to bf16."""
    size = size or spec.head_size
    pairs = torch.arange(0, size, 2, device=positions.device, dtype=torch.float32)
    frequency = 1.0 / spec.rope_base ** (pairs / size)
    scaling = spec.rope_scaling
    if scaling.factor != 1:
        turns = frequency * (scaling.original_context / (2 * math.pi))
        band = scaling.high_freq_factor - scaling.low_freq_factor
        unchanged = ((turns - scaling.low_freq_factor) / band).clamp(0, 1)
        frequency = torch.lerp(frequency / scaling.factor, frequency, unchanged)
    angles = positions[..., None] * frequency
    return angles.cos(), angles.sin()
