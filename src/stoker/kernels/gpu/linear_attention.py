"""`linear_scan` in chunks (Dao and Gu 2024), with the state in registers from a row's first token to its last.

With L[i, j] the factor by which token j has decayed at token i of the same chunk, and S the state before the chunk:

    O = (Q Kᵀ ∘ L) V + from_start ∘ (Q S)        S ← from_start[-1] S + Kᵀ (to_end ∘ V)

`from_start` is the state's decay up to each token, and `to_end` is each token's decay up to the chunk's end.
The gradients are the same scan with its operands exchanged, and two of them run from the end:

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

from stoker.kernels.gpu.common import (
    LOG2_E,
    Block,
    Pointer,
    Scalar,
    dot_size,
    empty_like,
    has_large_tiles,
    launch,
    multiprocessors,
)
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.gpu.scan_common import (
    Sequences,
    fake_gradients,
    program_sequence,
    register_scan_gradient,
    state_slot,
    with_strides,
)
from stoker.kernels.paged import Carried

MAX_SIZE = 256
# The lines of a chunk's table of decays. CUMSUM is the sum of decays since the chunk or the document began, in base 2.
CUMSUM, DOCUMENT, FROM_START, TO_END, LINES = map(tl.constexpr, range(5))
MIN_DECAY = tl.constexpr(-40.0)  # a stronger decay changes nothing in fp32, but would cost the sums their digits


class Tiling(NamedTuple):
    chunk: int
    columns: int  # of the output, for each program
    num_warps: int
    num_stages: int


@triton.jit
def _add_within_document(cumsum: Block, document: Block, later_cumsum: Block, later_document: Block) -> Block:
    return tl.where(later_document > 0, later_cumsum, cumsum + later_cumsum), document + later_document


@triton.jit
def _chunk_decays(
    table: Pointer, sequence: Scalar, row: Scalar, head: Scalar, HEADS: tl.constexpr, CHUNK: tl.constexpr
) -> Pointer:
    """The table is (chunks, heads, LINES, CHUNK), with a spare chunk for each sequence, since they end anywhere."""
    return table + ((row // CHUNK + sequence) * HEADS + head) * (LINES * CHUNK)


@triton.jit(do_not_specialize=["length", "splits"])
def _decay_table_kernel(
    table: Pointer,
    decay: Pointer,
    decay_stride: Scalar,
    resets: Pointer,
    bounds: Pointer,
    length: Scalar,
    splits: Scalar,
    HEADS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Writes the table from decay: (rows, HEADS). For each head of a sequence, `splits` programs share the chunks."""
    sequence, program, begin, length = program_sequence(bounds, length, splits * HEADS)
    head, token = program % HEADS, tl.arange(0, CHUNK)
    for first in range(program // HEADS * CHUNK, length, splits * CHUNK):
        row, mask = begin + first + token, first + token < length
        cumsum = tl.zeros((CHUNK,), tl.float32)
        document = tl.zeros((CHUNK,), tl.float32)
        if decay is not None:
            cumsum = tl.load(decay + row * decay_stride + head, mask, other=0.0).to(tl.float32)
            cumsum = tl.where(cumsum < MIN_DECAY, MIN_DECAY, cumsum) * LOG2_E
        if resets is not None:
            document = tl.load(resets + row, mask, other=False).to(tl.float32)
        cumsum, document = tl.associative_scan((tl.where(document > 0, 0.0, cumsum), document), 0, _add_within_document)
        last = tl.sum(tl.where(token == CHUNK - 1, cumsum, 0.0))
        line = _chunk_decays(table, sequence, begin + first, head, HEADS, CHUNK) + token
        tl.store(line + CUMSUM * CHUNK, cumsum)
        tl.store(line + DOCUMENT * CHUNK, document)
        tl.store(line + FROM_START * CHUNK, tl.where(document == 0, tl.exp2(cumsum), 0.0))
        tl.store(line + TO_END * CHUNK, tl.where(document == tl.max(document), tl.exp2(last - cumsum), 0.0))


@triton.jit
def _tile_pointers(x: Pointer, stride: tl.constexpr, row: Scalar, token: Block, column: Block) -> Pointer:
    """With a constant stride, a thread's addresses share one register."""
    return x + row * stride + (token[:, None].to(tl.int64) * stride + column[None, :])


@triton.jit
def _dot(a: Block, b: Block, acc: Block = None) -> Block:
    return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit(do_not_specialize=["length"])
def _linear_scan_kernel(
    out: Pointer,
    q: Pointer,
    q_stride: tl.constexpr,
    k: Pointer,
    k_stride: tl.constexpr,
    v: Pointer,
    v_stride: tl.constexpr,
    table: Pointer,
    resets: Pointer,
    bounds: Pointer,
    length: Scalar,
    state: Pointer,
    slots: Pointer,
    slot_stride: Scalar,
    dots: Pointer,
    states: Pointer,
    partner: Pointer,
    partner_stride: tl.constexpr,
    HEADS: tl.constexpr,
    QK_GROUP: tl.constexpr,
    V_GROUP: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    REVERSED: tl.constexpr,
    RAGGED: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """q and k: (rows, groups, KEYS). v: (rows, groups, VALUES). out: (rows, HEADS, VALUES).

    Each program takes BLOCK_N columns of one head's state, and loops over its sequence CHUNK tokens at a time.
    QK_GROUP and V_GROUP heads share one head of those operands.

    For the decay's gradient, `dots` gets each output's product with `partner`, which is laid out like v. A forward
    scan then writes `states`, and a reversed one reads them.
    """
    COLUMN_TILES: tl.constexpr = (VALUES + BLOCK_N - 1) // BLOCK_N
    sequence, program, begin, length = program_sequence(bounds, length, HEADS * COLUMN_TILES)
    if length == 0:
        return
    head, chunks = program // COLUMN_TILES, tl.cdiv(length, CHUNK)
    token = tl.arange(0, CHUNK)
    key = tl.arange(0, BLOCK_K)
    column = program % COLUMN_TILES * BLOCK_N + tl.arange(0, BLOCK_N)
    qk_column = head // QK_GROUP * KEYS + key
    v_column = head // V_GROUP * VALUES + column
    s = tl.zeros((BLOCK_K, BLOCK_N), tl.float32)
    if state is not None:
        slot, continues = state_slot(state, slots, slot_stride, resets, begin)
        offsets = (head * KEYS + key[:, None]) * VALUES + column[None, :]
        in_state = (key[:, None] < KEYS) & (column[None, :] < VALUES)
        s = tl.load(slot + offsets, in_state & continues, other=0.0)

    for step in tl.range(chunks, num_stages=STAGES):
        chunk = chunks - 1 - step if REVERSED else step
        row, remaining = begin + chunk * CHUNK, length - chunk * CHUNK
        mask = token < (remaining if RAGGED else CHUNK)
        has_key = mask[:, None] & (key[None, :] < KEYS)
        has_value = mask[:, None] & (column[None, :] < VALUES)
        q_tile = tl.load(_tile_pointers(q, q_stride, row, token, qk_column), has_key, other=0.0)
        k_tile = tl.load(_tile_pointers(k, k_stride, row, token, qk_column), has_key, other=0.0)
        v_tile = tl.load(_tile_pointers(v, v_stride, row, token, v_column), has_value, other=0.0)
        rounded = s.to(q_tile.dtype)
        scores, acc = _dot(q_tile, k_tile.T), _dot(q_tile, rounded)
        visible = token[:, None] <= token[None, :] if REVERSED else token[:, None] >= token[None, :]
        decayed_v = v_tile
        if table is not None:
            decays = _chunk_decays(table, sequence, row, head, HEADS, CHUNK)
            line = decays + token
            cumsum = tl.load(line + CUMSUM * CHUNK)
            scores *= tl.exp2(cumsum[None, :] - cumsum[:, None] if REVERSED else cumsum[:, None] - cumsum[None, :])
            if resets is not None:
                document = tl.load(line + DOCUMENT * CHUNK)
                visible &= document[:, None] == document[None, :]
            acc *= tl.load(line + (TO_END if REVERSED else FROM_START) * CHUNK)[:, None]
            decayed_v = (v_tile * tl.load(line + (FROM_START if REVERSED else TO_END) * CHUNK)[:, None]).to(
                v_tile.dtype
            )
            s *= tl.load(decays + FROM_START * CHUNK + CHUNK - 1)
        if dots is not None:
            partner_tile = tl.load(
                _tile_pointers(partner, partner_stride, row, token, v_column), has_value, other=0.0
            ).to(tl.float32)
            chunk_index = tl.program_id(0).to(tl.int64) * chunks + chunk
            saved_state = (
                states + chunk_index * (BLOCK_K * BLOCK_N) + key[:, None] * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
            )
            if REVERSED:
                later_chunks = tl.sum(acc * partner_tile) + tl.sum(s * tl.load(saved_state).to(tl.float32))
            else:
                tl.store(saved_state, rounded)
        acc = _dot(tl.where(visible, scores, 0.0).to(v_tile.dtype), v_tile, acc)
        s = _dot(k_tile.T, decayed_v, s)
        tl.store(_tile_pointers(out, HEADS * VALUES, row, token, head * VALUES + column), acc, has_value)
        if dots is not None:
            products = tl.sum(acc * partner_tile, 1)
            if REVERSED:
                products = tl.where(token == CHUNK - 1, later_chunks, 0.0) - products
            tl.store(dots + chunk_index * CHUNK + token, products)
    if state is not None:
        tl.store(slot + offsets, s, in_state)


class _DecayGradient(NamedTuple):
    """The kernel's arguments of the same names."""

    dots: Tensor
    states: Tensor
    partner: Tensor


class _Scanner:
    """Builds one call's table of decays, and launches the scans that share it."""

    def __init__(self, q: Tensor, v: Tensor, decay: Tensor | None, context: Tensor | Carried | None) -> None:
        batch, length, self.heads, _ = v.shape
        self.sequences = Sequences.of(v, context)
        self.chunk = self.tiling(q, v).chunk
        self.chunks = triton.cdiv(length, self.chunk)
        self.ragged = isinstance(context, Carried) or length % self.chunk > 0
        self.table = None
        if decay is None and context is None:
            return
        entries = batch * length // self.chunk + self.sequences.number
        self.table = v.new_empty(entries, self.heads, LINES.value, self.chunk, dtype=torch.float32)
        programs = self.sequences.number * self.heads
        splits = min(self.chunks, triton.cdiv(32 * multiprocessors(v), programs))
        decay_rows = [None, 0] if decay is None else with_strides(decay)
        constants = {"HEADS": self.heads, "CHUNK": self.chunk, "num_warps": 1}
        launch(
            _decay_table_kernel,
            programs * splits,
            self.table,
            *decay_rows,
            *self.sequences.extents,
            splits,
            **constants,
        )

    def tiling(self, q: Tensor, v: Tensor) -> Tiling:
        """The chunk depends on neither operand's size, since all of a call's scans share one table."""
        keys, columns = dot_size(q.shape[3]), dot_size(v.shape[3])
        if max(keys, columns) > MAX_SIZE:
            raise ValueError(f"heads of {max(q.shape[3], v.shape[3])} are past the scan kernel's limit of {MAX_SIZE}")
        if self.sequences.decoding:
            return Tiling(16, min(columns, 32 if q.element_size() > 2 else 64), 4, 1)
        if not has_large_tiles(q):
            return Tiling(64 // q.element_size(), min(columns, 32), 4, 2 if keys <= 128 else 1)
        fills_gpu = self.sequences.number * self.heads * triton.cdiv(columns, 32) > multiprocessors(q)
        return Tiling(64, min(columns, 64 if fills_gpu and keys <= 128 else 32), 4, 3 if keys <= 128 else 2)

    def scan(
        self, q: Tensor, k: Tensor, v: Tensor, reverse: bool = False, for_decay: _DecayGradient | None = None
    ) -> Tensor:
        out = v.new_empty(*v.shape[:2], self.heads, v.shape[3])
        tiling = self.tiling(q, v)
        decay_arguments: list[Tensor | int | None] = [None, None, None, 0]
        if for_decay is not None:
            decay_arguments = [for_decay.dots, for_decay.states, *with_strides(for_decay.partner)]
        launch(
            _linear_scan_kernel,
            self.sequences.number * self.heads * triton.cdiv(v.shape[3], tiling.columns),
            out,
            *with_strides(q, k, v),
            self.table,
            *self.sequences.extents,
            *self.sequences.states,
            *decay_arguments,
            HEADS=self.heads,
            QK_GROUP=self.heads // q.shape[2],
            V_GROUP=self.heads // v.shape[2],
            KEYS=q.shape[3],
            VALUES=v.shape[3],
            REVERSED=reverse,
            RAGGED=self.ragged,
            CHUNK=self.chunk,
            BLOCK_K=dot_size(q.shape[3]),
            BLOCK_N=tiling.columns,
            STAGES=tiling.num_stages,
            num_warps=tiling.num_warps,
        )
        return out


def forward(q: Tensor, k: Tensor, v: Tensor, decay: Tensor | None, context: Tensor | Carried | None) -> Tensor:
    return _Scanner(q, v, decay, context).scan(q, k, v)


@custom_op("linear_scan", fake=lambda q, k, v, *_: empty_like(v))
def linear_scan(q: Tensor, k: Tensor, v: Tensor, decay: Tensor | None, resets: Tensor | None) -> Tensor:
    return forward(q, k, v, decay, resets)


@custom_op("linear_scan_backward", fake=fake_gradients)
def linear_scan_backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor | None, resets: Tensor | None
) -> list[Tensor]:
    batch, length, heads, values = v.shape
    groups, keys = q.shape[2:]
    scanner = _Scanner(q, v, decay, resets)
    for_q = for_k = None
    if decay is not None:
        block_n = scanner.tiling(v, k).columns
        chunk_grid = (batch, heads, triton.cdiv(keys, block_n), scanner.chunks)
        dots = v.new_empty(2, *chunk_grid, scanner.chunk, dtype=torch.float32)
        states = v.new_empty(*chunk_grid, dot_size(values), block_n)
        for_q, for_k = _DecayGradient(dots[0], states, q), _DecayGradient(dots[1], states, k)
    d_q = scanner.scan(d_out, v, k, for_decay=for_q)
    d_k = scanner.scan(v, d_out, q, reverse=True, for_decay=for_k)
    if heads != groups:
        d_q = d_q.unflatten(2, (groups, -1)).sum(3)
        d_k = d_k.unflatten(2, (groups, -1)).sum(3)
    if decay is None:
        return [d_q, d_k, scanner.scan(k, q, d_out, reverse=True)]

    sums_to_chunk_end = dots.sum((0, 3)).flip(3).cumsum(3).flip(3).flatten(2)[..., :length].mT
    unused = decay < MIN_DECAY.value
    if resets is not None:
        unused = resets[..., None] | unused
    d_decay = empty_like(decay).copy_(sums_to_chunk_end).masked_fill_(unused, 0)
    return [d_q, d_k, scanner.scan(k, q, d_out, reverse=True), d_decay]


register_scan_gradient(linear_scan, linear_scan_backward)
