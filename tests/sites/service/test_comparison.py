"""A site compares its exports with what the server has published."""

import json

import numpy as np
import pytest

import dpvger
from dpvger.federation import protocol
from dpvger.studies.records import Records
from sites.operate import maintenance
from sites.service.comparison import differences
from tests.support.rig import rows

LABELS = ["well", "ill"]


def cohort(labels, column, value, half):
    figure = {"median": {"value": value, "low": value - half, "high": value + half}}
    return json.dumps({label: {"columns": {column: figure}} for label in labels})


@pytest.mark.parametrize(
    ("scale", "published", "factor", "alarm"),
    [
        (None, 90, 1, False),
        (None, 90, 1.5, False),
        (None, 90, 1 / 88.4, True),
        (None, 1.1, 1, True),
        ("log", 90, 1.3, False),
        ("log", 90, 1 / 88.4, True),
    ],
)
def test_other_units_within_the_bounds_are_found_and_a_sicker_site_is_not(
    tmp_path, scale, published, factor, alarm
):
    column = {"min": 0.1, "max": 1000, **({"scale": scale} if scale else {})}
    study = dpvger.Study(
        name="s", data={"labels": LABELS, "columns": {"creatinine": column}}, encoder="curves"
    )
    (tmp_path / "reference.json").write_text(cohort(LABELS, "creatinine", published, published / 10))
    random = np.random.default_rng(0)
    values = (factor * 85 * random.lognormal(0, 0.35, (300, 1))).astype(np.float32)
    found = [differences(tmp_path, study, Records(values, random.integers(0, 2, 300))) for _ in range(20)]
    assert [len(each) for each in found] == [alarm] * 20


def test_the_threshold_is_drawn_afresh_for_each_export(tmp_path):
    study = dpvger.Study(
        name="s", data={"labels": LABELS, "columns": {"x": {"min": -5, "max": 5}}}, encoder="table"
    )
    (tmp_path / "reference.json").write_text(cohort(LABELS, "x", 1.85, 0))
    records = Records(np.random.default_rng(0).normal(size=(1000, 1)).astype(np.float32), np.zeros(1000, int))
    assert {len(differences(tmp_path, study, records)) for _ in range(200)} == {0, 1}


def test_a_column_without_figures_or_a_label_with_a_wide_interval_hides_no_other_unit(tmp_path):
    columns = {name: {"min": 0, "max": 1000} for name in "xy"}
    study = dpvger.Study(name="s", data={"labels": LABELS, "columns": columns}, encoder="curves")
    x = [None, {"value": 500, "low": None, "high": None}]
    y = [{"value": 90, "low": 70, "high": 110}, {"value": 90, "low": 0, "high": 900}]
    figures = {it: {"columns": {"x": {"median": x[n]}, "y": {"median": y[n]}}} for n, it in enumerate(LABELS)}
    (tmp_path / "reference.json").write_text(json.dumps(figures))
    values = np.random.default_rng(0).normal(1.1, 0.1, (300, 2)).astype(np.float32)
    found = [differences(tmp_path, study, Records(values * size, np.arange(300) % 2)) for size in (1, 85)]
    assert found == [["y is about 1.1 here, and 90 in the published cohort, for well"], []]


@pytest.fixture
def informed(ward):
    """A site that holds a model, by which the old are readmitted."""
    study, ages = ward.config.study.study, 20 + np.arange(2000) % 2 * 50
    labels = np.array(study.labels)[np.arange(2000) % 2]
    release = dpvger.fit_release(
        study,
        {"age": ages, "sex": ["F"] * 2000},
        labels,
        dpvger.Budget(epsilon=8, delta=1e-6),
        patients=range(2000),
    )
    ward.tick()
    model = dpvger.train([release]).to_bytes()
    return lambda reference: ward.answer(protocol.MODEL, model=model, reference=reference)


def alerts_after(ward, text):
    before = set(ward.ask(lambda ledger: ledger.fact("compared") or ()))
    ward.take_in(text)
    ward.until(lambda: set(ward.ask(lambda ledger: ledger.fact("compared") or ())) - before)
    return [each["text"] for each in ward.status()["alert_details"] if each["code"] == "export-unusual"]


@pytest.mark.slow
def test_the_alert_stays_at_the_site_and_holds_back_nothing(ward, informed):
    informed(cohort(ward.config.study.labels, "age", 48, 30))
    assert alerts_after(ward, rows(range(200))) == []
    swapped = (
        rows(range(200, 400)).replace("home", "x").replace("readmitted", "home").replace(",x", ",readmitted")
    )
    [text] = alerts_after(ward, swapped)
    assert "worse than chance (AUC 0.00)" in text
    maintenance.take_back(ward.config, text.split()[1].rstrip(","))
    decades = "".join(
        f"p{n},{2 + n % 2 * 5 + n % 7 / 10},F,{ward.config.study.labels[n % 2]}\n" for n in range(400, 600)
    )
    before = ward.answer()
    [text] = alerts_after(ward, f"patient,age,sex,outcome\n{decades}")
    assert "age is about 2.3 here, and 48 in the published cohort" in text
    assert ward.answer() == before
    ward.release(1)
    assert ward.counts("released") == [400]


@pytest.mark.slow
def test_a_hostile_reference_changes_nothing(ward, informed):
    informed('{"home": {"columns": {"age": {"median": {"value": "\\u001b[2J", "low": 1e999, "high": []}}}}}')
    assert alerts_after(ward, rows(range(200))) == []
    ward.release(1)
    assert ward.counts("released") == [200]
