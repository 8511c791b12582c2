"""Times to an event and numbers, from releases to a model, its explanation and its scores."""

from functools import cache

import numpy as np
import pytest
from scipy import stats

from benchmarks.effects import Kind, Numbers, Times
from dpvger import InputError, Study
from dpvger.base.devices import CPU
from dpvger.estimate.pool import Replay
from dpvger.learning.explanation import explanation
from dpvger.learning.settings import ClassifierSettings
from dpvger.learning.training import train_model
from dpvger.models.families import family_of
from dpvger.models.life_table import LifeTable
from dpvger.models.marginals import Tally
from dpvger.models.model import parse_model
from dpvger.models.outcome_scores import c_index, kaplan_meier, outcome_scores
from dpvger.studies.schema import Number, Survival
from tests.support.tallies import release_of

SURVIVAL = Survival(kind="survival", time="t", event="e", horizon=20, group="arm")
GIVEN = {"columns": 6, "rows": 12_000, "differing": True, "epsilon": 8}
PLAIN, SUMMED = (
    GIVEN | {"rounds": 1, "sites": 1, "every": None, "differing": False},
    GIVEN | {"rounds": 3, "every": 1},
)
KINDS = {
    "times, plain": Kind(**PLAIN, outcome=0.5, censoring=1),
    "times, summed": Kind(**SUMMED, outcome=0.5, censoring=2),
    "number, plain": Kind(**PLAIN, errors="normal"),
    "number, summed": Kind(**SUMMED, errors="skewed"),
}


@cache
def fitted(name):
    table = (Numbers if KINDS[name].errors else Times)(KINDS[name], 0)
    return table, *table.fitted()


@pytest.mark.parametrize("name", KINDS)
def test_effects_and_forecasts_are_near_those_of_the_pooled_records(name):
    table, model, explained = fitted(name)
    _, best, value, low, high, pooled, half = np.array([each[1:] for each in table.ratios(explained)]).T
    assert np.mean((low <= best) & (best <= high)) > 0.8
    assert 0.9 < np.median((high - low) / 2 / half) < 2
    assert np.median(np.abs(value - pooled) / half) < 1
    found = table.judged(model, explained)
    assert found["slope"] == pytest.approx(1, abs=0.1)
    assert found["risks covered"] > 0.8 if "times" in name else 0.92 < found["risks covered"] < 0.97
    assert found.get("bands cover", 1) > 0.8


def test_a_stored_model_gives_the_risk_by_any_time_up_to_its_horizon():
    table, model, explained = fitted("times, plain")
    model, values = parse_model(model.to_bytes(), "the model"), table.test.values
    for at in 150, 500, 1000:
        truth = 1 - (1 - table.risks) ** ((at / 1000) ** 1.5)
        assert np.abs(model.forecast(values, at).value - truth).mean() < 0.1 * truth.mean()
    assert explained["survival"][-1]["at"] == 1000
    assert explained["survival"][-1]["value"] == pytest.approx(1 - table.risks.mean(), abs=0.02)
    for at in 0, 1001, np.nan:
        with pytest.raises(InputError, match="up to the horizon, 1000"):
            model.forecast(values, at)


def test_a_numbers_interval_widens_where_its_errors_do():
    table, model, _ = fitted("number, summed")
    forecast, truth, drug = (
        model.forecast(table.test.values),
        table.test.outcomes[:, 0],
        table.test.values[:, -1],
    )
    for rows in drug == 0, drug == 1:
        assert np.mean(((forecast.low <= truth) & (truth <= forecast.high))[rows]) == pytest.approx(
            0.95, abs=0.03
        )


def one_release(outcome, outcomes, arms):
    study = Study(
        name="table", data={"outcome": outcome, "columns": {"arm": {"values": [0, 1]}}}, encoder="curves"
    )
    (replay := Replay(study)).add(release_of(study, [arms], outcomes))
    model = train_model(replay, ClassifierSettings(), 0, CPU)
    return parse_model(model.to_bytes(), "the model"), explanation(model, replay)


@pytest.mark.parametrize(("horizon", "shape", "at"), [(30, 1, 3), (5, 1, 1), (3650, 0.4, 7)])
def test_whole_times_and_early_events_give_the_true_risk(horizon, shape, at):
    random, scale = np.random.default_rng(0), 3 if shape == 1 else 3000
    arms = random.integers(2, size=20_000)
    times = np.ceil(scale * random.exponential(1 + arms) ** (1 / shape))
    outcome = {"kind": "survival", "time": "t", "event": "e", "horizon": horizon}
    model, _ = one_release(outcome, np.c_[times.clip(max=horizon), times <= horizon], arms)
    found, truth = (
        model.forecast(np.float32([[0], [1]]), at),
        -np.expm1(-((at / scale) ** shape) / np.array([1, 2])),
    )
    assert found.value == pytest.approx(truth, rel=0.05 if shape == 1 else 0.15)
    assert ((found.low < truth) & (truth < found.high)).all()


def test_a_risk_beyond_all_follow_up_has_no_upper_end():
    random = np.random.default_rng(0)
    times, ends = 10 * random.weibull(2, 8000), random.uniform(0, 6, 8000)
    with pytest.warns(UserWarning, match="nearer horizon"):
        model, _ = one_release(
            SURVIVAL, np.c_[np.minimum(times, ends), times < ends], random.integers(2, size=8000)
        )
    early, late = (model.forecast(np.float32([[0]]), at) for at in (4, 20))
    assert early.low < 0.148 < early.high < 0.25
    assert late.low < 0.982 < late.high == 1


def test_rare_large_numbers_count_in_full():
    random = np.random.default_rng(0)
    arms = random.integers(2, size=20_000)
    stays = np.where(random.random(20_000) < 0.03 + 0.03 * arms, 75, random.poisson(2, 20_000))
    model, explained = one_release(
        {"kind": "number", "column": "y", "min": 0, "max": 100}, stays[:, None], arms
    )
    effect = explained["effects"]["arm"]["points"][1]
    assert 1 < effect["low"] < stays[arms == 1].mean() - stays[arms == 0].mean() < effect["high"]
    assert model.forecast(np.float32([[0], [1]])).value.mean() == pytest.approx(stays.mean(), rel=0.05)


def lives(size, seed=0):
    random = np.random.default_rng(seed)
    risks = random.random(size).round(1)
    times, ends = (
        np.ceil(random.exponential(8 / (0.3 + risks))),
        np.ceil(random.exponential(25, size)).clip(max=20),
    )
    return risks, np.c_[np.minimum(times, ends), times <= ends].astype(np.float32)


def reference_curve(outcomes):
    return stats.ecdf(stats.CensoredData.right_censored(outcomes[:, 0], outcomes[:, 1] == 0)).sf


@pytest.mark.parametrize(("sigma", "gap"), [(1e-3, 0.006), (12, 0.03)])
def test_a_life_table_gives_kaplan_meiers_curves_within_bands_that_cover(sigma, gap):
    data = {"outcome": SURVIVAL, "columns": {"arm": {"values": ["low", "high", "unseen"]}}}
    family, random = family_of(Study(name="table", data=data, encoder="curves")), np.random.default_rng(0)
    arms = random.integers(2, size=8000)
    times, ends = random.weibull(0.8, 8000) * (30 - 20 * arms), random.uniform(0, 40, 8000).clip(max=20)
    outcomes, inside, gaps = np.c_[np.minimum(times, ends), times < ends], [], []
    exact = family.table(arms[:, None], outcomes).ravel()
    truths = [reference_curve(outcomes[it]).evaluate(family.ends) for it in (arms < 2, arms == 0, arms == 1)]
    for _ in range(6):
        noisy = Tally({"all": np.array([8000, 1])}, 0, 0, random.normal(exact, sigma), sigma**2)
        *curves, unseen = (each.curve().T for each in LifeTable.all_of(family, noisy))
        gaps += [np.abs(value - it).max() for (value, _, _), it in zip(curves, truths, strict=True)]
        inside += [(low <= it) & (it <= high) for (_, low, high), it in zip(curves, truths, strict=True)]
        assert unseen[2, -1] - unseen[1, -1] > 0.8
    assert np.mean(gaps) < gap
    assert np.mean(inside) > 0.93


def test_the_scores_of_times_agree_with_their_definitions():
    risks, outcomes = lives(400)
    times, events = outcomes.T
    first = (events[:, None] == 1) & ((times[:, None] < times) | (times[:, None] == times) & (events == 0))
    found = outcome_scores(SURVIVAL, risks, outcomes)
    assert found["c_index"] == pytest.approx(((np.sign(risks[:, None] - risks) + 1) / 2)[first].mean())
    curve = [each.value for each in kaplan_meier(outcomes, [0.5, 3, 7.5, 20])]
    assert curve == pytest.approx(reference_curve(outcomes).evaluate([0.5, 3, 7.5, 20]))
    assert found["observed"] == pytest.approx(1 - curve[-1])
    assert sum(each["records"] for each in found["calibration"]) == 400
    others = [c_index(*lives(400, seed)).value for seed in range(100)]
    assert np.ptp(found["intervals"]["c_index"]) / 2 / 1.96 == pytest.approx(np.std(others), rel=0.2)


def test_true_risks_have_a_slope_of_1_and_the_brier_score_of_the_uncensored():
    random = np.random.default_rng(0)
    hazards = random.lognormal(-3.3, 0.8, 20_000)
    times, ends = random.exponential(1 / hazards), random.exponential(20, 20_000).clip(max=20)
    risks = -np.expm1(-20 * hazards)
    found = outcome_scores(SURVIVAL, risks, np.c_[np.minimum(times, ends), times < ends])
    assert found["calibration_slope"] == pytest.approx(1, abs=0.04)
    assert found["brier"] == pytest.approx(np.mean(risks * (1 - risks)), abs=0.006)
    assert found["observed"] == pytest.approx(found["expected"], abs=0.01)


def test_a_number_is_scored_on_its_scale():
    random, outcome = (
        np.random.default_rng(0),
        Number(kind="number", column="y", min=0.01, max=1e3, scale="log"),
    )
    logs = random.normal(size=500)
    truth = 0.8 * logs + random.normal(0.2, 0.5, 500)
    found = outcome_scores(outcome, np.exp(logs), np.exp(truth)[:, None])
    assert found["r2"] == pytest.approx(1 - np.mean((truth - logs) ** 2) / truth.var())
    assert found["calibration_slope"] == pytest.approx(stats.linregress(logs, truth).slope)


@pytest.mark.parametrize("size", [0, 1, 5])
def test_records_that_define_no_score_give_none(size):
    number = Number(kind="number", column="y", min=0, max=9)
    assert outcome_scores(SURVIVAL, np.full(size, 0.5), np.tile([3.0, 0], (size, 1)))["c_index"] is None
    assert outcome_scores(number, np.ones(size), np.ones((size, 1)))["r2"] is None
