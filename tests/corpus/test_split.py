import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from preparing import Prepared, gibberish
from stoker.corpus.spool import merge


@pytest.mark.parametrize("text", ["abcdefghij" * 9, "日本語" * 31 + "é"])
def test_a_single_text_gives_its_tail(text, tmp_path):
    done = Prepared(tmp_path, [text, text], clean="none")
    (train,), (val,) = done.side("train"), done.side("val")
    assert train + val == text == done.kept["0"]["text"]
    assert 0 <= len(val.encode()) - len(text.encode()) / 10 < 4
    assert (done.dropped["1"]["reason"], done.dropped["1"]["twin"]) == ("copy of validation text", "0")


def test_validation_is_near_its_share_and_under_its_cap(tmp_path):
    texts = [f"document {number:06d}." for number in range(1000)]
    done = Prepared(tmp_path, texts)
    assert len(done.side("val")) == 100
    assert sorted(done.side("train") + done.side("val")) == texts
    assert [line["text"] for line in done.kept.values() if line["split"] == "val"] == done.side("val")
    assert len(Prepared(tmp_path, texts, settings={"data.val_max_bytes": 160}).side("val")) == 10


def test_a_note_beside_a_book_is_not_the_validation_text(tmp_path):
    done = Prepared(tmp_path, ["Source: a library", "a" * 9000 + "b" * 1000])
    assert done.side("train") + done.side("val") == ["Source: a library", "a" * 9000, "b" * 1000]


def test_of_a_few_large_documents_the_smallest_is_held_out(tmp_path):
    texts = ["a" * 900, "b" * 800, "c" * 1000]
    assert Prepared(tmp_path, texts).side("val") == ["b" * 800]
    assert Prepared(tmp_path, texts, settings={"data.val_max_bytes": 50}).side("val") == ["b" * 50]


@pytest.mark.parametrize("clean", ["none", "basic"])
def test_given_validation_text_stays_whole_and_its_near_copies_leave_training(clean, tmp_path):
    val = [gibberish(1), gibberish(1), "b"]
    done = Prepared(tmp_path, [gibberish(0), gibberish(1) + " more", "b\n", "c"], val=val, clean=clean)
    assert (done.side("train"), done.side("val")) == ([gibberish(0), "c"], val)
    assert {name: line["twin"] for name, line in done.dropped.items()} == {"1": "val0", "2": "val2"}
    assert done.result.dropped == {"copy of validation text": 2}


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 9)), max_size=12))
def test_merged_spans_cover_the_same_places_once(pairs):
    merged = merge(np.array([(start, start + size) for start, size in pairs], np.int64).reshape(-1, 2))
    covered = sorted({at for start, size in pairs for at in range(start, start + size)})
    assert [at for start, end in merged.tolist() for at in range(start, end)] == covered


@pytest.mark.parametrize(("clean", "own_words"), [("none", 10), ("none", 50), ("basic", 50)])
def test_documents_from_one_template_are_not_taken_for_one_text(clean, own_words, tmp_path, capsys):
    texts = [f"{gibberish(999, 150)} {gibberish(n, own_words)}" for n in range(200)]  # similarities of 0.88 and 0.59
    done = Prepared(tmp_path, texts, clean=clean)
    assert len(done.kept) == 200 if clean == "none" else len(done.kept) > 170
    assert 4 <= len(done.side("val")) <= 30
    assert ("near duplicates of each other" in capsys.readouterr().err) == (own_words == 10)
    given = Prepared(tmp_path, [*texts[5:], gibberish(0)], clean=clean, val=texts[:5])
    assert all(0.7 <= line["similarity"] < 1 for line in given.dropped.values())
    assert len(given.kept) == 6 if own_words == 10 else len(given.kept) > 170
