"""Multi-head latent attention (DeepSeek-AI 2024).

Every head's key and value are linear in one small latent c, and the heads share one rotary key. So the cache needs
only those two. With it, K's matrix moves onto the queries and V's onto the result, and neither is ever formed:

    q · (K c) = (Kᵀ q) · c        Σ p (V c) = V Σ p c
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker import kernels
from stoker.model.layers import Linear, Rotation
from stoker.model.spec import ModelSpec
from stoker.model.view import SequenceView

_EPS = 1e-6  # of the latents' norms, as in DeepSeek's models


class LatentAttention(nn.Module):
    def __init__(self, spec: ModelSpec, site: int) -> None:
        super().__init__()
        self.spec, self.site = spec, site
        self.segments, q_rank, kv_rank = spec.input_widths("latent"), spec.latent.q_rank, spec.latent.kv_rank
        self.input = Linear(spec.width, sum(self.segments), bias=False)
        self.q_norm = nn.Parameter(torch.empty(q_rank)) if q_rank else None
        self.q = Linear(q_rank, spec.heads * (spec.head_size + spec.latent.rope_size), bias=False) if q_rank else None
        self.kv_norm = nn.Parameter(torch.empty(kv_rank))
        self.kv = Linear(kv_rank, 2 * spec.heads * spec.head_size, bias=False)  # every head's K above every head's V
        self.out = Linear(spec.heads * spec.head_size, spec.width, bias=False)

    def forward(self, x: Tensor, view: SequenceView, rotation: Rotation | None, keys: Tensor | None) -> Tensor:
        spec, heads, size = self.spec, self.spec.heads, self.spec.head_size
        q, latent, shared = self.input(x).split(self.segments, -1)
        if self.q is not None and self.q_norm is not None:
            q = self.q(kernels.add_norm(q, None, self.q_norm, eps=_EPS)[0])
        latent = kernels.add_norm(latent, None, self.kv_norm, eps=_EPS)[0]
        q, turning = q.unflatten(-1, (heads, -1)).split([size, spec.latent.rope_size], -1)
        turning = torch.cat([turning, shared[:, :, None]], 2)  # (batch, length, heads + 1, rope_size)
        if rotation is not None:
            turning = kernels.rotate(turning, 0, *rotation)

        if view.has_cache:
            to_keys, to_values = self.kv.weight.unflatten(0, (2, heads, size))
            rows = torch.cat([torch.einsum("blhs,hsr->blhr", q, to_keys), latent[:, :, None]], 2)
            mixed = view.attend_shared(torch.cat([rows, turning], -1), (size + spec.latent.rope_size) ** -0.5)
            return self.out(torch.einsum("blhr,hsr->blhs", mixed[..., : latent.shape[-1]], to_values).flatten(2))

        k, v = self.kv(latent).unflatten(-1, (2, heads, size)).unbind(2)
        q, k = torch.cat([q, turning[:, :, :-1]], -1), torch.cat([k, turning[:, :, -1:].expand(-1, -1, heads, -1)], -1)
        qkv = torch.cat([q, k, F.pad(v, (0, spec.latent.rope_size))], 2)
        mixed = view.attend(qkv, heads, spec.dropout if self.training else 0.0, keys, self.site)
        return self.out(mixed[..., :size].flatten(2))
