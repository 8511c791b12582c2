"""A Bayesian network with a mean-field Gaussian posterior and a fixed Gaussian prior."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

# Variances of a weight, times the number of its layer's inputs. A prior on this scale keeps logits moderate.
PRIOR_VARIANCE = 10.0
INITIAL_VARIANCE = 0.1
_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0}
_ADAM |= {"fused": True, "amsgrad": False, "maximize": False}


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


class Network(nn.Module):
    """`sizes` runs from the inputs to the labels. Inputs are first standardised by `centre` and `scale`."""

    centre: Tensor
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
        """The Monte Carlo predictive distribution."""
        inputs = (vectors - self.centre) / self.scale
        total = vectors.new_zeros(len(vectors), self.sizes[-1])
        for layers in self.draws(draws):
            hidden = inputs
            for depth, weights in enumerate(layers):
                hidden = torch.addmm(weights[-1], hidden.relu() if depth else hidden, weights[:-1])
            total += (hidden + log_prior).softmax(1)
        return total / draws


def minimise(network: Network, energies: Iterable[Tensor], steps: int, rate: float) -> None:
    """A step of Adam for each energy, which is computed only when it is asked for. The rate falls to zero."""
    # Adam as a function: its class would import PyTorch's compiler, which takes longer than most trainings.
    weights: list[Tensor] = list(network.parameters())
    means, squares = ([torch.zeros_like(each) for each in weights] for _ in range(2))
    counts = [each.new_zeros(()) for each in weights]
    for step, energy in enumerate(energies):
        gradients = list(torch.autograd.grad(energy, weights))
        adam(weights, gradients, means, squares, [], counts, lr=rate * (1 - step / steps), **_ADAM)
