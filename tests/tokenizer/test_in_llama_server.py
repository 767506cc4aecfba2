"""llama-server runs an extended template, and recognises the calls and the reasoning of a model that learnt it."""

import json

import pytest
import torch

import stoker
from llama_cpp_oracle import serving
from stoker.checkpoint.bundle import Bundle, write_bundle
from stoker.model import build, initial_weights
from stoker.tokenizer.replies import PLAIN_TEMPLATE, for_chats, labelled_chat
from support import exhaustive, small_spec
from tokenizer.templates import (
    CHATML,
    OPENS_THINK,
    TOOLS,
    assistant,
    published,
    replies_of,
    result,
    tokenizer_for,
    user,
)

pytestmark = pytest.mark.oracle("llama.cpp")
WITH_TOOLS = [user("Ask"), assistant("", "Muse", ["Key"]), result("Got", "Key"), assistant("Say", "Ponder")]
ORDINARY = [user("Hello"), assistant("Ahoy")]


def memorised(tokenizer, sequences):
    spec = small_spec("llama-3", vocab_size=tokenizer.vocab_size, context=1024, layers=1)
    model = build(spec, dict(initial_weights(spec, 0, torch.device("cpu"))))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(100):
        for ids, ranges in sequences:
            tokens, targets = torch.tensor([ids]), torch.full((1, len(ids)), -1)
            for start, stop in ranges:
                targets[0, start:stop] = tokens[0, start:stop]
            model.summed_loss(tokens[:, :-1], targets[:, 1:]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    return Bundle(spec, model.state_dict(), tokenizer)


@pytest.mark.parametrize("name", ["chatml", *map(exhaustive, ["plain", "opens think", "gemma", "smollm2", "qwen2_5"])])
def test_calls_and_reasoning_are_recognised(name, tmp_path):
    source = {"plain": PLAIN_TEMPLATE, "chatml": CHATML, "opens think": OPENS_THINK}.get(name) or published(name)
    tokenizer = for_chats(tokenizer_for(source), tools=True, reasoning=True)
    sequences = labelled_chat(tokenizer, WITH_TOOLS, replies_of(WITH_TOOLS), TOOLS)
    write_bundle(memorised(tokenizer, sequences + labelled_chat(tokenizer, ORDINARY, [1])), tmp_path / "model")

    with serving(stoker.export(tmp_path / "model", tmp_path / "model.gguf")) as post:

        def reply_to(messages, tools=None):
            offered = {"tools": tools} if tools else {}
            prompt = post("apply-template", messages=messages, **offered)["prompt"]
            ids = post("tokenize", content=prompt, add_special=True)["tokens"]
            assert ids == tokenizer.encode_chat(messages, tools=tools), prompt
            answer = post("v1/chat/completions", messages=messages, temperature=0, max_tokens=99, **offered)
            return answer["choices"][0]["message"]

        first = reply_to(WITH_TOOLS[:1], TOOLS)
        [call] = first["tool_calls"]
        assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("find_item", {"item": "Key"})
        assert (first["reasoning_content"].strip(), first["content"].strip()) == ("Muse", "")
        second = reply_to(WITH_TOOLS[:3], TOOLS)
        assert (second["reasoning_content"].strip(), second["content"]) == ("Ponder", "Say")
        assert reply_to(ORDINARY[:1])["content"] == "Ahoy"
