"""Tables beside other private methods, from one release at (1, 1e-6). The peers are not dependencies.

python -m benchmarks.peers models [TABLE]... [--runs 5]    needs: pip install interpret-core
python -m benchmarks.peers rows [PYTHON] [--runs 5]        PYTHON has dpmm, which pins its own pandas
"""

import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from resource import RUSAGE_CHILDREN, getrusage
from typing import Annotated

import numpy as np
import torch
import typer
from sklearn.ensemble import HistGradientBoostingClassifier

from benchmarks.results import record
from benchmarks.tables import TABLES, Table, table_of
from dpvger.base import console
from dpvger.base.devices import CPU
from dpvger.base.files import Array
from dpvger.encoders.choice import encoder_of
from dpvger.learning.synthesis import synthetic_records
from dpvger.studies.records import Records
from server.compare.fedavg import FedAvg, Hyperparameters, batches_of, encoded, split_of, tune
from server.simulate.trial import replay_of

BINS = 16
PEERS = ("MST", "AIM")
PROGRAM = """
import sys, numpy, pandas
from dpmm import pipelines
cells, sizes = numpy.load(sys.argv[1]).values()
frame = pandas.DataFrame(cells).rename(columns=str)
kind = getattr(pipelines, sys.argv[3] + "Pipeline")
model = kind(epsilon=1, delta=1e-6, disable_processing=True, n_jobs=1)
model.fit(frame, dict(zip(frame, sizes.tolist())))
numpy.save(sys.argv[2], model.generate(len(frame))[list(frame)].to_numpy(int))
"""


def _binned(table: Table, records: Records) -> tuple[Array, list[int]]:
    """Each column's category, or bin between its public bounds, with 0 for missing; and then the label."""
    columns, sizes = [], []
    for block, cells in zip(encoder_of(table.stream.study).blocks.values(), records.values.T, strict=True):
        size = len(block.column.categories)
        places = cells if size else (block.position(torch.tensor(cells)).numpy() * BINS).clip(max=BINS - 1)
        columns.append(np.nan_to_num(places + 1).astype(int))
        sizes.append((size or BINS) + 1)
    return np.c_[np.array(columns).T, records.labels], [*sizes, 2]


def _ebm(table: Table) -> Array:
    """With its defaults. It refuses missing values, so one counts as a category, or as below the bounds."""
    from interpret.privacy import DPExplainableBoostingClassifier

    blocks = list(encoder_of(table.stream.study).blocks.values())

    def inputs(records: Records) -> Array:
        pairs = zip(blocks, torch.tensor(records.values).T, strict=True)
        cells = [own if block.column.categories else block.position(own) for block, own in pairs]
        return np.nan_to_num(torch.stack(cells, 1).numpy().astype(float), nan=-0.1)

    kinds = ["nominal" if block.column.categories else "continuous" for block in blocks]
    bounds = {index: (-0.1, 1) for index, kind in enumerate(kinds) if kind == "continuous"}
    model = DPExplainableBoostingClassifier(None, kinds, n_jobs=1, delta=1e-6, privacy_bounds=bounds)
    return model.fit(inputs(table.train), table.train.labels).predict_proba(inputs(table.stream.test))[:, 1]


def _fedavg(table: Table, settings: Hyperparameters) -> Array:
    study, encode = table.stream.study, encoder_of(table.stream.study).encode
    batches, labels = batches_of(table.scenario, table.stream.arrivals), torch.tensor(table.train.labels)
    model = FedAvg(study, settings, table.scenario.seed)
    model.fit(encoded(batches, encode(table.train.values, CPU), labels, study))
    return model.predict_vectors(encode(table.stream.test.values, CPU)).probabilities[:, 1]


def models(names: Annotated[list[str] | None, typer.Argument()] = None, runs: int = 5) -> None:
    """DP-FedAvg gets the vectors of `curves`, and is tuned at no charge on one validation split."""
    for name in names or TABLES:
        tables = [table_of(name, seed) for seed in range(runs)]
        settings, _ = tune(split_of(tables[0].scenario, tables[0].stream), False, (), "auc")
        found = [[it.auc(risks) for risks in (it.risks(), _ebm(it), _fedavg(it, settings))] for it in tables]
        record("peers", name, *np.mean(found, 0)[1:])
        console.show("{}: dpvger {:.3f}, DP-EBM {:.3f}, DP-FedAvg {:.3f}".format(name, *np.mean(found, 0)))


def _ours(table: Table) -> tuple[Records, float]:
    start = time.process_time()
    made = synthetic_records(replay_of(table.scenario, table.stream), len(table.train))
    return made, time.process_time() - start


def _peer(python: Path, peer: str, table: Table, minutes: float) -> tuple[Array | None, float]:
    """Its rows, or None if it ran out of time, and its CPU seconds."""
    with tempfile.TemporaryDirectory() as folder:
        given, made, before = f"{folder}/given.npz", f"{folder}/made.npy", sum(getrusage(RUSAGE_CHILDREN)[:2])
        np.savez(given, *_binned(table, table.train))
        with suppress(subprocess.TimeoutExpired):
            command = [python, "-c", PROGRAM, given, made, peer]
            subprocess.run(command, check=True, capture_output=True, timeout=60 * minutes)
        return np.load(made) if Path(made).exists() else None, sum(getrusage(RUSAGE_CHILDREN)[:2]) - before


def _pair_error(real: Array, made: Array) -> float:
    """The mean total variation over all pairs of columns, the label among them."""

    def shares(cells: Array, pair: tuple[int, int]) -> Array:
        return np.bincount(cells[:, pair] @ [64, 1], minlength=64**2) / len(cells)

    pairs = combinations(range(real.shape[1]), 2)
    return float(np.mean([np.abs(shares(real, pair) - shares(made, pair)).sum() / 2 for pair in pairs]))


def rows(
    python: Annotated[Path | None, typer.Argument()] = None,
    name: str = "adult",
    runs: int = 5,
    minutes: float = 10,
) -> None:
    """Boosting on synthetic rows, tested on real ones. A peer gets 16 bins a number, and so many minutes."""
    found = defaultdict(list)
    for table in (table_of(name, seed) for seed in range(runs)):
        (ours, our_time), real, test = _ours(table), _binned(table, table.train)[0], table.stream.test
        kinds = [bool(column.categories) for column in table.stream.study.data.columns.values()]
        trials = {"dpvger": (ours.values, _binned(table, ours)[0], test.values, our_time)}
        for peer in PEERS if python else ():
            theirs, seconds = _peer(python, peer, table, minutes)
            if theirs is None:
                console.say(f"{peer} had not finished after {seconds:.0f} CPU seconds.")
            else:
                trials[peer] = theirs[:, :-1], theirs, _binned(table, test)[0][:, :-1], seconds
        trials["the real rows"] = table.train.values, real, test.values, 0
        for method, (values, cells, inputs, seconds) in trials.items():
            trees = HistGradientBoostingClassifier(categorical_features=kinds).fit(values, cells[:, -1])
            found[method].append(
                [table.auc(trees.predict_proba(inputs)[:, 1]), _pair_error(real, cells), seconds]
            )
    means = {method: np.mean(own, 0) for method, own in found.items()}
    for method, (area, error, seconds) in means.items():
        record("synthetic", method, area, *((error, seconds) if seconds else (None, None)))
    lines = ([method, *(f"{each:.3f}" for each in own)] for method, own in means.items())
    console.show_table(["Rows from", "AUC", "Error over pairs", "CPU seconds"], lines)


if __name__ == "__main__":
    console.run(models, rows)
