"""Rows drawn from a noisy tally, against the records that were tallied."""

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr

from dpvger.measure import table
from dpvger.models.marginals import Tally
from dpvger.models.population import Population
from tests.support.tallies import study_of, tally_of

AGE = {"min": 18, "max": 100}


def rows_of(columns, values, labels=None, size=20_000, **options):
    study = study_of(columns)
    labels = np.arange(len(values[0])) % 7 < 2 if labels is None else labels
    drawn, labels = Population(study, tally_of(study, values, labels, **options)).rows(size, rng())
    return drawn.T, labels


def rng(seed=0):
    return np.random.default_rng(seed)


def ages(count):
    return rng(1).normal(65, 12, count).clip(18, 100).round()


@pytest.mark.parametrize("query", [table.Histogram, table.Pairs])
def test_no_record_moves_a_query_by_more_than_its_sensitivity(query):
    columns = {
        "plain": {"min": -3, "max": 7},
        "log": {"min": 0.01, "max": 50, "scale": "log"},
        "whole": {"min": 0, "max": 1, "integer": True},
        "narrow": {"min": 1e9, "max": 1e9 + 10},
        "only": {"values": ["a"]},
        "many": {"values": list("abcdefghijk")},
    }
    asked = query(study_of(columns))
    odd = [np.nan, np.inf, -np.inf, 3e38, -1, 0, 0.5, 1, 6.99, 7, 10, 49.9, 1e9, 1e-40]
    rows = torch.tensor(rng().choice(odd, (300, 7)), dtype=torch.float32)
    moves = torch.stack([asked.exact(row[None]) for row in rows])
    assert 0.8 * asked.sensitivity < moves.norm(dim=1).max() <= asked.sensitivity * (1 + 1e-12)
    assert torch.allclose(moves.sum(0), asked.exact(rows))


def test_a_skewed_value_in_wide_bounds_keeps_its_mean_and_quartiles():
    kinase = rng().lognormal(4.7, 0.7, 18_000).round()
    (_, drawn), _ = rows_of({"age": AGE, "ck": {"min": 0, "max": 20_000}}, [ages(18_000), kinase])
    assert drawn.mean() == pytest.approx(kinase.mean(), rel=0.06)
    assert np.quantile(drawn, [0.25, 0.5, 0.75]) == pytest.approx(
        np.quantile(kinase, [0.25, 0.5, 0.75]), abs=9
    )


def test_spikes_and_rare_flags_are_kept():
    hours = np.where(rng().random(50_000) < 0.45, 40, rng(2).uniform(1, 99, 50_000))
    columns = {"hours": {"min": 1, "max": 99}, "flag": {"min": 0, "max": 1, "integer": True}}
    (hours, flag), _ = rows_of(columns, [hours, np.arange(50_000) % 500 == 0], size=50_000)
    assert np.mean(hours == 40) == pytest.approx(0.45, abs=0.015)
    assert set(flag) == {0, 1}
    assert flag.mean() == pytest.approx(0.002, abs=0.001)


def test_no_number_is_a_missing_code_and_no_blank_is_invented():
    score = np.where(np.arange(10_000) % 10, rng().choice([5, 6, 7, 8, 10], 10_000), np.nan)
    columns = {"score": {"min": 0, "max": 10, "integer": True, "missing": [9]}}
    columns |= {f"q{index}": {"values": [1, 2, 3, 4]} for index in range(8)}
    (score, *answers), _ = rows_of(columns, [score, *rng().integers(0, 4, (8, 10_000))])
    assert not (score == 9).any()
    assert np.isnan(score).mean() == pytest.approx(0.1, abs=0.02)
    assert not np.isnan(answers).any()


def test_columns_go_together_as_in_the_records():
    shared, own = rng().normal(size=20_000), rng(1).normal(size=(4, 20_000))
    values = [50 + 8 * (shared + own[0]), np.exp(4 + (own[1] - shared) / 2), shared > 1, own[3] > 0]
    columns = {"a": {"min": 0, "max": 100}, "b": {"min": 0, "max": 3000}}
    drawn, _ = rows_of(columns | {name: {"values": [0, 1]} for name in "cd"}, values)
    assert spearmanr(drawn.T)[0] == pytest.approx(spearmanr(np.transpose(values))[0], abs=0.06)


def test_a_rare_category_keeps_its_risk():
    grade = rng().choice(4, 50_000, p=[0.85, 0.125, 0.017, 0.008])
    died = rng(2).random(50_000) < np.array([0.04, 0.1, 0.25, 0.55])[grade]
    (_, drawn), labels = rows_of({"age": AGE, "grade": {"values": [1, 2, 3, 4]}}, [ages(50_000), grade], died)
    assert labels[drawn == 3].mean() == pytest.approx(died[grade == 3].mean(), abs=0.1)


def test_each_record_has_the_same_weight_whatever_its_sites_noise():
    study = study_of({"age": AGE, "urea": {"min": 0, "max": 12}})
    young = tally_of(study, [np.full(9000, 30), np.full(9000, np.nan)], np.arange(9000) % 2)
    old = tally_of(study, [np.full(3000, 70), np.full(3000, 6)], np.arange(3000) % 2, epsilon=50, seed=1)
    age, urea = Population(study, Tally() + young + old).rows(10_000, rng())[0].T
    assert age.mean() == pytest.approx(40, abs=0.7)
    assert np.isnan(urea[age == 30]).mean() > 0.95 > 0.05 > np.isnan(urea[age == 70]).mean()


@pytest.mark.parametrize("epsilon", [0.001, 1000])
@pytest.mark.parametrize("columns", [{"age": AGE}, {"age": AGE, "only": {"values": ["a"]}}])
def test_an_empty_batch_gives_rows_within_the_bounds(columns, epsilon):
    for seed in range(4):
        (age, *_), _ = rows_of(columns, np.zeros((len(columns), 0)), size=50, epsilon=epsilon, seed=seed)
        assert not ((age < 18) | (age > 100)).any()
