"""The exact privacy curve of the Gaussian mechanism (Balle and Wang, 2018), and shares of a budget.

A mechanism whose noise is 1 / mu times its sensitivity is mu-Gaussian DP, and under composition the squares
of mu add (Dong, Roth and Su, 2022). Every search here rounds towards more privacy.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, lru_cache

from scipy.special import log_ndtr

from dpvger.privacy.budget import Budget, Mechanism

SCORES = "scores"
_MARGIN = 1e-7  # Covers rounding in the curve, and in shares of mu^2 that should sum to one.


def gaussian_delta(mu: float, epsilon: float) -> float:
    first = float(log_ndtr(mu / 2 - epsilon / mu))
    second = epsilon + float(log_ndtr(-mu / 2 - epsilon / mu))
    return -math.exp(first) * math.expm1(min(second - first, 0.0))


@cache
def gaussian_mu(epsilon: float, delta: float) -> float:
    """The largest mu that is (epsilon, delta)-DP."""
    return _boundary(lambda mu: gaussian_delta(mu, epsilon) <= delta, 1e-12, 1e4) * (1 - _MARGIN)


@lru_cache(maxsize=1024)
def gaussian_epsilon(mu: float, delta: float) -> float:
    """The smallest epsilon at which mu-Gaussian DP gives this delta."""
    if mu == 0:
        return 0.0
    if not gaussian_delta(mu, 1e9) <= delta:
        return math.inf
    return _boundary(lambda epsilon: gaussian_delta(mu, epsilon) <= delta, 1e9, 1e-12)


def share_of(budget: Budget, share: float, name: str, sensitivity: float) -> Mechanism:
    """A mechanism that spends `share` of the budget's mu^2. Shares that sum to one spend the budget."""
    mu = gaussian_mu(budget.epsilon, budget.delta) * math.sqrt(share)
    return Mechanism(name=name, sensitivity=sensitivity, noise_multiplier=1 / mu)


@dataclass(frozen=True)
class Split:
    """A fit within `generator`, and one run of `scores`, are together within the budget."""

    generator: Budget
    scores: Mechanism


def split_mu(budget: Budget, share: float, sensitivity: float) -> Split:
    """For a generator that runs Gaussian mechanisms on whole batches, whose squares of mu add.

    Its budget is the point with the same epsilon on the curve of what is left of mu.
    """
    rest = gaussian_mu(budget.epsilon, budget.delta) * math.sqrt(1 - share)
    generator = budget.model_copy(update={"delta": gaussian_delta(rest, budget.epsilon)})
    return Split(generator, share_of(budget, share, SCORES, sensitivity))


def split_epsilon(budget: Budget, share: float, sensitivity: float) -> Split:
    """For any other generator, by basic composition: epsilons add, and so do deltas."""
    generator, scores = (
        budget.model_copy(update={"epsilon": part * budget.epsilon, "delta": part * budget.delta})
        for part in (1 - share, share)
    )
    return Split(generator, share_of(scores, 1, SCORES, sensitivity))


def composed_mu(mechanisms: Iterable[Mechanism]) -> float:
    """Exact without sampling; with it, an upper bound that takes no credit for the sampling."""
    return math.sqrt(sum(each.steps / each.noise_multiplier**2 for each in mechanisms))


def _boundary(holds: Callable[[float], bool], safe: float, unsafe: float) -> float:
    """Bisects on a log scale, and returns a point at which `holds` is true."""
    for _ in range(64):
        middle = math.sqrt(safe * unsafe)
        safe, unsafe = (middle, unsafe) if holds(middle) else (safe, middle)
    return safe
