"""Linear attention (Katharopoulos et al. 2020).

Each head's output is normalised, which cancels the paper's denominator and bounds the gradients (Qin et al. 2022).
"""

import torch.nn.functional as F
from torch import Tensor

from stoker import kernels
from stoker.model.context import LayerContext
from stoker.model.linear import Linear
from stoker.model.spec import LayerSpec
from stoker.model.sublayer import Costs, KernelLimit, Precision, Sublayer, parameter
from stoker.registry import register


@register("mixer", "linear")
class LinearAttention(Sublayer):
    verified = True

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__()
        self.spec, channels = spec, spec.heads * spec.head_size
        self.input = Linear(spec.width, (channels, channels, channels))
        self.norm = parameter("gain", spec.head_size)
        self.out = Linear(channels, spec.width, writes_residual=True)

        self.state_shapes = {"scan": (spec.heads, spec.head_size, spec.head_size)}
        self.state_flops = 4 * channels * spec.head_size
        self.rope_size = spec.head_size if spec.rotary else 0

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        heads, size = self.spec.heads, self.spec.head_size
        qk, v = self.input(x).unflatten(-1, (-1, size)).split([2 * heads, heads], 2)
        qk = (F.elu(qk) + 1) * size**-0.5
        if context.rope is not None:
            qk = kernels.rotate(qk, 0, *context.rope)
        q, k = qk.chunk(2, 2)
        mixed = context.view.scan("scan", kernels.linear_scan, q, k, v)
        return self.out(kernels.add_norm(mixed, None, self.norm, eps=self.spec.norm_eps)[0].flatten(2))

    def kernel_limits(self) -> list[KernelLimit]:
        from stoker.kernels.gpu.linear_attention import MAX_SIZE

        return [KernelLimit("model.head_size", self.spec.head_size, MAX_SIZE)]

    def training_costs(self, precision: Precision) -> Costs:
        channels = self.out.in_features
        return Costs(precision.itemsize * 7 * channels, scan_bytes=34 * channels)
