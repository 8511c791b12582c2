"""A simulation with private scores, from its scenario to its results and report."""

import hashlib
import json
import re

import pandas as pd
import pytest
import yaml
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import dpvger
from dpvger.estimate.drift import findings_of
from dpvger.learning.predictions import with_prevalence
from dpvger.privacy.accounting import composed_mu, gaussian_mu
from server.operate.new_server import study_of_run
from server.scenarios.scenario import load_scenario
from server.scenarios.sources import load_stream
from server.simulate.simulation import simulate
from server.simulate.trial import Trial, releases_of
from tests.support.commands import run_here
from tests.support.pages import Page
from tests.support.scored import COLUMNS, records

SCENARIO = {
    "name": "scored",
    "data": {
        "source": "rows.csv",
        "label": "y",
        "labels": ["well", "ill"],
        "columns": COLUMNS,
        "round_column": "round",
    },
    "encoder": "curves",
    "privacy": {"epsilon": 2, "delta": 1e-6},
    "aggregation": {"kind": "secure", "colluders": 1, "every": 1},
    "evaluation": {"share": 0.1, "subgroups": ["sex"]},
    "half_life": 0.5,
    "rounds": [{"values": [round]} for round in (1, 2, 3)],
    "sites": ["a", {"name": "b", "evaluation": False}, {"name": "c", "aggregation": "plain"}],
}


def write(folder, **changes):
    """In the third round, everybody is 25 years older."""
    batch = records(9000)
    frame = pd.DataFrame(batch.values, columns=list(COLUMNS)).assign(round=[1, 2, 3] * 3000)
    frame["age"] += 25 * (frame["round"] == 3)
    frame["sex"], frame["y"] = (
        frame["sex"].map({0: "f", 1: "m"}),
        [("well", "ill")[it] for it in batch.labels],
    )
    frame.to_csv(folder / "rows.csv", index=False)
    (folder / "scored.yaml").write_text(yaml.safe_dump(SCENARIO | changes, sort_keys=False))
    return folder / "scored.yaml"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scored")
    assert not run_here(
        "server.simulate", write(folder), "--backend=local", "--reproducible", "--out", folder / "run"
    )
    return folder / "run"


@pytest.mark.slow
def test_the_results_and_the_report_give_the_private_scores_and_the_drift(run):
    results = json.loads((run / "results.json").read_text())
    found, page = results["private_scores"], Page(run / "report.html")
    assert found["auc"]["low"] < 0.76 < found["auc"]["high"] < found["auc"]["low"] + 0.15
    assert [(each["round"], each["sites"]) for each in found["rounds"]] == [(2, ["a", "c"]), (3, ["a", "c"])]
    assert (results["drift"][0]["what"], results["drift"][0]["round"]) == ("age", 3)
    assert f"{found['subgroups'][1]['auc']['value']:.3f}" in page.text["private-scores"]
    assert "The mean of age rose from round 3" in page.text["drift"]
    assert study_of_run(run)["evaluation"] == {"share": 0.1, "bins": 4, "subgroups": {"sex": []}}


@pytest.mark.slow
def test_with_a_half_life_the_model_rests_on_recent_rounds(run):
    everything = json.loads((run / "results.json").read_text())["noisy_counts"]
    assert sum(dpvger.load_model(run).counts.values()) == pytest.approx(
        0.44 * sum(everything.values()), rel=0.1
    )


@pytest.mark.slow
@pytest.mark.parametrize(("given", "share"), [(["--prevalence", "ill=2%"], 0.02), (["--site", "c"], 0.3)])
def test_predictions_follow_a_prevalence_that_is_given_or_a_site_s_own(run, tmp_path, given, share):
    assert not run_here("server.predict", run, run.parent / "rows.csv", "--out", tmp_path / "p.csv", *given)
    found, model = pd.read_csv(tmp_path / "p.csv"), dpvger.load_model(run)
    even = with_prevalence(model, {"ill": 0.5}).predict_values(records(9000).values[:1]).probabilities[0, 1]
    assert expit(logit(found["p_ill"][0]) - logit(even)) == pytest.approx(share, rel=0.15)


def test_a_reproducible_trial_scores_the_models_that_a_simulation_does(tmp_path):
    path = write(tmp_path, rounds=SCENARIO["rounds"][:3])
    scenario = load_scenario(path)
    stream = load_stream(scenario, path)
    simulate(scenario, stream, tmp_path / "run", reproducible=True)
    releases = releases_of(scenario, stream, reproducible=True)
    assert releases[-1].header.scores
    assert {each.data for each in releases} == {
        each.read_bytes() for each in tmp_path.glob("run/releases/*.safetensors")
    }


@pytest.mark.parametrize("aggregation", [None, {"kind": "secure", "colluders": 1}])
def test_scores_and_the_alarm_come_with_each_share_of_the_default_schedule(tmp_path, aggregation):
    """The ages change in the last round of a share of two. Round 2 is empty, so it may be then, too."""
    rounds = [{"values": [value]} for value in (1, 0, 2, 3)]
    path = write(tmp_path, rounds=rounds, aggregation=aggregation, sites=["a", "b"], half_life=None)
    scenario = load_scenario(path)
    replay = Trial(scenario, load_stream(scenario, path), reproducible=True).play(every_round=True).replay
    found = findings_of(replay, scenario.evaluation)
    _, last = found["private_scores"]["rounds"]
    assert (last["round"], last["sites"]) == (4, ["a", "b"])
    assert last["records"] == pytest.approx(0.8 * 6000, rel=0.06)
    assert last["auc"]["low"] < 0.76 < last["auc"]["high"]
    [alarm] = (it for it in found["drift"] if it["what"] == "age")
    assert alarm["round"] == 4
    assert re.search("in rounds [23] to 4", alarm["text"])


def test_a_trial_s_generators_get_what_a_simulation_s_do(tmp_path):
    path = write(tmp_path, rounds=SCENARIO["rounds"][:2], aggregation=None)
    scenario, shares = load_scenario(path), {}
    for release in releases_of(scenario, load_stream(scenario, path)):
        own = [each for each in release.generators["ill"].mechanisms if each.name != "scores"]
        mu = composed_mu(own) / gaussian_mu(2, 1e-6)
        shares[release.header.site, release.header.round] = round(mu**2, 4)
    assert shares == {("a", 1): 1, ("b", 1): 1, ("c", 1): 1, ("a", 2): 0.9, ("b", 2): 1, ("c", 2): 0.9}


@pytest.mark.parametrize(
    ("evaluation", "error"),
    [
        ({}, "evaluation.share"),
        ({"share": 1}, "evaluation.share"),
        ({"share": 0.1, "subgroups": ["Sex"]}, "subgroups.Sex: is not one of `data.columns`. Did you mean"),
        ({"share": 0.1, "subgroups": ["age"]}, "subgroups.age: is a number. Say where to cut it"),
        ({"share": 0.1, "subgroups": {"age": [80, 65]}}, "subgroups.age: should rise"),
        ({"share": 0.1, "subgroups": {"sex": [1]}}, "subgroups.sex: is a category"),
    ],
)
def test_a_bad_evaluation_is_refused_with_its_place(tmp_path, evaluation, error):
    (tmp_path / "bad.yaml").write_text(yaml.safe_dump(SCENARIO | {"evaluation": evaluation}))
    with pytest.raises(dpvger.InputError, match=error):
        load_scenario(tmp_path / "bad.yaml")


@pytest.mark.parametrize("summed", [True, False])
def test_rounds_set_aside_validate_the_final_model_with_the_whole_budget(tmp_path, summed):
    """The schedule would have no sum in round 3, nor would a plain site release then."""
    keys = {"rounds": 6, "evaluation": {"share": 0.01, "validate_from": 4}, "half_life": 9}
    keys["data"] = {key: it for key, it in SCENARIO["data"].items() if key != "round_column"}
    keys["sites"] = [{"name": name, "release_every": 1 if summed else 2, "retention": 2} for name in "abc"]
    path = write(tmp_path, **keys, aggregation={"kind": "secure", "colluders": 1} if summed else None)
    assert not run_here(
        "server.simulate", path, "--backend=local", "--reproducible", "--out", tmp_path / "run"
    )
    releases = [dpvger.load_release(each) for each in (tmp_path / "run/releases").glob("*.safetensors")]
    model = dpvger.load_model(tmp_path / "run")
    assert max(round for _, round in model.releases) == 3
    for header in (each.header for each in releases):
        assert header.held_out == (header.round > 3)
        if header.held_out and not summed:
            assert composed_mu(header.labels["ill"].mechanisms) <= gaussian_mu(2, 1e-6)
            assert 1 / header.scores.mechanism.sigma > 0.98 * gaussian_mu(2, 1e-6)
    found = json.loads((tmp_path / "run/results.json").read_text())["private_scores"]["validation"]
    assert found["models"] == [hashlib.sha256(model.to_bytes()).hexdigest()]

    arrivals = load_stream(load_scenario(path), path).arrivals
    late = arrivals.take(arrivals.rounds > 3).records
    risks = model.predict_values(late.values).probabilities[:, 1]
    slope = LogisticRegression(C=1e6).fit(logit(risks)[:, None], late.labels).coef_.item()
    assert found["records"] == pytest.approx(len(late), abs=40)
    assert found["auc"]["value"] == pytest.approx(roc_auc_score(late.labels, risks), abs=0.01)
    assert found["calibration_slope"]["value"] == pytest.approx(slope, abs=0.08)
    assert found["calibration_slope"]["high"] - found["calibration_slope"]["low"] < 0.4
    assert (
        "The final model, on the rounds set aside"
        in Page(tmp_path / "run/report.html").text["private-scores"]
    )
    assert run_here("dpvger", "explain", tmp_path / "run") == 0
