"""Repair, exclusion, repeated passages and quality, through `prepare`."""

import json
import lzma
import random

import numpy as np
import pytest

import stoker
from preparing import ALPHABETS, Prepared, gibberish, listing, source
from stoker import StokerError
from stoker.corpus import quality

GOOD = ["Zoë’s café – “naïve”", "Привет, мир", "日本語のテキスト", "Đây là tiếng Việt"]


def test_basic_repairs_wrong_decodings_and_drops_only_what_is_not_text(tmp_path):
    garbled = ["Fine é\n" + text.encode().decode("latin-1") for text in GOOD] + ["Itâ€™s a cafÃ©"]
    innocent = ["NÃO É» assim", "if x:\n\tprint('\x1b[1m')  \n\n", "«Ô» dit-il, «CAFÉ»", "ﬁ ｆｕｌｌ e\u0301 &amp; <b>"]
    texts = [*garbled, *innocent, " \n", "", None, "\0\1\2PNG" * 20]
    done = Prepared(tmp_path, texts)
    repaired = [*("Fine é\n" + text for text in GOOD), "It’s a café"]
    assert [line["text"] for line in done.kept.values()] == repaired + innocent
    assert (done.result.dropped, done.card["edits"]) == ({"empty": 3, "binary": 1}, {"encodings repaired": 5})
    untouched = Prepared(tmp_path, texts * 2, settings={"data.clean": None})  # as `--set data.clean=none` gives it
    assert [line["text"] for line in untouched.kept.values()] == [text for text in texts * 2 if text]


def test_web_cleaning_keeps_articles_and_says_why_the_rest_went(shared_data, tmp_path):
    pages = [
        json.loads(line)
        for line in lzma.decompress((shared_data / "web/pages_text.jsonl.xz").read_bytes()).splitlines()
    ]
    articles = [page["article_body"] for page in pages[:40]]
    texts = [*(text + "\nWrite to jo@mail.example.org about this story." for text in articles), "Buy now!\n" * 99]
    done = Prepared(tmp_path, texts, clean="web", val=["short, but it is the user's choice"])
    assert "40" in done.dropped and "val0" in done.kept and len(done.kept) > 15
    assert not any("jo@mail" in text for text in done.side("train"))
    assert all(line["text"] == texts[int(name)] for name, line in done.dropped.items())
    again = Prepared(tmp_path, [page["text"] for page in pages], clean="web", val=[page["text"] for page in pages[:60]])
    assert again.result.dropped["copy of validation text"] and not again.kept.keys() & set(map(str, range(60)))
    assert again.side("val")[:9] == [page["text"] for page in pages[:9]]
    with pytest.raises(StokerError, match="Dropped: language"):
        Prepared(tmp_path, articles[:2], clean="web", language="fi")


@pytest.mark.parametrize("script", ["english", "chinese"])
def test_excluded_text_goes_and_the_text_around_it_stays(script, tmp_path):
    before, question, after = (gibberish(seed, 40, script) for seed in range(3))
    short, brief = gibberish(3, 9, script), gibberish(4, 5, script)
    evaluation = tmp_path / "eval.jsonl"
    records = [
        {"query": question, "choices": ["a", "b"], "gold": 1},
        {"query": short, "choices": ["c d e f g"]},
        {"q": brief},
    ]
    evaluation.write_text("".join(json.dumps(record) + "\n" for record in records))
    texts = [
        f"{before}\n{question.upper()}\n{after}",
        question + ".",
        f"{gibberish(5)} ({short}) {brief}",
        gibberish(6),
    ]
    done = Prepared(tmp_path, texts, exclude=evaluation, val=[gibberish(7)])
    assert done.side("train") == [f"{before}\n\n{after}", f"{gibberish(5)} () {brief}", gibberish(6)]
    assert done.result.dropped == {"overlaps --exclude": 1}


@pytest.mark.parametrize("script", ALPHABETS)
def test_planted_passages_go_and_the_text_around_them_stays(script, tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.corpus.filtering.PART_CHARACTERS", 1)
    monkeypatch.setattr("stoker.corpus.substrings._TASK_ANCHORS", 300)
    monkeypatch.setattr("stoker.corpus.substrings._BATCH_BYTES", 20_000)
    passages, brief = [gibberish(-1 - n, 80, script) for n in range(4)], gibberish(-9, 25, script)
    own = [[gibberish(f"{n} {side}", 300, script) for side in "ab"] for n in range(30)]
    texts = [f"{a}\n{passages[n % 4]}\n{b}\n{brief}" for n, (a, b) in enumerate(own)]
    val = [f"{gibberish(99, 300, script)}\n{passages[3]}"]
    done = Prepared(tmp_path, [*texts, passages[0] + "\n" + passages[1]], repeats=200, val=val)
    assert done.side("val") == val
    assert done.side("train")[:3] == texts[:3]
    for text, (a, b) in list(zip(done.side("train"), own, strict=True))[3:]:
        # A repeat may by chance extend over a character or a short word.
        assert text.startswith(a[:-2]) and text.endswith(f"{b[2:]}\n{brief}") and len(text) <= len(a + b + brief) + 3
    assert done.result.dropped == {"only repeated passages": 1}
    assert done.card["edits"]["repeated passages removed"] == 27


@pytest.mark.parametrize("seed", range(6))
def test_the_repeats_are_exactly_those_of_a_plain_search(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.corpus.substrings._TASK_ANCHORS", 100)
    draw = random.Random(seed)
    scraps = ["".join(draw.choices("ab", k=draw.randint(1, 45))) for _ in range(25)] + ["c" * 50]
    texts = [f"{number}" + "".join(draw.choices(scraps, k=12)) for number in range(10)]
    first, expected, offset = {}, [], 0
    for text in texts:
        gone = set()
        for at in range(len(text) - 31):
            if first.setdefault(text[at : at + 32], offset + at) + 32 <= offset + at:
                gone.update(range(at, at + 32))
        expected.append("".join(char for at, char in enumerate(text) if at not in gone))
        offset += len(text)
    assert Prepared(tmp_path, texts, repeats=32, val=["x"]).side("train") == expected != texts


def area_under_the_curve(good, bad):
    return np.mean([(a > b) + (a == b) / 2 for a in good for b in bad])


def test_the_classifier_tells_unseen_articles_from_boilerplate(shared_data):
    pages = [
        json.loads(line)
        for line in lzma.decompress((shared_data / "web/pages_text.jsonl.xz").read_bytes()).splitlines()
    ]
    seen, unseen = pages[::2], pages[1::2]
    pool = [[page["text"].encode() for page in seen[half::2]] for half in (0, 1)]
    classifier = quality.Classifier.train((page["article_body"].encode() for page in seen), pool)
    bodies = [page["article_body"] for page in unseen]
    rest = ["\n".join(line for line in p["text"].split("\n") if line not in p["article_body"]) for p in unseen]
    scores = [[classifier.score(text.encode(), 0) for text in texts if text.strip()] for texts in (bodies, rest)]
    print(f"AUC {area_under_the_curve(*scores):.3f} on {len(scores[0])} + {len(scores[1])}")
    assert area_under_the_curve(*scores) > 0.9


def test_resampling_follows_gpt3s_rule():
    digests = np.random.default_rng(0).integers(2**64, size=200_000, dtype=np.uint64)
    for score in (0.0, 0.5, 0.9, 1.0):
        expected = (np.random.default_rng(1).pareto(9, len(digests)) > 1 - score).mean()
        assert quality.resample(np.full(len(digests), score), digests, 9).mean() == pytest.approx(expected, abs=0.004)


def test_documents_like_the_good_ones_stay(tmp_path):
    words = ALPHABETS["english"][0]
    good, liked, junk = ([" ".join(random.Random(first + n).choices(part, k=150)) for n in range(100)]
                         for first, part in ((0, words[:600]), (100, words[:600]), (200, words[400:1000])))  # fmt: skip
    done = Prepared(tmp_path, liked + junk, quality=good)
    assert sum(int(name) < 100 for name in done.kept) > 80 and sum(int(name) >= 100 for name in done.kept) < 4
    assert all(line["reason"] == "low quality" and line["quality"] < 1 for line in done.dropped.values())
    with pytest.raises(StokerError, match="--quality gives too little"):
        Prepared(tmp_path, liked, quality=good[:3])


def test_prepared_data_is_a_source_too(tmp_path):
    first = stoker.prepare(source(tmp_path, "a", [gibberish(n) for n in (0, 1, 1)]), tmp_path / "a", tokenizer="char")
    stoker.prepare([first, source(tmp_path, "b", [gibberish(n) for n in (1, 2)])], tmp_path / "both")
    assert [line["text"] for line in listing(tmp_path / "both")] == [gibberish(n) for n in range(3)]


def test_a_large_text_whose_first_piece_goes_is_still_one_document(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.corpus.readers.text.PIECE", 3000)
    first, rest = gibberish(0, 900), gibberish(1, 900)
    for options in ({"exclude": [first]}, {"repeats": 100}):
        done = Prepared(
            tmp_path, [f"a {first}"[:: 1 if "repeats" in options else -1], f"{first} {rest}"], val=["x"], **options
        )
        assert done.kept["1"]["text"].strip() == done.side("train")[1].strip() == rest


def test_an_exclusion_with_nothing_to_look_for_is_refused(tmp_path):
    with pytest.raises(StokerError, match="nothing to look for"):
        Prepared(tmp_path, [gibberish(0)], exclude=["too short"])
