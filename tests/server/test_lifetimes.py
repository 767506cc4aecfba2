"""Clients that leave or stall, an engine that fails, and a server that stops."""

import asyncio
import copy
import json
import socket
import threading
from contextlib import closing

import aiohttp
import openai
import pytest

from stoker import LanguageModel
from stoker.server import bind

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

PATH = "/v1/completions"
ENDLESS = {"prompt": "The stoker", "max_tokens": 450, "ignore_eos": True}
SHORT = ENDLESS | {"max_tokens": 3}


@pytest.mark.parametrize("overlap", [False, True], ids=["in turn", "overlapped as on a GPU"])
def test_200_clients_of_whom_a_third_leave_mid_stream(start, overlap):
    async def client(session, i):
        leaves, length = i % 3 == 0, 2 + i % 9
        body = ENDLESS | {"prompt": [7] * 20 + [i] * (i % 40), "n": 1 + i % 2, "stream": leaves or i % 5 > 0}
        body |= {} if leaves else {"max_tokens": length, "stream_options": {"include_usage": True}}
        async with session.post(served.url + PATH, json=body) as response:
            assert response.status == 200
            if leaves:
                assert b'"finish_reason":null' in await response.content.readline()
                return response.close()
            text = await response.text()
        last = text.split("\n\n")[-3].removeprefix("data: ") if body["stream"] else text
        assert json.loads(last)["usage"]["completion_tokens"] == length * body["n"]

    async def crowd():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            clients = asyncio.gather(*(client(session, i) for i in range(200)))
            await asyncio.to_thread(served.wait_for_sequences, 300)  # all are there at once
            served.allow(None)
            await clients

    served = start(overlap=overlap)
    served.allow(0)
    asyncio.run(crowd())
    after = served.wait_for_sequences(0)
    assert after["cache_blocks_used"] == 0
    statuses = {name[-3:]: number for name, number in after.items() if name.startswith("requests_total")}
    assert statuses == {"200": 133, "499": 67}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("steps", [0, 2], ids=["queued", "running"])
def test_a_client_that_leaves_frees_its_blocks(served, stream, steps):
    served.allow(0)
    with closing(served.send(PATH, ENDLESS | {"prompt": ["a", "b"], "n": 2, "stream": stream})):
        served.wait_for_sequences(4)
        served.allow(steps)
        served.wait_until(lambda now: bool(now["cache_blocks_used"]) == bool(steps))
    assert served.wait_for_sequences(0)["cache_blocks_used"] == 0  # with the engine held, so nothing ran to its end


@pytest.mark.parametrize("patience", [0.1, 600])
def test_a_client_that_stops_reading_holds_up_nobody_and_is_dropped_in_the_end(start, patience):
    served = start(patience=patience)
    body = json.dumps(ENDLESS | {"n": 16, "max_tokens": 24, "logprobs": 20, "stream": True}).encode()
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**12)
        connection.connect(("127.0.0.1", served.port))
        connection.sendall(b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        if patience < 1:
            served.wait_until(lambda now: "requests_total:499" in now)
        else:
            served.wait_until(lambda now: now["generated_tokens_total"] == 16 * 24 and not now["cache_blocks_used"])
            assert served.fetch(PATH, SHORT).status == 200
            assert connection.makefile("rb").read().count(b"data: ") == 16 * 24 + 1


def test_a_stream_that_must_wait_to_write_loses_nothing(start, monkeypatch):
    monkeypatch.setattr("stoker.server.async_engine._WRITING_SHARE", 1e-9)
    monkeypatch.setattr("stoker.server.async_engine._MAX_PAUSE", 600)
    served = start()
    with closing(served.send(PATH, ENDLESS | {"max_tokens": 40, "stream": True})) as connection:
        writes = list(iter(connection.getresponse().read1, b""))
    assert b"".join(writes).count(b'"finish_reason"') == 40
    assert len(writes) < 10


def test_tokenising_does_not_hold_up_other_requests(start):
    served = start()
    begun, allowed, encode = threading.Event(), threading.Event(), served.engine.encode
    served.engine.encode = lambda prompt: (prompt == "slow" and (begun.set(), allowed.wait(60)), encode(prompt))[1]
    with closing(served.send(PATH, SHORT | {"prompt": "slow"})) as slow:
        assert begun.wait(60)
        assert served.fetch(PATH, SHORT).status == 200
        allowed.set()
        assert slow.getresponse().status == 200


def test_the_server_outlives_failures_of_the_engine(start, capsys):
    served = start()
    step, served.step = served.step, lambda: 1 / 0
    with pytest.raises(openai.APIError, match="engine failed"):
        list(served.client.completions.create(model="any", prompt="a", stream=True))
    for health in (200, 503):
        assert served.refusal(PATH, SHORT) == (500, "engine_error", None)
        assert served.fetch("/health").status == health
    assert "ZeroDivisionError" in capsys.readouterr().err
    served.step = step
    assert served.fetch(PATH, SHORT).status == served.fetch("/health").status == 200
    assert served.wait_for_sequences(0)["cache_blocks_used"] == 0


def test_a_diverged_model_is_an_error_and_not_text(start, tiny_model):
    network = copy.deepcopy(tiny_model.transformer)
    for weight in network.parameters():
        weight.data.fill_(float("nan"))
    served = start(LanguageModel(network, tiny_model.tokenizer))
    assert served.refusal(PATH, SHORT | {"logprobs": 1}) == (500, "model_diverged", None)


def test_stopping_lets_requests_finish_and_frees_the_port(start):
    served = start(grace=600)
    served.allow(0)
    with closing(served.send(PATH, SHORT)) as running:
        served.wait_for_sequences(1)
        stopping = threading.Thread(target=start.stop)
        stopping.start()
        while served.listener.fileno() >= 0:
            stopping.join(0.01)
        served.allow(None)
        assert json.load(running.getresponse())["usage"]["completion_tokens"] == 3
        stopping.join()
    bind("127.0.0.1", served.port).close()


def test_stopping_tells_the_clients_and_leaves_the_engine_idle(start):
    served = start(grace=0.01)
    served.allow(2)
    with closing(served.send(PATH, ENDLESS)) as whole, closing(served.send(PATH, ENDLESS | {"stream": True})) as stream:
        served.wait_for_sequences(2)
        start.stop()
        assert whole.getresponse().status == 503
        assert b"shutting_down" in stream.getresponse().read().split(b"data: ")[-1]
    assert not served.engine.busy
