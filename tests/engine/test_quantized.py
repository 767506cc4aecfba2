"""Packed weights and the 8-bit cache in the engine."""

import pytest
import torch

from engine.small import ALPHABET, engine_of, greedy, logprobs_of
from stoker import LanguageModel
from stoker.engine.kv_cache import cache_bytes_per_token
from stoker.model import AdapterSettings, build, parameter_table
from stoker.quant import Quantization, mark_outliers
from stoker.tokenizer import train_char
from support import DEVICE, GPU, assert_near, random_weights, small_spec

PROMPTS = [[5, 1, 7], list(range(20, 39))]


def packed_model(name, quantization, adapter=None):
    """And the plain model that has its weights as they were rounded."""
    plain = small_spec(name, context=48).adapted(adapter or AdapterSettings())
    spec, weights = plain.quantized(quantization), {k: w.to(DEVICE) for k, w in random_weights(plain).items()}
    stored = dict(weights)
    for key, info in parameter_table(spec).items():
        if packing := info.packing:
            columns, marks = info.shape[1], None
            if packing.outliers:
                marks = mark_outliers(torch.arange(packing.layout(columns).outliers) * 3, columns).to(DEVICE)
                stored[key.replace(".weight", ".outliers")] = marks
            stored[key] = packing.pack(weights[key], marks=marks)
            weights[key] = packing.unpack(stored[key], columns, marks=marks)
    tokenizer = train_char([ALPHABET], False)
    return (LanguageModel(build(*each).eval(), tokenizer) for each in ((spec, stored), (plain, weights)))


@pytest.mark.parametrize(("name", "method", "bits"), [("llama", "rtn", 4), ("gpt2", "rtn", 8), ("window", "nf4", 4)])
def test_packed_weights_write_what_they_would_unpacked(name, method, bits):
    packed, plain = packed_model(name, Quantization(method=method, bits=bits))
    written = engine_of(packed, step_tokens=7).generate(PROMPTS, temperature=0, max_tokens=6)
    assert [each.tokens for each in written] == [greedy(plain, ids, 6) for ids in PROMPTS]


@pytest.mark.parametrize(
    ("quantization", "adapter", "least", "most"),
    [
        ({"method": "smoothquant"}, "none", 1e-4, 1e-2),
        ({"method": "llm-int8"}, "none", 1e-4, 1e-2),
        pytest.param({"method": "fp8"}, "none", 1e-3, 4e-2, marks=pytest.mark.fp8),
        ({"cache_bits": 8}, "none", 1e-5, 5e-3),
        ({"method": "rtn", "cache_bits": 8}, "prefix", 1e-5, 5e-3),
    ],
)
def test_what_is_rounded_on_the_way_is_rounded_alike_in_chunks(quantization, adapter, least, most):
    packed, plain = packed_model("qk-norm", Quantization(**quantization), AdapterSettings(kind=adapter))
    (written,) = engine_of(packed, step_tokens=7).generate(PROMPTS[1:], max_tokens=8, seed=0, logprobs=0)
    ids, chosen = PROMPTS[1] + written.tokens, torch.tensor([each.logprob for each in written.logprobs])
    whole, exact = (
        logprobs_of(model, ids)[-9:-1].gather(1, torch.tensor(ids[-8:])[:, None])[:, 0] for model in (packed, plain)
    )
    assert_near(chosen, whole, most if GPU else least / 2)  # a sum in another order can tip a value to the next level
    assert least < (whole - exact).norm() / exact.norm() < most


def test_the_engine_can_choose_the_cache_of_any_model():
    narrow, plain = packed_model("llama", Quantization(cache_bits=8))

    def logprobs(model, bits):
        (written,) = engine_of(model, cache_bits=bits).generate(PROMPTS[1:], max_tokens=4, seed=0, logprobs=0)
        return [each.logprob for each in written.logprobs]

    assert logprobs(narrow, 0) == logprobs(plain, 8) != logprobs(plain, 0) == logprobs(narrow, 16)
    assert [cache_bytes_per_token(narrow.network, bits) for bits in (0, 16)] == [2 * 8 * (8 + 4), 2 * 8 * 8 * 4]
