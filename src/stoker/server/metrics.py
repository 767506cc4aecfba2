"""What /metrics reports. Only the event loop writes here, so nothing needs a lock."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from stoker.engine import EngineStats

_BUCKETS = [float(f"{digit}e{power}") for power in range(-3, 3) for digit in (1, 1.5, 2, 3, 5, 7)]  # seconds
_GAUGES = {
    "running": ("sequences_running", "Sequences in the batch."),
    "waiting": ("sequences_waiting", "Sequences that wait for a place in the batch."),
    "blocks": ("cache_blocks", "Blocks in the key and value cache."),
    "blocks_used": ("cache_blocks_used", "Blocks that sequences hold."),
}
_COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Tokens of prompts."),
    "cached_tokens": ("cached_tokens", "Tokens of prompts that came from the prefix cache."),
    "generated_tokens": ("generated_tokens", "Tokens generated."),
    "preemptions": ("preemptions", "Times that a sequence gave up its blocks."),
    "drafted": ("drafted_tokens", "Tokens proposed by speculation."),
    "accepted": ("accepted_tokens", "Proposed tokens that were kept."),
    "flops": ("flops", "Floating-point operations spent."),
}


class Metrics(Collector):
    def __init__(self, stats: EngineStats) -> None:
        self.stats = stats  # as of the engine's latest step
        self.requests: Counter[int] = Counter()  # by status
        self._registry = CollectorRegistry()
        self._registry.register(self)
        disable_created_metrics()
        self.first_token = self._histogram("time_to_first_token", "From arrival to a choice's first token.")
        self.between_tokens = self._histogram("time_between_tokens", "From one token to the next.")
        self.duration = self._histogram("request", "From arrival to the end of a successful reply.")
        ProcessCollector(registry=self._registry)

    def _histogram(self, name: str, documentation: str) -> Histogram:
        return Histogram(f"stoker_{name}_seconds", documentation, buckets=_BUCKETS, registry=self._registry)

    def collect(self) -> Iterator[Metric]:
        stats = self.stats
        for field, (name, documentation) in _GAUGES.items():
            yield GaugeMetricFamily(f"stoker_{name}", documentation, getattr(stats, field))
        yield GaugeMetricFamily("stoker_cache_usage_ratio", "The share in use.", stats.blocks_used / stats.blocks)
        for field, (name, documentation) in _COUNTERS.items():
            yield CounterMetricFamily(f"stoker_{name}", documentation, getattr(stats, field))
        requests = CounterMetricFamily("stoker_requests", "Requests for text. 499: the client left.", labels=["status"])
        for status, number in sorted(self.requests.items()):
            requests.add_metric([str(status)], number)
        yield requests

    def exposition(self) -> bytes:
        return generate_latest(self._registry)
