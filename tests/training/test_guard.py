"""The guard in real runs."""

import hashlib
import json
import math
import os
import shutil
import signal
from importlib import import_module
from unittest.mock import patch

import pytest
import torch

import stoker
from forking import call_forked
from parallel.starting import on_ranks
from stoker.checkpoint import atomic
from stoker.checkpoint.run_folder import RunFolder
from stoker.config import nest
from stoker.data import Dataset, Sampler
from stoker.errors import StokerError
from stoker.training import checkpointer
from stoker.training.guard.rollback_log import RollbackLog
from stoker.training.objective import CausalLMLoss
from stoker.training.settings import RunSettings
from stoker.training.trainer import Trainer
from support import events, outcome, prose, read_jsonl
from training.odd_data import corrupted

STEPS, BATCH = 70, 8
BLOCK = (45 * BATCH + 3, 200 * BATCH)  # longer than the whole run
SETTINGS = {
    "model.layers": 1,
    "model.width": 32,
    "model.context": 16,
    "train.batch_size": BATCH,
    "train.device": "cpu",
    "eval.samples": 0,
    "report.tensorboard": False,
    "report.vitals_every": 1000,
    "checkpoint.every_steps": 12,
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("guard")
    (root / "story.txt").write_text(prose(0, 1200), encoding="utf-8")
    stoker.prepare(root / "story.txt", root / "data", tokenizer="char", settings={"data.val_max_bytes": 500})
    return root / "data"


def train(data, out, changes=None, block=BLOCK, steps=STEPS):
    with corrupted("random", *block, vocabulary=30):
        return stoker.train(data, out, preset="tiny", steps=steps, settings=SETTINGS | (changes or {}))


def assert_passed_the_block(run):
    (retry,) = json.loads((run / "guard.json").read_text())["retries"]
    assert retry["first"] <= BLOCK[0] and BLOCK[1] <= retry["end"] < 1.15 * BLOCK[1] and retry["lr_factor"] == 1
    metrics = read_jsonl(run / "metrics.jsonl")
    assert [line["step"] for line in metrics] == list(range(1, STEPS + 1))
    assert max(line["loss"] for line in metrics[40:]) < metrics[10]["loss"]


@pytest.fixture(scope="module")
def unbroken(data):
    train(data, data.parent / "unbroken")
    return data.parent / "unbroken"


def test_one_rollback_passes_a_long_block_and_shows_its_text(unbroken, data):
    assert_passed_the_block(unbroken)
    (rollback,), spike = events(unbroken, "rollback"), events(unbroken, "spike")[0]
    assert rollback["to_step"] < spike["step"] <= rollback["step"] and spike["action"] == "rollback"
    first, end = spike["samples"]
    text = (unbroken / "blamed" / f"samples-{first}-{end}.txt").read_text(encoding="utf-8")
    assert first <= BLOCK[0] + BATCH and text.count("===== sample") == end - first
    assert spike["text"].split("] ")[1][:10] in text


def test_without_checkpoints_the_run_is_the_same_from_step_0(unbroken, data, tmp_path):
    train(data, tmp_path, {"checkpoint.save": False})
    assert events(tmp_path, "rollback")[0]["to_step"] == 0
    assert (tmp_path / "metrics.jsonl").read_bytes() == (unbroken / "metrics.jsonl").read_bytes()


def test_trying_batches_leaves_no_trace(data):
    more = {"model.vocab_size": 128, "model.experts.count": 2, "optimizer.even_neurons": True}
    settings = RunSettings.parse(nest(SETTINGS | more))
    trainer = Trainer(settings, Sampler(Dataset(data).train, 16, 0), torch.device("cpu"), CausalLMLoss())
    trainer.train(2, [])
    loads = trainer.expert_loads.clone()
    assert loads.any()
    state = trainer.optimizer.master | trainer.optimizer.state
    before = {name: tensor.clone() for name, tensor in state.items()}
    trainer.probe(100, BATCH)
    assert [name for name in state if not torch.equal(state[name], before[name])] == []
    assert torch.equal(trainer.expert_loads, loads)


def test_pruning_spares_a_checkpoint_for_the_rollback_until_the_end(data, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointer, "_SHORT_RUN", 0)
    changes = {"checkpoint.every_steps": 4, "checkpoint.keep": 1, "eval.every_steps": 1000, "guard.retries": 1}
    train(data, tmp_path, changes | {"schedule.warmup": 0}, block=(45 * BATCH, 55 * BATCH), steps=56)
    assert events(tmp_path, "rollback")[0]["to_step"] > 0
    assert [path.name for path in RunFolder(tmp_path).folders()] == ["step-0000056"]


def test_continuing_verifies_each_file_once(unbroken, data, tmp_path):
    run = RunFolder(shutil.copytree(unbroken, tmp_path / "run", symlinks=True))
    run.discard_after(STEPS - 1)
    with patch("hashlib.file_digest", wraps=hashlib.file_digest) as digest:
        train(data, run.path)
    hashed = [call.args[0].name for call in digest.call_args_list if call.args[0].name.endswith(".safetensors")]
    assert len(hashed) == len(set(hashed)) == 2


def test_an_unforeseen_error_is_logged_as_a_failure(data, tmp_path):
    with patch.object(CausalLMLoss, "loss", side_effect=RuntimeError("CUDA error")), pytest.raises(RuntimeError):
        train(data, tmp_path)
    assert [event["message"] for event in events(tmp_path, "failure")] == ["RuntimeError: CUDA error"]


def train_until_a_decision(data, out):
    """Dies just after the next change to the rollback log."""

    def store_and_die(self, retries, store=RollbackLog.store):
        store(self, retries)
        os.kill(os.getpid(), signal.SIGKILL)

    with patch.object(RollbackLog, "store", store_and_die):
        train(data, out, {"checkpoint.every_steps": 7})


def test_a_rollback_survives_kills(unbroken, data, tmp_path):
    target = import_module("training.test_guard").train_until_a_decision  # by a name that a child can import
    for _ in range(2):  # before the rollback, and once the end of the block is known
        assert call_forked(target, data, tmp_path) == -signal.SIGKILL
    train(data, tmp_path)
    assert outcome(tmp_path, "guard.json") == outcome(unbroken, "guard.json")


def train_together(ranks, data, out):
    train(data, out)


def test_a_rollback_on_two_ranks(unbroken, data, tmp_path):
    on_ranks(2, train_together, data, tmp_path / "run")
    assert events(tmp_path / "run", "start")[0]["devices"] == 2 and len(events(tmp_path / "run", "rollback")) == 1
    assert (tmp_path / "run" / "guard.json").read_bytes() == (unbroken / "guard.json").read_bytes()
    assert_passed_the_block(tmp_path / "run")


def test_one_step_that_is_not_finite_is_only_skipped(data, tmp_path):
    calls, objective = iter(range(1, STEPS + 1)), CausalLMLoss.loss

    def poisoned(self, model, hidden, batch):
        loss, count = objective(self, model, hidden, batch)
        return loss * (math.nan if next(calls) == 30 else 1), count

    with patch.object(CausalLMLoss, "loss", poisoned):
        assert math.isfinite(train(data, tmp_path, block=(0, 0)).val_loss)
    (line,) = (line for line in read_jsonl(tmp_path / "metrics.jsonl") if "skipped" in line)
    assert (line["step"], line["loss"], line["grad_norm"], line["skipped"]) == (30, None, None, True)
    assert [(each["kind"], each["action"]) for each in events(tmp_path, "spike")] == [("non-finite", "skip")]


def test_it_lowers_the_rate_and_then_stops_with_a_diagnosis(data, tmp_path):
    changes = {"optimizer.lr": 1e30, "guard.retries": 2, "checkpoint.every_steps": 1}
    with pytest.raises(StokerError, match=r"diverged.*not finite.*2 rollbacks.*0.25 times.*optimizer.lr"):
        train(data, tmp_path, changes)
    assert events(tmp_path, "spike")[-1]["action"] == "stop" and RunFolder(tmp_path).best() is None
    with pytest.raises(StokerError, match="3 rollbacks"):
        train(data, tmp_path, changes | {"guard.retries": 3})


def test_a_checkpoint_without_the_detector_continues(unbroken, data, tmp_path):
    run = RunFolder(shutil.copytree(unbroken, tmp_path / "run", symlinks=True))
    run.discard_after(STEPS - 1)
    manifest = atomic.read_record(path := run.latest() / atomic.MANIFEST, "stoker-model")
    del manifest["state"]["detector"]
    atomic.write_record(path, "stoker-model", manifest)
    train(data, run.path)
    assert_passed_the_block(run.path)


@pytest.mark.parametrize("enabled", [True, False])
def test_a_large_finite_gradient_is_learnt_from(unbroken, data, tmp_path, enabled):
    run, objective = RunFolder(shutil.copytree(unbroken, tmp_path / "run", symlinks=True)), CausalLMLoss.loss
    run.discard_after(STEPS - 1)

    def steep(self, model, hidden, batch):
        loss, count = objective(self, model, hidden, batch)
        return 1000 * loss - 999 * loss.detach(), count

    with patch.object(CausalLMLoss, "loss", steep):
        train(data, run.path, {"guard.enabled": enabled})
    last = read_jsonl(run.metrics)[-1]
    assert last["grad_norm"] > 100 and "skipped" not in last
    assert run.read()["settings"]["guard"]["enabled"] is enabled


def test_a_block_of_bad_data_at_the_very_end_is_undone(data, tmp_path):
    train(data, tmp_path, {"schedule.cooldown": 0}, block=((STEPS - 7) * BATCH, 200 * BATCH))
    (rollback,), spike = events(tmp_path, "rollback"), events(tmp_path, "spike")[0]
    assert rollback["to_step"] < STEPS - 7 and spike["step"] == STEPS - 6


def test_hard_batches_that_do_no_harm_change_nothing(data, tmp_path):
    """From step 30, every other batch has ten times the loss, and so ten times the gradient."""
    rows, objective, asked = Sampler.rows, CausalLMLoss.loss, []

    def noted(self, first, count):
        asked.append(first // BATCH)
        return rows(self, first, count)

    def hard(self, model, hidden, batch):
        loss, count = objective(self, model, hidden, batch)
        return loss * (10 if asked[-1] >= 30 and asked[-1] % 2 else 1), count

    with patch.object(Sampler, "rows", noted), patch.object(CausalLMLoss, "loss", hard):
        train(data, tmp_path / "guarded", block=(0, 0))
        assert len(asked) > STEPS  # it did check
        train(data, tmp_path / "plain", {"guard.enabled": False}, block=(0, 0))
    assert outcome(tmp_path / "guarded") == outcome(tmp_path / "plain")


def test_a_rollback_goes_no_further_than_the_start_of_an_extension(data, tmp_path):
    changes = {"schedule.cooldown": 0.25, "schedule.warmup": 0, "checkpoint.every_steps": 1000}
    changes["eval.every_steps"] = 1000
    train(data, tmp_path, changes, block=(0, 0), steps=60)
    train(data, tmp_path, changes, block=(46 * BATCH, 56 * BATCH), steps=STEPS)
    assert [event["to_step"] for event in events(tmp_path, "rollback")] == [45]
    assert read_jsonl(tmp_path / "metrics.jsonl")[:45] == read_jsonl(tmp_path / "finished-0000060/metrics.jsonl")[:45]


@pytest.mark.gpu
def test_a_rollback_with_the_graphed_step(data, tmp_path, capsys):
    train(data, tmp_path, {"train.device": "cuda", "model.width": 128, "optimizer.lr": 0.01})
    assert "in a CUDA graph" in capsys.readouterr().err and len(events(tmp_path, "rollback")) == 1
    assert_passed_the_block(tmp_path)
