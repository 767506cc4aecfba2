"""What a request gets for the parameters that it leaves out."""

import json

import pytest

from stoker import LanguageModel

OWN = {"temperature": 3.0, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.5}
NEUTRAL = {"temperature": 1.0, "top_k": -1, "top_p": 1.0, "repetition_penalty": 1.0}
BODIES = {
    "/v1/completions": {"prompt": "The stoker"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "The stoker"}]},
}


@pytest.mark.parametrize("path", BODIES)
def test_the_models_sampling_defaults_hold_unless_a_value_is_given(start, served, tiny_model, path, capsys):
    own = start(LanguageModel(tiny_model.transformer, tiny_model.tokenizer, "auto", OWN | {"min_p": 0.2}))
    assert "min_p=0.2" in capsys.readouterr().err
    assert json.loads(own.fetch("/v1/models").text)["data"][0]["sampling_defaults"] == OWN

    def choices(server, given):
        return json.loads(server.fetch(path, BODIES[path] | {"seed": 0, "max_tokens": 12} | given).text)["choices"]

    assert choices(own, {}) == choices(own, dict.fromkeys(OWN)) == choices(served, OWN) != choices(served, {})
    for key, value in NEUTRAL.items():
        assert choices(own, {key: value}) == choices(served, OWN | {key: value})


@pytest.mark.parametrize("path", BODIES)
def test_fit_context_lowers_max_tokens_and_never_cuts_the_prompt(served, path):
    def body(text):
        own = {"prompt": text} if "prompt" in BODIES[path] else {"messages": [{"role": "user", "content": text}]}
        return own | {"max_tokens": 100, "ignore_eos": True, "fit_context": True}

    assert json.loads(served.fetch(path, body("#" * 485)).text)["usage"]["total_tokens"] == 512
    assert served.refusal(path, body("#" * 512))[1] == "context_length_exceeded"
