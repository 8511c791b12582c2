"""How the other methods learn a time to an event or a number: as a Poisson regression, or a linear one."""

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import PoissonRegressor, Ridge

from dpvger.base.files import Array
from dpvger.models.families import Numbers, family_of
from dpvger.studies.study import Study

PENALTY = 25.0  # A term of the usual deviation is expected to move the output by about 0.2.
PASSES = 5


class Targets:
    """`targets` has a row for each record: its standardised number or its event, and its exposure.

    A time's exposure is the baseline's cumulative hazard up to it: Breslow's, under the `hazards` given.
    """

    def __init__(self, study: Study, outcomes: Array, hazards: Array | float = 1.0) -> None:
        family = family_of(study)
        self.numbers = family if isinstance(family, Numbers) else None
        if self.numbers:
            positions = self.numbers.position(outcomes[:, 0])
            self._mean, self._scale = positions.mean(), positions.std() + 1e-12
            self.targets = np.c_[(positions - self._mean) / self._scale, np.ones(len(positions))]
        else:
            places = np.unique(outcomes[:, 0], return_inverse=True)[1]
            at_risk = np.bincount(places, hazards * np.ones(len(places)))[::-1].cumsum()[::-1]
            baseline = (np.bincount(places, outcomes[:, 1]) / at_risk).cumsum().clip(1e-9)
            self._scale, self.targets = baseline[-1], np.c_[outcomes[:, 1], baseline[places]]

    def values(self, outputs: Array) -> Array:
        """Predicted numbers, or from log hazards the risks by the horizon."""
        if self.numbers:
            return self.numbers.number(self._mean + self._scale * outputs)
        risks: Array = -np.expm1(-self._scale * np.exp(outputs.clip(-30, 30)))
        return risks


def regressed(study: Study, terms: Array, outcomes: Array, inputs: Array, trees: bool = False) -> Array:
    """The values for `inputs` without privacy: by boosted trees, or by least squares or Cox's regression with
    a weak ridge. Cox's alternates between the baseline and the weights.
    """
    if not len(terms):
        return np.zeros(len(inputs))
    task, unit = Targets(study, outcomes), 1 if trees else terms.std(0).mean() + 1e-9
    if not np.ptp(task.targets[:, 0]) and not outcomes[:, 1:].any():
        return task.values(np.zeros(len(inputs)))
    for left in reversed(range(1 if task.numbers else PASSES)):
        happened, exposure = task.targets.T
        if trees:
            loss = "squared_error" if task.numbers else "poisson"
            model = HistGradientBoostingRegressor(
                loss, max_depth=3, l2_regularization=10, early_stopping=False
            )
        else:
            poisson = PoissonRegressor(alpha=PENALTY / exposure.sum(), solver="newton-cholesky")
            model = Ridge(PENALTY) if task.numbers else poisson
        model.fit(terms / unit, happened / exposure, exposure)
        task = Targets(study, outcomes, model.predict(terms / unit)) if left else task
    outputs = model.predict(inputs / unit)
    return task.values(outputs if task.numbers else np.log(outputs))
