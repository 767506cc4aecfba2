"""A plug-in whose layers are written in the different ways that users write them."""

import math

import torch
import torch.nn.functional as F
from torch import nn

import stoker
from stoker import kernels
from stoker.model.layers.attention import Attention
from stoker.plugin import Linear


@stoker.register("mixer", "masked_attention")
class MaskedAttention(nn.Module):
    """As in nanoGPT, with a buffer, a tensor attribute and a scalar parameter."""

    def __init__(self, width, heads, context, layer_idx):
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.register_buffer("mask", torch.ones(context, context, dtype=torch.bool).tril())
        self.projection = torch.randn(width, width) / math.sqrt(width)
        self.temperature = nn.Parameter(torch.tensor(0.5 + layer_idx))

    def forward(self, x):
        length = x.shape[1]
        q, k, v = self.qkv(x).view(len(x), length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        scores = (q @ k.mT * self.temperature).masked_fill(~self.mask[:length, :length], -math.inf)
        return self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2) @ self.projection)


@stoker.register("mixer", "running_mean")
class RunningMean(nn.Module):
    """Two states, one of them with a parallel form, and no parameter."""

    def __init__(self, width):
        super().__init__()
        self.state_shapes = {"total": (width,), "count": (1,)}

    def forward(self, x, context):
        def add(state, value):
            return state + value, state + value

        total = context.recur("total", add, x, parallel=lambda x: x.cumsum(1))
        return total / context.recur("count", add, torch.ones_like(x[..., :1]))


@stoker.register("mixer", "gated_attention")
class GatedAttention(nn.Module):
    """Built from Stoker's linear layers, its attention and its rotary positions."""

    supports_lora = supports_quantization = supports_tp = supports_fp8 = True

    def __init__(self, spec):
        super().__init__()
        self.kv_heads, self.size = spec.kv_heads, spec.head_size
        self.qkv = Linear(spec.width, spec.qkv_widths, lora_targets=("q", "k", "v"))
        self.gate = Linear(spec.width, spec.qkv_widths[0])
        self.out = Linear(spec.qkv_widths[0], spec.width, writes_residual=True, lora_targets=("out",))
        self.cache_shape, self.rope_size = (2 * spec.kv_heads, spec.head_size), spec.head_size

    def forward(self, x, context):
        qkv = kernels.rotate(self.qkv(x).unflatten(-1, (-1, self.size)), self.kv_heads, *context.rope)
        return self.out(context.view.attend(qkv, self.kv_heads).flatten(2) * self.gate(x).sigmoid())


@stoker.register("mixer", "gru")
class GRU(nn.Module):
    """PyTorch's own, with the dropout that such code usually has."""

    def __init__(self, width, dropout):
        super().__init__()
        self.gru, self.dropout = nn.GRU(width, width, batch_first=True), nn.Dropout(dropout)

    def forward(self, x):
        return self.dropout(self.gru(x)[0])


@stoker.register("mixer", "doubled_attention")
class DoubledAttention(Attention):
    """A change to one of Stoker's own."""

    def forward(self, x, context):
        return 2 * super().forward(x, context)


@stoker.register("feed_forward", "sequential")
class Sequential(nn.Sequential):
    """Its size depends on its place."""

    def __init__(self, width, layer_idx, growth=4):
        hidden = width + growth * layer_idx
        super().__init__(nn.Linear(width, hidden), nn.LayerNorm(hidden), nn.GELU(), nn.Linear(hidden, width))

    def forward(self, x):
        return F.tanh(super().forward(x))
