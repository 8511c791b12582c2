"""What a site is willing to pay, the mechanisms that it pays for, and what they give."""

import math
from dataclasses import dataclass

import numpy as np
from pydantic import Field, field_validator

from dpvger.base.files import Array
from dpvger.base.settings import Settings


class Budget(Settings):
    """An (epsilon, delta) bound on all that leaves a site. It has no default."""

    epsilon: float
    delta: float

    @field_validator("epsilon")
    @classmethod
    def _sensible_epsilon(cls, epsilon: float) -> float:
        if not 1e-3 <= epsilon <= 1000:
            raise ValueError(f"{epsilon:g} is no usable epsilon. Choose from 0.001 to 1000; 1 is common.")
        return epsilon

    @field_validator("delta")
    @classmethod
    def _sensible_delta(cls, delta: float) -> float:
        if not 1e-15 <= delta <= 0.01:
            raise ValueError(
                f"{delta:g} is no usable delta. Choose from 1e-15 to 0.01, and well under one over the "
                "number of records; 1e-6 is common."
            )
        return delta


class Mechanism(Settings):
    """`steps` Gaussian mechanisms, each on a Poisson sample. One object drives noise, sampling and account.

    Every field must come from settings or from earlier noisy outputs, since receipts publish it.
    """

    name: str = Field(max_length=100)
    sensitivity: float = Field(gt=0)
    noise_multiplier: float = Field(gt=0)
    sample_rate: float = Field(default=1.0, gt=0, le=1)
    steps: int = Field(default=1, ge=1)

    @property
    def sigma(self) -> float:
        """The standard deviation of the noise on each entry."""
        return self.sensitivity * self.noise_multiplier


@dataclass(frozen=True)
class Measurement:
    """A statistic with its noise, whose standard deviation on each entry of `value` is `sigma`."""

    value: Array
    sigma: float


# The public grids to which noisy values are rounded. On that of a share, they add exactly.
# Each term of a share is rounded before the terms are added, which is not post-processing. It costs no
# sensitivity all the same, because every term has Gaussian noise of at least DITHER steps of the grid:
# docs/explanation/secure-sum.md has the argument.
DITHER = 16


def grid_of(mechanism: Mechanism) -> float:
    """The grid of a release: the power of two just under a thousandth of the noise."""
    return math.ldexp(1.0, math.floor(math.log2(mechanism.sigma / 1000)))


def step_of(mechanism: Mechanism) -> float:
    """The grid of a share: a power of two near a millionth of the noise."""
    return grid_of(mechanism) / 1024


def in_steps(mechanism: Mechanism, noisy: Array) -> Array:
    """The words of a share, from what its Curator gave."""
    words: Array = (noisy.ravel() * (1 / step_of(mechanism))).astype(np.dtype("<i8"))
    return words
