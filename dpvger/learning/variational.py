"""Trains a network on replay, by minimising the variational free energy."""

import math
from collections.abc import Iterable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim.adam import adam

from dpvger.estimate.pool import Draw, Replay
from dpvger.learning.settings import ClassifierSettings
from dpvger.models.classifiers import Network

STEPS_PER_DRAW = 50
LONGEST_SHIFT = 0.5
FEW_INPUTS = 32
# The class Adam would import PyTorch's compiler, which takes longer than most trainings.
_adam = partial(adam, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0, amsgrad=False, maximize=False)


def training_draw(replay: Replay, device: torch.device) -> Draw:
    """Replay, with each sample of an image moved less than halfway towards a random label's mean.

    Synthetic labels lie further apart than real ones, which leaves the boundaries between them untrained.
    The labels of a table overlap already.
    """
    draw = replay.sampler(device)

    def shifted(per_label: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
        vectors, targets = draw(per_label, random)
        means = vectors.view(-1, per_label, vectors.shape[1]).mean(1)
        others = torch.randint(len(means), targets.shape, generator=random, device=device)
        amounts = LONGEST_SHIFT * torch.rand(len(targets), 1, generator=random, device=device)
        moves = functional.one_hot(others, len(means)) - functional.one_hot(targets, len(means))
        return vectors.addmm_(moves * amounts, means), targets

    return draw if replay.study.data.image is None else shifted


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


def minimise(network: Network, energies: Iterable[Tensor], steps: int, rate: float) -> None:
    """A step of Adam for each energy, which is computed only when it is asked for. The rate falls to zero."""
    weights: list[Tensor] = list(network.parameters())
    means, squares = ([torch.zeros_like(each) for each in weights] for _ in range(2))
    counts = [each.new_zeros(()) for each in weights]
    for step, energy in enumerate(energies):
        gradients = list(torch.autograd.grad(energy, weights))
        _adam(weights, gradients, means, squares, [], counts, lr=rate * (1 - step / steps), fused=True)
