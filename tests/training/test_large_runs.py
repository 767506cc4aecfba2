"""Recomputation, offload, the sharded path with one rank, and the batch ramp, in one process."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker.model.context import ForwardContext
from stoker.model.recompute import recompute
from stoker.training.settings import RunSettings
from support import DEVICE, GPU, assert_near, random_model, read_jsonl, small_spec

RAMP = {"train.first_batch_size": 4, "train.ramp_steps": 6, "schedule.batch_scaling": "linear"}


@pytest.mark.parametrize("name", ["gpt2", "window"])
def test_recomputation_keeps_less_and_gives_the_same_gradients(name):
    spec, kept, grads = small_spec(name, layers=6, dropout=0.2), {}, {}
    tokens = torch.randint(67, (3, 24), device=DEVICE)
    for what in ("none", "selective", "full"):
        model, saved = recompute(random_model(spec, DEVICE).train(), what), {}

        def note(tensor, saved=saved):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = model.loss(
                model(tokens, ForwardContext(dropout_seeds=torch.arange(3, dtype=torch.int32, device=DEVICE))), tokens
            )
        kept[what] = sum(saved.values())
        grads[what] = torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(model.parameters()))])
        assert_near(grads[what], grads["none"], 1e-5)
    assert kept["none"] > kept["selective"] > kept["full"] and kept["none"] > 4 * kept["full"]


@pytest.mark.parametrize("kind", ["adamw", "muon", "lamb", "shampoo"])
def test_every_way_to_save_memory_gives_the_same_run(kind, story, tmp_path):
    """On a GPU the first is a graph that is recorded anew as the batch grows, and the sharded ones use NCCL."""
    ways = [{}, {"parallel.zero": 3, "train.recompute": "full"}, {"parallel.zero": 1, "train.micro_batch_size": 3}]
    ways += [{"parallel.offload": True, "train.micro_batch_size": 5}] * (kind != "shampoo")
    ways += [{"train.recompute": "full"}, {"train.recompute": "selective"}] * GPU
    losses = []
    for index, way in enumerate(ways):
        settings = RAMP | way | {"optimizer.kind": kind, "train.precision": "fp32", "eval.samples": 0}
        result = stoker.train(story, tmp_path / str(index), preset="tiny", steps=8, tokenizer="char", settings=settings)
        metrics = read_jsonl(tmp_path / str(index) / "metrics.jsonl")
        losses.append(torch.tensor([*(line["loss"] for line in metrics), result.val_loss]))
        assert_near(losses[-1], losses[0], 2e-3 if kind == "shampoo" else 1e-4, str(way))
    assert [line["tokens"] // 64 for line in metrics] == [4, 8, 16, 24, 36, 48, 64, 80]
    assert metrics[2]["lr"] / metrics[1]["lr"] == pytest.approx(2 * 6 / 7)  # twice the batch, a step further down


@given(st.integers(1, 8), st.integers(1, 9), st.integers(1, 40), st.integers(0, 10**5))
def test_a_ramp_rises_to_the_batch_and_a_token_budget_is_kept(first, times, ramp, tokens):
    train = {"first_batch_size": first, "batch_size": first * times, "ramp_steps": ramp}
    settings = RunSettings.parse({"model": {"context": 16}, "train": train})
    sizes = [settings.train.batch_at(step) for step in range(1, ramp + 2)]
    assert sizes == sorted(sizes) and sizes[0] >= first and sizes[-1] == first * times
    steps = settings.steps_for(tokens)
    assert steps == 1 or settings.tokens_by(steps) <= tokens
    assert settings.tokens_by(steps + 1) > tokens
