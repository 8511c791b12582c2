"""From releases to hints: the centre, clip and expected count of each label in later shares."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from dpvger.measure.gaussian import SMALLEST_CLIP, clip_norm, recipe_of
from dpvger.privacy.budget import Measurement
from dpvger.release import MAX_COUNT, Generator
from dpvger.secagg.messages import Hint
from dpvger.studies.study import Study

DRIFT = 0.4  # A mean this many clips from the centre, beyond what noise explains, calls for a new one.
CRAMPED = 1.2  # So do records that clearly lie this many clips from it.
LEAST_PRECISION = 3  # A centre needs a count of so many times its own noise.
LEAST_ERRORS = 4  # And a clip is at least so many times the noise in the radius, which could have made it up.


class _Known(NamedTuple):
    """A hint, the `precision` of the count behind it, and the squared `noise` in its centre."""

    hint: Hint
    precision: float = 0
    noise: float = 0


class _Seen(NamedTuple):
    """A label's totals over some `releases`, about one `centre`."""

    centre: tuple[float, ...]
    count: Measurement
    sum: Measurement
    radius: Measurement
    releases: int = 1

    @classmethod
    def of(cls, generator: Generator) -> Self:
        """A plain fit does not state its radius, but has clipped to it."""
        measured = generator.measurements
        count = np.array((generator.count + int(generator.form["pilot"])) / 2)
        clip = next(each.sensitivity for each in generator.mechanisms if each.name == "sum")
        radius = measured.get("radius") or Measurement(count * clip, 0)
        centre = tuple(generator.arrays.get("centre", np.zeros(0)).tolist())
        return cls(centre, Measurement(count, measured["count"].sigma), measured["sum"], radius)

    def plus(self, other: Self) -> Self:
        count, total, radius = (
            Measurement(a.value.astype(float) + b.value, math.hypot(a.sigma, b.sigma))
            for a, b in zip(self[1:4], other[1:4], strict=True)
        )
        return self._replace(count=count, sum=total, radius=radius, releases=self.releases + other.releases)


class Hinter:
    """Turns releases into hints for later shares. That is post-processing.

    Sites that hold different hints go on different rosters, so a label's hint changes only when a round is
    twice as precise as the one that it came from, or shows that it does not fit the records.
    """

    def __init__(self, study: Study) -> None:
        self._bound, self._moment_is_optional = clip_norm(study), not recipe_of(study).tiers[0].moment
        self._known: dict[str, _Known] = {}
        self._seen: defaultdict[tuple[int, str], dict[str, _Seen]] = defaultdict(dict)
        self._hints: dict[str, Hint] | None = {}

    @property
    def hints(self) -> dict[str, Hint]:
        """The order of the releases does not matter, so a server that restarts finds the same hints."""
        if self._hints is None:
            self._known = {}
            for (_, label), sites in sorted(self._seen.items()):
                groups: dict[tuple[float, ...], _Seen] = {}
                for _, seen in sorted(sites.items()):
                    groups[seen.centre] = groups[seen.centre].plus(seen) if seen.centre in groups else seen
                for seen in groups.values():
                    self._learn(label, seen)
            self._hints = {label: each.hint for label, each in sorted(self._known.items())}
        return self._hints

    def add(self, round: int, site: str, generators: Mapping[str, Generator]) -> None:
        """`site` may be the name of a sum."""
        for label, generator in generators.items():
            if {"pilot count", "count", "sum"} <= generator.measurements.keys():
                self._seen[round, label][site], self._hints = _Seen.of(generator), None

    def _learn(self, label: str, seen: _Seen) -> None:
        count = float(seen.count.value)
        # Second moments are pooled too, so several releases count as one of this many records.
        expected = min(max(round(count / math.sqrt(seen.releases)), 0), MAX_COUNT)
        precision, known = count / seen.count.sigma, self._known.get(label)
        if precision < LEAST_PRECISION:
            if self._moment_is_optional and not known:  # Too few for a centre, and so for a moment too.
                self._known[label] = _Known(Hint(centre=(), clip=self._bound, count=expected))
            return
        shift, centre = seen.sum.value.astype(float) / count, np.array(seen.centre or 0.0)
        noise = len(shift) * (seen.sum.sigma / count) ** 2
        signal = max(float(shift @ shift) - noise, 0)
        radius, error = float(seen.radius.value) / count, seen.radius.sigma / count
        if known and precision < 2 * known.precision:
            drifted = signal > 2 * (noise + known.noise) + (DRIFT * known.hint.clip) ** 2
            cramped = radius - 2 * error > CRAMPED * known.hint.clip
            # A sum of latecomers may be about an older centre, and then says nothing of this one.
            speaks = precision >= known.precision / 2 and seen.centre == known.hint.centre
            if not (speaks and (drifted or cramped)):
                return
        kept = signal / (signal + noise)
        centre = centre + kept * shift
        centre *= min(1, 0.999 * self._bound / max(float(np.linalg.norm(centre)), 1e-30))
        # The radius errs high, as too tight a clip costs more than too loose a one.
        clip = math.sqrt(max(min(max(radius + error, 0), self._bound) ** 2 - kept * signal, 0))
        clip = min(max(clip, LEAST_ERRORS * error, SMALLEST_CLIP * self._bound), self._bound)
        hint = Hint(centre=centre.astype(np.float32).tolist(), clip=clip, count=expected)
        self._known[label] = _Known(hint, precision, noise)
