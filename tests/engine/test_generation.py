import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import stoker
from stoker import LanguageModel, StokerError
from stoker.engine.sampling import Sampling, distribution
from stoker.tokenizer import train_char
from support import assert_near, random_model, small_spec

ALPHABET = "".join(map(chr, range(40, 100)))


@pytest.fixture(scope="module")
def model(trained):
    return stoker.load(trained, precision="fp32")


@given(st.floats(0.1, 3), st.integers(1, 60), st.floats(0.01, 1), st.integers(0, 999))
def test_the_distribution_is_that_of_transformers(temperature, top_k, top_p, seed):
    scores = logits = 2 * torch.randn(1, 50, generator=torch.Generator().manual_seed(seed)).double()
    for warp in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)):
        scores = warp(None, scores)
    sampling = Sampling(max_tokens=1, temperature=temperature, top_k=top_k, top_p=top_p, seed=None)
    assert_near(distribution(logits[0], sampling), scores[0].softmax(0), 1e-9)


def test_cached_greedy_decoding_equals_recomputation(model):
    ids = model.tokenizer.encode("The ")
    for _ in range(50):
        ids.append(int(model.logits(ids)[-1].argmax()))
    assert "The " + model.generate("The ", max_tokens=50, temperature=0) == model.tokenizer.decode(ids)


def test_seeds_and_streams(model):
    pieces = list(model.stream(max_tokens=40, seed=1))
    assert len(pieces) == 40
    assert "".join(pieces) == model.generate(max_tokens=40, seed=1) != model.generate(max_tokens=40, seed=2)
    assert model.generate(max_tokens=99, temperature=2) != model.generate(max_tokens=99, temperature=2)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_writing_past_the_context_and_never_past_the_tokenizer(name, capsys):
    model = LanguageModel(random_model(small_spec(name)), train_char([ALPHABET], False))  # 60 of 67 ids
    assert len(model.generate(ALPHABET, max_tokens=200, temperature=50, seed=0)) == 200
    assert "sees only the last 24" in capsys.readouterr().err


def test_the_end_token_stops_generation():
    model = LanguageModel(random_model(small_spec("llama")), train_char([ALPHABET], True))
    text = model.generate(max_tokens=5000, temperature=50, seed=0)
    assert 0 < len(text) < 1000
    assert "endoftext" not in text


@pytest.mark.parametrize(
    "bad", [{"temperature": -1}, {"temperature": float("nan")}, {"top_p": 0}, {"top_k": -1}, {"max_tokens": -1}]
)
def test_impossible_sampling_is_refused_before_the_first_piece(model, bad):
    with pytest.raises(StokerError, match=next(iter(bad))):
        model.stream("The", **bad)
