"""A statistic before its noise, and the clipping that bounds what one record adds to it."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from dpvger.privacy.budget import Budget, Mechanism
from dpvger.privacy.calibration import share_of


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
