"""Whole runs on several ranks, through `stoker.train` and the command line. Each launch does many things."""

import json
import os
import shutil
import socket
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

import stoker
from parallel.census import all_stages, expected_bytes
from parallel.starting import on_ranks
from stoker.checkpoint.run_folder import RunFolder
from stoker.config import parse_assignment
from stoker.interop import open_model
from stoker.parallel.context import LOOPBACK
from stoker.training.methods.pretrain import Pretraining
from support import DEEPSEEK, assert_near, events, exhaustive, only_in_test_all, prose, read_jsonl, run_cli

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")

STEPS, BREAK = 6, 3
# Muon, with dropout, whose masks also must not depend on the layout.
COMMON = {"train.device": "cpu", "model.dropout": 0.1, "model.context": 16, "train.batch_size": 8}
COMMON |= {"eval.samples": 0, "eval.every_steps": BREAK, "checkpoint.keep_every": BREAK, "report.tensorboard": False}
COMMON["train.micro_batch_size"] = 2
SAMPLING = ["tensor=2", "pipeline=2", "zero=3"]
CONTINUED = ["zero=0", "zero=1", "zero=2 offload=true", "pipeline=2 schedule=gpipe", *SAMPLING]
HALVES = {"bf16": "tensor=2", "fp16": "zero=2"}
SMALL = {"vocab_size": 64, "layers": 1, "width": 128, "context": 4}


def train(folder, name, layout="", more=None):
    asked = {f"parallel.{key}": value for key, value in map(parse_assignment, layout.split())}
    settings = COMMON | asked | (more or {})
    return stoker.train(Path(folder, "data"), Path(folder, name), preset="tiny", steps=STEPS, settings=settings)


def break_off(folder, name):
    """A copy of the unbroken run, as if that had died after its first checkpoint."""
    RunFolder(shutil.copytree(Path(folder, "unbroken"), Path(folder, name), symlinks=True)).discard_after(BREAK)


def on_four(ranks, folder):
    return asdict(train(folder, "unbroken", "zero=2"))


def on_two(ranks, folder):
    """It ends with an error inside one rank's step."""
    for layout in CONTINUED:
        if ranks.is_main:
            break_off(folder, layout)
        train(folder, layout, layout, {"eval.samples": int(layout in SAMPLING)})
    for precision, layout in HALVES.items():
        train(folder, precision, layout, {"train.precision": precision})
    Path(folder, f"state-{ranks.rank}.json").write_text(json.dumps(all_stages(ranks, SMALL)))
    if not ranks.is_main:
        Pretraining.loss = Mock(side_effect=torch.OutOfMemoryError)
    train(folder, "failing", "pipeline=2")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, seed, sentences in (("text", 0, 400), ("val", 1, 14)):
        (folder / f"{name}.txt").write_text(prose(seed, sentences), encoding="utf-8")
    options = {"val": folder / "val.txt", "vocab_size": 301, "workers": 1, "clean": "none"}
    stoker.prepare(folder / "text.txt", folder / "data", **options)
    return folder


def column(run, key):
    return [line[key] for line in read_jsonl(run / "metrics.jsonl")]


def assert_alike(run, reference):
    for key, tolerance in {"step": 0, "tokens": 0, "lr": 0, "loss": 1e-5, "grad_norm": 1e-3}.items():
        assert column(run, key) == pytest.approx(column(reference, key), rel=tolerance), (run.name, key)
    # A continued run has the events of both attempts, and the later one counts.
    ours, theirs = ({e["step"]: e["loss"] for e in events(each, "validation")} for each in (run, reference))
    assert len(ours) == 2 and ours == pytest.approx(theirs, rel=1e-5), run.name


def test_a_run_of_four_ranks_continues_in_any_layout(folder):
    """One test, because parallel workers would each repeat the launches of a shared fixture."""
    results = on_ranks(4, on_four, folder)
    with pytest.raises(stoker.StokerError, match=r"^rank 1 on .* ran out of memory.*Lower train\.micro_batch_size"):
        on_ranks(2, on_two, folder)
    break_off(folder, "alone")
    train(folder, "alone", more={"eval.samples": 1})
    single, unbroken = Path(train(folder, "single").path), folder / "unbroken"

    assert_alike(unbroken, single)
    assert results == [results[0]] * 4 and results[0]["steps"] == STEPS
    for devices, layouts in {2: CONTINUED, 1: ["alone"]}.items():
        for run in (folder / layout for layout in layouts):
            assert [(e["step"], e["devices"]) for e in events(run, "start")] == [(0, 4), (BREAK, devices)]
            assert_alike(run, unbroken)
    (sample,) = events(folder / "alone", "sample")
    assert sample["text"] and [events(folder / name, "sample")[0]["text"] for name in SAMPLING] == [sample["text"]] * 3
    for precision in HALVES:
        assert column(folder / precision, "loss") == pytest.approx(column(single, "loss"), rel=0.02)
        assert column(folder / precision, "loss") != pytest.approx(column(single, "loss"), rel=1e-6)
    for name, files in {"unbroken": 4, "tensor=2": 2}.items():
        assert len(list(RunFolder(folder / name).best().glob("model-*.safetensors"))) == files
        assert_read_like(folder / name, single, folder / "val.txt")
    states = [json.loads((folder / f"state-{rank}.json").read_text()) for rank in range(2)]
    for stage, measured in (pair for state in states for pair in enumerate(state)):
        assert measured["planned"] == pytest.approx(expected_bytes(stage, 2))
        assert measured["state"] == pytest.approx(expected_bytes(stage, 2), rel=0.01), stage


MIXTURE = {"model.experts": DEEPSEEK, "optimizer.even_neurons": True, "eval.samples": 1}
SHAMPOO = {"optimizer.kind": "shampoo", "optimizer.even_neurons": False, "optimizer.shampoo_block": 8}


def divided(ranks, folder, more):
    train(folder, "unbroken", "expert=2 zero=3", more)
    for name, layout in {"again": "expert=2", "gathered": "zero=2"}.items():
        if ranks.is_main:
            break_off(folder, name)
        train(folder, name, layout, more)
    train(folder, "divided", "expert=2 zero=2", more)
    train(folder, "fp16", "expert=2", more | {"train.precision": "fp16"})


@pytest.mark.parametrize("kind", [exhaustive("muon"), exhaustive("shampoo")])
def test_divided_experts_continue_in_other_layouts(kind, folder, tmp_path):
    more = MIXTURE | ({} if kind == "muon" else SHAMPOO)
    shutil.copytree(folder / "data", tmp_path / "data")
    single = Path(train(tmp_path, "single", more=more).path)
    RunFolder(shutil.copytree(single, tmp_path / "divided", symlinks=True)).discard_after(BREAK)
    on_ranks(2, divided, tmp_path, more)
    break_off(tmp_path, "alone")
    train(tmp_path, "alone", more=more)
    assert column(tmp_path / "fp16", "loss") == pytest.approx(column(single, "loss"), rel=0.02)
    weights = open_model(single).weights
    for run in (tmp_path / name for name in ("unbroken", "again", "gathered", "divided", "alone")):
        assert_alike(run, single)
        assert events(run, "sample")[-1]["text"] == events(single, "sample")[-1]["text"]
        assert len({str(read_jsonl(each / "vitals.jsonl")[-1]["expert_load"]) for each in (run, single)}) == 1
        for name, weight in open_model(run).weights.items():
            assert_near(weight, weights[name], 1e-3, name)


def assert_read_like(sharded, single, text):
    def read(run):
        exported = sharded.parent / f"{sharded.name} export of {run.name}"
        stoker.export(run, exported)
        model = stoker.load(run, device="cpu")
        written = model.generate("The", max_tokens=12, seed=0)
        return written, stoker.evaluate(model, text).loss, load_file(exported / "model.safetensors")

    ours, theirs = read(sharded), read(single)
    assert ours[:2] == (theirs[0], pytest.approx(theirs[1], rel=1e-5)) and ours[2].keys() == theirs[2].keys()
    for name, weight in theirs[2].items():
        assert_near(ours[2][name], weight, 1e-3, name)


def test_devices_with_the_default_recipe_and_a_time_budget(folder, tmp_path):
    flags = ["--devices", 2, "--device", "cpu", "--time", "1s", "--set", "eval.samples=0", "--json"]
    flags += ["--set", "report.tensorboard=false"]
    done = run_cli("train", folder / "data", "--out", tmp_path, *flags)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert column(tmp_path, "step") == list(range(1, result["steps"] + 1))
    assert result["val_loss"] == min(event["loss"] for event in events(tmp_path, "validation"))
    assert done.stderr.count("Layout: data 2 (ZeRO 1)") == 1


def test_a_ranks_crash_is_not_reported_as_a_users_error(folder, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os\nif 'RANK' in os.environ: os._exit(7)\n")
    flags = ["--preset=tiny", "--devices=2", "--device=cpu", "--set=parallel.restarts=0"]
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    done = run_cli("train", folder / "data", "--out", tmp_path / "run", *flags)
    assert done.returncode == 1 and "exited with status 7" in done.stderr, done.stderr


@only_in_test_all
def test_two_torchrun_nodes_train_from_raw_text(folder, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    program = ["-m", "stoker", "train", folder / "text.txt", "--val", folder / "val.txt", "--out", tmp_path / "run"]
    program += ["--preset=tiny", f"--steps={STEPS}", "--vocab-size=301", "--workers=1", "--clean=none", "--json"]
    program += [f"--set={key}={str(value).lower()}" for key, value in COMMON.items()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": os.environ | LOOPBACK}
    nodes = [subprocess.Popen([sys.executable, *torchrun, f"--node-rank={n}", *program], **pipes) for n in range(2)]
    try:
        (result, first), (nothing, second) = (node.communicate(timeout=300) for node in nodes)
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0], first + second
    assert (json.loads(result)["steps"], nothing) == (STEPS, "")
    assert "Data:" in first and "Data:" not in second
    assert [event["devices"] for event in events(tmp_path / "run", "start")] == [2]
    assert_alike(tmp_path / "run", Path(train(folder, tmp_path / "single").path))
