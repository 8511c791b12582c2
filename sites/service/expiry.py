"""Deletion on time. It needs no study, no ledger and no free space."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from dpvger.base.disk import exclusive
from dpvger.base.logs import describe
from dpvger.errors import Failure, InputError
from dpvger.federation.health import FILE as HEALTH
from dpvger.federation.health import HealthWriter
from dpvger.studies.timetable import Moment
from sites.core.ledger import Ledger
from sites.core.store import Store
from sites.service.config import RECORDS_LOCK, Schedule
from sites.service.inbox import Inbox, remove

FAILING = "failing"
BEAT_SECONDS = 2.0
log = logging.getLogger(__name__)


class Expiry:
    def __init__(self, schedule: Schedule, inbox: Inbox, guard: "Guard") -> None:
        self._guard = guard
        self._schedule, self._inbox, self._store = schedule, inbox, Store(schedule.folder)
        self._unlogged: deque[tuple[int, bool]] = deque()

    def delete(self, time: float, alone: bool) -> None:
        """Deletes the records and files that are overdue. `alone` is what `locking` gave."""
        now = self._schedule.calendar.moment(time)
        through = self._schedule.settings.expired(now)
        with self._guard("Deleting overdue records"):
            self._store.expire(through, alone)
        with self._guard("Looking at the inbox"):
            self._inbox.look(time)
        if overdue := self._inbox.overdue(through):
            for round, path in overdue:
                with self._guard("Deleting an overdue file from the inbox"):
                    remove(path)
                    self._unlogged.append((round, path.parent == self._inbox.rejected))
                    log.warning("A file of round %d was never taken in, and is now deleted.", round)
            with self._guard("Looking at the inbox"):
                self._inbox.look(time)
        if self._inbox.unfinished(now.closed):
            log.warning("A file in the inbox has missed its round, as a name marks it as unfinished.")

    def account(self, ledger: Ledger, now: Moment) -> None:
        """Writes what was deleted into the site's log. A rejected file has raised its alert already."""
        present = (record_file.delivery for record_file in self._store.record_files())
        if lost := ledger.note_deletions(present, now.ended):
            log.error("LOST by the end of round %d: %d records were deleted unreleased.", now.ended, lost)
        while self._unlogged:
            round, rejected = self._unlogged[0]
            with ledger.transaction():
                note = f"a file that arrived in round {round} and was never taken in"
                ledger.log("deleted", now.ended, 0, note)
                if not rejected:
                    ledger.log("lost", round, 0, "expired in the inbox, never taken in")
            self._unlogged.popleft()


@contextmanager
def locking(folder: Path, guard: "Guard") -> Iterator[bool]:
    """Holds the records if it can, and says whether it does. It never waits for an operator."""
    with ExitStack() as stack:
        alone = False
        with guard("Locking the records"), suppress(InputError):
            stack.enter_context(exclusive(folder / RECORDS_LOCK, "An operator is at work."))
            alone = True
        yield alone


class Guard:
    """Logs a failure, goes on, and keeps it where the status reads it, until the work is done without one."""

    def __init__(self, folder: Path) -> None:
        self.health = HealthWriter(folder / HEALTH)
        self._failures: dict[str, str] = {}
        self._recent: dict[str, str] = {}

    @contextmanager
    def __call__(self, doing: str, errors: tuple[type[Exception], ...] = (Exception,)) -> Iterator[None]:
        """The errors that we word ourselves, outside of intake, quote no record."""
        try:
            yield
        except errors as error:
            cause = str(error).rstrip(".") if isinstance(error, InputError | Failure) else describe(error)
            log.error("%s failed: %s. The site will try again.", doing, cause)
            self._recent[doing] = f"{doing.lower()} fails: {cause}"

    def end_tick(self, retrying: bool) -> None:
        """Earlier failures stand while some work is still under way, or waits for another try."""
        self._failures, self._recent = (self._failures if retrying else {}) | self._recent, {}
        self.health.report(FAILING, "; ".join(self._failures.values()) or None)
        if time.time() > (self.health.health.alive or 0) + BEAT_SECONDS:
            self.health.beat()
