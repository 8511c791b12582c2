"""Folders that a release wrote must keep working. Their records and keys are made up."""

import shutil
import time
from unittest import mock

import pytest

from server.operate import upkeep
from server.operate.status import status
from server.service.config import load_config
from server.service.host import RealHost
from tests.server.service.test_server import exchange_with, turns
from tests.support.commands import ROOT
from tests.support.rig import rows
from tests.support.summing import NAMES, Study, codes
from tests.support.ward import Ward


def test_a_site_and_a_server_of_format_1_carry_on(tmp_path, worker):
    for name in ("real_site", "real_server"):
        shutil.copytree(ROOT / "tests" / "formats" / "1" / name, tmp_path / name)
    ward, server = Ward(tmp_path / "real_site", worker), load_config(tmp_path / "real_server")
    assert (ward.status()["round"], ward.status()["held"]["records"]) == (3, 34)
    assert RealHost(server).trainer.model.releases == {("north", 2): ward.receipts()[2]}
    # Patients 0 to 39 are used, 40 to 48 wait in the store, and 49 is erased.
    ward.pass_round(3, rows([0, 39, 49, 50]))
    ward.stop()
    assert ward.counts("released") == [20, 20, 10]
    exchange, _, warnings, _ = exchange_with(ward, server)
    turns(exchange)
    north = upkeep.status(server)["sites"]["north"]
    assert (north["admitted"], north["releases"], north["withdrawn"], warnings) == (True, [2, 3], [1], [])


@pytest.mark.slow
@pytest.mark.parametrize("version", [2, 3, 4])
def test_a_deployment_that_was_left_with_shares_waiting_opens_its_sums(tmp_path, worker, version):
    """One sum is opened. For the next, only north has masked. Round 5 is in a share at every site.

    The server is upgraded first, and then site after site, too slowly for a new sum to wait for them.
    """
    folder = shutil.copytree(ROOT / f"tests/formats/{version}/deployment", tmp_path / "deployment")
    for key in folder.glob("*/*.key"):
        key.chmod(0o600)
    for path in folder.glob("*/study.yaml"):  # The schedule that it began with is in every folder.
        path.write_text(path.read_text().replace(", every: 2", "", 1))
        assert "every" not in path.read_text().partition("\n")[2]
    study = Study(folder, worker)
    for upgraded in range(3 if version == 2 else 1):
        study.turn(never=NAMES[upgraded:])
        with mock.patch.object(time, "time", return_value=time.time() + 86400 * (version == 2)):
            study.library.open_sums()
        assert [each["missing"] for each in study.sums("unopened")] == [list(NAMES[max(upgraded, 1) :])]
    study.pass_rounds(6)
    for _ in range(2):
        study.turn()
    found = [ward.status() for ward in study.wards]
    for ward in study.wards:
        ward.stop()
    assert [each["members"] for each in study.sums()] == [
        {name: [r, r + 1] for name in NAMES} for r in (1, 3, 5)
    ]
    # North has erased one patient of round 6.
    assert [(each["released"]["records"], codes(each)) for each in found] == [
        (299, set()),
        *[(300, set())] * 2,
    ]
    assert sum(study.library.replay.counts.values()) == pytest.approx(899, abs=10)
    assert (study.warnings, codes(status(study.config))) == ([], set())
    host = RealHost(study.config)
    host.catch_up()
    assert list(host.trainer.model.predict({"age": [22, 72], "sex": ["F", "F"]}).predictions) == [
        "home",
        "readmitted",
    ]
