"""Prometheus metrics. No label takes its value from a request."""

import functools
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = [step * 10.0**power for power in range(-4, 2) for step in (1, 2.5, 5)]
_ROWS = [2**power for power in range(9)]


@dataclass(frozen=True)
class ModelMetrics:
    queue_seconds: Histogram
    compute_seconds: Histogram
    batch_size: Histogram
    waiting: Gauge


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter = functools.partial(Counter, namespace="opgraft", registry=self.registry)
        gauge = functools.partial(Gauge, namespace="opgraft", registry=self.registry)
        histogram = functools.partial(
            Histogram, labelnames=["model"], namespace="opgraft", registry=self.registry
        )
        seconds = [round(bound, 6) for bound in _SECONDS]
        requests = counter("requests", "Inference requests, good and bad.", ["model", "protocol"])
        self.requests = functools.cache(requests.labels)
        self.errors = counter(
            "errors", "Inference requests that got no result.", ["model", "protocol", "reason"]
        )
        self.pending_requests = gauge("pending_requests", "Requests begun and not yet answered.")
        self.pending_bytes = gauge("pending_bytes", "The memory counted for those requests.")
        self._queue = histogram("queue_seconds", "Each request's wait to run.", buckets=seconds)
        self._compute = histogram("compute_seconds", "Each batch's run.", buckets=seconds)
        self._batch = histogram("batch_size", "The rows in each batch.", buckets=_ROWS)
        self._waiting = gauge("queue_length", "Requests waiting to run.", ["model"])

    def of_model(self, name: str) -> ModelMetrics:
        for protocol in ("http", "grpc"):
            self.requests(name, protocol)  # so that the series start at zero
        return ModelMetrics(
            self._queue.labels(name),
            self._compute.labels(name),
            self._batch.labels(name),
            self._waiting.labels(name),
        )
