"""The report of a table: its odds ratios, and the model card against TRIPOD+AI."""

import math
import re

import numpy as np
import pandas as pd
import pytest
import yaml

from dpvger.studies.study import Card
from server.scenarios.scenario import load_scenario
from server.scenarios.sources import load_stream
from server.simulate.simulation import simulate
from tests.support.commands import ROOT
from tests.support.pages import Page

# Table 2 of Collins et al., BMJ 2024, without the title and the abstract: the items that have parts.
PARTS = {3: "abc", 5: "ab", 6: "abc", 8: "abc", 9: "abc", 12: "abcdefg", 18: "abcdef", 20: "abc", 23: "ab"}
CHECKLIST = {f"{item}{part}" for item in range(3, 28) for part in {**PARTS, 27: "abc"}.get(item, [""])}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """A concentration of about 4e-8 raises the risk, and smoking multiplies the odds by three."""
    folder, random, size = tmp_path_factory.mktemp("table"), np.random.default_rng(0), 20_000
    hydrogen, smoker = random.normal(4e-8, 8e-9, size), random.random(size) < 0.4
    ill = random.logistic(size=size) < (hydrogen - 4e-8) / 1.6e-8 + math.log(3) * smoker - 1.5
    rows = {
        "hydrogen": hydrogen,
        "smoker": np.where(smoker, "smokes", "never"),
        "y": np.where(ill, "ill", "well"),
    }
    pd.DataFrame(rows).to_csv(folder / "rows.csv", index=False)
    columns = {"hydrogen": {"min": 1e-8, "max": 8e-8}, "smoker": {"values": ["never", "smokes"]}}
    keys = {
        "name": "small",
        "data": {"source": "rows.csv", "label": "y", "labels": ["well", "ill"], "columns": columns},
        "encoder": "curves",
        "privacy": {"epsilon": 1, "delta": 1e-6},
        "rounds": 1,
        "sites": 1,
        "card": {"limits": "Adults <b>only</b>.", "threshold": "A miss costs as much as a false alarm."},
    }
    (path := folder / "scenario.yaml").write_text(yaml.safe_dump(keys))
    scenario = load_scenario(path)
    simulate(scenario, load_stream(scenario, path), folder / "run", reproducible=True)
    return folder / "run/report.html"


def asked(report):
    """Each entry of the card: its items, and the key that it lacks."""
    entries = re.findall(r"<small>TRIPOD\+AI (.*?)</small>(.*?)</dd>", report.read_text("utf-8"), re.DOTALL)
    return [(items, "".join(re.findall(r"<code>card\.(\w+)", text))) for items, text in entries]


def test_the_odds_ratios_follow_the_summary_and_nothing_is_missing_before_the_card(report):
    page = Page(report)
    order = [each["id"] for each in page.all("section")]
    assert (order[:2], order[-1]) == (["summary", "effects"], "card")
    assert [name for name, text in page.text.items() if "Missing:" in text] == ["card"]


def test_an_odds_ratio_is_drawn_where_the_log_axis_says(report):
    forest = report.read_text("utf-8").partition('<table class="forest')[2].partition("</table>")[0]
    assert "Odds ratio (log scale)" in forest
    places, values = np.array(re.findall(r'<text x="([\d.]+)%"[^>]*>([\d.]+)<', forest), float).T
    assert {0.5, 1, 2} <= set(values)
    line = np.polyfit(places, np.log(values), 1)
    np.testing.assert_allclose(np.polyval(line, places), np.log(values), atol=0.01)
    (dot,) = re.findall(r'<circle cx="([\d.]+)%', forest)
    written = float(
        next(row for row in Page(report).rows["effects"] if "smokes" in " ".join(row))[-2].split()[0]
    )
    assert math.exp(np.polyval(line, float(dot))) == pytest.approx(written, abs=0.06)
    assert written == pytest.approx(3, abs=0.5)


def test_a_tiny_mean_keeps_its_digits(report):
    row = next(row for row in Page(report).rows["cohort"] if row[0] == "hydrogen: mean")
    assert [float(cell.split()[0]) for cell in row[1:]] == pytest.approx([4e-8, 3.9e-8, 4.25e-8], rel=0.03)


def test_the_card_covers_every_item_of_the_checklist(report):
    listed = {item for items, _ in asked(report) for item in items.split(", ")}
    whole = {item.rstrip("abcdefg") for item in CHECKLIST}
    assert listed <= CHECKLIST | whole
    assert not {item for item in CHECKLIST if not {item, item.rstrip("abcdefg")} & listed}


def test_each_key_is_shown_or_asked_for_under_the_items_that_the_manual_gives(report):
    manual = (ROOT / "docs/reference/model-card.md").read_text("utf-8")
    items = dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", manual, re.MULTILINE))
    assert list(items) == list(Card.model_fields)
    assert (items.pop("limits"), items.pop("threshold")) == ("26", "15")
    assert {key: own for own, key in asked(report) if key} == items
    card = Page(report).text["card"]
    assert "Adults <b>only</b>." in card
    assert "A miss costs as much" in card
