"""Causal softmax attention (Vaswani et al. 2017), with grouped queries, rotary positions and QK-norm."""

from torch import Tensor

from stoker import kernels
from stoker.kernels.rng import salt_from_head
from stoker.model.context import LayerContext
from stoker.model.linear import Linear
from stoker.model.spec import LayerSpec
from stoker.model.sublayer import GPT2_STD, Costs, KernelLimit, Precision, ScaleFold, Sublayer, parameter
from stoker.registry import register


@register("mixer", "attention")
class Attention(Sublayer):
    supports_lora = supports_prefix = supports_fp8 = supports_tp = supports_quantization = True
    calibrated = verified = True

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__()
        self.spec, self.dropout_salt = spec, spec.layer_idx
        width, size = spec.width, spec.head_size
        self.qk_norm = parameter("gain", (1, 1), size) if spec.qk_norm else None  # Q's and K's
        qkv_bias = spec.bias or spec.qkv_bias
        self.qkv = Linear(width, spec.qkv_widths, qkv_bias, head_size=size, lora_targets=("q", "k", "v"))
        self.out = Linear(spec.heads * size, width, spec.bias, writes_residual=True, lora_targets=("out",))
        self.prefix = None
        if length := spec.adapter.length:  # keys above values, with a column for each position
            self.prefix = parameter("bias", spec.qkv_widths[1:], length, std=GPT2_STD, split="rows", adapter=True)

        self.cache_shape = (2 * spec.kv_heads, size)
        self.rope_size = size if spec.rotary or spec.qk_norm else 0
        self.key_flops = 4 * spec.heads * size

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        spec = self.spec
        qkv = self.qkv(x).unflatten(-1, (-1, spec.head_size))  # (batch, length, heads + 2 kv_heads, head_size)
        if context.rope is not None:
            qkv = kernels.rotate(qkv, spec.kv_heads, *context.rope, self.qk_norm, spec.norm_eps)
        prefix = None if self.prefix is None else self.prefix.T.unflatten(1, (-1, spec.head_size))
        dropout = spec.dropout if self.training else 0.0
        mixed = context.view.attend(qkv, spec.kv_heads, dropout, context.dropout_seeds, self.dropout_salt, prefix)
        return self.out(mixed.flatten(2))

    def set_tp_rank(self, rank: int, size: int) -> None:
        """Its heads then have the dropout masks that they have in the whole model."""
        self.dropout_salt = salt_from_head(self.spec.layer_idx, rank * self.spec.heads)

    def kernel_limits(self) -> list[KernelLimit]:
        from stoker.kernels.gpu.attention import MAX_HEAD_SIZE

        return [KernelLimit("model.head_size", self.spec.head_size, MAX_HEAD_SIZE)]

    def training_costs(self, precision: Precision) -> Costs:
        spec, itemsize = self.spec, precision.itemsize
        qkv, mixed = sum(spec.qkv_widths), spec.qkv_widths[0]
        saved = itemsize * (qkv + mixed) + 4 * spec.heads  # the last is each head's log-sum-exp
        rotary_passes = 4 if spec.rotary else 0
        if spec.qk_norm:
            saved += itemsize * qkv
            rotary_passes = 5
        if precision.fp8:
            saved += mixed  # its cast
        return Costs(saved, attention=(spec.heads, spec.head_size), moved_bytes=rotary_passes * itemsize * qkv)

    def scale_folds(self) -> dict[str, ScaleFold]:
        values = ScaleFold(("qkv.weight", "qkv.bias", "prefix"), (self.spec.kv_heads, self.spec.head_size))
        return {"qkv": ScaleFold(), "out": values}
