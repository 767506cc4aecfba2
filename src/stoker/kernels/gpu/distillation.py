"""The Triton kernel for `linear_distillation`.

With the student's logits z, the teacher's u, the temperature T and the soft share a:

    p = softmax(u / T)        q = softmax(z / T)        KL = Σ p (u - z) / T - lse(u / T) + lse(z / T)
    loss = (1 - a) (lse(z) - z[target]) + a T² KL       dz = (1 - a) (softmax(z) - onehot(target)) + a T (q - p)

One pass over a chunk of both models' logits finds the sums, and a second overwrites z with dz. The caps, the z-loss
and the matmuls around them are as in `cross_entropy.py`, so this costs one matmul more than that: the teacher's.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import LOG2_E, Block, Pointer, Scalar, launch
from stoker.kernels.gpu.cross_entropy import (
    _capped,
    _fake_gradients,
    _save_sum,
    chunks,
    gradient_lift,
    gradients,
    multiply,
    pad_vocabulary,
    per_row,
    sum_gradient,
)
from stoker.kernels.gpu.library import custom_op

TILE_COLUMNS = 8192
_FLOOR = tl.constexpr(-1e30)  # the logit of a token that is not there: with -inf, 0 * inf would be NaN


@triton.jit
def _bits(row: Pointer, column: Block, valid: Block, VOCAB: tl.constexpr, CAP: tl.constexpr) -> Block:
    """Logits in base 2. Whole groups of 64 are loaded, since a mask with a ragged edge would stop wide loads."""
    stored = tl.load(row + column, valid & (column < (VOCAB + 63) // 64 * 64), other=0.0)
    return tl.where(column < VOCAB, _capped(stored, CAP) * LOG2_E, _FLOOR)


@triton.jit(do_not_specialize=["rows"])
def _distillation(
    logits: Pointer, teacher: Pointer, targets: Pointer, losses: Pointer, rows: Scalar, share: Scalar, lift: Scalar,
    VOCAB: tl.constexpr, PADDED: tl.constexpr, THEIR_VOCAB: tl.constexpr, THEIR_PADDED: tl.constexpr,
    HEAT: tl.constexpr, CAP: tl.constexpr, THEIR_CAP: tl.constexpr, Z_LOSS: tl.constexpr, GRADIENT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    target = tl.load(targets + row, row < rows, other=-1)
    labelled, mine, theirs = target >= 0, logits + row * PADDED, teacher + row * THEIR_PADDED

    top = tl.full((ROWS, 1), _FLOOR, tl.float32)
    their_top = tl.full((ROWS, 1), _FLOOR, tl.float32)
    hard = tl.zeros((ROWS, 1), tl.float32)  # Σ exp(z)
    soft = tl.zeros((ROWS, 1), tl.float32)  # Σ exp(z / T)
    their_soft = tl.zeros((ROWS, 1), tl.float32)  # Σ exp(u / T)
    gap = tl.zeros((ROWS, 1), tl.float32)  # Σ exp(u / T) (u - z)
    for first in range(0, PADDED, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        z = _bits(mine, column, labelled, VOCAB, CAP)
        u = _bits(theirs, column, labelled, THEIR_VOCAB, THEIR_CAP)
        new_top = tl.maximum(top, tl.max(z, 1, keep_dims=True))
        their_new_top = tl.maximum(their_top, tl.max(u, 1, keep_dims=True))
        hard = hard * tl.exp2(top - new_top) + tl.sum(tl.exp2(z - new_top), 1, keep_dims=True)
        if HEAT == 1:
            soft = hard
        else:
            warm = tl.exp2((z - new_top) * (1 / HEAT))
            soft = soft * tl.exp2((top - new_top) * (1 / HEAT)) + tl.sum(warm, 1, keep_dims=True)
        fade, p = tl.exp2((their_top - their_new_top) * (1 / HEAT)), tl.exp2((u - their_new_top) * (1 / HEAT))
        their_soft = their_soft * fade + tl.sum(p, 1, keep_dims=True)
        gap = gap * fade + tl.sum(p * (u - z), 1, keep_dims=True)
        top, their_top = new_top, their_new_top

    lse = (top + tl.log2(hard)) / LOG2_E
    divergence = ((gap / their_soft + (top - their_top)) * (1 / HEAT) + tl.log2(soft / their_soft)) / LOG2_E
    picked = _capped(tl.load(mine + target, labelled & (target < VOCAB), other=float("nan")), CAP)
    loss = (1 - share) * (lse - picked) + share * (HEAT * HEAT) * divergence + Z_LOSS * lse * lse
    tl.store(losses + row, tl.where(labelled, loss, 0.0), row < rows)

    if GRADIENT:
        tl.debug_barrier()  # the target's logit must be read before any thread overwrites it
        factor, hot = labelled.to(tl.float32) * lift, target.to(tl.int32)
        of_hard = factor * (1 - share + lse * (2 * Z_LOSS)) / hard
        of_soft, of_theirs = factor * share * HEAT / soft, factor * share * HEAT / their_soft
        for first in range(0, PADDED, COLUMNS):
            column = first + tl.arange(0, COLUMNS)[None, :]
            z = _bits(mine, column, labelled, VOCAB, CAP)
            u = _bits(theirs, column, labelled, THEIR_VOCAB, THEIR_CAP)
            if HEAT == 1:
                dz = tl.exp2(z - top) * (of_hard + of_soft)
            else:
                dz = tl.exp2(z - top) * of_hard + tl.exp2((z - top) * (1 / HEAT)) * of_soft
            dz -= tl.exp2((u - their_top) * (1 / HEAT)) * of_theirs
            dz = tl.where(column == hot, dz - factor * (1 - share), dz)
            if CAP > 0:
                tanh = tl.where(column < VOCAB, z * (1 / (CAP * LOG2_E)), 0.0)
                dz *= 1 - tanh * tanh
            tl.store(mine + column, dz, (row < rows) & (column < PADDED), eviction_policy="evict_first")


@custom_op("distilled_loss")
def distilled_loss(
    x: Tensor, weight: Tensor, targets: Tensor, their_x: Tensor, their_weight: Tensor, any_grad: bool,
    weight_grad: bool, own: bool, share: float, temperature: float, cap: float, their_cap: float, z_loss: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns what `summed_loss` does."""
    x, their_x, targets = x.contiguous(), their_x.contiguous(), targets.contiguous()
    padded, their_padded = (pad_vocabulary(each).contiguous() for each in (weight, their_weight))
    losses, lift, largest = per_row(x)[0], gradient_lift(x), 2 * len(padded)  # two models share a chunk's memory
    their_rooms = chunks(their_x, their_padded, largest)
    columns = min(TILE_COLUMNS, triton.next_power_of_2(len(padded)))
    tile_rows, warps = max(1, 2048 // columns), max(4, columns // 512)

    def differentiate(part: slice, room: Tensor) -> tuple[Tensor, Tensor]:
        logits = multiply(room, x[part], padded.T, own)
        theirs = multiply(next(their_rooms)[1], their_x[part], their_padded.T, own)
        launch(
            _distillation, triton.cdiv(len(logits), tile_rows),
            logits, theirs, targets[part], losses[part], len(logits), share, lift,
            VOCAB=len(weight), PADDED=len(padded), THEIR_VOCAB=len(their_weight), THEIR_PADDED=len(their_padded),
            HEAT=temperature, CAP=cap, THEIR_CAP=their_cap, Z_LOSS=z_loss, GRADIENT=any_grad,
            ROWS=tile_rows, COLUMNS=columns, num_warps=warps,
        )  # fmt: skip
        return logits, x[part]

    if any_grad:
        d_x, d_weight = gradients(x, padded, len(weight), differentiate, weight_grad, own, largest)
    else:
        d_x, d_weight = _fake_gradients(x, weight, False)
        for chunk in chunks(x, padded, largest):
            differentiate(*chunk)
    return losses.sum(), torch.full_like(losses, 1 / lift), d_x, d_weight


@distilled_loss.register_fake
def _fake(
    x: Tensor, weight: Tensor, targets: Tensor, their_x: Tensor, their_weight: Tensor, any_grad: bool,
    weight_grad: bool, *_: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    return x.new_empty((), dtype=torch.float32), per_row(x)[0], *_fake_gradients(x, weight, weight_grad)


distilled_loss.register_autograd(sum_gradient, setup_context=_save_sum)
