"""From releases to hints: the centre, clip and expected count of each label in later shares."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from operator import add
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np

from dpvger.base.files import Array
from dpvger.estimate.summaries import MOST_SIGMA, has_come
from dpvger.measure.gaussian import SMALLEST_CLIP, clip_norm, recipe_of
from dpvger.release import MAX_COUNT, Generator
from dpvger.secagg.messages import Hint
from dpvger.studies.study import Study

DRIFT = 0.4  # A centre that has moved so many clips calls for new hints.
LOOSE = 1.15  # So does a clip that has changed by this factor, or a count that has doubled or halved.
UNMEASURED = 0.5  # Of the bound. Only a radius can make a clip tighter, as noise also lengthens a centre.
LEAST_ERRORS = 4  # A clip is at least so many times the noise in the radius, which could have made it up.


class _Seen(NamedTuple):
    """A label's `records`, `sum` and `radius` about one `centre`, each with the variance of its noise."""

    centre: tuple[float, ...]
    records: float
    count_noise: float
    sum: Array
    sum_noise: float
    radius: float
    radius_noise: float
    releases: int = 1

    @classmethod
    def of(cls, generator: Generator) -> Self:
        """A plain fit does not state its radius, but has clipped to it if it measured one."""
        measured, mechanisms = generator.measurements, {each.name: each for each in generator.mechanisms}
        count = (generator.count + int(generator.form["pilot"])) / 2
        radius = (
            float(measured["radius"].value) if "radius" in measured else count * mechanisms["sum"].sensitivity
        )
        error = min(mechanisms["radius"].sigma, MOST_SIGMA) if "radius" in mechanisms else math.inf
        centre, total = tuple(generator.arrays.get("centre", np.zeros(0)).tolist()), measured["sum"]
        return cls(centre, count, measured["count"].sigma ** 2, total.value, total.sigma**2, radius, error**2)

    @property
    def divisor(self) -> float:
        return max(self.records, math.sqrt(self.count_noise), 1)

    @property
    def mean(self) -> Array:
        mean: Array = np.array(self.centre or 0.0) + self.sum.astype(float) / self.divisor
        return mean

    @property
    def precision(self) -> float:
        """Of each entry of the mean. The count's noise is all along the sum, so it counts as a rare one."""
        signal = max(float(np.mean(self.sum.astype(float) ** 2)) - self.sum_noise, 0)
        return self.divisor**2 / (self.sum_noise + 4 * signal * self.count_noise / self.divisor**2)


class _Known(NamedTuple):
    """A label's `centre` and `clip` so far, and its `first` round. `squares` is its pooled count, squared.

    `records` is its whole count, whose variance is `noise`.
    """

    centre: Array
    clip: float
    first: int
    squares: float = 0
    records: float = 0
    noise: float = 0


class Hinter:
    """Turns releases into hints for later shares. That is post-processing.

    Labels lie closer to each other than to the origin, so each round moves their centres together, and then
    each by itself, as far as its noise allows. Sites that hold different hints go on different rosters, so
    the hints follow only once they are far behind.
    """

    def __init__(self, study: Study) -> None:
        self._bound, self._pooling = clip_norm(study), recipe_of(study).pooling
        self._seen: defaultdict[int, dict[tuple[str, str], _Seen]] = defaultdict(dict)
        self._hints: dict[str, Hint] | None = {}

    @property
    def hints(self) -> dict[str, Hint]:
        """The order of the releases does not matter, so a server that restarts finds the same hints."""
        if self._hints is None:
            known, self._hints = dict[str, _Known](), {}
            for round, own in sorted(self._seen.items()):
                known |= self._learned(known, round, _by_centre(sorted(own.items())))
                found = _hints(known, round, self._pooling, self._bound)
                if any(_is_behind(self._hints.get(label), hint) for label, hint in found.items()):
                    self._hints = found
        return self._hints

    def add(self, round: int, site: str, generators: Mapping[str, Generator]) -> None:
        """`site` may be the name of a sum."""
        for label, generator in generators.items():
            if {"pilot count", "count", "sum"} <= generator.measurements.keys():
                self._seen[round][label, site], self._hints = _Seen.of(generator), None

    def _learned(
        self, known: dict[str, _Known], round: int, seen: dict[str, list[_Seen]]
    ) -> dict[str, _Known]:
        weights = {label: [each.precision for each in own] for label, own in seen.items()}
        means = {it: np.average([each.mean for each in own], 0, weights[it]) for it, own in seen.items()}
        usual = sum(each.centre for each in known.values()) / max(len(known), 1)
        before = {it: known.get(it) or _Known(usual + 0 * means[it], self._bound, round) for it in seen}
        precisions = [sum(own) for own in weights.values()]
        shifts = [means[label] - before[label].centre for label in seen]
        common, found = _shrunk(np.average(shifts, 0, precisions), sum(precisions)), {}
        for (label, own), shift, precision in zip(seen.items(), shifts, precisions, strict=True):
            old = before[label]
            centre = old.centre + common + _shrunk(shift - common, precision)
            centre *= min(1, 0.999 * self._bound / max(float(np.linalg.norm(centre)), 1e-30))
            count = max(sum(each.records for each in own), 0) ** 2 / sum(each.releases for each in own)
            whole = old.records + sum(it.records for it in own), old.noise + sum(it.count_noise for it in own)
            clip = self._clip(centre, old.clip, own)
            found[label] = _Known(centre, clip, old.first, old.squares + count, *whole)
        return found

    def _clip(self, centre: Array, before: float, seen: list[_Seen]) -> float:
        """On average, records lie no further from their mean than the bound leaves room for.

        A radius overrules that, and the clip `before`, where it clearly differs. It then errs high, as too
        tight a clip costs more than too loose a one.
        """
        best = min(seen, key=lambda each: each.radius_noise / each.divisor**2)
        radius, error = best.radius / best.divisor, math.sqrt(best.radius_noise) / best.divisor
        moved = float(np.sum((centre - np.array(best.centre or 0.0)) ** 2))
        low, high = (
            math.sqrt(max(min(max(radius + each * error, 0), self._bound) ** 2 - moved, 0))
            for each in (-3, 1)
        )
        clip = min(before, max(math.sqrt(self._bound**2 - centre @ centre), UNMEASURED * self._bound))
        high = min(max(high, LEAST_ERRORS * error), self._bound)
        return max(clip if low <= clip <= high else high, SMALLEST_CLIP * self._bound)


def _by_centre(seen: Iterable[tuple[tuple[str, str], _Seen]]) -> dict[str, list[_Seen]]:
    """Each label's totals of those releases that share a centre."""
    groups: defaultdict[str, dict[tuple[float, ...], _Seen]] = defaultdict(dict)
    for (label, _), each in seen:
        if other := groups[label].get(each.centre):
            each = _Seen(each.centre, *map(add, each[1:], other[1:]))
        groups[label][each.centre] = each
    return {label: list(own.values()) for label, own in groups.items()}


def _shrunk(shift: Array, precision: float) -> Array:
    """By the part of its squared length that noise explains, with two deviations to spare."""
    noise = (len(shift) + 2 * math.sqrt(2 * len(shift))) / precision
    return shift * (1 - noise / max(float(shift @ shift), noise))


def _hints(known: dict[str, _Known], round: int, pooling: int, bound: float) -> dict[str, Hint]:
    """A count decides on a second moment, and `lay_out` expects it to grow by `pooling`. Less of that is
    left with every round. No label counts as more than the average, as the model pools their moments.

    A label that has yet to come could lie anywhere, and a clip about the others would pull its mean to them.
    """
    counts = {
        it: math.sqrt(own.squares / min(round - own.first + 1, pooling**2)) for it, own in known.items()
    }
    most = min(fmean(counts.values()), MAX_COUNT)
    return {
        label: Hint(
            centre=own.centre.astype(np.float32).tolist() if own.centre.any() else (),
            clip=own.clip,
            count=int(min(counts[label], most)),
        )
        if has_come(own.records, own.noise)
        else Hint(centre=(), clip=bound, count=int(min(counts[label], most)))
        for label, own in sorted(known.items())
    }


def _is_behind(old: Hint | None, new: Hint) -> bool:
    if old is None or not 1 / 2 < (new.count + 10) / (old.count + 10) < 2:
        return True
    moved = np.linalg.norm(np.array(new.centre or 0.0) - np.array(old.centre or 0.0))
    return bool(moved > DRIFT * old.clip or not 1 / LOOSE < new.clip / old.clip < LOOSE)
