"""Mistral: Llama with a sliding window and no biases. In GGUF it is a Llama."""

from typing import Any

from stoker.interop.families.base import Config
from stoker.interop.families.llama import ROTARY, LlamaLike, window_by_layer_types
from stoker.model import ModelSpec
from stoker.registry import register
from stoker.tokenizer import Tokenizer


@register("family", "mistral")
class Mistral(LlamaLike):
    architecture = "MistralForCausalLM"
    options = (*ROTARY, "window")
    defaults = {"rms_norm_eps": 1e-6, "sliding_window": 4096, "num_key_value_heads": 8}

    def priority(self, spec: ModelSpec, tokenizer: Tokenizer | None) -> int:
        """More tools know Llama, so this is for the specs that Llama refuses."""
        return -2

    def read_window(self, config: Config) -> Any:
        return window_by_layer_types(config)
