"""A model that Stoker cannot run, or whose files are damaged, is refused with the cause."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from stoker import StokerError
from stoker.interop import open_model

INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("name", "config", "cause"),
    [
        ("llama2", {"model_type": "gemma2"}, "type 'gemma2'. Stoker loads: .*gpt2, llama, .*qwen3.*--plugin"),
        ("qwen3", {"model_type": "qwen3_next"}, "type 'qwen3_next'"),
        ("llama2", {"model_type": None}, "lacks 'model_type'"),
        ("llama2", {"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "needs remote code"),
        ("llama2", {"architectures": ["LlamaForSequenceClassification"]}, "does not generate text"),
        ("llama2", {"quantization_config": {"quant_method": "awq"}}, "is quantised"),
        ("llama2", {"hidden_act": "gelu"}, "the activation 'gelu'"),
        ("llama2", {"rope_scaling": {"type": "yarn", "factor": 4.0}}, "rotary scaling of type 'yarn'"),
        ("llama2", {"partial_rotary_factor": 0.5}, "only part of each head"),
        ("llama2", {"hidden_size": None}, "lacks 'hidden_size'"),
        ("llama2", {"num_hidden_layers": "2"}, "no positive integer"),
        ("llama2", {"num_key_value_heads": 3}, "describes no valid model"),
        ("llama2", {"vocab_size": 300}, "more tokens than its model's 300"),
        ("qwen2-window", {"layer_types": ["full_attention", "sliding_attention"]}, "only some of its layers"),
        ("qwen2-window", {"layer_types": None, "max_window_layers": 1}, "only some of its layers"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "its own scaling of attention"),
    ],
)
def test_a_config_that_stoker_cannot_run(name, config, cause, edited):
    with pytest.raises(StokerError, match=cause):
        open_model(edited(name, config=config))


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("config.json", "cut", "Cannot read .*config.json"),
        ("config.json", b"[]", "does not hold a JSON object"),
        ("config.json", None, "has no config.json"),
        ("generation_config.json", "cut", "Cannot read .*generation_config.json"),
        ("tokenizer_config.json", "cut", "Cannot read .*tokenizer_config.json"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": {"7": {"content": "<new>"}}}', "cannot have the id 7"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": [1]}', "malformed"),
        ("tokenizer.json", "cut", "Cannot read .*tokenizer.json as a tokenizer"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("chat_template.jinja", b"\xff", "as UTF-8 text"),
        ("chat_template.jinja", b"", "is empty"),
        ("generation_config.json", b'{"eos_token_id": [320, "0"]}', "has '0' as a bos_token_id or eos_token_id"),
        (INDEX, "cut", "Cannot read .*index.json"),
        (INDEX, b"{}", "has no 'weight_map'"),
        (INDEX, b'{"weight_map": {"lm_head.weight": "../model.safetensors"}}', "outside the model's folder"),
        (INDEX, None, "has no model.safetensors"),
        ("model-00002-*", None, "has no model-00002-.*incomplete"),
        ("model-00002-*", "cut", "model-00002-.* is damaged"),
        ("model-00002-*", b"", "model-00002-.* is damaged"),
        ("model-00002-*", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_or_missing_file(file, damage, cause, edited):
    (path,) = edited("qwen2", sharded=True).glob(file)
    if damage is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:-20] if damage == "cut" else damage)
    with pytest.raises(StokerError, match=cause):
        open_model(path.parent)


def test_weights_that_are_pickled_or_quantised(edited):
    folder = edited("llama2")
    weights = load_file(folder / "model.safetensors")
    save_file({name: weight.to(torch.int8) for name, weight in weights.items()}, folder / "model.safetensors")
    with pytest.raises(StokerError, match=r"is quantised: .* is I8"):
        open_model(folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(StokerError, match="only as safetensors"):
        open_model(folder)


def test_a_tokenizer_that_needs_remote_code(edited):
    folder = edited("llama2", tokenizer_config={"auto_map": {"AutoTokenizer": ["mine.Tokenizer", None]}})
    (folder / "tokenizer.json").unlink()
    with pytest.raises(StokerError, match="needs remote code"):
        open_model(folder)


def test_an_adapter_without_a_base_or_a_single_file_is_not_a_model(saved, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    with pytest.raises(StokerError, match="is an adapter"):
        open_model(tmp_path)
    with pytest.raises(StokerError, match=f"Give its folder, {saved('gpt2')}"):
        open_model(saved("gpt2") / "model.safetensors")
