"""Which device to use, and what it can do."""

import ctypes
import gc
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from typing import Literal, get_args

import psutil
import torch

from stoker.errors import StokerError
from stoker.hardware.cards import Card, has_memory, listed
from stoker.messages import plural

Precision = Literal["auto", "fp32", "bf16", "fp16", "fp8"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def pick_device(name: str = "auto") -> torch.device:
    """The named device, or the fastest kind present: CUDA, then Apple's GPU, then the CPU."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, found in present.items() if found)
    kind, colon, index = name.partition(":")
    if kind not in present or (colon and not (kind == "cuda" and index.isdecimal())):
        raise StokerError(f"Unknown device '{name}'. Use auto, cpu, cuda, cuda:N or mps.")
    if not present[kind] or (index and int(index) >= torch.cuda.device_count()):
        raise StokerError(f"Device '{name}' is not available. `stoker doctor` shows what is.")
    if kind == "cuda":
        return torch.device(kind, int(index) if index else torch.cuda.current_device())
    return torch.device(kind)


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    """The dtype of weights and activations. `auto` is bf16 where tensor cores run it. `fp8` is only for matmuls."""
    native_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    if precision not in get_args(Precision):
        raise StokerError(f"Unknown precision '{precision}'. Use auto, fp32, bf16, fp16 or fp8.")
    if precision == "fp8" and not has_fp8(device):
        raise StokerError(
            f"{describe(device)} has no FP8 arithmetic that Stoker can use: it needs an NVIDIA GPU of compute "
            "capability 8.9 or later (RTX 40, L4, H100). Use the precision auto."
        )
    if precision == "bf16" and device.type == "cuda" and not native_bf16:
        raise StokerError(f"{describe(device)} has no bf16 arithmetic. Use the precision fp16 or fp32.")
    return DTYPES.get(precision, torch.bfloat16 if native_bf16 else torch.float32)


def is_nvidia(device: torch.device) -> bool:
    """PyTorch's ROCm builds call AMD's cards `cuda` too, and give an MI300 the compute capability 9.4."""
    return device.type == "cuda" and torch.version.hip is None


def has_fp8(device: torch.device) -> bool:
    return is_nvidia(device) and torch.cuda.get_device_capability(device) >= (8, 9)


def precision_of(dtype: torch.dtype) -> str:
    return next(name for name, known in DTYPES.items() if known == dtype)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return "Apple GPU" if device.type == "mps" else f"CPU ({plural(torch.get_num_threads(), 'thread')})"


def memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def current(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` the one that new streams, events and graphs belong to."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@contextmanager
def no_collection() -> Iterator[None]:
    """For recording a CUDA graph, which fails if the garbage collector destroys an older one meanwhile."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def keep_freed_memory() -> None:
    """Tell glibc to keep up to 1 GiB of freed memory for reuse, for the rest of the process.

    By default it hands a step's activations back to the system, and the next step faults them all in again.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)  # the most that it accepts


def _known_card(device: torch.device, dtype: torch.dtype) -> Card | None:
    """Some drivers give a slice of a card the name of the whole, and only its memory tells."""
    card = listed(describe(device)) if device.type == "cuda" and dtype != torch.float32 else None
    return card if card and has_memory(card, memory_bytes(device)) else None


def best_seconds(work: Callable[[], object], device: torch.device) -> float:
    """The shortest of five timings of `work`."""
    timings = []
    for _ in range(5):
        start = time.perf_counter()
        work()
        synchronize(device)
        timings.append(time.perf_counter() - start)
    return min(timings)


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The data sheet's FLOP/s for a known card; otherwise the best of a few timed matmuls."""
    if card := _known_card(device, dtype):
        return card.flops
    size = {"cuda": 4096, "mps": 2048, "cpu": 768}[device.type]
    matrix = torch.linspace(-1, 1, size * size, device=device).view(size, size).to(dtype)
    return 2 * size**3 / best_seconds(lambda: matrix @ matrix, device)


def nominal_card(device: torch.device, dtype: torch.dtype) -> Card:
    """The device as it is assumed to be when a model is sized for a time budget.

    It is not measured, so one command on one machine always chooses the same model.
    """
    if card := _known_card(device, dtype):
        return replace(card, memory=memory_bytes(device))
    if device.type == "cuda":
        per_multiprocessor = 1.6e11 if dtype == torch.float32 else 4e11
        flops = per_multiprocessor * torch.cuda.get_device_properties(device).multi_processor_count
    elif device.type == "mps":
        flops = 1.3e12
    else:
        flops = 4e10 * torch.get_num_threads() ** 0.8
    return Card(flops, memory_bytes(device), name=describe(device))
