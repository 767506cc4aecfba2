"""Batching, the cache and speculation change how fast tokens come, and never which."""

import random
from collections import Counter, defaultdict
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from engine.small import ALPHABET, engine_of, greedy, logprobs_of, small_model
from stoker import Engine, StokerError
from stoker.engine import ContextError, Sampling
from stoker.tokenizer import train_char
from support import EXHAUSTIVE, KINDS, SPECS, exhaustive

model_of = cache(small_model)


def prompts(count, seed=0):
    pick = random.Random(seed)
    return [pick.choices(range(60), k=pick.randint(1, 20)) for _ in range(count)]


@pytest.mark.parametrize("name", SPECS | KINDS)
def test_a_batch_in_chunks_equals_the_plain_forward_pass(name):
    model = small_model(name)
    written = engine_of(model, step_tokens=7).generate(prompts(3), temperature=0, max_tokens=8)
    assert [each.tokens for each in written] == [greedy(model, ids, 8) for ids in prompts(3)]


@pytest.mark.triton
@pytest.mark.parametrize("name", ["window", exhaustive("gpt2")])
def test_on_its_own_kernels(name):
    """Without graphs, the prompt's first chunk and all of the draft's need no logits."""
    models = [small_model(name, kernels=each, layers=1) for each in ("own", "reference")]
    own, plain = (engine_of(model, model, step_tokens=6, cuda_graphs=False) for model in models)
    assert own.generate([range(9)], max_tokens=3, seed=0) == plain.generate([range(9)], max_tokens=3, seed=0)


@pytest.mark.gpu
@pytest.mark.parametrize("speculate", [False, True])
@pytest.mark.parametrize("step_tokens", [600, 8192], ids=["in tiled graphs", "too long for a graph"])
def test_long_prompts(speculate, step_tokens):
    model, pick = model_of(context=2048), random.Random(0)
    long = [pick.choices(range(60), k=length) for length in (3, 900, 2000, 70, 1500)]
    engine = engine_of(model, model if speculate else None, step_tokens=step_tokens)
    written = engine.generate(long, temperature=0, max_tokens=9)
    assert [each.tokens for each in written] == [greedy(model, ids, 9) for ids in long]


@settings(max_examples=300 if EXHAUSTIVE else 20)
@given(
    st.integers(0, 2**32), st.sampled_from(["none", "overlap", "lookup", "model"]), st.sampled_from([1, 3, 4, 16]),
    st.integers(1, 40), st.integers(1, 6), st.integers(48, 100), st.booleans(),
)  # fmt: skip
def test_any_traffic_gives_each_request_what_it_would_get_alone(seed, mode, block, step, slots, cache, prefixes):
    pick, model = random.Random(seed), model_of(ends=True, layers=1)
    draft = {"lookup": "lookup", "model": model_of(ends=True, layers=1, noise=0.1)}.get(mode)
    engine = engine_of(
        model, draft, block_size=block, step_tokens=step, max_sequences=slots, cache_tokens=cache,
        prefix_cache=prefixes, overlap=mode == "overlap",
    )  # fmt: skip
    stem, orders, aborted, deltas = pick.choices(range(4), k=20), {}, set(), defaultdict(list)
    while len(orders) < 5 or engine.busy:
        if len(orders) < 5 and pick.random() < 0.5:
            ids = stem[: pick.randint(0, 20)] + pick.choices(range(4), k=pick.randint(1, 6))
            extra = pick.choice([{}, {}, {"top_k": 3}, {"frequency_penalty": 1}, {"prompt_logprobs": True}])
            numbers = {"max_tokens": pick.randint(0, 22), "n": pick.randint(1, 2), "temperature": pick.choice([0, 1])}
            sampling = Sampling(seed=len(orders), **numbers, **extra)
            orders[engine.add(ids, sampling)] = ids, sampling
        if orders and pick.random() < 0.02:
            aborted.add(request := pick.choice(list(orders)))
            engine.abort(request)
        for delta in engine.step():
            assert delta.request not in aborted
            deltas[delta.request, delta.index].append(delta)
    stats = engine.stats()
    assert (stats.running, stats.waiting, stats.blocks_used) == (0, 0, 0)

    alone = model._engine
    for request in orders.keys() - aborted:
        for index, expected in enumerate(alone.generate([orders[request][0]], orders[request][1])):
            got = deltas[request, index]
            assert [token for delta in got for token in delta.tokens] == expected.tokens
            assert [delta.finish for delta in got] == [None] * (len(got) - 1) + [expected.finish]
            for ours, theirs in zip(got[0].prompt_logprobs or (), expected.prompt_logprobs or (), strict=True):
                assert (ours.token, ours.logprob) == (theirs.token, pytest.approx(theirs.logprob, abs=1e-4))


def test_a_prefix_is_computed_once():
    engine, stem = engine_of(model_of()), list(range(21))
    first, again, other = (engine.generate([ids], max_tokens=2)[0] for ids in (stem, [*stem[:18], 5], [9, *stem[1:]]))
    assert (first.cached, again.cached, other.cached, engine.stats().cached_tokens) == (0, 16, 0, 16)


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_parallel_samples_share_the_prompts_blocks(prefix_cache):
    engine = engine_of(model_of(), prefix_cache=prefix_cache)
    engine.add(list(range(34)), n=8, max_tokens=5, seed=0)
    engine.step()
    assert (engine.stats().running, engine.stats().blocks_used) == (8, 8 + 8)
    assert engine.generate([list(range(34))], max_tokens=1)[0].cached == 32 * prefix_cache


@pytest.mark.parametrize("draft", ["model", "lookup"])
def test_speculation_keeps_the_distribution(draft):
    """Completions of four tokens, out of three, against their exact probabilities."""
    model, ids, samples = model_of(layers=1), [0, 1, 2, 0, 0, 1, 1, 2, 2, 1, 0, 2, 0, 1], 16 * 128
    engine = engine_of(model, model_of(layers=1, noise=0.5) if draft == "model" else draft, max_sequences=256)
    only_three = {"logit_bias": dict.fromkeys(range(3), 100), "temperature": 3, "max_tokens": 4, "n": 128}
    written = engine.generate([ids] * 16, [Sampling(seed=seed, **only_three) for seed in range(16)])
    chances = {(): 1.0}
    for _ in range(4):
        chances = {
            (*start, token): chance * float(share)
            for start, chance in chances.items()
            for token, share in enumerate((logprobs_of(model, [*ids, *start])[-1, :3] / 3).softmax(0))
        }
    seen = Counter(tuple(each.tokens) for each in written)
    assert min(chances.values()) * samples > 3
    assert sum((seen[key] - samples * p) ** 2 / (samples * p) for key, p in chances.items()) < 124.8  # χ²(80), p=0.001
    assert 0.1 < engine.stats().accepted / engine.stats().drafted < 0.9


def test_a_perfect_draft_is_always_accepted():
    engine = engine_of(model_of(), model_of(), draft_tokens=3)
    assert [len(delta.tokens) for delta in engine.stream([1, 2], max_tokens=11, seed=0)] == [1, 4, 4, 2]
    assert engine.stats().drafted == engine.stats().accepted == 7


def test_flops_are_those_that_pytorch_counts():
    model = model_of(kernels="reference")
    engine, spec = engine_of(model), model.network.spec
    with FlopCounterMode(display=False) as counter:
        engine.generate([list(range(10))], max_tokens=5, temperature=0)
    counts = counter.get_flop_counts()["Global"]
    dense = sum(count for op, count in counts.items() if op in (torch.ops.aten.mm, torch.ops.aten.addmm))
    assert engine.stats().flops == dense + 4 * spec.layers * spec.width * sum(range(1, 15))


def test_streams_interleave_and_leaving_frees_the_cache():
    engine = engine_of(model_of())
    streams = [engine.stream(ids, temperature=0, max_tokens=20) for ids in prompts(2)]
    firsts = [[next(stream).tokens[0] for stream in streams] for _ in range(5)]
    assert list(map(list, zip(*firsts, strict=True))) == [greedy(model_of(), ids, 5) for ids in prompts(2)]
    for stream in streams:
        stream.close()
    assert not engine.busy and engine.stats().blocks_used == 0


def test_a_stream_keeps_the_deltas_of_added_requests_for_step():
    engine = engine_of(model_of())
    engine.add([1, 2], temperature=0, max_tokens=3)
    engine.generate([[3]], max_tokens=9)
    assert engine.busy and [delta.tokens[0] for delta in engine.step()] == greedy(model_of(), [1, 2], 3)


def test_a_stream_may_be_collected_in_the_middle_of_a_step(monkeypatch):
    engine = engine_of(model_of())
    next(stream := engine.stream([1], max_tokens=40))
    launch = engine._executor.launch
    monkeypatch.setattr(engine._executor, "launch", lambda scheduled: stream.close() or launch(scheduled))
    assert engine.generate([[1, 2]], temperature=0, max_tokens=3)[0].tokens == greedy(model_of(), [1, 2], 3)
    assert not engine.busy


def test_logits_that_are_not_finite_end_only_their_own_request():
    model = small_model()
    model.network.embedding.weight.data[7] = torch.nan
    engine, finishes = engine_of(model), {}
    requests = [engine.add(ids, max_tokens=6, logit_bias={7: -100}) for ids in ([1, 2, 3, 4, 5], [7] * 9)]
    while engine.busy:
        finishes |= {delta.request: delta.finish for delta in engine.step()}
    assert [finishes[request] for request in requests] == ["length", "error"]
    with pytest.raises(StokerError, match="not finite"):
        engine.generate([[7]])
    assert engine.generate([[1, 2]], temperature=0, max_tokens=3)[0].tokens == greedy(model, [1, 2], 3)


def test_a_step_that_fails_leaves_a_working_engine(monkeypatch):
    engine = engine_of(model_of())
    with monkeypatch.context() as patch:
        patch.setattr(engine._executor, "launch", lambda scheduled: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.generate([list(range(12))])
    assert engine.generate([list(range(12))], temperature=0, max_tokens=3)[0].tokens == greedy(model_of(), range(12), 3)


@pytest.mark.parametrize(
    ("prompt", "options", "error", "words"),
    [
        ([1] * 48, {}, ContextError, "48 tokens and 1 more"),
        ([1] * 8, {"max_tokens": 41}, ContextError, "context of 48"),
        ([60], {}, StokerError, "from 0 to 59"),
        ([], {}, StokerError, "one or more"),
        (7, {}, StokerError, "token ids"),
        ([1.5], {}, StokerError, "token ids"),
        ([1], {"logit_bias": {60: 1}}, StokerError, "logit_bias"),
        ([1], {"temprature": 1}, StokerError, "temperature"),
    ],
)
def test_a_bad_request_is_refused_and_leaves_nothing(prompt, options, error, words):
    engine = engine_of(model_of())
    with pytest.raises(error, match=words):
        engine.generate([[1], prompt], **options)
    assert not engine.busy


def test_impossible_engines_are_refused():
    other = small_model()
    other.tokenizer = train_char([ALPHABET[1:]], False)
    for words, options in {
        "another vocabulary": {"draft": other},
        "only 24 positions": {"draft": small_model("gpt2", context=24)},
        "overlap cannot go with a draft": {"draft": "lookup", "settings": {"engine.overlap": True}},
        "engine.context must be": {"settings": {"engine.context": 49}},
        "GiB free": {"settings": {"engine.cache_tokens": "1T"}},
        "Raise engine.cache_tokens": {"settings": {"engine.cache_tokens": 16, "engine.context": 40}},
        "is loaded": {"device": "cpu"},
    }.items():
        with pytest.raises(StokerError, match=words):
            Engine(model_of(), **options)


def test_a_model_is_made_from_anothers_network():
    model = small_model()
    again = type(model)(network=model.network, tokenizer=model.tokenizer)
    assert again.generate("AB", max_tokens=5, seed=1) == model.generate("AB", max_tokens=5, seed=1)
