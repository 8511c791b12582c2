"""The generator network, which alone is released, and how a critic's gradients are clipped."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from typing import Protocol, Self

import torch
from torch import Tensor
from torch.nn import functional

from dpvger.release import Generator

MAX_WEIGHT = 1e6
SLOPE = 0.2
"""Of every leaky ReLU, in generators and critics."""


def layer_shapes(sizes: Sequence[int]) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for depth, (inputs, outputs) in enumerate(pairwise(sizes)):
        shapes |= {f"weight{depth}": (outputs, inputs), f"bias{depth}": (outputs,)}
    return shapes


@dataclass(frozen=True)
class GeneratorNetwork:
    """Dense layers on a standard normal input. `output` is "sigmoid" or "linear", times `scale`."""

    arrays: dict[str, Tensor]
    output: str
    scale: float = 1.0

    @classmethod
    def fresh(cls, sizes: Sequence[int], output: str, scale: float, random: torch.Generator) -> Self:
        arrays = {}
        for name, shape in layer_shapes(sizes).items():
            start = torch.rand(shape, generator=random, device=random.device) * 2 - 1
            arrays[name] = start / math.sqrt(shape[-1])
        arrays[f"bias{len(sizes) - 2}"].fill_(-1.5 if output == "sigmoid" else 0)
        return cls(arrays, output, scale)

    @classmethod
    def of(cls, generator: Generator, device: torch.device) -> Self:
        """Takes a generator that passed `check`."""
        arrays = {
            name: torch.tensor(array).to(device, torch.float32) for name, array in generator.arrays.items()
        }
        return cls(arrays, str(generator.form["output"]))

    def copy(self) -> Self:
        return replace(self, arrays={name: array.detach().clone() for name, array in self.arrays.items()})

    def sample(self, size: int, random: torch.Generator) -> Tensor:
        hidden = torch.randn(size, self.arrays["weight0"].shape[1], generator=random, device=random.device)
        for depth in range(len(self.arrays) // 2):
            inputs = functional.leaky_relu(hidden, SLOPE) if depth else hidden
            hidden = functional.linear(inputs, self.arrays[f"weight{depth}"], self.arrays[f"bias{depth}"])
        return hidden.sigmoid() if self.output == "sigmoid" else hidden * self.scale

    def released(self, count: int) -> Generator:
        """Folds `scale` into the last layer. Even a GAN that diverged gives a release that is valid."""
        last, arrays = list(self.arrays)[-2:], {}
        for name, array in self.arrays.items():
            scaled = array.detach() * (self.scale if name in last else 1)
            arrays[name] = scaled.nan_to_num_(0).clamp_(-MAX_WEIGHT, MAX_WEIGHT).cpu().numpy()
        return Generator(count, arrays, {"output": self.output})


@dataclass(frozen=True)
class CriticBatch:
    """`coins` has two uniform draws in [0, 1] per real example. The number of `fakes` is public."""

    real: Tensor
    fakes: Tensor
    coins: Tensor


MIN_BOUND = 1e-6


@dataclass(frozen=True)
class Groups:
    """`of_block` names each block's group. Every field must come from public or noisy values.

    A group's gradient is clipped to its bound, then rescaled so that the bound becomes its `weight`.
    """

    of_block: tuple[int, ...]
    weights: tuple[float, ...]
    bounds: Tensor

    @classmethod
    def single(cls, blocks: int, bound: float, device: torch.device) -> Self:
        return cls((0,) * blocks, (1.0,), torch.tensor([bound], dtype=torch.float64, device=device))

    @classmethod
    def clustered(cls, squares: Tensor, sizes: Sequence[int], most: int) -> Self:
        """Groups for the squared norms (examples x blocks) of public gradients. The last block is the biases.

        Weights go as the fourth root of a group's size, which minimises total noise relative to the bounds.
        """
        members = cluster(squares.sqrt().mean(0).clamp(min=MIN_BOUND).tolist(), most)
        of_block = {block: group for group, blocks in enumerate(members) for block in blocks}
        totals = [sum(sizes[block] for block in blocks) for blocks in members]
        weights = tuple((total / max(totals)) ** 0.25 for total in totals)
        return cls(tuple(of_block[b] for b in range(len(sizes))), weights, torch.empty(0)).adapted(squares)

    def adapted(self, squares: Tensor) -> Self:
        """Each bound becomes its group's mean norm over public examples."""
        return replace(self, bounds=self.norms(squares).mean(0).nan_to_num(1, 1).clamp(min=MIN_BOUND))

    def norms(self, squares: Tensor) -> Tensor:
        """From examples x blocks, squared, to examples x groups."""
        index = torch.tensor(self.of_block, device=squares.device)
        return squares.new_zeros(len(squares), len(self.weights)).index_add_(1, index, squares).sqrt_()

    def factors(self, squares: Tensor) -> Tensor:
        """What to multiply each example's gradient by, as examples x blocks."""
        scaled = clip_factors(self.norms(squares), self.bounds) * self.bounds.new_tensor(self.weights)
        return (scaled / self.bounds)[:, list(self.of_block)]


def clip_factors(norms: Tensor, bounds: Tensor) -> Tensor:
    return bounds / torch.maximum(norms, bounds)


def group_sensitivity(weights: Sequence[float]) -> float:
    """One record moves every group at once, so all groups are one mechanism: sqrt(k) for k equal weights."""
    return math.hypot(*weights)


def cluster(bounds: Sequence[float], most: int) -> list[list[int]]:
    """Merges the groups of weights whose bounds are nearest in ratio. The biases, last, stay apart."""
    if most == 1:
        return [list(range(len(bounds)))]
    groups = [([block], bound) for block, bound in enumerate(bounds[:-1])]
    while len(groups) > most - 1:
        first, second = min(combinations(groups, 2), key=lambda pair: abs(math.log(pair[0][1] / pair[1][1])))
        groups = [each for each in groups if each not in (first, second)]
        groups.append((first[0] + second[0], math.hypot(first[1], second[1])))
    return [*sorted(sorted(blocks) for blocks, _ in groups), [len(bounds) - 1]]


class Critic(Protocol):
    weights: Tensor
    """All parameters in one vector. Gradients have its layout."""

    block_sizes: list[int]
    """How many parameters are in each block that can be clipped apart."""

    def generator_loss(self, fakes: Tensor) -> Tensor: ...

    def gradient(self, batch: CriticBatch, groups: Groups | None) -> Tensor:
        """The sum over examples of the loss's gradients, each clipped by `groups` if given.

        With groups, adding a real example moves the sum by at most `group_sensitivity(groups.weights)`.
        """

    def squares(self, batch: CriticBatch) -> Tensor:
        """Squared norms of the real examples' gradients, in float64, as examples x blocks."""
