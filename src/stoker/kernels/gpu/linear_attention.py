"""`linear_scan` in chunks (Dao and Gu 2024), with the state in registers from a row's first token to its last.

With L[i, j] the factor by which token j has faded at token i of the same chunk, and S the state before the chunk:

    O = (Q Kᵀ ∘ L) V + entering ∘ (Q S)        S ← entering[-1] S + Kᵀ (leaving ∘ V)

`entering` is how far the state has faded at each token, and `leaving` how far each token has at the chunk's end.
The gradients are the same scan with its operands exchanged, two of them run from the end:

    dQ = scan(dO, V, K)        dK = reversed scan(V, dO, Q)        dV = reversed scan(K, Q, dO)

A token's decay has the gradient Σ (q · dq - k · dk) over all tokens from there on. Over a whole row, that sum's
rounding would swamp it. So it stops at the chunk's end, and the rest is the product of the state there and its
gradient, for which dQ's pass stores each chunk's state. No other state is ever in memory.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import LOG2_E, Block, Pointer, Scalar, has_large_tiles, launch, multiprocessors
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.gpu.scan_common import Walk, fresh, my_slot, my_stretch, register, strided
from stoker.kernels.recurrence import Carried

MAX_SIZE = 256
# The lines of a chunk's table of fades. A level is the sum of decays since the chunk or the document began, in base 2.
LEVEL, DOCUMENT, ENTERING, LEAVING, LINES = map(tl.constexpr, range(5))
FORGOTTEN = tl.constexpr(-40.0)  # a stronger decay changes nothing in fp32, but would cost the levels their digits


class Tiling(NamedTuple):
    chunk: int
    columns: int  # of the output, for each program
    num_warps: int
    num_stages: int


@triton.jit
def _add_within_document(level: Block, document: Block, later_level: Block, later_document: Block) -> Block:
    return tl.where(later_document > 0, later_level, level + later_level), document + later_document


@triton.jit
def _my_fades(
    table: Pointer, stretch: Scalar, row: Scalar, head: Scalar, HEADS: tl.constexpr, CHUNK: tl.constexpr
) -> Pointer:
    """The table is (chunks, heads, LINES, CHUNK), with a spare chunk for each stretch, since they end anywhere."""
    return table + ((row // CHUNK + stretch) * HEADS + head) * (LINES * CHUNK)


@triton.jit(do_not_specialize=["length", "lanes"])
def _fades(
    table: Pointer, decay: Pointer, decay_stride: Scalar, opens: Pointer, bounds: Pointer,
    length: Scalar, lanes: Scalar, HEADS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the table. `lanes` programs share the chunks of a head."""
    stretch, mine, begin, length = my_stretch(bounds, length, lanes * HEADS)
    head, token = mine % HEADS, tl.arange(0, CHUNK)
    for first in range(mine // HEADS * CHUNK, length, lanes * CHUNK):
        row, inside = begin + first + token, first + token < length
        level, document = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
        if decay is not None:
            level = tl.load(decay + row * decay_stride + head, inside, other=0.0).to(tl.float32)
            level = tl.where(level < FORGOTTEN, FORGOTTEN, level) * LOG2_E
        if opens is not None:
            document = tl.load(opens + row, inside, other=False).to(tl.float32)
        level, document = tl.associative_scan((tl.where(document > 0, 0.0, level), document), 0, _add_within_document)
        last = tl.sum(tl.where(token == CHUNK - 1, level, 0.0))
        at = _my_fades(table, stretch, begin + first, head, HEADS, CHUNK) + token
        tl.store(at + LEVEL * CHUNK, level)
        tl.store(at + DOCUMENT * CHUNK, document)
        tl.store(at + ENTERING * CHUNK, tl.where(document == 0, tl.exp2(level), 0.0))
        tl.store(at + LEAVING * CHUNK, tl.where(document == tl.max(document), tl.exp2(last - level), 0.0))


@triton.jit
def _tile(x: Pointer, stride: tl.constexpr, row: Scalar, token: Block, column: Block) -> Pointer:
    """With a constant stride, a thread's addresses share one register."""
    return x + row * stride + (token[:, None].to(tl.int64) * stride + column[None, :])


@triton.jit
def _dot(a: Block, b: Block, total: Block = None) -> Block:
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit(do_not_specialize=["length"])
def _scan_chunks(
    out: Pointer, q: Pointer, q_stride: tl.constexpr, k: Pointer, k_stride: tl.constexpr,
    v: Pointer, v_stride: tl.constexpr, table: Pointer, opens: Pointer, bounds: Pointer, length: Scalar,
    state: Pointer, slots: Pointer, slot_stride: Scalar,
    dots: Pointer, states: Pointer, partner: Pointer, partner_stride: tl.constexpr,
    HEADS: tl.constexpr, QK_SHARE: tl.constexpr, V_SHARE: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    REVERSED: tl.constexpr, RAGGED: tl.constexpr,
    CHUNK: tl.constexpr, INNER: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """A program has some columns of one head. QK_SHARE and V_SHARE heads share one of those operands' heads.

    For the decay's gradient, `dots` gets each output's product with `partner`, which is laid out like v. A forward
    scan then writes `states`, and a reversed one reads them.
    """
    ACROSS: tl.constexpr = (VALUES + COLUMNS - 1) // COLUMNS
    stretch, mine, begin, length = my_stretch(bounds, length, HEADS * ACROSS)
    if length == 0:
        return
    head, chunks = mine // ACROSS, tl.cdiv(length, CHUNK)
    token, key, column = tl.arange(0, CHUNK), tl.arange(0, INNER), mine % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    qk_column, v_column = head // QK_SHARE * KEYS + key, head // V_SHARE * VALUES + column
    s = tl.zeros((INNER, COLUMNS), tl.float32)
    if state is not None:
        slot, counts = my_slot(state, slots, slot_stride, opens, begin)
        cell = (head * KEYS + key[:, None]) * VALUES + column[None, :]
        in_state = (key[:, None] < KEYS) & (column[None, :] < VALUES)
        s = tl.load(slot + cell, in_state & counts, other=0.0)

    for turn in tl.range(chunks, num_stages=STAGES):
        chunk = chunks - 1 - turn if REVERSED else turn
        row, left = begin + chunk * CHUNK, length - chunk * CHUNK
        inside = token < (left if RAGGED else CHUNK)
        has_key, has_value = inside[:, None] & (key[None, :] < KEYS), inside[:, None] & (column[None, :] < VALUES)
        q_tile = tl.load(_tile(q, q_stride, row, token, qk_column), has_key, other=0.0)
        k_tile = tl.load(_tile(k, k_stride, row, token, qk_column), has_key, other=0.0)
        v_tile = tl.load(_tile(v, v_stride, row, token, v_column), has_value, other=0.0)
        rounded = s.to(q_tile.dtype)
        scores, mixed = _dot(q_tile, k_tile.T), _dot(q_tile, rounded)
        visible = token[:, None] <= token[None, :] if REVERSED else token[:, None] >= token[None, :]
        written = v_tile
        if table is not None:
            fades = _my_fades(table, stretch, row, head, HEADS, CHUNK)
            at = fades + token
            level = tl.load(at + LEVEL * CHUNK)
            scores *= tl.exp2(level[None, :] - level[:, None] if REVERSED else level[:, None] - level[None, :])
            if opens is not None:
                document = tl.load(at + DOCUMENT * CHUNK)
                visible &= document[:, None] == document[None, :]
            mixed *= tl.load(at + (LEAVING if REVERSED else ENTERING) * CHUNK)[:, None]
            written = (v_tile * tl.load(at + (ENTERING if REVERSED else LEAVING) * CHUNK)[:, None]).to(v_tile.dtype)
            s *= tl.load(fades + ENTERING * CHUNK + CHUNK - 1)
        if dots is not None:
            other = tl.load(_tile(partner, partner_stride, row, token, v_column), has_value, other=0.0).to(tl.float32)
            place = tl.program_id(0).to(tl.int64) * chunks + chunk
            kept = states + place * (INNER * COLUMNS) + key[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
            if REVERSED:
                beyond = tl.sum(mixed * other) + tl.sum(s * tl.load(kept).to(tl.float32))
            else:
                tl.store(kept, rounded)
        mixed = _dot(tl.where(visible, scores, 0.0).to(v_tile.dtype), v_tile, mixed)
        s = _dot(k_tile.T, written, s)
        tl.store(_tile(out, HEADS * VALUES, row, token, head * VALUES + column), mixed, has_value)
        if dots is not None:
            products = tl.sum(mixed * other, 1)
            if REVERSED:
                products = tl.where(token == CHUNK - 1, beyond, 0.0) - products
            tl.store(dots + place * CHUNK + token, products)
    if state is not None:
        tl.store(slot + cell, s, in_state)


def _tiling(walk: Walk, q: Tensor, v: Tensor, heads: int) -> Tiling:
    """The chunk depends on neither operand's size, since all of a call's scans share one table."""
    inner, columns = (max(16, triton.next_power_of_2(x.shape[3])) for x in (q, v))
    if max(inner, columns) > MAX_SIZE:
        raise ValueError(f"heads of {max(q.shape[3], v.shape[3])} are past the scan kernel's limit of {MAX_SIZE}")
    if walk.decoding:
        return Tiling(16, min(columns, 32 if q.element_size() > 2 else 64), 4, 1)
    if not has_large_tiles(q):
        return Tiling(64 // q.element_size(), min(columns, 32), 4, 2 if inner <= 128 else 1)
    crowded = walk.stretches * heads * triton.cdiv(columns, 32) > multiprocessors(q)
    return Tiling(64, min(columns, 64 if crowded and inner <= 128 else 32), 4, 3 if inner <= 128 else 2)


class _Call:
    """The table of fades, and the scans that use it."""

    def __init__(self, q: Tensor, v: Tensor, decay: Tensor | None, context: Tensor | Carried | None) -> None:
        self.walk, self.heads = Walk.of(v, context), v.shape[2]
        self.chunk = _tiling(self.walk, q, v, self.heads).chunk
        self.chunks, self.table = triton.cdiv(v.shape[1], self.chunk), None
        self.ragged = isinstance(context, Carried) or v.shape[1] % self.chunk > 0
        if decay is not None or context is not None:
            entries = v.shape[0] * v.shape[1] // self.chunk + self.walk.stretches
            self.table = v.new_empty(entries, self.heads, LINES.value, self.chunk, dtype=torch.float32)
            lanes = min(self.chunks, triton.cdiv(32 * multiprocessors(v), self.walk.stretches * self.heads))
            launch(
                _fades, self.walk.stretches * self.heads * lanes,
                self.table, *((None, 0) if decay is None else strided(decay)), *self.walk.where, lanes,
                HEADS=self.heads, CHUNK=self.chunk, num_warps=1,
            )  # fmt: skip

    def shape(self, q: Tensor, v: Tensor) -> tuple[Tiling, int, int]:
        """The tiling, the programs for each head, and the rows of each one's state."""
        tiling = _tiling(self.walk, q, v, self.heads)
        return tiling, triton.cdiv(v.shape[3], tiling.columns), max(16, triton.next_power_of_2(q.shape[3]))

    def scan(
        self, q: Tensor, k: Tensor, v: Tensor, reverse: bool = False, extra: tuple[Tensor, Tensor, Tensor] | None = None
    ) -> Tensor:
        """`extra` is the kernel's dots, states and partner."""
        out, (tiling, across, inner) = v.new_empty(*v.shape[:2], self.heads, v.shape[3]), self.shape(q, v)
        launch(
            _scan_chunks, self.walk.stretches * self.heads * across,
            out, *strided(q, k, v), self.table, *self.walk.where, *self.walk.memory,
            *((None, None, None, 0) if extra is None else (*extra[:2], *strided(extra[2]))),
            HEADS=self.heads, QK_SHARE=self.heads // q.shape[2], V_SHARE=self.heads // v.shape[2],
            KEYS=q.shape[3], VALUES=v.shape[3], REVERSED=reverse, RAGGED=self.ragged,
            CHUNK=self.chunk, INNER=inner, COLUMNS=tiling.columns, STAGES=tiling.num_stages, num_warps=tiling.num_warps,
        )  # fmt: skip
        return out


def resume(q: Tensor, k: Tensor, v: Tensor, decay: Tensor | None, carried: Carried) -> Tensor:
    return _Call(q, v, decay, carried).scan(q, k, v)


@custom_op("linear_scan")
def forward(q: Tensor, k: Tensor, v: Tensor, decay: Tensor | None, opens: Tensor | None) -> Tensor:
    return _Call(q, v, decay, opens).scan(q, k, v)


@custom_op("linear_scan_backward")
def backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor | None, opens: Tensor | None
) -> list[Tensor]:
    call, (batch, length, heads, _) = _Call(q, v, decay, opens), v.shape
    for_q, for_k, d_decay = None, None, []
    if decay is not None:
        tiling, across, inner = call.shape(v, k)
        dots = v.new_empty(2, batch, heads, across, call.chunks, call.chunk, dtype=torch.float32)
        states = v.new_empty(*dots.shape[1:5], inner, tiling.columns)
        for_q, for_k = (dots[0], states, q), (dots[1], states, k)
    d_q, d_k = call.scan(d_out, v, k, False, for_q), call.scan(v, d_out, q, True, for_k)
    if heads != q.shape[2]:
        d_q, d_k = (d.unflatten(2, (q.shape[2], -1)).sum(3) for d in (d_q, d_k))
    if decay is not None:
        sums = dots.sum((0, 3)).flip(3).cumsum(3).flip(3).flatten(2)[..., :length].mT
        unused = decay < FORGOTTEN.value if opens is None else opens[..., None] | (decay < FORGOTTEN.value)
        d_decay = [fresh(decay).copy_(sums).masked_fill_(unused, 0)]
    return [d_q, d_k, call.scan(k, q, d_out, True), *d_decay]


register(forward, backward, shaped_like=2)
