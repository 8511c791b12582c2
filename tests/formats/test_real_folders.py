"""Folders that the first release wrote must keep working. They hold made-up records, and no private key."""

import shutil

from server.operate import upkeep
from server.service.config import load_config
from server.service.host import RealHost
from tests.server.service.test_server import exchange_with, turns
from tests.support.commands import ROOT
from tests.support.rig import rows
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
