"""The linear layer that kinds are built from, and those that take its place in FP8 training and in a quantised model.

A LoRA's is in `adapters/layers.py`.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from stoker import kernels
from stoker.kernels.activation import Activation
from stoker.kernels.packed import Layout
from stoker.model.sublayer import declaration, declare, parameter
from stoker.quant import Packing


class Linear(nn.Linear):
    """Its weight is a row of the parameter table, which also gives its initial values.

    Several `outputs` are the segments of a fused matrix. The last layer of a sublayer `writes_residual`: it starts
    small, and tensor parallelism splits its columns where it splits the others' rows. `info` is of `ParameterInfo`.
    """

    layout: Layout | None = None  # of the weight's bytes, if it is packed
    fusable = True  # whether a fused kernel may do its work without calling it

    def __init__(
        self,
        inputs: int,
        outputs: int | tuple[int, ...],
        bias: bool = False,
        *,
        writes_residual: bool = False,
        **info: Any,
    ) -> None:
        nn.Module.__init__(self)  # PyTorch's initial values would only be overwritten
        info = {"role": "matrix", "split": "columns" if writes_residual else "rows"} | info
        self.weight = parameter(info.pop("role"), outputs, inputs, **info)
        self.out_features, self.in_features = self.weight.shape
        self.register_parameter("bias", None)
        if bias:
            split = "first" if writes_residual else info["split"]
            self.bias = parameter("bias", outputs, split=split, adapter=info.get("adapter", False))

    def _take_over(self, linear: "Linear") -> None:
        """Start as a module with the parameters of the one that it replaces."""
        nn.Module.__init__(self)
        self.in_features, self.out_features, self.layout = linear.in_features, linear.out_features, linear.layout
        self.weight = linear.weight
        self.register_parameter("bias", linear.bias)

    def forward(self, x: Tensor) -> Tensor:
        return kernels.linear(x, self.weight, self.bias)

    # The fused feed-forward takes both of its layers in one of these forms.

    def as_frozen(self) -> kernels.Frozen:
        return kernels.Frozen(self.weight, None, None, (), 1.0, self.layout)

    def as_packed(self) -> kernels.Packed | None:
        return None

    def fp8_scales(self) -> Tensor | None:
        return None

    @property
    def is_dense(self) -> bool:
        """Whether `weight` is the whole matrix, in floats."""
        return self.layout is None


class Fp8Linear(Linear):
    """It multiplies in FP8 while it trains."""

    scales: Tensor  # its layer of a `kernels.Fp8Scales`

    @classmethod
    def convert(cls, linear: Any, scales: Tensor) -> None:
        """In place, because the scales come with the weights, and by then FSDP may refer to the module."""
        linear.__class__ = cls
        linear.scales = scales

    def forward(self, x: Tensor) -> Tensor:
        return kernels.linear(x, self.weight, self.bias, fp8=self.fp8_scales())

    def fp8_scales(self) -> Tensor | None:
        return self.scales if self.training else None


class PackedLinear(Linear):
    """Its weight is the bytes of `stoker.quant`'s format. With `rounds_inputs`, its inputs are rounded to 8 bits."""

    layout: Layout
    outliers: Tensor | None  # a mark for each input, if some stay in 16 bits

    def __init__(self, linear: Linear, packing: Packing, rounds_inputs: bool) -> None:
        self._take_over(linear)
        self.layout, self.rounds_inputs = packing.layout(self.in_features), rounds_inputs
        order, info = declaration(linear.weight)
        packed = torch.empty(packing.shape(*info.shape), dtype=torch.uint8)
        self.weight = declare(nn.Parameter(packed, requires_grad=False), replace(info, packing=packing), order)
        self.register_buffer("outliers", torch.empty(self.in_features, dtype=torch.uint8) if packing.outliers else None)

    def forward(self, x: Tensor) -> Tensor:
        if packed := self.as_packed():
            return kernels.packed_linear(x, packed, self.bias)
        return kernels.frozen_linear(x, self.as_frozen(), self.bias)

    def as_packed(self) -> kernels.Packed | None:
        """The kernels for packed weights have no gradient, so they are left out where one may be needed."""
        if torch.is_grad_enabled() and not self.rounds_inputs:
            return None
        return kernels.Packed(self.weight, self.layout, self.rounds_inputs, self.outliers)


def fused_feed_forward(x: Tensor, up: Linear, down: Linear, activation: Activation) -> Tensor:
    """`down(activate(up(x)))` in the fused kernels, whichever kinds of linear layer the two are."""
    if not (up.fusable and down.fusable):
        return down(kernels.activate(up(x), activation))
    if up.is_dense and down.is_dense:
        up_scales, down_scales = up.fp8_scales(), down.fp8_scales()
        fp8 = None if up_scales is None or down_scales is None else (up_scales, down_scales)
        return kernels.feed_forward(x, up.weight, up.bias, down.weight, down.bias, activation, fp8=fp8)
    packed_up, packed_down = up.as_packed(), down.as_packed()
    if packed_up and packed_down:
        return kernels.packed_feed_forward(x, packed_up, up.bias, packed_down, down.bias, activation)
    return kernels.frozen_feed_forward(x, up.as_frozen(), up.bias, down.as_frozen(), down.bias, activation)
