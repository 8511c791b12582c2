"""The default generator: a Gaussian per label, from noisy counts, sums and second moments."""

from dpvger.generators.gaussian.denoising import Gaussian
from dpvger.generators.gaussian.pooling import GaussianPool
from dpvger.generators.gaussian.recipe import MAX_NOISE_RATIO, clip_norm, noise_ratio
from dpvger.generators.gaussian.statistics import check, fit

pool = GaussianPool

__all__ = ["MAX_NOISE_RATIO", "Gaussian", "GaussianPool", "check", "clip_norm", "fit", "noise_ratio", "pool"]
