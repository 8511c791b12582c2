"""Holds what a release says of itself against the site's settings, the log and the audit's account."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations

from dpvger.audit.accountant import cost
from dpvger.audit.cases import LABELS, Case
from dpvger.audit.curators import Count, record
from dpvger.audit.finding import Finding
from dpvger.fitting import batch as fitting
from dpvger.release import parse_release

BUDGETS = ((1.0, 1e-9), (0.1, 1e-5), (0.005, 1e-7), (3.3, 1e-3), (60.0, 1e-13))
"""Tried besides a case's own. Sampled steps are slow to calibrate, and meet the first two."""


def check_receipt(case: Case) -> Finding:
    dearest, releases = 0.0, 0
    for priced, count in _trials(case):
        (epsilon, delta), releases = priced.budget, releases + 1
        spent, fault = _examined(priced, count)
        if not fault and not spent <= epsilon * (1 + 1e-9):
            fault = f"a label costs epsilon {spent:.6g}"
        if fault:
            where = f"at a budget of ({epsilon:g}, {delta:g}) and a noisy count of {count}"
            return Finding("receipt", case.name, False, f"{fault} ({where})")
        dearest = max(dearest, spent / epsilon)
    if fault := _research_fault(case):
        return Finding("receipt", case.name, False, fault)
    evidence = f"in {releases} releases a label costs at most {dearest:.4f} of its budget"
    return Finding("receipt", case.name, True, evidence)


def _trials(case: Case) -> Iterator[tuple[Case, Count]]:
    """Every form of the fit; and, as a fit may count twice, counts that disagree on the form."""
    others = (BUDGETS[:2] if case.samples else BUDGETS) if case.thorough or case.evaluation else ()
    for priced in (case, *(replace(case, budget=budget) for budget in others)):
        counts = priced.held_counts[-1:] if case.samples and priced is not case else priced.held_counts
        for count in (*counts, *(() if case.samples else permutations(counts, 2))):
            yield priced, count


def _examined(case: Case, count: Count) -> tuple[float, str | None]:
    """The cost of the dearest label, and any fault."""
    released, logs = record(case.fit(case.batch()), count=count, seed=0)
    header = parse_release(released, case.name).header
    if tuple(header.labels) != LABELS:
        return 0, "a label without records has no generator"
    if (header.epsilon, header.delta) != case.budget:
        return 0, "it states another budget than the site's"
    if (header.unit, header.public_data, header.private) != (case.unit, case.public, True):
        return 0, "it misstates its unit, its use of public data, or whether it is private"
    for entry, log in zip(header.labels.values(), logs, strict=True):
        runs = Counter(step.mechanism for step in log.steps)
        if runs - Counter({each: each.steps for each in entry.mechanisms}):
            return 0, "a mechanism ran more often than it lists"
    return max(cost(entry.mechanisms, case.budget[1]) for entry in header.labels.values()), None


def _research_fault(case: Case) -> str | None:
    """Seeded noise also shows whether a fit that nobody watches is the one that is audited."""
    if not case.thorough:
        return None
    job = case.job(case.batch())
    job = replace(job, plan=job.plan.model_copy(update={"reproducible": True}))
    released = fitting.fit_batch(job, case.device)
    if parse_release(released, case.name).header.private:
        return "a release with seeded noise is marked as private"
    if released != record(lambda curator_for: fitting.fit_batch(job, case.device, curator_for))[0]:
        return "a fit gives other bytes when the audit does not watch it"
    return None
