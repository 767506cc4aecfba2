"""Triton kernels for `convolve_and_gate` and `add_value_embeddings`. With j from 0 to the number of taps:

    y[t] = x[t] + Σ w[-1 - j] x[t - j]        g = 2 sigmoid(z),   z = x Gᵀ        dz = dg ∘ g ∘ (1 - g / 2)
    dx[t] = dy[t] + Σ w[-1 - j] dy[t + j] + dz[t] G        dw[-1 - j] = Σ x[t] dy[t + j]        dG = dzᵀ x

    v += g ∘ table[token]        dg = rowsum(dv ∘ table[token])        d_table[token] = Σ g ∘ dv

The gates' matmuls are tiny, so they run on the tiles that the convolution loads anyway. The neighbouring rows come from
the cache, so x and dy each make one trip from memory.
"""

# A kernel's tuples grow as its loops unroll.
# mypy: disable-error-code="assignment, var-annotated"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.backend import LOWEST_GATE_LOGIT
from stoker.kernels.gpu.common import (
    Block,
    Pointer,
    Scalar,
    as_rows,
    ceil_div,
    contiguous,
    dot_size,
    empty_like,
    launch,
    multiprocessors,
    row_tile,
)
from stoker.kernels.gpu.embedding import embed_backward, sort_tokens
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.gpu.rows import sum_rows
from stoker.kernels.overlap import on_side_stream

MAX_GATES = 256
# Tuned on Hopper.
FORWARD = {"BLOCK_M": 32, "BLOCK_N": 128, "num_warps": 8, "num_stages": 1}
BACKWARD = {"BLOCK_M": 16, "BLOCK_N": 32, "num_warps": 2}
PROGRAMS_PER_MULTIPROCESSOR = 8  # of the backward kernel
_LOWEST_LOGIT = tl.constexpr(LOWEST_GATE_LOGIT)


@triton.jit
def _load_tap(taps: Pointer, distance: tl.constexpr, column: Block, WIDTH: tl.constexpr, TAPS: tl.constexpr) -> Block:
    return tl.load(taps + (TAPS - 1 - distance) * WIDTH + column, column < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def _same_document(
    resets: Pointer, row: Block, rows: Scalar, length: Scalar, TAPS: tl.constexpr, STEP: tl.constexpr
) -> Block:
    """Returns a tuple of masks: whether the rows 0, 1, ... steps away are in the same document. STEP is 1 or -1."""
    position = row % length
    masks = (row < rows,)
    for distance in tl.static_range(1, TAPS):
        other = position + STEP * distance
        same = (row < rows) & (other >= 0) & (other < length)
        if resets is not None:  # the later of the two rows that this step is between
            same = ~tl.load(resets + row + STEP * distance + (STEP < 0), same, other=True)
        masks += (masks[distance - 1] & same,)
    return masks


@triton.jit(do_not_specialize=["rows", "length"])
def _convolve_and_gate_kernel(
    x: Pointer,
    y: Pointer,
    gates: Pointer,
    taps: Pointer,
    gate_weight: Pointer,
    resets: Pointer,
    rows: Scalar,
    length: Scalar,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    GATES: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """x and y: (rows, WIDTH). gates: (rows, GATES). Each program takes BLOCK_M rows, BLOCK_N columns at a time."""
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    gate = tl.arange(0, BLOCK_G)
    same = _same_document(resets, row, rows, length, TAPS, -1)
    logits = tl.zeros((BLOCK_M, BLOCK_G), tl.float32)
    for start in range(0, WIDTH, BLOCK_N):
        column = start + tl.arange(0, BLOCK_N)[None, :]
        offsets = row.to(tl.int64) * WIDTH + column
        tile = tl.load(x + offsets, same[0] & (column < WIDTH), other=0.0)
        if GATES:
            in_weight = (gate[:, None] < GATES) & (column < WIDTH)
            weight = tl.load(gate_weight + gate[:, None] * WIDTH + column, in_weight, other=0.0)
        if TAPS:
            # Each row loads the taps for itself. Sharing them would make the threads wait for each other.
            columns = tl.broadcast_to(column, BLOCK_M, BLOCK_N)
            acc = tile.to(tl.float32) * (1 + _load_tap(taps, 0, columns, WIDTH, TAPS))
            for distance in tl.static_range(1, TAPS):
                earlier = tl.load(x + offsets - distance * WIDTH, same[distance] & (column < WIDTH), other=0.0)
                acc += earlier.to(tl.float32) * _load_tap(taps, distance, columns, WIDTH, TAPS)
            tl.store(y + offsets, acc, same[0] & (column < WIDTH))
        if GATES:
            logits = tl.dot(tile, weight.T, logits, input_precision="ieee")
    if GATES:
        values = 2 * tl.sigmoid(tl.where(logits < _LOWEST_LOGIT, _LOWEST_LOGIT, logits))
        tl.store(gates + row.to(tl.int64) * GATES + gate[None, :], values, (row < rows) & (gate[None, :] < GATES))


@triton.jit(do_not_specialize=["rows", "length", "batch_stride", "token_stride", "gate_stride"])
def _gate_logits_backward_kernel(
    d_logits: Pointer,
    d_gates: Pointer,
    gates: Pointer,
    rows: Scalar,
    length: Scalar,
    batch_stride: Scalar,
    token_stride: Scalar,
    gate_stride: Scalar,
    GATES: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Writes dz as (rows, BLOCK_G), padded with zeros, so that the next kernel can feed it straight to its matmuls."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    gate = tl.arange(0, BLOCK_G)[None, :]
    mask = (row < rows) & (gate < GATES)
    g = tl.load(gates + row * GATES + gate, mask, other=0.0)
    offsets = row // length * batch_stride + row % length * token_stride + gate * gate_stride
    d_z = tl.load(d_gates + offsets, mask, other=0.0) * g * (1 - g / 2)
    tl.store(d_logits + row * BLOCK_G + gate, d_z, row < rows)


@triton.jit(do_not_specialize=["rows", "length"])
def _convolve_and_gate_backward_kernel(
    d_x: Pointer,
    partials: Pointer,
    d_y: Pointer,
    d_logits: Pointer,
    x: Pointer,
    taps: Pointer,
    gate_weight: Pointer,
    resets: Pointer,
    rows: Scalar,
    length: Scalar,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    GATES: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The programs that have the same BLOCK_N columns take turns at tiles of BLOCK_M rows.

    Each adds up its own dw above dG, into its columns of one (TAPS + GATES, WIDTH) of `partials`.
    """
    COLUMN_TILES: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    part, parts = tl.program_id(0) // COLUMN_TILES, tl.num_programs(0) // COLUMN_TILES
    column = tl.program_id(0) % COLUMN_TILES * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    gate = tl.arange(0, BLOCK_G)
    in_weight = (gate[:, None] < GATES) & (column < WIDTH)
    if GATES:
        weight = tl.load(gate_weight + gate[:, None] * WIDTH + column, in_weight, other=0.0)
    d_weight = tl.zeros((BLOCK_G, BLOCK_N), tl.float32)
    tap_rows, d_taps = (), ()
    for distance in tl.static_range(TAPS):
        tap_rows += (_load_tap(taps, distance, column, WIDTH, TAPS),)
        d_taps += (tl.zeros((BLOCK_M, BLOCK_N), tl.float32),)

    for first in range(part * BLOCK_M, rows, parts * BLOCK_M):
        row = first + tl.arange(0, BLOCK_M)[:, None]
        offsets = row.to(tl.int64) * WIDTH + column
        inside = (row < rows) & (column < WIDTH)
        # All loads come first, and none waits for another, so a tile takes one trip to memory.
        d_ys = (tl.load(d_y + offsets, inside, other=0.0),)
        for distance in tl.static_range(1, TAPS):
            d_ys += (tl.load(d_y + offsets + distance * WIDTH, (row + distance < rows) & (column < WIDTH), other=0.0),)
        same = _same_document(resets, row, rows, length, TAPS, 1)
        tile = tl.load(x + offsets, inside, other=0.0)
        if GATES:
            d_z = tl.load(d_logits + row.to(tl.int64) * BLOCK_G + gate[None, :], row < rows, other=0.0)

        acc, sums = d_ys[0].to(tl.float32), ()
        for distance in tl.static_range(TAPS):
            later = tl.where(same[distance], d_ys[distance], 0.0).to(tl.float32)
            acc += later * tap_rows[distance]
            sums += (d_taps[distance] + tile.to(tl.float32) * later,)
        d_taps = sums
        if GATES:  # rounding first keeps the compiler from moving the convolution into the matmul's layout
            acc = acc.to(tile.dtype) + tl.dot(d_z, weight, input_precision="ieee").to(tile.dtype)
            d_weight = tl.dot(d_z.T, tile, d_weight, input_precision="ieee")
        tl.store(d_x + offsets, acc, inside)

    partial = partials + part.to(tl.int64) * (TAPS + GATES) * WIDTH + column
    for distance in tl.static_range(TAPS):
        tl.store(partial + (TAPS - 1 - distance) * WIDTH, tl.sum(d_taps[distance], 0, keep_dims=True), column < WIDTH)
    if GATES:
        tl.store(partial + (TAPS + gate[:, None]) * WIDTH, d_weight, in_weight)


def _count(matrix: Tensor | None) -> int:
    return 0 if matrix is None else matrix.shape[0]


def _tile(usual: dict[str, int], gates: int) -> dict[str, int]:
    """With many gates, a tile has fewer columns, so that G's tile still fits."""
    if gates > MAX_GATES:
        raise ValueError(f"{gates} gates are past the kernels' limit of {MAX_GATES}")
    return usual | {"BLOCK_N": max(16, usual["BLOCK_N"] // max(1, dot_size(gates) // 32))}


def _operands(x: Tensor, taps: Tensor | None, gate_weight: Tensor | None, resets: Tensor | None) -> tuple[Any, ...]:
    """The arguments that both kernels take from `taps` to BLOCK_G."""
    (batch, length, width), gates = x.shape, _count(gate_weight)
    tensors = map(contiguous, (taps, gate_weight, resets))
    return *tensors, batch * length, length, width, _count(taps), gates, dot_size(gates)


def _empty_outputs(x: Tensor, taps: Tensor | None, gate_weight: Tensor | None, *_: Any) -> tuple[Tensor, Tensor]:
    y = x.new_empty(0 if taps is None else x.shape)
    return y, x.new_empty(*x.shape[:2], _count(gate_weight), dtype=torch.float32)


@custom_op("convolve_and_gate", fake=_empty_outputs)
def convolve_and_gate(
    x: Tensor, taps: Tensor | None, gate_weight: Tensor | None, resets: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns y, which is empty without taps, and the gates."""
    y, gates = _empty_outputs(x, taps, gate_weight)
    programs = triton.cdiv(x.shape[0] * x.shape[1], FORWARD["BLOCK_M"])
    operands = _operands(x, taps, gate_weight, resets)
    launch(_convolve_and_gate_kernel, programs, x.contiguous(), y, gates, *operands, **_tile(FORWARD, gates.shape[2]))
    return y, gates


def _gate_logits_backward(d_gates: Tensor, gates: Tensor, dtype: torch.dtype) -> Tensor:
    batch, length, count = gates.shape
    d_logits = gates.new_empty(batch * length, dot_size(count), dtype=dtype)
    block_m = max(1, 1024 // dot_size(count))
    sizes = (len(d_logits), length, *d_gates.stride(), count, dot_size(count), block_m)
    launch(_gate_logits_backward_kernel, triton.cdiv(len(d_logits), block_m), d_logits, d_gates, gates, *sizes)
    return d_logits


def _empty_gradients(
    d_y: Tensor, d_gates: Tensor, x: Tensor, gates: Tensor, taps: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor]:
    batch, length, width = x.shape
    column_tiles = ceil_div(width, _tile(BACKWARD, gates.shape[2])["BLOCK_N"])
    to_fill_the_gpu = ceil_div(PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(x), column_tiles)
    parts = min(to_fill_the_gpu, ceil_div(batch * length, BACKWARD["BLOCK_M"]))
    return empty_like(x), x.new_empty(parts, (_count(taps) + gates.shape[2]) * width, dtype=torch.float32)


@custom_op("convolve_and_gate_backward", fake=_empty_gradients)
def convolve_and_gate_backward(
    d_y: Tensor,
    d_gates: Tensor,
    x: Tensor,
    gates: Tensor,
    taps: Tensor | None,
    gate_weight: Tensor | None,
    resets: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns dx, and rows whose sum is dw above dG, flattened."""
    d_x, partials = _empty_gradients(d_y, d_gates, x, gates, taps)
    d_logits = None if gate_weight is None else _gate_logits_backward(d_gates, gates, x.dtype)
    tile = _tile(BACKWARD, gates.shape[2])
    programs = len(partials) * triton.cdiv(x.shape[2], tile["BLOCK_N"])
    tensors = (d_x, partials, d_y.contiguous(), d_logits, x.contiguous())
    operands = _operands(x, taps, gate_weight, resets)
    launch(_convolve_and_gate_backward_kernel, programs, *tensors, *operands, **tile)
    return d_x, partials


class ConvolveAndGate(torch.autograd.Function):
    """Without taps it returns x itself, so that its kernel still adds up the two parts of x's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Any, gate_weight: Any, resets: Any) -> tuple[Tensor, Tensor]:
        y, gates = convolve_and_gate(x, taps, gate_weight, resets)
        ctx.save_for_backward(x, gates, taps, gate_weight, resets)
        return x.view_as(x) if taps is None else y, gates

    @staticmethod
    def backward(ctx: Any, d_y: Tensor, d_gates: Tensor) -> tuple[Tensor | None, ...]:
        x, gates, taps, gate_weight, resets = ctx.saved_tensors
        d_x, partials = convolve_and_gate_backward(d_y, d_gates, x, gates, taps, gate_weight, resets)
        _, needs_taps, needs_weight, _ = ctx.needs_input_grad
        if not (needs_taps or needs_weight):
            return d_x, None, None, None
        sums = on_side_stream(sum_rows, partials, x.dtype).view(-1, x.shape[2])
        d_taps, d_weight = sums.split([_count(taps), _count(gate_weight)])
        return d_x, d_taps if needs_taps else None, d_weight if needs_weight else None, None


@triton.jit(do_not_specialize=["rows", "vocab", "gate_stride"])
def _value_embedding_kernel(
    qkv: Pointer,
    d_embeddings: Pointer,
    d_gates: Pointer,
    tokens: Pointer,
    table: Pointer,
    gates: Pointer,
    rows: Scalar,
    vocab: Scalar,
    gate_stride: Scalar,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """qkv: (rows, HEADS, SIZE), which ends with V's heads. Each program takes BLOCK_M of those, of one row or several.

    With `d_gates` it goes backward: qkv is then the gradient, which it only reads, and it writes dg and g ∘ dv.
    """
    vector = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    row, head = (vector // KV_HEADS).to(tl.int64), vector % KV_HEADS
    column = tl.arange(0, BLOCK_N)[None, :]
    inside = (row < rows) & (column < SIZE)
    v_pointers = qkv + (row * HEADS + (HEADS - KV_HEADS) + head) * SIZE + column
    v = tl.load(v_pointers, inside, other=0.0).to(tl.float32)
    g = tl.load(gates + row * gate_stride + head, row < rows, other=0.0).to(tl.float32)
    token = tl.load(tokens + row, row < rows, other=0).to(tl.int64)
    known = (token >= 0) & (token < vocab)
    embedding = tl.load(table + (token * KV_HEADS + head) * SIZE + column, inside & known, other=0.0).to(tl.float32)
    if d_gates is None:
        tl.store(v_pointers, v + tl.where(known, g, float("nan")) * embedding, inside)
    else:
        tl.store(d_embeddings + vector.to(tl.int64) * SIZE + column, g * v, inside)
        tl.store(d_gates + vector, tl.sum(v * embedding, 1, keep_dims=True), row < rows)


def _launch_values(qkv: Tensor, d_embeddings: Any, d_gates: Any, tokens: Tensor, table: Tensor, gates: Tensor) -> None:
    heads, size = qkv.shape[2:]
    gates, tile = as_rows(gates), row_tile(size, 2048)
    programs = triton.cdiv(gates.numel(), tile["BLOCK_M"])
    tensors = (qkv, d_embeddings, d_gates, tokens.contiguous(), table.contiguous(), gates)
    sizes = (len(gates), len(table), gates.stride(0), heads, gates.shape[1], size)
    launch(_value_embedding_kernel, programs, *tensors, *sizes, **tile)


@custom_op("add_value_embeddings", mutates=["qkv"])
def add_value_embeddings(qkv: Tensor, tokens: Tensor, table: Tensor, gates: Tensor) -> None:
    _launch_values(qkv, None, None, tokens, table, gates)


def _empty_value_gradients(d_qkv: Tensor, tokens: Tensor, table: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    return table.new_empty(*tokens.shape, table.shape[1]), empty_like(gates)


@custom_op("add_value_embeddings_backward", fake=_empty_value_gradients)
def add_value_embeddings_backward(d_qkv: Tensor, tokens: Tensor, table: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the gradients of the rows that were looked up, and of the gates."""
    d_embeddings, d_gates = _empty_value_gradients(d_qkv, tokens, table, gates)
    _launch_values(d_qkv.contiguous(), d_embeddings, d_gates, tokens, table, gates)
    return d_embeddings, d_gates


def _table_gradient(d_embeddings: Tensor, tokens: Tensor, vocab: int) -> Tensor:
    return embed_backward(d_embeddings, *sort_tokens(tokens, vocab))


class AddValueEmbeddings(torch.autograd.Function):
    """Q and K are not touched in either direction. Nothing waits for the table's gradient, so it may overlap."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, tokens: Tensor, table: Tensor, gates: Tensor) -> Tensor:
        add_value_embeddings(qkv, tokens, table, gates)
        ctx.mark_dirty(qkv)
        ctx.save_for_backward(tokens, table, gates)
        return qkv

    @staticmethod
    def backward(ctx: Any, d_qkv: Tensor) -> tuple[Tensor | None, ...]:
        tokens, table, gates = ctx.saved_tensors
        d_embeddings, d_gates = add_value_embeddings_backward(d_qkv, tokens, table, gates)
        d_table = on_side_stream(_table_gradient, d_embeddings, tokens, len(table)) if ctx.needs_input_grad[2] else None
        return d_qkv, None, d_table, d_gates
