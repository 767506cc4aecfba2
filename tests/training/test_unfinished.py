"""A run that has not finished says so, wherever it is opened."""

import shutil
import threading

import pytest
import torch

import stoker
from stoker import StokerError
from stoker.checkpoint import run_folder as run_module
from stoker.checkpoint.run_folder import RunFolder, RunStatus
from stoker.interop import open_model
from stoker.report import write_report
from stoker.scoring.evaluation import compare
from stoker.training.callbacks.checkpoint import Checkpoints
from support import snapshot

SETTINGS = {
    "model.context": 16,
    "train.batch_size": 4,
    "train.device": "cpu",
    "schedule.cooldown": 0.5,
    "eval.samples": 0,
    "eval.every_steps": 2,
    "data.val_max_bytes": 200,
    "report.tensorboard": False,
}


def train(story, run, steps, **changes):
    return stoker.train(story, run, preset="tiny", tokenizer="char", steps=steps, settings=SETTINGS | changes)


def copies_after_each_save(monkeypatch, run, folder):
    """By step. A copy has no lock, so it is what a kill would leave."""
    copies, paused = {}, Checkpoints.on_sync

    def copy_after(self, trainer):
        paused(self, trainer)
        self._saver.wait()
        step = trainer.state.step
        copies[step] = shutil.copytree(run, folder / f"killed-{step}", symlinks=True)

    monkeypatch.setattr(Checkpoints, "on_sync", copy_after)
    return copies


@pytest.fixture(scope="module")
def runs(story, tmp_path_factory):
    """A finished run, and copies of it as it went."""
    folder = tmp_path_factory.mktemp("unfinished")
    with pytest.MonkeyPatch.context() as patch:
        copies = copies_after_each_save(patch, folder / "run", folder)
        train(story, folder / "run", 8)
    return folder / "run", copies


@pytest.fixture
def killed(runs, tmp_path):
    return RunFolder(shutil.copytree(runs[1][4], tmp_path / "killed", symlinks=True))


def test_the_status_tells_how_a_run_ended(runs, killed):
    assert RunFolder(runs[0]).status() == RunFolder(runs[1][8]).status() == RunStatus("finished", 8, 8)
    before = snapshot(killed.path)
    assert killed.status() == RunStatus("killed", 4, 8)
    assert snapshot(killed.path) == before
    with killed.claim():
        assert killed.status() == RunStatus("training", 4, 8)
    killed.event("stop", step=4, reason="SIGTERM")
    assert killed.status() == RunStatus("stopped", 4, 8, "SIGTERM")
    killed.event("failure", step=4, message="The disk is full.")
    assert killed.status() == RunStatus("failed", 4, 8, "The disk is full.")
    killed.event("start", step=4, steps=8)
    (killed.path / ".stoker-lock").unlink()
    assert killed.status().state == "killed"
    assert not (killed.path / ".stoker-lock").exists()


def test_a_reader_of_the_status_does_not_turn_a_job_away(killed, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    monkeypatch.setattr(run_module, "_LOCK_WAIT", 60)
    with (killed.path / ".stoker-lock").open("ab") as probe:
        fcntl.flock(probe, fcntl.LOCK_SH)
        assert killed.status().state == "killed"  # nor does one reader take another for a job
        threading.Timer(0.1, probe.close).start()
        with killed.claim():
            assert killed.status().state == "training"


def test_whatever_opens_an_unfinished_run_says_so_once(story, runs, killed, tmp_path, capsys):
    (text := tmp_path / "a.txt").write_text(story.read_text()[:3000])
    quick = {"train.device": "cpu", "eval.samples": 0, "base.compare": False, "report.tensorboard": False}
    commands = [
        lambda model: stoker.load(model),
        lambda model: stoker.load(model / "latest"),
        lambda model: stoker.evaluate(model, text),
        lambda model: compare([runs[0], model], text),
        lambda model: stoker.export(model, tmp_path / f"export-{model.name}"),
        lambda model: stoker.train(text, tmp_path / f"from-{model.name}", base=model, steps=1, settings=quick),
    ]
    for command in commands:
        command(killed.path)
        said = capsys.readouterr().err
        assert said.count(f"The run {killed.path} is unfinished: it was killed at step 4 of 8.") == 1
        assert "Continue it with the same `train` command." in said
    stoker.load(runs[0])
    assert "unfinished" not in capsys.readouterr().err
    with killed.claim():
        open_model(killed.path)
    assert "it is still training at step 4 of 8" in capsys.readouterr().err
    killed.discard_after(0)
    with pytest.raises(StokerError, match="has no checkpoint yet: it was killed at step 4 of 8"):
        open_model(killed.path)


def test_an_interrupted_extension_opens_the_better_model(story, runs, tmp_path, monkeypatch):
    run = shutil.copytree(runs[0], tmp_path / "run", symlinks=True)
    copies = copies_after_each_save(monkeypatch, run, tmp_path)
    train(story, run, 16)
    homes = set()
    for step, copy in copies.items():
        states = RunFolder(copy).checkpoints() | RunFolder(runs[0]).checkpoints()
        best = min((path for path in states if states[path]["val"]), key=lambda path: states[path]["val"]["loss"])
        opened, expected = open_model(copy).weights, open_model(best).weights
        assert all(torch.equal(opened[name], expected[name]) for name in expected), step
        homes.add(best.is_relative_to(copy))
    assert homes == {True, False}
    assert "had finished stays in finished-0000008" in write_report([copies[10]]).read_text()
    assert "had finished stays" not in write_report([run]).read_text()
