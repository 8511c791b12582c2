"""The outcome of a check, and the audit's own account, which shares no code with what it judges."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr

from dpvger.privacy.budget import Mechanism

LEVEL = 1e-12
"""The chance that one statistical check accuses correct code."""


@dataclass(frozen=True)
class Finding:
    """`false_alarm` bounds the chance that correct code fails; it is zero where a check draws no secret."""

    check: str
    subject: str
    passed: bool
    evidence: str
    false_alarm: float = 0.0


class Breach(Exception):
    """What correct code cannot have done."""


def require(holds: object, fault: str) -> None:
    if not holds:
        raise Breach(fault)


@contextmanager
def during(circumstances: str) -> Iterator[None]:
    try:
        yield
    except Breach as breach:
        raise Breach(f"{breach} ({circumstances})") from None


def judged(check: str, subject: str, test: Callable[..., str], *given: object, risk: float = 0) -> Finding:
    """`test(*given)` returns its evidence, or raises Breach. `risk` is its chance of a false alarm."""
    try:
        return Finding(check, subject, True, test(*given), risk)
    except Breach as breach:
        return Finding(check, subject, False, str(breach), risk)


_LOSSES, _OUTPUTS = 1 << 19, 1 << 16


def sigma_of(mechanism: Mechanism) -> float:
    """The noise that a receipt promises."""
    return mechanism.sensitivity * mechanism.noise_multiplier


def _delta(mu: float, epsilon: float) -> float:
    return float(ndtr(mu / 2 - epsilon / mu) - math.exp(epsilon) * ndtr(-mu / 2 - epsilon / mu))


def allowed_mu(epsilon: float, delta: float) -> float:
    """How many standard deviations a record may move all outputs together."""
    return float(brentq(lambda mu: _delta(mu, epsilon) - delta, 1e-9, 1e3))


def unsampled_mu(mechanisms: Iterable[Mechanism]) -> float:
    return math.sqrt(sum(each.steps / each.noise_multiplier**2 for each in mechanisms))


def cost(mechanisms: Iterable[Mechanism], delta: float) -> float:
    """A label's epsilon: exact without sampling, and with it a little too low, never too high.

    Sampling rates follow a noisy count, so the sampled steps' epsilon is added to that of the others.
    """
    listed = tuple(mechanisms)
    sampled = tuple((m.noise_multiplier, m.sample_rate, m.steps) for m in listed if m.sample_rate < 1)
    mu = unsampled_mu(each for each in listed if each.sample_rate == 1)
    return _gaussian_cost(mu, delta) + (_sampled_cost(sampled, delta) if sampled else 0)


def part_spent(labels: Iterable[Iterable[Mechanism]], epsilon: float, delta: float) -> float:
    """The part of the budget that the dearest label costs. Raises Breach if it is over."""
    spent = max(cost(each, delta) for each in set(map(tuple, labels)))
    require(spent <= epsilon * (1 + 1e-9), f"a label costs epsilon {spent:.6g}")
    return spent / epsilon


def _gaussian_cost(mu: float, delta: float) -> float:
    if mu == 0 or _delta(mu, 0) <= delta:
        return 0.0
    if not _delta(mu, 700) <= delta:
        return math.inf
    return float(brentq(lambda epsilon: _delta(mu, epsilon) - delta, 0, 700))


@cache
def _sampled_cost(runs: tuple[tuple[float, float, int], ...], delta: float) -> float:
    """Convolves the distributions of the steps' privacy losses, each loss rounded down to a grid."""
    parts, mean, variance, largest = [], 0.0, 0.0, 0.0
    for sigma, rate, steps in runs:
        edges = np.linspace(-10 * sigma, 1 + 10 * sigma, _OUTPUTS + 1)
        chances = np.diff((1 - rate) * ndtr(edges / sigma) + rate * ndtr((edges - 1) / sigma))
        losses = np.logaddexp(math.log1p(-rate), math.log(rate) + (edges[:-1] - 0.5) / sigma**2)
        parts.append((losses, chances, steps))
        mean, variance = mean + steps * chances @ losses, variance + steps * chances @ losses**2
        largest = max(largest, losses[-1])
    # The convolution is circular. Losses above the grid come back lower, and next to none lie below it.
    reach = mean + 12 * math.sqrt(variance) + largest
    width, spectrum = 2 * reach / _LOSSES, np.ones(_LOSSES // 2 + 1, complex)
    for losses, chances, steps in parts:
        cells = np.floor(losses / width).astype(int) % _LOSSES
        spectrum *= np.fft.rfft(np.bincount(cells, chances, _LOSSES)) ** steps
    chances = np.fft.irfft(spectrum)[: _LOSSES // 2]
    losses = np.arange(len(chances)) * width

    def excess(epsilon: float) -> float:
        beyond = losses > epsilon
        return float(chances[beyond] @ -np.expm1(epsilon - losses[beyond])) - delta

    return float(brentq(excess, 0, reach, rtol=1e-6)) if excess(0) > 0 else 0.0
