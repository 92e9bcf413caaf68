"""Prometheus metrics."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import product

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from .catalog import Catalog

_LABELS = ("method", "route", "status")
_BUCKETS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)
_STATS_GAUGES = {
    "count": "Row count",
    "memory_bytes": "RAM for centroids and tables",
    "disk_bytes": "Size of the data file",
    "unfolded_entries": "Posting list entries that have not been flushed",
}
_AUDIT_GAUGES = {
    "recall": ("audited_recall", "Recall of the latest sample of live queries"),
    "setting": ("recall_setting", "Recall that is asked of the engine, after any correction"),
}


class Metrics(Collector):
    """The request latency histogram, and gauges that are read from `catalog` at each scrape."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self.registry = catalog, CollectorRegistry()
        latency = Histogram(
            "spann_request_seconds", "Latency", _LABELS, registry=self.registry, buckets=_BUCKETS
        )
        self._get_series = cache(latency.labels)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def observe_request(self, method: str, route: str, status: int, seconds: float) -> None:
        self._get_series(method, route, status).observe(seconds)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        descriptions = {**_STATS_GAUGES, "up": "1 if it is readable and its maintenance succeeds"}
        gauges = {
            name: GaugeMetricFamily(f"spann_collection_{name}", description, labels=["collection"])
            for name, description in descriptions.items()
        }
        for field, (name, description) in _AUDIT_GAUGES.items():
            labels = ["collection", "target"]
            gauges[field] = GaugeMetricFamily(
                f"spann_collection_{name}", description, labels=labels
            )
        for collection in self._catalog.list_names():
            is_up = False
            with suppress(Exception):
                stats = self._catalog.get_collection(collection).index.stats()
                is_up = not (stats.read_error or stats.upkeep_error)
                for name in _STATS_GAUGES:
                    gauges[name].add_metric([collection], getattr(stats, name))
                for audit, field in product(stats.recall_audits, _AUDIT_GAUGES):
                    gauges[field].add_metric([collection, str(audit.target)], getattr(audit, field))
            gauges["up"].add_metric([collection], is_up)
        yield from gauges.values()
        if self._catalog.replicas:
            gauge = GaugeMetricFamily("spann_shard_server_up", "1 if it is healthy", labels=["url"])
            for url, server in self._catalog.replicas.servers.items():
                gauge.add_metric([url], not server.error)
            yield gauge
