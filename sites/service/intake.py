"""Takes files from the inbox into the store in turn. Each is read, and then compared, in a child."""

import json
import logging
import math
import time
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from dpvger.base.files import MODEL_FILE, Array
from dpvger.data.dates import WAITING
from dpvger.errors import Failure, InputError, NoHeader
from dpvger.studies.calendar import Moment
from dpvger.studies.records import Records
from sites.core.site import Site
from sites.core.store import RecordFile, export_name
from sites.service.inbox import Inbox, InboxEntry, Signature, is_plain
from sites.service.worker import Crashed, Job, Worker, compare_request, read_request, read_result

TAKE_BACK = "If so, run `dpvger site take-back SITE.yaml {}` before its release, and drop a corrected one."
_IN_PARTS = (
    "Write the whole file again under a name that ends in .part, and then rename it. No id is used twice."
)
REPEATED = (
    "A patient is used once, with their first row, so a corrected or later outcome is lost. Take the earlier "
    "export back if it still waits; and to export outcomes only once they are final, see data.follow_up"
)
FEWEST_REPEATS = 10
MOST_VALUES, MOST_ROWS, COMPARING_SECONDS = 1 << 19, 5000, 300  # Of the sample that is compared.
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
        self._taken: dict[int, str] = {}  # The newest export of each file's name, by the name's hash.
        self._ids: dict[RecordFile, Array | None] = {}  # The hashes in each export that awaits its release.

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
                job = self._worker.start(read_request(entry.path, site.setup.study.data, entry.first))
                self._reading = _Reading(entry, entry.signature, job)
            else:
                self._reject(site, entry, "It is, or holds, a link or a special file. Copy the file itself.")

    def _finish(self, site: Site, reading: _Reading, now: Moment) -> bool:
        entry, data, refusal, headless = reading.entry, None, None, False
        try:
            if (data := reading.job.result()) is None:
                return False
        except Crashed:
            raise
        except InputError as error:
            refusal, headless = str(error), isinstance(error, NoHeader)
        except Failure as error:
            refusal = f"It could not be read ({error}). Export it again, or in another format."
        if entry.signature != reading.signature or not self._inbox.unchanged(entry):
            return True
        if data is None:
            self._reject_unread(site, entry, str(refusal), headless)
        elif (last := site.setup.timetable.last) and max(entry.round, site.ledger.closed_round() + 1) > last:
            reason = f"Intake has closed for round {last}, the study's last. An extension takes it in."
            self._reject(site, entry, reason, "the study has ended", ended=True)
        elif heir := site.ledger.fact("heir"):
            reason = f"The study in {heir} has taken over this site's patients. Deliver it there."
            self._reject(site, entry, reason, "another study has taken over")
        elif self._too_late(site, entry, now):
            reason = f"It came in round {entry.round}, which is closed. Drop it again as a new arrival."
            self._reject(site, entry, reason, "its round is closed")
        else:
            self._store(site, entry, data)
        return True

    def _reject_unread(self, site: Site, entry: InboxEntry, refusal: str, headless: bool) -> None:
        """A writer that pauses for longer than `settle` puts the rest of its file into a new one."""
        export = self._taken.get(hash(entry.path.name))
        if export and headless:
            reason = (
                f"It has no header, and a file of the same name was taken in as export {export}. So it is "
                "the rest of a file that was written in parts under its final name. Take that export back, "
                f"as its last row may be cut short. {_IN_PARTS}"
            )
            self._reject(site, entry, reason, f"the rest of export {export}, which was written in parts")
        else:
            hint = "A file that is written in parts under its final name can be taken before it is whole."
            self._reject(site, entry, f"{refusal}\n\n{hint} If that was the cause: {_IN_PARTS}")

    def _store(self, site: Site, entry: InboxEntry, data: bytes) -> None:
        records, tally, causes = read_result(data)
        note = "; ".join(f"{count} x {cause}" for cause, count in sorted(tally.items()))
        if not len(records) and tally and not any(cause.endswith(WAITING) for cause in tally):
            self._reject(site, entry, f"None of its rows can be used: {note}. Compare it with the study.")
            return
        if records.ids is None:
            self._reject(site, entry, "It gives no ids. Add the column that the study names.")
            return
        export = export_name(site.deliver(f"{entry.mark} {entry.signature}", records, entry.round, note))
        self._taken = dict([*self._taken.items(), (hash(entry.path.name), export)][-1000:])
        round = max(entry.round, site.ledger.closed_round() + 1)
        if causes:
            site.ledger.log("suspect", round, len(records), "; ".join(causes), export)
        if len(records) >= FEWEST_REPEATS and 2 * (repeats := self._repeats(site, export)) > len(records):
            text = f"{repeats} of its rows have the id of an earlier export's"
            site.ledger.log("repeated", round, len(records), text, export)
            log.warning("Export %s is mostly skipped: %s. %s.", export, text, REPEATED)
        if self._inbox.unchanged(entry):  # Else it is read again, and its ids make that free.
            self._inbox.discard(entry)
        log.info("Took in a file of %d records%s, as export %s.", len(records), note and f" ({note})", export)
        if causes:
            log.warning("Export %s looks wrong: %s. %s", export, "; ".join(causes), TAKE_BACK.format(export))

    def _repeats(self, site: Site, export: str) -> int:
        """How many of its rows have an id that a release has used, or that another waiting export has."""
        waiting = [it for it in site.store.record_files() if it.round > site.ledger.closed_round()]
        self._ids = {it: self._ids[it] if it in self._ids else site.read([it]).ids for it in waiting}
        found = {it.name: ids for it, ids in self._ids.items() if ids is not None}
        own = found.pop(export, np.zeros(0, "V16")).tolist()
        earlier = set(site.ledger.used_among(own)).union(*(ids.tolist() for ids in found.values()))
        return sum(each in earlier for each in own)

    def _reject(
        self, site: Site, entry: InboxEntry, reason: str, cause: str = "", ended: bool = False
    ) -> None:
        """`reason` may quote the file, and expires with it. `cause` goes into the logs."""
        place = self._inbox.reject(entry, reason, ended)
        cause = cause and f": {cause}"
        log.warning("A file was rejected%s. Until it expires, it is in %s with the reason.", cause, place)
        site.ledger.log("rejected", entry.round, 0, f"a file, moved to {place}{cause}", place)

    def _too_late(self, site: Site, entry: InboxEntry, now: Moment) -> bool:
        """A file that was finished too late for its round joins the next. One that waited would overstay."""
        closed = site.ledger.closed_round()
        return entry.round <= closed and (
            entry.round <= now.ended or self._inbox.round_of(entry.changed) <= closed
        )


@dataclass(frozen=True)
class _Comparison:
    export: RecordFile
    job: Job
    deadline: float


class Comparer:
    """Works through the stored exports in a child process, once the site has a model. Each gets one try."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._running: _Comparison | None = None

    def cancel(self) -> None:
        if self._running:
            self._running.job.cancel()
            self._running = None

    def drop_stale(self) -> None:
        """A child must not keep records that were deleted, erased or taken back."""
        with suppress(FileNotFoundError):
            if self._running and self._running.export.path.stat().st_size == self._running.export.size:
                return
        self.cancel()

    def step(self, site: Site) -> None:
        ledger, exports = site.ledger, site.store.record_files()
        done = set(ledger.fact("compared") or ())
        if running := self._running:
            findings = b"[]"
            with suppress(InputError, Failure):
                if (result := running.job.result()) is None and time.monotonic() < running.deadline:
                    return
                findings = result or findings
            self.cancel()
            export, note = running.export, "; ".join(json.loads(findings))
            with ledger.transaction():
                ledger.set_fact(
                    "compared", [it.delivery for it in exports if it.delivery in {*done, export.delivery}]
                )
                if note:
                    ledger.log(
                        "unusual", export.round, ledger.held_deliveries()[export.delivery], note, export.name
                    )
                    log.warning("Export %s is unlike the study's: %s.", export.name, note)
        elif (site.folder / MODEL_FILE).exists():
            for export in [each for each in exports if each.delivery not in done][:1]:
                request = compare_request(site.folder, site.setup.study, _sample(site, export))
                self._running = _Comparison(
                    export, self._worker.start(request), time.monotonic() + COMPARING_SECONDS
                )


def _sample(site: Site, export: RecordFile) -> Records:
    records = site.read([export])
    most = min(MOST_ROWS, max(MOST_VALUES // math.prod(records.values.shape[1:]), 50))
    return records.take(np.random.default_rng().permutation(len(records))[:most])
