"""A key of config.json that changes the logits in transformers changes them in Stoker too, or is refused by name."""

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from interop.conftest import LLAMA3_ROPE
from interop.test_families import assert_same_logits, their_logits
from stoker import StokerError
from stoker.interop import open_model

ORIGINAL = "original_max_position_embeddings"
WHOLE = ["full_attention"] * 2


def rope_without(key):
    return {name: value for name, value in LLAMA3_ROPE.items() if name != key}


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("llama3", {"is_causal": True}),
        ("llama3", {"rope_parameters": rope_without(ORIGINAL)}),
        ("llama3", {"rope_parameters": rope_without(ORIGINAL), ORIGINAL: 16}),
        ("llama3", {ORIGINAL: 16}),
        ("mixtral", {"layer_types": WHOLE}),
        ("mixtral", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("mixtral", {"num_local_experts": None, "num_experts": 4}),
        ("qwen3-moe", {"use_sliding_window": True, "sliding_window": 5, "layer_types": WHOLE}),
        ("mistral-window", {"layer_types": WHOLE}),
        ("qwen2-window", {"layer_types": WHOLE}),
        ("gpt2", {"num_attention_heads": 2}),
    ],
)
def test_a_key_is_obeyed_as_in_transformers(name, config, edited):
    assert_same_logits(edited(name, config=config))


def test_the_other_name_for_full_attention_is_understood(edited):
    """Only some releases of transformers take it, so they are no oracle here."""
    assert open_model(edited("qwen2-window", config={"layer_types": ["attention"] * 2})).spec.window == 0


@pytest.mark.parametrize(
    ("name", "config", "named"),
    [
        *((name, {"is_causal": False}, "is_causal") for name in ("gpt2", "llama3", "mixtral")),
        ("llama3", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ("llama3", {"attention_chunk_size": 4}, "attention_chunk_size"),
        ("llama3", {"kv_sharing_modes": ["store", "reuse"]}, "kv_sharing_modes"),
        ("llama3", {"transformers_weights": "better.safetensors"}, "transformers_weights"),
        ("llama3", {"configuration_files": ["config.5.0.0.json"]}, "configuration_files"),
        ("llama3", {"rope_parameters": rope_without("factor")}, "lacks 'factor'"),
        ("qwen2-window", {"layer_types": ["chunked_attention"] * 2}, "layer_types"),
    ],
)
def test_a_key_that_stoker_cannot_obey_is_refused(name, config, named, edited):
    with pytest.raises(StokerError, match=named):
        open_model(edited(name, config=config))


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe"])
def test_fused_experts_load(name, saved, edited):
    weights, folder = AutoModelForCausalLM.from_pretrained(saved(name)).state_dict(), edited(name)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert_same_logits(folder, their_logits(saved(name)))

    fused = "model.layers.1.mlp.experts.down_proj"
    weights[fused] = weights[fused].mT.clone(memory_format=torch.contiguous_format)
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(StokerError, match=f"the shape of '{fused}'"):
        open_model(folder)
