"""Mixtures of experts: their losses and their bias against the papers' formulas, and in training."""

import math

import pytest
import torch

import stoker
from parallel.layouts import Samples, unequal_labels
from stoker import StokerError, config
from stoker.checkpoint.run_folder import RunFolder
from stoker.model import (
    LayerContext,
    ModelSpec,
    RouterStats,
    active_count,
    flops_per_token,
    parameter_count,
    parameter_table,
)
from stoker.model.view import FullSequenceView
from stoker.optim import OptimizerSettings
from stoker.training.settings import RunSettings
from stoker.training.trainer import Trainer
from stoker.training.warmup import time_steps
from support import DEVICE, assert_near, outcome, random_model, random_weights, read_jsonl, small_spec


def stats_for(spec, weights):
    return RouterStats(weights, torch.zeros(spec.layers, spec.experts.count, dtype=torch.float64))


def test_mixtral_has_the_published_sizes():
    sizes = {"vocab_size": 32000, "layers": 32, "width": 4096, "heads": 32, "kv_heads": 8, "hidden": 14336}
    spec = ModelSpec.parse(config.preset("mixtral")["model"] | sizes)
    assert (parameter_count(spec), active_count(spec)) == (46_702_792_704, 12_879_925_248)
    dense = ModelSpec.parse(sizes | {"context": 2048, "hidden": 2 * 14336})
    assert flops_per_token(spec) == flops_per_token(dense) + 6 * 32 * 8 * 4096
    rules = OptimizerSettings().rule.group_specs(
        parameter_table(spec)["blocks.0.feed_forward.up.weight"], OptimizerSettings()
    )
    assert [rule.matrix for rule in rules] == [(14336, 4096)] * 16


@pytest.mark.parametrize("name", ["mixtral", "deepseek"])
def test_the_backward_pass_adds_the_papers_losses_and_the_result_lacks_them(name):
    model = random_model(small_spec(name), dtype=torch.float64)
    mixture, experts = model.blocks[1].feed_forward, model.spec.experts
    x, weights = torch.randn(3, 24, 32, dtype=torch.float64), torch.zeros(3, 24, dtype=torch.float64)
    weights[0], weights[1, 5:14] = 0.5, 0.5
    plain = total = mixture(x, LayerContext(FullSequenceView(None))).square().sum()
    loads = 0
    for tokens in (x[0], x[1, 5:14]):
        logits = tokens @ mixture.router.weight.T
        scores = logits.sigmoid() if name == "deepseek" else logits.exp()
        best = (scores + (mixture.balance if name == "deepseek" else 0)).topk(experts.active).indices
        load = best.flatten().bincount(minlength=experts.count).double()
        balance = experts.count * load / load.sum() @ (scores / scores.sum(1, keepdim=True)).mean(0)
        z_loss = logits.exp().sum(1).log().square().mean()
        total, loads = total + 0.5 * len(tokens) * (0.01 * balance + 0.001 * z_loss), loads + load
    stats = stats_for(model.spec, weights)
    ours = mixture(x, LayerContext(FullSequenceView(None), router_stats=stats)).square().sum()
    assert ours == plain
    wanted, gradient = (torch.autograd.grad(each, mixture.router.weight)[0] for each in (total, ours))
    assert_near(gradient, wanted, 1e-12)
    assert stats.loads[1].equal(loads) and not stats.loads[0].any()


def test_a_capacity_drops_the_last_to_come_and_only_in_training():
    model, x = random_model(small_spec("switch")), torch.randn(2, 24, 32)
    mixture = model.blocks[1].feed_forward
    whole = mixture(x, LayerContext(FullSequenceView(None)))
    limited = mixture(x, LayerContext(FullSequenceView(None), router_stats=stats_for(model.spec, torch.ones(2, 24))))
    gates, chosen = mixture.router(x).softmax(-1).max(-1)
    kept = torch.tensor([[row[: at + 1].count(row[at]) <= 6 for at in range(24)] for row in chosen.tolist()])
    assert not kept.all() and whole.any(-1).all()
    assert_near(limited, whole * kept[..., None], 1e-6)
    up, down = (layer.weight.chunk(4)[chosen[0, 0]] for layer in (mixture.up, mixture.down))
    assert_near(whole[0, 0], gates[0, 0] * down @ (up @ x[0, 0]).relu().square(), 1e-5)


def one_step(spec, damage=1.0, **train):
    """Its result, and the trainer after it."""
    train = {"batch_size": 6, "precision": "fp32", "device": DEVICE.type} | train
    settings = RunSettings.parse({"model": spec.model_dump(), "train": train})
    trainer = Trainer(settings, Samples(settings.model), DEVICE, unequal_labels)
    weights = random_weights(settings.model)
    trainer.optimizer.load(
        (name, weight * damage if name == "norm.weight" else weight) for name, weight in weights.items()
    )
    return trainer.next_step(0.5, 6).clone(), trainer


@pytest.mark.parametrize("name", ["switch", "deepseek"])
def test_a_step_does_not_depend_on_how_it_is_cut_or_recomputed(name):
    result, whole = one_step(small_spec(name))
    loads = whole.expert_loads.cpu()
    for train in ({"micro_batch_size": 1, "recompute": "full"}, {"micro_batch_size": 4, "recompute": "selective"}):
        other, cut = one_step(small_spec(name), **train)
        assert_near(other, result, 1e-5)
        assert cut.expert_loads.cpu().equal(loads)
        for key, grad in whole.optimizer.grads.items():
            assert_near(cut.optimizer.grads[key], grad, 1e-5, key)


def test_the_routers_losses_follow_the_loss_scale(monkeypatch):
    monkeypatch.setattr("stoker.optim.loss_scale._FIRST_SCALE", 16.0)
    name, grads = "blocks.1.feed_forward.router.weight", []
    for precision in ("fp32", "fp16"):
        spec = small_spec("mixtral", experts={"count": 2, "hidden": 8, "z_loss": 1.0})
        grad = one_step(spec, precision=precision)[1].optimizer.grads
        grads.append(grad[name] / grad["head.weight"].norm())
    assert_near(*grads, 0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mixtral", "switch", "deepseek"])
def test_graphed_steps_repeat_the_eager_ones_bit_for_bit(name):
    ends, spec = [], small_spec(name, width=256, context=512)
    for graphed in (True, False):
        _, trainer = one_step(spec, precision="bf16", cuda_graph=graphed)
        time_steps(trainer, 3)
        ends.append([*trainer.optimizer.master.values(), trainer.expert_loads.cpu()])
    assert all(map(torch.equal, *ends))


def test_the_bias_steps_against_the_load_unless_the_step_is_skipped():
    name, (_, trainer) = "blocks.1.feed_forward.balance", one_step(small_spec("deepseek"), micro_batch_size=2)
    before, load = random_weights(trainer.settings.model)[name], trainer.expert_loads.cpu()[1].float()
    signs = (load.mean() - load).sign()
    assert signs.sum()  # or the biases would keep their mean by chance
    assert_near(trainer.optimizer.master[name], before + 0.5 * 0.01 * (signs - signs.mean()), 1e-6)
    assert one_step(trainer.settings.model, damage=math.nan)[1].optimizer.master[name].cpu().equal(before)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"model.experts.active": 4}, "Set model.experts.count too"),
        ({"model.experts.count": 4, "model.feed_forwards": "none"}, "Add experts to model.feed_forwards"),
        ({"model.experts.count": 4, "model.experts.active": 5}, "at least model.experts.active=5"),
        ({"model.experts.count": 4, "model.hidden": 100}, "model.hidden to be a multiple of 8"),
        ({"model.experts.count": 4, "train.precision": "fp8"}, "model.feed_forwards=experts"),
        ({"parallel.expert": 2, "parallel.devices": 2}, "a model without experts"),
        ({"model.experts.count": 6, "parallel.expert": 4, "parallel.devices": 4}, "--set parallel.expert=2"),
        ({"model.experts.count": 4, "parallel.expert": 2}, "--devices 2"),
        ({"model.experts.count": 4, "parallel.expert": 2, "parallel.zero": 0}, "Leave out parallel.zero=0"),
    ],
)
def test_settings_that_do_not_go_together(story, tmp_path, settings, said):
    with pytest.raises(StokerError, match=said):
        stoker.train(story, tmp_path / "run", preset="tiny", settings=settings)
    assert not (tmp_path / "run").exists()


def test_a_run_balances_its_experts_reports_them_and_resumes(story, tmp_path):
    experts = {"count": 4, "hidden": 16, "shared": 1, "scores": "sigmoid", "bias_step": 0.01, "balance_loss": 0}
    model = {"layers": 2, "width": 32, "context": 16, "feed_forwards": "dense,experts", "experts": experts}
    settings = {"model": model, "train.batch_size": 16, "eval.samples": 0, "data.val_max_bytes": 400}
    settings |= {"checkpoint.keep_every": 20, "report.tensorboard": False, "report.vitals_every": 10}

    def train():
        return stoker.train(story, tmp_path, preset="tiny", steps=30, tokenizer="char", settings=settings)

    assert train().val_loss < math.log(34) - 0.5
    first, (dense, load) = outcome(tmp_path), read_jsonl(tmp_path / "vitals.jsonl")[-1]["expert_load"]
    assert dense is None and sum(load) == pytest.approx(4, abs=1e-3) and min(load) > 0.25
    assert "Expert load" in (tmp_path / "report.html").read_text()
    RunFolder(tmp_path).discard_after(20)
    train()
    assert outcome(tmp_path) == first and stoker.load(tmp_path).generate("The", max_tokens=5)
