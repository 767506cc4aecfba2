"""A loaded model that the user trains further with torch.optim is a MODEL for every function."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import stoker
from interop.test_families import IDS, assert_same_logits, their_logits
from interop.test_gguf import tensors
from stoker import StokerError
from stoker.checkpoint.bundle import Bundle, write_bundle
from stoker.interop import open_model
from stoker.model import AdapterSettings, parameter_table, trained_table
from support import (
    DEVICE,
    assert_near,
    exhaustive,
    only_in_test_all,
    outcome,
    prose,
    random_weights,
    run_cli,
    small_spec,
    snapshot,
)

ON_CPU = {"train.device": "cpu", "train.batch_size": 2, "base.compare": False, "eval.samples": 0}
PROMPT = list(range(1, 41))  # long enough to fill blocks of the prefix cache


def train_further(network, steps=2, ids=IDS):
    """It takes Stoker's network or one of transformers. A fused optimizer leaves the weights' versions alone."""
    optimizer = torch.optim.SGD([weight for weight in network.parameters() if weight.requires_grad], lr=0.1, fused=True)
    tokens = torch.tensor([ids], device=next(network.parameters()).device)
    for _ in range(steps):
        output = network(tokens[:, :-1])
        optimizer.zero_grad()
        F.cross_entropy(getattr(output, "logits", output)[0].float(), tokens[0, 1:]).backward()
        optimizer.step()


@pytest.fixture
def tuned(saved):
    model = stoker.load(saved("qwen3"), device="cpu")
    train_further(model.network)
    return model


@pytest.mark.parametrize("name", ["gpt2", "llama3", "mixtral", exhaustive("qwen3-moe"), exhaustive("mamba")])
def test_the_same_steps_give_the_same_model_as_in_transformers(name, saved, tmp_path):
    before = snapshot(saved(name))
    ours, theirs = stoker.load(saved(name), device="cpu"), AutoModelForCausalLM.from_pretrained(saved(name))
    train_further(ours.network)
    train_further(theirs)
    expected = theirs(torch.tensor([IDS])).logits[0].detach()
    assert (expected - their_logits(saved(name))).abs().max() > 0.1
    assert_near(ours.logits(IDS), expected, 1e-4)
    assert_near(their_logits(stoker.export(ours, tmp_path / "hf")), expected, 1e-4)
    assert snapshot(saved(name)) == before


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("name", "adapter"),
    [
        *((name, "none") for name in ("gpt2", "deepseek", "hybrid", "rwkv")),
        *(("qk-norm", kind) for kind in ("lora", "qlora", "bottleneck", "prefix")),
    ],
)
def test_gradients_reach_every_trained_weight(name, adapter, precision, usual_tokenizer, tmp_path):
    spec = small_spec(name, vocab_size=usual_tokenizer.vocab_size, width=64, dropout=0.1)
    spec = spec.adapted(AdapterSettings(kind=adapter))
    table = parameter_table(spec)
    weights = {key: table[key].stored(weight, torch.device("cpu")) for key, weight in random_weights(spec).items()}
    write_bundle(Bundle(spec, weights, usual_tokenizer), tmp_path / "model")
    before = snapshot(tmp_path / "model")
    model = stoker.load(tmp_path / "model", device=DEVICE.type, precision=precision)
    model.generate(max_tokens=2)  # which must leave nothing behind that autograd refuses
    trained = {key for key, info in trained_table(model.transformer.spec).items() if info.role != "balance"}
    for training in (True, False):
        model.network.train(training)
        train_further(model.network, steps=1, ids=PROMPT[:20])
        gradients = {key: weight.grad for key, weight in model.transformer.named_parameters()}
        assert trained and all(gradients[key].isfinite().all() and gradients[key].any() for key in trained)

    out = stoker.export(model, tmp_path / "out", format="stoker")
    again = stoker.load(out, device=DEVICE.type, precision=precision)
    assert torch.equal(again.logits(PROMPT[:20]), model.logits(PROMPT[:20]))
    assert snapshot(tmp_path / "model") == before


def test_export_quantize_and_evaluate_see_the_new_weights(tuned, saved, tmp_path):
    expected, weights = tuned.logits(IDS), {key: value.clone() for key, value in tuned.network.state_dict().items()}
    folder = stoker.export(tuned, tmp_path / "hf")
    assert_same_logits(folder, expected)
    stored = tensors(stoker.export(tuned, tmp_path / "model.gguf"))["blk.1.ffn_down.weight"]
    assert torch.tensor(stored.data).equal(tuned.transformer.blocks[1].feed_forward.down.weight.half())
    with pytest.raises(StokerError, match="`load` merges a LoRA"):
        stoker.export(tuned, tmp_path / "peft", format="peft")

    (text := tmp_path / "text.txt").write_text(prose(1, 100))
    options = {"method": "awq", "group": 32, "calibration": text, "device": "cpu"}
    small = [stoker.quantize(each, tmp_path / f"small-{i}", **options) for i, each in enumerate((tuned, folder))]
    torch.testing.assert_close(*(load_file(each.path / "model.safetensors") for each in small), atol=0, rtol=0)

    ours = stoker.evaluate(tuned, text=text).loss
    exported, original = (stoker.evaluate(each, text=text, device="cpu").loss for each in (folder, saved("qwen3")))
    assert ours == pytest.approx(exported, abs=1e-4) and abs(ours - original) > 0.01
    torch.testing.assert_close(tuned.network.state_dict(), weights, atol=0, rtol=0)


def test_generation_sees_the_new_weights_and_drops_nothing_out(made, story, tmp_path):
    model = stoker.load(made(dropout=0.5), device="cpu")
    engine, options = stoker.Engine(model), {"max_tokens": 6, "temperature": 0}

    def scores(engine):
        return [each.logprob for each in engine.generate([PROMPT], logprobs=0, **options)[0].logprobs]

    old_scores, old_text = scores(engine), model.generate(PROMPT, **options)
    train_further(model.network.train(), ids=PROMPT)
    fresh = stoker.load(stoker.export(model, tmp_path / "out", format="stoker"), device="cpu")
    assert scores(engine) == pytest.approx(scores(stoker.Engine(fresh)), abs=1e-4)
    assert scores(engine) != pytest.approx(old_scores, abs=1e-2)
    assert model.generate(PROMPT, **options) == fresh.generate(PROMPT, **options) != old_text
    assert torch.equal(model.logits(PROMPT), fresh.logits(PROMPT))
    assert stoker.evaluate(model, text=story).loss == stoker.evaluate(fresh, text=story).loss
    assert all(module.training for module in model.network.modules())


@pytest.mark.parametrize("adapter", [{}, {"adapter.kind": "lora"}])
def test_it_is_the_base_of_a_run_as_its_export_would_be(adapter, tuned, story, tmp_path):
    settings = ON_CPU | adapter
    folder = stoker.export(tuned, tmp_path / "exported", format="stoker")
    for name, base in (("run", tuned), ("expected", folder)):
        stoker.train(story, tmp_path / name, base=base, steps=2, settings=settings)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "expected")
    assert_same_logits(tmp_path / "run" / "start", tuned.logits(IDS))
    if adapter:
        out = stoker.export(tmp_path / "run", tmp_path / "peft", format="peft")
        assert_near(their_logits(out / "base"), tuned.logits(IDS), 1e-5)


def test_a_run_continues_from_the_weights_that_it_started_with_and_no_others(tuned, story, tmp_path):
    run, expected = tmp_path / "run", tuned.logits(IDS)
    stoker.train(story, run, base=tuned, steps=2, settings=ON_CPU)
    (run / "start" / "model.safetensors").write_bytes(b"damaged")
    assert stoker.train(story, run, base=tuned, steps=3, settings=ON_CPU).steps == 3
    assert_same_logits(run / "start", expected)

    with torch.no_grad():
        tuned.transformer.blocks[0].mixer.out.weight[0, 0] += 1e-6
    before = snapshot(run)
    with pytest.raises(StokerError, match=f"another base.*--from {run / 'start'}"):
        stoker.train(story, run, base=tuned, steps=3, settings=ON_CPU)
    assert snapshot(run) == before

    moved = shutil.move(run, tmp_path / "moved")
    assert stoker.train(story, moved, base=moved / "start", steps=4, settings=ON_CPU).steps == 4


def test_a_refused_call_leaves_no_copy(tuned, story, tmp_path):
    with pytest.raises(StokerError, match=r"model\.width=32, so it cannot be 64"):
        stoker.train(story, tmp_path / "run", base=tuned, steps=2, settings=ON_CPU | {"model.width": 64})
    with pytest.raises(StokerError, match="not its network"):
        stoker.export(tuned.network, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_it_can_be_a_teacher(tuned, story, tmp_path):
    folder = stoker.export(tuned, tmp_path / "exported", format="stoker")
    for name, teacher in (("run", tuned), ("expected", folder)):
        stoker.train(story, tmp_path / name, teacher=teacher, steps=2, settings=ON_CPU | {"distill.layers": 1})
    assert outcome(tmp_path / "run") == outcome(tmp_path / "expected")


@only_in_test_all
def test_a_run_on_two_ranks_resumes_in_a_new_process(tuned, story, tmp_path):
    run, whole = tmp_path / "run", tmp_path / "whole"
    settings = ON_CPU | {"checkpoint.every_steps": 2}
    stoker.train(story, whole, base=tuned, steps=4, devices=2, settings=settings)
    shutil.copytree(whole, run, symlinks=True)
    shutil.rmtree(run / "checkpoints" / "step-0000004")
    flags = [word for key, value in settings.items() for word in ("--set", f"{key}={json.dumps(value)}")]
    done = run_cli("train", story, "--from", run / "start", "--out", run, "--steps", 4, "--devices", 2, *flags)
    assert done.returncode == 0 and "Continuing from step 2" in done.stderr, done.stderr
    resumed, expected = (dict(open_model(each / "latest").weights) for each in (run, whole))
    torch.testing.assert_close(resumed, expected, atol=0, rtol=0)
