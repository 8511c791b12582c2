"""The three kinds of classifier, as functions from vectors to probabilities. Their fitting is elsewhere."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

from dpvger.base.files import Array
from dpvger.base.settings import Settings

# Variances of a weight, times the number of its layer's inputs. A prior on this scale keeps logits moderate.
PRIOR_VARIANCE = 10.0
INITIAL_VARIANCE = 0.1

OnnxValue = Any
"""A value of an ONNX graph under construction. It has no stricter type here, as a site lacks ONNX."""


class Shape(Settings):
    """What a model's header says of its classifier. `sizes` runs from the inputs to the labels."""

    kind: str
    sizes: tuple[Annotated[int, Field(ge=1)], ...] = Field(min_length=2, max_length=10)
    pairs: tuple[tuple[NonNegativeInt, NonNegativeInt], ...] = Field(default=(), max_length=1000)
    rank: int = Field(default=0, ge=0, le=32)


class Classifier(nn.Module, ABC):
    """`centre` is the mean of the vectors that it learned from. `pairs` are the terms that it multiplies."""

    kind: ClassVar[str]
    sizes: tuple[int, ...]
    centre: Tensor
    pairs: tuple[tuple[int, int], ...] = ()
    rank: int = 0

    @classmethod
    @abstractmethod
    def blank(cls, shape: Shape) -> Self:
        """One to load stored arrays into. Raises ValueError for a shape that no fit gives."""

    @abstractmethod
    def probabilities(self, vectors: Tensor, log_prior: Tensor) -> Tensor:
        """The posterior predictive distribution, with a row for each vector and a column for each label."""

    @abstractmethod
    def onnx(self, vectors: OnnxValue) -> OnnxValue:
        """The logits before the prior is added, by draw of the weights, row and label."""

    def state(self) -> tuple[Shape, dict[str, Array]]:
        """All that a model's file keeps of it."""
        shape = Shape(kind=self.kind, sizes=self.sizes, pairs=self.pairs, rank=self.rank)
        return shape, {name: tensor.cpu().numpy() for name, tensor in self.state_dict().items()}


class Layer(nn.Module):
    """The last row of `mean` and `log_variance` is the bias."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        random: torch.Generator,
        prior: float = PRIOR_VARIANCE,
        start: float = INITIAL_VARIANCE,
    ) -> None:
        super().__init__()
        mean = torch.randn(inputs + 1, outputs, generator=random, device=random.device) / math.sqrt(inputs)
        self.mean = nn.Parameter(mean)
        self.log_variance = nn.Parameter(torch.full_like(mean, math.log(start / inputs)))
        self.prior_variance = prior / inputs

    def forward(self, inputs: Tensor, random: torch.Generator) -> Tensor:
        """Local reparameterisation: samples each row's activations, not the weights."""
        variance = self.log_variance.exp()
        centre = torch.addmm(self.mean[-1], inputs, self.mean[:-1])
        spread = torch.addmm(variance[-1], inputs.square(), variance[:-1]).sqrt()
        return centre + spread * torch.randn(centre.shape, generator=random, device=centre.device)

    def draw(self, random: torch.Generator) -> Tensor:
        noise = torch.randn(self.mean.shape, generator=random, device=random.device).to(self.mean.device)
        return self.mean + (self.log_variance / 2).exp() * noise

    def divergence(self) -> Tensor:
        """KL(posterior || prior)."""
        second_moment = (self.log_variance.exp() + self.mean.square()) / self.prior_variance
        return (second_moment - 1 - self.log_variance + math.log(self.prior_variance)).sum() / 2


class Network(Classifier):
    """Bayesian, with a mean-field Gaussian posterior. Inputs are standardised by `centre` and `scale`."""

    kind = "network"
    scale: Tensor

    def __init__(
        self,
        sizes: Sequence[int],
        random: torch.Generator,
        prior: float = PRIOR_VARIANCE,
        start: float = INITIAL_VARIANCE,
    ) -> None:
        super().__init__()
        self.sizes = tuple(sizes)
        self.layers = [Layer(inputs, outputs, random, prior, start) for inputs, outputs in pairwise(sizes)]
        nn.init.zeros_(self.layers[-1].mean)  # A short training cannot undo a random start.
        self.stack = nn.ModuleList(self.layers)
        self.register_buffer("centre", torch.zeros(sizes[0], device=random.device))
        self.register_buffer("scale", torch.ones(1, device=random.device))

    @classmethod
    def blank(cls, shape: Shape) -> Self:
        return cls(shape.sizes, torch.Generator())

    def forward(self, vectors: Tensor, random: torch.Generator) -> Tensor:
        """Logits under an independent draw of the weights for each row."""
        hidden: Tensor = self.layers[0]((vectors - self.centre) / self.scale, random)
        for layer in self.layers[1:]:
            hidden = layer(hidden.relu(), random)
        return hidden

    def divergence(self) -> Tensor:
        return torch.stack([layer.divergence() for layer in self.layers]).sum()

    @torch.no_grad()
    def draws(self, count: int = 16) -> Iterator[list[Tensor]]:
        """Every layer's weights. They are the same at each call, so a row's answer depends on it alone."""
        random = torch.Generator().manual_seed(0)
        for _ in range(count):
            yield [layer.draw(random) for layer in self.layers]

    @torch.no_grad()
    def probabilities(self, vectors: Tensor, log_prior: Tensor, draws: int = 16) -> Tensor:
        inputs = (vectors - self.centre) / self.scale
        total = vectors.new_zeros(len(vectors), self.sizes[-1])
        for layers in self.draws(draws):
            hidden = inputs
            for depth, weights in enumerate(layers):
                hidden = torch.addmm(weights[-1], hidden.relu() if depth else hidden, weights[:-1])
            total += (hidden + log_prior).softmax(1)
        return total / draws

    def onnx(self, vectors: OnnxValue) -> OnnxValue:
        hidden = (vectors - self.centre) / self.scale
        for depth, weights in enumerate(map(torch.stack, zip(*self.draws(), strict=True))):
            hidden = (hidden.op("Relu") if depth else hidden) @ weights[:, :-1] + weights[:, -1:]
        return hidden


class Regression(Classifier):
    """A Bayesian logistic regression on a table's terms and a few of their products.

    `weights` holds draws from the posterior, in pairs that mirror each other about its mean. A draw has a
    column for each label, and a row for each of `features` and then the bias.
    """

    kind = "regression"
    DRAWS = 32
    weights: Tensor

    def __init__(self, sizes: Sequence[int], pairs: Sequence[tuple[int, int]]) -> None:
        super().__init__()
        self.sizes, self.pairs = tuple(sizes), tuple(pairs)
        self.register_buffer("centre", torch.zeros(sizes[0]))
        self.register_buffer("weights", torch.zeros(self.DRAWS, sizes[0] + len(pairs) + 1, sizes[-1]))

    @classmethod
    def blank(cls, shape: Shape) -> Self:
        if len(shape.sizes) > 2 or any(max(pair) >= shape.sizes[0] for pair in shape.pairs):
            raise ValueError("its regression has terms that the study does not")
        return cls(shape.sizes, shape.pairs)

    def features(self, vectors: Tensor) -> Tensor:
        """Each term less its `centre`, and then the product of each of `pairs` of those."""
        terms = vectors - self.centre
        first, second = ([pair[side] for pair in self.pairs] for side in (0, 1))
        return torch.cat([terms, terms[:, first] * terms[:, second]], 1)

    def logits(self, vectors: Tensor, log_prior: Tensor) -> Tensor:
        """By draw, label and row. One product serves all draws."""
        weights, biases = self.weights[:, :-1].mT.flatten(0, 1), (self.weights[:, -1] + log_prior).view(-1, 1)
        logits = torch.addmm(biases, weights, self.features(vectors).T)
        return logits.view(len(self.weights), self.sizes[-1], len(vectors))

    def probabilities(self, vectors: Tensor, log_prior: Tensor) -> Tensor:
        return self.logits(vectors, log_prior).softmax(1).mean(0).T

    def onnx(self, vectors: OnnxValue) -> OnnxValue:
        features = vectors - self.centre
        if self.pairs:
            first, second = (features.op("Gather", list(it), axis=1) for it in zip(*self.pairs, strict=True))
            features = features.op("Concat", first * second, axis=1)
        return features @ self.weights[:, :-1] + self.weights[:, -1:]


def distances(points: Tensor, means: Tensor, axes: Tensor) -> Tensor:
    """Squared, less the part along a label's axes: a row for each point, and a column for each label."""
    along = (points @ axes.flatten(0, 1).T).view(-1, *axes.shape[:2]) - (axes @ means[..., None])[..., 0]
    whole = points.square().sum(1, keepdim=True) - 2 * points @ means.T + means.square().sum(1)
    return (whole - along.square().sum(2)) / points.shape[1]


class Subspaces(Classifier):
    """The negative log distance from each label's affine subspace, corrected by a variational `head`.

    In the coordinates `(vector - centre) @ metric`, a subspace runs through a label's mean along its `rank`
    axes. `sharpness` is the stored name of the inverse temperature.
    """

    kind = "subspaces"
    MOST_LABELS, MOST_DIMENSIONS = 100, 1024
    LEAST_DISTANCE, HEAD_SCALE = 0.01, 4.0
    metric: Tensor
    means: Tensor
    axes: Tensor
    offsets: Tensor
    sharpness: Tensor

    def __init__(self, sizes: Sequence[int], rank: int) -> None:
        super().__init__()
        self.sizes, self.rank = tuple(sizes), rank
        size, labels = sizes
        shapes = {"centre": [size], "metric": [size, size], "means": [labels, size]}
        shapes |= {"axes": [labels, rank, size], "offsets": [labels], "sharpness": [1]}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape))
        self.head = Network((labels, labels), torch.Generator(), prior=1.0 * labels, start=0.01 * labels)
        self.head.scale.fill_(self.HEAD_SCALE)

    @classmethod
    def can_hold(cls, dimension: int, labels: int) -> bool:
        return dimension <= cls.MOST_DIMENSIONS and labels <= cls.MOST_LABELS

    @classmethod
    def blank(cls, shape: Shape) -> Self:
        if len(shape.sizes) > 2 or not shape.rank or not cls.can_hold(*shape.sizes):
            raise ValueError("its subspaces are unlike any that is trained")
        return cls(shape.sizes, shape.rank)

    def features(self, squared_distances: Tensor) -> Tensor:
        """Negative log distances, less their mean over the labels."""
        logs = (squared_distances + self.offsets).clamp(min=self.LEAST_DISTANCE).log()
        return logs.mean(1, keepdim=True) - logs

    def probabilities(self, vectors: Tensor, log_prior: Tensor) -> Tensor:
        features = self.features(distances((vectors - self.centre) @ self.metric, self.means, self.axes))
        return self.head.probabilities(features, self.sharpness * features + log_prior)

    def onnx(self, vectors: OnnxValue) -> OnnxValue:
        apart = ((vectors - self.centre) @ self.metric).op("Unsqueeze", [0]) - self.means[:, None]
        whole, along = (each.op("ReduceSumSquare", [2], keepdims=0) for each in (apart, apart @ self.axes.mT))
        squared = (whole - along).op("Transpose") / len(self.centre) + self.offsets
        logs = squared.op("Max", self.LEAST_DISTANCE).op("Log")
        features = logs.op("ReduceMean", [1]) - logs
        return self.head.onnx(features) + features * self.sharpness


CLASSIFIERS: dict[str, type[Classifier]] = {each.kind: each for each in (Network, Regression, Subspaces)}
