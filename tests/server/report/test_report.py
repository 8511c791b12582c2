import base64
import io
import math
import re

import numpy as np
import pytest
from PIL import Image
from scipy.stats import norm

from dpvger import Budget, Prediction, Study
from dpvger.privacy.accounting import gaussian_mu
from server.core.library import Library
from server.core.results import results_of
from server.report import samples, scores
from server.report.charts import Axis
from server.report.figures import decimal, estimate, percent
from server.report.guarantee import Bound, at_most, overlaps
from server.report.page import timeline, write_report
from server.scenarios.scenario import load_scenario
from server.simulate.simulation import show_results, simulate
from tests.support import toy
from tests.support.pages import Page, loaded, served, table

HOSTILE = ['<script>alert(1)</script>"><img src=x>', "{{ 7*7 }} $\\frac$ &amp;", "\u202eevil 肺炎"]


def run(folder, reproducible=False, **changes):
    scenario, stream = loaded(folder, **changes)
    results = simulate(scenario, stream, folder / "run", reproducible=reproducible)
    return scenario, results, Page(folder / "run" / "report.html")


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulated")
    return folder, *run(folder)


def test_a_simulation_writes_every_part_with_results_first_and_the_card_last(simulated):
    _, _, results, page = simulated
    order = ["summary", "rounds", "final", "replay", "timeline", "privacy", "repeat", "card"]
    assert [each["id"] for each in page.all("section")] == order
    assert f"right {percent(results['final']['accuracy'])} of the time" in page.text["summary"]
    assert [row[0] for row in page.rows["rounds"][1:]] == toy.LABELS
    assert sum(int(cell or 0) for row in page.rows["final"][1:] for cell in row[1:]) == 400
    assert results["versions"]["torch"] in page.text["repeat"]


def test_the_timeline_shows_arrivals_releases_deletions_and_outages(simulated):
    _, _, results, page = simulated
    first, second = (each["arrived"] for each in results["sites"]["harbour"]["timeline"][:2])
    assert page.rows["timeline"][2][:3] == ["harbour", f"▲{first}", f"▲{second}◆×{first}"]  # noqa: RUF001
    assert sum(cell.get("class") == "offline" for cell in page.all("td")) == 1


def test_exact_figures_are_marked_and_samples_are_not(simulated):
    *_, page = simulated
    marked = {name for name, text in page.text.items() if "Real records: not private" in text}
    assert marked == {"summary", "card", "timeline", "rounds", "final", "privacy"}


def test_the_page_asks_for_nothing_outside(simulated):
    folder, *_, page = simulated
    links = [each[key] for _, each in page.tags for key in ("src", "href") if key in each]
    assert links
    assert all(link.startswith(("data:", "#")) for link in links)
    assert not re.search(r"url\(|@import|<script", (folder / "run" / "report.html").read_text("utf-8"))


def test_each_picture_shows_its_own_label(simulated):
    *_, page = simulated
    assert len(page.all("img")) == 4
    for label, image in enumerate(page.all("img")):
        strip = np.array(Image.open(io.BytesIO(base64.b64decode(image["src"].partition(",")[2]))))
        assert strip.reshape(2, 4, -1, 2, 4).mean((1, 2, 4)).argmax() == label


def test_the_printed_settings_repeat_the_scenario(simulated):
    folder, scenario, _, page = simulated
    (folder / "again.yaml").write_text("name: toy" + page.text["repeat"].partition("name: toy")[2])
    assert load_scenario(folder / "again.yaml") == scenario


def test_a_seeded_run_makes_no_privacy_claim(tmp_path):
    *_, page = run(tmp_path, reproducible=True, rounds=1, sites=1)
    text = " ".join(page.text.values())
    assert "NOT PRIVATE" in page.text[""]
    assert "--reproducible" in page.text["repeat"]
    assert not re.search("at most|is protected|differentially private|only: private", text)


def test_a_server_with_no_release_yet(tmp_path):
    library = Library(tmp_path / "releases", toy.STUDY, print)
    page = Page(write_report(tmp_path, results_of(library, []), library))
    assert [each["id"] for each in page.all("section")] == ["summary", "repeat"]
    assert "no model" in page.text["summary"]


def test_the_summary_counts_labels_that_are_never_right_or_never_tested(simulated, tmp_path):
    folder, _, results, page = simulated
    assert "never right" not in page.text["summary"]
    assert "No such record" not in page.text["summary"]
    labels = dict(list(results["final"]["labels"].items())[:3])
    labels["0"] = {**labels["0"], "accuracy": 0.0}
    worse = {**results, "final": {**results["final"], "labels": labels}}
    summary = Page(write_report(tmp_path, worse, Library(folder / "run/releases", toy.STUDY, print))).text[
        "summary"
    ]
    assert "On 1 label it is never right" in summary
    assert "No such record has 1 of its labels" in summary


def test_records_that_count_as_published_are_named_as_unprotected(simulated, tmp_path, capsys):
    assert "no protection" not in simulated[-1].text["summary"]
    gan = {"name": "a", "generator": {"kind": "dp-gan", "steps": 3, "warm_steps": 3}}
    data = {"source": "toy.npz", "labels": toy.LABELS, "public_share": 0.1}
    _, results, page = run(tmp_path, data=data, rounds=1, sites=[gan, {"name": "b"}])
    assert "those have no protection" in page.text["summary"]
    assert "They were used by: a." in page.text["privacy"]
    show_results(results, tmp_path)
    assert "no protection" in capsys.readouterr().out
    on_receipts = results_of(Library(tmp_path / "run/releases", toy.STUDY, print), [])["sites"]
    assert [site["public_data"] for site in on_receipts.values()] == [True, False]


def test_a_server_without_scores_states_each_budget(tmp_path):
    study = Study(name="toy", data=toy.STUDY.data, encoder="gradients")
    budgets = {"a": Budget(epsilon=0.5, delta=1e-6), "b": Budget(epsilon=8, delta=1e-7)}
    results, library, _ = served(tmp_path, study, toy.records(50), budgets)
    page = Page(write_report(tmp_path, {**results, "withdrawn": {"c": [1, 2, 3]}}, library))
    assert "Releases of c were withdrawn (rounds: 1-3)" in page.text["privacy"]
    assert "Withdrawn releases are not counted" in page.text["summary"]
    assert page.rows["timeline"][1:] == [["a", "◆", ""], ["b", "", "◆"]]
    assert "epsilon 8 and delta 1e-06 or better" in page.text["summary"]
    assert "next to no protection" in page.text["summary"]
    assert "at most 62.3%" in page.text["privacy"]
    assert ["2", "8.5", "1.1e-06", "100%", "100%"] in page.rows["privacy"]
    assert "Real records" not in " ".join(page.text.values())


def test_a_table_with_hostile_names(tmp_path):
    columns = {HOSTILE[0]: {"min": 0, "max": 100}, HOSTILE[1]: {"values": HOSTILE[:2]}}
    study = Study(name="t", data={"labels": HOSTILE, "patient": "id", "columns": columns}, encoder="table")
    known = served(tmp_path, study, table(HOSTILE, 30_000), {"a": toy.BUDGET}, table(HOSTILE, 900, seed=1))
    page = Page(write_report(tmp_path, *known))
    assert not page.all("script") + page.all("img")
    assert [row[0] for row in page.rows["final"][1:]] == [*HOSTILE[:2], "\\u202eevil 肺炎"]
    assert "\u202e" not in (tmp_path / "report.html").read_text("utf-8")
    assert "one patient, with all their records" in page.text["privacy"]

    replayed = samples.replayed(known[1].replay)
    ages = [np.average(line.xs, weights=line.ys) for line in replayed.numbers[0].lines]
    assert ages == pytest.approx([30, 50, 70], abs=8)
    first_ward = replayed.categories[HOSTILE[1]][HOSTILE[0]]
    assert first_ward[0] > 0.6 > 0.4 > max(first_ward[1:])


def test_a_hundred_sites_and_many_rounds_stay_complete(simulated, tmp_path, capsys):
    folder, _, results, _ = simulated
    north = results["sites"]["north"]
    log = [{**north["timeline"][0], "round": round} for round in range(1, 51)]
    sites = {f"s{n}": {**north, "timeline": log, "epsilon": 5 if n == 99 else 1} for n in range(100)}
    rounds = [{**results["final"], "round": round} for round in range(1, 51)]
    large = {**results, "sites": sites, "rounds": rounds}
    page = Page(write_report(tmp_path, large, Library(folder / "run" / "releases", toy.STUDY, print)))
    assert len(page.rows["timeline"]) == 101
    assert max(len(row) for row in page.rows["timeline"] + page.rows["rounds"]) <= scores.MOST_COLUMNS + 2
    assert page.rows["rounds"][0][-2] == "50"
    events = timeline(large, {name: [] for name in sites}).sites["s0"]
    assert sum(each.arrived for each in events) == 50 * log[0]["arrived"]

    show_results(large, tmp_path)
    printed = capsys.readouterr().out
    assert "s99" in printed
    assert "80 more sites" in printed


@pytest.mark.parametrize(("epsilon", "delta"), [(0.01, 0.01), (1, 1e-6), (6, 1e-3), (1000, 1e-6)])
def test_the_bounds_hold_for_our_mechanism_and_are_reached_by_the_worst(epsilon, delta):
    bound, mu = Bound(epsilon, delta), gaussian_mu(epsilon, delta)
    assert norm.cdf(mu / 2) <= bound.guess
    assert norm.cdf(mu + norm.ppf(0.01)) <= bound.hits(0.01)
    # Randomised response that confesses with chance delta. Outputs: "used", "yes", "no", "not used".
    lie = math.exp(-epsilon) / (1 + math.exp(-epsilon))
    used = np.array([delta, (1 - delta) * (1 - lie), (1 - delta) * lie, 0])
    assert bound.guess == pytest.approx(np.maximum(used, used[::-1]).sum() / 2)
    assert bound.hits(0.01) == pytest.approx(np.interp(0.01, used[::-1].cumsum(), used.cumsum()))


def test_bounds_are_rounded_up_and_overlaps_take_the_largest_budgets():
    assert at_most(Bound(1, 1e-6).guess) == "73.2%"
    budgets = {"a": (1, 3e-6), "b": (4, 1e-6), "c": (2, 1e-6)}
    found = overlaps({name: {"epsilon": e, "delta": d} for name, (e, d) in budgets.items()})
    assert [(k, bound.epsilon) for k, bound in found.items()] == [(1, 4), (2, 6), (3, 7)]
    assert [bound.delta for bound in found.values()] == pytest.approx([3e-6, 4e-6, 5e-6])


def test_the_matrix_keeps_the_labels_with_the_most_mistakes():
    truth = np.r_[np.arange(40), 30, 30, 35]
    chosen = np.r_[np.arange(40), 39, 39, 30]
    matrix = scores.confusion(Prediction(tuple(map(str, range(40))), np.eye(40)[chosen]), truth)
    assert matrix.labels[-3:] == ["30", "35", "39"]
    assert [row[-3:] for row in matrix.counts[-3:]] == [[1, 0, 2], [1, 1, 0], [0, 0, 1]]
    assert matrix.mistakes == [("30", "39", 2), ("35", "30", 1)]
    assert matrix.omitted == 40 - scores.MOST_COLUMNS


def test_the_curves_pass_through_the_points_counted_by_hand():
    risk, truth = np.array([0.9, 0.7, 0.4, 0.2]), np.array([1, 0, 1, 0])
    line = scores._roc(Prediction(("a", "b"), np.c_[1 - risk, risk]), truth).lines[1]
    assert line.name == "b (0.750)"
    assert set(zip(line.xs, line.ys, strict=True)) == {(0, 0), (0, 0.5), (0.5, 0.5), (0.5, 1), (1, 1)}
    (line,) = scores._precision(risk, truth == 1).lines
    assert set(zip(line.xs, line.ys, strict=True)) == {(0.5, 1), (1, 2 / 3)}
    assert not scores._precision(risk, truth == 2).lines


def test_a_model_s_score_is_drawn_level_until_the_next_model():
    found = [(0, None), (1, 0.6), (1, 0.6), (2, 0.8), (2, 0.8)]
    rounds = [{"round": at, "releases": held, "c_index": it} for at, (held, it) in enumerate(found, 1)]
    chart = scores.accuracy_by_round(rounds)
    corners = [(chart.across(x), chart.up(y)) for x, y in ((2, 0.6), (4, 0.6), (4, 0.8), (5, 0.8))]
    assert (chart.path(chart.lines[0]), chart.points(chart.lines[0])) == (corners, corners[::2])


def test_referral_removes_the_most_uncertain_first():
    prediction = Prediction(("a", "b"), np.array([[0.6, 0.4], [0.99, 0.01], [0.3, 0.7], [0.1, 0.9]]))
    kept = scores.accuracy_after_referral(prediction, np.array([1, 0, 0, 1]), np.array([0, 0.25, 0.5]))
    assert kept.tolist() == pytest.approx([0.5, 2 / 3, 1])


@pytest.mark.parametrize(
    ("low", "high"),
    [
        (1, 1),
        (70, 300),
        (110, 140),
        (0.05, 23),
        (1, 10_000),
        (1e-8, 8e-8),
        (1e-9, 1e9),
        (20_200_101, 20_200_105),
    ],
)
def test_an_axis_has_a_few_ticks_within_it_that_read_as_their_values(low, high):
    for axis in (Axis.over("", low, high), Axis.over("", -high, low), Axis.ratios("", low, high)):
        assert 2 <= len({text for _, text in axis.ticks}) == len(axis.ticks) <= 8
        for value, text in axis.ticks:
            assert axis.low <= value <= axis.high
            assert float(text.replace(",", "")) == pytest.approx(value, rel=1e-9, abs=0)


def test_axes_of_shares_ratios_and_rounds():
    assert [text for _, text in Axis.shares("", [0.953]).ticks] == [f"{n}%" for n in range(95, 101)]
    assert [text for _, text in Axis.ratios("", 0.5, 2).ticks] == ["0.5", "1", "2"]
    assert [text for _, text in Axis.over("", -0.3, 0.3).ticks] == ["-0.2", "0", "0.2"]
    assert [text for _, text in Axis.over("", 1, 2, whole=True).ticks] == ["1", "2"]
    assert [text for _, text in Axis.over("", 3, 3, whole=True).ticks] == ["3"]


def test_a_score_short_of_perfect_does_not_read_as_perfect():
    assert [percent(x) for x in (0.9856, 0.9996, 0.999999, 1)] == ["98.6%", "99.96%", "99.99%", "100.0%"]
    assert [decimal(x) for x in (0.8034, 0.9998, None)] == ["0.803", "0.9998", "-"]


def test_a_small_share_does_not_read_as_none():
    assert [percent(x) for x in (0.00032, 0.0012, 1e-17, 0)] == ["0.032%", "0.1%", "0.0%", "0.0%"]
    assert decimal(0.00032) == "0.00032"
    assert estimate((0.00032, 0.0001, 0.0012), ".1%") == "0.032% (0.010 to 0.120)"


@pytest.mark.parametrize(
    ("given", "text"),
    [
        ((1.052, 0.951, 1.149), "1.05 (0.95 to 1.15)"),
        ((3.712e-8, 3.66e-8, 3.77e-8), "3.71e-08 (3.66e-08 to 3.77e-08)"),
        ((2.0, 0.003, 1.07e13), "2.0 (0.003 to 1.1e+13)"),
        ((4.512e12, 4.4e12, 4.6e12), "4.51e+12 (4.40e+12 to 4.60e+12)"),
        ((1e-9, -3.2, 3.2), "1.0e-09 (-3.200 to 3.200)"),
        ((251_340.2, 249_000, 253_000), "251,340 (249,000 to 253,000)"),
        ((4e-8, 4e-8, 4e-8), "4.0e-08 (4.0e-08 to 4.0e-08)"),
        ((0, 0, 0), "0.0 (0.0 to 0.0)"),
    ],
)
def test_an_estimate_keeps_its_significant_digits_at_any_scale(given, text):
    assert estimate(given) == text
