"""The default generator's pool for a table: a tally, to which releases of moments add their likely one."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from scipy.linalg import block_diag
from scipy.special import softmax
from torch import Tensor

from dpvger.base.devices import CPU
from dpvger.base.files import Array, check_arrays
from dpvger.encoders.choice import blocks_of, encoder_of
from dpvger.encoders.columns import MISSING
from dpvger.encoders.grid import between, grids_of
from dpvger.estimate.gaussian import LARGEST_VALUE, Estimate, GaussianPool
from dpvger.estimate.moments import Gaussian, average
from dpvger.estimate.summaries import DEVIATIONS, count_of
from dpvger.measure.kinds import Sampler
from dpvger.measure.table import Pairs, has_cohort, label_queries, step_share
from dpvger.models import steps
from dpvger.models.families import family_of
from dpvger.models.marginals import Tally, usual_shares
from dpvger.models.population import Population
from dpvger.models.posterior import Posterior, replayed
from dpvger.release import Generator, Release
from dpvger.studies.study import Study

MOMENT_ROWS = CHUNK_ROWS = 4096
LEAST_VARIANCE = 1e-4
STEPS = 30
PLACING = 6.0  # Deviations of its noise that the count needs, lest a probe be placed by noise.


def is_tallied(release: Release) -> bool:
    tallies = any("histogram" in each.arrays for each in release.generators.values())
    return release.header.generator == "gaussian" and tallies


def check(release: Release, study: Study) -> None:
    """Raises ValueError with the cause if a tallied release is unsafe to add to a pool."""
    if not has_cohort(study):
        raise ValueError("it holds histograms, which this study's releases do not")
    stepped = release.joint and steps.NAMES.keys() & release.joint.arrays.keys()
    if study.data.outcome and release.generators and not (stepped and is_tallied(release)):
        raise ValueError("it lacks the statistics of this study's outcome")
    shapes = {query.name: (query.size,) for query, _ in label_queries(study)[1:]}
    for generator in release.generators.values():
        check_arrays(generator.arrays, shapes, LARGEST_VALUE)
        _check_noise(generator, "count", *shapes)
    if (joint := release.joint) and "pairs" in joint.arrays:
        check_arrays({"pairs": joint.arrays["pairs"]}, {"pairs": (Pairs(study).size,)}, LARGEST_VALUE)
        _check_noise(joint, "pairs")
    if joint:
        steps.check(joint, study, list(release.generators))


def _check_noise(generator: Generator, *names: str) -> None:
    sigmas = {name: each.sigma for name, each in generator.measurements.items()}
    if not all(1e-9 < sigmas.get(name, 0) < 1e12 for name in names):
        raise ValueError("its receipt does not give a usable noise level for every statistic")


def _within_reach(release: Release) -> Generator | None:
    """Its joint statistics, cut to what its records and noise could give, lest a false one overflow a fit."""
    if not (joint := release.joint) or not is_tallied(release):
        return None
    most = sum(
        max(it.value, 0) + DEVIATIONS * it.noise**0.5 for it in map(count_of, release.generators.values())
    )
    limits = {name: most + DEVIATIONS * each.sigma for name, each in joint.measurements.items()}
    cut = {
        name: own.clip(-limits[name], limits[name]) for name, own in joint.arrays.items() if name in limits
    }
    return replace(joint, arrays=joint.arrays | cut)


class TablePool:
    """Its size does not grow with the number of releases, and their order does not matter.

    `clipped` pools the releases that hold moments of clipped vectors, as earlier versions made them.
    """

    def __init__(self, study: Study, with_pairs: bool = True) -> None:
        self.study, self.clipped, self._with_pairs = study, GaussianPool(study), with_pairs
        self._tally, self.steps = Tally(), steps.Steps(study)

    def add(self, release: Release, weights: Mapping[str, float] | None = None) -> None:
        """Each record counts as its label's weight."""
        for name in ("tally", "population", "posterior"):
            vars(self).pop(name, None)
        if self._with_pairs:
            self.steps.add(release.generators, _within_reach(release), weights)
        if is_tallied(release):
            self._tally += Tally.of(release.generators, release.joint if self._with_pairs else None, weights)
            return
        for label, own in release.generators.items():
            arrays = {name: it for name, it in own.arrays.items() if self._with_pairs or name != "moment"}
            weight = weights[label] if weights else 1.0
            self.clipped.add(label, Generator(own.count, arrays, own.form, own.mechanisms), weight)

    @cached_property
    def tally(self) -> Tally:
        """It is unbiased, but for the labels of `clipped`."""
        return (
            self._tally + _likely_tally(self.study, self.clipped.estimate)
            if self.clipped.sums
            else self._tally
        )

    @cached_property
    def population(self) -> Population:
        return Population(self.study, self.tally)

    @cached_property
    def posterior(self) -> Posterior | None:
        """None with one label, and where the regression is too large to have been measured."""
        if not (family_of(self.study, len(self.population.labels)).outputs and self.steps.listed()):
            return None
        return Posterior(self.steps, replayed(self.study, self.population))

    def probe(self) -> tuple[float, ...]:
        """Where sites are to measure next. It is empty until records of every label clearly have come."""
        known = self.population
        unclear = known.counts.sum() < PLACING * np.sqrt(known.count_noise.sum())
        if unclear or not self.posterior or len(known.labels) < len(self.study.labels):
            return ()
        probe = self.steps.young() or self.posterior.probe(self.steps.noise / step_share(self.study))
        return tuple(probe.vector(self.study).tolist())

    def chances(self, values: Array) -> Array | None:
        """Each row's probability of each label, by the regression, if there is one."""
        if self.study.data.outcome or not self.posterior:
            return None
        encoder, counts = encoder_of(self.study), self.population.counts
        regression, log_prior = self.posterior.regression(counts), torch.tensor(counts).float().log()
        chunks = (
            encoder.encode(values[at : at + CHUNK_ROWS], CPU) for at in range(0, len(values), CHUNK_ROWS)
        )
        return torch.cat([regression.probabilities(each, log_prior) for each in chunks]).numpy()

    def outcomes(self, values: Array, random: np.random.Generator) -> Array:
        """Synthetic `Records.outcomes` for rows of values, drawn from the regression."""
        assert self.posterior is not None
        terms = steps.design_of(self.posterior.rows.family, steps.terms_of(self.study, values))
        return self.posterior.rows.outcomes(terms, self.posterior.mean, random).astype(np.float32)

    def vectors(self, labels: Tensor, random: torch.Generator) -> Tensor:
        """A row's vector for each position in the population's labels."""
        seed = int(torch.randint(1 << 62, (), generator=random, device=random.device))
        values = self.population.draw(labels.cpu().numpy(), np.random.default_rng(seed))
        return encoder_of(self.study).encode(values, random.device)

    def samplers(self, device: torch.device) -> dict[str, Sampler]:
        def draw(label: int, size: int, random: torch.Generator) -> Tensor:
            return self.vectors(torch.full((size,), label), random)

        return {label: partial(draw, index) for index, label in enumerate(self.population.labels)}

    def gaussians(self) -> dict[str, Gaussian]:
        found = {}
        for label, draw in self.samplers(CPU).items():
            vectors = draw(MOMENT_ROWS, torch.Generator().manual_seed(0)).double()
            covariance = vectors.T.cov() + LEAST_VARIANCE * torch.eye(vectors.shape[1])
            found[label] = Gaussian(vectors.mean(0), torch.linalg.cholesky(covariance).T)
        return found


def _likely_tally(study: Study, estimate: Estimate) -> Tally:
    """Each column has the shares nearest a broad prior that give its terms' means to within their noise.

    Its features vary with other columns as their regression on its terms does. Clipping is not undone: it
    narrows every distribution somewhat, so no interval rests on this.
    """
    (means, covariances), grids = estimate.noisy(), grids_of(study.data)
    counts, count_noises = np.array(list(estimate.counts.values())).T
    counts, noises = np.maximum(counts, 1), np.array([each.noise for each in means]).clip(1e-7, 1e4)
    centres = np.array([each.value.numpy() for each in means]).clip(-50, 50)
    shared = average(known) if (known := [each for each in covariances if each]) else None
    histograms, features, slopes = [], [], []
    for grid, block in zip(grids, blocks_of(study).values(), strict=True):
        terms, prior = block.encode(torch.tensor(grid.numbers).float()).double().numpy(), usual_shares(grid)
        prior[-1] *= block.flagged + 1e-300  # Without a flag, a missing value looked like a typical one.
        gaps = terms - centres[:, None, block.span]
        if shared and block.rising and not block.flagged:  # A line's mean says nothing of its spread.
            gaps = np.concatenate([gaps, gaps**2 - shared.value[block.span, block.span].item()], 2)
        shares = _tilted(prior, gaps, noises)
        whole = counts @ shares / counts.sum()
        centred = terms - whole @ terms
        ridge = (LEAST_VARIANCE + (shared.noise**0.5 if shared else 1)) * np.eye(terms.shape[1])
        slopes.append(np.linalg.solve(centred.T * whole @ centred + ridge, centred.T * whole @ grid.features))
        histograms.append(grid.entries_of(shares * counts[:, None]))
        features.append(shares @ grid.features)
    rows = np.c_[counts, count_noises, noises * (counts / MISSING) ** 2, counts * bool(shared), *histograms]
    found = Tally(dict(zip(estimate.strata, rows, strict=True)))
    if shared:
        mean, slope = np.hstack(features), block_diag(*slopes)
        products = (
            mean.T * counts @ mean + counts.sum() * slope.T @ shared.value.numpy().clip(-50, 50) @ slope
        )
        found.pairs = products[between([grid.features.shape[1] for grid in grids])]
        found.pair_noise = counts.sum() ** 2 * shared.noise * np.mean((slope**2).sum(0)) ** 2
    return found


def _tilted(prior: Array, gaps: Array, noises: Array) -> Array:
    """For each label, the shares of most entropy whose `gaps` average 0 but for noise, by Newton's method."""
    tilt, slack = np.zeros((len(gaps), gaps.shape[2], 1)), noises[:, None, None]
    for _ in range(STEPS):
        shares: Array = softmax(np.log(prior + 1e-300) + (gaps @ tilt)[..., 0], 1)
        centred = gaps - (expected := shares[:, None] @ gaps)
        curvature = (centred * shares[..., None]).mT @ centred + slack * np.eye(gaps.shape[2])
        step = np.linalg.solve(curvature, expected.mT + slack * tilt)
        # A step is cut short where it would make a rare cell the common one at a stroke.
        rise = (np.log(shares + 1e-300) / 2 - (centred @ step)[..., 0]).max(1)
        tilt -= step / np.maximum(rise, 1)[:, None, None]
    return shares
