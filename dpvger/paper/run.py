"""Runs what a folder still lacks, saves after every curve, and says what the runs show."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Annotated, Literal

import numpy as np
from matplotlib.figure import Figure
from pydantic import Field

from dpvger.base import console
from dpvger.base.devices import pick_device
from dpvger.base.disk import exclusive, read_limited, remove_partial_files, write_atomically
from dpvger.base.settings import Settings
from dpvger.base.yaml_file import validated
from dpvger.errors import InputError
from dpvger.paper.curves import CURVES, TASKS
from dpvger.paper.experiment import accuracies, shortened, split_mnist

CLOSE_UP_FROM = 80
FAR = 0.05
"""The gap in accuracy that we take "far below" to mean."""

FINDINGS = (
    ("With public data, (1, 1e-8) beats the coreset", "dp_public_1", "coreset", 0.0),
    ("With public data, (2, 1e-8) beats the coreset", "dp_public_2", "coreset", 0.0),
    ("A looser budget is better", "dp_public_2", "dp_public_1", 0.0),
    ("Without public data it falls far below VGER", "vger", "dp_no_public_5", FAR),
)

Accuracies = Annotated[
    list[Annotated[float, Field(ge=0, le=1)]], Field(min_length=len(TASKS), max_length=len(TASKS))
]


class Runs(Settings):
    """runs.json. `curves` holds each curve's accuracies by seed."""

    format: Literal[1] = 1
    quick: bool
    validation: bool
    curves: dict[str, dict[int, Accuracies]] = Field(default_factory=dict)

    def means(self) -> dict[str, list[float]]:
        """What paper.json holds."""
        return {
            name: [fmean(column) for column in zip(*self.curves[name].values(), strict=True)]
            for name in CURVES
            if self.curves.get(name)
        }


@dataclass(frozen=True)
class Ordering:
    """`gaps` are differences in final accuracy, one for each seed that both curves have."""

    claim: str
    gaps: list[float]
    least: float

    @property
    def verdict(self) -> str:
        held = sum(gap > self.least for gap in self.gaps)
        word = "holds" if held == len(self.gaps) else "mixed" if held else "does not hold"
        return f"{word} ({held} of {len(self.gaps)} seeds)"


def findings(runs: Runs) -> list[Ordering]:
    found = []
    for claim, better, worse, least in FINDINGS:
        upper, lower = runs.curves.get(better, {}), runs.curves.get(worse, {})
        if seeds := sorted(upper.keys() & lower.keys()):
            found.append(Ordering(claim, [upper[seed][-1] - lower[seed][-1] for seed in seeds], least))
    return found


def open_runs(folder: Path, *, quick: bool, validation: bool) -> Runs:
    """The folder's runs so far. Runs of different kinds are never averaged together."""
    path = folder / "runs.json"
    if not path.exists():
        return Runs(quick=quick, validation=validation)
    data = read_limited(path, 16 << 20)
    try:
        runs = validated(Runs, json.loads(data), str(path))
    except (ValueError, RecursionError):
        raise InputError(
            f"{path}: is damaged, or not of this version of dpvger. Choose another --out."
        ) from None
    for flag, asked, found in ("--quick", quick, runs.quick), ("--validation", validation, runs.validation):
        if asked != found:
            raise InputError(
                f"{path}: holds runs made {'with' if found else 'without'} {flag}. "
                f"{'Add' if found else 'Remove'} that flag, or choose another --out."
            )
    return runs


def save_runs(folder: Path, runs: Runs) -> None:
    for name, contents in ("runs.json", runs.model_dump(mode="json")), ("paper.json", runs.means()):
        write_atomically(folder / name, json.dumps(contents, indent=1).encode() + b"\n")


def draw_figure(runs: Runs) -> bytes:
    """All curves, and beside them a close-up of those that do not forget. Bands span the seeds."""
    figure = Figure(figsize=(10, 5.6), dpi=110, layout="constrained")
    whole, close = figure.subplots(1, 2)
    tasks, lowest = range(1, len(TASKS) + 1), []
    for name, means in runs.means().items():
        curve, percent = CURVES[name], 100 * np.array(list(runs.curves[name].values()))
        if stays_high := percent.min() >= CLOSE_UP_FROM:
            lowest.append(percent.min())
        for axes in (whole, close) if stays_high else (whole,):
            label = f"{curve.title}: {means[-1]:.1%}" if axes is whole else None
            axes.plot(
                tasks, percent.mean(0), color=curve.colour, linestyle=curve.dashes, marker=".", label=label
            )
            axes.fill_between(
                tasks, percent.min(0), percent.max(0), color=curve.colour, alpha=0.15, linewidth=0
            )
    for axes in whole, close:
        axes.set_xticks(tasks, [", ".join(labels) for labels in TASKS])
        axes.set_xlabel("Digits of the latest task")
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    whole.set(ylim=(0, 101), ylabel="Accuracy on all tasks so far, %", title="All curves")
    close.set(ylim=(min(lowest, default=CLOSE_UP_FROM) - 1, 100.2), title="Close-up")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(_title(runs))
    picture = BytesIO()
    figure.savefig(picture, format="png")
    return picture.getvalue()


def _title(runs: Runs) -> str:
    counts = sorted({len(seeds) for seeds in runs.curves.values() if seeds})
    span = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else str(counts[0])
    notes = ["one seed" if counts == [1] else f"mean and range of {span} seeds"]
    notes += ["validation split"] * runs.validation + ["QUICK TRIAL, NOT A RESULT"] * runs.quick
    return f"Single-head Split MNIST at one institution ({', '.join(notes)})"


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
