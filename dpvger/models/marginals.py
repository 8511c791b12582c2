"""Noisy tallies of a table, and the distribution of one column that they give."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Self

import numpy as np

from dpvger.base.files import Array
from dpvger.encoders.grid import OFFSET, Grid, cuts, signs
from dpvger.release import Generator

# A split strays from its guess by a mixture of normals: their deviations, in those of one record's side,
SPREADS = np.array([0.03, 0.1, 0.3, 1.0])
BROAD = np.array([0.1, 0.3, 0.3, 0.3])  # their weights where the guess is a broad prior's,
ALIKE = np.array([0.4, 0.3, 0.2, 0.1])  # and where it is that of all labels together.
# In deviations of noise: what a number's tail needs to count, what blanks do, and what overrules any guess.
TAIL, BLANK, PLAIN = 2.5, 3.0, 4.0
FEW = 16  # Whole numbers, which are then taken for categories.
USUAL_SPREAD, USUALLY_MISSING = 0.2, 0.1


@dataclass
class Tally:
    """A sum of releases, in which each record has the same weight. Any two can be added.

    Each label has its count, the variance of the count's noise, that of a histogram's entry, how many of its
    records are in `pairs`, and then its histogram. `outcomes` is a life table or a number's histogram.
    """

    labels: dict[str, Array] = field(default_factory=dict)
    pairs: Array | float = 0.0
    pair_noise: float = 0.0
    outcomes: Array | float = 0.0
    outcome_noise: float = 0.0

    @classmethod
    def of(
        cls,
        generators: Mapping[str, Generator],
        joint: Generator | None = None,
        weights: Mapping[str, float] | None = None,
    ) -> Self:
        """One release's. Each record counts as its label's weight."""
        found, pairs = cls(), joint.measurements.get("pairs") if joint else None
        shared = min(weights.values()) if weights else 1.0
        for label, generator in generators.items():
            count, histogram = (generator.measurements[name] for name in ("count", "histogram"))
            weight, paired = weights[label] if weights else 1.0, shared * generator.count * bool(pairs)
            noises = (weight * count.sigma) ** 2, (weight * histogram.sigma) ** 2
            entries = weight * histogram.value.astype(float)
            found.labels[label] = np.r_[weight * generator.count, noises, paired, entries]
            if own := generator.measurements.get("outcome"):
                found.outcomes = weight * own.value.astype(float)
                found.outcome_noise = (weight * own.sigma) ** 2
        if pairs:
            found.pairs, found.pair_noise = shared * pairs.value.astype(float), (shared * pairs.sigma) ** 2
        return found

    def __add__(self, other: "Tally") -> "Tally":
        labels = self.labels | {it: own + self.labels.get(it, 0) for it, own in other.labels.items()}
        sums = {name: own + getattr(other, name) for name, own in vars(self).items() if name != "labels"}
        return Tally(labels, **sums)

    def outcome(self, grid: Grid) -> "Histogram":
        """That of a number."""
        [row] = self.labels.values()
        return histograms_in(np.r_[row[:2], self.outcome_noise, 0, self.outcomes][None], [grid])[0]

    def histograms(self, grids: list[Grid], labels: list[str]) -> list["Histogram"]:
        return histograms_in(np.array([self.labels[label] for label in labels]), grids)


def histograms_in(rows: Array, grids: list[Grid]) -> list["Histogram"]:
    """Each row is a label's of a tally, or a sum of those."""
    counts, count_noise, noise = rows.T[:3, :, None]
    parts = np.split(rows, np.cumsum([4, *(grid.entries for grid in grids[:-1])]), 1)[1:]
    return [Histogram(grid, counts, count_noise, noise, own) for grid, own in zip(grids, parts, strict=True)]


@dataclass(frozen=True)
class Histogram:
    """One column's. Each array has a row for each group of records; `noise` is the variance in an entry."""

    grid: Grid
    counts: Array
    count_noise: Array
    noise: Array
    entries: Array

    def merged(self) -> Self:
        arrays = {name: each for name, each in vars(self).items() if name != "grid"}
        return replace(self, **{name: each.sum(0, keepdims=True) for name, each in arrays.items()})

    def totals(self, values: Array) -> tuple[Array, Array]:
        """Unbiased sums over records of `values`, which has a row for each cell; and their noises."""
        return self._totals(total_weights(self.grid, values))

    def _totals(self, weights: Array) -> tuple[Array, Array]:
        noises = self.count_noise * weights[0] ** 2 + self.noise * (weights[1:] ** 2).sum(0)
        return np.c_[self.counts, self.entries[:, :-1]] @ weights, noises

    def offsets(self) -> tuple[Array, Array]:
        """How far the numbers lie above their cells' middles, in sum, and the noise in that."""
        unit = self.grid.reach * self.grid.length / OFFSET
        return self.entries[:, -1:] * unit, self.noise * unit**2

    def shares(self, like: Array | None = None) -> Array:
        """Of each cell, found by splitting the records down the tree. Each split is shrunk towards a guess.

        The guess is from the shares `like`, which have one row or one for each group. Without them it is from
        a broad prior, and blanks and tails that noise could have made are left empty.
        """
        grid, counts = self.grid, np.maximum(self.counts, 1)
        prior, weights = (usual_shares(grid)[None], BROAD) if like is None else (like, ALIKE)
        differences, noises = self._totals(_weights(grid.length, grid.possible.tobytes())[1])
        blanks, doubt = self.entries[:, :1], self.count_noise + self.noise
        lost = _split(counts, blanks, self.noise, prior[:, -1:], weights)
        if like is None:
            lost[(lost > 0.9) & (counts - blanks < TAIL * np.sqrt(doubt))] = 1
            lost[blanks < BLANK * np.sqrt(self.noise)] = 0
        shares, tails = np.ones_like(counts), like is None and _is_smooth(grid)
        running = np.pad(prior.cumsum(1), [(0, 0), (1, 0)]), np.append(0, grid.possible.cumsum())
        for level in range(grid.depth):
            ends, nodes = cuts(grid.size, level + 1), slice(1 << level, 2 << level)
            expected, room = (np.diff(each[..., ends]) for each in running)
            left, right, masses = expected[:, ::2], expected[:, 1::2], shares * counts * (1 - lost)
            if not grid.column.values:
                right = right * _slope(np.log1p(masses) - np.log1p(counts * (left + right)))
            seen, doubt = (masses + differences[:, nodes]) / 2, (doubt + noises[:, nodes]) / 4
            split = _split(masses, seen, doubt, right / (left + right + 1e-300), weights)
            least = TAIL * np.sqrt(doubt)
            lopsided = tails & (masses > 3 * least) & (np.minimum(seen, masses - seen) < least)
            split = np.where(room[::2] * room[1::2], np.where(lopsided, seen > least, split), room[1::2] > 0)
            shares = np.stack([shares * (1 - split), shares * split], 2).reshape(len(counts), -1)
            doubt = doubt.repeat(2, 1)
        return np.hstack([shares[:, np.diff(cuts(grid.size, grid.depth)) > 0] * (1 - lost), lost])


def total_weights(grid: Grid, values: Array) -> Array:
    """Of the count and of a histogram's entries but the last, in the unbiased sums of `values`."""
    weights: Array = _weights(grid.length, grid.possible.tobytes())[0] @ values
    return weights


@lru_cache(maxsize=256)
def _weights(length: float, possible: bytes) -> tuple[Array, Array]:
    """By least squares, from the count and a histogram's entries to each cell's count, and to the tree's."""
    own, kept = np.pad(signs(len(possible)) / length, [(0, 1), (2, 0)]), np.frombuffer(possible + b"\1", bool)
    own[:, 0] = own[-1, 1] = 1
    own *= kept[:, None]
    cells = np.linalg.solve(own @ own.T + np.diag(~kept), own).T
    return cells, cells @ np.pad(signs(len(possible)), [(0, 1), (1, 0)])


def _split(masses: Array, seen: Array, noise: Array, guess: Array, weights: Array) -> Array:
    """The likely share of `masses` of which so many were `seen`, with this noise."""
    gaps, signal = (seen - masses * guess) ** 2, (masses**2 * guess * (1 - guess))[..., None] * SPREADS**2
    total = signal + noise[..., None] + 1e-9
    logs = -(gaps[..., None] / total + np.log(total)) / 2
    odds = weights * np.exp(logs - logs.max(-1, keepdims=True))
    kept = np.where(gaps > PLAIN**2 * noise, 1, (odds * signal / total).sum(-1) / odds.sum(-1))
    shares: Array = guess + kept * ((seen / np.maximum(masses, 1e-9)).clip(0, 1) - guess)
    return shares.clip(0, 1)


def _slope(logs: Array) -> Array:
    """The ratio of a node's right half to its left, by the gentler of the steps to its two neighbours."""
    steps = np.diff(logs, prepend=logs[:, :1], append=logs[:, -1:])
    ratios: Array = np.exp(np.clip(0, *np.sort([steps[:, :-1], steps[:, 1:]], 0)) / 2)
    return ratios


def _is_smooth(grid: Grid) -> bool:
    return not grid.column.values and bool(grid.possible.sum() > FEW)


def usual_shares(grid: Grid) -> Array:
    """Even shares, or for a number a broad bell about its typical value."""
    shares, column = grid.possible + 1e-300, grid.column
    if _is_smooth(grid):
        low, high = grid.middles[[0, -1]]
        middle = (low + high) / 2 if column.typical is None else grid.scaled(np.array(column.typical))
        shares *= 0.1 + np.exp(-(((grid.middles - middle) / (high - low) / USUAL_SPREAD) ** 2) / 2)
        shares *= np.gradient(grid.middles).clip(min=column.integer and not column.scale)
    return np.append(shares / shares.sum() * (1 - USUALLY_MISSING), USUALLY_MISSING)
