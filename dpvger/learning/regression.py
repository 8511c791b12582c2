"""Fits the regression to rows replayed from a table's cohort."""

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax

from dpvger.base.files import Array
from dpvger.estimate.cohort.inference import Cohort
from dpvger.estimate.cohort.moments import TUNING, power
from dpvger.models.classifiers import Regression


def regression_of(cohort: Cohort, seed: int, draws: int = Regression.DRAWS) -> Regression:
    """Its labels are in the cohort's order; `draws` is even.

    The discriminant alone is sound only for Gaussian data. The rows put its scale and its rare terms right.
    """
    random, moments, effects = np.random.default_rng(seed), cohort.moments, cohort.effects
    prevalence, size = moments.prevalence, len(effects.prior)
    regression = Regression((size, len(prevalence)), list(cohort.pairs))
    regression.centre = torch.tensor(prevalence @ effects.means, dtype=torch.float32)
    rows = (torch.from_numpy(each.vectors(TUNING.regression_rows, random)) for each in cohort.populations)
    features = np.array([regression.features(each).numpy() for each in rows])
    noise = moments.mean_noise * (1 - prevalence) ** 2 + prevalence**2 @ moments.mean_noise
    noise -= prevalence**2 * moments.mean_noise
    penalty = 1 / moments.count.sum() + TUNING.noise_penalty * noise * prevalence / (1 - prevalence + 1e-9)
    penalties = np.c_[
        penalty[:, None] / effects.prior, np.full((len(prevalence), len(cohort.pairs)), 1e-4), 0 * penalty
    ]
    start = np.pad(effects.weights, ((0, 0), (0, len(cohort.pairs) + 1)))
    weights, scale = _fitted(
        np.pad(features, ((0, 0), (0, 0), (0, 1)), constant_values=1), prevalence, start, penalties
    )
    half, evidence = draws // 2, np.array(list(cohort.pairs.values()))
    errors = np.concatenate(
        [
            scale * effects.errors(half, random),
            weights[:, size:-1] * random.normal(size=(half, 1, len(evidence))) / np.sqrt(evidence),
            random.normal(size=(half, len(prevalence), 1))
            * np.sqrt(moments.count_noise + 1 / moments.count)[:, None],
        ],
        2,
    )
    regression.weights = torch.from_numpy((weights + np.r_[errors, -errors]).mT.astype(np.float32, "C"))
    return regression


def _fitted(features: Array, prevalence: Array, start: Array, penalties: Array) -> tuple[Array, float]:
    """The weights, and the multiple of `start`, at most 1, from which their distance is penalised.

    `features` has a matrix for each label. L-BFGS works in coordinates where the loss is about round.
    """
    labels, rows, size = features.shape
    stacked, truth = features.reshape(-1, size), np.repeat(np.eye(labels), rows, 0)
    shares = truth @ prevalence / rows
    overall = (stacked.T * shares) @ stacked
    maps = np.array(
        [
            power(share * (overall + own.T @ own / rows) / 4 + np.diag(penalty), -0.5)
            for share, own, penalty in zip(prevalence, features, penalties, strict=True)
        ]
    )
    contrasts = start - prevalence @ start
    unit = 1 / np.sqrt(prevalence @ (contrasts @ overall * contrasts).sum(1) + 1e-6)

    def parts(point: Array) -> tuple[Array, float]:
        return (maps @ point[1:].reshape(labels, size, 1))[..., 0], 1 + unit * point[0]

    def loss(point: Array) -> tuple[float, Array]:
        change, scale = parts(point)
        logs = log_softmax(stacked @ (scale * start + change).T + np.log(prevalence), 1)
        slope = ((np.exp(logs) - truth).T * shares) @ stacked
        value = (penalties * change**2).sum() / 2 - shares @ (logs * truth).sum(1)
        steps = maps @ (slope + penalties * change)[..., None]
        return value, np.append(unit * (slope * start).sum(), steps)

    bounds = [(-0.9 / unit, 0), *[(None, None)] * start.size]
    options = {"maxiter": 100, "ftol": 1e-8}
    found = minimize(loss, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    change, scale = parts(found.x)
    return scale * start + change, scale
