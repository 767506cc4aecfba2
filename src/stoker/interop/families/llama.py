"""Llama, and `LlamaLike`, the base of the many families that took over its config keys and tensor names."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor

from stoker.config import Table
from stoker.interop.families.base import Config, Family, GGUFArchitecture, UnsupportedError
from stoker.model import ModelSpec, ParameterInfo, parameter_table
from stoker.registry import register
from stoker.tokenizer import Tokenizer

_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_SCALING_KEYS = {
    "factor": "factor",
    "original_context": _ORIGINAL_CONTEXT,
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
}
ROTARY = ("rope_base", *(f"rope_scaling.{key}" for key in _SCALING_KEYS))


class LlamaLike(Family):
    """RMSNorm, rotary positions with Llama 3's scaling, grouped queries and SwiGLU, unless a subclass says otherwise.

    A subclass with "window" among its `options` gets the key `sliding_window`.
    """

    options: Collection[str] = ROTARY
    keys: Mapping[str, str] = {
        "vocab_size": "vocab_size",
        "context": "max_position_embeddings",
        "layers": "num_hidden_layers",
        "width": "hidden_size",
        "heads": "num_attention_heads",
        "kv_heads": "num_key_value_heads",
        "head_size": "head_dim",
        "hidden": "intermediate_size",
        "norm_eps": "rms_norm_eps",
        "tied_head": "tie_word_embeddings",
        "dropout": "attention_dropout",
    }
    bias_keys: Mapping[str, str] = {}  # for "mixer" or "feed_forward", the key that gives all its matrices biases

    tensors: Mapping[str, list[str]] = {
        "embedding": ["model.embed_tokens"],
        "mixer_norm": ["input_layernorm"],
        "mixer.qk_norm": ["self_attn.q_norm.weight", "self_attn.k_norm.weight"],
        "mixer.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "mixer.out": ["self_attn.o_proj"],
        "feed_forward_norm": ["post_attention_layernorm"],
        "feed_forward.up": ["mlp.gate_proj", "mlp.up_proj"],
        "feed_forward.down": ["mlp.down_proj"],
        "norm": ["model.norm"],
        "head": ["lm_head"],
    }
    buffers = ("rotary_emb.inv_freq",)

    def read_config(self, config: Config) -> Table:
        settings = super().read_config(config) | _read_rotary(config)
        if "window" in self.options:
            settings["window"] = self.read_window(config)
        if any(config.get(key) for key in self.bias_keys.values()):
            settings["bias"] = True
        return settings

    def read_window(self, config: Config) -> Any:
        """The sliding window of every layer, or 0."""
        return config.get("sliding_window") or 0

    def write_config(self, spec: ModelSpec) -> dict[str, Any]:
        config = super().write_config(spec) | _write_rotary(spec)
        if "window" in self.options:
            config |= self.write_window(spec)
        has_biases = {"mixer": spec.bias or spec.qkv_bias, "feed_forward": spec.bias}
        return config | {key: has_biases[sublayer] for sublayer, key in self.bias_keys.items()}

    def write_window(self, spec: ModelSpec) -> dict[str, Any]:
        return {"sliding_window": spec.window or None}

    def _biased_sublayers(self, config: Config) -> set[str]:
        return {sublayer for sublayer, key in self.bias_keys.items() if config.get(key)}

    def refine_spec(self, spec: ModelSpec, config: Config, stored: Mapping[str, Tensor]) -> ModelSpec:
        """A model with biases on Q, K and V alone is exported with zeros for those of attention's output."""
        if self._biased_sublayers(config) != {"mixer"}:
            return spec
        outputs = [key for key in stored if key.endswith(f"{self.tensors['mixer.out'][0]}.bias")]
        if outputs and not any(stored[key].any() for key in outputs):
            return spec.model_copy(update={"bias": False, "qkv_bias": True})
        return spec

    def stored_parameters(self, spec: ModelSpec, config: Config) -> dict[str, ParameterInfo]:
        """`model.bias` covers both sublayers, and these classes have a key for each."""
        if not (biased := self._biased_sublayers(config)):
            return parameter_table(spec)
        unbiased = [f".{sublayer}." for sublayer in ("mixer", "feed_forward") if sublayer not in biased]
        return {
            name: info
            for name, info in parameter_table(spec.model_copy(update={"bias": True})).items()
            if not (name.endswith(".bias") and any(sublayer in name for sublayer in unbiased))
        }


def _read_rotary(config: Config) -> Table:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise UnsupportedError(f"the rotary settings {rope!r}")
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor")) not in (None, 1):
        raise UnsupportedError("rotary positions in only part of each head")
    settings = {"rope_base": rope.get("rope_theta", config.get("rope_theta"))}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "llama3":
        # transformers looks for this key at the top level, then among the rotary settings, and then takes the context.
        original = config.get(_ORIGINAL_CONTEXT, rope.get(_ORIGINAL_CONTEXT, config["max_position_embeddings"]))
        given = {key: value for key, value in (rope | {_ORIGINAL_CONTEXT: original}).items() if value is not None}
        settings["rope_scaling"] = {ours: given[theirs] for ours, theirs in _SCALING_KEYS.items()}
    elif kind != "default":
        raise UnsupportedError(f"rotary scaling of type '{kind}'")
    return settings


def _write_rotary(spec: ModelSpec) -> dict[str, Any]:
    """transformers 4 reads only these two keys, and transformers 5 still does."""
    config: dict[str, Any] = {"rope_theta": spec.rope_base}
    if spec.rope_scaling.factor != 1:
        scaling = {theirs: getattr(spec.rope_scaling, ours) for ours, theirs in _SCALING_KEYS.items()}
        config["rope_scaling"] = {"rope_type": "llama3", **scaling}
    return config


def window_by_layer_types(config: Config, full_layers: Any = 0) -> Any:
    """For a class that obeys `layer_types`. Without that key, the first `full_layers` layers have no window."""
    if not (size := config.get("sliding_window")):
        return 0
    kinds = config.get("layer_types")
    if isinstance(kinds, list):
        if others := [kind for kind in kinds if kind not in ("sliding_attention", "full_attention", "attention")]:
            raise UnsupportedError(f"{others[0]!r} among its layer_types")
        full_layers = len(kinds) - kinds.count("sliding_attention")
    if isinstance(full_layers, int) and full_layers >= config["num_hidden_layers"]:
        return 0
    if full_layers:
        raise UnsupportedError("a sliding window in only some of its layers")
    return size


class LlamaGGUF(GGUFArchitecture):
    name = "llama"
    options = (*ROTARY, "bias", "qkv_bias")
    interleaved_rotary = True


@register("family", "llama")
class Llama(LlamaLike):
    architecture = "LlamaForCausalLM"
    gguf: GGUFArchitecture = LlamaGGUF()
    options = (*ROTARY, "bias", "qkv_bias")
    defaults: Config = {"rms_norm_eps": 1e-6}
    bias_keys = {"mixer": "attention_bias", "feed_forward": "mlp_bias"}

    def priority(self, spec: ModelSpec, tokenizer: Tokenizer | None) -> int:
        """It expresses much, and gives way to a family that is particular about the spec."""
        return -1

    def limits(self, spec: ModelSpec) -> Iterator[str]:
        if spec.width % spec.heads:
            yield "a width that is no multiple of its heads"
