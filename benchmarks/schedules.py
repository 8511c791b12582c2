"""The growing schedule beside a release or sum in every round, and beside one release of all the records.

The same records go to 20 sites over 24 rounds. Each run has fresh noise, and a table draws its own quarter to
test on. The files of intensive care, thyroid and blood cells must be in DPVGER_DATA_DIR.

python -m benchmarks.schedules [DATA]... [--runs 3]
"""

import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.results import record
from benchmarks.tables import table_of
from dpvger.base import console
from dpvger.base.yaml_file import validated
from dpvger.errors import InputError, suggest
from dpvger.studies.calendar import Aggregation
from server.scenarios.arrivals import assign
from server.scenarios.scenario import Round, Scenario, with_release_every, with_sites
from server.scenarios.sources import Stream, load_stream
from server.trials import over_rounds, scores_by_round

SITES, ROUNDS = 20, 24
TARGETS = {  # Plain, and summed.
    "blood": (0.77, 0.915),
    "sepsis": (0.63, 0.698),
    "icu": (0.79, 0.832),
    "thyroid": (0.96, 0.989),
    "stroke_countries": (0.776, 0.787),
}


def _table(label: str, linear: dict, logs: dict, flags: list[str]) -> dict:
    columns = {name: {"min": low, "max": high} for name, (low, high) in linear.items()}
    columns |= {name: {"min": low, "max": high, "scale": "log"} for name, (low, high) in logs.items()}
    columns |= {name: {"values": [0, 1]} for name in flags}
    return {"label": label, "labels": [0, 1], "columns": columns, "test_share": 0.25}


FILES = {
    "blood": ("blood.npz", "colour", {"labels": list(range(8))}),
    "icu": (
        "icu.csv.gz",
        "curves",
        _table(
            "died",
            {"Age": (15, 90), "GCS_last": (3, 15), "HR_median": (40, 140), "Temp_median": (34, 40)}
            | {"Na_last": (120, 160), "HCO3_last": (10, 45), "Albumin_last": (1, 5)},
            {"BUN_last": (3, 150), "Creatinine_last": (0.3, 12), "Bilirubin_last": (0.2, 30)}
            | {"Lactate_last": (0.5, 15), "WBC_last": (1, 60), "Platelets_last": (20, 800)}
            | {"Glucose_median": (50, 400)},
            ["CSRU", "SICU"],
        ),
    ),
    "thyroid": (
        "thyroid.csv.gz",
        "curves",
        _table(
            "ill",
            {"c0": (0, 1), "c19": (0.03, 0.22)},
            {"c16": (0.0001, 0.5), "c17": (0.001, 0.1), "c18": (0.01, 0.4), "c20": (0.01, 0.4)},
            [f"c{number}" for number in range(1, 11)],
        ),
    ),
}


def at_one_site(name: str, seed: int) -> tuple[Scenario, Stream]:
    if name not in FILES:
        table = table_of(name, seed)
        return table.scenario, table.stream
    file, encoder, data = FILES[name]
    path = Path(os.environ["DPVGER_DATA_DIR"], file)
    keys = {"name": name, "seed": seed, "data": {"source": str(path), **data}, "encoder": encoder}
    keys |= {"privacy": {"epsilon": 1, "delta": 1e-6}, "rounds": 1, "sites": 1}
    scenario = validated(Scenario, keys, name)
    return scenario, load_stream(scenario, path)


def arms(one: Scenario, stream: Stream) -> dict[str, tuple[Scenario, Stream]]:
    many = with_sites(one, SITES, SITES).model_copy(update={"rounds": (Round(),) * ROUNDS})
    split = replace(stream, arrivals=assign(many, stream.arrivals.records))

    def summed(every: int | None) -> Scenario:
        return many.model_copy(update={"aggregation": Aggregation(kind="secure", colluders=1, every=every)})

    return {
        "One site, once": (one, stream),
        "Plain, every round": (with_release_every(many, 1), split),
        "Plain, default": (many, split),
        "Summed, every round": (summed(1), split),
        "Summed, default": (summed(None), split),
    }


def main(names: Annotated[list[str] | None, typer.Argument()] = None, runs: int = 3) -> None:
    for name in set(names or ()) - set(TARGETS):
        raise InputError(f"{name}: is not one of the data sets. {suggest(name, TARGETS)}")
    for name in names or TARGETS:
        start, metric, found = time.process_time(), "accuracy" if name == "blood" else "auc", {}
        for seed in range(runs):
            for arm, run in arms(*at_one_site(name, seed)).items():
                rounds = scores_by_round(*run)
                found.setdefault(arm, []).append([rounds[-1][metric], over_rounds(rounds, metric)])
        means = np.mean(list(found.values()), 1)
        record("schedules", name, means[0, 0], *means[1:].flat)
        targets = dict(zip(("Plain, default", "Summed, default"), TARGETS[name], strict=True))
        rows = (
            [
                arm,
                f"{final:.4f}",
                f"{np.ptp(own, 0)[0]:.4f}",
                f"{mean:.4f}",
                targets.get(arm, ""),
                "MISSED" * bool(final < targets.get(arm, 0)),
            ]
            for (arm, own), (final, mean) in zip(found.items(), means, strict=True)
        )
        console.show_table([name, f"Final {metric}", "Range", "Over the rounds", "Target", ""], rows)
        console.show(f"{time.process_time() - start:.0f} CPU seconds.")


if __name__ == "__main__":
    console.run(main)
