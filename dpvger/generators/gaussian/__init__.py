"""The default generator: a Gaussian per label, from noisy counts, sums and second moments."""

from dpvger.generators.gaussian.denoising import Gaussian
from dpvger.generators.gaussian.pooling import GaussianPool
from dpvger.generators.gaussian.recipe import DROWNS_ABOVE, clip_norm, noise_ratio
from dpvger.generators.gaussian.statistics import check, fit

pool = GaussianPool

__all__ = ["DROWNS_ABOVE", "Gaussian", "GaussianPool", "check", "clip_norm", "fit", "noise_ratio", "pool"]
