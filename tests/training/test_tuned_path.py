"""The Triton kernels and the CUDA graph against the reference path, through the real trainer."""

import pytest
import torch

import stoker
from stoker.optim.rules.muon import orthogonalize
from support import GPT2, exhaustive, read_jsonl

pytestmark = pytest.mark.triton
MODELS = {"gpt2": GPT2 | {"init": "gpt2"}, "llama": {"qk_norm": True}}


def losses(text, out, model, steps, **settings):
    settings = {"model": model, "eval.samples": 0} | {k.replace("__", "."): v for k, v in settings.items()}
    stoker.train(text, out, preset="tiny", tokenizer="char", steps=steps, settings=settings)
    return torch.tensor([line["loss"] for line in read_jsonl(out / "metrics.jsonl")])


@pytest.mark.parametrize(
    ("name", "optimizer"), [("llama", "muon"), exhaustive("gpt2", "adamw"), exhaustive("gpt2", "muon")]
)
def test_a_few_steps_in_fp32(name, optimizer, story, tmp_path):
    model = MODELS[name] | {"context": 16, "width": 32, "layers": 1, "dropout": 0.1}
    small = {
        "optimizer__kind": optimizer,
        "train__batch_size": 3,
        "train__micro_batch_size": 2,
        "train__precision": "fp32",
        "data__val_max_bytes": 64,
    }
    own, reference = (losses(story, tmp_path / k, model, 4, kernels=k, **small) for k in ("own", "reference"))
    torch.testing.assert_close(own, reference, rtol=1e-4, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "optimizer", "kernels", "precision"),
    [
        ("gpt2", "muon", "auto", "bf16"),
        ("llama", "muon", "auto", "bf16"),
        ("gpt2", "adamw", "auto", "bf16"),
        ("llama", "muon", "own", "bf16"),
        ("gpt2", "adamw", "own", "fp16"),
        pytest.param("gpt2", "adamw", "auto", "fp8", marks=pytest.mark.fp8),
        pytest.param("llama", "muon", "own", "fp8", marks=pytest.mark.fp8),
    ],
)
def test_200_tuned_steps_follow_the_reference(name, optimizer, kernels, precision, shared_data, tmp_path):
    """16 bits, Triton and a graph, against fp32, PyTorch's operations and no graph."""
    text = shared_data / "tinyshakespeare.txt"
    model = MODELS[name] | {"layers": 4, "width": 256, "context": 256}
    common = {"train__batch_size": 32, "optimizer__kind": optimizer, "schedule__warmup": 0.2}
    how = {"kernels": kernels, "train__precision": precision, "train__micro_batch_size": 16}
    tuned = losses(text, tmp_path / "tuned", model, 200, **common | how)
    plain = losses(text, tmp_path / "plain", model, 200, kernels="reference", train__precision="fp32", **common)
    gaps = (tuned / plain - 1).abs()
    print(f"{plain[0]:.3f} to {plain[-1]:.3f}; gap mean {gaps.mean():.2%}, most {gaps.max():.2%}")
    assert plain[-1] < 0.65 * plain[0]
    assert gaps.mean() < (0.01 if precision == "fp8" else 0.005)
    assert gaps.max() < (0.04 if precision == "fp8" else 0.02)


@pytest.mark.gpu
def test_replays_equal_eager_steps_with_dropout(story, tmp_path):
    """A graph that froze its batch, rate or dropout mask, or whose streams raced, would part from the eager run."""
    model = MODELS["gpt2"] | {"dropout": 0.3, "kv_heads": 4}
    refined = {"optimizer__even_neurons": True, "optimizer__split_heads": True, "optimizer__momentum_warmup": 20}
    graphed, eager = (
        losses(story, tmp_path / str(on), model, 30, train__cuda_graph=on, **refined) for on in (True, False)
    )
    assert torch.equal(graphed, eager)


@pytest.mark.gpu
def test_real_exhaustion_of_memory_lowers_the_micro_batch(story, tmp_path, capsys):
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**30
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)
    try:
        model = MODELS["llama"] | {"layers": 4, "width": 256, "context": 256}
        assert losses(story, tmp_path, model, 3, train__batch_size=256).isfinite().all()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Out of memory" in capsys.readouterr().err


@pytest.mark.gpu
def test_running_out_of_memory_on_a_side_stream_while_recording(story, tmp_path, monkeypatch, capsys):
    failures = [torch.OutOfMemoryError()]

    def fails_once(x, *rest):
        if failures and torch.cuda.is_current_stream_capturing():
            raise failures.pop()
        return orthogonalize(x, *rest)

    monkeypatch.setattr("stoker.optim.rules.muon.orthogonalize", fails_once)
    assert losses(story, tmp_path, MODELS["llama"], 3).isfinite().all()
    assert "Out of memory" in capsys.readouterr().err
