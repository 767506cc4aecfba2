"""The parts of a block. None of them initialises its weights: `parameters.py` describes that."""

import math

import torch
from torch import Tensor, nn

from stoker import kernels
from stoker.model.spec import ModelSpec
from stoker.model.view import SequenceView

Rotation = tuple[Tensor, Tensor]  # cos and sin: ([batch,] length, head_size / 2), in fp32


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """PyTorch's initial values would only be overwritten."""


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        """PyTorch's initial values would only be overwritten."""


class AddNorm(nn.Module):
    """Adds the previous sublayer's output to the stream, through dropout, and normalises the sum."""

    def __init__(self, spec: ModelSpec, site: int) -> None:
        super().__init__()
        self.spec, self.site = spec, site
        self.weight = nn.Parameter(torch.empty(spec.width))
        self.bias = nn.Parameter(torch.empty(spec.width)) if spec.bias and spec.norm == "layernorm" else None

    def forward(self, x: Tensor, stream: Tensor | None, keys: Tensor | None) -> tuple[Tensor, Tensor]:
        return kernels.add_norm(
            x,
            stream,
            self.weight,
            self.bias,
            center=self.spec.norm == "layernorm",
            eps=self.spec.norm_eps,
            dropout=self.spec.dropout if self.training else 0.0,
            keys=keys,
            salt=self.site,
        )


class Attention(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.q_gain = nn.Parameter(torch.empty(spec.head_size)) if spec.qk_norm else None
        self.k_gain = nn.Parameter(torch.empty(spec.head_size)) if spec.qk_norm else None
        self.qkv = Linear(spec.width, sum(spec.qkv_widths), bias=spec.bias)
        self.out = Linear(spec.qkv_widths[0], spec.width, bias=spec.bias)

    def forward(self, x: Tensor, view: SequenceView, rotation: Rotation | None) -> Tensor:
        spec = self.spec
        heads = self.qkv(x).unflatten(-1, (-1, spec.head_size))  # (batch, length, heads + 2 kv_heads, size)
        q, k, v = heads.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=2)
        q, k = self._place(q, self.q_gain, rotation), self._place(k, self.k_gain, rotation)
        return self.out(view.attend(q, k, v, spec.dropout if self.training else 0.0).flatten(2))

    def _place(self, x: Tensor, gain: Tensor | None, rotation: Rotation | None) -> Tensor:
        """QK-norm (Henry et al. 2020) and rotary positions, whichever the spec has."""
        if rotation is not None:
            return kernels.rotate(x, *rotation, gain, self.spec.norm_eps)
        return x if gain is None else kernels.add_norm(x, None, gain, eps=self.spec.norm_eps)[0]


class FeedForward(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.activation = spec.activation
        self.up = Linear(spec.width, sum(spec.up_widths), bias=spec.bias)
        self.down = Linear(spec.hidden, spec.width, bias=spec.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(kernels.activate(self.up(x), self.activation))


def rotation_at(positions: Tensor, spec: ModelSpec) -> Rotation:
    """Computed on each call. A stored table would be rounded whenever the model is cast to bf16."""
    pairs = torch.arange(0, spec.head_size, 2, device=positions.device, dtype=torch.float32)
    frequency = 1.0 / spec.rope_base ** (pairs / spec.head_size)
    scaling = spec.rope_scaling
    if scaling.factor != 1:
        turns = frequency * (scaling.original_context / (2 * math.pi))
        band = scaling.high_freq_factor - scaling.low_freq_factor
        unchanged = ((turns - scaling.low_freq_factor) / band).clamp(0, 1)
        frequency = torch.lerp(frequency / scaling.factor, frequency, unchanged)
    angles = positions[..., None] * frequency
    return angles.cos(), angles.sin()
