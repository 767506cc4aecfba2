"""Mamba and Mamba-2: the same state-space mixer in every layer, with no feed-forwards and no positions."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from stoker.config import Table
from stoker.interop.families.base import Config, Family, UnsupportedError
from stoker.model import ModelSpec
from stoker.registry import MIXERS, register
from stoker.tokenizer import Tokenizer

_FIXED_KEYS = {"use_bias": False, "use_conv_bias": True, "hidden_act": "silu"}
_TRAINED_CONTEXT = {"max_position_embeddings": 2048}  # the length that the papers' models were trained at


class MambaLike(Family):
    feed_forwards = ("none",)
    fixed = {"positions": "none"}
    # Only attention and feed-forwards read these.
    options = ("activation", "bias", "qkv_bias", "qk_norm", "positions", "rope_base", "rope_scaling")

    keys: Mapping[str, str] = {
        "vocab_size": "vocab_size",
        "context": "max_position_embeddings",  # which transformers keeps and does not use
        "layers": "num_hidden_layers",
        "width": "hidden_size",
        "norm_eps": "layer_norm_epsilon",
        "tied_head": "tie_word_embeddings",
        "ssm.modes": "state_size",
        "ssm.expand": "expand",
        "ssm.taps": "conv_kernel",
    }
    required = ("vocab_size", "context", "layers", "width")
    activation_key = None

    tensors = {
        "embedding": ["backbone.embeddings"],
        "mixer_norm": ["norm"],
        "mixer.input": ["mixer.in_proj"],
        "mixer.conv": ["mixer.conv1d.weight"],
        "mixer.conv_bias": ["mixer.conv1d.bias"],
        "mixer.select": ["mixer.x_proj"],
        "mixer.step": ["mixer.dt_proj"],
        "mixer.step_bias": ["mixer.dt_bias"],
        "mixer.log_rate": ["mixer.A_log"],
        "mixer.skip": ["mixer.D"],
        "mixer.norm": ["mixer.norm.weight"],
        "mixer.out": ["mixer.out_proj"],
        "norm": ["backbone.norm_f"],
        "head": ["lm_head"],
    }
    layer_prefix = "backbone.layers.{}."

    def limits(self, spec: ModelSpec) -> Iterator[str]:
        if spec.positions == "learned":
            yield "model.positions=learned"

    def read_config(self, config: Config) -> Table:
        for key, value in _FIXED_KEYS.items():
            if config.get(key, value) != value:
                raise UnsupportedError(f"{key}={config[key]!r}")
        return {"ssm": {}} | super().read_config(config) | {"mixers": self.mixers, "feed_forwards": "none"}

    def write_config(self, spec: ModelSpec) -> dict[str, Any]:
        return super().write_config(spec) | _FIXED_KEYS | {"state_size": MIXERS[self.mixers[0]].modes(spec)}

    def export_weight(self, name: str, weight: Tensor, spec: ModelSpec) -> Tensor:
        return weight.unsqueeze(1) if name.endswith(".conv") else weight  # (channels, 1, taps)

    def spellings(self, key: str) -> list[str]:
        """The embedding may have the name that Mamba's authors gave it."""
        return super().spellings(key) + super().spellings(key.replace(".embeddings.", ".embedding."))


@register("family", "mamba")
class Mamba(MambaLike):
    architecture = "MambaForCausalLM"
    mixers = ("mamba",)
    defaults = _TRAINED_CONTEXT | {"tie_word_embeddings": True}

    def read_config(self, config: Config) -> Table:
        settings = super().read_config(config)
        if channels := config.get("intermediate_size"):  # it overrules `expand`
            if type(channels) is not int or channels % config["hidden_size"]:
                raise UnsupportedError(f"an intermediate_size of {channels!r} that is no multiple of its width")
            settings["ssm"]["expand"] = channels // config["hidden_size"]
        if config.get("time_step_rank") not in (None, "auto"):
            settings["ssm"]["step_rank"] = config["time_step_rank"]
        return settings

    def write_config(self, spec: ModelSpec) -> dict[str, Any]:
        rank, channels = MIXERS["mamba"].step_rank(spec), spec.ssm.expand * spec.width
        return super().write_config(spec) | {"time_step_rank": rank, "intermediate_size": channels}


@register("family", "mamba2")
class Mamba2(MambaLike):
    architecture = "Mamba2ForCausalLM"
    mixers = ("mamba2",)
    keys = {**MambaLike.keys, "head_size": "head_dim", "ssm.groups": "n_groups"}
    defaults = _TRAINED_CONTEXT | {"head_dim": 64, "n_groups": 8}

    def read_config(self, config: Config) -> Table:
        unlimited = (None, [0, math.inf], [0, {"__float__": "Infinity"}])
        if config.get("time_step_limit") not in unlimited:
            raise UnsupportedError(f"time_step_limit={config['time_step_limit']!r}")
        return super().read_config(config)

    def write_config(self, spec: ModelSpec) -> dict[str, Any]:
        return super().write_config(spec) | {"num_heads": spec.ssm.expand * spec.width // spec.head_size}

    def export_warnings(self, spec: ModelSpec, tokenizer: Tokenizer) -> Iterator[str]:
        if spec.ssm.groups > 1:
            yield (
                "Load this export with transformers 5.27 or later. Older ones, such as 5.17, may normalise Mamba-2's "
                f"{spec.ssm.groups} groups as one, which changes the logits."
            )
