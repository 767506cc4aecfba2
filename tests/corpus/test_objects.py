import datetime
import json
import subprocess
import sys

import numpy as np
import pytest

import stoker
from stoker import StokerError
from stoker.corpus import as_paths, find_files, read_documents, shown

TEXTS = [
    f"Story {number} is about {'a cat' if number % 2 else 'ein Bär'}.\nIt ends at {number**3}." for number in range(60)
]
RECORDS = [{"text": text} for text in TEXTS]


def read(sources):
    return ["".join(blocks) for blocks in read_documents(find_files(as_paths(sources)))]


def records(source):
    (file,) = find_files(as_paths(source))
    return [json.loads(line) for line in file.path.read_text().splitlines()]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("A note.")
    (tmp_path / "books").mkdir()
    (tmp_path / "books" / "a.txt").write_text("A book.")


def test_lists():
    for source in (TEXTS, RECORDS, tuple(TEXTS), iter(TEXTS), iter(RECORDS), np.array(TEXTS), [TEXTS], [*TEXTS, None]):
        assert read(source) == TEXTS
    assert read(["notes.txt", TEXTS[:2], "books", RECORDS[2:]]) == ["A note.", *TEXTS[:2], "A book.", *TEXTS[2:]]
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    assert records([chat, chat]) == [{"messages": chat}] * 2


@pytest.mark.parametrize(
    "texts",
    [
        ["One sentence."],
        ["the cat sat on the mat", "a dog ran in the park"],
        ["人人生而自由，在尊严和权利上一律平等"],
        ["See notes.txt for more.", "Either/or, said https://example.org/a once.", "x" * 5000, "nul \0 here."],
        [f"name{number}" for number in range(200)] + [".", "*", "and/or", "example.com"],
    ],
)
def test_strings_that_are_texts(texts):
    assert read(texts) == texts


@pytest.mark.parametrize(
    "sources",
    [
        ["notse.txt"],
        ["boks"],
        ["books", "my other notes"],
        ["data/My Old Books 1", "data/My Old Books 2", "data/My Old Books 3", "data/My Old Books 4"],
        ["The Lord of the Rings"],
        ["My Documents/the long list of things.txt", "web@0.3"],
        ["code", "web", "wiki", "news", "papers", "forums"],
        [f"part-{number}.jsonl" for number in range(500)],
        [["notes.txt", "notse.txt"]],
        [TEXTS, "notse.txt"],
    ],
)
def test_a_mistyped_path_is_an_error(sources):
    with pytest.raises(StokerError, match="does not exist"):
        read(sources)


@pytest.mark.parametrize("path", ["notes.txt", "notse.txt", "books"])
def test_a_path_among_texts_is_refused(path):
    with pytest.raises(StokerError, match=f"both texts and what seems a path, '{path}'"):
        read([path, *TEXTS])


def test_values():
    row = {"text": "a\ud800", "n": np.int64(3), "v": np.ones(1), "day": datetime.date(2020, 1, 2), "gap": float("nan")}
    assert records([row]) == [{"text": "a\ud800", "n": 3, "v": [1.0], "day": "2020-01-02", "gap": None}]
    with pytest.raises(StokerError, match="field 'image' of record 2"):
        read([{"text": "a"}, {"text": "b", "image": object()}])
    with pytest.raises(StokerError, match="not dict"):
        read({"text": TEXTS})


def test_data_sets_and_frames():
    datasets, pandas = pytest.importorskip("datasets"), pytest.importorskip("pandas")
    data = datasets.Dataset.from_list(RECORDS)
    frame = pandas.DataFrame([*RECORDS, {"text": None}])
    for source in (
        data,
        [data],
        data.to_iterable_dataset(),
        data.with_format("numpy"),
        data.with_format("pandas"),
        data["text"],
        frame,
        frame.text,
    ):
        assert read(source) == TEXTS
    assert read(data.select([3, 1])) == [TEXTS[3], TEXTS[1]]
    assert read(data.with_transform(lambda rows: {"text": [text[:5] for text in rows["text"]]})) == ["Story"] * 60
    for splits in (datasets.DatasetDict(train=data, test=data), [datasets.DatasetDict(train=data, test=data)]):
        with pytest.raises(StokerError, match=r"splits \(train, test\)"):
            read(splits)
    with pytest.raises(StokerError, match="no rows"):
        read(data.select([]))


def test_another_process_gives_the_same_name_and_leaves_nothing():
    program = (
        "import sys; from stoker.corpus import *; (file,) = find_files(as_paths(['One sentence.']));"
        "print(shown(file.path), file.path, 'datasets' in sys.modules)"
    )
    name, path, imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert (name, imported) == (shown(as_paths(["One sentence."])[0]), "False")
    with pytest.raises(StokerError, match="does not exist"):
        read(path)


def test_the_same_call_finds_its_prepared_data():
    options = {"val": ["Something else entirely."], "tokenizer": "char", "clean": "none"}
    first = stoker.prepare(TEXTS, "data", **options)
    assert first.documents_kept == 61
    assert stoker.prepare(iter(TEXTS), "data", **options) == first
    with pytest.raises(StokerError, match="other text"):
        stoker.prepare(TEXTS[1:], "data", **options)


@pytest.mark.parametrize("rows", [[("Why?", "Heat."), ("How?", "Coal.")], [["A fine film", 1]] * 3])
def test_rows_with_no_names_are_not_taken_for_texts(rows):
    with pytest.raises(StokerError, match="fields have no names"):
        find_files(as_paths(rows))
