"""Requests share the engine, whatever one of them asks for. Waiting is counted in steps."""

import random
from collections import Counter, defaultdict
from functools import cache

import pytest

from engine.small import engine_of, small_model
from stoker.engine import Sampling
from stoker.engine.scheduler import Scheduler
from stoker.engine.sequences import Sequence
from support import EXHAUSTIVE

model_of = cache(small_model)
BLOCK = 16


class Simulation:
    """The scheduler at its real sizes, with a stand-in for the device that checks what each piece would read."""

    def __init__(self, slots=256, cache_tokens=2**20, step_tokens=2048, prefix_cache=True, overlap=False, drafts=None):
        self.scheduler = Scheduler(cache_tokens // BLOCK, BLOCK, slots, step_tokens, drafts)
        self.step_tokens, self.prefix_cache, self.overlap = step_tokens, prefix_cache, overlap
        self.steps, self.num_computed_tokens, self.unfinished = 0, 0, Counter()
        self._random, self._in_flight, self._live = random.Random(0), [], set()

    def add(self, prompt=8, tokens=1, n=1, prompts=1, scored=False, stem=()):
        key = object()
        group = self.scheduler.queue.group(key)
        for _ in range(prompts):
            ids = [*stem, *self._random.choices(range(1000), k=prompt)]
            salt = b"" if self.prefix_cache else self._random.randbytes(8) if n > 1 else None
            size, wanted = len(ids), 0 if scored else len(ids) - 1
            sequences = [
                Sequence(list(ids), size, size + tokens, SAMPLING, 0, salt, size, wanted, False, group)
                for _ in range(n)
            ]
            self.scheduler.queue.add(group, sequences)
            self._live.update(sequences)
        self.unfinished[group] = n * prompts
        return group

    def step(self, times=1):
        for _ in range(times):
            scheduled = self.scheduler.schedule()
            assert all(sequence.slot is not None for sequence in scheduled.admitted)
            assert all(chunk.stop <= len(chunk.sequence.blocks) * BLOCK for chunk in scheduled.chunks)
            tokens = sum(chunk.stop - chunk.start for chunk in scheduled.chunks)
            assert tokens <= self.step_tokens
            self.steps, self.num_computed_tokens, chunks = (
                self.steps + 1,
                self.num_computed_tokens + tokens,
                scheduled.chunks,
            )
            if self.overlap:
                chunks, self._in_flight = self._in_flight, chunks
            for chunk in chunks:
                sequence = chunk.sequence
                if chunk.stop >= chunk.num_tokens and sequence in self._live:
                    sequence.tokens.append(self._random.randrange(1000))
                    if len(sequence.tokens) == sequence.max_length:
                        self.end(sequence)

    def end(self, sequence):
        self.scheduler.remove(sequence)
        self._live.remove(sequence)
        self.unfinished[sequence.group] -= 1

    def steps_until_done(self, *groups, most=100_000):
        start = self.steps
        while any(self.unfinished[group] for group in groups):
            assert self.steps - start < most
            self.step()
        return self.steps - start


SAMPLING = Sampling()
# The engine's settings, and the requests that crowd it.
CROWDS = {
    "8 prompts with 128 choices": ({}, [{"prompts": 8, "n": 128, "tokens": 500}]),
    "several of those": ({}, [{"prompts": 2, "n": 128, "tokens": 500}] * 4),
    "long generations in every slot": ({"slots": 32}, [{"tokens": 2000}] * 32),
    "and more of them waiting": ({"slots": 32}, [{"tokens": 2000}] * 100),
    "one slot": ({"slots": 1}, [{"tokens": 2000}]),
    "a long prompt": ({}, [{"prompt": 120_000}]),
    "long prompts of many lengths": ({}, [{"prompt": size} for size in (120_000, 50_000, 20_000, 120_000)]),
    "many prompts in one request": ({}, [{"prompt": 500, "prompts": 300}]),
    "a long prompt to score": ({}, [{"prompt": 30_000, "scored": True}]),
    "choices that fill the cache": ({"cache_tokens": 4096}, [{"prompt": 60, "prompts": 8, "n": 16, "tokens": 500}]),
    "a generation that fills the cache": ({"cache_tokens": 4096}, [{"prompt": 4050, "tokens": 46}]),
    "a prompt that does not fit yet": ({"cache_tokens": 8192}, [{"prompt": 900, "tokens": 2000}, {"prompt": 8000}]),
    "more sequences than a step has tokens": ({"step_tokens": 32}, [{"prompt": 1, "n": 128, "tokens": 500}]),
    "guesses that fill the step": (
        {"step_tokens": 256, "drafts": lambda sequence, most: min(32, most)},
        [{"prompt": 1, "n": 64, "tokens": 500}],
    ),
}


@pytest.mark.parametrize("prefix_cache", [True, False], ids=["prefix cache", "none"])
@pytest.mark.parametrize("crowd", CROWDS)
def test_a_short_request_is_not_held_up(crowd, prefix_cache):
    settings, requests = CROWDS[crowd]
    simulation = Simulation(**settings, prefix_cache=prefix_cache)
    for request in requests:
        simulation.add(**request)
    simulation.step(10)
    for _ in range(2):
        assert simulation.steps_until_done(simulation.add(tokens=1), most=50) <= 10
    simulation.steps_until_done(simulation.add(tokens=16), most=100)


def test_a_request_with_no_stated_length_gets_a_turn_among_long_generations():
    simulation = Simulation(slots=8)
    for _ in range(8):
        simulation.add(tokens=4000)
    simulation.step(128)
    (chat,) = simulation.add(tokens=4000).waiting
    simulation.step(100)
    assert len(chat.tokens) == chat.prompt_length + 100


def test_large_requests_come_to_equal_shares():
    simulation = Simulation(slots=60)
    groups = []
    for _ in range(3):
        groups.append(simulation.add(prompt=200, n=128, tokens=1000))
        simulation.step(40)
    assert [len(group.running) for group in groups] == [20, 20, 20]


def test_short_requests_without_end_starve_neither_a_generation_nor_a_prompt():
    simulation = Simulation(slots=4, cache_tokens=8192)
    long = [simulation.add(tokens=300), simulation.add(prompt=8000)]
    while any(simulation.unfinished[group] for group in long):
        assert simulation.steps < 2000
        while simulation.scheduler.queue.waiting < 8:
            simulation.add(tokens=2)
        simulation.step()


@pytest.mark.parametrize("prefix_cache", [True, False], ids=["prefix cache", "none"])
def test_short_requests_get_in_while_long_ones_take_turns(prefix_cache):
    simulation = Simulation(slots=32, prefix_cache=prefix_cache)
    for _ in range(100):
        simulation.add(prompt=500, tokens=5000)
    simulation.step(600)
    for _ in range(8):
        simulation.steps_until_done(simulation.add(tokens=1), most=30)
        simulation.step(20)


@pytest.mark.parametrize(
    "settings", [{"prefix_cache": False}, {"cache_tokens": 2**14}, {"cache_tokens": 2**15}], ids=str
)
def test_taking_turns_recomputes_little(settings):
    simulation = Simulation(slots=8, **settings)
    simulation.steps_until_done(*[simulation.add(prompt=1000, tokens=600) for _ in range(40)])
    assert simulation.scheduler.preemptions
    burst = 4 * 2048 + 1600 + settings.get("cache_tokens", 0) / 4  # the last is what the cache was expected to keep
    assert simulation.num_computed_tokens < 40 * 1600 * (1 + 1 / 15) + burst


def test_requests_that_come_together_compute_their_common_start_once():
    simulation, stem = Simulation(), list(range(4800))
    simulation.steps_until_done(*[simulation.add(prompt=20, stem=stem) for _ in range(10)])
    assert simulation.num_computed_tokens == 4800 + 10 * 20


def test_one_request_alone_is_never_preempted_for_a_slot():
    simulation = Simulation(slots=4)
    assert simulation.steps_until_done(simulation.add(prompts=12, tokens=300)) == 3 * 300
    assert not simulation.scheduler.preemptions


@pytest.mark.parametrize("seed", range(300 if EXHAUSTIVE else 20))
def test_any_traffic_ends_and_leaves_nothing_behind(seed):
    pick = random.Random(seed)
    simulation = Simulation(
        slots=pick.randint(1, 12),
        cache_tokens=pick.choice([320, 640, 4096]),
        step_tokens=pick.choice([1, 5, 40, 500]),
        prefix_cache=pick.random() < 0.5,
        overlap=pick.random() < 0.5,
    )
    groups, scheduler = [], simulation.scheduler
    for _ in range(12):
        sizes = {"prompt": pick.choice([1, 20, 150]), "tokens": pick.choice([1, 10, 160]), "n": pick.choice([1, 1, 5])}
        groups.append(simulation.add(**sizes, scored=pick.random() < 0.2))
        simulation.step(pick.choice([0, 1, 30]))
        if pick.random() < 0.2:
            leaving = pick.choice(groups)
            for sequence in [*leaving.running, *leaving.waiting]:
                simulation.end(sequence)
    simulation.steps_until_done(*groups)
    assert (scheduler.running, scheduler.queue.waiting, scheduler.queue.groups) == ([], 0, {})
    assert scheduler.pool.free == scheduler.pool.count


@pytest.mark.parametrize(
    ("name", "draft", "settings"),
    [
        ("llama", None, {}),
        ("llama", None, {"overlap": True}),
        ("llama", None, {"overlap": True, "prefix_cache": False, "cache_tokens": 64}),
        ("llama", "lookup", {}),
        ("llama", "model", {"step_tokens": 12}),
        ("mamba2", None, {"overlap": True}),
    ],
)
@pytest.mark.parametrize("choices", [1, 3], ids=["among equals", "from a larger request"])
def test_giving_way_changes_no_output(name, draft, settings, choices):
    model = model_of(name, layers=1)
    draft = model_of(name, layers=1, noise=0.5) if draft == "model" else draft
    engine = engine_of(model, draft, max_sequences=3, **settings)
    asked, written = {}, defaultdict(list)

    def add(ids, **options):
        sampling = Sampling(seed=len(asked), repetition_penalty=1.2, **options)
        asked[request := engine.add(ids, sampling)] = ids, sampling
        return request

    def step():
        for delta in engine.step():
            written[delta.request, delta.index] += delta.tokens

    for first in range(3 // choices):
        add([first, 2, 3, 4, 5], n=choices, max_tokens=42)
    for _ in range(3):
        step()
    for token in range(2):
        short = add([token, 9], max_tokens=1)
        for _ in range(5):
            step()
        assert written[short, 0]
    assert engine.stats().preemptions
    while engine.busy:
        step()
    for request, (ids, sampling) in asked.items():
        alone = engine_of(model).generate([ids], sampling)
        assert [written[request, index] for index in range(sampling.n)] == [each.tokens for each in alone]
