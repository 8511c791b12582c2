"""The paper's critic, with each example's gradient penalty inside its clip.

An example's loss is D(fake) - D(real) + penalty * (|grad D(mix)| - 1)^2. D is dense and piecewise linear, so
in each layer the loss's gradient is a sum of three outer products, delta x input: for the real vector, the
fake, and the penalty. Its norm follows from two 3 x 3 Gram matrices, and the clipped sum is a matrix product,
so no example's gradient is ever formed.

The first layer W, by far the largest, is multiplied by only the real and fake vectors. The mix's activations
are a blend of theirs, and grad D(mix) = delta W enters only through the small matrix W W^T.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm
from torch.nn import functional

from dpvger.measure.dp_gan.network import SLOPE, CriticBatch, Groups

ROUNDING = 1e-5
"""Outer products can cancel. This share of their own squared norms is added, to cover float32's error."""


@dataclass(frozen=True)
class Terms:
    """The factors of every example's gradient. Stacks run over (real, fake, penalty), then examples.

    Layer l > 0 has the gradient sum of `deltas[l]` x `inputs[l - 1]`. The first layer has `deltas[0]` times
    (`real`, `fake`, `slopes` * grad D(mix)).
    """

    real: Tensor
    fake: Tensor
    projected: Tensor  # W real and W fake.
    steepness: Tensor  # |grad D(mix)|.
    slopes: Tensor
    deltas: list[Tensor]
    inputs: list[Tensor]


class WassersteinCritic:
    """Its blocks are each layer's matrix, then all biases. The last layer needs none: it would cancel."""

    def __init__(self, sizes: Sequence[int], penalty: float, random: torch.Generator) -> None:
        shapes = [(outputs, inputs) for inputs, outputs in pairwise([*sizes, 1])]
        self.penalty = penalty
        self.block_sizes = [*(math.prod(shape) for shape in shapes), sum(sizes[1:])]
        self.weights = torch.zeros(sum(self.block_sizes), device=random.device)
        *matrices, biases = self.weights.split(self.block_sizes)
        self.matrices = [flat.view(shape) for flat, shape in zip(matrices, shapes, strict=True)]
        self.biases = biases.split(list(sizes[1:]))
        for matrix in self.matrices:
            matrix.normal_(std=matrix.shape[1] ** -0.5, generator=random)

    def generator_loss(self, fakes: Tensor) -> Tensor:
        for matrix, bias in zip(self.matrices, self.biases, strict=False):
            fakes = functional.leaky_relu(functional.linear(fakes, matrix, bias), SLOPE)
        return -functional.linear(fakes, self.matrices[-1]).mean()

    def squares(self, batch: CriticBatch) -> Tensor:
        return squared_norms(self._terms(batch), self.matrices[0])

    def gradient(self, batch: CriticBatch, groups: Groups | None) -> Tensor:
        terms = self._terms(batch)
        if groups is None:
            return self._sum(terms, batch.real.new_ones(len(batch.real), len(self.block_sizes)))
        squares = squared_norms(terms, self.matrices[0])
        finite = squares.isfinite().all(1)
        if not finite.all():  # Zero times NaN is NaN, so a factor of zero would not do.
            return self.gradient(CriticBatch(batch.real[finite], batch.fakes, batch.coins[finite]), groups)
        return self._sum(terms, groups.factors(squares).to(batch.real.dtype))

    def _terms(self, batch: CriticBatch) -> Terms:
        first, *others = self.matrices
        picks = (batch.coins[:, 0] * len(batch.fakes)).long().clamp_(max=len(batch.fakes) - 1)
        fake = batch.fakes.index_select(0, picks)
        ends = batch.real @ first.T, fake @ first.T
        projected = torch.stack([*ends, torch.lerp(*ends, batch.coins[:, 1:].to(first.dtype))])
        gates: list[Tensor] = []
        inputs: list[Tensor] = []
        for matrix, bias in zip(self.matrices, self.biases, strict=False):
            hidden = inputs[-1] @ matrix.T + bias if inputs else projected + bias
            gates.append(hidden.sign().clamp_(min=SLOPE))
            inputs.append(hidden.mul_(gates[-1]))
        deltas = [first.new_tensor([-1, 1, 1]).view(3, 1, 1).expand(3, len(fake), 1)]
        for matrix, gate in zip(reversed(others), reversed(gates), strict=True):
            back = deltas[0] * matrix if len(matrix) == 1 else deltas[0] @ matrix
            deltas.insert(0, back.mul_(gate))
        tangent = deltas[0][2] @ (first @ first.T)
        steepness = vecdot(tangent, deltas[0][2]).clamp_(min=1e-12).sqrt_()
        slopes = penalty_slopes(steepness, self.penalty)[:, None]
        # The penalty's inputs are its derivative by grad D(mix), sent forward through the mix's gates.
        inputs[0][2] = tangent.mul_(slopes).mul_(gates[0][2])
        for depth in range(1, len(inputs)):
            inputs[depth][2] = inputs[depth - 1][2] @ self.matrices[depth].T * gates[depth][2]
        return Terms(batch.real, fake, projected[:2], steepness, slopes, deltas, inputs)

    def _sum(self, terms: Terms, factors: Tensor) -> Tensor:
        real, fake, mix = terms.deltas[0] * factors[:, :1]
        first = ((mix * terms.slopes).T @ terms.deltas[0][2]) @ self.matrices[0]
        parts = [first.addmm_(real.T, terms.real).addmm_(fake.T, terms.fake)]
        for depth, inputs in enumerate(terms.inputs, 1):
            deltas = terms.deltas[depth] * factors[:, depth, None]
            parts.append(deltas.flatten(0, 1).T @ inputs.flatten(0, 1))
        parts += [factors[:, -1] @ (deltas[0] + deltas[1]) for deltas in terms.deltas[:-1]]
        return torch.cat([part.flatten() for part in parts])


def penalty_slopes(steepness: Tensor, weight: float) -> Tensor:
    """The derivative of weight * (|g| - 1)^2 by g is this multiple of g."""
    return 2 * weight * (steepness - 1) / steepness


def squared_norms(terms: Terms, first: Tensor) -> Tensor:
    """Upper bounds, tight to `ROUNDING`, as examples x blocks. `first` is the first layer's matrix."""
    deltas = [_gram(each) for each in terms.deltas]
    inputs = [_first_gram(terms), *(_gram(each) for each in terms.inputs)]
    products = [left * right for left, right in zip(deltas, inputs, strict=True)]
    squares = [each.sum((0, 1)) + ROUNDING * each.diagonal().sum(1) for each in products]
    # Going through W W^T, the penalty's error grows with |delta| |W|, however small delta W is.
    squares[0] += ROUNDING * (terms.slopes[:, 0] * deltas[0][2, 2] * vector_norm(first)).square()
    biases = torch.cat([each[0] + each[1] for each in terms.deltas[:-1]], 1)
    squares.append(vecdot(biases, biases).double() * (1 + ROUNDING))
    return torch.stack(squares, 1)


def _gram(stack: Tensor) -> Tensor:
    """3 x 3 x examples."""
    real, fake, mix = stack
    return _symmetric(*vector_norm(stack, dim=2).square(), vecdot(real, fake), *vecdot(stack[:2], mix))


def _first_gram(terms: Terms) -> Tensor:
    slopes = terms.slopes[:, 0]
    lengths = vector_norm(terms.real, dim=1), vector_norm(terms.fake, dim=1), slopes * terms.steepness
    with_mix = slopes * vecdot(terms.projected, terms.deltas[0][2])
    return _symmetric(*(each.square() for each in lengths), vecdot(terms.real, terms.fake), *with_mix)


def _symmetric(*entries: Tensor) -> Tensor:
    aa, bb, cc, ab, ac, bc = entries
    return torch.stack([aa, ab, ac, ab, bb, bc, ac, bc, cc]).view(3, 3, len(aa)).double()
