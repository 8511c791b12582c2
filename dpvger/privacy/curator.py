"""The one gate between exact statistics and anything that leaves: releases, shares and scores."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dpvger.base.files import Array
from dpvger.privacy.accounting import share_of
from dpvger.privacy.budget import DITHER, Budget, Measurement, Mechanism, grid_of, step_of
from dpvger.privacy.randomness import Randomness

CHUNK = 1 << 16  # Draws that stay in the cache. Stored seeds give other noise if this changes.


class Query(ABC):
    """A statistic of one label's vectors, for `Curator.measure`. Its attributes are public or already noisy.

    Attributes:
        name: Its name on the receipt.
        size: How many numbers it has.
        sensitivity: How far one vector, whatever it holds, can move them in L2 norm.
    """

    name: str
    size: int
    sensitivity: float

    @abstractmethod
    def exact(self, vectors: Tensor) -> Tensor:
        """The numbers without noise, in float64."""

    def priced(self, budget: Budget, share: float) -> Mechanism:
        """The mechanism that measures it for `share` of the budget's mu^2."""
        return share_of(budget, share, self.name, self.sensitivity)


def clip_rows(rows: Tensor, bound: float) -> Tensor:
    """Scales each row to a norm of at most `bound`; a row that is not finite becomes zero.

    Works in float64, which no device computes in reduced precision.
    """
    rows = rows.double()
    norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    clipped: Tensor = rows * (bound / norms.clamp(min=bound))
    clipped[~norms.isfinite().squeeze(1)] = 0
    return clipped


class Curator:
    """Runs the mechanisms of one label. Its log becomes the receipt, so no noisy output goes uncharged.

    A fit may depend on records only through what `measure`, `release` and `count` return. The audit checks
    that. For a share of a secure sum, a curator adds only `part` of each mechanism's variance.
    """

    def __init__(self, randomness: Randomness, part: float | None = None) -> None:
        self._randomness, self._part = randomness, part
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

    def measure(self, query: Query, vectors: Tensor, mechanism: Mechanism) -> Measurement:
        """The query's statistic of `vectors`, with the noise of `mechanism`: see `Query.priced`."""
        exact = query.exact(vectors)
        if exact.numel() != query.size or not query.sensitivity <= mechanism.sensitivity:
            raise RuntimeError(f"The query {query.name!r} does not suit its size or its mechanism.")
        return Measurement(self.release(mechanism, exact).cpu().numpy(), mechanism.sigma)

    def release(self, mechanism: Mechanism, exact: Tensor) -> Tensor:
        """`exact` plus noise, in float64, rounded to a public grid so that low bits tell nothing.

        The caller guarantees that one record moves `exact` by at most the mechanism's sensitivity in L2 norm.
        """
        self._charge(mechanism)
        noise = self._randomness.normal(exact.numel()).to(exact.device).view(exact.shape)
        sigma, grid = self._sigma_and_grid(mechanism)
        # Adding zero turns -0.0 into 0.0, whose sign would otherwise survive the rounding.
        return noise.mul_(sigma / grid).add_(exact, alpha=1 / grid).round_().mul_(grid).add_(0.0)

    def words(self, mechanisms: Sequence[Mechanism], sizes: Sequence[int]) -> Array:
        """More noise for a share that is paid for: so many words for each mechanism, on its grid."""
        words: Array = np.repeat([it / grid for it, grid in map(self._sigma_and_grid, mechanisms)], sizes)
        for start in range(0, len(words), CHUNK):
            chunk = words[start : start + CHUNK]
            chunk *= self._randomness.normal(len(chunk)).numpy()
        np.rint(words, out=words)
        return words.astype("<i8")

    def _sigma_and_grid(self, mechanism: Mechanism) -> tuple[float, float]:
        if self._part is None:
            return mechanism.sigma, grid_of(mechanism)
        step = step_of(mechanism)
        return max(mechanism.sigma * math.sqrt(self._part), DITHER * step), step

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
