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

from tests.server.simulate.test_secure_sum import SUM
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


def assert_as_without_ray(path, out):
    assert simulate(path, out.with_name("local"), "--reproducible") == 0
    assert releases(out) == releases(out.with_name("local"))
    assert results(out) == results(out.with_name("local"))
    assert sum(site["used"] for site in results(out)["sites"].values()) == 4000


def test_workers_last_on_logical_gpus_and_a_killed_one_costs_nothing(tmp_path):
    report = run_script("place_and_retry", path := toy.scenario(tmp_path, aggregation=SUM))
    *on_gpus, light = report["first"]
    assert (sorted(gpus for _, gpus in on_gpus), light[1]) == ([[0], [1]], [])
    assert sorted(report["second"][:2]) == sorted(on_gpus)
    assert (tmp_path / "killed on a GPU").exists()
    assert report["third"][0][1] in ([0], [1])
    assert [gpus for _, gpus in report["messages"]] == [[], [], []]
    assert "asks for 3, but 2" in report["refusal"]
    assert (tmp_path / "killed").exists()
    assert_as_without_ray(path, tmp_path / "run")


def test_a_cluster_with_no_shared_disk_loses_a_node_in_the_middle_of_a_sum(tmp_path):
    report = run_script("lose_a_node", path := toy.scenario(tmp_path, aggregation=SUM), sys.executable)
    assert report["alive"] == {"10.77.0.1": True, "10.77.0.2": False}
    assert_as_without_ray(path, tmp_path / "run")
