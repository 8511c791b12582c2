"""A table's pool takes whatever a site may send, or refuses it."""

import json
from dataclasses import replace

import numpy as np
import pytest

from dpvger import InputError
from dpvger.base.devices import CPU
from dpvger.estimate.drift import findings_of
from dpvger.estimate.pool import Replay
from dpvger.learning.characteristics import characteristics
from dpvger.learning.explanation import explanation
from dpvger.learning.settings import ClassifierSettings
from dpvger.learning.synthesis import synthetic_records
from dpvger.learning.training import train_model
from dpvger.models.model import parse_model
from tests.dpvger.models.test_families import study_of as outcome_study
from tests.support import scored
from tests.support.tallies import moments_of, release_of

BATCH = scored.records(300)
GIVEN = (scored.STUDY, BATCH.values.T, BATCH.labels)


def forged(release, size, count, factor):
    random = np.random.default_rng(0)

    def change(own):
        arrays = {
            it: np.float32(size * random.choice([-1, 0, 1], each.shape)) for it, each in own.arrays.items()
        }
        noises = [
            it.model_copy(update={"noise_multiplier": it.noise_multiplier * factor}) for it in own.mechanisms
        ]
        return replace(own, count=count, arrays=arrays, mechanisms=tuple(noises))

    generators = {label: change(own) for label, own in release.generators.items()}
    return replace(release, generators=generators, joint=release.joint and change(release.joint))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("make", [release_of, moments_of])
@pytest.mark.parametrize(
    ("size", "count", "factor"),
    [(9e14, 1, 1e-9), (9e14, 10**10, 1), (0, 10**10, 1e-9), (1e3, -(10**10), 1e9)],
)
def test_no_numbers_that_pass_the_check_break_the_rows_the_cohort_or_the_findings(make, size, count, factor):
    replay = Replay(scored.STUDY)
    replay.check(release := forged(make(*GIVEN), size, count, factor), "a release")
    replay.add(release)
    age = synthetic_records(replay, 100).values[:, 0]
    assert not ((age < 0) | (age > 100)).any()
    found = [characteristics(replay.cohort, replay.sites), findings_of(replay, None)]
    assert json.loads(json.dumps(found, allow_nan=False)) == found


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda it: replace(it, arrays={name: own[1:] for name, own in it.arrays.items()}), "shapes"),
        (lambda it: replace(it, arrays={name: own * np.nan for name, own in it.arrays.items()}), "finite"),
        (lambda it: replace(it, mechanisms=()), "noise level"),
    ],
)
def test_a_malformed_histogram_or_pairs_is_refused(change, cause):
    made = release_of(*GIVEN)
    for release in (
        replace(made, joint=change(made.joint)),
        replace(made, generators=made.generators | {"ill": change(made.generators["ill"])}),
    ):
        with pytest.raises(InputError, match=cause):
            Replay(scored.STUDY).check(release, "a release")


def outcome_release(kind, size, seed=0):
    study, random = outcome_study(kind), np.random.default_rng(seed)
    ages, arms = random.uniform(0, 100, size), random.integers(3, size=size)
    times, ends = random.exponential(100 - ages / 2), random.exponential(150, size).clip(max=100.1)
    lives = np.c_[np.minimum(times, ends), times < ends]
    outcomes = lives if kind == "survival" else np.c_[random.gamma(3, 1 + ages / 30).clip(1, 60)]
    return study, outcomes, release_of(study, [ages, arms], outcomes, seed=seed)


def explained(study, release):
    replay = Replay(study)
    replay.check(release, "a release")
    replay.add(release)
    model = parse_model(train_model(replay, ClassifierSettings(), 0, CPU).to_bytes(), "the model")
    rows, found = synthetic_records(replay, 4000), explanation(model, replay)
    assert json.loads(json.dumps(found, allow_nan=False)) == found
    assert np.isfinite([*vars(model.forecast(rows.values)).values(), *rows.outcomes.T]).all()
    return model, rows


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:data.outcome.horizon")
@pytest.mark.parametrize("kind", ["survival", "number"])
@pytest.mark.parametrize(
    ("size", "count", "factor"),
    [(9e14, 1, 1e-9), (9e14, 10**10, 1), (0, 10**10, 1e-9), (1e3, -(10**10), 1e9)],
)
def test_no_numbers_that_pass_the_check_break_an_outcomes_model(kind, size, count, factor):
    study, _, release = outcome_release(kind, 300)
    explained(study, forged(release, size, count, factor))
    with pytest.raises(InputError, match="lacks the statistics"):
        Replay(study).check(replace(release, joint=None), "a release")


@pytest.mark.parametrize("kind", ["survival", "number"])
def test_an_empty_batch_places_no_probe_and_a_full_one_gives_rows_like_its_own(kind):
    study, _, release = outcome_release(kind, 0)
    assert explained(study, release)[0].probe == ()
    study, outcomes, release = outcome_release(kind, 8000)
    model, rows = explained(study, release)
    assert model.probe
    assert rows.outcomes.mean(0) == pytest.approx(outcomes.mean(0), rel=0.06)
    assert np.median(rows.outcomes[:, 0]) == pytest.approx(np.median(outcomes[:, 0]), rel=0.1)
