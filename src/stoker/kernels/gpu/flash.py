"""FlashAttention (Dao et al. 2022; Dao 2023): attention a tile at a time, with no score ever stored.

    S = Q Kᵀ / √d        P = softmax(S) over the visible keys        O = (keep ∘ P / (1 - p)) V

    dP = keep ∘ (dO Vᵀ) / (1 - p)        δ = rowsum(dO ∘ O)        dS = P ∘ (dP - δ)
    dQ = dS K / √d        dK = dSᵀ Q / √d        dV = (keep ∘ P / (1 - p))ᵀ dO

The forward pass keeps each row's log-sum-exp, in base 2, from which the backward pass recomputes P. dQ has
a kernel that walks the keys, and dK and dV one that walks the queries. That costs two more matmuls than
adding to dQ atomically would, and gives the same bits on every run.

Query i stands at position i + offset, and sees the keys from starts[i] to there. Seen from a key j, those
are the queries from j - offset to before ends[j]. Tiles outside that band are never visited, and only
tiles on its edge are masked. All operands are (batch, heads, positions, size).
"""

import triton
import triton.language as tl

from stoker.kernels.gpu.common import LOG2_E, Block, Pointer, Scalar, Tiled
from stoker.kernels.gpu.dropout import position_word, query_word


@triton.jit
def _get(x: Tiled, batch: Scalar, head: Scalar, first: Scalar) -> Block:
    return x.load([batch, head, first, 0]).reshape(x.block_shape[2], x.block_shape[3])


@triton.jit
def _put(x: Tiled, batch: Scalar, head: Scalar, first: Scalar, tile: Block) -> None:
    x.store([batch, head, first, 0], tile.to(x.dtype).reshape(1, 1, tile.shape[0], tile.shape[1]))


@triton.jit
def _dot(a: Block, b: Block, total: Block = None) -> Block:
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def _my_queries(queries: Scalar, HEADS: tl.constexpr, TILE: tl.constexpr) -> Scalar:
    """Batch, head and first query. The last tile of a head has the most keys, so it starts first."""
    tiles = tl.cdiv(queries, TILE)
    pair = tl.program_id(0) // tiles
    return pair // HEADS, pair % HEADS, (tiles - 1 - tl.program_id(0) % tiles) * TILE


@triton.jit
def _my_band(
    starts: Pointer, keys: Pointer, batch: Scalar, head: Scalar, row: Block, queries: Scalar, salt: Scalar,
    N: tl.constexpr,
) -> Block:  # fmt: skip
    """Each query's start, the first tile of keys that any sees, the last start, and each query's dropout word."""
    mine = batch * queries + tl.minimum(row, queries - 1)
    start, lowest, highest, word = 0, 0, 0, 0
    if starts is not None:
        start = tl.load(starts + mine)
        lowest, highest = tl.min(start) // N * N, tl.max(start)
    if keys is not None:
        word = query_word(tl.load(keys + mine), salt, head)
    return start, lowest, highest, word


@triton.jit
def _hide(s: Block, column: Block, position: Block, start: Block, STARTS: tl.constexpr) -> Block:
    visible = column[None, :] <= position[:, None]
    if STARTS:
        visible &= column[None, :] >= start[:, None]
    return tl.where(visible, s, float("-inf"))


@triton.jit(do_not_specialize=["offset", "salt", "threshold"])
def attention(
    out: Tiled, lses: Pointer, q: Tiled, k: Tiled, v: Tiled, starts: Pointer, keys: Pointer,
    queries: Scalar, offset: Scalar, scale: Scalar, salt: Scalar, threshold: Scalar, boost: Scalar,
    HEADS: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    M: tl.constexpr = q.block_shape[2]
    N: tl.constexpr = k.block_shape[2]
    SIZE: tl.constexpr = k.block_shape[3]
    batch, head, first = _my_queries(queries, HEADS, M)
    row = first + tl.arange(0, M)
    start, lowest, highest, word = _my_band(starts, keys, batch, head, row, queries, salt, N)

    q_tile = _get(q, batch, head, first)
    top = tl.full((M,), -1e30, tl.float32)  # finite, because a row may see nothing in its first tile
    total = tl.zeros((M,), tl.float32)
    mixed = tl.zeros((M, SIZE), tl.float32)
    for at in range(lowest, tl.minimum(first + M, queries) + offset, N):
        column = at + tl.arange(0, N)
        s = _dot(q_tile, _get(k, batch, head // GROUP, at).T)
        if (at + N - 1 > first + offset) | (at < highest):
            s = _hide(s, column, row + offset, start, starts is not None)
        new_top = tl.maximum(top, tl.max(s, 1) * (scale * LOG2_E))
        p = tl.exp2(s * (scale * LOG2_E) - new_top[:, None])
        fade = tl.exp2(top - new_top)
        top, total = new_top, total * fade + tl.sum(p, 1)
        if keys is not None:
            p = tl.where(word[:, None] * position_word(column)[None, :] >= threshold, p, 0.0)
        mixed = _dot(p, _get(v, batch, head // GROUP, at), mixed * fade[:, None])
    _put(out, batch, head, first, mixed * (boost / total)[:, None])
    tl.store(lses + (batch * HEADS + head).to(tl.int64) * queries + row, top + tl.log2(total), row < queries)


@triton.jit(do_not_specialize=["offset", "salt", "threshold"])
def attention_dq(
    d_q: Tiled, deltas: Pointer, d_out: Tiled, out: Tiled, lses: Pointer, q: Tiled, k: Tiled, v: Tiled,
    starts: Pointer, keys: Pointer,
    queries: Scalar, offset: Scalar, scale: Scalar, salt: Scalar, threshold: Scalar, boost: Scalar,
    HEADS: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes δ, which `attention_dkv` reads."""
    M: tl.constexpr = q.block_shape[2]
    N: tl.constexpr = k.block_shape[2]
    SIZE: tl.constexpr = k.block_shape[3]
    batch, head, first = _my_queries(queries, HEADS, M)
    row = first + tl.arange(0, M)
    start, lowest, highest, word = _my_band(starts, keys, batch, head, row, queries, salt, N)

    q_tile, d_o = _get(q, batch, head, first), _get(d_out, batch, head, first)
    statistics = (batch * HEADS + head).to(tl.int64) * queries + row
    delta = tl.sum(d_o.to(tl.float32) * _get(out, batch, head, first).to(tl.float32), 1)
    tl.store(deltas + statistics, delta, row < queries)
    lse = tl.load(lses + statistics, row < queries, other=0.0)
    total = tl.zeros((M, SIZE), tl.float32)
    for at in range(lowest, tl.minimum(first + M, queries) + offset, N):
        column = at + tl.arange(0, N)
        k_tile = _get(k, batch, head // GROUP, at)
        s = _dot(q_tile, k_tile.T)
        d_p = _dot(d_o, _get(v, batch, head // GROUP, at).T)
        if (at + N - 1 > first + offset) | (at < highest):
            s = _hide(s, column, row + offset, start, starts is not None)
        p = tl.exp2(s * (scale * LOG2_E) - lse[:, None])
        if keys is not None:
            d_p = tl.where(word[:, None] * position_word(column)[None, :] >= threshold, d_p * boost, 0.0)
        total = _dot(p * (d_p - delta[:, None]), k_tile, total)
    _put(d_q, batch, head, first, total * scale)


@triton.jit(do_not_specialize=["offset", "salt", "threshold"])
def attention_dkv(
    d_k: Tiled, d_v: Tiled, deltas: Pointer, d_out: Tiled, lses: Pointer, q: Tiled, k: Tiled, v: Tiled,
    ends: Pointer, keys: Pointer,
    queries: Scalar, offset: Scalar, scale: Scalar, salt: Scalar, threshold: Scalar, boost: Scalar,
    HEADS: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """Works on transposed scores, (keys, queries), and sums over the heads that share its keys."""
    M: tl.constexpr = q.block_shape[2]
    N: tl.constexpr = k.block_shape[2]
    SIZE: tl.constexpr = k.block_shape[3]
    tiles = tl.cdiv(queries + offset, N)
    pair, first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * N
    batch, kv_head = pair // (HEADS // GROUP), pair % (HEADS // GROUP)
    column = first + tl.arange(0, N)
    lowest, highest = queries + M, queries
    if ends is not None:
        end = tl.load(ends + batch * (queries + offset) + tl.minimum(column, queries + offset - 1))
        lowest, highest = tl.min(end), tl.max(end)
    word = position_word(column)

    k_tile, v_tile = _get(k, batch, kv_head, first), _get(v, batch, kv_head, first)
    k_total = tl.zeros((N, SIZE), tl.float32)
    v_total = tl.zeros((N, SIZE), tl.float32)
    begin = tl.maximum(first - offset, 0) // M
    for turn in range(begin * GROUP, tl.cdiv(highest, M) * GROUP):
        head, at = kv_head * GROUP + turn % GROUP, turn // GROUP * M
        row = at + tl.arange(0, M)  # a row past the end has dO = 0 and δ = 0, so it adds nothing
        statistics = (batch * HEADS + head).to(tl.int64) * queries + row
        lse = tl.load(lses + statistics, row < queries, other=0.0)
        delta = tl.load(deltas + statistics, row < queries, other=0.0)
        q_tile, d_o = _get(q, batch, head, at), _get(d_out, batch, head, at)
        s = _dot(k_tile, q_tile.T)
        d_p = _dot(v_tile, d_o.T)
        if (first + N - 1 > at + offset) | (at + M > lowest):
            visible = column[:, None] <= row[None, :] + offset
            if ends is not None:
                visible &= row[None, :] < end[:, None]
            s = tl.where(visible, s, float("-inf"))
        p = tl.exp2(s * (scale * LOG2_E) - lse[None, :])
        kept = p
        if keys is not None:
            key = tl.load(keys + batch * queries + row, row < queries, other=0)
            keep = word[:, None] * query_word(key, salt, head)[None, :] >= threshold
            kept, d_p = tl.where(keep, p, 0.0), tl.where(keep, d_p * boost, 0.0)
        v_total = _dot(kept, d_o, v_total)
        k_total = _dot(p * (d_p - delta[None, :]), q_tile, k_total)
    _put(d_k, batch, kv_head, first, k_total * scale)
    _put(d_v, batch, kv_head, first, v_total * boost)
