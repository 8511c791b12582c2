"""Tunes the paper's coreset baseline on the validation split: python -m benchmarks.coreset"""

from itertools import product

from dpvger.base import console
from dpvger.learning.settings import ClassifierSettings
from dpvger.paper.baselines import Task, joint
from dpvger.paper.curves import CURVES
from dpvger.paper.experiment import mnist_study, public_rows, split_mnist
from dpvger.paper.learner import Rehearsal

GRID = [
    *product([400], [1, 100], [0, 1.5, 2, 3]),
    (400, 10, 2),
    (400, 10_000, 2),
    (100, 100, 2),
    (1600, 100, 2),
]


def main() -> None:
    study, split, curve = mnist_study("pixels"), split_mnist(validation=True), CURVES["coreset"]
    task = Task(study.labels, split.train.take(public_rows(split.train, 0)))
    rows = []
    for steps, weight, jitter in GRID:
        (model,) = joint(Rehearsal(study, ClassifierSettings(steps=steps), jitter), [task], weight)
        right = model.predict_values(split.test.values).probabilities.argmax(1) == split.test.labels
        used = (steps, weight, jitter) == (curve.steps, curve.weight, curve.jitter)
        rows.append([steps, weight, jitter, f"{right.mean():.1%}", "used" if used else ""])
    console.show_table(["steps", "weight against KL", "jitter", "accuracy on all ten digits", ""], rows)


if __name__ == "__main__":
    main()
