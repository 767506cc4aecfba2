"""What the kernels share: launching, compiling ahead, and laying out their operands."""

import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from stoker import hardware

# Inside a kernel nearly every argument is a `tl.tensor`. These names say which kind.
Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor
Descriptor: TypeAlias = tl.tensor_descriptor  # loaded and stored a tile at a time; see `descriptor`

MAX_WIDTH = 32768  # a norm holds a whole row in registers
LOG2_E = tl.constexpr(math.log2(math.e))  # the hardware's exponential is to the base 2

_compiling: list[Any] | None = None  # inside `compiling_ahead`, the kernels that have been started


def launch(kernel: Any, programs: int, first: Any, *arguments: Any, **constants: Any) -> None:
    """Runs `programs` instances of `kernel` on the device of its first argument, which need not be the current one."""
    if not programs:
        return
    tensor = first if isinstance(first, Tensor) else first.base
    with hardware.current(tensor.device):
        if _compiling is None:
            kernel[(programs,)](first, *arguments, **constants)
        else:
            _compiling.append(kernel.run(first, *arguments, grid=(programs,), warmup=True, **constants))


@contextmanager
def compiling_ahead() -> Iterator[None]:
    """Inside this block a launch only starts its kernel compiling, on every core, and computes nothing.

    Results are garbage, so run the work for real afterwards. Gradients must be taken on this thread.
    """
    global _compiling
    started: list[Any] = []
    _compiling = started
    try:
        with ThreadPoolExecutor(os.cpu_count()) as pool, torch.autograd.set_multithreading_enabled(False):
            with triton.AsyncCompileMode(pool):
                yield
            # Triton 3.6 also builds a launcher in C for each kernel, and finds it in its cache later.
            kernels = {id(each): each.result() if hasattr(each, "future") else each for each in started}
            list(pool.map(lambda k: triton.runtime.driver.active.launcher_cls(k.src, k.metadata), kernels.values()))
    finally:
        _compiling = None


def multiprocessors(x: Tensor) -> int:
    """The GPU's number of streaming multiprocessors. Triton's interpreter pretends to have two."""
    return torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2


def has_large_tiles(x: Tensor) -> bool:
    """Whether the tiles that were tuned on Hopper fit: they need elements of at most 16 bits and its shared memory."""
    return hardware.is_nvidia(x.device) and x.element_size() <= 2 and torch.cuda.get_device_capability(x.device)[0] == 9


def has_large_shared_memory(device: torch.device | None) -> bool:
    """Hopper and the data centre's Blackwell give a program 227 KiB. Other cards may give as little as 99 KiB.

    None stands for the current GPU.
    """
    on_gpu = torch.cuda.is_available() if device is None else device.type == "cuda"
    return on_gpu and torch.cuda.get_device_capability(device)[0] in (9, 10)


def as_rows(x: Tensor) -> Tensor:
    """Returns x as (rows, width) with a unit stride along the width. It is a view wherever one exists."""
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def empty_like(x: Tensor, *_: Any) -> Tensor:
    """A contiguous tensor of x's shape. It serves as the fake of any operator whose result has that shape."""
    return x.new_empty(x.shape)


def ceil_div(count: int, size: int) -> int:
    """For fakes, whose sizes may be symbolic."""
    return (count + size - 1) // size


def dot_size(size: int) -> int:
    """The side of a tile that holds `size` elements: `tl.dot` takes powers of two from 16 up."""
    return max(16, triton.next_power_of_2(size))


def row_tile(width: int, elements: int) -> dict[str, int]:
    """A kernel's constants for a tile of whole rows, with about `elements` elements and 16 of them to a thread."""
    width = int(width)  # rounding a symbolic size to a power of two takes minutes
    if width > MAX_WIDTH:
        raise ValueError(f"rows of {width} elements are past the kernels' limit of {MAX_WIDTH}")
    columns = triton.next_power_of_2(width)
    rows = max(1, elements // columns)
    return {"BLOCK_M": rows, "BLOCK_N": columns, "num_warps": min(32, max(4, rows * columns // 512))}


def is_aligned(x: Tensor) -> bool:
    """Whether every row of x is contiguous and starts on a multiple of 16 bytes."""
    strides = [stride * x.element_size() for size, stride in zip(x.shape[:-1], x.stride(), strict=False) if size > 1]
    return x.stride(-1) == 1 and x.data_ptr() % 16 == 0 and all(stride and stride % 16 == 0 for stride in strides)


def empty_aligned(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """An aligned tensor. It is contiguous unless its rows need padding."""
    multiple = 16 // (dtype or like.dtype).itemsize
    return like.new_empty(*shape[:-1], triton.cdiv(shape[-1], multiple) * multiple, dtype=dtype)[..., : shape[-1]]


def aligned(x: Tensor) -> Tensor:
    return x if is_aligned(x) else empty_aligned(x, *x.shape).copy_(x)


def descriptor(x: Tensor, tile: Sequence[int]) -> TensorDescriptor:
    """Describes an aligned x to a kernel that moves it in tiles of this shape along its last dimensions.

    Hopper's Tensor Memory Accelerator (TMA) does that asynchronously, and earlier cards use plain loads. Either way,
    what lies outside x loads as zero and is not stored, so kernels need no masks.
    """
    strides = [stride if size > 1 else 16 for size, stride in zip(x.shape[:-1], x.stride(), strict=False)]
    return TensorDescriptor(x, list(x.shape), [*strides, 1], [1] * (x.dim() - len(tile)) + list(tile))
