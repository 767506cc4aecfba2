import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from preparing import gibberish, source
from stoker import StokerError
from stoker.data import Dataset, Sampler
from stoker.data.sampler import take_turns


@given(st.lists(st.floats(1e-3, 1), min_size=1, max_size=6), st.sampled_from([0, 10**11]))
def test_sources_take_turns_in_step_with_their_shares_and_skip_no_sample(weights, first):
    sources, turns = take_turns(np.arange(first, first + 3000, dtype=np.uint64), weights)
    for number, weight in enumerate(weights):
        assert (np.diff(turns[sources == number]) == 1).all()
        drift = np.cumsum(sources == number) - np.arange(1, 3001) * weight / sum(weights)
        assert np.abs(drift).max() <= (number + 1) * (2 if first else 1) + 1e-6


def in_letters(letters, seed, length):
    return gibberish(seed, length).translate({ord("a") + n: letters[n % len(letters)] for n in range(26)})


@pytest.mark.parametrize(
    ("weights", "shares"), [(["@5", "@3", "@2"], [0.5, 0.3, 0.2]), (["@10%", "", "@.02"], [0.1, 0.88, 0.02])]
)
def test_each_source_gets_its_share_of_the_training_tokens(weights, shares, tmp_path):
    """A long text, many documents, and a text shorter than the context, each in letters of its own."""
    alphabets = ["abcdefgh", "ijklmnop", "qrstuvwx"]
    (tmp_path / "a.txt").write_text(in_letters(alphabets[0], 0, 3000))
    (tmp_path / "c.txt").write_text(in_letters(alphabets[2], 0, 4))
    paths = [
        tmp_path / "a.txt",
        source(tmp_path, "b", [in_letters(alphabets[1], n, 50) for n in range(99)]),
        tmp_path / "c.txt",
    ]
    result = stoker.prepare(
        [f"{p}{w}" for p, w in zip(paths, weights, strict=True)], tmp_path / "data", tokenizer="char"
    )
    data = Dataset(tmp_path / "data")
    texts = [
        data.tokenizer.decode(row.tolist()).replace("<|endoftext|>", "")
        for row in Sampler(data.train, 64, 0, data.mixture).windows(0, 5000)
    ]
    drawn = [np.mean([set(text) <= set(letters + " ") for text in texts]) for letters in alphabets]
    assert drawn == pytest.approx(shares, rel=0.01)
    assert [each["share"] for each in result.sources] == pytest.approx(shares)
    assert all(each["val_tokens"] for each in result.sources)


def test_training_says_how_often_each_source_repeats_and_notices_new_weights(story, tmp_path, capsys):
    (small := tmp_path / "small@home.txt").write_text(gibberish(0, 60))
    options = {"preset": "tiny", "tokenizer": "char", "steps": 4, "settings": {"eval.samples": 0}}
    stoker.train([f"{story}@0.5", f"{small}@0.5"], tmp_path / "run", **options)
    epochs = 4 * 16 * 64 * 0.5 / Dataset(tmp_path / "run/data").mixture[1].tokens
    assert f"{small} is repeated {epochs:.3g} times in this run" in capsys.readouterr().err
    with pytest.raises(StokerError, match="reweighted"):
        stoker.train([f"{story}@0.9", f"{small}@0.1"], tmp_path / "run", **options)


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (["a.jsonl@0"], "must be from"),
        (["a.jsonl@-1", "b.jsonl@2"], "must be from"),
        (["a.jsonl@1", "b.jsonl"], "leave no share"),
        (["a.jsonl@1", "a.jsonl@1"], "in an earlier source"),
        (["a.jsonl@1", "b.jsonl@1"], r"b.jsonl has a weight, but holds no text.*exact duplicate \(9\)"),
        (["c.jsonl@1"], "c.jsonl does not exist"),
    ],
)
def test_weights_that_cannot_be_met(sources, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        source(tmp_path, name, [gibberish(n) for n in range(9)])
    with pytest.raises(StokerError, match=message):
        stoker.prepare(sources, "data")
    assert len(list(tmp_path.iterdir())) == 2
