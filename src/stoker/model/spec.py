"""What a model is, apart from its weights."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, PrivateAttr, ValidationInfo, field_validator, model_validator

from stoker.config import Section, Size
from stoker.kernels.activation import Activation
from stoker.kernels.experts import MULTIPLE
from stoker.model.adapters.settings import AdapterSettings
from stoker.model.kinds import ATTENDING, Experts, FeedForwardKind, Latent, Mixer, StateSpace, pattern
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
    positions: Literal["rotary", "learned", "none"] = "rotary"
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
    mixers: tuple[Mixer, ...] = Field(("attention",), min_length=1)  # a pattern, which repeats through the layers
    feed_forwards: tuple[FeedForwardKind, ...] = Field(("dense",), min_length=1)  # likewise
    embedding_norm: bool = False  # a norm before the first block, as in RWKV
    latent: Latent = Latent()
    ssm: StateSpace = StateSpace()
    experts: Experts = Experts()
    _adapter: AdapterSettings = PrivateAttr(AdapterSettings())  # it is a section of its own, so no dump has it
    _quantization: Quantization = PrivateAttr(Quantization())

    @model_validator(mode="before")
    @classmethod
    def _none_is_a_feed_forward(cls, values: Any) -> Any:
        absent = isinstance(values, Mapping) and values.get("feed_forwards", "") is None
        return {**values, "feed_forwards": "none"} if absent else values

    @field_validator("mixers", "feed_forwards", mode="before")
    @classmethod
    def _as_pattern(cls, given: Any, info: ValidationInfo) -> Any:
        return pattern(given, Mixer if info.field_name == "mixers" else FeedForwardKind)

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

    @model_validator(mode="after")
    def _suits_its_layers(self) -> Self:
        for key in ("mixers", "feed_forwards"):
            if (length := len(getattr(self, key))) > self.layers:
                raise ValueError(f"model.{key} names {length} layers, and model.layers is {self.layers}.")
        if "latent" in self.mixers:
            usual = {
                "kv_rank": min(4 * self.head_size, max(1, self.width // 2)),
                "rope_size": -(-self.head_size // 4) * 2,
            }
            sizes = {key: getattr(self.latent, key) or size for key, size in usual.items()}
            self.__dict__["latent"] = self.latent.model_copy(update=sizes)
        if "mamba2" in self.mixers and self.ssm.expand * self.width % (self.head_size * self.ssm.groups):
            raise ValueError(
                f"mamba2 has model.ssm.expand × model.width = {self.ssm.expand * self.width} channels, which do not "
                f"divide into model.ssm.groups={self.ssm.groups} of heads of model.head_size={self.head_size}."
            )
        if self.window and not self.attends:
            raise ValueError("model.window limits attention, and model.mixers has none. Leave it out.")
        return self

    @model_validator(mode="after")
    def _has_experts(self) -> Self:
        given, kinds = self.experts, self.feed_forwards
        if given.count and "experts" not in kinds:
            self.__dict__["feed_forwards"] = kinds = tuple("experts" if kind == "dense" else kind for kind in kinds)
        if "experts" not in kinds:
            if key := next((key for key, value in given if value != getattr(Experts(), key)), None):
                cure = "Add experts to model.feed_forwards" if given.count else "Set model.experts.count too"
                raise ValueError(f"model.experts.{key} is set, and no layer has experts. {cure}.")
            return self
        usual = {"count": 8, "active": 2, "hidden": self.hidden}
        experts = given.model_copy(update={key: getattr(given, key) or size for key, size in usual.items()})
        if experts.count < max(2, experts.active):
            raise ValueError(
                f"model.experts.count={experts.count} must be at least 2, "
                f"and at least model.experts.active={experts.active}."
            )
        for key, size in (("width", self.width), ("experts.hidden" if given.hidden else "hidden", experts.hidden)):
            if size % MULTIPLE:
                raise ValueError(f"Experts need model.{key} to be a multiple of {MULTIPLE}, not {size}.")
        self.__dict__["experts"] = experts
        return self

    def expert(self, count: int) -> Self:
        """The spec whose dense feed-forward is this many experts side by side."""
        return self.model_copy(update={"hidden": count * self.experts.hidden, "bias": False})

    def mixer_of(self, layer: int) -> Mixer:
        return self.mixers[layer % len(self.mixers)]

    def feed_forward_of(self, layer: int) -> FeedForwardKind:
        return self.feed_forwards[layer % len(self.feed_forwards)]

    @property
    def attends(self) -> bool:
        return any(kind in ATTENDING for kind in self.mixers)

    @property
    def recurrent(self) -> bool:
        """Whether any layer carries a state from token to token."""
        return "rwkv" in self.feed_forwards or any(kind not in ATTENDING for kind in self.mixers)

    @property
    def novelty(self) -> str | None:
        """The first setting that makes it more than a dense transformer, for a feature that needs one to name."""
        others = [f"model.mixers={kind}" for kind in self.mixers if kind != "attention"]
        others += [f"model.feed_forwards={kind}" for kind in self.feed_forwards if kind != "dense"]
        return next(iter(others + ["model.embedding_norm"] * self.embedding_norm), None)

    @property
    def adapter(self) -> AdapterSettings:
        return self._adapter

    def adapted(self, adapter: AdapterSettings) -> Self:
        """With this adapter in place of its own. Raises ValueError if the two do not go together."""
        if adapter.low_rank and self.quantization:
            raise ValueError("A LoRA does not go on a quantised model. Merge it into the original, and quantise that.")
        if self.novelty and adapter and adapter.kind != "bottleneck":
            raise ValueError(
                f"adapter.kind={adapter.kind} is for dense transformers, and this model has {self.novelty}. "
                "Use adapter.kind=bottleneck, or train all the weights."
            )
        if adapter.kind == "prefix" and self.window:
            raise ValueError(
                f"A prefix would fall out of this model's sliding window of {self.window:,} tokens. "
                "Choose another adapter.kind, or set model.window=0."
            )
        if adapter.targets == ("gate",) and self.activation != "swiglu":
            raise ValueError(f"adapter.targets is the gate alone, and a feed-forward with {self.activation} has none.")
        if adapter.tokens and 0 < self.vocab_size <= adapter.tokens[-1]:
            raise ValueError(f"adapter.tokens has {adapter.tokens[-1]}, and the model has {self.vocab_size:,} tokens.")
        spec = self.model_copy()
        spec._adapter = adapter
        return spec

    @property
    def quantization(self) -> Quantization:
        return self._quantization

    def quantized(self, quantization: Quantization) -> Self:
        """With this quantisation in place of its own. Raises ValueError if it has a LoRA, or layers of other kinds."""
        if self.novelty and quantization != Quantization():  # an 8-bit cache alone is falsy
            raise ValueError(f"Only dense transformers can be quantised, and this model has {self.novelty}.")
        spec = self.model_copy()
        spec._quantization = quantization
        return spec.adapted(self.adapter)

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        return self.heads * self.head_size, self.kv_heads * self.head_size, self.kv_heads * self.head_size

    @property
    def step_rank(self) -> int:
        return self.ssm.step_rank or -(-self.width // 16)

    def input_widths(self, mixer: str) -> tuple[int, ...]:
        """The segments of a mixer's first projection."""
        latent, channels = self.latent, self.ssm.expand * self.width
        if mixer == "latent":
            return latent.q_rank or self.heads * (self.head_size + latent.rope_size), latent.kv_rank, latent.rope_size
        if mixer == "mamba2":  # the gate, x, B, C and the steps
            shared = self.ssm.groups * self.ssm.modes_of(mixer)
            return channels, channels, shared, shared, channels // self.head_size
        return {"linear": (self.heads * self.head_size,) * 3, "s4": (self.width,) * 2, "mamba": (channels,) * 2}[mixer]

    def rotary_size(self, mixer: str) -> int:
        """How much of a head turns, if any. QK-norm is part of the rotary kernel, so it needs a rotation too."""
        if self.positions != "rotary" and not (self.qk_norm and mixer == "attention"):
            return 0
        return {"attention": self.head_size, "linear": self.head_size, "latent": self.latent.rope_size}.get(mixer, 0)

    def cached_heads(self, layer: int) -> tuple[int, int]:
        """How many vectors a layer keeps for each token, and their size."""
        latent = (1, self.latent.kv_rank + self.latent.rope_size)
        return {"attention": (2 * self.kv_heads, self.head_size), "latent": latent}.get(self.mixer_of(layer), (0, 0))

    @property
    def up_widths(self) -> tuple[int, ...]:
        return (self.hidden, self.hidden) if self.activation == "swiglu" else (self.hidden,)
