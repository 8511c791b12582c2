"""The little that is kept of each release, for its findings."""

import math
from dataclasses import dataclass

import numpy as np

from dpvger.base.files import Array
from dpvger.release import Generator, Release, ScoreReceipt
from dpvger.studies.study import Study

DEVIATIONS = 7.0  # An honest release passes this about once in a million million checks.
BY_COLUMN = ("table", "curves")


@dataclass(frozen=True)
class Count:
    """A noisy count, and the variance of its noise."""

    value: float
    noise: float


@dataclass(frozen=True)
class VectorSum:
    """The noisy `total` of one label's vectors less `centre`, and the variance of the noise in an entry."""

    total: Array
    centre: Array
    noise: float


@dataclass(frozen=True)
class Summary:
    """`sites` holds the members of a sum, or the one site of a `plain` release.

    Only a table's `gaussian` releases have `sums`. `fault` says how a release contradicts its own receipt.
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
    for label, generator in release.generators.items():
        if not (own := _counts(generator, header.generator == "gaussian")):
            continue
        precision = sum(1 / each.noise for each in own)
        counts[label] = count = Count(sum(each.value / each.noise for each in own) / precision, 1 / precision)
        if fault := _fault(own, generator if header.generator == "gaussian" else None):
            faults.append(f"for the label {label}, {fault}")
        if header.scores and _exceeds(release.scores[label][0, 0], header.scores.mechanism.sigma, count):
            faults.append(f"for the label {label}, it has scored more records than it counts")
        if header.generator == "gaussian" and study.encoder.kind in BY_COLUMN:
            total, sigmas = generator.arrays["sum"], {each.name: each.sigma for each in generator.mechanisms}
            centre = generator.arrays.get("centre", np.zeros_like(total))
            sums[label] = VectorSum(total.astype(float), centre.astype(float), sigmas["sum"] ** 2)
    sites = frozenset(release.contributions)
    fault = next(iter(faults), None)
    return Summary(header.round, sites, not header.sum, counts, sums, header.scores, release.scores, fault)


def _counts(generator: Generator, piloted: bool) -> list[Count]:
    """None for an outside generator that names no mechanism `count`."""
    sigmas = {each.name: each.sigma for each in generator.mechanisms if 1e-9 < each.sigma < 1e12}
    values = {"count": generator.count} | ({"pilot count": int(generator.form["pilot"])} if piloted else {})
    return [Count(value, sigmas[name] ** 2) for name, value in values.items() if name in sigmas]


def _fault(counts: list[Count], gaussian: Generator | None) -> str | None:
    first, last = counts[0], counts[-1]
    most = first.value + DEVIATIONS * math.sqrt(first.noise) + 1
    if most < 0:
        return "its count is further below zero than its noise can take it"
    if abs(first.value - last.value) > DEVIATIONS * math.sqrt(first.noise + last.noise) + 1:
        return "its two counts differ by more than their noise"
    for mechanism in gaussian.mechanisms if gaussian else ():
        if gaussian and mechanism.name in {"sum", "moment"} & gaussian.arrays.keys():
            values = gaussian.arrays[mechanism.name].astype(float)
            noise = mechanism.sigma * (math.sqrt(values.size) + DEVIATIONS)
            if np.linalg.norm(values) > most * mechanism.sensitivity + noise:
                return f"its {mechanism.name} is larger than its count, clip and noise allow"
    return None


def _exceeds(cells: Array, sigma: float, count: Count) -> bool:
    return bool(cells.sum() > count.value + DEVIATIONS * math.sqrt(count.noise + cells.size * sigma**2) + 1)
