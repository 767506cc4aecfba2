"""What every format keeps of a model, where an export may go, and what a run is told before it trains."""

import json
from functools import partial

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, GenerationConfig

import stoker
from interop.test_gguf import fields, tensors
from stoker import StokerError
from stoker.interop import open_model, warn_unless_exportable
from stoker.model import AdapterSettings
from stoker.tokenizer import train_char, train_unigram
from support import SPECS, prose, small_spec, snapshot

SAMPLING = {"do_sample": True, "temperature": 0.5, "top_k": 20, "top_p": 0.75, "repetition_penalty": 1.25}
ON_CPU = {"train.device": "cpu", "train.batch_size": 2, "base.compare": False, "eval.samples": 0}


def gguf_sampling(file):
    return {key.split(".")[-1]: value for key, value in fields(file).items() if key.startswith("general.sampling.")}


@pytest.mark.parametrize("adapter", [{}, {"adapter.kind": "lora"}])
def test_sampling_defaults_outlive_training_and_every_export(adapter, edited, story, tmp_path):
    base = edited("qwen3", generation_config=SAMPLING)
    run = stoker.train(story, tmp_path / "run", base=base, steps=2, settings=ON_CPU | adapter)
    formats = ["hf", "stoker", *(["peft"] if adapter else [])]
    exports = [stoker.export(run, tmp_path / each, format=each) for each in formats]
    stoker.quantize(run, tmp_path / "small", method="rtn", device="cpu")
    for model in [run, tmp_path / "run" / "latest", tmp_path / "small", *exports]:
        assert open_model(model).sampling == SAMPLING, model
    assert GenerationConfig.from_pretrained(tmp_path / "hf").to_dict().items() >= SAMPLING.items()
    expected = {"temp": 0.5, "top_k": 20, "top_p": 0.75, "penalty_repeat": 1.25, "penalty_last_n": 128}
    assert gguf_sampling(stoker.export(run, tmp_path / "model.gguf")) == expected
    assert "PARAMETER temperature 0.5\n" in (tmp_path / "model.Modelfile").read_text()


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ({}, {}),
        ({"do_sample": False, "max_new_tokens": 9}, {"temp": 0}),
        ({"temperature": 2, "top_k": -1}, {"temp": 2, "top_k": 0}),
    ],
)
def test_only_an_explicit_do_sample_makes_a_gguf_greedy(generation, expected, edited, tmp_path):
    assert gguf_sampling(stoker.export(edited("gpt2", generation_config=generation), tmp_path / "m.gguf")) == expected
    assert (tmp_path / "m.Modelfile").exists() == bool(expected)


@pytest.mark.parametrize("generation", [{"temperature": "0.7"}, {"do_sample": "false"}, {"top_p": float("nan")}])
def test_a_sampling_default_of_the_wrong_type_is_named(generation, edited):
    with pytest.raises(StokerError, match=f"generation_config.json has {next(iter(generation))}="):
        open_model(edited("gpt2", generation_config=generation))


def test_a_modelfile_is_never_overwritten(saved, tmp_path):
    stoker.export(saved("qwen3"), tmp_path / "model.gguf").unlink()
    stoker.export(saved("qwen3"), tmp_path / "model.gguf").unlink()  # the same text is no obstacle
    (tmp_path / "model.Modelfile").write_text("FROM ./model.gguf\nSYSTEM Mine.\n")
    before = snapshot(tmp_path)
    with pytest.raises(StokerError, match=r"model\.Modelfile exists already"):
        stoker.export(saved("qwen3"), tmp_path / "model.gguf")
    with pytest.raises(StokerError, match="Modelfile cannot name"):
        stoker.export(saved("qwen3"), tmp_path / "a\nSYSTEM b.gguf")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("dtype", "kind"), [(torch.bfloat16, "lora"), (torch.float16, "lora"), (torch.bfloat16, "qlora")]
)
def test_a_merged_lora_keeps_the_precision_of_its_base(dtype, kind, edited, story, tmp_path):
    base = edited("qwen3")
    AutoModelForCausalLM.from_pretrained(base, dtype=dtype).save_pretrained(base)
    run = stoker.train(story, tmp_path / "run", base=base, steps=2, settings=ON_CPU | {"adapter.kind": kind})
    merged = load_file(stoker.export(run, tmp_path / "hf") / "model.safetensors")
    exact = load_file(stoker.export(run, tmp_path / "exact", type="f32") / "model.safetensors")
    assert {weight.dtype for weight in exact.values()} == {torch.float32}
    torch.testing.assert_close(merged, {name: weight.to(dtype) for name, weight in exact.items()}, atol=0, rtol=0)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "hf", dtype="auto").dtype == dtype
    if kind == "qlora":
        return
    adapter = stoker.export(run, tmp_path / "peft", format="peft")
    again = load_file(stoker.export(adapter, tmp_path / "again") / "model.safetensors")
    assert {weight.dtype for weight in again.values()} == {dtype}
    theirs = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype=dtype), adapter)
    theirs = theirs.merge_and_unload().state_dict()
    our_error, their_error = (sum((each[k] - exact[k]).square().sum() for k in exact) for each in (merged, theirs))
    assert 0 < our_error <= their_error * 1.001


def test_gguf_holds_bf16_weights_exactly(edited, tmp_path):
    base = edited("qwen3")
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    model.save_pretrained(base)
    stored = tensors(stoker.export(base, tmp_path / "model.gguf", type="bf16"))["blk.0.ffn_down.weight"]
    assert torch.tensor(stored.data).view(torch.bfloat16).equal(model.model.layers[0].mlp.down_proj.weight)


@pytest.mark.parametrize("out", ["hf://me/model", "s3://bucket/model.gguf", "simplecache::gs://b/m", "HTTPS://a.b/m"])
def test_a_url_is_no_place_to_write(out, saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StokerError, match=f"--out {out} is a URL"):
        stoker.export(saved("gpt2"), out)
    assert not list(tmp_path.iterdir())


def test_no_other_command_writes_to_a_url_either(saved, story, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quantize = partial(stoker.quantize, method="rtn")
    for command, source in [(stoker.train, story), (stoker.prepare, story), (quantize, saved("llama3"))]:
        with pytest.raises(StokerError, match="is a URL"):
            command(source, "s3://bucket/out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "changes", "kind"),
    [
        *((name, {}, "bpe") for name in [*SPECS, "mixtral", "mamba", "latent"]),
        ("llama", {"activation": "gelu"}, "bpe"),
        ("llama", {"logit_cap": 30}, "bpe"),
        *(("qk-norm", {}, kind) for kind in ("char", "char-with-nul", "unigram")),
    ],
)
def test_the_warning_names_exactly_the_formats_that_refuse(
    name, changes, kind, made, usual_tokenizer, tmp_path, caplog
):
    tokenizer = usual_tokenizer
    if kind == "unigram":
        tokenizer = train_unigram([prose(0, 99)], 320, True)
    elif kind != "bpe":
        tokenizer = train_char(["abc" if kind == "char" else "ab\0"], True)
    folder = made(name, tokenizer, **changes)
    warn_unless_exportable(open_model(folder).spec, tokenizer)
    warned = caplog.text
    for target, out in [("transformers", "hf"), ("GGUF", "model.gguf")]:
        if f"will not export to {target}" in warned:
            with pytest.raises(StokerError):
                stoker.export(folder, tmp_path / out)
        else:
            assert stoker.export(folder, tmp_path / out).exists()


def test_a_tokenizer_that_an_older_ollama_would_cut_otherwise_is_warned_of(made, usual_tokenizer, tmp_path, caplog):
    parts = usual_tokenizer.parts()
    parts["model"]["vocab"]["10"] = usual_tokenizer.vocab_size
    joined = usual_tokenizer.changed(definition=json.dumps(parts))
    for name, tokenizer in [("usual", usual_tokenizer), ("joined", joined)]:
        stoker.export(made("qk-norm", tokenizer), tmp_path / f"{name}.gguf")
        assert ("Use Ollama 0.30" in caplog.text) == (name == "joined")


@pytest.mark.parametrize(("kind", "warned"), [("lora", False), ("qlora", False), ("prefix", True)])
def test_an_adapter_that_cannot_merge_is_warned_of(kind, warned, usual_tokenizer, caplog):
    warn_unless_exportable(small_spec("qk-norm").adapted(AdapterSettings.parse({"kind": kind})), usual_tokenizer)
    assert ("will not export to transformers or GGUF" in caplog.text) == warned


@pytest.mark.parametrize("tokenizer", [None, "unigram"])
def test_a_run_hears_of_it_before_it_trains(tokenizer, story, tmp_path, caplog):
    caplog.set_level("INFO", "stoker")
    run = stoker.train(story, tmp_path / "run", steps=1, tokenizer=tokenizer, settings={"train.device": "cpu"})
    assert ("will not export" in caplog.text.partition("Plan:")[0]) == (tokenizer == "unigram")
    assert json.loads((stoker.export(run, tmp_path / "hf") / "config.json").read_text())["model_type"] == "qwen3"
    if tokenizer is None:
        assert fields(stoker.export(run, tmp_path / "model.gguf"))["general.architecture"] == "qwen3"
