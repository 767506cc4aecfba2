"""`stoker serve`, as a process."""

import json
import os
import re
import signal
import socket
import time
import urllib.request
from urllib.error import HTTPError
from urllib.parse import urlsplit

import pytest

import stoker.engine
from forking import Fork
from stoker import StokerError
from stoker.cli.serve import serve
from stoker.server import bind
from support import command


@pytest.fixture
def in_process(monkeypatch):
    """`serve`, which must not get as far as loading a model."""

    def refuse(*_, **__):
        raise StokerError("loading")

    monkeypatch.setattr(stoker.engine, "Engine", refuse)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return lambda **options: serve("model", **({"port": 0} | options))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_it_prints_its_address_serves_and_stops_cleanly(trained, tmp_path, stop):
    out, err, template = tmp_path / "out", tmp_path / "err", tmp_path / "chat.jinja"
    template.write_text("{{ messages[-1].content }}", encoding="utf-8-sig")
    with_template = stop == signal.SIGTERM
    arguments = ["--chat-template", template, "--draft", "lookup"] * with_template
    arguments += ["--port", 0, "--device", "cpu", "--set", "engine.context=32", "--set", "server.name=mine"]
    arguments += ["--set", "server.grace=600"]
    with out.open("w") as stdout, err.open("w") as stderr:
        environment = os.environ | {"STOKER_API_KEY": "sesame"}
        process = Fork(command("serve", trained.path, *arguments), environment, stdout=stdout, stderr=stderr)
    try:
        deadline = time.monotonic() + 120
        while not (found := re.fullmatch(r"Serving mine at (http://127.0.0.1:\d+)\n", out.read_text())):
            assert process.poll() is None and time.monotonic() < deadline, err.read_text()
            time.sleep(0.05)
        fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
        with pytest.raises(HTTPError, match="401"):
            fetch(f"{found[1]}/v1/models")
        path, body = "/chat" * with_template, {"messages": [{"role": "user", "content": "The"}]}
        body = body if with_template else {"prompt": "The", "max_tokens": 29}
        key = {"Authorization": "Bearer sesame"}
        with fetch(urllib.request.Request(f"{found[1]}/v1{path}/completions", json.dumps(body).encode(), key)) as reply:
            assert json.load(reply)["usage"]["total_tokens"] == 32
        with socket.create_connection(("127.0.0.1", urlsplit(found[1]).port), timeout=60) as slow:
            if stop == signal.SIGINT:  # a request whose body never comes, so that only a second signal ends the wait
                head = "POST /v1/completions HTTP/1.1\r\nAuthorization: Bearer sesame\r\nContent-Length: 9\r\n"
                slow.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
                assert b"100 Continue" in slow.recv(100)
            process.send_signal(stop)
            while "Stopping" not in err.read_text():
                assert time.monotonic() < deadline, err.read_text()
                time.sleep(0.05)
            if stop == signal.SIGINT:
                assert process.poll() is None
                process.send_signal(stop)
            assert process.wait(50) == 0
    finally:
        process.kill()
    assert err.read_text().count("not a chat model") == (not with_template)
    assert "Traceback" not in err.read_text()
    assert "sesame" not in err.read_text()


@pytest.mark.parametrize("listening", [True, False], ids=["serving", "still loading"])
def test_a_taken_port_is_reported_before_the_model_loads(in_process, listening):
    with socket.create_server(("127.0.0.1", 0)) if listening else bind("127.0.0.1", 0) as other:
        port = other.getsockname()[1]
        with pytest.raises(StokerError, match=f"Port {port} .* in use"):
            in_process(port=port)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"port": 70000}, "no port 70000"),
        ({"host": "a" * 70}, "Cannot find the host"),
        ({"api_key": ""}, "API key"),
        ({"max_queue": "-1"}, "server.max_queue"),
        ({"allow_origin": ["localhost:3000"]}, "http://localhost:3000"),
        ({"assignments": ["server.max_bdy=1"]}, "server.max_body"),
    ],
)
def test_mistakes_are_reported_before_the_model_loads(in_process, options, message):
    with pytest.raises(StokerError, match=message):
        in_process(**options)


@pytest.mark.parametrize(("loopback", "key", "warns"), [(False, None, True), (False, "k", False), (True, None, False)])
def test_exposure_without_a_key_is_warned_of(in_process, monkeypatch, capsys, loopback, key, warns):
    if not loopback:
        monkeypatch.setattr("stoker.server.is_loopback", lambda _: False)
    with pytest.raises(StokerError, match="loading"):
        in_process(api_key=key)
    assert ("--api-key" in capsys.readouterr().err) == warns
