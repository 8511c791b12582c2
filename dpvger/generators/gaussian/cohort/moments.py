"""What a pool knows of each label, and how well."""

from dataclasses import dataclass

import numpy as np

from dpvger.base.files import Array


@dataclass(frozen=True)
class Clipping:
    """This `share` of a label's records was pulled to within `radius` of `centre` before it was summed."""

    share: float
    centre: Array
    radius: float


@dataclass(frozen=True)
class Moments:
    """The first axis of each array runs over labels. Each `noise` is the variance of the error in an entry.

    `count_noise` is relative to the count. `mean` and `covariance` are of vectors after `clippings`.
    """

    count: Array
    count_noise: Array
    mean: Array
    mean_noise: Array
    covariance: Array
    covariance_noise: Array
    clippings: tuple[tuple[Clipping, ...], ...]

    @property
    def prevalence(self) -> Array:
        shares: Array = self.count / self.count.sum()
        return shares

    @property
    def lever(self) -> Array:
        """An error in a count moves that label's mean along this: its offset from where it was summed."""
        centres = [sum(each.share * each.centre for each in own) for own in self.clippings]
        offsets: Array = self.mean - np.array(centres)
        return offsets
