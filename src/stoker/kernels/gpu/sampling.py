"""Triton kernels for `draw`, by the Gumbel-max trick. With u uniform, from a hash of the seed, position and token:

    token = argmax(logit - temperature log(-log(1 - u)))

One kernel finds the best token of each chunk of a row, and a second the best of each row's chunks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels import dropout
from stoker.kernels.gpu.common import Pointer, Scalar, as_rows, launch
from stoker.kernels.gpu.dropout import GOLDEN, mix

ALMOST_ONE = tl.constexpr(dropout.ALMOST_ONE)
CHUNK = 2048


@triton.jit(do_not_specialize=["seed_stride"], do_not_specialize_on_alignment=["temperatures", "seeds", "positions"])
def _chunk_argmax_kernel(
    scores: Pointer,
    tokens: Pointer,
    logits: Pointer,
    temperatures: Pointer,
    seeds: Pointer,
    positions: Pointer,
    stride: Scalar,
    seed_stride: Scalar,
    VOCAB: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """logits: (rows, VOCAB). Each program takes one chunk, and writes to scores and tokens: (rows, CHUNKS)."""
    row = tl.program_id(0) // CHUNKS
    start = tl.program_id(0) % CHUNKS * CHUNK
    column = start + tl.arange(0, CHUNK)
    score = tl.load(logits + row.to(tl.int64) * stride + column, column < VOCAB, other=float("-inf")).to(tl.float32)
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        position_hash = mix(tl.load(positions + row))
        seed_low = mix(tl.load(seeds + row) + position_hash)
        seed_high = mix(tl.load(seeds + seed_stride + row) + position_hash)
        bits = mix(mix(seed_low + column * GOLDEN) ^ seed_high) & 0x7FFFFFFF
        u = tl.minimum((bits.to(tl.float32) + 0.5) / 2147483648.0, ALMOST_ONE)
        series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5))))  # of -log(1 - u), which rounds a small u
        score -= temperature * tl.log(tl.where(u < 0.05, series, -tl.log(1 - u)))
    best, index = tl.max(tl.where(score == score, score, float("inf")), 0, return_indices=True)
    tl.store(scores + tl.program_id(0), best)
    tl.store(tokens + tl.program_id(0), start + index)


@triton.jit
def _row_argmax_kernel(
    out: Pointer, scores: Pointer, tokens: Pointer, CHUNKS: tl.constexpr, PADDED: tl.constexpr
) -> None:
    """Each program takes one row's chunks. A best score that is not finite gives the token -1."""
    first, chunk = tl.program_id(0) * CHUNKS, tl.arange(0, PADDED)
    best, index = tl.max(tl.load(scores + first + chunk, chunk < CHUNKS, other=float("-inf")), 0, return_indices=True)
    tl.store(out + tl.program_id(0), tl.where(tl.abs(best) < float("inf"), tl.load(tokens + first + index), -1))


def draw(logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    logits, seeds = as_rows(logits), as_rows(seeds)
    rows, vocab = logits.shape
    chunks = triton.cdiv(vocab, CHUNK)
    scores = logits.new_empty(rows, chunks, dtype=torch.float32)
    tokens = positions.new_empty(rows, chunks)
    out = positions.new_empty(rows)
    launch(
        _chunk_argmax_kernel,
        rows * chunks,
        scores,
        tokens,
        logits,
        temperatures.contiguous(),
        seeds,
        positions.contiguous(),
        logits.stride(0),
        seeds.stride(0),
        VOCAB=vocab,
        CHUNKS=chunks,
        CHUNK=CHUNK,
    )
    padded = triton.next_power_of_2(chunks)
    launch(_row_argmax_kernel, rows, out, scores, tokens, CHUNKS=chunks, PADDED=padded, num_warps=1)
    return out
