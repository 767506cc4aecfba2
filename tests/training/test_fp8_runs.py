"""Training in FP8. On a CPU, the references stand in for the arithmetic that it lacks."""

from signal import SIGINT, raise_signal
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import stoker
from stoker import StokerError
from support import read_jsonl

pytestmark = pytest.mark.fp8


@pytest.fixture
def train(story, monkeypatch):
    monkeypatch.setattr("stoker.hardware.has_fp8", lambda device: True)

    def train(out, precision, stop_at=None):
        settings = {"train.precision": precision, "model.dropout": 0.1, "eval.samples": 0}
        interrupt = SimpleNamespace(on_step_end=lambda record: record.step == stop_at and raise_signal(SIGINT))
        return stoker.train(
            story, out, preset="tiny", tokenizer="char", steps=30, settings=settings, callbacks=[interrupt]
        )

    return train


def test_fp8_learns_as_the_wider_precision_does_and_resumes_exactly(train, tmp_path):
    wide, whole = train(tmp_path / "wide", "auto"), train(tmp_path / "whole", "fp8")
    assert whole.val_loss != wide.val_loss
    assert whole.val_loss == pytest.approx(wide.val_loss, rel=0.02)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "parts", "fp8", stop_at=2)
    train(tmp_path / "parts", "fp8")
    first, second = (load_file(tmp_path / run / "latest/model.safetensors") for run in ("whole", "parts"))
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize(("before", "after"), [("auto", "fp8"), ("fp8", "auto")])
def test_a_run_continues_in_another_precision(train, before, after, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, before, stop_at=2)
    train(tmp_path, after)
    losses = [line["loss"] for line in read_jsonl(tmp_path / "metrics.jsonl")]
    assert len(losses) == 30
    assert losses[-1] < 0.6 * losses[0]


def test_what_cannot_run_in_fp8_is_refused_before_anything_is_written(story, trained, tmp_path):
    def refused(message, **settings):
        with pytest.raises(StokerError, match=message):
            stoker.train(story, tmp_path / "run", preset="tiny", settings={"train.precision": "fp8"} | settings)

    refused("model.hidden to be a multiple of 16, not 100", model={"hidden": 100})
    refused("CPU .* has no FP8 arithmetic", **{"train.device": "cpu"})
    assert not (tmp_path / "run").exists()
    with pytest.raises(StokerError, match="fp8 is for training"):
        stoker.load(trained, precision="fp8")
