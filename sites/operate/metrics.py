"""A site's status as a text file for Prometheus's node exporter. The counts are exact, so it stays here."""

import logging
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from prometheus_client import generate_latest

from dpvger.base.logs import describe
from dpvger.base.scaffolding import beside
from dpvger.errors import InputError
from dpvger.federation.gauges import Gauge, Gauges, one, timestamp
from dpvger.federation.study_file import load_study
from sites.operate.alerts import SiteAlert
from sites.operate.status import status
from sites.service.config import SiteConfig, SiteFile, load_site_file
from sites.service.watermarks import Clock

SECONDS = 10.0
log = logging.getLogger(__name__)


def _gauges(path: Path, settings: SiteFile, clock: Clock) -> Iterator[Gauge]:
    found: dict[str, Any] | None
    try:
        found = status(SiteConfig(path, settings, load_study(beside(path, settings.study))), clock)
    except (InputError, OSError, sqlite3.Error):
        found = None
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
    yield "releases", "Releases in the ledger.", one(len(found["released"]["rounds"]))
    yield "releases_unconfirmed", "Those that the server has not confirmed.", one(len(found["undelivered"]))
    yield (
        "release_due_timestamp_seconds",
        "The next release.",
        one(timestamp((due["release"] or {}).get("time"))),
    )
    yield "budget_spent", "Per record or patient.", [({"part": it}, found[it]) for it in ("epsilon", "delta")]
    yield (
        "last_contact_timestamp_seconds",
        "When it last reached the server.",
        one(timestamp(found["last_contact"])),
    )
    yield "has_model", "Whether the server has sent a model.", one(found["model"])
    if summing := found["aggregation"]:
        yield "cohort_size", "Sites approved for the secure sum, with this one.", one(summing["cohort"] or 0)
        yield "shares_waiting", "Shares on disk that are not yet masked.", one(len(summing["shares"]))


def write_metrics(path: Path, settings: SiteFile, clock: Clock) -> None:
    """The file is open to all who can enter its folder, as the exporter is another user."""
    assert settings.metrics is not None
    out = beside(path, settings.metrics)
    gauges = Gauges("dpvger_site", {"site": settings.name}, partial(_gauges, path, settings, clock))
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
                write_metrics(path, settings, Clock())
            except Exception as error:
                log.warning("The metrics cannot be written: %s. Check the key `metrics`.", describe(error))

    thread = threading.Thread(target=export if settings.metrics else None, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(2)
