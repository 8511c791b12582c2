"""From the masked shares of a whole roster to one release. All of it is post-processing."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch

from dpvger.base.files import Array
from dpvger.errors import InputError
from dpvger.generators.gaussian.hints import generator_of
from dpvger.privacy.accounting import SCORES
from dpvger.privacy.budget import Mechanism, step_of
from dpvger.release import Contribution, Release, SumReceipt, pack_release, parse_release
from dpvger.secagg.messages import MaskedHeader, MaskedShare
from dpvger.studies.study import Study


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
    totals: defaultdict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    mechanisms: defaultdict[str, list[Mechanism]] = defaultdict(list)
    for label, mechanism, place in terms.layout.places():
        totals[label][mechanism.name] = torch.from_numpy(total[place] * step_of(mechanism))
        multiplier = mechanism.noise_multiplier * spread
        mechanisms[label].append(mechanism.model_copy(update={"noise_multiplier": multiplier}))
    scorers = sorted(each.site for each in headers if each.binning and each.binning == roster.binning)
    scores, scored = {}, None
    try:
        generators = {
            it: replace(generator_of(totals[it], terms.layout.labels[it]), mechanisms=tuple(mechanisms[it]))
            for it in declared
        }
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
        site=roster.name,
        round=max(each.last for each in headers),
        generator="gaussian",
        private=terms.private,
        outside_code=tuple(filter(None, [study.encoder.outside_code])),
        sum=receipt,
        scores=scored,
    )
    return parse_release(data, roster.name)
