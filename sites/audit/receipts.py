"""What a release or share says that it costs, and attacks that try to learn more than that allows."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import permutations

import torch
from scipy.special import betaincinv, ndtri
from torch import Tensor

from dpvger.measure import batch as fitting
from dpvger.privacy.budget import Mechanism
from dpvger.release import parse_release
from dpvger.secagg.messages import Layout
from sites.audit import accountant
from sites.audit.accountant import LEVEL, Finding, during, judged, part_spent, require, sigma_of
from sites.audit.cases import BATCH_ROWS, LABELS, Case, with_patient
from sites.audit.curators import Count, Step, record, replay

BUDGETS = ((1.0, 1e-9), (0.1, 1e-5), (0.005, 1e-7), (3.3, 1e-3), (60.0, 1e-13))
"""Tried besides a case's own. Sampled steps are slow to calibrate, and meet the first two."""

LEAST_DITHER = 8  # In steps of the grid. With less, rounding a term could cost sensitivity.


def check_receipt(case: Case) -> Finding:
    """A share's receipt is its layout."""
    return judged("receipt", case.name, _cost_of_all, case, risk=LEVEL if case.hint else 0)


def _cost_of_all(case: Case) -> str:
    parts = []
    for priced, count in _trials(case):
        epsilon, delta = priced.budget
        with during(f"at a budget of ({epsilon:g}, {delta:g}) and a noisy count of {count}"):
            labels = _of_fold(priced) if case.hint else _of_fit(priced, count)
            parts.append(part_spent(labels, epsilon, delta))
    if case.thorough:  # Seeded noise also shows whether a fit that nobody watches is the one that is audited.
        job = case.job(case.batch())
        job = replace(job, plan=job.plan.model_copy(update={"reproducible": True}))
        fit = partial(fitting.fit_batch, job, case.device)
        header = parse_release(released := fit(), case.name).header
        require(not header.private, "a release with seeded noise is marked as private")
        require(released == record(fit)[0], "a fit gives other bytes when the audit does not watch it")
    return f"in {len(parts)} releases a label costs at most {max(parts):.4f} of its budget"


def _trials(case: Case) -> Iterator[tuple[Case, Count]]:
    """Every form of the fit; and, as a fit may count twice, counts that disagree on the form."""
    wide = case.thorough or case.evaluation or case.hint
    others = (BUDGETS[:2] if case.samples else BUDGETS) if wide else ()
    for priced in (case, *(replace(case, budget=budget) for budget in others)):
        counts = priced.held_counts[-1:] if case.samples and priced is not case else priced.held_counts
        for count in (*counts, *(() if case.samples else permutations(counts, 2))):
            yield priced, count


def _of_fit(case: Case, count: Count) -> Iterator[Iterable[Mechanism]]:
    released, logs = record(case.fit(case.batch()), count=count, seed=0)
    header = parse_release(released, case.name).header
    require(tuple(header.labels) == case.plan.labels, "a label without records has no generator")
    require((header.epsilon, header.delta) == case.budget, "it states another budget than the site's")
    truthful = (header.unit, header.public_data, header.private) == (case.unit, case.public, True)
    require(truthful, "it misstates its unit, its use of public data, or whether it is private")
    joint = logs.pop().steps if header.joint else []
    for entry, log in zip(header.labels.values(), logs, strict=True):
        runs = Counter(it.mechanism for it in (*log.steps, *joint))
        listed = {it: it.steps for it in entry.mechanisms}
        require(runs <= Counter(listed), "a mechanism ran more often than it lists")
        yield entry.mechanisms


def _of_fold(case: Case) -> Iterable[Iterable[Mechanism]]:
    layout, words = replace(case, later=True).term
    require(tuple(layout.labels) == case.plan.study.labels, "a label of the study is left out")
    require(layout.budget == case.plan.budget, "it states another budget than the site's")
    require(len(words) <= 100 or words.std() >= LEAST_DITHER, "a later fold is rounded with too little noise")
    return mechanisms_of(layout)


def mechanisms_of(layout: Layout) -> list[list[Mechanism]]:
    return [[each for at, each, _ in layout.places() if at in (label, None)] for label in layout.labels]


def check_canary(case: Case, trials: int) -> Iterator[Finding]:
    """Fits `trials` batches with the canary and as many without, with the fit's own noise.

    A fit that samples has no exact mu. Its count is held, so that its mechanisms are the same in every
    trial, and the canary is put in every sample: then it may reach the mu of those mechanisms unsampled.
    """
    batch = case.batch()
    fits = [case.fit(records, LABELS[:1]) for records in (batch, with_patient(batch, case.canary, [0]))]
    pilot = record(fits[0], count=BATCH_ROWS)[1][0]
    held = BATCH_ROWS if any(each.sample_rate < 1 for each in pilot.mechanisms) else None
    allowed = whole = accountant.allowed_mu(*case.budget)
    if held:
        allowed = accountant.unsampled_mu({step.mechanism for step in pilot.steps if not step.is_count})

    by_likelihood, by_low_bits = [0, 0], [0, 0]  # Wrong guesses without the canary, and with it.
    for present in (False, True) * trials:
        logs = record(fits[present], count=held, forced=present)[1]
        likelihood, low_bits = 0.0, 0
        others = (each for replayer in replay(fits[not present], logs)[1] for each in replayer.inputs)
        for step, other in zip((each for log in logs for each in log.steps), others, strict=True):
            # The step's input without the canary and with it, given the same earlier outputs.
            without, within = (other, step.exact) if present else (step.exact, other)
            if not (held and step.is_count):
                likelihood += _log_likelihood(step, within) - _log_likelihood(step, without)
            if step.is_count:
                low_bits += _short(step, within) - _short(step, without)
        by_likelihood[present] += (likelihood > 0) != present
        by_low_bits[present] += (low_bits > 0) != present
    attacks = {"canary": (by_likelihood, allowed), "count from low bits": (by_low_bits, whole)}
    for check, (errors, most) in attacks.items():
        bound, right = mu_lower_bound(errors, trials), 1 - sum(errors) / (2 * trials)
        evidence = f"{right:.1%} of guesses right: mu is at least {bound:.2f}, allowed {most:.2f}"
        yield Finding(check, case.name, bound <= most, evidence, LEVEL)


def _log_likelihood(step: Step, given: Tensor) -> float:
    """The best possible score, for an attacker who sees every noisy output and knows all other records."""
    return -float((step.noisy - given).square().sum()) / 2 / sigma_of(step.mechanism) ** 2


def _short(step: Step, count: Tensor) -> int:
    """Favours the count that leaves noise of few digits, as float32 noise on a float64 count would."""
    noise = (step.noisy - count).flatten()
    forms = torch.cat([noise, noise / sigma_of(step.mechanism)])
    return int(((forms - forms.float()).abs() < 1e-13).sum())


def mu_lower_bound(errors: Sequence[int], trials: int, level: float = LEVEL) -> float:
    """From a test's two error counts, each out of `trials`; above the true mu with a chance under `level`.

    Under mu-Gaussian DP no test has error rates with ndtri(1 - first) + ndtri(1 - second) > mu. Each rate is
    replaced by its Clopper-Pearson upper bound.
    """
    right = [betaincinv(trials - each, each + 1, level / 2) if each < trials else 0.0 for each in errors]
    return max(0.0, float(ndtri(right).sum()))
