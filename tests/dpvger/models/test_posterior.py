"""The regression from scores, against a known truth and against fits without privacy."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import dpvger
from benchmarks.effects import Kind, Table, study
from dpvger.estimate.pool import Replay
from dpvger.learning.explanation import explanation
from dpvger.models.classifiers import Network
from dpvger.release import parse_release
from server.scenarios.noise_forecast import interval_widths
from tests.support.tallies import release_of, study_of

COLUMNS = {"age": {"min": 20, "max": 100, "typical": 60}, "flag": {"values": [0, 1]}}
WEIGHTS = np.array([[0, 0.9, -0.6, 0.3], [0, 0, 1.0, -0.8], [0, -0.5, -1.0, 0.2]])


def patients(count, labels=4, seed=0):
    random = np.random.default_rng(seed)
    age = random.normal(60, 10, count)
    values = np.c_[age, random.logistic(size=count) < (age - 65) / 10]
    chances = softmax(np.c_[(age - 60) / 10, values[:, 1], np.ones(count)] @ WEIGHTS[:, :labels], 1)
    return values, (chances.cumsum(1) < random.random((count, 1))).sum(1), chances


def rounds(studies, declared, epsilon=3, count=6000):
    """One site, which holds each round's model in the next. A round brings only its `declared` labels."""
    made, probe = [], ()
    for index, (own, names) in enumerate(zip(studies, declared, strict=True)):
        values, labels, _ = patients(count, len(studies[-1].labels), index)
        kept = labels < len(own.labels)
        given = {"seed": index, "round": index + 1, "probe": probe, "declared": tuple(names)}
        made.append(release_of(own, values[kept].T, labels[kept], epsilon, **given))
        probe = (model := dpvger.train(made, study=own)).probe
    return model, made


def flag_ratios(model, made):
    replay = Replay(model.study)
    for release in made:
        replay.add(release)
    found = explanation(model, replay)["odds_ratios"].values()
    return np.log([[own["flag"]["points"][1][key] for key in ("value", "low", "high")] for own in found]).T


def test_with_little_noise_figures_and_widths_are_those_of_the_pooled_fit():
    for kind in Kind(5, 12_000, 0.15, 2, 4, 1, 1000, True), Kind(5, 12_000, 0.15, 2, 1, None, 1000, True):
        found = study(kind, [1])
        assert found["apart"] < 0.6
        assert 0.95 < found["width"] < 1.2
        assert found["auc lost"] < 0.005


@pytest.mark.slow
def test_intervals_cover_and_a_harmless_drug_looks_harmless():
    found = study(Kind(columns=6, rows=30_000, rounds=8, sites=4), range(100, 106))
    assert min(found["covered"], found["risks covered"]) > 0.88
    assert found["drug"] == pytest.approx(1, abs=0.08)
    assert found["width"] < 2.2
    assert 0.9 < found["slope"] < 1.15


def test_the_planner_forecasts_an_intervals_width():
    table = Table(Kind(columns=6, rows=20_000, outcome=0.2, rounds=4), 0)
    totals = dict(zip(table.study.labels, np.bincount(table.arrivals.records.labels), strict=True))
    private, exact = np.log(interval_widths(table.scenario, table.study, totals))
    *_, low, high, _, half = next(it for it in table.ratios(table.fitted()[1]) if it[0][0] == "flag3")
    assert private / exact == pytest.approx((high - low) / 2 / half, rel=0.15)
    assert exact == pytest.approx(1.96 * np.sqrt(2 * (2 / totals["no"] + 2 / totals["yes"])), rel=0.001)


@pytest.mark.parametrize("epsilon", [0.03, 0.1, 0.3])
def test_under_heavy_noise_the_model_is_no_worse_than_its_prevalence(epsilon):
    for seed in range(3):
        table = Table(Kind(5, 2000, 0.3, sites=12, rounds=1, every=None, epsilon=epsilon), seed)
        risks, ill = (
            table.fitted()[0].predict_values(table.test.values).probabilities[:, 1],
            table.test.labels,
        )
        assert log_loss(ill, risks) < 1.03 * log_loss(ill, np.full(len(ill), risks.mean()))


def test_four_labels_get_the_effects_and_errors_of_a_multinomial_regression():
    four = study_of(COLUMNS, "abcd")
    model, made = rounds([four] * 3, ["abcd"] * 3, epsilon=100)
    assert [{"score", "moments"} & each.joint.arrays.keys() for each in made[1:]] == [{"score"}] * 2
    values, labels, _ = map(np.concatenate, zip(*(patients(6000, 4, seed) for seed in range(3)), strict=True))
    pooled = LogisticRegression(C=1e6).fit((values - [60, 0]) / [10, 1], labels).coef_[:, 1]
    value, low, high = flag_ratios(model, made)
    assert value == pytest.approx(pooled[1:] - pooled[0], abs=0.03)
    cells = np.array([np.bincount(labels[values[:, 1] == it]) for it in (0, 1)])
    crude = 1.96 * np.sqrt((1 / cells[:, :1] + 1 / cells[:, 1:]).sum(0))  # Woolf's, which ignores age.
    assert (high - low) / 2 == pytest.approx(1.1 * crude, rel=0.12)


@pytest.mark.parametrize(
    ("known", "declared"),
    [
        ([4] * 4, ["a", "b", "c", "d"]),
        ([4] * 4, ["ab", "cd", "abcd", "abcd"]),
        ([4] * 3, ["abcd", "abcd", "c"]),
        ([2, 2, 4, 4], ["ab", "ab", "abcd", "abcd"]),
    ],
)
def test_labels_that_come_and_go_are_told_apart(known, declared):
    model, made = rounds([study_of(COLUMNS, "abcd"[:size]) for size in known], declared, count=12_000)
    values, _, chances = patients(2000, seed=9)
    chances *= [sum(label in each for each in declared) for label in "abcd"]
    found = model.predict_values(np.float32(values)).probabilities
    assert np.abs(found - chances / chances.sum(1, keepdims=True)).mean() < 0.015
    value, low, high = flag_ratios(model, made)
    assert (np.abs(value - WEIGHTS[1, 1:]) < 0.75 * (high - low)).all()
    assert (high - low).max() < 0.8


def test_stale_weights_do_no_harm_and_hostile_ones_break_nothing():
    two = study_of(COLUMNS, "ab")
    model, made = rounds([two], ["ab"])
    values, labels, chances = patients(20_000, 2, 5)
    stale = np.r_[model.probe[:-7], np.negative(model.probe[-7:])]
    hostile = np.random.default_rng(0).uniform(-1e12, 1e12, len(stale))
    for probe, error in (stale, 0.012), (hostile, 0.5):
        later = dpvger.train([*made, release_of(two, values.T, labels, 3, round=2, probe=tuple(probe))])
        assert np.abs(later.predict_values(np.float32(values)).probabilities - chances).mean() < error


def test_a_score_without_its_probe_or_one_of_its_labels_is_refused():
    two = study_of(COLUMNS, "ab")
    release = parse_release(rounds([two] * 2, ["ab"] * 2, count=500)[1][1].data, "the release")
    short = replace(release.joint, arrays=release.joint.arrays | {"centre": np.ones(3, "<f4")})
    for wrong in replace(release, joint=short), replace(release, generators={"a": release.generators["a"]}):
        with pytest.raises(dpvger.InputError, match="cannot be used"):
            Replay(two).check(wrong, "the release")


def test_a_regression_too_large_to_measure_leaves_the_budget_to_the_histograms():
    wide = study_of({"code": {"values": list(range(40))}}, [f"l{it}" for it in range(30)])
    labels = np.arange(9000) % 30
    release = release_of(wide, [labels], labels)
    assert release.joint is None
    spent = sum(each.noise_multiplier**-2 for each in release.generators["l0"].mechanisms)
    assert spent == pytest.approx(0.2367**2, rel=0.01)
    model = dpvger.train([release])
    assert isinstance(model.network, Network)
    assert np.mean(model.predict_values(np.float32(labels[:30, None])).choices == labels[:30]) > 0.9


def test_releases_of_clipped_moments_train_the_model_and_stay_out_of_its_intervals(monkeypatch):
    two, (values, labels, chances) = study_of(COLUMNS, "ab"), patients(20_000, 2)
    with monkeypatch.context() as patch:
        patch.setattr("dpvger.measure.table.tallied", lambda study: False)
        old = release_of(two, values.T, labels, site="old")
    assert "moment" in old.generators["a"].arrays
    values, labels, chances = patients(1000, 2, 1)
    new = release_of(two, values.T, labels, 3)
    for made in [old], [old, new]:
        model = dpvger.train(made)
        assert np.abs(model.predict_values(np.float32(values)).probabilities - chances).mean() < 0.03
        assert not model.intervals
    with_old, alone = (flag_ratios(dpvger.train(made), made) for made in ([old, new], [new]))
    assert with_old == pytest.approx(alone, abs=0.1)
