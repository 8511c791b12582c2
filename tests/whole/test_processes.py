"""One server, one SuperLink and one site as real processes, with further sites that the tests act out."""

import hashlib
import http.client
import json
import shutil
import socket
import subprocess
import threading
import time
from contextlib import closing, contextmanager

import httpx
import numpy as np
import psutil
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.message_pb2 import Message as MessageProto
from flwr.proto.message_pb2 import Metadata, ObjectTree
from flwr.proto.node_pb2 import Node

from dpvger import load_model
from dpvger.base.machine import NO_CALLS_HOME
from dpvger.federation import credentials, protocol
from dpvger.federation.monitoring import Health
from dpvger.release import parse_release
from server.operate import upkeep
from server.service.link.gateway import Gateway
from server.service.link.superlink import SuperLink
from sites.operate import maintenance
from sites.service.link import Fleet, Link
from tests.support.commands import alive, environment, line, run_here, wait_until
from tests.support.forgery import altered, release
from tests.support.rig import Rig, rows
from tests.support.ward import MARKER, holders

pytestmark = pytest.mark.slow
AGE = np.float32(73.31337)


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("rig")) as rig:
        rig.north, rig.round = rig.add_site("north", tap=True), 0
        rig.north.start()
        rig.north.says("is running")
        yield rig
        print(rig.logs())


@pytest.fixture
def rig(started):
    serve(started)
    return started


def serve(rig):
    if not rig.server.process or rig.server.process.poll() is not None:
        serving = rig.server.log.count("Serving")
        rig.server.start()
        rig.server.says("Serving", serving + 1)
    wait_until(lambda: standing(rig, "north")["connected"])


def standing(rig, name):
    return upkeep.status(rig.server.config)["sites"][name]


def begin_round(rig, text=None):
    rig.round += 1
    rig.north.drop(text or rows(range(rig.round * 20, rig.round * 20 + 20)))
    wait_until(lambda: not any((rig.north.folder / "inbox").glob("*.csv")))
    rig.close_intake(rig.round)
    wait_until(lambda: rig.round in rig.north.receipts())


def end_round(rig):
    rig.open_round(rig.round + 1)
    wait_until(lambda: not rig.north.files())


def north_has_its_model(rig):
    path = rig.north.folder / "model.safetensors"
    return path.exists() and ("north", rig.round) in load_model(path).releases


def the_study_goes_on(rig):
    begin_round(rig)
    end_round(rig)
    return wait_until(lambda: north_has_its_model(rig))


def client(rig, name, admit=True, certificate=None):
    key, public = rig.folder / f"{name}.key", rig.folder / f"{name}.pub"
    credentials.write_site_key(key, public)
    if admit:
        upkeep.admit(rig.server.config, name, public)
    trust = credentials.trusting(certificate or rig.server.folder / "server.crt")
    return Fleet(rig.address, trust, credentials.load_private_key(key))


@contextmanager
def acting(client, releases=(), kind=Link):
    """A site that sends `releases`, whatever it is asked."""

    def answer(message):
        fields = {"status": "ok", "releases": list(releases), "more": False}
        return Message(RecordDict({protocol.RECORD: ConfigRecord(fields)}), reply_to=message)

    link = kind(client, answer, 0.2)
    thread = threading.Thread(target=link.run, daemon=True)
    thread.start()
    try:
        yield link
    finally:
        link.stop.set()
        thread.join(120)


def test_a_server_that_asks_for_more_budget_a_seed_or_a_refit_changes_nothing(started, tmp_path):
    rig, north = started, started.north
    rig.server.kill()
    begin_round(rig)
    end_round(rig)
    north.drop(rows(range(9000, 9020)))
    wait_until(lambda: not any((north.folder / "inbox").iterdir()))
    receipts, study = north.receipts(), rig.server.config.study
    terms = json.dumps({**study.terms(), **study.calendar_terms()})
    wishes = {"epsilon": 1e9, "seed": 1, "reproducible": True, "refit": True, "retention": 99, "ended": 99}
    record = ConfigRecord({"version": protocol.VERSION, "study": terms, "have": [], **wishes})
    with own_server(rig, tmp_path) as grid:
        [node] = wait_until(grid.get_node_ids)
        asked, *others = (
            ask(grid, node, kind, record) for kind in (protocol.RELEASES, "train", "query.refit")
        )
    sent = asked.content[protocol.RECORD]["releases"]
    assert [hashlib.sha256(data).hexdigest() for data in sent] == list(receipts.values())
    assert [reply.error.reason for reply in others] == ["failed", "failed"]
    assert north.receipts() == receipts
    begin_round(rig)
    end_round(rig)
    header = parse_release(north.ask(lambda ledger: ledger.release(rig.round)), "the ledger").header
    assert (header.epsilon, header.private) == (north.config.settings.privacy.epsilon, True)


@contextmanager
def own_server(rig, scratch):
    """A real SuperLink and gateway, whose grid is the test's to use."""
    link, folder = SuperLink(scratch, rig.mark), rig.server.folder
    gateway, (host, port) = Gateway(link.trust), rig.address.split(":")
    with (
        socket.create_server((host, int(port))) as listener,
        gateway.serving(listener, folder / "server.crt", folder / "server.key"),
        link.session() as session,
    ):
        keys = [key for key, site in rig.server.config.admitted(print).items() if site == "north"]
        session.register(keys)
        gateway.admitted, gateway.nodes, gateway.upstream = keys, session.nodes, session.url
        yield session.grid


def ask(grid, node, kind, record):
    while True:
        grid.get_node_ids()
        sent = grid.push_messages([Message(RecordDict({protocol.RECORD: record}), node, kind)])
        [reply] = wait_until(lambda sent=sent: grid.get_node_ids() and grid.pull_messages(sent))
        if reply.has_content() or reply.error.reason == "failed":
            return reply


def test_a_site_keeps_its_calendar_without_the_server_and_no_marker_leaves_or_stays(started):
    rig, first = started, started.round + 1
    rig.server.kill()
    marked = rows(range(10)) + f'{MARKER},{AGE},F,home\np11,{MARKER},M,home\np12,"{MARKER},{MARKER}\n'
    (rig.north.folder / "inbox" / f"{MARKER}.part").write_text(marked)
    rig.north.drop(f"{MARKER}\n{MARKER}\n", f"{MARKER}.csv")
    begin_round(rig, marked)
    assert holders(rig.north.folder / "records", AGE.tobytes())
    end_round(rig)
    for _ in range(2):
        begin_round(rig)
        end_round(rig)
    assert first not in rig.library("north")
    serve(rig)
    wait_until(lambda: north_has_its_model(rig))
    assert rig.library("north").keys() == rig.north.receipts().keys()
    sent, tapped = rig.library("north")[first].read_bytes(), (rig.folder / "north.tap").read_bytes()
    assert sent[:1000] in tapped or sent[-1000:] in tapped  # A long reply travels in pieces.
    assert holders(rig.folder, MARKER, str(AGE)) == []
    assert holders(rig.north.folder / "records", AGE.tobytes()) == []
    assert MARKER.lower() not in rig.logs().lower()


def test_no_byte_leaves_a_site_from_before_its_fit_until_the_end_of_its_round(rig):
    north = rig.north
    [forker] = [each for each in north.family() if each.ppid() == north.process.pid]
    forker.suspend()  # So the fit cannot end.
    rig.round += 1
    rig.close_intake(rig.round)
    wait_until(lambda: not (north.family()[0].net_connections() or rig.relay.connections))
    carried = rig.relay.carried
    forker.resume()
    wait_until(lambda: rig.round in north.receipts())
    committed = time.time()
    wait_until(lambda: Health.read(north.folder / "health").alive > committed + 1)
    assert (rig.relay.carried, rig.round in rig.library("north")) == (carried, False)
    end_round(rig)
    wait_until(lambda: rig.round in rig.library("north"))


def test_only_the_fleet_calls_are_within_reach_and_nothing_else_listens(rig):
    trust = credentials.trusting(rig.server.folder / "server.crt")
    host, port = rig.address.split(":")
    control = "v1/control/list-nodes"
    for path in (control, f"v1/fleet/../../{control}", "v1/fleet/..%2Fcontrol%2Flist-nodes", "docs"):
        with closing(http.client.HTTPSConnection(host, int(port), context=trust)) as connection:
            connection.request("POST", f"/{path}", b"", {"content-type": "application/protobuf"})
            assert connection.getresponse().status == 404
    with client(rig, "curious") as curious, pytest.raises(httpx.HTTPStatusError, match="404"):
        curious.RegisterNode(fleet.RegisterNodeFleetRequest())

    def listening(party):
        found = [each for process in alive(party.family()) for each in process.net_connections()]
        return sorted(each.laddr.ip for each in found if each.status == psutil.CONN_LISTEN)

    assert listening(rig.server) == ["127.0.0.1", "127.0.0.1"]
    assert not any(each.status == "LISTEN" for each in rig.north.family()[0].net_connections())
    assert NO_CALLS_HOME.items() <= rig.superlink().environ().items()
    assert not any("superexec" in process.name() for process in rig.server.family())


def test_an_unknown_key_and_a_wrong_certificate_are_refused(rig, caplog):
    credentials.write_certificate(rig.folder / "other.crt", rig.folder / "other.key", ["127.0.0.1"])
    stranger, misled = client(rig, "stranger", False), client(rig, "misled", True, rig.folder / "other.crt")
    with acting(stranger, [release("stranger", 1)]), acting(misled, [release("misled", 1)]):
        wait_until(lambda: "not admitted this site's key" in caplog.text)
        wait_until(lambda: "certificate is refused" in caplog.text)
    assert (rig.library("stranger"), rig.library("misled")) == ({}, {})


def test_forged_non_finite_and_oversized_releases_are_refused_while_the_study_goes_on(rig):
    own = release("rogue", 1)
    bad = [release("north", 999), altered(own, float("nan")), altered(own, private=False), b"\x80\x04K\x01."]
    rogue = client(rig, "rogue")
    with acting(rogue, [*bad, release("rogue", 2)]) as link:
        wait_until(lambda: standing(rig, "rogue")["refused"] == len(bad) and rig.library("rogue"))
        other = Metadata(
            src_node_id=link._node.node_id ^ 1, reply_to_message_id="0" * 64, message_id="1" * 64
        )
        push = fleet.PushMessagesRequest(
            node=Node(node_id=link._node.node_id),
            messages_list=[MessageProto(metadata=other)],
            message_object_trees=[ObjectTree(object_id="1" * 64)],
        )
        with pytest.raises(httpx.HTTPStatusError, match="400"):
            rogue.PushMessages(push)
        assert oversized(rig, rogue) == 413
        assert the_study_goes_on(rig)
    assert (list(rig.library("rogue")), 999 in rig.library("north")) == ([2], False)
    for words in ("in the name of 'north'", "not finite", "marked not private", "oversized"):
        rig.server.says(words)
        assert rig.server.log.count(words) == 1


def oversized(rig, rogue):
    """The status that the headers of a request beyond the limit get, before any of its body is sent."""
    request = httpx.Request("POST", "https://127.0.0.1")
    rogue._interceptors[0].intercept(type("Context", (), {"request": request}), lambda context: None)
    host, port = rig.address.split(":")
    trust = credentials.trusting(rig.server.folder / "server.crt")
    with closing(http.client.HTTPSConnection(host, int(port), context=trust)) as connection:
        headers = {**request.headers, "content-length": str(protocol.OBJECT_BYTES + 1)}
        connection.request("POST", "/v1/fleet/push-object", headers=headers)
        return connection.getresponse().status


def test_a_site_that_stalls_in_mid_reply_holds_up_nobody_and_is_asked_again_when_it_reconnects(rig):
    slow, stalled, freed = client(rig, "slow"), threading.Event(), threading.Event()
    push = slow.PushObject

    def stall(request):
        if not freed.is_set():
            stalled.set()
            freed.wait(500)
            raise httpx.WriteError("cut")
        return push(request)

    slow.PushObject = stall
    with acting(slow, [release("slow", 1)]):
        try:
            wait_until(stalled.is_set)
            assert the_study_goes_on(rig)
            assert not rig.library("slow")
        finally:
            freed.set()
        wait_until(lambda: rig.library("slow"))


def test_a_running_server_withdraws_a_site_and_the_others_get_the_new_model(rig):
    assert the_study_goes_on(rig)
    model = rig.north.folder / "model.safetensors"
    with acting(client(rig, "leaver"), [release("leaver", 1)]):
        wait_until(lambda: ("leaver", 1) in load_model(model).releases)
        upkeep.withdraw(rig.server.config, "leaver", [])
        upkeep.retrain(rig.server.config)
        assert ("leaver", 1) not in load_model(rig.server.folder).releases
        wait_until(lambda: ("leaver", 1) not in load_model(model).releases)
    assert "leaver" not in json.loads((rig.server.folder / "results.json").read_text())["sites"]


def test_a_rotated_key_takes_over_without_a_restart_and_the_old_one_is_refused(rig):
    north = rig.north
    trust = credentials.trusting(north.folder / "server.crt")
    with Fleet(rig.address, trust, credentials.load_private_key(north.folder / "site.key")) as old:
        assert old.greet()["study"]["name"] == "wards"
        assert run_here("dpvger", "site", "rotate-key", north.folder) == 0
        upkeep.admit(rig.server.config, "north", north.folder / "site.pub", replace=True)
        the_study_goes_on(rig)
        with pytest.raises(httpx.HTTPStatusError, match="403"):
            old.greet()


def test_a_second_client_on_one_folder_is_refused(rig):
    second = subprocess.run(
        line("sites.client", rig.north.config.path), capture_output=True, env=environment()
    )
    assert (second.returncode, b"another client is using this folder" in second.stderr) == (2, True)


def test_no_process_outlives_a_kill_and_a_restored_folder_is_noticed_against_the_library(rig, tmp_path):
    """It leaves north halted, so it comes last."""
    north = rig.north
    maintenance.back_up(north.config, tmp_path / "ledger.sqlite")
    shutil.copy(north.folder / "witness.json", tmp_path)
    assert the_study_goes_on(rig)
    library, family = (
        {round: path.read_bytes() for round, path in rig.library("north").items()},
        north.family(),
    )
    assert len(family) >= 2
    north.kill()
    wait_until(lambda: not alive(family))
    for name in ("ledger.sqlite", "witness.json"):
        shutil.copy(tmp_path / name, north.folder)
    north.start()
    rig.server.says("north has stopped releasing")
    north.says("the server knows a release that this ledger does not")
    assert {round: path.read_bytes() for round, path in rig.library("north").items()} == library
    family = rig.server.family()
    assert len(family) >= 3
    rig.server.kill()
    wait_until(lambda: not alive(family))
