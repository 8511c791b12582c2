"""From the total of shares to one release."""

import math
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from dpvger.errors import InputError
from dpvger.measure.gaussian import lay_out
from dpvger.measure.pooled import UNHINTED
from dpvger.privacy.accounting import SCORES
from dpvger.privacy.budget import Budget, Mechanism, step_of
from dpvger.release import Generator, Release, pack_release, parse_release
from dpvger.secagg.messages import LabelLayout
from dpvger.secagg.opening import Total
from dpvger.studies.study import Study


def open_sum(study: Study, total: Total, name: str = "") -> Release:
    """A site's share alone becomes its plain release. Raises InputError if the masks do not cancel.

    A sum takes its roster's name, unless it is given another.
    """
    headers = [header for header, _ in total.members.values()]
    roster, terms = headers[0].roster, headers[0].terms
    declared = [label for label in study.labels if any(label in each.declared for each in headers)]
    spread = total.spread
    totals: defaultdict[str | None, dict[str, torch.Tensor]] = defaultdict(dict)
    mechanisms: defaultdict[str | None, list[Mechanism]] = defaultdict(list)
    for label, mechanism, place in terms.layout.places():
        totals[label][mechanism.name] = torch.from_numpy(total.words[place] * step_of(mechanism))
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
    members = {site: own for site, (_, own) in sorted(total.members.items())}
    if len(members) == 1 and (len(roster.members) > 1 or not terms.colluders):
        [(site, own)] = members.items()
        receipt: dict[str, object] = {"site": site, "share": own}
    else:
        summed = {"round": roster.round, "colluders": terms.colluders, "members": members}
        receipt = {
            "site": name or roster.name,
            "sum": summed | {"lost": sorted(roster.members.keys() - members)},
        }
    data = pack_release(
        study,
        terms.layout.budget,
        generators,
        scores,
        roster.name,
        joint,
        round=max(each.last for each in headers),
        generator="gaussian",
        held_out=bool(evaluation and evaluation.holds_out(max(each.first for each in headers))),
        private=terms.private,
        outside_code=tuple(filter(None, [study.encoder.outside_code])),
        scores=scored,
        **receipt,
    )
    return parse_release(data, roster.name)


def unhinted_noise(study: Study, budget: Budget) -> float:
    """As `noise_ratio` for one record, in a label's first sum, which spends much on a second moment."""
    layout = lay_out(study, budget, None, UNHINTED if study.encoder.pooled else None)
    [total] = (each for each in layout.statistics if each.mechanism.name == "sum")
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
