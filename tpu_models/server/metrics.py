"""What `/metrics` reports."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

_SECONDS = [scale * 10.0**power for power in range(-3, 3) for scale in (1, 2.5, 5)]
# By their names in `LLM.stats`.
_GAUGES = {
    "running": "Sequences that hold pages.",
    "waiting": "Sequences in the queue.",
    "used_pages": "Pages that sequences hold.",
    "total_pages": "Pages in the cache.",
}
_COUNTERS = {
    "steps": "Steps of the engine.",
    "prompt_tokens": "Tokens of prompts.",
    "cached_tokens": "Tokens of prompts that the prefix cache had.",
    "generated_tokens": "Tokens generated.",
    "preemptions": "Sequences that gave up their pages.",
    "drafted_tokens": "Tokens drafted by speculation.",
    "accepted_tokens": "Drafted tokens that were accepted.",
}


def response_counter(registry: CollectorRegistry) -> Counter:
    return Counter("responses", "HTTP responses.", ["status"], namespace="tpu_models", registry=registry)


class Metrics(Collector):
    def __init__(self, stats: Callable[[], Mapping[str, Any]]) -> None:
        self._stats = stats
        self._registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "tpu_models", "registry": self._registry}
        self.responses = response_counter(self._registry)
        self.requests = Counter("requests", "Requests that reached the engine.", ["outcome"], **own)
        own["buckets"] = _SECONDS
        self.first_token = Histogram("time_to_first_token_seconds", "From arrival to the first token.", **own)
        self.between = Histogram("time_between_tokens_seconds", "Between a request's steps.", **own)
        self.duration = Histogram("request_seconds", "From arrival to the last token.", **own)
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        yield from (GaugeMetricFamily(f"tpu_models_{k}", text, stats[k]) for k, text in _GAUGES.items())
        yield from (CounterMetricFamily(f"tpu_models_{k}", text, stats[k]) for k, text in _COUNTERS.items())

    def text(self) -> bytes:
        return generate_latest(self._registry)
