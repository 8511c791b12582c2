"""figure1.png."""

from io import BytesIO

import numpy as np
from matplotlib.figure import Figure

from dpvger.paper.curves import CURVES, TASKS
from dpvger.paper.results import Runs

CLOSE_UP_FROM = 80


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
