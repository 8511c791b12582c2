"""Injects faults into studies with a secure sum on the default schedule, all in this process.

Sites, apps and files are the product's own; the line and the clock are not. Any write or message may meet a
fault. Each round's patients at each site have a category of their own, so the released histograms say how
often they were counted, whatever any ledger or receipt claims.
"""

import errno
import random
import shutil
import sqlite3
from collections import Counter
from contextlib import closing, contextmanager
from itertools import product
from types import SimpleNamespace
from unittest import mock

import numpy as np
from flwr.app import Error, Message

from dpvger import Budget, Study, load_release
from dpvger.base.devices import CPU
from dpvger.encoders.grid import grids_of
from dpvger.federation import protocol
from dpvger.learning.settings import ClassifierSettings
from dpvger.secagg.keys import own_key, save_approved, sealing_keys
from dpvger.secagg.masks import public_of
from dpvger.secagg.messages import Call
from dpvger.studies.calendar import Aggregation, Moment, Timetable
from dpvger.studies.records import Records
from server.core import library
from server.core.app import server_app
from server.core.index import Index, Shelf
from server.core.trainer import Trainer
from server.simulate.consortium import LocalGrid
from sites.core.site import Policy, Setup, Site
from sites.core.store import Disk
from tests.support.hospital import Fits

SERVER, PATIENTS = "server", 20  # So many are new in each export, which also repeats those of the last.
BUDGET = Budget(epsilon=1000, delta=1e-6)
TURNS = 4  # Of the server, in a round. Time is counted in them.
CALM_TURNS, MOST_MESSAGES = 6 * TURNS, 2000  # A study that needs more, or a turn that does, hangs.
MOST_LOST = 2  # One more than a sum of six or more tolerates.
# The chance of each fault at a write, at a message of each step, and between two turns of the server.
AT_A_WRITE = {"killed": 0.004, "disk full": 0.002}
AT_A_MESSAGE = {"reply lost": 2, "stalled": 2, "lost for good": 1, "folder restored": 2}
STEPS = {
    "before a roster": 0.001,
    "at its roster": 0.008,
    "between passes": 0.008,
    "in the second pass": 0.01,
}
SERVER_RESTORED = 0.02


class Killed(BaseException):
    """No handler of the product's may catch it."""


class _Connection(sqlite3.Connection):
    def execute(self, query, values=()):
        if not self.in_transaction:
            self._before = self.total_changes
            if query.startswith(("INSERT", "REPLACE", "UPDATE", "DELETE", "VACUUM")):
                self.writing(sqlite3.OperationalError("database or disk is full"))
        return super().execute(query, values)

    def __exit__(self, kind, *more):
        if kind is None and self.total_changes > self._before:
            try:
                self.writing(sqlite3.OperationalError("database or disk is full"))
            except BaseException:
                self.rollback()
                raise
        return super().__exit__(kind, *more)


class _Disk(Disk):
    synchronous = "OFF"

    def __init__(self, writing):
        self._writing = writing

    def connect(self, path):
        connection = sqlite3.connect(path, isolation_level=None, factory=_Connection)
        connection.writing = lambda error: self._writing(path.parent.name, error)
        return connection

    def write(self, path, data, mode=0o666):
        self._writing(path.parent.parent.name if path.parent.name == "records" else path.parent.name)
        super().write(path, data, mode)


class _Shelf(Shelf):
    def __init__(self, folder, writing):
        super().__init__(folder)
        self._writing = writing

    def write(self, name, data):
        self._writing(SERVER)
        super().write(name, data)

    def remove(self, name):
        self._writing(SERVER, None)
        super().remove(name)


class _Line(LocalGrid):
    """A message that gets no answer is reported as lost, as a real server's link does."""

    def __init__(self, trial):
        super().__init__({node: trial.folder / name for node, name in trial.nodes.items()}, trial.disk)
        self._trial, app = trial, self._app

        def carry(message, context):
            reply = trial.carry(message, lambda: app(message, context))
            return reply or Message(Error(0, "lost"), reply_to=message)

        self._app = carry

    def get_node_ids(self):
        return [node for node, name in self._trial.nodes.items() if self._trial.is_reached(name)]


class Trial:
    """One study, with at most `quota` faults. `risk` multiplies their chances. It is the server's Host."""

    patience, lost_after = 0, TURNS

    def __init__(self, folder, seed, quota, names="abcdefg", rounds=10, risk=1, training=True):
        self.folder, self.random, self._quota, self._risk = folder, random.Random(seed), quota, risk
        self.nodes, self.rounds, self._training = dict(enumerate(names, 2)), rounds, training
        self.batches = list(product(names, range(1, rounds + 1)))
        column = {"batch": {"values": [f"{name}{round}" for name, round in self.batches]}}
        data = {"labels": ["well", "ill"], "patient": "patient", "columns": column}
        self.study = Study(name="mishaps", data=data, encoder="table")
        self.aggregation = Aggregation(kind="secure", colluders=1)
        self.faults, self.log, self.disk = Counter(), [], _Disk(self._writing)
        self.time = self.round = self._messages = 0
        self._dying, self._full, self._stalled, self._copies = set(), {}, {}, {}
        self.lost, self.restored, self.excused, self._resumed = set(), set(), set(), {}
        self.sites, self.doomed, self._busy = {}, {}, True
        for name in names:
            self._open(name)
        keys = {name: public_of(own_key(folder / name, self.study.name, name)) for name in names}
        for name in names:
            save_approved(folder / name, {other: key for other, key in keys.items() if other != name})
        (folder / SERVER).mkdir()
        self._seal_keys, self._busy = sealing_keys(folder / SERVER), False

    def _open(self, name):
        policy = Policy(name=name, privacy=BUDGET)
        setup = Setup(self.study, policy, Timetable(self.rounds), aggregation=self.aggregation)
        self.sites[name] = Site(self.folder / name, setup, Fits(), self.disk)

    def _shut(self, name):
        if site := self.sites.pop(name, None):
            site.close()
        self._dying.discard(name)

    def warn(self, message):
        self.log.append(f"round {self.round}, time {self.time}: {message}")

    def _strikes(self, chance, kind, who):
        calm = self._busy or self.faults.total() >= self._quota or self.round > self.rounds + 1
        if struck := not calm and self.random.random() < chance * self._risk:
            self.faults[kind] += 1
            self.warn(f"{who}: {kind}")
        return struck

    def _writing(self, who, error=OSError(errno.ENOSPC, "No space left on device")):  # noqa: B008
        """A killed process writes nothing more while it unwinds. `error` is what a full disk raises."""
        party, weight = ("server", 3) if who == SERVER else ("site", 1)
        if who in self._dying or self._strikes(weight * AT_A_WRITE["killed"], f"{party} killed", who):
            self._dying.add(who)
            raise Killed(who)
        has_room = error and self._full.get(who, 0) <= self.time
        if has_room and self._strikes(weight * AT_A_WRITE["disk full"], f"{party}'s disk full", who):
            self._full[who] = self.time + self.random.randint(1, 2 * TURNS)
        if error and self._full.get(who, 0) > self.time:
            raise error.with_traceback(None)

    def is_reached(self, name):
        return name not in self.lost and self._stalled.get(name, 0) <= self.time

    def carry(self, message, answer):
        name, fields = self.nodes[message.metadata.dst_node_id], message.content[protocol.RECORD]
        self._messages += 1
        assert self._messages < MOST_MESSAGES, "it hangs: a turn of the server does not end"
        calls = [Call.model_validate_json(each) for each in fields.get("calls", ())]
        step = 2 + any(each.final for each in calls) if calls else bool(fields.get("rosters"))
        step, chance = list(STEPS.items())[step]
        if not self.is_reached(name):
            return None
        if self.random.random() < 0.02 + 20 * chance:
            self._copy(name)
        possible = {"lost for good": len(self.lost) < MOST_LOST, "folder restored": name in self._copies}
        kinds = (kind for kind in AT_A_MESSAGE if possible.get(kind, True))
        kind = next(
            (it for it in kinds if self._strikes(chance * AT_A_MESSAGE[it], f"{it} {step}", name)), None
        )
        if kind == "stalled":
            self._stalled[name] = self.time + self.random.randint(1, 3 * TURNS)
        elif kind == "lost for good":
            self.lost.add(name)
            self._shut(name)
        elif kind == "folder restored":
            self._restore_site(name)
        else:
            try:
                reply = answer()
                return None if kind else reply
            except Killed:
                self._shut(name)
        return None

    def _copy(self, who):
        shutil.rmtree(copy := self.folder / "copies" / who, ignore_errors=True)
        shutil.copytree(self.folder / who, copy)
        self._copies[who] = self.round
        self.warn(f"({who} is copied)")

    def _restore(self, who):
        shutil.rmtree(self.folder / who)
        shutil.move(self.folder / "copies" / who, self.folder / who)
        return self._copies.pop(who)

    def _restore_site(self, name):
        """The copy lacks the records that came after it."""
        self._shut(name)
        self.excused |= {(name, round) for round in range(self._restore(name), self.round)}
        self.restored.add(name)

    def _at_site(self, name, work):
        """As a site's service does: it starts again after a kill, and tries again after a failure.

        Room is made on a full disk before records expire.
        """
        while True:
            try:
                if name not in self.sites:
                    self._open(name)
                return work(self.sites[name])
            except (Killed, OSError, sqlite3.OperationalError) as error:
                self._make_room(name, error)
                self._shut(name)

    def _make_room(self, who, error):
        if not (isinstance(error, Killed) or self._full.pop(who, 0) > self.time):
            raise error

    def _export(self, name, round):
        """After a resumption, a returning patient would pay again. So none returns."""
        rounds = [each for each in (round - 1, round) if each > self._resumed.get(name, 0)]
        cells = np.repeat([self.batches.index((name, each)) for each in rounds], PATIENTS)
        ids = [f"{cell}-{number % PATIENTS}" for number, cell in enumerate(cells)]
        return Records(cells[:, None].astype(np.float32), np.arange(len(ids)) % 2, np.array(ids))

    def _pass_round(self, name, round):
        def work(site):
            assert site.advance(Moment(round - 1, round - 1))
            if reason := site.ledger.fact("halted"):
                assert name in self.restored, f"{name} has halted: {reason}"
                self.excused |= {(name, it) for it in range(1, round) if not self.library.holds(name, it)}
                site.ledger.resume(round - 1)
                self._resumed[name] = round - 1
                self.warn(f"({name} is resumed)")
            if site.ledger.closed_round() < round <= self.rounds:
                site.deliver(f"round {round}", self._export(name, round), round)
                assert site.advance(Moment(round, round - 1))
            assert site.advance(Moment(round, round))
            assert not site.store.record_files(), "records are overdue"

        self._at_site(name, work)

    def turns(self):
        """The sites close a round after every few turns. It goes on from where a kill has left it."""
        while self.time < self.rounds * TURNS or not self._is_settled():
            assert self.time < (self.rounds + 4) * TURNS + CALM_TURNS, f"it hangs: {self._unsettled}"
            self.time, self._messages = self.time + 1, 0
            if self.time % TURNS == 1:
                self.round = self.time // TURNS + 1
                for name in sorted(set(self.nodes.values()) - self.lost):
                    self._pass_round(name, self.round)
                self.round += 1
            if self.random.random() < 0.2:
                self._copy(SERVER)
            recent = self._copies.get(SERVER, -9) >= self.round - 1
            if recent and self._strikes(SERVER_RESTORED, "server's folder restored", SERVER):
                self._restore(SERVER)
                raise Killed(SERVER)
            yield self.round

    def _is_settled(self):
        """Only the share of a member that can never answer may be left waiting, and a doomed sum."""
        pending, gone = Index(self.library.folder).pending, self.lost | self.restored
        for name, each in pending.items():
            opening = each.opening
            lacking = opening.survivors - opening.shares.keys()
            if self.faults["server's folder restored"] and opening.final and lacking and lacking <= gone:
                # The server has lost a share that nobody has, and the others have destroyed their keys.
                held = opening.shares.items()
                self.doomed[name] = {(it, r) for it, own in held for r in range(own.first, own.last + 1)}

        def waiting(site):
            kept = [it.last for it in site.shares.remainders().values() if it.roster.name not in self.doomed]
            return site.ledger.unconfirmed() or kept or site.ledger.fact("halted")

        living = sorted(set(self.nodes.values()) - self.lost)
        self._unsettled = {name: found for name in living if (found := self._at_site(name, waiting))}
        for name, each in pending.items():
            if name not in self.doomed and (each.opening.survivors or not {*each.missing} <= gone):
                self._unsettled[name] = each.missing
        return not self._unsettled and all(map(self.is_reached, living)) and self._calm_turns > 2

    def site_of(self, node):
        return self.nodes[node]

    def reference(self):
        return ""

    def after_turn(self, round):
        self._calm_turns += 1

    def _serve(self):
        home, self._calm_turns = self.folder / SERVER, 0
        summing = (self.aggregation, self.rounds, TURNS / 4, None, self.lost_after, self._seal_keys)
        shelf = _Shelf(home / "releases", self._writing)
        self.library = library.Library(shelf, self.study, self.warn, *summing)
        self.trainer = Trainer(home, ClassifierSettings(), 0, CPU, self.warn)
        if not self._training:
            self.trainer.update = lambda library: None
        while True:
            try:
                grid = _Line(self)
                return server_app(self)(grid, grid.context())
            except OSError as error:  # A real server outlasts a failed turn.
                if error.errno != errno.ENOSPC:
                    raise

    def play(self):
        clock = SimpleNamespace(time=lambda: float(self.time), monotonic=lambda: float(self.time))
        with mock.patch.object(library, "time", clock):
            while True:
                try:
                    return self._serve()
                except (Killed, OSError) as error:
                    self._make_room(SERVER, error)
                    self._dying.discard(SERVER)

    def tally(self):
        """How often each batch's patients are in the library, from its noisy histograms alone."""
        [grid], counted = grids_of(self.study.data), Counter()
        design = np.c_[grid.entries_of(np.eye(grid.size + 1)), np.ones(grid.size + 1)].T
        for path in self.library.folder.glob("*.safetensors"):
            seen = sum(
                np.r_[it.arrays["histogram"], it.count] for it in load_release(path).generators.values()
            )
            counts = np.linalg.lstsq(design, seen)[0][:-1] / PATIENTS
            assert np.abs(counts - counts.round()).max() < 0.4, f"{path.name} holds no whole patients"
            counted.update(dict(zip(self.batches, counts.round().astype(int).tolist(), strict=True)))
        return counted

    def check(self):
        """Returns the patients who were counted once, and the others by the cause of their loss."""
        counted = self.tally()
        assert not (twice := [it for it in self.batches if counted[it] not in (0, 1)]), f"twice: {twice}"
        missing = {each for each in self.batches if not counted[each]}
        doomed = missing & set().union(*self.doomed.values())
        missing -= doomed
        wronged = sorted(each for each in missing - self.excused if each[0] not in self.lost)
        assert not wronged, f"a living member has lost records: {wronged}"
        assert not (spoiled := [line for line in self.log if "spoiled" in line]), spoiled
        gone = sum(name in self.lost for name, _ in missing)
        found = {"once": counted.total(), "lost for good": gone, "restored": len(missing) - gone}
        found["server restored and a member gone"] = len(doomed)
        return Counter({key: PATIENTS * batches for key, batches in found.items()})

    def close(self):
        for name in list(self.sites):
            self._shut(name)


@contextmanager
def trial(folder, seed, quota, **choices):
    """Leaves its `faults.log` beside the parties' folders."""
    with closing(Trial(folder, seed, quota, **choices)) as found:
        try:
            yield found
        except AssertionError as error:
            found.warn(f"FAILED: {error}")
            raise
        finally:
            (folder / "faults.log").write_text("\n".join([*found.log, ""]))
