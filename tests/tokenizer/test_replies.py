"""What is labelled in a chat, under the kinds of template that models have."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from stoker.tokenizer import Tokenizer, open_tokenizer, train_bpe
from stoker.tokenizer.replies import for_chats, labelled_chat, labelled_pair
from support import prose

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ BODY }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\nOPENING{% endif %}"
)
TEMPLATES = {
    "plain": None,
    "chatml": CHATML.replace("BODY", "m.content").replace("OPENING", ""),
    "drops old text": CHATML.replace("BODY", "m.content if loop.last else m.content[:2]").replace("OPENING", ""),
    "opens the reply": CHATML.replace("BODY", "m.content").replace("OPENING", "<think>"),
    "ends the text too": CHATML.replace("BODY", "m.content").replace("OPENING", "{% else %}{{ eos_token }}"),
    "has no stop": "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}",
}
TEXTS = st.lists(
    st.sampled_from(["The", " stoker", "\n", " ", "é", "<|end|>", "<|endoftext|>", "r"]), min_size=1, max_size=5
)


@pytest.fixture(scope="module")
def base():
    """Its begin and end tokens are one, as GPT-2's are, and it does not know that <|end|> ends a turn."""
    backend = tokenizers.Tokenizer.from_str(train_bpe([prose(0, 99) + ":\n\n" * 9], 330, True).definition)
    backend.add_special_tokens(["<|start|>", "<|end|>"])
    return Tokenizer(backend.to_str(), 0, 0)


@pytest.fixture(scope="module", params=TEMPLATES)
def chatty(request, base):
    return request.param, for_chats(base, TEMPLATES[request.param])


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


@given(st.lists(TEXTS.map("".join), min_size=4, max_size=4))
def test_each_reply_and_its_stop_follow_the_ids_of_generation(chatty, texts):
    name, tokenizer = chatty
    found = [(ids, *reply) for ids, replies in labelled_chat(tokenizer, chat(*texts), [1, 3]) for reply in replies]
    for turn, (ids, start, stop) in zip([1, 3], found, strict=True):
        assert ids[:start] == tokenizer.encode_chat(chat(*texts[:turn]))
        closing = "\n</think>\n\n" if name == "opens the reply" else ""
        assert tokenizer.decode(ids[start : stop - 1]) == closing + texts[turn]
        assert [token in tokenizer.stop_ids for token in ids[start:stop]] == [False] * (stop - start - 1) + [True]
        assert tokenizer.spelling(ids[stop - 1]) == ("<|endoftext|>" if name in ("plain", "has no stop") else "<|end|>")


def test_a_chat_is_one_sequence_unless_the_template_changes_its_past(chatty):
    name, tokenizer = chatty
    sequences = labelled_chat(tokenizer, chat("Who?", "The stoker", "When?", "At dawn"), [1, 3])
    assert len(sequences) == (1 if name in ("plain", "chatml", "ends the text too") else 2)


@pytest.mark.parametrize("opening", ["", "<think>", "<think>\n"])
def test_reasoning_is_learnt_once_under_a_template_that_drops_it(base, opening):
    template = CHATML.replace("BODY", "m.content.split('</think>')[-1]").replace("OPENING", opening)
    reply, tokenizer = "<think>\nCoal</think>The stoker", for_chats(base, template)
    [(ids, [(start, _)])] = labelled_chat(tokenizer, chat("Who?", reply), [1])
    assert tokenizer.decode(ids[:start]).endswith(f"assistant\n{opening}")
    assert opening + tokenizer.decode(ids[start:]) == f"{reply}<|end|>"


def test_a_completion_gains_no_space_and_follows_the_prompt_as_generation_encodes_it(sentencepiece_model):
    tokenizer = open_tokenizer(str(sentencepiece_model("bpe")), True)
    for prompt, completion in [("The sto", "ker"), ("The", " stoker"), ("The ", "stoker"), ("", "The stoker")]:
        ids, [(start, stop)] = labelled_pair(tokenizer, prompt, completion)
        assert ids[:start] == tokenizer.encode_prompt(prompt)
        assert tokenizer.decode(ids[not prompt : -1]) == "The stoker"
        assert (stop, ids[-1]) == (len(ids), tokenizer.end_id)
