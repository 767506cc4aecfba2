"""The feed-forward's activations."""

from typing import Literal, get_args

import torch.nn.functional as F
from torch import Tensor

from stoker.kernels.backend import runs_triton, widen

Activation = Literal["gelu", "swiglu", "relu2"]
KINDS = get_args(Activation)


def activate(x: Tensor, kind: Activation) -> Tensor:
    """Apply an activation to x: (..., width).

    `gelu` is GPT-2's tanh form (Hendrycks and Gimpel 2016) and `relu2` is the squared ReLU (So et al.
    2021). `swiglu` (Shazeer 2020) reads x as [gate | up] and returns half the width.
    """
    if kind not in KINDS:
        raise ValueError(f"kind must be gelu, swiglu or relu2, not {kind!r}")
    if kind == "swiglu" and x.shape[-1] % 2:
        raise ValueError(f"swiglu needs an even width, not {x.shape[-1]}")
    if runs_triton(x):
        from stoker.kernels.gpu.activation import forward

        return forward(x, kind)
    return activate_reference(x, kind)


def activate_reference(x: Tensor, kind: Activation) -> Tensor:
    if kind == "gelu":
        return F.gelu(x, approximate="tanh")
    if kind == "relu2":
        positive = F.relu(x)
        return positive * positive
    gate, up = widen(x).chunk(2, dim=-1)
    return (F.silu(gate) * up).to(x.dtype)
