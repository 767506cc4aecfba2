"""Exports in real Ollama: the same prompts, the same sampling defaults and the same numbers."""

import random

import pytest
import torch
from transformers import AutoTokenizer

import stoker
from interop.test_llama_cpp import CHAT
from ollama_oracle import running
from stoker.interop import open_model
from stoker.tokenizer.replies import for_chats
from support import prose

pytestmark = pytest.mark.oracle("ollama")

# ChatML with a system message of its own, which is within Ollama's reach of the ChatML that it knows.
NEAR_CHATML = (
    "{% for message in messages %}"
    "{% if loop.first and message['role'] != 'system' %}{{ '<|im_start|>system\nStoke.<|im_end|>\n' }}{% endif %}"
    "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
AWKWARD = (
    '{% for turn in messages %}{{ turn.role }}""" {{ "{{ .System }}" }}\\n\u00a0🙂\t\n'
    "PARAMETER seed 1\n{{ turn.content }}{% endfor %}%(x)s }}"
)


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with running(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def test_a_template_is_not_replaced_by_a_similar_one(ollama, made, usual_tokenizer, tmp_path, monkeypatch):
    source = made(tokenizer=usual_tokenizer.with_chat_template(NEAR_CHATML))

    def is_replaced(name):
        stoker.export(source, tmp_path / f"{name}.gguf")
        (tmp_path / "Modelfile").write_text(f"FROM ./{name}.gguf\n")
        ollama.create(name, tmp_path / "Modelfile")
        shown = ollama.post("show", model=name)["template"]
        return "<|im_start|>" in shown and "Stoke." not in shown

    assert not is_replaced("padded")
    monkeypatch.setattr("stoker.interop.gguf.ollama.template_padding", lambda source: [])
    assert is_replaced("bare")


@pytest.mark.parametrize("name", ["plain", "chatml", "awkward", "llama2", "llama3", "qwen3"])
def test_the_modelfile_writes_a_chat_as_transformers_does(name, ollama, made, saved, usual_tokenizer, tmp_path):
    templates = {"plain": None, "chatml": NEAR_CHATML, "awkward": AWKWARD}
    tokenizer = for_chats(usual_tokenizer, templates[name]) if name in templates else open_model(saved(name)).tokenizer
    source = made("llama", tokenizer=tokenizer, context=2048)
    stoker.export(source, tmp_path / "my model.gguf")
    ollama.create(name, tmp_path / "my model.Modelfile")
    theirs = AutoTokenizer.from_pretrained(stoker.export(source, tmp_path / "hf"))
    begin = theirs.bos_token if tokenizer.prompt_prefix else ""  # which Ollama adds as an id
    for chat in (CHAT, CHAT[:2], CHAT[1:], CHAT[1:2]):
        reply = ollama.post("chat", model=name, messages=chat, stream=False, _debug_render_only=True)
        expected = theirs.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        assert begin + reply["_debug_info"]["rendered_template"] == expected


def test_the_modelfile_carries_the_sampling_defaults(ollama, edited, tmp_path):
    defaults = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.05}
    stoker.export(edited("qwen3", generation_config=defaults), tmp_path / "model.gguf")
    ollama.create("sampling", tmp_path / "model.Modelfile")
    shown = dict(line.split() for line in ollama.post("show", model="sampling")["parameters"].splitlines())
    expected = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repeat_penalty": 1.05, "repeat_last_n": 128}
    assert {key: float(value) for key, value in shown.items()} == pytest.approx(expected)


def test_a_default_model_gets_its_own_ids_for_numbers(ollama, tmp_path, caplog):
    chance = random.Random(0)
    numbers = " ".join(str(chance.choice([10, 25, 100, 1984, 2024, 31415])) for _ in range(500))
    (tmp_path / "text.txt").write_text(numbers + "\n" + prose(0, 999), encoding="utf-8")
    source = stoker.train(tmp_path / "text.txt", tmp_path / "run", steps=30, settings={"train.device": "cpu"})
    stoker.export(source, tmp_path / "model.gguf")
    assert "Ollama 0.30" not in caplog.text
    (tmp_path / "Modelfile").write_text("FROM ./model.gguf\n")
    ollama.create("numbers", tmp_path / "Modelfile")

    model, prompt = stoker.load(source, device="cpu"), "The stoker counts 10 of 31415 in 1984"
    ids, options = model.tokenizer.encode_prompt(prompt), {"num_predict": 1, "temperature": 0, "num_thread": 1}
    reply = ollama.post(
        "generate", model="numbers", prompt=prompt, raw=True, stream=False, options=options, logprobs=True
    )
    assert reply["prompt_eval_count"] == len(ids)
    likeliest = torch.log_softmax(model.logits(ids)[-1], 0).max().item()
    assert reply["logprobs"][0]["logprob"] == pytest.approx(likeliest, abs=0.02)
