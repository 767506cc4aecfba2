"""Multi-head latent attention (DeepSeek-AI 2024).

Every head's key and value are linear in one small latent c, and the heads share one rotary key. So the cache needs
only those two. With it, K's matrix moves onto the queries and V's onto the result, and neither is ever formed:

    q · (K c) = (Kᵀ q) · c        Σ p (V c) = V Σ p c
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker import kernels
from stoker.model.context import LayerContext
from stoker.model.linear import Linear
from stoker.model.spec import LayerSpec, ModelSpec
from stoker.model.sublayer import Costs, KernelLimit, Precision, Sublayer, parameter
from stoker.model.view import PagedView
from stoker.registry import register

_EPS = 1e-6  # of the latents' norms, as in DeepSeek's models


@register("mixer", "latent")
class LatentAttention(Sublayer):
    verified = True

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__()
        self.spec = spec
        q_rank, kv_rank, rope_size = spec.latent.q_rank, spec.latent.kv_rank, spec.latent.rope_size
        queries, channels = spec.heads * (spec.head_size + rope_size), spec.heads * spec.head_size
        self.segments = (q_rank or queries, kv_rank, rope_size)
        self.input = Linear(spec.width, self.segments)
        self.q_norm = parameter("gain", q_rank) if q_rank else None
        self.q = Linear(q_rank, queries) if q_rank else None
        self.kv_norm = parameter("gain", kv_rank)
        self.kv = Linear(kv_rank, (channels, channels))  # every head's K above every head's V
        self.out = Linear(channels, spec.width, writes_residual=True)

        self.cache_shape = (1, kv_rank + rope_size)
        self.rope_size = rope_size if spec.rotary else 0
        self.key_flops = 2 * spec.heads * (2 * spec.head_size + rope_size)

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        spec, view = self.spec, context.view
        heads, size, rope_size = spec.heads, spec.head_size, spec.latent.rope_size
        q, latent, k_rope = self.input(x).split(self.segments, -1)
        if self.q is not None and self.q_norm is not None:
            q = self.q(kernels.add_norm(q, None, self.q_norm, eps=_EPS)[0])
        latent = kernels.add_norm(latent, None, self.kv_norm, eps=_EPS)[0]
        q, q_rope = q.unflatten(-1, (heads, -1)).split([size, rope_size], -1)
        qk_rope = torch.cat([q_rope, k_rope[:, :, None]], 2)  # (batch, length, heads + 1, rope_size)
        if context.rope is not None:
            qk_rope = kernels.rotate(qk_rope, 0, *context.rope)

        if isinstance(view, PagedView):
            to_keys, to_values = self.kv.weight.unflatten(0, (2, heads, size))
            rows = torch.cat([torch.einsum("blhs,hsr->blhr", q, to_keys), latent[:, :, None]], 2)
            mixed = view.attend_shared(torch.cat([rows, qk_rope], -1), (size + rope_size) ** -0.5)
            return self.out(torch.einsum("blhr,hsr->blhs", mixed[..., : latent.shape[-1]], to_values).flatten(2))

        k, v = self.kv(latent).unflatten(-1, (2, heads, size)).unbind(2)
        q = torch.cat([q, qk_rope[:, :, :-1]], -1)
        k = torch.cat([k, qk_rope[:, :, -1:].expand(-1, -1, heads, -1)], -1)
        qkv = torch.cat([q, k, F.pad(v, (0, rope_size))], 2)
        dropout = spec.attention_dropout if self.training else 0.0
        mixed = view.attend(qkv, heads, dropout, context.dropout_seeds, spec.layer_idx)
        return self.out(mixed[..., :size].flatten(2))

    @classmethod
    def derive_settings(cls, spec: ModelSpec) -> dict[str, Any]:
        sizes = {
            "kv_rank": spec.latent.kv_rank or min(4 * spec.head_size, max(1, spec.width // 2)),
            "rope_size": spec.latent.rope_size or 2 * math.ceil(spec.head_size / 4),
        }
        return {"latent": spec.latent.model_copy(update=sizes)}

    def kernel_limits(self) -> list[KernelLimit]:
        from stoker.kernels.gpu.attention import MAX_HEAD_SIZE
        from stoker.kernels.gpu.paged import MAX_SHARED_SIZE

        head_size, kv_rank, rope_size = self.spec.head_size, self.spec.latent.kv_rank, self.spec.latent.rope_size
        return [
            KernelLimit("model.head_size + model.latent.rope_size", head_size + rope_size, MAX_HEAD_SIZE),
            KernelLimit("model.latent.kv_rank + model.latent.rope_size", kv_rank + rope_size, MAX_SHARED_SIZE),
        ]

    def training_costs(self, precision: Precision) -> Costs:
        heads, size, latent = self.spec.heads, self.spec.head_size, self.spec.latent
        saved = 2 * (latent.kv_rank + latent.q_rank) + heads * (5 * size + 4 * latent.rope_size + 2)
        return Costs(precision.itemsize * saved, attention=(heads, size + latent.rope_size))
