"""The Triton kernels and the CUDA graph against the reference path, through the real trainer."""

import pytest
import torch

import stoker
from support import GPT2, read_jsonl

pytestmark = pytest.mark.triton
MODELS = {"gpt2": GPT2 | {"init": "gpt2"}, "llama": {"qk_norm": True}}


def losses(text, out, model, steps, **settings):
    settings = {"model": model, "eval.samples": 0} | {k.replace("__", "."): v for k, v in settings.items()}
    stoker.train(text, out, preset="tiny", tokenizer="char", steps=steps, settings=settings)
    return torch.tensor([line["loss"] for line in read_jsonl(out / "metrics.jsonl")])


@pytest.mark.parametrize("name", MODELS)
def test_a_few_steps_in_fp32(name, story, tmp_path):
    model = MODELS[name] | {"context": 16, "width": 32, "layers": 1, "dropout": 0.1}
    small = {
        "train__batch_size": 3,
        "train__micro_batch_size": 2,
        "train__precision": "fp32",
        "data__val_max_bytes": 64,
    }
    own, reference = (losses(story, tmp_path / k, model, 4, kernels=k, **small) for k in ("own", "reference"))
    torch.testing.assert_close(own, reference, rtol=1e-4, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "optimizer"), [("gpt2", "muon"), ("llama", "muon"), ("gpt2", "adamw")])
def test_200_tuned_steps_follow_the_reference(name, optimizer, shared_data, tmp_path):
    """bf16, Triton and a graph, against fp32, PyTorch's operations and no graph."""
    text = shared_data / "tinyshakespeare.txt"
    model = MODELS[name] | {"layers": 4, "width": 256, "context": 256}
    common = {"train__batch_size": 32, "optimizer__kind": optimizer, "schedule__warmup": 0.2}
    tuned = losses(text, tmp_path / "tuned", model, 200, train__micro_batch_size=16, **common)
    plain = losses(text, tmp_path / "plain", model, 200, kernels="reference", train__precision="fp32", **common)
    gaps = (tuned / plain - 1).abs()
    print(f"{name}, {optimizer}: {plain[0]:.3f} to {plain[-1]:.3f}; gap mean {gaps.mean():.2%}, most {gaps.max():.2%}")
    assert plain[-1] < 0.65 * plain[0]
    assert gaps.mean() < 0.005
    assert gaps.max() < 0.02


@pytest.mark.gpu
def test_replays_equal_eager_steps_with_dropout(story, tmp_path):
    """A graph that froze its batch, its rate or a dropout mask would part from the eager run."""
    model = MODELS["gpt2"] | {"dropout": 0.3, "kv_heads": 4}
    graphed, eager = (losses(story, tmp_path / str(on), model, 30, train__cuda_graph=on) for on in (True, False))
    torch.testing.assert_close(graphed, eager, rtol=1e-3, atol=0)
