"""A spec as the `config.json` of a stock transformers class, and back."""

from collections.abc import Mapping
from typing import Any

from stoker.errors import StokerError
from stoker.model import ModelSpec

ARCHITECTURES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "qwen3": "Qwen3ForCausalLM",  # Llama with QK-norm
    "arcee": "ArceeForCausalLM",  # Llama with a feed-forward that has no gate
}
_ACTIVATIONS = {"gelu": "gelu_new", "relu2": "relu2", "swiglu": "silu"}
_SPEC_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu"} | {theirs: ours for ours, theirs in _ACTIVATIONS.items()}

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
    "bias": "attention_bias",
    "dropout": "attention_dropout",
}
_SCALING_KEYS = {
    "factor": "factor",
    "original_context": "original_max_position_embeddings",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
}


def export_obstacle(spec: ModelSpec) -> str | None:
    """Why none of the classes above computes this spec, or None if one does."""
    if spec.logit_cap:
        return "none of the classes that Stoker exports to has a logit cap"
    if spec.window and not spec.qk_norm:
        return "only the class with QK-norm, Qwen3, has a sliding window"
    if (spec.norm == "layernorm") != (spec.positions == "learned"):
        return "GPT-2 has LayerNorm and learned positions, and Llama has RMSNorm and rotary ones; this mixes them"
    if spec.positions == "learned":
        if spec.qk_norm or spec.activation == "swiglu" or spec.heads * spec.head_size != spec.width:
            return "GPT-2 has no QK-norm or SwiGLU, and its heads times their size is its width"
    elif spec.qk_norm and (spec.activation != "swiglu" or spec.bias):
        return "the class with QK-norm, Qwen3, has SwiGLU and no feed-forward biases"
    elif not spec.qk_norm and spec.width % spec.heads:
        return "Llama's width is a multiple of its number of heads"
    return None


def family_of(spec: ModelSpec) -> str:
    if spec.positions == "learned":
        return "gpt2"
    return "qwen3" if spec.qk_norm else "llama" if spec.activation == "swiglu" else "arcee"


def to_config(spec: ModelSpec) -> dict[str, Any]:
    if obstacle := export_obstacle(spec):
        raise StokerError(f"This model has no transformers class to be exported as: {obstacle}.")
    family, activation = family_of(spec), _ACTIVATIONS[spec.activation]
    config = {"architectures": [ARCHITECTURES[family]], "model_type": family}
    if family == "gpt2":
        shared = {theirs: getattr(spec, ours) for ours, theirs in _GPT2_KEYS.items()}
        rest = {"activation_function": activation, "embd_pdrop": spec.dropout, "attn_pdrop": spec.dropout}
        return config | shared | rest
    shared = {theirs: getattr(spec, ours) for ours, theirs in _LLAMA_KEYS.items()}
    # transformers 4 reads only these two rotary keys, and transformers 5 still does.
    rest = {"hidden_act": activation, "mlp_bias": spec.bias, "rope_theta": spec.rope_base}
    if spec.window:
        rest |= {"use_sliding_window": True, "sliding_window": spec.window, "max_window_layers": 0}
    if spec.rope_scaling.factor != 1:
        scaling = {theirs: getattr(spec.rope_scaling, ours) for ours, theirs in _SCALING_KEYS.items()}
        rest["rope_scaling"] = {"rope_type": "llama3", **scaling}
    return config | shared | rest


def from_config(config: Mapping[str, Any], name: str) -> ModelSpec:
    def refuse(what: str) -> StokerError:
        return StokerError(f"{name} has {what}, which Stoker's model does not.")

    family = config.get("model_type")
    if family not in ARCHITECTURES:
        raise StokerError(f"{name} is a model of type '{family}'. Stoker loads: {', '.join(ARCHITECTURES)}.")
    keys = _GPT2_KEYS if family == "gpt2" else _LLAMA_KEYS
    if absent := [
        keys[size] for size in ("vocab_size", "context", "layers", "width", "heads") if keys[size] not in config
    ]:
        raise StokerError(f"The config.json of {name} lacks '{absent[0]}'.")
    spec = {ours: config[theirs] for ours, theirs in keys.items() if config.get(theirs) is not None}

    usual = {"gpt2": "gelu_new", "arcee": "relu2"}.get(family, "silu")
    activation = config.get("activation_function" if family == "gpt2" else "hidden_act", usual)
    spec["activation"] = _SPEC_ACTIVATIONS.get(activation)
    if not spec["activation"] or (spec["activation"] == "swiglu") != (usual == "silu"):
        raise refuse(f"the activation '{activation}'")
    if family == "gpt2":
        if config.get("scale_attn_by_inverse_layer_idx") or not config.get("scale_attn_weights", True):
            raise refuse("its own scaling of attention")
        fixed = {"norm": "layernorm", "positions": "learned", "bias": True, "init": "gpt2"}
        return ModelSpec.parse({"tied_head": True} | spec | fixed, "model.")

    if config.get("use_sliding_window"):
        if config.get("max_window_layers") != 0 or "full_attention" in (config.get("layer_types") or []):
            raise refuse("a sliding window in only some of its layers")
        spec["window"] = config.get("sliding_window")
    if config.get("mlp_bias", False) != config.get("attention_bias", False):
        raise refuse("biases in only some of its layers")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type == "llama3":
        spec["rope_scaling"] = {ours: rope.get(theirs) for ours, theirs in _SCALING_KEYS.items()}
    elif rope_type != "default":
        raise refuse(f"rotary scaling of type '{rope_type}'")
    spec["rope_base"] = rope.get("rope_theta", config.get("rope_theta", 10_000.0))
    return ModelSpec.parse({"norm_eps": 1e-6, "qk_norm": family == "qwen3"} | spec, "model.")
