"""The secure sum between real sites and an honest server, through the real Flower apps."""

import shutil

import numpy as np
import pytest

import dpvger
from dpvger import Budget, InputError, Study
from dpvger.base import files
from dpvger.errors import Failure
from dpvger.measure.gaussian import lay_out
from dpvger.secagg.keys import PARTICIPANTS_FILE
from dpvger.secagg.messages import pack_masked
from dpvger.studies.calendar import Moment
from server.core.index import Withdrawn
from server.core.results import results_of
from sites.core.ledger import SHARES_FILE
from tests.support.consortium import BUDGET, STUDY, Ring, records
from tests.support.hospital import pass_round


@pytest.fixture
def ring(tmp_path):
    return Ring(tmp_path)


def everyone(first, last, names="abcd"):
    return dict.fromkeys(names, (first, last))


def lost(site):
    return sum(event.records for event in site.ledger.events() if event.kind == "lost")


def test_a_sum_enters_the_library_as_one_release_that_trains_a_model(ring):
    ring.fold(1, 500)
    ring.turn()
    assert (ring.sums(), ring.warnings, ring.library.pending) == ([everyone(1, 1)], [], {})
    [path] = (ring.folder / "releases").glob("*.safetensors")
    release = dpvger.load_release(path)
    assert sum(each.count for each in release.generators.values()) == pytest.approx(2000, abs=50)
    assert [each.part for each in release.header.sum.members.values()] == [1 / 3] * 4
    test = records(500, 7)
    model = dpvger.train([release], classifier={"steps": 100})
    assert (model.predict(test.values).probabilities.argmax(1) == test.labels).mean() > 0.9
    ring.turn()
    assert [site.ledger.unconfirmed() for site in ring.sites.values()] == [[]] * 4
    assert results_of(ring.library, [])["aggregation"]["sums"][0]["noise"] == pytest.approx(4 / 3)


def test_rounds_fold_into_one_share_and_records_go_on_time(tmp_path):
    ring = Ring(tmp_path, every=3, last=4)
    for round in (1, 2, 3, 4):
        ring.fold(round, 100)
        assert not any(site.store.record_files() for site in ring.sites.values())
        ring.turn()
        assert len(ring.sums()) == max(round - 2, 0)
    assert ring.sums() == [everyone(1, 3), everyone(4, 4)]
    assert sum(ring.library.replay.counts.values()) == pytest.approx(1600, abs=70)


def test_a_site_that_misses_a_roster_brings_its_rounds_to_the_next(ring):
    ring.fold(1)
    ring.turn(offline="d")
    ring.turn()
    assert ring.sums() == [everyone(1, 1, "abc")]
    assert not ring.library.holds("d", 1)
    ring.fold(2)
    ring.turn()
    assert ring.sums()[1] == {**everyone(2, 2), "d": (1, 2)}
    assert ring.library.holds("d", 1)


def test_latecomers_get_a_sum_of_their_own_at_the_end_or_if_they_are_more(tmp_path):
    ring = Ring(tmp_path, last=2)
    ring.fold(1)
    ring.turn(offline="bcd")
    ring.turn()
    ring.fold(2)
    ring.turn(offline="d")
    ring.turn()
    assert [list(each) for each in ring.sums()] == [["a"], ["b", "c", "d"], ["a", "b", "c"], ["d"]]


def test_a_roster_waits_out_the_grace_unless_all_are_there(ring):
    ring.start_server(grace=3600)
    ring.fold(1)
    ring.turn(offline="d")
    assert not ring.sums()
    ring.turn()
    assert ring.sums() == [everyone(1, 1)]


def test_a_member_that_is_away_after_the_roster_holds_up_that_sum_alone(ring):
    ring.fold(1)
    ring.hear_offers()
    ring.library.name_rosters("abcd")
    ring.turn(offline="d")
    ring.fold(2)
    ring.start_server()
    ring.turn(offline="d")
    assert ring.sums() == [everyone(2, 2, "abc")]
    assert [each["missing"] for each in results_of(ring.library, [])["aggregation"]["unopened"]] == [["d"]]
    ring.reopen("d")
    ring.turn()
    assert ring.sums() == [everyone(1, 1), everyone(2, 2, "abc")]
    ring.fold(3)
    ring.turn()
    assert ring.sums()[2] == {**everyone(3, 3), "d": (2, 3)}


@pytest.mark.parametrize("back_in_time", [True, False])
def test_a_site_that_drops_out_between_its_offer_and_the_roster_loses_no_round(ring, back_in_time):
    """Its share may be on a roster, for all that it knows, and so grows only once the server says no."""
    ring.fold(1)
    ring.hear_offers()
    ring.turn(offline="d")
    for _ in range(2 * back_in_time):
        ring.turn()
    ring.fold(2)
    ring.turn()
    later = [{**everyone(2, 2), "d": (1, 2)}]
    later = later if back_in_time else [{**everyone(2, 2), "d": (1, 1)}, {"d": (2, 2)}]
    assert ring.sums() == [everyone(1, 1, "abc"), *later]


def test_a_server_that_lost_its_folder_gets_every_sum_back(ring):
    for round in (1, 2):
        ring.fold(round, 300)
        ring.turn()
    before = dict(ring.library.replay.releases), ring.library.coordinator.hints
    ring.start_server()
    assert (ring.library.replay.releases, ring.library.coordinator.hints) == before
    shutil.rmtree(ring.folder / "releases")
    ring.start_server()
    ring.turn()
    assert (ring.library.replay.releases, ring.warnings) == (before[0], [])


def test_sites_join_and_leave_and_one_stays_plain(tmp_path):
    ring = Ring(tmp_path, "abcp", policies={"p": {"aggregation": "plain"}})
    ring.approve("abc")
    ring.fold(1)
    ring.turn()
    ring.sites.pop("a").close()
    ring.sites["e"] = ring.open("e")
    ring.approve("bce")
    ring.start_server()
    ring.fold(2)
    ring.turn()
    assert ring.sums() == [everyone(1, 1, "abc"), {**everyone(2, 2, "bc"), "e": (1, 2)}]
    assert sorted(ring.library.receipts("p")) == [1, 2]
    assert not ring.sites["p"].ledger.summing


def test_later_shares_of_vectors_use_the_centre_of_earlier_sums(tmp_path):
    encoder = {"kind": "vectors", "length": 16, "bound": 2}
    ring = Ring(tmp_path, study=Study(name="sums", data={"labels": STUDY.labels}, encoder=encoder))
    for round in (1, 2, 3):
        ring.fold(round, 1000)
        ring.turn()
    paths = sorted((ring.folder / "releases").glob("*.safetensors"), key=lambda path: path.stem[-4:])
    first, second, third = (dpvger.load_release(path).generators["ill"] for path in paths)
    clips = [{each.name: each.sensitivity for each in own.mechanisms}["sum"] for own in (first, second)]
    assert "centre" not in first.arrays
    assert second.arrays["centre"] == pytest.approx(np.full(16, 0.2), abs=0.04)
    assert np.array_equal(second.arrays["centre"], third.arrays["centre"])
    assert clips[1] < 0.7 * clips[0]


def test_a_new_budget_or_label_begins_a_new_share_and_loses_no_round(tmp_path):
    ring = Ring(tmp_path, "ab", every=3)
    ring.fold(1)
    ring.policies["a"] = {"privacy": Budget(epsilon=1, delta=1e-6)}
    ring.reopen("a")
    ring.fold(2)
    longer = Study(
        name="sums", data={**STUDY.data.model_dump(), "labels": ["well", "ill", "new"]}, encoder="table"
    )
    ring.reopen("b", study=longer)
    ring.fold(3)
    ring.start_server(study=longer)
    ring.turn()
    found = {(each.epsilon, len(each.labels), *each.sum.members) for each in ring.library.totals.values()}
    assert found == {(4, 2, "a", "b"), (1, 2, "a"), (4, 3, "b")}
    assert all(ring.library.holds(site, round) for site in "ab" for round in (1, 2, 3))


def test_a_patient_enters_one_share_once(tmp_path):
    ring = Ring(tmp_path, "a", every=2)
    for round, ids in enumerate((["p", "q"], ["q", "r"], ["p", "r", "s"]), 1):
        pass_round(ring.sites["a"], round, records(len(ids), ids=ids))
        ring.turn()
    assert ring.sites["a"]._start_fit.sizes == [2, 1, 1]


def test_a_share_is_not_offered_while_a_fit_extends_it(ring):
    ring.fold(1)
    site = ring.sites["a"]
    site._start_fit.stuck = True
    site.deliver("late", records(50), 2)
    assert not site.advance(Moment(2, 1))
    ring.turn()
    site._start_fit.stuck = False
    ring.fold(2)
    ring.turn()
    assert ring.sums() == [everyone(1, 1, "bcd"), {**everyone(2, 2), "a": (1, 2)}]


def test_a_share_that_would_be_too_large_to_send_has_no_second_moments():
    def names(labels):
        data = {"labels": list(map(str, range(labels))), "image": {"height": 32, "width": 32}}
        own = lay_out(Study(name="wide", data=data, encoder="pixels"), BUDGET, None)
        assert 8 * labels * sum(each.size for each in own.statistics) < files.MAX_BYTES
        return {each.mechanism.name for each in own.statistics}

    assert names(50) - names(64) == {"moment"}


def test_a_masked_share_leaves_no_trace_on_disk_or_in_a_backup(ring):
    ring.fold(1, 100)
    site = ring.sites["a"]
    [words] = site.shares.execute("SELECT words FROM words").fetchone()
    [share] = site.shares.held().values()
    secrets = (words[:64], share.keys.share.encode())
    site.ledger.back_up(ring.folder / "backup")
    assert all(each in (site.folder / SHARES_FILE).read_bytes() for each in secrets)
    ring.turn()
    for path in (ring.folder / "backup", *site.folder.glob("*.sqlite*")):
        assert not any(each in path.read_bytes() for each in secrets)


@pytest.mark.parametrize("harm", ["gone", "damaged", "less noise"])
def test_a_lost_share_is_logged_and_the_site_goes_on(tmp_path, harm):
    ring = Ring(tmp_path, every=2)
    ring.fold(1, 70)
    if harm == "gone":
        (tmp_path / "a" / SHARES_FILE).unlink()
        ring.reopen("a")
    elif harm == "less noise":
        ring.sites["a"].shares.execute(
            """UPDATE shares SET share = replace(share, '"part":0.3', '"part":0.9')"""
        )
    else:
        ring.sites["a"].shares.execute("UPDATE words SET words = zeroblob(length(words))")
        with pytest.raises(Failure, match="damaged"):
            ring.sites["a"].advance(Moment(2, 1))
    ring.fold(2, 30)
    ring.turn()
    assert (ring.sums(), lost(ring.sites["a"])) == ([{**everyone(1, 2), "a": (2, 2)}], 70)


def test_a_damaged_cohort_costs_noise_and_no_batch(ring):
    (ring.folder / "a" / PARTICIPANTS_FILE).write_text("{")
    site = ring.sites["a"]
    site.deliver("one", records(20), 1)
    assert site.advance(Moment(1, 0))
    with pytest.raises(InputError, match=PARTICIPANTS_FILE):
        site.advance(Moment(1, 1))
    assert [share.header.part for share in site.shares.held().values()] == [0.5]


def test_a_spoiled_sum_is_reported_and_stays_out_of_the_model(ring):
    ring.fold(1)
    roster = ring.roster("abcd")
    for name in "abcd":
        share = ring.answer(name, roster)
        words = share.words + np.random.default_rng(0).integers(2**62, size=len(share.words)) * (name == "d")
        ring.library.add(name, pack_masked(share.header, words))
    for name in "abcd":
        ring.library.add(name, ring.call(name, roster, final=True).to_bytes())
    assert (ring.sums(), len(ring.warnings), "spoiled" in ring.warnings[0]) == ([], 1, True)
    assert [each["missing"] for each in results_of(ring.library, [])["aggregation"]["unopened"]] == [[]]


@pytest.mark.parametrize("damage", ["reversed", "short", "on disk"])
def test_a_damaged_answer_leaves_the_sum_noisy_and_its_receipt_true(ring, damage):
    ring.fold(1, 500)
    roster = ring.roster("abcd")
    for name in "abcd":
        share = ring.answer(name, roster)
        ring.library.add(name, pack_masked(share.header, share.words))
    for name in "abcd":
        answer = ring.call(name, roster, final=True)
        cut = (
            {"reversed": slice(None, None, -1), "short": slice(1, None)}.get(damage) if name == "a" else None
        )
        ring.library.add(name, answer._replace(words=answer.words[cut or slice(None)]).to_bytes())
        if (name, damage) == ("a", "on disk"):
            next(ring.folder.rglob("a.answer")).write_bytes(b"")
    assert ["whole noise" in each for each in ring.warnings] == [True]
    [header] = ring.library.totals.values()
    assert [each.part for each in header.sum.members.values()] == [1] * 4
    assert sum(each.count for each in header.labels.values()) == pytest.approx(2000, abs=300)


def test_a_share_too_large_to_send_is_kept(ring, monkeypatch):
    ring.fold(1)
    roster = ring.roster("abcd")
    with monkeypatch.context() as patch:
        patch.setattr("dpvger.secagg.messages.MAX_BYTES", 1000)
        assert (ring.answer("a", roster), ring.sites["a"].ledger.outgoing()) == (None, [])
    assert ring.answer("a", roster).header.last == 1


def test_the_server_takes_no_total_or_foreign_share_from_a_site(ring):
    ring.fold(1)
    ring.turn()
    [path] = (ring.folder / "releases").glob("*.safetensors")
    assert files.unpack(path.read_bytes(), "release", 3, "").format == 3
    with pytest.raises(InputError, match="only the server"):
        ring.library.add("a", path.read_bytes())
    with pytest.raises(InputError, match="only its own"):
        ring.library.add("a", ring.sites["b"].ledger.release(1))


def test_withdrawing_one_member_drops_the_whole_sum(ring):
    for round in (1, 2):
        ring.fold(round)
        ring.turn()
    Withdrawn(releases={"a": {1: ring.library.known("a")[1]}}).save(ring.folder / "releases")
    ring.library.refresh()
    ring.turn()
    assert ring.sums() == [everyone(2, 2)]


def test_a_sum_whose_total_could_not_be_saved_is_opened_in_a_later_turn(ring, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    ring.fold(1, 50)
    with monkeypatch.context() as patch:
        patch.setattr(ring.library, "_shelve", full_disk)
        with pytest.raises(OSError, match="No space"):
            ring.turn()
    ring.turn()
    assert (ring.sums(), ring.library.pending) == ([everyone(1, 1)], {})
