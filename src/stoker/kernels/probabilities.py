"""Softmax on its own. Attention and the loss have theirs built in."""

from torch import Tensor

from stoker.kernels.backend import runs_triton, upcast


def softmax(x: Tensor) -> Tensor:
    """Over the last dimension, which may have any length."""
    if runs_triton(x):
        from stoker.kernels.gpu.softmax import forward

        return forward(x)
    return softmax_reference(x)


def softmax_reference(x: Tensor) -> Tensor:
    return upcast(x).softmax(-1).to(x.dtype)
