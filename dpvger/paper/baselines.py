"""What the paper compares DP-VGER with. None of it is private."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from dpvger.base import stopping
from dpvger.encoders.choice import encoder_of
from dpvger.measure.dp_gan.fitting import fit_without_privacy
from dpvger.measure.dp_gan.network import GeneratorNetwork
from dpvger.measure.kinds import Sampler
from dpvger.measure.settings import DpGanSettings
from dpvger.models.classifiers import Network
from dpvger.models.model import Model
from dpvger.paper.learner import Rehearsal, balanced, resampler
from dpvger.studies.records import Records

# The reference settings of VCL (Nguyen et al., 2018), which fine-tuning shares.
HIDDEN = (256, 256)
LEARNING_RATE = 1e-3
VCL_LOG_VARIANCE = -6.0
POINT_LOG_VARIANCE = -40.0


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
        moved = (layer.mean - mean).square() / log_variance.exp()
        terms.append((log_ratio.exp() + moved - 1 - log_ratio).sum())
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
        draw = balanced([resampler(vectors) for vectors in real.values()])
        outputs = torch.tensor([*map(rehearsal.study.labels.index, real)], device=rehearsal.device)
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
