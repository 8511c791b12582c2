"""What the library's own pool does not keep: the noise in the counts, and each site's part."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from dpvger.base.files import Array
from dpvger.generators.gaussian.cohort.pooling import CohortPool
from dpvger.release import Release
from dpvger.studies.study import Study

Counts = defaultdict[str, Array]
"""Each label's noisy count, and the variance of its noise."""


def _no_counts() -> Counts:
    return defaultdict(lambda: np.zeros(2))


class SitePools:
    """Takes `gaussian` releases. `summed` says that some came from a secure sum, and so are no site's."""

    def __init__(self, study: Study) -> None:
        self.counts, self.summed = _no_counts(), False
        self.sites = defaultdict[str, tuple[CohortPool, Counts]](lambda: (CohortPool(study), _no_counts()))

    def add(self, release: Release) -> None:
        self.summed |= bool(release.header.sum)
        for label, generator in release.generators.items():
            count = generator.count, next(it.sigma for it in generator.mechanisms if it.name == "count") ** 2
            self.counts[label] += count
            if not release.header.sum:
                pool, counts = self.sites[release.header.site]
                means = {name: array for name, array in generator.arrays.items() if name != "moment"}
                pool.add(label, replace(generator, arrays=means))
                counts[label] += count
