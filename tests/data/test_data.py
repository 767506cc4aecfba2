import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import StokerError
from stoker.data import Dataset, Sampler, TokenStream
from stoker.data.sampler import permute
from stoker.data.shards import write_stream
from support import prose, snapshot, write_jsonl


def counting_stream(folder, length):
    return TokenStream(folder, write_stream(folder, "s", [([0], np.arange(length))], length) | {"bytes": 0})


@pytest.mark.parametrize("length", [65536, 65537, 70001])
def test_large_ids_survive_and_reads_cross_shards(length, tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.data.shards.SHARD_TOKENS", 9973)
    stream = counting_stream(tmp_path, length)
    assert stream.read(0, length).tolist() == list(range(length))
    assert stream.read(9970, 9980).tolist() == list(range(9970, 9980))


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_permutations_are_bijections(size, key):
    order = permute(np.arange(size, dtype=np.uint64), size, np.full(size, key, np.uint64))
    assert sorted(order.tolist()) == list(range(size))


def test_each_epoch_covers_the_text_once_in_a_new_order(tmp_path):
    sampler = Sampler(counting_stream(tmp_path, 10_000), context=10, seed=1)
    first, second = sampler.windows(0, 999), sampler.windows(999, 999)
    for epoch in (first, second):
        assert len(np.unique(epoch[:, 1:])) == 9990
        assert (np.diff(epoch) == 1).all()
    for a, b in [(first[:, 0], second[:, 0]), (first[:, 0], np.arange(999)), (first[1:, 0], first[:-1, 0])]:
        assert abs(np.corrcoef(a, b)[0, 1]) < 0.12


def test_a_sample_depends_only_on_its_index(tmp_path):
    stream = counting_stream(tmp_path, 500)
    whole, other = Sampler(stream, 8, seed=3).windows(0, 9000), Sampler(stream, 8, seed=3)
    for first, count in [(8000, 7), (4090, 20), (0, 1), (4095, 2)]:
        assert (other.windows(first, count) == whole[first : first + count]).all()
    assert (Sampler(stream, 8, seed=4).windows(0, 9) != whole[:9]).any()
    assert (whole.min(), whole.max()) == (0, 499)


def test_the_shortest_text(tmp_path):
    stream = counting_stream(tmp_path, 9)
    assert Sampler(stream, 8, seed=0).windows(5, 1).tolist() == [list(range(9))]
    with pytest.raises(StokerError, match="shorter than one context"):
        Sampler(stream, 9, seed=0)


@pytest.mark.parametrize("tokenizer", ["char", "bpe"])
def test_prepared_documents_decode_to_the_source(tokenizer, tmp_path):
    texts = [prose(seed, 20) + " It ends with <|endoftext|>, they say." for seed in range(30)] + [prose(99, 5000)]
    result = stoker.prepare(write_jsonl(tmp_path / "a.jsonl", texts), tmp_path / "data", tokenizer=tokenizer)
    data = Dataset(tmp_path / "data")
    documents = [ids.tolist() for stream in (data.train, data.val) for ids in stream.documents()]
    assert all(ids[0] == data.tokenizer.begin_id not in ids[1:] for ids in documents)
    assert sorted(data.tokenizer.decode(ids[1:]) for ids in documents) == sorted(texts)
    assert data.train.text_bytes + data.val.text_bytes == len("".join(texts).encode())
    assert (result.documents_read, result.documents_kept, result.tokens) == (31, 31, sum(map(len, documents)))


def test_the_vocabulary_is_not_learnt_from_validation_text(tmp_path):
    (tmp_path / "a.txt").write_text(prose(0, 400) + " xyzzy" * 100, encoding="utf-8")
    stoker.prepare(tmp_path / "a.txt", tmp_path / "data")
    assert len(Dataset(tmp_path / "data").tokenizer.encode("xyzzy")) == 5


def test_the_shakespeare_split_is_the_classic_one(shared_data, tmp_path):
    stoker.prepare(shared_data / "tinyshakespeare.txt", tmp_path / "data", tokenizer="char")
    data = Dataset(tmp_path / "data")
    assert (data.tokenizer.vocab_size, len(data.train), len(data.val)) == (65, 1_003_854, 111_540)


def test_preparing_again(story, tmp_path):
    first, before = stoker.prepare(story, tmp_path), snapshot(tmp_path)
    assert stoker.prepare(story, tmp_path) == first
    with pytest.raises(StokerError, match="other text or settings"):
        stoker.prepare(story, tmp_path, tokenizer="char")
    assert snapshot(tmp_path) == before
    with (tmp_path / "train-00000.bin").open("r+b") as shard:
        shard.write(b"\xff\xff")
    with pytest.raises(StokerError, match=r"train-00000\.bin is missing or damaged"):
        Dataset(tmp_path)
