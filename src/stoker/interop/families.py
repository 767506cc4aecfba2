"""A spec as the `config.json` of a stock transformers class, and back."""

import re
from collections.abc import Mapping
from typing import Any

from stoker.checkpoint.bundle import WEIGHTS
from stoker.errors import StokerError
from stoker.interop import experts, mamba
from stoker.interop.compressed.scheme import scheme_in, unreadable
from stoker.interop.shards import INDEX
from stoker.model import ModelSpec

ARCHITECTURES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",  # Llama with a sliding window
    "qwen2": "Qwen2ForCausalLM",  # Llama with biases on Q, K and V
    "qwen3": "Qwen3ForCausalLM",  # Llama with QK-norm
    "arcee": "ArceeForCausalLM",  # Llama with a feed-forward that has no gate
    "mixtral": "MixtralForCausalLM",  # Mistral with experts
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "mamba": "MambaForCausalLM",
    "mamba2": "Mamba2ForCausalLM",
}
_WINDOWED = ("mistral", "qwen2", "qwen3", *experts.FAMILIES)
_BOTH = ["attention_bias", "mlp_bias"]
# The other classes ignore them.
_BIAS_KEYS = {"llama": _BOTH, "arcee": _BOTH, "qwen3": ["attention_bias"], "qwen3_moe": ["attention_bias"]}
# What a class assumes for a key that is absent, where the spec would assume something else.
_QWEN = {"rms_norm_eps": 1e-6, "sliding_window": 4096, "max_window_layers": 28}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gpt2": {"tie_word_embeddings": True},
    "llama": {"rms_norm_eps": 1e-6},
    "mistral": {"rms_norm_eps": 1e-6, "sliding_window": 4096, "num_key_value_heads": 8},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    **experts.DEFAULTS,
    **mamba.DEFAULTS,
}
_ACTIVATIONS = {"gelu": "gelu_new", "relu2": "relu2", "swiglu": "silu"}
_SPEC_ACTIVATIONS = {theirs: ours for ours, theirs in _ACTIVATIONS.items()}
_SPEC_ACTIVATIONS |= {"gelu_pytorch_tanh": "gelu", "gelu_fast": "gelu", "swish": "swiglu"}

# Keys that mean the same on both sides: the spec's name, then transformers'.
_GPT2_KEYS = {
    "vocab_size": "vocab_size",
    "context": "n_positions",
    "layers": "n_layer",
    "width": "n_embd",
    "heads": "n_head",
    "hidden": "n_inner",
    "norm_eps": "layer_norm_epsilon",
    "tied_head": "tie_word_embeddings",
    "dropout": "resid_pdrop",
}
_LLAMA_KEYS = {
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
_SCALING_KEYS = {
    "factor": "factor",
    "original_context": "original_max_position_embeddings",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
}

# Other names that a class takes for a key. They outrank it.
_ALIASES = {
    "gpt2": {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    "mixtral": {"num_experts": "num_local_experts"},
}
# Keys that transformers obeys whatever the class.
_UNSUPPORTED = {
    "per_layer_config": "settings that differ by layer",
    "attention_chunk_size": "attention in chunks",
    "kv_sharing_modes": "layers that share their keys and values",
}


def export_obstacle(spec: ModelSpec) -> str | None:
    """Why none of the classes above computes this spec, or None if one does."""
    if spec.logit_cap:
        return "none of the classes that Stoker exports to has a logit cap"
    family = family_of(spec)
    if family in mamba.FAMILIES:
        return mamba.obstacle(spec)
    if any(mixer in mamba.FAMILIES for mixer in spec.mixers):
        return "Mamba's classes have the same mixer in every layer"
    dense = tuple("dense" if kind == "experts" else kind for kind in spec.feed_forwards)
    if novelty := spec.model_copy(update={"feed_forwards": dense}).novelty:
        return f"none of the classes that Stoker exports to has {novelty}"
    if spec.positions == "none":
        return "of the classes that Stoker exports to, only Mamba's have model.positions=none"
    if family in experts.FAMILIES and (obstacle := experts.obstacle(spec)):
        return obstacle
    if (spec.norm == "layernorm") != (spec.positions == "learned"):
        return "GPT-2 has LayerNorm and learned positions, and Llama has RMSNorm and rotary ones; this mixes them"
    if spec.window and family not in _WINDOWED:
        return "the classes with a sliding window have rotary positions, SwiGLU and no feed-forward biases"
    if family == "gpt2":
        if spec.qk_norm or spec.activation == "swiglu" or spec.heads * spec.head_size != spec.width:
            return "GPT-2 has no QK-norm or SwiGLU, and its heads times their size is its width"
    elif family == "qwen3" and (spec.activation != "swiglu" or spec.bias):
        return "the class with QK-norm, Qwen3, has SwiGLU and no feed-forward biases"
    elif family in ("llama", "arcee") and spec.width % spec.heads:
        return "Llama's width is a multiple of its number of heads"
    return None


def family_of(spec: ModelSpec) -> str:
    if len(set(spec.mixers)) == 1 and spec.mixers[0] in mamba.FAMILIES:
        return spec.mixers[0]
    if spec.experts.count:
        return "qwen3_moe" if spec.qk_norm else "mixtral"
    if spec.positions == "learned":
        return "gpt2"
    if spec.qk_norm:
        return "qwen3"
    if spec.activation != "swiglu":
        return "arcee"
    if spec.bias:
        return "llama"
    return "qwen2" if spec.qkv_bias else "mistral" if spec.window or spec.width % spec.heads else "llama"


def to_config(spec: ModelSpec, family: str | None = None) -> dict[str, Any]:
    if obstacle := export_obstacle(spec):
        raise StokerError(f"This model has no transformers class to be exported as: {obstacle}.")
    family, activation = family or family_of(spec), _ACTIVATIONS[spec.activation]
    config = {"architectures": [ARCHITECTURES[family]], "model_type": family}
    if family in mamba.FAMILIES:
        return config | mamba.to_config(spec, family)
    if family == "gpt2":
        shared = {theirs: getattr(spec, ours) for ours, theirs in _GPT2_KEYS.items()}
        rest = {"activation_function": activation, "embd_pdrop": spec.dropout, "attn_pdrop": spec.dropout}
        return config | shared | rest
    shared = {theirs: getattr(spec, ours) for ours, theirs in _LLAMA_KEYS.items()}
    # transformers 4 reads only these two rotary keys, and transformers 5 still does.
    rest = {"hidden_act": activation, "rope_theta": spec.rope_base}
    if spec.rope_scaling.factor != 1:
        scaling = {theirs: getattr(spec.rope_scaling, ours) for ours, theirs in _SCALING_KEYS.items()}
        rest["rope_scaling"] = {"rope_type": "llama3", **scaling}
    biases = {"attention_bias": spec.bias or spec.qkv_bias, "mlp_bias": spec.bias}
    rest |= {key: biases[key] for key in _BIAS_KEYS.get(family, [])}
    if family in experts.FAMILIES:
        rest |= experts.to_config(spec, family)
    if family in ("mistral", "mixtral"):
        rest["sliding_window"] = spec.window or None
    elif spec.window:
        rest |= {"use_sliding_window": True, "sliding_window": spec.window, "max_window_layers": 0}
    return config | shared | rest


def from_config(config: Mapping[str, Any], name: str) -> ModelSpec:
    family = _supported_family(config, name)
    _check_common_keys(config, name)
    if (scheme := scheme_in(config, name)) and family == "gpt2":
        raise unreadable(name, "by a format that cannot hold GPT-2's Conv1D layers")
    if scheme and family in (*experts.FAMILIES, *mamba.FAMILIES):
        raise unreadable(name, "and Stoker runs only dense transformers from packed weights")
    keys = mamba.KEYS if family in mamba.FAMILIES else _GPT2_KEYS if family == "gpt2" else _LLAMA_KEYS
    config = _DEFAULTS.get(family, {}) | dict(config)
    config |= {key: config[alias] for alias, key in _ALIASES.get(family, {}).items() if alias in config}
    sizes = ["vocab_size", "context", "layers", "width", "heads", *([] if family == "gpt2" else ["hidden"])]
    counts = ["num_experts_per_tok"] if family in experts.FAMILIES else []
    for key in [keys[size] for size in sizes if size in keys] + counts:
        if key not in config:
            raise StokerError(f"The config.json of {name} lacks '{key}'.")
        if type(config[key]) is not int or config[key] < 1:
            raise StokerError(f"The config.json of {name} has {key}={config[key]!r}, which is no positive integer.")
    spec = {ours: config[theirs] for ours, theirs in keys.items() if config.get(theirs) is not None}
    if family in (*experts.FAMILIES, *mamba.FAMILIES):
        kind = mamba if family in mamba.FAMILIES else experts
        if difference := kind.unlike(config):
            raise _refusal(name, difference)
        spec |= kind.settings(config)
    if family not in mamba.FAMILIES:
        spec |= _of_a_transformer(config, name)
    try:
        plain = ModelSpec.parse(spec, "model.")
    except StokerError as error:
        raise StokerError(f"The config.json of {name} describes no valid model. {error}") from None
    return plain.quantized(scheme.quantization) if scheme else plain


def _check_common_keys(config: Mapping[str, Any], name: str) -> None:
    if not config.get("is_causal", True):
        raise _refusal(name, "attention to later tokens (is_causal is not true)")
    for key, what in _UNSUPPORTED.items():
        if config.get(key):
            raise _refusal(name, f"{what} ({key})")
    if config.get("configuration_files"):
        raise StokerError(
            f"The config.json of {name} defers to others, in configuration_files. Put the one to use in its place."
        )
    if (weights := config.get("transformers_weights")) not in (None, WEIGHTS, INDEX):
        raise StokerError(
            f"The config.json of {name} names {weights!r} in transformers_weights, and Stoker reads only {WEIGHTS} "
            f"or {INDEX}. Rename the file, and remove that key."
        )


def _of_a_transformer(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    family, spec = config["model_type"], dict[str, Any]()
    usual = {"gpt2": "gelu_new", "arcee": "relu2"}.get(family, "silu")
    activation = config.get("activation_function" if family == "gpt2" else "hidden_act", usual)
    spec["activation"] = _SPEC_ACTIVATIONS.get(str(activation))
    if not spec["activation"] or (spec["activation"] == "swiglu") != (usual == "silu"):
        raise _refusal(name, f"the activation '{activation}'")
    if family == "gpt2":
        if config.get("scale_attn_by_inverse_layer_idx") or not config.get("scale_attn_weights", True):
            raise _refusal(name, "its own scaling of attention")
        spec |= {"norm": "layernorm", "positions": "learned", "bias": True, "init": "gpt2"}
    else:
        spec |= {
            "qk_norm": family in ("qwen3", "qwen3_moe"),
            "qkv_bias": family == "qwen2",
            "window": _window(config, name),
        }
        spec |= {"bias": any(config.get(key) for key in _BIAS_KEYS.get(family, []))} | _rotary(config, name)
    return spec


def absent_biases(config: Mapping[str, Any]) -> str | None:
    """The sublayer that has no biases while the other has. The spec has both, so zeros stand in."""
    attention, mlp = (key in _BIAS_KEYS.get(config["model_type"], []) and bool(config.get(key)) for key in _BOTH)
    return None if attention == mlp else ".feed_forward." if attention else ".mixer."


def _refusal(name: str, what: str) -> StokerError:
    return StokerError(f"{name} has {what}, which Stoker's model does not.")


def _supported_family(config: Mapping[str, Any], name: str) -> str:
    family, code, classes = (config.get(key) for key in ("model_type", "auto_map", "architectures"))
    known = f"Stoker loads: {', '.join(ARCHITECTURES)}."
    if not family:
        raise StokerError(f"The config.json of {name} lacks 'model_type'. {known}")
    if isinstance(code, dict) and code.keys() & {"AutoConfig", "AutoModelForCausalLM"}:
        raise StokerError(
            f"{name} is a model of type '{family}' that needs remote code (auto_map in its config.json), "
            f"which Stoker never runs. {known}"
        )
    if not isinstance(family, str) or family not in ARCHITECTURES:
        raise StokerError(f"{name} is a model of type '{family}'. {known}")
    if isinstance(classes, list) and classes and all(re.search("For(?!CausalLM)[A-Z]", str(c)) for c in classes):
        raise StokerError(f"{name} is a {classes[0]}, which does not generate text. Give a {ARCHITECTURES[family]}.")
    return family


def _window(config: Mapping[str, Any], name: str) -> Any:
    """Qwen's configs give a window's size even when they switch it off."""
    family, layers, size = config["model_type"], config["num_hidden_layers"], config.get("sliding_window")
    if not (size and family in _WINDOWED and (not family.startswith("qwen") or config.get("use_sliding_window"))):
        return 0
    kinds = config.get("layer_types")
    if isinstance(kinds, list) and family not in experts.FAMILIES:  # whose classes give every layer the window
        if others := [kind for kind in kinds if kind not in ("sliding_attention", "full_attention", "attention")]:
            raise _refusal(name, f"{others[0]!r} among its layer_types")
        whole = len(kinds) - kinds.count("sliding_attention")
    else:
        whole = config["max_window_layers"] if family in ("qwen2", "qwen3") else 0
    if isinstance(whole, int) and whole >= layers:
        return 0
    if whole:
        raise _refusal(name, "a sliding window in only some of its layers")
    return size


def _rotary(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise _refusal(name, f"the rotary settings {rope!r}")
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor")) not in (None, 1):
        raise _refusal(name, "rotary positions in only part of each head")
    spec = {"rope_base": rope.get("rope_theta", config.get("rope_theta"))}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "llama3":
        # transformers looks for this key at the top level, then among the rotary settings, and then takes the context.
        original = _SCALING_KEYS["original_context"]
        rope = rope | {original: config.get(original, rope.get(original, config["max_position_embeddings"]))}
        if missing := [key for key in _SCALING_KEYS.values() if rope.get(key) is None]:
            raise StokerError(f"The config.json of {name} lacks '{missing[0]}' in its rotary scaling.")
        spec["rope_scaling"] = {ours: rope[theirs] for ours, theirs in _SCALING_KEYS.items()}
    elif kind != "default":
        raise _refusal(name, f"rotary scaling of type '{kind}'")
    return spec
