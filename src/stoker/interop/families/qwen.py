"""Qwen2, which is Llama with biases on Q, K and V; Qwen3, which has QK-norm instead; and Qwen3 with experts."""

import re
from collections.abc import Iterator
from typing import Any

from stoker.config import Table
from stoker.interop.families.base import Config, GGUFArchitecture, UnsupportedError
from stoker.interop.families.llama import ROTARY, LlamaLike, window_by_layer_types
from stoker.interop.families.mixtral import MixtralLike
from stoker.model import ModelSpec
from stoker.registry import register
from stoker.tokenizer import Tokenizer
from stoker.tokenizer.definition import QWEN_PATTERN, WORD_PATTERN, cuts, split_by, steps

_DEFAULTS = {"rms_norm_eps": 1e-6, "sliding_window": 4096, "max_window_layers": 28}


class QwenLike(LlamaLike):
    """Qwen's configs give a window's size even when they switch it off."""

    def read_window(self, config: Config) -> Any:
        if not config.get("use_sliding_window"):
            return 0
        return window_by_layer_types(config, config["max_window_layers"])

    def write_window(self, spec: ModelSpec) -> dict[str, Any]:
        if not spec.window:
            return {}
        return {"use_sliding_window": True, "sliding_window": spec.window, "max_window_layers": 0}


def _rotary_limits(spec: ModelSpec) -> Iterator[str]:
    """llama.cpp's Qwen models do not read the tensor that holds Llama 3's scaling."""
    if spec.rope_scaling.factor != 1:
        yield "model.rope_scaling"


class Qwen2GGUF(GGUFArchitecture):
    name = "qwen2"
    fixed = {"qkv_bias": True}
    options = ROTARY

    def limits(self, spec: ModelSpec) -> Iterator[str]:
        yield from _rotary_limits(spec)
        if spec.heads * spec.head_size != spec.width:
            yield "a width other than its heads times their size"


@register("family", "qwen2")
class Qwen2(QwenLike):
    architecture = "Qwen2ForCausalLM"
    gguf = Qwen2GGUF()
    fixed = {"qkv_bias": True}
    options = (*ROTARY, "window")
    defaults = _DEFAULTS

    def priority(self, spec: ModelSpec, tokenizer: Tokenizer | None) -> int:
        """For this class, transformers 5 splits words by Qwen's rule whatever tokenizer.json says."""
        return 0 if tokenizer is None or _is_qwen_tokenizer(tokenizer) else -2

    def export_warnings(self, spec: ModelSpec, tokenizer: Tokenizer) -> Iterator[str]:
        if not _is_qwen_tokenizer(tokenizer):
            yield "Open this export's tokenizer with PreTrainedTokenizerFast: AutoTokenizer would treat it as Qwen's."


def _is_qwen_tokenizer(tokenizer: Tokenizer) -> bool:
    parts = tokenizer.parts()
    patterns = [step.get("pattern") for step in steps(parts["pre_tokenizer"])]
    return parts["normalizer"] == {"type": "NFC"} and patterns == [{"Regex": QWEN_PATTERN}, None]


class Qwen3GGUF(GGUFArchitecture):
    name = "qwen3"
    fixed = {"qk_norm": True}
    options = (*ROTARY, "qkv_bias")

    def limits(self, spec: ModelSpec) -> Iterator[str]:
        return _rotary_limits(spec)

    def ollama_faults(self, tokenizer: Tokenizer) -> Iterator[str]:
        if not _same_ids_under_qwen_rule(tokenizer):
            yield "cut this architecture's text as Qwen does, a digit at a time, unlike this model's tokenizer"


def _same_ids_under_qwen_rule(tokenizer: Tokenizer) -> bool:
    """Llama 3's rule differs from Qwen's only in leaving digits together, which matters only if a token joins them."""
    parts = tokenizer.parts()
    if cuts(parts) == split_by(WORD_PATTERN):
        return not any(re.fullmatch("[0-9]{2,3}", token) for token in parts["model"]["vocab"])
    return cuts(parts) == split_by(QWEN_PATTERN)


@register("family", "qwen3")
class Qwen3(QwenLike):
    architecture = "Qwen3ForCausalLM"
    gguf = Qwen3GGUF()
    fixed = {"qk_norm": True}
    options = (*ROTARY, "window", "qkv_bias")
    defaults = _DEFAULTS | {"head_dim": 128}
    bias_keys = {"mixer": "attention_bias"}


@register("family", "qwen3_moe")
class Qwen3MoE(MixtralLike, QwenLike):
    architecture = "Qwen3MoeForCausalLM"
    feed_forwards = ("experts", "dense")
    fixed = {"qk_norm": True}
    keys = {
        **MixtralLike.keys,
        "experts.count": "num_experts",
        "experts.hidden": "moe_intermediate_size",
        "experts.normalize": "norm_topk_prob",
    }
    defaults = {
        "num_key_value_heads": 4,
        "rms_norm_eps": 1e-6,
        "sliding_window": 4096,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    }
    aliases = {"num_local_experts": "num_experts"}
    bias_keys = {"mixer": "attention_bias"}
    moe_module = "mlp"
    expert_modules = {"up": ["gate_proj", "up_proj"], "down": ["down_proj"]}

    def limits(self, spec: ModelSpec) -> Iterator[str]:
        if not spec.experts.count:
            yield "only dense layers"

    def read_window(self, config: Config) -> Any:
        """This class ignores `layer_types` and `max_window_layers`."""
        if not config.get("use_sliding_window"):
            return 0
        return config["sliding_window"] or 0

    def read_config(self, config: Config) -> Table:
        dense = config.get("mlp_only_layers") or []
        if config.get("decoder_sparse_step", 1) != 1 or not isinstance(dense, list):
            raise UnsupportedError("its dense layers given in another way than as the list mlp_only_layers")
        settings = super().read_config({**config, "norm_topk_prob": config.get("norm_topk_prob") or False})
        if dense:
            kinds = ["dense" if layer in dense else "experts" for layer in range(settings["layers"])]
            settings["feed_forwards"] = kinds
            if "experts" not in kinds:
                del settings["experts"]
        return settings

    def write_config(self, spec: ModelSpec) -> dict[str, Any]:
        dense = [layer for layer in range(spec.layers) if spec.feed_forward_of(layer) == "dense"]
        return super().write_config(spec) | {"norm_topk_prob": spec.experts.gating.normalised, "mlp_only_layers": dense}
