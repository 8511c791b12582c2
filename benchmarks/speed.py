"""A fit against the bare matrix product, and the encoder against scikit-image's HOG: CPU time on one thread.

python -m benchmarks.speed
"""

import time
from collections.abc import Callable

import torch
from skimage.feature import hog

from benchmarks.results import record
from benchmarks.trials import SETTINGS, Trial
from dpvger.base import console
from dpvger.base.devices import CPU
from dpvger.encoders.choice import encoder_of
from dpvger.estimate import gaussian
from dpvger.measure.kinds import Task
from dpvger.privacy.curator import Curator
from dpvger.privacy.randomness import Randomness

HOGS = {"7 x 7 cells": (8, (4, 4), (1, 1)), "4 x 4 cells": (8, (7, 7), (1, 1)), "its defaults": ()}


def best_times(*jobs: Callable[[], object], repeats: int) -> list[float]:
    """Takes turns, so that a busy spell of the machine hits all jobs alike."""

    def timed(job: Callable[[], object]) -> float:
        start = time.process_time()
        job()
        return time.process_time() - start

    turns = [[timed(job) for job in jobs] for _ in range(repeats)]
    return [min(times) for times in zip(*turns, strict=True)]


def _row(name: str, ours: float, theirs: float, limit: float) -> list[str]:
    record("speed", name, ours / theirs)
    figures = [f"{1000 * ours:.0f}", f"{1000 * theirs:.0f}", f"{ours / theirs:.2f}", f"at most {limit:.2f}"]
    return [name, *figures, "met" if ours <= limit * theirs else "MISSED"]


def main() -> None:
    torch.set_num_threads(1)
    trial = Trial(SETTINGS["mnist"])
    study, images = trial.stream.study, trial.stream.arrivals.records.values
    encoder, task = encoder_of(study), Task(study, trial.scenario.generator, trial.scenario.privacy, seed=0)
    vectors, rows = encoder.encode(images, CPU), []
    for count in (2000, 6000, 60000):
        some, exact = vectors[:count], vectors[:count].double()
        times = best_times(
            lambda some=some: gaussian.fit(some, task, Curator(Randomness.secret())),
            lambda exact=exact: exact.T @ exact,
            repeats=5,
        )
        rows.append(_row(f"fit of {count:,} vectors / float64 product", *times, 3))
    for name, form in HOGS.items():
        times = best_times(
            lambda: encoder.encode(images[:2000], CPU),
            lambda form=form: [hog(image[..., 0], *form) for image in images[:2000]],
            repeats=3,
        )
        rows.append(_row(f"encoding 2,000 images / HOG, {name}", *times, 1 / 3))
    console.show_table(["Job / peer", "Ours, ms", "Peer, ms", "Ratio", "Target", ""], rows)


if __name__ == "__main__":
    console.run(main)
