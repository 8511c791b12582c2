"""Runs one curve for one seed: DP-VGER, or a baseline without privacy. Each yields a model per task."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import dpvger.data
from dpvger.base import stopping
from dpvger.data.reading import read_records
from dpvger.encoders.choice import encoder_of
from dpvger.learning.replay import Draw
from dpvger.learning.settings import ClassifierSettings
from dpvger.measure.dp_gan.fitting import fit_without_privacy
from dpvger.measure.dp_gan.network import GeneratorNetwork
from dpvger.measure.kinds import Sampler
from dpvger.measure.settings import GENERATORS, DpGanSettings
from dpvger.models.classifiers import Network
from dpvger.models.model import Model
from dpvger.paper.curves import PUBLIC_SHARE, TASKS, Curve
from dpvger.paper.learner import Learner, Rehearsal, balanced, resampler
from dpvger.privacy.budget import Budget
from dpvger.studies.records import Records
from dpvger.studies.study import Study

# The reference settings of VCL (Nguyen et al., 2018), which fine-tuning shares.
HIDDEN = (256, 256)
LEARNING_RATE = 1e-3
VCL_LOG_VARIANCE = -6.0
POINT_LOG_VARIANCE = -40.0
MNIST = Path(dpvger.data.__file__).parent / "embedded" / "mnist.npz"
VALIDATION_RECORDS = 5000


@dataclass(frozen=True)
class Task:
    """One task: its labels, and its records."""

    labels: tuple[str, ...]
    records: Records


def vger(rehearsal: Rehearsal, tasks: Iterable[Task], settings: DpGanSettings) -> Iterator[Model]:
    """The current task's real records plus replay from GANs that had no clipping and no noise."""
    samplers: dict[str, Sampler] = {}
    counts: dict[str, int] = {}
    real: dict[str, Tensor] = {}
    for task in tasks:
        for label, vectors in real.items():
            seed = rehearsal.seed * len(rehearsal.study.labels) + rehearsal.study.labels.index(label)
            generator = fit_without_privacy(vectors, rehearsal.study, settings, seed)
            samplers[label] = GeneratorNetwork.of(generator, rehearsal.device).sample
        real = rehearsal.by_label(task.records, task.labels)
        counts |= {label: len(vectors) for label, vectors in real.items()}
        samplers |= {label: resampler(vectors) for label, vectors in real.items()}
        yield rehearsal.train(balanced(list(samplers.values())), counts)


def joint(rehearsal: Rehearsal, tasks: Iterable[Task], weight: float = 1) -> Iterator[Model]:
    """Keeps every record. Given only public records, this is the paper's coreset baseline.

    Each record counts `weight` times against the KL term, which otherwise swamps a few hundred of them.
    """
    kept: dict[str, Tensor] = {}
    for task in tasks:
        kept |= rehearsal.by_label(task.records, task.labels)
        counts = {label: len(vectors) for label, vectors in kept.items()}
        draw = balanced([resampler(vectors) for vectors in kept.values()])
        yield rehearsal.train(draw, counts, round(weight * sum(counts.values())))


def fine_tuning(rehearsal: Rehearsal, tasks: Iterable[Task]) -> Iterator[Model]:
    """One plain network with one head, trained on each task in turn."""
    run = _OneHead(rehearsal, POINT_LOG_VARIANCE)
    for task in tasks:
        run.minimise(task, run.plain_loss)
        yield run.model()


def vcl(rehearsal: Rehearsal, tasks: Iterable[Task]) -> Iterator[Model]:
    """Variational continual learning with one head: each task's posterior is the next one's prior."""
    run = _OneHead(rehearsal, VCL_LOG_VARIANCE)
    prior = [(torch.zeros_like(layer.mean), torch.zeros_like(layer.mean)) for layer in run.network.layers]
    for index, task in enumerate(tasks):
        if index == 0:
            run.minimise(task, run.plain_loss)
        run.minimise(task, partial(run.free_energy, prior, len(task.records)))
        prior = [
            (each.mean.detach().clone(), each.log_variance.detach().clone()) for each in run.network.layers
        ]
        yield run.model()


def divergence(network: Network, prior: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """KL(posterior || prior), where `prior` holds each layer's means and log-variances."""
    terms = []
    for layer, (mean, log_variance) in zip(network.layers, prior, strict=True):
        log_ratio = layer.log_variance - log_variance
        terms.append(
            (log_ratio.exp() + (layer.mean - mean).square() / log_variance.exp() - 1 - log_ratio).sum()
        )
    return torch.stack(terms).sum() / 2


class _OneHead:
    """A network with an output for every label of the study, which lives on from task to task."""

    def __init__(self, rehearsal: Rehearsal, log_variance: float) -> None:
        self._rehearsal, study = rehearsal, rehearsal.study
        self._random = torch.Generator(rehearsal.device).manual_seed(rehearsal.seed)
        self.network = Network((encoder_of(study).dimension, *HIDDEN, len(study.labels)), self._random)
        for layer in self.network.layers:
            layer.log_variance.data.fill_(log_variance)

    def minimise(self, task: Task, loss: Callable[[Tensor, Tensor], Tensor]) -> None:
        rehearsal = self._rehearsal
        real = rehearsal.by_label(task.records, task.labels)
        draw: Draw = balanced([resampler(vectors) for vectors in real.values()])
        outputs = torch.tensor(
            [rehearsal.study.labels.index(label) for label in real], device=rehearsal.device
        )
        optimiser = torch.optim.Adam(self.network.parameters(), LEARNING_RATE, fused=True)
        for _ in range(rehearsal.classifier.steps):
            stopping.check()
            vectors, targets = draw(max(rehearsal.classifier.batch_size // len(real), 1), self._random)
            optimiser.zero_grad()
            loss(vectors, outputs[targets]).backward()
            optimiser.step()

    def plain_loss(self, vectors: Tensor, targets: Tensor) -> Tensor:
        for depth, layer in enumerate(self.network.layers):
            vectors = torch.addmm(layer.mean[-1], vectors.relu() if depth else vectors, layer.mean[:-1])
        return functional.cross_entropy(vectors, targets)

    def free_energy(
        self, prior: Sequence[tuple[Tensor, Tensor]], examples: int, vectors: Tensor, targets: Tensor
    ) -> Tensor:
        fit = functional.cross_entropy(self.network(vectors, self._random), targets)
        return fit + divergence(self.network, prior) / examples

    def model(self) -> Model:
        study = self._rehearsal.study
        return Model(study, copy.deepcopy(self.network), dict.fromkeys(study.labels, 1), False, {})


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
