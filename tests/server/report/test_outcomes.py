"""What a user reads of a time to an event and of a number, against the truth behind the rows."""

import json
import math
import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import yaml
from scipy.special import logit
from sklearn.metrics import r2_score

from dpvger.base.devices import CPU
from dpvger.estimate import score_bootstrap
from dpvger.estimate.score_bootstrap import Tally, kind_of
from dpvger.measure.histograms import _outcome_parts, histograms
from dpvger.measure.job import held_model
from dpvger.models.model import load_model
from dpvger.studies.evaluation import Binning
from server.compare.fedavg import Hyperparameters
from server.compare.rivals import POOLED, TREES, run_seed
from server.report.tabular import survival_charts
from server.scenarios.scenario import load_scenario
from server.scenarios.sources import load_stream
from server.simulate.simulation import show_results, simulate
from tests.support.commands import run_here
from tests.support.pages import Page

OUTCOMES = {
    "survival": {"kind": "survival", "time": "days", "event": "died", "horizon": 144, "group": "arm"},
    "number": {"kind": "number", "column": "stay", "min": -20, "max": 60},
}
RATES, ARM = {"a": 0.004, "<b>": 0.008}, 3


class Run(NamedTuple):
    kind: str
    folder: object
    scenario: object
    stream: object
    results: dict
    page: Page


def effect_of(age):
    return (age - 50) / 25


def best(kind, values):
    """The true risk by the horizon, or the true mean."""
    age, arm = effect_of(values[:, 0]), values[:, 1]
    return 10 + 2 * age + ARM * arm if kind == "number" else 1 - np.exp(-144 * 0.004 * 2**arm * np.exp(age))


def score_of(given, outcomes):
    """R^2, or Harrell's C from every pair."""
    if outcomes.shape[1] == 1:
        return r2_score(outcomes[:, 0], given)
    times, events = outcomes.T
    first = (times[:, None] < times) & (events[:, None] == 1)
    return 0.5 + np.sign(given[:, None] - given)[first].mean() / 2


@pytest.fixture(scope="module", params=OUTCOMES)
def run(request, tmp_path_factory):
    folder, random, size = tmp_path_factory.mktemp(request.param), np.random.default_rng(0), 8000
    age, arm = random.uniform(25, 75, size), random.choice(list(RATES), size)
    days = random.exponential(1 / np.vectorize(RATES.get)(arm) / np.exp(effect_of(age)))
    left, stay = random.uniform(0, 300, size), 10 + 2 * effect_of(age) + ARM * (arm != "a")
    rows = {"age": age, "arm": arm, "days": days.clip(max=left), "died": (days < left) * 1}
    pd.DataFrame(rows | {"stay": stay + random.normal(0, 2, size)}).to_csv(folder / "rows.csv", index=False)
    columns = {"age": {"min": 20, "max": 80}, "arm": {"values": list(RATES)}}
    data = {"source": "rows.csv", "outcome": OUTCOMES[request.param], "columns": columns, "test_share": 0.25}
    keys = {"name": "ward", "data": data, "encoder": "curves", "rounds": 2, "sites": 1}
    keys |= {"privacy": {"epsilon": 8, "delta": 1e-6}, "evaluation": {"share": 0.3, "subgroups": ["arm"]}}
    (path := folder / "scenario.yaml").write_text(yaml.safe_dump(keys))
    stream = load_stream(scenario := load_scenario(path), path)
    results = simulate(scenario, stream, folder / "run", reproducible=True)
    return Run(request.param, folder, scenario, stream, results, Page(folder / "run/report.html"))


def figures(cell):
    return [float(each) for each in re.findall(r"-?\d+\.?\d*", cell)]


def test_the_leading_score_is_that_of_the_model_wherever_it_is_shown(run, capsys):
    test, key = run.stream.test, "r2" if run.kind == "number" else "c_index"
    exact = score_of(load_model(run.folder / "run").forecast(test.values).value, test.outcomes)
    assert json.loads((run.folder / "run/results.json").read_text())["final"][key] == pytest.approx(exact)
    show_results(run.results, run.folder)
    for text in (capsys.readouterr().out, *map(run.page.text.get, ("summary", "card", "privacy"))):
        assert f"{exact:.3f}" in text
    assert not re.search("classifier|accuracy|label", run.page.text["summary"] + run.page.text["card"], re.I)
    assert "<b>" not in re.sub(r"<b class.*?>", "", (run.folder / "run/report.html").read_text("utf-8"))


def test_the_effects_are_the_true_ones(run):
    rows = {row[0]: figures(row[2]) for row in run.page.rows["effects"] if row[0] in ("age", "arm")}
    truth = {"age": 0.8, "arm": ARM} if run.kind == "number" else {"age": math.exp(0.4), "arm": 2}
    for name, (value, low, high) in rows.items():
        assert low < value < high
        assert value == pytest.approx(truth.pop(name), rel=0.1)
    assert not truth
    assert ("Mean difference" if run.kind == "number" else "Hazard ratio (log") in run.page.text["effects"]


def test_survival_is_listed_and_drawn_overall_and_by_group(run):
    if run.kind == "number":
        assert "survival" not in run.page.text
        return
    (_, *names), *rows = run.page.rows["survival"]
    assert (names, rows[-1][0]) == (["All records", *RATES], "144")
    for time, *cells in rows:
        truth = np.exp(-float(time) * np.outer(list(RATES.values()), np.exp(np.linspace(-1, 1, 99)))).mean(1)
        assert [figures(it)[0] / 100 for it in cells] == pytest.approx([truth.mean(), *truth], abs=0.03)
    point = {"at": 9, "value": 0.5, "low": 0.4, "high": 0.7}
    _, chart = survival_charts({"survival": [point], "survival_by": {"arm": {"a": [point | {"low": 0.1}]}}})
    [line] = chart.lines
    assert (line.xs, line.ys, line.band, chart.y.low <= 0.1) == ([0, 9], [1, 0.5], ([1, 0.1], [1, 0.7]), True)


def test_groups_and_tenths_of_the_test_records_are_observed_as_the_truth_has_it(run):
    values, scale = run.stream.test.values, 1 if run.kind == "number" else 100
    truth = best(run.kind, values)
    for arm, row in enumerate(row for row in run.page.rows["groups"] if row[0] in RATES):
        own, (_, low, high) = truth[values[:, 1] == arm], figures(row[2])
        assert int(row[1].replace(",", "")) == len(own)
        assert low - 0.01 * scale < own.mean() * scale < high + 0.01 * scale
        assert figures(row[3])[0] == pytest.approx(own.mean() * scale, rel=0.06)
    assert arm == 1
    tenths = [each.mean() for each in np.array_split(np.sort(truth), 10)]
    drawn = (
        (run.folder / "run/report.html").read_text("utf-8").partition('id="final"')[2].partition("</svg>")[0]
    )
    xs, ys = np.array(re.findall(r'<circle cx="([\d.]+)" cy="([\d.]+)"', drawn), float).T
    assert np.corrcoef(xs, tenths)[0, 1] > 0.99
    assert np.corrcoef(-ys, tenths)[0, 1] > 0.95


def test_private_scores_are_those_of_the_batch(run):
    found, arrivals = run.results["private_scores"], run.stream.arrivals
    batch, key = arrivals.records.take(arrivals.rounds == 2), "r2" if run.kind == "number" else "c_index"
    for own, rows in ((found, slice(None)), (found["subgroups"][1], batch.values[:, 1] == 1)):
        exact = score_of(best(run.kind, batch.values[rows]), batch.outcomes[rows])
        assert own[key]["low"] <= exact <= own[key]["high"]
        assert own["records"] == pytest.approx(len(batch.values[rows]), rel=0.03)
    assert found[key]["high"] - found[key]["low"] < 0.15
    assert f"{found[key]['value']:.3f}" in run.page.rows["private-scores"][1][2]
    if run.kind == "number":
        assert found["rmse"]["value"] == pytest.approx(2, abs=0.15)
    else:
        risk = best(run.kind, batch.values).mean()
        assert [found[it]["value"] for it in ("observed", "expected")] == pytest.approx([risk] * 2, abs=0.04)


def test_no_record_moves_the_private_scores_further_than_their_sensitivity(run):
    study, evaluation, batch = run.stream.study, run.scenario.evaluation, run.stream.test.take(np.arange(12))
    held = held_model((run.folder / "run/model.safetensors").read_bytes(), study)
    batch.outcomes[:6, 0], batch.values[5:7] = [np.nan, np.inf, -np.inf, 0, 144, 60], np.nan
    lying = held.binning.model_copy(update={"centre": -20, "spread": 1e-4, "deviation": 1e-6})
    for own in (held, replace(held, binning=lying)):
        singly = [histograms(study, evaluation, own, batch.take([row]), CPU) for row in range(len(batch))]
        assert 0.6 < max(map(np.linalg.norm, singly)) / evaluation.sensitivity(1) <= 1 + 1e-12
        np.testing.assert_allclose(histograms(study, evaluation, own, batch, CPU), sum(singly), atol=1e-12)


def test_private_intervals_cover_under_noise_and_heavy_tails(run, monkeypatch):
    monkeypatch.setattr(score_bootstrap, "DRAWS", 100)
    study, records, random = run.stream.study, run.stream.arrivals.records, np.random.default_rng(1)
    given, outcomes, key = best(run.kind, records.values), records.outcomes, "c_index"
    usual = {"centre": logit(given).mean(), "spread": logit(given).std()}
    if run.kind == "number":
        outcomes, key = (given + random.exponential(2, len(given)) - 2)[:, None], "r2"
        usual = {"centre": (given.mean() + 20) / 80, "spread": given.std() / 80, "deviation": 2 / 80}
    binning = Binning(model="0" * 64, labels=1, known=study.labels, **usual)
    cells = np.zeros(run.scenario.evaluation.shape(study.data, 1)[1:])
    for row, place, amount in _outcome_parts(study, given, outcomes, binning, 4):
        np.add.at(cells, tuple(np.broadcast_arrays(row, place, amount)[:2]), amount)
    tallies = (Tally(binning, random.normal(cells, 15)[None], np.array([15**2])) for _ in range(20))
    found, exact = [kind_of(study)(study, [it]).scores()[key] for it in tallies], score_of(given, outcomes)
    assert sum(each["conclusive"] and each["low"] <= exact <= each["high"] for each in found) >= 18


def test_the_rivals_come_near_the_best_score(run, monkeypatch):
    monkeypatch.setattr("server.compare.rivals.RESAMPLES", 3)
    test, key = run.stream.test, "r2" if run.kind == "number" else "c_index"
    tuned, methods = {"fedavg": Hyperparameters(learning_rate=30)}, {"pooled", "trees", "retention"}
    found = run_seed(run.scenario, run.stream, tuned, [0], methods, [0], key)
    exact = score_of(best(run.kind, test.values), test.outcomes)
    assert {POOLED, TREES, "fedavg"} < found.keys()
    for name, own in found.items():
        assert own[key] == pytest.approx(exact, abs=0.005 if name == POOLED else 0.03), name
        assert own["sites"][0][0] == pytest.approx(own[key])
    assert found[POOLED]["calibration_slope"] == pytest.approx(1, abs=0.12)


def test_compare_and_plan_judge_by_the_outcome_s_own_scores(run, capsys):
    flags = [
        run.folder / "scenario.yaml",
        "--seeds=1",
        "--backend=local",
        "--set=rounds=1",
        "--out",
        run.folder,
    ]
    assert run_here("server.compare", *flags, "--methods=pooled,discriminant") == 0
    assert run_here("server.planner", *flags, "--epsilon=1") == 0
    key = "r2" if run.kind == "number" else "c_index"
    for name in ("comparison.csv", "plan.csv"):
        assert pd.read_csv(run.folder / name)[key][0] == pytest.approx(run.results["final"][key], abs=0.03)
    assert run_here("server.planner", *flags, "--metric=auc") == 2
    assert f"judged by {key}" in capsys.readouterr().err
