"""`stoker train --profile`: where a step's time goes."""

import re
import warnings
from collections import Counter
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

from stoker.errors import StokerError

_STEPS = 3
# By the name of a GPU kernel or a CPU operator. The first match wins.
_PARTS = {
    "experts": r"^_(grouped|outer|route|count|place|spread|collect)$",
    "attention": r"attention|sdpa|flash|fmha|cudnn",
    "matmul + activation": r"^_up$|^_down_gradient$",
    "matmul": r"nvjet|gemm|cutlass|cublas|^_matmul$|aten::(add|badd|b)?b?mm",
    "head + exponential": r"^_exponentials$",
    "loss": r"cross_entropy|log_softmax|nll_loss|_target_logits|_finish_rows|_scale_rows",
    "casts to FP8": r"^_cast$",
    "residual + dropout + norm": r"add_norm|layer_norm|rms_norm",
    "activation": r"^_activate$|_cast_activation|gelu|silu",
    "rotary positions": r"^_rotate$",
    "embedding": r"_look_up|_add_by_token|embedding|index_select|RadixSort",
    "sums over rows": r"^_sum_rows$",
    "clip + update": r"adamw|muon|_sum_squares|_finish_clip|multi_tensor|foreach",
}


def profile_step(take_steps: Callable[[int], object], device: torch.device) -> dict[str, float]:
    """Milliseconds of one step by part, largest first. `take_steps` must wait for the device."""
    if device.type == "mps":
        raise StokerError("PyTorch's profiler cannot time an Apple GPU. Leave out --profile.")
    on_gpu = device.type == "cuda"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as recording:
            take_steps(_STEPS)
        events = recording.key_averages()
    microseconds: Counter[str] = Counter()
    for event in events:
        part = next((part for part, pattern in _PARTS.items() if re.search(pattern, event.key)), "other")
        if not on_gpu and part not in ("attention", "matmul", "loss"):
            part = "other"  # the references make the other parts out of the same few operators
        microseconds[part] += event.self_device_time_total if on_gpu else event.self_cpu_time_total
    return {part: total / _STEPS / 1000 for part, total in microseconds.most_common() if total}


def as_table(milliseconds: dict[str, float]) -> str:
    whole = sum(milliseconds.values())
    rows = [*milliseconds.items(), ("one step", whole)]
    return "\n".join(f"  {part:<28}{time:>9.2f} ms {time / whole:>5.0%}" for part, time in rows)
