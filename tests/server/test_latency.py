"""The measurement of latency through HTTP."""

import pytest

from stoker import StokerError
from stoker.bench.latency import measure_latency
from stoker.bench.latency_client import Exchange, timings
from stoker.engine import Engine


@pytest.fixture
def engine(tiny_model):
    return Engine(tiny_model, settings={"engine.context": 128, "engine.cache_tokens": 1024})


def test_the_report(engine):
    report = measure_latency(engine, requests=12, concurrency=4)
    assert 2 * 4 <= engine.stats().generated_tokens - report["output_tokens"] <= 4 * 4  # the warm-up
    assert report["output_tokens_per_second"] == report["output_tokens"] / report["seconds"]
    for name in ("first_token", "between_tokens", "between_reads"):
        assert 0 <= report[f"{name}_median_ms"] <= report[f"{name}_p99_ms"] <= 1000 * report["seconds"]
    assert not engine.busy


@pytest.mark.parametrize(("broken", "message"), [("step", "engine_error"), ("check", "internal_error")])
def test_a_failed_request_is_not_measured(engine, broken, message):
    setattr(engine, broken, lambda *_: 1 / 0)
    with pytest.raises(StokerError, match=message):
        measure_latency(engine, requests=2, concurrency=1)


def test_headers_are_no_token_and_tokens_that_come_together_share_the_time():
    event = b'data: {"finish_reason":null}\n\n'
    reads = [b"HTTP/1.1 200 OK", event, event * 2 + event[:12], event[12:], b'"completion_tokens":4']
    seen = timings([Exchange(b"", sent=10, times=[11, 13, 19, 20, 22], reads=reads)])
    assert seen == {"tokens": 4, "seconds": 12, "first": [3], "between": [3, 3, 1], "pauses": [6, 1]}
