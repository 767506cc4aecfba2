"""The choice between Triton kernels and their PyTorch references, and the little arithmetic that both share."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from stoker.errors import StokerError
from stoker.hardware import is_nvidia

Backend = Literal["auto", "own", "reference"]

LOWEST_GATE_LOGIT = -30.0  # a gate is never zero, because attention's backward pass divides by it

# A plain global and not a context variable, because torch.compile has to read it.
_backend: Backend = "auto"
_forward_only = False


@contextmanager
def use(backend: Backend) -> Iterator[None]:
    """Choose the kernels for this process until the block ends.

    On NVIDIA's GPUs, `auto` runs the faster of Stoker's kernel and cuBLAS or cuDNN; elsewhere it runs PyTorch's ops.
    `own` insists on Stoker's kernels. `reference` runs anywhere. Where Triton is wanted and cannot run, an op
    raises: it never falls back.
    """
    global _backend
    if backend not in get_args(Backend):
        raise StokerError(f"Unknown kernels '{backend}'. Use auto, own or reference.")
    previous, _backend = _backend, backend
    try:
        yield
    finally:
        _backend = previous


@contextmanager
def forward_only() -> Iterator[None]:
    """`torch.no_grad` for large batches that come at every step, and so repay compiling kernels of their own."""
    global _forward_only
    previous, _forward_only = _forward_only, True
    try:
        with torch.no_grad():
            yield
    finally:
        _forward_only = previous


def is_forward_only() -> bool:
    return _forward_only


def wants_triton(device: torch.device) -> bool:
    """Whether ops on this device are to run Triton kernels, whether or not they can."""
    return _backend == "own" or (_backend == "auto" and is_nvidia(device))


def forces_own() -> bool:
    """Whether Stoker's kernels must run even where a vendor's library is faster."""
    return _backend == "own"


def is_auto() -> bool:
    return _backend == "auto"


@cache
def triton_obstacle(device: torch.device) -> str | None:
    """Why Triton kernels cannot run on `device`, or None if they can."""
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if device.type != "cuda" and not (interpreted and device.type == "cpu"):
        return "they need a CUDA GPU"
    if device.type == "cuda" and not is_nvidia(device):
        return "they use NVIDIA's instructions, and this is an AMD GPU"
    if find_spec("triton") is None:
        return "Triton is not installed (pip install triton)"
    if interpreted:
        return None
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton needs compute capability 8.0 or later"
    if not any(shutil.which(compiler) for compiler in (os.environ.get("CC", "gcc"), "clang")):
        return "Triton needs a C compiler, and neither gcc nor clang is on the PATH"
    return None


def require_triton(device: torch.device) -> None:
    obstacle = triton_obstacle(device)
    if obstacle:
        raise StokerError(
            f"Stoker's kernels cannot run on {device}: {obstacle}. "
            "Pass --kernels reference to use PyTorch's operations instead."
        )


def check(backend: Any, device: torch.device) -> Backend:
    """Refuse up front a choice of kernels that cannot run on `device`."""
    with use(backend):
        if wants_triton(device):
            require_triton(device)
    return backend


def runs_triton(tensor: Tensor) -> bool:
    """Whether an op on `tensor` takes the Triton path."""
    if not wants_triton(tensor.device):
        return False
    if not torch.compiler.is_compiling():
        require_triton(tensor.device)
    if tensor.dtype == torch.float64:
        raise ValueError("The Triton kernels compute in fp32. For float64, use kernels.use('reference').")
    if tensor.dtype == torch.bfloat16 and tensor.device.type == "cpu":
        raise StokerError("Triton's interpreter gives wrong results in bf16. Use the precision fp32.")
    return True


def upcast(tensor: Tensor) -> Tensor:
    """Casts to at least fp32, so that references compute as the kernels do, and in float64 are test oracles."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def activated_width(width: int, kind: str) -> int:
    """The width after the activation `kind`. SwiGLU halves it."""
    return width // 2 if kind == "swiglu" else width


def torch_matmul(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """`a @ b + bias` for matrices, in one call of cuBLAS or MKL."""
    return a @ b if bias is None else torch.addmm(bias, a, b)
