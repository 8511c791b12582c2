"""The paper's experiment: each curve on Split MNIST, a folder of runs that resumes, and the figure."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from io import BytesIO
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Annotated, Literal

import numpy as np
import torch
from matplotlib.figure import Figure
from pydantic import Field

from dpvger.base import console
from dpvger.base.devices import pick_device
from dpvger.base.disk import exclusive, read_limited, remove_partial_files, write_atomically
from dpvger.base.settings import Settings
from dpvger.base.yaml_file import validated
from dpvger.data.reading import read_records
from dpvger.errors import InputError
from dpvger.learning.settings import ClassifierSettings
from dpvger.measure.settings import GENERATORS, DpGanSettings
from dpvger.models.model import Model
from dpvger.paper.baselines import Task, fine_tuning, joint, vcl, vger
from dpvger.paper.curves import CURVES, PUBLIC_SHARE, TASKS, Curve
from dpvger.paper.learner import Learner, Rehearsal
from dpvger.privacy.budget import Budget
from dpvger.studies.records import Records
from dpvger.studies.study import Study

MNIST = Path(__file__).parents[1] / "data" / "embedded" / "mnist.npz"
VALIDATION_RECORDS = 5000


@dataclass(frozen=True)
class Split:
    train: Records
    test: Records


def split_mnist(*, validation: bool = False, quick: bool = False) -> Split:
    """With `validation`, the last training images stand in for the test set, which is left alone."""
    schema = mnist_study("pixels").data
    train = read_records(MNIST, schema, "train").records
    if validation:
        train, test = train.take(slice(-VALIDATION_RECORDS)), train.take(slice(-VALIDATION_RECORDS, None))
    else:
        test = read_records(MNIST, schema, "test").records
    return Split(train.take(slice(3000)), test.take(slice(200))) if quick else Split(train, test)


def shortened(curve: Curve) -> Curve:
    """Enough to try an installation, and far too little to learn well."""
    keys = GENERATORS[curve.generator.get("kind", "dp-gan")].model_fields
    brief = {key: 6 for key in ("steps", "warm_steps") if key in keys}
    return replace(curve, generator=curve.generator | brief, steps=10)


def accuracies(curve: Curve, split: Split, seed: int, device: torch.device) -> Iterator[float]:
    """After each task, the accuracy on the test images of all tasks so far, with no hint of their task."""
    for index, model in enumerate(_models(curve, split.train, seed, device)):
        test = _of_labels(split.test, sum(TASKS[: index + 1], ()))
        yield float((model.predict_values(test.values).probabilities.argmax(1) == test.labels).mean())


def public_rows(train: Records, seed: int) -> np.ndarray:
    """Marks the same public share of each label, for every curve of a seed."""
    random, chosen = np.random.default_rng(seed), np.zeros(len(train), bool)
    for label in np.unique(train.labels):
        rows = np.flatnonzero(train.labels == label)
        chosen[random.choice(rows, max(round(len(rows) * PUBLIC_SHARE), 1), replace=False)] = True
    return chosen


def _models(curve: Curve, train: Records, seed: int, device: torch.device) -> Iterator[Model]:
    study, public = mnist_study(curve.encoder), None
    rehearsal = Rehearsal(study, ClassifierSettings(steps=curve.steps), curve.jitter, seed, device)
    if curve.public:
        chosen = public_rows(train, seed)
        public, train = train.take(chosen), train.take(~chosen)
    source = public if public is not None and curve.method == "coreset" else train
    tasks = (Task(labels, _of_labels(source, labels)) for labels in TASKS)
    match curve.method:
        case "dp-vger":
            return _dp_vger(curve, rehearsal, tasks, public)
        case "vger":
            return vger(rehearsal, tasks, DpGanSettings(**curve.generator))
        case "coreset" | "joint":
            return joint(rehearsal, tasks, curve.weight)
        case "vcl":
            return vcl(rehearsal, tasks)
        case "fine-tuning":
            return fine_tuning(rehearsal, tasks)


def _dp_vger(
    curve: Curve, rehearsal: Rehearsal, tasks: Iterator[Task], public: Records | None
) -> Iterator[Model]:
    assert curve.budget is not None
    learner = Learner(
        rehearsal.study,
        Budget(epsilon=curve.budget[0], delta=curve.budget[1]),
        generator=curve.generator,
        classifier=rehearsal.classifier.model_dump(),
        jitter=rehearsal.jitter,
        seed=rehearsal.seed,
        device=str(rehearsal.device),
    )
    published = None if public is None else (public.values, public.labels)
    for task in tasks:
        learner.learn(task.records.values, task.records.labels, declared=task.labels, public=published)
        assert learner.model is not None
        yield learner.model


def mnist_study(encoder: str) -> Study:
    data = {"labels": sum(TASKS, ()), "image": {"height": 28, "width": 28}}
    return Study.model_validate({"name": "split_mnist", "data": data, "encoder": encoder})


def _of_labels(records: Records, labels: tuple[str, ...]) -> Records:
    return records.take(np.isin(records.labels, [int(label) for label in labels]))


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


def findings(runs: Runs) -> Iterator[tuple[str, str, str]]:
    """Each claim, its mean gap in final accuracy over the seeds that both curves have, and the verdict."""
    for claim, better, worse, least in FINDINGS:
        upper, lower = runs.curves.get(better, {}), runs.curves.get(worse, {})
        if gaps := [upper[seed][-1] - lower[seed][-1] for seed in upper.keys() & lower.keys()]:
            held = sum(gap > least for gap in gaps)
            word = "holds" if held == len(gaps) else "mixed" if held else "does not hold"
            yield claim, f"{100 * fmean(gaps):+.1f}", f"{word} ({held} of {len(gaps)} seeds)"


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
            axes.plot(tasks, percent.mean(0), curve.dashes, color=curve.colour, marker=".", label=label)
            axes.fill_between(tasks, percent.min(0), percent.max(0), color=curve.colour, alpha=0.15, lw=0)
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
            curve, found = shortened(CURVES[name]) if quick else CURVES[name], []
            for accuracy in accuracies(curve, split, seed, chosen):
                found.append(accuracy)
                console.say(f"  task {len(found)} of {len(TASKS)}: {accuracy:.1%}")
            runs.curves.setdefault(name, {})[seed] = found
            save_runs(out, runs)
        save_runs(out, runs)
        write_atomically(out / "figure1.png", draw_figure(runs))
    return runs


def show_runs(runs: Runs) -> None:
    rows = ([name, len(runs.curves[name]), *(f"{x:.1%}" for x in it)] for name, it in runs.means().items())
    console.show_table(["curve", "seeds", *(f"after {', '.join(labels)}" for labels in TASKS)], rows)
    if runs.quick:
        console.show("\nA quick trial: these figures say nothing about the methods.")
    elif found := list(findings(runs)):
        console.show_table(["the paper's finding", "gap in points", "here"], found)
