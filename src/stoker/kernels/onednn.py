"""Linear layers on AMD processors with AVX-512, where PyTorch's choice for fp32, MKL, has half the speed of oneDNN."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from stoker.kernels.backend import is_free_to_choose

_SMALLEST = 2**16  # weights; for fewer, the call costs more than it saves


@cache
def _suits_the_processor() -> bool:
    capable = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return capable and (info := Path("/proc/cpuinfo")).exists() and "AuthenticAMD" in info.read_text()


def is_faster(x: Tensor, weight: Tensor) -> bool:
    """Only in inference mode, because the op has no gradient."""
    fits = x.is_cpu and x.dtype == torch.float32 and x.dim() > 1 and x.numel() > 0 and weight.numel() >= _SMALLEST
    allowed = is_free_to_choose() and not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
    return fits and allowed and _suits_the_processor()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(
        x, weight.contiguous(), bias if bias is None else bias.contiguous(), "none", [], ""
    )
