"""Causal softmax attention (Vaswani et al. 2017), with grouped queries, rotary positions and QK-norm.

Three additions let a small model learn faster: a short convolution of the input (So et al. 2021), a gate on each head's
output (Qiu et al. 2025), and a table of token vectors that is added to V through gates of its own, which is the
NanoGPT speedrun's form of a value residual (Zhou et al. 2024). The convolution and the gates start by changing nothing.
"""

from torch import Tensor

from stoker import kernels
from stoker.kernels.dropout import salt_from_head
from stoker.model.context import LayerContext
from stoker.model.linear import Linear
from stoker.model.spec import LayerSpec
from stoker.model.sublayer import GPT2_STD, Costs, KernelLimit, Precision, ScaleFold, Sublayer, parameter
from stoker.model.view import FullSequenceView
from stoker.registry import register

_FULL_RATE_WIDTH = 48  # a gate's logit sums over the width, so in a wider model its weights take smaller steps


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

        self.conv = self.gates = self.value_table = None
        if spec.conv_taps:
            self.conv = parameter("bias", spec.conv_taps, width)
            self.state_shapes = {"conv": (spec.conv_taps - 1, width)}
        if spec.value_rows is not None:
            self.value_table = parameter("embedding", spec.value_rows, spec.qkv_widths[2], std=1.0, split="columns")
        self.gate_counts = (spec.heads if spec.head_gates else 0, 0 if spec.value_rows is None else spec.kv_heads)
        if segments := tuple(count for count in self.gate_counts if count):
            slower = max(1.0, width / _FULL_RATE_WIDTH)
            self.gates = parameter("bias", segments, width, split="rows", mup_width_mult=slower)

        self.cache_shape = (2 * spec.kv_heads, size)
        self.rope_size = size if spec.rotary or spec.qk_norm else 0
        self.key_flops = 4 * spec.heads * size

    def forward(self, x: Tensor, context: LayerContext) -> Tensor:
        spec = self.spec
        x, head_gates, value_gates = self._convolve_and_gate(x, context)
        qkv = self.qkv(x).unflatten(-1, (-1, spec.head_size))  # (batch, length, heads + 2 kv_heads, head_size)
        rotary = None if context.rope is None else kernels.Rotary(*context.rope, self.qk_norm, spec.norm_eps)
        view, seeds, salt = context.view, context.dropout_seeds, self.dropout_salt
        dropout = spec.attention_dropout if self.training else 0.0
        if self._attends_directly and isinstance(view, FullSequenceView) and view.cache_bits == 16:
            mixed = kernels.attend(
                qkv,
                spec.kv_heads,
                starts=view.starts,
                dropout=dropout,
                keys=seeds,
                salt=salt,
                gates=head_gates,
                rotary=rotary,
            )
            return self.out(mixed.flatten(2))

        if rotary is not None:
            qkv = kernels.rotate(qkv, spec.kv_heads, *rotary)
        if self.value_table is not None:
            assert context.tokens is not None and value_gates is not None
            qkv = kernels.add_value_embeddings(qkv, context.tokens, self.value_table, value_gates)
        prefix = None if self.prefix is None else self.prefix.T.unflatten(1, (-1, spec.head_size))
        return self.out(view.attend(qkv, spec.kv_heads, dropout, seeds, salt, prefix, gates=head_gates).flatten(2))

    @property
    def _attends_directly(self) -> bool:
        """Whether nothing comes between QK-norm and attention, so that one op can do both."""
        return self.spec.qk_norm and self.value_table is None and self.prefix is None

    def _convolve_and_gate(self, x: Tensor, context: LayerContext) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Returns the projection's input, and the gates of the heads and of the value embeddings, if it has them."""
        if self.conv is not None:
            x, gates = context.view.scan("conv", kernels.convolve_and_gate, x, self.conv, self.gates)
        elif self.gates is not None:
            x, gates = kernels.convolve_and_gate(x, None, self.gates)
        else:
            return x, None, None
        if all(self.gate_counts):
            head_gates, value_gates = gates.split(self.gate_counts, dim=2)
            return x, head_gates, value_gates
        return x, gates if self.spec.head_gates else None, None if self.value_table is None else gates

    def set_tp_rank(self, rank: int, size: int) -> None:
        """Its heads then have the dropout masks that they have in the whole model."""
        self.dropout_salt = salt_from_head(self.spec.layer_idx, rank * self.spec.heads)

    def kernel_limits(self) -> list[KernelLimit]:
        from stoker.kernels.gpu.attention import MAX_HEAD_SIZE
        from stoker.kernels.gpu.gates import MAX_GATES

        return [
            KernelLimit("model.head_size", self.spec.head_size, MAX_HEAD_SIZE),
            KernelLimit("The number of gates, which follows model.heads,", sum(self.gate_counts), MAX_GATES),
        ]

    def training_costs(self, precision: Precision) -> Costs:
        spec, itemsize = self.spec, precision.itemsize
        qkv, mixed = sum(spec.qkv_widths), spec.qkv_widths[0]
        saved = itemsize * (qkv + mixed) + 4 * spec.heads  # the last is each head's log-sum-exp
        rotated = qkv - spec.qkv_widths[2] if self._attends_directly else qkv
        rotary_passes = 4 if spec.rotary else 0
        if spec.qk_norm:
            saved += itemsize * rotated
            rotary_passes = 5
        if precision.fp8:
            saved += mixed  # its cast
        moved, kernel_count = rotary_passes * rotated, 0
        if spec.conv_taps or self.gates is not None:
            passes = 3 + (4 if spec.conv_taps else 0) + (0 if self.gates is None else 4)  # as timed on an H100
            moved, kernel_count = moved + passes * spec.width, 3
            saved += 4 * sum(self.gate_counts)
            if spec.conv_taps or precision.fp8:  # the projection keeps something other than the layer's input
                saved += itemsize * spec.width
        if self.value_table is not None:
            moved, kernel_count = moved + 9 * spec.qkv_widths[2], kernel_count + 4
        return Costs(saved, (spec.heads, spec.head_size), moved_bytes=itemsize * moved, more_kernels=kernel_count)

    def scale_folds(self) -> dict[str, ScaleFold]:
        """A scale on each channel passes through the convolution."""
        heads = (self.spec.kv_heads, self.spec.head_size)
        values = ScaleFold(("qkv.weight", "qkv.bias", "prefix"), heads, tables=("value_table",))
        return {"qkv": ScaleFold(readers=("gates",)), "out": values}
