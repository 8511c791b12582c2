"""The `gaussian` generator in a secure sum, where all sites use one centre and clip, fixed beforehand."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpvger.base.files import MAX_BYTES
from dpvger.encoders.choice import encoder_of
from dpvger.generators.gaussian.recipe import COUNT_SHARE, PILOT_SHARE, Shares, clip_norm, recipe_of
from dpvger.generators.gaussian.statistics import SMALLEST_CLIP, distance_sum, residual_sums
from dpvger.privacy.budget import Budget, Mechanism
from dpvger.privacy.calibration import share_of
from dpvger.release import MAX_COUNT, Generator, Release
from dpvger.studies.study import Study
from dpvger.summing.layout import Hint, LabelLayout, Statistic

RADIUS_SHARE = 0.02
MOST_BYTES = MAX_BYTES * 7 // 8  # A share that second moments would make too large to send goes without them.
DRIFT = 0.4  # A mean this many clips from the centre, beyond what noise explains, calls for a new one.
CRAMPED = 1.2  # So do records that clearly lie this many clips from it.
LEAST_PRECISION = 3  # A centre needs a count of so many times its own noise.
LEAST_DOUBTS = 4  # And a clip is at least so many times the noise in the radius, which could have made it up.
POOLING = 4  # Later sums are pooled with a share's own, so a second moment pays from a smaller count.


def lay_out(study: Study, budget: Budget, hint: Hint | None) -> LabelLayout:
    """Without a hint within the study's bounds, it works about the origin and expects many records."""
    bound, size = clip_norm(study), encoder_of(study).dimension
    if hint is None or len(hint.centre) not in (0, size) or math.hypot(*hint.centre) > bound:
        hint = Hint(centre=(), clip=bound, count=MAX_COUNT)
    clip = min(max(hint.clip, SMALLEST_CLIP * bound), bound)
    moment = recipe_of(study).shares(POOLING * hint.count, size, budget).moment
    if len(study.labels) * size * (4 * size + 40) > MOST_BYTES:  # The words, and the centre as text.
        moment = 0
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


def unhinted_noise(study: Study, budget: Budget) -> float:
    """As `noise_ratio` for one record, in a label's first sum, which spends much on a second moment."""
    [total] = (each for each in lay_out(study, budget, None).statistics if each.mechanism.name == "sum")
    return math.sqrt(total.size) * total.mechanism.noise_multiplier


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


class _Known(NamedTuple):
    """A hint, the `precision` of the count behind it, and the squared `noise` in its centre."""

    hint: Hint
    precision: float = 0
    noise: float = 0


class Hinter:
    """Turns opened sums into hints for later ones. That is post-processing.

    Sites that hold different hints go on different rosters, so a label's hint changes only when a sum is
    twice as precise as the one that it came from, or shows that it does not fit the records.
    """

    def __init__(self, study: Study) -> None:
        self._bound, self._moment_is_optional = clip_norm(study), not recipe_of(study).tiers[0].moment
        self._known: dict[str, _Known] = {}
        self._before: dict[str, _Known] = {}
        self._latest: list[Release] = []

    @property
    def hints(self) -> dict[str, Hint]:
        return {label: each.hint for label, each in self._known.items()}

    def add_sum(self, release: Release) -> None:
        """The order of one round's sums does not matter, so a server that restarts finds the same hints."""
        if self._latest and self._latest[0].header.round != release.header.round:
            self._before, self._latest = self._known, []
        self._latest.append(release)
        self._known = dict(self._before)
        for each in sorted(self._latest, key=lambda each: each.header.site):
            for label, generator in each.generators.items():
                self.add(label, generator)

    def add(self, label: str, generator: Generator) -> None:
        sigmas = {each.name: each.sigma for each in generator.mechanisms}
        count = (generator.count + int(generator.form["pilot"])) / 2
        precision, known = count / sigmas["count"], self._known.get(label)
        if "radius" not in sigmas.keys() & generator.form.keys():
            return
        if precision < LEAST_PRECISION:
            if self._moment_is_optional and not known:  # Too few for a centre, and so for a moment too.
                self._known[label] = _Known(Hint(centre=(), clip=self._bound, count=max(round(count), 0)))
            return
        shift, centre = generator.arrays["sum"].astype(float) / count, generator.arrays.get("centre", 0)
        noise = len(shift) * (sigmas["sum"] / count) ** 2
        signal = max(float(shift @ shift) - noise, 0)
        radius, doubt = float(generator.form["radius"]) / count, sigmas["radius"] / count
        if known and precision < 2 * known.precision:
            drifted = signal > 2 * (noise + known.noise) + (DRIFT * known.hint.clip) ** 2
            cramped = radius - 2 * doubt > CRAMPED * known.hint.clip
            # A sum of latecomers may be about an older centre, and then says nothing of this one.
            speaks = precision >= known.precision / 2 and np.array_equal(centre, known.hint.centre)
            if not (speaks and (drifted or cramped)):
                return
        kept = signal / (signal + noise)
        centre = centre + kept * shift
        centre *= min(1, 0.999 * self._bound / max(float(np.linalg.norm(centre)), 1e-30))
        # The radius errs high, as too tight a clip costs more than too loose a one.
        clip = math.sqrt(max(min(max(radius + doubt, 0), self._bound) ** 2 - kept * signal, 0))
        clip = min(max(clip, LEAST_DOUBTS * doubt, SMALLEST_CLIP * self._bound), self._bound)
        hint = Hint(centre=centre.astype(np.float32).tolist(), clip=clip, count=round(count))
        self._known[label] = _Known(hint, precision, noise)
