"""Where a logistic regression on the records themselves would lie. docs/explanation/intervals.md says why."""

from dataclasses import replace

import numpy as np

from dpvger.base.files import Array
from dpvger.generators.gaussian.cohort.dependence import between_columns
from dpvger.generators.gaussian.cohort.effects import effects_of
from dpvger.generators.gaussian.cohort.inference import Cohort
from dpvger.learning.appraisal import Z
from dpvger.learning.regression import regression_of

DRAWS = 400
LOOSER = 8.0  # The prior's variance over the model's. What suits prediction would pull an interval to 1.
# Moments do not fix a logistic regression. These are the errors that are allowed for that, as shares of:
SIZE = 0.12  # the log odds ratio,
SHAPE = 0.5  # its distance from the linear discriminant's,
OVERLAP = 0.06  # and how far other columns can stand in for this one,
LEAST_OVERLAP = 0.25  # which is taken to be at least this share of its own variance.
RIDGE = 1e-3


class Intervals:
    """For log odds ratios of each of the cohort's labels against the one at `base`."""

    def __init__(self, cohort: Cohort, base: int) -> None:
        moments, tight, supports = cohort.moments, cohort.effects, cohort.populations[0].supports
        covariance, ridge = tight.covariance, RIDGE * np.eye(len(tight.prior))
        errors = np.full_like(covariance, 0.5 / (1 / moments.covariance_noise).sum())
        loose = effects_of(moments, covariance, errors, LOOSER * tight.prior, tight.weights)
        people = [
            replace(each, mean=mean) for each, mean in zip(cohort.populations, loose.means, strict=True)
        ]
        additive = regression_of(replace(cohort, populations=people, effects=loose, pairs={}), 0, DRAWS)
        self._draws = (additive.weights - additive.weights[..., [base]]).double().numpy()
        self._discriminant = (loose.weights - loose.weights[base]).T
        alone = covariance * ~between_columns(supports)
        self._inflation = np.linalg.inv(covariance + ridge) - (1 - LEAST_OVERLAP) * np.linalg.inv(
            alone + ridge
        )
        scores = tight.weights - tight.weights[base]
        self._separation = (scores @ covariance * scores).sum(1)

    def ends(self, span: slice, changes: Array) -> tuple[Array, Array]:
        """The low and high ends, by label, for each row of `changes` to the terms in `span`."""
        ratios = changes @ self._draws[:, span]
        middle, overlap = ratios.mean(0), (changes @ self._inflation[span, span] * changes).sum(1).clip(min=0)
        misfit = (SIZE * middle) ** 2 + (SHAPE * (middle - changes @ self._discriminant[span])) ** 2
        half = Z * np.sqrt(ratios.var(0) + misfit + OVERLAP**2 * np.outer(overlap, self._separation))
        return middle - half, middle + half
