"""The official client against the running server."""

import copy
import json

import openai
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from stoker import LanguageModel

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

HELLO = [{"role": "user", "content": "Hello, Zoë"}]
LONG = {"max_tokens": 24, "seed": 1, "extra_body": {"ignore_eos": True}}


def complete(served, prompt="The stoker", **options):
    return served.client.completions.create(model="any", prompt=prompt, **(LONG | options))


def chat(served, messages=HELLO, **options):
    return served.client.chat.completions.create(model="any", messages=messages, **(LONG | options))


def conforms(kind, reply):
    """The client does not validate what it parses, so this does, and looks for fields that it does not know."""
    assert not kind.model_validate_json(reply.to_json(), strict=True).model_extra
    assert not any(choice.model_extra for choice in reply.choices)
    return reply


def texts(reply):
    return [choice.text for choice in reply.choices]


def test_models(served):
    (listed,) = served.client.models.list()
    assert Model.model_validate(listed.to_dict()).id == "owner/tiny"
    assert served.client.models.retrieve("owner/tiny") == listed
    with pytest.raises(openai.NotFoundError, match="owner/tiny"):
        served.client.models.retrieve("other")


def test_only_a_server_that_was_given_a_name_insists_on_it(served, start):
    assert complete(served).model == "owner/tiny"
    named = start(name="mine")
    with pytest.raises(openai.NotFoundError) as refused:
        chat(named)
    assert refused.value.code == "model_not_found"
    assert named.client.completions.create(model="mine", prompt="a", max_tokens=1).model == "mine"


def test_a_greedy_completion_is_the_models_own(served, tiny_model):
    reply = conforms(Completion, complete(served, temperature=0, max_tokens=8))
    prompt = served.engine.encode("The stoker")
    ids = list(prompt)
    for _ in range(8):
        ids.append(int(tiny_model.logits(ids)[-1].argmax()))
    assert "The stoker" + reply.choices[0].text == tiny_model.tokenizer.decode(ids)
    assert reply.choices[0].finish_reason == "length"
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (len(prompt), 8, len(ids))


def test_every_form_of_prompt_and_the_order_of_choices(served):
    prompts = ["The stoker", "A café"]
    ids = [served.engine.encode(prompt) for prompt in prompts]
    alone = [text for prompt in prompts for text in texts(complete(served, prompt, n=2))]
    assert len(set(alone)) == 4
    assert texts(complete(served, ids[1], n=2)) == alone[2:]
    for batch in (prompts, ids):
        reply = complete(served, batch, n=2)
        assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(alone))
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(ids[0] + ids[1]), 4 * 24)
    assert texts(complete(served, seed=-(2**63))) != alone[:1]
    assert complete(served, "").usage.completion_tokens == 24


@pytest.mark.parametrize("options", [{}, {"echo": True, "logprobs": 2}, {"stop": ["e", "\ufffd\ufffd\ufffd"]}])
def test_a_streamed_completion_joins_to_the_whole(served, options):
    options = {"prompt": ["The stoker", "A café"], "n": 2, **options}
    whole = complete(served, **options)
    *chunks, last = complete(served, stream=True, stream_options={"include_usage": True}, **options)
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1
    for choice in whole.choices:
        own = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.text for part in own) == choice.text
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        for field in ("tokens", "text_offset") if choice.logprobs else ():
            assert [x for part in own for x in getattr(part.logprobs, field)] == getattr(choice.logprobs, field)


def test_a_streamed_chat_joins_to_the_whole(served):
    options = {"n": 2, "logprobs": True, "top_logprobs": 3}
    whole = conforms(ChatCompletion, chat(served, **options))
    chunks = [conforms(ChatCompletionChunk, chunk) for chunk in chat(served, stream=True, **options)]
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert [part.delta.role for part in own] == ["assistant"] + [None] * (len(own) - 1)
        assert "".join(part.delta.content for part in own) == choice.message.content
        scores = choice.logprobs.content
        assert [score.bytes for part in own for score in part.logprobs.content] == [score.bytes for score in scores]
        spelt = bytes(byte for score in scores for byte in score.bytes)
        assert spelt.decode(errors="replace") == choice.message.content
        assert {len(score.top_logprobs) for score in scores} == {3}
    with served.client.chat.completions.stream(model="any", messages=HELLO, **LONG) as stream:
        (choice,) = stream.until_done().current_completion_snapshot.choices
    assert choice.message.content == chat(served).choices[0].message.content


def test_the_stream_on_the_wire(served):
    response = served.fetch("/v1/completions", {"prompt": "a", "max_tokens": 2, "stream": True, "ignore_eos": True})
    assert response.headers["Content-Type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert ["usage" in json.loads(event.removeprefix("data: ")) for event in events] == [False, False]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_scoring_a_prompt_as_lm_evaluation_harness_does(served, tiny_model, max_tokens):
    ids = tiny_model.tokenizer.encode("The stoker feeds 火 at dawn, and the night train hears every valve.")
    expected = tiny_model.logits(ids).log_softmax(-1)
    for _ in range(2):  # the second time, the prompt is in the prefix cache
        (choice,) = complete(served, [ids], echo=True, logprobs=1, max_tokens=max_tokens, temperature=0).choices
        scores = choice.logprobs
        assert len(scores.tokens) == len(scores.text_offset) == len(ids) + max_tokens
        assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
        chosen = expected[range(len(ids) - 1), ids[1:]].tolist()
        assert scores.token_logprobs[1 : len(ids)] == pytest.approx(chosen, abs=1e-4)
        best = [max(top.values()) for top in scores.top_logprobs[1 : len(ids)]]
        assert best == pytest.approx(expected[:-1].amax(-1).tolist(), abs=1e-4)
    assert "bytes:\\xe7" in scores.tokens
    for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
        assert token.startswith("bytes:") or choice.text[offset:].startswith(token)


def test_stops_bias_and_penalties(served, tiny_model):
    tokenizer = tiny_model.tokenizer
    (x,) = tokenizer.encode("x")
    assert texts(complete(served, logit_bias={x: 100})) == ["x" * 24]
    stopped = complete(served, logit_bias={x: 100}, stop="xxx")
    assert (texts(stopped), stopped.choices[0].finish_reason, stopped.usage.completion_tokens) == ([""], "stop", 3)
    ended = chat(served, logit_bias={tokenizer.end_id: 100}, extra_body={})
    assert (ended.choices[0].message.content, ended.choices[0].finish_reason) == ("", "stop")
    plain = texts(complete(served, temperature=0))
    for penalty in ({"presence_penalty": -2}, {"frequency_penalty": -2}, {"repetition_penalty": 0.2}):
        assert texts(complete(served, temperature=0, extra_body={"ignore_eos": True, **penalty})) != plain
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}):
        assert texts(complete(served, extra_body={"ignore_eos": True, **narrow})) == plain


def test_lengths_by_default_and_the_prefix_cache(served):
    assert complete(served, max_tokens=None).usage.completion_tokens == 16
    assert complete(served, [5] * 509, max_tokens=None).usage.total_tokens == 512
    assert complete(served, [5] * 509, max_tokens=1).usage.prompt_tokens_details.cached_tokens == 496
    assert chat(served, [{"role": "user", "content": "#" * 480}], max_tokens=None).usage.total_tokens == 512
    assert chat(served, max_tokens=None, max_completion_tokens=3).usage.completion_tokens == 3


def test_a_chat_has_the_tokenizers_ids_and_special_spellings_stay_text(served, tiny_model):
    tokenizer = tiny_model.tokenizer
    spelling = tokenizer.spelling(tokenizer.end_id)
    ids = tokenizer.encode_chat([{"role": "system", "content": "a\nb"}, {"role": "user", "content": spelling}])
    assert ids[1:].count(tokenizer.end_id) == 2
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    reply = chat(served, [{"role": "developer", "content": parts}, {"role": "user", "content": spelling}])
    assert reply.usage.prompt_tokens == len(ids)
    assert [reply.choices[0].message.content] == texts(complete(served, ids))


def test_what_clients_send_by_default_passes(served):
    earlier = chat(served).choices[0].message.model_dump()
    neutral = {"user": "u", "tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "store": False}
    chat(served, [*HELLO, earlier, *HELLO], stop=None, logit_bias={}, logprobs=False, top_logprobs=0, **neutral)
    complete(served, best_of=1, suffix=None, stop=[], user="u", extra_body={"top_k": -1, "unheard_of": None})


def test_a_model_with_no_template_stops_at_the_next_turn(start, tiny_model):
    tokenizer = copy.copy(tiny_model.tokenizer)
    tokenizer.chat_template = None
    served = start(LanguageModel(tiny_model.transformer, tokenizer))
    added, add = [], served.engine.add
    served.engine.add = lambda ids, how, **more: added.append((ids, how.stop)) or add(ids, how, **more)
    chat(served, stop=["!"] * 32)
    assert added == [(tokenizer.encode_chat(HELLO), (*"!" * 32, *tokenizer.chat_stops))]


def test_health_and_metrics(served):
    assert json.loads(served.fetch("/health").text) == {"status": "ok"}
    before = served.metrics()
    complete(served, [1, 2, 3], n=2, max_tokens=5)
    after = served.metrics()
    expected = {
        "requests_total:200": 1,
        "generated_tokens_total": 10,
        "time_to_first_token_seconds_count": 2,
        "time_between_tokens_seconds_bucket:+Inf": 8,
        "request_seconds_count": 1,
    }
    assert {name: after[name] - before.get(name, 0) for name in expected} == expected
    assert (after["cache_blocks"], after["cache_usage_ratio"]) == (128, 0)
