"""What a real site remembers outside its ledger: the latest time that it saw, and its newest release.

So the site's time never runs backwards, and a ledger that is restored by itself is noticed at once.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field

from dpvger.disk import write_atomically
from dpvger.settings import Settings

FILE = "witness.json"
SAVE_EVERY = 60.0


def _steady() -> float:
    """Unlike `time.monotonic`, it counts the time that Linux spends suspended."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


@dataclass(frozen=True)
class Clock:
    """`wall` may be set to anything; `steady` only counts on."""

    wall: Callable[[], float] = time.time
    steady: Callable[[], float] = _steady


class _Memory(Settings):
    format: Literal[1] = 1
    time: float = 0.0
    released: int = 0
    inbox: dict[str, float] = Field(default_factory=dict)


class Witness:
    """`inbox` holds when each waiting file was first seen, by its inode and time of change."""

    def __init__(self, folder: Path, clock: Clock) -> None:
        self._path, self._clock = folder / FILE, clock
        self.existed = self._path.exists()
        try:
            self._saved = _Memory.model_validate_json(self._path.read_bytes())
        except (OSError, ValueError):
            self._saved = _Memory()
        self.released, self.inbox = self._saved.released, self._saved.inbox
        self._offset = self._saved.time - clock.steady()

    def now(self) -> float:
        """The wall clock, unless that was set back: then the time that it would have shown."""
        wall, steady = self._clock.wall(), self._clock.steady()
        self._offset = max(self._offset, wall - steady)
        return steady + self._offset

    def lead(self) -> float:
        return self.now() - self._clock.wall()

    def not_before(self, time: float) -> None:
        self._offset = max(self._offset, time - self._clock.steady())

    def save(self, urgent: bool) -> None:
        memory = _Memory(time=self.now(), released=self.released, inbox=self.inbox)
        changed = (memory.released, memory.inbox) != (self._saved.released, self._saved.inbox)
        if urgent or changed or memory.time >= self._saved.time + SAVE_EVERY:
            write_atomically(self._path, memory.model_dump_json().encode() + b"\n", 0o600)
            self._saved, self.existed = memory, True
