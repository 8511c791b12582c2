"""A real site's promises under a bad disk, ledger or clock, and its officer's commands."""

import json
import resource
import shutil
import signal
import sqlite3
from contextlib import closing, contextmanager

import psutil
import pytest

from dpvger import InputError
from dpvger.base.disk import exclusive
from dpvger.federation import protocol
from dpvger.federation.study_file import StudyFile
from sites.core.ledger import Ledger
from sites.operate import maintenance
from sites.service.config import RECORDS_LOCK
from tests.support.commands import alive, run_here, wait_until
from tests.support.rig import rows
from tests.support.ward import holders


@contextmanager
def no_space():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def damaged(ward):
    ward.stop()
    (ward.folder / "ledger.sqlite").write_bytes(b"not a ledger" * 500)
    yield


@contextmanager
def halted(ward):
    ward.ask(lambda ledger: ledger.halt("a test"))
    yield


TROUBLES = {
    "full disk": lambda ward: no_space(),
    "damaged ledger": damaged,
    "halted ledger": halted,
    "stuck operator": lambda ward: exclusive(ward.folder / RECORDS_LOCK, ""),
}


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("trouble", TROUBLES)
def test_deletion_goes_on_whatever_else_fails(ward, trouble):
    ward.take_in(rows(range(10)))
    ward.take_in("no,such\ncolumns,here\n")
    ward.drop(rows(range(10, 20)), "late.part")
    with TROUBLES[trouble](ward):
        ward.tick()
        ward.close_intake(1)
        ward.tick()
        before = len(ward.files())
        ward.open_round(2)
        ward.tick()
    assert (before, ward.files()) == (3, [])


def test_a_file_outlasts_a_full_disk_and_a_failed_commit_is_redone(ward, caplog):
    ward.tick()
    ward.drop(rows(range(10)))
    with no_space():
        ward.until(lambda: "Taking in a file failed" in caplog.text)
    ward.until(lambda: ward.counts("arrived"))
    ward.close_intake(1)
    with no_space():
        ward.until(lambda: "Keeping the ledger or fitting failed" in caplog.text)
    ward.release(1)
    assert ward.counts("released") == [10]


def test_a_stuck_fit_is_killed_when_its_records_expire(ward_with, worker):
    ward = ward_with(generator={"kind": "dp-gan", "steps": 1_000_000})
    ward.take_in(rows(range(10)))
    helper = psutil.Process(worker._process.pid)
    wait_until(lambda: not helper.children())
    ward.close_intake(1)
    ward.tick()
    [fit] = wait_until(helper.children)
    fit.send_signal(signal.SIGSTOP)
    ward.open_round(2)
    ward.tick()
    assert ward.files() == []
    wait_until(lambda: not alive([fit]))


def test_a_clock_set_back_delays_no_deletion_and_reopens_no_round(ward):
    ward.pass_round(1, rows(range(10)))
    ward.take_in(rows(range(10, 15)))
    first = ward.receipts()
    ward.behind = 5 * 3600
    ward.tick()
    ward.stop()
    ward.tick()
    ward.pass_round(2)
    assert (ward.files(), ward.counts("released")) == ([], [10, 5])
    assert first.items() < ward.receipts().items()


@pytest.mark.parametrize("lost", [False, True])
def test_a_ledger_that_is_restored_or_lost_by_itself_is_noticed_without_the_server(ward, tmp_path, lost):
    ward.pass_round(1, rows(range(10)))
    maintenance.back_up(ward.config, tmp_path / "old")
    ward.pass_round(2, rows(range(10, 20)))
    maintenance.back_up(ward.config, tmp_path / "new")
    ledger = ward.folder / "ledger.sqlite"
    ledger.unlink() if lost else (tmp_path / "old").replace(ledger)
    ward.tick()
    assert (ward.status()["state"], ward.answer()) == ("halted", {"status": "halted"})
    with pytest.raises(InputError, match="not fit to back up"):
        maintenance.back_up(ward.config, tmp_path / "new")
    (tmp_path / "new").replace(ledger)
    ward.pass_round(3, rows(range(25)))
    assert (ward.counts("released"), ward.counts("left out")) == ([10, 10, 5], [20])


def test_a_restored_folder_is_noticed_against_the_library_and_resuming_is_accounted_for(ward, tmp_path):
    ward.pass_round(1, rows(range(10)))
    ward.take_in(rows(range(10, 20)))
    shutil.copytree(ward.folder, tmp_path / "snapshot")
    ward.pass_round(2)
    library = ward.mentions()
    ward.stop()
    shutil.rmtree(ward.folder)
    shutil.copytree(tmp_path / "snapshot", ward.folder)
    ward.release(2)
    assert ward.answer(have=library) == {"status": "halted"}
    ward.close_intake(3)
    ward.tick()
    assert (list(ward.receipts()), ward.scheduler.busy, ward.status()["epsilon"]) == ([1, 2], False, 1000)
    assert run_here("sites.admin", "resume", ward.folder) == 2
    assert maintenance.resume(ward.config) == 4
    ward.pass_round(4, rows(range(5, 30)))
    assert ward.answer(have=library)["releases"] == [ward.ask(lambda ledger: ledger.release(4))]
    assert ward.status()["epsilon"] == 2000
    (ward.folder / "ledger.sqlite").unlink()
    ward.tick()
    maintenance.resume(ward.config)
    assert ward.status()["epsilon"] == 3000


def test_a_backup_replaces_only_an_earlier_copy_of_the_same_ledger(ward_with, tmp_path):
    north, south = ward_with(), ward_with("south")
    south.tick()
    north.tick()
    maintenance.back_up(north.config, tmp_path / "copy")
    north.pass_round(1)
    maintenance.back_up(north.config, tmp_path / "copy")
    for target in (tmp_path / "copy", south.folder / "site.key", south.folder / "ledger.sqlite", tmp_path):
        with pytest.raises(InputError, match="no earlier copy"):
            maintenance.back_up(south.config, target)


def test_a_damaged_release_never_leaves(ward):
    ward.pass_round(1)
    with closing(sqlite3.connect(ward.folder / "ledger.sqlite", isolation_level=None)) as db:
        db.execute("UPDATE payloads SET data = ?", (b"a stray page",))
    assert ward.answer() == {"status": "halted"}


def test_a_site_joins_mid_study_and_takes_an_appended_label(ward):
    ward.open_round(7)
    ward.pass_round(7, rows(range(10)))
    ward.stop()
    edit(ward.folder / "study.yaml", "[home, readmitted]", "[home, readmitted, moved]")
    ward.pass_round(8, rows([]) + "p99,50,F,moved\n")
    assert (list(ward.receipts()), ward.counts("released")) == ([7, 8], [10, 1])
    assert len(ward.answer()["releases"]) == 2


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [("1 hour", "1 minute", "period differs"), ("patient: patient", "patient: mrn", "pass for new ones")],
)
def test_a_changed_study_stops_the_keeper_before_it_deletes(ward, old, new, words):
    ward.take_in(rows(range(10)))
    ward.stop()
    edit(ward.folder / "study.yaml", old, new)
    with pytest.raises(InputError, match=words):
        ward.tick()
    assert len(ward.files()) == 1


def test_a_server_with_another_calendar_is_refused_by_field(ward, caplog):
    ward.pass_round(1)
    other = StudyFile.model_validate({**ward.config.study.model_dump(mode="json"), "period": "2 hours"})
    assert ward.answer(study=other).keys() == {"status", "study"}
    assert "'period'" in caplog.text


def test_erasing_a_patient_reaches_the_store_a_running_fit_and_later_exports(ward, worker):
    ward.pass_round(1, rows([0]))
    ward.take_in(rows(range(10)) + "P7,31,M,home\n")
    [hashed] = ward.ask(lambda ledger: ledger.hashed(["p7"]))
    assert holders(ward.folder / "records", hashed)
    ward.close_intake(2)
    worker._process.send_signal(signal.SIGSTOP)
    try:
        ward.tick()
    finally:
        worker._process.send_signal(signal.SIGCONT)
    assert ward.scheduler.busy
    assert maintenance.erase(ward.config, " P7") == maintenance.Erasure(2, {})
    assert maintenance.erase(ward.config, "p0") == maintenance.Erasure(1, {1: "waiting"})
    assert not holders(ward.folder / "records", hashed)
    ward.release(2)
    ward.pass_round(3, rows([7, 11]))
    assert (ward.counts("released"), ward.counts("left out")) == ([1, 8, 1], [])
    status = ward.status()
    assert (status["arrived"], status["deleted"], status["erased"]) == (13, 10, 3)


def test_a_closed_site_has_no_hash_or_record_and_never_releases_again(ward, tmp_path, capsys):
    ward.pass_round(1, rows(range(10)))
    ward.take_in(rows(range(10, 20)))
    ward.drop(rows([30]))
    secrets = ward.ask(lambda ledger: [*ledger.hashed(["p1", "p11"]), ledger.fact("key")])
    maintenance.back_up(ward.config, tmp_path / "backup")
    assert (run_here("sites.admin", "close", ward.folder), len(holders(ward.folder, *secrets))) == (2, 2)
    assert (run_here("sites.admin", "close", ward.folder, "--yes"), len(ward.files())) == (2, 2)
    assert "has not confirmed 1 of its releases" in capsys.readouterr().err
    assert run_here("sites.admin", "close", ward.folder, "--yes", "--abandon") == 0
    assert (holders(ward.folder, *secrets), ward.files(), ward.tick()) == ([], [], False)
    assert (ward.status()["state"], ward.answer()) == ("closed", {"status": "halted"})
    ward.stop()
    (tmp_path / "backup").replace(ward.folder / "ledger.sqlite")
    assert run_here("sites.client", ward.folder) == 2
    assert run_here("sites.admin", "resume", ward.folder, "--yes") == 2
    assert capsys.readouterr().err.count("the site is closed") == 2


def test_the_status_and_the_log_say_what_is_held_and_due(ward_with, capsys):
    ward = ward_with(retention=3, release_every=2)
    ward.take_in(rows(range(10)))
    ward.pass_round(2, rows(range(10, 14)))
    ward.take_in(rows(range(20, 23)))
    status = ward.status()
    assert status["due"]["release"] == {"round": 4, "time": "2030-01-01T04:00:00+00:00", "records": 3}
    assert [(each["time"][11:16], each["records"]) for each in status["due"]["deletions"]] == [
        ("03:00", 10),
        ("04:00", 4),
        ("05:00", 3),
    ]
    assert (status["released"], status["id_hashes"]) == ({"records": 14, "rounds": [2]}, 14)
    ward.open_round(4)
    assert (ward.status()["held"]["overdue"], ward.status()["running"]) == (10, False)
    assert run_here("sites.admin", "log", ward.folder, "--json") == 0
    kinds = [event["kind"] for event in json.loads(capsys.readouterr().out)]
    assert kinds == ["arrived", "arrived", "released", "arrived"] == [e.kind for e in ward.ask(Ledger.events)]


def test_an_empty_offer_recalls_the_model(ward):
    ward.tick()
    (ward.folder / "model.safetensors").write_bytes(b"an old model")
    assert ward.answer(protocol.MODEL, model=b"") == {"status": "ok"}
    assert not ward.status()["model"]
