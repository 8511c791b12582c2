"""What the statuses of sites and server share: a process's health, alerts, and Prometheus's gauges.

The file has a fixed size and is overwritten in place, which needs no free space. Where it does need some, as
on a copy-on-write file system, the sign of life grows old, and `shortage` names the cause.
"""

import json
import os
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

FILE = "health"
PROCESS_HEADER = "dpvger-process"  # A random id in each request of a site, by which two copies show.
SIZE = 16384
TEXT_BYTES = 1000  # Of one trouble, as JSON.
RESERVE_BYTES, RESERVE_SHARE, RESERVE_FILES = 256 << 20, 0.05, 16


@dataclass(frozen=True)
class Health:
    """The times of the last sign of life and the last contact, and the text of each trouble by its code."""

    alive: float | None = None
    contact: float | None = None
    troubles: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        """A missing or damaged file tells nothing. One that is being rewritten is read again."""
        for _ in range(5):
            try:
                checksum, _, body = path.read_bytes().rstrip().partition(b" ")
            except OSError:
                break
            if checksum == b"%08x" % zlib.crc32(body):
                return cls(**json.loads(body))
            time.sleep(0.01)
        return cls()


class HealthWriter:
    """For any thread of the one process that owns `path`. It begins with no troubles, and never raises."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self.health = Health(time.time(), Health.read(path).contact)
        self._write()

    def beat(self, contact: bool = False) -> None:
        with self._lock:
            now = time.time()
            self.health = replace(self.health, alive=now, contact=now if contact else self.health.contact)
            self._write()

    def report(self, code: str, text: str | None) -> None:
        """Begins or rewords a trouble. None ends it."""
        while text and len(json.dumps(text)) > TEXT_BYTES:
            text = text[: len(text) * 9 // 10]
        with self._lock:
            if text != self.health.troubles.get(code):
                troubles = {**self.health.troubles, code: text}
                self.health = replace(self.health, troubles={key: it for key, it in troubles.items() if it})
                self._write()

    def _write(self) -> None:
        body = json.dumps(asdict(self.health)).encode()
        with suppress(OSError), open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            file.write((b"%08x %s" % (zlib.crc32(body), body)).ljust(SIZE))
            file.truncate()


def shortage(folder: Path) -> str | None:
    """Says so if the folder's disk has under 256 MiB and under 5% free, or room for hardly another file."""
    disk = os.statvfs(next(each for each in (folder, *folder.absolute().parents) if each.exists()))
    free, size = disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize
    if free < min(RESERVE_BYTES, RESERVE_SHARE * size):
        return f"the disk of {folder} is full, or nearly: {free / 2**20:.1f} MiB are free. Make room."
    if disk.f_files and disk.f_favail < RESERVE_FILES:
        return f"the disk of {folder} is full: it has room for {disk.f_favail} more files. Delete some."
    return None


@dataclass(frozen=True)
class Alert:
    """`code` is stable, for programs; `text` is for people. At the server, `site` names whom it is about."""

    code: str
    text: str
    site: str | None = None


def listed(alerts: Iterable[Alert]) -> dict[str, Any]:
    """The keys of a status: `alerts` holds the texts, and `alert_details` each whole alert."""
    details = [asdict(alert) for alert in alerts]
    return {"alerts": [each["text"] for each in details], "alert_details": details}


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
