"""Launches the kernels of `flash.py` on a fused [Q | K | V] tensor, and registers them."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from stoker.kernels.gpu import flash
from stoker.kernels.gpu.common import aligned, dense, empty_aligned, has_large_tiles, launch, tiled
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.rng import threshold

MAX_HEAD_SIZE = 256


class Tiling(NamedTuple):
    queries: int
    keys: int
    num_warps: int
    num_stages: int


# By kernel and head size, tuned on Hopper.
TILINGS = {
    ("forward", 64): Tiling(64, 64, 4, 3),
    ("query_gradient", 64): Tiling(64, 64, 4, 3),
    ("key_gradient", 64): Tiling(32, 64, 4, 3),
    ("forward", 128): Tiling(64, 64, 4, 3),
    ("query_gradient", 128): Tiling(64, 64, 4, 2),
    ("key_gradient", 128): Tiling(64, 64, 4, 2),
}


class _Call:
    """The operands and the numbers that the three kernels share."""

    def __init__(self, qkv: Tensor, kv_heads: int, offset: int, dropout: float, salt: int) -> None:
        self.batch, self.length, fused, size = qkv.shape
        if size > MAX_HEAD_SIZE:
            raise ValueError(f"heads of {size} are past the attention kernel's limit of {MAX_HEAD_SIZE}")
        self.heads, self.kv_heads, self.offset = fused - 2 * kv_heads, kv_heads, offset
        self.queries, self._size = self.length - offset, max(16, triton.next_power_of_2(size))
        self.q, self.k, self.v = self.split(aligned(qkv))
        self.scalars = (self.queries, offset, size**-0.5, salt, threshold(dropout), 1 / (1 - dropout))

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = qkv.split([self.heads, self.kv_heads, self.kv_heads], dim=2)
        return q[:, self.offset :], k, v

    def tiling(self, kernel: str) -> Tiling:
        if has_large_tiles(self.q) and self._size <= 128:
            return TILINGS[kernel, max(64, self._size)]
        head_bytes = self._size * self.q.element_size()
        side = min(64, max(16, 8192 // head_bytes))
        return Tiling(
            side, side, 4, 2 if head_bytes <= 512 else 1
        )  # these fit the 99 KiB of shared memory of any supported card

    def tiles(self, positions: int, *tensors: Tensor) -> list[Any]:
        return [tiled(tensor.transpose(1, 2), (positions, self._size)) for tensor in tensors]

    def constants(self, tiling: Tiling) -> dict[str, int]:
        group = self.heads // self.kv_heads
        return {"HEADS": self.heads, "GROUP": group, "num_warps": tiling.num_warps, "num_stages": tiling.num_stages}


@custom_op("attend")
def forward(
    qkv: Tensor, starts: Tensor | None, keys: Tensor | None, kv_heads: int, offset: int, dropout: float, salt: int
) -> tuple[Tensor, Tensor]:
    """The first `offset` positions have no query. Returns the output, and each row's log-sum-exp."""
    call = _Call(qkv, kv_heads, offset, dropout, salt)
    out, tiling = empty_aligned(qkv, *call.q.shape), call.tiling("forward")
    lses = qkv.new_empty(call.batch, call.heads, call.queries, dtype=torch.float32)
    o, q = call.tiles(tiling.queries, out, call.q)
    launch(
        flash.attention, call.batch * call.heads * triton.cdiv(call.queries, tiling.queries),
        o, lses, q, *call.tiles(tiling.keys, call.k, call.v), dense(starts), dense(keys),
        *call.scalars, **call.constants(tiling),
    )  # fmt: skip
    return out.contiguous(), lses


@custom_op("attend_backward")
def backward(
    d_out: Tensor, out: Tensor, lses: Tensor, qkv: Tensor, starts: Tensor | None, keys: Tensor | None,
    kv_heads: int, offset: int, dropout: float, salt: int,
) -> Tensor:  # fmt: skip
    call = _Call(qkv, kv_heads, offset, dropout, salt)
    d_qkv, deltas, d_out = empty_aligned(qkv, *qkv.shape), torch.empty_like(lses), aligned(d_out)
    d_qkv[:, :offset, : call.heads] = 0
    d_q, d_k, d_v = call.split(d_qkv)
    starts, keys, ends = dense(starts), dense(keys), None

    tiling = call.tiling("query_gradient")
    dq, do, o, q = call.tiles(tiling.queries, d_q, d_out, aligned(out), call.q)
    launch(
        flash.attention_dq, call.batch * call.heads * triton.cdiv(call.queries, tiling.queries),
        dq, deltas, do, o, lses, q, *call.tiles(tiling.keys, call.k, call.v), starts, keys,
        *call.scalars, **call.constants(tiling),
    )  # fmt: skip

    if starts is not None:
        positions = torch.arange(call.length, device=qkv.device, dtype=torch.int32).repeat(call.batch, 1)
        ends = torch.searchsorted(starts, positions, right=True, out_int32=True)
    tiling = call.tiling("key_gradient")
    dk, dv, k, v = call.tiles(tiling.keys, d_k, d_v, call.k, call.v)
    do, q = call.tiles(tiling.queries, d_out, call.q)
    launch(
        flash.attention_dkv, call.batch * kv_heads * triton.cdiv(call.length, tiling.keys),
        dk, dv, deltas, do, lses, q, k, v, ends, keys, *call.scalars, **call.constants(tiling),
    )  # fmt: skip
    return d_qkv.contiguous()


def _fake_forward(qkv: Tensor, starts: Any, keys: Any, kv_heads: int, offset: int, *_: Any) -> tuple[Tensor, Tensor]:
    batch, queries, heads = qkv.shape[0], qkv.shape[1] - offset, qkv.shape[2] - 2 * kv_heads
    return qkv.new_empty(batch, queries, heads, qkv.shape[3]), qkv.new_empty(batch, heads, queries, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:3])
    ctx.options = inputs[3:]
    ctx.set_materialize_grads(False)


def _gradient(ctx: Any, d_out: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    return backward(d_out, *ctx.saved_tensors, *ctx.options), None, None, None, None, None, None


forward.register_fake(_fake_forward)
backward.register_fake(lambda d_out, out, lses, qkv, *_: qkv.new_empty(qkv.shape))
forward.register_autograd(_gradient, setup_context=_save)
