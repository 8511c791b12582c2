"""The Gaussian posterior of a table's logistic regression, from its steps and from replayed rows.

Each step is an equation: its score is what the true weights would give, plus errors of known covariance.
Replay says what given weights would give, and the measured information corrects that to first order.
docs/explanation/tables.md derives it. It reads noisy statistics alone, so a site may run it between steps.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import helmert

from dpvger.base.files import Array
from dpvger.encoders.choice import blocks_of
from dpvger.models.classifiers import Regression
from dpvger.models.population import Population
from dpvger.models.steps import (
    INFORMATION_SHARE,
    NAMES,
    Probe,
    Step,
    Steps,
    chances_of,
    curvature_of,
    gram,
    mixed_in,
    terms_of,
)
from dpvger.studies.study import Study

ROWS = 4096
WORTH = 300.0  # Replay is taken to err as a sample of so many real records would.
SIGNAL = 1.0  # The variance of the logits that the prior expects, before any evidence,
KIND_COUNT, TERM_COUNT = 2.0, 3.0  # which counts for so many terms in a kind's scale, and that in a term's.
FLAT = 25.0  # The least prior variance of a weight that is quoted.
RIDGE = 0.05  # Of a step's mean information, where replay's is inverted.
TRIM = 2.5  # Deviations of noise, within which a tail could be invented.
MISFIT = 0.1  # How far, relatively, replay may miss a mean.
COMMON_RIDGE = 0.01
ITERATIONS, SETTLED = 16, 0.01
GAPS = np.r_[0, np.geomspace(1e-4, 1, 7)][:, None, None]  # A mixture's variances, for a correlation's miss.


def _power(matrix: Array, exponent: float, least: float = 0) -> Array:
    values, vectors = np.linalg.eigh(matrix)
    found: Array = (vectors * values.clip(least) ** exponent) @ vectors.T
    return found


def _denoised(gaps: Array, noise: Array, diagonal: Array) -> tuple[Array, Array]:
    """The posterior means and variances of what replay misses in a matrix, by empirical Bayes."""
    diagonal = diagonal + 0.02 * diagonal.mean()
    total = GAPS * np.outer(diagonal, diagonal) + noise
    logs = -(np.log(total) + gaps**2 / total) / 2
    likelihood, shares = np.exp(logs - logs.max(0)).reshape(len(GAPS), -1), np.ones(len(GAPS))
    some = likelihood[:, :: 1 + gaps.size // 20_000]
    for _ in range(30):
        shares = shares * (some @ (1 / (shares @ some))) + 0.5
    belief = (shares[:, None] * likelihood / (shares @ likelihood)).reshape(total.shape)
    kept = 1 - noise / total
    mean = (belief * kept).sum(0) * gaps
    return mean, (belief * (kept * noise + (kept * gaps - mean) ** 2)).sum(0)


class Replayed:
    """Rows of a population, as many of each label: their `terms`, `labels` and `shares` of the records.

    Noise can erase a column's tail, or invent one. `blurred` rows have tails wherever noise could hide them,
    which keeps predictions cautious. The others have none that noise could make, lest intervals rest on one.
    """

    def __init__(self, study: Study, population: Population, blurred: bool = True) -> None:
        random, blocks = np.random.default_rng(0), blocks_of(study).values()
        noise = np.sqrt(population.count_noise)
        self.study, self.population, self.blurred = study, population, blurred
        self.counts = np.maximum(population.counts, noise)
        self.places = [study.labels.index(label) for label in population.labels]
        self.prevalence, self.noise = self.counts / self.counts.sum(), (noise / self.counts.sum()) ** 2
        self.labels = np.arange(len(noise)).repeat(ROWS // len(noise))
        self.shares = self.prevalence[self.labels] / (ROWS // len(noise))
        values = population.draw(self.labels, random)
        hidden = np.minimum(noise * np.sqrt(len(blocks) / 5) / self.counts, 0.5)
        for cells, block in zip(values.T, blocks, strict=True):
            if blurred:
                chosen = random.random(len(cells)) < hidden[self.labels]
                cells[chosen] = random.choice(block.cells().numpy()[:-1], chosen.sum())
            elif not block.column.values and (present := np.isfinite(cells)).any():
                tail, weights = min(TRIM * self.prevalence @ hidden, 0.1), self.shares[present]
                ends = np.quantile(cells[present], [tail, 1 - tail], method="inverted_cdf", weights=weights)
                cells.clip(*ends, out=cells)
        self.terms = terms_of(study, values)
        self.centre = self.shares @ self.terms

    @cached_property
    def trimmed(self) -> "Replayed":
        return Replayed(self.study, self.population, blurred=False)

    def whitening(self, weights: Array, ridge: float) -> Array:
        """Centres the terms, and whitens them within groups."""
        mask = mixed_in(self.study)
        centring, weights = np.eye(len(mask)), weights / weights.sum()
        centring[0, 1:] = -weights @ self.terms[:, 1:]
        centred = self.terms @ centring
        second = (centred.T * weights) @ centred * (mask | mask.T) + ridge * np.eye(len(mask))
        whitening: Array = centring @ np.linalg.inv(np.linalg.cholesky(second)).T
        return whitening


class _Linear(NamedTuple):
    """An equation near given weights, and the covariances of its errors.

    `sampling` is shared by the steps of one batch, `replay` by all steps, and `noise` by none.
    """

    residual: Array
    slope: Array
    sampling: Array
    noise: Array
    replay: Array


class _Draws:
    """Each row's chances under `each` draw of the weights, with their mean and their mean curvature."""

    def __init__(self, each: Array) -> None:
        self.each, self.chances = each, each.mean(1)
        apart = (each - self.chances[:, None]) @ helmert(each.shape[2]).T
        self.curvature = curvature_of(self.chances) - apart.mT @ apart / each.shape[1]


class _Equation:
    """A step beside its replay. `gap` is the measured information less the replayed, which `back` takes to
    the `common` coordinates, where the steps' gaps are pooled.
    """

    def __init__(self, step: Step, rows: Replayed, common: Array, uneven: bool) -> None:
        self.step, self.rows, seen, places = step, rows, step.probe.see(rows.terms), rows.places
        self.terms, self.kept, self.chances = seen.terms, seen.kept(step.probe.balance), seen.chances
        own = np.maximum(step.counts, np.sqrt(step.count_noise))[places]
        # Where labels come and go, a step has a prevalence of its own, which shifts its intercepts.
        self.shift = own / own.sum() / rows.prevalence if uneven else np.ones(len(places))
        self.weights = rows.shares * self.shift[rows.labels] * self.kept
        score, noise, self.null = step.score, np.diag(step.score_noise), np.ones((1, 1))
        if step.probe.weights is None:
            self.chances = own[None] / own.sum()
            mix = helmert(len(own)) @ (np.eye(len(own)) - self.chances).T
            score, noise = mix @ score[places], mix * step.score_noise[places] @ mix.T
            [self.null] = curvature_of(self.chances)
        self.score, self.noise = score.ravel(), np.kron(noise, np.eye(len(common)))
        self.curvature = seen.curvature * self.null
        # The information's trace tells the number of records too, and corrects replay's mean Mallows weight.
        unit = gram(seen.terms, seen.curvature * self.weights[:, None, None])
        count, trace = max(step.counts.sum(), 1), unit.trace() + 1e-30
        doubts = np.array([step.count_noise.sum(), len(unit) * step.information_noise / trace**2])
        says = 1 / (doubts + np.array([(MISFIT * count) ** 2, 1e-12]))
        count, variance = np.average([count, step.information.trace() / trace], weights=says), 1 / says.sum()
        count = max(count, np.sqrt(variance), 1)
        self.count, self.count_noise, self.replayed = count, variance / count**2, count * unit
        self.gap, self.mass = step.information - self.replayed, count * self.weights @ _traces(seen.curvature)
        self.gap_noise = step.information_noise * (1 + np.eye(len(unit))) / 2
        self.back = np.kron(np.eye(seen.curvature.shape[1]), np.linalg.solve(step.probe.whitening, common).T)

    def settle(self, pooled: Array, doubt: Array) -> None:
        """Takes the pooled gap and its variances, and adds what stands out in the step's own."""
        self.forth = np.linalg.inv(self.back)
        pooled = self.mass * self.forth @ pooled @ self.forth.T
        own, self.own_doubt = _denoised(self.gap - pooled, self.gap_noise, self.replayed.diagonal())
        self.doubt = doubt * self.mass**2 * (1 - self.own_doubt / self.gap_noise).clip(0).mean()
        replayed = np.kron(self.null, self.replayed)
        self.excess = np.kron(self.null, _power(self.replayed + pooled + own, 1)) - replayed
        replayed += (RIDGE * replayed.diagonal().mean() + 1e-30) * np.eye(len(replayed))
        self.inverse = np.linalg.inv(replayed)
        self.stretch = _power(replayed + self.excess, 0.5) @ _power(self.inverse, 0.5)

    def near(self, draws: _Draws, spread: Array) -> _Linear:
        """`draws` are from a posterior whose covariance is `spread`."""
        labels, terms, weights = self.chances.shape[1], self.terms, self.count * self.weights
        if (self.shift != 1).any() or labels < len(self.shift):
            odds = (draws.each * self.shift)[..., :labels]
            draws = _Draws(odds / odds.sum(2, keepdims=True))
        curvature = draws.curvature * weights[:, None, None]
        moved = (draws.chances - self.chances) @ helmert(labels).T
        expected = ((moved.T * weights) @ terms).ravel()
        newton = self.inverse @ expected  # The Newton step that replay would take.
        slope = np.zeros((len(newton), len(spread)))
        unwhitening = np.kron(np.eye(labels - 1), np.linalg.inv(self.step.probe.whitening))
        slope[:, : len(newton)] = gram(terms, curvature) @ unwhitening
        gain = self.inverse @ slope
        # What a line does not explain rests on replay alone.
        bent = moved - np.einsum("nab,nb->na", self.curvature, terms @ newton.reshape(labels - 1, -1).T)
        bent *= np.sqrt(self.count * weights * self.kept / WORTH)[:, None]
        replay = gram(terms, bent[:, :, None] * bent[:, None])
        # An error in the information counts by the length of that step.
        lift, blocks = np.kron(self.null, np.eye(len(self.forth))), np.eye(len(self.null))
        second = lift @ (np.outer(newton, newton) + gain @ spread @ gain.T) @ lift
        forth = np.kron(blocks, self.forth)
        replay += forth * (np.kron(blocks, self.doubt) @ (second @ forth * forth).sum(0)) @ forth.T
        noise = self.noise + np.diag(np.kron(blocks, self.own_doubt) @ second.diagonal())
        return _Linear(
            residual=self.score - expected - self.excess @ newton,
            slope=slope + self.excess @ gain,
            sampling=self.stretch @ gram(terms, curvature * self.kept[:, None, None]) @ self.stretch.T,
            noise=noise + self.count_noise * np.outer(expected, expected),
            replay=replay,
        )


def _invertible(matrix: Array) -> Array:
    """A false release can make one term of a sum so large that rounding loses the others."""
    return matrix + np.diag(1e-10 * matrix.diagonal())


def _traces(matrices: Array) -> Array:
    traces: Array = np.einsum("...aa->...", matrices)
    return traces


def _settle(equations: list[_Equation]) -> None:
    """One step's information is too noisy to show what replay misses, but all steps miss much the same."""
    total = precision = np.zeros(equations[0].gap.shape)
    for each in equations:
        lengths = (each.back**2).sum(1)
        weight = each.mass**2 / np.outer(lengths, lengths) / each.gap_noise
        total, precision = (
            total + weight * (each.back @ each.gap @ each.back.T) / each.mass,
            precision + weight,
        )
    diagonal = np.sum([(each.back @ each.replayed * each.back).sum(1) for each in equations], 0)
    found = _denoised(total / precision, 1 / precision, diagonal / sum(each.mass for each in equations))
    for each in equations:
        each.settle(*found)


def _equations(steps: Steps, listed: list[Step], rows: Replayed) -> list[_Equation]:
    """A site that placed its own steps did so for its own kind of patients, so those are replayed."""
    study, common = rows.study, rows.whitening(rows.shares, COMMON_RIDGE)
    tallies = {it.batch: it.tally for it in listed if len(listed) > len(NAMES) and not steps.uneven}
    own = {at: Replayed(study, Population(study, it), rows.blurred) for at, it in tallies.items() if it}
    equations = [_Equation(it, own.get(it.batch, rows), common, steps.uneven) for it in listed]
    for size in {len(each.gap) for each in equations}:
        _settle([each for each in equations if len(each.gap) == size])
    return equations


class Effects(NamedTuple):
    """Weights that no prior has shrunk, as a row for each contrast, and their `covariance`."""

    mean: Array
    covariance: Array

    def of(self, labels: Array, changes: Array) -> tuple[Array, Array]:
        """What each row of `changes` to the terms adds to a contrast of `labels`, and its variance."""
        contrasts = np.kron(helmert(len(labels)) @ labels, changes)
        return contrasts @ self.mean.ravel(), (contrasts @ self.covariance * contrasts).sum(1).clip(0)


class Posterior:
    """`mean` has a row for each contrast of the labels that have arrived, and `spread` is its covariance.

    The prior's variance is estimated for each kind of term, and for each term. So under heavy noise curves
    fall back to lines, and then to the prevalence.
    """

    def __init__(self, steps: Steps, rows: Replayed) -> None:
        self.rows, basis = rows, helmert(len(rows.counts))
        common = rows.whitening(rows.shares, COMMON_RIDGE)
        self._common = np.kron(np.eye(len(basis)), common)
        self._steps, equations = steps, _equations(steps, steps.listed(), rows)
        terms = [1 + term for block in blocks_of(rows.study).values() for term in block.terms]
        kinds = np.tile([0, *terms], len(basis))
        usual = SIGNAL / max(rows.shares @ ((rows.terms - rows.centre) ** 2).sum(1), 0.01)
        scales, self._prior = np.full(kinds.max() + 1, usual), np.where(kinds, usual, 1e4)
        self.mean = np.outer(basis @ np.log(rows.prevalence), np.arange(len(common)) == 0)
        self.spread, pace, last = np.zeros((self.mean.size,) * 2), 1.0, 0 * self.mean
        for _ in range(ITERATIONS):
            precision, target = self._quadratic(equations, self.mean)
            for _ in range(4):  # MacKay's updates of the prior.
                self.spread = np.linalg.inv(precision + np.diag(1 / self._prior))
                best, known = self.spread @ target, (1 - self.spread.diagonal() / self._prior).clip(0)
                squares = np.bincount(kinds, best**2 * scales[kinds] / self._prior)
                scales = (squares + KIND_COUNT * usual) / (np.bincount(kinds, known) + KIND_COUNT)
                variances = (TERM_COUNT * scales[kinds] + best**2) / (TERM_COUNT + known)
                self._prior = np.where(kinds, variances, 1e4)
            change, size = self._damped(self.mean, best)
            pace *= 0.5 if np.vdot(change @ rows.terms.T * rows.shares, last @ rows.terms.T) < 0 else 1
            self.mean, last = self.mean + pace * change, change
            if pace * size < SETTLED:
                break

    def draws(self, mean: Array) -> Array:
        """About `mean`, in pairs that mirror each other."""
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (Regression.DRAWS // 2, mean.size))
        errors = signs @ _power(self.spread, 0.5)
        draws: Array = mean + np.r_[errors, -errors].reshape(-1, *mean.shape)
        return draws

    def regression(self, counts: Array) -> Regression:
        """A model adds the logarithms of its labels' `counts` to the logits, so the biases lack them."""
        centre, draws = self.rows.centre, self.draws(self.mean).mT @ helmert(len(counts))
        regression = Regression((len(centre) - 1, len(counts)), ())
        weights = np.concatenate([draws[:, 1:], (centre @ draws - np.log(counts))[:, None]], 1)
        regression.centre, regression.weights = (torch.tensor(it).float() for it in (centre[1:], weights))
        return regression

    def _damped(self, start: Array, end: Array) -> tuple[Array, float]:
        """A change that moves the logits of undecided rows by at most 1, and how far the whole would."""
        change, terms = end.reshape(start.shape) - start, self.rows.terms
        weights = self.rows.shares * _traces(curvature_of(chances_of(terms @ start.T)))
        size = float(np.sqrt(weights @ ((terms @ change.T) ** 2).mean(1) / weights.sum()))
        return change / max(size, 1), size

    def _quadratic(self, equations: list[_Equation], mean: Array) -> tuple[Array, Array]:
        """The precision of the equations near `mean`, and its product with their solution.

        Errors that steps share are each charged 1 / p times, for parts p that add up to 1. That bounds their
        sum however they are correlated, and the parts are those that make the bound least.
        """
        rows, basis = self.rows, helmert(len(mean) + 1)
        weights, replays = self.draws(mean), {rows, *(each.rows for each in equations)}
        drawn = {it: _Draws(chances_of(np.tensordot(it.terms, weights, (1, 2)))) for it in replays}
        draws, found = drawn[rows], [each.near(drawn[each.rows], self.spread) for each in equations]
        sizes = np.array([((each.slope @ self._common) ** 2).sum() + 1e-100 for each in found])
        sampling, noise, replay = np.array([[*map(np.trace, it[2:])] for it in found]).T / sizes + 1e-100
        batches, own, every = np.array([each.step.batch for each in equations]), *np.ones((2, len(found)))
        for _ in range(40):
            says = 1 / (sampling / own + noise + replay / every)
            own, every = says * np.sqrt(sampling), says * np.sqrt(replay)
            own, every = (
                (own / np.bincount(batches, own)[batches]).clip(1e-6),
                (every / every.sum()).clip(1e-6),
            )
        # The counts give the prevalence, which has a flat prior: one made-up record of each label.
        slope = np.einsum("n,nab,nj->abj", rows.shares, draws.curvature, rows.terms, optimize=True)
        shares, slope = rows.shares @ draws.chances, slope.reshape(len(mean), -1)
        doubt = basis * (rows.noise + (MISFIT * rows.prevalence) ** 2) @ basis.T
        parts = [(basis @ (rows.prevalence - shares), slope, doubt)]
        flat, level = curvature_of(shares), np.linalg.solve(slope[:, :: mean.shape[1]], slope)
        parts += [(-basis @ shares, flat @ level, flat / len(shares))] + [
            (each.residual, each.slope, each.sampling / a + each.noise + each.replay / b)
            for each, a, b in zip(found, own, every, strict=True)
        ]
        precision, gradient = 0 * self.spread, 0 * mean.ravel()
        for residual, slope, covariance in parts:
            weighted = np.linalg.solve(_invertible(covariance), slope).T
            precision, gradient = precision + weighted @ slope, gradient + weighted @ residual
        return _invertible(precision), gradient + _invertible(precision) @ mean.ravel()

    @cached_property
    def effects(self) -> Effects | None:
        """To be quoted: shrinking a confounder would make a harmless drug look harmful.

        None without a sound step. Equations are linearised under a prior that is loose, but not yet flat.
        """
        if not (sound := [each for each in self._steps.listed() if each.sound]):
            return None
        mean, equations = self.mean, _equations(self._steps, sound, self.rows.trimmed)
        for _ in range(ITERATIONS // 2):
            precision, target = self._quadratic(equations, mean)
            change, size = self._damped(
                mean, np.linalg.solve(precision + np.diag(0.25 / self._prior), target)
            )
            if size < 5 * SETTLED:
                break
            mean = mean + 0.7 * change
        covariance = np.linalg.inv(precision + np.diag(1 / np.maximum(10 * self._prior, FLAT)))
        return Effects((covariance @ target).reshape(mean.shape), covariance)

    def probe(self, noise: float) -> Probe:
        """For releases that hold the variance `noise` for as many records as there have been.

        Terms are whitened down to the variance that noise would drown. Records are bounded at the length
        that gives the least variance, of sampling and noise together.
        """
        rows, records, size = self.rows.trimmed, self.rows.counts.sum(), self.mean.size
        says = rows.shares * _traces(curvature_of(chances_of(rows.terms @ self.mean.T))) / len(self.mean)
        mass = records * says.sum()
        whitening = rows.whitening(says, min(2 * (1 + size * noise / mass) / mass, 1) + 1e-5)
        seen = Probe(whitening, self.mean, 1).see(rows.terms)
        ratio = np.average(seen.information / seen.score, weights=says)
        balance = np.sqrt(INFORMATION_SHARE / (1 - INFORMATION_SHARE) / ratio)
        squares = seen.score + balance**2 * seen.information
        clips = np.sqrt(np.average(squares, weights=says)) * np.geomspace(0.5, 30, 30)
        kept, says = np.minimum(clips[:, None] / np.sqrt(squares), 1), says * (seen.terms**2).sum(1)
        variances = (records * kept**2 @ says + len(whitening) * noise * clips**2) / (kept @ says) ** 2
        clip = clips[variances.argmin()]
        return Probe(whitening / clip, self.mean, float(balance * clip))
