"""The front's `/metrics`: those of a single server, summed over the replicas."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from tpu_models.server.metrics import response_counter
from tpu_models.server.replicas.pool import Pool


class Totals(Collector):
    """A dead replica's counters stay as they were last read, so that no total goes down."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._registry = CollectorRegistry()
        self._of_the_dead: list[Metric] = []
        self.responses = response_counter(self._registry)
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def collect(self) -> Iterator[Metric]:
        pool = self._pool
        while pool.retired:
            counts = [family for family in _families(pool.retired.pop()) if family.type != "gauge"]
            self._of_the_dead = _summed([*self._of_the_dead, *counts])
        yield from _summed(
            [*(f for each in pool.replicas for f in _families(each.metrics)), *self._of_the_dead]
        )
        healthy = sum(replica.healthy for replica in pool.replicas)
        yield GaugeMetricFamily("tpu_models_replicas", "Replicas that take requests.", healthy)
        loads = GaugeMetricFamily("tpu_models_replica_requests", "Open requests.", labels=["replica"])
        for replica in pool.replicas:
            loads.add_metric([replica.tag], replica.load)
        yield loads

    async def text(self) -> bytes:
        await self._pool.scrape()
        return generate_latest(self._registry)


def _families(text: str) -> list[Metric]:
    """The front counts the responses and its own process. Times of creation have no sum."""
    return [
        family
        for family in text_string_to_metric_families(text)
        if family.name.startswith("tpu_models_") and not family.name.endswith(("_responses", "_created"))
    ]


def _summed(families: list[Metric]) -> list[Metric]:
    totals: dict[str, Metric] = {}
    samples: dict[str, dict] = {}
    for family in families:
        totals.setdefault(family.name, Metric(family.name, family.documentation, family.type))
        found = samples.setdefault(family.name, {})
        for sample in family.samples:
            earlier = found.get(key := (sample.name, frozenset(sample.labels.items())))
            found[key] = sample._replace(value=sample.value + (earlier.value if earlier else 0))
    for name, total in totals.items():
        total.samples = list(samples[name].values())
    return list(totals.values())
