"""The little that a pool keeps of each release, and whether the release contradicts its own receipt."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dpvger.base.files import Array
from dpvger.encoders.grid import Grid, signs
from dpvger.measure.pooled import SCALED, SCATTER
from dpvger.models.marginals import total_weights
from dpvger.release import Entry, Generator, Release, ScoreReceipt

DEVIATIONS = 7.0  # An honest release passes this about once in a million million checks.
MOST_SIGMA = 1e12


class Count(NamedTuple):
    """A noisy count, and the variance of its noise."""

    value: float
    noise: float


def has_come(count: float, noise: float) -> bool:
    """Whether a label's count, with this variance, shows enough records to say where its vectors lie."""
    return count > 3 * math.sqrt(noise)


def count_of(generator: Generator | Entry) -> Count:
    """It shows no noise for an outside generator that names no mechanism `count`."""
    measured = generator.measurements.get("count")
    return Count(generator.count, min(measured.sigma, MOST_SIGMA) ** 2 if measured else 0.0)


class Watched(NamedTuple):
    """The totals of one label's records along each column's `directions`, and the noise in a unit's."""

    totals: Array
    noise: float


@dataclass(frozen=True)
class Summary:
    """`sites` holds the members of a sum, or the one site of a `plain` release.

    Only a table's histograms are `watched`. `fault` says how a release contradicts its own receipt.
    """

    round: int
    sites: frozenset[str]
    plain: bool
    counts: dict[str, Count]
    watched: dict[str, Watched]
    receipt: ScoreReceipt | None
    cells: dict[str, Array]
    fault: str | None
    held_out: bool = False


def summary_of(release: Release, axes: list[Array]) -> Summary:
    """Takes a release that passed `Replay.check`, and the `directions` of a table's columns."""
    header, counts, watched, faults = release.header, {}, {}, []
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
            parts = np.split(generator.arrays["histogram"], np.cumsum([len(each) for each in axes[:-1]]))
            watched[label] = Watched(
                np.concatenate([*map(np.matmul, parts, axes)]), measured["histogram"].sigma ** 2
            )
    if gaussian and counts and (joint := release.joint) and header.study.data.image:
        total = Count(*map(sum, zip(*counts.values(), strict=True)))
        faults += filter(None, [_fault([total], joint, {SCATTER, SCALED})])
    sites = frozenset(release.contributions)
    fault = next(iter(faults), None)
    return Summary(
        header.round,
        sites,
        not header.sum,
        counts,
        watched,
        header.scores,
        release.scores,
        fault,
        header.held_out,
    )


def directions(grid: Grid) -> Array:
    """Orthogonal weights of a histogram's entries, in columns, along which a change would show.

    A category has all its entries. A number has the unbiased total of its positions between the bounds, less
    their usual one; its blanks; what piles up at each bound, as under a wrong unit; and its spread.
    """
    entries = grid.entries_of(np.eye(grid.size + 1)[[-1, 0, -2]]).T
    if grid.column.values:
        return np.eye(grid.entries)[:, np.r_[True, signs(grid.size).any(0), False]]
    positions = np.append((grid.middles - grid.middles[0]) / np.ptp(grid.middles), 0)
    trend, spread = np.pad(
        total_weights(grid, np.c_[positions, (positions - 0.5) ** 2])[2:], [(1, 1), (0, 0)]
    ).T
    axes, lengths = np.linalg.qr(np.c_[trend, entries, spread])
    found: Array = axes * np.r_[lengths[0, 0], np.copysign(1, lengths.diagonal()[1:])]
    return found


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
