"""`--reward`: GRPO's loss against the paper's, and whole runs."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stoker
from parallel.starting import on_ranks
from stoker.checkpoint.run_folder import RunFolder
from stoker.data import Dataset
from stoker.model import CausalLM
from stoker.training.guard.spike_detector import SpikeDetector
from stoker.training.methods.base import create_method
from stoker.training.methods.grpo import GRPOLoss, NonFiniteDetector, ReinforceSettings
from stoker.training.methods.grpo.rewards import read_prompts
from stoker.training.methods.grpo.rollouts import advantages
from stoker.training.objective import Batch
from stoker.training.settings import RunSettings
from stoker.training.trainer import Trainer
from stoker.training.warmup import time_steps
from support import assert_near, events, exhaustive, outcome, prose, random_model, read_jsonl, run_cli, small_spec

QUICK = {"train.device": "cpu", "train.batch_size": 16, "reinforce.group": 4, "reinforce.max_tokens": 5}
QUICK |= {"optimizer.lr": 3e-3, "eval.every_steps": 3, "checkpoint.keep_every": 3, "report.tensorboard": False}
QUICK["eval.samples"] = 0
STEPS = 12
REWARD = "def count(prompt, completion, letter):\n    return completion.count(letter)\n"


def count(prompt, completion, letter):
    return completion.count(letter)


def reinforce(prompts, out, base, more=None, **options):
    options = {"base": base, "reward": count, "steps": STEPS} | options
    return stoker.train(prompts, out, settings=QUICK | (more or {}), **options)


def column(run, *names):
    return torch.tensor([[line[name] for name in names] for line in read_jsonl(Path(run, "metrics.jsonl"))])


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "prompts.jsonl"
    records = ({"prompt": prose(seed, 1)[: 4 + seed % 17], "Letter": "e"} for seed in range(120))
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    path.with_name("reward.py").write_text(REWARD)
    return path


@pytest.fixture(scope="module")
def run(prompts, trained, tmp_path_factory):
    return reinforce(prompts, tmp_path_factory.mktemp("reinforced") / "run", trained)


@pytest.mark.parametrize(("equal", "heat"), [("completions", 1.0), ("tokens", 0.7)])
def test_the_gradient_is_that_of_the_papers_clipped_objective(equal, heat):
    spec = small_spec("gpt2", logit_cap=4.0, vocab_size=70)
    policy, start = (random_model(spec, dtype=torch.float64) for _ in range(2))
    objective = GRPOLoss(ReinforceSettings(reward="answer", kl=0.3, temperature=heat, equal=equal), 67)
    objective.set_reference(policy)
    with torch.no_grad():
        for weight in policy.parameters():
            weight += 0.02 * torch.randn_like(weight)
    (tokens, targets), advantage, spans = torch.randint(67, (2, 3, 9)), torch.randn(3), [(2, 9), (4, 5), (0, 3)]
    for row, (first, end) in enumerate(spans):
        targets[row, :first] = targets[row, end:] = -1
    batch = Batch(tokens, targets, torch.zeros(3, dtype=torch.int32), advantage)
    loss, count = objective.loss(policy, policy(*objective.inputs(batch)), batch)

    gains, divergences = [], []
    for row, (first, end) in enumerate(spans):
        p, reference = (
            (CausalLM(model)(tokens)[row, :, :67] / heat).softmax(1)[range(first, end), targets[row, first:end]]
            for model in (policy, start)
        )
        ratio, away = p / p.detach(), reference.detach() / p
        divergences.append(away - away.log() - 1)
        gains.append(torch.min(ratio * advantage[row], ratio.clamp(0.8, 1.2) * advantage[row]) - 0.3 * divergences[-1])

    def mean(terms):
        return torch.cat(terms).mean() if equal == "tokens" else sum(each.mean() for each in terms) / 3

    assert_near(loss / count, 0.3 * mean(divergences), 1e-10)
    ours, theirs = (torch.autograd.grad(each, list(policy.parameters())) for each in (loss / count, -mean(gains)))
    assert_near(torch.cat([each.flatten() for each in ours]), torch.cat([each.flatten() for each in theirs]), 1e-7)


@given(st.lists(st.integers(-9, 9), min_size=2, max_size=8), st.sampled_from([1e-9, 0.1, 1e20]))
def test_advantages_are_standard_scores_at_any_scale_and_nothing_among_equals(rewards, scale):
    plain = np.array(rewards, float)
    expected = (plain - plain.mean()) / (plain.std() or 1)
    found = advantages(np.stack([(plain + 7) * scale, np.full_like(plain, 0.1 * scale)]))
    assert np.allclose(found[0], expected, atol=1e-9)
    assert not found[1].any()


def test_rows_are_the_live_models_completions_with_their_own_advantages(run):
    settings = RunSettings.parse(RunFolder(Path(run)).read()["settings"])
    folder, cpu = RunFolder(Path(run)), torch.device("cpu")
    method = create_method(settings, Dataset(folder.data), folder, cpu, {"reinforce.reward": count})
    trainer = Trainer(settings, method.rows, cpu, method, start=method.start)
    method.setup(trainer)
    tokens, targets, _, gains = rows = method.rows.rows(8, 8)
    known = {tuple(ids) for _, ids in read_prompts(Dataset(Path(run, "data")), "train")}
    rewards = []
    for row, labels in zip(tokens.tolist(), targets, strict=True):
        first, written = int(np.argmax(labels >= 0)), labels[labels >= 0].tolist()
        assert tuple(row[: first + 1]) in known
        assert row[first + 1 : first + len(written)] == written[:-1]
        rewards.append(method.tokenizer.decode(written).count("e"))
    assert np.allclose(gains, advantages(np.reshape(rewards, (2, 4)).astype(float)).flatten())
    assert gains.any()
    assert np.array_equal(method.rows.rows(11, 2)[3], gains[3:5])  # across two groups
    assert all(map(np.array_equal, method.rows.rows(8, 8), rows))
    time_steps(trainer, 10)
    assert not np.array_equal(method.rows.rows(8, 8)[1], targets)


def test_the_reward_rises_and_chooses_the_best_checkpoint(run):
    held_out = {event["step"]: event["reward"] for event in events(Path(run), "reward")}
    assert list(held_out) == [0, 3, 6, 9, 12]
    assert run.val_reward == held_out[run.best_step] == max(held_out.values()) > held_out[0] + 0.5
    rewards, divergences = column(run, "reward", "kl").T
    assert rewards[-3:].mean() > rewards[:3].mean() + 0.5
    assert divergences[0] == 0 < divergences[-1]
    assert not events(Path(run), "spike")

    val = read_prompts(Dataset(Path(run, "data")), "val")
    model = stoker.load(run)
    again = [count("", model.generate(prompt.text, max_tokens=5, temperature=0), "e") for prompt, _ in val]
    assert np.mean(again) == pytest.approx(run.val_reward)
    assert "Held-out reward" in Path(run, "report.html").read_text()


def test_a_reward_that_fails_is_repaired_and_the_run_ends_as_an_unbroken_one(run, prompts, trained, tmp_path):
    file, out = tmp_path / "reward.py", tmp_path / "run"
    file.write_text("left = iter(range(160))\n" + REWARD.replace("    return", "    next(left)\n    return"))
    flags = [f"--set={key}={value}" for key, value in QUICK.items()]
    done = run_cli(
        "train", prompts, "--out", out, "--from", trained.path, f"--reward={file}:count", "--steps=12", *flags
    )
    assert done.returncode == 2
    assert "failed with StopIteration" in done.stderr
    assert "(reward.py, line 3). That was for" in done.stderr
    assert "Traceback" not in done.stderr
    assert 0 < RunFolder(out).checkpoints()[RunFolder(out).latest()]["step"] < STEPS
    file.write_text(REWARD)
    reinforce(prompts, out, trained, reward=f"{file}:count")
    assert outcome(out) == outcome(Path(run))


def test_a_larger_budget_extends_the_run(run, prompts, trained, tmp_path):
    assert reinforce(prompts, shutil.copytree(run, tmp_path / "run", symlinks=True), trained, steps=13).steps == 13


@pytest.mark.parametrize(
    "more", [{"train.micro_batch_size": 3, "train.recompute": "full"}, exhaustive({"parallel.offload": True})], ids=str
)
def test_how_it_runs_changes_nothing(run, prompts, trained, tmp_path, more):
    other = reinforce(prompts, tmp_path / "run", trained, more)
    assert_near(column(other, "reward", "kl", "grad_norm"), column(run, "reward", "kl", "grad_norm"), 1e-3)


def on_two(ranks, prompts, folder, base, stages):
    for stage in stages:
        reinforce(prompts, Path(folder, str(stage)), base, {"parallel.zero": stage})


@pytest.mark.parametrize("stages", [[1], exhaustive([0, 2])], ids=str)
def test_two_ranks_train_as_one_does(run, prompts, trained, tmp_path, stages):
    on_ranks(2, on_two, prompts, tmp_path, trained.path, stages)
    for other in (tmp_path / str(stage) for stage in stages):
        assert_near(column(other, "reward", "kl", "grad_norm"), column(run, "reward", "kl", "grad_norm"), 1e-3)
        assert events(other, "reward")[-1]["reward"] == events(Path(run), "reward")[-1]["reward"]


@pytest.mark.parametrize("kind", ["lora", exhaustive("qlora"), exhaustive("bottleneck"), exhaustive("prefix")])
def test_an_adapter_learns_from_the_reward(prompts, trained, tmp_path, kind):
    run = reinforce(prompts, tmp_path / "run", trained, {"adapter.kind": kind, "optimizer.lr": 3e-2})
    rewards, divergences = column(run, "reward", "kl").T
    assert rewards[-3:].mean() > rewards[:3].mean()
    assert divergences[0] == 0 < divergences[-1]


def test_the_guard_minds_only_what_is_not_finite():
    """A loss that climbs from 0, and a gradient that is nearly nothing until a hard prompt is solved."""
    steps = [(0.002 * step**1.5, 1.0 if step > 60 and step % 3 else 1e-4) for step in range(200)]
    usual, ours = SpikeDetector(), NonFiniteDetector()
    assert not any(detector.observe(*step, 6.0, 6) for step in steps for detector in (usual, ours))
    assert usual.suspicion and not ours.suspicion
    assert [ours.observe(math.nan, 1.0, 6.0, 6) for _ in range(6)][-1].kind == "non-finite"


def test_the_guard_rolls_back_a_policy_that_has_diverged(prompts, trained, tmp_path):
    run = reinforce(prompts, tmp_path / "run", trained, {"optimizer.lr": 1e30, "guard.lr_factor": 1e-33}, steps=3)
    assert events(Path(run), "rollback")
    assert column(run, "reward", "loss").isfinite().all()
    assert "===== sample" in next(Path(run, "blamed").iterdir()).read_text(encoding="utf-8")


def test_equal_rewards_change_nothing_and_get_a_warning(prompts, trained, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("stoker.training.methods.grpo.rollouts._PATIENCE", 2)
    run = reinforce(prompts, tmp_path / "run", trained, {"reinforce.kl": 0}, reward=lambda *_: 0.1, steps=3)
    assert not column(run, "grad_norm").any()
    said = capsys.readouterr().err
    assert said.count("nothing to learn from") == said.count("was 0.1 before the run, and at best 0.1 in it") == 1


@pytest.mark.parametrize(
    ("options", "more", "message"),
    [
        ({"reward": lambda prompt: 0}, {}, "must take a prompt and a completion"),
        ({"reward": lambda prompt, completion, total: 0}, {}, "needs the field 'total', and .*line 1, has no value"),
        ({"reward": "answer"}, {}, "needs the field 'answer'"),
        ({"reward": "nowhere.py:f"}, {}, "takes FILE.py:NAME"),
        ({"reward": 3}, {}, "is a function or"),
        ({"reward": None}, {}, "needs a reward"),
        ({"base": None}, {}, "Give it --from MODEL"),
        ({}, {"parallel.zero": 3}, "each rank samples from the whole model"),
        ({}, {"train.batch_size": 6}, "a multiple of reinforce.group=4"),
        ({}, {"reinforce.group": 10**4}, "reinforce.group can be at most"),
        ({}, {"reinforce.stop": [""]}, "each of 1 to"),
        ({}, {"reinforce.stop": ["a"] * 999}, "it takes at most"),
        ({}, {"train.z_loss": 0.1}, "has no part"),
        ({}, {"train.context": 4}, "Every prompt fills the context"),
    ],
)
def test_refusals_leave_nothing(prompts, trained, tmp_path, options, more, message):
    with pytest.raises(stoker.StokerError, match=message):
        reinforce(prompts, tmp_path / "run", **{"base": trained, "more": more} | options)
    assert not (tmp_path / "run").exists()


def test_a_run_has_a_reward_or_a_teacher(prompts, trained, tmp_path):
    with pytest.raises(stoker.StokerError, match="is a setting of the method grpo, and this run's is distill"):
        reinforce(prompts, tmp_path / "run", trained, teacher=trained)


@pytest.mark.gpu
@pytest.mark.parametrize("more", [{}, {"adapter.kind": "lora", "optimizer.lr": 3e-2}, {"parallel.zero": 1}], ids=str)
def test_a_run_on_a_gpu_learns_and_resumes(prompts, trained, tmp_path, capsys, more):
    """The engine's graphs and the step's read the same weights."""
    more |= {"train.device": "cuda", "train.batch_size": 64, "train.micro_batch_size": 32}
    run = reinforce(prompts, tmp_path / "run", trained, more)
    assert ("in a CUDA graph" in capsys.readouterr().err) == ("parallel.zero" not in more)
    rewards, divergences = column(run, "reward", "kl").T
    assert rewards[-3:].mean() > rewards[:3].mean() + 0.5
    assert divergences[0] < 1e-3 < divergences[-1]
    RunFolder(again := shutil.copytree(run, tmp_path / "again", symlinks=True)).discard_after(6)
    assert_near(column(reinforce(prompts, again, trained, more), "reward", "kl"), column(run, "reward", "kl"), 0.05)
