"""What a real site remembers outside its ledger: the latest time, its newest release, its largest budget.

So the site's time never runs backwards, and a ledger that is restored by itself is noticed at once.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field

from dpvger.base.disk import write_atomically
from dpvger.base.settings import Settings
from sites.core.ledger import Ledger

FILE = "witness.json"
HEIR = "heir"  # Names the folder that has taken over the used ids.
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
    epsilon: float = 0.0
    delta: float = 0.0
    stopped_in: int = Field(default=0, exclude=True)  # Older files have it.
    inbox: dict[str, float] = Field(default_factory=dict)


class Watermarks:
    """`inbox` holds when each waiting file was first seen, by its inode and time of change."""

    def __init__(self, folder: Path, clock: Clock) -> None:
        self._path, self._clock = folder / FILE, clock
        self.existed = self._path.exists()
        try:
            self._saved = _Memory.model_validate_json(self._path.read_bytes())
        except (OSError, ValueError):
            self._saved = _Memory()
        self.released, self.inbox = self._saved.released, self._saved.inbox
        self.epsilon, self.delta = self._saved.epsilon, self._saved.delta
        self._offset = self._saved.time - clock.steady()

    def check(self, ledger: Ledger) -> bool:
        """Halts a ledger that lacks a release which was seen here. Returns whether it is whole."""
        if (heir := self._path.with_name(HEIR)).exists() and not ledger.fact("heir"):
            ledger.set_fact("heir", heir.read_text("utf-8"))
        if not (whole := ledger.closed_round() >= self.released):
            ledger.halt("the ledger is older than the rest of the folder, so it was lost or rolled back")
        if ledger.released_round() < self.released:
            ledger.note_lack(self.released)
        return whole

    def note(self, ledger: Ledger) -> None:
        """Takes note of any new release."""
        if (released := ledger.released_round()) > self.released:
            receipts = ledger.receipts()
            self.epsilon = max(self.epsilon, *(each.epsilon for each in receipts))
            self.delta = max(self.delta, *(each.delta for each in receipts))
            self.released = released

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
        memory = _Memory(
            time=self.now(),
            released=self.released,
            epsilon=self.epsilon,
            delta=self.delta,
            inbox=self.inbox,
        )
        changed = (memory.released, memory.inbox) != (self._saved.released, self._saved.inbox)
        if urgent or changed or memory.time >= self._saved.time + SAVE_EVERY:
            write_atomically(self._path, memory.model_dump_json().encode() + b"\n", 0o600)
            self._saved, self.existed = memory, True
