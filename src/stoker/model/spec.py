"""What a model is, apart from its weights."""

from typing import Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from stoker.config import Section, Size
from stoker.kernels.activation import Activation
from stoker.model.adapter import AdapterSettings
from stoker.quant import Quantization


class RopeScaling(Section):
    """Llama 3's stretch of the slow rotary frequencies (Grattafiori et al. 2024). A factor of 1 is none."""

    factor: float = Field(1.0, ge=1)
    original_context: int = Field(8192, gt=0)
    low_freq_factor: float = Field(1.0, gt=0)
    high_freq_factor: float = Field(4.0, gt=0)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("model.rope_scaling.high_freq_factor must be above low_freq_factor.")
        return self


class ModelSpec(Section):
    """The defaults are Llama's. A size left at 0 is derived from the others."""

    vocab_size: Size = Field(0, ge=0)  # 0: the tokenizer's
    context: int = Field(1024, ge=2)
    layers: int = Field(6, gt=0)
    width: int = Field(384, gt=0, le=32768)
    heads: int = Field(0, ge=0)
    kv_heads: int = Field(0, ge=0)  # fewer than `heads` is grouped-query attention; 1 is multi-query
    head_size: int = Field(0, ge=0)
    window: int = Field(0, ge=0)  # how many positions a token sees, itself included; 0: all before it
    hidden: int = Field(0, ge=0)  # the feed-forward's inner width
    norm: Literal["rmsnorm", "layernorm"] = "rmsnorm"
    norm_eps: float = Field(1e-5, gt=0)
    positions: Literal["rotary", "learned"] = "rotary"
    rope_base: float = Field(10_000.0, gt=1)
    rope_scaling: RopeScaling = RopeScaling()
    activation: Activation = "swiglu"
    qk_norm: bool = False
    bias: bool = False
    qkv_bias: bool = False  # biases on Q, K and V even without `bias`, as in Qwen2
    tied_head: bool = False
    logit_cap: float = Field(0.0, ge=0)  # logits become cap * tanh(logits / cap); 0: no cap
    dropout: float = Field(0.0, ge=0, lt=1)
    init: Literal["fan_in", "gpt2"] = "fan_in"
    base_width: int = Field(0, ge=0)  # muP: the width that the rates were tuned at; 0: no muP
    _adapter: AdapterSettings = PrivateAttr(AdapterSettings())  # it is a section of its own, so no dump has it
    _quantization: Quantization = PrivateAttr(Quantization())

    @model_validator(mode="after")
    def _complete(self) -> Self:
        usual_size = self.head_size or (64 if self.width % 64 == 0 and self.width >= 256 else 32)
        self.derive("heads", self.width // usual_size if self.width % usual_size == 0 else 1)
        if not self.head_size and self.width % self.heads:
            raise ValueError(
                f"model.width={self.width} is not a multiple of model.heads={self.heads}. "
                "Change one of them, or set model.head_size."
            )
        self.derive("head_size", self.width // self.heads)
        self.derive("kv_heads", self.heads)
        # SwiGLU has three matrices for the others' two, so two thirds of the width costs the same.
        gated_hidden = -(-self.width * 8 // (3 * 64)) * 64
        self.derive("hidden", gated_hidden if self.activation == "swiglu" else 4 * self.width)
        if self.heads % self.kv_heads:
            raise ValueError(f"model.kv_heads={self.kv_heads} must divide model.heads={self.heads}.")
        if (self.positions == "rotary" or self.qk_norm) and self.head_size % 2:
            raise ValueError(f"Rotary positions and QK-norm need an even model.head_size, not {self.head_size}.")
        return self

    @property
    def adapter(self) -> AdapterSettings:
        return self._adapter

    def adapted(self, adapter: AdapterSettings) -> Self:
        """With this adapter in place of its own. Raises ValueError if the two do not go together."""
        if adapter.low_rank and self.quantization:
            raise ValueError("A LoRA does not go on a quantised model. Merge it into the original, and quantise that.")
        if adapter.kind == "prefix" and self.window:
            raise ValueError(
                f"A prefix would fall out of this model's sliding window of {self.window:,} tokens. "
                "Choose another adapter.kind, or set model.window=0."
            )
        if adapter.targets == ("gate",) and self.activation != "swiglu":
            raise ValueError(f"adapter.targets is the gate alone, and a feed-forward with {self.activation} has none.")
        spec = self.model_copy()
        spec._adapter = adapter
        return spec

    @property
    def quantization(self) -> Quantization:
        return self._quantization

    def quantized(self, quantization: Quantization) -> Self:
        """With this quantisation in place of its own. Raises ValueError if it has a LoRA."""
        spec = self.model_copy()
        spec._quantization = quantization
        return spec.adapted(self.adapter)

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        return self.heads * self.head_size, self.kv_heads * self.head_size, self.kv_heads * self.head_size

    @property
    def up_widths(self) -> tuple[int, ...]:
        return (self.hidden, self.hidden) if self.activation == "swiglu" else (self.hidden,)
