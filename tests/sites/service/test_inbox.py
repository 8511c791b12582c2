"""What a real site takes in, and that whatever it does not take still expires."""

import os
import time
from unittest import mock

import pytest

from dpvger import InputError
from sites.core.ledger import Ledger
from sites.core.site import Site
from tests.support.rig import rows
from tests.support.ward import MARKER, holders


def test_repeated_and_overlapping_exports_and_returning_patients_spend_nothing_twice(ward):
    ward.take_in(rows(range(30)))
    ward.take_in(rows(range(30)))
    ward.pass_round(1, rows(range(20, 50)))
    ward.stop()
    ward.pass_round(2, rows(range(40, 60)) + " P3 ,99,F,readmitted\n")
    assert (ward.counts("arrived"), ward.counts("released")) == ([30, 30, 30, 21], [50, 10])


def test_a_file_that_is_open_for_writing_or_named_unfinished_is_not_taken(ward):
    inbox, text = ward.folder / "inbox", rows(range(20))
    (inbox / "a.csv.part").write_text(text)
    (inbox / ".a.csv").write_text(text)
    with (inbox / "b.csv").open("w") as file:
        file.write(text[:100])
        file.flush()
        ward.take_in(rows(range(100, 103)), "c.csv")
        assert ward.counts("arrived") == [3]
        file.write(text[100:])
    ward.until(lambda: not (inbox / "b.csv").exists())
    assert (ward.counts("arrived"), len(list(inbox.iterdir()))) == ([3, 20], 2)


def test_a_file_must_stand_still_and_one_that_changes_while_it_is_read_is_read_again(ward_with):
    ward = ward_with(settle="30 s")
    path = ward.folder / "inbox" / "a.csv"
    for size in (5, 10):
        path.write_text(rows(range(size)))
        ward.tick()
        ward.time += 20
        ward.tick()
        assert not ward.scheduler.busy
    ward.time += 20
    ward.tick()
    assert ward.scheduler.busy
    path.write_text(rows(range(15)))
    ward.tick()
    ward.time += 30
    ward.until(lambda: not path.exists())
    assert ward.counts("arrived") == [15]


def test_a_fit_waits_for_a_file_that_came_in_time_and_a_later_one_joins_the_next_round(ward):
    ward.drop(rows(range(10)))
    ward.tick()
    ward.release(1)
    ward.take_in(rows(range(10, 15)))
    ward.pass_round(2)
    assert ward.counts("released") == [10, 5]


def test_bad_rows_and_files_are_reported_without_their_values_and_expire(ward, caplog):
    caplog.set_level("INFO")
    ward.take_in(rows(range(5)) + f"{MARKER},50,F,home\np9,{MARKER},{MARKER},{MARKER}\n")
    ward.take_in(f"{MARKER},other\n{MARKER},1\n", f"{MARKER}.csv")
    ward.take_in(rows([]) + f"p1,1,F,{MARKER}\n", "labels.csv")
    ward.take_in(rows([]), "empty.csv")
    (ward.folder / "inbox" / f"{MARKER}.part").write_text(MARKER)
    reasons = sorted(path.read_text() for path in ward.folder.glob("rejected/*/why-rejected.txt"))
    assert "None of its rows can be used" in reasons[1]
    assert ward.status()["held"] == {
        "records": 6,
        "overdue": 0,
        "overdue_files": 0,
        "inbox_files": 1,
        "rejected_files": 2,
    }
    assert "1 x dropped" in ward.ask(Ledger.events)[0].note
    ward.pass_round(1)
    assert (holders(ward.folder, MARKER), ward.files(), ward.counts("released")) == ([], [], [6])
    assert "rejected" in caplog.text
    assert MARKER not in caplog.text


def test_links_and_pipes_are_rejected_and_no_source_file_is_deleted(ward, tmp_path):
    (source := tmp_path / "exports").mkdir()
    (source / "a.csv").write_text(rows(range(5)))
    inbox = ward.folder / "inbox"
    (inbox / "folder").symlink_to(source)
    (inbox / "a.csv").symlink_to(source / "a.csv")
    (inbox / ".hidden").symlink_to(source)
    os.mkfifo(inbox / "pipe.csv")
    ward.until(lambda: len(ward.counts("rejected")) == 3)
    ward.pass_round(1)
    assert (ward.files(), (source / "a.csv").exists()) == ([], True)
    ward.stop()
    inbox.rmdir()
    inbox.symlink_to(source)
    with pytest.raises(InputError, match="is a link"):
        ward.tick()


@pytest.mark.parametrize(("retention", "released"), [(1, [0, 0]), (3, [10, 0])])
def test_a_file_dropped_during_downtime_counts_from_when_it_came(ward_with, retention, released):
    ward = ward_with(retention=retention)
    ward.tick()
    ward.stop()
    ward.drop(rows(range(10)))
    ward.open_round(3)
    with mock.patch("sites.service.inbox.time.time", return_value=time.time() + 2 * 3600):
        ward.tick()
    ward.until(lambda: 2 in ward.receipts())
    assert ward.counts("released") == released
    assert not any((ward.folder / "inbox").iterdir())


def test_a_restart_does_not_prolong_the_stay_of_an_unfinished_file(ward):
    (ward.folder / "inbox" / "a.part").write_text(rows(range(10)))
    ward.tick()
    ward.stop()
    ward.open_round(2)
    assert ward.status()["held"]["overdue_files"] == 1
    ward.tick()
    assert ward.files() == []


def test_a_file_that_is_finished_after_its_round_closed_joins_the_next_but_one_that_waited_does_not(ward):
    inbox = ward.folder / "inbox"
    with (inbox / "slow.csv").open("w") as slow, (inbox / "waited.csv").open("w") as waited:
        print(rows(range(5)), file=waited, flush=True)
        ward.tick()
        ward.time = ward.config.calendar.closing(1) + 1
        ward.tick()
        assert (ward.receipts(), ward.scheduler.busy) == ({}, False)
        ward.release(1)
        slow.write(rows(range(5, 12)))
    ward.until(lambda: not any(inbox.iterdir()))
    ward.pass_round(2)
    assert (ward.counts("released"), len(ward.counts("rejected"))) == ([0, 7], 1)


def test_an_export_that_replaces_one_being_stored_is_not_lost(ward, monkeypatch):
    deliver = Site.deliver

    def interrupted(*arguments):
        monkeypatch.undo()
        deliver(*arguments)
        ward.drop(rows(range(10, 60)))

    monkeypatch.setattr(Site, "deliver", interrupted)
    ward.take_in(rows(range(10)))
    assert ward.counts("arrived") == [10, 50]


def test_a_row_of_a_label_that_its_round_does_not_declare_stays_unused(ward):
    with (ward.folder / "study.yaml").open("a") as file:
        file.write("rounds: [{labels: [home]}, {labels: [readmitted]}]\n")
    for round in (1, 2):
        ward.pass_round(round, rows(range(21)))
    assert (ward.counts("released"), ward.counts("left out")) == ([11, 10], [10, 11])
    ward.take_in(rows([99]))
    assert "the study's last" in next(ward.folder.glob("rejected/*/why-rejected.txt")).read_text()
