"""Rows to their experts and back, by a counting sort with no atomics.

Each expert's rows are followed by zeros up to a whole tile, so a tile of a grouped matmul has one expert and needs no
mask. The buffer has room for the worst case, so no size depends on the choices. What lies past the last expert's rows
is never read.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import Block, Pointer, Scalar, dense, launch, row_tile
from stoker.kernels.gpu.library import custom_op

_SORTERS = 64  # programs


class Groups(NamedTuple):
    places: Tensor  # (rows, active): where each choice is in the buffer, or -1
    sources: Tensor  # for each row of the buffer, its choice in flat order, or -1
    owners: Tensor  # for each tile of the buffer, its expert
    bounds: Tensor  # (experts + 1,): where each expert's rows begin, and where the last one's tiles end


@triton.jit
def _marks(chosen: Pointer, index: Block, total: Scalar, EXPERTS: tl.constexpr) -> Block:
    expert = tl.load(chosen + index, index < total, other=-1).to(tl.int32)
    return expert, (expert[:, None] == tl.arange(0, EXPERTS)[None, :]).to(tl.int32)


@triton.jit(do_not_specialize=["total", "steps"])
def _count(
    counts: Pointer, chosen: Pointer, total: Scalar, steps: Scalar, EXPERTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    found = tl.zeros((BLOCK, EXPERTS), tl.int32)
    for step in range(steps):
        found += _marks(chosen, (tl.program_id(0) * steps + step) * BLOCK + tl.arange(0, BLOCK), total, EXPERTS)[1]
    tl.store(counts + tl.program_id(0) * EXPERTS + tl.arange(0, EXPERTS), tl.sum(found, 0))


@triton.jit(do_not_specialize=["total", "steps", "count", "tile"])
def _place(
    places: Pointer, sources: Pointer, owners: Pointer, bounds: Pointer, counts: Pointer, chosen: Pointer,
    total: Scalar, steps: Scalar, count: Scalar, tile: Scalar,
    EXPERTS: tl.constexpr, BLOCK: tl.constexpr, SORTERS: tl.constexpr,
) -> None:  # fmt: skip
    each, sorter = tl.arange(0, EXPERTS), tl.arange(0, SORTERS)[:, None]
    found = tl.load(counts + sorter * EXPERTS + each[None, :], sorter < tl.num_programs(0), other=0)
    sizes = (tl.sum(found, 0) + tile - 1) // tile * tile
    ends = tl.cumsum(sizes, 0)
    if tl.program_id(0) == 0:
        tl.store(bounds, 0)
        tl.store(bounds + 1 + each, ends, each < count)
    free = ends - sizes + tl.sum(tl.where(sorter < tl.program_id(0), found, 0), 0)  # each expert's next place
    for step in range(steps):
        index = (tl.program_id(0) * steps + step) * BLOCK + tl.arange(0, BLOCK)
        expert, marks = _marks(chosen, index, total, EXPERTS)
        place = tl.sum(marks * (free[None, :] + tl.cumsum(marks, 0)), 1) - 1
        tl.store(places + index, place, index < total)
        tl.store(sources + place, index, place >= 0)
        tl.store(owners + place // tile, expert, (place >= 0) & (place % tile == 0))
        free += tl.sum(marks, 0)


def _empty_groups(chosen: Tensor, count: int, tile: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tiles, integers = chosen.numel() // tile + count, torch.int32
    owners, bounds = (chosen.new_empty(size, dtype=integers) for size in (tiles, count + 1))
    return chosen.new_empty(chosen.shape, dtype=integers), owners.new_full((tiles * tile,), -1), owners, bounds


@custom_op("group_by_expert")
def group(chosen: Tensor, count: int, tile: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the fields of `Groups`."""
    groups, total, experts = _empty_groups(chosen, count, tile), chosen.numel(), triton.next_power_of_2(max(count, 4))
    sizes = {"EXPERTS": experts, "BLOCK": 4096 // experts}
    blocks = max(1, triton.cdiv(total, sizes["BLOCK"]))
    steps = triton.cdiv(blocks, _SORTERS)
    counts, chosen = groups[0].new_empty(triton.cdiv(blocks, steps), experts), chosen.contiguous()
    launch(_count, len(counts), counts, chosen, total, steps, **sizes)
    launch(_place, len(counts), *groups, counts, chosen, total, steps, count, tile, SORTERS=_SORTERS, **sizes)
    return groups


@triton.jit(do_not_specialize=["rows"])
def _spread(
    out: Pointer, d_gates: Pointer, x: Pointer, sources: Pointer, gates: Pointer, results: Pointer, rows: Scalar,
    ACTIVE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    source = tl.load(sources + row, row < rows, other=-1).to(tl.int64)
    real = (source >= 0) & (column < WIDTH)
    values = tl.load(x + source // ACTIVE * WIDTH + column, real, other=0.0)
    if gates is not None:
        products = values.to(tl.float32) * tl.load(results + row * WIDTH + column, real, other=0.0).to(tl.float32)
        tl.store(d_gates + source, tl.sum(products, 1, keep_dims=True), source >= 0)
        values = values.to(tl.float32) * tl.load(gates + source, source >= 0, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, values, (row < rows) & (column < WIDTH))


def _spread_outputs(x: Tensor, sources: Tensor, active: int, gates: Tensor | None, _: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(sources.shape[0], x.shape[1]), x.new_empty(0) if gates is None else gates.new_zeros(gates.shape)


@custom_op("spread_rows")
def spread(
    x: Tensor, sources: Tensor, active: int, gates: Tensor | None, results: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The buffer of x's rows. With `gates`, x is the gradient of `collect(results)`, and this gives both of its."""
    (out, d_gates), tile = _spread_outputs(x, sources, active, gates, results), row_tile(x.shape[1], 4096)
    launch(
        _spread, triton.cdiv(len(out), tile["ROWS"]),
        out, None if gates is None else d_gates, x.contiguous(), sources, dense(gates), results, len(out),
        ACTIVE=active, WIDTH=x.shape[1], **tile,
    )  # fmt: skip
    return out, d_gates


@triton.jit(do_not_specialize=["rows"])
def _collect(
    out: Pointer, results: Pointer, places: Pointer, gates: Pointer, rows: Scalar,
    ACTIVE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for turn in tl.range(ACTIVE, loop_unroll_factor=2):
        place = tl.load(places + row * ACTIVE + turn, row < rows, other=-1).to(tl.int64)
        values = tl.load(results + place * WIDTH + column, (place >= 0) & (column < WIDTH), other=0.0).to(tl.float32)
        if gates is not None:
            values *= tl.load(gates + row * ACTIVE + turn, row < rows, other=0.0).to(tl.float32)
        total += values
    tl.store(out + row * WIDTH + column, total, (row < rows) & (column < WIDTH))


@custom_op("collect_rows")
def collect(results: Tensor, places: Tensor, gates: Tensor | None) -> Tensor:
    """For each row, the sum of its places in the buffer, each times its gate."""
    out, tile = results.new_empty(len(places), results.shape[1]), row_tile(results.shape[1], 2048)
    launch(
        _collect, triton.cdiv(len(out), tile["ROWS"]), out, results, places, dense(gates), len(out),
        ACTIVE=places.shape[1], WIDTH=out.shape[1], **tile,
    )  # fmt: skip
    return out


group.register_fake(_empty_groups)
spread.register_fake(_spread_outputs)
collect.register_fake(lambda results, places, gates: results.new_empty(places.shape[0], results.shape[1]))
