"""Keeps a real site's promises by its own clock. Deletion comes first, and needs no ledger or free space."""

import logging
import sqlite3
import time
from collections.abc import Callable
from dataclasses import replace

from dpvger.measure.job import FitJob
from dpvger.release import MAX_ROUND
from dpvger.studies.calendar import Moment
from dpvger.studies.records import Records
from sites.core.database import DamagedLedger
from sites.core.ledger import FILE as LEDGER
from sites.core.site import Fit, Site
from sites.service.config import CLOSED, SiteConfig
from sites.service.expiry import Expiry
from sites.service.intake import Comparer, Intake
from sites.service.worker import Worker, fit_request

DELETING_SECONDS = 5.0
log = logging.getLogger(__name__)


class Scheduler:
    """The caller holds the folder, and calls `tick` again and again. `now` is the time of the last tick.

    No fit begins before `cut_line` has cut the site off from the server, and found no message in hand.
    """

    def __init__(self, config: SiteConfig, worker: Worker, public: Records | None = None) -> None:
        self.cut_line: Callable[[], bool] = lambda: True
        self._config, self._worker, self._public = config, worker, public
        self._pause = 4 * config.poll
        self._expiry = expiry = Expiry(config)
        self._watermarks, self._inbox, self.guard = expiry.watermarks, expiry.inbox, expiry.guard
        self._comparer = Comparer(worker)
        self._intake = Intake(self._inbox, worker, self._pause)
        self._site: Site | None = None
        self._ledger_inode = 0
        self._retry_at = 0.0
        self._held_since: float | None = None
        self._fitting = self._owing = False
        self._saved: Moment | None = None
        self._ticked = self._watermarks.now()
        self.now = config.calendar.moment(self._ticked)
        self._inbox.look(self._watermarks.now())
        # Another study's calendar must stop the scheduler before it deletes anything.
        with self.guard("Opening the ledger", (DamagedLedger, OSError, sqlite3.Error)):
            self._open()

    @property
    def busy(self) -> bool:
        return self._fitting or self._intake.busy

    def close(self) -> None:
        self._intake.cancel()
        self._comparer.cancel()
        self._shut()

    def tick(self) -> bool:
        """False once the site is closed."""
        with self._expiry.locking() as alone:
            if (self._config.folder / CLOSED).exists():
                return False
            self._ticked = time_now = self._watermarks.now()
            self.now = self._config.calendar.moment(time_now)
            self._expiry.delete(time_now, alone)
            self._intake.drop_stale()
            self._comparer.drop_stale()
            if alone:
                self._work(time_now)
        retrying = self._retry_at or any(entry.retry_at for entry in self._inbox.waiting())
        self.guard.end_tick(bool(self.busy or retrying or not alone))
        return True

    @property
    def quiet(self) -> bool:
        """Whether the site stays off the line, where even a heartbeat would show how busy it is.

        That follows the calendar alone, unless a release is late: from a little before intake closes until
        the records are deleted.
        """
        ended = self._config.calendar.moment(self._ticked - min(self._config.margin, DELETING_SECONDS)).ended
        last = self._config.study.timetable.last or MAX_ROUND
        return self._owing or ended < min(self._closed_soon(), last)

    @property
    def closing(self) -> bool:
        return self._closed_soon() > self.now.ended

    @property
    def owes_release(self) -> bool:
        """Whether a round is closing whose release is not yet committed."""
        return self.closing and bool(self._site and self._site.due(self._closed_soon()))

    def _closed_soon(self) -> int:
        return self._config.calendar.moment(self._ticked + self._config.margin).closed

    def _work(self, time_now: float) -> None:
        if self._watermarks.lead() > 5:
            log.warning("This machine's clock was set back. The site keeps to the time that it had reached.")
        with self.guard("Starting the process for fits"):
            self._worker.revive()
        if time.monotonic() < self._retry_at:
            return
        self._retry_at, self._fitting = time.monotonic() + self._pause, False
        with self.guard("Keeping the ledger or fitting"):
            try:
                self._advance(self._open(), time_now)
            except sqlite3.Error:
                self._shut()
                raise
            self._retry_at = 0.0
        if self._site:
            with self.guard("Saving the time"):
                self._expiry.save(urgent=self.now != self._saved)
                self._saved = self.now

    def _advance(self, site: Site, time_now: float) -> None:
        ledger = site.ledger
        self._check_rollback(site)
        self._expiry.account(ledger, self.now)
        if reason := ledger.fact("halted"):
            log.error("The site has stopped releasing: %s. See `dpvger site resume --help`.", reason)
            self._intake.cancel()
        else:
            with self.guard("Taking in a file"):
                self._intake.step(site, time_now, self.now)
        before = ledger.released_round()
        self._fitting = not site.advance(self._held_back(site, time_now))
        self._owing = bool(site.due(self.now.closed))
        if ledger.released_round() > before:
            for each in ledger.events():
                if each.kind == "released" and each.round > before:
                    log.info(
                        "Committed the release of round %d. It used %d records.", each.round, each.records
                    )
        self._watermarks.note(ledger)
        if self._fitting:
            self._comparer.cancel()
        else:
            with self.guard("Comparing an export"):
                self._comparer.step(site)

    def _check_rollback(self, site: Site) -> None:
        if self._watermarks.check(site.ledger) and (closed := site.ledger.closed_round()):
            self._watermarks.not_before(self._config.calendar.closing(closed))

    def _held_back(self, site: Site, time_now: float) -> Moment:
        """A fit waits for a message in hand and the files that came in time, for half its window at most."""
        closed, due = site.ledger.closed_round(), site.due(self.now.closed)
        late = [entry.round for entry in self._inbox.waiting() if closed < entry.round <= self.now.closed]
        self._owing = bool(due)
        if due and not self.cut_line():
            late.append(due)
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
            expired = config.settings.expired(self.now)
            last = config.study.timetable.last
            early = self._inbox.readmit(range(expired + 1, (last or MAX_ROUND) + 1), self._ticked)
            if early:
                self._expiry.save(urgent=True)
            arrivals = [entry.round for entry in self._inbox.waiting() if entry.round > expired]
            setup = config.setup(min([self.now.closed + 1, *arrivals]))
            setup = replace(setup, public=self._public, used_before=self._watermarks.existed)
            self._site = Site(config.folder, setup, self._start_fit)
            self._ledger_inode = path.stat().st_ino
            for round, place in early:
                self._site.ledger.log(
                    "readmitted", round, 0, "a rejected file, as the study was extended", place
                )
        return self._site

    def _shut(self) -> None:
        if self._site:
            site, self._site = self._site, None
            site.close()

    def _start_fit(self, job: FitJob) -> Fit:
        return self._worker.start(fit_request(job, self._config.settings.device))
