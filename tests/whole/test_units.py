"""The systemd units under deploy/."""

import configparser
import shutil
import subprocess
import sys

import pytest

from tests.support.commands import ROOT, run_here


@pytest.fixture(params=["site", "server"])
def path(request):
    return ROOT / "deploy" / f"dpvger-{request.param}.service"


def test_a_unit_outlasts_a_child_pulls_in_what_it_waits_for_and_can_write_its_cache(path):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(path)
    service = unit["Service"]
    assert service["OOMPolicy"] == "continue"
    assert set(unit["Unit"]["After"].split()) <= set(unit["Unit"]["Wants"].split())
    assert f"XDG_CACHE_HOME=%C/{service['CacheDirectory']}" in service["Environment"].split()
    _, *command, file = service["ExecStart"].split()
    assert file.startswith(service["ReadWritePaths"])
    assert run_here("dpvger", *command, "--help") == 0


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_has_no_remark_on_a_unit(path, tmp_path):
    copy = tmp_path / path.name
    copy.write_text(path.read_text().replace("/opt/dpvger/.venv/bin/dpvger", sys.executable))
    ran = subprocess.run(["systemd-analyze", "verify", copy], capture_output=True, text=True)
    assert (ran.returncode, path.name in ran.stderr) == (0, False), ran.stderr
