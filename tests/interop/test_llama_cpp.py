"""Exports in real llama.cpp: the same logits, the same token ids and the same chats."""

import json
import random

import numpy as np
import pytest
import torch

import stoker
from llama_cpp_oracle import ask, serving
from stoker.interop import open_model
from stoker.tokenizer import Tokenizer, train_bpe, train_char
from stoker.tokenizer.definition import DIGIT_CUTS
from stoker.tokenizer.extend_vocab import with_merges
from stoker.tokenizer.replies import for_chats
from support import assert_near, prose

pytestmark = pytest.mark.oracle("llama.cpp")

IDS = np.random.default_rng(0).integers(300, size=40).tolist()
BITS = [
    *("The", " stoker", "stoker's", "I'LL", "don't", "'", "'Re", "’s", "CamelCase", "snake_case", "café", "Zoë", "ß"),
    *("日本語", "中文，", "한국어", "Привет", "Ελλάδα", "مرحبا", "שלום", "नमस्ते", "ไทย", "தமிழ்", "አማርኛ", "𝒜𝓑"),
    *(
        "1",
        "23",
        "4567890",
        "3.14",
        "٣٤٥",
        "½",
        "²",
        "Ⅷ",
        "😀",
        "👩‍👩‍👧",
        "🇳🇿",
        "❤️",
        "👍🏽",
        "€",
        "—",
        "...",
        "?!",
        "\\n",
    ),
    *(" ", " ", " ", "  ", "\n", "\n\n", "\r\n", "\t", "\xa0", "\u3000", "\u2028", "\x85", "\u200b", "\ufeff", "\x1c"),
    *("\x0b", "\x7f", "\ufffd", "<|endoftext|>", "</s>", "<0x41>", "://", "{}"),
]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Who feeds the boiler? 日本 1234"},
    {"role": "assistant", "content": "The stoker."},
    {"role": "user", "content": "And at dawn?"},
]


def hard_texts(seed, count=400):
    chance = random.Random(seed)
    return ["".join(chance.choices(BITS, k=chance.randint(1, 24))) for _ in range(count)]


def assert_same_ids(file, tokenizer, texts):
    (answer,) = ask({"model": file, "texts": texts})
    for text, ids in zip(texts, answer["ids"], strict=True):
        assert ids == tokenizer.prompt_prefix + tokenizer.encode(text), repr(text)
    assert answer["pieces"] == [tokenizer.token_bytes(i).hex() for i in range(tokenizer.vocab_size)]
    assert tokenizer.stop_ids <= set(answer["stops"]) <= {token["id"] for token in tokenizer.parts()["added_tokens"]}


def assert_same_logits(source, file, tolerance):
    model = stoker.load(source, device="cpu")
    ids = IDS[: 1 + (model.network.spec.window or len(IDS))]
    (answer,) = ask({"model": file, "windows": [ids], "logits": True})
    assert_near(torch.tensor(answer["logits"][0]), model.logits(ids[:-1])[:, : model.tokenizer.vocab_size], tolerance)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in ("gpt2", "llama", "llama-grouped-tied-bias", "llama-3", "qk-norm", "window", "relu2")),
        ("gpt2", {"kv_heads": 2, "bias": False, "tied_head": False}),
        ("llama", {"qkv_bias": True}),
        ("llama", {"qkv_bias": True, "head_size": 32}),
        ("llama-3", {"activation": "relu2", "qkv_bias": True, "tied_head": True}),
        ("qk-norm", {"head_size": 32, "qkv_bias": True, "tied_head": True, "base_width": 32}),
    ],
)
def test_each_architecture_gives_the_same_logits(name, changes, made, tmp_path):
    source = made(name, **changes)
    assert_same_logits(source, stoker.export(source, tmp_path / "model.gguf"), 5e-3)


@pytest.mark.parametrize("name", ["llama-3", "gpt2"])
@pytest.mark.parametrize("settings", [{}, {"symmetric": True}, {"bits": 8}])
def test_a_quantised_model_gives_the_same_logits(name, settings, made, tmp_path):
    source = made(name, quantization={"method": "rtn"} | settings)
    assert_same_logits(source, stoker.export(source, tmp_path / "model.gguf"), 0.04)  # it rounds inputs to 8 bits


def test_each_family_and_its_tokenizer(each_model, saved, tmp_path):
    source = saved(each_model)
    file, tokenizer = stoker.export(source, tmp_path / "model.gguf"), open_model(source).tokenizer
    assert_same_logits(source, file, 5e-3)
    assert_same_ids(file, tokenizer, [prose(3, 20), *("x" + text for text in hard_texts(0))])


@pytest.mark.parametrize(
    "kind", ["bpe", "one-text", "bytes", "grown", "merges-only", "digits", "char", "char-one-text"]
)
def test_each_tokenizer_of_stokers_gives_the_same_ids(kind, made, tmp_path):
    if kind.startswith("char"):
        tokenizer = train_char(BITS, kind == "char")
    else:
        tokenizer = train_bpe(hard_texts(1), {"bytes": 257, "grown": 400}.get(kind, 1500), kind != "one-text")
    parts = tokenizer.parts()
    if kind == "grown":
        tokenizer = with_merges(tokenizer, hard_texts(2), 200)
    elif kind in ("merges-only", "digits"):
        parts["model"]["ignore_merges"] = False
        if kind == "digits":
            parts["pre_tokenizer"]["pretokenizers"] = [step | {"trim_offsets": True} for step in DIGIT_CUTS]
        tokenizer = Tokenizer(json.dumps(parts), 0, 0)
    assert_same_ids(stoker.export(made(tokenizer=tokenizer), tmp_path / "model.gguf"), tokenizer, hard_texts(3))


@pytest.mark.parametrize("name", ["plain", "plain-one-text", "llama3", "qwen3"])
def test_the_server_writes_a_chat_with_the_same_ids(name, made, saved, tmp_path):
    if name.startswith("plain"):
        tokenizer = for_chats(train_bpe([prose(0, 99)], 320, name == "plain"))
    else:
        tokenizer = open_model(saved(name)).tokenizer
    source, ids = made(tokenizer=tokenizer, context=256), tokenizer.encode_chat(CHAT)
    with serving(stoker.export(source, tmp_path / "model.gguf")) as post:
        prompt = post("apply-template", messages=CHAT)["prompt"]
        assert post("tokenize", content=prompt, add_special=True)["tokens"] == ids
        # A random model may write half a character, on which the server fails.
        reply = post("v1/chat/completions", messages=CHAT, max_tokens=1, grammar='root ::= "a"')
    assert reply["usage"]["prompt_tokens"] == len(ids)


@pytest.mark.parametrize("name", ["delphi3", "my-Phi-3-like"])
def test_the_files_name_changes_nothing(name, made, usual_tokenizer, tmp_path):
    assert_same_ids(stoker.export(made(), tmp_path / f"{name}.gguf"), usual_tokenizer, hard_texts(4, 20))


def test_the_server_takes_the_sampling_defaults(edited, tmp_path):
    defaults = {"temperature": 0.5, "top_k": 7, "top_p": 0.75, "min_p": 0.125}
    source = edited("qwen3", generation_config=defaults | {"do_sample": True, "repetition_penalty": 1.25})
    with serving(stoker.export(source, tmp_path / "model.gguf")) as post:
        used = post("completion", prompt="The", n_predict=1, grammar='root ::= "a"')["generation_settings"]
    assert used.items() >= (defaults | {"repeat_penalty": 1.25, "repeat_last_n": 128}).items()


def test_a_model_of_the_default_recipe_has_the_same_ids_and_perplexity(tmp_path):
    (text := tmp_path / "text.txt").write_text(prose(0, 1500) + "\n".join(hard_texts(1)), encoding="utf-8")
    run = stoker.train(text, tmp_path / "run", steps=60, settings={"train.device": "cpu"})
    model, file = stoker.load(run, device="cpu"), stoker.export(run, tmp_path / "model.gguf")
    assert_same_ids(file, model.tokenizer, hard_texts(2))
    ids = model.tokenizer.encode(prose(1, 99))[: model.network.spec.context]
    (answer,) = ask({"model": file, "windows": [ids]})
    ours = torch.nn.functional.cross_entropy(model.logits(ids[:-1]), torch.tensor(ids[1:])).item()
    assert np.exp(np.mean(answer["nats"][0])) == pytest.approx(np.exp(ours), rel=1e-3)
