"""Liger Kernel as a peer: its patches to a transformers model, and its ops at their default settings.

The ops may overwrite their inputs and the upstream gradient. Liger is optional, so it is imported on use.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from torch import Tensor

_EPS = 1e-5


def _patcher(family: str) -> Any:
    return import_module("liger_kernel.transformers.monkey_patch").MODEL_TYPE_TO_APPLY_LIGER_FN.get(family)


def has_patch(family: str) -> bool:
    return _patcher(family) is not None


@contextmanager
def patched(model: Any) -> Iterator[None]:
    """Liger changes the model and also its family's module. The module is put back, for the other peers."""
    names = vars(sys.modules[type(model).__module__])
    original = dict(names)
    try:
        _patcher(model.config.model_type)(model=model)
        yield
    finally:
        names.update(original)


def _ops() -> Any:
    return import_module("liger_kernel.transformers.functional")


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    summed = x + residual  # Liger fuses the addition only into RMSNorm
    return _ops().liger_layer_norm(summed, weight, bias, _EPS), summed


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return _ops().liger_fused_add_rms_norm(x, residual, weight, _EPS)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _ops().liger_swiglu(gate, up)


def softmax(x: Tensor) -> Tensor:
    return _ops().liger_softmax(x)


def rotate(cos: Tensor, sin: Tensor, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor) -> tuple[Tensor, Tensor]:
    """q, k: (batch, length, heads, size). cos, sin: (1, length, size)."""
    ops = _ops()
    q, k = ops.liger_rms_norm(q, q_weight, _EPS), ops.liger_rms_norm(k, k_weight, _EPS)
    q, k = ops.liger_rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin)
    return q.transpose(1, 2), k.transpose(1, 2)


def embed(tokens: Tensor, table: Tensor) -> Tensor:
    return import_module("liger_kernel.ops.experimental.embedding").LigerEmbeddingFunction.apply(table, tokens)


def linear_cross_entropy(targets: Tensor, x: Tensor, head: Tensor) -> Tensor:
    return _ops().liger_fused_linear_cross_entropy(x, head, targets, reduction="sum")
