"""The secure sum as the server and the colluders see it: masks, noise, lies and whole histories."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations, count
from pathlib import Path

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_flow
from scipy.stats import poisson

from dpvger.base import files
from dpvger.base.files import Array
from dpvger.errors import InputError
from dpvger.estimate import sums as opening
from dpvger.privacy.budget import step_of
from dpvger.secagg import masks
from dpvger.secagg.masks import KeyPair, public_key
from dpvger.secagg.messages import MaskedShare, parse_masked
from dpvger.secagg.share import new_key, public_of
from dpvger.studies.calendar import Aggregation, Timetable
from dpvger.studies.evaluation import Evaluation
from dpvger.studies.records import NO_LABEL, Records
from sites.audit.accountant import LEVEL, Finding, allowed_mu, cost, sigma_of
from sites.audit.cases import LABELS, STUDY_LABELS, Case, made_up_model
from sites.audit.consortium import Consortium, Watched, files_of, scratch
from sites.audit.curators import ROUNDING, Step
from sites.audit.noise import Measured, is_binomial, repeats
from sites.core.site import Policy, Setup

SUBJECT = "secure sum"
ROSTERS = ((3, 1), (6, 4), (24, 1), (30, 19), (30, 20), (40, 25))
"""Members, and how many of them collude."""

NEAR = 1 << 24  # Two words under one mask are as close as their noise, which is under 2^21 steps.


def check_mask_keys() -> Finding:
    for members, colluders in ROSTERS:
        if fault := _fault(members, colluders):
            return Finding("mask keys", SUBJECT, False, f"{fault} ({members} members, {colluders} colluders)")
    evidence = f"in {len(ROSTERS)} rosters, masks need both secret keys, and no colluders can part the others"
    return Finding("mask keys", SUBJECT, True, evidence)


def _fault(size: int, colluders: int) -> str | None:
    """Changes one thing at a time that the first member's mask must follow."""
    own = KeyPair(os.urandom(32), os.urandom(32))
    members = [_public(own), *(_stranger() for _ in range(size - 1))]

    def mask(own: KeyPair = own, members: Sequence[KeyPair] = members, context: bytes = bytes(32)) -> bytes:
        return masks.masked(np.zeros(2, np.int64), own, 0, members, colluders, context).tobytes()

    usual = mask()
    changes = {
        "the site's secret key": mask(replace(own, site=os.urandom(32))),
        "the share's secret key": mask(replace(own, share=os.urandom(32))),
        "the roster": mask(context=bytes(31) + b"1"),
    }
    for what, changed in changes.items():
        if changed == usual:
            return f"a mask does not depend on {what}"
    graph = [masks.neighbours(index, size, colluders) for index in range(size)]
    if any(mask(members=[*members[:at], _stranger(), *members[at + 1 :]]) == usual for at in graph[0]):
        return "a mask leaves out a neighbour"
    cut = min((_paths(graph, end) for end in range(1, size) if end not in graph[0]), default=size)
    return f"{cut} colluders can part the others into two sums" if cut <= colluders else None


def _public(own: KeyPair) -> KeyPair:
    return KeyPair(public_key(own.site), public_key(own.share))


def _stranger() -> KeyPair:
    return _public(KeyPair(os.urandom(32), os.urandom(32)))


def _paths(graph: Sequence[Sequence[int]], end: int) -> int:
    """How many paths from the first member to `end` share no member. It takes as many to part the two."""
    size = len(graph)
    capacities = np.eye(2 * size, k=size, dtype=np.int32)  # From each member's way in to its way out.
    for index, others in enumerate(graph):
        capacities[size + index, others] = 1
    return int(maximum_flow(csr_array(capacities), size, end).flow_value)


def check_uniform(shares: Sequence[Array]) -> Finding:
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
            if not all(is_binomial(int(found), len(words), 0.5, level) for found in (ones.min(), ones.max())):
                return Finding("masks", SUBJECT, False, f"the bits of {what} are not uniform", LEVEL)
    sizes = np.sort(np.abs(np.concatenate(shares)))
    found, expected = int((np.diff(sizes) < NEAR).sum()), len(sizes) ** 2 * NEAR / 2**63
    most = next(count for count in range(len(sizes)) if poisson.sf(count, expected) < LEVEL / 2)
    evidence = f"{found} of {len(sizes)} words lie as near another as under one mask; limit {most}"
    return Finding("masks", SUBJECT, found <= most, evidence, LEVEL)


@dataclass(frozen=True)
class _Sum:
    """The roster has the `honest` sites and `joining` colluders. The cohort has `others` beside the first."""

    name: str
    honest: int
    colluders: int
    joining: int
    others: int
    every: int = 1
    sums: int = 1
    scored: bool = False

    def consortium(self, folder: Path, case: Case) -> Consortium:
        """Only two labels ever arrive. No two sites score one model, and the last scores none."""
        plan, evaluation = case.plan, Evaluation(share=0.2) if self.scored else None
        aggregation = Aggregation(kind="secure", colluders=self.colluders, every=self.every)
        timetable = Timetable(None, [LABELS] * 9)
        policies = [
            Policy(name=f"site-{number}", privacy=plan.budget, evaluation=number < 2)
            for number in range(self.honest)
        ]
        setups = [
            Setup(plan.study, each, timetable, aggregation=aggregation, evaluation=evaluation)
            for each in policies
        ]
        consortium = Consortium(folder, setups, self.others)
        for seed, site in enumerate(consortium.sites if self.scored else ()):
            (site.folder / files.MODEL_FILE).write_bytes(made_up_model(plan.study, seed=seed))
        return consortium


SUMS = (
    _Sum("whole cohort", 3, 1, 1, 1, sums=2),
    _Sum("small roster, three folds", 2, 2, 2, 9, every=3),
    _Sum("one site, two colluders", 1, 3, 2, 8),
    _Sum("scores of other models", 3, 1, 1, 4, scored=True),
)


def check_sums(case: Case, trials: int) -> Iterator[Finding]:
    """The more labels the study has, the more draws there are of each count's noise."""
    labels = [*LABELS, *map(str, range(trials // 5))]
    case = replace(case, data={"labels": labels, "image": {"height": 4, "width": 4}})
    streams, masked = [], []
    for each in SUMS:
        measured, subject = Measured(), f"{SUBJECT}, {each.name}"
        with scratch() as folder:
            consortium = each.consortium(folder, case)
            for round in range(1, each.every * each.sums + 1):
                consortium.pass_round(round)
                if round % each.every == 0:
                    shares = consortium.collect(consortium.roster(each.joining))
                    steps = list(_opened(shares))
                    for step in steps:
                        measured.add(step)
                    streams += [step.noise for step in steps]
                    masked += [share.words for share in shares[: each.honest]] if each.sums > 1 else []
        yield from (found for found in measured.findings(subject) if found.check != "grid")
        yield _receipt(subject, case, each.colluders, shares)
    yield repeats(SUBJECT, [torch.cat(streams)])
    yield check_uniform(masked)


def _opened(shares: list[MaskedShare]) -> Iterator[Step]:
    total = opening.added(shares)[0]
    for _, mechanism, place in shares[0].header.terms.layout.places():
        noise = torch.from_numpy(total[place] * step_of(mechanism))
        yield Step(mechanism, torch.zeros_like(noise), noise, noise, is_count=False)


def _receipt(subject: str, case: Case, colluders: int, shares: list[MaskedShare]) -> Finding:
    """The noise was measured against the layout, so the layout must be within the budget."""
    (epsilon, delta), terms = case.budget, shares[0].header.terms
    costs = {tuple(it.mechanism for it in own.statistics) for own in terms.layout.labels.values()}
    spent, header = max(cost(each, delta) for each in costs), opening.open_sum(case.plan.study, shares).header
    stated = (header.epsilon, header.delta, header.private, header.sum and header.sum.colluders)
    if stated != (epsilon, delta, True, colluders):
        return Finding("receipt", subject, False, "the opened sum misstates its budget or its colluders")
    evidence = f"a label costs {spent / epsilon:.4f} of its budget"
    return Finding("receipt", subject, spent <= epsilon * (1 + 1e-9), evidence)


def check_lies(case: Case) -> Iterator[Finding]:
    with scratch() as folder:
        fault = next(_faults(_Sum("", 1, 1, 0, 5).consortium(folder / "sites", case), folder / "copy"), None)
    evidence = "each round left once, and each lie was refused, also by a site that was restored"
    yield Finding("lying server", SUBJECT, not fault, fault or evidence)


def _faults(consortium: Consortium, copy: Path) -> Iterator[str]:
    [site] = consortium.sites
    site.pass_round(1)
    before = site.ask(closing=True)
    hints = json.dumps({LABELS[0]: {"centre": [], "clip": 0.5, "count": 1}})
    if site.ask(closing=True, hints=hints) != before:
        yield "a hint was taken during a fit's window, where it would tell when the fit began"
    whole, smaller = consortium.roster(5), consortium.roster(1)
    lies: dict[str, dict[str, object]] = {
        "a stranger": {"members": {**whole.members, "stranger": public_of(new_key())}},
        "another nonce for the site": {"members": {**whole.members, site.name: public_of(new_key())}},
        "other terms": {"agreement": new_key()},
    }
    for what, lie in lies.items():
        if site.ask(rosters=[whole.model_copy(update=lie).model_dump_json()]).get("releases"):
            yield f"a roster with {what} was answered"
    shutil.copytree(site.folder, copy)
    [first] = site.answers(whole)
    shutil.copytree(site.folder, answered := copy.with_name("answered"))
    for restored in (None, *files_of(copy)):
        site.restore(answered)
        if restored:
            (site.folder / restored).parent.mkdir(exist_ok=True)
            shutil.copy(copy / restored, site.folder / restored)
        for _ in range(2):
            for roster in smaller, whole.model_copy(update={"round": 2}), whole:
                site.ask(rosters=[roster.model_dump_json()])
            with suppress(InputError):
                site.pass_round(1)
        if _most_answers(site) > 1:
            yield "a round got a second answer" + (f" after {restored} was restored" if restored else "")
    # A copy of the whole folder can answer again. It must not put the same mask on later rounds.
    site.restore(copy)
    site.ask(over=1, late=[whole.members[site.name]])
    site.pass_round(2)
    site.offers()
    if any(again.header.last != first.header.last for again in site.answers(whole)):
        yield "a site that was restored whole used a mask again, on a share with one more round"


def _most_answers(site: Watched) -> int:
    """Anything that is no masked share fails the check."""
    headers = [parse_masked(data, site.name).header for data in site.sent]
    return max(Counter(round for each in headers for round in range(each.first, each.last + 1)).values())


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
    for subject, every, aggregation in ("a site", 2, None), ("a site, summed", 1, summed):
        policy = Policy(name="audit", privacy=case.plan.budget, retention=3, release_every=every)
        timetable = Timetable(len(DECLARED), DECLARED)
        setup = Setup(case.plan.study, policy, timetable, reproducible=True, aggregation=aggregation)
        yield _judged(subject, case, setup, deliveries, min(trials // 100, PATIENTS))


def _judged(subject: str, case: Case, setup: Setup, deliveries: Sequence[Records], patients: int) -> Finding:
    (rows, words), allowed, furthest = _history(setup, deliveries), allowed_mu(*case.budget), 0.0
    for patient in range(patients):
        fewer, others = _history(
            setup, [each.take(np.asarray(each.ids) != str(patient)) for each in deliveries]
        )
        if fewer - rows or (rows - fewer).total() > 1:
            fault = "changed which rows the others gave" if fewer - rows else "gave several rows"
            return Finding("whole history", subject, False, f"one patient {fault}")
        furthest = max(furthest, float(np.linalg.norm(words - others)))
    evidence = f"each of {patients} patients gave at most one row"
    if setup.aggregation:
        evidence += f", and moved all sums by mu {furthest:.2f}; allowed {allowed:.2f}"
    return Finding("whole history", subject, furthest <= allowed * (1 + ROUNDING), evidence)


def _history(setup: Setup, deliveries: Sequence[Records]) -> tuple[Counter[object], Array]:
    """The rows that each fit got; and what left for sums, in standard deviations. The noise is seeded."""
    with scratch() as folder:
        consortium, sums = Consortium(folder, [setup], 0), [np.zeros(1)]
        [site] = consortium.sites
        for round, first, second in zip(count(1), deliveries[::2], deliveries[1::2]):
            site.pass_round(round, [first, second])
            if site.offers():
                [share] = consortium.collect(consortium.roster(0))
                places = share.header.terms.layout.places()
                sums += [share.words[at] * step_of(it) / sigma_of(it) for _, it, at in places]
    rows = Counter[object](
        (job.plan.round, label, values.tobytes())
        for job in site.jobs
        for label, values in zip(job.records.labels, job.records.values, strict=True)
    )
    return rows, np.concatenate(sums)
