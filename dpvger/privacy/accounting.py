"""What mechanisms cost, at one site and across sites, and the noise that DP-SGD needs to keep to a budget.

DP-SGD takes its sampling rate and steps from a noisy count. Numerical accountants are proven only for
mechanisms that are fixed beforehand, so the two are not composed in one: the count gets a fixed share of
epsilon and of delta, the training gets the rest whatever the count was, and the two costs are added.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

from dpvger.privacy.budget import Budget, Mechanism

# The exact privacy curve of the Gaussian mechanism (Balle and Wang, 2018), and shares of a budget.
# A mechanism whose noise is 1 / mu times its sensitivity is mu-Gaussian DP, and under composition the squares
# of mu add (Dong, Roth and Su, 2022). Every search here rounds towards more privacy.
SCORES = "scores"
_MARGIN = 1e-7  # Covers rounding in the curve, and in shares of mu^2 that should sum to one.


def gaussian_delta(mu: float, epsilon: float) -> float:
    from scipy.special import log_ndtr  # It would be a third of the time of every small command.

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


COUNT_SHARE = 0.05

_ORDERS = sorted({round(2 ** (step / 4)) for step in range(4, 37)})
_FRACTIONAL_ORDERS = [1.1, 1.25, 1.5, 1.75, 2.5]  # Slow under heavy noise, and of use only under light.
_TOLERANCE = 0.01  # Calibration may leave this share of epsilon unspent.

History = tuple[tuple[float, float, int], ...]
"""Noise multiplier, sample rate and steps of each mechanism, as Opacus lists them."""


def spent_epsilon(mechanisms: Sequence[Mechanism], delta: float) -> float:
    """An upper bound on the epsilon of one label's mechanisms; exact if none of them samples."""
    whole = [each for each in mechanisms if each.sample_rate == 1]
    history = tuple((m.noise_multiplier, m.sample_rate, m.steps) for m in mechanisms if m.sample_rate < 1)
    if not history:
        return gaussian_epsilon(composed_mu(whole), delta)
    if not whole:
        return _sampled_epsilon(history, delta)
    counting = gaussian_epsilon(composed_mu(whole), delta * COUNT_SHARE)
    return counting + _sampled_epsilon(history, delta * (1 - COUNT_SHARE))


def after_resumptions(epsilon: float, delta: float, resumed: int) -> tuple[float, float]:
    """A site that resumes without its ledger forgets whom it has used, so each patient may pay once more."""
    return (1 + resumed) * epsilon, min(1.0, (1 + resumed) * delta)


@dataclass(frozen=True)
class Spent:
    """A site's stated budget, which already counts its resumptions: see `after_resumptions`.

    `summed` and `plain` say whether its records may be in a secure sum, and in a release of its own.
    """

    epsilon: float
    delta: float
    resumed: int = 0
    summed: bool = False
    plain: bool = True

    @property
    def mu(self) -> float:
        """Of its part in a sum, rounded up. Each use of a record moves a total once more."""
        uses = 1 + self.resumed
        return uses * gaussian_mu(self.epsilon / uses, self.delta / uses) * (1 + 1e-6)


def share_epsilon(spent: Spent, part: float) -> float:
    """What one look at an unmasked share with `part` of the variance tells, at the site's delta."""
    return gaussian_epsilon(spent.mu / math.sqrt(part), spent.delta)


def across_sites(sites: Sequence[Spent], count: int) -> tuple[float, float]:
    """The epsilon and delta of a patient who is at `count` of these sites, whichever they are.

    Deltas add, and so do the epsilons of plain releases. In one sum, records at several sites move the same
    total under one dose of noise, so their mu adds, which can cost far more than their epsilons together.
    """
    delta = math.fsum(sorted((site.delta for site in sites), reverse=True)[:count])
    if count == 1:
        return max(site.epsilon for site in sites), delta
    mus = sorted((site.mu for site in sites if site.summed), reverse=True)
    epsilons = sorted((site.epsilon for site in sites if site.plain), reverse=True)
    least_delta = min((site.delta for site in sites if site.summed), default=0)
    return max(
        rounded_up(gaussian_epsilon(math.fsum(mus[:some]), some * least_delta))
        + math.fsum(epsilons[: count - some])
        for some in range(max(0, count - len(epsilons)), min(count, len(mus)) + 1)
    ), delta


def rounded_up(epsilon: float) -> float:
    return math.ceil(epsilon * 100) / 100 if math.isfinite(epsilon) else epsilon


def count_mechanism(budget: Budget) -> Mechanism:
    """The noisy count that precedes DP-SGD."""
    mu = gaussian_mu(budget.epsilon * COUNT_SHARE, budget.delta * COUNT_SHARE)
    return Mechanism(name="count", sensitivity=1, noise_multiplier=1 / mu)


@lru_cache(maxsize=1024)
def training_multiplier(budget: Budget, sample_rate: float, steps: int) -> float:
    """The noise multiplier at which DP-SGD spends what `count_mechanism` leaves, and never more."""
    epsilon, delta = budget.epsilon * (1 - COUNT_SHARE), budget.delta * (1 - COUNT_SHARE)
    mu = gaussian_mu(epsilon, delta)
    safe = math.sqrt(steps) / mu  # Enough even with no credit for sampling.
    if sample_rate == 1:
        return safe
    # The central limit of Bu et al. (2020) is only the first guess; the accountant has the last word.
    guess = 1.02 / math.sqrt(math.log1p((mu / sample_rate) ** 2 / steps))
    unsafe = 0.0
    for _ in range(12):
        if not unsafe < guess < safe:
            guess = (unsafe + safe) / 2
        used = _sampled_epsilon(((guess, sample_rate, steps),), delta) / epsilon
        safe, unsafe = (guess, unsafe) if used <= 1 else (safe, guess)
        if 1 - _TOLERANCE <= used <= 1 or safe - unsafe < safe * 1e-3:
            break
        guess *= min(max(used + _TOLERANCE / 2, 0.5), 2) ** (0.9 if guess > 2 else 0.4)
    return safe


@lru_cache(maxsize=4096)
def _sampled_epsilon(history: History, delta: float) -> float:
    """The least of three upper bounds: Opacus's PRV and RDP accountants, and no credit for sampling."""
    from opacus.accountants import PRVAccountant, RDPAccountant  # Slow to import; `gaussian` never needs it.

    mu = math.sqrt(sum(steps / multiplier**2 for multiplier, _, steps in history))
    rdp, prv = RDPAccountant(), PRVAccountant()
    rdp.history, prv.history = list(history), list(history)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loose = float(rdp.get_epsilon(delta, alphas=_ORDERS + (_FRACTIONAL_ORDERS if mu > 2 else [])))
        bound = min(gaussian_epsilon(mu, delta), max(loose, 0.0))
        # Outside this range the PRV accountant's grid outgrows memory, or rounding outweighs delta.
        if not 0.1 <= loose <= 50 or delta < 1e-10:
            return bound
        try:
            tight = float(prv.get_epsilon(delta, eps_error=max(loose / 100, 0.005)))
        except (ArithmeticError, RuntimeError, ValueError):
            return bound
    return tight if 0 < tight < bound else bound
