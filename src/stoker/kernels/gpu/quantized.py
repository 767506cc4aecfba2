"""Chooses the kernel for a layer with packed weights, by its inputs' precision and their number."""

from typing import Any

from torch import Tensor

from stoker.kernels.dense import times
from stoker.kernels.gpu import activation, packed_rows
from stoker.kernels.gpu.common import as_rows, empty_aligned
from stoker.kernels.gpu.library import custom_op
from stoker.kernels.gpu.lora import expand
from stoker.kernels.gpu.packed_vector import packed_times_vector
from stoker.kernels.gpu.w8a8_matmul import rounded_times
from stoker.kernels.packed import NF4, Layout


@custom_op("packed_layer")
def packed_layer(
    x: Tensor, values: Tensor, layout: list[int], rounds: bool, marks: Tensor | None, bias: Tensor | None, kind: str,
    own: bool,
) -> Tensor:  # fmt: skip
    """`kind` is an activation, or empty. It has no gradient."""
    rows, packing, shape = as_rows(x), Layout(*layout), _shape(x, values, kind)
    if not len(rows):
        return x.new_empty(shape)
    if rounds:
        rounded_times(out := empty_aligned(x, len(rows), shape[-1]), rows, values, packing, marks, bias, kind)
        return out.contiguous().view(shape)
    if len(rows) == 1:
        packed_times_vector(out := x.new_empty(shape), rows, values, packing, bias, kind)
        return out
    if len(rows) <= packed_rows.MOST_ROWS and packing.code != NF4:  # looking up its levels would starve tensor cores
        out = packed_rows.packed_times_rows(rows, values, packing, bias)
    else:
        out = times(rows, expand(values, None, None, [], 1.0, layout, x.dtype).T, own, bias)
    return (activation.forward(out, kind) if kind else out).view(shape)


def _shape(x: Tensor, values: Tensor, kind: str) -> tuple[int, ...]:
    return *x.shape[:-1], values.shape[0] // (2 if kind == "swiglu" else 1)


@packed_layer.register_fake
def _fake_layer(x: Tensor, values: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(_shape(x, values, rest[-2]))
