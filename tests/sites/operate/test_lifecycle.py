"""What a status says after withdrawals, restores, extensions and second studies."""

import shutil
import sqlite3
import subprocess
import sys

import pytest

from server.core.index import Withdrawn
from server.operate.status import status
from server.service.config import State
from sites.core.ledger import KEPT_SHARES, Ledger
from sites.operate import maintenance
from sites.operate.status import status_lines
from tests.support.commands import ROOT, run_here
from tests.support.consortium import Ring, records
from tests.support.hospital import pass_round
from tests.support.rig import rows
from tests.support.summing import approve_all, codes
from tests.support.ward import Ward, holders


def counts(ward):
    found = ward.status()
    return found["released"]["records"], found["in_shares"], found["withdrawn"], found["lost"]


def server_codes(study):
    return codes(status(study.config))


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


@pytest.mark.slow
def test_records_count_as_released_only_while_the_server_has_their_sum(dpvger, study):
    approve_all(dpvger)
    north = study.wards[0]
    study.pass_rounds(1, 2)
    assert counts(north) == (0, 100, 0, 0)
    study.turn()
    study.turn()
    assert counts(north) == (100, 0, 0, 0)
    dpvger(f"server withdraw hub {study.sums()[0]['name']} --yes")
    study.turn()
    assert (counts(north), codes(north.status())) == ((0, 0, 100, 0), set())
    assert "which is withdrawn" in dpvger("site erase north p100")
    north.pass_round(3, rows(range(100, 150)))
    assert north.counts("released")[-1] == 0


@pytest.mark.slow
def test_withdrawing_a_lost_member_lets_its_sum_open_without_it(dpvger, study):
    approve_all(dpvger)
    study.pass_rounds(1, 2)
    study.turn(away=["south", "west"])
    dpvger("server withdraw hub west --yes")
    for _ in range(3):
        study.turn(never=["west"])
    assert [list(each["members"]) for each in study.sums()] == [["north", "south"]]
    assert (study.warnings, study.sums("unopened"), server_codes(study)) == ([], [], set())


@pytest.mark.slow
def test_withdrawing_a_member_whose_share_is_in_names_its_pending_sum_and_leaves_no_alert(dpvger, study):
    approve_all(dpvger)
    north, south, _ = study.wards
    study.pass_rounds(1, 2)
    study.turn(away=["south", "west"])
    [waiting] = study.sums("unopened")
    # South masks, and its reply is still on its way when the sum is withdrawn.
    [roster] = (each.roster for each in study.library.pending.values())
    assert south.answer(rosters=[roster.model_dump_json()])["releases"]
    assert waiting["name"] in dpvger("server withdraw hub north --round 2 --yes", status=2)
    dpvger("server withdraw hub north --round 2 --yes --sums")
    dpvger("server withdraw hub west --yes")
    study.turn(never=["west"])
    for _ in range(2):
        study.exchange.ask_for_releases()
        study.exchange.settle(0)
    for ward in (north, south):
        ward.open_round(5)
        assert (counts(ward), ward.status()["undelivered"]) == ((0, 0, 100, 0), [])
    assert (study.warnings, study.sums("unopened"), server_codes(study)) == ([], [], set())


@pytest.mark.slow
def test_records_in_an_opened_sum_are_not_lost_with_a_restored_ledger(dpvger, study, tmp_path):
    approve_all(dpvger)
    north = study.wards[0]
    study.pass_rounds(1, 2)
    dpvger("site backup north copy.sqlite")
    study.turn()
    north.stop()
    shutil.copyfile(tmp_path / "copy.sqlite", north.folder / "ledger.sqlite")
    north.tick()
    assert counts(north) == (0, 0, 0, 100)  # As far as the site can know.
    study.turn()
    assert any("dpvger site resume" in text for text in north.status()["alerts"])
    maintenance.resume(north.config)
    assert (counts(north), codes(north.status())) == ((100, 0, 0, 0), set())


def test_shares_of_opened_sums_are_deleted_and_a_server_that_lost_them_is_told(tmp_path):
    ring, sizes = Ring(tmp_path, "abc"), []
    for round in range(1, 9):
        ring.fold(round, 20)
        ring.turn()
        ring.turn()
        sizes.append(ring.sites["a"].ledger.execute("SELECT COUNT(*) FROM payloads").fetchone()[0])
    assert sizes == [min(round, KEPT_SHARES) for round in range(1, 9)]
    shutil.rmtree(tmp_path / "releases")
    ring.start_server()
    ring.turn()
    ring.turn()
    assert ring.sums() == [dict.fromkeys("abc", (round, round)) for round in (7, 8)]
    assert (ring.exchange._sites["a"].gone, ring.sites["a"].ledger.unconfirmed()) == ([*range(1, 7)], [])
    Withdrawn(releases={"a": dict.fromkeys(range(1, 7), "")}).save(tmp_path / "releases")
    ring.library.refresh()
    ring.turn()
    assert ring.exchange._sites["a"].gone == []
    ring.close()


@pytest.mark.slow
def test_giving_up_lost_sums_ends_only_the_sum_that_waits_for_a_lost_share(dpvger, study):
    approve_all(dpvger)
    for rounds in ((1, 2), (3, 4)):
        study.pass_rounds(*rounds)
        study.turn(away=["west"])
    assert [each["round"] for each in study.sums("unopened")] == [2, 4]
    State(sites={"west": {"gone": [2]}}).save(study.config.folder)
    assert server_codes(study) == {"sums-lost"}
    dpvger("server give-up hub --yes")
    assert ([each["round"] for each in study.sums("unopened")], server_codes(study)) == ([4], set())
    study.turn()
    assert [each["round"] for each in study.sums()] == [4]


def test_a_halted_site_keeps_no_two_states_of_a_share(tmp_path, monkeypatch):
    """Their difference would be a batch with no noise."""
    ring = Ring(tmp_path, "a", every=3)
    site = ring.sites["a"]
    pass_round(site, 1, records(30))
    with monkeypatch.context() as killed:
        killed.setattr(site.shares, "reconcile", lambda: None)
        pass_round(site, 2, records(30))
    assert site.shares.execute("SELECT COUNT(*) FROM words").fetchone() == (2,)
    assert ring.ask("a", have=["1:x"]) == {"status": "halted"}
    assert site.shares.execute("SELECT id FROM words").fetchall() == [(site.ledger.receipts()[-1].sha256,)]
    ring.close()


def test_a_server_cannot_hide_a_loss_behind_a_release_that_the_site_made(ward):
    ward.take_in(rows(range(10)))
    ward.open_round(4)
    ward.until(lambda: 3 in ward.receipts())
    ward.answer(have=["999:x"], first=[0])
    assert ward.status()["lost"] == 10


KILLED_FOLD = """
import sys
from pathlib import Path
from tests.support.consortium import Ring, records
from tests.support.hospital import pass_round

loose = {"a": {"privacy": {"epsilon": 1000, "delta": 1e-6}}}
site = Ring(Path(sys.argv[1]), "a", every=3, policies=loose).sites["a"]
site.deliver("round 2", records(30, ids=range(30, 60)), 2)
pass_round(site, 2)
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.parametrize("commit", [2, 3, 4])
def test_a_folder_that_is_moved_after_a_kill_within_a_commit_keeps_its_ledger(tmp_path, commit):
    """Deleting its journal is the last step of a commit. The first is the delivery's; a fold has three."""
    loose = {"a": {"privacy": {"epsilon": 1000, "delta": 1e-6}}}
    ring = Ring(before := tmp_path / "before", "a", every=3, policies=loose)
    pass_round(ring.sites["a"], 1, records(30, ids=range(30)))
    ring.close()
    journals = [f"-P{before}/a/{name}.sqlite-journal" for name in ("ledger", "shares")]
    trace = [
        "strace",
        "-o",
        "/dev/null",
        *journals,
        "-e",
        f"inject=unlink,unlinkat:signal=KILL:when={commit}",
    ]
    assert subprocess.run([*trace, sys.executable, "-c", KILLED_FOLD, before], cwd=ROOT).returncode == -9
    assert list(before.glob("a/*-journal")) != list(before.glob("a/*-mj*")) == []
    ring = Ring(before.rename(tmp_path / "after"), "a", every=3, policies=loose)
    site = ring.sites["a"]
    assert [each.execute("PRAGMA integrity_check").fetchone() for each in (site.ledger, site.shares)] == [
        ("ok",)
    ] * 2
    pass_round(site, 2)
    pass_round(site, 3)
    ring.turn()
    assert (ring.sums(), site.ledger.batch_sizes()) == ([{"a": (1, 3)}], {1: 30, 2: 30, 3: 0})
    assert abs(sum(ring.library.replay.counts.values()) - 60) < 5
    ring.close()


@pytest.mark.parametrize("harm", ["restored", "lost"])
def test_an_erasure_outlasts_the_ledger(ward, tmp_path, harm):
    ward.pass_round(1, rows(range(10)))
    maintenance.back_up(ward.config, copy := tmp_path / "copy.sqlite")
    maintenance.erase(ward.config, "p15")
    assert codes(ward.status()) == {"backup-stale", "release-unconfirmed"}
    ward.stop()
    (ward.folder / "ledger.sqlite").unlink()
    if harm == "restored":
        shutil.copyfile(copy, ward.folder / "ledger.sqlite")
    else:
        ward.tick()
        maintenance.resume(ward.config)
    ward.tick()
    ward.stop()
    (ward.folder / "erased.json").write_text("damaged")
    ward.pass_round(2, rows(range(10, 20)))
    assert ward.counts("released")[-1] == 9
    maintenance.back_up(ward.config, tmp_path / "next.sqlite")
    assert "backup-stale" not in codes(ward.status())
    key = ward.ask(lambda ledger: ledger.fact("key"))
    maintenance.close(ward.config)
    assert holders(ward.folder, key) == []


def test_a_second_study_skips_the_patients_of_the_first(ward, tmp_path, worker, capsys):
    def inherit(name, study="study.yaml"):
        files = [
            "--study",
            tmp_path / study,
            "--certificate",
            tmp_path / "server.crt",
            "--inherit",
            ward.folder,
        ]
        options = ["--name", "north", "--server", "127.0.0.1:1", "--epsilon", "1", "--delta", "1e-6"]
        return run_here("dpvger", "site", "init", tmp_path / name, *files, *options), capsys.readouterr().err

    ward.take_in(rows(range(40)))
    assert "wait for a release" in inherit("early")[1]
    ward.release(1)
    maintenance.back_up(ward.config, tmp_path / "copy.sqlite")
    maintenance.erase(ward.config, "p45")
    shutil.copyfile(tmp_path / "study.yaml", tmp_path / "other.yaml")
    edit(tmp_path / "other.yaml", "patient: patient", "patient: mrn")
    assert "reads ids in another way" in inherit("other", "other.yaml")[1]
    edit(tmp_path / "study.yaml", "max: 100", "max: 120")
    assert inherit("second")[0] == 0
    assert "Inherit from that site" in inherit("third")[1]
    assert not any((tmp_path / name).exists() for name in ("early", "other", "third"))

    with (tmp_path / "second/site.yaml").open("a") as file:
        file.write("settle: 0 s\n")
    second = Ward(tmp_path / "second", worker)
    second.pass_round(1, rows(range(30, 60)))
    second.stop()
    assert second.counts("released") == [19]
    assert maintenance.erase(second.config, "p3").released == {0: None}
    assert run_here("dpvger", "site", "erase", ward.folder, "p70") == 1
    ward.stop()
    shutil.copyfile(tmp_path / "copy.sqlite", ward.folder / "ledger.sqlite")
    ward.open_round(2)
    ward.take_in(rows(range(50, 70)))
    ward.open_round(4)
    ward.tick()
    assert (list(ward.receipts()), codes(ward.status()) - {"release-unconfirmed"}) == ([1], {"file-rejected"})
    shown = "\n".join(status_lines(ward.status()))
    assert "another study has taken over" in shown
    assert f"the study in {tmp_path / 'second'} has taken over" in shown


def test_an_extended_study_skips_the_rounds_between_and_takes_the_waiting_export(ward):
    with (study_file := ward.folder / "study.yaml").open("a") as file:
        file.write("rounds: 1\n")
    ward.pass_round(1, rows(range(10)))
    ward.open_round(4)
    ward.take_in(rows(range(10, 30)))
    assert "the study has ended" in ward.status()["alerts"][-1]
    ward.stop()
    edit(study_file, "rounds: 1", "rounds: 6")
    ward.config = ward.load(ward.config.path)
    ward.until(lambda: ward.counts("arrived") == [10, 20])
    ward.pass_round(4)
    assert ward.ask(Ledger.batch_sizes) == {1: 10, 4: 20}
    assert (ward.files(), codes(ward.status())) == ([], {"release-unconfirmed"})


def test_a_ledger_of_format_2_keeps_every_row(tmp_path):
    folder = shutil.copytree(ROOT / "tests/formats/2/sum/a", tmp_path / "a")
    old = sqlite3.connect(folder / "ledger.sqlite")
    masked, events = (
        old.execute(it).fetchall() for it in ("SELECT round, data FROM masked", "SELECT note FROM events")
    )
    old.close()
    with Ledger(folder) as ledger:
        assert [(it.round, ledger.release(it.round)) for it in ledger.outgoing()] == masked != []
        assert [(it.round, it.begun) for it in ledger.receipts()] == [(1, 1), (2, 1), (3, 3), (4, 3), (5, 5)]
        assert ([(it.note,) for it in ledger.events()], list(ledger.open_shares().values())) == (events, [5])
        with pytest.raises(sqlite3.IntegrityError, match="append-only"):
            ledger.execute("UPDATE events SET records = 0")
