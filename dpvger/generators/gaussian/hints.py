"""At the server: the generator in an opened sum, and the hints that it gives for later sums."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from dpvger.measure.gaussian import FURTHER, SMALLEST_CLIP, clip_norm, lay_out, recipe_of
from dpvger.privacy.budget import Budget
from dpvger.release import Generator, Release
from dpvger.secagg.messages import Hint, LabelLayout
from dpvger.studies.study import Study

DRIFT = 0.4  # A mean this many clips from the centre, beyond what noise explains, calls for a new one.
CRAMPED = 1.2  # So do records that clearly lie this many clips from it.
LEAST_PRECISION = 3  # A centre needs a count of so many times its own noise.
LEAST_DOUBTS = 4  # And a clip is at least so many times the noise in the radius, which could have made it up.


def unhinted_noise(study: Study, budget: Budget) -> float:
    """As `noise_ratio` for one record, in a label's first sum, which spends much on a second moment."""
    [total] = (each for each in lay_out(study, budget, None).statistics if each.mechanism.name == "sum")
    return math.sqrt(total.size) * total.mechanism.noise_multiplier


def generator_of(totals: dict[str, Tensor], layout: LabelLayout) -> Generator:
    """From an opened total. It has the form of a plain release's, so one pool takes both."""
    kept = {"sum", *(kind.name for kind in FURTHER)}
    arrays = {name: each.float().numpy() for name, each in totals.items() if name in kept}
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
        measured = generator.measurements
        count = (generator.count + int(generator.form["pilot"])) / 2
        precision, known = count / measured["count"].sigma, self._known.get(label)
        if "radius" not in measured:
            return
        if precision < LEAST_PRECISION:
            if self._moment_is_optional and not known:  # Too few for a centre, and so for a moment too.
                self._known[label] = _Known(Hint(centre=(), clip=self._bound, count=max(round(count), 0)))
            return
        shift, centre = measured["sum"].value.astype(float) / count, generator.arrays.get("centre", 0)
        noise = len(shift) * (measured["sum"].sigma / count) ** 2
        signal = max(float(shift @ shift) - noise, 0)
        radius, doubt = float(measured["radius"].value) / count, measured["radius"].sigma / count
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
