"""Triton kernels for `linear_cross_entropy`.

    z = x Wᵀ        loss = lse(z) - z[target]        dz = softmax(z) - onehot(target)
    dx = dz W       dW = dzᵀ x

A z-loss adds λ lse² to the loss, which multiplies the softmax in dz by 1 + 2 λ lse. A cap puts c tanh(z / c) in
the place of z, which multiplies dz by 1 - tanh².

Rows go through in chunks, and dz overwrites z, so one chunk of logits is all the memory that it takes.
The kernel has two phases, the log-sum-exp and the gradient, which run together or apart. For a summed
loss the upstream gradient is one number, so dx and dW are computed in the forward pass and scaled
later: three matmuls, and where it can, `exponential_head.py` takes this kernel's place. A loss for each
row has to compute z again: four.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from stoker.kernels.gpu.common import LOG2_E, Block, Pointer, Scalar, has_large_tiles, launch
from stoker.kernels.gpu.fused_lm_head import unscaled_gradient
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.gpu.matmul import multiply_into
from stoker.kernels.gpu.sums import scale_rows

CHUNK_LOGITS = 2**29  # 1 GiB in bf16


@triton.jit
def _tanh(x: Block, ROUGH: tl.constexpr) -> Block:
    if ROUGH:  # one instruction, and finer than the rounding of bf16 logits
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        fade, square = tl.exp2(tl.abs(x) * (-2 * LOG2_E)), x * x
        far = tl.where(x < 0, fade - 1, 1 - fade) / (1 + fade)
        near = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
        tanh = tl.where(square < 1 / 16, near, far)  # near 0, `far` loses digits, and the cap magnifies that
    return tanh


@triton.jit
def _capped(stored: Block, CAP: tl.constexpr) -> Block:
    z = stored.to(tl.float32)
    if CAP > 0:
        z = _tanh(z * (1 / CAP), stored.dtype == tl.bfloat16) * CAP
    return z


@triton.jit(do_not_specialize=["rows"])
def _cross_entropy(
    logits: Pointer, targets: Pointer, lses: Pointer, losses: Pointer, upstream: Pointer, rows: Scalar,
    VOCAB: tl.constexpr, PADDED: tl.constexpr, GRADIENT: tl.constexpr, CAP: tl.constexpr, Z_LOSS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """With `losses`, finds them and `lses`; without, reads `lses`. GRADIENT then overwrites the logits."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    valid, start = row < rows, logits + row * PADDED
    target = tl.load(targets + row, valid, other=-1)

    if losses is not None:
        top = tl.full((ROWS, 1), -3e38, tl.float32)
        total = tl.zeros((ROWS, 1), tl.float32)
        for first in tl.static_range(0, PADDED, COLUMNS):
            column = first + tl.arange(0, COLUMNS)[None, :]
            z = tl.load(start + column, valid & (column < PADDED), other=0.0, eviction_policy="evict_last")
            z = _capped(z, CAP)
            if first + COLUMNS > VOCAB:
                z = tl.where(column < VOCAB, z, float("-inf"))
            new_top = tl.maximum(top, tl.max(z, 1, keep_dims=True) * LOG2_E)
            total = total * tl.exp2(top - new_top) + tl.sum(tl.exp2(z * LOG2_E - new_top), 1, keep_dims=True)
            top = new_top
        lse = (top + tl.log2(total)) / LOG2_E
        picked = _capped(tl.load(start + target, (target >= 0) & (target < VOCAB), other=float("nan")), CAP)
        if Z_LOSS > 0:
            picked -= lse * lse * Z_LOSS
        tl.store(losses + row, tl.where(target >= 0, lse - picked, 0.0), valid)
        tl.store(lses + row, lse, valid)
        tl.debug_barrier()  # the target's logit must be read before any thread overwrites it
    else:
        lse = tl.load(lses + row, valid, other=0.0)

    if GRADIENT:
        factor = (target >= 0).to(tl.float32)
        if upstream is not None:
            factor *= tl.load(upstream + row, valid, other=0.0)
        hot, softmax_factor = target.to(tl.int32), factor
        if Z_LOSS > 0:
            softmax_factor *= 1 + lse * (2 * Z_LOSS)
        for first in tl.static_range(0, PADDED, COLUMNS):
            column = first + tl.arange(0, COLUMNS)[None, :]
            inside = valid & (column < PADDED)
            z = _capped(tl.load(start + column, inside, other=0.0, eviction_policy="evict_first"), CAP)
            dz = tl.exp2(z * LOG2_E - lse * LOG2_E) * softmax_factor
            dz = tl.where(column == hot, dz - factor, dz)
            if CAP > 0:
                dz *= 1 - z * z * (1 / (CAP * CAP))
            if first + COLUMNS > VOCAB:
                dz = tl.where(column < VOCAB, dz, 0.0)
            tl.store(start + column, dz, inside, eviction_policy="evict_first")


def multiply(out: Tensor, a: Tensor, b: Tensor, own: bool, add: bool = False) -> Tensor:
    """`a @ b` into `out`, or onto it. `out` may be fp32 when the others are not."""
    if own:
        return multiply_into(out[None], a[None], b[None], residual=out[None] if add else None)[0]
    wider: dict[str, Any] = {} if out.dtype == a.dtype else {"out_dtype": out.dtype}
    return torch.addmm(out, a, b, beta=float(add), out=out, **wider)


def pad_vocabulary(weight: Tensor) -> Tensor:
    """Tensor cores want aligned rows of logits, and vocabularies such as 65 and 50,257 are not."""
    extra = -len(weight) % 64
    return F.pad(weight, (0, 0, 0, extra)) if extra else weight


def over_logits(
    logits: Tensor, vocab: int, targets: Tensor, lses: Tensor, losses: Tensor | None, upstream: Tensor | None,
    gradient: bool, cap: float, z_loss: float,
) -> Tensor:  # fmt: skip
    rows, padded = logits.shape
    # The second phase should find its row in L2, so the longer the rows, the fewer may be in flight.
    widest = 16384 if cap else 32768  # with a cap, more would spill registers
    columns = widest if padded > 65536 else min(8192, triton.next_power_of_2(padded))
    warps = 16 if padded > 32768 else max(4, columns // 1024)
    tile_rows = max(1, 2048 // columns)
    launch(
        _cross_entropy, triton.cdiv(rows, tile_rows), logits, targets, lses, losses, upstream, rows,
        VOCAB=vocab, PADDED=padded, GRADIENT=gradient, CAP=cap, Z_LOSS=z_loss,
        ROWS=tile_rows, COLUMNS=columns, num_warps=warps,
    )  # fmt: skip
    return logits


def chunks(x: Tensor, padded: Tensor, largest: int | None = None) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk's rows, and room for its logits. Heads that give the same `largest` get the same rows."""
    pieces = triton.cdiv(len(x) * (largest or len(padded)), CHUNK_LOGITS)
    size = triton.cdiv(max(len(x), 1), max(pieces, 1) * 128) * 128
    buffer = x.new_empty(min(size, len(x)), len(padded))
    for first in range(0, len(x), size):
        yield slice(first, first + size), buffer[: len(x) - first]


# Given a chunk's rows and room for its logits, returns the operands whose product is its dW: dz and x.
Differentiate = Callable[[slice, Tensor], tuple[Tensor, Tensor]]


def gradients(
    x: Tensor, padded: Tensor, vocab: int, differentiate: Differentiate, weight_grad: bool, own: bool,
    largest: int | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns dx, and dW in fp32, which is empty unless `weight_grad`."""
    d_x, d_weight = x.new_empty(x.shape), x.new_empty(len(padded) * weight_grad, x.shape[1], dtype=torch.float32)
    if not len(x):
        d_weight.zero_()
    for part, room in chunks(x, padded, largest):
        dz, rows = differentiate(part, room)
        multiply(d_x[part], dz, padded, own)
        if weight_grad:
            multiply(d_weight, dz.T, rows, own, add=part.start > 0)
    return d_x, d_weight[:vocab]


def _skips_the_logits(x: Tensor, vocab: int, own: bool) -> bool:
    """A small vocabulary's logits cost less than the extra launches, and a wide head's less than leaving cuBLAS."""
    return x.dtype != torch.float16 and vocab > 1024 and (own or (has_large_tiles(x) and x.shape[1] <= 1024))


def gradient_lift(x: Tensor) -> float:
    """Most probabilities are below fp16's normal range, so there dz is made larger until the backward pass."""
    return 256.0 if x.dtype == torch.float16 else 1.0


def per_row(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], dtype=torch.float32), x.new_empty(x.shape[0], dtype=torch.float32)


def _fake_gradients(x: Tensor, weight: Tensor, weight_grad: bool) -> tuple[Tensor, Tensor]:
    d_weight = x.new_empty(weight.shape[0] if weight_grad else 0, x.shape[1], dtype=torch.float32)
    return x.new_empty(x.shape), d_weight


@custom_op("summed_loss")
def summed_loss(
    x: Tensor, weight: Tensor, targets: Tensor, weight_grad: bool, own: bool, cap: float, z_loss: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the loss, a factor for each row of dx, dx without them, and dW times `gradient_lift(x)`."""
    x, padded, targets, vocab = x.contiguous(), pad_vocabulary(weight).contiguous(), targets.contiguous(), len(weight)
    (losses, lses), lift = per_row(x), gradient_lift(x)
    factors, lifts = torch.full_like(losses, 1 / lift), None if lift == 1 else torch.full_like(losses, lift)

    def differentiate(part: slice, room: Tensor) -> tuple[Tensor, Tensor]:
        if not (cap or z_loss) and _skips_the_logits(x, vocab, own):
            e = unscaled_gradient(room, losses[part], factors[part], x[part], padded, targets[part], vocab)
            return e, scale_rows(x[part], factors[part], x.dtype)
        logits, upstream = multiply(room, x[part], padded.T, own), None if lifts is None else lifts[part]
        return over_logits(logits, vocab, targets[part], lses[part], losses[part], upstream, True, cap, z_loss), x[part]

    d_x, d_weight = gradients(x, padded, vocab, differentiate, weight_grad, own)
    return losses.sum(), factors, d_x, d_weight


@summed_loss.register_fake
def _fake_sum(x: Tensor, weight: Tensor, targets: Tensor, weight_grad: bool, *_: Any) -> tuple[Tensor, ...]:
    return x.new_empty((), dtype=torch.float32), per_row(x)[0], *_fake_gradients(x, weight, weight_grad)


def _save_sum(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[1:])
    ctx.set_materialize_grads(False)


def sum_gradient(ctx: Any, upstream: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    """The backward pass of a sum whose first inputs are x and the weight, and which saved what `summed_loss` does."""
    factors, d_x, d_weight = ctx.saved_tensors
    scaled = scale_rows(d_weight, upstream / gradient_lift(d_x), d_x.dtype) if ctx.needs_input_grad[1] else None
    return scale_rows(d_x, factors * upstream, d_x.dtype), scaled, *[None] * (len(ctx.needs_input_grad) - 2)


@custom_op("row_losses")
def row_losses(
    x: Tensor, weight: Tensor, targets: Tensor, own: bool, cap: float, z_loss: float
) -> tuple[Tensor, Tensor]:
    """Returns each row's loss and log-sum-exp."""
    (losses, lses), padded, targets = per_row(x), pad_vocabulary(weight), targets.contiguous()
    for part, room in chunks(x, padded):
        logits = multiply(room, x[part], padded.T, own)
        over_logits(logits, len(weight), targets[part], lses[part], losses[part], None, False, cap, z_loss)
    return losses, lses


@custom_op("row_losses_backward")
def row_gradients(
    x: Tensor, weight: Tensor, targets: Tensor, lses: Tensor, upstream: Tensor, weight_grad: bool, own: bool,
    cap: float, z_loss: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    padded, targets, upstream, vocab = pad_vocabulary(weight), targets.contiguous(), upstream.contiguous(), len(weight)

    def differentiate(part: slice, room: Tensor) -> tuple[Tensor, Tensor]:
        logits = multiply(room, x[part], padded.T, own)
        return over_logits(logits, vocab, targets[part], lses[part], None, upstream[part], True, cap, z_loss), x[part]

    return gradients(x, padded, vocab, differentiate, weight_grad, own)


def _save_rows(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.options = inputs[3:]


def _rows_gradient(ctx: Any, upstream: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    d_x, d_weight = row_gradients(*ctx.saved_tensors, upstream, ctx.needs_input_grad[1], *ctx.options)
    return d_x, d_weight if ctx.needs_input_grad[1] else None, None, None, None, None


summed_loss.register_autograd(sum_gradient, setup_context=_save_sum)
row_losses.register_fake(per_row)
row_losses.register_autograd(_rows_gradient, setup_context=_save_rows)
row_gradients.register_fake(lambda x, weight, targets, lses, upstream, wanted, *_: _fake_gradients(x, weight, wanted))
