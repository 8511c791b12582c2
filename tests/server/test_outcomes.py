"""What a user does with a model of a time to an event, or of a number."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import dpvger
from dpvger.data.reading import as_records, read_records
from dpvger.estimate.pool import recent_replay
from dpvger.export.whole import as_onnx
from dpvger.learning.characteristics import characteristics
from dpvger.learning.synthesis import synthetic_records, write_records
from sites.service.comparison import differences
from tests.support import patients
from tests.support.commands import run_here

COLUMNS = {"age": {"min": 20, "max": 100}, "arm": {"values": ["a", "b"]}}
OUTCOMES = {
    "survival": {"kind": "survival", "time": "days", "event": "died", "horizon": 100},
    "number": {"kind": "number", "column": "stay", "min": 0, "max": 40},
    "log": {"kind": "number", "column": "cost", "min": 1, "max": 1000, "scale": "log"},
}
NEW = pd.DataFrame({"age": [60, 60, 80, np.nan], "arm": ["a", "b", "a", ""]})


def cohort(size=6000, seed=0):
    """At 60 in arm a, the hazard is 0.005 a day, the stay 10 and the cost 20. Arm b doubles each."""
    random = np.random.default_rng(seed)
    age, arm = random.uniform(30, 90, size), random.integers(2, size=size)
    factor = 2.0**arm * np.exp((age - 60) / 60)
    event, seen = random.exponential(200 / factor), random.uniform(0, 300, size)
    return pd.DataFrame(
        {"age": age, "arm": np.array(["a", "b"])[arm], "days": np.minimum(event, seen), "died": event < seen}
        | {
            "stay": random.normal(10 + 10 * arm + (age - 60) / 10, 2),
            "cost": 20 * factor * random.lognormal(0, 0.3, size),
        }
    )


class Run:
    def __init__(self, folder, kind):
        self.study = dpvger.Study(
            name="s", encoder="curves", data={"outcome": OUTCOMES[kind], "columns": COLUMNS}
        )
        self.releases = patients.releases(self.study, self.records(cohort()), epsilon=5)
        self.replay = recent_replay(self.study, [it.header for it in self.releases], self.releases, None)
        self.model, self.folder = dpvger.train(self.releases, study=self.study), folder
        self.model.save(folder / "model.safetensors")

    def records(self, frame):
        return as_records(self.study.data, frame, frame).records

    def predicted(self, *options):
        NEW.assign(id=range(4)).to_csv(new := self.folder / "new.csv", index=False)
        status = run_here("dpvger", "predict", self.folder, new, "--out", self.folder / "out.csv", *options)
        return status or pd.read_csv(self.folder / "out.csv", keep_default_na=False)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return {kind: Run(tmp_path_factory.mktemp(kind), kind) for kind in OUTCOMES}


def test_a_risk_is_predicted_by_any_time_up_to_the_horizon(runs):
    for options, days in ((["--at", 30], 30), (["--reasons", 1], 100)):
        found = runs["survival"].predicted(*options)
        np.testing.assert_allclose(found.risk[:2], 1 - np.exp(-0.005 * days * np.array([1, 2])), atol=0.03)
        assert ((found.risk_low < found.risk) & (found.risk < found.risk_high)).all()
    assert float(found.pushed_up[1].removeprefix("arm x")) == pytest.approx(2**0.5, rel=0.08)
    for options in (["--at", 101], ["--at", 0], ["--threshold", 0.2], ["--prevalence", "all=0.5"]):
        assert runs["survival"].predicted(*options) == 2


def test_a_number_is_predicted_in_its_own_units(runs):
    stay, cost = (runs[kind].predicted("--reasons", 1) for kind in ("number", "log"))
    np.testing.assert_allclose(stay.prediction, [10, 20, 12, 15], atol=0.4)
    np.testing.assert_allclose((stay.prediction_high - stay.prediction_low)[:3], 2 * 1.96 * 2, rtol=0.25)
    np.testing.assert_allclose(cost.prediction[:2], [20, 40], rtol=0.05)
    assert float(stay.pushed_down[0].removeprefix("arm ")) == pytest.approx(-5, abs=0.3)
    assert float(cost.pushed_up[1].removeprefix("arm x")) == pytest.approx(2**0.5, rel=0.05)
    assert runs["number"].predicted("--at", 3) == 2


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", OUTCOMES)
def test_an_exported_model_gives_the_same_forecasts(runs, kind):
    model = runs[kind].model
    session = onnxruntime.InferenceSession(as_onnx(model, "run"))
    feeds = {"age": NEW[["age"]].to_numpy(np.float32), "arm": NEW[["arm"]].to_numpy(object)}
    [found] = session.run(["risk" if kind == "survival" else "prediction"], feeds)
    times = json.loads(session.get_modelmeta().custom_metadata_map.get("times", "[null]"))
    np.testing.assert_allclose(found.T, [model.predict(NEW, at).value for at in times], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "spelling"),
    [
        *((kind, {}) for kind in OUTCOMES),
        ("survival", {"time": None, "start": "in", "end": ["out", "seen"], "codes": {"1": 0, "2": 1}}),
    ],
)
def test_synthetic_rows_read_back_with_the_real_outcomes_by_arm(runs, tmp_path, kind, spelling):
    data = {"outcome": OUTCOMES[kind] | spelling, "follow_up": {"index": "in", "period": "1 year"}}
    study = dpvger.Study(name="s", encoder="curves", data=data | {"columns": COLUMNS})
    write_records(study, synthetic_records(runs[kind].replay, 6000), tmp_path / "a.csv")
    reading, real = read_records(tmp_path / "a.csv", study.data), runs[kind].records(cohort())
    assert not reading.tally
    for arm in 0, 1:
        found, expected = (it.outcomes[it.values[:, 1] == arm].mean(0) for it in (reading.records, real))
        np.testing.assert_allclose(found, expected, rtol=0.08)


@pytest.mark.parametrize(
    ("kind", "changes", "said"),
    [
        ("survival", {}, None),
        ("survival", {"days": lambda it: it.days / 30}, "the model expects"),
        ("number", {}, None),
        ("number", {"stay": lambda it: it.stay / 7}, "stay is about"),
        ("number", {"stay": lambda it: 30 - it.stay}, "worse than chance"),
    ],
)
def test_a_site_notices_an_outcome_in_other_units(runs, kind, changes, said):
    run = runs[kind]
    (run.folder / "reference.json").write_text(json.dumps(characteristics(run.replay.cohort, {})["labels"]))
    found = differences(run.folder, run.study, run.records(cohort(400, 1).assign(**changes)))
    assert [said in each for each in found] == [True] * bool(said)


def test_the_cohort_has_the_outcomes_figures(runs):
    real = cohort()
    found = {kind: characteristics(it.replay.cohort, {})["overall"]["outcome"] for kind, it in runs.items()}
    lasting = np.exp(-0.5 * 2.0 ** (real.arm == "b") * np.exp((real.age - 60) / 60)).mean()
    assert found["survival"]["survival"]["low"] < lasting < found["survival"]["survival"]["high"]
    assert found["number"]["mean"]["value"] == pytest.approx(real.stay.mean(), abs=0.1)
    assert found["log"]["median"]["value"] == pytest.approx(real.cost.median(), rel=0.05)


def test_the_api_goes_from_a_data_frame_to_synthetic_rows():
    study = dpvger.Study(
        name="s", encoder="curves", data={"outcome": OUTCOMES["survival"], "columns": COLUMNS}
    )
    real = cohort(300)
    release = dpvger.fit_release(study, real, (real.days, real.died), dpvger.Budget(epsilon=1, delta=1e-6))
    assert list(dpvger.synthesize([release], 5).columns) == ["age", "arm", "days", "died"]
    assert isinstance(dpvger.train([release]).predict(real), dpvger.Forecast)
