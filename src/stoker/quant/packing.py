"""The packed format: a matrix as one tensor of bytes, in which each row holds all that it needs to be read.

    row = | codes | a scale for each group of columns | a peak, zero points or outliers | padding |

So a packed weight keeps its name, and is stored, sharded and cut into segments by rows, as any other matrix is.
docs/reference/formats.md has the bytes.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.kernels import packed
from stoker.kernels.packed import CODES, LARGEST, SCALE_STEPS, SLAB, Layout, group_scales, in_groups, nearest_level

Code = Literal["nf4", "int4", "int8", "fp8"]
SMALLEST_GROUP = 32  # the kernels read 16 bytes of codes with one scale
_SMALLEST_SCALE = 2.0**-100  # that of a group of zeros


def _up_to(size: int, multiple: int) -> int:
    return size + -size % multiple


class Grid(NamedTuple):
    """A weight is `(level - zero) * scale`. Both are fp32, and (rows, groups) for a matrix."""

    scales: Tensor  # values that bf16 holds exactly
    zeros: Tensor  # whole numbers from 0 to 15 in int4, and else 0


@dataclass(frozen=True)
class Packing:
    """`nf4` is QLoRA's (Dettmers et al. 2023): NormalFloats, whose scales are quantised in their turn to 8 bits.

    It has no `Grid`. The other codes have.
    """

    code: Code
    group: int  # the columns that share a scale, or 0 for all. A row's last group may be short
    symmetric: bool = False  # whether int4's zero points are all 8
    outliers: bool = False  # whether a few columns stay in bf16

    def layout(self, columns: int) -> Layout:
        code, whole = CODES.index(self.code), max(SMALLEST_GROUP, 1 << (columns - 1).bit_length())
        outliers = 0
        if self.outliers:  # these counts fill the padding of a row whose width is a multiple of 32
            outliers = min(6 if columns < 512 else 14 if columns < 2048 else 30, max(1, columns // 4))
        sizes = Layout(columns, self.group or whole, 0, 0, code, outliers)
        scales_at = _up_to(-(-columns * sizes.bits // 8), 4)
        rest_at = _up_to(scales_at + sizes.groups * (1 if self.code == "nf4" else 2), 4)
        return sizes._replace(scales_at=scales_at, rest_at=rest_at)

    def shape(self, rows: int, columns: int) -> tuple[int, int]:
        """Of the bytes. A GPU reads its memory 32 at a time and its copy engine 128, where a row can afford that."""
        layout = self.layout(columns)
        if self.code == "nf4":
            return rows, _up_to(layout.rest_at + 4, 16)
        size = layout.rest_at + (layout.groups if self.code == "int4" else 2 * layout.outliers)
        return rows, _up_to(size, 16 if columns < 512 else 32 if columns < 4096 or self.group else 128)

    def fit(self, weight: Tensor) -> Grid:
        """The finest grid that spans each group."""
        groups = in_groups(weight.float(), self.layout(weight.shape[1]).group)
        low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
        if self.code == "int4" and not self.symmetric:
            scales = _in_bf16((high - low) / 15)
            return Grid(scales, (-low / scales).round().clamp(0, 15))
        scales = _in_bf16(torch.maximum(-low, high) / LARGEST.get(CODES.index(self.code), 7.5))
        return Grid(scales, torch.full_like(scales, 8 if self.code == "int4" else 0))

    def levels(self, values: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        """The nearest to each of the values, as floats. The three broadcast together."""
        if self.code == "int4":
            return ((values / scales).round() + zeros).clamp(0, 15)
        return nearest_level(values / scales, CODES.index(self.code))

    def nearest(self, values: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        """What `pack` and then `unpack` would make of them."""
        return (self.levels(values, scales, zeros) - zeros) * scales

    def pack(
        self, weight: Tensor, device: torch.device | None = None, grid: Grid | None = None, marks: Tensor | None = None
    ) -> Tensor:
        """Round each weight to the nearest level of `grid`, by default one that is fitted to all but the outliers.

        Only a few rows at a time go to `device`, where the result is. `marks` are those of `mark_outliers`.
        """
        layout, step = self.layout(weight.shape[1]), max(1, SLAB // weight.shape[1])
        data = torch.zeros(self.shape(*weight.shape), dtype=torch.uint8, device=device or weight.device)
        for rows in (slice(at, at + step) for at in range(0, len(weight), step)):
            slab = weight.detach()[rows].to(data.device).float()
            codes, scales, rest = layout.sections(data[rows])
            if self.outliers:
                assert marks is not None
                rest.copy_(slab[:, marks.to(data.device) > 0])
                slab = slab.masked_fill(marks.to(data.device) > 0, 0)
            groups = in_groups(slab, layout.group).contiguous()
            if self.code == "nf4":
                levels = _normal_float_codes(groups, scales, rest)
            else:
                steps, zeros = (part[rows].to(data.device) for part in grid) if grid else self.fit(slab)
                levels = self.levels(groups, steps[..., None], zeros[..., None])
                scales.copy_(steps)
                if self.code == "int4":
                    rest.copy_(zeros)
            codes.copy_(self._bytes(levels.flatten(1)[:, : layout.columns]))
        return data

    def _bytes(self, levels: Tensor) -> Tensor:
        if self.code in ("int8", "fp8"):
            return levels.to(torch.int8 if self.code == "int8" else torch.float8_e4m3fn).view(torch.uint8)
        pairs = F.pad(levels.to(torch.uint8), (0, levels.shape[1] % 2))
        return pairs[:, ::2] + 16 * pairs[:, 1::2]

    def parts(self, data: Tensor, columns: int) -> tuple[Tensor, Grid]:
        """The levels, as uint8 from 0 to 15, int8 or float8_e4m3fn, and their grid."""
        codes, scales, rest = self.layout(columns).sections(data)
        if self.code == "int4":
            return torch.stack([codes & 15, codes >> 4], 2).flatten(1)[:, :columns], Grid(scales.float(), rest.float())
        levels = codes.view({"int8": torch.int8, "fp8": torch.float8_e4m3fn}[self.code])
        return levels, Grid(scales.float(), torch.zeros_like(scales, dtype=torch.float32))

    def unpack(
        self, data: Tensor, columns: int, dtype: torch.dtype = torch.float32, marks: Tensor | None = None
    ) -> Tensor:
        layout = self.layout(columns)
        weight = packed.unpack_reference(data, layout, dtype)
        if self.outliers:
            assert marks is not None
            weight[:, marks > 0] = layout.sections(data)[2].to(dtype)
        return weight


def mark_outliers(indices: Tensor, columns: int) -> Tensor:
    """A byte for each column: 0 for a usual one, and 1, 2, 3... for the outliers from left to right."""
    chosen = torch.zeros(columns, dtype=torch.bool, device=indices.device).index_fill_(0, indices.long(), True)
    return (chosen.cumsum(0) * chosen).to(torch.uint8)


def _in_bf16(scales: Tensor) -> Tensor:
    """Rounded up, so that the grid still reaches the largest weight."""
    bits = scales.clamp(min=_SMALLEST_SCALE).view(torch.int32)
    return torch.where(scales.isfinite(), ((bits + 0xFFFF) & ~0xFFFF).view(torch.float32), scales)


def _normal_float_codes(groups: Tensor, scales: Tensor, peaks: Tensor) -> Tensor:
    """It also fills in `scales` and `peaks`."""
    largest, levels = groups.abs().amax(2), packed.normal_floats(groups.device)
    peaks.copy_(largest.amax(1, keepdim=True))
    scales.copy_(((largest / peaks).nan_to_num(0).sqrt() * SCALE_STEPS).round())
    # Against the scales as they will be read, so that the two roundings do not add up.
    unit = (groups / group_scales(scales, peaks)[..., None]).nan_to_num(0)
    return torch.bucketize(unit, (levels[1:] + levels[:-1]) / 2, out_int32=True)


NF4 = Packing("nf4", 64)
