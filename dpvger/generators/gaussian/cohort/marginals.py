"""Each column by itself: its distribution, which fixes its block of a covariance."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from dpvger.base.devices import CPU
from dpvger.base.files import Array
from dpvger.encoders.choice import encoder_of
from dpvger.encoders.curves import Block
from dpvger.studies.study import Study

USUALLY_MISSING = 0.03
PRIOR_WEIGHT = 2.0  # Of the divergence from the prior, beside half the squared errors over their noise.
LEAST_VARIANCE = 1e-6
STEPS = 30

TREND, BEND, LEVEL, FLAG = range(4)
"""The kinds of term: a number's first, its others, a category's, and the mark of a missing value."""


@dataclass(frozen=True)
class Support:
    """`states` has a column's terms for each of its block's `cells`, and `prior` a share for each."""

    block: Block
    states: Array
    prior: Array
    kinds: list[int]

    @property
    def span(self) -> slice:
        return self.block.span


def supports_of(study: Study) -> list[Support]:
    """Under `table` a missing number looks like a typical one, so none is taken to be missing."""
    supports, start, flagged = [], 0, study.encoder.kind == "curves"
    for name, column in study.data.columns.items():
        alone = study.model_copy(update={"data": study.data.model_copy(update={"columns": {name: column}})})
        encoder = encoder_of(alone)
        block = Block(column, slice(start, start := start + encoder.dimension))
        cells, size = block.cells().numpy(), encoder.dimension - flagged
        states = encoder.encode(cells[:, None], CPU)
        present = np.full(len(cells) - 1, 1 / (len(cells) - 1))
        if not column.categories:
            present = 0.9 * block.usual(0.2).numpy() + 0.1 * present
        missing = USUALLY_MISSING if flagged or column.categories else 1e-12
        kinds = [LEVEL] * size if column.categories else [TREND, *[BEND] * (size - 1)]
        prior = np.append(present * (1 - missing), missing)
        supports.append(Support(block, states.double().numpy(), prior, kinds + [FLAG] * flagged))
    return supports


def likeliest_shares(
    support: Support, means: Array, mean_noise: Array, variances: Array, variance_noise: Array
) -> Array:
    """For each label, the shares nearest the prior that fit the terms' means and variances to their noise.

    This is maximum entropy with soft constraints, solved by Newton's method on its dual.
    """
    offsets = support.states - means[:, None, support.span]
    misfits = np.concatenate([offsets, offsets**2 - variances[:, None, support.span]], 2)
    slack = PRIOR_WEIGHT * np.repeat(np.c_[mean_noise, variance_noise], offsets.shape[2], 1) + 1e-7
    tilt, ridge = np.zeros(slack.shape), slack[:, :, None] * np.eye(slack.shape[1])
    for _ in range(STEPS):
        shares: Array = softmax(np.log(support.prior) + (misfits @ tilt[..., None])[..., 0], 1)
        expected = shares[:, None] @ misfits
        centred, gradient = misfits - expected, expected[:, 0] + slack * tilt
        step = np.linalg.solve((centred * shares[..., None]).mT @ centred + ridge, gradient[..., None])
        if (step[..., 0] * gradient).sum() < 1e-5:
            break
        # A step is cut short where it would make a rare state the common one at a stroke.
        rise = (np.log(shares + 1e-300) / 2 - (centred @ step)[..., 0]).max(1)
        tilt -= step[..., 0] / np.maximum(rise, 1)[:, None]
    return shares


def independent_moments(supports: list[Support], shares: list[Array]) -> tuple[Array, Array]:
    """Each label's mean, and the covariance that it would have if its columns were independent."""
    labels, size = len(shares[0]), supports[-1].span.stop
    means, covariances = np.zeros((labels, size)), np.zeros((labels, size, size))
    for support, own in zip(supports, shares, strict=True):
        span = support.span
        means[:, span] = own @ support.states
        offsets = support.states - means[:, None, span]
        covariances[:, span, span] = (offsets * own[..., None]).mT @ offsets
    return means, covariances + LEAST_VARIANCE * np.eye(size)
