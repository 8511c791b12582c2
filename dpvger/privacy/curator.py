"""The gate between exact statistics and anything that is released."""

import math
from collections import Counter

import torch
from torch import Tensor

from dpvger.privacy.budget import Mechanism
from dpvger.privacy.randomness import Randomness


class Curator:
    """Runs the mechanisms of one label. Its log becomes the receipt, so no noisy output goes uncharged.

    A fit may depend on records only through what `release` and `count` return. The audit checks that.
    """

    def __init__(self, randomness: Randomness) -> None:
        self._randomness = randomness
        self._uses: Counter[Mechanism] = Counter()
        self._sampled: set[Mechanism] = set()

    @property
    def mechanisms(self) -> tuple[Mechanism, ...]:
        return tuple(self._uses)

    def sample(self, mechanism: Mechanism, size: int) -> Tensor:
        """The indices, on the CPU, of a fresh Poisson sample of `size` records for one step.

        The step must then run, even on an empty sample: drawing again would bias the sampling.
        """
        if mechanism in self._sampled:
            raise RuntimeError(f"The mechanism {mechanism.name!r} has a sample that it has not used.")
        self._sampled.add(mechanism)
        return (self._randomness.uniform(size) <= mechanism.sample_rate).nonzero().squeeze(1)

    def companions(self, rows: int, width: int) -> Tensor:
        """Secret standard normal draws, float64 on the CPU: one row for each record of the latest sample.

        For whatever is paired with a record inside its clipped term, such as a GAN's fake. From a known
        stream, an added record would shift the partners of all later ones, and so move more than one term.
        """
        return self._randomness.normal(rows * width).view(rows, width)

    def release(self, mechanism: Mechanism, exact: Tensor) -> Tensor:
        """`exact` plus noise, in float64, rounded to a public grid so that low bits tell nothing.

        The caller guarantees that one record moves `exact` by at most the mechanism's sensitivity in L2 norm.
        """
        self._charge(mechanism)
        noise = self._randomness.normal(exact.numel()).to(exact.device).view(exact.shape)
        grid = grid_of(mechanism)
        # Adding zero turns -0.0 into 0.0, whose sign would otherwise survive the rounding.
        return noise.mul_(mechanism.sigma).add_(exact).div_(grid).round_().mul_(grid).add_(0.0)

    def count(self, mechanism: Mechanism, size: int) -> int:
        """A noisy whole number, which may be negative."""
        return round(self.release(mechanism, torch.tensor([size], dtype=torch.float64)).item())

    def _charge(self, mechanism: Mechanism) -> None:
        if self._uses[mechanism] >= mechanism.steps:
            raise RuntimeError(f"The mechanism {mechanism.name!r} was run more often than it is charged.")
        if mechanism.sample_rate < 1 and mechanism not in self._sampled:
            raise RuntimeError(f"The mechanism {mechanism.name!r} needs a fresh sample for every step.")
        self._sampled.discard(mechanism)
        self._uses[mechanism] += 1


def grid_of(mechanism: Mechanism) -> float:
    """The power of two just under a thousandth of the noise."""
    return math.ldexp(1.0, math.floor(math.log2(mechanism.sigma / 1000)))
