"""Quantised Hugging Face folders, against transformers and the compressed-tensors package."""

import json

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle import forward
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import stoker
from stoker import StokerError
from stoker.interop import open_model
from stoker.interop.families import choose_family
from stoker.model import parameter_table
from support import assert_near, exhaustive, prose, snapshot

IDS = torch.randint(320, (24,), generator=torch.Generator().manual_seed(0))
TOKENWISE = {"strategy": "token", "dynamic": True}


def our_logits(folder):
    return stoker.load(folder, device="cpu").logits(IDS.tolist())


@torch.no_grad()
def their_logits(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype="float32", output_loading_info=True)
    assert not any(report.values())
    return model(IDS[None]).logits[0]


def unpacked(folder):
    """The matrices, by transformers' names."""
    bundle, found = open_model(folder), {}
    for name, info in parameter_table(bundle.spec).items():
        if info.packing:
            parts = info.packing.unpack(bundle.weights[name], info.shape[1]).split(info.segments)
            found |= zip(choose_family(bundle.spec).tensor_names(name, bundle.spec), parts, strict=True)
    return found


def assert_same_matrices(folder, expected, tolerance=0):
    found = unpacked(folder)
    assert found
    for key, matrix in found.items():
        torch.testing.assert_close(matrix, expected[key], rtol=tolerance, atol=0)


@torch.no_grad()
def dequantized(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    model(IDS[None])  # which unpacks it
    return model.state_dict()


@pytest.mark.parametrize(
    ("name", "quantization", "sizes", "group"),
    [
        ("qk-norm", {"method": "gptq"}, {"width": 192, "hidden": 256}, 64),
        ("llama-grouped-tied-bias", {"method": "awq", "symmetric": True, "group": 32}, {}, 32),
        ("llama-3", {"method": "rtn", "bits": 8}, {}, 32),
        ("relu2", {"method": "rtn"}, {"heads": 16, "head_size": 2, "kv_heads": 1}, 32),  # too few rows for a word
        exhaustive("llama", {"method": "rtn", "group": 256}, {"width": 256, "hidden": 512}, 128),
        exhaustive("llama", {"method": "rtn"}, {"width": 576, "heads": 9, "kv_heads": 3, "hidden": 1536}, 64),
        exhaustive("llama", {"method": "rtn", "group": 64}, {"qkv_bias": True, "hidden": 128}, 64),
        exhaustive("window", {"method": "gptq", "bits": 8, "group": 64}, {"hidden": 128}, 64),
    ],
)
def test_integer_weights_give_the_same_logits_in_transformers(name, quantization, sizes, group, made, tmp_path):
    source = made(name, quantization=quantization, **sizes)
    out = stoker.export(source, tmp_path / "hf")
    config = json.loads((out / "config.json").read_text())["quantization_config"]
    assert QuantizationConfig.model_validate(config).config_groups["group_0"].weights.group_size == group
    assert_near(their_logits(out), our_logits(source), 1e-4)
    assert_same_matrices(out, unpacked(source))
    assert_near(our_logits(out), our_logits(source), 1e-4)
    assert open_model(out).spec.quantization.method == quantization["method"]


@pytest.mark.parametrize("method", ["smoothquant", "fp8"])
def test_rounded_activations_give_the_same_logits_in_transformers(method, made, tmp_path, monkeypatch):
    source = made(quantization={"method": method}, hidden=100)
    out = stoker.export(source, tmp_path / "hf")
    assert_same_matrices(source, dequantized(out))
    assert torch.equal(our_logits(out), our_logits(source))
    if method == "smoothquant":  # the package gives a token's largest input the level 127.5, and Stoker 127
        assert_near(their_logits(out), our_logits(source), 0.05)
        theirs = forward.compute_dynamic_scales_and_zp

        def as_ours(**arguments):
            scale, zero = theirs(**arguments)
            return scale * (127.5 / 127), zero

        monkeypatch.setattr(forward, "compute_dynamic_scales_and_zp", as_ours)
    # A median, since an input that lies between two levels may round either way.
    assert (their_logits(out) - our_logits(source)).abs().median() < 1e-4


@pytest.mark.parametrize("method", ["gptq", *map(exhaustive, ["rtn", "awq", "smoothquant", "fp8"])])
def test_what_quantize_writes_loads_in_transformers(method, made, tmp_path):
    (text := tmp_path / "text.txt").write_text(prose(1, 150))
    small = stoker.quantize(made(), tmp_path / "small", method=method, calibration=text, device="cpu")
    before = snapshot(small.path)
    stoker.export(small, tmp_path / "hf")
    assert snapshot(small.path) == before
    assert_near(their_logits(tmp_path / "hf"), our_logits(small.path), 0.05 if small.quantization.activations else 1e-4)


@pytest.mark.parametrize(
    ("name", "quantization", "sizes", "cause"),
    [
        ("llama", {"method": "nf4"}, {}, "no nf4.*--method gptq or awq"),
        ("llama", {"method": "llm-int8"}, {}, "no llm-int8.*--method smoothquant"),
        ("gpt2", {"method": "rtn"}, {}, "Conv1D.*--format gguf"),
        ("llama", {"method": "rtn"}, {"hidden": 100}, "100 columns.*smoothquant or fp8"),
    ],
)
def test_what_the_format_cannot_hold_gets_a_remedy(name, quantization, sizes, cause, made, tmp_path):
    with pytest.raises(StokerError, match=cause):
        stoker.export(made(name, quantization=quantization, **sizes), tmp_path / "new" / "hf")
    assert not (tmp_path / "new").exists()


def compressed_by_the_package(folder, weights, inputs=None, dtype=torch.bfloat16, ignore=("lm_head",)):
    """It rewrites a plain export."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = QuantizationConfig(config_groups={"all": group}, ignore=list(ignore))
    apply_quantization_config(model, config, show_progress=False)
    for module in (module for module in model.modules() if hasattr(module, "weight_scale")):
        groups = module.weight.data.view(*module.weight_scale.shape, -1)
        scale, zero = calculate_qparams(*groups.aminmax(dim=-1), module.quantization_scheme.weights)
        module.weight_scale.data.copy_(scale)
        module.weight_zero_point.data.copy_(zero)
        if hasattr(module, "input_scale"):
            module.input_scale.data.fill_(1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


@pytest.mark.parametrize(
    ("weights", "inputs"),
    [
        ({"num_bits": 4, "group_size": 32, "symmetric": False}, None),
        ({"num_bits": 8, "strategy": "channel"}, None),
        ({"type": "float", "strategy": "tensor"}, {"type": "float", "strategy": "tensor"}),
        exhaustive({"num_bits": 4, "group_size": 32}, None),
        exhaustive({"num_bits": 4, "strategy": "channel", "symmetric": False}, None),
        exhaustive({"num_bits": 4, "strategy": "tensor", "symmetric": False}, None),
        exhaustive({"strategy": "channel"}, TOKENWISE),
        exhaustive({"type": "float", "strategy": "channel"}, TOKENWISE | {"type": "float"}),
    ],
)
def test_a_folder_that_the_package_wrote_is_read(weights, inputs, made, tmp_path, caplog):
    folder = compressed_by_the_package(stoker.export(made(), tmp_path / "hf"), weights, inputs)
    assert_same_matrices(folder, dequantized(folder))
    assert ("in its own way" in caplog.text) == (inputs is not None and inputs["strategy"] == "tensor")
    assert "leaves out" not in caplog.text and "keeps scales" not in caplog.text
    if inputs is None:
        assert_near(our_logits(folder), their_logits(folder), 1e-4)


def test_finer_scales_are_rounded_with_a_warning(made, tmp_path, caplog):
    plain = stoker.export(made(), tmp_path / "hf")
    folder = compressed_by_the_package(plain, {"num_bits": 4, "group_size": 32}, dtype=torch.float32)
    assert_same_matrices(folder, dequantized(folder), tolerance=2**-8)
    assert "keeps scales in bf16" in caplog.text


@pytest.mark.parametrize(
    ("ignore", "cause"),
    [([], "even in lm_head"), (["lm_head", "re:.*1.mlp.down_proj"], "not in model.layers.1.mlp.down_proj")],
)
def test_a_folder_with_other_layers_quantised_is_refused(ignore, cause, made, tmp_path):
    plain = stoker.export(made(), tmp_path / "hf")
    with pytest.raises(StokerError, match=cause):
        open_model(compressed_by_the_package(plain, {"num_bits": 4, "group_size": 32}, ignore=ignore))


def test_a_scheme_that_stoker_cannot_run_is_refused_by_name(made, tmp_path):
    out = stoker.export(made(quantization={"method": "rtn"}), tmp_path / "hf")
    config = json.loads((out / "config.json").read_text())
    usual = config["quantization_config"]
    group = usual["config_groups"]["group_0"]

    def groups(inputs=None, **weights):
        return {"config_groups": {"a": group | {"weights": group["weights"] | weights, "input_activations": inputs}}}

    for changes, cause in [
        ({"quant_method": "bitsandbytes"}, "format of bitsandbytes"),
        ({"config_groups": []}, "no valid 'config_groups'"),
        ({"config_groups": usual["config_groups"] | groups(num_bits=8)["config_groups"]}, "not in one way"),
        ({"quantization_status": "calibration"}, "status 'calibration'"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse weights"),
        ({"transform_config": {"config_groups": {}}}, "rotated weights"),
        (groups(num_bits=3), "3-bit weights"),
        (groups(strategy="block"), "each 'block'"),
        (groups(group_size=16), "groups of 16"),
        (groups(group_size="many"), "no valid '.*group_size'"),
        (groups(actorder="group"), "actorder"),
        (groups(num_bits=8), "zero points for 8-bit"),
        (groups(num_bits=8, type="float", symmetric=True), "beside 16-bit activations"),
        (groups(TOKENWISE), "rounded activations"),
        (groups(group_size=64), "shape of .*weight_scale"),
        (groups(symmetric=True), "has zero points in .*calls the weights symmetric"),
    ]:
        (out / "config.json").write_text(json.dumps(config | {"quantization_config": usual | changes}))
        with pytest.raises(StokerError, match=cause):
            open_model(out)


def test_a_folder_of_an_older_release_is_read_unless_its_groups_are_reordered(made, tmp_path):
    source = made(quantization={"method": "rtn", "symmetric": True})
    out = stoker.export(source, tmp_path / "hf")
    config = json.loads((out / "config.json").read_text())
    config["quantization_config"]["quantization_status"] = "frozen"
    (out / "config.json").write_text(json.dumps(config))
    tensors = {key: value.clone() for key, value in load_file(out / "model.safetensors").items()}
    key = "model.layers.1.mlp.up_proj.weight"
    tensors[f"{key}_zero_point"] = torch.zeros_like(tensors[f"{key}_scale"], dtype=torch.int8)
    save_file(tensors | {f"{key}_g_idx": torch.arange(64) // 32}, out / "model.safetensors")
    assert_same_matrices(out, unpacked(source))
    save_file(tensors | {f"{key}_g_idx": torch.arange(64) % 2}, out / "model.safetensors")
    with pytest.raises(StokerError, match="not neighbours"):
        open_model(out)


def test_a_missing_or_mistyped_tensor_is_named(made, tmp_path):
    out = stoker.export(made(quantization={"method": "rtn"}), tmp_path / "hf")
    tensors = {key: value.clone() for key, value in load_file(out / "model.safetensors").items()}
    key = "model.layers.1.mlp.up_proj.weight_zero_point"
    save_file(tensors | {key: tensors[key].float()}, out / "model.safetensors")
    with pytest.raises(StokerError, match=f"type of '{key}'"):
        open_model(out)
    del tensors[key]
    save_file(tensors, out / "model.safetensors")
    with pytest.raises(StokerError, match=f"no tensor '{key}'"):
        open_model(out)
