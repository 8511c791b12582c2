"""The paper's figure over 3 seeds, against our targets: python -m benchmarks.paper [--out DIR]"""

from pathlib import Path

import typer

from benchmarks.results import record
from dpvger.base import console
from dpvger.paper.curves import CURVES
from dpvger.paper.experiment import run_paper, show_runs

TARGETS = {"vger": (0.91, 1), "vcl": (0.15, 0.25), "dp_no_public_5": (0.85, 1), "gaussian_1": (0.97, 1)}


def main(out: Path = Path("runs/paper")) -> None:
    """Resumes like `python -m dpvger.paper --seeds 3`. Exits with 1 if any seed misses a target."""
    runs = run_paper(out, list(CURVES), 3)
    show_runs(runs)
    for name, seeds in runs.curves.items():
        finals = [each[-1] for each in seeds.values()]
        record("paper", name, sum(finals) / len(finals), *finals)
    rows = []
    for name, (low, high) in TARGETS.items():
        finals = [each[-1] for each in runs.curves[name].values()]
        verdict = "met" if all(low <= each <= high for each in finals) else "MISSED"
        rows.append([name, ", ".join(f"{each:.1%}" for each in finals), f"{low:.0%} to {high:.0%}", verdict])
    console.show_table(["curve", "final accuracy by seed", "target", ""], rows)
    raise typer.Exit(any(row[-1] != "met" for row in rows))


if __name__ == "__main__":
    console.run(main)
