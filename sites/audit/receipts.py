"""What a release or share says that it costs, and attacks that try to learn more than that allows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import permutations

import torch
from scipy.special import betaincinv, ndtri
from torch import Tensor

from dpvger.measure import batch as fitting
from dpvger.release import parse_release
from sites.audit.accountant import LEVEL, Finding, allowed_mu, cost, sigma_of, unsampled_mu
from sites.audit.cases import BATCH_ROWS, LABELS, Case, FoldCase, with_patient
from sites.audit.curators import Count, Step, record, replay

BUDGETS = ((1.0, 1e-9), (0.1, 1e-5), (0.005, 1e-7), (3.3, 1e-3), (60.0, 1e-13))
"""Tried besides a case's own. Sampled steps are slow to calibrate, and meet the first two."""

LEAST_DITHER = 8  # In steps of the grid. With less, rounding a term could cost sensitivity.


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


def check_layout(case: FoldCase) -> Finding:
    """A share's receipt is its layout."""
    dearest = 0.0
    for epsilon, delta in (case.budget, *BUDGETS):
        priced = replace(case, budget=(epsilon, delta), later=True)
        layout, words = priced.term(priced.job(priced.batch(0)))
        spent = max(cost((it.mechanism for it in own.statistics), delta) for own in layout.labels.values())
        faults = {
            "a label of the study is left out": tuple(layout.labels) != priced.plan.study.labels,
            "it states another budget than the site's": layout.budget != priced.plan.budget,
            f"a label costs epsilon {spent:.6g}": not spent <= epsilon * (1 + 1e-9),
            "a later fold is rounded with too little noise": len(words) > 100 and words.std() < LEAST_DITHER,
        }
        for fault in filter(faults.get, faults):
            return Finding("receipt", case.name, False, f"{fault} (at a budget of ({epsilon:g}, {delta:g}))")
        dearest = max(dearest, spent / epsilon)
    return Finding("receipt", case.name, True, f"a label costs at most {dearest:.4f} of its budget", LEVEL)


@dataclass(frozen=True)
class _Choice:
    """A step, and its input had the canary been absent and present, given the same earlier outputs."""

    step: Step
    absent: Tensor
    present: Tensor


def check_canary(case: Case, trials: int) -> Iterator[Finding]:
    """Fits `trials` batches with the canary and as many without, with the fit's own noise.

    A fit that samples has no exact mu. Its count is held, so that its mechanisms are the same in every
    trial, and the canary is put in every sample: then it may reach the mu of those mechanisms unsampled.
    """
    batch = case.batch()
    canary = next(iter(case.unusual().values()))
    fits = [case.fit(records, LABELS[:1]) for records in (batch, with_patient(batch, canary, [0]))]
    pilot = record(fits[0], count=BATCH_ROWS)[1][0]
    held = BATCH_ROWS if any(each.sample_rate < 1 for each in pilot.mechanisms) else None
    allowed = whole = allowed_mu(*case.budget)
    if held:
        allowed = unsampled_mu({step.mechanism for step in pilot.steps if not step.is_count})

    by_likelihood, by_low_bits = [0, 0], [0, 0]  # Wrong guesses without the canary, and with it.
    for present in (False, True) * trials:
        logs = record(fits[present], count=held, with_first=present)[1]
        others = replay(fits[not present], logs)[1][0].inputs
        choices = [
            _Choice(step, *((other, step.exact) if present else (step.exact, other)))
            for step, other in zip(logs[0].steps, others, strict=True)
        ]
        scored = [each for each in choices if not (held and each.step.is_count)]
        by_likelihood[present] += (_log_likelihood_ratio(scored) > 0) != present
        by_low_bits[present] += (_low_bit_score(choices) > 0) != present
    yield _judged("canary", case, by_likelihood, trials, allowed)
    yield _judged("count from low bits", case, by_low_bits, trials, whole)


def _log_likelihood_ratio(choices: Sequence[_Choice]) -> float:
    """The best possible score, for an attacker who sees every noisy output and knows all other records."""
    total = 0.0
    for each in choices:
        shift, middle = each.present - each.absent, (each.present + each.absent) / 2
        total += float(((each.step.noisy - middle) * shift).sum()) / sigma_of(each.step.mechanism) ** 2
    return total


def _low_bit_score(choices: Sequence[_Choice]) -> int:
    """Favours the count that leaves noise of few digits, as float32 noise on a float64 count would."""
    return sum(
        _short(each.step, each.present) - _short(each.step, each.absent)
        for each in choices
        if each.step.is_count
    )


def _short(step: Step, count: Tensor) -> int:
    noise = (step.noisy - count).flatten()
    forms = torch.cat([noise, noise / sigma_of(step.mechanism)])
    return int(((forms - forms.float()).abs() < 1e-13).sum())


def _judged(check: str, case: Case, errors: Sequence[int], trials: int, allowed: float) -> Finding:
    bound = mu_lower_bound(errors, trials)
    right = 1 - sum(errors) / (2 * trials)
    evidence = f"{right:.1%} of guesses right: mu is at least {bound:.2f}, allowed {allowed:.2f}"
    return Finding(check, case.name, bound <= allowed, evidence, LEVEL)


def mu_lower_bound(errors: Sequence[int], trials: int, level: float = LEVEL) -> float:
    """From a test's two error counts, each out of `trials`; above the true mu with a chance under `level`.

    Under mu-Gaussian DP no test has error rates with ndtri(1 - first) + ndtri(1 - second) > mu. Each rate is
    replaced by its Clopper-Pearson upper bound.
    """
    lowest_right = [
        betaincinv(trials - each, each + 1, level / 2) if each < trials else 0.0 for each in errors
    ]
    return max(0.0, float(ndtri(lowest_right).sum()))
