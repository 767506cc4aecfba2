"""The parts of a `config.json` that only Mamba and Mamba-2 have."""

import math
from collections.abc import Mapping
from typing import Any

from stoker.model import ModelSpec

FAMILIES = ("mamba", "mamba2")
KEYS = {
    "vocab_size": "vocab_size",
    "context": "max_position_embeddings",  # which transformers keeps and does not use
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "norm_eps": "layer_norm_epsilon",
    "tied_head": "tie_word_embeddings",
}
_SSM_KEYS = {"modes": "state_size", "expand": "expand", "taps": "conv_kernel"}
_FIXED = {"use_bias": False, "use_conv_bias": True, "hidden_act": "silu"}
_PUBLISHED = {"max_position_embeddings": 2048}  # the length that the papers' models were trained at
DEFAULTS = {
    "mamba": _PUBLISHED | {"tie_word_embeddings": True},
    "mamba2": _PUBLISHED | {"head_dim": 64, "n_groups": 8},
}


def obstacle(spec: ModelSpec) -> str | None:
    if set(spec.feed_forwards) != {"none"} or spec.norm != "rmsnorm" or spec.positions == "learned":
        return "Mamba's classes have RMSNorm, no learned positions, and no feed-forwards (model.feed_forwards=none)"
    return "Mamba's classes have no model.embedding_norm" if spec.embedding_norm else None


def to_config(spec: ModelSpec, family: str) -> dict[str, Any]:
    ssm, channels = spec.ssm, spec.ssm.expand * spec.width
    config = {theirs: getattr(spec, ours) for ours, theirs in KEYS.items()} | _FIXED
    config |= {"state_size": ssm.modes_of(family), "expand": ssm.expand, "conv_kernel": ssm.taps}
    if family == "mamba":
        return config | {"time_step_rank": spec.step_rank, "intermediate_size": channels}
    return config | {"num_heads": channels // spec.head_size, "head_dim": spec.head_size, "n_groups": ssm.groups}


def unlike(config: Mapping[str, Any]) -> str | None:
    """What it has that Stoker's mixers do not."""
    unlimited = (None, [0, math.inf], [0, {"__float__": "Infinity"}])
    if config["model_type"] == "mamba2" and config.get("time_step_limit") not in unlimited:
        return f"time_step_limit={config['time_step_limit']!r}"
    channels = config.get("intermediate_size") or 0
    if config["model_type"] == "mamba" and (type(channels) is not int or channels % config["hidden_size"]):
        return f"an intermediate_size of {channels!r} that is no multiple of its width"
    return next((f"{key}={config[key]!r}" for key, value in _FIXED.items() if config.get(key, value) != value), None)


def settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the spec, beside KEYS."""
    family, ssm = config["model_type"], {ours: config.get(theirs) for ours, theirs in _SSM_KEYS.items()}
    spec = {"mixers": family, "feed_forwards": "none", "positions": "none"}
    if family == "mamba2":
        return spec | {"head_size": config["head_dim"], "ssm": ssm | {"groups": config["n_groups"]}}
    rank = config.get("time_step_rank")
    if channels := config.get("intermediate_size"):  # it overrules `expand`
        ssm["expand"] = channels // config["hidden_size"]
    return spec | {"ssm": ssm | {"step_rank": None if rank == "auto" else rank}}
