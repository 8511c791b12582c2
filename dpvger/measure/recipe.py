"""The defaults, and how a fit adapts them. All that is read here is public, or already noisy."""

import math
from dataclasses import dataclass, replace

from dpvger.encoders.choice import encoder_of
from dpvger.privacy.budget import Budget
from dpvger.privacy.calibration import gaussian_mu
from dpvger.studies.study import Study

PILOT_SHARE = 0.02
COUNT_SHARE = 0.05
MAX_NOISE_RATIO = 0.5


@dataclass(frozen=True)
class Shares:
    """Shares of the budget's mu^2. A statistic with no share is not released; the sum gets what is left.

    The centre is sought within `reach` times the bound, and the clip is `slack` times the radius about it.
    """

    centre: float = 0
    radius: float = 0
    moment: float = 0
    reach: float = 1
    slack: float = 1

    @property
    def left(self) -> float:
        """For the sum and the further statistics."""
        return 1 - PILOT_SHARE - COUNT_SHARE - self.centre - self.radius


@dataclass(frozen=True)
class Recipe:
    """One for images, and one for each encoder of tables. docs/results/ablation.md says what a part buys."""

    tiers: dict[float, Shares]  # By the least batch size, in units of sqrt(dimension) / mu.
    individuality: float  # How far a label's covariance is expected to stray from the shared one.
    ridge: float  # Added to every variance, in units of the noise in the shared covariance's spectrum.
    spread: float  # Samples are this much wider than the estimate.

    def shares(self, count: float, dimension: int, budget: Budget) -> Shares:
        size = max(count, 0) * gaussian_mu(budget.epsilon, budget.delta) / math.sqrt(dimension)
        return self.tiers[max(least for least in self.tiers if least <= size)]


IMAGES = Recipe(
    tiers={
        0: Shares(),
        3.5: Shares(centre=0.08, radius=0.01, moment=0.66),
    },
    individuality=0.2,
    ridge=0.1,
    spread=1.2,
)
TABLES = Recipe(
    tiers={
        0: Shares(moment=0.2),
        12: Shares(centre=0.08, radius=0.02, moment=0.25),
    },
    individuality=0,
    ridge=1.5,
    spread=1.2,
)
# A rare label's mean limits what can be learned, so the second moment is left to the common labels. As noise
# matters less, so the clip is looser: it hits the sickest patients hardest.
CURVES = replace(
    TABLES,
    tiers={
        0: Shares(moment=0.2),
        12: Shares(centre=0.08, radius=0.02, moment=0.15),
        40: Shares(centre=0.08, radius=0.02, moment=0.15, reach=1.4, slack=1.1),
        100: Shares(centre=0.05, radius=0.01, moment=0.35, reach=2, slack=1.25),
        400: Shares(centre=0.03, radius=0.01, moment=0.4, reach=2, slack=1.5),
    },
)


def recipe_of(study: Study) -> Recipe:
    if study.encoder.kind == "curves":
        return CURVES
    return TABLES if study.data.image is None else IMAGES


def clip_norm(study: Study) -> float:
    """The length to which a fit clips each vector. Large batches also clip residuals to their mean length."""
    return encoder_of(study).bound


def noise_ratio(study: Study, budget: Budget, count: float, releases: int = 1) -> float:
    """The length of the noise in a label's pooled mean, over the length of a vector, from public sizes.

    `count` is the label's expected number of records in each release. Above MAX_NOISE_RATIO the noise is
    about as long as the distance between two labels' means.
    """
    if count <= 0 or releases <= 0:
        return math.inf
    dimension = encoder_of(study).dimension
    # A large batch has a smaller share for its sum, but a tighter clip that about makes up for it.
    small = recipe_of(study).tiers[0]
    mu = gaussian_mu(budget.epsilon, budget.delta) * math.sqrt(small.left - small.moment)
    return math.sqrt(dimension / releases) / (mu * count)
