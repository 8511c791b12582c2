"""The cohort table, against the same figures of the records and of the population that they came from."""

from collections import defaultdict

import numpy as np
import pytest
from scipy import stats

from dpvger.estimate.pool import Replay
from dpvger.learning.characteristics import characteristics, incomplete
from tests.support.tallies import moments_of, release_of, study_of

STUDY = study_of(
    {
        "age": {"min": 18, "max": 100},
        "ck": {"min": 0, "max": 20_000},
        "urea": {"min": 1, "max": 100, "scale": "log"},
        "visits": {"min": 0, "max": 30, "integer": True},
        "grade": {"values": ["I", "II", "III"]},
    }
)
GRADES = [0.8, 0.19, 0.01]
LAWS = {
    "age": stats.norm(60, 10),
    "ck": stats.lognorm(0.7, scale=110),
    "urea": stats.lognorm(0.4, scale=6),
    "visits": stats.poisson(3.3),
}


def patients(count, seed=0, lacking=0.3):
    random = np.random.default_rng(seed)
    values = [
        *(law.rvs(count, random_state=random) for law in LAWS.values()),
        random.choice(3, count, p=GRADES),
    ]
    values[2][random.random(count) < lacking] = np.nan
    return values, random.random(count) < 0.25


def cohort_of(*releases):
    replay = Replay(STUDY)
    for release in releases:
        replay.check(release, "a release")
        replay.add(release)
    return characteristics(replay.cohort, replay.sites)


def truths(group):
    """Pairs of a kind of figure, with the figure and the population's value."""
    columns = group["columns"]
    for name, law in LAWS.items():
        mean = ("geometric_mean", 6) if name == "urea" else ("mean", law.mean())
        for key, truth in (mean, ("lower_quartile", law.ppf(0.25)), ("median", law.median())):
            yield (name, key), columns[name][key], truth
    yield "missing", columns["urea"]["missing"], 0.3
    for (name, figure), truth in zip(columns["grade"]["shares"].items(), GRADES, strict=True):
        yield name, figure, truth


@pytest.mark.parametrize("epsilon", [1, 1000])
def test_intervals_cover_and_are_no_wider_than_they_need_be(epsilon):
    held = defaultdict(list)
    for seed in range(30):
        found = cohort_of(release_of(STUDY, *patients(8000, seed), epsilon, seed))
        for group in (found["overall"], *found["labels"].values()):
            for kind, figure, truth in truths(group):
                held[kind].append(figure["low"] <= truth <= figure["high"])
    assert min(map(np.mean, held.values())) >= 0.87
    exact = [held["age", "mean"], held["urea", "geometric_mean"], held["missing"], held["I"], held["II"]]
    assert 0.92 <= np.mean(exact) <= 0.98


def test_without_noise_the_figures_are_those_of_the_records():
    values, labels = patients(20_000)
    found = cohort_of(release_of(STUDY, values, labels, epsilon=1000))
    assert found["overall"]["records"]["value"] == pytest.approx(20_000, abs=2)
    columns, age = found["labels"]["yes"]["columns"], values[0][labels]
    assert list(columns["age"]["mean"].values()) == pytest.approx(
        [age.mean(), *stats.ttest_1samp(age, 0).confidence_interval()], abs=0.02
    )
    assert columns["age"]["upper_quartile"]["value"] == pytest.approx(np.quantile(age, 0.75), abs=0.5)
    assert columns["visits"]["median"] == {"value": 3, "low": 3, "high": 3}
    test = stats.binomtest(int((values[4][labels] == 1).sum()), len(age))
    wilson = [test.statistic, *test.proportion_ci(method="wilson")]
    assert list(columns["grade"]["shares"]["II"].values()) == pytest.approx(wilson, abs=3e-4)


def test_a_rare_labels_mean_is_far_nearer_the_truth_than_its_histogram_alone_could_put_it():
    errors, halves = [], []
    for seed in range(4):
        values, _ = patients(30_000, seed)
        labels = np.random.default_rng(seed).logistic(size=30_000) < (values[0] - 60) / 20 - 3.5
        found = cohort_of(release_of(STUDY, values, labels, seed=seed))["labels"]["yes"]["columns"]["age"][
            "mean"
        ]
        errors.append(abs(found["value"] - values[0][labels].mean()))
        halves.append((found["high"] - found["low"]) / 2)
    assert np.mean(errors) < 1 < np.mean(halves) / 4


def test_a_site_that_never_measures_a_column_has_no_figures_for_it():
    found = cohort_of(
        *(
            release_of(STUDY, *patients(6000, seed, lacking), seed=seed, site=site)
            for seed, (site, lacking) in enumerate({"a": 0, "b": 0, "c": 1}.items())
        )
    )
    urea = [each["columns"]["urea"] for each in found["sites"].values()]
    assert [each["missing"]["value"] for each in urea] == [0, 0, 1]
    assert (urea[2]["geometric_mean"], urea[2]["median"], incomplete(found)) == (None, None, ["urea"])
    assert found["overall"]["columns"]["urea"]["missing"]["value"] == pytest.approx(1 / 3, abs=0.02)
    assert urea[0]["median"]["value"] == pytest.approx(6, abs=0.3)


def test_releases_of_clipped_moments_pool_with_new_ones_and_have_no_intervals():
    (old, old_labels), (new, new_labels) = patients(9000, lacking=0.6), patients(3000, 1, lacking=0)
    old[0] += 12
    found = cohort_of(moments_of(STUDY, old, old_labels, site="old"), release_of(STUDY, new, new_labels))
    overall, sites = found["overall"]["columns"], found["sites"]
    assert overall["urea"]["missing"] == {"value": pytest.approx(0.45, abs=0.04), "low": None, "high": None}
    assert overall["age"]["mean"] is sites["old"]["columns"]["age"]["median"] is None
    assert (
        sites["site"]["columns"]["age"]["mean"]["low"] < 60 < sites["site"]["columns"]["age"]["mean"]["high"]
    )
