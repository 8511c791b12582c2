"""A real consortium's secure sum, by its commands: keys, approval, status, withdrawal and closing."""

import json
import os
import shutil

import pytest

from server.operate.status import status
from tests.support.rig import rows
from tests.support.summing import NAMES, approve_all, codes, fingerprint


def test_sites_approve_the_cohort_whose_fingerprint_they_heard(dpvger, tmp_path):
    alone = fingerprint(dpvger("site cohort north"))
    assert "is not that" in dpvger(f"site approve north south/sum.pub --fingerprint {alone}", status=2)
    assert fingerprint(dpvger("site cohort north")) == alone
    heard = approve_all(dpvger)
    assert {fingerprint(dpvger(f"site cohort {name}")) for name in NAMES} == {heard}
    (tmp_path / "west/sum.key").unlink()
    dpvger("site cohort west")
    assert "CHANGED" in dpvger(f"site approve north west/sum.pub --fingerprint {heard}", status=2)
    left = {fingerprint(dpvger(f"site revoke {name} west")) for name in NAMES[:2]}
    assert len(left - {heard}) == 1
    assert "south" in dpvger("site revoke north suoth", status=2)


def test_a_key_that_is_not_another_sites_own_is_refused(dpvger, tmp_path):
    south, north = (json.loads((tmp_path / name / "sum.pub").read_text()) for name in ("south", "north"))
    for changes, words in (
        ({"study": "other"}, "for the study 'other'"),
        ({"site": "north"}, "a second key for north"),
        ({"site": "NORTH"}, "the key or the name of north"),
        ({"key": north["key"]}, "the key or the name of north"),
        ({"key": "0" * 64}, "is no key"),
    ):
        (tmp_path / "odd.pub").write_text(json.dumps(south | changes))
        assert words in dpvger("site approve north odd.pub", status=2)
    assert "is no key" in dpvger("site approve north south/site.pub", status=2)
    secret = json.loads((tmp_path / "south/sum.key").read_text())["key"]
    assert secret not in dpvger("site approve north south/sum.key", status=2)
    assert secret[:8] not in dpvger("site cohort south")
    shutil.copyfile(tmp_path / "south/sum.pub", tmp_path / "south/sum.key")
    assert "holds a public key" in dpvger("site cohort south", status=2)


@pytest.mark.slow
def test_a_site_shows_its_share_and_closing_destroys_it(dpvger, study):
    north = study.wards[0]
    north.tick()
    assert codes(north.status()) == {"cohort-missing"}
    approve_all(dpvger)
    north.pass_round(1, rows(range(50)))
    [share] = north.status()["aggregation"]["shares"]
    # Half of the variance is as two releases are: 1.45 at (1, 1e-6).
    # A restore can double a patient's mu, as a second site in one sum does: 2.12.
    costs = {"epsilon": pytest.approx(1.45, abs=0.01), "epsilon_if_restored": pytest.approx(2.12, abs=0.01)}
    assert share == {"first": 1, "last": 1, "padded": True, **costs}
    assert codes(north.status()) == set()
    north.pass_round(2)
    north.open_round(4)
    assert "release-unconfirmed" in codes(north.status())
    north.stop()
    assert "the server and 1 other site together" in dpvger("site status north")
    assert "the whole sum" in dpvger("site erase north p7")
    assert "--abandon" in dpvger("site close north --yes", status=2)
    dpvger("site close north --yes --abandon")
    assert "unmasked" not in dpvger("site status north")
    assert [*north.folder.glob("shares.*"), *north.folder.glob("sum.key")] == []


@pytest.mark.slow
def test_only_whole_sums_are_withdrawn_and_none_comes_back(dpvger, study):
    approve_all(dpvger)
    for rounds in ((1, 2), (3, 4)):
        study.pass_rounds(*rounds)
        study.turn()
    first, second = study.sums()
    assert (first["members"], first["noise"]) == ({name: [1, 2] for name in NAMES}, 1.5)
    assert status(study.config)["sites"]["north"]["releases"] == [2, 4]
    assert first["name"] in dpvger("server status hub")
    assert first["name"] in dpvger("server withdraw hub north --round 1 --yes", status=2)
    assert len(study.sums()) == 2
    dpvger("server withdraw hub north --round 1 --yes --sums")
    study.turn()
    assert (study.sums(), study.sums("unopened"), study.warnings) == ([second], [], [])
    assert list(study.library.totals) == [second["name"]]
    assert all(ward.status()["state"] == "open" for ward in study.wards)


@pytest.mark.slow
def test_a_sum_that_waits_for_a_lost_site_raises_an_alert_until_it_is_withdrawn(dpvger, study):
    approve_all(dpvger)
    study.pass_rounds(1, 2)
    study.turn(away=["south", "west"])
    [waiting] = study.sums("unopened")
    assert "sum-waiting" not in codes(status(study.config))
    os.utime(study.config.releases / "pending" / waiting["name"] / "roster.json", (0, 0))
    alerts = [each for each in status(study.config)["alert_details"] if each["code"] == "sum-waiting"]
    assert [each["site"] for each in alerts] == ["south", "west"]
    dpvger(f"server withdraw hub {waiting['name']} --yes")
    assert "sum-waiting" not in codes(status(study.config))
    # Those that had not masked lose nothing.
    study.pass_rounds(3, 4)
    study.turn()
    rounds = {
        (site, r) for it in study.sums() for site, (a, b) in it["members"].items() for r in range(a, b + 1)
    }
    assert rounds == {(site, r) for site in NAMES for r in range(3 if site == "north" else 1, 5)}
    assert (study.sums("unopened"), study.warnings) == ([], [])
