"""`dpvger compare` for the manual's tables: python -m benchmarks.comparison SCENARIO [--seeds 3]"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.results import record, stored
from dpvger.base import console


def main(scenario: str, seeds: int = 3) -> None:
    with tempfile.TemporaryDirectory() as out:
        options = [f"--seeds={seeds}", "--backend=local", f"--out={out}"]
        subprocess.run([sys.executable, "-m", "dpvger", "compare", scenario, *options], check=True)
        results = json.loads(Path(out, "comparison.json").read_text("utf-8"))
    metric = results["metric"]
    for name in stored().get(f"compare-{scenario}", {}).get("rows", ()):
        own = results["methods"][name]
        lead = own.get("lead", {}).get(metric, {})
        figures = own[metric]["mean"], own["ece"]["mean"], lead.get("mean"), lead.get("margin")
        record(f"compare-{scenario}", name, *figures)


if __name__ == "__main__":
    console.run(main)
