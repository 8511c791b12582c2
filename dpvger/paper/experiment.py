"""Runs one curve for one seed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

import dpvger.data
from dpvger.data.reading import read_records
from dpvger.generators.settings import GENERATORS, DpGanSettings
from dpvger.learning.model import Model
from dpvger.learning.settings import ClassifierSettings
from dpvger.paper import baselines
from dpvger.paper.baselines import Lesson
from dpvger.paper.curves import PUBLIC_SHARE, TASKS, Curve
from dpvger.paper.learner import Learner
from dpvger.paper.rehearsal import Rehearsal
from dpvger.privacy.budget import Budget
from dpvger.studies.records import Records
from dpvger.studies.study import Study

MNIST = Path(dpvger.data.__file__).parent / "embedded" / "mnist.npz"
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
    rehearsal = Rehearsal(
        mnist_study(curve.encoder), ClassifierSettings(steps=curve.steps), curve.jitter, seed, device
    )
    public = None
    if curve.public:
        chosen = public_rows(train, seed)
        public, train = train.take(chosen), train.take(~chosen)
    source = public if public is not None and curve.method == "coreset" else train
    lessons = (Lesson(labels, _of_labels(source, labels)) for labels in TASKS)
    match curve.method:
        case "dp-vger":
            return _dp_vger(curve, rehearsal, lessons, public)
        case "vger":
            return baselines.vger(rehearsal, lessons, DpGanSettings(**curve.generator))
        case "coreset" | "joint":
            return baselines.joint(rehearsal, lessons, curve.weight)
        case "vcl":
            return baselines.vcl(rehearsal, lessons)
        case "fine-tuning":
            return baselines.fine_tuning(rehearsal, lessons)


def _dp_vger(
    curve: Curve, rehearsal: Rehearsal, lessons: Iterator[Lesson], public: Records | None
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
    for lesson in lessons:
        learner.learn(lesson.records.values, lesson.records.labels, declared=lesson.labels, public=published)
        assert learner.model is not None
        yield learner.model


def mnist_study(encoder: str) -> Study:
    data = {"labels": sum(TASKS, ()), "image": {"height": 28, "width": 28}}
    return Study.model_validate({"name": "split_mnist", "data": data, "encoder": encoder})


def _of_labels(records: Records, labels: tuple[str, ...]) -> Records:
    return records.take(np.isin(records.labels, [int(label) for label in labels]))
