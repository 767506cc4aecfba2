"""One row times a matrix of 4-bit or 8-bit codes, as in decoding one request, with the activation that follows.

In 4 bits the memory delivers a weight for every five instructions that the GPU can issue, so none is converted.
A code c that is masked out of its word at bit b, and read as an fp32 number, is the subnormal c 2^(b - 149). The power
of two goes into x, once for all of a program's rows, and a weight then costs one AND and one multiply-add. The zero
point and the scale come last, for each 16 bytes of codes:

    Σ (c - zero) scale x = scale (Σ c x - zero Σ x)
"""

import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.activation import value_and_slope
from stoker.kernels.gpu.common import Block, Pointer, dense, launch
from stoker.kernels.gpu.dequantize import INT8, NF4, UNSIGNED, described, grid_at
from stoker.kernels.packed import Layout

LIFT = tl.constexpr(2.0**80)  # of x, which leaves it the range from 2^-57 to 2^47
UNLIFT = tl.constexpr(2.0 ** (149 - 80))


@triton.jit
def _nth(integers: Block, N: tl.constexpr) -> Block:
    """Along the last dimension. One thread holds all of that, so this compiles to nothing."""
    return tl.sum(tl.where(tl.arange(0, integers.shape[-1]) == N, integers, 0), -1)


@triton.jit
def _packed_times_vector(
    out: Pointer, x: Pointer, bias: Pointer, codes: Pointer, scales: Pointer, rest: Pointer, levels: Pointer,
    CODE: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr, KIND: tl.constexpr, ROWS: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    """In each step, a thread takes a chunk of four words from each of ROWS rows. For SwiGLU, every other is a gate."""
    BITS: tl.constexpr = 8 if CODE == INT8 else 4
    PER_WORD: tl.constexpr = 32 // BITS
    PARTS: tl.constexpr = 2 if KIND == "swiglu" else 1
    CHUNKS: tl.constexpr = (WIDTH * BITS + 127) // 128
    lane = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row = (tl.minimum(lane // PARTS, OUTPUTS - 1) + lane % PARTS * OUTPUTS).to(tl.int64)
    starts = codes + row[None, :, None] * (STRIDE // 4) + tl.arange(0, 4)

    total = tl.zeros((THREADS, ROWS), tl.float32)
    for first in range(0, CHUNKS, THREADS):
        chunk = first + tl.arange(0, THREADS)
        words = tl.load(starts + 4 * tl.minimum(chunk, CHUNKS - 1)[:, None, None])
        scale, zero = grid_at(scales, rest, row[None, :], chunk[:, None] * (4 * PER_WORD), CODE, WIDTH, GROUP, STRIDE)
        if CODE == INT8:
            words ^= UNSIGNED
        products, inputs = tl.zeros((THREADS, ROWS), tl.float32), tl.zeros((THREADS, 1), tl.float32)
        for w in tl.static_range(4):
            word, column = _nth(words, w), (4 * chunk + w)[:, None, None] * PER_WORD + tl.arange(0, PER_WORD)
            values = tl.load(x + column, column < WIDTH, other=0.0).to(tl.float32).to(tl.int32, bitcast=True)
            for c in tl.static_range(PER_WORD):
                value = _nth(values, c).to(tl.float32, bitcast=True)
                if CODE == NF4:
                    products += tl.load(levels + ((word >> 4 * c) & 15)) * value
                else:  # a subnormal has 23 bits, so the word's upper half moves down
                    code = (word >> c * BITS // 16 * 16) & ((2**BITS - 1) << c * BITS % 16)
                    products += code.to(tl.float32, bitcast=True) * (value * (LIFT / 2 ** (c * BITS % 16)))
                    inputs += value
        total += scale * (products if CODE == NF4 else products * UNLIFT - zero * inputs)

    y = tl.sum(total, 0)
    if bias is not None:
        y += tl.load(bias + row).to(tl.float32)
    if KIND == "swiglu":
        gate, up = tl.split(y.reshape(ROWS // 2, 2))
        y = value_and_slope(gate, KIND)[0] * up
    elif KIND != "":
        y = value_and_slope(y, KIND)[0]
    mine = tl.program_id(0) * (ROWS // PARTS) + tl.arange(0, ROWS // PARTS)
    tl.store(out + mine, y, mine < OUTPUTS)


def _tile(layout: Layout) -> tuple[int, int]:
    """A program's rows and warps, tuned on Hopper."""
    chunks = triton.cdiv(layout.columns * layout.bits, 128)
    return 4, min(layout.bits // 2, triton.next_power_of_2(triton.cdiv(chunks, 64)))


def packed_times_vector(out: Tensor, x: Tensor, values: Tensor, layout: Layout, bias: Tensor | None, kind: str) -> None:
    rows, warps = _tile(layout)
    launch(
        _packed_times_vector, triton.cdiv(len(values), rows), out, x.contiguous(), dense(bias),
        **described(values, layout), OUTPUTS=out.shape[-1], KIND=kind, ROWS=rows, THREADS=32 * warps, num_warps=warps,
    )  # fmt: skip
