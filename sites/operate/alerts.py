"""A site's alerts. Some end with their cause; those that come from its log last until acknowledged."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import StrEnum

from dpvger.federation.alerts import Alert
from sites.core.ledger import Event
from sites.service.inbox import REASON, REJECTED
from sites.service.intake import TAKE_BACK


class SiteAlert(StrEnum):
    NOT_RUNNING = "not-running"
    ONLY_DELETING = "only-deleting"
    SETTINGS_CHANGED = "settings-changed"
    HALTED = "halted"
    DELETION_OVERDUE = "deletion-overdue"
    RELEASE_LATE = "release-late"
    RELEASE_UNCONFIRMED = "release-unconfirmed"
    COHORT_MISSING = "cohort-missing"
    RECORDS_LOST = "records-lost"
    FILE_REJECTED = "file-rejected"
    EXPORT_SUSPECT = "export-suspect"


LASTING = {
    "lost": SiteAlert.RECORDS_LOST,
    "unreadable": SiteAlert.RECORDS_LOST,
    "rejected": SiteAlert.FILE_REJECTED,
    "suspect": SiteAlert.EXPORT_SUSPECT,
}
"""The alert that each kind of event raises."""


def lasting_alerts(events: Iterable[Event], waiting: Iterable[str]) -> list[Alert]:
    """`waiting` names the exports that can still be taken back. One that was taken back raises none."""
    raised: defaultdict[str, list[Event]] = defaultdict(list)
    for event in events:
        if event.kind in LASTING:
            raised[LASTING[event.kind]].append(event)
        elif event.kind == "acknowledged":
            raised.pop(event.note, None)
        elif event.kind == "taken back":
            suspect = raised[SiteAlert.EXPORT_SUSPECT]
            suspect[:] = [each for each in suspect if not each.note.startswith(f"{event.note}:")]
    return [
        *_losses(raised[SiteAlert.RECORDS_LOST]),
        *_rejections(raised[SiteAlert.FILE_REJECTED]),
        *_suspicions(raised[SiteAlert.EXPORT_SUSPECT], {f"export {name}": name for name in waiting}),
    ]


def _losses(events: list[Event]) -> Iterator[Alert]:
    for round, note in sorted({(event.round, event.note) for event in events}):
        records = sum(event.records for event in events if (event.round, event.note) == (round, note))
        what = f"{records} records" if records else "files"
        yield Alert(SiteAlert.RECORDS_LOST, f"{what} of round {round} were lost: {note}")


def _rejections(events: list[Event]) -> Iterator[Alert]:
    if events:
        text = f"files rejected: {len(events)}, the last at {events[-1].time} ({events[-1].note})"
        yield Alert(SiteAlert.FILE_REJECTED, f"{text}. Until they expire, see {REJECTED}/*/{REASON}")


def _suspicions(events: list[Event], waiting: dict[str, str]) -> Iterator[Alert]:
    for note, event in {event.note: event for event in events}.items():
        export, _, doubts = note.partition(": ")
        remedy = TAKE_BACK.format(waiting[export]) if export in waiting else "It is too late to take it back."
        text = f"{export}, of {event.records} records in round {event.round}, looks wrong: {doubts}."
        yield Alert(SiteAlert.EXPORT_SUSPECT, f"{text} {remedy}")
