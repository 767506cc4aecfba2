"""A finished run, given a larger budget, ends as one that had it from the start."""

import os
import shutil

import pytest
import torch

import stoker
from stoker import StokerError
from stoker.checkpoint.run_folder import RunFolder
from stoker.interop import open_model
from stoker.report import write_report
from support import events, outcome, snapshot

SETTINGS = {
    "model.dropout": 0.1,
    "model.context": 16,
    "train.batch_size": 4,
    "train.device": "cpu",
    "schedule.warmup": 0.25,
    "schedule.cooldown": 0.5,
    "report.vitals_every": 100,
    "eval.samples": 0,
    "data.val_max_bytes": 200,
}


def options(changes=None, **budget):
    return {"preset": "tiny", "tokenizer": "char", "settings": SETTINGS | (changes or {}), **budget}


def extensions(run):
    return [(event["step"], event["steps"]) for event in events(run, "extend")]


@pytest.fixture(scope="module")
def finished(story, tmp_path_factory):
    stoker.train(story, run := tmp_path_factory.mktemp("finished"), **options(steps=8))
    return run


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run", symlinks=True)


def test_two_extensions_give_the_planned_run_and_lose_nothing(story, finished, run, tmp_path, capsys):
    stoker.train(story, run, **options(steps=12))
    assert f"The finished model stays in {run / 'finished-0000008'}." in capsys.readouterr().err
    between, result = outcome(run), stoker.train(story, run, **options(tokens=20 * 64))
    stoker.train(story, tmp_path / "planned", **options({"schedule.warmup": 0.1}, steps=20))
    assert outcome(run) == outcome(tmp_path / "planned")
    assert extensions(run) == [(4, 12), (6, 20)]
    assert [outcome(run / name) for name in ("finished-0000008", "finished-0000012")] == [outcome(finished), between]
    assert stoker.evaluate(run / "finished-0000008", story) == stoker.evaluate(finished, story)
    assert write_report([run / "finished-0000008", run]).exists()
    before = snapshot(run)
    assert stoker.train(story, run, **options(tokens=20 * 64)) == result
    assert snapshot(run) == before


@pytest.mark.parametrize(("warmup", "cooldown", "back_to"), [(0, 1, 0), (0.5, 1, 2), (0, 0, 4)])
def test_a_schedule_may_lack_any_of_its_parts(warmup, cooldown, back_to, story, tmp_path):
    schedule = {"schedule.warmup": warmup, "schedule.cooldown": cooldown}
    for steps in (4, 8):
        stoker.train(story, tmp_path / "run", **options(schedule, steps=steps))
    stoker.train(story, tmp_path / "planned", **options(schedule | {"schedule.warmup": warmup / 2}, steps=8))
    assert outcome(tmp_path / "run") == outcome(tmp_path / "planned")
    assert extensions(tmp_path / "run") == [(back_to, 8)]


def test_the_recipes_model_stays_and_time_becomes_steps(story, tmp_path):
    settings = {"train.device": "cpu", "eval.samples": 0, "train.max_epochs": 0.2, "train.batch_size": 16}
    first = stoker.train(story, tmp_path, steps=2, tokenizer="char", settings=settings)
    longer = stoker.train(story, tmp_path, time="10h", tokenizer="char", settings=settings)
    assert (longer.parameters, longer.steps) == (first.parameters, 7)
    with pytest.raises(StokerError, match=r"is no larger\. It ends at train\.max_epochs=0\.2"):
        stoker.train(story, tmp_path, time="20h", tokenizer="char", settings=settings)


def test_what_is_no_extension_is_refused(story, run, monkeypatch):
    def refused(message, changes=None, **budget):
        before = snapshot(run)
        with pytest.raises(StokerError, match=message):
            stoker.train(story, run, **options(changes, **budget))
        assert snapshot(run) == before

    refused("has finished 8 steps with --steps 8, and --steps 7 is no larger", steps=7)
    refused("--tokens 513 is no larger", tokens=513)
    refused("holds a run with optimizer.lr", {"optimizer.lr": 1e-4}, steps=12)
    refused("train.steps = 8, and this command has 200")  # the preset's
    with monkeypatch.context() as patch:
        patch.setattr("stoker.training.checkpointer.checkpoint_bytes", lambda _: 10**18)
        refused("The checkpoints need", steps=12)
    for path in RunFolder(run).folders()[:-1]:
        path.rename(run / path.name)
    refused("step-0000004, the checkpoint before the cool-down, and that is gone", steps=12)
    (run / "step-0000004").rename(run / "checkpoints/step-0000004")
    shutil.rmtree(run / "checkpoints/step-0000008")
    refused("is at step 4 of 8, and only a finished run takes another budget.*Finish it with --steps 8", steps=12)


def test_a_kill_at_any_point_of_an_extension(story, finished, run, tmp_path, monkeypatch):
    """A copy of the folder from just before a change is what a kill there would leave."""
    longer, copies = options(steps=9), []

    def after_a_copy(change):
        def changed(*arguments, **more):
            if RunFolder(run).last_event("start")["steps"] == 8:
                copies.append(shutil.copytree(run, tmp_path / str(len(copies)), symlinks=True))
            return change(*arguments, **more)

        return changed

    with monkeypatch.context() as patch:
        for owner, name in ((os, "rename"), (os, "replace"), (RunFolder, "event")):
            patch.setattr(owner, name, after_a_copy(getattr(owner, name)))
        stoker.train(story, run, **longer)
    assert len(copies) > 8
    weights = open_model(finished).weights
    for copy in copies:
        opened = open_model(copy).weights
        assert all(torch.equal(opened[name], weights[name]) for name in weights), copy
        stoker.train(story, copy, **longer)
        assert outcome(copy) == outcome(run), copy
        assert (outcome(copy / "finished-0000008"), extensions(copy)) == (outcome(finished), [(4, 9)]), copy
