"""What a real server remembers of its sites, and what it tells its operator."""

import json
import threading
import time
from contextlib import contextmanager
from unittest import mock

import pytest

from dpvger import InputError, load_model
from dpvger.base.disk import exclusive
from dpvger.errors import Failure
from dpvger.federation import credentials
from dpvger.federation.monitoring import HealthWriter
from server import admin as commands
from server.core.app import serve
from server.core.site_state import SiteState
from server.operate import upkeep
from server.operate.new_server import create_server
from server.operate.status import status
from server.service import server_process
from server.service.config import LOCK, State, load_config
from server.service.host import RealHost
from server.service.link.gateway import _Callers
from server.simulate.consortium import LocalGrid
from sites.operate import maintenance
from tests.support.commands import run_here, wait_until
from tests.support.rig import rows
from tests.support.ward import shared_files


@pytest.fixture
def server(tmp_path, ward):
    choices = {"listen": "127.0.0.1:1"}
    config = load_config(create_server(tmp_path / "hub", shared_files(tmp_path)[0], ["127.0.0.1"], choices))
    upkeep.admit(config, "north", ward.folder / "site.pub")
    return config


def one_turn(server, ward=None):
    """Of a server that has just started."""
    host = RealHost(server)
    host.turns, host.site_of = lambda: [1], {2: "north"}.get
    serve(LocalGrid({2: ward.folder} if ward else {}), host, host.site_states)


@contextmanager
def running(server, seconds_into_study=60):
    now = server.study.start.timestamp() + seconds_into_study
    with exclusive(server.folder / LOCK, ""), mock.patch.object(time, "time", return_value=now):
        yield


def codes(server):
    return [(each["code"], each["site"]) for each in status(server)["alert_details"]]


@pytest.mark.slow
def test_a_restarted_server_remembers_a_halt_the_model_and_every_resumption(ward, server):
    def results():
        site = json.loads((server.folder / "results.json").read_text())["sites"]["north"]
        return site["resumed"], site["epsilon"], site["delta"]

    ward.pass_round(1, rows(range(10)))
    one_turn(server, ward)
    assert results() == (0, 1000, 1e-6)
    for times in (1, 2):
        (ward.folder / "ledger.sqlite").unlink()
        ward.open_round(times + 1)
        ward.tick()
        one_turn(server, ward)
        one_turn(server)
        north = status(server)["sites"]["north"]
        assert (north["has_model"], north["connected"]) == (True, False)
        assert codes(server) == [("not-running", None), ("site-halted", "north")]
        maintenance.resume(ward.config)
        ward.pass_round(times + 1, rows(range(10)))
        one_turn(server, ward)
        one_turn(server)
        assert results() == (times, ward.status()["epsilon"], ward.status()["delta"])
        assert results()[1] == 1000 * (1 + times)
    assert "Resumptions of <bdi>north</bdi>: 2." in (server.folder / "report.html").read_text("utf-8")
    upkeep.withdraw(server, "north", [1])
    upkeep.retrain(server)
    assert (results()[0], status(server)["sites"]["north"]["has_model"]) == (2, False)


def test_a_changed_study_is_an_alert_until_the_server_has_started_with_it(server):
    def changed(old, new):
        path.write_text(text.replace(old, new))
        return load_config(server.path)

    text = (path := server.folder / "study.yaml").read_text()
    one_turn(server)
    with running(server, -60):
        assert codes(server) == []
        longer = changed("period:", "rounds: 9\nperiod:")
        assert codes(longer) == [("settings-changed", None)]
        one_turn(longer)
        assert codes(longer) == []
    assert "Restore the study" in status(changed("max: 100", "max: 120"))["alerts"][-1]


@pytest.mark.parametrize("comes", [True, False])
def test_no_site_is_blamed_until_it_has_had_time_to_connect(server, monkeypatch, comes):
    host, record, seen = RealHost(server), HealthWriter(server.folder / "health"), []
    session = mock.Mock(ended=threading.Event(), **{"grid.get_nodes.return_value": []})
    monkeypatch.setattr(time, "monotonic", lambda: len(seen) * host.patience * 0.6)

    def run(grid, admit, rest):
        host._grid, host._admit = grid, admit
        next(host.turns())
        for turn in range(3):
            host.site_states["north"].connected = comes and turn > 0
            rest(0)
            seen.append("starting" in record.health.troubles)
        session.ended.set()

    host.run = run
    record.report("starting", "starting")
    with pytest.raises(Failure):
        server_process._serve(host, session, mock.Mock(), record, 1)
    assert seen == [True, not comes, False]


def test_only_a_new_model_is_announced(ward, server, caplog):
    ward.pass_round(1, rows(range(30)))
    one_turn(server, ward)
    host = RealHost(server)
    with caplog.at_level("INFO", "server"):
        caplog.clear()
        host.catch_up()
        host.site_states["north"].resumed = {1}
        host.catch_up()
    assert caplog.text.count("A new model") == 1


def test_a_certificate_near_its_end_raises_an_alert(server):
    left = credentials.expiries(server.folder / "server.crt")[0] - server.study.start.timestamp()
    for days, raised in ((61, False), (59, True)):
        with running(server, left - days * 86400):
            assert (("certificate-ending", None) in codes(server)) == raised


def test_a_thread_that_computes_gives_signs_of_life_and_one_that_blocks_gives_none(tmp_path, monkeypatch):
    monkeypatch.setattr(server_process, "PULSE_SECONDS", 0.01)
    signs, enough = [], threading.Event()

    def check(record):
        signs.append(record.health.alive)
        if len(signs) > 20 and len(set(signs[-20:])) == 1:
            enough.set()

    with server_process.pulsing(HealthWriter(tmp_path / "health"), [check]):
        assert enough.wait(120)
        wait_until(lambda before=signs[-1]: signs[-1] > before)


@pytest.mark.parametrize(
    ("requests", "several"),
    [("aaaa", False), ("aabbccddee", False), ("aababb", False), ("ababa", True), ("abab.aaa", False)],
)
def test_only_processes_that_keep_taking_turns_are_two_copies(requests, several):
    """A letter is a process's request, and a full stop its farewell."""
    callers = _Callers()
    for process in requests:
        callers.note(process, leaving=process == ".")
    assert callers.several == several
    with mock.patch.object(time, "monotonic", return_value=time.monotonic() + 61):
        assert not callers.several


def test_the_sites_get_a_chosen_model_until_the_newest_is_chosen_or_it_saw_a_withdrawal(ward, server, capsys):
    def served():
        one_turn(server, ward)
        found = status(server)
        assert found["sites"]["north"]["has_model"]
        return (
            [r for _, r in sorted(load_model(ward.folder).releases)],
            found["chosen_model"],
            found["models"],
        )

    server.path.write_text(server.path.read_text() + "keep_models: 2\n")
    server = load_config(server.path)
    for round in (1, 2, 3):
        ward.pass_round(round, rows(range(round * 30, round * 30 + 30)))
        assert served()[:2] == (list(range(1, round + 1)), None)
    with pytest.raises(InputError, match=r"no model of that round. It has: 2, 3\."):
        commands.model(server.path, 1)
    commands.model(server.path, 2)
    assert not status(server)["sites"]["north"]["has_model"]
    ward.pass_round(4, rows(range(200, 230)))
    assert served() == ([1, 2], 2, [3, 4])
    commands.status(server.path)
    assert "rounds 3, 4. The sites get that of round 2" in capsys.readouterr().out
    commands.model(server.path, newest=True)
    assert served() == ([1, 2, 3, 4], None, [3, 4])

    commands.model(server.path, 3)
    upkeep.withdraw(server, "north", [4])
    assert served() == ([1, 2, 3], 3, [3])
    upkeep.withdraw(server, "north", [1])
    with pytest.raises(InputError, match="saw a withdrawn release"):
        commands.model(server.path, 3)
    assert run_here("dpvger", "server", "withdraw", server.path, "north", "--round", "1", "--yes") == 0
    assert "that you chose for the sites had seen them" in capsys.readouterr().out
    assert [sorted(load_model(it).releases) for it in server.folder.glob("models/*")] == [
        [("north", 2), ("north", 3)]
    ]
    assert served() == ([2, 3], None, [3])


def test_a_site_scores_a_labelled_file_of_its_own_that_has_no_ids(ward, server, tmp_path, capsys):
    ward.pass_round(1, rows(range(200)))
    one_turn(server, ward)
    (own := tmp_path / "own.csv").write_text(
        "age,sex,outcome\n21,F,home\n75,F,readmitted\n22,M,home\n40,F,?\n"
    )
    assert run_here("dpvger", "site", "score", ward.folder, own, "--json") == 0
    out, err = capsys.readouterr()
    assert {label: each["records"] for label, each in json.loads(out)["labels"].items()} == {
        "home": 2,
        "readmitted": 1,
    }
    assert (json.loads(out)["auc"], "dropped 1 row" in err, ward.files()) == (1, True, [])
    own.write_text("age,sex,outcome\n")
    assert run_here("dpvger", "site", "score", ward.folder, own) == 2


def test_a_site_that_is_off_the_line_to_close_a_round_is_not_silent(ward, server):
    def silent(heard, now):
        own = SiteState(heard=server.study.start.timestamp() + heard, quiet=1500).saved()
        State(sites={"north": own}).save(server.folder)
        with running(server, now):
            return ("site-silent", "north") in codes(server)

    assert [silent(2000, now) for now in (2050, 2110, 3590, 3650, 3700)] == [True, False, False, False, True]
    assert silent(1000, 2110)


def test_the_status_says_when_a_site_last_answered_and_the_check_fails_on_any_alert(ward, server, capsys):
    ward.tick()
    assert run_here("dpvger", "server", "status", server.path) == 0
    assert run_here("dpvger", "server", "status", server.path, "--check") == 1
    assert "is not running [not-running]" in capsys.readouterr().out
    with running(server, -60):
        assert codes(server) == []
    with running(server):
        assert "north has never answered" in status(server)["alerts"][0]
        one_turn(server, ward)
        assert run_here("dpvger", "server", "status", server.path, "--check") == 0
    assert "2030-01-01T00:01:00+00:00" in capsys.readouterr().out
    with running(server, 3600):
        assert codes(server) == [("site-silent", "north")]
    with running(server):
        one_turn(server)
        assert "has not answered since 2030-01-01T00:01:00" in status(server)["alerts"][0]
