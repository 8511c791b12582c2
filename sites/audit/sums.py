"""The secure sum as the server and the colluders see it: masks, noise and whole histories."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, product
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_flow
from scipy.stats import poisson

from dpvger.base import files
from dpvger.base.files import Array
from dpvger.estimate.sums import open_sum
from dpvger.privacy.budget import step_of
from dpvger.secagg import masks
from dpvger.secagg.masks import KeyPair, public_of
from dpvger.secagg.messages import Layout
from dpvger.secagg.opening import Total
from dpvger.secagg.share import new_key
from dpvger.studies.calendar import Aggregation, Timetable
from dpvger.studies.evaluation import Evaluation
from dpvger.studies.records import NO_LABEL, Records
from sites.audit.accountant import LEVEL, Finding, allowed_mu, during, judged, part_spent, require
from sites.audit.cases import LABELS, STUDY_LABELS, Case
from sites.audit.consortium import Consortium, scratch
from sites.audit.curators import ROUNDING, Step
from sites.audit.hostile import made_up_model
from sites.audit.noise import Measured, is_binomial, repeats
from sites.audit.receipts import mechanisms_of
from sites.core.site import Policy, Setup

SUBJECT = "secure sum"
ROSTERS = ((3, 1), (6, 4), (24, 1), (30, 19), (30, 20), (40, 25))
"""Members, and how many of them collude."""

NEAR = 1 << 24  # Two words under one mask are as close as their noise, which is under 2^21 steps.


def mask_keys() -> str:
    for members, colluders in ROSTERS:
        with during(f"{members} members, {colluders} colluders"):
            _check_mask(members, colluders)
    return f"in {len(ROSTERS)} rosters, masks need all four secrets, and no colluders can part the others"


def _check_mask(size: int, colluders: int) -> None:
    """Changes one thing at a time that the first member's mask must follow."""
    own, graph = KeyPair(new_key(), new_key()), [masks.neighbours(at, size, colluders) for at in range(size)]
    others, exchange = (
        {at: KeyPair(*(public_of(new_key()) for _ in "12")) for at in graph[0]},
        masks.shared_secrets,
    )
    usual = masks.pair_keys(own, 0, others, context := new_key())
    require(len({key for keys in usual.values() for key in keys}) == 2 * len(others), "two masks share a key")
    require(masks.pair_keys(own, 0, others, new_key()) != usual, "a mask ignores the roster")
    for ours, theirs in product(("site", "share"), repeat=2):

        def changed(
            private: str,
            *public: str,
            pair: tuple[str, str] = (getattr(own, ours), getattr(others[1], theirs)),
        ) -> list[bytes]:
            return [os.urandom(32) if (private, it) == pair else exchange(private, it)[0] for it in public]

        with mock.patch.object(masks, "shared_secrets", changed):
            kept = set(masks.pair_keys(own, 0, others, context)[1]) & set(usual[1])
        require(not kept, f"a mask ignores the secret of the {ours}'s key with the other {theirs}'s")
    cut = min((_paths(graph, end) for end in range(1, size) if end not in graph[0]), default=size)
    require(cut > colluders, f"{cut} colluders can part the others into two sums")


def _paths(graph: Sequence[Sequence[int]], end: int) -> int:
    """How many paths from the first member to `end` share no member. It takes as many to part the two."""
    size = len(graph)
    capacities = np.eye(2 * size, k=size, dtype=np.int32)  # From each member's way in to its way out.
    for index, others in enumerate(graph):
        capacities[size + index, others] = 1
    return int(maximum_flow(csr_array(capacities), size, end).flow_value)


def _uniform(shares: Sequence[Array]) -> str:
    """Of rosters with three members or more: then no share, and no two together, may show anything."""
    views = {"a masked share": list(shares), "two shares together": list[Array]()}
    for first, second in combinations(shares, 2):
        first, second = first[: len(second)], second[: len(first)]
        views["two shares together"] += [first - second, first + second]
    level = LEVEL / 2 / 64 / sum(map(len, views.values()))
    for what, listed in views.items():
        for words in listed:
            # A small number's high bits are all alike, whatever its sign.
            changes = words.view(np.uint64) ^ (words.view(np.uint64) >> np.uint64(1))
            ones = np.unpackbits(changes.view(np.uint8)).reshape(-1, 64).sum(0)
            fair = all(is_binomial(int(found), len(words), 0.5, level) for found in (ones.min(), ones.max()))
            require(fair, f"the bits of {what} are not uniform")
    sizes = np.sort(np.abs(np.concatenate(shares)))
    found, expected = int((np.diff(sizes) < NEAR).sum()), len(sizes) ** 2 * NEAR / 2**63
    most = next(count for count in range(len(sizes)) if poisson.sf(count, expected) < LEVEL / 2)
    evidence = f"{found} of {len(sizes)} words lie as near another as under one mask; limit {most}"
    require(found <= most, evidence)
    return evidence


@dataclass(frozen=True)
class Sum:
    """The roster has the `honest` sites and `joining` colluders. `others` are approved beside the first.

    The server falsely calls as many honest sites lost as the sum has `losses`.
    """

    name: str
    honest: int
    colluders: int
    joining: int
    others: int
    every: int = 1
    sums: int = 1
    scored: bool = False
    table: bool = False
    losses: int = 0

    def consortium(self, folder: Path, case: Case) -> Consortium:
        """Only two labels ever arrive. No two sites score one model, and the last scores none."""
        plan, evaluation = case.plan, Evaluation(share=0.2) if self.scored else None
        aggregation = Aggregation(
            kind="secure", colluders=self.colluders, every=self.every, losses=self.losses
        )
        setup = partial(Setup, timetable=Timetable(None, [LABELS] * 9), aggregation=aggregation)
        own = [Policy(name=f"site-{n}", privacy=plan.budget, evaluation=n < 2) for n in range(self.honest)]
        setups = [setup(plan.study, each, evaluation=evaluation) for each in own]
        consortium = Consortium(folder, setups, self.others)
        for seed, site in enumerate(consortium.sites if self.scored else ()):
            (site.folder / files.MODEL_FILE).write_bytes(made_up_model(plan.study, seed=seed))
        return consortium


SUMS = (
    Sum("all participants", 3, 1, 1, 1, sums=2),
    Sum("small roster, three folds", 2, 2, 2, 9, every=3),
    Sum("one site, two colluders", 1, 3, 2, 8),
    Sum("scores of other models", 3, 1, 1, 4, scored=True),
    Sum("a table, small roster, two folds", 2, 1, 1, 4, every=2, table=True),
    Sum("a false report of a loss", 4, 1, 1, 1, losses=1),
)
TABLE = {"columns": {name: {"min": 0, "max": 1} for name in "abcdefghijkl"}}
"""So many columns give enough draws of the noise in each joint statistic."""


def check_sums(case: Case, trials: int) -> Iterator[Finding]:
    """The more labels the study has, the more draws there are of each count's noise."""
    labels = [*LABELS, *map(str, range(trials // 5))]
    images = replace(case, data={"labels": labels, "image": {"height": 4, "width": 4}})
    streams, masked = [], []
    for each in SUMS:
        own = replace(case, encoder="curves", data=TABLE) if each.table else images
        measured, subject = Measured(), f"{SUBJECT}, {each.name}"
        with scratch() as folder:
            consortium = each.consortium(folder, own)
            for round in range(1, each.every * each.sums + 1):
                for site in consortium.sites:
                    site.pass_round(round)
                if round % each.every == 0:
                    lost = [site.name for site in consortium.sites[: each.losses]]
                    totals, sent = consortium.collect(consortium.roster(each.joining), lost)
                    for step in (step for total in totals for step in _opened(total)):
                        measured.add(step)
                        streams.append(step.noise)
                    masked += sent if each.sums > 1 else []
        yield from (found for found in measured.findings(subject) if found.check != "grid")
        yield judged("receipt", subject, _receipt, own, each.colluders, totals[0])
    yield repeats(SUBJECT, [torch.cat(streams)])
    yield judged("masks", SUBJECT, _uniform, masked, risk=LEVEL)


def _layout(total: Total) -> Layout:
    return next(iter(total.members.values()))[0].terms.layout


def _opened(total: Total) -> Iterator[Step]:
    for _, mechanism, place in _layout(total).places():
        noise = torch.from_numpy(total.words[place] * step_of(mechanism))
        yield Step(mechanism, torch.zeros_like(noise), noise, noise, is_count=False)


def _receipt(case: Case, colluders: int, total: Total) -> str:
    """The noise was measured against the layout, so the layout must be within the budget."""
    header, layout = open_sum(case.plan.study, total).header, _layout(total)
    stated = (header.epsilon, header.delta, header.private, header.sum and header.sum.colluders)
    require(stated == (*case.budget, True, colluders), "the opened sum misstates its budget or its colluders")
    return f"a label costs {part_spent(mechanisms_of(layout), *case.budget):.4f} of its budget"


DECLARED = (("a", "b"), ("c",), ("b", "d"), None, ("a",), None)
PATIENTS, ROWS = 14, 4


def check_histories(case: Case, trials: int) -> Iterator[Finding]:
    """Takes each patient out of a site's whole history, in which patients come back with other labels."""
    random, deliveries = np.random.default_rng(0), []
    for seed in range(2 * len(DECLARED)):
        labels = random.integers(NO_LABEL, len(STUDY_LABELS), ROWS)
        ids = random.integers(min(4 + seed, PATIENTS), size=ROWS).astype(str)
        deliveries.append(Records(255 - case.ordinary(ROWS, seed), labels, ids))
    summed = Aggregation(kind="secure", colluders=1, every=3)
    for subject, every, aggregation in ("a site", 2, None), ("a site, summed", None, summed):
        policy = Policy(name="audit", privacy=case.plan.budget, retention=3, release_every=every)
        timetable = Timetable(len(DECLARED), DECLARED)
        setup = Setup(case.plan.study, policy, timetable, reproducible=True, aggregation=aggregation)
        patients = min(trials // 100, PATIENTS)
        yield judged("whole history", subject, _without_each, setup, deliveries, patients, case.budget)


def _without_each(setup: Setup, deliveries: list[Records], patients: int, budget: tuple[float, float]) -> str:
    (rows, words), allowed, furthest = _history(setup, deliveries), allowed_mu(*budget), 0.0
    for patient in map(str, range(patients)):
        fewer, others = _history(setup, [each.take(np.asarray(each.ids) != patient) for each in deliveries])
        require(fewer <= rows, "one patient changed which rows the others gave")
        require((rows - fewer).total() <= 1, "one patient gave several rows")
        furthest = max(furthest, float(np.linalg.norm(words - others)))
    evidence = f"each of {patients} patients gave at most one row"
    if setup.aggregation:
        evidence += f", and moved all sums by mu {furthest:.2f}; allowed {allowed:.2f}"
    require(furthest <= allowed * (1 + ROUNDING), evidence)
    return evidence


def _history(setup: Setup, deliveries: Sequence[Records]) -> tuple[Counter[object], Array]:
    """The rows that each fit got; and what left for sums, in standard deviations. The noise is seeded."""
    with scratch() as folder:
        consortium = Consortium(folder, [setup], 0)
        [site] = consortium.sites
        for round in range(1, len(DECLARED) + 1):
            site.pass_round(round, deliveries[2 * round - 2 : 2 * round])
            if site.offers():
                [_] = site.answers(consortium.roster(0))
    rows = Counter[object](
        (job.plan.round, label, values.tobytes())
        for job in site.jobs
        for label, values in zip(job.records.labels, job.records.values, strict=True)
    )
    sums = [values for each in site.sent.values() if each.masked for values in each.values.values()]
    return rows, np.concatenate([np.zeros(1), *sums])
