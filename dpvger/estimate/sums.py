"""From the masked shares of a whole roster to one release, and from such releases to hints for later sums."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpvger.base.files import Array
from dpvger.errors import InputError
from dpvger.measure.gaussian import SMALLEST_CLIP, clip_norm, lay_out, recipe_of
from dpvger.privacy.accounting import SCORES
from dpvger.privacy.budget import Budget, Mechanism, step_of
from dpvger.release import Contribution, Generator, Release, SumReceipt, pack_release, parse_release
from dpvger.secagg.messages import Hint, LabelLayout, MaskedHeader, MaskedShare
from dpvger.studies.study import Study

DRIFT = 0.4  # A mean this many clips from the centre, beyond what noise explains, calls for a new one.
CRAMPED = 1.2  # So do records that clearly lie this many clips from it.
LEAST_PRECISION = 3  # A centre needs a count of so many times its own noise.
LEAST_ERRORS = 4  # And a clip is at least so many times the noise in the radius, which could have made it up.


def added(shares: Iterable[MaskedShare]) -> tuple[Array, dict[str, tuple[MaskedHeader, str]]]:
    """The total modulo 2^64, one share in memory at a time, and each member's header and SHA-256."""
    total, members = np.zeros(1, np.int64), {}
    for share in shares:
        total = total + share.words
        members[share.header.site] = (share.header, share.sha256)
    return total, members


def open_sum(study: Study, shares: Iterable[MaskedShare]) -> Release:
    """Takes one share of each member. Raises InputError if the masks do not cancel."""
    total, members = added(shares)
    headers = [header for header, _ in members.values()]
    roster, terms = headers[0].roster, headers[0].terms
    declared = [label for label in study.labels if any(label in each.declared for each in headers)]
    spread = math.sqrt(math.fsum(each.part for each in headers))
    totals: defaultdict[str | None, dict[str, torch.Tensor]] = defaultdict(dict)
    mechanisms: defaultdict[str | None, list[Mechanism]] = defaultdict(list)
    for label, mechanism, place in terms.layout.places():
        totals[label][mechanism.name] = torch.from_numpy(total[place] * step_of(mechanism))
        multiplier = mechanism.noise_multiplier * spread
        mechanisms[label].append(mechanism.model_copy(update={"noise_multiplier": multiplier}))
    scorers = sorted(each.site for each in headers if each.binning and each.binning == roster.binning)
    scores, scored, joint = {}, None, None
    try:
        generators = {
            it: generator_of(totals[it], terms.layout.labels[it], (*mechanisms[None], *mechanisms[it]))
            for it in declared
        }
        if terms.layout.joint and declared:
            joint = generator_of(totals[None], terms.layout.joint, tuple(mechanisms[None]))
        if (evaluation := terms.layout.evaluation) and scorers and declared:
            shape = evaluation.shape(study.data, len(terms.layout.labels))
            scores = {label: totals[label][SCORES].numpy().reshape(shape) for label in declared}
            noise = mechanisms[declared[0]][-1]
            scored = {
                "evaluation": evaluation,
                "binning": roster.binning,
                "mechanism": noise,
                "sites": scorers,
            }
    except (KeyError, RuntimeError, ValueError, OverflowError):
        raise InputError(f"{roster.name}: does not hold the statistics of a gaussian generator.") from None
    receipt = SumReceipt(
        round=roster.round,
        colluders=terms.colluders,
        members={
            site: Contribution(first=each.first, last=each.last, part=each.part, sha256=sha256)
            for site, (each, sha256) in sorted(members.items())
        },
    )
    data = pack_release(
        study,
        terms.layout.budget,
        generators,
        scores,
        roster.name,
        joint,
        site=roster.name,
        round=max(each.last for each in headers),
        generator="gaussian",
        held_out=bool(evaluation and evaluation.holds_out(max(each.first for each in headers))),
        private=terms.private,
        outside_code=tuple(filter(None, [study.encoder.outside_code])),
        sum=receipt,
        scores=scored,
    )
    return parse_release(data, roster.name)


def unhinted_noise(study: Study, budget: Budget) -> float:
    """As `noise_ratio` for one record, in a label's first sum, which spends much on a second moment."""
    [total] = (each for each in lay_out(study, budget, None).statistics if each.mechanism.name == "sum")
    return math.sqrt(total.size) * total.mechanism.noise_multiplier


def generator_of(
    totals: dict[str, Tensor], layout: LabelLayout, mechanisms: tuple[Mechanism, ...] = ()
) -> Generator:
    """From an opened total. It has the form of a plain release's, so one pool takes both."""
    single = ("count", "pilot count", "radius", SCORES)
    arrays = {name: each.float().numpy() for name, each in totals.items() if name not in single}
    if layout.centre:
        arrays["centre"] = np.array(layout.centre, np.float32)
    form: dict[str, str | int | float] = {}
    if "sum" in totals:
        form = {"pilot": round(totals["pilot count"].item()), "radius": totals["radius"].item()}
    return Generator(round(totals["count"].item()) if "count" in totals else 0, arrays, form, mechanisms)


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
        if "radius" not in (measured := generator.measurements):
            return
        count = (generator.count + int(generator.form["pilot"])) / 2
        precision, known = count / measured["count"].sigma, self._known.get(label)
        if precision < LEAST_PRECISION:
            if self._moment_is_optional and not known:  # Too few for a centre, and so for a moment too.
                self._known[label] = _Known(Hint(centre=(), clip=self._bound, count=max(round(count), 0)))
            return
        shift, centre = measured["sum"].value.astype(float) / count, generator.arrays.get("centre", 0)
        noise = len(shift) * (measured["sum"].sigma / count) ** 2
        signal = max(float(shift @ shift) - noise, 0)
        radius, error = float(measured["radius"].value) / count, measured["radius"].sigma / count
        if known and precision < 2 * known.precision:
            drifted = signal > 2 * (noise + known.noise) + (DRIFT * known.hint.clip) ** 2
            cramped = radius - 2 * error > CRAMPED * known.hint.clip
            # A sum of latecomers may be about an older centre, and then says nothing of this one.
            speaks = precision >= known.precision / 2 and np.array_equal(centre, known.hint.centre)
            if not (speaks and (drifted or cramped)):
                return
        kept = signal / (signal + noise)
        centre = centre + kept * shift
        centre *= min(1, 0.999 * self._bound / max(float(np.linalg.norm(centre)), 1e-30))
        # The radius errs high, as too tight a clip costs more than too loose a one.
        clip = math.sqrt(max(min(max(radius + error, 0), self._bound) ** 2 - kept * signal, 0))
        clip = min(max(clip, LEAST_ERRORS * error, SMALLEST_CLIP * self._bound), self._bound)
        hint = Hint(centre=centre.astype(np.float32).tolist(), clip=clip, count=round(count))
        self._known[label] = _Known(hint, precision, noise)
