"""Models that follow recent rounds, and predictions that follow a site's prevalence."""

import numpy as np
import pytest

import dpvger
from dpvger.encoders.choice import encoder_of
from dpvger.estimate.pool import recent_replay
from dpvger.learning.predictions import own_prevalence, parse_prevalence, with_prevalence
from dpvger.models.model import parse_model
from dpvger.models.scores import scores
from tests.support.scored import STUDY, THREE, model_bytes, records, release


def pooled(releases, half_life, study):
    return recent_replay(study, [it.header for it in releases], releases, half_life)


def lab_means(replay):
    encoder = encoder_of(replay.study)
    return {it: encoder.decode(own.mean[None].float())[0, 1] for it, own in replay.gaussians().items()}


@pytest.mark.parametrize("encoder", ["table", "curves"])
@pytest.mark.parametrize("declared", [THREE.labels, THREE.labels[:2]], ids=["empty", "undeclared"])
def test_recent_rounds_count_most_and_a_label_that_stopped_arriving_is_kept(encoder, declared):
    study = dpvger.Study(name="scored", data=THREE.data, encoder=encoder)
    early = [release(records(3000, at, (0.4, 0.3, 0.3)), study=study, round=at) for at in range(1, 5)]
    late = [
        release(records(2100, at, (0.7, 0.3), lab=0.5), study=study, round=at, labels=declared)
        for at in range(5, 13)
    ]
    recent, even = pooled(early + late, 1, study), pooled(early + late, 1e9, study)
    assert lab_means(recent) == pytest.approx({"well": 2, "ill": 2.5, "worse": 6}, abs=0.3)
    assert lab_means(even)["ill"] > 3.2
    assert recent.counts["ill"] / recent.counts["well"] == pytest.approx(3 / 7, abs=0.05)
    assert recent.counts["worse"] > 0.2 * recent.counts["well"]


def test_a_model_that_favours_recent_rounds_follows_a_change():
    made = [release(records(3000, at, lab=1 if at < 7 else 0.5), round=at) for at in range(1, 11)]
    now = records(2000, lab=0.5)
    models = (
        dpvger.train(made, half_life=it, classifier={"kind": "network", "steps": 60}) for it in (None, 0.5)
    )
    even, recent = (scores(each.predict_values(now.values), now.labels)["brier"] for each in models)
    assert recent < even - 0.02
    with pytest.raises(dpvger.InputError, match="half_life"):
        dpvger.train(made, half_life=0)


def test_a_label_too_rare_to_age_keeps_its_prevalence():
    made = [release(records(1000, at, (0.98, 0.02)), round=at) for at in range(1, 25)]
    counts = pooled(made, 1, STUDY).counts
    assert counts["ill"] / counts["well"] == pytest.approx(0.02, abs=0.012)


def test_predictions_are_calibrated_to_the_prevalence_of_a_site_s_own_releases():
    model, batch = parse_model(model_bytes(), ""), records(5000, shares=(0.9, 0.1))
    own = with_prevalence(model, own_prevalence(model, [release(batch).header], "north"))
    shared, local = (each.predict_values(batch.values).probabilities[:, 1].mean() for each in (model, own))
    assert shared > 0.2
    assert local == pytest.approx(0.1, abs=0.015)
    with pytest.raises(dpvger.InputError, match="north: has no plain release"):
        own_prevalence(model, [], "north")


def test_labels_that_are_not_given_share_the_rest():
    model = with_prevalence(parse_model(model_bytes(THREE), ""), parse_prevalence(["worse = 50%"]))
    blank = model.predict_values(np.full((1, 3), np.nan, np.float32)).probabilities[0]
    assert blank == pytest.approx([0.35, 0.15, 0.5])


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (["0.2"], "not understood"),
        (["ill=x"], "not understood"),
        (["ill=0.1", "ill=0.2"], "not understood"),
        (["il=0.2"], "no label 'il'"),
        (["ill=20"], "no share"),
        (["ill=nan"], "no share"),
        (["ill=0.2", "well=0.2"], "add up to 0.4"),
    ],
)
def test_a_prevalence_that_cannot_be_is_refused(given, cause):
    with pytest.raises(dpvger.InputError, match=cause):
        with_prevalence(parse_model(model_bytes(), ""), parse_prevalence(given))
