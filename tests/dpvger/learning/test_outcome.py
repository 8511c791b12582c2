import json
from dataclasses import replace

import numpy as np
import pytest

import dpvger
from dpvger.base.yaml_file import validated
from dpvger.federation.study_file import StudyFile, load_study
from dpvger.learning.predictions import with_prevalence, with_threshold
from dpvger.studies.records import Records
from tests.support.commands import run_here
from tests.support.patients import releases

DATA = {"labels": ["dead", "alive"], "id": "id", "columns": {"x": {"min": 0, "max": 1}}}


def study(labels=DATA["labels"], kind=dpvger.Study, **keys):
    return validated(kind, {"name": "s", "encoder": "curves", "data": DATA | {"labels": labels}, **keys}, "s")


def model(own, dead):
    labels = (np.arange(2000) >= dead).astype(np.int64)
    return dpvger.train(releases(own, Records(np.full((2000, 1), 0.5, np.float32), labels)))


@pytest.mark.parametrize(
    ("keys", "outcome", "cutoff"),
    [
        ({}, "alive", None),
        ({"positive": "dead"}, "dead", None),
        ({"threshold": 0.2}, "alive", {"alive": 0.2}),
        ({"threshold": {"dead": 0.2}}, "dead", {"dead": 0.2}),
        ({"positive": "dead", "threshold": 0.2}, "dead", {"dead": 0.2}),
        ({"labels": [0, 1, 2]}, None, None),
        ({"labels": [0, 1, 2], "positive": 0, "threshold": 0.2}, "0", {"0": 0.2}),
    ],
)
def test_the_outcome_follows_from_the_study(keys, outcome, cutoff):
    own = study(kind=StudyFile, start="2027-01-01", period="1 day", **keys).study
    assert (own.outcome, own.cutoff) == (outcome, cutoff)


@pytest.mark.parametrize("dead", [100, 1000, 1900])
def test_no_count_changes_the_outcome(dead):
    made = model(study(), dead)
    assert made.outcome == made.predict([[0.5]]).outcome == "alive"
    assert with_prevalence(made, {"dead": 0.01}).outcome == "alive"


def test_naming_the_outcome_changes_no_term_of_a_running_study():
    before, after = study(), study(positive="dead")
    assert (before.terms(), before.digest) == (after.terms(), after.digest)


def test_a_threshold_at_prediction_is_for_the_outcome_unless_it_names_a_label(tmp_path):
    replace(model(study(), 400), study=study(positive="dead")).save(tmp_path / "model")
    loaded = dpvger.load_model(tmp_path / "model")
    assert with_threshold(loaded, "0.1").predict([[0.5]]).predictions == ["dead"]
    assert with_threshold(loaded, "alive=0.1").predict([[0.5]]).predictions == ["alive"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"positive": "daed"}, "positive: 'daed' is not one of the labels. Did you mean 'dead'"),
        ({"positive": "dead", "threshold": {"alive": 0.5}}, "threshold: is for 'alive', but `positive`"),
    ],
)
def test_an_unclear_outcome_is_refused(keys, message):
    with pytest.raises(dpvger.InputError, match=message):
        study(**keys)


def test_a_finished_run_and_a_study_like_it_follow_the_named_outcome(tmp_path):
    path, out = tmp_path / "s.yaml", tmp_path / "run"
    rows = (f"{n},{n % 10 / 10},{'alive' if n % 10 else 'dead'}" for n in range(2000))
    (tmp_path / "s.csv").write_text("\n".join(["id,x,y", *rows]))
    data = DATA | {"source": "s.csv", "label": "y"}
    keys = {"name": "s", "data": data, "encoder": "curves", "privacy": {"epsilon": 5, "delta": 1e-6}}
    for named, outcome, share in (({}, "alive", 0.9), ({"positive": "dead"}, "dead", 0.1)):
        path.write_text(json.dumps(keys | {"rounds": 1, "sites": 1} | named))
        assert run_here("server.simulate", path, "--backend", "local", "--out", out) == 0
        final = json.loads((out / "results.json").read_text())["final"]
        assert (final["outcome"], final["prevalence"]) == (outcome, pytest.approx(share, abs=0.05))
    calendar = "--start", "2027-01-01", "--period", "1 day"
    assert run_here("dpvger", "server", "study", tmp_path / "study.yaml", "--like", out, *calendar) == 0
    assert load_study(tmp_path / "study.yaml").study.outcome == "dead"
