"""Paged attention: the online softmax of `attention.py`, with each key's address read from a block table.

A program takes one key and value head, and a tile of rows times the query heads that share it. In decoding a
tile is one row, and a few rows would leave most of the GPU idle. Their keys are then split among several programs
(Dao et al. 2023, Flash-Decoding), whose outputs o and log-sum-exps l a second kernel merges:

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
from stoker.kernels.gpu.common import (
    LOG2_E,
    Pointer,
    Scalar,
    dot_size,
    has_large_shared_memory,
    launch,
    multiprocessors,
)
from stoker.kernels.gpu.quantize_rows import INT8_STEP, magnitude, quantize, scale_for
from stoker.kernels.paged import Pages, tile_runs
from stoker.pinning import upload

MAX_SHARED_SIZE = 1024  # of a latent vector that is every head's key and value
MAX_SPLITS = 32
PROGRAMS_PER_MULTIPROCESSOR = 4  # keys are split until there are this many


@triton.jit(do_not_specialize=["table_stride"])
def _store_kv_kernel(
    cache: Pointer,
    scales: Pointer,
    qkv: Pointer,
    table: Pointer,
    slots: Pointer,
    positions: Pointer,
    table_stride: Scalar,
    HEADS: tl.constexpr,
    CACHED: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    PADDED: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> None:
    """Each program copies one row's CACHED heads from qkv: (rows, HEADS + CACHED, SIZE) to its cell of the cache."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, BLOCK_H)[:, None]
    element = tl.arange(0, PADDED)[None, :]
    position = tl.load(positions + row)
    block = tl.load(table + tl.load(slots + row) * table_stride + position // PAGE_SIZE)
    cell = block.to(tl.int64) * PAGE_SIZE + position % PAGE_SIZE
    mask = (head < CACHED) & (element < SIZE)
    values = tl.load(qkv + (row * (HEADS + CACHED) + HEADS + head) * SIZE + element, mask, other=0.0)
    if scales is not None:
        scale = scale_for(tl.max(magnitude(values.to(tl.float32)), 1, keep_dims=True), tl.int8)
        tl.store(scales + cell * CACHED + head, scale, head < CACHED)
        values = quantize(values.to(tl.float32), scale, tl.int8)
    tl.store(cache + (cell * CACHED + head) * SIZE + element, values, mask)


@triton.jit(do_not_specialize=["table_stride", "splits"])
def _paged_attention_kernel(
    out: Pointer,
    lses: Pointer,
    qkv: Pointer,
    cache: Pointer,
    scales: Pointer,
    table: Pointer,
    slots: Pointer,
    positions: Pointer,
    tiles: Pointer,
    table_stride: Scalar,
    splits: Scalar,
    scale: Scalar,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    CACHED: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """out: (rows, HEADS, splits, SIZE). cache: (cells, CACHED, SIZE). tiles: each one's first row and number of rows.

    Without `tiles`, each row is a tile. A program holds BLOCK_M queries, which are a tile's rows times GROUP heads, and
    loops over its split of their keys, BLOCK_N at a time. KV_HEADS programs share a row's heads. Several of them may
    read one head of the cache, and all do if it holds only one vector for each token.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    PROGRAMS_PER_HEAD: tl.constexpr = KV_HEADS // ((CACHED + 1) // 2)
    kv_head = tl.program_id(0) % KV_HEADS
    part = tl.program_id(0) // KV_HEADS
    first, count, split = part // splits, 1, part % splits
    if tiles is not None:
        first, count = tl.load(tiles + 2 * first), tl.load(tiles + 2 * first + 1)
    first_position = tl.load(positions + first)
    block_table = table + tl.load(slots + first) * table_stride
    if tiles is not None:
        first_position = tl.where(count > 0, first_position, 0)  # a tile that pads a graph reads no keys

    lane = tl.arange(0, BLOCK_M)
    element = tl.arange(0, PADDED)[None, :]
    token, head = lane // GROUP, kv_head * GROUP + lane % GROUP
    row = (first + token).to(tl.int64)
    position = first_position + token
    q_mask = (token < count)[:, None] & (element < SIZE)
    q = tl.load(qkv + (row * (HEADS + CACHED) + head)[:, None] * SIZE + element, q_mask, other=0.0)

    low = 0
    if WINDOW:
        low = tl.maximum(first_position + 1 - WINDOW, 0)
    span = tl.cdiv(first_position + count - low, splits * BLOCK_N) * BLOCK_N
    begin = low + split * span
    end = tl.minimum(begin + span, first_position + count)

    row_max = tl.full((BLOCK_M,), -1e30, tl.float32)  # finite, because a row may see nothing in its first tile
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, PADDED), tl.float32)
    for key_start in range(begin, end, BLOCK_N):
        column = key_start + tl.arange(0, BLOCK_N)
        cell = (
            tl.load(block_table + column // PAGE_SIZE, column < end, other=0).to(tl.int64) * PAGE_SIZE
            + column % PAGE_SIZE
        )
        key = cell * CACHED + kv_head // PROGRAMS_PER_HEAD * (CACHED > 1)
        value_offset = CACHED // 2
        keys = cache + key[:, None] * SIZE + element
        kv_mask = (column < end)[:, None] & (element < SIZE)
        k = tl.load(keys, kv_mask, other=0.0).to(q.dtype)
        s = tl.dot(q, k.T, input_precision="ieee")
        if scales is not None:
            s *= tl.load(scales + key, column < end, other=0.0)[None, :]
        visible = column[None, :] <= position[:, None]
        if WINDOW:
            visible &= column[None, :] > position[:, None] - WINDOW
        s = tl.where(visible, s * (scale * LOG2_E), float("-inf"))
        new_max = tl.maximum(row_max, tl.max(s, 1))
        p = tl.exp2(s - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(p, 1)
        v = tl.load(keys + value_offset * SIZE, kv_mask, other=0.0).to(q.dtype) if CACHED > 1 else k
        if scales is not None:  # by each value's amax, since by its scale p would underflow in fp16
            p *= tl.load(scales + key + value_offset, column < end, other=0.0)[None, :] * (1 / INT8_STEP)
        acc = tl.dot(p.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")

    if scales is not None:
        acc *= INT8_STEP
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)  # a split past the sequence's end
    out_row = (row * HEADS + head) * splits + split
    tl.store(out + out_row[:, None] * SIZE + element, acc / row_sum[:, None], q_mask)
    if lses is not None:
        tl.store(lses + out_row, row_max + tl.log2(row_sum), token < count)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits_kernel(
    out: Pointer,
    parts: Pointer,
    lses: Pointer,
    splits: Scalar,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Each program merges one head of one row, from parts: (rows, heads, splits, SIZE)."""
    head = tl.program_id(0)
    split = tl.arange(0, SPLITS)[:, None]
    element = tl.arange(0, PADDED)[None, :]
    part = head * splits + split
    lse = tl.load(lses + part, split < splits, other=float("-inf"))
    o = tl.load(parts + part * SIZE + element, (split < splits) & (element < SIZE), other=0.0)
    weight = tl.exp2(lse - tl.max(lse))
    tl.store(out + head * SIZE + element, tl.sum(o * weight, 0, keep_dims=True) / tl.sum(weight), element < SIZE)


class _Tiling(NamedTuple):
    group: int  # the query heads that one program takes
    decode_queries: int  # the queries that a program holds for a single row
    prefill_queries: int  # and for the rows of a run
    keys: int


@lru_cache
def _tiling(heads: int, cached: int, size: int, dtype: torch.dtype, device: torch.device | None) -> _Tiling:
    """Queries and keys both pass through shared memory. In 99 KiB, wide heads leave room for only a few queries."""
    head_bytes = dot_size(size) * dtype.itemsize
    keys = min(64, max(16, 16384 // head_bytes))
    heads_per_kv = heads // (cached // 2) if cached > 1 else heads
    if has_large_shared_memory(device):
        max_queries = max(64, triton.next_power_of_2(heads_per_kv))
    else:
        max_queries = min(128, 32768 // head_bytes) if head_bytes <= 2048 else 4
    max_group = min(max_queries, heads_per_kv if cached > 1 else 16)
    group = max(count for count in range(1, max_group + 1) if heads_per_kv % count == 0)
    decode_queries = min(max_queries, dot_size(group))
    prefill_queries = min(max_queries, max(keys, triton.next_power_of_2(group)))
    return _Tiling(group, decode_queries, prefill_queries, keys)


def tile_rows(heads: int, cached: int, size: int, dtype: torch.dtype, device: torch.device | None = None) -> int:
    """The rows of a run that one program takes, by default on the current GPU."""
    tiling = _tiling(heads, cached, size, dtype, device)
    return tiling.prefill_queries // tiling.group


def _tiles(pages: Pages, size: int) -> Tensor:
    if size not in pages.tiles:
        tiles = torch.tensor(tile_runs(pages.decode_rows, pages.runs, size), dtype=torch.int32)
        pages.tiles[size] = upload(tiles, pages.table.device)
    return pages.tiles[size]


def paged_attend(qkv: Tensor, cache: Tensor, pages: Pages, scales: Tensor | None, scale: float) -> Tensor:
    qkv = qkv.contiguous()
    rows, fused_heads, size = qkv.shape
    cached = cache.shape[1]
    max_size = MAX_HEAD_SIZE if cached > 1 else MAX_SHARED_SIZE
    if size > max_size:
        raise ValueError(f"heads of {size} are past the attention kernel's limit of {max_size}")
    heads = fused_heads - cached
    padded = dot_size(size)
    tiling = _tiling(heads, cached, size, qkv.dtype, qkv.device)
    kv_heads = heads // tiling.group
    out = qkv.new_empty(rows, heads, size)

    addresses = (pages.table, pages.slots, pages.positions)
    table_stride = pages.table.shape[1]
    shape = {"HEADS": heads, "CACHED": cached, "SIZE": size, "PADDED": padded, "PAGE_SIZE": pages.block_size}
    block_h = triton.next_power_of_2(cached)
    launch(_store_kv_kernel, rows, cache, scales, qkv, *addresses, table_stride, BLOCK_H=block_h, **shape)

    def attend(out: Tensor, lses: Tensor | None, tiles: Tensor | None, count: int, splits: int, queries: int) -> None:
        launch(
            _paged_attention_kernel,
            count * kv_heads * splits,
            out,
            lses,
            qkv,
            cache,
            scales,
            *addresses,
            tiles,
            table_stride,
            splits,
            scale,
            KV_HEADS=kv_heads,
            WINDOW=pages.window,
            BLOCK_M=queries,
            BLOCK_N=tiling.keys,
            num_warps=4 if padded <= 512 else 8,
            num_stages=3 if padded * qkv.element_size() <= 256 else 2,
            **shape,
        )

    decode_rows = pages.decode_rows
    if decode_rows:
        splits = min(MAX_SPLITS, PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(qkv) // (decode_rows * kv_heads))
        if splits > 1:
            parts = qkv.new_empty(decode_rows, heads, splits, size, dtype=torch.float32)
            lses = parts.new_empty(parts.shape[:-1])
            attend(parts, lses, None, decode_rows, splits, tiling.decode_queries)
            launch(_merge_splits_kernel, decode_rows * heads, out, parts, lses, splits, size, padded, MAX_SPLITS)
        else:
            attend(out, None, None, decode_rows, 1, tiling.decode_queries)
    if pages.runs:
        tiles = _tiles(pages, tiling.prefill_queries // tiling.group)
        attend(out, None, tiles, len(tiles), 1, tiling.prefill_queries)
    return out
