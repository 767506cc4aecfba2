"""What the kernels share: launching, tiling, and the sum of partial weight gradients."""

from contextlib import nullcontext
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

# Inside a kernel every argument is a `tl.tensor`. These names say which kind.
Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor

MAX_WIDTH = 32768  # a norm holds a whole row in registers


def launch(kernel: Any, programs: int, first: Tensor, *arguments: Any, **constants: Any) -> None:
    """Run `kernel` on the device of its first argument, which need not be the current one."""
    if programs:
        with torch.cuda.device(first.device) if first.is_cuda else nullcontext():
            kernel[(programs,)](first, *arguments, **constants)


def as_rows(x: Tensor) -> Tensor:
    """x as (rows, width) with a unit stride along the width; a view wherever one exists."""
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def row_tile(width: int, elements: int) -> dict[str, int]:
    """A tile of whole rows with about `elements` elements, and 16 of them to a thread."""
    if width > MAX_WIDTH:
        raise ValueError(f"rows of {width} elements are past the kernels' limit of {MAX_WIDTH}")
    columns = triton.next_power_of_2(width)
    rows = max(1, elements // columns)
    return {"ROWS": rows, "COLUMNS": columns, "num_warps": min(32, max(4, rows * columns // 512))}


def resident_programs(x: Tensor, tiles: int, per_multiprocessor: int = 4) -> int:
    """How many programs share the tiles when each keeps a partial sum of its own."""
    multiprocessors = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 1
    return min(tiles, multiprocessors * per_multiprocessor)


@triton.jit(do_not_specialize=["count"])
def _sum_partials(out: Pointer, partials: Pointer, count: Scalar, WIDTH: tl.constexpr) -> None:
    column = tl.program_id(0) * 16 + tl.arange(0, 16)
    total = tl.zeros((256, 16), tl.float32)
    for first in range(0, count, 256):
        row = first + tl.arange(0, 256)[:, None]
        total += tl.load(partials + row * WIDTH + column, (row < count) & (column < WIDTH), other=0.0)
    tl.store(out + column, tl.sum(total, 0), column < WIDTH)


def sum_partials(partials: Tensor, dtype: torch.dtype) -> Tensor:
    """Sum over the first dimension in a fixed order. Atomics would make gradients vary from run to run."""
    out = partials.new_empty(partials.shape[1:], dtype=dtype)
    launch(_sum_partials, triton.cdiv(out.numel(), 16), out, partials, len(partials), WIDTH=out.numel())
    return out
