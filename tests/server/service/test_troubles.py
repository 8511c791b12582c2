"""Faults of a real server's process. The status must name each, blame no site, and pass once it is mended."""

import json
import shutil
import subprocess
from contextlib import contextmanager, suppress
from datetime import timedelta

import psutil
import pytest
import typer

from dpvger.errors import Failure
from dpvger.federation import credentials, monitoring
from server import admin
from server.operate import status
from server.service.link import superlink
from tests.support.commands import alive, wait_until
from tests.support.rig import Rig
from tests.whole.test_processes import acting, client

pytestmark = pytest.mark.slow
IMPATIENT_SERVER = """
from dpvger.base import console
from server.serve import run
from server.service.link import superlink

superlink.PROBE_SECONDS, superlink.STALL_SECONDS = 2, 4
console.run(run)
"""


def can_mount(folder):
    mounted = subprocess.run(["mount", "-t", "tmpfs", "tmpfs", folder], capture_output=True).returncode == 0
    return mounted and subprocess.run(["umount", folder]).returncode == 0


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    """A study that has begun, so that a silent site is an alert."""
    folder = tmp_path_factory.mktemp("rig")
    with Rig(folder, can_mount(folder), start="2020-01-01") as rig:
        rig.server.command[:2] = "-c", IMPATIENT_SERVER
        rig.server.start()
        rig.north = client(rig, "north")
        with acting(rig.north):
            yield rig
        print(rig.logs())


@pytest.fixture
def rig(started):
    shows(started)
    yield started
    shows(started)


def shows(rig, *codes, connected=True):
    """Waits for just these alerts, and returns their texts."""

    def found():
        found = status.read_status(rig.server.config)
        same = {each.code for each in found.alerts} == set(codes)
        return same and found.sites["north"].connected is connected and found

    return " ".join(each.text for each in wait_until(found).alerts)


@contextmanager
def suspended(process):
    process.suspend()
    try:
        yield
    finally:
        for each in alive([process]):
            each.resume()


def test_a_full_disk(rig, capsys):
    if not rig.server.folder.is_mount():
        pytest.skip("needs the right to mount a tmpfs")
    with rig.server.full_disk():
        assert "No space left" in shows(rig, "disk-full", "turn-failing", connected=None)
        with pytest.raises(typer.Exit):
            admin.status(rig.server.config.path, as_json=True, check=True)
        assert json.loads(capsys.readouterr().out)["sites"]["north"]["connected"] is False


def test_turns_that_fail_for_another_cause(rig):
    (chosen := rig.server.folder / "models/chosen.safetensors").parent.mkdir(exist_ok=True)
    chosen.write_bytes(b"damaged")
    assert "chosen.safetensors: is not a dpvger model" in shows(rig, "turn-failing", connected=None)
    admin.model(rig.server.config.path, newest=True)


def test_a_stalled_superlink_is_replaced(rig):
    with suspended(stalled := rig.superlink()):
        assert "the SuperLink" in shows(rig, "superlink-down", connected=None)
        shows(rig)
        assert not alive([stalled])


def test_a_stopped_server(rig, monkeypatch):
    with monkeypatch.context() as patch, suspended(psutil.Process(rig.server.process.pid)):
        patch.setattr(status, "STALL_SECONDS", 2)
        assert "no sign of life" in shows(rig, "stalled", connected=None)


def test_two_copies_of_a_site(rig):
    trust = credentials.trusting(rig.server.folder / "server.crt")
    copy = type(rig.north)(rig.address, trust, credentials.load_private_key(rig.folder / "north.key"))
    for name, each in (("one", rig.north), ("another", copy)):
        each._client.headers[monitoring.PROCESS_HEADER] = name
    with acting(copy):
        assert "north runs twice" in shows(rig, "site-duplicated")


def test_a_certificate_that_has_ended_is_the_cause_until_the_server_has_loaded_another(rig, monkeypatch):
    def restart():
        rig.server.stop()
        rig.server.start()

    files = [rig.server.folder / name for name in ("server.crt", "server.key")]
    sound = [shutil.copy(each, rig.folder) for each in files]
    monkeypatch.setattr(credentials, "LIFETIME", timedelta(days=-1))
    credentials.write_certificate(*files, ["127.0.0.1"])
    restart()
    assert "the certificate ended at" in shows(rig, "certificate-ended", connected=False)
    for pair in zip(sound, files, strict=True):
        shutil.copy(*pair)
    wait_until(lambda: monitoring.Health.read(rig.server.folder / monitoring.FILE).troubles)
    assert "Restart the server" in shows(rig, "certificate-ended", connected=False)
    restart()


@pytest.mark.parametrize(
    ("before", "fate"),
    [("os.kill(os.getpid(), signal.SIGSTOP)", "has stalled"), ("while time.process_time() < 3: pass", None)],
    ids=["stalled", "slow"],
)
def test_a_start_is_given_up_if_it_stalls_but_not_while_it_works(
    started, tmp_path, monkeypatch, before, fate
):
    (tmp_path / "sitecustomize.py").write_text(f"import os, signal, time\n{before}\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(superlink, "STALL_SECONDS", 2)
    reports = []
    with suppress(Failure), superlink.SuperLink(tmp_path, started.mark, reports.append).session():
        pass
    assert reports[0] == (fate and f"the SuperLink {fate}. The server is starting another.")
