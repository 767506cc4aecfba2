"""muP and the gradient noise scale."""

import numpy as np
import pytest
import torch

import stoker
from stoker.config import nest
from stoker.model import build, parameter_table
from stoker.training.callbacks import noise_scale
from stoker.training.objective import CausalLMLoss
from stoker.training.settings import RunSettings
from stoker.training.trainer import Trainer
from support import GPT2, events, exhaustive

CPU = torch.device("cpu")


class Drawn:
    """Sequences that are drawn independently from a few, so that the true gradient is their mean's."""

    def __init__(self, kinds):
        self.all = np.random.default_rng(0).geometric(0.08, (kinds, 9)) % 64

    def rows(self, first, count):
        ids = self.all[[np.random.default_rng(index).integers(len(self.all)) for index in range(first, first + count)]]
        return ids[:, :-1], ids[:, 1:], np.zeros(count, np.int32)


def trainer(rows, model, **settings):
    sizes = {"vocab_size": 64, "context": 8, "layers": 2, "head_size": 8}
    return Trainer(RunSettings.parse(nest({"model": sizes | model} | settings)), rows, CPU, CausalLMLoss())


def changes(width, base_width, model, optimizer):
    """How far a few steps move the output of each sublayer, and the logits."""
    rows, outputs = Drawn(64), []
    run = trainer(
        rows, model | {"width": width, "base_width": base_width}, optimizer=optimizer, train={"batch_size": 16}
    )
    network = run.model.whole()
    sublayers = [layer for block in network.blocks for layer in (block.mixer.qkv, block.mixer, block.feed_forward)]

    def look():
        hooks = [layer.register_forward_hook(lambda _, __, out: outputs.append(out)) for layer in sublayers]
        with torch.no_grad():
            logits = network.logits(network(torch.from_numpy(rows.all[:, :-1])))
        seen, outputs[:] = [*outputs, logits], []
        for hook in hooks:
            hook.remove()
        return seen

    before = look()
    run.train(4, [])
    return np.array([(new - old).square().mean().sqrt() for new, old in zip(look(), before, strict=True)])


@pytest.mark.parametrize(
    ("model", "optimizer"),
    [
        ({}, {"kind": "adamw", "lr": 0.01}),
        (GPT2 | {"init": "gpt2"}, {"kind": "adamw", "lr": 0.01}),
        ({"qk_norm": True}, {"kind": "muon", "split_heads": True}),
        exhaustive({}, {"kind": "muon"}),
    ],
)
def test_activations_keep_their_size_across_16_times_the_width(model, optimizer):
    narrow = changes(16, 16, model, optimizer)
    assert (narrow == changes(16, 0, model, optimizer)).all()
    with_mup, without = (changes(256, base, model, optimizer) / narrow for base in (16, 0))
    print(f"with muP {with_mup.min():.2f} to {with_mup.max():.2f} times; without, up to {without.max():.0f}")
    assert 0.4 < with_mup.min() <= with_mup.max() < 2.5
    assert without.max() > 8


def test_mup_with_an_optimizer_that_has_no_rule_is_refused():
    with pytest.raises(stoker.StokerError, match="none for lamb"):
        RunSettings.parse(nest({"model.base_width": 64, "optimizer.kind": "lamb"}))


@pytest.mark.parametrize("batch_size", [16, exhaustive(7)])
def test_the_noise_scale_is_that_of_every_samples_gradient(batch_size):
    rows = Drawn(40)
    run = trainer(rows, {"width": 16, "layers": 1}, train={"batch_size": batch_size})
    run.train(10, [])
    spec = run.settings.model
    model = build(spec, {name: run.optimizer.master[name].double() for name in parameter_table(spec)})
    losses = (model.summed_loss(ids[None, :-1], ids[None, 1:]) for ids in torch.from_numpy(rows.all))
    grads = torch.stack(
        [torch.cat([g.flatten() for g in torch.autograd.grad(loss, model.parameters())]) for loss in losses]
    )
    true = float(grads.var(0, correction=0).sum() / grads.mean(0).square().sum())
    found = noise_scale.noise_scale(
        [noise_scale.measure(run, first * batch_size, batch_size) for first in range(1600 // batch_size)]
    )
    print(f"true {true:.2f}, found {found:.2f}")
    assert found == pytest.approx(true, rel=0.2)


def test_no_noise_scale_is_given_where_the_gradient_is_lost_in_it():
    assert (
        noise_scale.noise_scale([noise_scale.Measurement(signal, 50) for signal in (0.3, -0.2, 0.1, -0.1, 0.2)]) is None
    )
    assert "90% fewer steps" in noise_scale.advice(19 * 8, 8, 64) and "90% fewer tokens" in noise_scale.advice(
        8, 19 * 8, 64
    )


@pytest.mark.parametrize("devices", [1, exhaustive(2)])
def test_measuring_the_noise_leaves_no_trace(story, tmp_path, devices):
    settings = {"model.dropout": 0.1, "model.base_width": 32, "optimizer.even_neurons": True, "eval.samples": 0}
    if devices > 1:  # a machine with a GPU may have no second one
        settings["train.device"] = "cpu"
    for name, more in (("plain", {}), ("measured", {"report.noise_every": 1})):
        stoker.train(
            story, tmp_path / name, preset="tiny", steps=6, tokenizer="char", devices=devices, settings=settings | more
        )
    plain, measured = (
        [file.read_bytes() for file in sorted((tmp_path / name / "latest").glob("*.safetensors"))]
        for name in ("plain", "measured")
    )
    assert plain and plain == measured
    assert [event["step"] for event in events(tmp_path / "measured", "noise")] == [4, 5, 6]
