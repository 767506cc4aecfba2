"""A real server on loopback, around a tiny random model."""

import http.client
import json
import socket
import threading
import time
from contextlib import ExitStack, closing

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from stoker import LanguageModel
from stoker.engine import Engine
from stoker.server import Server, ServerSettings, bind
from stoker.tokenizer import train_bpe
from support import prose, random_model, small_spec

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}assistant:"


class Served:
    def __init__(self, model, stack, key=None, overlap=False, **settings):
        limits = {"engine.max_sequences": 16, "engine.cache_tokens": 2048, "engine.block_size": 16}
        self.engine = Engine(model, settings=limits | {"engine.overlap": overlap})
        self.step, self.engine.step = self.engine.step, self._gated_step
        self._steps = None
        self.listener = listener = bind("127.0.0.1", 0)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**14)  # so that a client can fill it
        self.server = Server(self.engine, listener, ServerSettings.parse(settings), name="owner/tiny", api_key=key)
        self.url, self.port = stack.enter_context(self.server).url, listener.getsockname()[1]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0, timeout=60)
        stack.enter_context(self.client)
        self._auth = {"Authorization": f"Bearer {key}"} if key else {}

    def allow(self, steps):
        """Holds the engine after that many more steps, so that no test has to race it. None lets it run."""
        self._steps = None if steps is None else threading.Semaphore(steps)

    def _gated_step(self):
        steps = self._steps
        return self.step() if steps is None or steps.acquire(timeout=0.005) else []

    def send(self, path, body=None, headers=None, method=None):
        """An open connection, with its request sent."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, self._auth | (headers or {}))
        return connection

    def fetch(self, *request, **options):
        with closing(self.send(*request, **options)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
            return response

    def refusal(self, *request, **options):
        """The status, code and parameter of an error, whose shape is checked."""
        response = self.fetch(*request, **options)
        assert response.status >= 400, response.text
        assert response.headers["Content-Type"] == "application/json"
        error = json.loads(response.text)["error"]
        assert set(error) == {"message", "type", "param", "code"}
        assert 0 < len(error["message"]) < 700
        return response.status, error["code"], error["param"]

    def metrics(self):
        families = text_string_to_metric_families(self.fetch("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return {":".join([s.name.removeprefix("stoker_"), *s.labels.values()]): s.value for s in samples}

    def wait_until(self, holds):
        deadline = time.monotonic() + 60
        while not holds(metrics := self.metrics()):
            assert time.monotonic() < deadline, metrics
            time.sleep(0.02)
        return metrics

    def wait_for_sequences(self, number):
        return self.wait_until(lambda now: now["sequences_running"] + now["sequences_waiting"] == number)


@pytest.fixture(scope="session")
def tiny_model():
    """Most of its tokens are single bytes, so it writes characters in pieces."""
    tokenizer = train_bpe([prose(0, 100)], 300, several_documents=True).with_chat_template(TEMPLATE)
    spec = small_spec("llama", vocab_size=tokenizer.vocab_size, context=512, layers=1)
    return LanguageModel(random_model(spec), tokenizer)


@pytest.fixture(scope="module")
def _shared(tiny_model):
    with ExitStack() as stack:
        yield Served(tiny_model, stack)


@pytest.fixture
def served(_shared):
    """The module's server. Every test must leave it with no block in use and no internal error."""
    yield _shared
    _shared.allow(None)
    metrics = _shared.wait_for_sequences(0)
    assert metrics["cache_blocks_used"] == 0
    assert "requests_total:500" not in metrics


@pytest.fixture
def start(tiny_model):
    """Starts a server of the test's own. `start.stop()` ends it early."""
    with ExitStack() as stack:

        def start(model=tiny_model, **options):
            return Served(model, stack, **options)

        start.stop = stack.close
        yield start
