"""Takes files from the inbox into the store, one at a time, each read in a child process."""

import logging
import time
from dataclasses import dataclass

from dpvger.errors import Failure, InputError
from dpvger.studies.timetable import Moment
from sites.core.site import Site
from sites.service import jobs
from sites.service.inbox import Inbox, InboxEntry, Signature, is_plain
from sites.service.worker import Crashed, Job, Worker

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Reading:
    entry: InboxEntry
    signature: Signature | None
    job: Job


class Intake:
    """A file that fails for a passing cause is tried again after `pause` seconds, behind the others."""

    def __init__(self, inbox: Inbox, worker: Worker, pause: float) -> None:
        self._inbox, self._worker, self._pause = inbox, worker, pause
        self._reading: _Reading | None = None

    @property
    def busy(self) -> bool:
        return self._reading is not None

    def drop_stale(self) -> None:
        """Kills the reading of a file that has changed or expired."""
        if reading := self._reading:
            there = any(entry is reading.entry for entry in self._inbox.waiting())
            if not there or reading.entry.signature != reading.signature:
                self.cancel()

    def cancel(self) -> None:
        if self._reading:
            self._reading.job.cancel()
            self._reading = None

    def step(self, site: Site, time_now: float, now: Moment) -> None:
        if reading := self._reading:
            try:
                if not self._finish(site, reading, now):
                    return
            except BaseException:
                reading.entry.retry_at = time.monotonic() + self._pause
                self.cancel()
                raise
            self.cancel()
        if entry := self._inbox.ready(time_now):
            entry.retry_at = time.monotonic() + self._pause
            if is_plain(entry.path):
                job = self._worker.start(jobs.read_request(entry.path, site.setup.study.data))
                self._reading = _Reading(entry, entry.signature, job)
            else:
                self._reject(site, entry, "It is, or holds, a link or a special file. Copy the file itself.")

    def _finish(self, site: Site, reading: _Reading, now: Moment) -> bool:
        entry, data, refusal = reading.entry, None, None
        try:
            if (data := reading.job.result()) is None:
                return False
        except Crashed:
            raise
        except InputError as error:
            refusal = str(error)
        except Failure as error:
            refusal = f"It could not be read ({error}). Export it again, or in another format."
        if entry.signature != reading.signature or not self._inbox.unchanged(entry):
            return True
        refusal = refusal or self._too_late(site, entry, now)
        if refusal or data is None:
            self._reject(site, entry, str(refusal))
        else:
            self._store(site, entry, data)
        return True

    def _store(self, site: Site, entry: InboxEntry, data: bytes) -> None:
        records, tally = jobs.read_result(data)
        note = "; ".join(f"{count} x {cause}" for cause, count in sorted(tally.items()))
        if tally and not len(records):
            self._reject(site, entry, f"None of its rows can be used: {note}. Compare it with the study.")
            return
        if records.ids is None:
            self._reject(site, entry, "It gives no ids. Add the column that the study names.")
            return
        site.deliver(f"{entry.mark} {entry.signature}", records, entry.round, note)
        if self._inbox.unchanged(entry):  # Else it is read again, and its ids make that free.
            self._inbox.discard(entry)
        log.info("Took in a file of %d records%s.", len(records), note and f" ({note})")

    def _reject(self, site: Site, entry: InboxEntry, reason: str) -> None:
        place = self._inbox.reject(entry, reason)
        log.warning("A file was rejected. Until it expires, it is in %s with the reason.", place)
        site.ledger.log("rejected", entry.round, 0, f"a file, moved to {place}")

    def _too_late(self, site: Site, entry: InboxEntry, now: Moment) -> str | None:
        """A file that was finished too late for its round joins the next. One that waited would overstay."""
        closed, last = site.ledger.closed_round(), site.setup.timetable.last
        if last is not None and max(entry.round, closed + 1) > last:
            return f"Intake has closed for round {last}, the study's last."
        if entry.round <= closed and (
            entry.round <= now.ended or self._inbox.round_of(entry.changed) <= closed
        ):
            return f"It came in round {entry.round}, which is closed. Drop it again as a new arrival."
        return None
