"""Attention over a paged cache of keys and values (Kwon et al. 2023), for inference."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.kernels.backend import runs_triton
from stoker.kernels.packed import round_rows

_GATHERED = 2**14  # the reference copies about this many tokens out of the cache at a time


class _Group(NamedTuple):
    """Rows that the reference attends together, as (sequences, queries)."""

    rows: slice
    cells: Tensor  # (sequences, keys): where the keys are in the cache
    visible: Tensor | None  # (sequences, 1, queries, keys); None: all of them


@dataclass(frozen=True)
class Pages:
    """Where a batch of new tokens stand, for all layers. Each token is a row, and each sequence has a slot.

    Position p of the sequence in slot s is cell `table[s, p // block_size] * block_size + p % block_size` of the
    cache. The last rows form `runs`: consecutive positions of one sequence, which read its cache together.
    """

    table: Tensor  # (slots, blocks) int32
    slots: Tensor  # (rows,) int32
    positions: Tensor  # (rows,) int32
    block_size: int
    runs: tuple[int, ...] = ()  # their lengths
    window: int = 0  # how many positions a token sees, itself included; 0: all before it
    tiles: dict[int, Tensor] = field(default_factory=dict, repr=False)  # the kernel's cuts of the runs, by size

    def __post_init__(self) -> None:
        if any(
            part.dtype != torch.int32 or not part.is_contiguous() for part in (self.table, self.slots, self.positions)
        ):
            raise ValueError("table, slots and positions must be contiguous int32")
        if self.slots.shape != self.positions.shape or self.singles < 0 or min(self.runs, default=1) < 1:
            raise ValueError("slots and positions must have an entry for each row, and runs must lie within the rows")

    def after(self, first_cell: int, length: int) -> "Pages":
        """With `length` cells from `first_cell`, a multiple of the block size, before the start of every sequence."""
        size = math.gcd(length, self.block_size)  # they must fill whole blocks, so the blocks may have to be cut
        parts = torch.arange(self.block_size // size, dtype=torch.int32, device=self.table.device)
        shared = torch.arange(first_cell // size, (first_cell + length) // size, dtype=torch.int32, device=parts.device)
        own = (self.table[..., None] * len(parts) + parts).flatten(1)
        table = torch.cat([shared.expand(len(own), -1), own], 1)
        return replace(self, table=table, positions=self.positions + length, block_size=size)

    @cached_property
    def singles(self) -> int:
        """The number of rows before the runs."""
        return len(self.slots) - sum(self.runs)

    def _cells(self, slots: Tensor, positions: Tensor) -> Tensor:
        return self.table[slots, positions // self.block_size].long() * self.block_size + positions % self.block_size

    @cached_property
    def new_cells(self) -> Tensor:
        return self._cells(self.slots, self.positions)

    @cached_property
    def groups(self) -> list[_Group]:
        positions, groups, first = self.positions.tolist(), [], 0
        together = max(1, _GATHERED // (1 + max(positions[: self.singles], default=0)))
        shapes = [(min(together, self.singles - at), 1) for at in range(0, self.singles, together)]
        for sequences, queries in [*shapes, *((1, run) for run in self.runs)]:
            rows = slice(first, first := first + sequences * queries)
            low, high, mine = min(positions[rows]), max(positions[rows]), self.positions[rows].view(sequences, -1, 1)
            keys = torch.arange(max(0, low + 1 - self.window) if self.window else 0, high + 1, device=mine.device)
            visible = keys <= mine
            if self.window:
                visible &= keys > mine - self.window
            # Past a sequence's end the cache may hold NaN, which no mask hides, so its last token stands in.
            cells = self._cells(self.slots[rows][::queries, None], torch.minimum(keys, mine[:, -1]))
            groups.append(_Group(rows, cells, None if low == high else visible[:, None]))
        return groups


def tile_runs(first: int, runs: Iterable[int], size: int) -> list[tuple[int, int]]:
    """Runs from row `first` on, as tiles of (first row, rows). A run's last tile has the most keys, so it leads."""
    tiles = []
    for run in runs:
        tiles += [(first + at, min(size, run - at)) for at in range(0, run, size)]
        first += run
    return tiles[::-1]


def paged_attend(
    qkv: Tensor, cache: Tensor, pages: Pages, scales: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """Store the rows' keys and values in `cache`, and then attend each row over its sequence up to itself.

    qkv: (rows, heads + 2 kv_heads, size). cache: (cells, 2 kv_heads, size), keys before values. Returns
    (rows, heads, size). It has no gradient. A cache of int8 has `scales`: (cells, 2 kv_heads) in fp32.
    In a cache of (cells, 1, size), that one vector is every head's key and value. `scale` is the scores'.
    """
    dtype = qkv.dtype if scales is None else torch.int8
    if qkv.dim() != 3 or cache.dim() != 3 or (cache.shape[2], cache.dtype) != (qkv.shape[2], dtype):
        raise ValueError("qkv and cache must have three dimensions, one head size and one dtype, or int8 with scales")
    if scales is not None and (scales.shape, scales.dtype, scales.is_contiguous()) != (cache.shape[:2], torch.float, 1):
        raise ValueError("scales must be contiguous fp32, with one for each head of each cell")
    heads, kv_heads = qkv.shape[1] - cache.shape[1], max(1, cache.shape[1] // 2)
    if heads < 1 or cache.shape[1] not in (1, 2 * kv_heads) or heads % kv_heads or not cache.is_contiguous():
        raise ValueError(f"a cache of the shape {tuple(cache.shape)} does not fit {qkv.shape[1]} fused heads")
    if len(qkv) != len(pages.slots):
        raise ValueError(f"pages describes {len(pages.slots)} rows, and qkv has {len(qkv)}")
    if runs_triton(qkv):
        from stoker.kernels.gpu.paged import attend

        return attend(qkv, cache, pages, scales, scale or qkv.shape[2] ** -0.5)
    return paged_attend_reference(qkv, cache, pages, scales, scale)


def store(cache: Tensor, scales: Tensor | None, cells: Tensor | slice, heads: Tensor) -> None:
    if scales is not None:
        heads, units = round_rows(heads)
        scales[cells] = units[..., 0].float()
    cache[cells] = heads.to(cache.dtype)


def paged_attend_reference(
    qkv: Tensor, cache: Tensor, pages: Pages, scales: Tensor | None = None, scale: float | None = None
) -> Tensor:
    heads, size = qkv.shape[1] - cache.shape[1], qkv.shape[2]
    store(cache, scales, pages.new_cells, qkv[:, heads:])
    mixed, attend = [], partial(F.scaled_dot_product_attention, scale=scale)
    for rows, cells, visible in pages.groups:
        q = qkv[rows, :heads].view(len(cells), -1, heads, size).transpose(1, 2)
        kv = cache.index_select(0, cells.view(-1)).view(*cells.shape, -1, size)
        kv = (kv if scales is None else (kv * scales[cells][..., None]).to(q.dtype)).transpose(1, 2)
        k, v = kv.chunk(2, dim=1) if kv.shape[1] > 1 else (kv, kv)
        if q.shape[2] == 1:  # the heads that share keys pass as queries of one head, which reads them once
            mixed.append(attend(q.view(*k.shape[:2], -1, size), k, v, visible).flatten(1, 2))
        else:
            mixed.append(attend(q, k, v, visible, enable_gqa=True)[0].transpose(0, 1))
    return mixed[0] if len(mixed) == 1 else torch.cat(mixed)


cut = tile_runs
