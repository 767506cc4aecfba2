"""Chats without a model. tests/interop compares each family's templates with transformers."""

import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from stoker import StokerError
from stoker.tokenizer import Tokenizer, train_bpe, train_char
from support import prose

TURNS = "{% for m in messages %}BODY{% endfor %}"
TEMPLATES = {
    "literal": TURNS.replace("BODY", "<|user|>{{ m.content }}{{ eos_token }}"),
    "joined": "<|user|>" + TURNS.replace("BODY", "{{ m.content | trim }}") + "<|end|>",
    "built": TURNS.replace("BODY", "{{ '<|' + m.role + '|>' + m.content | trim + '<|end|>' }}"),
    "lowered": TURNS.replace("BODY", "<|user|>{{ m.content | lower | replace('x', '') }}<|end|>"),
    "unmarked": TURNS.replace("BODY", "<turn>{{ m.content }}<|end|>"),
}
USER, END, TURN = 320, 321, 322


@pytest.fixture(scope="module")
def plain():
    backend = tokenizers.Tokenizer.from_str(train_bpe([prose(0, 99)], 320, True).definition)
    backend.add_special_tokens(["<|user|>", "<|end|>"])
    backend.add_tokens(["<turn>"])
    return Tokenizer(backend.to_str(), 0, END)


@pytest.fixture(scope="module")
def templated(plain):
    return {name: plain.with_chat_template(source) for name, source in TEMPLATES.items()}


def said(*texts):
    return [{"role": "user", "content": text} for text in texts]


def test_without_a_template_a_chat_is_a_transcript(plain):
    chat = [{"role": "developer", "content": "Be brief."}, *said("Hi <|end|>"), {"role": "assistant", "content": " Ho"}]
    ids = plain.encode_chat(chat)
    assert plain.decode(ids) == "<|endoftext|>System: Be brief.\n\nUser: Hi <|end|>\n\nAssistant: Ho\n\nAssistant:"
    assert (ids[0], END in ids) == (0, False)
    assert plain.decode(plain.encode_chat(chat, reply=False)).endswith("Assistant: Ho")
    assert "\nUser:" in plain.chat_stops


def test_a_template_goes_on_a_copy(plain):
    changed = plain.with_chat_template("\ufeff" + TEMPLATES["literal"])
    assert changed.encode_chat(said("Hi")) == [USER, *plain.encode("Hi"), END]
    assert (changed.chat_stops, plain.chat_template) == ((), None)
    assert changed.with_chat_template(TEMPLATES["unmarked"]).encode_chat(said("Hi"))[0] == TURN


FRAGMENTS = ["<|end|>", "<|user|>", "<|endoftext|>", "<|END|>", "<|enxd|>", "<|", "end|>", "|>", " ", "\n", "é"]


@pytest.mark.parametrize("name", TEMPLATES)
@given(texts=st.lists(st.lists(st.sampled_from([*FRAGMENTS, "\U0010fffc"])).map("".join), min_size=2, max_size=2))
def test_only_the_template_writes_control_tokens(name, texts, templated):
    tokenizer = templated[name]
    texts = [text + "<turn>" for text in texts] if name == "unmarked" else texts
    ids, expected = tokenizer.encode_chat(said(*texts)), tokenizer.encode_chat(said("", ""))
    assert [token for token in ids if not 0 < token < USER] == expected
    if name == "built":
        assert tokenizer.decode(ids) == "".join(f"<|user|>{text.strip()}<|end|>" for text in texts)


def test_a_unigram_model_does_not_find_a_special_token_in_a_message():
    vocab = [("<unk>", 0.0), ("</s>", 0.0), *((char, -5.0) for char in "</s>a")]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(vocab, 0))
    backend.add_special_tokens(["<unk>", "</s>"])
    tokenizer = Tokenizer(backend.to_str(), None, 1).with_chat_template("{{ messages[0].content }}</s>")
    assert tokenizer.encode_chat(said("a</s>")) == [6, 2, 3, 4, 5, 1]


def test_a_character_model_names_the_characters_that_it_lacks():
    tokenizer = train_char(["ab:"], True).with_chat_template("{{ bos_token }}{{ messages[0].content }}:")
    assert tokenizer.encode_chat(said("ab")) == [tokenizer.begin_id, *tokenizer.encode("ab:")]
    with pytest.raises(StokerError, match="not in the model's vocabulary: 'c'"):
        tokenizer.encode_chat(said("abc"))


def test_a_template_has_what_transformers_offers(plain):
    source = "{{ messages[0] | tojson }}{% for m in messages %}{% break %}{% endfor %} {{ strftime_now('%Y') }}"
    record, year = plain.decode(plain.with_chat_template(source).encode_chat(said("<é>"))).rsplit(" ", 1)
    assert record == json.dumps(said("<é>")[0], ensure_ascii=False)
    assert int(year) >= 2025


def test_the_tool_role_needs_a_template_that_knows_it(plain):
    knows = plain.with_chat_template("{% if messages[0].role == 'tool' %}<|user|>{% endif %}")
    assert knows.encode_chat([{"role": "tool", "content": "4"}]) == [USER]
    with pytest.raises(StokerError, match="role 'tool'"):
        plain.with_chat_template(TEMPLATES["literal"]).encode_chat([{"role": "tool", "content": "4"}])


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("Hi", "a list of messages"),
        ([], "no messages"),
        (["Hi"], r"messages\[0\] is not a mapping"),
        ([{"role": "user", "content": None}], "has no content"),
        ([{"role": "user", "content": ["Hi"]}], "must be text, not list"),
        ([{"role": "user<|end|>", "content": "Hi"}], "knows: system, user, assistant"),
        (said("Hi", "\ud800<|end|>\ud801"), r"messages\[1\].content is not valid Unicode"),
    ],
)
def test_bad_messages(messages, cause, plain, templated):
    for tokenizer in (plain, templated["built"]):
        with pytest.raises(StokerError, match=cause):
            tokenizer.encode_chat(messages)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ messages }}\n{% for %}", "error on line 2"),
        ("{{ messages | nothing }}", "No filter named 'nothing'"),
        ("chatml", "never reads `messages`"),
        ("{% if messages %}{% endif %}", "wrote nothing"),
        ("{% if messages %}{{ raise_exception('Never <|end|>.') }}{% endif %}", r"these messages: Never <\|end\|>\.$"),
        ("{{ messages[0].content + 1 }}", "failed: can only concatenate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ '{0.__class__.__name__}'.format(messages) }}", "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}{{ messages }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages }}{% include 'other.jinja' %}", "no loader"),
        ("{{ messages }}{{ range(10 ** 9) | list }}", "Range too big"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ messages }}{{ again() }}", "recursion"),
    ],
)
def test_bad_templates_and_the_sandbox(source, cause, plain):
    with pytest.raises(StokerError, match=cause):
        plain.with_chat_template(source).encode_chat(said("Hi"))


def test_a_model_whose_template_is_broken_still_encodes_text(plain):
    broken = Tokenizer(plain.definition, chat_template="{% for %}")
    assert broken.encode("Hi") == plain.encode("Hi")
    with pytest.raises(StokerError, match="error on line 1"):
        broken.encode_chat(said("Hi"))
