"""Grouped clipping. A critic's parameters come in blocks, and each group of blocks has its own bound."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Self

import torch
from torch import Tensor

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
