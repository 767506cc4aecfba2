"""A budget in passes, checked against the batches that reach the optimizer; and runs that hold nothing out."""

import random
import re
from collections import Counter

import numpy as np
import pytest

import stoker
from stoker import StokerError
from stoker.checkpoint.bundle import Bundle
from stoker.cli.train import _summary
from stoker.data import Dataset, Sampler
from stoker.data.shards import TokenStream, write_stream
from stoker.interop.huggingface import write_folder
from stoker.scaling.sweep import sweep
from stoker.tokenizer import train_bpe
from stoker.training.trainer import Trainer
from support import (
    events,
    only_in_test_all,
    outcome,
    prose,
    random_weights,
    read_jsonl,
    run_cli,
    small_spec,
    write_jsonl,
    write_rows,
)
from training.fake_clock import FakeClock

QUICK = {"train.device": "cpu", "eval.samples": 0, "report.tensorboard": False, "report.vitals_every": 1000}


def train(sources, out, base, settings=(), **options):
    return stoker.train(sources, out, base=base, settings=QUICK | dict(settings), **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model, and pairs that fill about half of its context, each with its own number for a reply."""
    folder, draw = tmp_path_factory.mktemp("epochs"), random.Random(0)
    tokenizer = train_bpe([prose(0, 200)], 300, True)
    spec = small_spec("llama", vocab_size=tokenizer.vocab_size, context=64, layers=1)
    write_folder(Bundle(spec, random_weights(spec), tokenizer), folder / "model")
    pairs = [{"prompt": "".join(draw.choices("QXJ", k=draw.randint(5, 45))), "completion": f"#{n}#"} for n in range(47)]
    write_rows(folder / "pairs.jsonl", pairs[:43])
    write_rows(folder / "val.jsonl", pairs[43:])
    write_jsonl(folder / "prose.jsonl", [prose(seed, 6) for seed in range(30)])
    return folder


@pytest.fixture
def batches(monkeypatch):
    """Those of the run's own steps, without the ones that only timed it."""
    seen, step_call, reset = [], Trainer.step_call, Trainer.reset

    def noted(self, batch, *rest, **named):
        seen.append(batch)
        return step_call(self, batch, *rest, **named)

    monkeypatch.setattr(Trainer, "step_call", noted)
    monkeypatch.setattr(Trainer, "reset", lambda self: seen.clear() or reset(self))
    return seen


def learnt(batches, run):
    """How often each pair's number was a target."""
    tokenizer = Dataset(run / "data").tokenizer
    text = "".join(tokenizer.decode(batch.targets[batch.targets >= 0].tolist()) for batch in batches)
    return Counter(map(int, re.findall(r"#(\d+)#", text)))


@pytest.mark.parametrize(
    ("epochs", "settings"),
    [
        (1, {}),
        (2, {"train.batch_size": 64}),
        (3, {"train.batch_size": 12, "train.first_batch_size": 3, "train.ramp_steps": 6}),
        (2, {"train.batch_size": 7, "base.replay": "prose.jsonl", "base.replay_share": 0.3}),
        (1, {"train.epochs": None, "train.time": "1m", "train.max_epochs": 1}),
    ],
)
def test_each_pass_learns_every_example_once(folder, tmp_path, batches, monkeypatch, epochs, settings):
    monkeypatch.chdir(folder)
    FakeClock(monkeypatch, lambda trainer: 0.01)
    result = train("pairs.jsonl", tmp_path, "model", settings, epochs=epochs, val="val.jsonl")
    assert learnt(batches, tmp_path) == dict.fromkeys(range(43), epochs)
    assert (batches[-1].targets >= 0).any()
    (start,) = events(tmp_path, "start")
    assert result.passes == start["passes"] == epochs
    assert result.tokens / start["pass_tokens"] > epochs - 0.02


def test_a_larger_number_of_passes_extends_the_run(folder, tmp_path, batches):
    def run(name, epochs):
        settings = {"train.batch_size": 5, "schedule.warmup": 0}
        return train(folder / "pairs.jsonl", tmp_path / name, folder / "model", settings, epochs=epochs)

    half = run("run", 0.5)
    assert set(learnt(batches, tmp_path / "run").values()) == {1}
    assert half.passes == pytest.approx(0.5, abs=0.04)
    assert run("run", 0.5) == half
    assert run("run", 2).passes == run("planned", 2).passes == 2
    assert outcome(tmp_path / "run") == outcome(tmp_path / "planned")
    with pytest.raises(StokerError, match=r"with --epochs 2, and --epochs 1\.5 is no larger"):
        run("run", 1.5)


@pytest.mark.parametrize("seed", range(6))
def test_a_pass_over_a_ring_has_every_token_as_a_target(tmp_path, seed):
    size, context = (17, 32, 33, 47, 200, 1001)[seed], 16
    stream = TokenStream(tmp_path, write_stream(tmp_path, "train", [([0], np.arange(size))], 2**16) | {"bytes": 1})
    windows = -(-size // context)
    for epoch in (0, 3):
        tokens, targets, _ = Sampler(stream, context, seed, wrap=True).rows(epoch * windows, windows)
        assert set(targets.ravel()) == set(range(size))
        assert (targets == (tokens + 1) % size).all()


def test_a_pass_over_text_with_a_teacher(folder, tmp_path, batches):
    settings = QUICK | {"model.context": 32, "model.layers": 1}
    result = stoker.train(folder / "prose.jsonl", tmp_path, teacher=folder / "model", epochs=1, settings=settings)
    stream = Dataset(tmp_path / "data").train
    targets = Counter(token for batch in batches for token in batch.targets[batch.targets >= 0].tolist())
    assert targets >= Counter(stream.read(0, len(stream)).tolist())
    assert targets.total() < len(stream) + 32
    assert result.passes == 1


def test_weights_divide_a_pass_among_the_sources(folder, tmp_path, batches):
    pairs = read_jsonl(folder / "pairs.jsonl")
    few, many = write_rows(tmp_path / "few.jsonl", pairs[:6]), write_rows(tmp_path / "many.jsonl", pairs[6:])
    train([f"{few}@0.5", many], tmp_path / "run", folder / "model", epochs=2, val=folder / "val.jsonl")
    counts, (start,) = learnt(batches, tmp_path / "run"), events(tmp_path / "run", "start")
    for source, numbers in ((few, range(6)), (many, range(6, 43))):
        assert all(abs(counts[number] - start["source_passes"][str(source)]) < 1 for number in numbers)


def test_a_pass_with_a_reward_takes_every_prompt_once(folder, tmp_path, batches):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"#{n}#"} for n in range(11)])
    settings = {"reinforce.group": 2, "reinforce.max_tokens": 2, "train.batch_size": 8, "data.val_fraction": 0}
    result = train(
        prompts, tmp_path / "run", folder / "model", settings, epochs=1, reward=lambda prompt, completion: 0.0
    )
    tokenizer = Dataset(tmp_path / "run" / "data").tokenizer
    rows = [row for batch in batches for row in batch.tokens[(batch.targets >= 0).any(1)].tolist()]
    assert Counter(int(re.search(r"#(\d+)#", tokenizer.decode(row))[1]) for row in rows) == dict.fromkeys(range(11), 2)
    assert (result.steps, result.val_reward, result.val_loss) == (3, None, None)


@pytest.mark.parametrize("budget", [{"epochs": 0}, {"epochs": float("nan")}, {"epochs": 1, "steps": 5}])
def test_what_is_no_budget_is_refused(story, tmp_path, budget):
    with pytest.raises(StokerError, match="epochs"):
        stoker.train(story, tmp_path / "run", **budget)
    assert not (tmp_path / "run").exists()


def test_many_passes_that_nobody_asked_for_get_a_warning(folder, tmp_path, capsys):
    train(folder / "pairs.jsonl", tmp_path, folder / "model", {"train.batch_size": 128}, steps=2)
    assert re.search(r"warning: This budget makes \d+ passes over the data", capsys.readouterr().err)


def test_an_adapters_run_reports_the_weights_that_it_trained(folder, tmp_path):
    arguments = [folder / "pairs.jsonl", "--out", tmp_path, "--from", folder / "model", "--epochs", "0.25"]
    done = run_cli("train", *arguments, "--set", "adapter.kind=lora", "--device", "cpu")
    (start,) = events(tmp_path, "start")
    whole = sum(weight.numel() for weight in stoker.interop.open_model(folder / "model").weights.values())
    assert 0 < start["trained_parameters"] == start["parameters"] - whole
    assert f"Trained {start['trained_parameters']:,} of {start['parameters']:,} parameters" in done.stdout


@only_in_test_all
def test_two_ranks_make_the_same_pass_as_one(folder, tmp_path):
    def losses(name, **more):
        train(folder / "pairs.jsonl", tmp_path / name, folder / "model", {"train.batch_size": 16}, epochs=1, **more)
        return [line["loss"] for line in read_jsonl(tmp_path / name / "metrics.jsonl")]

    assert losses("two", devices=2) == pytest.approx(losses("one"), rel=1e-5)


@pytest.mark.parametrize(
    ("source", "more"),
    [
        ("pairs.jsonl", {"base.replay": "prose.jsonl"}),
        ("prose.jsonl", {}),
        ("prose.jsonl", {"checkpoint.save": False}),
    ],
)
def test_a_run_may_hold_nothing_out(folder, tmp_path, monkeypatch, batches, source, more):
    monkeypatch.chdir(folder)
    run, settings = tmp_path / "run", {"data.val_fraction": 0, "eval.samples": 1} | more
    result = train(source, run, "model", settings, epochs=1)
    assert (result.val_loss, result.val_bits_per_byte, result.best_step) == (None, None, result.steps)
    assert list(result.changes) == ["English sample"]
    assert not events(run, "validation") and (run / "report.html").exists()
    assert "Nothing was held out" in _summary(result)
    if source == "pairs.jsonl":
        assert learnt(batches, run) == dict.fromkeys(range(43), 1)
        longer = train(source, run, "model", settings, epochs=2)
        assert (run / "best").resolve().name == f"step-{longer.steps:07d}"
        assert stoker.export(longer, tmp_path / "export")


def test_a_sweep_needs_validation(story, tmp_path):
    with pytest.raises(StokerError, match="compared by their loss on validation text"):
        sweep(story, tmp_path / "sweep", flops=1e10, settings={"data.val_fraction": 0})
    assert not (tmp_path / "sweep").exists()
