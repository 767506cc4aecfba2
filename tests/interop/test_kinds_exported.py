"""Stoker's own mixtures and Mambas in transformers, and the layers that no class there has."""

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer
from transformers.models.mamba2 import modeling_mamba2

import stoker
from interop import test_families
from interop.test_families import IDS, TEXTS, assert_same_logits, their_logits
from stoker import StokerError
from stoker.interop import open_model
from support import assert_near, exhaustive


@pytest.mark.parametrize("name", ["mixtral", "mamba", exhaustive("qwen3-moe"), exhaustive("mamba2")])
def test_their_model_loads_and_exports_as_the_same_model(name, saved, tmp_path, caplog):
    test_families.test_a_family_loads_and_exports_as_the_same_model(name, saved, tmp_path, caplog)


@pytest.mark.parametrize(
    ("name", "changes", "tensor"),
    [
        ("mixtral", {}, "model.layers.1.block_sparse_moe.experts.3.w3.weight"),
        exhaustive("mixtral", {"qk_norm": True, "window": 5}, "model.layers.1.mlp.experts.3.up_proj.weight"),
        exhaustive("switch", {"qk_norm": True, "activation": "swiglu"}, "model.layers.0.mlp.up_proj.weight"),
        exhaustive("mamba", {"positions": "rotary", "tied_head": True}, "backbone.layers.1.mixer.A_log"),
        exhaustive("mamba2", {"ssm": {"modes": 4}}, "backbone.layers.1.mixer.dt_bias"),
    ],
)
def test_an_export_has_the_published_layout_and_the_same_logits(name, changes, tensor, made, tmp_path):
    folder = made(name, vocab_size=420, **changes)
    out, expected = stoker.export(folder, tmp_path / "out"), stoker.load(folder, device="cpu").logits(IDS)
    assert tensor in load_file(out / "model.safetensors")
    assert_near(their_logits(out)[:, : expected.shape[1]], expected, 1e-5)
    assert_same_logits(out)
    assert AutoTokenizer.from_pretrained(out).encode(TEXTS[0], add_special_tokens=False) == open_model(
        folder
    ).tokenizer.encode(TEXTS[0])


def test_an_export_with_groups_warns_that_older_releases_compute_another_model(made, tmp_path, caplog):
    out = stoker.export(made("mamba2", vocab_size=420), tmp_path / "out")
    assert "normalise Mamba-2's 2 groups as one" in caplog.text
    agree = (their_logits(out) - stoker.load(out, device="cpu").logits(IDS)).abs().max() < 1e-4
    assert agree == hasattr(modeling_mamba2, "Mamba2RMSNormGated")


def test_mambas_embedding_may_have_the_name_that_its_authors_gave_it(edited):
    file = edited("mamba") / "model.safetensors"
    weights = {key.replace("embeddings.", "embedding."): weight.clone() for key, weight in load_file(file).items()}
    save_file(weights, file)
    assert open_model(file.parent).weights["embedding.weight"].equal(weights["backbone.embedding.weight"])


@pytest.mark.parametrize(
    ("name", "changes", "out", "said"),
    [
        ("deepseek", {}, "out", "model.mixers=latent"),
        ("deepseek", {"mixers": "attention"}, "out", "MixtralForCausalLM, cannot have model.experts.shared=2"),
        ("switch", {"activation": "swiglu"}, "out", "Qwen3MoeForCausalLM, cannot have model.qk_norm=false"),
        ("mamba", {"feed_forwards": "dense"}, "out", "MambaForCausalLM, cannot have model.feed_forwards=dense"),
        ("mamba", {"mixers": "mamba,attention"}, "out", "MambaForCausalLM, cannot have model.mixers=attention"),
        ("mamba", {"embedding_norm": True}, "out", "MambaForCausalLM, cannot have model.embedding_norm"),
        ("mixtral", {}, "out.gguf", "model.feed_forwards=experts"),
    ],
)
def test_what_no_class_computes_is_refused(name, changes, out, said, made, tmp_path):
    with pytest.raises(StokerError, match=said):
        stoker.export(made(name, **changes), tmp_path / out)
    assert not (tmp_path / out).exists()


@pytest.mark.parametrize(
    ("name", "config", "said"),
    [
        ("mixtral", {"num_experts_per_tok": 1}, "a gate of 1"),
        ("mixtral", {"num_experts_per_tok": 0}, "no positive integer"),
        ("mixtral", {"num_local_experts": 8}, "does not agree with config.json"),
        ("qwen3-moe", {"decoder_sparse_step": 2}, "mlp_only_layers"),
        ("mamba", {"use_bias": True}, "use_bias=True"),
        ("mamba2", {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
    ],
)
def test_a_variant_that_stoker_lacks_is_refused(name, config, said, edited):
    with pytest.raises(StokerError, match=said):
        open_model(edited(name, config=config))
