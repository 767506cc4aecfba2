"""Linear layers through oneDNN, where it beats MKL, which is PyTorch's choice for fp32.

With AVX-512 it is twice as fast on AMD's processors. On Intel's it is faster for the few rows of a batch in decoding.
"""

import sys
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from stoker.kernels.backend import is_auto

_MIN_WEIGHTS = 2**16  # for fewer, the call costs more than it saves


@cache
def _suitable_rows() -> range:
    """The numbers of rows for which oneDNN is the faster on this processor."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"):
        return range(0)
    info = Path("/proc/cpuinfo")
    amd = info.exists() and "AuthenticAMD" in info.read_text()
    return range(1, sys.maxsize) if amd else range(4, 33)


def is_faster(x: Tensor, weight: Tensor) -> bool:
    """Whether `linear` should take this layer. It has no gradient, so it does so only in inference mode."""
    fits = x.is_cpu and x.dtype == torch.float32 and x.dim() > 1 and x.numel() > 0 and weight.numel() >= _MIN_WEIGHTS
    allowed = is_auto() and not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
    return fits and allowed and x.numel() // x.shape[-1] in _suitable_rows()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(
        x, weight.contiguous(), bias if bias is None else bias.contiguous(), "none", [], ""
    )
