"""A killed run, started again with the same command, ends as an unbroken one does."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import support
from forking import Fork, run_forked
from stoker.checkpoint.run_folder import RunFolder
from stoker.training.callbacks.checkpoint import daly_interval
from support import command, exhaustive, read_jsonl, run_cli, snapshot

SETTINGS = {
    "model.layers": 1,
    "model.dropout": 0.1,
    "model.context": 16,
    "train.batch_size": 8,
    "train.micro_batch_size": 5,
    "train.device": "cpu",
    "schedule.warmup": 0.3,
    "checkpoint.every_steps": 7,
    "eval.samples": 1,
    "data.val_max_bytes": 200,
}


def arguments(source, out, *more):
    flags = [f"--set={key}={value}" for key, value in SETTINGS.items()]
    run = ["--out", out, "--preset", "tiny", "--tokenizer", "char", "--steps", 60]
    return [str(each) for each in ("train", source, *run, *flags, *more)]


def await_step(step, run, alive):
    metrics = run / "metrics.jsonl"
    while alive() and not (metrics.exists() and metrics.read_bytes().count(b"\n") >= step):
        time.sleep(0.01)


def troubled(source, run, *more, **mishap):
    return [sys.executable, Path(__file__).with_name("troubled.py"), json.dumps(mishap), *arguments(source, run, *more)]


def train(source, run, *more, **mishap):
    done = run_forked(troubled(source, run, *more, **mishap))
    return done.returncode, done.stderr


def outcome(run):
    return support.outcome(run, "best/model.safetensors")


def last(kind, run):
    return RunFolder(run).last_event(kind)


@pytest.fixture(scope="module")
def unbroken(story, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken") / "run"
    assert train(story, run)[0] == 0
    return run


def test_signals_in_the_middle_of_steps(tmp_path, story, unbroken):
    run = tmp_path / "run"
    assert train(story, run, send=signal.SIGKILL, at=9)[0] == -signal.SIGKILL
    for step, number in ((16, signal.SIGINT), (24, signal.SIGTERM), (32, signal.SIGUSR1)):
        status, messages = train(story, run, send=number, at=step)
        stop = last("stop", run)
        assert (status, stop["reason"], RunFolder(run).latest().name) == (130, number.name, f"step-{step:07d}")
        assert f"Stopped and saved at step {stop['step']}" in messages
    assert f"Continuing from step {stop['step']}" in train(story, run)[1]
    assert outcome(run) == outcome(unbroken)


@pytest.mark.parametrize("number", [signal.SIGTERM, exhaustive(signal.SIGUSR1)])
def test_a_signal_saves_and_stops_two_ranks(number, tmp_path, story):
    run, errors = tmp_path / "run", tmp_path / "errors.txt"
    with errors.open("w") as stream:
        process = Fork(troubled(story, run, "--devices=2", "--steps=5000"), stderr=stream)
    try:
        await_step(2, run, lambda: process.poll() is None)
        process.send_signal(number)
        status, messages = process.wait(300), errors.read_text()
    finally:
        process.kill()
    step = last("stop", run)["step"]
    assert status == 130 and f"Stopped and saved at step {step}" in messages
    assert RunFolder(run).latest_intact().name == f"step-{step:07d}"


def test_a_damaged_checkpoint_falls_back_and_says_so(tmp_path, story, unbroken):
    run = shutil.copytree(unbroken, tmp_path / "run", symlinks=True)
    os.truncate(run / "latest/optimizer.safetensors", 9999)
    status, messages = train(story, run)
    assert status == 0 and "step-0000060.damaged-1. Falling back to step-0000056" in messages
    assert last("damaged", run)["step"] == 60
    assert outcome(run) == outcome(unbroken)


def test_too_little_disk_is_refused_before_training(tmp_path, story):
    huge = ["--steps=2B", "--set=checkpoint.keep_every=1"]
    status, messages = train(story, tmp_path / "run", *huge)
    assert status == 2 and "error: The checkpoints need" in messages and "Free some space" in messages
    assert not (tmp_path / "run").exists()


def test_a_write_that_fails_leaves_the_last_checkpoint_whole(tmp_path, story, unbroken):
    train(story, run := tmp_path / "run", send=signal.SIGTERM, at=20)
    before = snapshot(run / "checkpoints")
    status, messages = train(story, run, largest_file=150_000)
    assert status == 2 and "error: Cannot save step" in messages and "Earlier checkpoints are unharmed" in messages
    assert snapshot(run / "checkpoints") == before
    assert read_jsonl(run / "events.jsonl")[-1]["event"] == "failure"
    assert train(story, run)[0] == 0
    assert outcome(run) == outcome(unbroken)


def test_a_kill_after_the_last_save_still_ends_the_log(tmp_path, story, unbroken):
    run = shutil.copytree(unbroken, tmp_path / "run", symlinks=True)
    (run / "events.jsonl").write_text("".join((run / "events.jsonl").read_text().splitlines(keepends=True)[:-1]))
    (run / "report.html").unlink()
    assert "already finished" in train(story, run)[1]
    assert last("finish", run)["step"] == 60 and (run / "report.html").exists()


def test_repeating_a_finished_run_deletes_nothing(tmp_path, story, unbroken):
    run = shutil.copytree(unbroken, tmp_path / "run", symlinks=True)
    before = snapshot(run)
    assert "already finished" in train(story, run, "--set=checkpoint.keep=1")[1]
    assert snapshot(run) == before


def test_torchrun_may_start_a_single_rank(tmp_path, story, unbroken):
    given = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "none"}
    given |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    done = run_forked(command(*arguments(story, tmp_path / "run")), env=os.environ | given)
    assert done.returncode == 0, done.stderr
    assert outcome(tmp_path / "run") == outcome(unbroken)


def test_a_run_that_went_back_to_its_start_continues(tmp_path, story, unbroken):
    run = shutil.copytree(unbroken, tmp_path / "run", symlinks=True)
    RunFolder(run).discard_after(0)
    assert train(story, run)[0] == 0
    assert outcome(run) == outcome(unbroken)


@pytest.mark.parametrize("cost", [0.1, 10, 600, 3600, 20_000])
def test_the_interval_is_at_the_minimum_of_dalys_model(cost):
    """A unit of work takes M e^(R/M) (e^((τ + δ)/M) - 1) / τ. The time to restart, R, only scales that."""
    between = 10 * 3600

    def wall_time(interval):
        return between * np.expm1((interval + cost) / between) / interval

    intervals = np.geomspace(1, 2 * between, 200_000)
    ours, best = daly_interval(cost, between), intervals[wall_time(intervals).argmin()]
    assert ours == pytest.approx(best, rel=0.01)
    assert wall_time(ours) < 1.0001 * wall_time(best)


@pytest.mark.gpu
def test_a_graphed_run_continues_after_a_kill(tmp_path, story):
    def line(name):
        return arguments(
            story, tmp_path / name, "--set=train.device=cuda", "--steps=1500", "--set=checkpoint.every_steps=90"
        )

    unbroken = run_cli(*line("unbroken"))
    assert unbroken.returncode == 0 and "in a CUDA graph" in unbroken.stderr, unbroken.stderr
    with subprocess.Popen(command(*line("broken")), stderr=subprocess.DEVNULL) as process:
        await_step(400, tmp_path / "broken", lambda: process.poll() is None)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "Continuing from step" in run_cli(*line("broken")).stderr
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "unbroken")
