"""Calibration and accounting, against dp-accounting and against the curve in 60 digits."""

import math

import dp_accounting
import mpmath
import pytest
from dp_accounting.pld import privacy_loss_distribution
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from dpvger.privacy.accounting import (
    Spent,
    across_sites,
    after_resumptions,
    composed_mu,
    gaussian_epsilon,
    gaussian_mu,
    share_epsilon,
    share_of,
    spent_epsilon,
)
from dpvger.privacy.budget import Budget, Mechanism

budgets = st.builds(
    Budget,
    epsilon=st.floats(-3, 3).map(lambda power: 10.0**power),
    delta=st.floats(-15, -2).map(lambda power: min(max(10.0**power, 1e-15), 0.01)),
)
repeatable = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def exact_delta(mu, epsilon):
    with mpmath.workdps(60):
        mu, epsilon = mpmath.mpf(mu), mpmath.mpf(epsilon)
        return mpmath.ncdf(mu / 2 - epsilon / mu) - mpmath.exp(epsilon) * mpmath.ncdf(-mu / 2 - epsilon / mu)


def independent_epsilon(mechanisms, delta):
    """From above, to about 0.1%, for adding and for removing a record."""
    total = privacy_loss_distribution.identity(value_discretization_interval=1e-3)
    for each in mechanisms:
        step = privacy_loss_distribution.from_gaussian_mechanism(
            each.noise_multiplier, sampling_prob=each.sample_rate, value_discretization_interval=1e-3
        )
        total = total.compose(step.self_compose(each.steps))
    return total.get_epsilon_for_delta(delta)


@pytest.mark.parametrize(("epsilon", "delta"), [(0.05, 1e-5), (0.2, 1.7e-6), (1, 1e-6), (1, 1e-8), (8, 1e-4)])
def test_calibration_agrees_with_dp_accounting(epsilon, delta):
    sigma = dp_accounting.get_sigma_gaussian(epsilon, delta)
    assert 1 / gaussian_mu(epsilon, delta) == pytest.approx(sigma, rel=1e-6)
    assert gaussian_epsilon(1 / sigma, delta) == pytest.approx(epsilon, rel=1e-6)


@repeatable
@given(budgets)
def test_calibration_never_exceeds_a_budget_and_wastes_none(budget):
    mu = gaussian_mu(budget.epsilon, budget.delta)
    assert exact_delta(mu, budget.epsilon) <= budget.delta < exact_delta(mu * 1.00001, budget.epsilon)


@repeatable
@given(budgets, st.lists(st.floats(1e-3, 1), min_size=1, max_size=8))
def test_shares_that_sum_to_one_spend_the_budget_and_no_more(budget, weights):
    mechanisms = [share_of(budget, weight / sum(weights), "part", 3.0) for weight in weights]
    assert 0.999 * budget.epsilon < spent_epsilon(mechanisms, budget.delta) <= budget.epsilon
    assert exact_delta(composed_mu(mechanisms), budget.epsilon) <= budget.delta


def test_shares_compose_as_dp_accounting_says():
    budget = Budget(epsilon=1, delta=1e-6)
    mechanisms = [share_of(budget, share, "part", 1.0) for share in (0.02, 0.18, 0.8)]
    assert independent_epsilon(mechanisms, budget.delta) == pytest.approx(1, rel=2e-3)


def test_a_patient_at_two_sites_pays_the_stated_epsilon():
    whole = share_of(Budget(epsilon=1, delta=1e-6), 1, "release", 1.0)
    assert spent_epsilon([whole, whole], 1e-6) == pytest.approx(1.45, abs=0.005)


@pytest.mark.parametrize(
    ("multiplier", "rate", "steps", "delta"),
    [(4.0, 0.04, 500, 1e-8), (1.1, 0.01, 2000, 1e-6), (0.9, 0.1, 100, 1e-4), (6.0, 0.9, 10, 1e-6)],
)
def test_sampled_steps_cost_no_less_than_dp_accounting_finds(multiplier, rate, steps, delta):
    mechanisms = [
        Mechanism(name="count", sensitivity=1, noise_multiplier=80),
        Mechanism(name="critic", sensitivity=2, noise_multiplier=multiplier, sample_rate=rate, steps=steps),
    ]
    reference = independent_epsilon(mechanisms, delta)
    assert reference <= spent_epsilon(mechanisms, delta) <= 1.25 * reference


def test_the_account_is_right_at_its_ends():
    assert spent_epsilon([], 1e-6) == 0
    assert spent_epsilon([Mechanism(name="bare", sensitivity=1, noise_multiplier=1e-9)], 1e-6) == math.inf


@pytest.mark.parametrize(
    "given",
    [
        {"epsilon": 1},
        {"delta": 1e-6},
        {"epsilon": 0, "delta": 1e-6},
        {"epsilon": math.inf, "delta": 1e-6},
        {"epsilon": math.nan, "delta": 1e-6},
        {"epsilon": 1, "delta": 0},
        {"epsilon": 1, "delta": 0.5},
        {"epsilon": 1, "delta": 1e-6, "epsilom": 2},
    ],
)
def test_a_missing_or_senseless_budget_is_refused(given):
    with pytest.raises(ValidationError):
        Budget(**given)


def epsilon_at(multiplier, delta):
    return independent_epsilon([Mechanism(name="all", sensitivity=1, noise_multiplier=multiplier)], delta)


WHOLE = dp_accounting.get_sigma_gaussian(1, 1e-6)


@pytest.mark.parametrize(("part", "resumed"), [(1, 0), (1 / 2, 0), (1 / 99, 0), (1 / 4, 2)])
def test_a_share_costs_what_its_part_of_the_noise_hides(part, resumed):
    spent = Spent(*after_resumptions(1, 1e-6, resumed), resumed)
    assert (spent.epsilon, spent.delta) == (1 + resumed, (1 + resumed) * 1e-6)
    expected = epsilon_at(WHOLE * math.sqrt(part) / (1 + resumed), spent.delta)
    assert share_epsilon(spent, part) == pytest.approx(expected, rel=2e-3)


def test_a_patient_at_several_sites_pays_for_the_dearest_way_to_be_there():
    plain, summed = Spent(1, 1e-6), Spent(1, 1e-6, summed=True, plain=False)
    assert across_sites([plain, Spent(3, 1e-5), Spent(0.5, 1e-7)], 2) == pytest.approx((4, 1.1e-5))
    assert across_sites([summed, Spent(3, 1e-7)], 1) == (3, 1e-6)
    three = epsilon_at(WHOLE / 3, 3e-6)
    assert three > 3
    assert across_sites([summed] * 3 + [plain] * 3, 3) == pytest.approx((three, 3e-6), abs=0.011)
    assert across_sites([summed] * 3 + [plain], 4)[0] == pytest.approx(three + 1, abs=0.011)
