"""How a simulation scales: over sites and rounds, over cores, and with sites that have nothing to do.

python -m benchmarks.scale sites|cores|idle
"""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median
from typing import Annotated, Any
from unittest import mock

import typer

from benchmarks.measure import measure
from benchmarks.results import record
from dpvger.base import console
from dpvger.studies.calendar import Moment
from server.scenarios.scenario import Scenario, find_scenario, load_scenario
from server.scenarios.sources import Stream, load_stream
from server.simulate import simulation
from server.simulate.backend import backend_for
from server.simulate.consortium import Consortium


def mnist(*changes: str) -> tuple[Scenario, Stream]:
    path = find_scenario("three_hospitals")
    scenario = load_scenario(path, changes)
    return scenario, load_stream(scenario, path)


@contextmanager
def consortium(backend: str, *changes: str) -> Iterator[Consortium]:
    scenario, stream = mnist(*changes)
    with (
        tempfile.TemporaryDirectory() as folder,
        backend_for(scenario, backend) as fits,
        closing(Consortium(Path(folder), scenario, stream, fits, reproducible=False)) as opened,
    ):
        yield opened


def timed_run(out: Path, count: int, rounds: int) -> None:
    """One run on Ray, for `sites`. Writes each round's seconds at the sites and at the server."""
    times: list[dict[str, float]] = []
    turns = simulation._SimulatedHost.turns

    def timed(host: Any) -> Iterator[int]:
        start = time.perf_counter()
        for round in turns(host):
            middle = time.perf_counter()
            yield round
            times.append({"sites": middle - start, "server": time.perf_counter() - middle})
            start = time.perf_counter()

    scenario, stream = mnist(f"sites={count}", f"rounds={rounds}")
    with mock.patch.object(simulation._SimulatedHost, "turns", timed):
        simulation.simulate(scenario, stream, out / "run", backend_for(scenario, "ray"))
    (out / "times.json").write_text(json.dumps(times))


def sites(count: Annotated[int, typer.Option("--sites")] = 100, rounds: int = 20) -> None:
    """Memory, and whether a late round costs more than an early one."""
    with tempfile.TemporaryDirectory() as folder:
        cost = measure([sys.executable, "-m", "benchmarks.scale", "timed-run", folder, count, rounds])
        times = json.loads(Path(folder, "times.json").read_text())
        final = json.loads(Path(folder, "run/results.json").read_text())["final"]
        disk = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    totals = [each["sites"] + each["server"] for each in times]
    half = rounds // 2
    rows = [
        ["gigabytes, all processes", f"{cost.gigabytes:.2f}", "under 6"],
        [
            f"server, round {rounds} / round 2",
            f"{times[-1]['server'] / times[1]['server']:.2f}",
            "at most 1.3",
        ],
        [
            "median round, second half / first half",
            f"{median(totals[half:]) / median(totals[:half]):.2f}",
            "near 1",
        ],
        ["seconds", f"{cost.seconds:.0f}", ""],
        ["gigabytes on disk", f"{disk / 1e9:.2f}", ""],
        ["accuracy", f"{final['accuracy']:.3f}", ""],
    ]
    console.show_table([f"{count} sites x {rounds} rounds", "Measured", "Target"], rows)


def cores(steps: int = 300) -> None:
    """Four sites that fit DP-GANs: in one process on one core, then on Ray. Round 1 warms up, untimed."""
    import torch

    torch.set_num_threads(1)
    seconds = {}
    heavy = ["sites=4", "encoder=pixels", f"generator={{kind: dp-gan, steps: {steps}}}", "resources.gpus=0"]
    for backend in ("local", "ray"):
        with consortium(backend, *heavy) as opened:
            opened.pass_round(1)
            start = time.perf_counter()
            for round in (2, 3):
                opened.pass_round(round)
            seconds[backend] = time.perf_counter() - start
    record("ratios", "cores", seconds["local"] / seconds["ray"])
    rows = [
        [
            *(f"{each:.1f} s" for each in seconds.values()),
            f"{seconds['local'] / seconds['ray']:.2f}",
            "at least 1.6",
        ]
    ]
    console.show_table(["One core", "Ray", "Speed-up", "Target"], rows)


def idle() -> None:
    """A round at a site with records, at one that owes an empty release, and at one that owes nothing."""
    waiting = "{name: idle, share: 0, retention: 9, release_every: 9}"
    listed = f"[{{name: busy, share: 0.5}}, {{name: empty, share: 0}}, {waiting}]"
    with consortium("local", f"sites={listed}") as opened:
        seconds: dict[str, list[float]] = {site.setup.policy.name: [] for site in opened.sites}
        arrivals = mnist(f"sites={listed}")[1].arrivals
        for round in range(1, 5):
            for index, site in enumerate(opened.sites):
                start = time.perf_counter()
                if len(records := arrivals.at(index, round)):
                    site.deliver(str(round), records, round)
                site.advance(Moment(round, round - 1))
                site.advance(Moment(round, round))
                seconds[site.setup.policy.name].append(time.perf_counter() - start)
    rows = []
    for name, own in seconds.items():
        record("ratios", name, ratio := median(own) / median(seconds["busy"]))
        rows.append([name, f"{ratio:.2%}"])
    console.show_table(["Site", "Time for a round, against the busy site's"], rows)


if __name__ == "__main__":
    console.run(sites, cores, idle, timed_run)
