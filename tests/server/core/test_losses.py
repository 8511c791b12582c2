"""A member that is lost costs only its own records, and a plain site's rounds leave in folded releases."""

import errno
import shutil
from contextlib import suppress
from itertools import count
from types import SimpleNamespace

import pytest

from dpvger import load_release, train
from dpvger.learning.predictions import own_prevalence
from dpvger.privacy.accounting import composed_mu, gaussian_mu
from dpvger.secagg.keys import save_approved
from dpvger.secagg.share import new_key
from dpvger.studies.calendar import Aggregation, Moment
from server.core.index import Withdrawn
from sites.operate.maintenance import plain_receipts
from tests.support.consortium import BUDGET, VECTORS, Ring, records
from tests.support.hospital import pass_round

NAMES, RECORDS, PATIENCE = "abcdef", 400, 1000


@pytest.fixture
def clock(monkeypatch):
    now = [1e9]
    monkeypatch.setattr("server.core.library.time.time", lambda: now[0])
    return now


@pytest.fixture
def ring(tmp_path, clock):
    """Its roster is named, and no site has heard of it."""
    ring = Ring(tmp_path, NAMES, last=2)
    ring.start_server(lost_after=PATIENCE)
    ring.turn()
    ring.fold(1, RECORDS)
    ring.hear_offers()
    ring.library.name_rosters(NAMES)
    return ring


def wait_out(ring, clock, offline):
    ring.turn(offline)
    for _ in range(2):
        clock[0] += PATIENCE / 2
        ring.turn(offline)


def doses(ring):
    return [sum(it.part for it in each.sum.members.values()) for each in ring.library.totals.values()]


def sites_counted(ring):
    assert ring.warnings == []
    return round(sum(ring.library.replay.counts.values()) / RECORDS)


def step(ring, offline=""):
    ring.grid.offline = {ring.nodes[name] for name in offline}
    ring.exchange.advance_sums()
    ring.exchange.settle(0)


@pytest.mark.parametrize("failing", range(1, 7))
def test_a_full_disk_counts_no_share_twice(ring, failing):
    step(ring)
    save_approved(ring.folder / "a", {})  # Its share is then opened by itself.
    write, calls = ring.library.shelf.write, count(1)

    def full(name, data):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, "full")
        write(name, data)

    ring.library.shelf.write = full
    for _ in range(4):
        with suppress(OSError):
            ring.turn()
    assert (sites_counted(ring), next(calls) > failing) == (6, True)


def test_a_sum_with_every_member_has_the_least_noise_and_leaves_no_key(ring):
    for _ in range(2):
        ring.turn()
    assert (doses(ring), sites_counted(ring), ring.library.pending) == ([6 / 4], 6, {})
    assert not any(site.shares.execute("SELECT * FROM remainders").fetchall() for site in ring.sites.values())


@pytest.mark.parametrize(("lost", "noise"), [("f", 5 / 4), ("ef", 4), ("bcdef", None)])
def test_members_that_never_send_their_shares_cost_only_their_own(ring, clock, lost, noise):
    ring.turn(lost)
    assert [each.missing for each in ring.library.pending.values()] == [list(lost)]
    wait_out(ring, clock, lost)
    assert (doses(ring), sites_counted(ring)) == ([noise] if noise else [], 6 - len(lost))
    assert ring.library.pending == {}


def test_a_member_that_was_only_away_brings_its_share_to_the_next_sum(ring, clock):
    wait_out(ring, clock, "f")
    for _ in range(2):
        ring.turn()
    ring.fold(2, RECORDS)
    ring.turn()
    assert (ring.sums()[1]["f"], sites_counted(ring)) == ((1, 2), 12)


@pytest.mark.parametrize("lost", ["f", "ef"])
def test_a_share_that_comes_after_its_sum_is_opened_becomes_a_plain_release(ring, clock, lost):
    [pending] = ring.library.pending.values()
    for name in lost:
        ring.answer(name, pending.roster)  # The reply is lost on the way.
    wait_out(ring, clock, lost)
    ring.start_server(lost_after=PATIENCE)
    for _ in range(2):
        ring.turn()
    assert (sites_counted(ring), ring.library.pending) == (6, {})
    assert [ring.library.receipts(name)[1].share.part for name in lost] == [1] * len(lost)
    assert [site.ledger.unconfirmed() for site in ring.sites.values()] == [[]] * 6


def test_a_member_that_is_lost_once_its_share_is_in_loses_nothing(ring, clock):
    step(ring)
    wait_out(ring, clock, "f")
    assert (doses(ring), sites_counted(ring), ring.library.pending) == ([5 / 4], 6, {})


def test_a_member_that_is_lost_during_the_second_pass_leaves_a_noisy_sum(ring, clock):
    step(ring)
    step(ring)
    ring.turn("f")
    assert not doses(ring)
    wait_out(ring, clock, "f")
    assert (doses(ring), sites_counted(ring), ring.library.pending) == ([6], 6, {})
    ring.turn()
    assert not ring.sites["f"].shares.execute("SELECT * FROM remainders").fetchall()


def test_two_members_that_are_lost_once_their_shares_are_in_lose_nothing(ring, clock):
    step(ring)
    wait_out(ring, clock, "ef")
    assert (sorted(doses(ring)), sites_counted(ring), ring.library.pending) == ([2, 4], 6, {})


@pytest.mark.parametrize("restarted", [True, False])
def test_a_server_that_was_down_or_cut_off_calls_none_lost_until_they_could_answer(ring, clock, restarted):
    wait_out(ring, clock, NAMES)
    if restarted:
        ring.start_server(lost_after=PATIENCE)
    ring.turn("bcdef")
    ring.turn()
    assert doses(ring) == [6 / 4]


def test_a_server_that_lost_its_folder_opens_a_sum_with_a_loss_again(ring, clock):
    wait_out(ring, clock, "f")
    before = dict(ring.library.replay.releases)
    shutil.rmtree(ring.folder / "releases")
    ring.start_server(lost_after=PATIENCE)
    wait_out(ring, clock, "f")
    assert ring.library.replay.releases == before != {}


def test_a_member_that_is_withdrawn_is_not_waited_for(ring):
    Withdrawn(sites=("f",)).save(ring.folder / "releases")
    ring.library.refresh()
    ring.turn("f")
    assert (doses(ring), sites_counted(ring)) == ([5 / 4], 5)


def test_a_server_that_lacks_its_sealing_key_takes_the_shares_once_it_is_back(ring):
    lost, ring.seal_keys = ring.seal_keys, [new_key()]
    ring.start_server(lost_after=PATIENCE)
    ring.turn()
    assert (len(ring.warnings), "seal-old.key" in ring.warnings[0], doses(ring)) == (6, True, [])
    ring.warnings.clear()
    ring.seal_keys += lost
    ring.start_server(lost_after=PATIENCE)
    ring.turn()
    assert sites_counted(ring) == 6


@pytest.mark.parametrize(("steps", "noise"), [(1, 5 / 4), (2, 6)])
def test_a_member_that_stops_trusting_holds_up_no_sum(ring, steps, noise):
    for _ in range(steps):
        step(ring)
    save_approved(ring.folder / "a", {})
    ring.turn()
    assert (doses(ring), sites_counted(ring), ring.library.pending) == ([noise], 6, {})


def test_shares_from_before_a_sum_was_switched_on_leave_as_plain_releases(tmp_path):
    ring = Ring(tmp_path, "abc", colluders=None, study=VECTORS)
    for round in 1, 2, 3:
        ring.fold(round, RECORDS)
    ring.aggregation = Aggregation(kind="secure", colluders=1)
    for name in "abc":
        ring.reopen(name)
    ring.start_server()
    ring.fold(4, RECORDS)
    ring.turn()
    assert (sites_counted(ring), ring.library.receipts("a")[4].share.part) == (12, 1)


def periods(ring, site):
    return [(own.first, own.last) for _, (own, _) in sorted(ring.library.contributions[site].items())]


def test_plain_sites_fold_on_the_growing_schedule_unless_their_files_say_otherwise(tmp_path):
    policies = {"e": {"release_every": 1}, "p": {"aggregation": "plain"}}
    ring = Ring(tmp_path, "aep", colluders=None, last=10, policies=policies, study=VECTORS)
    for round in range(1, 11):
        ring.fold(round, RECORDS)
        assert not ring.sites["a"].store.record_files()
        ring.turn()
    assert periods(ring, "a") == [(1, 1), (2, 2), (3, 4), (5, 8), (9, 10)]
    assert periods(ring, "e") == periods(ring, "p") == [(round, round) for round in range(1, 11)]
    assert [site.ledger.summing for site in ring.sites.values()] == [True, False, False]
    release = load_release(tmp_path / "releases/a-0008.safetensors")
    assert sum(each.count for each in release.generators.values()) == pytest.approx(4 * RECORDS, abs=50)
    for each in release.generators.values():
        assert composed_mu(each.mechanisms) / gaussian_mu(BUDGET.epsilon, BUDGET.delta) == pytest.approx(
            1, 1e-4
        )
    before = dict(ring.library.replay.releases)
    shutil.rmtree(tmp_path / "releases")
    ring.start_server()
    for _ in range(2):
        ring.turn()
    assert (ring.library.replay.releases, ring.warnings) == (before, [])
    assert ring.sites["a"].ledger.unconfirmed() == []


def test_a_site_follows_its_own_prevalence_in_releases_that_only_the_server_can_open(tmp_path):
    """All of its ill patients are in rounds 3 and 4, which leave as one share."""
    ring = Ring(tmp_path, "a", colluders=None, study=VECTORS)
    for round in 1, 2, 3, 4:
        batch = records(2000, round)
        pass_round(ring.sites["a"], round, batch.take(batch.labels == (round > 2)))
        ring.turn()
    model = train([load_release(path) for path in (tmp_path / "releases").glob("*.safetensors")])
    ring.exchange.offer_model(model.to_bytes())
    ring.exchange.settle(0)
    headers = plain_receipts(SimpleNamespace(folder=tmp_path / "a"))
    assert [each.round for each in headers] == [1, 2, 4]
    assert own_prevalence(model, headers, "a")["ill"] == pytest.approx(0.5, abs=0.05)


def test_a_site_that_began_by_releasing_every_round_keeps_to_that(tmp_path):
    ring = Ring(tmp_path, "a", colluders=None)
    ring.sites["a"].ledger.set_fact("growing", None)
    ring.reopen("a")
    for round in 1, 2, 3:
        ring.fold(round)
    ring.turn()
    assert periods(ring, "a") == [(1, 1), (2, 2), (3, 3)]


@pytest.mark.parametrize("colluders", [None, 1])
@pytest.mark.parametrize("how", ["leaves", "turns plain"])
def test_a_site_that_leaves_or_refuses_shares_sends_what_it_holds(tmp_path, colluders, how):
    ring = Ring(tmp_path, "abc", colluders=colluders, every=None, study=VECTORS)
    for round in range(1, 7):
        ring.fold(round, RECORDS)
        ring.turn()
    if how == "leaves":
        ring.sites["a"].leave()
    else:
        ring.policies["a"] = {"aggregation": "plain"}
        ring.reopen("a")
        ring.sites["a"].advance(Moment(6, 6))
    ring.turn()
    assert (periods(ring, "a")[-1], sites_counted(ring)) == ((5, 6), 14)
    assert (ring.library.receipts("a")[6].share.part, ring.sites["a"].shares.held()) == (1, {})
