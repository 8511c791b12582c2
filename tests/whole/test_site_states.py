"""A real site's status names what is wrong, and passes again once it is mended."""

import os
import re
import signal
from dataclasses import replace

import pytest

from dpvger.federation import credentials
from sites.core.ledger import Ledger
from sites.operate.status import status
from sites.service.watermarks import Clock
from tests.support.commands import run_here, wait_until
from tests.support.rig import Rig, rows, wait

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    summing = {"kind": "secure", "colluders": 1}
    with Rig(tmp_path_factory.mktemp("rig"), small_disks=os.geteuid() == 0, aggregation=summing) as rig:
        rig.north = rig.add_site("north", aggregation="plain")
        rig.server.start()
        rig.north.start()
        rig.server.says("Serving")
        rig.north.says("Connected")
        yield rig
        print(rig.logs())


def alerts(rig):
    found = status(replace(rig.north.config, clock=Clock(lambda: rig.time, lambda: rig.time)))
    return {each["code"]: each["text"] for each in found["alert_details"]}


def test_a_full_disk_shows_before_any_record_is_lost(rig):
    if not os.path.ismount(rig.north.folder):
        pytest.skip("needs the right to mount a small disk")
    wait_until(lambda: not alerts(rig))
    rig.north.drop(rows(range(20)))
    wait_until(lambda: rig.north.ask(Ledger.held_deliveries))
    with rig.north.full_disk():
        assert "is full" in wait(lambda: alerts(rig).get("disk-full"), "the alert")
        rig.close_intake(1)
        wait_until(lambda: "keeping the ledger or fitting fails" in alerts(rig).get("failing", ""))
    wait_until(lambda: rig.north.receipts() and not alerts(rig))
    assert rig.north.ask(Ledger.batch_sizes) == {1: 20}


def test_a_site_says_why_it_cannot_connect_and_takes_a_new_certificate_while_it_runs(rig, tmp_path):
    rig.open_round(2)
    path = rig.north.folder / "server.crt"
    right, connections = path.read_bytes(), rig.north.log.count("Connected")
    credentials.write_certificate(path, tmp_path / "other.key", ["127.0.0.1"])
    rig.relay.cut = True
    wait_until(lambda: "no-connection" in alerts(rig))
    rig.relay.cut = False
    wait_until(lambda: "certificate is refused" in alerts(rig).get("no-connection", ""))
    assert status(replace(rig.north.config, clock=Clock(lambda: rig.time, lambda: rig.time)))["last_contact"]
    path.write_bytes(right)
    rig.north.says("Connected", connections + 1)
    wait_until(lambda: "no-connection" not in alerts(rig))


def test_a_stop_finishes_the_round_that_is_closing(rig):
    north = rig.north
    rig.open_round(2)
    north.drop(rows(range(100, 600)))
    wait_until(lambda: 500 in north.ask(Ledger.held_deliveries).values())
    [forker] = [each for each in north.family() if each.ppid() == north.process.pid]
    forker.send_signal(signal.SIGSTOP)  # So the fit cannot end before the stop is heard.
    rig.close_intake(2)
    north.process.terminate()
    north.says("stops once")
    forker.send_signal(signal.SIGCONT)
    assert north.process.wait(120) == 0
    assert north.ask(Ledger.batch_sizes)[2] == 500
    # The time at which it is back would tell the server how long the fit took.
    connections = north.log.count("Connected")
    north.start()
    north.drop(rows(range(600, 607)))
    north.says("Took in a file of 7 records")
    assert north.log.count("Connected") == connections
    rig.open_round(3)
    north.says("Connected", connections + 1)


def test_three_sites_join_a_sum_with_one_file_each_way(rig, tmp_path, monkeypatch, capsys):
    def run(*arguments):
        assert run_here("dpvger", *arguments) == 0, capsys.readouterr()
        return "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    hub, names = rig.server.folder, ("east", "south", "west")
    run("server", "invite", hub, rig.address)
    for name in names:
        budget = ("--epsilon", "1", "--delta", "1e-6")
        run("site", "init", name, "--name", name, "--invitation", hub / "invitation.json", *budget)
    run("server", "admit", hub, *(f"{name}/{name}.keys.json" for name in names))
    wait_until(lambda: run_here("dpvger", "site", "approve", "west") == 0)
    preview = capsys.readouterr().out
    [heard] = re.findall(r"fingerprint is (\S+)", preview)
    assert ("north" in preview, (tmp_path / "west/cohort.json").exists()) == (False, False)
    for name in names:
        run("site", "approve", name, "--fingerprint", heard)
    assert heard in run("site", "cohort", "east")

    # A server that swaps a key changes the fingerprint, and one that swaps the site's own is refused.
    (tmp_path / "west/sum.key").unlink()
    run("site", "cohort", "west")
    assert run_here("dpvger", "site", "approve", "west") == 2
    run("server", "admit", hub, "west/west.keys.json")
    wait_until(lambda: run_here("dpvger", "site", "approve", "east", "--fingerprint", heard) == 2)
    assert "CHANGED" in capsys.readouterr().out
