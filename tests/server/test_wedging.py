"""No request holds up the others, and /health tells when something does."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from stoker import LanguageModel

PATH, CHAT = "/v1/completions", "/v1/chat/completions"
SHORT = {"prompt": "The stoker", "max_tokens": 1}
LONG = {"prompt": "The", "max_tokens": 100, "ignore_eos": True}
LOOPING = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}{{ messages[0].content }}"


def test_a_template_that_loops_fails_its_chats_and_nothing_else(start, tiny_model):
    served = start(LanguageModel(tiny_model.transformer, tiny_model.tokenizer.with_chat_template(LOOPING)))
    with ThreadPoolExecutor(8) as pool:
        chats = [pool.submit(served.fetch, CHAT, {"messages": [{"role": "user", "content": "Hi"}]}) for _ in range(8)]
        assert served.fetch(PATH, SHORT).status == served.fetch("/health").status == 200
    for chat in chats:
        assert chat.result().status == 400
        assert "template" in chat.result().text


@pytest.mark.parametrize(
    ("crowd", "sequences"),
    [
        ([LONG | {"prompt": list("abcdefgh"), "n": 128}], 1024),
        ([LONG | {"prompt": list("abcdefghij"), "n": 104}], 1040),
        ([LONG] * 20, 20),
    ],
    ids=["8 prompts with 128 choices", "the whole queue", "long generations in every slot"],
)
def test_a_short_request_is_answered_within_a_few_steps(start, crowd, sequences):
    served = start()
    served.allow(0)
    with ExitStack() as stack:
        for body in crowd:
            stack.enter_context(closing(served.send(PATH, body)))
        served.wait_for_sequences(sequences)
        served.allow(2)
        served.wait_until(lambda now: now["generated_tokens_total"] == 2 * 16)
        short = stack.enter_context(closing(served.send(PATH, SHORT)))
        served.wait_for_sequences(sequences + 1)
        served.allow(4)
        assert json.load(short.getresponse())["usage"]["completion_tokens"] == 1


@pytest.fixture
def clock(monkeypatch):
    """The time that /health goes by, which passes only when a test adds to `now`."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(
        "stoker.server.async_engine.time", SimpleNamespace(**vars(time) | {"monotonic": lambda: clock.now})
    )
    return clock


class Hold:
    """Stands in for a method, whose first call waits until the `with` block ends."""

    def __init__(self, owner, name):
        self.reached, self._released, self._method = threading.Event(), threading.Event(), getattr(owner, name)
        setattr(owner, name, self)

    def __call__(self, *arguments):
        self.reached.set()
        self._released.wait(60)
        return self._method(*arguments)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._released.set()


@pytest.mark.parametrize(("method", "words"), [("step", "engine is stuck"), ("check", "Reading requests is stuck")])
def test_health_tells_of_a_stall_even_after_the_client_has_left(start, clock, method, words):
    served = start()
    with Hold(served.engine, method) as hold:
        with closing(served.send(PATH, SHORT)):
            assert hold.reached.wait(60)
        clock.now += 29
        assert served.fetch("/health").status == 200
        clock.now += 5
        assert served.refusal("/health") == (503, "unhealthy", None)
        assert words in served.fetch("/health").text
    assert served.fetch(PATH, SHORT).status == served.fetch("/health").status == 200


def test_health_tells_of_steps_that_compute_nothing(start, clock):
    served = start()
    served.allow(0)
    with closing(served.send(PATH, SHORT)):
        served.wait_for_sequences(1)
        clock.now += 35
        time.sleep(0.02)  # more such steps
        assert served.fetch("/health").status == 503


def test_health_is_good_after_a_long_rest_and_through_a_long_request(start, clock):
    served, statuses = start(), []
    assert served.fetch(PATH, SHORT).status == 200
    served.wait_for_sequences(0)
    while served.server._async_engine.health._working_since is not None:
        time.sleep(0.001)
    clock.now += 10**6
    assert served.fetch("/health").status == 200
    step = served.step

    def slow_step():
        clock.now += 25
        statuses.append(served.fetch("/health").status)
        return step()

    served.step = slow_step
    assert served.fetch(PATH, LONG | {"max_tokens": 10}).status == 200
    assert statuses == [200] * 10


def test_a_large_step_of_a_large_model_may_take_long(start, clock, monkeypatch):
    monkeypatch.setattr("stoker.server.async_engine.flops_per_token", lambda spec: 6 * 8e9)
    served = start()
    with Hold(served.engine._executor, "launch") as hold, closing(served.send(PATH, SHORT | {"prompt": [7] * 500})):
        assert hold.reached.wait(60)
        clock.now += 600
        assert served.fetch("/health").status == 200
        clock.now += 10**4
        assert served.fetch("/health").status == 503


def test_a_dead_engine_fails_its_requests_and_health(start, capsys):
    def die():
        raise SystemExit

    served = start()
    served.step = die
    for _ in range(2):
        assert served.refusal(PATH, SHORT) == (503, "unhealthy", None)
    assert served.refusal("/health") == (503, "unhealthy", None)
    assert "SystemExit" in capsys.readouterr().err
