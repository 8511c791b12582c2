"""How a simulation scales: beside Flower's SecAgg+, over cores, over sites, and with sites that idle.

python -m benchmarks.scale hundred|thousand|cores|idle
"""

import json
import logging
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np
import psutil

from benchmarks.measure import measure
from benchmarks.results import record
from dpvger.base import console
from dpvger.base.files import Array
from server.core.index import Index
from server.scenarios.scenario import find_scenario, load_scenario
from server.scenarios.sources import load_stream
from server.simulate import simulation
from server.simulate.backend import LocalBackend, Step, T, backend_for, private_ray
from server.simulate.consortium import Consortium
from sites.core.store import Disk
from tests.support.commands import loopback_only

SHARES = 21  # With 20 neighbours, as on our ring.
SHORT = 4  # Rounds of Flower's, and of ours on one core. The first warms up.


def _now() -> list[float]:
    """The time, and the CPU seconds of this process and its children."""
    tree = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return [time.perf_counter(), sum(sum(each.cpu_times()[:2]) for each in tree)]


def ours(out: Path, name: str, backend: str, until: int, changes: list[str]) -> None:
    """A run for the other commands, which notes the end of each round. Unless 0, `until` cuts it short."""
    ends, after_turn = [], simulation._SimulatedHost.after_turn

    def noted(host: simulation._SimulatedHost, round: int) -> None:
        after_turn(host, round)
        ends.append(_now())
        (out / "ends.json").write_text(json.dumps(ends))
        if round == until:
            raise SystemExit

    scenario = load_scenario(path := find_scenario(name), changes)
    with mock.patch.object(simulation._SimulatedHost, "after_turn", noted):
        simulation.simulate(
            scenario, load_stream(scenario, path), out / "run", backend_for(scenario, backend)
        )


def flower(out: Path, size: int, rounds: int) -> None:
    """Flower's own simulation of SecAgg+, in which 100 clients send a ready vector. It learns nothing."""
    from flwr.client import NumPyClient
    from flwr.client.mod import secaggplus_mod
    from flwr.clientapp import ClientApp
    from flwr.common import ndarrays_to_parameters
    from flwr.server import LegacyContext, ServerConfig
    from flwr.server.strategy import FedAvg
    from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
    from flwr.serverapp import ServerApp
    from flwr.simulation import run_simulation

    class Client(NumPyClient):
        def fit(self, parameters: list[Array], config: object) -> tuple[list[Array], int, dict[str, float]]:
            return [np.full(size, 0.5, np.float32)], 1000, {}

    def noted(round: int, parameters: list[Array], config: object) -> None:
        if round and np.allclose(parameters[0], 0.5, atol=0.01):
            ends.append(_now())

    ends, server = [], ServerApp()
    start = ndarrays_to_parameters([np.zeros(1, np.float32)])
    everyone = {"min_fit_clients": 100, "min_available_clients": 100, "fraction_evaluate": 0}
    strategy = FedAvg(initial_parameters=start, evaluate_fn=noted, **everyone)
    workflow = DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(SHARES, SHARES // 2 + 1))
    server.main()(
        lambda grid, context: workflow(grid, LegacyContext(context, ServerConfig(rounds), strategy))
    )
    client = ClientApp(lambda context: Client().to_client(), mods=[secaggplus_mod])
    logging.getLogger("flwr").setLevel(logging.ERROR)
    with private_ray(gpus=0):  # Flower joins it. A Ray of Flower's would ask cloud metadata addresses.
        run_simulation(
            server, client, 100, backend_config={"client_resources": {"num_cpus": 1, "num_gpus": 0}}
        )
    if len(ends) != rounds:
        raise SystemExit("A round of SecAgg+ did not give the mean.")
    (out / "ends.json").write_text(json.dumps(ends))


class Run:
    """`ours` or `flower`, in a process and, where that is allowed, a network namespace of its own."""

    def __init__(self, command: str, *arguments: object, cores: int = 2) -> None:
        pinned = ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))]
        with tempfile.TemporaryDirectory() as folder:
            line = [sys.executable, "-m", "benchmarks.scale", command, folder, *arguments]
            self.cost = measure([*(loopback_only() or ()), *pinned, *line])
            self.ends = np.array(json.loads(Path(folder, "ends.json").read_text()))
            self.disk = sum(it.stat().st_size for it in Path(folder).rglob("*") if it.is_file()) / 1e9
            releases = Index(Path(folder, "run/releases")).load()
            generators = next(releases).generators.values() if command == "ours" else ()
            self.size = sum(array.size for each in generators for array in each.arrays.values())

    def round(self, last: int) -> np.ndarray:
        """The mean seconds and CPU seconds of rounds 2 to `last`."""
        return (self.ends[last - 1] - self.ends[0]) / (last - 1)


def hundred(until: int = 0) -> None:
    """`hundred_hospitals` on two cores, beside Flower on vectors of the same size, and on one core."""
    summed = Run("ours", "hundred_hospitals", "ray", until, "seed=0")
    theirs = Run("flower", summed.size, short := min(until or SHORT, SHORT))
    runs = {"sum": summed, "flower": theirs}
    for key, backend in ("one core", "ray"), ("no ray", "local"):
        runs[key] = Run("ours", "hundred_hospitals", backend, short, "seed=0", cores=1)
    # On Ray a round's time includes the next round's fits, so the last is shorter and is left out.
    rounds = {key: run.round((until or 11) if run is summed else short) for key, run in runs.items()}
    rows = []
    for key, run in runs.items():
        seconds, cpu = rounds[key]
        record("rounds", key, seconds, cpu, seconds / rounds["flower"][0], run.cost.gigabytes)
        rows.append([key, *(f"{it:.2f}" for it in (seconds, cpu, run.cost.gigabytes, run.disk))])
    record("sites", "hundred", summed.cost.seconds, summed.cost.gigabytes, summed.disk)
    console.show_table(["A round", "Seconds", "CPU seconds", "GB of memory (2.5)", "GB on disk (0.5)"], rows)
    one, local = (rounds[key][0] / summed.round(short)[0] for key in ("one core", "no ray"))
    console.show(
        f"Over Flower's time: {rounds['sum'][0] / rounds['flower'][0]:.2f} (at most 0.5). "
        f"Two cores over one: {one:.2f} (at least 1.7), or over one without Ray {local:.2f}. "
        f"A vector has {summed.size:,} values. The whole run took {summed.cost.seconds:.0f} s."
    )


def thousand(rounds: int = 24, plain: bool = False) -> None:
    """A table at 250 and at 1,000 sites, with a secure sum on the default schedule."""
    rows = []
    for sites in (250, 1000):
        summing = "null" if plain else "{kind: secure, colluders: 1}"
        run = Run("ours", "adult", "ray", 0, f"sites={sites}", f"rounds={rounds}", f"aggregation={summing}")
        record("sites", str(sites), *(figures := (run.cost.seconds, run.cost.gigabytes, run.disk)))
        each = 1000 * run.round(rounds) / sites
        rows.append([sites, *(f"{it:.2f}" for it in (*figures, *each))])
    heads = ["Sites", "Seconds", "GB of memory (4)", "GB on disk", "ms for a site's round", "CPU ms"]
    console.show_table(heads, rows)


@contextmanager
def _consortium(backend: str, *changes: str) -> Iterator[Consortium]:
    scenario = load_scenario(path := find_scenario("three_hospitals"), changes)
    with tempfile.TemporaryDirectory() as folder, backend_for(scenario, backend) as steps:
        yield Consortium(Path(folder), scenario, load_stream(scenario, path), steps, reproducible=False)


def cores(steps: int = 300) -> None:
    """Four sites that fit DP-GANs: in one process on one core, then on Ray. Round 1 warms up, untimed."""
    seconds = {}
    heavy = ["sites=4", "encoder=pixels", f"generator={{kind: dp-gan, steps: {steps}}}", "resources.gpus=0"]
    for backend in ("local", "ray"):
        with _consortium(backend, *heavy) as opened:
            opened.pass_round(1)
            start = time.perf_counter()
            for round in (2, 3):
                opened.pass_round(round)
            seconds[backend] = time.perf_counter() - start
    record("ratios", "cores", gain := seconds["local"] / seconds["ray"])
    console.show(f"One core {seconds['local']:.1f} s, Ray {seconds['ray']:.1f} s: {gain:.2f} (at least 1.6).")


def idle() -> None:
    """A round at a site with records, at one that owes an empty release, and at one that owes nothing."""
    seconds: dict[str, list[float]] = {}

    class Timed(LocalBackend):
        def run(self, steps: Sequence[Step[T]], disk: Disk) -> Iterator[T]:
            for step in steps:
                start = time.perf_counter()
                yield from super().run([step], disk)
                seconds.setdefault(step.folder.name, []).append(time.perf_counter() - start)

    waiting = "{name: idle, share: 0, retention: 9, release_every: 9}"
    owing = "{name: busy, share: 0.5, release_every: 1}, {name: empty, share: 0, release_every: 1}"
    with _consortium("local", f"sites=[{owing}, {waiting}]") as opened:
        opened.backend = Timed({})
        for round in range(1, 5):
            opened.pass_round(round)
    rows = []
    for name, own in seconds.items():
        record("ratios", name, ratio := median(own) / median(seconds["busy"]))
        rows.append([name, f"{ratio:.2%}"])
    console.show_table(["Site", "Time for a round, against the busy site's"], rows)


if __name__ == "__main__":
    console.run(hundred, thousand, cores, idle, ours, flower)
