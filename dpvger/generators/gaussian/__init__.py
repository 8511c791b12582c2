"""The default generator: a Gaussian per label, from noisy counts, sums and second moments."""

from dpvger.generators.gaussian.cohort.pooling import CohortPool, CurvesPool
from dpvger.generators.gaussian.denoising import Gaussian
from dpvger.generators.gaussian.pooling import GaussianPool
from dpvger.generators.gaussian.recipe import MAX_NOISE_RATIO, clip_norm, noise_ratio
from dpvger.generators.gaussian.statistics import check, fit
from dpvger.studies.encoder_settings import CURVES_LIMITS
from dpvger.studies.study import Study

__all__ = ["MAX_NOISE_RATIO", "Gaussian", "GaussianPool", "check", "clip_norm", "fit", "noise_ratio", "pool"]


def pool(study: Study) -> GaussianPool:
    if study.encoder.kind == "curves":
        return CurvesPool(study)
    small = sum(column.terms for column in study.data.columns.values()) <= CURVES_LIMITS["terms"]
    return CohortPool(study) if study.encoder.kind == "table" and small else GaussianPool(study)
