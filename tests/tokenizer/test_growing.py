"""Adding tokens to a model's vocabulary."""

import random
from collections import Counter
from itertools import pairwise

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from stoker import StokerError
from stoker.tokenizer import Tokenizer, open_tokenizer, train_bpe, train_char, train_unigram
from stoker.tokenizer.extend_vocab import old_pieces, with_characters, with_end_token, with_merges
from support import prose

_draw = random.Random(0)
GEORGIAN = ["".join(_draw.choices([chr(c) for c in range(0x10D0, 0x10E4)], k=_draw.randint(2, 6))) for _ in range(60)]


def foreign(seed, words=1500):
    return " ".join(random.Random(seed).choices([*GEORGIAN, "quux", "zyzzyva,"], k=words))


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def pair(request, sentencepiece_model):
    """A base with a special token after its model's vocabulary, as Llama 3 has, and that base with 80 more."""
    if request.param == "bytes":
        base = train_bpe([prose(0, 200)], 400, True)
    else:
        base = open_tokenizer(str(sentencepiece_model("bpe")), True)
    backend = tokenizers.Tokenizer.from_str(base.definition)
    backend.add_special_tokens(["<|turn|>"])
    base = Tokenizer(backend.to_str(), base.begin_id, base.vocab_size)
    return base, with_merges(base, [foreign(0)], 80)


def test_new_tokens_shorten_unseen_text_and_old_ids_stay(pair):
    base, grown = pair
    text = foreign(1, 300)
    assert grown.vocab_size == base.vocab_size + 80
    assert [grown.spelling(i) for i in range(base.vocab_size)] == [base.spelling(i) for i in range(base.vocab_size)]
    assert grown.decode(ids := grown.encode(text)) == text
    assert len(ids) < 0.4 * len(base.encode(text))
    assert grown.end_id not in grown.encode("<|turn|>")
    pieces = old_pieces(base, grown)
    assert [old for i in ids for old in (pieces[i - base.vocab_size] if i >= base.vocab_size else [i])] == base.encode(
        text
    )
    grown.expect(2**20)  # the compiled encoder, where there is one
    assert grown.encode_array(text).tolist() == ids


@given(st.text(st.characters(max_codepoint=127)) | st.just("quux zyzzyva, “quoted” — text"))
def test_english_keeps_its_ids(pair, text):
    base, grown = pair
    assert grown.encode(text) == base.encode(text)


def test_the_merges_are_those_of_counting_every_pair_anew():
    base, text = train_bpe([prose(0, 50)], 300, True), foreign(0, 400)
    backend = tokenizers.Tokenizer.from_str(base.definition)
    words = [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)]
    words = [" " + "  ".join(token.value for token in backend.model.tokenize(word)) + " " for word in words]
    expected = []
    for _ in range(60):
        counts = Counter(pair for word in words for pair in pairwise(word.split()))
        left, right = min(counts, key=lambda pair: (-counts[pair], pair))
        expected.append([left, right])
        words = [word.replace(f" {left}  {right} ", f" {left}{right} ") for word in words]
    assert with_merges(base, [text], 60, ascii_too=True).parts()["model"]["merges"][-60:] == expected


def test_text_in_ascii_gives_tokens_only_on_request():
    base, text = train_bpe([prose(0, 50)], 300, True), "zyzzyva " * 9
    assert with_merges(base, [text], 20).vocab_size == base.vocab_size
    assert len(with_merges(base, [text], 20, ascii_too=True).encode(" zyzzyva")) == 1


@pytest.mark.parametrize("several", [False, True])
def test_characters_and_an_end_token(several):
    base = train_char(["abc"], several)
    grown = with_end_token(with_characters(base, ["cad", "é"]))
    assert grown.kind == "char"
    assert grown.encode("abc") == base.encode("abc")
    assert grown.decode([*grown.encode("dé"), grown.end_id]) == "dé<|endoftext|>"
    assert grown.vocab_size == 6


def test_a_unigram_vocabulary_is_refused():
    with pytest.raises(StokerError, match=r"--new-tokens .*Unigram"):
        with_merges(train_unigram([prose(0, 50)], 300, True), [foreign(0)], 10)
