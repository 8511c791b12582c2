"""The Gaussian posterior of a table's regression, from its steps and from replayed rows.

Each step is an equation: its score is what the true weights would give, plus errors of known covariance.
Replay says what given weights would give, and the measured information corrects that to first order.
docs/explanation/tables.md derives it. It reads noisy statistics alone, so a site may run it between steps.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.linalg import lapack, solve_triangular
from scipy.sparse import csr_array

from dpvger.base.files import Array
from dpvger.models.classifiers import Regression
from dpvger.models.life_table import ReplayedTimes
from dpvger.models.population import Population
from dpvger.models.replayed import MISFIT, Part, Replayed, ReplayedClasses
from dpvger.models.replayed_numbers import ReplayedNumbers
from dpvger.models.steps import CACHED, INFORMATION_SHARE, Probe, Step, Steps
from dpvger.studies.schema import Survival
from dpvger.studies.study import Study

WORTH = 300.0  # Replay is taken to err as a sample of so many real records would.
DRIFT = 2.0  # It errs so many times more in how those at risk change from period to period.
KIND_COUNT, TERM_COUNT = 2.0, 3.0  # The prior counts for so many terms in a kind's scale, and in a term's.
FLAT = 25.0  # The least prior variance of a weight that is quoted, in its output's units.
RIDGE = 0.05  # Of a step's mean information, where replay's is inverted.
LARGEST = 1e4  # Of a weight. Only a false release asks for more.
ALONG = 0.3  # The part of a response's unknown that may lie along any one whitened term.
ITERATIONS, SETTLED = 16, 0.01
GAPS = np.r_[0, np.geomspace(1e-4, 1, 7)][:, None]  # A mixture's variances, for a correlation's miss,
GAP_SHARES = 1 / (1 + GAPS[:, 0] / 0.036)  # and first shares, which give the variance of `CORRELATIONS`.


def replayed(study: Study, population: Population, blurred: bool = True) -> Replayed:
    if isinstance(outcome := study.data.outcome, Survival):
        return ReplayedTimes(study, population, blurred)
    return (ReplayedNumbers if outcome else ReplayedClasses)(study, population, blurred)


def _power(values: Array, vectors: Array, exponent: float) -> Array:
    """Of a matrix with these eigenvalues and vectors. A negative value counts as 0."""
    found: Array = (half := vectors * values.clip(0) ** (exponent / 2)) @ half.T
    return found


def _factor(matrix: Array) -> Array:
    """Cholesky's. A false release can make one term of a sum so large that rounding loses the others."""
    for slack in 1e-10, 1e-6, 1e-2, 1, len(matrix):
        factor, failed = lapack.dpotrf((matrix + np.diag(slack * matrix.diagonal())).T, 1, overwrite_a=1)
        if not failed:
            break
    return np.asarray(factor)


def _solved(precision: Array, prior: Array, target: Array) -> tuple[Array, Array]:
    """A Gaussian posterior's mean, and R for its covariance R'R."""
    root = lapack.dtrtri(_factor(precision + np.diag(1 / prior)), 1, overwrite_c=1)[0]
    return root @ target @ root, root


def _kron(small: Array, whitening: Array) -> Any:
    """It is sparse, as a whitening mixes few terms."""
    return csr_array(np.kron(small, whitening))


def _denoised(gaps: Array, noise: Array, diagonal: Array) -> tuple[Array, Array]:
    """The posterior means and variances of what replay misses in a matrix, by empirical Bayes."""
    diagonal = np.abs(diagonal) + 0.02 * np.abs(diagonal).mean()  # Rounding can make one negative.
    upper, found = np.tri(len(gaps), dtype=bool).T, np.empty((2, *gaps.shape))
    entries = np.array([gaps, noise, np.outer(diagonal, diagonal)]).reshape(3, -1)

    def likelihood(gap: Array, noise: Array, scale: Array) -> tuple[Array, Array]:
        inverse = 1 / (GAPS * scale + noise)
        return np.sqrt(inverse) * np.exp((gap**2 / 2 * (inverse[-1] - inverse)).clip(-100)), inverse

    shares, (some, _) = GAP_SHARES, likelihood(*entries[:, :: 1 + gaps.size // 20_000])
    for _ in range(30):
        shares = shares * (some @ (1 / (shares @ some))) + 0.5
    parts = []
    for gap, own, scale in np.array_split(entries.compress(upper.ravel(), 1), 1 + 8 * gaps.size // CACHED, 1):
        belief, inverse = likelihood(gap, own, scale)
        kept = 1 - own * inverse
        first, second = (shares @ it / (shares @ belief) for it in (belief * kept, belief * kept**2))
        parts.append([first * gap, first * own + (second - first**2).clip(0) * gap**2])
    for matrix, triangle in zip(found, np.hstack(parts), strict=True):
        matrix[upper] = matrix.T[upper] = triangle
    return found[0], found[1]


class _Linear(NamedTuple):
    """An equation near given weights, and the covariances of its errors.

    `replayed` is the slope by replay alone. `sampling` is shared by the steps of one batch, `replay` by all
    steps, and `noise` by none.
    """

    residual: Array
    slope: Array
    replayed: Array
    sampling: Array
    noise: Array
    replay: Array


class _Equation:
    """A step beside its replay. `gap` is the measured information less the replayed, which `back` takes to
    the `common` coordinates, where the steps' gaps are pooled.
    """

    def __init__(self, step: Step, rows: Replayed, common: Array, uneven: bool) -> None:
        self.step, self.rows, seen = step, rows, step.probe.see(rows.design)
        self.terms, self.kept, self.fitted = seen.terms, seen.kept(step.probe.balance), seen.fitted
        own = np.maximum(step.counts, np.sqrt(step.count_noise))[rows.places]
        # Where labels come and go, a step has a prevalence of its own, which shifts its intercepts.
        self.shift = own / own.sum() / rows.prevalence if uneven else np.ones(len(own))
        self.measured, mix = seen.curvature, np.eye(len(step.score))
        self.null = np.eye(len(mix) // seen.curvature.shape[1])
        if step.probe.weights is None:
            mix, self.fitted, self.null = rows.null(step)
        self.score = (mix @ step.score).ravel()
        self.noise = np.kron(mix * step.score_noise @ mix.T, np.eye(len(common)))
        self.curvature = seen.curvature * self.null
        self.gap_noise = step.information_noise * (1 + np.eye(len(step.information))) / 2
        blocks, unwhitening = np.eye(seen.curvature.shape[1]), lapack.dtrtri(step.probe.whitening)[0]
        self.unwhitening = _kron(np.eye(len(mix)), unwhitening)
        self.back = _kron(blocks, (csr_array(unwhitening) @ common).T)
        self.forth = _kron(blocks, (csr_array(lapack.dtrtri(common)[0]) @ step.probe.whitening).T)

    def expose(self, exposure: Array) -> Array:
        """Replays the information, with each row at risk for so much of its period, and gives the `gap`."""
        step, rows = self.step, self.rows
        self.weights = (rows.shares * self.shift[rows.labels]).repeat(rows.periods) * self.kept * exposure
        self.counted = (self.kept * exposure).reshape(-1, rows.periods, 1)
        # The information's trace tells the number of records too, and corrects replay's mean Mallows weight.
        unit = self.terms.gram(self.measured * self.weights[:, None, None])
        count, trace = max(step.counts.sum(), 1), unit.trace() + 1e-30
        doubts = np.array([step.count_noise.sum(), len(unit) * step.information_noise / trace**2])
        says = 1 / (doubts + np.array([(MISFIT * count) ** 2, 1e-12]))
        count, variance = np.average([count, step.information.trace() / trace], weights=says), 1 / says.sum()
        count = max(count, np.sqrt(variance), 1)
        self.count, self.count_noise, self.replayed = count, variance / count**2, count * unit
        gap: Array = step.information - self.replayed
        self.gap, self.mass = gap, count * self.weights @ np.einsum("naa->n", self.measured)
        return gap

    def settle(self, pooled: Array, doubt: Array) -> None:
        """Takes the pooled gap and its variances, and adds what stands out in the step's own."""
        pooled = self.mass * self.forth @ pooled @ self.forth.T
        added, self.own_doubt = _denoised(self.gap - pooled, self.gap_noise, self.replayed.diagonal())
        self.doubt = doubt * self.mass**2 * (1 - self.own_doubt / self.gap_noise).clip(0).mean()
        scales, axes = np.linalg.eigh(self.null)
        own, likely = (np.linalg.eigh(self.replayed + it) for it in (0, pooled + added))
        self.excess = np.kron(self.null, _power(*likely, 1) - self.replayed)
        ridge = RIDGE * scales.mean() * own[0].mean() + 1e-30
        before, after = (
            (np.kron(scales, values).clip(0) + ridge, np.kron(axes, vectors))
            for values, vectors in (own, likely)
        )
        self.inverse, self.stretch = _power(*before, -1), _power(*after, 0.5) @ _power(*before, -0.5)

    def _by_record(self, misses: Array) -> Array:
        """Scales them for a variance. What a record's periods share adds up, and the rest is independent."""
        each, total = misses.reshape(*self.counted.shape[:2], -1), self.counted.sum(1, keepdims=True)
        shared = (each * self.counted).sum(1, keepdims=True) / (total + 1e-300)
        scaled: Array = np.sqrt(total) * shared + DRIFT * np.sqrt(self.counted) * (each - shared)
        return scaled.reshape(misses.shape)

    def near(self, drawn: Any, root: Array, raw: bool) -> _Linear:
        """`drawn` is from a posterior whose covariance is the square of `root`.

        Denoising shrinks the correlations of columns, and so leaves confounding in. With `raw`, the way from
        the probe to the draws takes the information as measured, whose error has a mean of 0.
        """
        terms, weights = self.terms, self.count * self.weights[:, None]
        moved, slopes, variances, unknown = self.rows.respond(drawn, self.fitted, self.shift)
        expected, outputs = terms.sums(moved * weights).ravel(), moved.shape[1]
        newton = self.inverse @ expected  # The Newton step that replay would take.
        slope = np.zeros((len(newton), len(root)))
        slope[:, : len(newton)] = terms.gram(slopes * weights[..., None]) @ self.unwhitening
        gain = self.inverse @ slope
        # What a line does not explain rests on replay alone.
        bent = moved - np.einsum("nab,nb->na", self.curvature, terms @ newton.reshape(outputs, -1).T)
        bent = self._by_record(bent) * np.sqrt(self.count * weights / WORTH)
        replay = terms.gram(bent[:, :, None] * bent[:, None])
        if unknown is not None:
            along = ALONG**2 * self.count * weights * self.kept[:, None] * unknown**2
            replay += np.outer(*[terms.sums(unknown * weights)] * 2)
            replay += terms.gram(along[:, None] * np.eye(outputs))
        # An error in the information counts by the length of that step.
        blocks, side = np.eye(len(self.null)), len(self.gap)
        ways = np.column_stack([newton * (not raw), gain @ root] if root.any() else [newton * (not raw)])
        ways = (self.null @ ways.reshape(len(blocks), -1)).reshape(len(blocks), side, -1)
        for at, way in zip(range(0, len(newton), side), ways, strict=True):
            doubts = self.doubt @ ((self.forth.T @ way) ** 2).sum(1)
            replay[at : at + side, at : at + side] += self.forth * doubts @ self.forth.T.toarray()
        noise = self.noise + np.diag(((ways**2).sum(2) @ self.own_doubt).ravel())
        if raw:  # The covariance of a symmetric matrix of noise times each row of `way`.
            way = self.null @ newton.reshape(len(blocks), -1)
            crossed = np.einsum("ak,bj->ajbk", way, way).reshape(noise.shape)
            noise += self.step.information_noise / 2 * (np.kron(way @ way.T, np.eye(side)) + crossed)
        sampling = terms.gram(variances * (weights * self.kept[:, None])[..., None])
        return _Linear(
            residual=self.score - expected - (np.kron(self.null, self.gap) if raw else self.excess) @ newton,
            slope=slope + self.excess @ gain,
            replayed=slope,
            sampling=self.stretch @ sampling @ self.stretch.T,
            noise=noise + self.count_noise * np.outer(expected, expected),
            replay=replay,
        )


def _settle(equations: list[_Equation]) -> None:
    """One step's information is too noisy to show what replay misses, but all steps miss much the same."""
    total, precision = np.zeros((2, *equations[0].gap.shape))
    for each in equations:
        lengths = (each.back**2).sum(1)
        weight = each.mass**2 / np.outer(lengths, lengths) / each.gap_noise
        total += weight * (each.back @ each.gap @ each.back.T) / each.mass
        precision += weight
    diagonal = np.sum([(each.back @ each.replayed @ each.back.T).diagonal() for each in equations], 0)
    found = _denoised(total / precision, 1 / precision, diagonal / sum(each.mass for each in equations))
    for each in equations:
        each.settle(*found)


class Effects(NamedTuple):
    """Weights that no prior has shrunk, as a row for each output, and their `covariance`."""

    mean: Array
    covariance: Array

    def of(self, outputs: Array, changes: Array) -> tuple[Array, Array]:
        """What each row of `changes` to the terms adds to a mix of the `outputs`, and its variance."""
        used = np.flatnonzero(np.kron(outputs, changes.any(0)))
        contrasts, own = np.kron(outputs, changes)[:, used], self.covariance[np.ix_(used, used)]
        return contrasts @ self.mean.ravel()[used], (contrasts @ own * contrasts).sum(1).clip(0)


class Posterior:
    """`mean` has a row for each output, of the labels that have arrived, and `spread` is its covariance.

    The prior's variance is estimated for each kind of term, and for each term. So under heavy noise curves
    fall back to lines, and then to the prevalence.
    """

    def __init__(self, steps: Steps, rows: Replayed) -> None:
        self.rows, self.mean = rows, rows.start()
        self._common = _kron(np.diag(rows.units), rows.common)
        # A site that placed its own steps did so for its own kind of patients, so those are replayed.
        tallies = {it.batch: it.tally for it in steps.listed() if not steps.uneven}
        own = {at: it for at, it in tallies.items() if it and len(tallies) > 1}
        self._own = {at: Population(rows.study, it, rows.population, len(own)) for at, it in own.items()}
        self._steps = steps
        equations = self._equations(steps.listed(), rows)
        kinds, self._quoted, usual = rows.prior()
        scales, self._prior = usual, np.where(kinds, usual[kinds], 1e4)
        self._root, pace, last = np.zeros((self.mean.size,) * 2), 1.0, 0 * self.mean
        for _ in range(ITERATIONS):
            precision, target, _ = self._quadratic(equations, self.mean)
            for _ in range(4):  # MacKay's updates of the prior.
                best, root = _solved(precision, self._prior, target)
                best, known = best.clip(-LARGEST, LARGEST), (1 - (root**2).sum(0) / self._prior).clip(0)
                squares = np.bincount(kinds, best**2 * scales[kinds] / self._prior, len(usual))
                scales = (squares + KIND_COUNT * usual) / (np.bincount(kinds, known, len(usual)) + KIND_COUNT)
                variances = (TERM_COUNT * scales[kinds] + best**2) / (TERM_COUNT + known)
                self._prior = np.where(kinds, variances, 1e4)
            self.spread = root.T @ root
            self._root = _power(*np.linalg.eigh(self.spread), 0.5)
            change, size = self._damped(self.mean, best)
            moves = (rows.design @ it.T / rows.units for it in (change, last))
            pace *= 0.5 if rows.shares.repeat(rows.periods) @ np.multiply(*moves).sum(1) < 0 else 1
            self.mean, last = self.mean + pace * change, change
            if pace * size < SETTLED:
                break

    def _equations(self, steps: list[Step], rows: Replayed) -> list[_Equation]:
        own = {at: replayed(rows.study, it, rows.blurred) for at, it in self._own.items()}
        return [_Equation(it, own.get(it.batch, rows), rows.common, self._steps.uneven) for it in steps]

    def draws(self, mean: Array) -> Array:
        """About `mean`, in pairs that mirror each other."""
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (Regression.DRAWS // 2, mean.size))
        errors = signs @ self._root
        draws: Array = mean + np.r_[errors, -errors].reshape(-1, *mean.shape)
        return draws

    def regression(self, counts: Array) -> Regression:
        """`counts` are those of the model's labels."""
        weights = self.rows.stored(self.draws(self.mean), counts)
        size, labels = weights.shape[1:]
        centre, regression = self.rows.centre[:size], Regression((size - 1, labels), ())
        regression.centre, regression.weights = (torch.tensor(it).float() for it in (centre[1:], weights))
        return regression

    def _damped(self, start: Array, end: Array) -> tuple[Array, float]:
        """A change that moves the logits of undecided rows by at most 1, and how far the whole would."""
        change, rows = end.reshape(start.shape) - start, self.rows
        weights = rows.shares.repeat(rows.periods) * rows.says(start)
        size = float(np.sqrt(weights @ ((rows.design @ change.T / rows.units) ** 2).mean(1) / weights.sum()))
        return change / max(size, 1), size

    def _quadratic(self, equations: list[_Equation], mean: Array, raw: bool = False) -> Part:
        """The precision of the equations near `mean`, and its product with their solution.

        With `raw`, instruments weigh the equations, and that product's variance comes third. Noise in a slope
        pulls effects to the probe. Through `mean` it pushes them away, as far as its step has leverage.
        Errors that steps share are each charged 1 / p times, for parts p that add up to 1. That bounds their
        sum however they are correlated, and the parts are those that make the bound least.
        """
        rows, weights = self.rows, self.draws(mean)
        drawn = {it: it.drawn(weights) for it in {rows, *(each.rows for each in equations)}}
        if rows.moving or not all(hasattr(each, "gap") for each in equations):
            for each in (it for it in equations if rows.moving and it.step.probe.weights is None):
                each.rows.learn(drawn[each.rows], each.expose, each.step.information_noise)
            exposures = {it: it.exposure(own) for it, own in drawn.items()}
            for each in equations:
                each.expose(exposures[each.rows])
            for size in {len(each.gap) for each in equations}:
                _settle([each for each in equations if len(each.gap) == size])
        found = [each.near(drawn[each.rows], self._root, raw) for each in equations]
        sizes = np.array([((each.slope @ self._common) ** 2).sum() + 1e-100 for each in found])
        sampling, noise, replay = np.array([[*map(np.trace, it[3:])] for it in found]).T / sizes + 1e-100
        batches, own, every = np.array([each.step.batch for each in equations]), *np.ones((2, len(found)))
        for _ in range(40):
            says = 1 / (sampling / own + noise + replay / every)
            own, every = says * np.sqrt(sampling), says * np.sqrt(replay)
            own = (own / np.bincount(batches, own)[batches]).clip(1e-6)
            every = (every / every.sum()).clip(1e-6)
        parts = [(miss, slope, slope, errors) for miss, slope, errors in rows.margins(drawn[rows])]
        for it, a, b, leverage in zip(found, own, every, says / says.sum(), strict=True):
            instrument = it.replayed + leverage * (it.slope - it.replayed) if raw else it.slope
            parts.append((*it[:2], instrument, it.sampling / a + it.noise + it.replay / b))
        products = np.zeros((1 + (1 + raw) * mean.size,) * 2)
        for *sides, errors in parts:
            white = np.column_stack(sides[: 2 + raw])
            white = solve_triangular(_factor(errors), white, lower=True, check_finite=False)
            products += white.T @ white
        gradient, slope, variance = np.hsplit(products[-mean.size :], [1, 1 + mean.size])
        return slope, gradient[:, 0] + slope @ mean.ravel(), variance

    @cached_property
    def effects(self) -> Effects | None:
        """To be quoted: shrinking a confounder would make a harmless drug look harmful.

        None without a sound step. Equations are linearised under a prior that is loose, but not yet flat.
        Only the last step takes the raw information: a second would multiply its noise by itself.
        """
        if not (sound := [each for each in self._steps.listed() if each.sound]):
            return None
        mean, equations = self.mean, self._equations(sound, self.rows.trimmed)
        least = FLAT * self.rows.units.repeat(mean.shape[1]) ** 2
        priors = 4 * self._prior, np.maximum(10 * self._prior, least)
        loose, flat = np.where(self._quoted, priors, self._prior)
        for _ in range(ITERATIONS // 2):
            precision, target, _ = self._quadratic(equations, mean)
            change, size = self._damped(mean, _solved(precision, loose, target)[0])
            mean = mean + 0.7 * change
            if size < 5 * SETTLED:
                break
        precision, target, variance = self._quadratic(equations, mean, raw=True)
        inverse = np.linalg.inv(precision + np.diag(1 / flat + 1e-10 * np.abs(precision.diagonal())))
        covariance = inverse @ (variance + np.diag(1 / flat)) @ inverse.T
        return Effects((inverse @ target).reshape(mean.shape), covariance)

    def probe(self, noise: float) -> Probe:
        """For releases that hold the variance `noise` for as many records as there have been.

        Terms are whitened down to the variance that noise would drown. Records are bounded at the length
        that gives the least variance, of sampling and noise together.
        """
        rows, records, size = self.rows.trimmed, self.rows.counts.sum(), self.mean.size
        weights, plain = rows.probed(self.mean, self.spread, noise), np.eye(len(rows.centre))
        says = rows.shares * rows.said(Probe(rows.family, plain, weights, 1).see(rows.design), self.mean)
        mass = records * says.sum()
        whitening = rows.whitening(says, min(2 * (1 + size * noise / mass) / mass, 1) + 1e-5)
        seen = Probe(rows.family, whitening, weights, 1).see(rows.design)
        ratio = np.average(seen.information / seen.score, weights=says)
        balance = np.sqrt(INFORMATION_SHARE / (1 - INFORMATION_SHARE) / ratio)
        squares = seen.score + balance**2 * seen.information
        clips = np.sqrt(np.average(squares, weights=says)) * np.geomspace(0.5, 30, 30)
        kept, says = np.minimum(clips[:, None] / np.sqrt(squares), 1), says * (seen.terms.own**2).sum(1)
        variances = (records * kept**2 @ says + len(whitening) * noise * clips**2) / (kept @ says) ** 2
        clip = clips[variances.argmin()]
        return Probe(rows.family, whitening / clip, weights, float(balance * clip))
