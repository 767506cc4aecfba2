"""The Gumbel-max draw of `stoker.kernels.sampling`: each chunk of a row finds its best token, and then each row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels import sampling
from stoker.kernels.gpu.common import Pointer, Scalar, as_rows, launch
from stoker.kernels.gpu.dropout import GOLDEN, mix

ALMOST_ONE = tl.constexpr(sampling.ALMOST_ONE)
CHUNK = 2048


@triton.jit(do_not_specialize=["seed_stride"], do_not_specialize_on_alignment=["temperatures", "seeds", "positions"])
def _best_of_chunk(
    scores: Pointer, tokens: Pointer, logits: Pointer, temperatures: Pointer, seeds: Pointer, positions: Pointer,
    stride: Scalar, seed_stride: Scalar, VOCAB: tl.constexpr, CHUNKS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    row, start = tl.program_id(0) // CHUNKS, tl.program_id(0) % CHUNKS * CHUNK
    column = start + tl.arange(0, CHUNK)
    score = tl.load(logits + row.to(tl.int64) * stride + column, column < VOCAB, other=float("-inf")).to(tl.float32)
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        when = mix(tl.load(positions + row))
        first, second = mix(tl.load(seeds + row) + when), mix(tl.load(seeds + seed_stride + row) + when)
        bits = mix(mix(first + column * GOLDEN) ^ second) & 0x7FFFFFFF
        u = tl.minimum((bits.to(tl.float32) + 0.5) / 2147483648.0, ALMOST_ONE)
        series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5))))  # of -log(1 - u), which rounds a small u
        score -= temperature * tl.log(tl.where(u < 0.05, series, -tl.log(1 - u)))
    best, at = tl.max(tl.where(score == score, score, float("inf")), 0, return_indices=True)
    tl.store(scores + tl.program_id(0), best)
    tl.store(tokens + tl.program_id(0), start + at)


@triton.jit
def _best_of_row(out: Pointer, scores: Pointer, tokens: Pointer, CHUNKS: tl.constexpr, PADDED: tl.constexpr) -> None:
    first, chunk = tl.program_id(0) * CHUNKS, tl.arange(0, PADDED)
    best, at = tl.max(tl.load(scores + first + chunk, chunk < CHUNKS, other=float("-inf")), 0, return_indices=True)
    tl.store(out + tl.program_id(0), tl.where(tl.abs(best) < float("inf"), tl.load(tokens + first + at), -1))


def draw(logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    logits, seeds, (rows, vocab) = as_rows(logits), as_rows(seeds), logits.shape
    chunks = triton.cdiv(vocab, CHUNK)
    scores = logits.new_empty(rows, chunks, dtype=torch.float32)
    tokens, out = positions.new_empty(rows, chunks), positions.new_empty(rows)
    launch(
        _best_of_chunk, rows * chunks, scores, tokens, logits, temperatures.contiguous(), seeds,
        positions.contiguous(), logits.stride(0), seeds.stride(0), VOCAB=vocab, CHUNKS=chunks, CHUNK=CHUNK,
    )  # fmt: skip
    launch(_best_of_row, rows, out, scores, tokens, CHUNKS=chunks, PADDED=triton.next_power_of_2(chunks), num_warps=1)
    return out
