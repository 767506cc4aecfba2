"""What a model is, apart from its weights: the settings of the whole, and the spec of each layer that follows."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

from pydantic import Field, PrivateAttr, TypeAdapter, ValidationInfo, field_validator, model_validator

from stoker.config import NO_OPTIONS, Options, Section, Size
from stoker.kernels.activation import Activation
from stoker.kernels.experts import MAX_EXPERTS, Gating
from stoker.model.adapters.settings import TARGETS, AdapterSettings
from stoker.model.plugins import layer_class, prototype
from stoker.model.sublayer import Capability, Sublayer, declared_parameters
from stoker.quant import Quantization
from stoker.registry import FEED_FORWARDS, MIXERS

Norm = Literal["rmsnorm", "layernorm"]
NO_FEED_FORWARD = "none"  # in `model.feed_forwards`, a block that is a mixer alone
# The settings that let a small model learn faster, and that no class of transformers or llama.cpp has.
EXTRAS = ("value_embeddings", "head_gates", "conv_taps", "embedding_skips", "ngram_rows")
_LONGEST_PATTERN = 4096
# Quantising and starting a prefix run one block at a time, without the embedding. A prefix also moves the engine's
# position 0, where a convolution's state begins.
_LACKS = {"embedding_skips": ("supports_quantization", "supports_prefix"), "conv_taps": ("supports_prefix",)}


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


class Latent(Section):
    """Multi-head latent attention (DeepSeek-AI 2024). A size left at 0 is derived from the model's."""

    kv_rank: int = Field(0, ge=0)  # of the latent that all heads' keys and values come from
    q_rank: int = Field(0, ge=0)  # of the queries' own latent; 0: they have none
    rope_size: int = Field(0, ge=0, multiple_of=2)  # the rotary part of a query, and of the key that the heads share


class StateSpace(Section):
    """The sizes that the state-space mixers share. A size left at 0 is that of the mixer's paper."""

    modes: int = Field(0, ge=0, le=256)  # the numbers in each channel's state
    expand: int = Field(2, gt=0, le=16)  # Mamba's channels, as a multiple of the width
    taps: int = Field(4, gt=1, le=8)  # of Mamba's convolution
    step_rank: int = Field(0, ge=0)  # of Mamba's projection to its step sizes
    groups: int = Field(1, gt=0)  # of Mamba-2's heads, each of which shares B and C


class Experts(Section):
    """A mixture of experts. With a `count`, and no `experts` in the pattern, it replaces each dense feed-forward."""

    count: int = Field(0, ge=0, le=MAX_EXPERTS)
    active: int = Field(0, ge=0)  # for each token; 0: two
    hidden: int = Field(0, ge=0)  # of each expert; 0: `model.hidden`
    shared: int = Field(0, ge=0, le=MAX_EXPERTS)  # more experts, which every token uses
    scores: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True  # a token's gates add up to 1, if it has several: a lone gate of 1 would learn nothing
    scale: float = Field(1.0, gt=0)  # of the gates
    capacity: float = Field(0.0, ge=0, le=MAX_EXPERTS)  # in training, times its fair share of a sequence; 0: no limit
    balance_loss: float = Field(0.01, ge=0)
    z_loss: float = Field(0.001, ge=0)
    bias_step: float = Field(0.0, ge=0)  # by which a bias on each score moves against that expert's load; 0: no bias

    @property
    def gating(self) -> Gating:
        return Gating(self.active, self.scores == "sigmoid", self.normalize and self.active > 1, self.scale)


def _is_none(value: object) -> bool:
    return value is None


def _is_off(value: object) -> bool:
    return not value


class LayerOverrides(Section):
    """One entry of `model.per_layer`. A key that is given replaces the model's value, and nothing is derived again."""

    heads: int | None = Field(None, gt=0, exclude_if=_is_none)
    kv_heads: int | None = Field(None, gt=0, exclude_if=_is_none)
    head_size: int | None = Field(None, gt=0, exclude_if=_is_none)
    window: int | None = Field(None, ge=0, exclude_if=_is_none)
    hidden: int | None = Field(None, gt=0, exclude_if=_is_none)
    norm: Norm | None = Field(None, exclude_if=_is_none)
    norm_eps: float | None = Field(None, gt=0, exclude_if=_is_none)
    qk_norm: bool | None = Field(None, exclude_if=_is_none)
    rotary: bool | None = Field(None, exclude_if=_is_none)
    rope_base: float | None = Field(None, gt=1, exclude_if=_is_none)
    rope_scaling: RopeScaling | None = Field(None, exclude_if=_is_none)


class _FusedWidths:
    """The segments of the fused matrices, which a model's spec and a layer's both give."""

    @property
    def qkv_widths(self: Any) -> tuple[int, int, int]:
        return self.heads * self.head_size, self.kv_heads * self.head_size, self.kv_heads * self.head_size

    @property
    def up_widths(self: Any) -> tuple[int, ...]:
        return (self.hidden, self.hidden) if self.activation == "swiglu" else (self.hidden,)


@dataclass(frozen=True)
class LayerSpec(_FusedWidths):
    """All that one block is built from. Two layers that differ only in their place compare equal."""

    layer_idx: int = field(compare=False)
    mixer: str
    feed_forward: str | None
    rotary: bool  # whether queries and keys turn with their position
    value_rows: int | None  # of its value embeddings, if it has any
    adapter: AdapterSettings
    quantization: Quantization
    # The rest are the settings of the same names in `ModelSpec`.
    context: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    window: int
    hidden: int
    norm: Norm
    norm_eps: float
    rope_base: float
    rope_scaling: RopeScaling
    activation: Activation
    qk_norm: bool
    bias: bool
    qkv_bias: bool
    dropout: float
    attention_dropout: float
    head_gates: bool
    conv_taps: int
    embedding_skips: bool
    latent: Latent
    ssm: StateSpace
    experts: Experts
    options: Options

    @property
    def mixer_class(self) -> type[Sublayer]:
        return layer_class(MIXERS, self.mixer)

    @property
    def feed_forward_class(self) -> type[Sublayer] | None:
        return layer_class(FEED_FORWARDS, self.feed_forward) if self.feed_forward else None

    @property
    def kinds(self) -> list[type[Sublayer]]:
        """The class of its mixer, and then that of its feed-forward if it has one."""
        return [kind for kind in (self.mixer_class, self.feed_forward_class) if kind is not None]

    @property
    def sublayers(self) -> list[Sublayer]:
        """Modules of its `kinds` on the meta device, which tell its cache, its states and its costs."""
        return [prototype(kind, self) for kind in self.kinds]


class ModelSpec(_FusedWidths, Section):
    """The defaults are Llama's. A size left at 0 is derived from the others.

    `mixers`, `feed_forwards`, `per_layer` and `value_embeddings` are patterns, which repeat through the layers.
    """

    vocab_size: Size = Field(0, ge=0)  # 0: the tokenizer's
    context: int = Field(1024, ge=2)
    layers: int = Field(6, gt=0)
    width: int = Field(384, gt=0, le=32768)
    heads: int = Field(0, ge=0)
    kv_heads: int = Field(0, ge=0)  # fewer than `heads` is grouped-query attention; 1 is multi-query
    head_size: int = Field(0, ge=0)
    window: int = Field(0, ge=0)  # how many positions a token sees, itself included; 0: all before it
    hidden: int = Field(0, ge=0)  # the feed-forward's inner width
    norm: Norm = "rmsnorm"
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
    attention_dropout: float | None = Field(None, ge=0, lt=1, exclude_if=_is_none)  # of its weights; None: `dropout`
    init: Literal["fan_in", "gpt2"] = "fan_in"
    base_width: int = Field(0, ge=0)  # muP: the width that the rates were tuned at; 0: no muP
    mixers: tuple[str, ...] = Field(("attention",), min_length=1)
    feed_forwards: tuple[str, ...] = Field(("dense",), min_length=1)
    embedding_norm: bool = False  # a norm before the first block, as in RWKV
    # A table of token vectors, added to V. True: in every other layer, counting from the last. Or a pattern.
    value_embeddings: bool | tuple[bool, ...] = Field(False, exclude_if=_is_off)
    head_gates: bool = Field(False, exclude_if=_is_off)  # on each attention head's output, from the layer's input
    conv_taps: int = Field(0, ge=0, le=8, exclude_if=_is_off)  # of a causal convolution before attention; 0: none
    embedding_skips: bool = Field(False, exclude_if=_is_off)  # each block adds a learnt share of the embedding
    ngram_rows: Size = Field(0, ge=0, lt=2**30, exclude_if=_is_off)  # of each hashed n-gram table; 0: there is none
    ngram_order: int = Field(2, ge=2, le=4, exclude_if=lambda order: order == 2)  # tables for 2 tokens, up to this many
    latent: Latent = Latent()
    ssm: StateSpace = StateSpace()
    experts: Experts = Experts()
    per_layer: tuple[LayerOverrides, ...] = Field((), exclude_if=lambda pattern: not pattern)
    options: Options = NO_OPTIONS  # keyword arguments of the plug-in layers
    _adapter: AdapterSettings = PrivateAttr(AdapterSettings())  # it is a section of its own, so no dump has it
    _quantization: Quantization = PrivateAttr(Quantization())
    _whole_vocab_size: int = PrivateAttr(0)  # in a tensor-parallel rank's spec, whose `vocab_size` is its own part

    @model_validator(mode="before")
    @classmethod
    def _none_is_a_feed_forward(cls, values: Any) -> Any:
        """`--set` reads the word none as None, which would otherwise ask for the default."""
        if isinstance(values, Mapping) and values.get("feed_forwards", "") is None:
            return {**values, "feed_forwards": NO_FEED_FORWARD}
        return values

    @field_validator("mixers", "feed_forwards", mode="before")
    @classmethod
    def _as_pattern(cls, given: Any, info: ValidationInfo) -> Any:
        return parse_pattern(given, str(info.field_name))

    @model_validator(mode="after")
    def _derive_sizes(self) -> Self:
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
        gated_hidden = math.ceil(self.width * 8 / 3 / 64) * 64
        self.derive("hidden", gated_hidden if self.activation == "swiglu" else 4 * self.width)
        return self

    @model_validator(mode="after")
    def _place_experts(self) -> Self:
        if self.experts.count and "experts" not in self.feed_forwards:
            self.__dict__["feed_forwards"] = tuple("experts" if ff == "dense" else ff for ff in self.feed_forwards)
        if "experts" not in self.feed_forwards and (changed := self.experts.model_dump(exclude_defaults=True)):
            remedy = "Add experts to model.feed_forwards" if self.experts.count else "Set model.experts.count too"
            raise ValueError(f"model.experts.{next(iter(changed))} is set, and no layer has experts. {remedy}.")
        return self

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        for key, pattern in self._patterns.items():
            if len(pattern) > self.layers:
                raise ValueError(f"model.{key} names {len(pattern)} layers, and model.layers is {self.layers}.")
        for kind in self._kinds():
            self.__dict__.update(kind.derive_settings(self))
        layers = self.distinct_layers
        for layer in layers:
            try:
                _check_layer(layer)
            except ValueError as error:
                where = f"In layer {layer.layer_idx}, with model.per_layer: " if self.per_layer else ""
                raise ValueError(f"{where}{error}") from None
        if any(layer.window for layer in layers) and not self.attends:
            raise ValueError("model.window limits attention, and model.mixers has none. Leave it out.")
        if unknown := sorted(self.options.keys() - self._option_names()):
            known = ", ".join(sorted(self._option_names())) or "none"
            raise ValueError(
                f"No layer of this model takes model.options.{unknown[0]}. A plug-in layer's options are the "
                f"arguments of its __init__ that have a default, and here those are: {known}."
            )
        return self

    @model_validator(mode="after")
    def _check_extras(self) -> Self:
        if self.conv_taps == 1:
            raise ValueError("A convolution of model.conv_taps=1 reads no other token. Use 2 or more, or 0 for none.")
        if self.ngram_order != 2 and not self.ngram_rows:
            raise ValueError("model.ngram_order is set, and there are no n-gram tables. Set model.ngram_rows too.")
        if idle := self._idle_extras():
            raise ValueError(
                f"model.{idle[0]} is for layers whose mixer is attention, and it reaches none. "
                "Leave it out, or change it or model.mixers."
            )
        return self

    def _idle_extras(self) -> list[str]:
        """The settings of attention that are on, and that no layer takes up."""
        idle = [] if "attention" in self.mixers else ["head_gates", "conv_taps"]
        if self.value_embeddings and all(layer.value_rows is None for layer in self.distinct_layers):
            idle.append("value_embeddings")
        return [key for key in idle if getattr(self, key)]

    @property
    def _patterns(self) -> dict[str, tuple[Any, ...]]:
        """Those of the settings that repeat through the layers which it has."""
        values = self.value_embeddings
        if values is True:
            values = (self.layers % 2 == 1, self.layers % 2 == 0)[: self.layers]
        patterns = {"mixers": self.mixers, "feed_forwards": self.feed_forwards, "per_layer": self.per_layer}
        return {key: pattern for key, pattern in (patterns | {"value_embeddings": values}).items() if pattern}

    def mixer_of(self, layer_idx: int) -> str:
        return self.mixers[layer_idx % len(self.mixers)]

    def feed_forward_of(self, layer_idx: int) -> str:
        return self.feed_forwards[layer_idx % len(self.feed_forwards)]

    def layer(self, layer_idx: int) -> LayerSpec:
        settings = {name: self.__dict__[name] for name in _INHERITED}
        settings["rotary"] = self.positions == "rotary"
        if self.attention_dropout is None:
            settings["attention_dropout"] = self.dropout
        if self.per_layer:
            overrides = self.per_layer[layer_idx % len(self.per_layer)]
            settings |= {name: value for name, value in overrides if value is not None}
        values = self._patterns.get("value_embeddings", (False,))
        settings["value_rows"] = (
            (self._whole_vocab_size or self.vocab_size) if values[layer_idx % len(values)] else None
        )
        if self.mixer_of(layer_idx) != "attention":
            settings |= {"value_rows": None, "head_gates": False, "conv_taps": 0}
        feed_forward = self.feed_forward_of(layer_idx)
        return LayerSpec(
            layer_idx=layer_idx,
            mixer=self.mixer_of(layer_idx),
            feed_forward=None if feed_forward == NO_FEED_FORWARD else feed_forward,
            adapter=self.adapter,
            quantization=self.quantization,
            **settings,
        )

    @property
    def layer_specs(self) -> list[LayerSpec]:
        return [self.layer(layer_idx) for layer_idx in range(self.layers)]

    @property
    def distinct_layers(self) -> list[LayerSpec]:
        """The first layers, up to where the patterns start again together. All later layers repeat these."""
        period = math.lcm(*map(len, self._patterns.values()))
        return [self.layer(layer_idx) for layer_idx in range(min(period, self.layers))]

    @property
    def layer_counts(self) -> list[tuple[LayerSpec, int]]:
        """Each of the `distinct_layers`, with the number of layers that are like it."""
        distinct = self.distinct_layers
        return [(layer, len(range(layer.layer_idx, self.layers, len(distinct)))) for layer in distinct]

    def _kinds(self) -> dict[type[Sublayer], str]:
        """The class of each kind of mixer and feed-forward that it has, and the setting that asks for it."""
        kinds = {layer_class(MIXERS, name): f"model.mixers={name}" for name in self.mixers}
        for name in self.feed_forwards:  # the base class stands for none, since it supports nothing
            kind = Sublayer if name == NO_FEED_FORWARD else layer_class(FEED_FORWARDS, name)
            kinds[kind] = f"model.feed_forwards={name}"
        return kinds

    def _option_names(self) -> set[str]:
        return {name for kind in self._kinds() for name in kind.option_names}

    def lacks(self, capability: Capability) -> str | None:
        """The first setting that keeps the model from having this capability, for a refusal to name."""
        for kind, setting in self._kinds().items():
            if not getattr(kind, capability):
                return setting
        for key, lacking in _LACKS.items():
            if getattr(self, key) and capability in lacking:
                return f"model.{key}"
        return "model.embedding_norm" if self.embedding_norm else None

    @property
    def unverified(self) -> list[LayerSpec]:
        """Those of the `distinct_layers` that have a kind which is not `verified`, such as a plug-in."""
        if all(kind.verified for kind in self._kinds()):
            return []
        return [layer for layer in self.distinct_layers if not all(kind.verified for kind in layer.kinds)]

    @property
    def attends(self) -> bool:
        """Whether any layer keeps something of every token."""
        return any(sublayer.cache_shape for layer in self.distinct_layers for sublayer in layer.sublayers)

    @property
    def recurrent(self) -> bool:
        """Whether any layer carries a state from token to token."""
        return any(sublayer.state_shapes for layer in self.distinct_layers for sublayer in layer.sublayers)

    @property
    def extras(self) -> list[str]:
        """Those of the `EXTRAS` that are on, as in "model.head_gates"."""
        return [f"model.{key}" for key in EXTRAS if getattr(self, key)]

    @property
    def adapter(self) -> AdapterSettings:
        return self._adapter

    def _lora_targets(self) -> list[str]:
        tables = (declared_parameters(sublayer) for layer in self.distinct_layers for sublayer in layer.sublayers)
        named = {target for table in tables for info in table.values() for target in info.lora_targets}
        return [target for target in TARGETS if target in named]

    def adapted(self, adapter: AdapterSettings) -> Self:
        """With this adapter in place of its own. Raises ValueError if the two do not go together."""
        if adapter.low_rank and self.quantization:
            raise ValueError("A LoRA does not go on a quantised model. Merge it into the original, and quantise that.")
        needed: Capability = "supports_lora" if adapter.low_rank else "supports_prefix"
        if (adapter.low_rank or adapter.length) and (obstacle := self.lacks(needed)):
            raise ValueError(
                f"adapter.kind={adapter.kind} is for dense transformers, and this model has {obstacle}. "
                "Use adapter.kind=bottleneck, or train all the weights."
            )
        if adapter.length and (window := max(layer.window for layer in self.distinct_layers)):
            raise ValueError(
                f"A prefix would fall out of this model's sliding window of {window:,} tokens. "
                "Choose another adapter.kind, or set model.window=0."
            )
        if adapter.low_rank and set(adapter.targets).isdisjoint(own := self._lora_targets()):
            raise ValueError(
                f"adapter.targets is {','.join(adapter.targets)}, and this model has none of those matrices. "
                f"Its targets are: {', '.join(own) or 'none'}."
            )
        if adapter.tokens and 0 < self.vocab_size <= adapter.tokens[-1]:
            raise ValueError(f"adapter.tokens has {adapter.tokens[-1]}, and the model has {self.vocab_size:,} tokens.")
        spec = self.model_copy()
        spec._adapter = adapter
        return spec

    @property
    def quantization(self) -> Quantization:
        return self._quantization

    def quantized(self, quantization: Quantization) -> Self:
        """With this quantisation in place of its own. Raises ValueError if it has a LoRA, or layers that cannot."""
        changes_anything = quantization != Quantization()  # an 8-bit cache alone is falsy
        if changes_anything and (obstacle := self.lacks("supports_quantization")):
            raise ValueError(f"Only dense transformers can be quantised, and this model has {obstacle}.")
        spec = self.model_copy()
        spec._quantization = quantization
        return spec.adapted(self.adapter)

    def tp_shard(self, ranks: int, vocab_size: int) -> Self:
        """The narrower model that one of so many tensor-parallel ranks runs."""

        def divided(settings: Section) -> dict[str, int]:
            sizes = {name: getattr(settings, name) for name in ("heads", "kv_heads", "hidden")}
            return {name: size // ranks for name, size in sizes.items() if size}

        per_layer = tuple(overrides.model_copy(update=divided(overrides)) for overrides in self.per_layer)
        spec = self.model_copy(update={**divided(self), "per_layer": per_layer, "vocab_size": vocab_size})
        spec._whole_vocab_size = self.vocab_size
        return spec

    def with_layers(self, kept: Sequence[int]) -> Self:
        """The model of only these layers. Each stays as it is, and the settings of a kind that is gone go with it."""
        patterns = {}
        for key, pattern in self._patterns.items():
            entries = tuple(pattern[layer_idx % len(pattern)] for layer_idx in kept)
            patterns[key] = entries if len(set(entries)) > 1 else entries[:1]
        spec = self.model_copy(update={"layers": len(kept), **patterns})
        options = {name: value for name, value in self.options.items() if name in spec._option_names()}
        unused: dict[str, Any] = {"options": TypeAdapter(Options).validate_python(options)}
        unused |= {key: type(self).model_fields[key].default for key in spec._idle_extras()}
        if "experts" not in spec.feed_forwards:
            unused["experts"] = Experts()
        if not spec.attends:
            unused["window"] = 0
            unused["per_layer"] = tuple(each.model_copy(update={"window": None}) for each in spec.per_layer)
        return spec.model_copy(update=unused)


_INHERITED = [each.name for each in fields(LayerSpec) if each.name in ModelSpec.model_fields]


def _check_layer(layer: LayerSpec) -> None:
    if layer.heads % layer.kv_heads:
        raise ValueError(f"model.kv_heads={layer.kv_heads} must divide model.heads={layer.heads}.")
    if (layer.rotary or layer.qk_norm) and layer.head_size % 2:
        raise ValueError(f"Rotary positions and QK-norm need an even model.head_size, not {layer.head_size}.")
    for kind in layer.kinds:
        kind.check_spec(layer)


def parse_pattern(given: Any, key: str) -> Any:
    """The names in `model.mixers` or `model.feed_forwards`, from a list or from words with commas between them.

    `mamba*3` stands for three. Anything that is neither is returned as it is, for pydantic to refuse.
    """
    if isinstance(given, str):
        given = re.findall(r"[^\s,\[\]'\"]+", re.sub(r"\s*\*\s*", "*", given))
    if not isinstance(given, list | tuple):
        return given
    names: list[str] = []
    for word in map(str, given):
        name, star, count = word.partition("*")
        name = name.lower().replace("-", "")
        if key == "mixers":
            layer_class(MIXERS, name)
        elif name != NO_FEED_FORWARD:
            layer_class(FEED_FORWARDS, name)
        if star and not (count.isdecimal() and 0 < int(count[:9]) <= _LONGEST_PATTERN - len(names)):
            raise ValueError(f"'{word}' must count from 1 to {_LONGEST_PATTERN} layers, as in {name}*3")
        names += [name] * int(count or 1)
    return tuple(names)
