"""The parts of a `config.json` that only the mixtures of experts have. The rest is Mistral's or Qwen3's."""

from collections.abc import Mapping
from typing import Any

from stoker.model import ModelSpec

FAMILIES = ("mixtral", "qwen3_moe")
DEFAULTS: dict[str, dict[str, Any]] = {
    "mixtral": {"num_key_value_heads": 8, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen3_moe": {
        **{"num_key_value_heads": 4, "rms_norm_eps": 1e-6, "sliding_window": 4096},
        **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    },
}


def obstacle(spec: ModelSpec) -> str | None:
    experts = spec.experts
    if experts.shared or experts.scores != "softmax" or experts.scale != 1 or experts.bias_step:
        return "Mixtral and Qwen3-MoE have softmax scores, and no shared experts, scale or balancing bias"
    if spec.positions != "rotary" or spec.activation != "swiglu" or spec.bias or spec.qkv_bias:
        return "Mixtral and Qwen3-MoE have rotary positions, SwiGLU and no biases"
    if not spec.qk_norm and ("dense" in spec.feed_forwards or not experts.gating.normalised):
        return "Mixtral has experts in every layer, and gates that add up to 1. Qwen3-MoE need not, but has QK-norm"
    return None


def to_config(spec: ModelSpec, family: str) -> dict[str, Any]:
    experts = spec.experts
    config = {"num_experts_per_tok": experts.active, "router_aux_loss_coef": experts.balance_loss}
    if family == "mixtral":
        return config | {"num_local_experts": experts.count, "intermediate_size": experts.hidden}
    dense = [layer for layer in range(spec.layers) if spec.feed_forward_of(layer) == "dense"]
    sizes = {"num_experts": experts.count, "moe_intermediate_size": experts.hidden}
    return config | sizes | {"norm_topk_prob": experts.gating.normalised, "mlp_only_layers": dense}


def _normalises(config: Mapping[str, Any]) -> Any:
    return config["model_type"] == "mixtral" or config.get("norm_topk_prob") or False


def unlike(config: Mapping[str, Any]) -> str | None:
    """What it has that Stoker's mixture does not."""
    if config["num_experts_per_tok"] == 1 and _normalises(config):
        return "one expert for each token with a gate of 1"
    if config.get("decoder_sparse_step", 1) != 1 or not isinstance(config.get("mlp_only_layers") or [], list):
        return "its dense layers given in another way than as the list mlp_only_layers"
    return None


def settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the spec."""
    qwen = config["model_type"] == "qwen3_moe"
    experts = {
        "count": config.get("num_local_experts") or config.get("num_experts"),
        "active": config["num_experts_per_tok"],
        "hidden": config["moe_intermediate_size" if qwen else "intermediate_size"],
        "normalize": _normalises(config),
        "balance_loss": config.get("router_aux_loss_coef"),
    }
    if qwen and (dense := config.get("mlp_only_layers")):
        kinds = ["dense" if layer in dense else "experts" for layer in range(config["num_hidden_layers"])]
        return {"feed_forwards": kinds} | ({"experts": experts} if "experts" in kinds else {})
    return {"feed_forwards": "experts", "experts": experts}
