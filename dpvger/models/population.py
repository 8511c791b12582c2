"""From a noisy tally to its likely rows: each column's distribution, and how columns go together.

A row is drawn column by column. A column's chances are those of most entropy that give each label's shares,
and the correlations with earlier columns to within their noise.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import minimize

from dpvger.base.files import Array
from dpvger.encoders.grid import between, grids_of
from dpvger.models.marginals import Histogram, Tally
from dpvger.studies.study import Study

GROUPS = 16  # A number depends on other columns through so many ranges,
EVENNESS = 0.7  # which are even in this power of the cells' shares, so that tails have ranges of their own.
PARTICLES, LEAST_PARTICLES = 4096, 64  # Rows that stand for a population: in all, and of a label.
CROWDS = 6, 12, 48  # Numbers of peers, over each of which their rows are halved.
PARENTS, STEPS, SCALINGS = 64, 30, 5
CHUNK_ROWS = 1 << 14
LEAST_VARIANCE, LEAST_RIDGE, LEAST_KEPT = 1e-3, 3e-3, 0.03
CORRELATIONS = np.c_[[0.01, 0.03, 0.1, 0.3, 0.6]]  # The scales of a mixture of centred normal priors,
PSEUDO_COUNTS = np.c_[[8, 6, 4, 1.5, 0.5]]  # the Dirichlet prior of its weights over all pairs of columns,
PAIR_COUNT = 3.0  # and how many correlations those weights count for in one pair.


class _Column:
    """Each label's `shares` of a column's cells, and its `masses` in groups of cells.

    A group's `terms` are its features along `axes`, which make them white within labels. `means` are each
    label's, and `noise` is that of each term's total.
    """

    def __init__(self, histogram: Histogram, prevalence: Array, like: "_Column | None") -> None:
        self.grid = grid = histogram.grid
        merged = histogram.merged()
        guess = merged.shares()
        if like and grid.column.values:  # The even prior would make a rare category several times as common.
            guess = like.shares * merged.shares(like.whole[None]) / (like.whole + 1e-300) + 1e-300
            guess /= guess.sum(1, keepdims=True)
        self.shares: Array = histogram.shares(guess)
        self.whole: Array = prevalence @ self.shares
        whole, groups = self.whole, np.arange(grid.size + 1)
        if not grid.column.values and np.count_nonzero(whole[:-1]) > GROUPS:
            sizes = whole[:-1] ** EVENNESS
            groups[:-1] = (sizes.cumsum() - sizes / 2) / sizes.sum() * GROUPS
        self._hot = hot = groups[:, None] == np.unique(groups[whole > 0])
        self.masses, means = self.shares @ hot, self.shares @ grid.features
        grouped = (hot.T * whole) @ grid.features / (whole @ hot)[:, None]
        within = (grouped.T * (whole @ hot)) @ grouped - (means.T * prevalence) @ means
        variances, axes = np.linalg.eigh(within)
        self.axes = axes[:, variances > LEAST_VARIANCE] / np.sqrt(variances[variances > LEAST_VARIANCE])
        self.terms, self.means = grouped @ self.axes, means @ self.axes
        [self.noise] = merged.totals(grid.features @ self.axes - prevalence @ self.means)[1]

    def implied(self, prevalence: Array, numbers: Array, chances: Array) -> Array:
        """Each label's shares by Bayes' rule, from drawn `numbers` and their rows' `chances`."""
        in_groups = chances.T @ self._hot[self.grid.cells(numbers)] + prevalence[:, None]
        joint = prevalence @ self.shares * ((in_groups / in_groups.sum(0)) @ self._hot.T)
        shares: Array = joint / joint.sum(1, keepdims=True)
        return shares

    def numbers_in(self, groups: Array, labels: Array, random: np.random.Generator) -> Array:
        """Draws a cell of each group. One search serves all labels, whose running shares are set apart."""
        apart = 2 * np.arange(len(self.shares))[:, None]
        places = (self.masses.cumsum(1) + apart)[labels, groups]
        places -= random.uniform(1e-6, 1 - 1e-6, len(labels)) * self.masses[labels, groups]
        cells = (self.shares.cumsum(1) + apart).ravel().searchsorted(places) % (self.grid.size + 1)
        numbers: Array = self.grid.numbers[cells]
        return numbers


@dataclass(frozen=True)
class _Link:
    """A column's groups' log chances: linear in the earlier terms `parents`, with `offsets` by label."""

    parents: Array
    slopes: Array
    offsets: Array

    def chances(self, terms: Array, labels: Array) -> Array:
        logs = self.slopes @ terms[self.parents] + self.offsets.take(labels, 1)
        chances: Array = np.exp(logs - logs.max(0))
        chances /= chances.sum(0)
        return chances

    def draw(self, terms: Array, labels: Array, random: np.random.Generator) -> Array:
        for before, row in pairwise(totals := self.chances(terms, labels)):  # Quicker than `cumsum(0)`.
            row += before
        strata = (random.permutation(len(labels)) + 1 - random.random(len(labels))) / len(labels)
        groups: Array = (totals < strata * totals[-1]).sum(0)
        return groups


class Population:
    """The records behind a tally. Its arrays, and the labels of its rows, follow the order of `labels`.

    `counts` are at least 1, and `count_noise` is the variance of their noise. Chances are fitted on `size`
    rows, and so many are replayed. One of so many `peers` within a population `like` it leans on that one.
    """

    def __init__(self, study: Study, tally: Tally, like: "Population | None" = None, peers: int = 1) -> None:
        self.tally, self.size = tally, PARTICLES >> sum(peers > most for most in CROWDS)
        self.labels: list[str] = [label for label in study.labels if label in tally.labels]
        counts, self.count_noise, _, paired = np.array([tally.labels[it][:4] for it in self.labels]).T
        self.counts, self._paired = np.maximum(counts, 1), np.maximum(paired, 1e-9)
        self.prevalence = self.counts / self.counts.sum()
        histograms = tally.histograms(grids_of(study.data), self.labels)
        others = like.columns if like and like.labels == self.labels else [None] * len(histograms)
        self.columns: list[_Column] = [
            _Column(own, self.prevalence, it) for own, it in zip(histograms, others, strict=True)
        ]
        self._widths = [each.axes.shape[1] for each in self.columns]
        self._spans = [slice(*ends) for ends in pairwise(np.cumsum([0, *self._widths]))]

    def random(self) -> np.random.Generator:
        """The same for the same tally. Small sets of rows differ, so that their errors average out."""
        return np.random.default_rng(int(self.counts.sum() * 1e3) * (self.size < PARTICLES))

    def rows(self, size: int, random: np.random.Generator) -> tuple[Array, Array]:
        """Values and labels, in random order. Each label is as common as its count says."""
        labels = random.permutation(self.prevalence.cumsum().searchsorted((np.arange(size) + 0.5) / size))
        return self.draw(labels, random), labels

    def draw(self, labels: Array, random: np.random.Generator) -> Array:
        """A row of `Records.values` for each of `labels`."""
        values = np.empty((len(labels), len(self.columns)), np.float32)
        for start in range(0, len(labels), CHUNK_ROWS):
            own, rows = labels[start : start + CHUNK_ROWS], values[start : start + CHUNK_ROWS]
            terms = np.zeros((sum(self._widths), len(own)), np.float32)
            for column, link, span, cells in zip(self.columns, self._links, self._spans, rows.T, strict=True):
                groups = link.draw(terms, own, random)
                terms[span] = (column.terms[groups] - column.means[own]).T
                cells[:] = column.numbers_in(groups, own, random)
        return values

    @cached_property
    def _links(self) -> list[_Link]:
        (correlations, kept), random, links = self._correlations(), self.random(), []
        sizes = np.maximum((self.prevalence * self.size).astype(int), LEAST_PARTICLES)
        labels = np.repeat(np.arange(len(sizes)), sizes)
        terms = np.zeros((len(kept), len(labels)), np.float32)
        for column, span in zip(self.columns, self._spans, strict=True):
            links.append(_link(column, terms, sizes, self.prevalence, correlations[span], kept[span]))
            terms[span] = (column.terms[links[-1].draw(terms, labels, random)] - column.means[labels]).T
        return links

    def _correlations(self) -> tuple[Array, Array]:
        """Within labels, of each term with those of earlier columns; and the share of each that is signal."""
        columns, count = self.columns, self._paired.sum()
        mask, lower = between([len(each.axes) for each in columns]), between(self._widths)
        axes, means = block_diag(*(each.axes for each in columns)), np.hstack([it.means for it in columns])
        products, kept, mix = np.zeros(mask.shape), np.zeros(lower.shape), self._paired / count
        products[mask] = self.tally.pairs
        correlations = axes.T @ products @ axes / count - (means.T * mix) @ means
        # Errors come from the products' noise, from that of the means, and from sampling.
        lengths, noises = (axes**2).sum(0), np.concatenate([each.noise for each in columns])
        shifts = np.outer(noises / self.counts.sum() ** 2, (mix @ means) ** 2)
        noise = (np.outer(lengths, lengths) * self.tally.pair_noise + count) / count**2 + shifts + shifts.T
        owners = np.repeat(np.arange(len(columns)), self._widths)
        kept[lower] = _kept(
            correlations[lower], noise[lower], (owners[:, None] * len(columns) + owners)[lower]
        )
        return correlations.clip(-1, 1), kept


def _kept(correlations: Array, noise: Array, pairs: Array) -> Array:
    """The posterior mean of each, over its value. The prior's weights are fitted by EM, pair by pair."""
    total, weights = CORRELATIONS**2 + noise, PSEUDO_COUNTS
    logs = -(correlations**2 / total + np.log(total)) / 2
    likelihood = np.exp(logs - logs.max(0))
    for _ in range(10):
        posterior = likelihood * weights / (likelihood * weights).sum(0)
        overall = posterior.sum(1, keepdims=True) + PSEUDO_COUNTS
        weights = [
            np.bincount(pairs, each)[pairs] for each in posterior
        ] + PAIR_COUNT * overall / overall.sum()
    kept: Array = (posterior * CORRELATIONS**2 / total).sum(0)
    return kept


def _link(
    column: _Column, terms: Array, sizes: Array, prevalence: Array, correlations: Array, kept: Array
) -> _Link:
    """Solves the convex dual of the greatest entropy, on the `terms` of so many rows of each label."""
    parents = np.argsort(-((kept * correlations) ** 2).sum(0))[:PARENTS]
    parents = parents[kept[:, parents].max(0, initial=0) > LEAST_KEPT]
    base = np.log(column.masses.T + 1e-300).astype(np.float32)
    if not len(parents):
        return _Link(parents, base[:, :0], base)
    target, ridge = correlations[:, parents], 1 / kept[:, parents].clip(1e-6) - 1 + LEAST_RIDGE
    labels, starts = np.repeat(np.arange(len(sizes)), sizes), sizes.cumsum() - sizes
    joint, weights = column.masses.T * prevalence, (prevalence / sizes)[labels].astype(np.float32)
    own = terms[parents]
    own -= (np.add.reduceat(own, starts, 1) / sizes)[:, labels]
    scale = np.r_[(1 + ridge).ravel(), joint.ravel() + 1e-4] ** -0.5  # So that all curvatures are near 1.

    def parts(point: Array) -> tuple[Array, Array, _Link]:
        slopes, offsets = np.split(point * scale, [target.size])
        slopes, offsets = slopes.reshape(target.shape), offsets.reshape(joint.shape)
        link = _Link(parents, (column.terms @ slopes).astype(np.float32), base + offsets.astype(np.float32))
        return slopes, offsets, link

    def loss(point: Array) -> tuple[float, Array]:
        slopes, offsets, link = parts(point)
        logs = link.slopes @ own + link.offsets.take(labels, 1)
        chances = np.exp(logs - (top := logs.max(0)))
        chances *= weights / (totals := chances.sum(0))
        value = (
            weights @ (np.log(totals) + top).astype(float) + ((ridge * slopes / 2 - target) * slopes).sum()
        )
        gradient = column.terms.T @ (chances @ own.T) - target + ridge * slopes
        misses = np.add.reduceat(chances, starts, 1) - joint
        return value - (offsets * joint).sum(), np.r_[gradient.ravel(), misses.ravel()] * scale

    options = {"maxfun": STEPS, "ftol": 1e-7}
    link = parts(minimize(loss, np.zeros(len(scale)), jac=True, method="L-BFGS-B", options=options).x)[2]
    for _ in range(SCALINGS):  # Where noise asked for the impossible, the shares must still be right.
        found = np.add.reduceat(link.chances(terms, labels), starts, 1) / sizes
        link.offsets[:] += np.log((column.masses.T + 1e-30) / (found + 1e-30))
    return link
