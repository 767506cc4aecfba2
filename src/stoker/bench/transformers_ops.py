"""transformers as a peer for single ops: the code that its stock models and its Trainer run, uncompiled.

transformers is optional, so it is imported on use.
"""

from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.bench.measure import Work

_EPS = 1e-5


def _qwen3() -> Any:
    return import_module("transformers.models.qwen3.modeling_qwen3")


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return torch.func.functional_call(_qwen3().Qwen3RMSNorm(len(weight), _EPS), {"weight": weight}, x)


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    summed = x + residual
    return F.layer_norm(summed, weight.shape, weight, bias, _EPS), summed


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    summed = x + residual
    return _rms_norm(summed, weight), summed


def gelu(x: Tensor) -> Tensor:
    return import_module("transformers.activations").ACT2FN["gelu_new"](x)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def softmax(x: Tensor) -> Tensor:
    return F.softmax(x, dim=-1)


def rotate(cos: Tensor, sin: Tensor, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor) -> tuple[Tensor, Tensor]:
    """q, k: (batch, length, heads, size). cos, sin: (1, length, size)."""
    return _qwen3().apply_rotary_pos_emb(_rms_norm(q, q_weight), _rms_norm(k, k_weight), cos, sin, unsqueeze_dim=2)


def embed(tokens: Tensor, table: Tensor) -> Tensor:
    return F.embedding(tokens, table)


def linear_cross_entropy(targets: Tensor, x: Tensor, head: Tensor) -> Tensor:
    loss = import_module("transformers.loss.loss_utils").ForCausalLMLoss
    return loss(F.linear(x, head), None, len(head), num_items_in_batch=1, shift_labels=targets)


def adamw(weights: Tensor, grad: Tensor) -> Work:
    parameter = weights.detach()
    parameter.grad = grad
    return torch.optim.AdamW([parameter], fused=True, capturable=weights.is_cuda).step


def gradient_norm(grad: Tensor) -> Tensor:
    return torch.nn.utils.get_total_norm([grad])
