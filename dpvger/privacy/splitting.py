"""How one budget pays for a label's generator and for its histograms of scores."""

import math
from dataclasses import dataclass

from dpvger.privacy.budget import Budget, Mechanism
from dpvger.privacy.calibration import gaussian_delta, gaussian_mu, share_of

SCORES = "scores"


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
