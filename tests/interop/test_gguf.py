"""GGUF files, against the gguf package's reader and dequantiser, and transformers' loader."""

import errno
import json
import logging

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from transformers import AutoModelForCausalLM

import stoker
from stoker import StokerError
from stoker.checkpoint.bundle import Bundle, write_bundle
from stoker.interop import open_model
from stoker.model import parameter_table
from stoker.tokenizer import Tokenizer, train_unigram
from support import assert_near, exhaustive, prose, run_cli, snapshot

IDS = list(range(3, 300, 13))
MATRICES = {
    "mixer.qkv": ["attn_q", "attn_k", "attn_v"],
    "mixer.out": ["attn_output"],
    "feed_forward.up": ["ffn_gate", "ffn_up"],
    "feed_forward.down": ["ffn_down"],
}


def tensors(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def fields(file):
    return {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}


def matrices(file, model):
    """Each of the last block's, as the file has it and as the model has, and its type. Qwen3 keeps the rows' order."""
    found, bundle = tensors(file), open_model(model)
    for ours, theirs in MATRICES.items():
        name, parts = f"blocks.1.{ours}", [found[f"blk.1.{each}.weight"] for each in theirs]
        weight, info = bundle.weights[f"{name}.weight"], parameter_table(bundle.spec)[f"{name}.weight"]
        if info.packing:
            weight = info.packing.unpack(weight, info.shape[1], marks=bundle.weights.get(f"{name}.outliers"))
        values = np.concatenate([gguf.dequantize(part.data, part.tensor_type) for part in parts])
        yield torch.from_numpy(values), weight, parts[0].tensor_type


@pytest.mark.parametrize(
    ("name", "changes", "architecture"),
    [
        ("llama", {"kv_heads": 2, "tied_head": True}, "llama"),
        exhaustive("qk-norm", {"head_size": 128}, "qwen3"),
        exhaustive("llama", {"qkv_bias": True}, "qwen2"),
        exhaustive("gpt2", {"hidden": 256, "context": 1024}, "gpt2"),  # the loader assumes these sizes
    ],
)
@torch.no_grad()
def test_transformers_reads_the_same_model_from_the_file(name, changes, architecture, made, tmp_path):
    source = made(name, **changes)
    file = stoker.export(source, tmp_path / "model.gguf")
    assert fields(file)["general.architecture"] == architecture
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name, dtype="float32")
    assert_near(theirs(torch.tensor([IDS])).logits[0], stoker.load(source, device="cpu").logits(IDS), 3e-3)


@pytest.mark.parametrize(("asked", "error"), [("f16", 3e-4), ("Q8_0", 7e-3), ("q4_0", 0.1)])
def test_a_plain_model_is_rounded_to_the_type(asked, error, made, tmp_path):
    source = made()
    file, kind = stoker.export(source, tmp_path / "model.gguf", type=asked), Type[asked.upper()]
    for theirs, ours, found in matrices(file, source):
        assert found == kind
        assert_near(theirs, ours, error)
    types = {name: tensor.tensor_type for name, tensor in tensors(file).items()}
    assert types["token_embd.weight"] == types["output.weight"] == (kind if kind == Type.F16 else Type.Q8_0)
    assert types["output_norm.weight"] == Type.F32
    assert fields(file)["general.file_type"] == gguf.LlamaFileType[f"MOSTLY_{kind.name}"]


@pytest.mark.parametrize(
    ("quantization", "asked", "kind", "error"),
    [
        ({"method": "gptq", "symmetric": True, "group": 32}, None, Type.Q4_0, 0),
        ({"method": "rtn", "symmetric": True}, "q4_0", Type.Q4_0, 0),
        ({"method": "awq"}, None, Type.Q4_1, 3e-4),  # an offset can have one more digit than fp16
        ({"method": "awq", "group": 64}, "q8_0", Type.Q8_0, 0),
        ({"method": "rtn", "bits": 8}, None, Type.Q8_0, 0),
        ({"method": "smoothquant"}, None, Type.Q8_0, 0),
        ({"method": "rtn"}, "f16", Type.F16, 3e-4),
        ({"method": "nf4"}, None, Type.F16, 3e-4),
        ({"method": "llm-int8"}, None, Type.F16, 3e-4),
        ({"method": "fp8"}, "q8_0", Type.Q8_0, 7e-3),
    ],
)
def test_a_quantised_model_keeps_its_levels_or_says_so(quantization, asked, kind, error, made, tmp_path, caplog):
    source = made(quantization=quantization)
    for theirs, ours, found in matrices(stoker.export(source, tmp_path / "model.gguf", type=asked), source):
        assert found == kind
        assert_near(theirs, ours, error)
    assert ("GGUF has no type for" in caplog.text) == (quantization["method"] in ("nf4", "llm-int8", "fp8"))


@pytest.mark.parametrize("quantization", [None, {"method": "rtn", "symmetric": True}])
def test_a_matrix_that_blocks_do_not_divide_stays_in_16_bits(quantization, made, tmp_path, caplog):
    source = made(quantization=quantization, hidden=100)
    *others, (theirs, ours, kind) = matrices(stoker.export(source, tmp_path / "model.gguf", type="q4_0"), source)
    assert [each[2] for each in others] + [kind] == [Type.Q4_0] * 3 + [Type.F16]
    assert_near(theirs, ours, 3e-4)
    assert "2 matrices stay in F16" in caplog.text


def test_a_lora_is_merged(made, story, tmp_path):
    base, settings = (
        made(),
        {"adapter.kind": "lora", "train.device": "cpu", "train.batch_size": 2, "optimizer.lr": 0.01},
    )
    run = stoker.train(story, tmp_path / "run", base=base, steps=3, settings=settings)
    file = stoker.export(run, tmp_path / "model.gguf")
    for (theirs, ours, _), (_, before, _) in zip(matrices(file, run), matrices(file, base), strict=True):
        assert_near(theirs, ours, 3e-4)
        assert (theirs - before).norm() > 3e-3 * before.norm()


def test_the_tokenizer_and_its_template_are_in_the_file(saved, tmp_path):
    tokenizer = open_model(saved("qwen3")).tokenizer
    file = stoker.export(saved("qwen3"), tmp_path / "model.gguf")
    found = {name.removeprefix("tokenizer.").removeprefix("ggml."): value for name, value in fields(file).items()}
    kinds = dict(zip(found["tokens"], found["token_type"], strict=True))
    assert list(kinds) == [tokenizer.spelling(i) for i in range(tokenizer.vocab_size)]
    assert (kinds["<|im_end|>"], kinds["<think>"]) == (gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED)
    assert [merge.split(" ") for merge in found["merges"]] == tokenizer.parts()["model"]["merges"]
    assert (found["model"], found["pre"], found["chat_template"]) == ("gpt2", "qwen2", tokenizer.chat_template)
    assert {found["eos_token_id"], found["eot_token_id"]} == tokenizer.stop_ids
    assert tensors(file)["output.weight"].shape[1] == tokenizer.vocab_size < 420


def test_a_window_shortens_the_context_and_the_cache_is_left_to_the_reader(made, tmp_path, caplog):
    caplog.set_level(logging.INFO, "stoker")
    file = stoker.export(made("window", quantization={"cache_bits": 8}), tmp_path / "model.gguf")
    assert fields(file)["qwen3.context_length"] == 5
    assert "no sliding window" in caplog.text and "-ctk q8_0" in caplog.text


@pytest.mark.parametrize(
    ("name", "changes", "asked", "cause"),
    [
        ("mixed", {}, None, "the nearest, .* cannot have .*stoker serve"),
        ("llama", {"logit_cap": 30}, None, "llama, cannot have model.logit_cap=30"),
        ("llama", {"activation": "gelu"}, None, "cannot have model.activation=gelu"),
        ("qk-norm", {"bias": True}, None, "qwen3, cannot have model.bias=true"),
        ("gpt2", {"activation": "relu2"}, None, "gpt2, cannot have model.activation=relu2"),
        ("llama", {}, "q4_k_m", "Choose from: f16, q8_0, q4_0"),
        ("llama", {"quantization": {"method": "gptq"}}, "q4_0", "rounding it again.*--symmetric"),
    ],
)
def test_a_model_that_gguf_cannot_hold_is_refused_before_writing(name, changes, asked, cause, made, tmp_path):
    with pytest.raises(StokerError, match=cause):
        stoker.export(made(name, **changes), tmp_path / "new" / "model.gguf", type=asked)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("changes", [{"positions": "none"}, {"embedding_norm": True}, {"feed_forwards": "rwkv"}])
def test_a_model_that_is_no_usual_transformer_is_refused_in_either_format(changes, made, tmp_path):
    source = made("llama", **changes)
    for name in ("hf", "model.gguf"):
        with pytest.raises(StokerError, match=f"model.{next(iter(changes))}"):
            stoker.export(source, tmp_path / "new" / name)
    assert not (tmp_path / "new").exists()


def test_a_tokenizer_that_gguf_cannot_hold_is_refused_before_writing(made, usual_tokenizer, tmp_path):
    def changed(**parts):
        return Tokenizer(json.dumps(usual_tokenizer.parts() | parts), 0, 0)

    for tokenizer, cause in [
        (train_unigram([prose(0, 99)], 320, True), "unigram"),
        (changed(normalizer={"type": "Lowercase"}), "normalises"),
        (changed(pre_tokenizer={"type": "Whitespace"}), "none of the rules"),
        (Tokenizer(usual_tokenizer.definition), "no end token"),
    ]:
        with pytest.raises(StokerError, match=f"{cause}.*--format hf"):
            stoker.export(made(tokenizer=tokenizer), tmp_path / "new" / "model.gguf")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("value", [torch.nan, 1e5])
def test_weights_that_16_bits_cannot_hold_leave_no_file(value, made, tmp_path):
    bundle, name = open_model(made()), "blocks.1.mixer.out.weight"
    weights = dict(bundle.weights) | {name: torch.full((64, 64), value)}
    write_bundle(Bundle(bundle.spec, weights, bundle.tokenizer), tmp_path / "wild")
    before = snapshot(tmp_path)
    with pytest.raises(StokerError, match=f"{name} has values"):
        stoker.export(tmp_path / "wild", tmp_path / "model.gguf")
    assert snapshot(tmp_path) == before


def test_a_full_disk_leaves_no_file(made, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    source, before = made(), snapshot(tmp_path)
    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", full)
    with pytest.raises(StokerError, match="No space left"):
        stoker.export(source, tmp_path / "model.gguf")
    assert snapshot(tmp_path) == before


def test_the_command_takes_the_format_from_the_name_and_overwrites_nothing(made, tmp_path):
    source, file = made(), tmp_path / "new" / "Zoë.GGUF"
    done = run_cli("export", source, "--out", file, "--type", "q8_0", "--json")
    assert json.loads(done.stdout) == {"path": str(file), "format": "gguf"}
    before = snapshot(tmp_path)
    assert list(file.parent.iterdir()) == [file]
    for model, out, options, cause in [
        (source, file, {}, "exists already"),
        (source, file.parent, {"format": "gguf"}, "is a folder"),
        (source, file / "inner.gguf", {}, "Cannot write"),
        (source, tmp_path / "hf", {"type": "q8_0"}, "--type is for GGUF"),
        (file, tmp_path / "hf", {}, "does not read them"),
    ]:
        with pytest.raises(StokerError, match=cause):
            stoker.export(model, out, **options)
    assert snapshot(tmp_path) == before
