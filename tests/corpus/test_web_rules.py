"""For each rule, a document that breaks it and one just inside it."""

import json
import lzma
import random
import string

import pytest

from stoker.corpus.web import TOO_LONG, check_languages, filter_document, gopher, rules
from stoker.corpus.web.masking import mask_addresses
from stoker.corpus.web.words import split_words
from stoker.errors import StokerError

ARTICLE = """The night train left the station an hour late, with snow already lying on the rails.
Its fireman had been awake since dawn, and he watched the gauge more closely than usual.
Wet coal burns badly, so every shovelful had to be spread thinly over the grate.
By midnight they were climbing through the forest at little more than walking pace.
Nobody in the carriages knew how near they came to stopping on that hill.
When the summit finally arrived, the driver poured two cups of cold tea."""


def filler(count, length=5, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(string.ascii_lowercase, k=length)) for _ in range(count)]


def page(count, *more, length=5):
    return " ".join(["the", "and", *filler(count - 2, length), *more])


def rows(count, before="", after="", words=8, seed=0):
    return [f"{before}{' '.join(filler(words, seed=1000 * seed + row))}{after}" for row in range(count)]


def gopher_quality(text, english=True):
    words = split_words(text)
    return gopher.check_length(words) or gopher.check_quality(text, words, english)


def gopher_repetition(text):
    return gopher.check_repetition(text, split_words(text))


QUALITY = {
    "gopher: too few words": lambda over: page(50 - over, "!"),
    TOO_LONG: lambda over: page(100, "word " * (99_900 + over)),
    "gopher: words too short": lambda over: page(60, "ab" if over else "abc", length=3),
    "gopher: words too long": lambda over: page(60, "x" * (24 + over), length=10),
    "gopher: too many hash signs": lambda over: page(90, "# " * (10 + over)),
    "gopher: too many ellipses": lambda over: page(89, "... " * (10 + over), "end"),
    "gopher: mostly bullet points": lambda over: "\n".join([page(9), *rows(9 + over, before="• ")]),
    "gopher: lines end in ellipses": lambda over: "\n".join([page(9), *rows(6), *rows(3 + over, after="…")]),
    "gopher: too few alphabetic words": lambda over: page(80, "123 , " * 10, "456" * over),
    "gopher: too few stop words": lambda over: " ".join([*filler(60), "the", "the" if over else "with"]),
}


@pytest.mark.parametrize("reason", QUALITY)
def test_gopher_quality(reason):
    assert gopher_quality(QUALITY[reason](0)) is None
    assert gopher_quality(QUALITY[reason](1)) == reason


def test_other_languages_need_no_english_words_and_pay_nothing_for_punctuation():
    assert gopher_quality(" , ".join(filler(60, length=14)), english=False) is None
    assert gopher_quality(page(60, "123 " * 20), english=False) == "gopher: too few alphabetic words"


@pytest.mark.parametrize(("name", "gap"), [("paragraphs", "\n\n"), ("lines", "\n")])
def test_repeated_lines_and_paragraphs(name, gap):
    assert gopher_repetition(gap.join(rows(6) + ["ok"] * 4)) is None
    assert gopher_repetition(gap.join(rows(6) + ["ok"] * 5)) == f"gopher: repeated {name}"

    def twice(size):
        return gopher_repetition(gap.join(["x" * size, *rows(6), "x" * size]))

    assert twice(90) != f"gopher: repeated {name}"
    assert twice(100) == f"gopher: repeated {name}"


@pytest.mark.parametrize(
    ("n", "limit"), [(2, 0.2), (3, 0.18), (4, 0.16), (5, 0.15), (6, 0.14), (7, 0.13), (8, 0.12), (9, 0.11), (10, 0.1)]
)
def test_repeated_ngrams(n, limit):
    phrases = [" ".join(filler(n, length=30, seed=seed)) for seed in range(1, 2 if n < 5 else 5)]
    size = round((2 * len(phrases[0]) if n < 5 else 4 * 30 * n) / limit)
    text = " ".join(["a b c d", *(f"{phrase} between {phrase}" for phrase in phrases), page(3000)])
    assert gopher_repetition(text[: size + 1]) is None
    assert gopher_repetition(text[: size - 1]) == f"gopher: {'one phrase dominates' if n < 5 else 'repeated phrases'}"


@pytest.mark.parametrize(
    ("removed", "kept"),
    [
        ("Read more", "Read more here"),
        ("Please enable JavaScript { now }", "Please enable Java now"),
        ("See our Privacy Policy.", "See our foreign policy."),
        ("This site uses cookies.", "This baker sells cookies."),
        (f"a long {'x' * 1001}", f"a long {'x' * 1000}"),
        ("首页", "人人生而自由" * 200),
    ],
    ids=["few words", "javascript", "policy", "cookies", "long word", "chinese"],
)
def test_c4_removes_lines(removed, kept):
    text, reason, edits = rules.clean_c4(f"{removed}\n\n  {kept}\n{ARTICLE}")
    assert (text, reason, edits["c4: lines removed"]) == (f"{kept}\n{ARTICLE}", None, 1)


@pytest.mark.parametrize(
    ("reason", "dropped", "kept"),
    [
        ("lorem ipsum", f"{ARTICLE} Lorem Ipsum", f"{ARTICLE} Lorem"),
        ("curly bracket", f"{ARTICLE} {{", f"{ARTICLE} ("),
        ("too few sentences", "Mr. Hyde paid 3.50 here. " * 4, "He paid for it. " * 5),
        ("too few sentences", "人人生而自由。" * 4, "人人生而自由。" * 5),
        ("too few sentences", "เราทุกคนเกิดมาอย่างอิสระ " * 4, "เราทุกคนเกิดมาอย่างอิสระ " * 5),
    ],
    ids=["lorem", "bracket", "english", "chinese", "thai"],
)
def test_c4_drops_pages(reason, dropped, kept):
    assert rules.clean_c4(dropped)[1] == f"c4: {reason}"
    assert rules.clean_c4(kept)[1] is None


FINEWEB = {
    "few lines end a sentence": lambda over: rows(3, after=".") + rows(21 + over, seed=1),
    "mostly short lines": lambda over: rows(33, after=".") + rows(66 + over, words=5, seed=1),
    "repeated lines": lambda over: rows(10 - over, after=".") + rows(1, after="."),
}


@pytest.mark.parametrize("reason", FINEWEB)
def test_fineweb(reason):
    assert rules.check_fineweb("\n".join(FINEWEB[reason](0))) is None
    assert rules.check_fineweb("\n".join(FINEWEB[reason](1))) == f"fineweb: {reason}"


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("Write to <jo.o'neil+x@mail.firm.co.uk>.", "Write to <email@example.com>."),
        ("请发到zoë@firm.cn谢谢", "请发到email@example.com谢谢"),
        ("It came from 93.184.216.34.", "It came from 192.0.2.1."),
        ("Set DNS to 8.8.8.8 or 1.1.1.1:53", "Set DNS to 192.0.2.1 or 192.0.2.1:53"),
        ("[2606:4700:4700::1111]:443", "[2001:db8::1]:443"),
    ],
)
def test_addresses_are_masked_once(text, masked):
    assert mask_addresses(text)[0] == masked
    assert not any(mask_addresses(masked)[1].values())


@pytest.mark.parametrize(
    "text",
    [
        "Linux 2.6.32.27, version 93.1.216.34, v23.1.2.3, tool-45.1.2.3, pkg==24.1.2.3, Chrome/120.0.0.0",
        "see 3.2.1.4, 1.3.6.1.4.1, 300.1.2.3, 127.0.0.1, 192.168.1.20 and 255.255.255.0",
        "react@18.2.0, logo@2x.png, @handle, git@github.com:me/repo",
        "at 2024:10:30, 12:30:45, a[2000::2], std::vector, fe80::1 and 00:1a:2b:3c:4d:5e",
    ],
)
def test_lookalikes_are_left_alone(text):
    assert mask_addresses(text)[0] == text


def test_a_kept_page_is_edited_and_a_dropped_one_is_not():
    assert filter_document(ARTICLE, ["en"]) == (ARTICLE, None, {})
    text = f"Home\n{ARTICLE}[12]\nWrite to ann@firm.org from 93.184.216.34 today."
    edits = ["c4: lines removed", "c4: citation marks removed", "masked e-mail addresses", "masked IP addresses"]
    kept = f"{ARTICLE}\nWrite to email@example.com from 192.0.2.1 today."
    assert filter_document(text, []) == (kept, None, dict.fromkeys(edits, 1))
    assert filter_document(text, ["de", "fr"]) == (text, "language: not wanted", {})
    assert filter_document("Hello there", []).reason == filter_document("42", ["en"]).reason == "gopher: too few words"


def test_an_unknown_language_is_refused():
    check_languages(["en", "zh", "nb"])
    with pytest.raises(StokerError, match=r"'english'.* en, "):
        check_languages(["de", "english"])


@pytest.mark.parametrize(
    "unit", ["(", ".", "a.", "a@", "1.", "a-", "'s", "\n", "[1", "2001:", "人", "ก", "\ud800", "a "]
)
def test_long_runs_of_one_thing_are_dropped(unit):
    text = "x" + unit * (2**18 // len(unit))
    assert filter_document(text, []).reason
    assert rules.clean_c4(text)[1] or rules.check_fineweb(text)
    assert mask_addresses(text + "@ .1.1.1 :a:")[0].startswith(text)


@pytest.fixture(scope="module")
def udhr(shared_data):
    with lzma.open(shared_data / "udhr.jsonl.xz") as file:
        return {row["id"].removeprefix("udhr/"): row["text"] for row in map(json.loads, file)}


def test_good_text_is_kept_in_any_script(udhr):
    codes = {"cmn_hans": "zh", "cmn_hant": "zh", "jpn": "ja", "tha": "th", "kor": "ko", "hin": "hi", "arb": "ar"}
    codes |= {"amh": "am", "khm": "km", "lao": "lo", "mya": "my", "hye": "hy", "urd": "ur", "fin": "fi", "eng": "en"}
    for name, code in codes.items():
        result = filter_document(udhr[name], [code])
        assert result.reason is None, name
        assert len(result.text) > 0.9 * len(udhr[name]), name
        assert filter_document(udhr[name], ["de"]).reason == "language: not wanted"
    assert sum(filter_document(text, []).reason is None for text in udhr.values()) > 0.97 * len(udhr)


@pytest.mark.parametrize("name", ["cmn_hans", "jpn", "tha"])
def test_repetition_is_found_without_spaces(udhr, name):
    assert filter_document(udhr[name][200:600].replace("\n", "") * 8, []).reason == "gopher: repeated phrases"


def test_paragraphs_stay_apart():
    line = "This line has enough words."
    assert rules.clean_c4(f"\n{line}\n{line}\n\n \nMenu\n\n{line}\nMenu\n{line}\n{line}\n\n")[0].split(line) == [
        "", "\n", "\n\n", "\n", "\n", ""
    ]  # fmt: skip
