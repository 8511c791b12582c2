"""The demo's whole command against another checkout's, and then its learning against DP-FedAvg's.

python -m benchmarks.demo_speed CHECKOUT [--turns 2]

Runs are seeded, so both versions must make the same releases, and their accuracies compare like with like.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import fedavg_speed
from benchmarks.results import record
from dpvger import load_release
from dpvger.base import console
from dpvger.base.machine import SPARE_THREADS

HERE = Path(__file__).parents[1]
# Each version chooses its own threads, as it does for a user.
THREADS = ("OMP_NUM_THREADS", "OMP_WAIT_POLICY", "OPENBLAS_NUM_THREADS", SPARE_THREADS)


def demo(checkout: Path, backend: str) -> tuple[float, float, dict[str, str]]:
    """Seconds from start to exit, the final accuracy, and each release's hash."""
    variables = {name: value for name, value in os.environ.items() if name not in THREADS}
    with tempfile.TemporaryDirectory() as out:
        command = [
            sys.executable,
            "-m",
            "server.simulate",
            "scenarios/three_hospitals.yaml",
            "--reproducible",
        ]
        start = time.perf_counter()
        run = subprocess.run(
            [*command, "--backend", backend, "--out", out],
            cwd=checkout,
            env={**variables, "PYTHONPATH": str(checkout)},
            capture_output=True,
            text=True,
        )
        seconds = time.perf_counter() - start
        if run.returncode:
            raise SystemExit(f"The demo of {checkout} failed:\n{run.stderr}")
        accuracy = json.loads(Path(out, "results.json").read_text())["final"]["accuracy"]
        return (
            seconds,
            accuracy,
            {path.name: load_release(path).sha256 for path in Path(out, "releases").iterdir()},
        )


def main(checkout: Path, turns: int = 2) -> None:
    """CHECKOUT holds an earlier version, as after: git worktree add CHECKOUT 77b448d"""
    runs = {
        "Earlier, on Ray": (checkout.resolve(), "ray"),
        "This, on Ray": (HERE, "ray"),
        "This, --backend local": (HERE, "local"),
    }
    found = [[demo(*run) for run in runs.values()] for _ in range(turns)]
    best = [min(own, key=lambda each: each[0]) for own in zip(*found, strict=True)]
    record("demo", "seconds", *(seconds for seconds, _, _ in best[1:]))
    before, _, releases = best[0]
    rows = [
        [
            name,
            f"{seconds:.1f}",
            f"{seconds / before:.2f}",
            f"{accuracy:.2%}",
            "same" if own == releases else "OTHER",
        ]
        for name, (seconds, accuracy, own) in zip(runs, best, strict=True)
    ]
    console.show_table(["Demo", "Seconds", "Over the earlier", "Accuracy", "Releases"], rows)
    fedavg_speed.main()


if __name__ == "__main__":
    console.run(main)
