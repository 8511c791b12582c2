"""What test_ray.py runs inside a network namespace. No step here depends on how fast another is."""

import json
import os
import runpy
import signal
import subprocess
import sys
import time
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from dpvger import InputError
from server.scenarios.scenario import Resources, load_scenario
from server.scenarios.sources import load_stream
from server.service.reaper import reaper
from server.simulate.backend import RayBackend, Step, joined_ray, private_ray, wanted_by
from server.simulate.consortium import Consortium
from server.simulate.simulation import simulate
from sites.core.store import DISK
from tests.support.commands import wait_until

HEAD, SECOND = "10.77.0.1", "10.77.0.2"  # The ends of a cable between two namespaces that have no other.


def hang_in_round_2(path, *flags):
    """The command as a script would start it in the background: with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    pass_round = Consortium.pass_round

    def hang(self, round):
        if round == 2:
            Path(path).with_name("hanging").touch()
            for _ in range(6000):
                time.sleep(0.1)
        pass_round(self, round)

    Consortium.pass_round = hang
    sys.argv = ["simulate", path, *flags]
    runpy.run_module("server.simulate", run_name="__main__")


def run_with(ray, path, afterwards, copies=False):
    """A run in which the worker calls `afterwards(site, result)` at the end of each step."""

    def then(work, folder, *rest):
        afterwards(folder.name, result := work(folder, *rest))
        return result

    class Watched(RayBackend):
        def run(self, steps, disk):
            return super().run([replace(each, work=partial(then, each.work)) for each in steps], disk)

    scenario = load_scenario(path)
    backend = nullcontext(Watched(ray, wanted_by(scenario), copies))
    simulate(scenario, load_stream(scenario, path), path.with_name("run"), backend, reproducible=True)


def sends_a_share(result):
    return bool(result and result.content["dpvger"].get("releases"))


def first_time(mark):
    with suppress(FileExistsError):
        mark.touch(exist_ok=False)
        return True
    return False


def place_and_retry(path):
    path = Path(path)

    def place(meeting, folder, disk, device):
        """With a `meeting`, it returns only once both steps on GPUs are running."""
        import ray

        if meeting and folder.name != "light":
            path.with_name(f"{meeting}-{folder.name}").touch()
            wait_until(lambda: len(list(path.parent.glob(f"{meeting}-*"))) == 2)
        if (meeting, folder.name) == ("third", "a") and first_time(path.with_name("killed on a GPU")):
            os.kill(os.getpid(), signal.SIGKILL)
        return [os.getpid(), list(map(int, ray.get_gpu_ids()))]

    def die_once(site, result):
        if site == "north" and sends_a_share(result) and first_time(path.with_name("killed")):
            os.kill(os.getpid(), signal.SIGKILL)

    with private_ray(gpus=2) as ray:
        backend = RayBackend(
            ray, {"a": Resources(cpus=0.5), "b": Resources(cpus=0.5), "light": Resources(gpus=0)}
        )
        report = {}
        for meeting in ("first", "second", "third", ""):
            steps = [Step(Path(site), partial(place, meeting), bool(meeting)) for site in ("a", "b", "light")]
            report[meeting or "messages"] = list(backend.run(steps, DISK))
        try:
            RayBackend(ray, {"a": Resources(gpus=3)})
        except InputError as error:
            report["refusal"] = str(error)
        run_with(ray, path, die_once)
    return report


def lose_a_node(path, python):
    """Two nodes, started as docs/how-to/simulate.md says. Neither sees the run's folder.

    The second has a network namespace of its own. It dies, whole, with a masked share in hand.
    """
    path = Path(path)
    path.with_name("run").mkdir()

    def die_with_the_second_node(site, result):
        assert not os.listdir(path.with_name("run"))
        node = os.environ["TEST_NODE"]
        if sends_a_share(result):
            path.with_name(f"node-{node}").touch()
            wait_until(lambda: len(list(path.parent.glob("node-*"))) == 2)
            if node == "second":
                started = psutil.Process(int(path.with_name("second.pid").read_text()))
                for process in [started, *started.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        if process.pid != os.getpid():
                            process.kill()
                os.kill(os.getpid(), signal.SIGKILL)

    def wired(end, address):
        return f"ip link set lo up; ip address add {address}/24 dev {end}; ip link set {end} up"

    with reaper() as (home, mark):
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "HOME": str(home),
            "PYTHONPATH": os.getcwd(),
            "RAY_USAGE_STATS_REPORT_URL": "file:///dev/null",
            "RAY_health_check_period_ms": "1000",
        }

        def start(node, apart, before, *flags):
            script = f'{before}; mount -t tmpfs none "$0"; exec "$@"'
            command = [
                "unshare",
                apart,
                "sh",
                "-ec",
                script,
                path.with_name("run"),
                Path(python).with_name("ray"),
            ]
            command += ["start", "--block", "--num-cpus=1", "--disable-usage-stats", *flags]
            with (home / node).open("w") as log:
                variables = {**os.environ, **mark, **settings, "TEST_NODE": node}
                process = subprocess.Popen(command, env=variables, stdout=log, stderr=log)
            wait_until(lambda: "will now block" in (home / node).read_text() or process.poll() is not None)
            assert process.poll() is None, (home / node).read_text()
            return process

        cable = f"ip link add head type veth peer name second; {wired('head', HEAD)}"
        cable += f"; ip address add {HEAD} dev lo"  # The cable goes when the second namespace does.
        flags = ["--head", f"--node-ip-address={HEAD}", "--include-dashboard=false", f"--temp-dir={home}"]
        start("head", "-m", cable, *flags)
        moved = f"nsenter -t {os.getpid()} -n ip link set second netns $$; {wired('second', SECOND)}"
        second = start("second", "-mn", moved, f"--address={HEAD}:6379", f"--node-ip-address={SECOND}")
        path.with_name("second.pid").write_text(str(second.pid))
        with joined_ray(f"{HEAD}:6379") as ray:
            run_with(ray, path, die_with_the_second_node, copies=True)
            wait_until(lambda: not all(node["Alive"] for node in ray.nodes()))  # The run may end sooner.
            return {"alive": {node["NodeManagerAddress"]: node["Alive"] for node in ray.nodes()}}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
