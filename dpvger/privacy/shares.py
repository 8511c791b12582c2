"""A site's part of the noise of a secure sum, in whole numbers that add exactly.

Each term of a share is rounded before the terms are added, which is not post-processing. It costs no
sensitivity all the same, because every term has Gaussian noise of at least DITHER steps of the grid:
docs/explanation/secure-sum.md has the argument.
"""

import math

import numpy as np
import torch
from torch import Tensor

from dpvger.base.files import Array
from dpvger.privacy.budget import Mechanism
from dpvger.privacy.curator import grid_of
from dpvger.privacy.randomness import Randomness

DITHER = 16


def step_of(mechanism: Mechanism) -> float:
    """The grid of a share: a power of two near a millionth of the noise."""
    return grid_of(mechanism) / 1024


def noisy_steps(mechanism: Mechanism, exact: Tensor, part: float, randomness: Randomness) -> Array:
    """`exact` plus noise of `part` of the mechanism's variance, as int64 steps of its grid."""
    step = step_of(mechanism)
    sigma = max(mechanism.sigma * math.sqrt(part) / step, DITHER)
    noise = randomness.normal(exact.numel()).mul_(sigma)
    steps: Array = noise.add_(exact.cpu().double().flatten() / step).round_().to(torch.int64).numpy()
    return steps.astype(np.dtype("<i8"), copy=False)
