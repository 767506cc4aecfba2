"""Where a step's tokens stand in inference: in a paged cache of keys and values (Kwon et al. 2023), and in scans."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.kernels.packed import round_rows

_GATHERED_TOKENS = 2**14  # the reference copies about this many out of the cache at a time


class _Group(NamedTuple):
    """Rows that the reference attends together, as (sequences, queries)."""

    rows: slice
    cells: Tensor  # (sequences, keys): where the keys are in the cache
    visible: Tensor | None  # (sequences, 1, queries, keys); None: all of them


@dataclass(frozen=True)
class Pages:
    """Where a batch of new tokens stand, for all layers. Each token is a row, and each sequence has a slot.

    Position p of the sequence in slot s is cell `table[s, p // block_size] * block_size + p % block_size` of the
    cache. The first rows are single tokens, as in decoding. The last rows form `runs`, as in a prefill: consecutive
    positions of one sequence, which read its cache together.
    """

    table: Tensor  # (slots, blocks) int32
    slots: Tensor  # (rows,) int32
    positions: Tensor  # (rows,) int32
    block_size: int
    runs: tuple[int, ...] = ()  # their lengths
    window: int = 0  # how many positions a token sees, itself included; 0: all before it
    tiles: dict[int, Tensor] = field(default_factory=dict, repr=False)  # the kernel's `tile_runs`, by size

    def __post_init__(self) -> None:
        for tensor in (self.table, self.slots, self.positions):
            if tensor.dtype != torch.int32 or not tensor.is_contiguous():
                raise ValueError("table, slots and positions must be contiguous int32")
        if self.slots.shape != self.positions.shape or self.decode_rows < 0 or min(self.runs, default=1) < 1:
            raise ValueError("slots and positions must have an entry for each row, and runs must lie within the rows")

    def after(self, first_cell: int, length: int) -> "Pages":
        """Puts `length` cells from `first_cell`, a multiple of the block size, before the start of every sequence."""
        size = math.gcd(length, self.block_size)  # they must fill whole blocks, so the blocks may have to be cut
        parts = torch.arange(self.block_size // size, dtype=torch.int32, device=self.table.device)
        shared = torch.arange(first_cell // size, (first_cell + length) // size, dtype=torch.int32, device=parts.device)
        blocks = (self.table[..., None] * len(parts) + parts).flatten(1)
        table = torch.cat([shared.expand(len(blocks), -1), blocks], 1)
        return replace(self, table=table, positions=self.positions + length, block_size=size)

    @cached_property
    def decode_rows(self) -> int:
        """The number of rows before the runs."""
        return len(self.slots) - sum(self.runs)

    def _cells(self, slots: Tensor, positions: Tensor) -> Tensor:
        return self.table[slots, positions // self.block_size].long() * self.block_size + positions % self.block_size

    @cached_property
    def new_cells(self) -> Tensor:
        """The cell of each row's own key and value."""
        return self._cells(self.slots, self.positions)

    @cached_property
    def groups(self) -> list[_Group]:
        """The reference's batches: several single rows at a time, and then each run."""
        positions = self.positions.tolist()
        longest = 1 + max(positions[: self.decode_rows], default=0)
        together = max(1, _GATHERED_TOKENS // longest)
        shapes = [(min(together, self.decode_rows - row), 1) for row in range(0, self.decode_rows, together)]
        shapes += [(1, run) for run in self.runs]
        groups = []
        first = 0
        for sequences, queries in shapes:
            rows = slice(first, first + sequences * queries)
            first = rows.stop
            low, high = min(positions[rows]), max(positions[rows])
            query_positions = self.positions[rows].view(sequences, -1, 1)
            first_key = max(0, low + 1 - self.window) if self.window else 0
            key_positions = torch.arange(first_key, high + 1, device=query_positions.device)
            visible = key_positions <= query_positions
            if self.window:
                visible &= key_positions > query_positions - self.window
            # Past a sequence's end the cache may hold NaN, which no mask hides, so its last token stands in.
            stored_positions = torch.minimum(key_positions, query_positions[:, -1])
            cells = self._cells(self.slots[rows][::queries, None], stored_positions)
            groups.append(_Group(rows, cells, None if low == high else visible[:, None]))
        return groups


def tile_runs(first: int, runs: Iterable[int], size: int) -> list[tuple[int, int]]:
    """Cuts the runs from row `first` on into tiles of (first row, rows). The last has the most keys, so it leads."""
    tiles = []
    for run in runs:
        tiles += [(first + offset, min(size, run - offset)) for offset in range(0, run, size)]
        first += run
    return tiles[::-1]


def store(cache: Tensor, scales: Tensor | None, cells: Tensor | slice, heads: Tensor) -> None:
    """Writes keys and values to these cells. A cache with `scales` is of int8."""
    if scales is not None:
        heads, head_scales = round_rows(heads)
        scales[cells] = head_scales[..., 0].float()
    cache[cells] = heads.to(cache.dtype)


class Stretches:
    """A step's rows, cut where the sequence changes. Make one for each step, and share it between the layers' scans.

    A slot's rows must be consecutive. The cuts are found on the device, so a graph that holds this serves any batch.
    """

    def __init__(self, pages: Pages) -> None:
        self.slots = pages.slots
        self.resets = pages.positions == 0
        self.has_runs = bool(pages.runs)
        cuts = self.slots != self.slots.roll(1)
        count = len(self.slots)
        if self.has_runs:
            count = min(count, len(pages.table))
        else:
            cuts |= self.resets  # or the rows that pad a decoding step would be scanned one after another
        cuts[:1].zero_()
        # Stretch i is the rows from bounds[i] to before bounds[i + 1]. The last ones may be empty.
        self.bounds = torch.searchsorted(cuts.cumsum(0), torch.arange(count + 1, device=cuts.device), out_int32=True)

    @cached_property
    def groups(self) -> list[tuple[slice, int]]:
        """The references' batches: the rows of neighbouring stretches of one length, and that length."""
        bounds = self.bounds.tolist()
        if bounds[-1] != len(self.slots):
            raise ValueError("the rows of each slot must be consecutive")
        groups = []
        first = 0
        for length, alike in groupby(end - begin for begin, end in pairwise(bounds) if end > begin):
            rows = slice(first, first + length * len(list(alike)))
            groups.append((rows, length))
            first = rows.stop
        return groups


class Carried(NamedTuple):
    """One layer's state for one scan, as (slots, ...) in fp32. At position 0 a slot's contents are ignored."""

    state: Tensor
    stretches: Stretches
