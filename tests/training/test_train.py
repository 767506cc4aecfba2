import math
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import stoker
from stoker import StokerError
from stoker.checkpoint.run_folder import RunFolder
from stoker.model import build, flops_per_token
from stoker.training.objective import Batch, CausalLMLoss
from stoker.training.settings import RunSettings
from stoker.training.trainer import Trainer
from support import (
    DEVICE,
    assert_near,
    prose,
    random_model,
    random_weights,
    read_jsonl,
    small_spec,
    snapshot,
    write_jsonl,
)
from training.fake_clock import FakeClock

QUICK = {"preset": "tiny", "steps": 4, "settings": {"eval.samples": 0}}
HUGE = {"model.layers": 999, "model.width": 16384, "model.heads": 128}


def test_a_run_learns_and_logs_every_step(trained):
    run = Path(trained)
    metrics, events = read_jsonl(run / "metrics.jsonl"), read_jsonl(run / "events.jsonl")
    assert [line["step"] for line in metrics] == list(range(1, 61))
    assert set(metrics[-1]) == {"step", "loss", "lr", "grad_norm", "tokens"}
    assert metrics[-1]["tokens"] == trained.tokens == 60 * 16 * 64
    assert trained.val_loss < metrics[0]["loss"] / 3
    assert [events[0]["event"], events[-1]["event"]] == ["start", "finish"]
    assert sum(event["event"] == "sample" for event in events) == 4


def test_unequal_label_counts_accumulate_exactly():
    spec, (tokens, targets) = small_spec("gpt2"), torch.randint(67, (2, 3, 8))
    targets[0, 1:], targets[1, 7:], targets[2] = -100, -100, -100  # 1, 7 and 0 labels
    results = []
    for micro_batch_size in (3, 2, 1):
        train = {"batch_size": 3, "micro_batch_size": micro_batch_size, "precision": "fp32"}
        settings = RunSettings.parse({"model": spec.model_dump(), "train": train})
        trainer = Trainer(settings, None, DEVICE, CausalLMLoss(), start=random_weights(spec))
        inputs = [*torch.tensor([1, 1, torch.inf]), tokens, targets, torch.zeros(3, dtype=torch.int32)]
        results.append(trainer.train_step(*(tensor.to(DEVICE) for tensor in inputs)))
    model = build(spec, {name: weight.double() for name, weight in random_weights(spec).items()})
    loss = model.summed_loss(tokens, targets) / 8
    norm = torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(model.parameters()))]).norm()
    for result in results:
        assert_near(result, torch.stack([loss, norm]), 1e-5)


def test_the_best_the_latest_and_the_pinned_checkpoints_stay(tmp_path):
    (tmp_path / "a.txt").write_text("abcd" * 500)
    (tmp_path / "val.txt").write_text("dcba" * 50)  # training can only make it worse
    run, settings = tmp_path / "run", {"eval.every_steps": 5, "checkpoint.every_steps": 3, "schedule.cooldown": 0.6}
    settings["checkpoint.keep_every"] = 11
    options = {"preset": "tiny", "steps": 20, "tokenizer": "char", "settings": settings}
    result = stoker.train(tmp_path / "a.txt", run, val=tmp_path / "val.txt", **options)
    assert (result.best_step, result.steps) == (5, 20)
    kept = [f"step-{step:07d}" for step in (5, 8, 11, 18, 20)]  # the cool-down begins after step 8
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == kept
    by_default, best, latest = (
        stoker.evaluate(run / name, tmp_path / "val.txt").loss for name in ("", "best", "latest")
    )
    assert latest > best == by_default == pytest.approx(result.val_loss, rel=1e-3)


@pytest.mark.parametrize(
    "settings", [{"train.precision": "bf16"}, {"optimizer.kind": "adamw", "schedule.kind": "cosine"}], ids=str
)
def test_other_choices_learn_too(settings, story, tmp_path):
    result = stoker.train(story, tmp_path, preset="tiny", tokens="20k", tokenizer="char", settings=settings)
    assert result.steps == 19
    assert result.val_loss < 0.92 * read_jsonl(tmp_path / "metrics.jsonl")[0]["loss"]


def test_fp16_skips_steps_that_overflow_and_then_learns(story, tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.optim.loss_scale._FIRST_SCALE", 2.0**24)
    settings = {"train.precision": "fp16", "train.batch_size": 4, "model.context": 16, "data.val_max_bytes": 999}
    result = stoker.train(story, tmp_path, preset="tiny", steps=40, tokenizer="char", settings=settings)
    metrics = read_jsonl(tmp_path / "metrics.jsonl")
    assert metrics[0]["grad_norm"] is None and 0.1 < metrics[-1]["grad_norm"] < 10
    assert result.val_loss < 0.8 * metrics[0]["loss"]


def test_running_out_of_memory_lowers_only_the_micro_batch(story, tmp_path, monkeypatch, capsys):
    roomy, loss_of = stoker.train(story, tmp_path / "roomy", **QUICK), CausalLMLoss.loss

    def cramped(objective, model, hidden, batch):
        if len(batch.tokens) > 5:
            raise torch.OutOfMemoryError
        return loss_of(objective, model, hidden, batch)

    monkeypatch.setattr(CausalLMLoss, "loss", cramped)
    settings = {"train.profile": True}  # on a CPU this is what asks for a trial step
    result = stoker.train(story, tmp_path / "cramped", **QUICK | {"settings": settings})
    assert (result.tokens, result.val_loss) == (roomy.tokens, pytest.approx(roomy.val_loss, rel=1e-3))
    assert "Trying 4 sequences at a time" in capsys.readouterr().err
    (profile,) = (e for e in read_jsonl(tmp_path / "cramped" / "events.jsonl") if e["event"] == "profile")
    assert {"matmul", "attention", "loss"} <= set(profile["milliseconds"])


def test_masking_documents_changes_what_is_learnt(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [prose(seed, 2) for seed in range(200)])
    plain, masked = (
        stoker.train(source, tmp_path / str(on), **QUICK | {"settings": {"train.mask_documents": on}}) for on in (0, 1)
    )
    assert plain.val_loss != masked.val_loss == pytest.approx(plain.val_loss, rel=0.05)


def test_a_sequence_may_start_from_the_begin_token():
    model, ids = random_model(small_spec("llama")), torch.randint(1, 60, (2, 9))
    batch = Batch(ids[:, :-1], ids[:, 1:], torch.zeros(2, dtype=torch.int32))
    begun = torch.cat([torch.zeros(2, 1, dtype=torch.int64), ids[:, 1:-1]], 1)
    with_begin, plain = (
        objective.loss(model, model(*objective.inputs(batch)), batch)[0]
        for objective in (CausalLMLoss(begin=0), CausalLMLoss())
    )
    assert with_begin == model.summed_loss(begun, batch.targets) != plain


def test_a_finished_time_budget_is_not_spent_again(story, tmp_path):
    result = stoker.train(story, tmp_path, time="1s")
    before = snapshot(tmp_path)
    assert stoker.train(story, tmp_path, time=1) == result
    assert snapshot(tmp_path) == before


def test_a_small_text_ends_a_long_budget_early(story, tmp_path, capsys):
    result = stoker.train(story, tmp_path, preset="tiny", time="10s", settings={"train.max_epochs": 0.1})
    assert result.steps == 1
    assert "small for this budget" in capsys.readouterr().err


@pytest.mark.parametrize(("least", "steps", "timed"), [(400, 1, False), (50, 5, True)])
def test_a_step_too_slow_for_the_budget_is_named_before_any_timing(
    story, tmp_path, capsys, monkeypatch, least, steps, timed
):
    def peak_flops(*_):
        settings = RunSettings.parse(RunFolder(tmp_path).read()["settings"])
        return settings.step_tokens * flops_per_token(settings.model) / least

    monkeypatch.setattr("stoker.hardware.peak_flops", peak_flops)
    FakeClock(monkeypatch, lambda trainer: least)
    settings = {"eval.samples": 0, "train.device": "cpu"}
    assert stoker.train(story, tmp_path, preset="tiny", time="5m", settings=settings).steps == steps
    before, warning, after = capsys.readouterr().err.partition(f"--time 5 min holds no more than {steps} step")
    assert warning and "Timing" not in before and ("Timing" in after) == timed


def test_prepared_data_trains_as_raw_text_does(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [prose(seed, 9) for seed in range(40)])
    stoker.prepare(source, tmp_path / "data", vocab_size=512)
    raw, prepared = (stoker.train(s, tmp_path / f"run-{s.name}", **QUICK) for s in (source, tmp_path / "data"))
    assert raw.val_loss == pytest.approx(prepared.val_loss, rel=1e-3)
    with pytest.raises(StokerError, match="already prepared"):
        stoker.train(tmp_path / "data", tmp_path / "other", tokenizer="char", **QUICK)


def test_settings_come_from_the_preset_then_the_file_then_flags(story, tmp_path):
    (tmp_path / "a.toml").write_text("[train]\ntime = '1h'\nbatch_size = 3\n[model]\ncontext = 8\n")
    options = {"preset": "tiny", "config": tmp_path / "a.toml", "steps": 2, "settings": {"train.batch_size": 5}}
    assert stoker.train(story, tmp_path / "run", **options).tokens == 2 * 5 * 8


def test_training_leaves_the_callers_generator_alone(story, tmp_path):
    before = torch.get_rng_state()
    with torch.no_grad():
        stoker.train(story, tmp_path, preset="tiny", steps=2, settings={"model.dropout": 0.1})
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, {}, "does not exist"),
        (b"", {}, "is empty"),
        (bytes(range(256)) * 9, {}, "binary"),
        (b"Too short.", {}, "shorter than one context"),
        (b"x", {"preset": None}, "too short"),
        (b"x", {"tokenizer": "char"}, "too short"),
        (b"fine " * 999, {"settings": {"train.stesp": 1}}, "Did you mean 'train.steps'"),
        (b"fine " * 999, {"preset": None, "settings": {"train.stesp": 1}}, "Did you mean 'train.steps'"),
        (b"fine " * 999, {"preset": "huge"}, "Choose from"),
        (b"fine " * 999, {"time": "1m"}, "only one of"),
        (b"fine " * 999, {"tokenizer": "char", "vocab_size": 300}, "--vocab-size is for"),
        (b"fine " * 999, {"settings": {"model.vocab_size": 100}}, "more than model.vocab_size"),
        (b"fine " * 999, {"settings": HUGE | {"checkpoint.save": False}}, "Choose a smaller model"),
        (b"fine " * 999, {"settings": {"train.device": "cuda:99"}}, "not available"),
    ],
    ids=range(14),
)
def test_bad_input_leaves_no_trace(content, options, message, tmp_path):
    if content is not None:
        (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(StokerError, match=re.escape(message)):
        stoker.train(tmp_path / "a.txt", tmp_path / "run", **QUICK | options)
    assert [path.name for path in tmp_path.iterdir()] == ["a.txt"] * (content is not None)


def test_nothing_is_overwritten(tmp_path):
    (texts := tmp_path / "texts").mkdir()
    (texts / "a.txt").write_text(prose(0, 300), encoding="utf-8")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "run.json").write_text("{}")
    stoker.train(texts, tmp_path / "run", **QUICK)
    assert [path.name for path in texts.iterdir()] == ["a.txt"]

    def refused(out, message, **changes):
        before = snapshot(tmp_path)
        with pytest.raises(StokerError, match=message):
            stoker.train(texts, tmp_path / out, **QUICK | changes)
        assert snapshot(tmp_path) == before

    refused("mine", "already holds other files")
    refused("mine/run.json", "is a file")
    refused("texts/run", "inside the source")
    refused("run", "--steps 3 is no larger", steps=3)
    refused("run", r"train\.seed = 0, and this command has 1", seed=1)
    refused("run", "holds a run with", preset=None)
    (texts / "a.txt").write_text(prose(1, 300), encoding="utf-8")
    refused("run", "a source was edited")
    (tmp_path / "run" / "checkpoints").rename(tmp_path / "moved")
    refused("run", "checkpoints of .* are gone")
    with pytest.raises(StokerError, match="inside --out"):
        stoker.train(tmp_path / "run" / "data", tmp_path / "run", **QUICK)


def test_validation_text_that_is_an_excerpt_is_noticed(story, tmp_path, capsys):
    (tmp_path / "val.txt").write_text(story.read_text(encoding="utf-8")[-2000:], encoding="utf-8")
    stoker.prepare(story, tmp_path / "data", val=tmp_path / "val.txt")
    assert "in the training text too" in capsys.readouterr().err
    chapters = [prose(seed, 50) for seed in range(10)]
    stoker.prepare(write_jsonl(tmp_path / "chapters.jsonl", chapters), tmp_path / "chapters")
    assert "in the training text too" not in capsys.readouterr().err
    stoker.prepare(write_jsonl(tmp_path / "book.jsonl", [*chapters, "".join(chapters)]), tmp_path / "book")
    assert "100% of the validation text" in capsys.readouterr().err


@pytest.mark.parametrize(("lr", "steps"), [(1e30, 1), (1e3, 40)])
def test_divergence_stops_an_unguarded_run_and_saves_nothing_broken(lr, steps, story, tmp_path):
    with pytest.raises(StokerError, match="diverged"):
        settings = {"optimizer.lr": lr, "checkpoint.every_steps": 1, "guard.enabled": False}
        stoker.train(story, tmp_path, preset="tiny", steps=steps, settings=settings)
    for path in tmp_path.glob("checkpoints/*/model.safetensors"):
        assert all(weight.isfinite().all() for weight in load_file(path).values())
    assert all(math.isfinite(line["loss"]) for line in read_jsonl(tmp_path / "metrics.jsonl"))
    assert read_jsonl(tmp_path / "events.jsonl")[-1]["event"] == "failure"
