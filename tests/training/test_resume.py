"""A killed run, started again with the same command, ends as an unbroken one does."""

import multiprocessing
import random
import signal
import subprocess
import time
from functools import partial

import pytest

import stoker
from support import command, run_cli, train_until_killed

SETTINGS = {
    "model.dropout": 0.1,
    "model.context": 16,
    "train.batch_size": 8,
    "train.micro_batch_size": 3,
    "train.device": "cpu",
    "schedule.warmup": 0.3,
    "checkpoint.every_steps": 4,
    "eval.every_steps": 6,
    "eval.samples": 1,
    "data.val_max_bytes": 200,
}


def outcome(run):
    files = ["latest/model.safetensors", "latest/optimizer.safetensors", "best/model.safetensors", "metrics.jsonl"]
    return [(run / name).read_bytes() for name in files]


def test_a_kill_before_any_change_on_disk(tmp_path, story):
    source = tmp_path / "short.txt"
    source.write_text(story.read_text(encoding="utf-8")[:2500], encoding="utf-8")  # so that epochs turn over
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["stoker.training"])

    options = {"preset": "tiny", "steps": 12, "tokenizer": "char", "settings": SETTINGS}

    def attempt(out, changes_allowed):
        process = processes.Process(target=train_until_killed, args=(source, out, options, changes_allowed))
        process.start()
        process.join()
        return process.exitcode

    assert attempt(tmp_path / "unbroken", -1) == 0
    moment = 0
    while (code := attempt(tmp_path / str(moment), moment)) != 0:
        assert code == -signal.SIGKILL
        assert attempt(tmp_path / str(moment), -1) == 0
        assert outcome(tmp_path / str(moment)) == outcome(tmp_path / "unbroken"), moment
        moment += 1
    assert moment > 50


def arguments(source, out):
    flags = [f"--set={key}={value}" for key, value in SETTINGS.items() if "every" not in key]
    return [
        "train",
        source,
        "--out",
        out,
        "--preset",
        "tiny",
        "--steps",
        300,
        "--set",
        "checkpoint.every_steps=7",
        *flags,
    ]


def signal_after(step, signum, source, out):
    hear_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job starts deaf to it
    process = subprocess.Popen(
        command(*arguments(source, out)), stderr=subprocess.PIPE, text=True, preexec_fn=hear_ctrl_c
    )
    metrics = out / "metrics.jsonl"
    while process.poll() is None and not (metrics.exists() and metrics.read_bytes().count(b"\n") >= step):
        time.sleep(0.002)
    process.send_signal(signum)
    return process.communicate()[1]


def test_signals_in_the_middle_of_steps(tmp_path, story):
    assert run_cli(*arguments(story, tmp_path / "unbroken")).returncode == 0
    run, steps = tmp_path / "broken", random.Random(0)
    signal_after(steps.randrange(10, 50), signal.SIGKILL, story, run)
    assert "Stopped and saved" in signal_after(steps.randrange(80, 120), signal.SIGINT, story, run)
    signal_after(steps.randrange(170, 200), signal.SIGKILL, story, run)
    assert "Continuing from step" in run_cli(*arguments(story, run)).stderr
    assert outcome(run) == outcome(tmp_path / "unbroken")


@pytest.mark.gpu
def test_a_graphed_run_continues(tmp_path, story, monkeypatch):
    options = {"preset": "tiny", "steps": 30, "settings": SETTINGS | {"train.device": "cuda"}}
    stoker.train(story, tmp_path / "unbroken", **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("stoker.training.hooks.Interruption.asked", True)
        stoker.train(story, tmp_path / "broken", **options)
    stoker.train(story, tmp_path / "broken", **options)
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "unbroken")
