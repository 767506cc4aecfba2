"""The lines of vitals.jsonl against direct measurements, and alike in every layout."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
import torch
from safetensors.torch import load_file

import stoker
from parallel.starting import on_ranks
from stoker import kernels
from stoker.model import layer_of
from stoker.optim import Optimizer
from stoker.parallel.parallelize import ParallelModel
from stoker.training.callbacks import monitor
from stoker.training.callbacks.monitor import EnergyMeter, Stragglers, probe_seconds
from stoker.training.layer_stats import attention_logits
from stoker.training.settings import RunSettings
from support import DEVICE, GPU, assert_near, random_model, read_jsonl, small_spec

SETTINGS = {
    "model.context": 16,
    "model.init": "gpt2",
    "model.tied_head": True,
    "model.qk_norm": True,
    "model.dropout": 0.1,
    "optimizer.kind": "adamw",
    "train.batch_size": 4,
    "train.precision": "fp32",
    "report.vitals_every": 2,
    "eval.samples": 0,
    "data.val_max_bytes": 100,
}
LAYERS = ("gradient", "update", "attention_logit")
LAYOUTS = [{"parallel.zero": 0}, {"parallel.zero": 3}, {"parallel.tensor": 2}, {"parallel.pipeline": 2}]


def train(source, out, changes):
    stoker.train(source, out, preset="tiny", steps=6, tokenizer="char", settings=SETTINGS | changes)
    return read_jsonl(log) if (log := Path(out) / "vitals.jsonl").exists() else []


def layer_norms(tensors):
    layers = [[tensor.flatten() for name, tensor in tensors.items() if layer_of(name) == layer] for layer in (0, 1)]
    return torch.stack([torch.cat(layer).norm() for layer in layers]).cpu()


def test_the_lines_are_right_and_change_no_bit(story, tmp_path, monkeypatch):
    update, seen = Optimizer.update, []

    def watched(optimizer, rate, step, divisor, *rest):
        seen.append(layer_norms(optimizer.grads) / divisor.cpu())
        return update(optimizer, rate, step, divisor, *rest)

    lines = train(story, tmp_path / "a", {"checkpoint.keep_every": 1})
    assert [line["step"] for line in lines] == [2, 4, 6]
    assert all(line["tokens_per_second"] > 0 and line["memory_gib"] > 0 for line in lines)
    assert GPU or lines[-1]["joules"] is None
    before, after = (load_file(tmp_path / f"a/checkpoints/step-000000{step}/model.safetensors") for step in (3, 4))
    change = layer_norms({name: after[name] - before[name] for name in before}) / layer_norms(before)
    assert_near(torch.tensor(lines[1]["update"]), change, 0.05)

    monkeypatch.setattr(monitor.SystemMonitor, "on_sync", lambda *_: None)
    monkeypatch.setattr(monitor.SystemMonitor, "should_sync", lambda *_: False)
    assert not train(story, tmp_path / "b", {})
    for name in ("latest/model.safetensors", "latest/optimizer.safetensors", "metrics.jsonl"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()
    monkeypatch.setattr(Optimizer, "update", watched)
    train(story, tmp_path / "c", {"train.cuda_graph": False, "kernels": "reference"})
    assert_near(torch.tensor(lines[-1]["gradient"]), seen[-1], 1e-2 if GPU else 1e-3)


@pytest.mark.parametrize("name", ["gpt2", "llama-3", "window"])
def test_the_largest_attention_logit_is_among_the_visible_pairs(name, monkeypatch):
    spec, ids, expected, attend = small_spec(name), list(range(3, 15)), [], kernels.attend

    def watched(qkv, kv_heads, **options):
        heads, (q, k) = spec.heads, qkv[0].double().cpu().split([spec.heads, 2 * kv_heads], dim=1)
        pairs = [(i, j) for i in range(12) for j in range(i + 1) if i - j < (spec.window or 12)]
        dots = [q[i, head] @ k[j, head * kv_heads // heads] for i, j in pairs for head in range(heads)]
        expected.append(max(dots) / math.sqrt(spec.head_size))
        return attend(qkv, kv_heads, **options)

    monkeypatch.setattr(kernels, "attend", watched)
    model = ParallelModel(spec, [random_model(spec, DEVICE)], None, DEVICE, False)
    next_logits = model.next_logits
    model.next_logits = lambda ids: next_logits([*ids, *[0] * (spec.context - len(ids))])  # as a GPU pads them
    found = attention_logits(model, ids)
    assert_near(torch.from_numpy(found), torch.stack(expected), 1e-3)


def every_layout(ranks, source, out):
    """On each of two ranks. The second seems ten times slower in the last run."""
    for index, layout in enumerate(LAYOUTS):
        if layout is LAYOUTS[-1] and ranks.rank:
            monitor.probe_seconds = lambda *arguments: 10 * probe_seconds(*arguments)
        train(source, f"{out}/{index}", layout | {"train.device": "cpu"})


def test_every_layout_gives_the_same_lines_and_a_slow_rank_is_named(story, tmp_path):
    alone = train(story, tmp_path / "alone", {"train.device": "cpu"})
    on_ranks(2, every_layout, story, tmp_path)
    for index, layout in enumerate(LAYOUTS):
        for ours, true in zip(read_jsonl(tmp_path / f"{index}/vitals.jsonl"), alone, strict=True):
            for name, tolerance in zip(LAYERS, (1e-3, 0.05, 1e-3), strict=True):
                assert_near(torch.tensor(ours[name]), torch.tensor(true[name]), tolerance, f"{name} {layout}")
        slow = [event for event in read_jsonl(tmp_path / f"{index}/events.jsonl") if event["event"] == "slow_rank"]
        assert [(event["step"], event["rank"]) for event in slow] == [(6, 1)] * (layout is LAYOUTS[-1])


def test_offload_leaves_out_only_the_gradient(story, tmp_path):
    line = train(story, tmp_path, {"parallel.offload": True})[-1]
    assert [bool(line[name]) for name in LAYERS] == [False, True, True]


def test_the_interval_follows_the_work_of_a_step():
    def chosen(steps, **model):
        settings = RunSettings.parse({"model": {"vocab_size": 32768, "context": 2048} | model})
        return monitor.interval(settings, steps)

    small, large = {"layers": 2, "width": 64}, {"layers": 16, "width": 2048}
    assert [chosen(steps, **small) for steps in (5, 120, 10**6)] == [1, 10, 1000]
    assert 15 < chosen(10**6, **large) < 40


def test_only_a_rank_that_stays_slow_is_named_and_only_once():
    stragglers, slow, even = Stragglers(torch.device("cpu")), [1.0, 1.1, 4.2], [1.0, 1.1, 2.0]
    named = [stragglers.newly_slow(seconds) for seconds in (slow, slow, even, slow, slow, slow, slow)]
    assert named == [{}] * 5 + [{2: 4.0}, {}]


def test_energy_is_the_difference_of_the_drivers_counter(monkeypatch):
    readings = iter([5_000, 7_500, None, 9_000, 9_500, 100])

    def read(handle):
        assert handle == "card"
        if (reading := next(readings)) is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return reading

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", {"GPU-abc": "card"}.get)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", read)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="abc"))
    meter = EnergyMeter(torch.device("cuda"))
    assert json.dumps([meter.joules() for _ in range(5)]) == "[2.5, NaN, NaN, 0.5, NaN]"


def test_energy_is_unknown_for_a_card_that_nvml_does_not_know(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="abc"))
    assert math.isnan(EnergyMeter(torch.device("cuda")).joules())


@pytest.mark.gpu
def test_a_gpu_reports_its_energy_and_its_speed():
    meter, seconds = EnergyMeter(DEVICE), [probe_seconds(DEVICE, torch.float16) for _ in range(400)]
    assert 1 < meter.joules() < 10**4
    assert 0 < min(seconds) < sorted(seconds)[300] < 1.5 * min(seconds)
