"""Time and memory of whole runs on a million rows and on 600,000 images, and on a quarter of each.

One site gets all records in one round, which is the worst case for memory.

python -m benchmarks.large_data [--scale 1]
"""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

from benchmarks.measure import measure
from benchmarks.results import record
from dpvger.base import console
from dpvger.data.named import DATA_SETS, fetch

MOST_GIGABYTES = 4
MOST_GROWTH = 4.8


def write_rows(folder: Path, count: int) -> dict:
    random = np.random.default_rng(0)
    labels = random.integers(0, 2, count)
    numbers = {f"n{index}": random.normal(50 + 3 * labels, 15).round(2) for index in range(10)}
    categories = {f"c{index}": random.choice(list("abcd"), count) for index in range(10)}
    table = pd.DataFrame({"patient": np.arange(count), "y": labels, **numbers, **categories})
    table.to_csv(folder / "rows.csv", index=False)
    columns = {name: {"min": 0, "max": 100} for name in numbers}
    columns |= {name: {"values": list("abcd")} for name in categories}
    data = {"source": "rows.csv", "label": "y", "labels": [0, 1], "patient": "patient", "columns": columns}
    return {"data": data, "encoder": "curves"}


def write_images(folder: Path, count: int) -> dict:
    with np.load(fetch(DATA_SETS["mnist"])) as mnist:
        rows = np.arange(count) % 60000
        np.savez(
            folder / "images.npz", images=mnist["train_images"][rows], labels=mnist["train_labels"][rows] % 2
        )
    return {"data": {"source": "images.npz", "labels": [0, 1]}, "encoder": "gradients"}


def cost_of(write: Callable[[Path, int], dict], count: int) -> tuple[float, float]:
    """CPU seconds and peak gigabytes."""
    with tempfile.TemporaryDirectory() as name:
        path = Path(name, "large.yaml")
        common = {"name": "large", "privacy": {"epsilon": 1, "delta": 1e-8}, "rounds": 1, "sites": 1}
        path.write_text(yaml.safe_dump({**common, **write(path.parent, count)}))
        command = [sys.executable, "-m", "server.simulate", path, "--backend=local", f"--out={name}/run"]
        before = sum(os.times()[2:4])
        gigabytes = measure(command).gigabytes
        return sum(os.times()[2:4]) - before, gigabytes


def main(scale: float = 1) -> None:
    rows = []
    for kind, write, count in (("rows", write_rows, 1_000_000), ("images", write_images, 600_000)):
        count = round(count * scale)
        (quarter, _), (whole, gigabytes) = cost_of(write, count // 4), cost_of(write, count)
        record("large", kind, whole, whole / quarter, gigabytes)
        met = gigabytes < MOST_GIGABYTES and whole / quarter < MOST_GROWTH
        figures = [f"{whole:.0f}", f"{whole / quarter:.1f}", f"{gigabytes:.1f}"]
        rows.append([f"{count:,} {kind}", *figures, "met" if met else "MISSED"])
    console.show_table(["Input", "CPU seconds", "Times a quarter's", "Peak GB", "Linear, under 4 GB"], rows)


if __name__ == "__main__":
    console.run(main)
