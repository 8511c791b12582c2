"""How a real site stands, for its operator and its privacy officer. The counts are exact, so not private."""

import logging
import math
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from prometheus_client import generate_latest

from dpvger.base.disk import is_held
from dpvger.base.files import MODEL_FILE
from dpvger.base.logs import describe
from dpvger.base.yaml_file import beside
from dpvger.errors import InputError
from dpvger.federation.monitoring import FILE as HEALTH
from dpvger.federation.monitoring import Alert, Gauge, Gauges, Health, listed, one, shortage, timestamp
from dpvger.privacy.accounting import after_resumptions
from dpvger.studies.calendar import written
from sites.core.ledger import Fate, Ledger
from sites.core.site import next_release
from sites.core.store import RecordFile, Store
from sites.operate import participants
from sites.operate.alerts import LASTING, lasting_alerts
from sites.operate.maintenance import as_begun, check_settings, checked_ledger, resumptions, unreleased
from sites.service.config import (
    CLIENT_LOCK,
    CLOSED,
    DELETING_LOCK,
    SiteAlert,
    SiteConfig,
    SiteFile,
    load_config,
    load_site_file,
)
from sites.service.inbox import INBOX, REJECTED, Inbox, rejected_in
from sites.service.watermarks import Watermarks

FORMAT = 1
DELIVERY_SECONDS = 300.0
STALL_SECONDS = 60.0


def status(config: SiteConfig) -> dict[str, Any]:
    folder, watermarks = config.folder, config.watermarks()
    time, health = watermarks.now(), Health.read(folder / HEALTH)
    with checked_ledger(config) as ledger:
        running = is_held(folder / CLIENT_LOCK)
        changes, config = list(_changes(config, ledger, running)), as_begun(config, ledger)
        totals, waiting = Counter[str](), unreleased(config, ledger)
        for event in ledger.events():
            totals[event.kind] += event.records
        closed = ledger.fact("closed") or (folder / CLOSED).exists()
        state = "closed" if closed else "halted" if ledger.fact("halted") else "open"
        found = {
            "format": FORMAT,
            "site": config.settings.name,
            "study": config.study.name,
            "state": state,
            "reason": ledger.fact("halted"),
            "heir": ledger.fact("heir"),
            "running": running,
            "last_contact": health.contact and written(health.contact),
            "only_deleting": is_held(folder / DELETING_LOCK),
            "time": written(time),
            **config.study.progress(time),
            **_holdings(config, ledger, time),
            "exports": _exports(waiting, ledger),
            "arrived": totals["arrived"],
            **_batches(ledger),
            "undelivered": ledger.unconfirmed(),
            "deleted": totals["deleted"] + totals["taken back"],
            "lost": sum(each.records for each in ledger.losses()),
            "erased": totals["erased"],
            "id_hashes": ledger.used_count() + len(ledger.erased()),
            **_spent(config, ledger, watermarks, state == "halted"),
            "aggregation": participants.status_of(config, ledger),
            "shares": participants.shares_of(config, ledger),
            "called_lost": sorted({site for each in ledger.answers().values() for site in each.lost}),
            "model": (folder / MODEL_FILE).exists(),
        }
        lasting = lasting_alerts(ledger, waiting)
    alerts = [
        *_process_alerts(config, found, health),
        *_passing_alerts(config, found, time),
        *changes,
        *lasting,
    ]
    return {**found, **listed(() if closed else alerts)}


def _batches(ledger: Ledger) -> dict[str, Any]:
    """A plain release counts as released from its commit, and a share once the server has it."""
    plain = {round for each in ledger.outgoing() if not each.masked for round in each.rounds}
    sizes, fates, records = ledger.batch_sizes(), ledger.fates(), Counter[Fate]()
    for round, fate in fates.items():
        records[Fate.CONFIRMED if round in plain and fate == Fate.WAITING else fate] += sizes[round]
    return {
        "released": {"records": records[Fate.CONFIRMED], "rounds": list(fates)},
        "in_shares": records[Fate.WAITING],
        "withdrawn": records[Fate.WITHDRAWN],
    }


def _exports(waiting: dict[str, RecordFile], ledger: Ledger) -> list[dict[str, Any]]:
    counts = ledger.held_deliveries()
    return [
        {
            "export": name,
            "round": each.round,
            "time": written(each.written / 1e9),
            "records": counts.get(each.delivery, 0),
        }
        for name, each in waiting.items()
    ]


def _spent(config: SiteConfig, ledger: Ledger, watermarks: Watermarks, halted: bool) -> dict[str, Any]:
    """A patient of a lost release may pay again after each resumption.

    Such a release counts at the largest budget that the folder remembers or that the site's file sets.
    """
    resumed = max(len(ledger.fact("resumed") or ()), len(resumptions(config.folder)))
    budgets = [(each.epsilon, each.delta) for each in ledger.receipts()] + [
        (watermarks.epsilon, watermarks.delta)
    ]
    if resumed or halted:
        budgets.append((config.settings.privacy.epsilon, config.settings.privacy.delta))
    epsilon, delta = after_resumptions(max(it[0] for it in budgets), max(it[1] for it in budgets), resumed)
    return {"epsilon": epsilon, "delta": delta, "unit": config.study.data.unit, "resumed": resumed}


def _process_alerts(config: SiteConfig, found: dict[str, Any], health: Health) -> Iterator[Alert]:
    """The causes come before what follows from them. A site that has nothing left to send needs no server."""
    if text := shortage(config.folder):
        yield Alert(SiteAlert.DISK_FULL, f"{text} Until then, records may expire unreleased.")
    if not found["running"]:
        yield Alert(SiteAlert.NOT_RUNNING, "the client is not running, so nothing is released or deleted")
        return
    if (silence := time.time() - (health.alive or math.inf)) > STALL_SECONDS:
        text = f"the client has given no sign of life for {silence:.0f} s: it is stuck, or cannot write"
        yield Alert(SiteAlert.STALLED, text)
    done = not (found["due"]["release"] or found["undelivered"]) and found["state"] == "open"
    for code, text in health.troubles.items():
        if not (done and code == SiteAlert.NO_CONNECTION):
            yield Alert(code, text)


def _passing_alerts(config: SiteConfig, found: dict[str, Any], time: float) -> Iterator[Alert]:
    held, due, end = found["held"], found["due"]["release"], config.calendar.end
    if found["state"] == "halted":
        remedy = "Restore a ledger that has every release, or see `dpvger site resume --help`."
        yield Alert(SiteAlert.HALTED, f"the site has stopped releasing: {found['reason']}. {remedy}")
    if held["overdue"] or held["overdue_files"]:
        yield Alert(SiteAlert.DELETION_OVERDUE, "records or files are overdue for deletion")
    if due and end(due["round"]) < time:
        yield Alert(SiteAlert.RELEASE_LATE, "a release is late; the client's output says why")
    if any(_expected(config, round) + DELIVERY_SECONDS < time for round in found["undelivered"]):
        text = "the server has not confirmed every release; see the output of both"
        yield Alert(SiteAlert.RELEASE_UNCONFIRMED, text)
    yield from participants.alerts(config, found["aggregation"])


def _expected(config: SiteConfig, round: int) -> float:
    """When a round's release should have left. A share waits for its sum, and then for the roster."""
    setup = config.setup(1)
    wait = config.study.period.shortest / 2 if setup.joins_sums else 0
    return config.calendar.end(setup.next_departure(round) or round) + wait


def _changes(config: SiteConfig, ledger: Ledger, running: bool) -> Iterator[Alert]:
    try:
        check_settings(config, ledger)
        if running and ledger.fact("study") != config.study.all_terms():
            yield Alert(
                SiteAlert.SETTINGS_CHANGED, "the study has changed since the client began. Restart it."
            )
    except InputError as error:
        yield Alert(SiteAlert.SETTINGS_CHANGED, str(error))
    if ledger.backup_lacks_erasures:
        yield Alert(SiteAlert.BACKUP_STALE, "the last backup lacks an erasure. Run `dpvger site backup`.")


def acknowledge(config: SiteConfig, code: str | None = None) -> list[Alert]:
    """Ends the lasting alerts, or those of one code, and returns them. The log keeps their events."""
    if code not in (None, *LASTING.values()):
        codes = ", ".join(sorted(set(LASTING.values())))
        raise InputError(f"{code!r:.40} is none of {codes}. Other alerts end with their cause.")
    with checked_ledger(config) as ledger:
        alerts = lasting_alerts(ledger, unreleased(config, ledger))
        alerts = [alert for alert in alerts if code in (None, alert.code)]
        for each in sorted({alert.code for alert in alerts}):
            ledger.log("acknowledged", ledger.closed_round() + 1, 0, each)
    return alerts


def _overdue_files(config: SiteConfig, time: float) -> int:
    """Those that the client was not running to delete, or has no right to."""
    inbox = Inbox(config.folder, config.calendar, config.settle, config.watermarks().inbox)
    if inbox.folder.is_dir():
        inbox.look(time)
    return len(inbox.overdue(config.settings.expired(config.calendar.moment(time))))


def _holdings(config: SiteConfig, ledger: Ledger, time: float) -> dict[str, Any]:
    counts, closed = ledger.held_deliveries(), ledger.closed_round()
    held: Counter[int] = Counter()
    for record_file in Store(config.folder).record_files():
        held[record_file.round] += counts.get(record_file.delivery, 0)
    due, setup = next_release(ledger, config.study.timetable, config.settings), config.setup(1)
    current, summing = config.calendar.moment(time).ended + 1, config.study.aggregation
    shared = min(ledger.open_shares().values(), default=due) if setup.keeps_shares else None
    model = setup.next_departure(current)  # Another site's own pace may bring one sooner.
    if model and summing:
        model = min(model, setup.timetable.next_due(current, summing.every))

    def end_of(round: int | None) -> dict[str, Any] | None:
        return {"round": round, "time": written(config.calendar.end(round))} if round else None

    return {
        "held": {
            "records": held.total(),
            "overdue": sum(count for round, count in held.items() if config.expiry(round) <= time),
            "overdue_files": _overdue_files(config, time),
            "inbox_files": len(list((config.folder / INBOX).glob("*"))),
            "rejected_files": len(rejected_in(config.folder / REJECTED)),
        },
        "due": {
            "release": None
            if due is None
            else {
                "round": due,
                "time": written(config.calendar.end(due)),
                "records": sum(count for round, count in held.items() if closed < round <= due),
            },
            "share": end_of(shared and setup.next_departure(shared)),
            "model": end_of(model),
            "deletions": [
                {"round": round, "time": written(config.expiry(round)), "records": count}
                for round, count in sorted(held.items())
            ],
        },
    }


def status_lines(found: dict[str, Any]) -> list[str]:
    held, release, rounds = found["held"], found["due"]["release"], found["released"]["rounds"]
    client = "ONLY DELETING" if found["only_deleting"] else "running" if found["running"] else "not running"
    state = {"open": client, "halted": "HALTED: it releases nothing", "closed": "closed"}[found["state"]]
    lasting = any(alert["code"] in LASTING.values() for alert in found["alert_details"])
    forgetful = ", as far as this ledger knows" if found["state"] == "halted" or found["resumed"] else ""
    share, model = found["due"]["share"], found["due"]["model"]
    batch = "batch" if share else "release"
    resumed, waiting = found["resumed"], len(found["undelivered"])
    rows = [
        ("Site", f"{found['site']}, of {found['study']}: {found['phase']}"),
        ("State", state),
        ("", found["heir"] and f"it takes no more records: the study in {found['heir']} has taken over"),
        ("Server", f"last reached at {found['last_contact']}" if found["last_contact"] else "never reached"),
        *(("ALERT", "{text} [{code}]".format(**alert)) for alert in found["alert_details"]),
        (
            "",
            lasting and "Losses, rejections and doubtful exports stay here until `dpvger site acknowledge`.",
        ),
        ("Held", f"{held['records']} records" + (f", {held['overdue']} OVERDUE" if held["overdue"] else "")),
        *(
            ("Export", "{export}: {records} records, in at {time}".format(**each))
            for each in found["exports"][-10:]
        ),
        ("Files", f"{held['inbox_files']} in the inbox, {held['rejected_files']} rejected"),
        ("Files", held["overdue_files"] and f"{held['overdue_files']} OVERDUE"),
        (
            "Due",
            release and f"{batch} of round {{round}} at {{time}}; {{records}} records wait".format(**release),
        ),
        ("Due", share and "the share leaves after round {round}, at {time}".format(**share)),
        ("Due", model and "a new model after round {round}, at {time}".format(**model)),
        *(
            ("Due", "deletion of {records} records at {time}".format(**each))
            for each in found["due"]["deletions"]
        ),
        ("Released", f"{found['released']['records']} records; batches: {len(rounds)}{forgetful}"),
        ("Waiting", found["in_shares"] and f"{found['in_shares']} records, in a share that has not left"),
        ("Withdrawn", found["withdrawn"] and f"{found['withdrawn']} records, by the server. They stay used"),
        ("Waiting", waiting and f"batches that the server has not confirmed: {waiting}"),
        ("Deleted", f"{found['deleted']} records, and {found['erased']} erased on request"),
        ("Lost", found["lost"] and f"{found['lost']} records, which the server has no release of"),
        ("Id hashes", f"{found['id_hashes']}, kept until the site is closed"),
        ("Spent", f"epsilon {found['epsilon']:g}, delta {found['delta']:g} per {found['unit']}"),
        *participants.rows(found["aggregation"]),
        ("", found["called_lost"] and f"the server has called lost: {', '.join(found['called_lost'])}"),
        *participants.share_rows(found["shares"]),
        ("Resumed", resumed and f"{resumed} x that this folder knows of; Spent counts them"),
        ("Model", "received" if found["model"] else "none"),
    ]
    return [f"{title:<10} {text}" for title, text in rows if text]


SECONDS = 10.0
log = logging.getLogger(__name__)


def _gauges(path: Path, settings: SiteFile) -> Iterator[Gauge]:
    found = None
    with suppress(InputError, OSError, sqlite3.Error):
        found = status(replace(load_config(path), settings=settings))
    yield "written_timestamp_seconds", "When this file was written.", one(time.time())
    yield "readable", "Whether the study and the ledger could be read.", one(found is not None)
    if found is None:
        return
    alerts, held, due = Counter(each["code"] for each in found["alert_details"]), found["held"], found["due"]
    records = {
        "arrived": found["arrived"],
        "held": held["records"],
        "overdue": held["overdue"],
        "released": found["released"]["records"],
        **{state: found[state] for state in ("in_shares", "withdrawn", "deleted", "lost", "erased")},
    }
    files = [({"state": state}, held[f"{state}_files"]) for state in ("inbox", "rejected", "overdue")]
    yield "alerts", "Alerts, by code.", [({"code": code.value}, alerts[code]) for code in SiteAlert]
    yield "closed", "Whether the site is closed for good.", one(found["state"] == "closed")
    yield "round", "The round that takes in what arrives now.", one(found["round"])
    yield "records", "Exact counts, not private.", [({"state": key}, it) for key, it in records.items()]
    yield "files", "Files that are not taken in.", files
    yield "releases", "Batches in the ledger.", one(len(found["released"]["rounds"]))
    yield "releases_unconfirmed", "Those that the server has not confirmed.", one(len(found["undelivered"]))
    for name, meaning in ("release", "batch"), ("share", "departure of a share"), ("model", "model"):
        when = timestamp((due[name] or {}).get("time"))
        yield f"{name}_due_timestamp_seconds", f"The next {meaning}.", one(when)
    yield "budget_spent", "Per record or patient.", [({"part": it}, found[it]) for it in ("epsilon", "delta")]
    yield (
        "last_contact_timestamp_seconds",
        "When it last reached the server.",
        one(timestamp(found["last_contact"])),
    )
    yield "has_model", "Whether the server has sent a model.", one(found["model"])
    if summing := found["aggregation"]:
        yield "cohort_size", "Sites approved for the secure sum, with this one.", one(summing["cohort"] or 0)
        yield "members_called_lost", "Those that the server has called lost.", one(len(found["called_lost"]))
    if summing or due["share"] or found["shares"]:
        cost = max((each["epsilon_if_restored"] for each in found["shares"]), default=None)
        yield "shares_waiting", "Shares on disk that are not yet masked.", one(len(found["shares"]))
        yield "epsilon_if_restored", "If the folder were restored from a copy.", one(cost)


def write_metrics(path: Path, settings: SiteFile) -> None:
    """The file is open to all who can enter its folder, as the exporter is another user."""
    assert settings.metrics is not None
    out = beside(path, settings.metrics)
    gauges = Gauges("dpvger_site", {"site": settings.name}, partial(_gauges, path, settings))
    (unfinished := out.with_suffix(".part")).write_bytes(generate_latest(gauges))
    unfinished.chmod(0o644)
    unfinished.replace(out)


@contextmanager
def exporting(path: Path) -> Iterator[None]:
    """Keeps the file fresh, to the very end, from a thread: a slow disk must hold up no deletion."""
    path, settings = load_site_file(path)
    done = threading.Event()

    def export() -> None:
        last = False
        while not last:
            last = done.wait(SECONDS)
            try:
                write_metrics(path, settings)
            except Exception as error:
                log.warning("The metrics cannot be written: %s. Check the key `metrics`.", describe(error))

    thread = threading.Thread(target=export if settings.metrics else None, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(2)
