"""Real runs that revise their plan, change their phase or average their weights. Their clock is a fake one."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import stoker
from parallel.starting import on_ranks
from stoker.checkpoint.run_folder import RunFolder
from stoker.config import nest
from stoker.interop import open_model
from stoker.report.history import History
from stoker.training.methods.pretrain import Pretraining
from stoker.training.plan import Plan
from stoker.training.settings import RunSettings
from support import GPU, events, only_in_test_all, outcome, prose, read_jsonl
from training.fake_clock import FakeClock
from training.odd_data import corrupted

SETTINGS = {
    "model.layers": 1,
    "model.width": 32,
    "model.context": 16,
    "train.batch_size": 8,
    "train.device": "cpu",
    "schedule.warmup": 0.1,
    "schedule.cooldown": 0.5,
    "eval.samples": 0,
    "report.tensorboard": False,
    "report.vitals_every": 1000,
}
AVERAGED = {"optimizer.average": 0.1, "schedule.floor": 1.0, "optimizer.lr": 0.1, "optimizer.adamw_lr": 0.05}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("schedules")
    (root / "story.txt").write_text(prose(0, 1200), encoding="utf-8")
    stoker.prepare(root / "story.txt", root / "data", tokenizer="char", settings={"data.val_max_bytes": 500})
    return root / "data"


def train(data, out, changes=None, **options):
    return stoker.train(data, out, preset="tiny", settings=SETTINGS | (changes or {}), **options)


def metrics(run, key):
    return [line[key] for line in read_jsonl(run / "metrics.jsonl")]


def broken_off(run, copy, step):
    """A copy of a run, as if it had died before any checkpoint after `step`."""
    RunFolder(shutil.copytree(run, copy, symlinks=True)).discard_after(step)
    return copy


# Time budgets.

KEPT = {"checkpoint.keep_every": 10, "optimizer.average": 0.2}


def slowing_down(trainer):
    return 0.01 if trainer.state.step < 25 else 0.04


@pytest.fixture(scope="module")
def slowed(data):
    with pytest.MonkeyPatch.context() as monkeypatch:
        FakeClock(monkeypatch, slowing_down)
        return train(data, data.parent / "slowed", KEPT | {"eval.samples": None}, time=1), data.parent / "slowed"


def test_a_run_that_slows_down_keeps_its_budget_and_all_else_follows(slowed):
    result, run = slowed
    assert 0.95 <= result.train_seconds <= 1 and result.steps == 43 and events(run, "start")[0]["steps"] >= 98
    assert RunFolder(run).status().finished and History(run, "").planned_steps == 43
    assert result.passes == pytest.approx(result.tokens / events(run, "start")[0]["pass_tokens"])
    assert [event["step"] for event in events(run, "validation") + events(run, "sample")] == [43, 43]
    rates = metrics(run, "lr")
    plateau_end = Plan.from_record(RunFolder(run).read()).step_at(49)
    assert RunFolder(run).checkpoint(plateau_end).exists() and rates[plateau_end - 1] == max(rates) > 8 * rates[-1]


def test_it_repeats_its_steps_at_another_speed(slowed, data, tmp_path, monkeypatch):
    FakeClock(monkeypatch, lambda trainer: 0.001)
    train(data, broken_off(slowed[1], tmp_path / "run", 20), KEPT, time=1)
    assert outcome(tmp_path / "run") == outcome(slowed[1])


def test_it_is_paced_again_beyond_the_steps_that_it_had_taken(slowed, data, tmp_path, monkeypatch):
    run = broken_off(slowed[1], tmp_path / "run", 30)
    last_revision, _ = RunFolder(run).read()["plan"]["revisions"][-1]
    RunFolder(run).rewind_logs(reached := max(35, last_revision))
    FakeClock(monkeypatch, lambda trainer: 0.02)
    result = train(data, run, KEPT, time=1)
    assert metrics(run, "loss")[:reached] == metrics(slowed[1], "loss")[:reached]
    assert 0.97 <= result.train_seconds <= 1 and result.steps > 43


@pytest.mark.parametrize("budget", [{"time": 1.5}, {"steps": 45}])
def test_it_is_extended_from_its_peak_rate(slowed, data, tmp_path, monkeypatch, budget):
    run = shutil.copytree(slowed[1], tmp_path / "run", symlinks=True)
    FakeClock(monkeypatch, lambda trainer: 0.03)
    result = train(data, run, KEPT, **budget)
    back_to, rates = events(run, "extend")[0]["step"], metrics(run, "lr")
    assert rates[:back_to] == metrics(slowed[1], "lr")[:back_to] and rates[back_to] == max(rates)
    assert result.steps == 45 if "steps" in budget else 1.45 <= result.train_seconds <= 1.5


def test_a_stored_run_without_a_plan_keeps_its_steps(slowed, data, tmp_path, monkeypatch):
    run = RunFolder(broken_off(slowed[1], tmp_path / "run", 20))
    run.write({key: value for key, value in run.read().items() if key != "plan"} | {"steps": 24})
    FakeClock(monkeypatch, lambda trainer: 1.0)
    assert train(data, run.path, KEPT, time=1).steps == 24


def test_a_rollback_repeats_the_revised_rates(data, tmp_path, monkeypatch):
    FakeClock(monkeypatch, lambda trainer: 0.01 if trainer.state.step < 30 else 0.02)
    rates = {}

    class Rates:
        def on_step_end(self, record):
            assert rates.setdefault(record.step, record.lr) == record.lr

    with corrupted("random", 45 * 8, 100 * 8, vocabulary=30):
        result = train(data, tmp_path, KEPT, time=1.2, callbacks=[Rates()])
    assert events(tmp_path, "rollback") and events(tmp_path, "plan") and 1.16 <= result.train_seconds <= 1.2


# Phases.


@pytest.fixture
def two_phases(monkeypatch):
    """In the last 40% of a run, the loss is four times as large."""
    init, loss = Pretraining.__init__, Pretraining.loss

    def with_phases(method, *arguments):
        init(method, *arguments)
        method.phase_starts = (0.6,)

    def scaled(method, *arguments):
        total, count = loss(method, *arguments)
        return total * method.factor, count

    monkeypatch.setattr(Pretraining, "__init__", with_phases)
    monkeypatch.setattr(Pretraining, "set_phase", lambda method, phase: setattr(method, "factor", 1 + 3 * phase))
    monkeypatch.setattr(Pretraining, "loss", scaled)


def test_a_change_of_phase_is_no_spike_and_its_speed_is_planned_for(data, tmp_path, monkeypatch, two_phases):
    FakeClock(monkeypatch, lambda trainer: 0.01 * trainer.objective.factor)
    result = train(data, tmp_path / "run", {"checkpoint.keep_every": 10}, time=1.12)
    assert result.steps == 50 and not events(tmp_path / "run", "plan") and not events(tmp_path / "run", "spike")
    losses = metrics(tmp_path / "run", "loss")
    assert min(losses[30:]) > 2 * max(losses[20:30])
    train(data, broken_off(tmp_path / "run", tmp_path / "copy", 30), time=1.12)
    assert outcome(tmp_path / "copy") == outcome(tmp_path / "run")


def test_a_first_window_holds_for_its_share_of_the_run(data, tmp_path):
    train(data, tmp_path / "scheduled", {"schedule.first_window": 3}, steps=6)
    train(data, tmp_path / "windowed", {"model.window": 3}, steps=6)
    scheduled, windowed = (metrics(tmp_path / name, "loss") for name in ("scheduled", "windowed"))
    assert scheduled[:3] == windowed[:3] and scheduled[3] != windowed[3]


@pytest.mark.skipif(not GPU, reason="needs a GPU")
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_all_phases_are_recorded_first_and_give_the_eager_run(data, tmp_path, monkeypatch, two_phases, precision):
    from stoker.training.cuda_graph import CudaGraph

    record, recorded = CudaGraph.record, []
    monkeypatch.setattr(CudaGraph, "record", lambda graph, calls: recorded.append(len(calls)) or record(graph, calls))
    on_gpu = AVERAGED | {"train.device": "cuda", "model.width": 128, "schedule.first_window": 4, "optimizer.lr": 0.01}
    on_gpu["train.precision"] = precision
    graphed = train(data, tmp_path / "graphed", on_gpu | {"checkpoint.keep_every": 10}, steps=30)
    assert recorded == [4]
    train(data, tmp_path / "eager", on_gpu | {"train.cuda_graph": False}, steps=30)
    assert metrics(tmp_path / "graphed", "loss") == pytest.approx(metrics(tmp_path / "eager", "loss"), rel=0.03)
    assert train(data, broken_off(tmp_path / "graphed", tmp_path / "copy", 20), on_gpu, steps=30).steps == graphed.steps
    assert outcome(tmp_path / "copy") == outcome(tmp_path / "graphed")


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_a_batch_ramp_gives_the_same_run_whether_or_not_its_graphs_are_kept(data, tmp_path, monkeypatch, two_phases):
    ramp = {"train.device": "cuda", "model.width": 128, "train.first_batch_size": 4, "train.ramp_steps": 6}
    ramp["train.micro_batch_size"] = 8
    train(data, tmp_path / "roomy", ramp, steps=20)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device=None: (torch.cuda.memory_reserved(), 2**36))
    train(data, tmp_path / "cramped", ramp, steps=20)
    assert outcome(tmp_path / "cramped") == outcome(tmp_path / "roomy")


# The moving average.


class Weights(dict):
    """The last weights after each step."""

    order = 0

    def should_sync(self, step):
        return True

    def on_sync(self, trainer):
        self[trainer.state.step] = {name: weight.double() for name, weight in trainer.optimizer.master.items()}


EVERY_5 = AVERAGED | {"eval.every_steps": 5, "checkpoint.keep_every": 5}


@pytest.fixture(scope="module")
def averaged(data):
    weights, run = Weights(), data.parent / "averaged"
    return train(data, run, EVERY_5, steps=30, callbacks=[weights]), run, weights


def test_the_user_gets_the_average_when_it_validates_better(averaged):
    result, run, weights = averaged
    last = events(run, "validation")[-1]
    assert result.val_loss == last["loss"] == last["average_loss"] < last["last_loss"]
    for name, stored in load_file(run / "best" / "model.safetensors").items():
        expected = weights[18][name]  # four horizons before the end
        for step in range(19, 31):
            expected = expected.lerp(weights[step][name], 1 - math.exp(-1 / 3))
        torch.testing.assert_close(stored.double(), expected, rtol=1e-4, atol=1e-5)


def test_the_average_leaves_the_steps_alone_and_resumes_exactly(averaged, data, tmp_path):
    _, run, _ = averaged
    train(data, tmp_path / "plain", EVERY_5 | {"optimizer.average": 0}, steps=30)
    assert metrics(tmp_path / "plain", "loss") == metrics(run, "loss")
    assert RunFolder(run).checkpoints()[RunFolder(run).checkpoint(25)]["is_average"]
    train(data, broken_off(run, tmp_path / "copy", 25), EVERY_5, steps=30)
    assert outcome(tmp_path / "copy") == outcome(run)


def test_an_extension_gives_the_average_of_the_planned_run(data, tmp_path):
    settings = AVERAGED | {"schedule.warmup": 0, "schedule.cooldown": 0}
    for steps in (8, 20):
        train(data, tmp_path / "run", settings, steps=steps)
    train(data, tmp_path / "planned", settings, steps=20)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "planned")


def test_the_last_weights_stay_if_they_are_better_and_the_average_if_nothing_is_held_out(data, tmp_path):
    weights, settings = Weights(), {"optimizer.average": 0.25}
    train(data, tmp_path / "held", settings, steps=6, callbacks=[weights])
    stored = load_file(tmp_path / "held" / "best" / "model.safetensors")
    assert all(torch.equal(stored[name].double(), weights[6][name]) for name in stored)
    settings["data.val_fraction"] = 0
    assert train(data.parent / "story.txt", tmp_path / "all", settings, steps=6, tokenizer="char").val_loss is None
    assert list(RunFolder(tmp_path / "all").checkpoints().values())[-1]["is_average"]


def test_a_reward_does_not_go_with_an_average():
    asked = {"base.model": "base", "reinforce.reward": "reward.py:reward", "optimizer.average": 0.1}
    with pytest.raises(stoker.StokerError, match="ranks models by their reward"):
        RunSettings.parse(nest(asked))


LAYOUTS = [
    {"parallel.zero": 1},
    {"parallel.zero": 3},
    {"parallel.zero": 2, "parallel.offload": True},
    {"parallel.tensor": 2},
]


def on_two(ranks, data, averaged, folder):
    for index, layout in enumerate(LAYOUTS):
        if ranks.is_main:
            broken_off(Path(averaged), Path(folder, str(index)), 25)
        train(data, Path(folder, str(index)), EVERY_5 | layout, steps=30)
    with pytest.MonkeyPatch.context() as monkeypatch:  # only the main rank's clock counts
        FakeClock(monkeypatch, slowing_down if ranks.is_main else lambda trainer: 0.001)
        return train(data, Path(folder, "timed"), KEPT, time=0.5).train_seconds


@only_in_test_all
def test_ranks_shard_the_average_and_revise_their_plan_alike(averaged, data, tmp_path):
    result, run, _ = averaged
    on_ranks(2, on_two, str(data), str(run), str(tmp_path))
    expected = load_file(run / "best" / "model.safetensors")
    for index in range(len(LAYOUTS)):
        assert events(tmp_path / str(index), "validation")[-1]["loss"] == pytest.approx(result.val_loss, rel=1e-3)
        weights = open_model(tmp_path / str(index)).weights
        torch.testing.assert_close({name: weights[name] for name in expected}, expected, rtol=0, atol=0.01)
    (finish,) = events(tmp_path / "timed", "finish")
    assert events(tmp_path / "timed", "plan") and 0.45 <= finish["train_seconds"] <= 0.5
