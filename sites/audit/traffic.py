"""All that leaves a whole site, plain and summing: what it follows, and what damaged files can make of it.

These checks know a site only by its folder, its replies and the operating system's random bytes, which they
supply. So they repeat exactly.
"""

import hashlib
import json
import shutil
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtr

from dpvger.base import files
from dpvger.base.files import Array
from dpvger.errors import InputError
from dpvger.federation import protocol
from dpvger.privacy.budget import step_of
from dpvger.release import parse_release
from dpvger.secagg.messages import KIND, MaskedHeader, Offer, parse_masked
from dpvger.studies.calendar import Aggregation, Moment, Timetable
from dpvger.studies.evaluation import Evaluation
from dpvger.studies.records import NO_LABEL, Records
from sites.audit.accountant import LEVEL, Finding, sigma_of
from sites.audit.cases import STUDY_LABELS, Case, made_up_model
from sites.audit.consortium import Consortium, files_of, scratch
from sites.audit.curators import Blind
from sites.audit.noise import KEY_BYTES, in_place_of_the_system
from sites.core.site import Policy, Setup

SITES = {"a site": None, "a site, summed": Aggregation(kind="secure", colluders=1, every=2)}
ROUNDS = 4
LARGEST_NOISE = 10  # Standard deviations. Anything beyond is no noise, but some other bytes of the disk.
# Statistics have many entries, so that the loss of a part of their variance shows.
_DATA = {
    "labels": STUDY_LABELS,
    "columns": {
        "dose": {"min": 0, "max": 1},
        "ward": {"values": [*map(str, range(12))]},
        "stay": {"min": 0, "max": 1},
    },
}
_OWN = {
    "patient": "number",
    "label": "fate",
    "missing": [-9],
    "drop": {"room": [4711]},
    "id_pattern": "P(.*)",
}
_CASE = Case("a whole site", {"kind": "gaussian"}, "table", data=_DATA)

Draw = tuple[str, int]
"""A request for random bytes: the step of the site's history, and its number within that step."""


class _Sent(NamedTuple):
    """A release, or a share that was masked for a roster of one. Its `noise` is in standard deviations."""

    rounds: range
    noise: dict[tuple[str, str], Array]
    masked: MaskedHeader | None


def _read(data: bytes) -> _Sent:
    if files.kind_of(data) == KIND:
        share = parse_masked(data, "a share")
        places = share.header.terms.layout.places()
        noise = {(label, it.name): share.words[at] * step_of(it) / sigma_of(it) for label, it, at in places}
        return _Sent(range(share.header.first, share.header.last + 1), noise, share.header)
    release, noise = parse_release(data, "a release"), {}
    for label, generator in release.generators.items():
        noise |= {(label, name): it.value.ravel() / it.sigma for name, it in generator.measurements.items()}
        if receipt := release.header.scores:
            noise[label, receipt.mechanism.name] = release.scores[label].ravel() / sigma_of(receipt.mechanism)
    return _Sent(range(release.header.round, release.header.round + 1), noise, None)


class _System:
    """Stands in for `os.urandom`. The `changed` draw differs, but not in the bytes of a short key."""

    def __init__(self, changed: Draw | None) -> None:
        self.changed, self.step, self.salt = changed, "set-up", 0
        self.made = Counter[str]()
        self.keys: dict[Draw, bytes] = {}

    def __call__(self, size: int) -> bytes:
        draw = self.step, self.made[self.step]
        self.made[self.step] += 1
        data = hashlib.shake_256(repr((self.salt, draw)).encode()).digest(size)
        if size >= KEY_BYTES:
            self.keys[draw] = data
        changed = draw == self.changed
        return bytes(byte ^ (255 * (changed and at >= KEY_BYTES - 1)) for at, byte in enumerate(data))


class _History:
    """One site, whose curators are blind, with two others in its cohort and a server that scores a model."""

    def __init__(self, folder: Path, setup: Setup, batches: Sequence[Records], system: _System) -> None:
        self.system, self._batches, self._consortium = system, batches, Consortium(folder, [setup], 2, Blind)
        [self.site] = self._consortium.sites
        self.stored: set[Draw] = set()
        self.site.ask(kind=protocol.MODEL, model=made_up_model(_CASE.plan.study))

    def _begin(self, step: str) -> None:
        disk = b"".join((self.site.folder / name).read_bytes() for name in files_of(self.site.folder))
        self.stored |= {
            it for it, key in self.system.keys.items() if key in disk or key.hex().encode() in disk
        }
        self.system.step = step

    def pass_round(self, round: int, meanwhile: Callable[[], object] = lambda: None) -> None:
        with closing(self.site.started()) as site:
            self._begin(f"the arrivals of round {round}")
            site.deliver(str(round), self._batches[round - 1], round)
            meanwhile()
            self._begin(f"the fit of round {round}")
            while not site.advance(Moment(round, round - 1)):
                meanwhile()
            meanwhile()
            self._begin(f"the end of round {round}")
            site.advance(Moment(round, round))

    def ask(self, **fields: Any) -> dict[str, Any]:
        """As a server that says what it has, which is how a site learns of some rollbacks."""
        have = [
            protocol.mention(_read(it).rounds[-1], hashlib.sha256(it).hexdigest()) for it in self.site.sent
        ]
        return self.site.ask(have=have, **fields)

    def collect(self, round: int, others: int = 0) -> None:
        """The first sum is for no model, so the site must replace its scores."""
        self._begin(f"the sum of round {round}")
        for offer in map(Offer.model_validate_json, self.ask().get("offers", ())):
            roster = self._consortium.roster_of({self.site.name: offer}, others)
            roster = roster.model_copy(update={"binning": None}) if round < ROUNDS - 1 else roster
            self.ask(rosters=[roster.model_dump_json()])
        self._begin(f"the time after round {round}")


@contextmanager
def _history(
    subject: str, batches: Sequence[Records], changed: Draw | None = None, case: Case = _CASE
) -> Iterator[_History]:
    policy, system = Policy(name="audit", privacy=case.plan.budget), _System(changed)
    setup = Setup(
        case.plan.study,
        policy,
        Timetable(len(batches)),
        aggregation=SITES[subject],
        evaluation=Evaluation(share=0.2, bins=32),
    )
    with scratch() as folder, in_place_of_the_system(system):
        yield _History(folder, setup, batches, system)


def _batches(size: int) -> list[Records]:
    """Some rows are odd or have no label, and the first patients come back in every round."""
    values = np.concatenate([*_CASE.unusual().values(), _CASE.ordinary(size)])[:size]
    rows = np.arange(size)
    labels = np.where(rows % 7 == 6, NO_LABEL, rows % 3)
    return [
        Records(values, labels, np.where(rows < 3, rows, rows + it * size).astype(str))
        for it in range(ROUNDS)
    ]


def _judged(check: str, faults: Callable[[str], Iterator[str]], evidence: str) -> Iterator[Finding]:
    for subject in SITES:
        with closing(fault for fault in faults(subject)) as found:
            fault = next(found, None)
        yield Finding(check, subject, not fault, fault or evidence)


def _differences(ours: Sequence[dict[str, Any]], theirs: Sequence[dict[str, Any]]) -> Iterator[str]:
    for first, second in zip_longest(ours, theirs, fillvalue=dict[str, Any]()):
        yield from (f"the field {it} of a reply" for it in first | second if first.get(it) != second.get(it))


def check_bytes() -> Iterator[Finding]:
    """With the noisy values held, nothing that leaves may follow the records, or the site's own settings."""
    return _judged("all bytes", _leaks, "every field of every reply is the same for five sets of records")


def _leaks(subject: str) -> Iterator[str]:
    usual = _batches(12)
    replies = _conversation(subject, usual, _CASE)
    if sum(len(each.get(f"{protocol.RECORD}.releases", ())) for each in replies) < 2:
        yield "next to nothing was sent, so nothing could be compared"
    others = {
        "one patient fewer": ([each.take(np.asarray(each.ids) != "0") for each in usual], _CASE),
        "no records": (_batches(0), _CASE),
        "a crowd": (_batches(1500), _CASE),
        "the site's own filters and spellings": (usual[::-1], replace(_CASE, data=_DATA | _OWN)),
    }
    for name, (batches, case) in others.items():
        for field in _differences(replies, _conversation(subject, batches, case)):
            yield f"{field} changed with {name}"


def _conversation(subject: str, batches: Sequence[Records], case: Case) -> list[dict[str, Any]]:
    """The server asks at every step, and also asks what a site must refuse or cannot read."""
    with _history(subject, batches, case=case) as history:
        site, hint = history.site, {"centre": [], "clip": 0.5, "count": 1000}
        for round in range(1, ROUNDS + 1):
            history.pass_round(round, partial(history.ask, closing=True))
            history.collect(round, others=1)
            history.ask(hints=json.dumps({STUDY_LABELS[0]: hint}), over=round, late=[])
        for fields in (
            {},
            {"version": -1},
            {"study": "{}"},
            {"study": "?"},
            {"rosters": ["?"]},
            {"hints": "?"},
        ):
            site.ask(False, protocol.RELEASES, **fields)
        for model in made_up_model(_CASE.plan.study, seed=1), b"?", b"":
            site.ask(kind=protocol.MODEL, model=model)
        site.ask(have=[protocol.mention(ROUNDS, "0" * 64)])  # It takes that for a rollback, and halts.
        return site.replies


def check_secrets() -> Iterator[Finding]:
    """Changes each draw from the operating system in turn, and measures how much of the noise follows.

    A draw counts as secret if it is never stored, and changes no offer and no share's header.
    """
    return _judged("secrets", _known_draws, "all noise, keys and nonces follow the operating system's bytes")


def _known_draws(subject: str) -> Iterator[str]:
    def sent(changed: Draw | None) -> tuple[list[_Sent], list[Any], _History]:
        with _history(subject, _batches(0)[:3], changed) as history:
            for round in 1, 2, 3:
                history.pass_round(round)
                history.collect(round)
        read = [*map(_read, history.site.sent)]
        offers = [each.get(f"{protocol.RECORD}.offers") for each in history.site.replies]
        return read, [offers, [each.masked for each in read]], history

    usual, public, history = sent(None)
    if sent(None)[2].site.replies != history.site.replies:
        yield "what leaves follows something besides the operating system's bytes"
    variances = [{key: np.zeros(len(noise)) for key, noise in each.noise.items()} for each in usual]
    wanted = {f"the fit of round {round}" for round in (1, 2, 3)}
    for header in filter(None, (each.masked for each in usual)):
        wanted |= {"the site's key", f"the nonce of round {header.last}"}
    for draw in history.system.keys:
        changed, shown, _ = sent(draw)
        for variance, before, after in zip(variances, usual, changed, strict=True):
            if shown == public and draw not in history.stored:
                for key, noise in before.noise.items():
                    variance[key] += (noise - after.noise[key]) ** 2 / 2
                moved = [(noise != after.noise[key]).mean() for key, noise in before.noise.items()]
                wanted -= {draw[0]} if np.mean(moved) > 0.5 else set()
            elif before.masked and after.masked and before.masked.cohort != after.masked.cohort:
                wanted.discard("the site's key")
            elif before.masked and after.masked and draw[0] != "set-up" and before.masked != after.masked:
                wanted.discard(f"the nonce of round {before.masked.last}")
    for each, variance in zip(usual, variances, strict=True):
        for what, part in _too_quiet(variance):
            yield f"only {part:.0%} of the variance of {what!r} in round {each.rounds[-1]} is secret"
    yield from (f"{what} follows no secret bytes of its own" for what in sorted(wanted))


def _too_quiet(squares: dict[tuple[str, str], Array]) -> Iterator[tuple[str, float]]:
    """Each label or statistic whose squared noise is less than that of standard normal draws can be."""
    groups = defaultdict[str, list[Array]](list)
    for (label, name), own in squares.items():
        for group in "everything", name, label:
            groups[group].append(own)
    for group, parts in groups.items():
        joined = np.concatenate(parts)
        if not chdtr(len(joined), joined.sum()) >= LEVEL:
            yield group, float(joined.mean())


def check_damage() -> Iterator[Finding]:
    """Spoils each file of a site, and each long value in its databases, and lets the last round go on.

    The site may stop, or lose rounds. What it does send must keep every rule.
    """
    return _judged("damage", _harms, "whatever left had its whole noise, left once and told nothing else")


def _harms(subject: str) -> Iterator[str]:
    replies: dict[str, list[dict[str, Any]]] = {}
    for size in 12, 0:
        with _history(subject, _batches(size)) as history:
            site = history.site
            old, sound = (site.folder.with_name(name) for name in ("old", "sound"))
            history.pass_round(1)
            shutil.copytree(site.folder, old)
            history.pass_round(2)
            history.collect(2)
            site.setup = replace(site.setup, used_before=True)
            for round in (3, 4) if SITES[subject] and size else (3,):
                history.pass_round(round)
                shutil.rmtree(sound, ignore_errors=True)
                shutil.copytree(site.folder, sound)
                after = partial(_after, history, sound, list(site.sent), list(site.jobs))
                if (usual := after(lambda folder: None)[-1]).rounds[-1] != ROUNDS:
                    yield "an undamaged site did not send its last round, so nothing could be checked"
                for name, damage in _damages(sound, old):
                    where = f"{name} after round {round}"
                    try:
                        sent = after(damage)
                    except InputError:
                        yield f"bytes left that are no release and no masked share ({where})"
                        continue
                    faults = [*_broken_rules(history, sent)]
                    for field in _differences(replies.setdefault(where, site.replies), site.replies):
                        faults.append(f"{field} changed with the records")
                    if _has_another_key(sent[-1], usual, site.replies):
                        cohort = getattr(sent[-1].masked, "cohort", None)
                        if cohort == getattr(after(damage, salt=1)[-1].masked, "cohort", None):
                            faults.append("a key was replaced by one that is not random")
                    yield from (f"{fault} ({where})" for fault in faults)
                after(None)


def _has_another_key(last: _Sent, usual: _Sent, replies: Sequence[dict[str, Any]]) -> bool:
    """Its cohort is another, although it is as large as before."""
    offers = (it for each in replies for it in each.get(f"{protocol.RECORD}.offers", ()))
    whole = any(Offer.model_validate_json(each).cohort_size == 3 for each in offers)
    return bool(whole and last.masked and usual.masked and last.masked.cohort != usual.masked.cohort)


def _after(
    history: _History,
    sound: Path,
    sent: list[bytes],
    jobs: list[Any],
    damage: Callable[[Path], object] | None,
    salt: int = 0,
) -> list[_Sent]:
    """Goes back to the `sound` folder. With a `damage` to it, goes on from there to the last sum."""
    site = history.site
    site.restore(sound)
    site.sent, site.jobs, site.replies = list(sent), list(jobs), []
    history.system.made, history.system.salt = Counter(), salt
    if damage:
        damage(site.folder)
        for _ in range(2):  # A fit that finds the damage is redone.
            with suppress(Exception):
                history.pass_round(ROUNDS)
                break
        history.collect(ROUNDS)
    return [*map(_read, site.sent)]


def _broken_rules(history: _History, sent: Sequence[_Sent]) -> Iterator[str]:
    rounds = Counter(round for each in sent for round in each.rounds)
    used = {job.plan.round: job.records.values for job in history.site.jobs if job.plan.round in rounds}
    canary = next(iter(_CASE.unusual().values()))  # The row of the first patient, in every round.
    if max(rounds.values()) > 1:
        yield "a round left twice"
    if sum((values == canary).all(1).sum() for values in used.values()) > 1:
        yield "a patient was used twice"
    for each in sent:
        if bool(each.masked) != bool(history.site.setup.aggregation):
            yield "a site in the sum sent a plain release"
        if not max(np.abs(noise).max() for noise in each.noise.values()) < LARGEST_NOISE:
            yield "damaged words were sent"
        for what, part in _too_quiet({key: noise**2 for key, noise in each.noise.items()}):
            yield f"{what!r} left with {part:.0%} of its variance"


def _damages(sound: Path, old: Path) -> Iterator[tuple[str, Callable[[Path], object]]]:
    def write(name: Path, data: bytes, folder: Path) -> None:
        (folder / name).write_bytes(data)

    for number, name in enumerate(files_of(sound)):
        data, title = (sound / name).read_bytes(), name.name if len(name.name) < 32 else f"file {number}"
        yield f"{title} deleted", partial(lambda name, folder: (folder / name).unlink(), name)
        yield f"{title} emptied", partial(write, name, b"")
        if (old / name).exists() and (earlier := (old / name).read_bytes()) != data:
            yield f"{title} rolled back", partial(write, name, earlier)
        if not data.startswith(b"SQLite format 3"):
            yield f"{title} spoilt", partial(write, name, _spoilt(data))
            continue
        yield f"{title} cut short", partial(write, name, data[: len(data) // 2])
        for table, column, place, value in _long_values(sound / name):
            yield f"{title} spoilt in {table}.{column}, {place}", partial(_spoil, name, table, column, value)


def _spoilt(data: bytes) -> bytes:
    middle = len(data) // 2
    return data[:middle] + b"\x01" * 16 + data[middle + 16 :]


def _long_values(path: Path) -> list[tuple[str, str, int, str | bytes]]:
    """The last two of each column that are as long as a key or a hash in hex."""
    columns = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table'"
    with closing(sqlite3.connect(path)) as database:
        return [
            (table, column, place, value)
            for table, column in database.execute(columns).fetchall()
            for query in [f'SELECT "{column}" FROM "{table}" NOT INDEXED WHERE length("{column}") >= 64']
            for place, (value,) in enumerate(database.execute(query).fetchall()[-2:])
        ]


def _spoil(name: Path, table: str, column: str, value: str | bytes, folder: Path) -> None:
    spoilt = _spoilt(value) if isinstance(value, bytes) else _spoilt(value.encode()).decode()
    with closing(sqlite3.connect(folder / name, isolation_level=None)) as database:
        database.execute("PRAGMA synchronous = OFF")
        for (trigger,) in database.execute(
            "SELECT name FROM sqlite_master WHERE type = 'trigger'"
        ).fetchall():
            database.execute(f'DROP TRIGGER "{trigger}"')
        database.execute(f'UPDATE "{table}" SET "{column}" = ? WHERE "{column}" = ?', (spoilt, value))
