import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from papers import PAPERS
from stoker import StokerError
from stoker.kernels import normuon_scale
from stoker.model import parameter_table
from stoker.optim import Optimizer, OptimizerSettings, Schedule, optimizer_state_bytes
from stoker.optim.loss_scale import LossScale
from stoker.optim.rule import ElementwiseRule
from stoker.optim.rules.muon import orthogonalize
from stoker.registry import OPTIMIZERS
from support import DEVICE, assert_near, random_weights, small_spec


@pytest.mark.parametrize("kind", ["adamw", "muon"])
@pytest.mark.parametrize("sizes", [{"kv_heads": 2}, {"width": 18, "heads": 3, "hidden": 7}], ids=["grouped", "odd"])
def test_updates_match_torch_optim(kind, sizes):
    """With clipping, a changing rate and accumulation. The oracle sees Q, K, V, gate and up apart."""
    spec = small_spec("llama", bias=True, init="gpt2", **sizes)
    table, start = parameter_table(spec), random_weights(spec)
    settings = OptimizerSettings(kind=kind, lr=0.02, adamw_lr=0.02, weight_decay=0.3, clip=5.0)
    ours = Optimizer(table, settings, DEVICE, torch.float32)
    ours.load(start.items())

    theirs = {name: [part.double() for part in start[name].split(table[name].segments)] for name in table}
    by_muon = {name for name, info in table.items() if kind == "muon" and info.role == "matrix"}
    groups = [{"params": theirs[n], "weight_decay": 0.3 * (start[n].dim() == 2)} for n in table if n not in by_muon]
    oracles = [torch.optim.AdamW(groups, betas=(0.9, 0.95))]
    if by_muon:
        oracles.append(torch.optim.Muon([part for name in by_muon for part in theirs[name]], weight_decay=0.3))

    for step, (rate, size) in enumerate([(0.5, 1.0), (1.0, 0.01), (0.8, 3.0), (0.1, 0.1)], 1):
        halves = [{name: size * torch.randn(info.shape) for name, info in table.items()} for _ in range(2)]
        for index, half in enumerate(halves):
            ours.accumulate({name: grad.to(DEVICE) for name, grad in half.items()}, first=index == 0)
        norm = ours.update(*(torch.tensor(float(value), device=DEVICE) for value in (rate, step, 4)))

        for name, parts in theirs.items():
            mean = (halves[0][name] + halves[1][name]).double() / 4
            for part, grad in zip(parts, mean.split(table[name].segments), strict=True):
                part.grad = grad.clone()
        assert_near(norm, torch.nn.utils.clip_grad_norm_([p for ps in theirs.values() for p in ps], 5.0), 1e-5)
        for oracle in oracles:
            for group in oracle.param_groups:
                group["lr"] = 0.02 * rate
            oracle.step()

    for name, parts in theirs.items():  # torch's Muon iterates in bf16
        moved = ours.master[name].cpu() - start[name]
        assert_near(moved, torch.cat(parts) - start[name], 0.05 if name in by_muon else 2e-5, name)


@pytest.mark.parametrize("shape", [(3, 40, 90), (2, 90, 40)])
def test_orthogonalisation_is_the_polynomial_of_the_singular_values(shape):
    x = torch.randn(shape, dtype=torch.float64)
    u, values, vh = torch.linalg.svd(x, full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    assert_near(orthogonalize(x), u * values[:, None] @ vh, 1e-10)
    assert not orthogonalize(torch.zeros(shape)).any()


def test_polar_express_brings_even_small_singular_values_nearer_to_one():
    u, _, vh = torch.linalg.svd(torch.randn(1, 200, 200, dtype=torch.float64))
    x = u * torch.logspace(-2, 0, 200, dtype=torch.float64) @ vh
    plain, express = (torch.linalg.svdvals(orthogonalize(x, on)) for on in (False, True))
    assert (express - 1).abs().max() < 0.16 < 0.3 < (plain - 1).abs().max()


@pytest.mark.parametrize("tall", [True, False])
def test_evening_out_equals_the_neurons_and_keeps_the_norm(tall):
    x = torch.randn(3, 40, 9, dtype=torch.float64) * torch.rand(3, 40, 1)
    even = normuon_scale(x if tall else x.mT, torch.zeros(120, dtype=torch.float64))
    assert_near((even if tall else even.mT).norm(dim=2), x.norm(dim=(1, 2))[:, None].expand(3, 40) / 40**0.5, 1e-9)


def test_muon_with_every_refinement_follows_a_plain_loop():
    """The loop takes one head or matrix at a time, so it checks the flat layout. A reload midway loses nothing."""
    spec = small_spec("qk-norm")
    table, weights = parameter_table(spec), random_weights(spec)
    refined = {"polar_express": True, "split_heads": True, "even_neurons": True, "momentum_warmup": 4}
    settings = OptimizerSettings(lr=0.1, weight_decay=0.5, gain_lr=0.3, adamw_decay=7.0, clip=0, **refined)
    ours, state, start = Optimizer(table, settings, DEVICE, torch.float32), {}, random_weights(spec)
    ours.load(weights.items())
    for step, beta in enumerate([0.875, 0.9, 0.925, 0.95, 0.95], 1):
        grads = {name: torch.randn(info.shape) for name, info in table.items()}
        ours.accumulate({name: grad.to(DEVICE) for name, grad in grads.items()}, first=True)
        ours.update(*(torch.tensor(float(value), device=DEVICE) for value in (1, step, 1)))
        if step == 1:  # Adam's first step is the rate times the gradient's sign
            assert_near(ours.master["norm.weight"], start["norm.weight"] - 0.3 * grads["norm.weight"].sign(), 1e-5)
            head = start["head.weight"] * (1 - 0.004 * 7) - 0.004 * grads["head.weight"].sign()
            assert_near(ours.master["head.weight"], head, 1e-5)
        saved, ours = ours, Optimizer(table, settings, DEVICE, torch.float32)
        ours.load(saved.master.items())
        for name, moment in saved.state.items():
            ours.state[name].copy_(moment)
        for name in (name for name, info in table.items() if info.role == "matrix"):
            rows = spec.head_size if "qkv" in name else table[name].segments
            for part, (w, g) in enumerate(zip(weights[name].split(rows), grads[name].split(rows), strict=True)):
                mean, neurons = state.setdefault((name, part), (torch.zeros_like(w), torch.zeros(max(w.shape))))
                direction = orthogonalize(g.lerp(mean.lerp_(g, 1 - beta), beta)[None], polar_express=True)
                w.mul_(0.95).sub_(normuon_scale(direction, neurons)[0], alpha=0.1 * max(1, len(w) / w.shape[1]) ** 0.5)
    for name in {name for name, _ in state}:
        assert_near(ours.master[name], weights[name], 1e-3, name)


@pytest.mark.parametrize("kind", PAPERS)
def test_lamb_and_shampoo_follow_their_papers(kind):
    """A tensor of zeros has to move too."""
    spec = small_spec("llama", bias=True, kv_heads=2, hidden=40)
    settings = OptimizerSettings(kind=kind, lr=0.02, weight_decay=0.3, shampoo_block=16, shampoo_every=3)
    ours, paper = Optimizer(parameter_table(spec), settings, DEVICE, torch.float32), PAPERS[kind](spec, settings)
    paper.weights["blocks.0.mixer.out.weight"].zero_()
    start = {name: weight.clone() for name, weight in paper.weights.items()}
    ours.load(start.items())
    for step in range(1, 9):
        grads = {name: torch.randn(weight.shape) * 0.1 ** (step % 4) for name, weight in start.items()}
        ours.accumulate({name: grad.to(DEVICE) for name, grad in grads.items()}, first=True)
        ours.update(*(torch.tensor(float(value), device=DEVICE) for value in (1 / step, step, 2)))
        paper.step({name: grad.double() / 2 for name, grad in grads.items()}, 1 / step)
    for name, weight in paper.weights.items():
        assert_near(ours.master[name].cpu() - start[name], weight - start[name], 1e-4 if kind == "lamb" else 3e-3, name)


@pytest.mark.parametrize("kind", ["adamw", "muon", "lamb", "shampoo"])
@pytest.mark.parametrize("offload", [False, True])
def test_a_gradient_past_the_limit_or_not_finite_changes_nothing(kind, offload):
    spec = small_spec("gpt2")
    ours = Optimizer(parameter_table(spec), OptimizerSettings(kind=kind), DEVICE, torch.float32, offload=offload)
    ours.load(random_weights(spec).items())
    states = []
    for size in (1e-3, 1.0, math.inf, math.nan, 1e-3):
        ours.accumulate({name: torch.randn_like(w) * size for name, w in ours.weights.items()}, first=True)
        ours.update(*(torch.tensor(value, device=DEVICE) for value in (1.0, 1.0, 1.0, 5.0)))
        states.append(torch.cat([t.flatten().cpu() for t in (*ours.weights.values(), *ours.state.values())]))
    assert [torch.equal(state, states[0]) for state in states] == [True, True, True, True, False]


def test_master_weights_keep_steps_that_bf16_would_lose():
    table = parameter_table(small_spec("llama"))
    optimizer = Optimizer(table, OptimizerSettings(kind="adamw", lr=1e-4), DEVICE, torch.bfloat16)
    optimizer.load((name, torch.ones(info.shape)) for name, info in table.items())
    for step in range(1, 101):
        optimizer.accumulate({name: torch.ones_like(w) for name, w in optimizer.weights.items()}, first=True)
        optimizer.update(*(torch.tensor(float(value), device=DEVICE) for value in (1, step, 1)))
    assert optimizer.master["norm.weight"][0].item() == pytest.approx(0.99, abs=1e-5)
    assert all(torch.equal(optimizer.weights[name], master.bfloat16()) for name, master in optimizer.master.items())


def test_the_loss_scale_follows_pytorchs(monkeypatch):
    monkeypatch.setattr("stoker.optim.loss_scale._STEPS_TO_DOUBLE", 3)
    ours, theirs = LossScale(torch.device("cpu")), torch.amp.GradScaler("cpu", growth_interval=3)
    weight = torch.zeros(1, requires_grad=True)
    sgd = torch.optim.SGD([weight])
    for finite in (outcomes := torch.rand(60) < 0.8):
        sgd.zero_grad()
        theirs.scale(weight.sum() * (1 if finite else math.inf)).backward()
        theirs.step(sgd)
        theirs.update()
        ours.adjust(finite)
        assert ours.scale == theirs.get_scale()
    assert ours.skipped == (~outcomes).sum()


def test_schedules():
    linear = [Schedule(warmup=0.2, cooldown=0.4).rate(step, 10) for step in range(1, 11)]
    assert linear == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    cosine = [Schedule(kind="cosine", warmup=0, floor=0.1).rate(step, 10) for step in range(1, 11)]
    assert cosine == pytest.approx([0.1 + 0.45 * (1 + math.cos(math.pi * done / 10)) for done in range(10)])


@given(st.sampled_from(["linear", "cosine"]), st.floats(0, 1), st.floats(0, 1), st.integers(1, 200))
def test_every_schedule_rises_to_its_peak_and_falls(kind, warmup, cooldown, steps):
    rates = [Schedule(kind=kind, warmup=warmup, cooldown=cooldown).rate(step, steps) for step in range(1, steps + 1)]
    peak = rates.index(1)
    assert min(rates) > 0
    assert rates == sorted(rates[:peak]) + sorted(rates[peak:], reverse=True)


def test_a_users_rule_needs_only_its_state_and_its_update(monkeypatch):
    class Unfinished(ElementwiseRule):
        default_lr = 0.5
        state_names = ("sum",)

    class Momentum(Unfinished):
        def update(self, buffers, inputs):
            for group in self.groups:
                total = self.flat_state["sum"][group.span].add_(buffers.grad[group.span] * inputs.grad_scale)
                buffers.descend(group.span, total, inputs.lr_scale, group.spec.lr, group.spec.weight_decay)

    monkeypatch.setattr(OPTIMIZERS, "_parts", {"unfinished": Unfinished, "momentum": Momentum} | dict(OPTIMIZERS))
    with pytest.raises(StokerError, match="lacks these methods of a Rule: update"):
        OptimizerSettings(kind="unfinished")
    table = parameter_table(small_spec("llama"))
    ours = Optimizer(table, OptimizerSettings(kind="momentum", clip=0), DEVICE, torch.float32)
    for step in (1, 2):
        ours.accumulate({name: torch.ones_like(weight) for name, weight in ours.weights.items()}, first=True)
        ours.update(*(torch.tensor(float(value), device=DEVICE) for value in (1, step, 1)))
    assert (ours.master["norm.weight"] == -1.5).all() and (ours.state["norm.weight.sum"] == 2).all()


@pytest.mark.parametrize("kind", ["adamw", "muon", "lamb", "shampoo"])
def test_a_rule_declares_the_bytes_that_it_holds(kind):
    table = parameter_table(small_spec("llama", bias=True))
    settings = OptimizerSettings(kind=kind, even_neurons=True, shampoo_block=16)
    state = Optimizer(table, settings, DEVICE, torch.float32).state
    assert optimizer_state_bytes(table, settings) == sum(tensor.nbytes for tensor in state.values())


def test_a_probe_leaves_no_trace_in_the_state_that_skipped_steps_change():
    spec = small_spec("llama")
    ours = Optimizer(parameter_table(spec), OptimizerSettings(even_neurons=True), DEVICE, torch.float16)
    ours.load(random_weights(spec).items())
    ours.accumulate({name: torch.randn_like(weight) for name, weight in ours.master.items()}, first=True)
    one = torch.ones((), device=DEVICE)
    ours.update(one, one, one)
    before = {name: tensor.clone() for name, tensor in (ours.master | ours.state).items()}
    with ours.preserving_state():
        ours.update(one, 2 * one, one, skip_above_norm=0.0)
        assert not torch.equal(ours.state["loss_scale"], before["loss_scale"])
    torch.testing.assert_close(ours.master | ours.state, before, rtol=0, atol=0)
