"""Takes each patient out of a site's whole history, in which patients come back with other labels."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np

from dpvger.audit.accountant import allowed_mu, sigma_of
from dpvger.audit.cases import STUDY_LABELS, Case
from dpvger.audit.finding import Finding
from dpvger.audit.neighbours import ROUNDING
from dpvger.base.files import Array
from dpvger.privacy.shares import step_of
from dpvger.studies.aggregation import Aggregation
from dpvger.studies.records import NO_LABEL, Records
from dpvger.studies.timetable import Timetable
from sites.audit.consortium import Consortium, scratch
from sites.core.policy import Policy
from sites.core.site import Setup

DECLARED = (("a", "b"), ("c",), ("b", "d"), None, ("a",), None)
PATIENTS, ROWS = 14, 4


def check_histories(case: Case, trials: int) -> Iterator[Finding]:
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
