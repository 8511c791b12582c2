"""The default generator: a Gaussian per label, from noisy counts, sums and second moments."""

import torch

from dpvger.base.files import check_arrays
from dpvger.encoders.choice import encoder_of
from dpvger.generators.gaussian.cohort.pooling import CohortPool, CurvesPool
from dpvger.generators.gaussian.denoising import Gaussian
from dpvger.generators.gaussian.pooling import GaussianPool
from dpvger.measure.gaussian import FURTHER, MAX_NOISE_RATIO, Ball, clip_norm, fit, noise_ratio
from dpvger.release import MAX_COUNT, Generator
from dpvger.studies.encoder_settings import CURVES_LIMITS
from dpvger.studies.study import Study

__all__ = ["MAX_NOISE_RATIO", "Gaussian", "GaussianPool", "check", "clip_norm", "fit", "noise_ratio", "pool"]

LARGEST_VALUE = 1e15


def pool(study: Study) -> GaussianPool:
    if study.encoder.kind == "curves":
        return CurvesPool(study)
    small = sum(column.terms for column in study.data.columns.values()) <= CURVES_LIMITS["terms"]
    return CohortPool(study) if study.encoder.kind == "table" and small else GaussianPool(study)


def check(generator: Generator, study: Study) -> None:
    size = encoder_of(study).dimension
    optional = {"centre": (size,)} | {it.name: (it(Ball(torch.zeros(size), 1)).size,) for it in FURTHER}
    shapes = {"sum": (size,)} | {name: shape for name, shape in optional.items() if name in generator.arrays}
    check_arrays(generator.arrays, shapes, LARGEST_VALUE)
    pilot = generator.form.get("pilot")
    if not isinstance(pilot, int) or abs(pilot) > MAX_COUNT:
        raise ValueError("its pilot count is missing, or absurd")
    sigmas = {name: each.sigma for name, each in generator.measurements.items()}
    noised = {"pilot count", "count", *shapes} - {"centre"}  # A sum's centre is given, not measured.
    if not all(1e-9 < sigmas.get(name, 0) < 1e12 for name in noised):
        raise ValueError("its receipt does not give a usable noise level for every statistic")
