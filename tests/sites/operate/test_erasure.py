"""An erasure either searched everything, or fails."""

import pytest

from sites.service.inbox import remove
from tests.sites.service.test_keeper import edit
from tests.support.commands import run_here
from tests.support.rig import rows
from tests.support.ward import holders


def erase(ward):
    return run_here("dpvger", "site", "erase", ward.folder, "p7")


def held(ward):
    return holders(ward.folder / "records", *ward.ask(lambda ledger: ledger.hashed(["p7"])))


def test_a_changed_bound_hides_no_record_and_spoils_no_other(ward, capsys):
    ward.take_in(rows(range(10)))
    ward.stop()
    [stored] = held(ward)
    stored.with_name(".left-by-a-crash.partial").write_bytes(stored.read_bytes())
    edit(ward.folder / "study.yaml", "max: 100", "max: 120")
    assert (erase(ward), held(ward)) == (0, [])
    assert "erased: 1." in capsys.readouterr().out
    edit(ward.folder / "study.yaml", "max: 120", "max: 100")
    ward.release(1)
    assert ward.counts("released") == [9]


def test_another_way_to_read_ids_is_refused(ward, capsys):
    ward.take_in(rows(range(10)))
    edit(ward.folder / "study.yaml", "patient: patient", "patient: mrn")
    assert (erase(ward), len(held(ward))) == (2, 1)
    assert "Restore those keys" in capsys.readouterr().err


@pytest.mark.parametrize("place", ["inbox", "rejected", "records"])
def test_a_file_that_cannot_be_searched_fails_the_erasure_until_it_is_gone(ward, capsys, place):
    ward.take_in("who,what\np7,1\n" if place == "rejected" else rows([1]))
    if place == "inbox":
        ward.drop(rows([7]))
    [path] = (ward.folder / place).iterdir()
    if place == "records":
        path.write_bytes(path.read_bytes()[:-9])
    assert erase(ward) == 1
    out, err = capsys.readouterr()
    assert "NO MATCH" not in out
    assert f"INCOMPLETE. Not searched, in the site's folder: {place}/" in err
    remove(path)
    assert erase(ward) == 0
