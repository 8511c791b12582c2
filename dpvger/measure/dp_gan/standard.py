"""A critic with the standard GAN loss, whose per-example norms come from Opacus.

Dense layers use ghost clipping. Convolutions form their gradients, one layer and one chunk at a time.
"""

import math
import warnings
from collections.abc import Sequence
from itertools import pairwise

import torch
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from dpvger.measure.dp_gan.network import SLOPE, CriticBatch, Groups
from dpvger.studies.schema import ImageShape

DENSE_CHUNK = 1024
CONVOLUTION_CHUNK = {"cpu": 64, "cuda": 512}
ROUNDING = 1e-5


def dense(sizes: Sequence[int]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.LeakyReLU(SLOPE)]
    return nn.Sequential(*layers, nn.Linear(sizes[-1], 1))


def convolutional(image: ImageShape, channels: Sequence[int]) -> nn.Sequential:
    """Each convolution halves the image. Nothing is normalised by batch, which would mix the examples."""
    layers: list[nn.Module] = [nn.Unflatten(1, (image.channels, image.height, image.width))]
    for inputs, outputs in pairwise([image.channels, *channels]):
        layers += [nn.Conv2d(inputs, outputs, 5, stride=2, padding=2), nn.LeakyReLU(SLOPE)]
    cells = math.prod(math.ceil(side / 2 ** len(channels)) for side in (image.height, image.width))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(cells * channels[-1], 1))


class StandardCritic:
    """All its parameters are one block. Fakes are clipped like real examples, to keep the two in balance."""

    def __init__(self, layers: nn.Sequential, random: torch.Generator) -> None:
        self.layers = layers.to(random.device)
        self._parameters = list(layers.parameters())
        for each in self._parameters:
            spread = each[0].numel() ** -0.5 if each.ndim > 1 else 0
            each.data.normal_(std=spread, generator=random)
        self.weights = parameters_to_vector(self._parameters).detach()
        vector_to_parameters(self.weights, self._parameters)  # Makes them views of `weights`.
        self.block_sizes = [len(self.weights)]
        convolves = any(isinstance(layer, nn.Conv2d) for layer in layers)
        self._chunk = CONVOLUTION_CHUNK[random.device.type] if convolves else DENSE_CHUNK
        self._opacus = GradSampleModuleFastGradientClipping(layers, loss_reduction="sum")
        self._opacus.disable_hooks()

    def generator_loss(self, fakes: Tensor) -> Tensor:
        return self._losses(fakes, fakes.new_ones(1)).mean()

    def squares(self, batch: CriticBatch) -> Tensor:
        return self._measured(batch.real, batch.real.new_ones(1))[1]

    def gradient(self, batch: CriticBatch, groups: Groups | None) -> Tensor:
        vectors = torch.cat([batch.real, batch.fakes])
        signs = torch.cat([vectors.new_ones(len(batch.real)), -vectors.new_ones(len(batch.fakes))])
        total = torch.zeros_like(self.weights)
        for chunk, own in zip(vectors.split(self._chunk), signs.split(self._chunk), strict=True):
            total += self._sum(chunk, own, groups)
        return total

    def _sum(self, vectors: Tensor, signs: Tensor, groups: Groups | None) -> Tensor:
        if not len(vectors):
            return torch.zeros_like(self.weights)
        if groups is None:
            losses = self._losses(vectors, signs)
        else:
            losses, squares = self._measured(vectors, signs)
            finite = squares[:, 0].isfinite() & losses.isfinite()
            if not finite.all():  # Zero times NaN is NaN, so a factor of zero would not do.
                return self._sum(vectors[finite], signs[finite], groups)
            losses = losses * groups.factors(squares)[:, 0].to(losses.dtype)
        return torch.cat([each.flatten() for each in self._backward(losses, again=False)])

    def _measured(self, vectors: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
        """Each example's loss, still differentiable, and its gradient's squared norm."""
        self._opacus.enable_hooks()
        losses = self._losses(vectors, signs)
        self._backward(losses, again=True)
        self._opacus.disable_hooks()
        return losses, self._opacus.get_norm_sample().double().square().view(-1, 1) * (1 + ROUNDING)

    def _losses(self, vectors: Tensor, signs: Tensor) -> Tensor:
        return functional.softplus(-signs * self.layers(vectors)[:, 0])

    def _backward(self, losses: Tensor, *, again: bool) -> tuple[Tensor, ...]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook")  # Opacus's hooks, on inputs with no grad.
            return torch.autograd.grad(losses.sum(), self._parameters, retain_graph=again)
