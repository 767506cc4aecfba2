"""GPT-2: LayerNorm, learned positions, biases, and matrices in Conv1D layers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from stoker.config import Table
from stoker.interop.families.base import Config, Family, GGUFArchitecture, UnsupportedError
from stoker.model import ModelSpec, ParameterInfo, parameter_table
from stoker.registry import register

_FIXED = {"norm": "layernorm", "positions": "learned"}
_OPTIONS = ("bias", "qkv_bias", "rope_base", "rope_scaling")  # missing biases become zeros, and nothing rotates


def _head_limits(spec: ModelSpec) -> Iterator[str]:
    if spec.heads * spec.head_size != spec.width:
        yield "a width other than its heads times their size"


class GPT2GGUF(GGUFArchitecture):
    name = "gpt2"
    activations = ("gelu",)
    fixed = _FIXED
    options = _OPTIONS
    tensors = {"mixer.qkv": ["attn_qkv"]}
    requires_biases = True

    def limits(self, spec: ModelSpec) -> Iterator[str]:
        return _head_limits(spec)


@register("family", "gpt2")
class GPT2(Family):
    architecture = "GPT2LMHeadModel"
    gguf = GPT2GGUF()
    hub_names = {
        "gpt2": "openai-community/gpt2",
        "gpt2-medium": "openai-community/gpt2-medium",
        "gpt2-large": "openai-community/gpt2-large",
        "gpt2-xl": "openai-community/gpt2-xl",
        "distilgpt2": "distilbert/distilgpt2",
    }

    activations = ("gelu", "relu2")
    fixed = _FIXED
    options = _OPTIONS

    keys = {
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
    defaults = {"tie_word_embeddings": True}
    aliases = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    required = ("vocab_size", "context", "layers", "width", "heads")
    activation_key = "activation_function"

    tensors = {
        "embedding": ["transformer.wte"],
        "positions": ["transformer.wpe"],
        "mixer_norm": ["ln_1"],
        "mixer.qkv": ["attn.c_attn"],
        "mixer.out": ["attn.c_proj"],
        "feed_forward_norm": ["ln_2"],
        "feed_forward.up": ["mlp.c_fc"],
        "feed_forward.down": ["mlp.c_proj"],
        "norm": ["transformer.ln_f"],
        "head": ["lm_head"],
    }
    buffers = (".attn.bias", ".attn.masked_bias")
    layer_prefix = "transformer.h.{}."
    conv1d = True

    def limits(self, spec: ModelSpec) -> Iterator[str]:
        return _head_limits(spec)

    def read_config(self, config: Config) -> Table:
        if config.get("scale_attn_by_inverse_layer_idx") or not config.get("scale_attn_weights", True):
            raise UnsupportedError("its own scaling of attention")
        return super().read_config(config) | {"bias": True, "init": "gpt2"}

    def write_config(self, spec: ModelSpec) -> dict[str, Any]:
        rates = {"embd_pdrop": spec.dropout, "attn_pdrop": spec.layer(0).attention_dropout}
        return super().write_config(spec) | rates

    def stored_parameters(self, spec: ModelSpec, config: Config) -> dict[str, ParameterInfo]:
        return parameter_table(spec.model_copy(update={"bias": True}))

    def export_weight(self, name: str, weight: Tensor, spec: ModelSpec) -> Tensor:
        """GPT-2 has no grouped queries, so each head gets a copy of the K and V that it shares."""
        if ".qkv." not in name or spec.kv_heads == spec.heads:
            return weight
        q, k, v = (part.unflatten(0, (-1, spec.head_size)) for part in weight.split(spec.qkv_widths))
        copies = spec.heads // spec.kv_heads
        return torch.cat([q, k.repeat_interleave(copies, dim=0), v.repeat_interleave(copies, dim=0)]).flatten(0, 1)
