"""The default generator at the server: running sums of noisy moments, and the estimate that they give."""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property, partial
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from dpvger.base.files import check_arrays
from dpvger.encoders.choice import encoder_of
from dpvger.estimate.moments import (
    Gaussian,
    Noisy,
    Totals,
    average,
    by_precision,
    denoised,
    sharpened,
    weight_of,
)
from dpvger.estimate.summaries import has_come
from dpvger.measure.gaussian import (
    COUNT_SHARE,
    FURTHER,
    SMALLEST_CLIP,
    Ball,
    fit,
    recipe_of,
    shrunk,
    unpacked,
)
from dpvger.measure.kinds import Sampler
from dpvger.measure.pooled import SCALED, SCATTER
from dpvger.privacy.budget import Measurement
from dpvger.release import MAX_COUNT, Generator, Release
from dpvger.studies.study import Study

__all__ = ["Estimate", "GaussianPool", "check", "fit", "pool"]

LARGEST_VALUE = 1e15
TYPICAL_VARIANCE = 0.4  # A stratum's total variance over the squared bound, where no release says better.
LONGEST_CENTRE = 0.9  # Of a probe, so that its clip is at least 0.44.
USUALLY_LEFT, MOST_LEFT = 0.9, 1.2  # Of the residuals' length by a clip at their mean; and of that.


def check(generator: Generator, study: Study) -> None:
    size = encoder_of(study).dimension
    optional = {"centre": (size,)} | {it.name: (it(Ball(torch.zeros(size), 1)).size,) for it in FURTHER}
    shapes = {"sum": (size,)} | {name: shape for name, shape in optional.items() if name in generator.arrays}
    check_arrays(generator.arrays, shapes, LARGEST_VALUE)
    pilot = generator.form.get("pilot")
    if not isinstance(pilot, int) or abs(pilot) > MAX_COUNT:
        raise ValueError("its pilot count is missing, or absurd")
    sigmas = {each.name: each.sigma for each in generator.mechanisms}
    noised = {"pilot count", "count", *shapes} - {"centre"}  # A sum's centre is given, not measured.
    noised |= sigmas.keys() & {"centre", "radius"}
    if not all(1e-9 < sigmas.get(name, 0) < 1e12 for name in noised):
        raise ValueError("its receipt does not give a usable noise level for every statistic")


def check_joint(joint: Generator, study: Study) -> None:
    size = math.comb(encoder_of(study).dimension + 1, 2)
    check_arrays(joint.arrays, {it: (size,) for it in (SCATTER, SCALED) if it in joint.arrays}, LARGEST_VALUE)
    sigmas = {each.name: each.sigma for each in joint.mechanisms}
    if not all(1e-9 < sigmas.get(name, 0) < 1e12 for name in joint.arrays):
        raise ValueError("its receipt does not give a usable noise level for every statistic")


class GaussianPool:
    """Its size does not grow with the number of releases, and their order does not matter."""

    def __init__(self, study: Study) -> None:
        self.study, self.encoder, self.recipe = study, encoder_of(study), recipe_of(study)
        self.variance = TYPICAL_VARIANCE * self.encoder.bound**2 / self.encoder.dimension
        # In units of a count's noise. A plain release of fewer records has no moment, as it does more harm.
        least = min((size for size, shares in self.recipe.tiers.items() if shares.moment), default=0)
        self._least_for_moment = least * math.sqrt(COUNT_SHARE * self.encoder.dimension)
        self.sums, self.moments = defaultdict[str, Totals](Totals), defaultdict[str, Totals](Totals)
        self.scatter = Totals()
        self._estimate: Estimate | None = None

    def add(self, label: str, generator: Generator, weight: float = 1.0) -> None:
        """Each of its records counts as `weight` of one."""
        self._estimate, measured = None, generator.measurements
        count, pilot, sigma = measured["count"], measured["pilot count"], measured["sum"].sigma
        arrays = {name: torch.tensor(array, dtype=torch.float64) for name, array in generator.arrays.items()}
        residuals, centre = arrays["sum"], arrays.get("centre", torch.zeros_like(arrays["sum"]))
        if self.study.data.image and "moment" in arrays and "centre" not in arrays:  # A sum without hints.
            residuals = sharpened(residuals, unpacked(arrays["moment"]), generator.count, sigma)
            if generator.count < self._least_for_moment * count.sigma:
                del arrays["moment"]
        left = _left_by_clip(generator) if self.study.data.image else 1.0
        residuals, sigma = residuals / left, sigma / left
        total = residuals + generator.count * centre
        # Counts that the pilot cannot tell from zero get much the same small weight.
        size = math.hypot(max(int(pilot.value), 0), 2 * pilot.sigma)
        self.sums[label].add(weight * weight_of(size, sigma, self.variance), weight, count, total, sigma)
        if "moment" in arrays:
            totals, sigma = self.moments[label], measured["moment"].sigma / math.sqrt(2) / left**2
            precision = weight * weight_of(size, sigma, self.variance**2)
            totals.add(precision, weight, count, total, sigma)
            moment = unpacked(arrays["moment"] / left**2).addr_(centre, total).addr_(residuals, centre)
            totals.moment = totals.moment + precision * moment

    def add_joint(self, release: Release, weights: Mapping[str, float] | None) -> None:
        """The scatter of its records about their own labels' means, if it has one."""
        if not (release.joint and release.joint.arrays and release.generators):
            return
        self._estimate, measured = None, release.joint.measurements[name := min(release.joint.arrays)]
        scatter, sigma = unpacked(torch.tensor(measured.value).double()), measured.sigma / math.sqrt(2)
        own = [(it.measurements["count"], it.measurements["sum"]) for it in release.generators.values()]
        count = Measurement(np.sum([it.value for it, _ in own]), math.hypot(*(it.sigma for it, _ in own)))
        if name == SCALED:  # It is about the hinted centres, in units of each label's clip.
            clips = [_clip_of(each) for each in release.generators.values()]
            sizes = [max(float(it.value), it.sigma) for it, _ in own]
            for (_, total), clip, size in zip(own, clips, sizes, strict=True):
                scatter.addr_(
                    shrunk(total, size).double(), torch.tensor(total.value).double(), alpha=-1 / clip**2
                )
            scale = sum(sizes) / sum(size / clip**2 for size, clip in zip(sizes, clips, strict=True))
            scatter, sigma = (scatter + scatter.T) * (scale / 2), sigma * scale
        weight = fmean(weights.values()) if weights else 1.0
        pilot = sum(int(each.form["pilot"]) for each in release.generators.values())
        precision = weight * weight_of(math.hypot(max(pilot, 0), 2 * count.sigma), sigma, self.variance**2)
        self.scatter.add(precision, weight, count, scatter.new_zeros(len(scatter)), sigma)
        self.scatter.moment = self.scatter.moment + precision * scatter

    @property
    def estimate(self) -> "Estimate":
        self._estimate = self._estimate or Estimate(self)
        return self._estimate

    def samplers(self, device: torch.device) -> dict[str, Sampler]:
        spread = self.recipe.spread
        return {
            stratum: partial(_draw, each.mean.float().to(device), (each.root * spread).float().to(device))
            for stratum, each in self.estimate.gaussians.items()
        }


pool = GaussianPool


def _clip_of(generator: Generator) -> float:
    clip = next(each.sensitivity for each in generator.mechanisms if each.name == "sum")
    return min(max(clip, SMALLEST_CLIP), 1)


def _left_by_clip(generator: Generator) -> float:
    """How long a plain release's clip left its residuals, over the usual. Noise can make it far too tight.

    Their sum cancels the noise in the centre, whose length is known, by just that factor. That estimate is
    trusted as far as the noise in the radius could have caused it.
    """
    by_name = {each.name: each for each in generator.mechanisms}
    centre, total = generator.arrays.get("centre", np.zeros(1)).astype(float), generator.arrays["sum"]
    count, size = max((generator.count + int(generator.form["pilot"])) / 2, 1), len(centre) - 1
    if not ({"centre", "radius"} <= by_name.keys() and size and (square := float(centre @ centre))):
        return 1.0
    noise = size * by_name["centre"].sigma ** 2
    expected = 2 * noise / (1 + math.sqrt(1 + 4 * noise / square / count**2))  # The centre was shrunk.
    across = np.square(total - total @ centre / square * centre).sum() - size * by_name["sum"].sigma ** 2
    trust = 1 / (1 + (by_name["sum"].sensitivity * count / by_name["radius"].sigma) ** 2 / (2 * size))
    found = math.sqrt(max(across, 0) / expected) / USUALLY_LEFT
    return min(max(1 + trust * (found - 1), SMALLEST_CLIP), MOST_LEFT)


def _draw(mean: Tensor, root: Tensor, size: int, random: torch.Generator) -> Tensor:
    return torch.addmm(mean, torch.randn(size, len(root), generator=random, device=mean.device), root)


class Estimate:
    """What a pool says of each stratum's records, until its next release. A part is worked out on first use.

    `strata` are those that have a generator, in the study's order.
    `counts` has each one's noisy count, and the variance of its noise.
    """

    def __init__(self, pool: GaussianPool) -> None:
        self._pool, self.encoder = pool, pool.encoder
        self.strata = [each for each in pool.study.labels if each in pool.sums]
        self.counts = {it: (pool.sums[it].records, pool.sums[it].records_variance) for it in self.strata}

    def noisy(self) -> tuple[list[Noisy], list[Noisy | None]]:
        """The means and, where they have one, the covariances, before any denoising."""
        sums, moments = self._pool.sums, map(self._pool.moments.get, self.strata)
        return [sums[it].mean() for it in self.strata], [it.covariance() if it else None for it in moments]

    @cached_property
    def shared(self) -> Noisy | None:
        """The covariance within labels, from their own and from joint scatters, each by its precision."""
        own, joint = [it.covariance() for _, it in sorted(self._pool.moments.items())], self._pool.scatter
        found = [average(own)] if own else []
        found += [joint.covariance()] if joint.variance else []
        return by_precision(found) if len(found) > 1 else next(iter(found), None)

    def probe(self) -> tuple[float, ...]:
        """A centre for small plain batches of scans, and then a clip for each of the study's labels.

        Unit vectors lie as far from their mean as its length leaves room for. That length errs low. A label
        that lies further out than most has a wider clip, and one that has yet to come could lie anywhere.
        """
        mean = by_precision(means := self.noisy()[0])
        square, stretch = float(mean.value @ mean.value), 1 / sum(1 / each.stretch for each in means)
        length = max(square - len(mean.value) * mean.noise, 0) / math.sqrt(square or 1)
        length = min(length * max(1 - math.sqrt(stretch), 0), LONGEST_CENTRE)
        centre = torch.nn.functional.normalize(mean.value, dim=0) * length
        apart = [max(float((it.value - centre).square().sum()) - len(centre) * it.noise, 0) for it in means]
        usual = np.average(apart, weights=[1 / each.noise for each in means])
        clips = {
            label: min(math.sqrt(1 - length**2 + max(own - usual, 0)), 1)
            for label, own in zip(self.strata, apart, strict=True)
            if has_come(*self.counts[label])
        }
        return *centre.float().tolist(), *(clips.get(label, 1.0) for label in self._pool.study.labels)

    @cached_property
    def gaussians(self) -> dict[str, Gaussian]:
        pool = self._pool
        means = {stratum: each.mean() for stratum, each in sorted(pool.sums.items())}
        covariances = {stratum: each.covariance() for stratum, each in sorted(pool.moments.items())}
        found = denoised(means, covariances, self.shared, pool.variance, pool.recipe)
        return {stratum: found[stratum] for stratum in self.strata}
