"""The little that a pool keeps of each release, and whether the release contradicts its own receipt."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from dpvger.base.files import Array
from dpvger.encoders.choice import blocks_of
from dpvger.encoders.grid import grids_of
from dpvger.models.marginals import total_weights
from dpvger.privacy.budget import Measurement
from dpvger.release import Entry, Generator, Release, ScoreReceipt
from dpvger.studies.study import Study

DEVIATIONS = 7.0  # An honest release passes this about once in a million million checks.
MOST_SIGMA = 1e12
CLIPPING = 0.1  # About so much of the way from a release's centre to its mean is lost to clipping.


class Count(NamedTuple):
    """A noisy count, and the variance of its noise."""

    value: float
    noise: float


def count_of(generator: Generator | Entry) -> Count:
    """It shows no noise for an outside generator that names no mechanism `count`."""
    measured = generator.measurements.get("count")
    return Count(generator.count, min(measured.sigma, MOST_SIGMA) ** 2 if measured else 0.0)


@dataclass(frozen=True)
class VectorSum:
    """The noisy `total` of one label's vectors less `centre`, and the variance of the noise in an entry."""

    total: Array
    centre: Array
    noise: Array | float
    clipping: float = 0


@dataclass(frozen=True)
class Summary:
    """`sites` holds the members of a sum, or the one site of a `plain` release.

    Only `gaussian` releases of columns have `sums`. `fault` says how a release contradicts its own receipt.
    """

    round: int
    sites: frozenset[str]
    plain: bool
    counts: dict[str, Count]
    sums: dict[str, VectorSum]
    receipt: ScoreReceipt | None
    cells: dict[str, Array]
    fault: str | None


def summary_of(release: Release, study: Study) -> Summary:
    """Takes a release that passed `Replay.check`."""
    header, counts, sums, faults = release.header, {}, {}, []
    gaussian = header.generator == "gaussian"
    for label, generator in release.generators.items():
        measured = generator.measurements
        found = (measured.get(name) for name in (("count", "pilot count") if gaussian else ("count",)))
        own = [Count(float(it.value), it.sigma**2) for it in found if it and 1e-9 < it.sigma < MOST_SIGMA]
        if not own:
            continue
        precision = sum(1 / each.noise for each in own)
        counts[label] = count = Count(sum(each.value / each.noise for each in own) / precision, 1 / precision)
        if fault := _fault(own, generator, {"sum", "moment", "histogram"} if gaussian else set()):
            faults.append(f"for the label {label}, {fault}")
        if header.scores and _exceeds(release.scores[label][0, 0], header.scores.mechanism.sigma, count):
            faults.append(f"for the label {label}, it has scored more records than it counts")
        if gaussian and "histogram" in generator.arrays:
            sums[label] = _sum_of(measured["histogram"], study)
        elif gaussian and blocks_of(study):
            total = measured["sum"].value.astype(float)
            centre = generator.arrays.get("centre", 0 * total).astype(float)
            sums[label] = VectorSum(total, centre, measured["sum"].sigma ** 2, CLIPPING)
    sites = frozenset(release.contributions)
    fault = next(iter(faults), None)
    return Summary(header.round, sites, not header.sum, counts, sums, header.scores, release.scores, fault)


def _sum_of(histogram: Measurement, study: Study) -> VectorSum:
    """Unbiased. The noise in a column's entries is correlated, and is stated as its worst direction's."""
    centres, totals, noises, start = [], [], [], 0
    for grid, block in zip(grids_of(study.data), blocks_of(study).values(), strict=True):
        weights = total_weights(grid, block.encode(torch.tensor(grid.numbers).float()).double().numpy())
        lengths = np.linalg.norm(weights[1:], axis=0) + 1e-9
        centres.append(weights[0])
        totals.append(histogram.value[start : start + grid.entries - 1] @ weights[1:])
        noises.append((histogram.sigma * lengths * max(np.linalg.norm(weights[1:] / lengths, 2), 1)) ** 2)
        start += grid.entries
    return VectorSum(np.concatenate(totals), np.concatenate(centres), np.concatenate(noises))


def _fault(counts: list[Count], generator: Generator, clipped: set[str]) -> str | None:
    first, last = counts[0], counts[-1]
    most = first.value + DEVIATIONS * math.sqrt(first.noise) + 1
    if most < 0:
        return "its count is further below zero than its noise can take it"
    if abs(first.value - last.value) > DEVIATIONS * math.sqrt(first.noise + last.noise) + 1:
        return "its two counts differ by more than their noise"
    for mechanism in generator.mechanisms:
        if mechanism.name in clipped & generator.arrays.keys():
            values = generator.arrays[mechanism.name].astype(float)
            noise = mechanism.sigma * (math.sqrt(values.size) + DEVIATIONS)
            if np.linalg.norm(values) > most * mechanism.sensitivity + noise:
                return f"its {mechanism.name} is larger than its count, clip and noise allow"
    return None


def _exceeds(cells: Array, sigma: float, count: Count) -> bool:
    return bool(cells.sum() > count.value + DEVIATIONS * math.sqrt(count.noise + cells.size * sigma**2) + 1)
