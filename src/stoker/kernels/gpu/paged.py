"""Paged attention: the online softmax of `flash.py`, with each key's address read from a block table.

A program takes one key and value head, and a tile of rows times the query heads that share it. In decoding a
tile is one row, and a few rows would leave most of the GPU idle. Their keys are then split among several programs
(Dao et al. 2023, Flash-Decoding), whose outputs o and log-sum-exps l a second kernel joins:

    O = Σ 2^l o / Σ 2^l

An 8-bit cache has a scale for each head of each token. Those of the keys go on the scores, and those of the values on
the probabilities. No launch depends on how long a sequence is, so one CUDA graph serves every length.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.attention import MAX_HEAD_SIZE
from stoker.kernels.gpu.common import LOG2_E, Pointer, Scalar, has_large_shared_memory, launch, multiprocessors
from stoker.kernels.gpu.quantize_rows import INT8_STEP, magnitude, to_levels, unit_of
from stoker.kernels.paged import Pages, tile_runs
from stoker.pinning import upload

MAX_SHARED_SIZE = 1024
MAX_SPLITS = 32
PROGRAMS_PER_MULTIPROCESSOR = 4  # keys are split until there are this many


@triton.jit(do_not_specialize=["blocks"])
def _store(
    cache: Pointer, scales: Pointer, qkv: Pointer, table: Pointer, slots: Pointer, positions: Pointer, blocks: Scalar,
    Q: tl.constexpr, KV: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Q and KV are a row's heads of each."""
    row, head, element = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    position = tl.load(positions + row)
    block = tl.load(table + tl.load(slots + row) * blocks + position // BLOCK)
    cell = block.to(tl.int64) * BLOCK + position % BLOCK
    inside = (head < KV) & (element < SIZE)
    values = tl.load(qkv + (row * (Q + KV) + Q + head) * SIZE + element, inside, other=0.0)
    if scales is not None:
        unit = unit_of(tl.max(magnitude(values.to(tl.float32)), 1, keep_dims=True), tl.int8)
        tl.store(scales + cell * KV + head, unit, head < KV)
        values = to_levels(values.to(tl.float32), unit, tl.int8)
    tl.store(cache + (cell * KV + head) * SIZE + element, values, inside)


@triton.jit(do_not_specialize=["blocks", "splits"])
def _attend(
    out: Pointer, lses: Pointer, qkv: Pointer, cache: Pointer, scales: Pointer, table: Pointer, slots: Pointer,
    positions: Pointer, tiles: Pointer, blocks: Scalar, splits: Scalar, scale: Scalar,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, CACHED: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    BLOCK: tl.constexpr, WINDOW: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """out: (rows, heads, splits, size). tiles: each one's first row and its count; without it, each row is one.

    KV_HEADS is the number of programs that share a row's heads. Several of them may read one head of the cache, and
    all do if only one vector is CACHED for each token.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    READERS: tl.constexpr = KV_HEADS // ((CACHED + 1) // 2)
    kv_head, part = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    first, count, split = part // splits, 1, part % splits
    if tiles is not None:
        first, count = tl.load(tiles + 2 * first), tl.load(tiles + 2 * first + 1)
    opening, my_blocks = tl.load(positions + first), table + tl.load(slots + first) * blocks
    if tiles is not None:
        opening = tl.where(count > 0, opening, 0)  # a tile that pads a graph reads no keys

    lane, element = tl.arange(0, M), tl.arange(0, PADDED)[None, :]
    token, head = lane // GROUP, kv_head * GROUP + lane % GROUP
    row, position = (first + token).to(tl.int64), opening + token
    mine = (token < count)[:, None] & (element < SIZE)
    q = tl.load(qkv + (row * (HEADS + CACHED) + head)[:, None] * SIZE + element, mine, other=0.0)

    low = 0
    if WINDOW:
        low = tl.maximum(opening + 1 - WINDOW, 0)
    span = tl.cdiv(opening + count - low, splits * N) * N
    begin = low + split * span
    end = tl.minimum(begin + span, opening + count)

    top = tl.full((M,), -1e30, tl.float32)  # finite, because a row may see nothing in its first tile
    total = tl.zeros((M,), tl.float32)
    mixed = tl.zeros((M, PADDED), tl.float32)
    for at in range(begin, end, N):
        column = at + tl.arange(0, N)
        cell = tl.load(my_blocks + column // BLOCK, column < end, other=0).to(tl.int64) * BLOCK + column % BLOCK
        key, to_value = cell * CACHED + kv_head // READERS * (CACHED > 1), CACHED // 2
        keys, stored = cache + key[:, None] * SIZE + element, (column < end)[:, None] & (element < SIZE)
        k = tl.load(keys, stored, other=0.0).to(q.dtype)
        s = tl.dot(q, k.T, input_precision="ieee")
        if scales is not None:
            s *= tl.load(scales + key, column < end, other=0.0)[None, :]
        visible = column[None, :] <= position[:, None]
        if WINDOW:
            visible &= column[None, :] > position[:, None] - WINDOW
        s = tl.where(visible, s * (scale * LOG2_E), float("-inf"))
        new_top = tl.maximum(top, tl.max(s, 1))
        p, fade = tl.exp2(s - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * fade + tl.sum(p, 1)
        v = tl.load(keys + to_value * SIZE, stored, other=0.0).to(q.dtype) if CACHED > 1 else k
        if scales is not None:  # the values' peaks, since times the scales themselves p would underflow in fp16
            p *= tl.load(scales + key + to_value, column < end, other=0.0)[None, :] * (1 / INT8_STEP)
        mixed = tl.dot(p.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")

    if scales is not None:
        mixed *= INT8_STEP
    total = tl.where(total == 0, 1.0, total)  # a split past the sequence's end
    result = (row * HEADS + head) * splits + split
    tl.store(out + result[:, None] * SIZE + element, mixed / total[:, None], mine)
    if lses is not None:
        tl.store(lses + result, top + tl.log2(total), token < count)


@triton.jit(do_not_specialize=["splits"])
def _join(
    out: Pointer, parts: Pointer, lses: Pointer, splits: Scalar,
    SIZE: tl.constexpr, PADDED: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    head, split, element = tl.program_id(0), tl.arange(0, SPLITS)[:, None], tl.arange(0, PADDED)[None, :]
    part = head * splits + split
    lse = tl.load(lses + part, split < splits, other=float("-inf"))
    o = tl.load(parts + part * SIZE + element, (split < splits) & (element < SIZE), other=0.0)
    weight = tl.exp2(lse - tl.max(lse))
    tl.store(out + head * SIZE + element, tl.sum(o * weight, 0, keep_dims=True) / tl.sum(weight), element < SIZE)


def _padded(size: int) -> int:
    return max(16, triton.next_power_of_2(size))


class _Tiling(NamedTuple):
    group: int  # the query heads that one program takes
    decoding: int  # the queries that a program holds for a single row
    running: int  # and for the rows of a run
    keys: int


@lru_cache
def _tiling(heads: int, cached: int, size: int, dtype: torch.dtype, device: torch.device | None) -> _Tiling:
    """Queries and keys both pass through shared memory. In 99 KiB, wide heads leave room for only a few queries."""
    head_bytes = _padded(size) * dtype.itemsize
    side = min(64, max(16, 16384 // head_bytes))
    sharing = heads // (cached // 2) if cached > 1 else heads
    most = max(64, triton.next_power_of_2(sharing))
    if not has_large_shared_memory(device):
        most = min(128, 32768 // head_bytes) if head_bytes <= 2048 else 4
    group = max(count for count in range(1, min(most, sharing if cached > 1 else 16) + 1) if sharing % count == 0)
    decoding, running = (min(most, max(least, triton.next_power_of_2(group))) for least in (16, side))
    return _Tiling(group, decoding, running, side)


def tile_rows(heads: int, cached: int, size: int, dtype: torch.dtype, device: torch.device | None = None) -> int:
    """The rows of a run that one program takes, by default on the current GPU."""
    tiling = _tiling(heads, cached, size, dtype, device)
    return tiling.running // tiling.group


def _tiles(pages: Pages, size: int) -> Tensor:
    if size not in pages.tiles:
        tiles = torch.tensor(tile_runs(pages.singles, pages.runs, size), dtype=torch.int32)
        pages.tiles[size] = upload(tiles, pages.table.device)
    return pages.tiles[size]


def attend(qkv: Tensor, cache: Tensor, pages: Pages, scales: Tensor | None, scale: float) -> Tensor:
    qkv, (rows, fused, size), cached = qkv.contiguous(), qkv.shape, cache.shape[1]
    if size > (limit := MAX_HEAD_SIZE if cached > 1 else MAX_SHARED_SIZE):
        raise ValueError(f"heads of {size} are past the attention kernel's limit of {limit}")
    heads, padded = fused - cached, _padded(size)
    tiling = _tiling(heads, cached, size, qkv.dtype, qkv.device)
    out, kv_heads = qkv.new_empty(rows, heads, size), heads // tiling.group
    where, blocks = (pages.table, pages.slots, pages.positions), pages.table.shape[1]
    launch(
        _store, rows, cache, scales, qkv, *where, blocks, Q=heads, KV=cached, SIZE=size,
        ROWS=triton.next_power_of_2(cached), PADDED=padded, BLOCK=pages.block_size,
    )  # fmt: skip

    head_bytes = padded * qkv.element_size()
    constants = {
        "HEADS": heads, "KV_HEADS": kv_heads, "CACHED": cached, "SIZE": size, "PADDED": padded,
        "BLOCK": pages.block_size, "WINDOW": pages.window, "N": tiling.keys, "num_warps": 4 if padded <= 512 else 8,
        "num_stages": 3 if head_bytes <= 256 else 2,
    }  # fmt: skip
    if pairs := pages.singles * kv_heads:
        splits = max(1, min(MAX_SPLITS, PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(qkv) // pairs))
        parts, lses = out, None
        if splits > 1:
            parts = qkv.new_empty(pages.singles, heads, splits, size, dtype=torch.float32)
            lses = parts.new_empty(parts.shape[:-1])
        launch(
            _attend, pairs * splits, parts, lses, qkv, cache, scales, *where, None, blocks, splits, scale,
            M=tiling.decoding, **constants,
        )  # fmt: skip
        if splits > 1:
            launch(_join, pages.singles * heads, out, parts, lses, splits, SIZE=size, PADDED=padded, SPLITS=MAX_SPLITS)
    if pages.runs:
        tiles = _tiles(pages, tiling.running // tiling.group)
        launch(
            _attend, len(tiles) * kv_heads, out, None, qkv, cache, scales, *where, tiles, blocks, 1, scale,
            M=tiling.running, **constants,
        )  # fmt: skip
    return out
