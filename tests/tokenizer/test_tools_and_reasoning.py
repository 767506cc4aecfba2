"""Tools, reasoning and preformatted text, under templates that users write."""

import pytest

from stoker import StokerError
from stoker.tokenizer import Tokenizer, train_char
from stoker.tokenizer.parsing import parse_chat
from stoker.tokenizer.replies import PLAIN_TEMPLATE, for_chats, labelled_chat, labelled_pair
from stoker.tokenizer.template import Template
from tokenizer.templates import (
    CHATML,
    OPENS_THINK,
    SYSTEM_IN_LAST_TURN,
    TAGS,
    TOOLS,
    assistant,
    in_transformers,
    learnt,
    replies_of,
    result,
    system,
    tokenizer_for,
    user,
)

CALL = '<tool_call>\n{"name": "find_item", "arguments": {"item": "Key"}}\n</tool_call>'
WITH_TOOLS = [user("Ask"), assistant("", "Muse", ["Key"]), result("Got", "Key"), user("And?"), assistant("Say")]
DEFAULT_SYSTEM = "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind.<|im_end|>\n{% endif %}" + CHATML
TESTS_FOR_A_BLOCK = CHATML.replace(
    "{{ m.content }}",
    "{% if m.role == 'assistant' and '</think>' not in m.content %}<think></think>{% endif %}{{ m.content }}",
)


@pytest.mark.parametrize("special_tags", [False, True])
@pytest.mark.parametrize("source", [PLAIN_TEMPLATE, CHATML, OPENS_THINK, SYSTEM_IN_LAST_TURN, "  \n" + CHATML])
def test_an_extended_template_has_a_place_for_everything(source, special_tags):
    before = tokenizer_for(source, special_tags)
    tokenizer = for_chats(before, tools=True, reasoning=True)
    assert tokenizer.encode_chat(WITH_TOOLS, False, TOOLS) == in_transformers(tokenizer)(WITH_TOOLS, False, TOOLS)
    sequences = labelled_chat(tokenizer, WITH_TOOLS, [1, 4], TOOLS)
    call, answer = learnt(tokenizer, sequences)
    assert f"Muse\n</think>\n\n{CALL}<" in call
    assert "Got" not in call + answer
    text = tokenizer.decode(sequences[-1].ids)
    assert "<tool_response>\nGot\n</tool_response>\nAnd?" in text
    assert '"description": "Finds it"' in text

    ordinary = [system(), user("Ask"), assistant("Say")]
    assert tokenizer.encode_chat(ordinary) == before.encode_chat(ordinary)
    assert for_chats(tokenizer, tools=True, reasoning=True).chat_template == tokenizer.chat_template


def test_a_template_that_was_extended_for_one_thing_can_be_for_the_other():
    both = for_chats(tokenizer_for(CHATML), tools=True, reasoning=True).chat_text(WITH_TOOLS, tools=TOOLS)
    for first, second in (("tools", "reasoning"), ("reasoning", "tools")):
        tokenizer = for_chats(for_chats(tokenizer_for(CHATML), **{first: True}), **{second: True})
        assert tokenizer.chat_text(WITH_TOOLS, tools=TOOLS) == both


def test_tools_are_refused_where_they_have_no_place():
    for tokenizer in (tokenizer_for(CHATML), tokenizer_for(CHATML).changed(chat_template=None)):
        for messages, tools in (([user("Ask")], TOOLS), (WITH_TOOLS[:2], None)):
            with pytest.raises(StokerError, match="no place for"):
                tokenizer.encode_chat(messages, tools=tools)


def test_a_character_model_gets_the_characters_of_the_extension():
    tokenizer = for_chats(train_char(["Ask Muse Got And? Say"], True), tools=True, reasoning=True)
    assert CALL in learnt(tokenizer, labelled_chat(tokenizer, WITH_TOOLS, [1], TOOLS))[0]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (assistant("Say"), "\n</think>\n\nSay<|im_end|>"),
        (assistant("Say", "Muse"), "Muse\n</think>\n\nSay<|im_end|>"),
        (assistant("<think>Muse</think>Say"), "Muse\n</think>\n\nSay<|im_end|>"),
    ],
)
def test_a_block_that_the_prompt_opens_is_closed_once(reply, expected):
    tokenizer = for_chats(tokenizer_for(OPENS_THINK))
    [(ids, [(start, _)])] = labelled_chat(tokenizer, [user("Ask"), reply], [1])
    assert ids[:start] == tokenizer.encode_chat([user("Ask")])
    assert tokenizer.decode(ids[start:]) == expected


def test_a_block_is_closed_in_a_vocabulary_with_none_of_the_templates_tokens():
    tokenizer = for_chats(train_char(["Ask Say"], True), OPENS_THINK)
    sequences = labelled_chat(tokenizer, [user("Ask"), assistant("Say")], [1])
    assert learnt(tokenizer, sequences) == ["\n</think>\n\nSay<|endoftext|>"]


@pytest.mark.parametrize("special_tags", [False, True])
def test_a_replys_own_tags_are_tokens_and_a_users_are_text(special_tags):
    tokenizer = for_chats(tokenizer_for(TESTS_FOR_A_BLOCK, special_tags))
    chat = [user("Ask"), assistant(f"<think>Muse</think>{CALL}"), user("And?"), assistant("Say")]
    [(ids, _)] = labelled_chat(tokenizer, chat, [1, 3])
    assert ids == in_transformers(tokenizer)(chat)[:-1]
    assert not {*map(tokenizer.spelling, tokenizer.encode_chat([user("<think></think>")]))} & {*TAGS}


def test_a_reply_has_the_same_tokens_with_and_without_a_system_prompt():
    tokenizer, chat = for_chats(tokenizer_for(SYSTEM_IN_LAST_TURN)), [user("Ask"), assistant("The stoker")]
    for messages in (chat, [system(), *chat]):
        [(ids, [(start, _)])] = labelled_chat(tokenizer, messages, replies_of(messages))
        assert ids[:start] == tokenizer.encode_chat(messages[:-1])
        assert ids[start:] == [*tokenizer.encode(" The stoker"), tokenizer.end_id]


def test_a_stop_token_that_is_an_ordinary_word_ends_a_reply():
    base = tokenizer_for(CHATML)
    [word] = base.encode("#")
    tokenizer = for_chats(Tokenizer(base.definition, None, word))
    assert learnt(tokenizer, labelled_chat(tokenizer, [user("Ask"), assistant("Say")], [1])) == ["Say#"]


@pytest.mark.parametrize("ending", ["<|im_end|>", "<|im_end|>\n", "</s>", "<|im_end|>\n<|endoftext|>"])
def test_a_trailing_end_marker_is_one_end_token(ending):
    tokenizer = tokenizer_for(CHATML)
    assert labelled_pair(tokenizer, "Ask", f" Say{ending}") == labelled_pair(tokenizer, "Ask", " Say")
    quoted = labelled_pair(tokenizer, "Ask", f" Say {ending} twice").ids
    assert [token for token in quoted if token in tokenizer.special_ids] == [tokenizer.end_id]


def test_the_messages_rendered_grow_with_the_length_of_the_chat(monkeypatch):
    tokenizer, render, rendered = for_chats(tokenizer_for(CHATML)), Template.render, []

    def counting(self, messages, *args, **kwargs):
        rendered[-1] += len(messages)
        return render(self, messages, *args, **kwargs)

    monkeypatch.setattr(Template, "render", counting)
    for rounds in (50, 200):
        rendered.append(0)
        chat = [message for at in range(rounds) for message in (user(f"Ask {at}"), assistant(f"Say {at}"))]
        [(ids, ranges)] = labelled_chat(tokenizer, chat, replies_of(chat))
        assert (ids, len(ranges)) == (tokenizer.encode_chat(chat, False)[:-1], rounds)
    assert rendered[1] < 4.5 * rendered[0]


def test_a_template_that_numbers_its_turns_gets_whole_histories():
    tokenizer = for_chats(tokenizer_for(CHATML.replace("{{ m.content }}", "{{ loop.index }}. {{ m.content }}")))
    chat = [user("Ask"), assistant("Say")] * 12
    [(ids, _)] = labelled_chat(tokenizer, chat, replies_of(chat))
    assert ids == in_transformers(tokenizer)(chat)[:-1]


ASKED = "<|im_start|>user\nAsk<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (ASKED, ([user("Ask")], True)),
        *((ASKED + "Say" + end, ([user("Ask"), assistant("Say")], False)) for end in ("", "<|im_end|>\n</s>\n")),
        (f"<s>{ASKED}Write <|im_end|> last.<|im_end|>", ([user("Ask"), assistant("Write <|im_end|> last.")], False)),
        (f"<|im_start|>system\nBe kind.<|im_end|>\n{ASKED}", ([user("Ask")], True)),
        (f"<|im_start|>system\nBe brief.<|im_end|>\n{ASKED}", ([system(), user("Ask")], True)),
        (f"A chat looks so: {ASKED}Say<|im_end|>", None),
        (f"{ASKED}Say<|im_end|>\nThat was a chat.", None),
        (f"{ASKED}Say<|im_end|>\n<|im_start|>narrator\nThe end.<|im_end|>", None),
        ("<|im_start|>user\nAsk", None),
        ("", None),
    ],
)
def test_only_text_that_is_wholly_a_chat_is_parsed(text, expected):
    assert parse_chat(tokenizer_for(DEFAULT_SYSTEM), text) == expected


@pytest.mark.parametrize("between", ["", " ", "\n\n", "\r\n"])
@pytest.mark.parametrize("after_role", ["\n", " \n", "\r\n", " "])
def test_blanks_around_the_markers_do_not_matter(between, after_role):
    chat = [system("Be calm."), user("Ask"), assistant("Say"), user("More")]
    text = "".join(f"<|im_start|>{turn['role']}{after_role}{turn['content']}<|im_end|>{between}" for turn in chat)
    assert parse_chat(tokenizer_for(CHATML), text) == (chat, False)
    assert parse_chat(tokenizer_for(CHATML), text + "<|im_start|>assistant") == (chat, True)
    assert parse_chat(tokenizer_for(CHATML), ASKED + "  x = 1")[0][1] == assistant("  x = 1")


def test_results_in_a_role_of_their_own_are_no_chat_for_a_template_without_one():
    assert parse_chat(tokenizer_for(CHATML), f"{ASKED}{CALL}<|im_end|>\n<|im_start|>tool\nGot<|im_end|>\n") is None
    assert parse_chat(tokenizer_for(CHATML).changed(chat_template=None), ASKED) is None
