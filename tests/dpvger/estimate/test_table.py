"""A table's pool takes whatever a site may send, or refuses it."""

import json
from dataclasses import replace

import numpy as np
import pytest

from dpvger import InputError
from dpvger.estimate.drift import findings_of
from dpvger.estimate.pool import Replay
from dpvger.learning.characteristics import characteristics
from dpvger.learning.synthesis import synthetic_records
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
