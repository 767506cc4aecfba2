"""FlashAttention (Dao et al. 2022; Dao 2023): attention a tile at a time, with no score ever stored.

    S = Q Kᵀ / √d        P = softmax(S) over the visible keys        O = (keep ∘ P / (1 - p)) V

    dP = keep ∘ (dO Vᵀ) / (1 - p)        δ = rowsum(dO ∘ O)        dS = P ∘ (dP - δ)
    dQ = dS K / √d        dK = dSᵀ Q / √d        dV = (keep ∘ P / (1 - p))ᵀ dO

The forward pass keeps each row's log-sum-exp, in base 2, from which the backward pass recomputes P. dQ has a kernel
that loops over the keys, and dK and dV have one that loops over the queries. That costs two more matmuls than adding
to dQ atomically would, and gives the same bits on every run.

A gate g on a row's output costs no pass of its own. The forward pass stores g O and lowers the log-sum-exp by log g,
so the backward pass finds g P in place of P. With δ divided by g, its formulas then hold as they are, and that δ is dg.

Query i stands at position i + offset, and sees the keys from starts[i] to there. Seen from a key j, those are the
queries from j - offset to before ends[j]. Tiles outside that band are never visited, and only tiles on its edge are
masked. The kernels see every operand as (batch, heads, positions, size), and GROUP query heads share a key head.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.dropout import threshold as keep_threshold
from stoker.kernels.gpu.common import (
    LOG2_E,
    Block,
    Descriptor,
    Pointer,
    Scalar,
    aligned,
    as_rows,
    contiguous,
    descriptor,
    dot_size,
    empty_aligned,
    empty_like,
    has_large_tiles,
    launch,
)
from stoker.kernels.gpu.dropout import position_hash, query_hash
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.gpu.rotary import rotate_qk, rotate_qk_backward
from stoker.kernels.gpu.rows import sum_rows
from stoker.kernels.overlap import SideStreams, on_side_stream

MAX_HEAD_SIZE = 256
_WAVE_BYTES = 2**24  # of what the programs loop over, for the heads that run together and share the L2 cache


class Tiling(NamedTuple):
    queries: int
    keys: int
    num_warps: int
    num_stages: int


# By kernel and head size, tuned on Hopper.
TILINGS = {
    ("forward", 64): Tiling(64, 64, 4, 3),
    ("dq", 64): Tiling(64, 64, 4, 2),
    ("dkv", 64): Tiling(32, 64, 4, 3),
    ("forward", 128): Tiling(64, 64, 4, 3),
    ("dq", 128): Tiling(64, 64, 4, 2),
    ("dkv", 128): Tiling(32, 64, 4, 3),
}


@triton.jit
def _load(x: Descriptor, batch: Scalar, head: Scalar, first: Scalar) -> Block:
    return x.load([batch, head, first, 0]).reshape(x.block_shape[2], x.block_shape[3])


@triton.jit
def _store(x: Descriptor, batch: Scalar, head: Scalar, first: Scalar, tile: Block) -> None:
    x.store([batch, head, first, 0], tile.to(x.dtype).reshape(1, 1, tile.shape[0], tile.shape[1]))


@triton.jit
def _dot(a: Block, b: Block, acc: Block = None) -> Block:
    return tl.dot(a.to(b.dtype), b, acc, input_precision="ieee")


@triton.jit
def _head_and_rank(tiles: Scalar, wave: Scalar) -> Scalar:
    """This program's head in the whole batch, and its tile's place among that head's, from the longest down.

    `wave` heads run at a time. The longest tiles of them all start first, so that the kernel ends on short ones.
    """
    first = tl.program_id(0) // (wave * tiles) * wave
    in_wave = tl.program_id(0) % (wave * tiles)
    heads = tl.minimum(tl.num_programs(0) // tiles - first, wave)
    return first + in_wave % heads, in_wave // heads


@triton.jit
def _query_tile(queries: Scalar, wave: Scalar, HEADS: tl.constexpr, BLOCK_M: tl.constexpr) -> Scalar:
    """This program's batch, head and first query. The last tile of a head has the most keys."""
    tiles = tl.cdiv(queries, BLOCK_M)
    batch_head, rank = _head_and_rank(tiles, wave)
    return batch_head // HEADS, batch_head % HEADS, (tiles - 1 - rank) * BLOCK_M


@triton.jit
def _visible_band(
    starts: Pointer,
    seeds: Pointer,
    batch: Scalar,
    head: Scalar,
    row: Block,
    queries: Scalar,
    salt: Scalar,
    BLOCK_N: tl.constexpr,
) -> Block:
    """Each query's start, the first tile of keys that any sees, the last start, and each query's dropout hash."""
    index = batch * queries + tl.minimum(row, queries - 1)
    start, first_key, last_start, row_hash = 0, 0, 0, 0
    if starts is not None:
        start = tl.load(starts + index)
        first_key = tl.min(start) // BLOCK_N * BLOCK_N
        last_start = tl.max(start)
    if seeds is not None:
        row_hash = query_hash(tl.load(seeds + index), salt, head)
    return start, first_key, last_start, row_hash


@triton.jit
def _load_gates(gates: Pointer, stride: Scalar, batch: Scalar, head: Scalar, row: Block, queries: Scalar) -> Block:
    return tl.load(gates + (batch.to(tl.int64) * queries + row) * stride + head, row < queries, other=1.0)


@triton.jit
def _mask_scores(s: Block, column: Block, position: Block, start: Block, STARTS: tl.constexpr) -> Block:
    visible = column[None, :] <= position[:, None]
    if STARTS:
        visible &= column[None, :] >= start[:, None]
    return tl.where(visible, s, float("-inf"))


@triton.jit(do_not_specialize=["offset", "salt", "threshold", "wave"])
def _attention_kernel(
    out: Descriptor,
    lses: Pointer,
    q: Descriptor,
    k: Descriptor,
    v: Descriptor,
    starts: Pointer,
    seeds: Pointer,
    gates: Pointer,
    gate_stride: Scalar,
    queries: Scalar,
    offset: Scalar,
    scale: Scalar,
    salt: Scalar,
    threshold: Scalar,
    keep_scale: Scalar,
    wave: Scalar,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Each program takes BLOCK_M queries of one head, and loops over their keys, BLOCK_N at a time.

    The softmax is online: when a row's maximum grows, its sum and its output so far are rescaled.
    """
    BLOCK_M: tl.constexpr = q.block_shape[2]
    BLOCK_N: tl.constexpr = k.block_shape[2]
    SIZE: tl.constexpr = k.block_shape[3]
    batch, head, first = _query_tile(queries, wave, HEADS, BLOCK_M)
    row = first + tl.arange(0, BLOCK_M)
    start, first_key, last_start, row_hash = _visible_band(starts, seeds, batch, head, row, queries, salt, BLOCK_N)

    q_tile = _load(q, batch, head, first)
    row_max = tl.full((BLOCK_M,), -1e30, tl.float32)  # finite, because a row may see nothing in its first tile
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, SIZE), tl.float32)
    for key_start in range(first_key, tl.minimum(first + BLOCK_M, queries) + offset, BLOCK_N):
        column = key_start + tl.arange(0, BLOCK_N)
        s = _dot(q_tile, _load(k, batch, head // GROUP, key_start).T)
        if (key_start + BLOCK_N - 1 > first + offset) | (key_start < last_start):
            s = _mask_scores(s, column, row + offset, start, starts is not None)
        new_max = tl.maximum(row_max, tl.max(s, 1) * (scale * LOG2_E))
        p = tl.exp2(s * (scale * LOG2_E) - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(p, 1)
        if seeds is not None:
            p = tl.where(row_hash[:, None] * position_hash(column)[None, :] >= threshold, p, 0.0)
        acc = _dot(p, _load(v, batch, head // GROUP, key_start), acc * rescale[:, None])
    if gates is not None:
        row_sum /= _load_gates(gates, gate_stride, batch, head, row, queries)
    _store(out, batch, head, first, acc * (keep_scale / row_sum)[:, None])
    tl.store(lses + (batch * HEADS + head).to(tl.int64) * queries + row, row_max + tl.log2(row_sum), row < queries)


@triton.jit(do_not_specialize=["offset", "salt", "threshold", "wave"])
def _attention_dq_kernel(
    d_q: Descriptor,
    deltas: Pointer,
    d_out: Descriptor,
    out: Descriptor,
    lses: Pointer,
    q: Descriptor,
    k: Descriptor,
    v: Descriptor,
    starts: Pointer,
    seeds: Pointer,
    gates: Pointer,
    gate_stride: Scalar,
    queries: Scalar,
    offset: Scalar,
    scale: Scalar,
    salt: Scalar,
    threshold: Scalar,
    keep_scale: Scalar,
    wave: Scalar,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """The tiling is that of the forward kernel. It also writes δ, which the kernel for dK and dV reads."""
    BLOCK_M: tl.constexpr = q.block_shape[2]
    BLOCK_N: tl.constexpr = k.block_shape[2]
    SIZE: tl.constexpr = k.block_shape[3]
    batch, head, first = _query_tile(queries, wave, HEADS, BLOCK_M)
    row = first + tl.arange(0, BLOCK_M)
    start, first_key, last_start, row_hash = _visible_band(starts, seeds, batch, head, row, queries, salt, BLOCK_N)

    q_tile = _load(q, batch, head, first)
    d_o = _load(d_out, batch, head, first)
    row_offsets = (batch * HEADS + head).to(tl.int64) * queries + row
    delta = tl.sum(d_o.to(tl.float32) * _load(out, batch, head, first).to(tl.float32), 1)
    if gates is not None:
        delta /= _load_gates(gates, gate_stride, batch, head, row, queries)
    tl.store(deltas + row_offsets, delta, row < queries)
    lse = tl.load(lses + row_offsets, row < queries, other=0.0)
    acc = tl.zeros((BLOCK_M, SIZE), tl.float32)
    for key_start in range(first_key, tl.minimum(first + BLOCK_M, queries) + offset, BLOCK_N):
        column = key_start + tl.arange(0, BLOCK_N)
        k_tile = _load(k, batch, head // GROUP, key_start)
        s = _dot(q_tile, k_tile.T)
        d_p = _dot(d_o, _load(v, batch, head // GROUP, key_start).T)
        if (key_start + BLOCK_N - 1 > first + offset) | (key_start < last_start):
            s = _mask_scores(s, column, row + offset, start, starts is not None)
        p = tl.exp2(s * (scale * LOG2_E) - lse[:, None])
        if seeds is not None:
            d_p = tl.where(row_hash[:, None] * position_hash(column)[None, :] >= threshold, d_p * keep_scale, 0.0)
        acc = _dot(p * (d_p - delta[:, None]), k_tile, acc)
    _store(d_q, batch, head, first, acc * scale)


@triton.jit(do_not_specialize=["offset", "salt", "threshold", "wave"])
def _attention_dkv_kernel(
    d_k: Descriptor,
    d_v: Descriptor,
    deltas: Pointer,
    d_out: Descriptor,
    lses: Pointer,
    q: Descriptor,
    k: Descriptor,
    v: Descriptor,
    ends: Pointer,
    seeds: Pointer,
    queries: Scalar,
    offset: Scalar,
    scale: Scalar,
    salt: Scalar,
    threshold: Scalar,
    keep_scale: Scalar,
    wave: Scalar,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Each program takes BLOCK_N keys of one head, and loops over the queries of all the heads that share them.

    Its scores are transposed, as (keys, queries).
    """
    BLOCK_M: tl.constexpr = q.block_shape[2]
    BLOCK_N: tl.constexpr = k.block_shape[2]
    SIZE: tl.constexpr = k.block_shape[3]
    batch_head, rank = _head_and_rank(tl.cdiv(queries + offset, BLOCK_N), wave)
    first = rank * BLOCK_N
    batch = batch_head // (HEADS // GROUP)
    kv_head = batch_head % (HEADS // GROUP)
    column = first + tl.arange(0, BLOCK_N)
    first_end, last_end = queries + BLOCK_M, queries
    if ends is not None:
        end = tl.load(ends + batch * (queries + offset) + tl.minimum(column, queries + offset - 1))
        first_end, last_end = tl.min(end), tl.max(end)
    column_hash = position_hash(column)

    k_tile = _load(k, batch, kv_head, first)
    v_tile = _load(v, batch, kv_head, first)
    dk_acc = tl.zeros((BLOCK_N, SIZE), tl.float32)
    dv_acc = tl.zeros((BLOCK_N, SIZE), tl.float32)
    begin = tl.maximum(first - offset, 0) // BLOCK_M
    for step in range(begin * GROUP, tl.cdiv(last_end, BLOCK_M) * GROUP):
        head = kv_head * GROUP + step % GROUP
        query_start = step // GROUP * BLOCK_M
        row = query_start + tl.arange(0, BLOCK_M)  # a row past the end has dO = 0 and δ = 0, so it adds nothing
        row_offsets = (batch * HEADS + head).to(tl.int64) * queries + row
        lse = tl.load(lses + row_offsets, row < queries, other=0.0)
        delta = tl.load(deltas + row_offsets, row < queries, other=0.0)
        q_tile = _load(q, batch, head, query_start)
        d_o = _load(d_out, batch, head, query_start)
        s = _dot(k_tile, q_tile.T)
        d_p = _dot(v_tile, d_o.T)
        if (first + BLOCK_N - 1 > query_start + offset) | (query_start + BLOCK_M > first_end):
            visible = column[:, None] <= row[None, :] + offset
            if ends is not None:
                visible &= row[None, :] < end[:, None]
            s = tl.where(visible, s, float("-inf"))
        p = tl.exp2(s * (scale * LOG2_E) - lse[None, :])
        kept = p
        if seeds is not None:
            seed = tl.load(seeds + batch * queries + row, row < queries, other=0)
            keep = column_hash[:, None] * query_hash(seed, salt, head)[None, :] >= threshold
            kept = tl.where(keep, p, 0.0)
            d_p = tl.where(keep, d_p * keep_scale, 0.0)
        dv_acc = _dot(kept, d_o, dv_acc)
        dk_acc = _dot(p * (d_p - delta[None, :]), q_tile, dk_acc)
    _store(d_k, batch, kv_head, first, dk_acc * scale)
    _store(d_v, batch, kv_head, first, dv_acc * keep_scale)


class _Operands:
    """A fused [Q | K | V] tensor as the three kernels take it. `qk`, if given, has other heads for Q and K."""

    def __init__(self, qkv: Tensor, qk: Tensor | None, kv_heads: int, offset: int, dropout: float, salt: int) -> None:
        self.batch, self.length, fused_heads, size = qkv.shape
        if size > MAX_HEAD_SIZE:
            raise ValueError(f"heads of {size} are past the attention kernel's limit of {MAX_HEAD_SIZE}")
        self.heads = fused_heads - 2 * kv_heads
        self.kv_heads = kv_heads
        self.offset = offset
        self.queries = self.length - offset
        self.q, self.k, self.v = self.split(aligned(qkv))
        if qk is not None:
            self.q, self.k = aligned(qk).split([self.heads, kv_heads], dim=2)
        self._padded_size = dot_size(size)
        self._scalars = (self.queries, offset, size**-0.5, salt, keep_threshold(dropout), 1 / (1 - dropout))

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = qkv.split([self.heads, self.kv_heads, self.kv_heads], dim=2)
        return q[:, self.offset :], k, v

    def tiling(self, kernel: str) -> Tiling:
        if has_large_tiles(self.q) and self._padded_size <= 128:
            return TILINGS[kernel, max(64, self._padded_size)]
        # These fit the 99 KiB of shared memory of any supported card.
        head_bytes = self._padded_size * self.q.element_size()
        side = min(64, max(16, 8192 // head_bytes))
        return Tiling(side, side, num_warps=4, num_stages=2 if head_bytes <= 512 else 1)

    def descriptors(self, positions: int, *tensors: Tensor) -> list[Any]:
        """Describes each tensor, to be moved `positions` positions of one head at a time."""
        return [descriptor(tensor.transpose(1, 2), (positions, self._padded_size)) for tensor in tensors]

    def launch(self, kernel: Any, heads: int, tiles: int, tiling: Tiling, *tensors: Any) -> None:
        """Runs a program for each of the `tiles` of each of a sequence's `heads`, in waves of about equal size."""
        all_heads = self.batch * heads
        head_bytes = 2 * self.length * self._padded_size * self.q.element_size() * self.heads // heads
        waves = triton.cdiv(all_heads, max(1, _WAVE_BYTES // head_bytes))
        wave = triton.cdiv(all_heads, max(1, waves))
        group = self.heads // self.kv_heads
        options = {"num_warps": tiling.num_warps, "num_stages": tiling.num_stages}
        launch(kernel, all_heads * tiles, *tensors, *self._scalars, wave, HEADS=self.heads, GROUP=group, **options)


def _gates_and_stride(gates: Tensor | None) -> tuple[Tensor | None, int | None]:
    if gates is None:
        return None, None
    rows = as_rows(gates)
    return rows, rows.stride(0)


def _ends(starts: Tensor, length: int) -> Tensor:
    """For each key, the first query that starts after it."""
    positions = torch.arange(length, device=starts.device, dtype=torch.int32).repeat(len(starts), 1)
    return torch.searchsorted(starts, positions, right=True, out_int32=True)


def _empty_outputs(qkv: Tensor, starts: Any, seeds: Any, kv_heads: int, offset: int, *_: Any) -> tuple[Tensor, Tensor]:
    batch, length, fused_heads, size = qkv.shape
    queries, heads = length - offset, fused_heads - 2 * kv_heads
    return qkv.new_empty(batch, queries, heads, size), qkv.new_empty(batch, heads, queries, dtype=torch.float32)


@custom_op("attend", fake=_empty_outputs)
def attend(
    qkv: Tensor,
    starts: Tensor | None,
    seeds: Tensor | None,
    kv_heads: int,
    offset: int,
    dropout: float,
    salt: int,
    gates: Tensor | None,
    qk: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns the output, and each row's log-sum-exp in base 2, as (batch, heads, queries)."""
    operands = _Operands(qkv, qk, kv_heads, offset, dropout, salt)
    out = empty_aligned(qkv, *operands.q.shape)
    lses = qkv.new_empty(operands.batch, operands.heads, operands.queries, dtype=torch.float32)
    tiling = operands.tiling("forward")
    o, q = operands.descriptors(tiling.queries, out, operands.q)
    k, v = operands.descriptors(tiling.keys, operands.k, operands.v)
    tiles = triton.cdiv(operands.queries, tiling.queries)
    by_query = (contiguous(starts), contiguous(seeds), *_gates_and_stride(gates))
    operands.launch(_attention_kernel, operands.heads, tiles, tiling, o, lses, q, k, v, *by_query)
    return out.contiguous(), lses


@custom_op("attend_backward", fake=lambda d_out, out, lses, qkv, *_: (empty_like(qkv), empty_like(lses)))
def attend_backward(
    d_out: Tensor,
    out: Tensor,
    lses: Tensor,
    qkv: Tensor,
    starts: Tensor | None,
    seeds: Tensor | None,
    kv_heads: int,
    offset: int,
    dropout: float,
    salt: int,
    gates: Tensor | None,
    qk: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns the gradient of qkv, and δ as (batch, heads, queries)."""
    operands = _Operands(qkv, qk, kv_heads, offset, dropout, salt)
    d_out = aligned(d_out)
    deltas = torch.empty_like(lses)
    d_qkv = empty_aligned(qkv, *qkv.shape)
    d_qkv[:, :offset, : operands.heads] = 0
    d_q, d_k, d_v = operands.split(d_qkv)
    starts, seeds = contiguous(starts), contiguous(seeds)

    tiling = operands.tiling("dq")
    dq, do, o, q = operands.descriptors(tiling.queries, d_q, d_out, aligned(out), operands.q)
    k, v = operands.descriptors(tiling.keys, operands.k, operands.v)
    tiles = triton.cdiv(operands.queries, tiling.queries)
    by_query = (starts, seeds, *_gates_and_stride(gates))
    with SideStreams(qkv.device) as streams:
        ends = None if starts is None else streams.run(_ends, starts, operands.length)
        operands.launch(
            _attention_dq_kernel, operands.heads, tiles, tiling, dq, deltas, do, o, lses, q, k, v, *by_query
        )

    tiling = operands.tiling("dkv")
    dk, dv, k, v = operands.descriptors(tiling.keys, d_k, d_v, operands.k, operands.v)
    do, q = operands.descriptors(tiling.queries, d_out, operands.q)
    tiles = triton.cdiv(operands.length, tiling.keys)
    operands.launch(_attention_dkv_kernel, kv_heads, tiles, tiling, dk, dv, deltas, do, lses, q, k, v, ends, seeds)
    return d_qkv.contiguous(), deltas


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    qkv, starts, seeds, *ctx.options, gates, _ = inputs
    ctx.save_for_backward(*output, qkv, starts, seeds, gates)
    ctx.set_materialize_grads(False)


def _gradient(ctx: Any, d_out: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    *saved, gates = ctx.saved_tensors
    arguments: tuple[Any, ...] = (*saved, *ctx.options, gates, None)
    d_qkv, deltas = attend_backward(d_out, *arguments)
    return d_qkv, None, None, None, None, None, None, None if gates is None else deltas.mT, None


attend.register_autograd(_gradient, setup_context=_save)


class NormedAttention(torch.autograd.Function):
    """QK-norm and rotary positions, then attention. Done apart, they would copy V and its gradient, and keep V twice.

    The options are `attend`'s, from `kv_heads` to `salt`, with an offset of 0.
    """

    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        gains: Tensor,
        gates: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        eps: float,
        starts: Tensor | None,
        seeds: Tensor | None,
        options: tuple[int, int, float, int],
    ) -> Tensor:
        qk = rotate_qk(qkv, cos, sin, gains, options[0], eps)
        out, lses = attend(qkv, starts, seeds, *options, gates, qk)
        ctx.save_for_backward(out, lses, qkv, qk, gains, gates, cos, sin, starts, seeds)
        ctx.eps, ctx.options = eps, options
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        out, lses, qkv, qk, gains, gates, cos, sin, starts, seeds = ctx.saved_tensors
        options: tuple[int, int, float, int] = ctx.options
        d_qkv, deltas = attend_backward(d_out, out, lses, qkv, starts, seeds, *options, gates, qk)
        partials = rotate_qk_backward(d_qkv, qkv, cos, sin, gains, options[0], ctx.eps)
        d_gains = on_side_stream(sum_rows, partials, gains.dtype).view(gains.shape)
        return d_qkv, d_gains, None if gates is None else deltas.mT, None, None, None, None, None, None
