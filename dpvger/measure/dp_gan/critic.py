"""What training needs of a critic, the only part of a GAN that sees records."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from dpvger.measure.dp_gan.groups import Groups


@dataclass(frozen=True)
class CriticBatch:
    """`coins` has two uniform draws in [0, 1] per real example. The number of `fakes` is public."""

    real: Tensor
    fakes: Tensor
    coins: Tensor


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
