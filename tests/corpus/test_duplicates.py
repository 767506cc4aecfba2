import json
import lzma
import random
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from preparing import ALPHABETS, Prepared, gibberish, listing
from stoker.corpus import minhash
from stoker.corpus.notices import notice_words
from stoker.corpus.words import words


def jaccard(a, b):
    """Of runs of five units."""
    a, b = ({tuple(each[at : at + 5]) for at in range(len(each) - 4)} for each in (a, b))
    return len(a & b) / len(a | b)


def planted(units, alphabet, similarity, draw):
    """A copy with units replaced at random, as far as `similarity` allows."""
    copy = list(units)
    for at in draw.sample(range(len(units)), len(units)):
        trial = [*copy[:at], draw.choice(alphabet), *copy[at + 1 :]]
        if jaccard(units, trial) < similarity:
            return copy
        copy = trial
    raise AssertionError


@pytest.mark.parametrize("script", ALPHABETS)
def test_planted_copies_go_at_a_similarity_of_nine_tenths_and_stay_at_four_tenths(script, tmp_path):
    (alphabet, space), draw, pairs = ALPHABETS[script], random.Random(0), 150
    originals = [draw.choices(alphabet, k=200) for _ in range(2 * pairs)]
    copies = [planted(units, alphabet, 0.9 if at < pairs else 0.4, draw) for at, units in enumerate(originals)]
    done = Prepared(tmp_path, [space.join(units) for units in originals + copies])
    assert {name: line["twin"] for name, line in done.dropped.items()} == {
        str(2 * pairs + n): str(n) for n in range(pairs)
    }
    assert np.mean([line["similarity"] for line in done.dropped.values()]) == pytest.approx(0.92, abs=0.02)
    assert done.result.dropped == {"near duplicate": pairs}


@pytest.mark.parametrize("shared", [44, 60, 76, 90])
def test_the_share_of_pairs_that_meet_in_a_band_follows_the_formula(shared):
    draw, pairs, met = np.random.default_rng(shared), 1500, 0
    for _ in range(pairs):
        runs, own = draw.integers(2**64, size=120, dtype=np.uint64), (120 - shared) // 2
        both = np.stack([minhash.minima(runs[own:]), minhash.minima(runs[:-own])])
        keys = minhash.band_keys(both.astype(np.uint16))
        met += (keys[:, 0] == keys[:, 1]).any()
    similarity = shared / 120
    assert met / pairs == pytest.approx(1 - (1 - similarity**minhash.BAND_PLACES) ** minhash.BANDS, abs=0.04)


@given(st.text("aZ9é Ж\n.,'_日ก☃𠀀©", max_size=40))
def test_words_are_those_of_a_regular_expression(text):
    expected = list(re.finditer("[日ก☃𠀀©]|[aZ9éЖ]+", text))
    found, raw = words(text.encode()), text.encode()
    assert [raw[a:b].decode() for a, b in zip(found.starts, found.ends, strict=True)] == [m[0] for m in expected]
    assert (found.hashes == words(text.lower().encode()).hashes).all()
    assert len(set(found.hashes.tolist())) == len({m[0] for m in expected})


def test_copies_name_a_twin_that_stays(tmp_path):
    text, edited = gibberish(0), gibberish(0) + " and more"
    done = Prepared(tmp_path, [gibberish(1), text, text + "\r\n", edited, edited, text.upper() + "!"])
    assert {name: (line["reason"], line["twin"]) for name, line in done.dropped.items()} == {
        "2": ("exact duplicate", "1"),
        **dict.fromkeys("345", ("near duplicate", "1")),
    }
    assert done.dropped["3"]["text"] == edited
    assert done.card["clusters"] == {"count": 1, "largest": [["1", 5]]}


def test_short_documents_go_only_if_they_are_exact_copies(tmp_path):
    done = Prepared(
        tmp_path, ["x = a + b", "x = a - b", "!!!", "???", "Yes.", "yes", "Yes.", "12 3", "1 23", gibberish(0)]
    )
    assert list(done.dropped) == ["6"]


@pytest.mark.parametrize("clean", ["basic", "none"])
def test_drifting_drafts_are_not_all_dropped_and_stay_on_one_side_of_the_split(clean, tmp_path):
    books = [gibberish(seed, 400).split() for seed in range(40)]
    texts = [" ".join(book[20 * draft : 20 * draft + 200]) for book in books for draft in range(10)]
    done = Prepared(tmp_path, texts, clean=clean)
    for name, line in done.dropped.items():
        assert jaccard(texts[int(name)].split(), done.kept[line["twin"]]["text"].split()) > 0.55
    assert len(done.kept) == 400 if clean == "none" else 120 < len(done.kept) < 280
    sides = [{line["split"] for name, line in done.kept.items() if int(name) // 10 == book} for book in range(40)]
    assert sorted(set(map(tuple, sides))) == [("train",), ("val",)]


def test_large_texts_are_compared_whole_though_they_come_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.corpus.readers.text.PIECE", 3000)
    monkeypatch.setattr("stoker.corpus.filtering.PART_CHARACTERS", 5000)
    book = gibberish(0, 4000)
    (tmp_path / "in").mkdir()
    texts = {
        "a": book,
        "b": book[:3500] + gibberish(1, 4000),
        "c": gibberish(2, 200) + " " + book,
        "d": gibberish(3, 900),
    }
    for name, text in texts.items():
        (tmp_path / "in" / name).write_text(text)
    stoker.prepare(tmp_path / "in", tmp_path / "data")
    assert [(line["id"], line["twin"], line["text"]) for line in listing(tmp_path / "data", True)] == [
        ("c", "a", texts["c"])
    ]
    assert {line["id"]: line["text"] for line in listing(tmp_path / "data")} == {name: texts[name] for name in "abd"}


@pytest.mark.parametrize("name", ["udhr.jsonl.xz", "corpus/python_docs.jsonl.xz"])
def test_basic_cleaning_of_real_writing_changes_nothing_and_drops_only_duplicates(name, shared_data, tmp_path):
    records = [json.loads(line) for line in lzma.decompress((shared_data / name).read_bytes()).splitlines()]
    texts = {record["id"]: record["text"] for record in records}
    stoker.prepare(shared_data / name, tmp_path / "data", tokenizer="char", workers=1)
    kept, dropped = listing(tmp_path / "data"), listing(tmp_path / "data", dropped=True)
    assert {line["id"]: line["text"] for line in kept + dropped} == texts
    assert len(dropped) < 0.05 * len(texts)
    for line in dropped:
        pair = [re.findall(r"[\u0e00-\u109f\u3040-\u9fff]|\w+", texts[line[key]].lower()) for key in ("id", "twin")]
        assert line["reason"].endswith("duplicate") and jaccard(*pair) > 0.55


NOTICE = """Copyright 2021 The Boiler Room. Licensed under the Furnace License, Version 2 (the "License"). You may use,
copy and change this file only as the License allows, and you must keep this notice in each copy that you pass on to
anyone else, whether or not you charge for it.

The file comes as it is, with no warranty of any kind, stated or implied, and its authors are in no event liable for any
damages that may arise from its use, even if they were told that such a thing could happen. See the License."""


def commented(mark, text=NOTICE):
    return "".join(f"{mark} {line}\n" for line in text.splitlines())


FRAMES = {
    "hashes": "#!/usr/bin/env python\n" + commented("#") + "BODY\n",
    "block": "/*\n" + commented(" *") + " */\nBODY\n",
    "docstring": f'import os\n"""\n{NOTICE}\n"""\n\nBODY\n',
    "batch": commented("REM") + "BODY\n",
    "long": commented("//", "\n".join([NOTICE, gibberish(90, 2000), NOTICE])) + "\nBODY\n",
    "banner": commented("--", gibberish(91, 150)) + "BODY\n",
    "footer": f"BODY\n\n{NOTICE}\n",
    "book": f"{gibberish(92)}\n*** START OF THE PROJECT GUTENBERG EBOOK A ***\nBODY\n"
    f"*** END OF THE PROJECT GUTENBERG EBOOK A ***\n{gibberish(93, 2000)}",
}


def test_a_shared_notice_makes_no_duplicates_and_hides_none(tmp_path):
    texts, expected = [], {}
    for seed, frame in enumerate(FRAMES.values()):
        short, long = gibberish(100 + seed, 12), gibberish(200 + seed, 150)
        bodies = [short, gibberish(300 + seed, 12), f"f{seed} = a + b", f"f{seed} = a - b", long]
        originals = [frame.replace("BODY", body) for body in bodies]
        copies = {0: originals[0].replace("2021", "2022") + "\n", 4: frame.replace("BODY", long + " and more")}
        expected |= {str(len(texts) + 5 + at): str(len(texts) + first) for at, first in enumerate(copies)}
        texts += [*originals, *copies.values()]
    assert {name: line["twin"] for name, line in Prepared(tmp_path, texts).dropped.items()} == expected


def test_files_that_differ_only_in_their_opening_comments_stay(tmp_path):
    texts = [commented("//", gibberish(seed)) + "package boiler\n" for seed in range(2)]
    assert not Prepared(tmp_path, texts).dropped


def test_notices_alone_are_still_near_copies(tmp_path):
    texts = [NOTICE, NOTICE.replace("2021", "2022"), gibberish(0)]
    assert list(Prepared(tmp_path, texts).dropped) == ["1"]


def test_short_texts_that_differ_in_a_word_stay_on_one_side_of_the_split(tmp_path):
    texts = [f"{gibberish(story, 16)} {number}" for story in range(20) for number in range(3)]
    done = Prepared(tmp_path, [*texts, texts[0].upper()])
    assert list(done.dropped) == ["60"]
    sides = {frozenset(done.kept[str(3 * story + n)]["split"] for n in range(3)) for story in range(20)}
    assert sides == {frozenset(["train"]), frozenset(["val"])}


def test_an_opening_docstring_is_a_notice():
    text = (
        b'"""' + b"Anyone may use this file as they please, and nobody promises that it works. " * 3 + b'"""\nrun(fast)'
    )
    assert (~notice_words(text, words(text))).sum() == 2
