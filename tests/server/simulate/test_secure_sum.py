"""The secure sum through `dpvger simulate`, and the trials and forecast that must agree with it."""

import json
from dataclasses import replace

import numpy as np
import pytest

from dpvger.encoders.choice import encoder_of
from server.scenarios.noise_forecast import noise_ratios, too_noisy, warning
from server.scenarios.scenario import load_scenario, with_sum
from server.scenarios.sources import load_stream
from server.simulate.simulation import _SimulatedHost
from server.simulate.trial import releases_of
from tests.support import toy
from tests.support.commands import run_here
from tests.support.pages import Page, loaded

SITES = [
    {"name": "a"},
    {"name": "b", "retention": 3, "release_every": 3},
    {"name": "c"},
    {"name": "late", "offline": [1, 2]},
    {"name": "gone", "offline": [5]},
    {"name": "strict", "privacy": {"epsilon": 2, "delta": 1e-6}},
    {"name": "wary", "aggregation": "plain"},
    {"name": "gan", "generator": {"kind": "dp-gan", "steps": 2}, "retention": 5, "release_every": 5},
]
SUM = {"kind": "secure", "colluders": 1, "every": 1}


@pytest.mark.slow
def test_a_mixed_consortium_that_is_stopped_and_resumed(tmp_path, monkeypatch, capsys):
    path, out = (
        toy.scenario(tmp_path, sites=SITES, rounds=5, aggregation={**SUM, "every": 2}),
        tmp_path / "run",
    )
    command = ("server.simulate", path, "--backend", "local", "--reproducible", "--out", out)
    after_turn = _SimulatedHost.after_turn
    with monkeypatch.context() as patch:
        patch.setattr(
            _SimulatedHost, "after_turn", lambda host, round: after_turn(host, round) if round < 4 else 1 / 0
        )
        with pytest.raises(ZeroDivisionError):
            run_here(*command)
    assert run_here(*command) == 0

    results = json.loads((out / "results.json").read_text())
    sums = results["aggregation"]["sums"]
    assert sorted(([each["round"], each["members"]] for each in sums), key=str) == [
        [2, {"a": [1, 2], "c": [1, 2], "gone": [1, 2]}],
        [2, {"strict": [1, 2]}],
        [4, {"a": [3, 4], "b": [1, 3], "c": [3, 4], "gone": [3, 4]}],
        [4, {"late": [1, 4]}],  # Its share is from before the first hints.
        [4, {"strict": [3, 4]}],
        [5, {"a": [5, 5], "b": [4, 5], "c": [5, 5], "late": [5, 5]}],
        [5, {"strict": [5, 5]}],
    ]
    assert all(  # One member may collude, and among six participants one may be lost.
        each["noise"] == pytest.approx(len(each["members"]) / max(len(each["members"]) - 2, 1))
        for each in sums
    )
    assert results["final"]["accuracy"] > 0.9
    assert all(site["deleted"] == site["arrived"] for site in results["sites"].values())
    printed = capsys.readouterr()
    assert "6 sites of 8 sent 15 masked shares, in 7 sums with the noise of 11.0 plain" in printed.out
    assert "gone was offline at the end, so 1 of" in printed.err
    page = Page(out / "report.html")
    assert "15 masked shares, 6 plain releases" in page.text["summary"]
    marks = {row[0]: "".join(c for c in "".join(row) if c in "◇◆") for row in page.rows["timeline"]}
    assert [marks[name] for name in ("a", "late", "gone", "wary")] == ["◇◆◇◆◆", "◇◇◇◆◆", "◇◆◇◆◇", "◆◆◆◆◆"]
    assert len(page.all("img")) == 4

    scenario = load_scenario(path)
    trials = releases_of(scenario, load_stream(scenario, path), reproducible=True)
    assert {each.data for each in trials} == {
        each.read_bytes() for each in out.glob("releases/*.safetensors")
    }


def test_the_forecast_matches_the_noise_in_a_sum(tmp_path):
    scenario, stream = loaded(tmp_path, rounds=2, sites=5, aggregation={**SUM, "colluders": 3, "every": 2})
    nothing = stream.arrivals.take(np.zeros(4000, bool))
    [total] = releases_of(scenario, replace(stream, arrivals=nothing), True)
    length = np.sqrt(np.mean([np.square(each.arrays["sum"]).sum() for each in total.generators.values()]))
    forecast = noise_ratios(scenario, stream.study, {"0": 300})["0"]
    assert length / 300 / encoder_of(stream.study).bound == pytest.approx(forecast, rel=0.15)


def test_the_warning_offers_the_least_sum_that_saves_a_label(tmp_path):
    scenario, stream = loaded(tmp_path, rounds=6, sites=30)
    study, totals = stream.study, {"0": 50}
    every = int(warning(scenario, study, totals).partition("colluders: 1, every: ")[2][0])
    assert not too_noisy(with_sum(scenario, every=every), study, totals)
    sooner = warning(with_sum(scenario, every=every - 1), study, totals)
    assert f"set aggregation.every to {every}," in sooner
    assert "retention" not in sooner
