"""The `gaussian` generator in a secure sum, where all sites use one centre and clip, fixed beforehand."""

import math

import numpy as np
import torch
from torch import Tensor

from dpvger.encoders.choice import encoder_of
from dpvger.generators.gaussian.recipe import COUNT_SHARE, PILOT_SHARE, Shares, clip_norm, recipe_of
from dpvger.generators.gaussian.statistics import SMALLEST_CLIP, distance_sum, residual_sums
from dpvger.privacy.budget import Budget, Mechanism
from dpvger.privacy.calibration import share_of
from dpvger.release import MAX_COUNT, Generator
from dpvger.studies.study import Study
from dpvger.summing.layout import Hint, LabelLayout, Statistic

RADIUS_SHARE = 0.02
DRIFT = 0.4  # A mean this many clips from the centre, beyond what noise explains, calls for a new one.
POOLING = 4  # Later sums are pooled with a share's own, so a second moment pays from a smaller count.


def lay_out(study: Study, budget: Budget, hint: Hint | None) -> LabelLayout:
    """Without a hint within the study's bounds, it works about the origin and expects many records."""
    bound, size = clip_norm(study), encoder_of(study).dimension
    if hint is None or len(hint.centre) not in (0, size) or math.hypot(*hint.centre) > bound:
        hint = Hint(centre=(), clip=bound, count=MAX_COUNT)
    clip = min(max(hint.clip, SMALLEST_CLIP * bound), bound)
    moment = recipe_of(study).shares(POOLING * hint.count, size, budget).moment
    shares = Shares(radius=RADIUS_SHARE, moment=moment)
    wanted = (
        ("pilot count", PILOT_SHARE, 1, 1),
        ("count", COUNT_SHARE, 1, 1),
        ("radius", shares.radius, bound, 1),
        ("sum", shares.sum, clip, size),
        ("moment", shares.moment, clip**2, size * (size + 1) // 2),
    )
    statistics = (
        Statistic(mechanism=portable(share_of(budget, share, name, sensitivity)), size=entries)
        for name, share, sensitivity, entries in wanted
        if share
    )
    return LabelLayout(centre=hint.centre, statistics=tuple(statistics))


def portable(mechanism: Mechanism) -> Mechanism:
    """Rounds the noise up to 20 bits, so that sites whose libraries differ in the last bit still agree."""
    fraction, exponent = math.frexp(mechanism.noise_multiplier)
    multiplier = math.ldexp(math.ceil(fraction * 2**20), exponent - 20)
    return mechanism.model_copy(update={"noise_multiplier": multiplier})


def exact_statistics(vectors: Tensor, layout: LabelLayout) -> dict[str, Tensor]:
    """One vector moves each by at most the sensitivity of the mechanism of its name."""
    limits = {each.mechanism.name: each.mechanism.sensitivity for each in layout.statistics}
    centre = vectors.new_tensor(layout.centre or [0] * vectors.shape[1], dtype=torch.float64)
    count = torch.tensor([len(vectors)], dtype=torch.float64)
    return {
        "pilot count": count,
        "count": count,
        "radius": distance_sum(vectors, centre, limits["radius"]),
        **residual_sums(vectors, centre, limits["sum"], "moment" in limits),
    }


def generator_of(totals: dict[str, Tensor], layout: LabelLayout) -> Generator:
    """From an opened total. It has the form of a plain release's, so one pool takes both."""
    arrays = {name: each.float().numpy() for name, each in totals.items() if name in ("sum", "moment")}
    if layout.centre:
        arrays["centre"] = np.array(layout.centre, np.float32)
    form: dict[str, str | int | float] = {
        "pilot": round(totals["pilot count"].item()),
        "radius": totals["radius"].item(),
    }
    return Generator(round(totals["count"].item()), arrays, form)


class Hinter:
    """Turns opened sums into hints for later ones. That is post-processing.

    Sites that hold different hints go on different rosters, so a label's hint changes only when a sum is
    twice as precise as the one that it came from, or has drifted away from it.
    """

    def __init__(self, study: Study) -> None:
        self._bound = clip_norm(study)
        self._precision: dict[str, float] = {}
        self._noise: dict[str, float] = {}
        self.hints: dict[str, Hint] = {}

    def add(self, label: str, generator: Generator) -> None:
        sigmas = {each.name: each.sigma for each in generator.mechanisms}
        count = (generator.count + int(generator.form["pilot"])) / 2
        precision, known = count / sigmas["count"], self._precision.get(label, 0)
        if precision < max(3, known / 2) or "radius" not in sigmas.keys() & generator.form.keys():
            return
        shift = generator.arrays["sum"].astype(float) / count
        noise = len(shift) * (sigmas["sum"] / count) ** 2
        signal = max(float(shift @ shift) - noise, 0)
        if known and precision < 2 * known:
            explained = noise + self._noise[label]
            if signal < 2 * explained + (DRIFT * self.hints[label].clip) ** 2:
                return
        kept = signal / (signal + noise)
        centre = generator.arrays.get("centre", 0) + kept * shift
        centre *= min(1, 0.999 * self._bound / max(float(np.linalg.norm(centre)), 1e-30))
        # The radius errs high, as too tight a clip costs more than too loose a one.
        radius = min((float(generator.form["radius"]) + sigmas["radius"]) / count, self._bound)
        clip = math.sqrt(max(max(radius, 0) ** 2 - kept * signal, (SMALLEST_CLIP * self._bound) ** 2))
        self._precision[label], self._noise[label] = precision, noise
        self.hints[label] = Hint(centre=centre.astype(np.float32).tolist(), clip=clip, count=round(count))
