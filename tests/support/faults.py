"""Injects faults into a deployment of real processes, and checks its promises after each.

Each round has one fault, at a random moment just before or after one of the round's three events: exports
are dropped, intake closes, the round ends. Every export repeats the patients of the one before.
"""

import hashlib
import random
import time
from collections import Counter
from contextlib import contextmanager, suppress

import psutil

from dpvger.models.model import load_model
from dpvger.release import load_release
from sites.core.ledger import Ledger
from sites.operate.participants import introduce
from tests.support.kills import check_sums
from tests.support.rig import Rig, rows, wait

NEW_PATIENTS = 40
EVENTS = ("exports dropped", "intake closed", "round ended")


class Trial:
    def __init__(self, rig, seed):
        self.rig, self.random = rig, random.Random(seed)
        self.sites = [rig.add_site("north"), rig.add_site("harbour", retention=2, release_every=2)]
        self.summing = rig.server.config.study.aggregation
        if self.summing:
            self.sites.append(rig.add_site("valley"))
            introduce([site.config for site in self.sites])
        self.round, self.faults = 0, Counter()
        self.committed = {site: {} for site in self.sites}
        for party in (rig.server, *self.sites):
            party.start()
        rig.server.says("Serving")
        for site in self.sites:
            site.says("Connected")

    def play(self, kind):
        """One round. Deletion must happen even while the fault lasts; all else, once it is over."""
        self.round += 1
        site, event = self.random.choice(self.sites), self.random.randrange(len(EVENTS))
        steps = [
            (self._drop, self._taken_in),
            (lambda: self.rig.close_intake(self.round), self._released),
            (lambda: self.rig.open_round(self.round + 1), self._deleted),
        ]
        for number, (act, done) in enumerate(steps):
            early = number == event > 0 and self.random.random() < 0.4
            if not early:
                act()
            if number == event:
                time.sleep(self.random.uniform(0, 1.0 if number == 2 else 0.3))
                with FAULTS[kind](self, site):
                    if early:
                        act()
                    time.sleep(self.random.uniform(0.2, 1.0))
                    if number == 2 and kind not in ("site killed", "site stalled"):
                        self._until(self._deleted)
            self._until(done)
            self._check_ledgers()
        self.faults[kind] += 1

    def _until(self, done):
        for site in self.sites:
            wait(lambda site=site: done(site), f"{done.__name__} at {site.folder.name}, round {self.round}")

    def _drop(self):
        for site in self.sites:
            first = max(0, self.round - 2) * NEW_PATIENTS
            site.drop(rows(range(first, self.round * NEW_PATIENTS)))

    def _taken_in(self, site):
        return not any((site.folder / "inbox").iterdir())

    def _released(self, site):
        due = self.round - self.round % site.config.settings.batch_rounds
        return max(site.receipts(), default=0) >= due

    def _deleted(self, site):
        through = self.round - site.config.settings.retention + 1
        return all(path.name[:6].isdigit() and int(path.name[:6]) > through for path in site.files())

    def _check_ledgers(self):
        for site, known in self.committed.items():
            receipts = site.receipts()
            assert known.items() <= receipts.items(), "a committed release was lost or changed"
            assert not site.ask(lambda ledger: ledger.fact("halted")), "a site has halted"
            known |= receipts

    def finish(self):
        """Returns the totals, once the server has caught up and its model is back at the sites."""
        for site, known in self.committed.items():
            assert sum(_logged(site).values()) == site.ask(Ledger.used_count) == max(known) * NEW_PATIENTS
        totals = self._check_sums() if self.summing else self._check_releases()
        models = [site.folder / "model.safetensors" for site in self.sites]
        wait(
            lambda: all(m.exists() and len(load_model(m).releases) == totals["releases"] for m in models),
            "the last model",
        )
        return totals

    def _check_sums(self):
        sites = {site.folder.name: site for site in self.sites}
        for name, site in sites.items():
            wait(lambda site=site: not site.ask(Ledger.unconfirmed), f"{name}'s shares")
        library = self.rig.server.config.releases
        wait(lambda: not any(library.glob("pending/*/*")), "every sum to be opened")
        return check_sums(library, {name: _logged(site) for name, site in sites.items()}, NEW_PATIENTS / 4)

    def _check_releases(self):
        rig, totals = self.rig, Counter()
        for site, known in self.committed.items():
            name = site.folder.name
            wait(
                lambda name=name, known=known: rig.library(name).keys() == known.keys(), f"{name}'s releases"
            )
            paths = rig.library(name)
            assert {r: hashlib.sha256(path.read_bytes()).hexdigest() for r, path in paths.items()} == known
            logged = _logged(site)
            for round, path in paths.items():
                noisy = sum(each.count for each in load_release(path).generators.values())
                assert abs(noisy - logged[round]) < NEW_PATIENTS / 4, "a release counts records twice"
            totals.update(releases=len(known), records=sum(logged.values()))
        return totals


def _logged(site):
    return {event.round: event.records for event in site.ask(Ledger.events) if event.kind == "released"}


@contextmanager
def _site_killed(trial, site):
    """The clock is put right, as a stopped site cannot know how long it was down by a wrong one."""
    site.kill()
    trial.rig.behind = 0
    trial.rig.set_time(trial.rig.time)
    yield
    running = site.log.count("is running")
    site.start()
    site.says("is running", running + 1)


@contextmanager
def _site_stalled(trial, site):
    site.family()[0].suspend()
    yield
    site.family()[0].resume()


@contextmanager
def _fit_killed(trial, site):
    for process in wait(lambda: site.family()[1:], "the process for fits")[::-1]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    yield


@contextmanager
def _server_killed(trial, site):
    serving = trial.rig.server.log.count("Serving")
    trial.rig.server.kill()
    yield
    trial.rig.server.start()
    trial.rig.server.says("Serving", serving + 1)


@contextmanager
def _superlink_killed(trial, site):
    serving = trial.rig.server.log.count("Serving")
    trial.rig.superlink().kill()
    yield
    trial.rig.server.says("Serving", serving + 1)


@contextmanager
def _connection_cut(trial, site):
    trial.rig.relay.cut = True
    yield
    trial.rig.relay.cut = False


@contextmanager
def _clock_set_back(trial, site):
    """By up to three rounds. It stays wrong until a site is next killed."""
    trial.rig.behind += trial.random.uniform(60, 3 * 3600)
    trial.rig.set_time(trial.rig.time)
    yield


FAULTS = {
    "site killed": _site_killed,
    "fit's process killed": _fit_killed,
    "server killed": _server_killed,
    "SuperLink killed": _superlink_killed,
    "site's disk full": lambda trial, site: site.full_disk(),
    "server's disk full": lambda trial, site: trial.rig.server.full_disk(),
    "connection cut": _connection_cut,
    "clock set back": _clock_set_back,
    "site stalled": _site_stalled,
}


def run(folder, count, seed, small_disks=False, secure_sum=False):
    """Every kind of fault comes once, in a random order, before any comes again."""
    aggregation = {"kind": "secure", "colluders": 1} if secure_sum else None
    with Rig(folder, small_disks, aggregation, count if secure_sum else None) as rig:
        try:
            trial, kinds = Trial(rig, seed), []
            for _ in range(count):
                kinds = kinds or trial.random.sample(list(FAULTS), len(FAULTS))
                trial.play(kinds.pop())
            return trial.faults, trial.finish()
        except BaseException:
            print(logs := rig.logs())
            (folder / "faults.log").write_text(logs)
            raise
