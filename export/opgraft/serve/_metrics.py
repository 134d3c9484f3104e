"""Prometheus metrics. No label takes its value from a request.

Only the event loop counts, so the numbers are plain ones. The client's own counters take a lock for
each step, which shows in a small model's rate.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.utils import INF, floatToGoString

_SECONDS = [round(step * 10.0**power, 6) for power in range(-4, 2) for step in (1, 2.5, 5)]
_ROWS = [2**power for power in range(9)]
_HISTOGRAMS = {
    "queue_seconds": "Each request's wait to run.",
    "compute_seconds": "Each batch's run.",
    "batch_size": "The rows in each batch.",
}


class _Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts, self.sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.sum += value

    def buckets(self) -> list[tuple[str, int]]:
        bounds = map(floatToGoString, [*self._bounds, INF])
        return list(zip(bounds, accumulate(self._counts), strict=True))


class ModelMetrics:
    def __init__(self) -> None:
        self.queue_seconds, self.compute_seconds = _Histogram(_SECONDS), _Histogram(_SECONDS)
        self.batch_size = _Histogram(_ROWS)
        self.waiting: Callable[[], int] = lambda: 0


class Metrics:
    def __init__(self, pending: Callable[[], tuple[int, int]]) -> None:
        """`pending` gives the unanswered requests, and their bytes."""
        self.requests: Counter[tuple[str, ...]] = Counter()  # by model and protocol
        self.errors: Counter[tuple[str, ...]] = Counter()  # and by reason
        self._models: dict[str, ModelMetrics] = {}
        self._pending, self._process = pending, ProcessCollector(registry=None)

    def of_model(self, name: str) -> ModelMetrics:
        for protocol in ("http", "grpc"):
            self.requests[name, protocol] += 0  # so that the series start at zero
        return self._models.setdefault(name, ModelMetrics())

    def collect(self) -> Iterator[Metric]:
        yield from self._process.collect()
        by = ["model", "protocol"]
        for name, text, labels, counts in [
            ("requests", "Inference requests, good and bad.", by, self.requests),
            ("errors", "Inference requests that got no result.", [*by, "reason"], self.errors),
        ]:
            counter = CounterMetricFamily(f"opgraft_{name}", text, labels=labels)
            for values, count in counts.items():
                counter.add_metric(values, count)
            yield counter
        requests, size = self._pending()
        yield GaugeMetricFamily("opgraft_pending_requests", "Begun and not yet answered.", requests)
        yield GaugeMetricFamily("opgraft_pending_bytes", "The memory counted for those.", size)
        for name, text in _HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"opgraft_{name}", text, labels=["model"])
            for model, metrics in self._models.items():
                found = getattr(metrics, name)
                histogram.add_metric([model], found.buckets(), found.sum)
            yield histogram
        gauge = GaugeMetricFamily("opgraft_queue_length", "Waiting to run.", labels=["model"])
        for model, metrics in self._models.items():
            gauge.add_metric([model], metrics.waiting())
        yield gauge

    def text(self) -> bytes:
        return generate_latest(self)


class _Families(dict[str, Metric]):
    def collect(self) -> Iterable[Metric]:
        return self.values()


def merged(texts: Sequence[bytes]) -> bytes:
    """Each worker's series, with its number as one more label."""
    families = _Families()
    for worker, text in enumerate(texts):
        for family in text_string_to_metric_families(text.decode()):
            for sample in family.samples:
                sample.labels["worker"] = str(worker)
            if (first := families.setdefault(family.name, family)) is not family:
                first.samples += family.samples
    return generate_latest(families)
