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
from typing import Any

import numpy as np
from scipy.special import chdtr

from dpvger.base.files import Array
from dpvger.federation import protocol
from dpvger.secagg.messages import Offer
from dpvger.studies.calendar import Aggregation, Timetable
from dpvger.studies.evaluation import Evaluation
from dpvger.studies.records import NO_LABEL, Records
from sites.audit.accountant import LEVEL, Finding, during, judged, require
from sites.audit.cases import STUDY_LABELS, Case
from sites.audit.consortium import Consortium, Sent, Watched, files_of, scratch
from sites.audit.curators import Blind
from sites.audit.hostile import made_up_model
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
_OWN = {"patient": "nr", "label": "fate", "missing": [-9], "drop": {"room": [4711]}, "id_pattern": "P(.*)"}
_HINTS = json.dumps({STUDY_LABELS[0]: {"centre": [], "clip": 0.5, "count": 1000}})
_CASE = Case("a whole site", {"kind": "gaussian"}, "table", data=_DATA)

Draw = tuple[str, int]
"""A request for random bytes: the step of the site's history, and its number within that step."""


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
    """One site, whose curators are blind, with two other participants and a server that scores a model."""

    def __init__(self, folder: Path, setup: Setup, system: _System) -> None:
        self.system, self._consortium = system, Consortium(folder, [setup], 2, Blind)
        [self.site] = self._consortium.sites
        self.meanwhile: Callable[[str], object] = lambda step: None  # Runs before each step.
        self.site.before = self._begin
        self.site.ask(kind=protocol.MODEL, model=made_up_model(_CASE.plan.study))
        self.site.ask()

    def _begin(self, step: str) -> None:
        self.meanwhile(step)
        self.system.step = step

    def have(self) -> list[str]:
        """A server that says what it has is how a site learns of some rollbacks."""
        sent = self.site.sent.items()
        return [protocol.mention(it.rounds[-1], hashlib.sha256(data).hexdigest()) for data, it in sent]

    def collect(self, round: int, others: int = 0) -> None:
        """The first sum is for no model, so the site must replace its scores."""
        self._begin(f"the sum of round {round}")
        for offer in self.site.offers(have=self.have()):
            roster = self._consortium.roster(others, offer)
            roster = roster.model_copy(update={"binning": None}) if round < ROUNDS - 1 else roster
            self.site.ask(have=self.have(), rosters=[roster.model_dump_json()])
            self.site.called(roster)
        self._begin(f"the time after round {round}")


@contextmanager
def _history(subject: str, last: int, changed: Draw | None = None, case: Case = _CASE) -> Iterator[_History]:
    policy, scores = Policy(name="audit", privacy=case.plan.budget), Evaluation(share=0.2, bins=32)
    setup = Setup(case.plan.study, policy, Timetable(last), aggregation=SITES[subject], evaluation=scores)
    setup = replace(setup, calendar={"evaluation": scores.model_dump(mode="json")})  # Among its terms.
    with scratch() as folder, in_place_of_the_system(system := _System(changed)):
        yield _History(folder, setup, system)


def _batches(size: int) -> list[Records]:
    """Some rows are odd or have no label, and the first patients come back in every round."""
    values = np.concatenate([*_CASE.unusual().values(), _CASE.ordinary(size)])[:size]
    rows = np.arange(size)
    labels = np.where(rows % 7 == 6, NO_LABEL, rows % 3)
    ids = (np.where(rows < 3, rows, rows + round * size).astype(str) for round in range(ROUNDS))
    return [Records(values, labels, each) for each in ids]


def of_both_sites(check: str, test: Callable[[str], str]) -> Iterator[Finding]:
    return (judged(check, subject, test, subject) for subject in SITES)


def _require_same(ours: Sequence[dict[str, Any]], theirs: Sequence[dict[str, Any]], change: str) -> None:
    for first, second in zip_longest(ours, theirs, fillvalue=dict[str, Any]()):
        for field in first | second:
            same = first.get(field) == second.get(field)
            require(same, f"the field {field} of a reply changed with {change}")


def all_bytes(subject: str) -> str:
    """With the noisy values held, nothing that leaves may follow the records, or the site's own settings."""
    replies = _conversation(subject, usual := _batches(12), _CASE)
    others = {
        "one patient fewer": ([each.take(np.asarray(each.ids) != "0") for each in usual], _CASE),
        "no records": (_batches(0), _CASE),
        "a crowd": (_batches(1500), _CASE),
        "the site's own filters and spellings": (usual[::-1], replace(_CASE, data=_DATA | _OWN)),
    }
    for name, (batches, case) in others.items():
        _require_same(replies, _conversation(subject, batches, case), name)
    return "every field of every reply is the same for five sets of records"


def _conversation(subject: str, batches: Sequence[Records], case: Case) -> list[dict[str, Any]]:
    """The server asks at every step, and also asks what a site must refuse or cannot read."""
    with _history(subject, ROUNDS, case=case) as history:
        site = history.site
        history.meanwhile = lambda step: site.ask(early=True, have=history.have())
        for round, batch in enumerate(batches, 1):
            site.pass_round(round, [batch])
            history.collect(round, others=1)
            site.ask(have=history.have(), hints=_HINTS, over=round, late=[])
        require(len(site.sent) >= 2, "next to nothing was sent, so nothing could be compared")
        for odd in {}, {"version": -1}, {"study": "{}"}, {"study": "?"}, {"rosters": ["?"]}, {"hints": "?"}:
            site.ask(False, protocol.RELEASES, **odd)
        for model in made_up_model(_CASE.plan.study, seed=1), b"?", b"":
            site.ask(kind=protocol.MODEL, model=model)
        site.ask(have=[protocol.mention(ROUNDS, "0" * 64)])  # It takes that for a rollback, and halts.
        return site.replies


def secrets(subject: str) -> str:
    """Changes each draw from the operating system in turn, and measures how much of the noise follows.

    A draw counts as secret if it changes no offer and no share's header, and is never stored. A seed that is
    drawn as a share is offered may be stored until that share has left.
    """
    stored: set[Draw] = set()

    def sent(changed: Draw | None) -> tuple[list[Sent], list[Any], _History]:
        def search_disk(step: str) -> None:
            disk = b"".join((site.folder / name).read_bytes() for name in files_of(site.folder))
            found = (it for it, key in keys.items() if key in disk or key.hex().encode() in disk)
            stored.update(it for it in found if "end of" not in it[0] or "after" in step)

        with _history(subject, ROUNDS, changed) as history:
            site, keys = history.site, history.system.keys
            history.meanwhile = history.meanwhile if changed else search_disk
            for round, batch in enumerate(_batches(0), 1):
                site.pass_round(round, [batch])
                history.collect(round)
        offers = [each.get(f"{protocol.RECORD}.offers") for each in site.replies]
        return [*site.sent.values()], [offers, [each.masked for each in site.sent.values()]], history

    usual, public, history = sent(None)
    _require_same(history.site.replies, sent(None)[2].site.replies, "something besides the system's bytes")
    variances = [{key: np.zeros(len(noise)) for key, noise in each.values.items()} for each in usual]
    wanted = {f"the fit of round {round}" for round in range(1, ROUNDS + 1)}
    for header in filter(None, (each.masked for each in usual)):
        wanted |= {"the site's key", f"the nonce of round {header.last}"}
        wanted |= {f"the pad of the fit of round {round}" for round in range(header.first, header.last + 1)}
    for draw in history.system.keys:
        changed, shown, _ = sent(draw)
        for variance, before, after in zip(variances, usual, changed, strict=True):
            if shown == public and draw not in stored:
                for key, noise in before.values.items():
                    variance[key] += (noise - after.values[key]) ** 2 / 2
                moved = [(noise != after.values[key]).mean() for key, noise in before.values.items()]
                wanted -= {draw[0]} if np.mean(moved) > 0.5 else set()
            elif before.masked and after.masked and before.masked.cohort != after.masked.cohort:
                wanted.discard("the site's key")
            elif before.masked and after.masked and draw[0] != "set-up":
                if before.masked.roster != after.masked.roster:
                    wanted.discard(f"the nonce of round {before.masked.last}")
                if before.masked.seals != after.masked.seals and draw not in stored:
                    wanted.discard(f"the pad of {draw[0]}")
    for each, variance in zip(usual, variances, strict=True):
        with during(f"round {each.rounds[-1]}"):
            _require_loud(variance, "only {:.0%} of the variance of {!r} is secret")
    require(not wanted, f"{min(wanted, default='')} follows no secret bytes of its own")
    return "all noise, keys, nonces and pads follow the operating system's bytes"


def _require_loud(squares: dict[tuple[str | None, str], Array], fault: str) -> None:
    """No label's or statistic's squared noise may be less than that of standard normal draws can be."""
    groups = defaultdict[str | None, list[Array]](list)
    for (label, name), own in squares.items():
        for group in "everything", name, label:
            groups[group].append(own)
    for group, parts in groups.items():
        joined = np.concatenate(parts)
        require(chdtr(len(joined), joined.sum()) >= LEVEL, fault.format(joined.mean(), group))


def damage(subject: str) -> str:
    """Spoils each file of a site, and each long value in its databases, and lets the last round go on.

    The site may stop, or lose rounds. What it does send must keep every rule.
    """
    replies: dict[str, list[dict[str, Any]]] = {}
    for size in 12, 0:
        with _history(subject, ROUNDS) as history:
            site, batches = history.site, _batches(size)
            old, sound = (site.folder.with_name(name) for name in ("old", "sound"))
            site.pass_round(1, [batches[0]])
            shutil.copytree(site.folder, old)
            site.pass_round(2, [batches[1]])
            history.collect(2)
            site.setup = replace(site.setup, used_before=True)
            for round in (3, 4) if SITES[subject] and size else (3,):
                site.pass_round(round, [batches[round - 1]])
                shutil.rmtree(sound, ignore_errors=True)
                shutil.copytree(site.folder, sound)
                back = partial(_go_back, history, sound, dict(site.sent), list(site.jobs))
                usual = _go_on(history, batches[-1])
                require(usual.rounds[-1] == ROUNDS, "an undamaged site did not send its last round")
                for name, path, data in _damages(sound, old):
                    with during(where := f"{name} after round {round}"):
                        back({path: data})
                        last = _go_on(history, batches[-1])
                        _check_rules(site)
                        _require_same(replies.setdefault(where, site.replies), site.replies, "the records")
                        if _has_another_key(last, usual, site.replies):
                            back({path: data}, salt=1)
                            fresh = _participants(last) != _participants(_go_on(history, batches[-1]))
                            require(fresh, "a key was replaced by one that is not random")
                back({})
    return "whatever left had its whole noise, left once and told nothing else"


def _go_back(
    history: _History, sound: Path, sent: Any, jobs: Any, damaged: dict[Path, bytes | None], salt: int = 0
) -> None:
    """To the `sound` folder, but for the files that are `damaged`. One with no bytes is deleted."""
    site = history.site
    site.restore(sound)
    site.sent, site.jobs, site.replies = dict(sent), list(jobs), []
    history.system.made, history.system.salt = Counter(), salt
    for name, data in damaged.items():
        if data is None:
            (site.folder / name).unlink()
        else:
            (site.folder / name).write_bytes(data)


def _go_on(history: _History, batch: Records) -> Sent:
    """To the last sum. Returns the last that was sent."""
    for _ in range(2):  # A fit that finds the damage is redone.
        with suppress(Exception):
            history.site.pass_round(ROUNDS, [batch])
            break
    history.collect(ROUNDS)
    return [*history.site.sent.values()][-1]


def _participants(sent: Sent) -> str | None:
    return sent.masked.cohort if sent.masked else None


def _has_another_key(last: Sent, usual: Sent, replies: Sequence[dict[str, Any]]) -> bool:
    """Its participants are others, although they are as many as before."""
    offers = (it for each in replies for it in each.get(f"{protocol.RECORD}.offers", ()))
    whole = any(Offer.model_validate_json(each).cohort_size == 3 for each in offers)
    return whole and _participants(last) != _participants(usual)


def _check_rules(site: Watched) -> None:
    site.check_sent()
    rounds = {round for each in site.sent.values() for round in each.rounds}
    used = {job.plan.round: job.records.values for job in site.jobs if job.plan.round in rounds}
    # The canary is the row of the first patient, in every round.
    require(sum((it == _CASE.canary).all(1).sum() for it in used.values()) <= 1, "a patient was used twice")
    for _, noise, _ in site.sent.values():
        require(all(np.abs(it).max() < LARGEST_NOISE for it in noise.values()), "damaged words were sent")
        _require_loud({key: it**2 for key, it in noise.items()}, "{1!r} left with {0:.0%} of its variance")


def _damages(sound: Path, old: Path) -> Iterator[tuple[str, Path, bytes | None]]:
    for number, name in enumerate(files_of(sound)):
        data, title = (sound / name).read_bytes(), name.name if len(name.name) < 32 else f"file {number}"
        yield f"{title} deleted", name, None
        yield f"{title} emptied", name, b""
        if (old / name).exists() and (earlier := (old / name).read_bytes()) != data:
            yield f"{title} rolled back", name, earlier
        if not data.startswith(b"SQLite format 3"):
            yield f"{title} spoilt", name, _spoilt(data)
            continue
        yield f"{title} cut short", name, data[: len(data) // 2]
        for where, spoilt in _spoilt_values(Path(shutil.copy(sound / name, sound.with_name("spoilt")))):
            yield f"{title} spoilt in {where}", name, spoilt


def _spoilt(data: bytes) -> bytes:
    middle = len(data) // 2
    return data[:middle] + b"\x01" * 16 + data[middle + 16 :]


def _spoilt_values(copy: Path) -> Iterator[tuple[str, bytes]]:
    """The database, spoilt in each of a column's last two values that are as long as a key or hash in hex."""
    columns = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table'"
    with closing(sqlite3.connect(copy, isolation_level=None)) as database:
        run = database.execute
        run("PRAGMA synchronous = OFF")
        for (trigger,) in run("SELECT name FROM sqlite_master WHERE type = 'trigger'").fetchall():
            run(f'DROP TRIGGER "{trigger}"')
        for table, column in run(columns).fetchall():
            long = run(f'SELECT "{column}" FROM "{table}" NOT INDEXED WHERE length("{column}") >= 64')
            update = f'UPDATE "{table}" SET "{column}" = ? WHERE "{column}" = ?'
            for place, (value,) in enumerate(long.fetchall()[-2:]):
                spoilt = _spoilt(value) if isinstance(value, bytes) else _spoilt(value.encode()).decode()
                run(update, (spoilt, value))
                yield f"{table}.{column}, {place}", copy.read_bytes()
                run(update, (value, spoilt))
