"""The classifier for images, the variational network, and plain networks of its shape on the same replay.

python -m benchmarks.uncertainty [--runs 3] [--validation]
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from statistics import mean
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.results import record
from benchmarks.trials import Setting, Trial
from dpvger.base import console
from dpvger.base.devices import pick_device
from dpvger.learning.settings import ClassifierSettings
from dpvger.learning.training import train_model
from dpvger.models.classifiers import Layer
from dpvger.models.scores import auc, scores

EARLY_ROUND = 3  # Labels 0 to 5 have arrived.
REFERRED = 0.1
FIGURES = ["Accuracy", "ECE", "Brier", "After referral", "New labels, AUC"]


def _point_estimate(decay: float) -> AbstractContextManager[object]:
    return patch.multiple(
        Layer,
        forward=lambda layer, inputs, _: torch.addmm(layer.mean[-1], inputs, layer.mean[:-1]),
        draw=lambda layer, _: layer.mean,
        # Every parameter must have a gradient, so the unused variances get one of zero.
        divergence=lambda layer: (
            decay * layer.mean.square().sum() / (2 * layer.prior_variance) + 0 * layer.log_variance.sum()
        ),
    )


NETWORKS = {
    "subspaces": nullcontext(),
    "variational": nullcontext(),
    "plain": _point_estimate(0),
    "plain, with the prior as weight decay": _point_estimate(1),
}


def one_run(trial: Trial, seed: int) -> Iterator[list[float]]:
    """The figures of each network."""
    test, replays = trial.stream.test, (trial.replay(), trial.replay(until=EARLY_ROUND))
    for name, network in NETWORKS.items():
        settings = ClassifierSettings(hidden=None if name == "subspaces" else (256,))
        with network:
            last, early = (
                train_model(each, settings, seed, pick_device()).predict_values(test.values)
                for each in replays
            )
        found = scores(last, test.labels)
        kept = np.argsort(last.uncertainty)[: round((1 - REFERRED) * len(test))]
        right = last.probabilities.argmax(1) == test.labels
        new = auc(early.uncertainty, test.labels >= len(replays[1].labels))
        yield [found["accuracy"], found["ece"], found["brier"], right[kept].mean(), new]


def main(runs: int = 3, validation: bool = False) -> None:
    rows = []
    for source in ("mnist", "fashion_mnist"):
        with console.working(source):
            trial = Trial(Setting("three_hospitals", 0, {"data": {"source": source}}), validation)
            results = [list(one_run(trial, seed)) for seed in range(runs)]
        for name, *figures in zip(NETWORKS, *results, strict=True):
            accuracy, ece, _, *others = means = [mean(each) for each in zip(*figures, strict=True)]
            record("uncertainty", f"{source}: {name}", accuracy, ece, *others)
            rows.append([source, name, *(f"{each:.4f}" for each in means)])
    console.show_table(["Data", "Network", *FIGURES], rows)


if __name__ == "__main__":
    console.run(main)
