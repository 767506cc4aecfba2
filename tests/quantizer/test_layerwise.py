"""Calibration and scoring go a block at a time. They must find what the whole model would."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from stoker import kernels
from stoker.checkpoint.bundle import Bundle
from stoker.interop import open_model
from stoker.model import CausalLM, build
from stoker.quantizer import layerwise, methods
from stoker.quantizer.api import parse_settings
from stoker.quantizer.kl_eval import Predictions
from stoker.quantizer.layerwise import Activations, Placement, collect_stats
from stoker.scoring import Windows
from support import DEVICE, assert_near, exhaustive, random_weights, small_spec

PLACE = Placement(DEVICE, torch.float32)


@pytest.fixture(scope="module")
def tokenizer(trained):
    return open_model(trained).tokenizer


@pytest.fixture
def text(tokenizer, monkeypatch):
    """In several batches, some with padding."""
    monkeypatch.setitem(layerwise.BATCH_TOKENS, DEVICE.type, 200)
    chance = np.random.default_rng(0)
    return Windows([chance.integers(67, size=size) for size in (300, 7, 59, 2, 130)], 0, tokenizer, 24)


def bundle(name, tokenizer, seed=0, **changes):
    spec = small_spec(name, **changes)
    return Bundle(spec, random_weights(spec, seed), tokenizer)


def whole(model):
    weights = {name: w.double() if w.is_floating_point() else w for name, w in model.weights.items()}
    return CausalLM(build(model.spec, weights)).eval()


def each_window(text):
    return [text.tensors(batch, torch.device("cpu")) for batch in text.batches(1)]


def quantize(source, method, text, **options):
    quantization, settings = parse_settings(method, options)
    return methods.quantized(source, quantization, text, settings, PLACE, torch.float32)


@pytest.mark.parametrize("name", ["gpt2", "window"])
def test_the_statistics_are_those_of_the_whole_model_without_padding(name, tokenizer, text):
    source = bundle(name, tokenizer, layers=3)
    network, inputs, activations = whole(source), {"mixer.out": [], "feed_forward": []}, Activations(text, DEVICE)
    for module, found in inputs.items():
        hook = network.get_submodule(f"blocks.2.{module}").register_forward_pre_hook
        hook(lambda _, given, found=found: found.append(given[0][0]))
    with torch.no_grad():
        for tokens, _ in each_window(text):
            network(tokens)
        for layer in range(3):
            seen = collect_stats(
                PLACE.stage(source.spec, source.weights, layer), activations, with_moments=True, advance=True
            )
        mixed, normed = map(torch.cat, inputs.values())
        hidden = kernels.activate(network.transformer.blocks[2].feed_forward.up(normed), source.spec.activation)
    for matrix, x in (("mixer.out", mixed), ("feed_forward.up", normed), ("feed_forward.down", hidden)):
        assert_near(seen[matrix].moments, x.T @ x, 1e-4, matrix)
        assert_near(seen[matrix].sizes, x.abs().sum(0), 1e-4, matrix)
        assert_near(seen[matrix].peaks, x.abs().amax(0), 1e-4, matrix)


@pytest.mark.parametrize(("name", "cap"), [("gpt2", 0.0), ("qk-norm", 2.0)])
def test_the_comparison_is_that_of_the_whole_models_logits(name, cap, tokenizer, text):
    source = bundle(name, tokenizer, logit_cap=cap)
    rounded, windows = quantize(source, "rtn", None), each_window(text)
    found = Predictions(rounded, text, PLACE, "").against(Predictions(source, text, PLACE, ""))
    with torch.no_grad():
        p, q = (torch.cat([net(ids)[0] for ids, _ in windows]).log_softmax(1) for net in map(whole, (source, rounded)))
    targets = torch.cat([targets[0] for _, targets in windows])
    assert found.tokens == len(targets)
    assert found.perplexity_before == pytest.approx(F.nll_loss(p, targets).exp().item(), rel=1e-4)
    assert found.perplexity_after == pytest.approx(F.nll_loss(q, targets).exp().item(), rel=1e-4)
    divergence = F.kl_div(q, p, log_target=True, reduction="batchmean").item()
    assert found.kl_divergence == pytest.approx(divergence, rel=2e-3)
    assert found.top_token_agreement == pytest.approx((p.argmax(1) == q.argmax(1)).double().mean().item(), abs=0.005)


@pytest.mark.parametrize("name", ["gpt2", "llama-grouped-tied-bias", exhaustive("relu2"), exhaustive("llama-3")])
def test_calibration_rescues_a_model_with_outlier_columns(name, tokenizer, text):
    """The outliers leave the function alone: the norms enlarge a few columns, and the weights shrink them again."""
    source = bundle(name, tokenizer)
    for layer, (norm, matrix) in enumerate([("mixer", "mixer.qkv"), ("feed_forward", "feed_forward.up")]):
        for key in {f"blocks.{layer}.{norm}_norm.{kind}" for kind in ("weight", "bias")} & source.weights.keys():
            source.weights[key][::11] *= 50
        source.weights[f"blocks.{layer}.{matrix}.weight"][:, ::11] /= 50
    original = Predictions(source, text, PLACE, "")

    def divergence(model):
        return Predictions(model, text, PLACE, "").against(original).kl_divergence

    rounding = divergence(quantize(source, "rtn", None))
    assert divergence(quantize(source, "awq", text)) < 0.75 * rounding
    assert divergence(quantize(source, "gptq", text)) < rounding  # it cannot mend columns that round to zero
    unsmoothed = divergence(quantize(source, "smoothquant", None))
    for method in ("smoothquant", "llm-int8"):
        assert divergence(quantize(source, method, text)) < 0.1 * unsmoothed, method


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_the_gpu_holds_no_more_of_a_deep_model_than_of_a_shallow_one(method, tokenizer, text):
    peaks = []
    for layers in (3, 3, 12):  # the first also allocates the libraries' workspaces
        source = bundle("llama", tokenizer, layers=layers, width=128)
        torch.cuda.reset_peak_memory_stats()
        original = Predictions(source, text, PLACE, "")
        Predictions(quantize(source, method, text), text, PLACE, "").against(original)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[2] - peaks[1] < 4 * 128 * 128
