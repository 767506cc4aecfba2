import json
import math
import random
import shlex
from itertools import pairwise

import numpy as np
import pytest

import stoker
from stoker import StokerError, config
from stoker.cost_model import memory, shapes
from stoker.hardware.cards import CARDS, listed
from stoker.model import ModelSpec, active_count, parameter_count
from stoker.scaling.laws import CHINCHILLA, AdjustedLaw, kaplan_size
from stoker.training.recipe import Recipe
from stoker.training.settings import stack
from stoker.training.sizing import workload
from support import events, exhaustive, run_cli


def test_chinchillas_budget_gives_chinchilla():
    found = stoker.plan(flops="5.76e23", gpus=1024)
    assert (found.parameters, found.tokens) == pytest.approx((70e9, 1.4e12), rel=0.08)
    assert found.flops == pytest.approx(5.76e23, rel=1e-6)
    assert "--nnodes=128" in found.command
    assert found.failures == pytest.approx(found.hours * 1024 / (16384 * 54 * 24) * 419)
    assert kaplan_size(3.14e23) == pytest.approx(5.2e11, rel=0.02)  # GPT-3's 3,634 PF-days


def test_the_optimum_is_that_of_a_search():
    sizes = np.geomspace(1e7, 1e11, 4000)
    for unique in (math.inf, 2e9):
        outlook = AdjustedLaw(CHINCHILLA, unique)
        best = min(sizes, key=lambda size: outlook.loss(size, 1e21 / (6 * size)))
        assert outlook.size_within(1e21) == pytest.approx(best, rel=0.01)
    floorless = AdjustedLaw(CHINCHILLA._replace(E=0, power=0.2), 2e9)
    best = min(sizes, key=lambda size: floorless.loss(size, 1e21 / (6 * size)))
    assert floorless.size_within(1e21) == pytest.approx(best, rel=0.01)
    assert AdjustedLaw(CHINCHILLA, 1e9).loss(1e7, 4e9) == pytest.approx(CHINCHILLA.loss(1e7, 3.73e9), rel=1e-4)

    size = AdjustedLaw(CHINCHILLA, inference=1e12).size_within(1e21)
    law, loss = CHINCHILLA, CHINCHILLA.loss(size, 1e21 / (6 * size))
    able = sizes[law.loss(sizes, math.inf) < loss]
    tokens = (law.B / (loss - law.loss(able, math.inf))) ** (1 / law.beta)
    assert size == pytest.approx(able[np.argmin(6 * able * tokens + 2 * able * 1e12)], rel=0.01)
    assert size < law.best_size(1e21) / 2


@pytest.mark.parametrize("size", [1e5, 3e6, 1.24e8, 7e9, 7e10, 1e12])
def test_a_shape_has_the_size_that_was_asked(size):
    assert parameter_count(ModelSpec.parse(shapes.shape(size, {}))) == pytest.approx(size, rel=0.02)


@pytest.mark.parametrize(
    "model", [{"experts": {"count": 8}}, {"mixers": "mamba*7,attention"}, {"mixers": "mamba2", "feed_forwards": "none"}]
)
def test_so_has_one_of_other_kinds_of_layer(model):
    assert parameter_count(ModelSpec.parse(shapes.shape(1e8, model))) == pytest.approx(1e8, rel=0.05)
    assert active_count(ModelSpec.parse(shapes.shape(1e8, model, active=True))) == pytest.approx(1e8, rel=0.05)


def test_a_budget_buys_as_many_active_parameters_as_dense_ones():
    dense, sparse = (stoker.plan(flops=1e18, settings=more) for more in ({}, {"model.experts.count": 8}))
    assert sparse.tokens == pytest.approx(dense.tokens, rel=0.05) and sparse.parameters > 2 * dense.parameters
    assert "rougher" in " ".join(sparse.assumptions)


def test_a_card_is_known_by_any_spelling_of_its_memory():
    assert all(listed(key) is listed(card.name) is card for key, card in CARDS.items())
    for name in ("NVIDIA A100-SXM4-40GB", "A100 SXM4 40 GB", "a100-40", "A100 40G"):
        assert listed(name) is CARDS["a100-40gb"]
    assert listed("NVIDIA A100 80 GB") is CARDS["a100"] and listed("NVIDIA H100 80GB HBM3") is CARDS["h100"]


def test_budgets_are_spent_and_agree():
    by_dollars = stoker.plan(dollars="$500", price=2, gpus=8, data="10B")
    assert (by_dollars.dollars, by_dollars.hours) == pytest.approx((500, 500 / 16))
    by_time = stoker.plan(time="31h15m", gpus=8, data=1e10)
    assert (by_time.parameters, by_time.tokens) == (by_dollars.parameters, by_dollars.tokens)
    assert all(low < getattr(by_time, key) < high for key, (low, high) in by_time.ranges.items())
    assert "The text repeats" in by_time.as_text() and "--from HuggingFaceTB/SmolLM2" in by_time.as_text()
    short = stoker.plan(dollars=500, data="100M")
    assert short.tokens == 30 * 10**8 and short.dollars < 50
    assert "--from" not in stoker.plan(params="1B", tokens="30T", gpus=64).as_text()


@pytest.mark.parametrize("seed", [0, 1, 2, *map(exhaustive, range(3, 40))])
def test_the_command_has_settings_that_train_accepts_and_that_fit(seed):
    pick = random.Random(seed).choice
    gpu, gpus = pick(["h100", "a100-40gb", "rtx-4090"]), pick([1, 3, 4, 6, 24, 64])
    found = stoker.plan(flops=10.0 ** pick(range(16, 24)), gpu=gpu, gpus=gpus)
    words = shlex.split(found.command)
    values = dict(config.parse_assignment(after) for word, after in pairwise(words) if word == "--set")
    table = stack([config.nest(values), {"train": {"tokens": found.tokens}, "parallel": {"devices": gpus}}])
    settings = Recipe(table).choose(CARDS[gpu], values["model.vocab_size"], found.tokens)
    assert parameter_count(settings.model) == found.parameters
    assert sum(memory.peak(workload(settings, card=CARDS[gpu]))) == pytest.approx(1e9 * found.memory_gb)
    assert found.memory_gb < found.gpu_memory_gb


def test_the_command_runs_and_trains_what_was_planned(trained, tmp_path):
    asked = ["--params", "20k", "--tokens", "2,000", "--gpu", "local", "--set", "train.device=cpu"]
    found = json.loads(run_cli("plan", *asked, "--data", trained.path, "--json").stdout)
    assert found["hours"] > 0 and found["gpu"].startswith("CPU")
    words = [tmp_path / "run" if word == "run" else word for word in shlex.split(found["command"])[1:]]
    result = json.loads(run_cli(*words, "--json").stdout)
    assert result["parameters"] == found["parameters"] == events(tmp_path / "run", "start")[0]["parameters"]
    assert 0 <= found["tokens"] - result["tokens"] < found["batch_size"] * 64


def test_a_model_that_cannot_fit_is_told_what_would():
    with pytest.raises(StokerError, match=r"fit with --gpus 8 .* about --params [\d.]+[MB]") as refusal:
        stoker.plan(params="5B", tokens="100B", gpu="RTX 4090", gpus=1)
    assert stoker.plan(params="5B", tokens="100B", gpu="RTX 4090", gpus=8).gpus == 8
    smaller = str(refusal.value).split("--params ")[1].split()[0]
    assert not stoker.plan(params=smaller, tokens="20B", gpu="RTX 4090", gpus=1).host_memory_gb
    assert "offload=true" in stoker.plan(params="2B", tokens="40B", gpu="RTX 4090", gpus=1).command


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give a model"),
        ({"params": "seven"}, "--params needs a number"),
        ({"params": "7,5B"}, "--params needs a number"),
        ({"dollars": -5}, "--dollars needs a number above 0"),
        ({"flops": "1e99"}, "--flops must be between"),
        ({"flops": 1e3}, "less than one step"),
        ({"tokens": "1B", "time": "1h"}, "Give only one"),
        ({"params": "1B", "preset": "tiny"}, "Give only one"),
        ({"params": "1B", "gpu": "h101"}, "Did you mean h100"),
        ({"params": "1B", "gpus": 12}, "whole nodes"),
        ({"params": "1B", "data": "nowhere"}, "--data needs"),
        ({"params": "1B", "gpu": "a100", "settings": {"train.precision": "fp8"}}, "no FP8"),
        ({"params": "1B", "settings": {"model.widht": 3}}, "Did you mean 'model.width'"),
        ({"preset": "llama-1b", "gpus": 8, "settings": {"parallel.tensor": 3}}, "does not divide"),
        ({"params": "1B", "gpus": 2, "settings": {"parallel.tensor": "2", "train.micro_batch_size": 4096}}, "not fit"),
        ({"params": "1B", "settings": {"adapter.kind": "lora"}}, "from scratch"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(StokerError, match=message):
        stoker.plan(**options)
