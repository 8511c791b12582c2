"""What test_ray.py runs inside a network namespace. No step here depends on how fast another is."""

import json
import os
import runpy
import signal
import subprocess
import sys
import time
from contextlib import nullcontext, suppress
from pathlib import Path

import psutil

from dpvger import InputError
from dpvger.errors import Failure
from dpvger.measure.job import FitJob, Plan
from server.scenarios.scenario import Resources, load_scenario
from server.scenarios.sources import load_stream
from server.service.reaper import reaper
from server.simulate.backend import RayBackend, fit_on_worker, joined_ray, private_ray
from server.simulate.consortium import Consortium
from server.simulate.simulation import simulate
from tests.support import toy
from tests.support.commands import wait_until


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


def run_with(ray, path, task):
    scenario = load_scenario(path)
    wanted = {site.name: Resources(gpus=0) for site in scenario.sites}
    backend = nullcontext(RayBackend(ray, wanted, task))
    simulate(scenario, load_stream(scenario, path), path.with_name("run"), backend)


def place_and_retry(path):
    path = Path(path)

    def meet(job, resources, version):
        """Returns only once both fits on the GPU are running."""
        import ray

        if resources.gpus:
            path.with_name(f"at-{job.plan.site}").touch()
            wait_until(lambda: len(list(path.parent.glob("at-*"))) == 2)
        given = ray.get_runtime_context().get_assigned_resources()
        return json.dumps([given.get("GPU", 0), len(ray.get_gpu_ids())]).encode()

    def die_once(job, resources, version):
        if (job.plan.site, job.plan.round) == ("north", 2) and not path.with_name("killed").exists():
            path.with_name("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return fit_on_worker(job, resources, version)

    with private_ray(gpus=1) as ray:
        halves = RayBackend(ray, {"a": Resources(cpus=0.5), "b": Resources(cpus=0.5)}, meet)
        without = RayBackend(ray, {"c": Resources(gpus=0)}, meet)
        plan = {"study": toy.STUDY, "round": 1, "labels": (), "budget": toy.BUDGET, "generator": "gaussian"}
        fits = {
            site: backend.start(FitJob(Plan(site=site, **plan), toy.records(0)))
            for site, backend in {"a": halves, "b": halves, "c": without}.items()
        }
        report = {"placed": {site: json.loads(wait_until(fit.result)) for site, fit in fits.items()}}
        try:
            RayBackend(ray, {"a": Resources(gpus=2)})
        except InputError as error:
            report["refusal"] = str(error)
        run_with(ray, path, die_once)
    return report


def lose_a_node(path, python):
    """Two nodes, started as docs/how-to/simulate.md says. The second dies, whole, in the middle of a fit."""
    path = Path(path)

    def die_with_the_second_node(job, resources, version):
        node = os.environ["TEST_NODE"]
        path.with_name(f"node-{node}").touch()
        wait_until(lambda: len(list(path.parent.glob("node-*"))) == 2)
        if node == "second":
            started = int(path.with_name("second.pid").read_text())
            for process in [psutil.Process(started), *psutil.Process(started).children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    if process.pid != os.getpid():
                        process.kill()
            os.kill(os.getpid(), signal.SIGKILL)
        return fit_on_worker(job, resources, version)

    with reaper() as (home, mark):
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "HOME": str(home),
            "PYTHONPATH": os.getcwd(),
            "RAY_USAGE_STATS_REPORT_URL": "file:///dev/null",
            "RAY_health_check_period_ms": "1000",
        }

        def start(node, *flags):
            command = [
                Path(python).with_name("ray"),
                "start",
                "--block",
                "--num-cpus=1",
                "--disable-usage-stats",
            ]
            with (home / node).open("w") as log:
                variables = {**os.environ, **mark, **settings, "TEST_NODE": node}
                variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0" if node == "head" else "1"
                process = subprocess.Popen([*command, *flags], env=variables, stdout=log, stderr=log)
            wait_until(lambda: "will now block" in (home / node).read_text() or process.poll() is not None)
            assert process.poll() is None, (home / node).read_text()
            return process

        start(
            "head", "--head", "--node-ip-address=127.0.0.2", "--include-dashboard=false", f"--temp-dir={home}"
        )
        second = start(
            "second",
            "--address=127.0.0.2:6379",
            "--node-ip-address=127.0.0.3",
            "--min-worker-port=21000",
            "--max-worker-port=21999",
        )
        path.with_name("second.pid").write_text(str(second.pid))
        with joined_ray("127.0.0.2:6379") as ray:
            try:
                run_with(ray, path, die_with_the_second_node)
            except Failure as stop:  # Ray may use up the retries before it sees that the node is gone.
                print(stop)
                run_with(ray, path, fit_on_worker)
    return {"nodes used": len(list(path.parent.glob("node-*")))}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
