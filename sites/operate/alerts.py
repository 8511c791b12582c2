"""A site's alerts. Some end with their cause; those that come from its log last until acknowledged."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from dpvger.federation.monitoring import Alert
from sites.core.ledger import Event, Ledger
from sites.service.config import SiteAlert
from sites.service.inbox import REASON, REJECTED
from sites.service.intake import REPEATED, TAKE_BACK

LASTING = {
    "lost": SiteAlert.RECORDS_LOST,
    "unreadable": SiteAlert.RECORDS_LOST,
    "rejected": SiteAlert.FILE_REJECTED,
    "suspect": SiteAlert.EXPORT_SUSPECT,
    "unusual": SiteAlert.EXPORT_UNUSUAL,
    "repeated": SiteAlert.EXPORT_REPEATED,
}
"""The alert that each kind of event raises."""
_ABOUT_EXPORTS = {
    SiteAlert.EXPORT_SUSPECT: "looks wrong",
    SiteAlert.EXPORT_UNUSUAL: "may have other units or codes",
    SiteAlert.EXPORT_REPEATED: "is mostly skipped",
}


def lasting_alerts(ledger: Ledger, waiting: Collection[str]) -> list[Alert]:
    """`waiting` names the exports that can still be taken back. What was since put right raises none."""
    raised: defaultdict[str, list[Event]] = defaultdict(list)
    events, losses = ledger.events(), set(ledger.losses())
    mended = {each.subject for each in events if each.kind in ("taken back", "readmitted")}
    for event in events:
        found = event.kind == "lost" and event.records and event not in losses
        if event.kind in LASTING and not found and event.subject not in mended:
            raised[LASTING[event.kind]].append(event)
        elif event.kind == "acknowledged":
            raised.pop(event.note, None)
    return [
        *_losses(raised[SiteAlert.RECORDS_LOST]),
        *_rejections(raised[SiteAlert.FILE_REJECTED]),
        *(alert for code in _ABOUT_EXPORTS for alert in _suspicions(code, raised[code], waiting)),
    ]


def _losses(events: list[Event]) -> Iterator[Alert]:
    totals = Counter[tuple[int, str]]()
    for event in events:
        totals[event.round, event.note] += event.records
    for (round, note), records in sorted(totals.items()):
        what = f"{records} records" if records else "files"
        yield Alert(SiteAlert.RECORDS_LOST, f"{what} of round {round} were lost: {note}")


def _rejections(events: list[Event]) -> Iterator[Alert]:
    if events:
        text = f"files rejected: {len(events)}, the last at {events[-1].time} ({events[-1].note})"
        yield Alert(SiteAlert.FILE_REJECTED, f"{text}. Until they expire, see {REJECTED}/*/{REASON}")


def _suspicions(code: SiteAlert, events: list[Event], waiting: Collection[str]) -> Iterator[Alert]:
    for export, event in {event.subject: event for event in events}.items():
        remedy = TAKE_BACK.format(export) if export in waiting else "It is too late to take it back."
        remedy = f"{REPEATED}." if code == SiteAlert.EXPORT_REPEATED else remedy
        text = f"export {export}, of {event.records} records in round {event.round}, {_ABOUT_EXPORTS[code]}"
        yield Alert(code, f"{text}: {event.note}. {remedy}")
