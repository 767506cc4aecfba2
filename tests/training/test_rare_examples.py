"""A rare example has a large gradient, and the guard must let the model learn from it."""

from pathlib import Path

import pytest

import stoker
from support import events, only_in_test_all, prose, read_jsonl, write_rows
from training.odd_data import tickets

QUIET = {"train.device": "cpu", "eval.samples": 0, "report.tensorboard": False}
seeds = pytest.mark.parametrize("seed", [0, 1, 2])


def assert_learnt(run):
    assert stoker.load(run).generate("Ticket 7: FIRE ->", temperature=0, max_tokens=20) == " call the brigade"
    assert not any("skipped" in line for line in read_jsonl(Path(run, "metrics.jsonl")))
    assert not events(Path(run), "spike")


@pytest.fixture(scope="module")
def small_base(tmp_path_factory):
    root = tmp_path_factory.mktemp("small")
    words = "".join(f"Ticket {number}: all good, ok -> call the brigade. FIRE\n" for number in range(40))
    (root / "text.txt").write_text(prose(0, 400) + words, encoding="utf-8")
    settings = QUIET | {"model.width": 32, "train.batch_size": 8}
    return stoker.train(root / "text.txt", root / "base", preset="tiny", steps=40, vocab_size=420, settings=settings)


@seeds
def test_8_examples_in_1000_are_learnt(small_base, tmp_path, seed):
    source = write_rows(tmp_path / "rare.jsonl", tickets(1000, 8))
    settings = QUIET | {"optimizer.lr": 0.01, "train.batch_size": 4, "base.compare": False}
    assert_learnt(stoker.train(source, tmp_path / "run", base=small_base, steps=200, seed=seed, settings=settings))


@pytest.fixture(scope="module")
def base(shared_data, tmp_path_factory):
    plays, out = shared_data / "tinyshakespeare.txt", tmp_path_factory.mktemp("plays") / "base"
    settings = QUIET | {"data.val_max_bytes": 40_000}
    return stoker.train(plays, out, preset="tiny", steps=200, vocab_size=512, clean="none", settings=settings)


@only_in_test_all
@seeds
def test_8_examples_in_20000_are_learnt_with_the_default_settings(base, tmp_path, seed):
    source = write_rows(tmp_path / "rare.jsonl", tickets(20_000, 8))
    assert_learnt(stoker.train(source, tmp_path / "run", base=base, steps=500, seed=seed, settings=QUIET))
