import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import RepetitionPenaltyLogitsProcessor, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from engine.small import engine_of, greedy, logprobs_of, small_model
from stoker.engine import Sampling
from stoker.engine.logits_processors import truncate
from stoker.engine.output import TextStream
from stoker.tokenizer import train_char

PROMPT = [3, 1, 4, 1, 5, 9, 2, 6]


@pytest.fixture(scope="module")
def model():
    return small_model()


@given(st.lists(st.tuples(st.floats(0.1, 3), st.integers(1, 60), st.floats(0.01, 0.999)), min_size=1, max_size=3))
def test_truncation_keeps_the_tokens_that_transformers_keeps(settings):
    logits = 2 * torch.randn(len(settings), 50, generator=torch.Generator().manual_seed(settings[0][1])).double()
    ours = truncate(logits, [Sampling(temperature=t, top_k=k, top_p=p) for t, k, p in settings])
    for row, scores, (temperature, top_k, top_p) in zip(ours, logits[:, None], settings, strict=True):
        for warp in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)):
            scores = warp(None, scores)
        assert torch.equal(row.isfinite(), scores[0].isfinite())


@pytest.mark.parametrize("speculate", [False, True])
def test_penalties_and_bias_are_those_of_transformers_and_openai(model, speculate):
    def openai(ids, logits):
        times = ids[0, len(PROMPT) :].bincount(minlength=60)
        return logits - 0.7 * times + 0.4 * (times > 0) + 2 * (torch.arange(60) == 11)

    asked = [{"repetition_penalty": 1.8}, {"frequency_penalty": 0.7, "presence_penalty": -0.4, "logit_bias": {11: 2}}]
    samplings = [Sampling(temperature=0, max_tokens=30, **options) for options in [*asked, {}]]
    written = [each.tokens for each in engine_of(model, model if speculate else None).generate([PROMPT] * 3, samplings)]
    assert written[:2] == [greedy(model, PROMPT, 30, way) for way in (RepetitionPenaltyLogitsProcessor(1.8), openai)]
    assert written[2] == greedy(model, PROMPT, 30) not in written[:2]


@pytest.mark.parametrize("speculate", [False, True])
def test_logprobs_are_the_models_own(model, speculate):
    engine = engine_of(model, small_model(noise=0.1) if speculate else None, step_tokens=5)
    engine.generate([PROMPT], max_tokens=1)  # a cached prefix has no logits
    (written,) = engine.generate([PROMPT], max_tokens=9, logprobs=3, prompt_logprobs=True, top_k=9, temperature=2)
    ids, reported = PROMPT + written.tokens, written.prompt_logprobs + written.logprobs
    for token, row, got in zip(ids[1:], logprobs_of(model, ids[:-1]), reported, strict=True):
        assert [got.token, *(other for other, _ in got.top)] == [token, *row.topk(3).indices.tolist()]
        values = [got.logprob, *(value for _, value in got.top)]
        assert values == pytest.approx([row[token].item(), *row.topk(3).values.tolist()], abs=1e-4)


def test_seeds(model):
    engine = engine_of(model)
    first, again, other, free, again_free = (
        [each.text for each in engine.generate([PROMPT], n=3, seed=seed, max_tokens=20)]
        for seed in (1, 1, 2, None, None)
    )
    assert first == again and len({*first, *other, *free, *again_free}) == 12


def test_stop_strings_and_end_tokens():
    model = small_model(ends=True)
    engine, end = engine_of(model), model.tokenizer.end_id
    options = {"seed": 0, "max_tokens": 30, "logit_bias": {end: -100}}
    whole = engine.generate([PROMPT], **options)[0].text
    (cut,) = engine.generate([PROMPT], stop=["never", whole[10:14]], **options)
    assert (cut.text, cut.finish, len(cut.tokens)) == (whole[:10], "stop", 14)
    (ended,), (ignored,) = (
        engine.generate([PROMPT], logit_bias={end: 100}, max_tokens=3, ignore_end=ignore) for ignore in (False, True)
    )
    assert (ended.tokens, ended.text, ended.finish) == ([end], "", "stop")
    assert (ignored.tokens, ignored.finish) == ([end] * 3, "length")


@given(st.text("abc", max_size=20), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_a_stream_never_shows_the_start_of_a_stop_string(text, stops):
    tokenizer = train_char(["abc"], False)
    stream, shown = TextStream(tokenizer, [0], stops), ""
    for token in tokenizer.encode(text):
        shown += "" if stream.stopped else stream.push(token)
    ends = ((end, stop) for end in range(len(text) + 1) for stop in sorted(stops, key=len, reverse=True))
    expected = next((text[: end - len(stop)] for end, stop in ends if text[:end].endswith(stop)), text)
    assert shown + stream.rest() == expected
