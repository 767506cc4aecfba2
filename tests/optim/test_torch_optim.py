"""A registered `torch.optim.Optimizer` class. The oracle is the same class on plain parameters."""

import inspect
import math
from pathlib import Path

import pytest
import torch

from parallel.starting import on_ranks
from stoker import StokerError
from stoker.checkpoint.bundle import open_checkpoint
from stoker.checkpoint.manager import CheckpointManager
from stoker.checkpoint.run_folder import RunFolder
from stoker.model import parameter_table
from stoker.optim import Optimizer, OptimizerSettings, optimizer_state_bytes
from stoker.parallel import ParallelSettings
from stoker.parallel.dims import ParallelDims
from stoker.parallel.optimizer import ShardedOptimizer
from stoker.registry import OPTIMIZERS
from stoker.tokenizer import train_char
from support import DEEPSEEK, DEVICE, assert_near, random_weights, small_spec
from user_optimizers import CLASSES

CPU = torch.device("cpu")
SPEC = small_spec("llama", bias=True, tied_head=True, width=18, heads=3, hidden=7)


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    for name, optimizer_class in CLASSES.items():
        monkeypatch.setitem(OPTIMIZERS._parts, name, optimizer_class)


def gradients(spec, step):
    generator = torch.Generator().manual_seed(step)
    size = 0.1 if step % 2 else 0.001  # so that only some steps are clipped
    return {name: size * torch.randn(info.shape, generator=generator) for name, info in parameter_table(spec).items()}


def started(settings, spec=SPEC, device=DEVICE, dtype=torch.float32, **options):
    optimizer = Optimizer(parameter_table(spec), settings, device, dtype, **options)
    optimizer.load(random_weights(spec).items())
    return optimizer


def take(optimizer, steps, spec=SPEC, factor=1.0, skip_above_norm=math.inf):
    device = next(iter(optimizer.weights.values())).device
    for step in steps:
        wholes = gradients(spec, step)
        for name, shard in optimizer.shards.items():
            grad = torch.empty(shard.shape, device=device)
            shard.copy_from_whole(grad, factor * wholes[name])
            optimizer.accumulate({name: grad}, first=True)
        optimizer.update(*(torch.tensor(float(x), device=device) for x in (2.0**-step, step, 2, skip_above_norm)))
    return optimizer


def save(optimizer, path, spec=SPEC, rank=0, world_size=1):
    with CheckpointManager(RunFolder(Path(path)), spec, train_char(["ab"], False), rank, world_size) as manager:
        manager.save(1, *optimizer.chunks(), {})
    return open_checkpoint(RunFolder(Path(path)).checkpoint(1))


def assert_same(ours, theirs):
    torch.testing.assert_close(ours.master, theirs.master, rtol=0, atol=0)
    torch.testing.assert_close(ours.state, theirs.state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "asked", "arguments"),
    [
        ("t_sgd", {}, {}),
        ("t_sgd", {"lr": 0.5, "momentum": 0.95, "weight_decay": 0.1}, None),
        ("t_sgd", {"momentum": 0.9, "options": {"nesterov": True}}, {"momentum": 0.9, "nesterov": True}),
        ("t_nesterov", {"lr": 0.1}, None),
        ("t_rmsprop", {"eps": 1e-3}, None),
        ("t_adafactor", {"options": {"eps": [1e-4, 1e-2]}}, {"eps": (1e-4, 1e-2)}),
        ("t_nadam", {"betas": (0.9, 0.95)}, None),
        ("t_adamw", {}, {}),
        ("t_muon", {"lr": 0.02}, None),
        ("whitening", {"options": {"mix": 2.0}}, {"mix": 2.0}),
    ],
)
def test_updates_match_the_class_on_plain_parameters(kind, asked, arguments):
    """With clipping and a changing rate. Vectors do not decay. What PyTorch's Muon refuses goes to AdamW."""
    ours = take(started(OptimizerSettings(kind=kind, **asked), device=CPU, dtype=torch.bfloat16), range(1, 6))
    table, start = parameter_table(SPEC), random_weights(SPEC)
    theirs = {name: torch.nn.Parameter(weight.clone()) for name, weight in start.items()}
    names = [name for name in table if kind != "t_muon" or table[name].role == "matrix"]
    groups = [{"params": [theirs[name]]} | ({} if start[name].ndim == 2 else {"weight_decay": 0}) for name in names]
    oracle = CLASSES[kind](groups, **(asked if arguments is None else arguments))
    schedule = torch.optim.lr_scheduler.LambdaLR(oracle, lambda done: 2.0 ** -(done + 1))
    for step in range(1, 6):
        for name, grad in gradients(SPEC, step).items():
            theirs[name].grad = grad / 2
        torch.nn.utils.clip_grad_norm_(theirs.values(), 1.0)
        oracle.step()
        schedule.step()
    for name in table:
        assert not torch.equal(ours.master[name], start[name]) or kind == "t_sgd"
        assert torch.equal(ours.weights[name], ours.master[name].bfloat16())
    for name in names:
        moved = theirs[name].detach() - start[name]
        tolerance = (0.02 if kind == "t_muon" else 1e-4) * moved.abs().max() + 2e-7  # PyTorch's Muon iterates in bf16
        assert (ours.master[name] - theirs[name]).abs().max() <= tolerance, name


def test_a_class_without_weight_decay_gets_the_decoupled_kind():
    plain, decayed = (take(started(OptimizerSettings(kind="whitening", weight_decay=wd)), [1]) for wd in (None, 30))
    for name, weight in random_weights(SPEC).items():
        lost = (plain.master[name] - decayed.master[name]).cpu()
        torch.testing.assert_close(lost, 0.15 * weight * (weight.ndim == 2), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("kind", ["t_nadam", "t_adafactor", "t_adagrad", "t_asgd", "t_muon", "whitening", "noisy"])
def test_skipped_steps_trials_and_resuming_leave_no_trace(kind, tmp_path):
    settings = OptimizerSettings(kind=kind)
    random_state = torch.get_rng_state()
    ours = take(started(settings), [7, 8])
    ours.load(random_weights(SPEC).items())
    for step in range(1, 5):
        take(ours, [step], factor=math.nan)
        take(ours, [step], skip_above_norm=0)
        for again in "ab":  # the second save comes before any step of the restored optimizer
            stored = save(ours, tmp_path / f"{step}{again}")
            ours = take(started(settings), [9])
            ours.restore(*stored)
        take(ours, [step])
    assert_same(ours, take(started(settings), range(1, 5)))
    assert all(key.startswith(tuple(parameter_table(SPEC))) for key in stored[1])
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_state_of_another_optimizer_is_refused(tmp_path):
    stored = save(started(OptimizerSettings(kind="adamw")), tmp_path)
    with pytest.raises(StokerError, match="another model or optimizer"):
        started(OptimizerSettings(kind="t_sgd")).restore(*stored)


def test_settings_have_the_class_defaults_and_survive_being_stored():
    settings = OptimizerSettings(kind="t_nadam", eps=1e-5)
    assert (settings.lr, settings.weight_decay) == (inspect.signature(torch.optim.NAdam).parameters["lr"].default, 0)
    assert OptimizerSettings.parse(settings.model_dump()).describe() == "t_nadam(lr=0.002, eps=1e-05)"
    assert OptimizerSettings(kind="noisy", momentum=0.5).describe() == "noisy(lr=0.01, momentum=0.5)"
    assert "AdamW" in OptimizerSettings(kind="t_muon").describe() and not settings.rule.supports_cuda_graph
    table = parameter_table(small_spec("llama"))
    assert_near(
        torch.tensor(float(optimizer_state_bytes(table, settings))),
        torch.tensor(8.0 * sum(info.size for info in table.values())),
        0.01,
    )


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"kind": "lion"}, "no optimizer 'lion'.*--plugin"),
        ({"kind": "t_sgd", "betas": (0.5, 0.5)}, "no argument 'betas'"),
        ({"kind": "t_sgd", "options": {"nestrov": True}}, "nestrov"),
        ({"kind": "t_sgd", "options": {"lr": 1}}, "as optimizer.lr"),
        ({"kind": "adamw", "options": {"amsgrad": True}}, "for a plug-in"),
        ({"kind": "t_lbfgs"}, "without a closure"),
        ({"kind": "without_default"}, "Set optimizer.lr"),
        ({"kind": "forgetful"}, "could not be resumed"),
        ({"kind": "pickled"}, "projector .* without pickle"),
        ({"kind": "not_an_optimizer", "lr": 1}, "must be a torch.optim.Optimizer"),
        ({"kind": "not_a_class", "lr": 1}, "must be a torch.optim.Optimizer"),
    ],
)
def test_what_cannot_work_is_refused_up_front(asked, message):
    with pytest.raises(StokerError, match=message):
        OptimizerSettings.parse(asked)


@pytest.mark.parametrize("kind", ["normalized", "noisy"])
def test_a_class_that_couples_parameters_is_not_sharded(kind):
    OptimizerSettings(kind=kind).check(sharded=False, offload=False, mup=False)
    OptimizerSettings(kind="whitening").check(sharded=True, offload=True, mup=False)
    with pytest.raises(StokerError, match=r"depends on the others.*parallel\.zero=0"):
        OptimizerSettings(kind=kind).check(sharded=True, offload=False, mup=False)


def errors_on_ranks(context, folder):
    """Two steps alone, two on the ranks, and two alone again, by way of checkpoints, against six alone."""
    OPTIMIZERS._parts.update(CLASSES)
    dense, mixture = small_spec("llama", bias=True, tied_head=True), small_spec("llama", experts=DEEPSEEK)
    cases = [("whitening", dense, {"zero": stage}) for stage in range(4)]
    cases += [("whitening", dense, {"tensor": 2}), ("t_adafactor", dense, {"pipeline": 2})]
    cases += [("t_nadam", dense, {"offload": True}), ("t_adafactor", mixture, {"expert": 2})]
    cases += [("t_muon", dense, {"zero": 1}), ("noisy", dense, {"zero": 0}), ("normalized", dense, {"zero": 0})]
    errors = {}
    with context.connected(CPU, 300):
        for number, (kind, spec, layout) in enumerate(cases):
            settings = OptimizerSettings(kind=kind, lr=0.1, clip=0, weight_decay=0.1)
            dims = ParallelDims(ParallelSettings(devices=2, **layout), CPU)
            sharded = ShardedOptimizer(spec, settings, dims, CPU, torch.float32, fp8=False)
            alone = take(started(settings, spec, CPU), [1, 2], spec)
            sharded.restore(*save(alone, f"{folder}/{number}-{context.rank}", spec))
            stored = save(take(sharded, [3, 4], spec), f"{folder}/{number}", spec, context.rank, 2)
            resumed = started(settings, spec, CPU)
            resumed.restore(*stored)
            take(resumed, [5, 6], spec)
            take(alone, range(3, 7), spec)
            differences = [(resumed.master[name] - weight).abs().max() for name, weight in alone.master.items()]
            errors[f"{kind} {layout}"] = float(torch.stack(differences).max())
    return errors


def test_two_ranks_give_the_result_of_one_process(tmp_path):
    for errors in on_ranks(2, errors_on_ranks, tmp_path):
        assert len(errors) == 11 and all(error <= 1e-6 for error in errors.values()), errors
