"""Weights that do not train, and how a matrix of 4-bit or 8-bit codes is read. `stoker.quant` writes such a matrix."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

CODES = ("nf4", "int4", "int8", "fp8")
NF4, INT4, INT8, FP8 = range(len(CODES))  # numbers, since a custom op takes a layout as a list of them
LARGEST = {INT8: 127.0, FP8: 448.0}
SCALE_STEPS = 255
SLAB = 2**24  # weights at a time, so that no whole matrix is ever held in fp32


class Layout(NamedTuple):
    """Where a row's sections start, in bytes. Its codes start at 0."""

    columns: int
    group: int  # a power of two. The last group may be short, so one may be wider than the matrix
    scales_at: int
    rest_at: int
    code: int = NF4
    outliers: int = 0  # the columns that are kept in bf16. Their codes are 0

    @property
    def bits(self) -> int:
        return 4 if self.code in (NF4, INT4) else 8

    @property
    def groups(self) -> int:
        return -(-self.columns // self.group)

    def sections(self, data: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Views of the codes, of each group's scale, and of the rest. `data` may be labelled as any dtype.

        The rest is NF4's largest scale, int4's zero points, or the outliers' weights.
        """
        data = data.view(torch.uint8)

        def section(start: int, dtype: torch.dtype, count: int) -> Tensor:
            return data.view(dtype)[:, start // dtype.itemsize :][:, :count]

        scales = section(self.scales_at, torch.uint8 if self.code == NF4 else torch.bfloat16, self.groups)
        if self.code == NF4:
            rest = section(self.rest_at, torch.float32, 1)
        elif self.code == INT4:
            rest = section(self.rest_at, torch.uint8, self.groups)
        else:
            rest = section(self.rest_at, torch.bfloat16, self.outliers)
        return data[:, : -(-self.columns * self.bits // 8)], scales, rest


class Packed(NamedTuple):
    """A quantised weight for inference."""

    values: Tensor  # (outputs, bytes)
    layout: Layout
    rounds: bool = False  # whether the inputs are rounded to 8 bits
    marks: Tensor | None = None  # (inputs,) uint8: 0, or which outlier a column is, from 1


class Frozen(NamedTuple):
    """A weight W that does not train, and its low-rank update `scale * b @ a`, if it has one.

    Each of the `spans` of W's rows, such as Q and V of a fused matrix, has an update of its own.
    """

    values: Tensor  # (outputs, inputs), or with a `layout` the packed rows
    a: Tensor | None = None  # (spans * rank, inputs)
    b: Tensor | None = None  # (the rows of all spans, rank)
    spans: tuple[tuple[int, int], ...] = ()
    scale: float = 1.0
    layout: Layout | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.layout.columns if self.layout else self.values.shape[1]

    def updates(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yields the rows, A and B of each span."""
        if self.a is None or self.b is None:
            return
        rows = [slice(start, stop) for start, stop in self.spans]
        sizes = [stop - start for start, stop in self.spans]
        yield from zip(rows, self.a.chunk(len(rows)), self.b.split(sizes), strict=True)


@cache
def normal_floats(device: torch.device) -> Tensor:
    """The 16 levels of Dettmers et al. 2023: quantiles of a normal distribution, 7 below an exact zero and 8 above."""
    outermost = 1 - (1 / 30 + 1 / 32) / 2
    below, above = (torch.linspace(outermost, 0.5, count, dtype=torch.float64, device="cpu") for count in (8, 9))
    levels = torch.cat([-torch.special.ndtri(below[:-1]), torch.special.ndtri(above).flip(0)])
    return (levels / levels[-1]).to(device, torch.float32)


@cache
def _levels_of_bytes(code: int, device: torch.device) -> Tensor:
    """The levels that each byte holds, as (256, the codes in a byte). A byte's low half comes first."""
    if code in (INT8, FP8):
        every = torch.arange(256, dtype=torch.uint8, device="cpu")
        return every.view(torch.int8 if code == INT8 else torch.float8_e4m3fn).float()[:, None].to(device)
    levels = normal_floats(device) if code == NF4 else torch.arange(16.0, device=device)
    return torch.stack([levels.repeat(16), levels.repeat_interleave(16)], 1)


def group_scales(scales: Tensor, peaks: Tensor) -> Tensor:
    """Decodes NF4's scales. The square gives small ones finer steps, so an outlier does not coarsen its whole row."""
    return scales.float().square() * (peaks * SCALE_STEPS**-2)


def in_groups(matrix: Tensor, group: int) -> Tensor:
    """Returns (rows, groups, group), with zeros after the last column. It is a view if none are needed."""
    group = min(group, matrix.shape[1])
    padding = -matrix.shape[1] % group
    return (F.pad(matrix, (0, padding)) if padding else matrix).unflatten(1, (-1, group))


def unpack_reference(data: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
    """Returns the matrix without its outliers, whose columns are 0."""
    out = torch.empty(len(data), layout.columns, dtype=dtype, device=data.device)
    rows = max(1, SLAB // layout.columns)
    for into, slab in zip(out.split(rows), data.split(rows), strict=True):
        codes, scales, rest = layout.sections(slab)
        if layout.code == INT8:
            levels = codes.view(torch.int8).float()
        else:
            levels = F.embedding(codes.int(), _levels_of_bytes(layout.code, data.device)).flatten(1)
        values = in_groups(levels[:, : layout.columns], layout.group)
        if layout.code == INT4:
            values -= rest[..., None]
        values *= (group_scales(scales, rest) if layout.code == NF4 else scales)[..., None]
        into.copy_(values.flatten(1)[:, : layout.columns])
    return out


def nearest_level(values: Tensor, code: int) -> Tensor:
    """Returns the nearest level of int8 or FP8, as a float. Ties go to the even one."""
    if code == INT8:
        return values.round().clamp(-128, 127)
    return values.clamp(-LARGEST[FP8], LARGEST[FP8]).to(torch.float8_e4m3fn).to(values.dtype)


def round_rows(x: Tensor, code: int = INT8) -> tuple[Tensor, Tensor]:
    """The levels of 8 bits that are nearest to x, and the scale of each row, both in fp32 or x's wider dtype."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    scales = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) * (1 / LARGEST[code])
    return nearest_level(x * scales.reciprocal(), code), scales
