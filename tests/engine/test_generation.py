"""`LanguageModel`, which writes one text."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import stoker
from engine.small import ALPHABET, small_model
from stoker import StokerError


@pytest.fixture(scope="module")
def model(trained):
    return stoker.load(trained, precision="fp32")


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
    model = small_model(name, context=24)
    text = model.generate(ALPHABET, max_tokens=200, temperature=50, seed=0)
    assert len(text) == 200 and text.count(text[-6:]) == 1
    assert "sees only the last 23" in capsys.readouterr().err
    assert model.generate(ALPHABET, max_tokens=200, temperature=50, seed=0, stop=text[30:60]) == text[:30]


def test_threads_may_share_a_model(model):
    def write(seed):
        return model.generate(max_tokens=15, seed=seed)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(write, range(9))) == list(map(write, range(9)))


def test_the_network_may_change_and_goes_with_its_model():
    model, other = small_model(), small_model(noise=1)
    options = {"max_tokens": 12, "temperature": 0}
    first, model.network = model.generate("A", **options), other.network
    assert model.generate("A", **options) == other.generate("A", **options) != first
    model.network.half()
    assert len(model.generate("A", **options)) == 12
    engine = weakref.ref(model._engine)
    del model
    assert engine() is None


def test_the_end_token_stops_generation():
    model = small_model(ends=True)
    text = model.generate(max_tokens=5000, temperature=50, seed=0)
    assert 0 < len(text) < 1000
    assert "endoftext" not in text


@pytest.mark.parametrize(
    "bad", [{"temperature": -1}, {"temperature": float("nan")}, {"top_p": 0}, {"top_k": -1}, {"max_tokens": -1}]
)
def test_impossible_sampling_is_refused_before_the_first_piece(model, bad):
    with pytest.raises(StokerError, match=next(iter(bad))):
        model.stream("The", **bad)
