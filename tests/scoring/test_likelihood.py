import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker import kernels
from stoker.model import CausalLM
from stoker.model.adapters.settings import AdapterSettings
from stoker.scoring import likelihood
from stoker.scoring.accuracy import likelihoods
from stoker.scoring.likelihood import Request, batches, encode_requests, score_batch
from stoker.tokenizer import train_bpe
from support import DEVICE, KINDS, SPECS, exhaustive, prose, random_model, small_spec

FEW = st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple)  # so that many prefixes are shared
REQUESTS = st.lists(st.builds(Request, FEW, FEW, st.just(())), min_size=1, max_size=12)


def alone(network, request):
    """In float64, with nothing shared."""
    with torch.no_grad():
        logits = CausalLM(network)(torch.tensor([request.context + request.continuation[:-1]]))
    logits = logits[0, len(request.context) - 1 :]
    wanted = list(request.continuation)
    return logits.log_softmax(1)[range(len(wanted)), wanted].sum().item(), logits.argmax(1).tolist() == wanted


def assert_as_alone(found, spec, requests, tolerance=1e-4):
    exact = random_model(spec, dtype=torch.float64)
    logprobs, greedy = zip(*(alone(exact, request) for request in requests), strict=True)
    assert [each.logprob for each in found] == pytest.approx(logprobs, rel=tolerance)
    assert tuple(each.greedy for each in found) == greedy


def questions(spec, count):
    """With a shared opening, and the greedy continuation among the choices."""
    draw, network, requests = random.Random(0), random_model(spec), []
    for _ in range(count):
        ids = context = (1, 2, 3, *draw.choices(range(67), k=draw.randrange(12)))
        for _ in range(3):
            ids += (int(CausalLM(network)(torch.tensor([ids]))[0, -1].argmax()),)
        wrong = [tuple(draw.choices(range(67), k=draw.randint(1, 8))) for _ in range(2)]
        requests += [Request(context, each) for each in (ids[-3:], ids[-3:-2], (*ids[-3:-1], 0), *wrong)]
    return requests


@pytest.mark.parametrize("name", [*SPECS, "hybrid", *(exhaustive(kind) for kind in KINDS if kind != "hybrid")])
def test_shared_prefixes_change_no_score(name, monkeypatch):
    spec = small_spec(name, logit_cap=3.0 * (name == "llama"))
    requests = questions(spec, 6)
    monkeypatch.setitem(likelihood.BATCH_TOKENS, DEVICE.type, 70)
    monkeypatch.setattr(likelihood, "_LOGITS", 67 * 5)
    found = likelihoods(random_model(spec, DEVICE), requests)
    assert sum(each.greedy for each in found) >= 12
    assert_as_alone(found, spec, requests)


@pytest.mark.parametrize("kind", ["prefix", "lora"])
def test_with_an_adapter(kind):
    requests = questions(spec := small_spec("llama").adapted(AdapterSettings(kind=kind)), 2)
    assert_as_alone(likelihoods(random_model(spec, DEVICE), requests), spec, requests)


@pytest.mark.triton
@pytest.mark.parametrize("name", ["gpt2", "window"])
def test_on_stokers_own_kernels(name):
    requests = questions(spec := small_spec(name, layers=1, heads=2), 1)
    with kernels.use("own"):
        found = score_batch(random_model(spec, DEVICE), requests)
    assert_as_alone(found, spec, requests, 1e-3)


@settings(max_examples=25)
@given(REQUESTS)
def test_each_distinct_prefix_is_computed_once(requests):
    network, seen = random_model(spec := small_spec("window", layers=1)), []
    network.blocks[0].feed_forward.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[:2]))
    assert_as_alone(score_batch(network, requests), spec, requests)
    rows = [request.context + request.continuation[:-1] for request in requests]
    assert seen == [(1, len({row[:end] for row in rows for end in range(1, len(row) + 1)}))]


@given(REQUESTS, st.integers(1, 40))
def test_batches_hold_every_request_once(requests, budget):
    assert sorted(index for batch in batches(requests, budget) for index in batch) == list(range(len(requests)))


@pytest.mark.parametrize("context", ["", "The stoker", "The stoker\n", "The sto", "Old Zo"])
def test_choices_are_encoded_as_whole_texts_and_cut_at_one_token(context):
    tokenizer, endings = train_bpe([prose(0, 200)], 330, True), ["ker feeds", " feeds", "ë"]
    requests = encode_requests(tokenizer, context, endings)
    (shared,) = {request.context for request in requests}
    known = [token for token in shared if token != tokenizer.begin_id]
    for request, ending in zip(requests, endings, strict=True):
        assert request.continuation
        assert [*known, *request.continuation] == tokenizer.encode(context + ending)
    assert shared and context.rstrip().startswith(tokenizer.decode(known))
