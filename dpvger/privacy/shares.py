"""The public grids to which noisy values are rounded. On that of a share, they add exactly.

Each term of a share is rounded before the terms are added, which is not post-processing. It costs no
sensitivity all the same, because every term has Gaussian noise of at least DITHER steps of the grid:
docs/explanation/secure-sum.md has the argument.
"""

import math

import numpy as np

from dpvger.base.files import Array
from dpvger.privacy.budget import Mechanism

DITHER = 16


def grid_of(mechanism: Mechanism) -> float:
    """The grid of a release: the power of two just under a thousandth of the noise."""
    return math.ldexp(1.0, math.floor(math.log2(mechanism.sigma / 1000)))


def step_of(mechanism: Mechanism) -> float:
    """The grid of a share: a power of two near a millionth of the noise."""
    return grid_of(mechanism) / 1024


def in_steps(mechanism: Mechanism, noisy: Array) -> Array:
    """The words of a share, from what its Curator gave."""
    words: Array = (noisy.ravel() / step_of(mechanism)).astype(np.dtype("<i8"))
    return words
