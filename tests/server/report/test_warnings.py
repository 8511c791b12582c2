"""Labels that drown in noise, and the labels' colours."""

import re

import numpy as np

from dpvger import Budget, Study
from dpvger.privacy.randomness import Randomness
from dpvger.studies.records import Records
from server.report.page import write_report
from tests.support.pages import Page, served, table

COLUMNS = {"age": {"min": 0, "max": 100}, "ward": {"values": ["east", "west"]}}
BUDGETS = {site: Budget(epsilon=1, delta=1e-6) for site in ("north", "south")}


def report(folder, labels, records, test=None):
    data = {"label": "outcome", "labels": labels, "columns": COLUMNS}
    study = Study.model_validate({"name": "wards", "encoder": "table", "data": data})
    return write_report(folder, *served(folder, study, records, BUDGETS, test))


def test_a_real_servers_report_names_the_label_that_drowns_and_no_other(tmp_path, monkeypatch):
    seeds = iter(range(9))
    monkeypatch.setattr(Randomness, "secret", lambda: Randomness.seeded(next(seeds), "north", 1))
    common = table(["home", "ward"])
    records = Records(common.values, np.r_[2, common.labels[1:]], common.ids)
    summary = Page(report(tmp_path, ["home", "ward", "rare"], records)).text["summary"]
    assert "1 label drowns in noise" in summary
    assert re.findall("“(.*?)” has about", summary) == ["rare"]
    assert "drown" not in Page(report(tmp_path / "fine", ["home", "ward"], common)).text["summary"]


def test_a_colour_stands_for_one_label_all_through_the_page(tmp_path):
    labels = [f"label{number}" for number in range(14)]
    text = report(tmp_path, labels, table(labels), table(labels, 600, seed=1)).read_text()
    palette = dict(re.findall(r"\.(\w+) \{ --colour: (#\w+)", text))
    keys = {(name, palette[colour]) for colour, name in re.findall(r'swatch (\w+)"></i><bdi>(\w+)', text)}
    assert len(keys) > 10
    assert len(keys) == len({name for name, _ in keys}) == len({colour for _, colour in keys})
