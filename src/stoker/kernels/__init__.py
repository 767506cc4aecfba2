"""Fused operations for training and running language models, usable in any PyTorch model.

Each op is one function, beside a PyTorch reference of the same signature. It checks its arguments, and on a CUDA
device it runs a Triton kernel from `stoker.kernels.gpu`; `use` changes that choice. An op imports its kernel inside the
function, so that a machine without a GPU never imports Triton.

What both the ops and the kernels need lies below them, in `backend`, `dropout`, `overlap`, `packed` and `paged`.
"""

from stoker.kernels._linear import feed_forward, linear, matmul
from stoker.kernels.activation import activate, softmax
from stoker.kernels.attention import attend, attend_after, paged_attend, visible_from
from stoker.kernels.backend import use
from stoker.kernels.cross_entropy import (
    Candidates,
    SoftTargets,
    linear_cross_entropy,
    linear_distillation,
    sampled_cross_entropy,
)
from stoker.kernels.embedding import add_scaled, embed
from stoker.kernels.experts import Gating, mix_experts, route
from stoker.kernels.fp8 import Fp8Scales
from stoker.kernels.gates import add_value_embeddings, convolve_and_gate
from stoker.kernels.lora import frozen_feed_forward, frozen_linear
from stoker.kernels.norm import add_norm
from stoker.kernels.packed import Frozen, Packed
from stoker.kernels.paged import Carried, Pages, Stretches
from stoker.kernels.quantized import packed_feed_forward, packed_linear
from stoker.kernels.rotary import Rotary, rotate
from stoker.kernels.sampling import draw
from stoker.kernels.scans import causal_conv, diagonal_scan, linear_scan, selective_scan, wkv
from stoker.kernels.update import adamw_update, clip_scale, muon_apply, muon_momentum, normalize_matrices, normuon_scale

__all__ = [
    "Candidates",
    "Carried",
    "Fp8Scales",
    "Frozen",
    "Gating",
    "Packed",
    "Pages",
    "Rotary",
    "SoftTargets",
    "Stretches",
    "activate",
    "adamw_update",
    "add_norm",
    "add_scaled",
    "add_value_embeddings",
    "attend",
    "attend_after",
    "causal_conv",
    "clip_scale",
    "convolve_and_gate",
    "diagonal_scan",
    "draw",
    "embed",
    "feed_forward",
    "frozen_feed_forward",
    "frozen_linear",
    "linear",
    "linear_cross_entropy",
    "linear_distillation",
    "linear_scan",
    "matmul",
    "mix_experts",
    "muon_apply",
    "muon_momentum",
    "normalize_matrices",
    "normuon_scale",
    "packed_feed_forward",
    "packed_linear",
    "paged_attend",
    "rotate",
    "route",
    "sampled_cross_entropy",
    "selective_scan",
    "softmax",
    "use",
    "visible_from",
    "wkv",
]
