import tempfile
from pathlib import Path

from hypothesis import assume, given
from hypothesis import strategies as st

from stoker.corpus import Spool, split_against, split_spool
from stoker.tokenizer import train_bpe

ALPHABET = [*"ab \n\t.1é日\u3000\xa0\u2003'", "'s", "\n\n"]
texts = st.lists(st.sampled_from(ALPHABET), min_size=1, max_size=60).map("".join).filter(str.strip)


def spool_of(documents):
    return Spool(([text] for text in documents), Path(tempfile.gettempdir()))


@given(texts)
def test_a_single_text_gives_its_tail(text):
    spool = spool_of([text, text])
    split = split_spool(spool, 0.1, 10**6)
    assert spool.text(*split.train) + spool.text(*split.val) == text
    assert split.dropped == 1
    assert 0 <= len(spool.text(*split.val).encode()) - len(text.encode()) / 10 < 4


@given(st.lists(texts, min_size=1, max_size=30), st.data())
def test_documents_stay_whole_and_copies_stay_together(documents, data):
    documents += ["other", *(text + "\n" for text in data.draw(st.lists(st.sampled_from(documents))))]
    spool = spool_of(documents)
    split = split_spool(spool, 0.1, 10**6)
    train, val = ([spool.text(span) for span in side] for side in (split.train, split.val))
    assert train and val
    assume(set(val) <= set(documents) and not split.dropped)  # or else one text dwarfs the rest
    assert sorted(train + val) == sorted(documents)
    assert not {text.rstrip("\n") for text in train} & {text.rstrip("\n") for text in val}


def test_validation_is_near_its_share_and_under_its_cap():
    spool = spool_of([f"document {number:06d}." for number in range(1000)])
    assert len(split_spool(spool, 0.1, 10**6).val) == 100
    assert len(split_spool(spool, 0.1, 160).val) == 10


def test_a_note_beside_a_book_is_not_the_validation_text():
    spool = spool_of(["Source: a library", "a" * 9000 + "b" * 1000])
    split = split_spool(spool, 0.1, 10**6)
    assert [spool.text(span) for span in split.train + split.val] == ["Source: a library", "a" * 9000, "b" * 1000]


def test_of_a_few_large_documents_the_smallest_is_held_out():
    spool = spool_of(["a" * 900, "b" * 800, "c" * 1000])
    assert [spool.text(span) for span in split_spool(spool, 0.1, 10**6).val] == ["b" * 800]
    assert [spool.text(span) for span in split_spool(spool, 0.1, 50).val] == ["b" * 50]


def test_given_validation_text_leaves_training():
    spool = spool_of(["a", "b", "c"])
    split = split_against(spool, spool_of(["b\n"]))
    assert ([spool.text(span) for span in split.train], split.dropped) == (["a", "c"], 1)


@given(texts)
def test_pieces_encode_as_the_whole_does(text):
    tokenizer, spool = train_bpe([text, text], 400, several_documents=False), spool_of([text])
    pieces = [spool.text(piece) for piece in spool.pieces(spool.span(0), size=1)]
    assert [token for piece in pieces for token in tokenizer.encode(piece)] == tokenizer.encode(text)
