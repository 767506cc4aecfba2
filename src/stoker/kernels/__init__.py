"""Fused operations for training and running language models, usable in any PyTorch model.

Each op is one function with a PyTorch reference of the same signature in the same module. On a CUDA
device it runs a Triton kernel from `stoker.kernels.gpu`; `use` changes that choice.
"""

from stoker.kernels.activation import activate
from stoker.kernels.attention import attend, visible_from
from stoker.kernels.backend import use
from stoker.kernels.convolution import causal_conv
from stoker.kernels.cross_entropy import linear_cross_entropy
from stoker.kernels.dense import feed_forward, linear, matmul
from stoker.kernels.distillation import SoftTargets, linear_distillation
from stoker.kernels.embedding import embed
from stoker.kernels.experts import Gating, mix_experts, route
from stoker.kernels.fp8 import Fp8Scales
from stoker.kernels.linear_attention import linear_scan
from stoker.kernels.lora import Frozen, frozen_feed_forward, frozen_linear
from stoker.kernels.norm import add_norm
from stoker.kernels.paged import Pages, paged_attend
from stoker.kernels.prefix import attend_after
from stoker.kernels.probabilities import softmax
from stoker.kernels.quantized import Packed, packed_feed_forward, packed_linear
from stoker.kernels.recurrence import Carried, Stretches
from stoker.kernels.rotary import rotate
from stoker.kernels.rwkv import wkv
from stoker.kernels.sampling import draw
from stoker.kernels.state_space import diagonal_scan, selective_scan
from stoker.kernels.update import adamw_update, clip_scale, muon_apply, muon_momentum

__all__ = [
    "Carried",
    "Fp8Scales",
    "Frozen",
    "Gating",
    "Packed",
    "Pages",
    "SoftTargets",
    "Stretches",
    "activate",
    "adamw_update",
    "add_norm",
    "attend",
    "attend_after",
    "causal_conv",
    "clip_scale",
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
    "packed_feed_forward",
    "packed_linear",
    "paged_attend",
    "rotate",
    "route",
    "selective_scan",
    "softmax",
    "use",
    "visible_from",
    "wkv",
]
