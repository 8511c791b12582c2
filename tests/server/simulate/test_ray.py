"""The real Ray, each time in a network namespace that has only loopback."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from tests.server.simulate.test_simulation import committed, releases, results, simulate
from tests.support import toy
from tests.support.commands import ROOT, alive, environment, line, loopback_only, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not loopback_only(), reason="needs `unshare` and `ip` for a network namespace"),
]


def run_script(name, *arguments):
    """Runs a function of on_ray.py, and returns what it reports."""
    command = [*loopback_only(), *line("tests.server.simulate.on_ray", name, *arguments)]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return json.loads(run.stdout.splitlines()[-1])


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_whole_run_is_quiet_keeps_to_loopback_and_leaves_home_alone(tmp_path):
    trace, home = tmp_path / "trace", tmp_path / "home"
    home.mkdir()
    tracing = ["strace", "-f", "--seccomp-bpf", "-e", "trace=bind,connect,sendto", "-s", "0", "-o", trace]
    command = [*loopback_only(), *tracing, *line("server.simulate", toy.scenario(tmp_path))]
    clean = {
        name: value for name, value in environment(HOME=str(home)).items() if not re.match("RAY_|FLWR_", name)
    }
    run = subprocess.run(command, cwd=tmp_path, env=clean, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert results(tmp_path / "runs/toy")["final"]["accuracy"] > 0.9
    assert not re.search(r"INFO|WARNING|pid=", run.stdout + run.stderr)
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text()))
    assert "127.0.0.1" in {address.removeprefix("::ffff:") for address in addresses}
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert not list(home.rglob("*ray*"))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_leaves_no_process_and_resumes(tmp_path, stop):
    path, out = toy.scenario(tmp_path), tmp_path / "run"
    command = [*loopback_only(), *line("tests.server.simulate.on_ray", "hang_in_round_2", path, "--out", out)]
    with (tmp_path / "log").open("w") as log:
        run = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, process_group=0)
    try:
        wait_until(lambda: (tmp_path / "hanging").exists() or run.poll() is not None)
        children = psutil.Process(run.pid).children(recursive=True)
        started = " ".join(word for child in children for word in child.cmdline()[:3])
        (os.killpg if stop == signal.SIGINT else os.kill)(run.pid, stop)
        assert run.wait(120) == (1 if stop == signal.SIGINT else -stop), (tmp_path / "log").read_text()
    finally:
        run.kill()
    assert "raylet" in started
    assert not re.search(r"monitor\.py|dashboard\.py", started)
    wait_until(lambda: not alive(children))
    assert "Traceback" not in (tmp_path / "log").read_text()
    before = committed(out)
    assert simulate(path, out) == 0
    assert before
    assert before.items() < releases(out).items()


def test_fits_share_logical_gpus_side_by_side_and_a_killed_worker_is_retried(tmp_path):
    report = run_script("place_and_retry", toy.scenario(tmp_path))
    assert report["placed"] == {"a": [0.5, 1], "b": [0.5, 1], "c": [0, 0]}
    assert "asks for 2, but 1" in report["refusal"]
    assert (tmp_path / "killed").exists()
    assert sum(site["used"] for site in results(tmp_path / "run")["sites"].values()) == 4000


def test_a_cluster_that_loses_a_node_finishes_the_run(tmp_path):
    report = run_script("lose_a_node", toy.scenario(tmp_path), sys.executable)
    assert report["nodes used"] == 2
    assert releases(tmp_path / "run") == committed(tmp_path / "run")
    assert sum(site["used"] for site in results(tmp_path / "run")["sites"].values()) == 4000
