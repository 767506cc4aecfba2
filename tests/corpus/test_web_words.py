"""The compiled code, against plain statements of what it computes."""

import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.corpus.web import gopher
from stoker.corpus.web.characters import LETTER, PUNCTUATION, kind_of
from stoker.corpus.web.words import key_of, split_words

PIECES = [*"aBs5.,-—'’\"():/@#+%$…  \n人权。ไทé😀\ud800\0", "the", "of", "n't", "Mr.", "km", "://", ".org", "..."]
texts = st.lists(st.sampled_from(PIECES), max_size=60).map("".join) | st.text(max_size=40)


def spelled(text):
    words = split_words(text)
    return [text[start : start + length] for start, length in zip(words.starts, words.lengths, strict=True)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"Well," said Mr. Hyde (twice).', '" Well , " said Mr. Hyde ( twice ) .'),
        ("I don't think it’s Tom's; we'll see...", "I do n't think it ’s Tom 's ; we 'll see ..."),
        ("a well-known man—or two--came", "a well - known man — or two -- came"),
        ("$3.50, 10% or 5km, 1914-18, e.g. U.S. law", "$ 3.50 , 10 % or 5 km , 1914 - 18 , e.g. U.S. law"),
        ("read/write at https://my-site.org/a-b?c=d.", "read / write at https://my-site.org/a-b?c=d ."),
        ("snake_case os.path end.Start", "snake_case os.path end . Start"),
        ("人人生而自由，在GPU上。", "人人 生而 自由 ， 在 GPU 上 。"),
        ("", ""),
    ],
)
def test_words_and_punctuation_come_apart(text, expected):
    assert spelled(text) == expected.split()


@settings(max_examples=400)
@given(texts)
def test_words_cover_the_text_and_are_described_rightly(text):
    words, spellings = split_words(text), spelled(text)
    assert "".join(spellings) == re.sub("[\\s\u0f0b\u1361]", "", text)
    assert words.keys.tolist() == [key_of(word) for word in spellings]
    proper = [word for word in spellings if not all(kind_of(character) & PUNCTUATION for character in word)]
    alphabetic = [any(map(str.isalpha, word)) for word in spellings]
    assert [bool(kind & LETTER) for kind in words.kinds] == alphabetic
    *counts, stop_words = gopher._count(words.lengths, words.keys, words.kinds)
    assert counts == [len(proper), len("".join(proper)), sum(alphabetic)]
    assert stop_words.bit_count() == len(set(spellings) & set(gopher.STOP_WORDS))


@given(texts, texts)
def test_a_space_separates_words_whatever_surrounds_it(left, right):
    assert spelled(f"{left} {right}") == spelled(left) + spelled(right)


def commonest(words, n):
    grams = Counter(" ".join(words[at : at + n]) for at in range(len(words) - n + 1))
    return sum(len(gram) * count for gram, count in grams.most_common(1))


def repeated(words, n):
    seen, characters, at = set(), 0, 0
    while at + n <= len(words):
        gram = tuple(words[at : at + n])
        characters += len("".join(gram)) if gram in seen else 0
        at += n if gram in seen else 1
        seen.add(gram)
    return characters


@settings(max_examples=400)
@given(st.lists(st.sampled_from(["a", "bb", "ccc", "a bb a", "one two three four five six", ","]), max_size=50))
def test_ngrams_are_counted_as_the_plain_rules_count_them(phrases):
    text = " ".join(phrases)
    expected = [commonest(text.split(), n) for n in (2, 3, 4)] + [repeated(text.split(), n) for n in range(5, 11)]
    assert gopher.ngram_characters(split_words(text)) == expected
