"""Several teachers and their student, as one run."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import stoker
from forking import call_forked
from parallel.starting import on_ranks
from stoker.checkpoint.run_folder import RunFolder
from stoker.data import Dataset
from stoker.interop import open_model
from stoker.model import CausalLM, ForwardContext
from stoker.training.methods import ensemble
from stoker.training.methods.distill import DistillationLoss
from stoker.training.objective import Batch, CausalLMLoss
from stoker.training.recipe import Recipe
from stoker.training.settings import RunSettings
from stoker.training.trainer import Trainer
from support import (
    DEVICE,
    assert_near,
    events,
    exhaustive,
    only_in_test_all,
    outcome,
    random_model,
    read_jsonl,
    small_spec,
    snapshot,
)
from training.fake_clock import FakeClock
from training.killing import train_and_copy
from training.odd_data import corrupted

SETTINGS = {
    "model.layers": 1,
    "model.width": 32,
    "model.context": 16,
    "model.dropout": 0.1,
    "train.batch_size": 4,
    "train.device": "cpu",
    "eval.samples": 0,
    "eval.every_steps": 100,
    "report.tensorboard": False,
    "report.vitals_every": 100,
    "checkpoint.every_steps": 3,
    "ensemble.teachers": 2,
    "ensemble.share": 0.5,
}


@pytest.fixture(scope="module")
def data(story, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ensemble") / "data"
    stoker.prepare(story, folder, tokenizer="char", settings={"data.val_max_bytes": 500})
    return folder


def train(data, out, changes=None, **options):
    budget = {} if options.keys() & {"steps", "time", "tokens", "epochs"} else {"steps": 10}
    return stoker.train(data, out, preset="tiny", settings=SETTINGS | (changes or {}), **budget, **options)


@pytest.fixture(scope="module")
def result(data):
    return train(data, data.parent / "run")


def everything(run):
    return [outcome(Path(run, part)) for part in ("teachers/1", "teachers/2", ".")]


def losses(run):
    lines = [
        line for part in ("teachers/1", "teachers/2", ".") for line in read_jsonl(Path(run, part, "metrics.jsonl"))
    ]
    return torch.tensor([[line["loss"], line["grad_norm"]] for line in lines])


def same_weights(one, other):
    ours, theirs = open_model(one).weights, open_model(other).weights
    return all(torch.equal(ours[name], theirs[name]) for name in ours)


class Steps:
    """Notes each step's seed and number, and calls `action` at step `at` of those that the job takes."""

    def __init__(self, monkeypatch, at=None, action=None):
        self.taken, next_step = [], Trainer.next_step

        def noted(trainer, *arguments):
            if trainer.guard:
                self.taken.append((trainer.settings.train.seed, trainer.state.step + 1))
                if len(self.taken) == at:
                    action()
            return next_step(trainer, *arguments)

        monkeypatch.setattr(Trainer, "next_step", noted)


class Killed(BaseException):
    pass


def kill():
    raise Killed


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_student_learns_from_the_mean_of_the_logits_and_logs_the_cross_entropy(family):
    student = random_model(small_spec(family), dtype=torch.float64)
    teachers = [random_model(small_spec(family, width=48), dtype=torch.float64) for _ in range(3)]
    with torch.no_grad():
        for weight in (weight for teacher in teachers for weight in teacher.parameters()):
            weight += 0.1 * torch.randn_like(weight)
    tokens, targets = torch.randint(2, 67, (2, 3, 12))
    targets[:, 2] = -1
    objective = DistillationLoss(CausalLMLoss(), ensemble.MeanOfLogits(teachers), 67, 0.9, 1.0, hard_value=True)
    batch = Batch(tokens, targets, torch.zeros(3, dtype=torch.int32))
    loss, count = objective.loss(student, student(*objective.inputs(batch)), batch)

    labelled = targets >= 0
    z = CausalLM(student)(tokens)[labelled]
    u = torch.stack([CausalLM(teacher)(tokens)[labelled] for teacher in teachers]).mean(0).detach()
    hard = F.cross_entropy(z, targets[labelled], reduction="sum")
    mixed = 0.1 * hard + 0.9 * F.cross_entropy(z, u.softmax(1), reduction="sum")
    assert count == 33
    assert_near(loss, hard, 1e-10)
    ours, theirs = (torch.autograd.grad(each, list(student.parameters())) for each in (loss, mixed))
    assert_near(torch.cat([each.flatten() for each in ours]), torch.cat([each.flatten() for each in theirs]), 1e-10)


@pytest.mark.gpu
def test_side_streams_change_no_bit():
    spec = small_spec("llama", width=256, context=256)
    teachers = [random_model(spec, DEVICE, torch.bfloat16) for _ in range(4)]
    tokens = torch.randint(67, (16, 256), device=DEVICE)
    alone, beside = (ensemble.MeanOfLogits(teachers, side)(tokens, ForwardContext()) for side in (False, True))
    assert torch.equal(alone, beside)


def test_a_teacher_is_the_ordinary_run_of_its_seed(result, data, tmp_path):
    second = Path(result, "teachers/2")
    seed = RunFolder(second).read()["settings"]["train"]["seed"]
    plain = {key: value for key, value in SETTINGS.items() if not key.startswith("ensemble.")}
    stoker.train(data, tmp_path / "plain", preset="tiny", steps=5, seed=seed, settings=plain)
    assert outcome(tmp_path / "plain") == outcome(second)
    assert not same_weights(second, Path(result, "teachers/1"))


def test_the_result_and_the_report_count_the_teachers(result):
    run = Path(result)
    ends = [events(run / part, "finish")[-1] for part in ("teachers/1", "teachers/2", ".")]
    assert [end["step"] for end in ends] == [5, 5, 10]
    assert (result.steps, result.teachers, result.tokens) == (10, 2, 20 * 4 * 16)
    assert result.train_seconds == pytest.approx(sum(end["train_seconds"] for end in ends))
    assert result.best_teacher is None
    assert same_weights(run, run / "latest")
    assert (open_model(run).spec.dropout, open_model(run / "teachers/1").spec.dropout) == (0, 0.1)
    page = (run / "report.html").read_text()
    assert all(words in page for words in ("the student of 2 teachers", "Teacher 2", "with the teachers"))
    assert not list(run.glob("teachers/*/report.html"))


# The teachers take the job's steps 1 to 5 and 6 to 10, and every third step of a model is saved.
@pytest.mark.parametrize(("at", "again"), [(5, 17), (6, 15), (16, 7), *map(exhaustive, [1, 10, 11], [20, 12, 10])])
def test_a_kill_at_any_stage_changes_nothing(result, data, tmp_path, monkeypatch, at, again):
    with monkeypatch.context() as patch, pytest.raises(Killed):
        Steps(patch, at, kill)
        train(data, tmp_path / "run")
    steps = Steps(monkeypatch)
    train(data, tmp_path / "run")
    assert len(steps.taken) == again
    assert everything(tmp_path / "run") == everything(result)


@only_in_test_all
def test_a_kill_before_any_change_on_disk_changes_nothing(data, tmp_path):
    options = {"preset": "tiny", "steps": 2, "settings": SETTINGS}
    (tmp_path / "whole").mkdir()
    assert call_forked(train_and_copy, data, tmp_path / "whole/run", options, tmp_path / "copies") == 0
    copies = sorted((tmp_path / "copies").iterdir())
    assert len(copies) > 40
    for copy in copies:
        stoker.train(data, copy / "run", **options)
        assert everything(copy / "run") == everything(tmp_path / "whole/run"), copy.name


def test_what_the_first_teacher_counted_is_the_same_after_a_kill(data, tmp_path, monkeypatch):
    changes = {"train.bigram_tokens": 512, "train.sampled_softmax": True, "train.softmax_candidates": 16}
    with monkeypatch.context() as patch, pytest.raises(Killed):
        Steps(patch, 6, kill)
        train(data, tmp_path / "run", changes)
    assert everything(train(data, tmp_path / "run", changes)) == everything(train(data, tmp_path / "whole", changes))


@pytest.mark.parametrize("at", [7, exhaustive(5), exhaustive(10)])
def test_after_a_stop_among_the_teachers_the_run_is_its_best_teacher(result, data, tmp_path, monkeypatch, capsys, at):
    run = tmp_path / "run"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        Steps(patch, at, lambda: signal.raise_signal(signal.SIGTERM))
        train(data, run)
    where = f"was stopped at teacher {1 if at == 5 else 2}, before the student's first step"
    assert RunFolder(run).status().describe() == where
    assert "stopped" in (run / "report.html").read_text()
    capsys.readouterr()
    assert any(same_weights(run, run / "teachers" / number / "checkpoints/step-0000005") for number in "12")
    assert f"{where}. Using step-0000005 of its teacher" in capsys.readouterr().err

    before = snapshot(run)
    with pytest.raises(stoker.StokerError, match=r"holds a run with ensemble\.share"):
        train(data, run, {"ensemble.share": 0.7})
    assert snapshot(run) == before
    steps = Steps(monkeypatch)
    train(data, run)
    assert len(steps.taken) == 20 - at
    assert everything(run) == everything(result)


def test_a_damaged_teacher_is_trained_again(result, data, tmp_path, capsys):
    run = shutil.copytree(result, tmp_path / "run", symlinks=True)
    RunFolder(run).discard_after(9)
    weights = run / "teachers/2/latest/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"1234")
    train(data, run)
    assert "That teacher is trained again" in capsys.readouterr().err
    assert everything(run) == everything(result)


def test_a_student_that_is_worse_does_not_become_the_model(data, tmp_path):
    run = tmp_path / "run"
    result = train(data, run, {"ensemble.share": 0.9}, steps=2)
    best = min((1, 2), key=lambda number: events(run / f"teachers/{number}", "validation")[-1]["loss"])
    teacher = run / f"teachers/{best}"
    assert (result.best_teacher, result.val_loss) == (best, events(teacher, "validation")[-1]["loss"])
    assert same_weights(run, teacher) and same_weights(run / "best", teacher)
    assert f"The student did not beat teacher {best}" in (run / "report.html").read_text()

    copy = shutil.copytree(run, tmp_path / "copy")  # in which `best` is a folder
    assert train(data, copy, {"ensemble.share": 0.9}, steps=30).best_teacher is None
    assert 9 not in [state["step"] for state in RunFolder(copy).checkpoints().values()]
    assert same_weights(RunFolder(copy).finished(2), teacher)


def test_one_time_budget_covers_all_and_a_larger_one_goes_to_the_student(data, tmp_path, monkeypatch):
    FakeClock(monkeypatch, lambda trainer: 0.2 if trainer.settings.train.method == "ensemble" else 0.1)
    changes = {"checkpoint.every_steps": None, "optimizer.average": 0.1}
    with monkeypatch.context() as patch, pytest.raises(Killed):
        Steps(patch, 20, kill)
        train(data, tmp_path / "run", changes, time=6)
    with pytest.raises(stoker.StokerError, match="Its teachers are not done"):
        train(data, tmp_path / "run", changes, time=9)
    first = train(data, tmp_path / "run", changes, time=6)
    assert 5.5 <= first.train_seconds <= 6
    assert [RunFolder(tmp_path / "run").teacher_run(number).read()["steps"] for number in (1, 2)] == [14, 14]
    teachers = snapshot(tmp_path / "run/teachers")
    assert 8.5 <= train(data, tmp_path / "run", changes, time=9).train_seconds <= 9
    assert snapshot(tmp_path / "run/teachers") == teachers


def slowed(data, steps=10):
    """Settings in which a teacher needs this many steps."""
    return {"ensemble.teachers": 4, "ensemble.min_passes": steps * 4 * 16 / len(Dataset(data).train)}


@pytest.mark.parametrize(
    ("step_seconds", "shares", "used"),
    [
        exhaustive([0.05] * 4, [0.125] * 4, [1, 2, 3, 4]),
        ([0.11] * 2, [0.25] * 2, [1, 2]),
        exhaustive([0.05, 0.2, 0.2], [0.125, 0.125, 0.25], [1, 3]),  # it slows down in the second
        exhaustive([0.05, 0.9], [0.125, 0.125], []),
    ],
    ids=str,
)
def test_the_measured_speed_decides_the_number_of_teachers(data, tmp_path, monkeypatch, step_seconds, shares, used):
    run = RunFolder(tmp_path / "run")
    FakeClock(monkeypatch, lambda _: step_seconds[max(0, len(run.teacher_runs()) - 1)])
    result = train(data, run.path, slowed(data) | {"checkpoint.every_steps": None}, time=6)
    assert run.read()["teacher_shares"] == pytest.approx(shares)
    assert run.read()["teachers"]["used"] == used
    assert result.train_seconds <= 6 and result.train_seconds > 6 - 0.1 - step_seconds[-1]


def test_too_slow_a_device_trains_one_plain_model_and_keeps_to_that(data, tmp_path, monkeypatch):
    speed = {"step": 0.4}
    FakeClock(monkeypatch, lambda _: speed["step"])
    plain = {key: value for key, value in SETTINGS.items() if not key.startswith("ensemble.")}
    stoker.train(data, tmp_path / "plain", preset="tiny", time=6, settings=plain)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        Steps(patch, 8, kill)
        train(data, tmp_path / "run", slowed(data), time=6)
    result = train(data, tmp_path / "run", slowed(data), time=6)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "plain")
    assert result.teachers == 0 and "one plain model" in (tmp_path / "run/report.html").read_text()

    speed["step"] = 0.2
    longer = train(data, tmp_path / "run", slowed(data), time=12)
    assert longer.teachers == 0 and 11 < longer.train_seconds <= 12


def test_the_same_command_continues_and_extends_an_ensemble_that_the_recipe_chose(data, tmp_path, monkeypatch):
    chosen = {"ensemble": {"teachers": 2}, "train": {"batch_size": 2}}
    choose = Recipe.choose
    monkeypatch.setattr(Recipe, "choose", lambda *given: choose(*given).changed(chosen))
    options = {"settings": {"train.device": "cpu", "eval.samples": 0, "report.tensorboard": False}}
    assert stoker.train(data, tmp_path / "run", steps=2, **options).teachers == 2
    longer = stoker.train(data, tmp_path / "run", steps=4, **options)
    assert (longer.teachers, longer.steps) == (2, 4)
    with pytest.raises(stoker.StokerError, match="holds a run with the method ensemble"):
        stoker.train(data, tmp_path / "run", steps=4, method="pretrain", **options)


@only_in_test_all
def test_each_teacher_rolls_back_past_bad_data(data, tmp_path):
    changes = {"train.batch_size": 8, "ensemble.share": 0.9, "checkpoint.every_steps": 12}
    with corrupted("random", 45 * 8 + 3, 200 * 8, vocabulary=30):
        train(data, tmp_path / "run", changes, steps=16)
    for teacher in RunFolder(tmp_path / "run").teacher_runs():
        assert [retry["bad_data"] for retry in json.loads(teacher.rollback_log.read_text())["retries"]] == [True]
    assert not (tmp_path / "run/guard.json").exists()


@pytest.mark.gpu
def test_teachers_that_share_a_graph_are_those_of_a_graph_each(data, tmp_path, monkeypatch):
    changes = {"train.device": "cuda", "model.width": 128, "model.context": 128, "checkpoint.every_steps": 20}
    with monkeypatch.context() as patch, pytest.raises(Killed):
        Steps(patch, 51, kill)
        train(data, tmp_path / "run", changes, steps=100)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        Steps(patch, 100, kill)
        train(data, tmp_path / "run", changes, steps=100)
    train(data, tmp_path / "run", changes, steps=100)
    whole = train(data, tmp_path / "whole", changes, steps=100)
    assert everything(tmp_path / "run") == everything(whole)
    assert whole.best_teacher is None


def test_the_guard_gives_up_on_a_teacher(data, tmp_path):
    run = tmp_path / "run"
    changes = {"optimizer.lr": 1e30, "optimizer.clip": 0, "guard.retries": 1}
    with pytest.raises(stoker.StokerError, match="Teacher 1: Training diverged"):
        train(data, run, changes, steps=40)
    assert len(json.loads((run / "teachers/1/guard.json").read_text())["retries"]) == 1
    assert RunFolder(run).status().state == "failed"


@pytest.mark.parametrize(
    "changes",
    [
        {"ensemble.teacher_width": 16, "model.layers": 2, "ensemble.teacher_layers": 1, "checkpoint.save": False},
        exhaustive({"train.precision": "fp16", "model.value_embeddings": True, "model.logit_cap": 5}),
    ],
    ids=str,
)
def test_it_goes_with_other_settings(data, tmp_path, changes):
    result = train(data, tmp_path / "run", changes)
    assert (result.teachers, result.steps) == (2, 10)
    assert losses(result).isfinite().all()
    assert bool(RunFolder(tmp_path / "run").best()) == changes.get("checkpoint.save", True)


@only_in_test_all
def test_micro_batches_change_nothing(result, data, tmp_path):
    changes = {"train.micro_batch_size": 3, "train.recompute": "full"}
    assert_near(losses(train(data, tmp_path / "run", changes)), losses(result), 1e-3)


def on_two(ranks, data, folder, changes):
    train(data, folder, changes)


@pytest.mark.parametrize("changes", [{}, exhaustive({"parallel.zero": 3})], ids=str)
def test_two_ranks_train_as_one_does(result, data, tmp_path, changes):
    on_ranks(2, on_two, data, tmp_path / "run", changes)
    assert_near(losses(tmp_path / "run"), losses(result), 1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base": {"model": "other"}}, "cannot start --from"),
        ({"parallel": {"devices": 2, "tensor": 2}}, "parallel.tensor splits"),
        ({"model": {"mixers": "attention,mamba"}, "ensemble": {"teacher_layers": 1}}, "With ensemble.teacher_layers"),
    ],
)
def test_what_cannot_work_is_refused(changes, message):
    with pytest.raises(stoker.StokerError, match=message):
        RunSettings.parse({"train": {"method": "ensemble", "time": 5}} | changes)


@pytest.mark.parametrize("options", [{"teachers": 1}, {"teachers": 3}, {"teachers": 3, "teacher_layers": 3}])
def test_a_time_budget_suits_an_ensemble(options):
    settings = RunSettings.parse({"model": {"vocab_size": 512}, "train": {"time": 5}, "ensemble": options})
    assert ensemble.suits(settings)
