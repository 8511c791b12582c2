"""How a real server and its sites stand, whether it runs or not."""

import hashlib
import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from prometheus_client import start_http_server

from dpvger.base.console import show, show_table
from dpvger.base.disk import is_held
from dpvger.base.files import MODEL_FILE
from dpvger.base.logs import describe
from dpvger.errors import InputError
from dpvger.federation import monitoring
from dpvger.federation.credentials import expiries
from dpvger.federation.monitoring import Alert, Gauge, Gauges, listed, one
from dpvger.federation.setup import split_address
from dpvger.federation.study_file import check_unchanged
from dpvger.release import MAX_ROUND
from dpvger.studies.calendar import written
from server.core import site_state
from server.core.index import ROSTER_FILE, Index, PendingSum
from server.core.results import FILE as RESULTS
from server.core.results import Json, aggregation_of, next_model
from server.core.trainer import History, opened, round_of
from server.service.config import LOCK, ServerAlert, ServerConfig, State

FORMAT = 1
SILENCE_SECONDS = 900.0
STALL_SECONDS = 30.0
RETURN_SECONDS = 60.0  # After a round's end, for a site to connect again.
RECENT = 3  # A finding is an alert for so many rounds with a release. The report keeps it.
NOTICE_SECONDS = 60 * 86400.0
_LOST_SUMS = "Restore releases/ from a newer backup, or run `dpvger server give-up`."
# While one of these lasts, the server does not know who is connected.
_BLINDING = {ServerAlert.STARTING, ServerAlert.STALLED, ServerAlert.TURN_FAILING, ServerAlert.SUPERLINK_DOWN}


@dataclass(frozen=True)
class SiteStatus:
    """`connected` is None while a fault of the server hides it. The lists hold rounds."""

    admitted: bool
    connected: bool | None
    last_heard: float | None
    has_model: bool
    refused: int
    trouble: str | None
    resumed: int
    releases: list[int]
    withdrawn: list[int]

    def json(self) -> Json:
        return {**vars(self), "connected": bool(self.connected), "last_heard": _written(self.last_heard)}

    def row(self) -> list[Any]:
        words = {True: "yes", False: "no", None: "unknown"}
        return [
            *(words[each] for each in (self.admitted, self.connected, self.has_model)),
            _written(self.last_heard) or "never",
            *(len(self.releases), max(self.releases, default="-"), len(self.withdrawn)),
            *(self.refused, self.resumed),
        ]


@dataclass(frozen=True)
class Status:
    """`models` and `chosen_model` are rounds. `next_model` and `aggregation` are as in results.json."""

    study: str
    running: bool
    certificate_expires: float | None
    round: int
    phase: str
    sites: dict[str, SiteStatus]
    models: list[int]
    chosen_model: int | None
    next_model: Json | None
    aggregation: Json | None
    alerts: list[Alert]

    def json(self) -> Json:
        found = {
            "format": FORMAT,
            **vars(self),
            "certificate_expires": _written(self.certificate_expires),
            "sites": {name: site.json() for name, site in self.sites.items()},
            **listed(self.alerts),
        }
        return {key: value for key, value in found.items() if value or key != "aggregation"}

    def show(self) -> None:
        show(f"{self.study}: {self.phase}. The server {'runs' if self.running else 'is off'}.")
        for alert in self.alerts:
            show(f"ALERT {alert.text} [{alert.code}]")
        header = [
            "site",
            "admitted",
            "connected",
            "has model",
            "last heard",
            "releases",
            "newest",
            "withdrawn",
        ]
        show_table([*header, "refused", "resumed"], [[name, *it.row()] for name, it in self.sites.items()])
        if self.models:
            which = f"that of round {self.chosen_model}, as chosen" if self.chosen_model else "the newest"
            show(f"\nModels are kept for rounds {', '.join(map(str, self.models))}. The sites get {which}.")
        if self.next_model:
            show("The next model is due after round {round}, at {at}.".format(**self.next_model))
        if self.aggregation:
            _show_sums(self.aggregation)


def _written(time: float | None) -> str | None:
    return written(time) if time else None


def _show_sums(found: Json) -> None:
    rows = []
    for each in (*found["sums"][-10:], *found["unopened"]):
        if "noise" in each:
            state = f"opened, with {each['noise']:.3g} x one's noise"
        else:
            state = f"waits for {', '.join(each['missing'])}" if each["missing"] else "has all its shares"
        state += f"; counted as lost: {', '.join(each['lost'])}" if each["lost"] else ""
        rows.append((each["name"], each["round"], len(each["members"]), state))
    if rows:
        show_table(["secure sum", "round", "sites", "state"], rows)
    show(
        f"\nA site's budget holds against this server and up to {found['colluders']} of the other sites "
        "together, if the rest add their noise."
    )
    if len({round for _, round, *_ in rows}) < len(rows):
        show(
            "Two sums of one round pay for noise twice. Sites came late, or differ in participants or budget."
        )


def status(config: ServerConfig) -> Json:
    return read_status(config).json()


def read_status(config: ServerConfig) -> Status:
    """No site is blamed for a silence that the server's own fault explains."""
    now, running = time.time(), config.folder.is_dir() and is_held(config.folder / LOCK)
    state, index = State.load(config.folder), Index(config.releases)
    withdrawn, held = index.withdrawn, defaultdict[str, list[int]](list)
    admitted = set(config.admitted(lambda warning: None).values()) - set(withdrawn.sites)
    plain = defaultdict[str, list[int]](list)
    for entry in index.releases:
        for name, contribution in entry.contributions.items():
            held[name].append(contribution.last)
        if entry.name not in index.totals:
            plain[entry.name].append(entry.round)
    history = History(config.folder, config.settings.keep_models)
    served, chosen, expires = history.served(), None, None
    with suppress(InputError):  # The server names these two faults, and a withdrawal must not wait for them.
        chosen = round_of(opened(served, history.chosen)) if served else None
    with suppress(InputError):
        expires = expiries(config.file(config.settings.certificate))[0]
    with suppress(FileNotFoundError):
        served = served or (config.folder / MODEL_FILE).read_bytes()
    model = served and hashlib.sha256(served).hexdigest()
    alerts = list(_own_alerts(config, running, expires, now))
    blind = any(alert.code in _BLINDING for alert in alerts)
    alerts += _changes(config, state, running and not blind)
    at_fault = blind or any(alert.code == ServerAlert.CERTIFICATE_ENDED for alert in alerts)
    sites = {}
    for name in sorted({*admitted, *held, *withdrawn.releases}):
        own = site_state.SiteState().saved() | state.sites.get(name, {})
        site = sites[name] = SiteStatus(
            admitted=name in admitted,
            connected=None if blind else running and own["connected"],
            last_heard=own["heard"],
            has_model=bool(model) and own["model"] == model,
            refused=own["refused"],
            trouble=own["trouble"],
            resumed=len(own["resumed"]),
            releases=sorted(held[name]),
            withdrawn=sorted(withdrawn.releases.get(name, ())),
        )
        if site.admitted:
            if gone := [round for round in own["gone"] if round not in site.releases + site.withdrawn]:
                text = f"the server has lost the sums of rounds {gone} of {name}. {_LOST_SUMS}"
                alerts.append(Alert(ServerAlert.SUMS_LOST, text, name))
            silence = now - (site.last_heard or 0) - max(SILENCE_SECONDS, 3 * config.poll)
            excused = _time_off_the_line(config, own["quiet"], now)
            done = config.study.timetable.last in site.releases + site.withdrawn
            awaited = running and not at_fault and now >= config.study.start.timestamp() and not done
            alerts += _site_alerts(
                name, site, awaited and (silence > excused or not (site.connected or excused))
            )
    if not at_fault:
        alerts += [alert for each in index.pending.values() for alert in _sum_alerts(config, each, now)]
    return Status(
        study=config.study.name,
        running=running,
        certificate_expires=expires,
        **config.study.progress(now),
        sites=sites,
        models=list(history.paths()),
        chosen_model=chosen,
        next_model=next_model(
            config.study, max((it.round for it in index.releases), default=0), plain.values()
        ),
        aggregation=_sums(config, index),
        alerts=alerts + _findings(config),
    )


def _sums(config: ServerConfig, index: Index) -> Json | None:
    """Each with the members that it has counted as `lost`."""
    found: Json | None = aggregation_of(config.study.aggregation, index.totals, index.pending).get(
        "aggregation"
    )
    lost = {name: each.opening.lost for name, each in index.pending.items()}
    lost |= {name: frozenset(each.sum.lost) for name, each in index.totals.items() if each.sum}
    for each in (*found["sums"], *found["unopened"]) if found else ():
        each["lost"] = sorted(lost[each["name"]])
    return found


def _time_off_the_line(config: ServerConfig, quiet: float, now: float) -> float:
    """How long ago a site signed off to close a round, or 0 if it should be connected."""
    calendar = config.study.calendar(quiet)
    closed = min(calendar.moment(now).closed, config.study.timetable.last or MAX_ROUND)
    back = calendar.end(closed) + min(RETURN_SECONDS, quiet / 2)
    return now - calendar.closing(closed) if closed and now < back else 0


def _own_alerts(config: ServerConfig, running: bool, expires: float | None, now: float) -> Iterator[Alert]:
    """What the status sees for itself, then what the running server says of itself."""
    if not running:
        yield Alert(ServerAlert.NOT_RUNNING, "the server is not running")
    if text := monitoring.shortage(config.folder):
        yield Alert(ServerAlert.DISK_FULL, text)
    remedy = "Replace it with `dpvger server certificate`, and restart the server."
    if expires and expires < now:
        text = f"the certificate ended at {written(expires)}, so no site can connect anew. {remedy}"
        yield Alert(ServerAlert.CERTIFICATE_ENDED, text)
    elif expires and expires < now + NOTICE_SECONDS:
        yield Alert(ServerAlert.CERTIFICATE_ENDING, f"the certificate ends at {written(expires)}. {remedy}")
    record = monitoring.Health.read(config.folder / monitoring.FILE) if running else monitoring.Health()
    # While it waits for replies, the server sleeps for up to a quarter of `poll`.
    if record.alive and now > record.alive + STALL_SECONDS + config.poll / 4:
        text = (
            f"the server has given no sign of life since {written(record.alive)}. Its process is stopped or "
            "stuck, or cannot write to its folder. Look at its log, and restart it."
        )
        yield Alert(ServerAlert.STALLED, text)
        return
    causes = record.troubles.keys() & _BLINDING - {ServerAlert.STARTING}
    for key, text in record.troubles.items():
        code, _, site = key.partition(":")
        if not (causes and code == ServerAlert.STARTING):
            yield Alert(code, text, site or None)


def _changes(config: ServerConfig, state: State, serving: bool) -> Iterator[Alert]:
    terms = config.study.all_terms()
    try:
        check_unchanged(state.terms or terms, terms, config.folder)
        if serving and state.terms not in (None, terms):
            text = "the study has changed since the server began. Restart it."
            yield Alert(ServerAlert.SETTINGS_CHANGED, text)
    except InputError as error:
        yield Alert(ServerAlert.SETTINGS_CHANGED, str(error))


def _findings(config: ServerConfig) -> list[Alert]:
    try:
        results = json.loads((config.folder / RESULTS).read_bytes())
    except (FileNotFoundError, ValueError):  # The server writes it afresh when it starts.
        return []
    old = results["round"]
    for _ in range(RECENT):
        earlier = [each for own in results["sites"].values() for each in own["releases"] if each < old]
        old = max(earlier, default=0)
    return [
        Alert(code, each["text"], each.get("site"))
        for key, code in (("drift", ServerAlert.DRIFT), ("implausible", ServerAlert.RELEASE_IMPLAUSIBLE))
        for each in results.get(key, ())
        if each["round"] > old
    ]


def _sum_alerts(config: ServerConfig, pending: PendingSum, now: float) -> Iterator[Alert]:
    name, opening = f"{pending.roster.name}, of round {pending.roster.round},", pending.opening
    with suppress(FileNotFoundError):  # It has just been opened.
        if now > (pending.shelf.folder / pending.place / ROSTER_FILE).stat().st_mtime + SILENCE_SECONDS:
            for site in pending.missing:
                until = written(max(opening.since + config.lost_after, now))
                # Its shares are of an earlier version, or the server lost one after the keys were destroyed.
                if opening.losses is None or (
                    opening.final and site not in opening.shares.keys() | opening.lost
                ):
                    remedy = "If that site is lost for good, withdraw the sum."
                elif site in opening.lost:
                    remedy = "Only that site's own rounds wait. To give them up, withdraw the sum."
                elif opening.final:
                    remedy = f"From {until}, it opens with more noise."
                else:
                    remedy = f"It goes on without that site from {until}, or once the site is withdrawn."
                yield Alert(ServerAlert.SUM_WAITING, f"{name} waits for {site}. {remedy}", site)
            if not pending.missing:
                text = f"{name} is spoiled, and the server cannot tell by which member. Withdraw the sum."
                yield Alert(ServerAlert.SUM_SPOILED, text)


def _site_alerts(name: str, site: SiteStatus, silent: bool) -> Iterator[Alert]:
    if silent:
        since = (
            f"has not answered since {written(site.last_heard)}" if site.last_heard else "has never answered"
        )
        yield Alert(ServerAlert.SITE_SILENT, f"{name} {since}. Its own output says why.", name)
    if site.trouble and site.trouble != site_state.REFUSED:
        code = ServerAlert.SITE_HALTED if site.trouble == site_state.HALTED else ServerAlert.SITE_TROUBLE
        yield Alert(code, f"{name} {site.trouble}", name)
    if site.refused:
        yield Alert(ServerAlert.RELEASES_REFUSED, f"{name} {site_state.REFUSED}", name)


def _gauges(config: ServerConfig) -> Iterator[Gauge]:
    found = read_status(config)
    alerts = Counter((str(each.code), each.site or "") for each in found.alerts)
    yield "alerts", "Alerts, by code.", [({"code": c, "site": s}, count) for (c, s), count in alerts.items()]
    yield "round", "The calendar's round.", one(found.round)
    yield "chosen_model_round", "That of an earlier model which the sites get.", one(found.chosen_model)
    due = monitoring.timestamp((found.next_model or {}).get("at"))
    yield "model_due_timestamp_seconds", "When the next model is due.", one(due)
    yield "certificate_expiry_timestamp_seconds", "When the certificate ends.", one(found.certificate_expires)
    of_sites: dict[str, tuple[str, Callable[[SiteStatus], float | None]]] = {
        "admitted": ("Whether its key is listed.", lambda site: site.admitted),
        "connected": ("Whether it is known to be connected.", lambda site: bool(site.connected)),
        "last_heard_timestamp_seconds": ("Its last answer.", lambda site: site.last_heard),
        "has_model": ("Whether it has the model that is served.", lambda site: site.has_model),
        "releases": ("Its releases in the library.", lambda site: len(site.releases)),
        "newest_round": ("That of its newest release.", lambda site: max(site.releases, default=0)),
    }
    for name, (meaning, read) in of_sites.items():
        yield f"site_{name}", meaning, [({"site": key}, read(site)) for key, site in found.sites.items()]
    if summing := found.aggregation:
        sums = [({"state": "opened"}, len(summing["sums"])), ({"state": "waiting"}, len(summing["unopened"]))]
        yield "sums", "Secure sums.", sums
        for name, key, meaning in (
            ("site_shares_missing", "missing", "Sums that wait for it."),
            ("site_sums_lost", "lost", "Sums that have counted it as lost."),
        ):
            named = Counter(it for own in (*summing["sums"], *summing["unopened"]) for it in own.get(key, ()))
            yield name, meaning, [({"site": site}, named[site]) for site in found.sites]


@contextmanager
def serving_metrics(config: ServerConfig) -> Iterator[None]:
    if config.settings.metrics is None:
        yield
        return
    host, port = split_address(config.settings.metrics)
    gauges = Gauges("dpvger_server", {"study": config.study.name}, partial(_gauges, config))
    try:
        server, _ = start_http_server(port, host.strip("[]"), gauges)
    except OSError as error:
        raise InputError(
            f"{config.path}: metrics: cannot use {host}:{port} ({describe(error)}). Choose another address."
        ) from None
    with server:
        try:
            yield
        finally:
            server.shutdown()
