"""The default run: accuracy, calibration, time, memory, and what is left without replay of old rounds.

python -m benchmarks.three_hospitals [--runs 3]
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import mean

import dpvger
from benchmarks.measure import measure
from benchmarks.results import record
from dpvger.base import console
from server.core.scoring import Scorer
from server.scenarios.scenario import find_scenario, load_scenario
from server.scenarios.sources import load_stream

TARGETS = {
    "accuracy": ("at least", 0.97),
    "calibration error": ("under", 0.03),
    "accuracy without replay of old rounds": ("under", 0.25),
    "gigabytes, all processes": ("under", 4),
}


def one_run(out: Path, seed: int, scorer: Scorer) -> dict[str, float]:
    cost = measure(
        [sys.executable, "-m", "server.simulate", "three_hospitals", "--out", out, f"--set=seed={seed}"]
    )
    final = json.loads((out / "results.json").read_text())["final"]
    newest = dpvger.train(
        [dpvger.load_release(path) for path in (out / "releases").glob("*-0005.safetensors")]
    )
    forgetful = scorer.score(newest, newest.study.labels)["accuracy"]
    figures = dict(zip(TARGETS, [final["accuracy"], final["ece"], forgetful, cost.gigabytes], strict=True))
    return {**figures, "forgetting": final["forgetting"], "seconds": cost.seconds}


def main(runs: int = 3) -> None:
    path = find_scenario("three_hospitals")
    stream = load_stream(load_scenario(path), path)
    scorer = Scorer(stream.study, stream.test)
    with tempfile.TemporaryDirectory() as folder:
        results = [one_run(Path(folder, str(seed)), seed, scorer) for seed in range(runs)]
    shown = ("forgetting", "accuracy without replay of old rounds", "gigabytes, all processes")
    record("forgetting", "mean", *(mean(each[name] for each in results) for name in shown))
    rows = []
    for name in results[0]:
        values = [each[name] for each in results]
        target = verdict = ""
        if name in TARGETS:
            side, bound = TARGETS[name]
            target, verdict = (
                f"{side} {bound}",
                "met" if (mean(values) < bound) == (side == "under") else "MISSED",
            )
        rows.append(
            [name, f"{mean(values):.4g}", ", ".join(f"{value:.4g}" for value in values), target, verdict]
        )
    console.show_table(["Figure", "Mean", "Runs", "Target", ""], rows)


if __name__ == "__main__":
    console.run(main)
