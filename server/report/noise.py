"""Which labels drown in noise, from the releases' budgets and noisy counts alone."""

import math
from functools import cache

from dpvger.encoders.choice import encoder_of
from dpvger.generators.gaussian import MAX_NOISE_RATIO, noise_ratio
from dpvger.privacy.budget import Budget
from dpvger.release import Header
from server.core.library import Library


def too_noisy(library: Library) -> dict[str, int]:
    """The records that each such label needs, the label with the most noise first.

    As in the forecast before a simulation, a label's total is spread by the sites' sizes, and evenly over
    each site's releases of it: its count in a single release is mostly noise. A sum counts as a site.
    """
    sites = [list(own.values()) for own in library.headers.values()]
    sites += [[total] for total in library.totals.values()]
    sizes = [max(sum(entry.count for each in own for entry in each.labels.values()), 1) for own in sites]
    encoder = encoder_of(library.study)

    @cache
    def plain_noise(epsilon: float, delta: float) -> float:
        return noise_ratio(library.study, Budget(epsilon=epsilon, delta=delta), 1)

    def noise(header: Header, label: str) -> float:
        if not header.sum:
            return plain_noise(header.epsilon, header.delta)
        sigma = max(each.sigma for each in header.labels[label].mechanisms if each.name == "sum")
        return sigma * math.sqrt(encoder.dimension) / encoder.bound

    counts, needs = library.replay.counts, {}
    for label in counts:
        precision, total = 0.0, 0
        for own, size in zip(sites, sizes, strict=True):
            if releases := [each for each in own if label in each.labels]:
                precision += sum((size / len(releases) / noise(each, label)) ** 2 for each in releases)
                total += size
        needs[label] = math.ceil(total / math.sqrt(precision) / MAX_NOISE_RATIO)
    worst_first = sorted(counts, key=lambda label: counts[label] / needs[label])
    return {label: needs[label] for label in worst_first if counts[label] < needs[label]}
