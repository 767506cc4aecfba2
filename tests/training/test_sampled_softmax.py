"""The sampled softmax: its estimate, its steps however they are cut, its sizing, and whole runs."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch

import stoker
from stoker import StokerError
from stoker.cost_model.step_time import step_time
from stoker.data.sampler import dropout_seeds
from stoker.hardware.cards import CARDS
from stoker.model import build
from stoker.training.callback import Callback
from stoker.training.methods.pretrain import Pretraining
from stoker.training.objective import CausalLMLoss
from stoker.training.sampled_softmax import CandidateSampler, SampledLoss, suits, with_sampled_softmax
from stoker.training.settings import RunSettings
from stoker.training.sizing import workload
from stoker.training.trainer import Trainer
from support import DEVICE, assert_near, outcome, random_weights, read_jsonl, small_spec

VOCAB = 4096
ZIPF = 1 / np.arange(3.0, VOCAB + 3) ** 1.2
ZIPF /= ZIPF.sum()


class Text:
    """Tokens by Zipf's law, but for the samples in `wild`, whose tokens are all different."""

    def __init__(self, context=24, wild=()):
        self.windows = np.random.default_rng(0).choice(VOCAB, (2048, context + 1), p=ZIPF)
        for sample in wild:
            self.windows[sample] = sample * context + np.arange(context + 1)

    def rows(self, first, count):
        windows = self.windows[first : first + count]
        return windows[:, :-1], windows[:, 1:], dropout_seeds(0, first, count)


def settings_of(model=None, **train):
    spec = small_spec("llama", **{"vocab_size": VOCAB} | (model or {}))
    train = {"batch_size": 8, "precision": "fp32", "device": DEVICE.type, "sampled_softmax": True} | train
    return RunSettings.parse({"model": spec.model_dump(), "train": train})


def trainer_of(settings, text):
    objective = with_sampled_softmax(CausalLMLoss(z_loss=settings.train.z_loss), text, settings)
    return Trainer(settings, text, DEVICE, objective, start=random_weights(settings.model))


def test_every_token_counts_once_on_average():
    """So the sum of any exponentials is estimated without bias, even when very few are drawn."""
    weights, is_target, draws = np.geomspace(1, 30, 12), np.isin(np.arange(12), [0, 5, 11]), 6000
    sampler, counted = CandidateSampler(weights, 7), np.zeros((draws, 12))
    for row, seed in zip(counted, dropout_seeds(0, 0, draws).tolist(), strict=True):
        ids, bias = sampler.draw(is_target, seed)
        assert len(set(ids)) == 7
        row[ids] = np.exp(bias)
    assert (counted[:, is_target] == 1).all()
    errors = counted.std(0) / math.sqrt(draws)
    assert errors.max() < 0.07
    assert (abs(counted.mean(0) - 1) <= 3.5 * errors).all()


def test_the_loss_and_its_gradient_are_near_those_of_the_full_softmax():
    """On logits that follow the tokens' frequencies, with much more that depends on the context."""
    generator, settings, text = torch.Generator().manual_seed(0), settings_of(), Text()
    weights = random_weights(settings.model)
    weights["head.weight"][:, 0] = torch.from_numpy(ZIPF).log()
    model = build(settings.model, weights)
    objective, full = with_sampled_softmax(CausalLMLoss(), text, settings), CausalLMLoss()
    sums = {objective: [0, 0], full: [0, 0]}
    for first in range(0, 128, 8):
        hidden = torch.randn(8, 24, 32, generator=generator).index_fill(2, torch.tensor(0), 1).requires_grad_()
        samples = range(first, first + 8)
        for each, total in sums.items():
            (batch,) = each.micro_batches(each.step_inputs(text, samples, samples), lambda rows: [rows], 0)
            assert (batch.candidates is None) == (each is full)
            loss, count = each.loss(model, hidden, batch)
            total[0] += loss.item() / count.item() / 16
            total[1] += torch.autograd.grad(loss, hidden)[0]
    assert sums[objective][0] == pytest.approx(sums[full][0], abs=0.01)
    assert_near(sums[objective][1], sums[full][1], 0.1)


@pytest.mark.parametrize("group", [0, 3])
def test_a_step_is_the_definition_however_it_is_cut(group):
    model_options = {"tied_head": True, "logit_cap": 3.0}
    text, results = Text(), []
    for micro_batch_size in (8, 5, 1):
        settings = settings_of(model_options, softmax_group=group, micro_batch_size=micro_batch_size, z_loss=0.01)
        trainer = trainer_of(settings, text)
        results.append(trainer.next_step(0.5, 8).clone())

    tokens, targets, _, ids, biases = trainer.objective.step_inputs(text, range(8), range(8))
    assert len(ids) == (3 if group else 1)
    model = build(settings.model, {name: weight.double() for name, weight in random_weights(settings.model).items()})
    bias = torch.full((len(ids), VOCAB), -math.inf).scatter(1, ids, biases)
    logits = model.logits(model(tokens)) + bias[torch.arange(8) // (group or 8), None]
    sums = logits.logsumexp(2)
    loss = (sums - logits.gather(2, targets[..., None])[..., 0] + 0.01 * sums**2).mean()
    norm = torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(model.parameters()))]).norm()
    for result in results:
        assert_near(result, torch.stack([loss, norm]), 1e-5)


def test_a_batch_with_too_many_targets_takes_the_full_softmax_on_every_rank():
    text = Text(wild=range(12, 16))
    settings = settings_of(softmax_candidates=90, softmax_group=4)
    sampled = trainer_of(settings, text)
    full = Trainer(settings, text, DEVICE, CausalLMLoss(), start=random_weights(settings.model))
    same = [sampled.next_step(0, 8).equal(full.next_step(0, 8)) for _ in range(3)]
    assert same == [False, True, False]
    assert not len(sampled.objective.step_inputs(text, range(8, 16), range(8, 12))[-1])


def test_the_candidates_follow_the_data_or_are_not_worth_it(caplog):
    def candidates(text, **train):
        objective = with_sampled_softmax(CausalLMLoss(), text, settings_of({"context": 256}, **train))
        if not isinstance(objective, SampledLoss):
            return None
        steps = [objective.step_inputs(text, *[range(first, first + 8)] * 2)[-1] for first in range(1024, 1424, 8)]
        return max(ids.shape[1] if len(ids) else math.inf for ids in steps)

    narrow, wide, uniform = Text(256), Text(256), Text(256)
    narrow.windows %= 100
    uniform.windows = np.random.default_rng(0).integers(VOCAB, size=wide.windows.shape)
    assert candidates(narrow) == 384 < candidates(wide) <= 1024
    assert candidates(wide, softmax_candidates=1000) == 1000
    assert not caplog.text.count("too few")
    assert candidates(wide, softmax_candidates=100) == math.inf
    assert "train.softmax_candidates=100 is too few for 100%" in caplog.text
    assert candidates(wide, softmax_candidates=VOCAB) is None
    assert candidates(uniform, softmax_group=8, batch_size=8) > 1700
    uniform.windows = np.arange(uniform.windows.size).reshape(-1, 257) % VOCAB
    assert candidates(uniform) is None


def test_it_suits_a_small_model_with_a_large_vocabulary_and_is_priced():
    def run(layers=5, width=384, **more):
        model = {"layers": layers, "width": width, "vocab_size": 0}
        return RunSettings.parse({"model": model} | more)

    assert suits(run(), 32_768)
    assert not suits(run(), 4096)
    assert not suits(run(24, 2048), 32_768)
    assert not suits(run(parallel={"devices": 2, "tensor": 2}), 32_768)
    assert not suits(run(distill={"teacher": "gpt2"}), 32_768)
    full = run().changed({"model": {"vocab_size": 32_768}})
    sampled = full.changed({"train": {"sampled_softmax": True}})
    card = CARDS["h100"]
    assert 0.6 < sum(step_time(workload(sampled), card)) / sum(step_time(workload(full), card)) < 0.85


def test_a_split_head_takes_the_full_softmax_and_says_so(caplog):
    full, settings = CausalLMLoss(), settings_of().changed({"parallel": {"devices": 2, "tensor": 2}})
    assert with_sampled_softmax(full, Text(), settings) is full
    assert "parallel.tensor splits the head" in caplog.text


def test_what_it_cannot_serve_is_refused():
    class OwnLoss(Pretraining):
        def token_loss(self, logits, targets):
            return -logits.gather(1, targets[:, None])[:, 0]

    assert Pretraining.supports_sampled_softmax and not OwnLoss.supports_sampled_softmax
    for changes, message in [
        ({"train": {"method": "sft"}}, "not for the method sft"),
        ({"distill": {"teacher": "gpt2"}}, "not for the method distill"),
    ]:
        with pytest.raises(StokerError, match=message):
            settings_of().changed(changes)


def test_a_run_samples_until_its_last_steps_and_continues_exactly(story, tmp_path, monkeypatch):
    settings = {"model.layers": 1, "model.context": 16, "train.batch_size": 4, "eval.samples": 0, "eval.every_steps": 5}
    settings |= {"train.sampled_softmax": True, "train.softmax_candidates": 28, "train.softmax_group": 2}
    settings |= {"train.full_softmax": 0.2, "train.input_noise": 0.1, "data.val_max_bytes": 200}
    options = {"preset": "tiny", "steps": 20, "tokenizer": "char", "settings": settings}
    sampled, step_inputs = {}, SampledLoss.step_inputs

    def noted(self, rows, samples, own):
        inputs = step_inputs(self, rows, samples, own)
        sampled[samples.start // 4 + 1] = len(inputs[-1]) > 0
        return inputs

    class Stop(Callback):
        def on_sync(self, trainer):
            if trainer.state.step == 10:
                trainer.request_stop()

    monkeypatch.setattr(SampledLoss, "step_inputs", noted)
    whole = Path(stoker.train(story, tmp_path / "whole", **options))
    assert [sampled[step] for step in range(1, 21)] == [True] * 16 + [False] * 4
    losses = [line["loss"] for line in read_jsonl(whole / "metrics.jsonl")]
    assert losses[-1] < losses[0] - 0.3
    stoker.train(story, tmp_path / "parts", callbacks=[Stop()], **options)
    assert len(read_jsonl(tmp_path / "parts" / "metrics.jsonl")) == 10
    stoker.train(story, tmp_path / "parts", **options)
    assert outcome(tmp_path / "parts") == outcome(whole)
