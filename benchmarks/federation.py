"""Compares `make federation` with the simulation of the same scenario. They should be within a point.

python -m benchmarks.federation
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path


def accuracy(out: Path, *command: str) -> float:
    subprocess.run([sys.executable, "-m", *command, "three_hospitals", "--out", out], check=True)
    return json.loads((out / "results.json").read_text())["final"]["accuracy"]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        real = accuracy(Path(folder, "federation"), "server.simulate.federation")
        simulated = accuracy(Path(folder, "simulation"), "server.simulate", "--backend", "local")
    print(
        f"\nfederation {real:.2%}, simulation {simulated:.2%}: {100 * abs(real - simulated):.2f} points apart"
    )
    sys.exit(abs(real - simulated) > 0.01)


if __name__ == "__main__":
    main()
