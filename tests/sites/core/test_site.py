"""Contract lines 2, 4, 9 and 10, at one site."""

import sqlite3
from dataclasses import replace

import numpy as np
import pytest

from dpvger import InputError, Study
from dpvger.studies.calendar import Moment, Timetable
from tests.support import toy
from tests.support.hospital import Fits, open_site, pass_round, release_of, rounds_released


def held(site):
    return [record_file.round for record_file in site.store.record_files()]


def test_records_wait_feed_one_release_and_expire_on_time(tmp_path):
    fits = Fits()
    site = open_site(tmp_path, fits, timetable=Timetable(5), retention=3, release_every=2)
    kept = []
    for round in range(1, 6):
        pass_round(site, round, toy.records(10 ** (round % 3), seed=round))
        kept.append(held(site))
    assert rounds_released(site) == [2, 4, 5]
    assert fits.sizes == [110, 11, 100]
    assert kept == [[1], [1, 2], [2, 3], [3, 4], [4, 5]]


def test_no_byte_of_a_record_or_id_outlives_retention(tmp_path):
    records = toy.records(20, ids=[f"patient-{n}" for n in range(20)])
    site = open_site(tmp_path)

    def folder():
        return b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

    site.deliver("export", records, 1)
    (site.store.folder / ".left-by-a-crash.partial").write_bytes(records.values.tobytes())
    assert records.values[3].tobytes() in folder()
    assert b"patient-3" not in folder()
    pass_round(site, 1)
    assert records.values[3].tobytes() not in folder()


def test_every_declared_label_gets_a_generator_even_with_no_records(tmp_path):
    site = open_site(tmp_path, timetable=Timetable(3, [["0"], ["2"], None]), retention=2, release_every=2)
    for round in (1, 2, 3):
        pass_round(site, round, toy.records(30, labels=[0]) if round == 1 else None)
    assert list(release_of(site, 2).generators) == ["0", "2"]
    assert list(release_of(site, 3).generators) == toy.LABELS


def test_a_repeated_delivery_is_ignored_even_after_its_deletion(tmp_path):
    fits = Fits()
    site = open_site(tmp_path, fits)
    for round in (1, 2):
        site.deliver("export", toy.records(10), round)
        site.deliver("export", toy.records(10), round)
        pass_round(site, round)
    assert fits.sizes == [10, 0]


def test_an_id_gives_its_first_record_once_across_rounds_and_restarts(tmp_path):
    fits = Fits()
    first = toy.records(4, ids=["a", "b", "a", "c"])
    site = open_site(tmp_path, fits)
    pass_round(site, 1, first)
    site.close()
    second = toy.records(3, seed=1, ids=["c", "d", "a"])
    pass_round(open_site(tmp_path, fits), 2, second)
    np.testing.assert_array_equal(fits.jobs[0].records.values, first.values[[0, 1, 3]])
    np.testing.assert_array_equal(fits.jobs[1].records.values, second.values[[1]])


def test_each_site_hashes_ids_with_its_own_key(tmp_path):
    one, other = (open_site(tmp_path / name).ledger for name in "ab")
    assert one.hashed(["7"]) == one.hashed(["7"]) != other.hashed(["7"])


def test_a_closed_round_never_reopens(tmp_path):
    fits = Fits()
    site = open_site(tmp_path, fits)
    pass_round(site, 1, toy.records(10))
    before = site.ledger.release(1)
    site.deliver("late", toy.records(7), 1)
    pass_round(site, 1)
    pass_round(site, 2)
    assert site.ledger.release(1) == before
    assert fits.sizes == [10, 7]


def test_a_stuck_fit_cannot_hold_up_deletion_and_its_round_releases_as_empty(tmp_path):
    fits = Fits()
    site = open_site(tmp_path, fits)
    site.deliver("export", toy.records(10), 1)
    fits.stuck = True
    assert not site.advance(Moment(1, 0))
    assert not site.advance(Moment(1, 1))
    assert (held(site), fits.cancelled) == ([], 1)
    fits.stuck = False
    assert site.advance(Moment(1, 1))
    assert (fits.sizes, rounds_released(site)) == ([10, 0], [1])


def test_after_downtime_overdue_records_are_deleted_unused(tmp_path):
    fits = Fits()
    site = open_site(tmp_path, fits)
    site.deliver("export", toy.records(10), 1)
    assert site.advance(Moment(3, 3))
    assert (fits.sizes, rounds_released(site), held(site)) == ([0, 0, 0], [1, 2, 3], [])


def test_a_failed_commit_leaves_neither_release_nor_used_ids(tmp_path, monkeypatch):
    fits = Fits()
    site = open_site(tmp_path, fits)
    site.deliver("export", toy.records(3, ids=["a", "b", "c"]), 1)
    with monkeypatch.context() as patch:
        patch.setattr(site.ledger, "log", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            site.advance(Moment(1, 0))
    assert rounds_released(site) == []
    pass_round(site, 1)
    assert (fits.sizes, rounds_released(site)) == ([3, 3], [1])


@pytest.mark.parametrize(
    "statement", ["DELETE FROM batches", "DELETE FROM outbox", "UPDATE events SET records = 0"]
)
def test_the_ledger_is_append_only(tmp_path, statement):
    pass_round(open_site(tmp_path), 1, toy.records(5))
    with pytest.raises(sqlite3.IntegrityError, match="append-only"):
        sqlite3.connect(tmp_path / "ledger.sqlite").execute(statement)


def test_a_site_that_lost_its_ledger_stops_releasing_but_still_deletes(tmp_path):
    site = open_site(tmp_path, retention=2)
    pass_round(site, 1, toy.records(10))
    site.close()
    (tmp_path / "ledger.sqlite").unlink()
    site = open_site(tmp_path, retention=2)
    pass_round(site, 2)
    assert (rounds_released(site), held(site)) == ([], [])


def test_a_folder_takes_appended_labels_but_no_other_study_or_name(tmp_path):
    open_site(tmp_path).close()
    with pytest.raises(InputError, match="'north'"):
        open_site(tmp_path, name="south")
    with pytest.raises(InputError, match=r"encoder"):
        open_site(tmp_path, study=Study(name="toy", data=toy.STUDY.data, encoder="dct"))
    longer = {"labels": [*toy.LABELS, "new"], "image": toy.STUDY.data.image}
    site = open_site(tmp_path, study=Study(name="toy", data=longer, encoder="pixels"))
    pass_round(site, 1, replace(toy.records(5), labels=np.full(5, 4)))
    assert "new" in release_of(site, 1).generators
