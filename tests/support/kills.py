"""Kills the sites and the server of a secure sum between two writes, and checks what they make of it."""

import multiprocessing
import os
import shutil
import signal
import sqlite3
from collections import Counter
from itertools import count

import torch

from dpvger import Budget, load_release
from tests.support.consortium import Ring, records
from tests.support.hospital import pass_round

NEW_PATIENTS = 30
ROUNDS = 3


def check_sums(library, logged, tolerance):
    """Each round of each site is in just one sum, whose noisy count is theirs. `logged` is exact."""
    totals, seen = Counter(), Counter()
    for path in library.glob("*.safetensors"):
        release = load_release(path)
        members = release.header.sum.members.items()
        parts = [(site, r) for site, own in members for r in logged[site] if own.first <= r <= own.last]
        exact, noisy = sum(logged[s][r] for s, r in parts), sum(g.count for g in release.generators.values())
        assert abs(noisy - exact) < tolerance, "a sum counts records twice, or lacks some"
        seen.update(parts)
        totals.update(releases=1, records=exact)
    assert seen == {(site, round): 1 for site in logged for round in logged[site]}, (
        "a share is lost or doubled"
    )
    return totals


def _ring(folder):
    budgets = {name: {"privacy": Budget(epsilon=1000, delta=1e-6)} for name in "abc"}
    return Ring(folder, "abc", every=2, last=ROUNDS, policies=budgets)


def _play(ring):
    """It goes on from wherever it stopped. Every export repeats the patients of those before."""
    for round in range(1, ROUNDS + 1):
        for site in ring.sites.values():
            if site.ledger.fact("sum") != ROUNDS and site.ledger.closed_round() <= round:
                size = round * NEW_PATIENTS
                pass_round(site, round, records(size, ids=range(size)))
        ring.turn()


def _play_until_killed(folder, writes):
    torch.set_num_threads(1)
    _ring(folder).close()
    steps, connect = count(), sqlite3.connect

    def step(statement="COMMIT"):
        writing = statement.startswith(("COMMIT", "REPLACE INTO facts", "DELETE FROM shares"))
        if writing and next(steps) == writes:
            os.kill(os.getpid(), signal.SIGKILL)

    def traced(*arguments, **options):
        (connection := connect(*arguments, **options)).set_trace_callback(
            lambda it: step(it) if connection.total_changes else None
        )
        return connection

    def counted(function):
        return lambda *arguments, **options: step() or function(*arguments, **options)

    sqlite3.connect, os.replace, os.rmdir = traced, counted(os.replace), counted(os.rmdir)
    _play(_ring(folder))


def kill_before_each_write(folder, stride=1):
    """Returns the number of kills. Each has a study of its own."""
    for kills in count():
        child = multiprocessing.get_context("fork").Process(
            target=_play_until_killed, args=(folder, kills * stride)
        )
        child.start()
        child.join()
        if child.exitcode == 0:
            return kills
        assert child.exitcode == -signal.SIGKILL
        _play(ring := _ring(folder))
        logged = {
            name: {each.round: each.records for each in site.ledger.events() if each.kind == "released"}
            for name, site in ring.sites.items()
        }
        assert all(list(each.values()) == [NEW_PATIENTS] * ROUNDS for each in logged.values()), logged
        check_sums(ring.library.folder, logged, NEW_PATIENTS / 4)
        assert (ring.warnings, ring.library.pending) == ([], {})
        ring.close()
        shutil.rmtree(folder)
