"""The feed-forward's activations, and a softmax on its own. Attention and the loss have their softmax built in."""

from typing import Literal, get_args

import torch.nn.functional as F
from torch import Tensor

from stoker.kernels.backend import runs_triton, upcast

Activation = Literal["gelu", "swiglu", "relu2"]
RECOMPUTE_WIDTH = 2048


def check_kind(kind: str) -> None:
    if kind not in get_args(Activation):
        raise ValueError(f"kind must be gelu, swiglu or relu2, not {kind!r}")


def is_recomputed(width: int) -> bool:
    """Whether a feed-forward finds its activation again in the backward pass. Beside wide matmuls that is cheap."""
    return width >= RECOMPUTE_WIDTH


def activate(x: Tensor, kind: Activation) -> Tensor:
    """Apply an activation to x: (..., width).

    `gelu` is GPT-2's tanh form (Hendrycks and Gimpel 2016) and `relu2` is the squared ReLU (So et al.
    2021). `swiglu` (Shazeer 2020) reads x as [gate | up] and returns half the width.
    """
    check_kind(kind)
    if kind == "swiglu" and x.shape[-1] % 2:
        raise ValueError(f"swiglu needs an even width, not {x.shape[-1]}")
    if runs_triton(x):
        from stoker.kernels.gpu import activation as gpu

        return gpu.activate(x, kind)
    return activate_reference(x, kind)


def activate_reference(x: Tensor, kind: Activation) -> Tensor:
    if kind == "gelu":
        return F.gelu(x, approximate="tanh")
    if kind == "relu2":
        positive = F.relu(x)
        return positive * positive
    gate, up = upcast(x).chunk(2, dim=-1)
    return (F.silu(gate) * up).to(x.dtype)


def softmax(x: Tensor) -> Tensor:
    """The softmax over the last dimension, which may have any length."""
    if runs_triton(x):
        from stoker.kernels.gpu import activation as gpu

        return gpu.softmax(x)
    return softmax_reference(x)


def softmax_reference(x: Tensor) -> Tensor:
    return upcast(x).softmax(-1).to(x.dtype)
