"""A status in Prometheus's terms. docs/reference/metrics.md lists the gauges."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

Labels = dict[str, str]
Gauge = tuple[str, str, Iterable[tuple[Labels, float | None]]]
"""A name, its meaning and its samples. A value of None is left out."""


@dataclass(frozen=True)
class Gauges(Collector):
    """`read` is called for each scrape. Every name gets `prefix`, and every sample `labels`."""

    prefix: str
    labels: Labels
    read: Callable[[], Iterable[Gauge]]

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for name, meaning, samples in self.read():
            family = GaugeMetricFamily(f"{self.prefix}_{name}", meaning)
            for labels, value in samples:
                if value is not None:
                    family.add_sample(family.name, self.labels | labels, float(value))
            yield family


def one(value: float | None) -> list[tuple[Labels, float | None]]:
    return [({}, value)]


def timestamp(written: str | None) -> float | None:
    return datetime.fromisoformat(written).timestamp() if written else None
