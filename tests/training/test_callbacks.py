"""Users' callbacks: as objects, and as registered classes."""

import math
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import stoker
from forking import run_forked
from stoker.checkpoint.run_folder import RunFolder
from stoker.errors import StokerError
from stoker.registry import CALLBACKS
from stoker.training.callback import check_callbacks
from support import command, events, exhaustive, prose, read_jsonl
from training.odd_data import corrupted

EXAMPLE = Path(__file__).parents[2] / "examples" / "callback.py"
SETTINGS = {
    "model.layers": 1,
    "model.width": 32,
    "model.context": 16,
    "train.batch_size": 8,
    "train.device": "cpu",
    "eval.samples": 0,
    "eval.every_steps": 100,
    "report.tensorboard": False,
    "report.vitals_every": 100,
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("callbacks")
    (root / "story.txt").write_text(prose(0, 1200), encoding="utf-8")
    stoker.prepare(root / "story.txt", root / "data", tokenizer="char", settings={"data.val_max_bytes": 500})
    return root / "data"


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(CALLBACKS, "_parts", dict(CALLBACKS))


def train(data, out, *callbacks, steps=12, **changes):
    return stoker.train(data, out, preset="tiny", steps=steps, settings=SETTINGS | changes, callbacks=list(callbacks))


@pytest.fixture(scope="module")
def unbroken(data):
    train(data, data.parent / "unbroken")
    return read_jsonl(data.parent / "unbroken" / "metrics.jsonl")


class Recorder(list):
    on_step_end = list.append


def test_an_object_and_a_registered_class_see_each_step_once(data, unbroken, tmp_path):
    given, seen = Recorder(), []

    @stoker.register("callback", "mine")
    class Mine:
        def __init__(self, run):
            seen.append(run.steps)

        def on_step_end(self, record):
            seen.append(record.step)

    train(data, tmp_path, given)
    fields = ("step", "loss", "lr", "grad_norm", "tokens")
    assert [{field: getattr(record, field) for field in fields} for record in given] == unbroken
    assert seen == [12, *range(1, 13)]


def test_steps_are_reported_again_after_a_rollback(data, tmp_path):
    records = Recorder()
    with corrupted("random", 45 * 8, 60 * 8, vocabulary=30):
        train(data, tmp_path, records, steps=70, **{"checkpoint.every_steps": 12})
    (rollback,) = events(tmp_path, "rollback")
    steps = [record.step for record in records]
    again = list(range(rollback["to_step"] + 1, 71))
    assert steps == [*range(1, len(steps) - len(again) + 1), *again] and len(steps) > 70
    latest = {record.step: record.loss for record in records}
    assert list(latest.values()) == [line["loss"] for line in read_jsonl(tmp_path / "metrics.jsonl")]


class StopsAtARecord:
    def on_train_start(self, trainer):
        self.trainer = trainer

    def on_step_end(self, record):
        if record.step == 5:
            self.trainer.request_stop()


class StopsAtASync:
    def should_sync(self, step):
        return step == 5

    def on_sync(self, trainer):
        if trainer.state.step == 5:
            assert not trainer.model.training
            self.weights = {name: weight.clone() for name, weight in trainer.model.whole().state_dict().items()}
            trainer.request_stop()


@pytest.mark.parametrize("kind", [StopsAtARecord, StopsAtASync])
def test_a_callback_stops_the_run_and_the_same_command_continues_it(data, unbroken, tmp_path, kind):
    callback = kind()
    result = train(data, tmp_path, callback)
    assert result.steps == 5
    assert RunFolder(tmp_path).status().describe() == "was stopped at step 5 of 12"
    if kind is StopsAtASync:
        saved = load_file(tmp_path / "latest" / "model.safetensors")
        assert saved and all(torch.equal(weight, callback.weights[name]) for name, weight in saved.items())
    else:
        assert math.isfinite(result.val_loss) and result.best_step == 5
    train(data, tmp_path)
    assert read_jsonl(tmp_path / "metrics.jsonl") == unbroken


class Counts:
    """The steps that the weights have had."""

    def __init__(self):
        self.steps = []

    def on_step_end(self, record):
        self.steps.append(record.step)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


@pytest.mark.parametrize("save", [True, False])
def test_a_callbacks_state_goes_back_with_a_rollback(data, tmp_path, save):
    counts = Counts()
    with corrupted("random", 30 * 8, 45 * 8, vocabulary=30):
        train(data, tmp_path, counts, steps=50, **{"checkpoint.every_steps": 12, "checkpoint.save": save})
    assert bool(events(tmp_path, "rollback")[0]["to_step"]) == save and counts.steps == list(range(1, 51))


def test_a_continued_run_restores_its_callbacks_and_names_those_that_it_lacks(data, tmp_path, capsys):
    train(data, tmp_path, Counts(), Counts(), StopsAtARecord())
    stoker.load(tmp_path)
    said = capsys.readouterr().err
    assert "A callback stopped the run" in said and "unfinished" not in said and "continues without" not in said
    first, second = Counts(), Counts()
    train(data, tmp_path, first, second)
    assert first.steps == second.steps == list(range(1, 13))
    assert "which it had before: StopsAtARecord." in capsys.readouterr().err


def test_a_state_that_is_not_json_is_refused_before_the_first_step(data, tmp_path):
    counts = Counts()
    counts.steps = [torch.zeros(1)]
    with pytest.raises(StokerError, match="callback Counts must be JSON"):
        train(data, tmp_path, counts)
    assert len(counts.steps) == 1


def test_a_plain_class_works_among_stokers_own(data, tmp_path):
    seen = []
    plain = type("Plain", (), {"__module__": "stoker.training.callbacks.plain", "on_step_end": seen.append})
    stoker.register("callback", "plain")(plain)
    train(data, tmp_path, steps=2)
    assert [record.step for record in seen] == [1, 2]


def test_the_example_stops_at_the_same_step_after_a_break(tmp_path):
    (tmp_path / "a.txt").write_text("abcd" * 500)
    (tmp_path / "val.txt").write_text("dcba" * 50)
    runpy.run_path(str(EXAMPLE))
    options = {"val": tmp_path / "val.txt", "preset": "tiny", "tokenizer": "char", "steps": 60}
    options["settings"] = SETTINGS | {"eval.every_steps": 3, "checkpoint.keep_every": 3}
    stopped_at = stoker.train(tmp_path / "a.txt", tmp_path / "run", **options).steps
    RunFolder(tmp_path / "run").discard_after(stopped_at - 3)
    assert stoker.train(tmp_path / "a.txt", tmp_path / "run", **options).steps == stopped_at < 60


@pytest.mark.parametrize("hook", ["on_step_end", "should_sync"])
def test_an_exception_surfaces_and_loses_no_step(data, unbroken, tmp_path, hook):
    def fail_at_7(argument):
        if getattr(argument, "step", argument) == 7:
            raise ZeroDivisionError("mine")

    with pytest.raises(ZeroDivisionError, match="mine") as caught:
        train(data, tmp_path, SimpleNamespace(**{hook: fail_at_7}))
    assert caught.traceback[-1].name == "fail_at_7"
    run = RunFolder(tmp_path)
    assert run.status().state == "failed" and run.latest() == run.checkpoint(run.status().step)
    assert run.status().step in (7, 8)
    train(data, tmp_path)
    assert read_jsonl(tmp_path / "metrics.jsonl") == unbroken


@pytest.mark.parametrize(
    ("callbacks", "said"),
    [
        (SimpleNamespace(on_step_end=print), "must be a list"),
        ([Recorder], r"Give Recorder\(\)"),
        ([print], "would never be called"),
        ([SimpleNamespace(on_step_end=lambda step, loss: None)], "on_step_end must take one argument: record"),
    ],
)
def test_what_is_no_callback_is_refused_before_anything_is_written(data, tmp_path, callbacks, said):
    with pytest.raises(StokerError, match=said):
        stoker.train(data, tmp_path / "run", preset="tiny", steps=2, callbacks=callbacks)
    assert not (tmp_path / "run").exists()


def test_a_registered_class_that_needs_arguments_is_refused():
    @stoker.register("callback", "needy")
    class Needy(Recorder):
        def __init__(self, path):
            pass

    with pytest.raises(StokerError, match="'needy' may need no argument but `run`"):
        check_callbacks([])


@pytest.mark.parametrize("devices", [1, exhaustive(2)])
def test_the_example_prints_and_stops_early(tmp_path, devices):
    (tmp_path / "a.txt").write_text("abcd" * 500)
    (tmp_path / "val.txt").write_text("dcba" * 50)  # training can only make it worse
    arguments = ["train", tmp_path / "a.txt", "--val", tmp_path / "val.txt", "--out", tmp_path / "run"]
    arguments += ["--preset", "tiny", "--tokenizer", "char", "--steps", 60, "--devices", devices, "--plugin", EXAMPLE]
    for key, value in (SETTINGS | {"eval.every_steps": 5}).items():
        arguments += ["--set", f"{key}={str(value).lower()}"]
    done = run_forked(command(*arguments))
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("print_loss: step 10,") == 1
    losses = [event["loss"] for event in events(tmp_path / "run", "validation")]
    (stop,) = events(tmp_path / "run", "stop")
    assert (stop["step"], stop["reason"]) == (5 * len(losses), "callback")
    assert min(losses) == losses[-4]
