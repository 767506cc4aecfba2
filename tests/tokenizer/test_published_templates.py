"""The templates of published models, with tools and reasoning. transformers is the oracle."""

import json
import random
from functools import cache

import pytest

from stoker import StokerError
from stoker.tokenizer.parsing import parse_chat
from stoker.tokenizer.replies import for_chats, labelled_chat
from tokenizer.templates import (
    TOOLS,
    assistant,
    in_transformers,
    learnt,
    published,
    replies_of,
    result,
    system,
    tokenizer_for,
    user,
)

FAMILIES = [
    *("llama3", "llama3_1", "llama3_2", "qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "gemma", "gemma3"),
    *("mistral", "mistral_7b_v0_3", "mistral_nemo", "deepseek_r1_distill", "deepseekv3", "gptoss"),
]
CHATS = {
    "one turn": [user("Ask1"), assistant("Say1")],
    "turns": [system("Rule1"), user("Ask1"), assistant("Say1"), user("Ask2"), assistant("Say2")],
    "reasoning": [user("Ask1"), assistant("Say1", "Muse1"), user("Ask2"), assistant("Say2", "Muse2")],
    "call": [system("Rule1"), user("Ask1"), assistant("", calls=["Key1"]), result("Got1", "Key1"), assistant("Say1")],
    "reasoned call": [
        *(user("Ask1"), assistant("", "Muse1", ["Key1"]), result("Got1", "Key1")),
        *(assistant("Say1", "Muse2"), user("Ask2"), assistant("Say2", "Muse3")),
    ],
    "parallel calls": [
        *(user("Ask1"), assistant("", calls=["Key1", "Key2"])),
        *(result("Got1", "Key1"), result("Got2", "Key2"), assistant("Say1")),
    ],
}
ONE_CALL_AT_A_TIME = {"llama3_1": "single tool-calls", "llama3_2": "single tool-calls", "gptoss": "out tool call 2"}


@cache
def prepared(name):
    tokenizer = for_chats(tokenizer_for(published(name)), tools=True, reasoning=True)
    return tokenizer, in_transformers(tokenizer)


def as_its_card_asks(name, message):
    message = dict(message)
    if name == "gptoss" and "reasoning_content" in message:
        message["thinking"] = message.pop("reasoning_content")
    if name.startswith("deepseek") and "tool_calls" in message:
        calls = [(call, json.dumps(call["function"]["arguments"])) for call in message["tool_calls"]]
        message["tool_calls"] = [call | {"function": call["function"] | {"arguments": text}} for call, text in calls]
    return message


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("kind", CHATS)
def test_ids_are_transformers_and_only_replies_are_labelled(name, kind):
    (tokenizer, theirs), messages = prepared(name), CHATS[kind]
    tools, replies = TOOLS if "call" in kind else None, replies_of(messages)
    if kind == "parallel calls" and name in ONE_CALL_AT_A_TIME:
        with pytest.raises(StokerError, match=ONE_CALL_AT_A_TIME[name]):
            labelled_chat(tokenizer, messages, replies, tools)
        return
    given = [as_its_card_asks(name, message) for message in messages]
    assert tokenizer.encode_chat(messages, False, tools) == theirs(given, False, tools)

    sequences = labelled_chat(tokenizer, messages, replies, tools)
    found = [(ids, start, stop) for ids, ranges in sequences for start, stop in ranges]
    for index, (ids, start, stop) in zip(replies, found, strict=True):
        prompt, whole = theirs(given[:index], True, tools), theirs(given[: index + 1], False, tools)
        # DeepSeek's drop all reasoning, and Llama's and Mistral's what stands beside a call. It is learnt all the same.
        drops_reasoning = messages[index].get("reasoning_content", "") not in tokenizer.decode(whole)
        if whole[:start] == ids[:start] and not drops_reasoning:
            assert ids[:stop] == whole[:stop]
        else:
            assert name.startswith(("deepseek", "mistral", "llama3_", "gptoss"))
        if not name.startswith("qwen3_5"):  # whose prompt depends on whether the reply will think
            assert ids[:start] == prompt
        text, own = tokenizer.decode(ids[start:stop]), json.dumps(messages[index])
        words = [f"{word}{number}" for word in ("Rule", "Ask", "Say", "Muse", "Key", "Got") for number in (1, 2, 3)]
        assert [word for word in words if word in text] == [word for word in words if word in own]
        assert [token in tokenizer.stop_ids for token in ids[start:stop]] == [False] * (stop - start - 1) + [True]
        assert "<think>" not in tokenizer.decode(ids[:stop]).rpartition("</think>")[2]
    everything = "".join(tokenizer.decode(ids) for ids, _ in sequences)
    assert all(message["content"] in everything for message in messages)
    assert ("Finds it" in everything) == bool(tools)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "gptoss", "qwen2_5", "llama3_1"])
@pytest.mark.parametrize("reply", [assistant("Say", "Muse"), assistant("Say"), assistant("", calls=["Key"])])
def test_a_single_turn_is_the_whole_of_transformers_ids(name, reply):
    tokenizer, theirs = prepared(name)
    [(ids, _)] = labelled_chat(tokenizer, [user("Ask"), reply], [1], TOOLS)
    expected = theirs([user("Ask"), as_its_card_asks(name, reply)], False, TOOLS)
    assert ids == expected[: len(ids)]
    assert not tokenizer.decode(expected[len(ids) :]).strip()


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "gptoss", "deepseek_r1_distill"])
def test_a_think_block_in_the_content_is_the_same_as_the_key(name):
    tokenizer, _ = prepared(name)
    replies = (assistant("<think>\nMuse\n</think>\n\nSay"), assistant("Say", "Muse"))
    one, other = (labelled_chat(tokenizer, [user("Ask"), reply], [1]) for reply in replies)
    assert one == other
    assert learnt(tokenizer, one)[0].count("Muse") == 1


@pytest.mark.parametrize(
    ("name", "stops"),
    [("gptoss", {"<|call|>", "<|return|>"}), ("llama3_1", {"<|eot_id|>", "<|eom_id|>"}), ("qwen3", {"<|im_end|>"})],
)
def test_every_token_that_ends_a_reply_stops(name, stops):
    tokenizer, _ = prepared(name)
    assert {tokenizer.spelling(token) for token in tokenizer.stop_ids} == {"</s>", *stops}


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss"])
def test_a_template_with_a_place_for_everything_is_not_extended(name):
    assert prepared(name)[0].chat_template == published(name)


@pytest.mark.parametrize("name", FAMILIES)
def test_an_extended_template_writes_ordinary_chats_as_before(name):
    before, (_, after) = in_transformers(tokenizer_for(published(name))), prepared(name)
    for messages in (CHATS["turns"][1:], *([] if name == "gemma" else [CHATS["turns"]])):
        assert after(messages) == before(messages)
        assert after(messages[:-1], True) == before(messages[:-1], True)


def test_each_template_gets_what_it_insists_on():
    call = {"type": "function", "function": {"name": "find_item", "arguments": {"item": "Key"}}}
    bare = [{"type": "function", "function": {"name": "find_item"}}]
    for ids in ({}, {"id": "call_1"}):
        answer = {"role": "tool", "content": "Got"} | ({"tool_call_id": ids["id"]} if ids else {})
        chat = [user("Ask"), assistant("") | {"tool_calls": [call | ids]}, answer]
        text = prepared("mistral_7b_v0_3")[0].chat_text(chat, tools=bare)
        assert text.count(text.partition('"call_id": "')[2][:10]) == 2
    assert "type find_item" in prepared("gptoss")[0].chat_text(chat, tools=bare)
    gemma = tokenizer_for(published("gemma"))
    assert gemma.encode_chat([system("Rule"), user("Ask")]) == gemma.encode_chat([user("Rule\n\nAsk")])


@pytest.mark.parametrize(
    ("name", "messages", "lost"),
    [
        ("gptoss", [user("Ask"), system(), user("Ask"), assistant("Say")], r"the text of message 2 \(system\)"),
        ("llama3_1", [user("Ask"), assistant("Let me see.", calls=["Key"])], "the text beside the calls of message 2"),
    ],
)
def test_a_chat_that_would_lose_a_part_is_refused(name, messages, lost):
    with pytest.raises(StokerError, match=f"leaves out {lost}"):
        labelled_chat(prepared(name)[0], messages, replies_of(messages), TOOLS)


@pytest.mark.parametrize("name", FAMILIES)
def test_data_that_spells_control_tokens_stays_text(name):
    tokenizer, _ = prepared(name)

    def controls(text):
        function = TOOLS[0]["function"] | {"description": text}
        call = {"type": "function", "function": {"name": "find_item", "arguments": {text: text}}}
        chat = [system(text), user(text), assistant("") | {"tool_calls": [call]}, {"role": "tool", "content": text}]
        sequences = labelled_chat(
            tokenizer, [*chat, assistant(text, text)], [2, 4], [TOOLS[0] | {"function": function}]
        )
        return [token for ids, _ in sequences for token in ids if token in tokenizer.special_ids]

    assert controls("".join(map(tokenizer.spelling, tokenizer.special_ids))) == controls("x")


def long_chat(rng, rounds):
    messages = [system()] * rng.randrange(2)
    for _ in range(rounds):
        messages.append(user(f"Ask{len(messages)}"))
        for _ in range(rng.choice([0, 0, 1, 5])):
            key = f"K{len(messages)}"
            messages += [assistant("", rng.choice(["Muse", "Muse", None]), [key]), result(f"Got {key}", key)]
        messages.append(assistant(f"Say{len(messages)}", rng.choice(["Muse", None])))
    return messages


@pytest.mark.parametrize("name", ["llama3_1", "qwen3", "gemma3", "mistral_nemo", "deepseekv3", "gptoss"])
def test_windows_give_what_whole_histories_do(name, monkeypatch):
    tokenizer, rng = prepared(name)[0], random.Random(name)
    messages = long_chat(rng, 7)
    replies = [at for at in replies_of(messages) if rng.random() < 0.9]
    found = labelled_chat(tokenizer, messages, replies, TOOLS)
    monkeypatch.setattr("stoker.tokenizer.turns._EXACT_MESSAGES", 10**9)
    assert found == labelled_chat(tokenizer, messages, replies, TOOLS)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("kind", ["one turn", "turns", "reasoning"])
def test_text_in_the_template_gives_the_tokens_that_it_spells(name, kind):
    tokenizer = prepared(name)[0]
    for messages, reply in ((CHATS[kind], False), (CHATS[kind][:-1], True)):
        ids = tokenizer.encode_chat(messages, reply)
        for text in (tokenizer.decode(ids), tokenizer.decode(ids).removeprefix("<s>").rstrip()):
            if name.startswith("deepseek") and text.startswith("Rule"):
                continue  # only the begin token tells this template's system text from any prose
            parsed, asks = parse_chat(tokenizer, text)
            assert (tokenizer.encode_chat(parsed, asks), asks) == (ids, reply)
