"""Minimises the variational free energy."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from dpvger.encoders.choice import encoder_of
from dpvger.learning.flats import flats_of
from dpvger.learning.model import Model
from dpvger.learning.network import Network, minimise
from dpvger.learning.regression import Regression, regression_of
from dpvger.learning.replay import Draw, Replay
from dpvger.learning.settings import ClassifierSettings
from dpvger.learning.subspaces import MOST_DIMENSIONS, MOST_LABELS, Subspaces, subspaces_of
from dpvger.studies.study import Study

STEPS_PER_DRAW = 50
LEAN = 0.5
FEW_INPUTS = 32


def train_model(replay: Replay, settings: ClassifierSettings, seed: int, device: torch.device) -> Model:
    """A fresh model from replay alone, so it is a function of the releases, the settings and the seed.

    `curves` gets a regression and images get subspaces, unless a setting or a generator needs a network.
    """
    study, pool, default = replay.study, replay.gaussian_pool, settings == ClassifierSettings()
    sizes = (encoder_of(study).dimension, *hidden_of(study, settings), len(replay.labels))
    network: Network | Regression | Subspaces
    small = study.data.image and sizes[0] <= MOST_DIMENSIONS and sizes[-1] <= MOST_LABELS
    random = torch.Generator().manual_seed(seed)
    linear = default or settings == ClassifierSettings(hidden=())
    if replay.cohort_pool and study.encoder.kind == "curves" and linear:
        network = regression_of(replay.cohort_pool.cohort(), seed)
    elif pool and small and default and (flats := flats_of(*pool.estimates(replay.labels), random)):
        network = subspaces_of(flats, random)
    else:
        examples = sum(replay.counts.values())
        network = train_network(training_draw(replay, device), sizes, examples, settings, seed, device)
    return Model(study, network.to(device), replay.counts, replay.private, dict(replay.releases))


def hidden_of(study: Study, settings: ClassifierSettings) -> tuple[int, ...]:
    default = () if study.data.image is None else (256,)
    return default if settings.hidden is None else settings.hidden


def training_draw(replay: Replay, device: torch.device) -> Draw:
    """Replay, with each sample of an image moved less than halfway towards a random label's mean.

    Synthetic labels lie further apart than real ones, which leaves the boundaries between them untrained.
    The labels of a table overlap already.
    """
    draw = replay.sampler(device)

    def leaning(per_label: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
        vectors, targets = draw(per_label, random)
        means = vectors.view(-1, per_label, vectors.shape[1]).mean(1)
        others = torch.randint(len(means), targets.shape, generator=random, device=device)
        amounts = LEAN * torch.rand(len(targets), 1, generator=random, device=device)
        moves = functional.one_hot(others, len(means)) - functional.one_hot(targets, len(means))
        return vectors.addmm_(moves * amounts, means), targets

    return draw if replay.study.data.image is None else leaning


def train_network(
    draw: Draw,
    sizes: tuple[int, ...],
    examples: int,
    settings: ClassifierSettings,
    seed: int,
    device: torch.device,
) -> Network:
    """Trains on label-balanced draws, which stand for `examples` records."""
    random = torch.Generator(device).manual_seed(seed)
    network = Network(sizes, random)
    vectors, _ = draw(math.ceil(2000 / sizes[-1]), random)
    network.centre = vectors.mean(0)
    network.scale = (vectors - network.centre).square().mean().sqrt().clamp(min=1e-6).view(1)
    rate = settings.learning_rate * _rate_factor(sizes)
    batches = _batches(draw, sizes[-1], settings, random)
    minimise(
        network, (free_energy(network, *batch, examples, random) for batch in batches), settings.steps, rate
    )
    return network


def _rate_factor(sizes: tuple[int, ...]) -> float:
    """Few inputs, no hidden layer and many labels all call for large weights, which take long to reach."""
    linear = 2 * math.sqrt(sizes[-1]) if len(sizes) == 2 else 1
    return linear * math.sqrt(max(FEW_INPUTS / sizes[0], 1))


def free_energy(
    network: Network, vectors: Tensor, targets: Tensor, examples: int, random: torch.Generator
) -> Tensor:
    """The expected negative log-likelihood of a batch, plus each example's share of the KL term."""
    return functional.cross_entropy(network(vectors, random), targets) + network.divergence() / examples


def _batches(
    draw: Draw, labels: int, settings: ClassifierSettings, random: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    for start in range(0, settings.steps, STEPS_PER_DRAW):
        size = min(STEPS_PER_DRAW, settings.steps - start) * settings.batch_size
        vectors, targets = draw(math.ceil(size / labels), random)
        order = torch.randperm(len(targets), generator=random, device=random.device)[:size]
        for rows in order.split(settings.batch_size):
            yield vectors[rows], targets[rows]
