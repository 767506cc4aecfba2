"""A run that is killed just before any change on disk, and started again, ends as an unbroken one does."""

import shutil
import signal
from itertools import count

import pytest

import stoker
from forking import call_forked
from support import EXHAUSTIVE, outcome, prose
from training.killing import train_and_copy, train_until_killed

SETTINGS = {
    "model.layers": 1,
    "model.width": 32,
    "model.dropout": 0.1,
    "model.context": 16,
    "train.batch_size": 8,
    "train.device": "cpu",
    "schedule.warmup": 0.3,
    "checkpoint.every_steps": 3,
    "eval.every_steps": 4,
    "eval.samples": 0,
    "report.vitals_every": 4,
    "data.val_max_bytes": 200,
}
OPTIONS = {"preset": "tiny", "steps": 8, "tokenizer": "char", "settings": SETTINGS}
BEST = "best/model.safetensors"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("kills") / "short.txt"
    path.write_text(prose(0, 50)[:900], encoding="utf-8")  # so that an epoch turns over
    return path


@pytest.fixture(scope="module")
def expected(source):
    stoker.train(source, source.parent / "unbroken", **OPTIONS)
    return outcome(source.parent / "unbroken", BEST)


def test_every_state_that_a_kill_can_leave(source, expected, tmp_path):
    (home := tmp_path / "home").mkdir()
    assert call_forked(train_and_copy, source, home / "run", OPTIONS, tmp_path / "copies") == 0
    copies = sorted((tmp_path / "copies").iterdir())
    assert len(copies) > 50
    for copy in copies[:: 1 if EXHAUSTIVE else 3]:
        shutil.rmtree(home)
        shutil.copytree(copy, home, symlinks=True)
        stoker.train(source, home / "run", **OPTIONS)
        assert outcome(home / "run", BEST) == expected, copy


def test_real_kills(source, expected, tmp_path):
    for moment in count(0, 1) if EXHAUSTIVE else count(7, 40):
        run = tmp_path / str(moment)
        if (status := call_forked(train_until_killed, source, run, OPTIONS, moment)) == 0:
            break
        assert status == -signal.SIGKILL
        stoker.train(source, run, **OPTIONS)
        assert outcome(run, BEST) == expected, moment
    assert moment > 50
