"""Attacks that guess whether one record was in a batch, judged against what Gaussian DP allows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from scipy.special import betaincinv, ndtri
from torch import Tensor

from dpvger.audit.accountant import allowed_mu, sigma_of, unsampled_mu
from dpvger.audit.cases import BATCH_ROWS, LABELS, Case, with_patient
from dpvger.audit.curators import Step, record, replay
from dpvger.audit.finding import LEVEL, Finding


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
