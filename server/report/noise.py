"""Which labels drown in noise, from the releases' budgets and noisy counts alone."""

import math

from dpvger.generators.gaussian import MAX_NOISE_RATIO, noise_ratio
from dpvger.privacy.budget import Budget
from server.core.library import Library


def too_noisy(library: Library) -> dict[str, int]:
    """The records that each such label needs, the label with the most noise first.

    As in the forecast before a simulation, a label's total is spread by the sites' sizes, and evenly over
    each site's releases of it: its count in a single release is mostly noise.
    """
    sites = [list(own.values()) for own in library.headers.values()]
    sizes = [max(sum(entry.count for each in own for entry in each.labels.values()), 1) for own in sites]
    budgets = {(each.epsilon, each.delta) for own in sites for each in own}
    noise = {key: noise_ratio(library.study, Budget(epsilon=key[0], delta=key[1]), 1) for key in budgets}
    counts, needs = library.replay.counts, {}
    for label in counts:
        precision, total = 0.0, 0
        for own, size in zip(sites, sizes, strict=True):
            if releases := [each for each in own if label in each.labels]:
                precision += sum((size / len(releases) / noise[e.epsilon, e.delta]) ** 2 for e in releases)
                total += size
        needs[label] = math.ceil(total / math.sqrt(precision) / MAX_NOISE_RATIO)
    worst_first = sorted(counts, key=lambda label: counts[label] / needs[label])
    return {label: needs[label] for label in worst_first if counts[label] < needs[label]}
