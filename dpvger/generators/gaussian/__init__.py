"""The default generator: a Gaussian per label, from a noisy count, sum and second moment."""

from dpvger.generators.gaussian.pooling import GaussianPool as pool
from dpvger.generators.gaussian.statistics import check, fit

__all__ = ["check", "fit", "pool"]
