"""What the server makes of releases: private scores, the drift alarm and implausible releases."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

from dpvger import Budget
from dpvger.estimate import private_scores, score_bootstrap
from dpvger.estimate.drift import findings_of
from dpvger.estimate.pool import Replay, recent_replay
from dpvger.estimate.score_bootstrap import OfClasses, Tally
from dpvger.estimate.summaries import summary_of
from dpvger.models.model import parse_model
from dpvger.models.scores import auc, scores
from dpvger.studies.evaluation import Binning
from dpvger.studies.records import joined
from tests.support.scored import EVALUATION, GROUPED, STUDY, THREE, model_bytes, records, release
from tests.support.tallies import moments_of

MODEL = model_bytes()
LAVISH = Budget(epsilon=100, delta=1e-6)


def found_in(releases, evaluation=None, study=STUDY):
    return findings_of(recent_replay(study, [], releases, None), evaluation)


def covers(estimate, value):
    return estimate["conclusive"] and estimate["low"] <= value <= estimate["high"]


def test_with_little_noise_the_private_scores_are_the_exact_ones():
    batches = [records(4000, seed) for seed in (1, 2)]
    made = [release(it, MODEL, GROUPED, round=at, budget=LAVISH) for at, it in enumerate(batches, 2)]
    found, every = found_in(made, GROUPED)["private_scores"], joined(STUDY.data, batches)
    old = every.take(every.values[:, 0] >= 60)
    assert (found["subgroups"][2]["column"], found["subgroups"][2]["group"]) == ("age", "60 or more")
    for private, batch in ((found, every), (found["rounds"][1], batches[1]), (found["subgroups"][2], old)):
        prediction = parse_model(MODEL, "").predict_values(batch.values)
        exact, chances = scores(prediction, batch.labels), prediction.probabilities[:, 1]
        assert private["records"] == pytest.approx(len(batch), abs=5)
        for key in ("accuracy", "auc", "brier"):
            assert private[key]["value"] == pytest.approx(exact[key], abs=0.007)
            assert covers(private[key], exact[key])
        for point in private["net_benefit"][:12]:
            at = point["threshold"]
            benefit = np.mean((chances >= at) * np.where(batch.labels, 1, -at / (1 - at)))
            assert point["model"]["value"] == pytest.approx(benefit, abs=0.012)
        for point in private["roc"][2:]:
            cut = np.quantile(chances[batch.labels == 0], 1 - point["false"])
            assert point["true"]["value"] == pytest.approx(
                (chances[batch.labels == 1] > cut).mean(), abs=0.04
            )
        assert all(abs(it["forecast"] - it["observed"]["value"]) < 0.04 for it in private["calibration"])


def test_a_model_that_overstates_risk_shows_in_the_calibration():
    made = release(records(4000, shares=(0.9, 0.1)), MODEL, budget=LAVISH)
    found = found_in([made], EVALUATION)["private_scores"]
    assert all(each["observed"]["high"] < each["forecast"] for each in found["calibration"])
    assert found["ece"]["low"] > 0.1


def test_scores_are_of_the_outcome_when_it_is_the_first_label():
    study, batch = STUDY.model_copy(update={"positive": "well"}), records(8000)
    model = model_bytes(study.model_copy(update={"threshold": {"well": 0.8}}), log_odds=[-1.1, 1.0])
    found = found_in([release(batch, model, budget=LAVISH)], EVALUATION, study)["private_scores"]
    risks, well = parse_model(model, "").predict_values(batch.values).probabilities[:, 0], batch.labels == 0
    assert found["prevalence"]["value"] == pytest.approx(well.mean(), abs=0.002)
    assert found["accuracy"]["value"] == pytest.approx(np.mean((risks >= 0.8) == well), abs=0.002)
    assert found["auc"]["value"] == pytest.approx(auc(risks, well), abs=0.007)
    for point in found["net_benefit"][:17]:
        at = point["threshold"]
        benefit = np.mean((risks >= at) * np.where(well, 1, -at / (1 - at)))
        assert point["model"]["value"] == pytest.approx(benefit, abs=0.012)
    assert np.mean([each["forecast"] for each in found["calibration"]]) == pytest.approx(0.7, abs=0.03)


def test_three_labels_get_an_accuracy_and_an_auc():
    batch, model = records(6000, shares=(7 / 13, 3 / 13, 3 / 13)), model_bytes(THREE, log_odds=[-0.8, 1.2])
    found = found_in([release(batch, model, study=THREE, budget=LAVISH)], EVALUATION, THREE)["private_scores"]
    exact = scores(parse_model(model, "").predict_values(batch.values), batch.labels)
    assert found["accuracy"]["value"] == pytest.approx(exact["accuracy"], abs=0.002)
    assert found["auc"]["value"] == pytest.approx(exact["auc"], abs=0.025)
    assert found["ece"]["value"] < 0.03
    assert found["net_benefit"] == []


def test_too_few_records_or_none_scored_say_so():
    few = found_in([release(records(40), MODEL)], EVALUATION)["private_scores"]
    assert (few["auc"]["conclusive"], few["auc"]["low"], few["auc"]["high"]) == (False, 0, 1)
    assert "noise is too large" in few["note"]
    none = found_in([release(records(40))], EVALUATION)["private_scores"]
    assert none["auc"]["value"] is None
    assert "No site has scored" in none["note"]


@pytest.mark.slow
@pytest.mark.parametrize(("size", "sigma"), [(3000, 30), (400, 0.1)], ids=["noise", "sampling"])
def test_the_interval_of_the_auc_covers_the_population_s_and_is_not_much_too_wide(size, sigma, monkeypatch):
    monkeypatch.setattr(score_bootstrap, "DRAWS", 200)
    random = np.random.default_rng(0)
    binning = Binning(model="0" * 64, labels=2, known=STUDY.labels, centre=-1, spread=1.1)
    truth, found = (
        auc(np.r_[random.normal(size=10**5), random.normal(1, size=10**5)], np.arange(2e5) >= 1e5),
        [],
    )
    for _ in range(60):
        labels = random.random(size) < 0.25
        bins = np.searchsorted(binning.edges(4), expit(random.normal(labels - 1.5)))
        cells = np.array([[np.bincount(bins[labels == it], minlength=5)] for it in (0, 1)])
        found.append(
            OfClasses(STUDY, [Tally(binning, random.normal(cells, sigma), np.full(2, sigma**2))]).scores()[
                "auc"
            ]
        )
    assert np.mean([covers(each, truth) for each in found]) >= 0.88
    assert np.mean([each["high"] - each["low"] for each in found]) < 5 * np.std([it["value"] for it in found])


@pytest.mark.parametrize("study", [STUDY, THREE])
def test_no_histogram_that_a_site_may_send_breaks_the_results(study):
    random, made = np.random.default_rng(0), release(records(50), model_bytes(study), study=study)
    for size, centre, spread, cut in ((1e10, 20, 10, 1e-300), (1e10, -20, 0.001, 1 - 1e-16), (0, 0, 10, 0.5)):
        receipt = made.header.scores
        binning = receipt.binning.model_copy(update={"centre": centre, "spread": spread, "cut": cut})
        summary = replace(
            summary_of(made, Replay(study).directions),
            receipt=receipt.model_copy(update={"binning": binning}),
            cells={it: size * random.choice([-1, 0, 1], own.shape) for it, own in made.scores.items()},
        )
        found = private_scores.private_scores(study, EVALUATION, [summary])[0]
        assert json.loads(json.dumps(found, allow_nan=False))["auc"]["low"] >= 0


@pytest.fixture(scope="module")
def steady():
    """Sites that differ in prevalence and in their laboratory, and one that misses a round."""
    sites = {"a": ((0.7, 0.3), 1), "b": ((0.5, 0.5), 1.1), "c": ((0.8, 0.2), 0.9)}
    return [
        release(records(1000, 10 * round + at, shares, lab), MODEL, site=site, round=round)
        for round in range(1, 6)
        for at, (site, (shares, lab)) in enumerate(sites.items())
        if (site, round) != ("b", 4)
    ]


def test_sites_that_differ_but_do_not_change_raise_nothing(steady):
    found = found_in(steady, EVALUATION)
    assert (found["drift"], found["implausible"]) == ([], [])
    assert found == found_in(steady[::-1], EVALUATION)


def test_a_unit_that_changes_at_one_site_is_named_once_and_its_releases_are_flagged(steady):
    later = [release(records(1000, round, lab=2.5), site="a", round=round) for round in (6, 7)]
    found = found_in(steady + later)
    [alarm] = [each for each in found["drift"] if each["what"] == "lab"]
    assert (alarm["round"], alarm["text"]) == (6, "The mean of lab rose from round 6 at a.")
    assert [(it["site"], it["round"], it["column"]) for it in found["implausible"]] == [
        ("a", 6, "lab"),
        ("a", 7, "lab"),
    ]


def test_a_change_within_a_long_share_is_dated_by_its_rounds_beside_a_site_that_sends_every_round():
    sizes = {1: 1, 2: 1, 4: 2, 8: 4, 16: 4}
    batches = {round: records(500 * size, round) for round, size in sizes.items()}
    batches[16] = joined(STUDY.data, [batches[16], records(2000, 17, lab=2.5)])
    made = [release(own, site="a", round=round) for round, own in batches.items()]
    made += [release(records(200, 20 + round), site="b", round=round) for round in range(12, 17)]
    [alarm] = [each for each in found_in(made)["drift"] if each["what"] == "lab"]
    assert (alarm["round"], alarm["since"]) == (16, 9)
    assert alarm["text"] == "The mean of lab rose from some time in rounds 9 to 16 at a."


@pytest.mark.parametrize(("outcome", "way"), [("ill", "rose"), ("well", "fell")])
def test_a_change_in_prevalence_is_the_outcome_s_and_moves_no_column(steady, outcome, way):
    made = [*steady, release(records(1000, shares=(0.4, 0.6)), site="a", round=6)]
    found = found_in(made, study=STUDY.model_copy(update={"positive": outcome}))
    assert [(each["kind"], each["what"]) for each in found["drift"]] == [("prevalence", outcome)]
    assert way in found["drift"][0]["text"]


def test_a_model_that_gets_worse_raises_the_alarm_and_one_that_gets_better_does_not():
    blind = model_bytes(weights=np.zeros)
    for models, expected in (([MODEL, MODEL, blind], ["auc"]), ([blind, blind, MODEL], [])):
        made = [release(records(3000, at), model, round=at) for at, model in enumerate(models, 1)]
        assert [
            it["what"] for it in found_in(made, EVALUATION)["drift"] if it["what"] != "accuracy"
        ] == expected


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda it: replace(it, count=-900), "below zero"),
        (
            lambda it: replace(it, arrays=it.arrays | {"histogram": it.arrays["histogram"] + 1e4}),
            "histogram is larger",
        ),
    ],
)
def test_a_release_that_contradicts_its_receipt_is_flagged(steady, change, cause):
    forged = replace(steady[0], generators={it: change(own) for it, own in steady[0].generators.items()})
    [flag] = found_in([forged])["implausible"]
    assert cause in flag["text"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda it: replace(it, count=it.count + 900), "two counts differ"),
        (lambda it: replace(it, arrays=it.arrays | {"sum": it.arrays["sum"] + 1e4}), "sum is larger"),
    ],
)
def test_so_is_one_of_moments(change, cause):
    made = moments_of(STUDY, records(500).values.T, records(500).labels)
    [flag] = found_in([replace(made, generators={"ill": change(made.generators["ill"])})])["implausible"]
    assert cause in flag["text"]


def test_a_site_that_seldom_measures_a_column_has_no_implausible_mean():
    batches = {site: records(20_000, at, lab=0.3) for at, site in enumerate("abc")}
    batches["c"].values[1000:, 1] = np.nan
    assert found_in([release(own, site=site) for site, own in batches.items()])["implausible"] == []
