"""What `explain` and `--reasons` say, against scikit-learn and plain means of the same records."""

import csv
import json
import re

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import dpvger
from dpvger.studies.records import Records
from server.core.library import Library
from server.core.results import results_of
from server.report.page import write_report
from tests.support import scored
from tests.support.commands import run_here
from tests.support.pages import Page
from tests.support.patients import releases
from tests.support.tallies import moments_of, study_of

COLUMNS = {
    "age": {"min": 20, "max": 100, "typical": 60},
    "hydrogen": {"min": 1e-8, "max": 7e-8, "typical": 4e-8},
    "ward": {"values": ["medicine", "surgery", "intensive"]},
    "sex": {"values": ["F", "M"]},
}
COUNT = 30_000
_random = np.random.default_rng(0)
VALUES = np.c_[
    _random.normal(60, 11, COUNT).clip(20, 100),
    _random.normal(4e-8, 8e-9, COUNT).clip(1e-8, 7e-8),
    _random.choice(3, COUNT, p=[0.5, 0.3, 0.2]),
    _random.integers(2, size=COUNT),
]


def design(values):
    age, hydrogen, ward, sex = np.array(values, float).T
    return np.c_[(age - 60) / 10, (hydrogen - 4e-8) / 1e-8, ward == 1, ward == 2, sex]


DEAD = _random.logistic(size=COUNT) < design(VALUES) @ [0.6, 0.4, -0.7, 0.9, 0] - 1.3
WEIGHTS = LogisticRegression(C=1e6).fit(design(VALUES), DEAD).coef_[0]


@pytest.fixture(scope="module", params=["curves", "table"])
def run(request, tmp_path_factory):
    """The outcome is the first label, so that a sign cannot be right by luck."""
    data = {"labels": ["dead", "alive"], "columns": COLUMNS}
    study = dpvger.Study(name="ward", encoder=request.param, data=data, positive="dead")
    [release] = releases(study, Records(np.float32(VALUES), np.int64(~DEAD)), epsilon=20)
    (folder := tmp_path_factory.mktemp("run") / "releases").mkdir()
    release.save(folder / "north-0001.safetensors")
    dpvger.train([release], study=study).save(folder.parent / "model.safetensors")
    return folder.parent


@pytest.fixture
def explained(run, capsys):
    assert run_here("dpvger", "explain", run, "--json") == 0
    return json.loads(capsys.readouterr().out)


def log_odds(column, at):
    row = {"age": 60, "hydrogen": 4e-8, "ward": 0, "sex": 0}
    row[column] = COLUMNS[column]["values"].index(at) if isinstance(at, str) else at
    return (design([list(row.values())]) @ WEIGHTS).item()


def test_odds_ratios_are_those_of_a_logistic_regression(run, explained):
    assert (explained["against"], list(explained["odds_ratios"])) == ("alive", ["dead"])
    assert explained["interactions"] == []
    assert [it["reference"] for it in explained["odds_ratios"]["dead"].values()] == [
        60,
        4e-8,
        "medicine",
        "F",
    ]
    for column, effect in explained["odds_ratios"]["dead"].items():
        assert len(effect["points"]) >= len(COLUMNS[column].get("values", range(11)))
        for point in effect["points"]:
            expected = log_odds(column, point["at"])
            value, low, high = np.log([point[key] for key in ("value", "low", "high")])
            assert value == pytest.approx(expected, abs=0.08, rel=0.25), (column, point)
            assert low - 1e-9 <= expected <= high + 1e-9, (column, point)
            assert high - low < 0.35 + 0.8 * abs(expected), (column, point)


def test_the_cohort_is_that_of_the_records(explained):
    groups = {"dead": DEAD, "alive": ~DEAD, "north": slice(None)}
    found = explained["cohort"]["labels"] | explained["cohort"]["sites"]
    assert list(found) == list(groups)
    for name, group in found.items():
        own, columns = VALUES[groups[name]], group["columns"]
        assert group["records"] == pytest.approx(dict.fromkeys(("value", "low", "high"), len(own)), abs=15)
        for figure, expected in (
            (columns["age"]["mean"], own[:, 0].mean()),
            (columns["hydrogen"]["mean"], own[:, 1].mean()),
            (columns["ward"]["shares"]["intensive"], (own[:, 2] == 2).mean()),
            (columns["sex"]["shares"]["M"], own[:, 3].mean()),
        ):
            assert 0.75 * expected < figure["low"] <= expected <= figure["high"] < 1.25 * expected, name


def test_small_numbers_are_shown_with_their_digits(run, capsys):
    assert run_here("dpvger", "explain", run) == 0
    line = next(each for each in capsys.readouterr().out.splitlines() if "hydrogen: mean" in each)
    shown = [float(each) for each in re.findall(r"(\S+) \(", line)]
    assert shown == pytest.approx(
        [VALUES[rows, 1].mean() for rows in (DEAD >= 0, DEAD, ~DEAD)], rel=0.02, abs=0
    )


def test_reasons_are_each_columns_factor_against_its_average(run, tmp_path):
    rows = ["age,hydrogen,ward,sex", "80,3e-8,intensive,M", "45,4e-8,surgery,F"]
    (tmp_path / "new.csv").write_text("\n".join(rows))
    out = tmp_path / "out.csv"
    assert run_here("dpvger", "predict", run, tmp_path / "new.csv", "--out", out, "--reasons", 2) == 0
    pushes = (design([[80, 3e-8, 2, 1], [45, 4e-8, 1, 0]]) - design(VALUES).mean(0)) * WEIGHTS
    listed = [{"pushed_up": ["age", "ward"], "pushed_down": ["hydrogen"]}, {"pushed_down": ["age", "ward"]}]
    for row, own, sides in zip(csv.DictReader(out.read_text().splitlines()), pushes, listed, strict=True):
        expected = {"age": own[0], "hydrogen": own[1], "ward": own[2] + own[3]}
        for side in ("pushed_up", "pushed_down"):
            found = {
                name: np.log(float(factor)) for name, factor in re.findall(r"(\w+) x([\d.]+)", row[side])
            }
            assert list(found) == sides.get(side, [])
            assert found == pytest.approx({name: expected[name] for name in found}, abs=0.12)


def test_with_a_half_life_all_figures_are_of_the_recent_records(tmp_path, capsys):
    """In the last round patients are ten years older, and age protects. No figure may mix the two rounds."""
    study = dpvger.Study(
        name="ward", encoder="curves", data={"labels": ["alive", "dead"], "columns": COLUMNS}
    )
    recent = VALUES + np.array([10, 0, 0, 0])
    dead = np.random.default_rng(1).logistic(size=COUNT) < -0.6 * design(recent)[:, 0] - 0.5
    budget, made = dpvger.Budget(epsilon=20, delta=1e-6), []
    (tmp_path / "releases").mkdir()
    for round, values, labels in ((1, VALUES, DEAD), (9, recent, dead)):
        batch = Records(np.float32(values), np.int64(labels))
        made.append(scored.release(batch, evaluation=None, study=study, round=round, budget=budget))
        made[-1].save(tmp_path / "releases" / f"north-{round:04d}.safetensors")
    dpvger.train(made, half_life=1).save(tmp_path / "model.safetensors")

    assert run_here("dpvger", "explain", tmp_path, "--json") == 0
    found = json.loads(capsys.readouterr().out)
    for point in found["odds_ratios"]["dead"]["age"]["points"]:
        expected, low, high = -0.06 * (point["at"] - 60), *np.log([point["low"], point["high"]])
        assert low - 1e-9 <= expected <= high + 1e-9
        assert high - low < 0.35 + 0.8 * abs(expected)
    north = found["cohort"]["sites"]["north"]
    assert north["columns"]["age"]["mean"]["value"] == pytest.approx(70, abs=0.7)
    assert north["labels"]["dead"]["value"] / north["records"]["value"] == pytest.approx(
        dead.mean(), abs=0.01
    )

    assert run_here("dpvger", "synthesize", tmp_path, "--out", tmp_path / "rows.csv", "--rows", 4000) == 0
    rows = csv.DictReader((tmp_path / "rows.csv").read_text().splitlines())
    assert np.mean([float(row["age"]) for row in rows if row["age"]]) == pytest.approx(70, abs=0.7)
    assert dpvger.synthesize(made, 4000, half_life=1)["age"].mean() == pytest.approx(70, abs=0.7)

    library = Library(tmp_path / "releases", study, print)
    page = Page(write_report(tmp_path, results_of(library, []), library))
    ages = [row[1:] for rows in page.rows.values() for row in rows if row[0] == "age: mean"]
    shown = [float(cell.split()[0]) for cell in ages[0]]
    assert shown == pytest.approx([70, recent[~dead, 0].mean(), recent[dead, 0].mean()], abs=0.8)
    assert "halves every 1 round" in "".join(page.text.values())


def test_a_step_has_the_odds_ratio_and_interval_of_a_straight_line(run, capsys):
    assert run_here("dpvger", "explain", run, "--json", "--per", "age=5") == 0
    found = json.loads(capsys.readouterr().out)["odds_ratios"]["dead"]
    assert (found["age"]["per"]["step"], found["hydrogen"]["per"]["step"]) == (5, 1e-8)
    terms = np.c_[design(VALUES), np.ones(COUNT)]
    risks = LogisticRegression(C=1e6).fit(terms, DEAD).predict_proba(terms)[:, 1]
    error = np.sqrt(np.linalg.inv(terms.T * risks * (1 - risks) @ terms)[0, 0])
    expected = (WEIGHTS[0] + np.array([0, -1.96, 1.96]) * error) / 2
    assert np.log([found["age"]["per"][key] for key in ("value", "low", "high")]) == pytest.approx(
        expected, abs=0.008
    )
    for wrong, cause in (("sex=1", "not one of the study's numbers"), ("age=ten", "is not understood")):
        assert run_here("dpvger", "explain", run, "--per", wrong) == 2
        assert cause in capsys.readouterr().err


def test_the_equation_gives_the_models_risks(run, explained):
    equation, rows = explained["equation"]["dead"], VALUES[:200].copy()
    rows[np.arange(4), np.arange(4)] = np.nan
    odds = equation["intercept"]
    for cells, part in zip(rows.T, equation["columns"].values(), strict=True):
        if "points" in part:
            own = np.array([each["value"] for each in part["points"]])[np.nan_to_num(cells).astype(int)]
        else:
            u = (cells - part["min"]) / (part["max"] - part["min"])
            own = part["line"] * u + sum(it * np.cos(k * np.pi * u) for k, it in enumerate(part["waves"], 1))
        odds = odds + np.where(np.isnan(cells), part["missing"], own)
    risks = dpvger.load_model(run).predict_values(np.float32(rows)).probabilities[:, 0]
    assert 1 / (1 + np.exp(-odds[4:])) == pytest.approx(risks[4:], abs=0.001)
    assert 1 / (1 + np.exp(-odds[:4])) == pytest.approx(risks[:4], abs=0.05)


def test_a_prediction_has_the_interval_of_a_logistic_regression(run, tmp_path):
    (tmp_path / "new.csv").write_text("age,hydrogen,ward,sex\n65,4e-8,intensive,M\n,,,F\n")
    for _ in range(2):  # The second may replace the first.
        assert run_here("dpvger", "predict", run, tmp_path / "new.csv", "--out", tmp_path / "out.csv") == 0
    row, _ = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    low, risk, high = (float(row[key]) for key in ("risk_low", "p_dead", "risk_high"))
    fitted = LogisticRegression(C=1e6).fit(design(VALUES), DEAD).predict_proba(design([[65, 4e-8, 2, 1]]))
    assert low < min(risk, fitted[0, 1]) <= max(risk, fitted[0, 1]) < high
    assert 0.02 < high - low < 0.06  # Without privacy it is 0.03.


def test_figures_from_clipped_moments_come_with_a_warning(explained, tmp_path, capsys):
    release = moments_of(study_of(COLUMNS), VALUES.T, DEAD)
    (tmp_path / "releases").mkdir()
    release.save(tmp_path / "releases/site-0001.safetensors")
    dpvger.train([release]).save(tmp_path / "model.safetensors")
    assert run_here("dpvger", "explain", tmp_path) == 0
    shown = capsys.readouterr().out
    assert "do not quote it" in shown
    assert "age: mean" not in shown
    assert not explained["rough"]
