"""How a real server and its sites stand, whether it runs or not."""

import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import suppress
from enum import StrEnum
from typing import Any

from dpvger.base.disk import is_held
from dpvger.base.files import MODEL_FILE
from dpvger.errors import InputError
from dpvger.federation.alerts import Alert, listed
from dpvger.federation.credentials import expiries
from dpvger.studies.calendar import written
from server.core import standing
from server.core.results import FILE as RESULTS
from server.core.results import aggregation_of
from server.core.sums import ROSTER_FILE, PendingSum
from server.core.withdrawn import Withdrawn, is_sum, shelved
from server.operate.holdings import SumsHeld
from server.service.config import LOCK, ServerConfig
from server.service.state import State

FORMAT = 1
SILENCE_SECONDS = 900.0
RECENT = 3  # A finding is an alert for so many rounds, or sums. The report keeps it.
NOTICE_SECONDS = 60 * 86400.0


class ServerAlert(StrEnum):
    NOT_RUNNING = "not-running"
    CERTIFICATE_ENDING = "certificate-ending"
    SITE_SILENT = "site-silent"
    SITE_HALTED = "site-halted"
    SITE_TROUBLE = "site-trouble"
    RELEASES_REFUSED = "releases-refused"
    SUM_WAITING = "sum-waiting"
    SUM_SPOILED = "sum-spoiled"
    DRIFT = "drift"
    RELEASE_IMPLAUSIBLE = "release-implausible"


def status(config: ServerConfig) -> dict[str, Any]:
    now, running = time.time(), config.folder.is_dir() and is_held(config.folder / LOCK)
    state, withdrawn = State.load(config.folder), Withdrawn.load(config.releases)
    admitted = set(config.admitted(lambda warning: None).values()) - set(withdrawn.sites)
    held = [(site, round) for site, round, path in shelved(config.releases) if path.suffix != ".refused"]
    sums = SumsHeld(config.releases, withdrawn)
    held = sorted([each for each in held if not is_sum(each[0])] + [(e.site, e.last) for e in sums.opened()])
    path = config.folder / MODEL_FILE
    model = hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else None
    sites: dict[str, dict[str, Any]] = {}
    alerts = [] if running else [Alert(ServerAlert.NOT_RUNNING, "the server is not running")]
    expires = None
    with suppress(InputError):  # A start names that fault, and a withdrawal must not wait for it.
        expires = written(ends := expiries(config.file(config.settings.certificate))[0])
        if ends < now + NOTICE_SECONDS:
            text = f"the certificate ends at {expires}. Replace it with `dpvger server certificate`."
            alerts.append(Alert(ServerAlert.CERTIFICATE_ENDING, text))
    for site in sorted({*admitted, *(site for site, _ in held), *withdrawn.releases}):
        own = standing.Standing().saved() | state.sites.get(site, {})
        sites[site] = {
            "admitted": site in admitted,
            "connected": running and own["connected"],
            "last_heard": own["heard"] and written(own["heard"]),
            "has_model": bool(model) and own["model"] == model,
            "refused": own["refused"],
            "trouble": own["trouble"],
            "resumed": len(own["resumed"]),
            "releases": [r for name, r in held if name == site and not withdrawn.covers(site, r)],
            "withdrawn": sorted(withdrawn.releases.get(site, ())),
        }
        if site in admitted:
            stale = now > (own["heard"] or 0) + max(SILENCE_SECONDS, 3 * config.poll)
            done = config.study.timetable.last in sites[site]["releases"] + sites[site]["withdrawn"]
            awaited = running and now >= config.study.start.timestamp() and not done
            alerts += _alerts(site, sites[site], awaited and (stale or not own["connected"]))
    alerts += [alert for each in sums.pending.values() for alert in _sum_alerts(each, now)]
    alerts += _findings(config)
    return {
        "format": FORMAT,
        "study": config.study.name,
        "running": running,
        "certificate_expires": expires,
        **config.study.progress(now),
        "sites": sites,
        **aggregation_of(config.study.aggregation, sums.totals, sums.pending),
        **listed(alerts),
    }


def _findings(config: ServerConfig) -> list[Alert]:
    try:
        results = json.loads((config.folder / RESULTS).read_bytes())
    except (FileNotFoundError, ValueError):  # The server writes it afresh when it starts.
        return []
    every = config.study.aggregation.every if config.study.aggregation else 1
    return [
        Alert(code, each["text"], each.get("site"))
        for key, code in (("drift", ServerAlert.DRIFT), ("implausible", ServerAlert.RELEASE_IMPLAUSIBLE))
        for each in results.get(key, ())
        if each["round"] > results["round"] - RECENT * every
    ]


def _sum_alerts(pending: PendingSum, now: float) -> Iterator[Alert]:
    name = f"{pending.roster.name}, of round {pending.roster.round},"
    with suppress(FileNotFoundError):  # It has just been opened.
        if now > (pending.folder / ROSTER_FILE).stat().st_mtime + SILENCE_SECONDS:
            for site in pending.missing:
                text = f"{name} waits for {site}. If that site is lost for good, withdraw the sum."
                yield Alert(ServerAlert.SUM_WAITING, text, site)
            if not pending.missing:
                text = f"{name} is spoiled, and the server cannot tell by which member. Withdraw the sum."
                yield Alert(ServerAlert.SUM_SPOILED, text)


def _alerts(name: str, site: dict[str, Any], silent: bool) -> Iterator[Alert]:
    if silent:
        since = f"has not answered since {site['last_heard']}" if site["last_heard"] else "has never answered"
        yield Alert(ServerAlert.SITE_SILENT, f"{name} {since}. Its own output says why.", name)
    if (trouble := site["trouble"]) and trouble != standing.REFUSED:
        code = ServerAlert.SITE_HALTED if trouble == standing.HALTED else ServerAlert.SITE_TROUBLE
        yield Alert(code, f"{name} {trouble}", name)
    if site["refused"]:
        yield Alert(ServerAlert.RELEASES_REFUSED, f"{name} {standing.REFUSED}", name)
