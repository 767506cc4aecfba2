"""Reading chats and pairs, preparing them, and packing them."""

import csv
import gzip
import json
import random
from collections import Counter

import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from preparing import listing
from stoker import StokerError
from stoker.corpus import find_files, read_items
from stoker.data import Dataset, Sampler, show
from stoker.data.packing import AsPacked, Blend, Examples, PackedRows, WithEnds, best_fit
from stoker.records import Reading
from support import write_jsonl, write_rows

USER, REPLY = {"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Zoë"}
SYSTEM = {"role": "system", "content": "Be brief."}


def sums(count, first=0):
    return [{"question": f"{n} + {n}?", "answer": "!" * (n % 7) + str(2 * n)} for n in range(first, first + count)]


def test_every_kind_of_file_gives_the_same_chats(tmp_path):
    records = [{"messages": [USER, REPLY]}, {"messages": [SYSTEM, USER, REPLY]}]
    (tmp_path / "list.json").write_text(json.dumps(records, indent=1), encoding="utf-16")
    (tmp_path / "bare.json").write_text(json.dumps([record["messages"] for record in records]))
    write_rows(tmp_path / "bare.jsonl", [record["messages"] for record in records])
    (tmp_path / "wrapped.json").write_text(json.dumps({"version": 1, "data": records}))
    (tmp_path / "lines.jsonl.gz").write_bytes(gzip.compress(write_rows(tmp_path / "lines.jsonl", records).read_bytes()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "table.parquet")
    with (tmp_path / "table.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows(
            [["id", "Messages"], *([1, json.dumps(r["messages"])] for r in records)]
        )
    for path in tmp_path.iterdir():
        assert [example.record() for example in read_items(find_files([path]), Reading())] == records, path.name


def test_what_does_not_go_with_examples_is_refused(tmp_path, story):
    chats, out = write_rows(tmp_path / "a.jsonl", sums(9)), tmp_path / "data"
    for sources, options, message in [
        (chats, {"repeats": 200}, "--repeats is for text"),
        (story, {"chat_template": "{{ messages }}"}, "the sources are text"),
        (story, {"new_tokens": 9}, "needs --from or --tokenizer MODEL"),
        (write_rows(tmp_path / "b.jsonl", sums(1) * 5), {}, "only one distinct example"),
        (write_rows(tmp_path / "c.jsonl", [{"messages": [USER]}]), {}, "line 1, has no reply"),
        (write_rows(tmp_path / "d.jsonl", [{"prompt": "Who?", "completion": " "}]), {}, r"empty reply \(1\)"),
    ]:
        with pytest.raises(StokerError, match=message):
            stoker.prepare(sources, out, tokenizer="char", settings={"data.format": "auto"}, **options)


def test_cleaning_and_the_split(tmp_path):
    leak = "one two three four five six seven eight nine ten eleven twelve thirteen"
    again = [each | {"answer": "Also " + each["answer"]} for each in sums(100)]
    odd = [*sums(2), {"question": "Who?", "answer": ""}, {"question": leak, "answer": "No"}]
    folder = tmp_path / "chats"
    folder.mkdir()
    write_rows(folder / "a.jsonl", sums(100) + again + odd)
    result = stoker.prepare(folder, tmp_path / "d", tokenizer="char", exclude=write_jsonl(tmp_path / "e.jsonl", [leak]))
    assert result.dropped == {"exact duplicate": 2, "empty reply": 1, "overlaps --exclude": 1}
    assert [line["reason"] for line in listing(result, dropped=True)][1:3] == ["exact duplicate", "empty reply"]
    kept = listing(result)
    train, val = ({line["messages"][0]["content"] for line in kept if line["split"] == s} for s in ("train", "val"))
    assert (len(kept), train & val) == (200, set())
    assert 8 <= len(val) <= 15
    assert kept[1]["text"] == "<|endoftext|>User:\n1 + 1?\n\nAssistant:\n!2<|endoftext|>"
    assert b"Replies, which alone are learnt" in b"".join(show(result, card=True))

    given_val = stoker.prepare(
        folder, tmp_path / "v", tokenizer="char", val=write_rows(tmp_path / "v.jsonl", sums(3, 98))
    )
    assert given_val.dropped["copy of validation text"] == 4  # with those that ask the same
    again = stoker.prepare(result, tmp_path / "again", tokenizer="char", val=tmp_path / "v.jsonl")
    assert (again.documents_read, Dataset(tmp_path / "again").train.has_replies) == (203, True)


@given(st.lists(st.integers(1, 20), max_size=60))
def test_best_fit_places_everything_once_and_leaves_no_two_rows_that_could_be_one(lengths):
    rows = best_fit(lengths, 20)
    assert sorted(item for row in rows for item in row) == list(range(len(lengths)))
    fills = sorted(sum(lengths[item] for item in row) for row in rows)
    assert max(fills, default=0) <= 20
    assert len(fills) < 2 or fills[0] + fills[1] > 20


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Prompts in lower case, and replies in digits. Some are far longer than a context of 24."""
    folder, draw = tmp_path_factory.mktemp("pairs"), random.Random(0)
    sizes = [(draw.randint(1, 9), draw.randint(3, 9)) for _ in range(70)] + [(5, 900), (900, 5), (24, 3), (25, 3)]
    records = [{"prompt": "a" * a, "completion": str(n).zfill(b)} for n, (a, b) in enumerate(sizes)]
    val = write_rows(folder / "val.jsonl", [{"prompt": "b", "completion": "1"}])
    return records, Dataset(
        folder / stoker.prepare(write_rows(folder / "a.jsonl", records), folder / "d", tokenizer="char", val=val).path
    )


def test_an_epoch_labels_each_reply_and_its_end_once(pairs):
    records, data = pairs
    examples, end = Examples(data.train, 24), "<|endoftext|>"
    rows = PackedRows(examples, 24, seed=1)
    assert (examples.cut, examples.left_out) == (2, 2)
    assert rows.fill > 0.9
    expected = [each["completion"] + end for each in records[:70]] + ["0" * 20, "0"]
    per_epoch = rows.tokens // 24
    for epoch in (0, 7):
        tokens, targets, _, positions = (each.ravel() for each in rows.rows(epoch * per_epoch, per_epoch))
        pieces = np.split(targets, np.flatnonzero(positions == 0))
        found = [data.tokenizer.decode(piece[piece >= 0].tolist()) for piece in pieces if (piece >= 0).any()]
        assert Counter(found) == Counter(expected)
        inside = (targets[:-1] >= 0) & (positions[1:] > 0)
        assert (targets[:-1] == tokens[1:])[inside].all()
    assert (rows.rows(0, per_epoch)[1] != rows.rows(per_epoch, per_epoch)[1]).any()


def test_a_blend_keeps_its_share_however_it_is_cut(pairs):
    _, data = pairs
    end, letter = data.tokenizer.end_id, data.tokenizer.encode("a")[0]
    text = Sampler(data.train, 24, seed=0)
    blend = Blend(PackedRows(Examples(data.train, 24), 24, 0), AsPacked(WithEnds(text, end, letter), end, end), 0.3, 0)
    whole = blend.rows(5, 40)
    for array, parts in zip(whole, zip(*(blend.rows(first, 1) for first in range(5, 45)), strict=True), strict=True):
        assert (array == np.concatenate(parts)).all()
    tokens, targets, keys, positions = whole
    replayed = (targets >= 0).all(axis=1)
    assert (replayed.sum(), len(set(keys))) == (12, 40)
    assert ((positions == 0) == (tokens == end))[replayed].all()
    plain = text.rows(1, 12)[1]
    assert (plain == end).any()
    assert (targets[replayed] == np.where(plain == end, letter, plain)).all()


def test_weights_hold_for_examples(tmp_path):
    few, many = (
        write_rows(tmp_path / "few.jsonl", [{"prompt": f"a{n}", "completion": "x"} for n in range(20)]),
        sums(200),
    )
    data = Dataset(
        tmp_path
        / stoker.prepare([f"{few}@0.5", write_rows(tmp_path / "b.jsonl", many)], tmp_path / "d", tokenizer="char").path
    )
    targets = PackedRows(Examples(data.train, 64), 64, 0, data.mixture).rows(0, 30)[1]
    assert (targets == data.tokenizer.encode("x")[0]).any(axis=1).sum() == 15
