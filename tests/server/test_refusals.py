"""Bad requests get OpenAI's errors, and disturb nobody else."""

import json
import socket
from contextlib import closing

import openai
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stoker.server.protocol import ChatParameters, CompletionParameters

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
GOOD = {
    COMPLETIONS: {"prompt": "a", "max_tokens": 2},
    CHAT: {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2},
}


def says(content, **more):
    return {"messages": [{"role": "user", "content": content, **more}]}


MALFORMED = [
    *(b"", b"{", b"[]", b"null", b"prompt=a", b'{"prompt": "a"} x', b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}'),
    *(b'{"prompt": "a", "temperature": %s}' % number for number in (b"NaN", b"-Infinity", b"9" * 5000)),
    b'{"prompt": ' + b"[" * 100_000,
    '{"prompt": "a"}'.encode("utf-8-sig"),
    '{"prompt": "a"}'.encode("utf-16"),
]
INVALID = {
    COMPLETIONS: {
        "prompt": [5, {}, [], [[]], [1.5], [True], ["a", 1], [-1], [300], [2**70], [[1], [[2]]], ["a"] * 2000],
        "max_tokens": [-1, 1.5, "5", True],
        "temperature": [-1, "hot", 10**400],
        "top_p": [1.5, -1],
        "top_k": [-2],
        "n": [0, 129],
        "seed": [2**70, 0.5],
        "stop": [5, ["a"] * 33],
        "logprobs": [-1, 21, True],
        "presence_penalty": [3],
        "frequency_penalty": [-3],
        "repetition_penalty": [0],
        "logit_bias": [{"a": 1}, {"-1": 1}, {"300": 1}, {"1": "1"}, [1]],
        "stream": ["yes"],
        "stream_options": [True],
        "model": [1],
    },
    CHAT: {
        "messages": [[], "hi"],
        "max_tokens": [0],
        "logprobs": [2],
        "top_logprobs": [2, 21],
    },
}
OTHERS = [
    (COMPLETIONS, {"prompt": None}, "missing_required_parameter", "prompt"),
    (COMPLETIONS, {"prompt": [1] * 513}, "context_length_exceeded", "prompt"),
    (COMPLETIONS, {"prompt": ["a", "#" * 2_000_000]}, "context_length_exceeded", "prompt"),
    (COMPLETIONS, {"max_tokens": 10**30, "stream": True}, "context_length_exceeded", "prompt"),
    (COMPLETIONS, {"stop": ["a", ""]}, "invalid_value", "stop[1]"),
    (COMPLETIONS, {"stop": "a" * 257}, "invalid_value", "stop[0]"),
    (COMPLETIONS, {"logit_bias": {"1": 101}}, "invalid_value", "logit_bias.1"),
    (COMPLETIONS, {"prompt": ["a"] * 4, "n": 128, "max_tokens": 500, "logprobs": 20}, "invalid_value", "logprobs"),
    (COMPLETIONS, {"best_of": 2}, "unsupported_parameter", "best_of"),
    (COMPLETIONS, {"suffix": "a"}, "unsupported_parameter", "suffix"),
    (COMPLETIONS, {"temprature": 1}, "unsupported_parameter", "temprature"),
    (COMPLETIONS, {"stream_options": {"x": 1}}, "unsupported_parameter", "stream_options.x"),
    (CHAT, says("#" * 600), "context_length_exceeded", "messages"),
    (CHAT, {"max_completion_tokens": 3}, "invalid_value", "max_tokens"),
    (CHAT, {"tools": [{"type": "function"}]}, "unsupported_parameter", "tools"),
    (CHAT, {"tool_choice": "required"}, "unsupported_parameter", "tool_choice"),
    (CHAT, {"response_format": {"type": "json_object"}}, "unsupported_parameter", "response_format"),
    (CHAT, says("a", tool_calls=[{}]), "unsupported_parameter", "messages[0].tool_calls"),
    (CHAT, says("a", role="wizard"), "invalid_value", "messages[0].role"),
    (CHAT, says(None), "missing_required_parameter", "messages[0].content"),
    (CHAT, says([{"type": "image_url", "image_url": {}}]), "invalid_value", "messages[0].content"),
    (CHAT, says([{"type": "text"}]), "invalid_value", "messages[0].content"),
    (CHAT, {"messages": ["hi"]}, "invalid_value", "messages[0]"),
]


@pytest.fixture
def disturbed(served):
    """The server, with a request that is half done while the test runs and must end as it does alone."""
    request = {"model": "any", "prompt": "The", "max_tokens": 6, "seed": 0, "extra_body": {"ignore_eos": True}}
    alone = served.client.completions.create(**request).choices[0].text
    served.allow(3)
    with served.client.completions.create(stream=True, **request) as stream:
        first = next(stream)
        yield served
        served.allow(None)
        assert "".join(chunk.choices[0].text for chunk in [first, *stream]) == alone


def raw(served, data):
    with socket.create_connection(("127.0.0.1", served.port), timeout=60) as connection:
        connection.sendall(data)
        return connection.makefile("rb").read()


def test_malformed_json(disturbed):
    for body in MALFORMED:
        assert disturbed.refusal(COMPLETIONS, body) == (400, "invalid_json", None), body[:50]


def test_impossible_and_unsupported_parameters_are_named(disturbed):
    cases = [
        (path, {param: value}, "invalid_value", param)
        for path, params in INVALID.items()
        for param, values in params.items()
        for value in values
    ]
    for path, change, code, param in cases + OTHERS:
        assert disturbed.refusal(path, GOOD[path] | change) == (400, code, param), str(change)[:80]
    assert disturbed.refusal(COMPLETIONS, b'{"prompt": "a", "temperature": 1e999}')[2] == "temperature"
    assert disturbed.refusal(COMPLETIONS, {"x" * 10**5: 1})[1] == "unsupported_parameter"


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["1", "role", "type"]), inner),
    max_leaves=3,
)
FIELDS = [(COMPLETIONS, name) for name in CompletionParameters.model_fields]
FIELDS += [(CHAT, name) for name in ChatParameters.model_fields]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(FIELDS), JSON.filter(lambda value: value is not None))
def test_no_value_is_an_internal_error(served, field, value):
    path, name = field
    assert served.fetch(path, GOOD[path] | {name: value}).status in (200, 400)


def test_a_huge_chat_is_refused_before_it_is_tokenised(served):
    response = served.fetch(CHAT, {"messages": says("#" * 500)["messages"] * 1000})
    assert response.status == 400
    assert "far longer" in response.text


def test_routes_methods_and_bodies(disturbed):
    assert disturbed.refusal("/v1/embeddings", {}) == (404, "unknown_url", None)
    assert disturbed.refusal("/docs")[0] == disturbed.refusal("/%ff%00")[0] == 404
    assert disturbed.refusal(CHAT) == disturbed.refusal("/health", {}) == (405, "method_not_allowed", None)
    assert disturbed.fetch(CHAT).headers["Allow"] == "POST"
    too_large = (413, "request_too_large", None)
    assert disturbed.refusal(CHAT, b"", {"Content-Length": str(10**12)}) == too_large
    assert disturbed.refusal(CHAT, b" " * 9_000_000) == too_large
    assert disturbed.refusal(CHAT, iter([b" " * 10**6] * 9)) == too_large  # sent in chunks
    assert disturbed.refusal(CHAT, b"\x1f\x8b", {"Content-Encoding": "gzip"})[0] == 415
    for data in (b"\x16\x03\x01 not HTTP", b"GET / HTTP/1.1\r\nX: " + b"x" * 2**16):
        assert json.loads(raw(disturbed, data).partition(b"\r\n\r\n")[2])["error"]["code"] == "invalid_http"


def test_an_offer_of_http2_does_not_lose_the_body(served):
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    assert served.fetch(CHAT, GOOD[CHAT], headers).status == 200


def test_a_full_queue(start):
    served = start(max_queue=2)
    served.allow(0)
    with closing(served.send(CHAT, GOOD[CHAT] | {"n": 17})) as first:
        served.wait_until(lambda now: now["sequences_waiting"])
        assert served.refusal(CHAT, GOOD[CHAT] | {"n": 2}) == (429, "queue_full", None)
        assert served.fetch(CHAT, GOOD[CHAT] | {"n": 2, "stream": True}).headers["Retry-After"] == "1"
        assert served.refusal(CHAT, GOOD[CHAT] | {"n": 19}) == (400, "invalid_value", "n")
        assert served.fetch("/health").status == 200
        served.allow(None)
        assert len(json.load(first.getresponse())["choices"]) == 17
    assert served.fetch(CHAT, GOOD[CHAT] | {"n": 18}).status == 200


def test_the_key(start):
    served = start(key="sesame")
    for header in ("", "Bearer", "Bearer sesam", "Bearer sesamé", "Basic sesame", "sesame"):
        for path, body in ((CHAT, GOOD[CHAT]), ("/v1/models", None), ("/metrics", None), ("/nothing", None)):
            assert served.refusal(path, body, {"Authorization": header}) == (401, "invalid_api_key", None)
    with pytest.raises(openai.AuthenticationError):
        served.client.with_options(api_key="wrong").models.list()
    assert served.client.models.list().data
    assert [served.fetch(path, headers={"Authorization": ""}).status for path in ("/", "/health")] == [200, 200]
    assert served.fetch("/v1/models", headers={"Host": "proxy.example", "Origin": "https://a.example"}).status == 200


def test_other_sites_pages_cannot_use_a_server_with_no_key(served, start):
    for origin in ("https://site.example", "null", "http://127.0.0.1:1"):
        assert served.refusal(CHAT, GOOD[CHAT], {"Origin": origin}) == (403, "origin_not_allowed", None)
    for host in ("site.example", "localhost.example", "notlocalhost", "127.0.0.1.example:80"):
        assert served.refusal(CHAT, GOOD[CHAT], {"Host": host, "Origin": f"http://{host}"})[1] == "host_not_allowed"
    for host in ("localhost:9", "LOCALHOST", "[::1]:9", "127.0.0.1"):
        assert served.fetch("/v1/models", headers={"Host": host, "Origin": f"http://{host.lower()}"}).status == 200

    shared = start(allow_origins=["http://localhost:3000/"])
    origin = {"Origin": "http://localhost:3000"}
    asking = origin | {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for response in (shared.fetch(CHAT, None, asking, "OPTIONS"), shared.fetch(CHAT, GOOD[CHAT], origin)):
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, origin["Origin"])
    assert shared.refusal(CHAT, GOOD[CHAT], {"Origin": "http://localhost:3001"})[0] == 403


def test_a_client_that_stops_sending_is_dropped(start):
    served = start(patience=0.05)
    assert raw(served, b"") == raw(served, b"POST /v1/comp") == b""
    reply = raw(served, b"POST /v1/completions HTTP/1.1\r\nContent-Length: 9\r\n\r\n{")
    assert reply == b"" or reply.startswith(b"HTTP/1.1 408")
