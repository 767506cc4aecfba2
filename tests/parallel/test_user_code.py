"""Plug-ins, registered parts and callback objects, with ranks that `devices` starts."""

import json
import os
import sys
import threading

import pytest

import stoker
from forking import forked_ranks, run_forked
from stoker.registry import CALLBACKS, OPTIMIZERS
from support import events, prose, read_jsonl

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")

SETTINGS = {"train.device": "cpu", "model.context": 16, "train.batch_size": 4, "checkpoint.every_steps": 3}
SETTINGS |= {"eval.samples": 0, "report.tensorboard": False}

# Each of the three registers a callback that notes the ranks on which it ran.
PART = """
import os, pathlib, stoker

@stoker.register("callback", "{name}")
class Marker:
    def on_sync(self, trainer):
        pathlib.Path("ran {name} " + os.environ["RANK"]).touch()
"""
SCRIPT = """
import json, signal, sys
sys.path.insert(0, "library")
import imported
from stoker.registry import load_plugins

load_plugins(["plugin.py"])
fatal_step = 5

@stoker.register("callback", "fatal")
class Fatal:
    def on_step_end(self, record):
        if record.step == fatal_step and not pathlib.Path("killed").exists():
            pathlib.Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

class Recorder(list):
    def on_step_end(self, record):
        self.append([record.step, record.loss])

records, settings = Recorder(), json.loads(sys.argv[2])
stoker.train(sys.argv[1], "run", preset="tiny", steps=8, devices=2, settings=settings, callbacks=[records])
print(json.dumps(records))
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("user code")
    (folder / "text.txt").write_text(prose(0, 200), encoding="utf-8")
    return stoker.prepare(folder / "text.txt", folder / "data", tokenizer="char", workers=1, clean="none").path


def train(data, out, **options):
    return stoker.train(data, out, preset="tiny", steps=4, devices=2, settings=SETTINGS, **options)


def test_a_script_without_a_guard_brings_its_parts_and_hears_each_step_once(data, tmp_path):
    (tmp_path / "library").mkdir()
    (tmp_path / "library" / "imported.py").write_text(PART.format(name="imported"))
    (tmp_path / "plugin.py").write_text(PART.format(name="plugin"))
    (tmp_path / "script.py").write_text(PART.format(name="script") + SCRIPT)
    settings = json.dumps(SETTINGS)
    done = run_forked([sys.executable, "script.py", data, settings], cwd=tmp_path)
    assert done.returncode == 0, done.stderr

    ran = {path.name for path in tmp_path.glob("ran *")}
    assert ran == {f"ran {name} {rank}" for name in ("imported", "plugin", "script") for rank in range(2)}
    assert len(events(tmp_path / "run", "start")) == 2 and done.stderr.count("rank 0 on") == 1
    logged = read_jsonl(tmp_path / "run" / "metrics.jsonl")
    assert json.loads(done.stdout) == [[line["step"], pytest.approx(line["loss"])] for line in logged]
    assert [line["step"] for line in logged] == list(range(1, 9))


def test_a_part_from_a_module_that_cannot_be_imported_travels_with_its_code(data, tmp_path, monkeypatch):
    monkeypatch.setitem(CALLBACKS._parts, "marker", Marker)
    monkeypatch.setitem(OPTIMIZERS._parts, "unused", type("Unused", (), {"lock": threading.Lock()}))
    with forked_ranks():
        train(data, tmp_path / "run")
    assert len(events(tmp_path / "run", "marked")) == 1


class Marker:
    def __init__(self, run):
        run.logger.event("marked")

    def on_step_end(self, record):
        pass


def test_what_cannot_reach_the_ranks_is_refused_before_anything_is_written(data, tmp_path, monkeypatch):
    class Inspector:
        def on_sync(self, trainer):
            pass

    class Locked(Inspector):
        lock = threading.Lock()

    with pytest.raises(stoker.StokerError, match=r'Inspector has on_sync.*stoker\.register\("callback"'):
        train(data, tmp_path / "run", callbacks=[Inspector()])
    with pytest.raises(stoker.StokerError, match=r"reinforce\.reward cannot be sent to the ranks.*lock"):
        train(data, tmp_path / "run", reward=lambda prompt, completion: Locked.lock.locked())
    monkeypatch.setitem(CALLBACKS._parts, "locked", Locked)
    with pytest.raises(stoker.StokerError, match=r"callback 'locked' cannot be sent.*module that can be imported"):
        train(data, tmp_path / "run")
    assert not (tmp_path / "run").exists()
