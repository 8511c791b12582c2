"""Keeps a real site's promises by its own clock. Deletion comes first, and needs no ledger or free space."""

import logging
import sqlite3
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from dpvger.base.disk import exclusive
from dpvger.base.logs import describe
from dpvger.errors import Failure, InputError
from dpvger.fitting.job import FitJob
from dpvger.studies.records import Records
from dpvger.studies.timetable import Moment
from sites.core.ledger import FILE as LEDGER
from sites.core.ledger import DamagedLedger
from sites.core.site import Fit, Setup, Site
from sites.core.store import Store
from sites.service import jobs
from sites.service.config import CLOSED, RECORDS_LOCK, SiteConfig
from sites.service.inbox import Inbox, remove
from sites.service.intake import Intake
from sites.service.watermarks import Clock, Watermarks
from sites.service.worker import Worker

log = logging.getLogger(__name__)


class Keeper:
    """The caller holds the folder, and calls `tick` again and again. `now` is the time of the last tick."""

    def __init__(
        self, config: SiteConfig, clock: Clock, worker: Worker, public: Records | None = None
    ) -> None:
        self._config, self._worker, self._public = config, worker, public
        self._pause = 4 * config.poll
        self._watermarks = Watermarks(config.folder, clock)
        self._store = Store(config.folder)
        self._inbox = Inbox(config.folder, config.calendar, config.settle, self._watermarks.inbox)
        self._intake = Intake(self._inbox, worker, self._pause)
        self._site: Site | None = None
        self._ledger_inode = 0
        self._unlogged: deque[int] = deque()
        self._retry_at = 0.0
        self._held_since: float | None = None
        self._fitting = False
        self._saved: Moment | None = None
        self.now = config.calendar.moment(self._watermarks.now())
        self._inbox.look(self._watermarks.now())
        # Another study's calendar must stop the site before it deletes anything.
        with _guarded("Opening the ledger", (DamagedLedger, OSError, sqlite3.Error)):
            self._open()

    @property
    def busy(self) -> bool:
        return self._fitting or self._intake.busy

    def close(self) -> None:
        self._intake.cancel()
        self._shut()

    def tick(self) -> bool:
        """False once the site is closed."""
        with ExitStack() as stack:
            alone = False
            with _guarded("Locking the records"), suppress(InputError):
                stack.enter_context(exclusive(self._config.folder / RECORDS_LOCK, "An operator is at work."))
                alone = True
            if (self._config.folder / CLOSED).exists():
                return False
            time_now = self._watermarks.now()
            self.now = self._config.calendar.moment(time_now)
            self._expire(time_now, alone)
            if alone:
                self._work(time_now)
        return True

    def _expire(self, time_now: float, alone: bool) -> None:
        through = self.now.ended - self._config.settings.retention + 1
        with _guarded("Deleting overdue records"):
            self._store.expire(through, alone)
        with _guarded("Looking at the inbox"):
            self._inbox.look(time_now)
        if overdue := self._inbox.overdue(through):
            for round, path in overdue:
                with _guarded("Deleting an overdue file from the inbox"):
                    remove(path)
                    self._unlogged.append(round)
                    log.warning("A file of round %d was never taken in, and is now deleted.", round)
            with _guarded("Looking at the inbox"):
                self._inbox.look(time_now)
        if self._inbox.unfinished(self.now.closed):
            log.warning("A file in the inbox has missed its round, as a name marks it as unfinished.")
        self._intake.drop_stale()

    def _work(self, time_now: float) -> None:
        if self._watermarks.lead() > 5:
            log.warning("This machine's clock was set back. The site keeps to the time that it had reached.")
        with _guarded("Starting the process for fits"):
            self._worker.revive()
        if time.monotonic() < self._retry_at:
            return
        self._retry_at, self._fitting = time.monotonic() + self._pause, False
        with _guarded("Keeping the ledger or fitting"):
            try:
                self._advance(self._open(), time_now)
            except sqlite3.Error:
                self._shut()
                raise
            self._retry_at = 0.0
        if self._site:
            with _guarded("Saving the time"):
                self._watermarks.inbox = self._inbox.remembered()
                self._watermarks.save(urgent=self.now != self._saved)
                self._saved = self.now

    def _advance(self, site: Site, time_now: float) -> None:
        ledger = site.ledger
        self._check_rollback(site)
        if reason := ledger.fact("halted"):
            log.error("The site has stopped releasing: %s. See `dpvger site resume --help`.", reason)
            self._intake.cancel()
        else:
            with _guarded("Taking in a file"):
                self._intake.step(site, time_now, self.now)
        before = ledger.released_round()
        self._fitting = not site.advance(self._held_back(site, time_now))
        if (released := ledger.released_round()) > before:
            log.info("Committed the release of round %d.", released)
        self._watermarks.note(ledger)
        while self._unlogged:
            note = f"a file that arrived in round {self._unlogged[0]} and was never taken in"
            ledger.log("deleted", self.now.ended, 0, note)
            self._unlogged.popleft()

    def _check_rollback(self, site: Site) -> None:
        if self._watermarks.check(site.ledger) and (closed := site.ledger.closed_round()):
            self._watermarks.not_before(self._config.calendar.closing(closed))

    def _held_back(self, site: Site, time_now: float) -> Moment:
        """A fit waits for the files that came in time, but for half of the fitting window at most."""
        closed = site.ledger.closed_round()
        late = [entry.round for entry in self._inbox.waiting() if closed < entry.round <= self.now.closed]
        if not late:
            self._held_since = None
            return self.now
        self._held_since = self._held_since or time_now
        if time_now > self._held_since + self._config.settle + self._config.calendar.window / 2:
            return self.now
        return replace(self.now, closed=min(late) - 1)

    def _open(self) -> Site:
        config, path = self._config, self._config.folder / LEDGER
        if self._site and not (path.exists() and path.stat().st_ino == self._ledger_inode):
            self._shut()
        if not self._site:
            oldest = self.now.ended - config.settings.retention + 2
            arrivals = [entry.round for entry in self._inbox.waiting() if entry.round >= oldest]
            setup = Setup(
                config.study.study,
                config.settings,
                config.study.timetable,
                first_round=min([self.now.closed + 1, *arrivals]),
                public=self._public,
                calendar=config.study.calendar_terms(),
                used_before=self._watermarks.existed,
            )
            self._site = Site(config.folder, setup, self._start_fit)
            self._ledger_inode = path.stat().st_ino
        return self._site

    def _shut(self) -> None:
        if self._site:
            site, self._site = self._site, None
            site.close()

    def _start_fit(self, job: FitJob) -> Fit:
        return self._worker.start(jobs.fit_request(job, self._config.settings.device))


@contextmanager
def _guarded(doing: str, errors: tuple[type[Exception], ...] = (Exception,)) -> Iterator[None]:
    """Logs a failure and goes on. The errors that we word ourselves, outside of intake, quote no record."""
    try:
        yield
    except errors as error:
        cause = str(error).rstrip(".") if isinstance(error, InputError | Failure) else describe(error)
        log.error("%s failed: %s. The site will try again.", doing, cause)
