"""Runs what a folder still lacks, and saves after every curve."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from statistics import fmean

from dpvger.base import console
from dpvger.base.devices import pick_device
from dpvger.base.disk import exclusive, remove_partial_files, write_atomically
from dpvger.errors import InputError
from dpvger.paper.curves import CURVES, TASKS
from dpvger.paper.experiment import accuracies, shortened, split_mnist
from dpvger.paper.figure import draw_figure
from dpvger.paper.results import Runs, findings, open_runs, save_runs


def run_paper(
    out: Path,
    names: Sequence[str],
    seeds: int,
    *,
    quick: bool = False,
    validation: bool = False,
    device: str = "cpu",
) -> Runs:
    chosen = pick_device(device)
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{out}: cannot be a folder ({error.strerror}). Choose another --out.") from None
    with exclusive(out / ".lock", f"{out}: another run is using it. Wait for that, or choose another --out."):
        runs = open_runs(out, quick=quick, validation=validation)
        remove_partial_files(out)
        wanted = list(product(range(seeds), names))
        missing = [(seed, name) for seed, name in wanted if seed not in runs.curves.get(name, {})]
        if len(missing) < len(wanted):
            console.say(f"Resuming: {len(wanted) - len(missing)} of {len(wanted)} runs are finished.")
        split = split_mnist(validation=validation, quick=quick)
        for number, (seed, name) in enumerate(missing, 1):
            console.say(f"[{number}/{len(missing)}] {name}, seed {seed}")
            found = []
            for accuracy in accuracies(
                shortened(CURVES[name]) if quick else CURVES[name], split, seed, chosen
            ):
                found.append(accuracy)
                console.say(f"  task {len(found)} of {len(TASKS)}: {accuracy:.1%}")
            runs.curves.setdefault(name, {})[seed] = found
            save_runs(out, runs)
        save_runs(out, runs)
        write_atomically(out / "figure1.png", draw_figure(runs))
    return runs


def show_runs(runs: Runs) -> None:
    console.show_table(
        ["curve", "seeds", *(f"after {', '.join(labels)}" for labels in TASKS)],
        [
            [name, len(runs.curves[name]), *(f"{x:.1%}" for x in means)]
            for name, means in runs.means().items()
        ],
    )
    if runs.quick:
        console.show("\nA quick trial: these figures say nothing about the methods.")
    elif found := findings(runs):
        console.show_table(
            ["the paper's finding", "gap in points", "here"],
            [[each.claim, f"{100 * fmean(each.gaps):+.1f}", each.verdict] for each in found],
        )
