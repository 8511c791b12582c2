import json
import re
from dataclasses import replace

import numpy as np
import pytest
import yaml
from PIL import Image

from dpvger.encoders.choice import encoder_of
from dpvger.measure.gaussian import noise_ratio
from server.compare.fedavg import batches_of
from server.planner.sweeps import SWEEPS, split_again
from server.scenarios.noise_forecast import noise_ratios, too_noisy, warning
from server.scenarios.scenario import with_epsilon, with_release_every
from server.simulate.trial import releases_of
from server.trials import folder_for
from tests.support import toy
from tests.support.commands import run_here
from tests.support.pages import loaded

STRICT = {"epsilon": 0.5, "delta": 1e-6}


def test_the_forecast_matches_the_noise_that_is_really_added(tmp_path):
    scenario, stream = loaded(tmp_path, rounds=4, sites=3, privacy=STRICT)
    scenario = with_release_every(scenario, 1)
    forecast = noise_ratios(scenario, stream.study, {"0": 300})["0"]
    assert forecast == pytest.approx(noise_ratio(stream.study, scenario.privacy, 25, 12))

    nothing = stream.arrivals.take(np.zeros(4000, bool))
    releases = list(releases_of(scenario, replace(stream, arrivals=nothing), True))
    noise = [sum(each.generators[label].arrays["sum"] for each in releases) for label in toy.LABELS]
    length = np.sqrt(np.square(noise).sum(1).mean())
    assert length / 300 / encoder_of(stream.study).bound == pytest.approx(forecast, rel=0.15)


def test_each_remedy_is_the_least_that_works(tmp_path):
    scenario, stream = loaded(tmp_path, rounds=6, sites=3, privacy=STRICT)
    study, totals = stream.study, {"0": 400, "1": 50_000}
    text = warning(scenario, study, totals)
    assert "'0'" in text
    assert "'1'" not in text
    needed, pace, epsilon = (
        float(re.search(pattern + r" ([\d.,]*\d)", text)[1].replace(",", ""))
        for pattern in ("it needs", "retention to", "epsilon to")
    )
    assert warning(scenario, study, {"0": needed}) is None
    assert too_noisy(scenario, study, {"0": needed - 1})
    assert not too_noisy(with_release_every(scenario, int(pace)), study, totals)
    assert too_noisy(with_release_every(scenario, int(pace) - 1), study, totals)
    assert not too_noisy(with_epsilon(scenario, epsilon), study, totals)
    assert too_noisy(with_epsilon(scenario, epsilon * 0.6), study, totals)


def test_a_label_with_no_records_is_named_and_one_that_never_arrives_is_not(tmp_path):
    scenario, stream = loaded(tmp_path, rounds=[{"labels": [0, 1]}], sites=1)
    text = warning(scenario, stream.study, {"0": 0, "1": 5000, "2": 0})
    assert "1 label would drown" in text
    assert "'0': no record" in text
    assert "epsilon" not in text


@pytest.mark.parametrize(("epsilon", "warned"), [(0.01, True), (4, False)])
def test_a_simulation_warns_before_its_first_round(tmp_path, capsys, epsilon, warned):
    path = toy.scenario(tmp_path, rounds=1, sites=1, privacy={"epsilon": epsilon, "delta": 1e-6})
    assert run_here("server.simulate", path, "--backend", "local", "--out", tmp_path / "run") == 0
    assert ("4 labels would drown" in capsys.readouterr().err.partition("Round 1")[0]) == warned


def test_expected_sizes_are_checked_with_no_data(tmp_path, capsys):
    columns = {"age": {"min": 0, "max": 100}}
    data = {"source": "absent.csv", "label": "y", "labels": ["well", "a=b"], "columns": columns}
    settings = {"name": "t", "data": data, "encoder": "table", "privacy": STRICT, "rounds": 12, "sites": 5}
    (tmp_path / "t.yaml").write_text(yaml.safe_dump(settings))
    assert run_here("server.planner", tmp_path / "t.yaml", "--expect", "a=b=40", "--expect", "10,000") == 0
    printed = capsys.readouterr().out
    assert re.search(r"well +10,000", printed)
    assert "1 label would drown in noise.\n  'a=b': about 40 records" in printed


def test_sweeps_change_what_they_say(tmp_path):
    sites = [{"name": "a", "privacy": {"epsilon": 9, "delta": 1e-9}}, {"name": "b"}]
    scenario, stream = loaded(tmp_path, sites=sites)

    def batches(key, value, most):
        varied = SWEEPS[key].vary(scenario, value, most)
        return batches_of(
            varied, (split_again(varied, stream) if SWEEPS[key].splits_again else stream).arrivals
        )

    budgets = {(each.budget.epsilon, each.budget.delta) for each in batches("epsilon", 0.3, 1)}
    assert budgets == {(0.3, 1e-9), (0.3, 1e-6)}
    assert [each.round for each in batches("release_every", 2, 3)] == [2, 2, 3, 3]
    split, joined = batches("sites", 5, 10), batches("joining", 5, 10)
    assert len(split) == len(joined) == 15
    assert sum(len(each.rows) for each in split) == 4000
    assert sum(len(each.rows) for each in joined) == pytest.approx(2000, abs=150)


def test_the_command_shows_what_epsilon_buys(tmp_path, capsys):
    sweeps = ["--epsilon", "4, 0.001", "--sites", "2", "--seeds", 2, "--backend", "local"]
    path = toy.scenario(tmp_path, rounds=1, sites=1)
    assert run_here("server.planner", path, *sweeps, "--out", tmp_path / "out") == 0
    found = json.loads((tmp_path / "out" / "plan.json").read_text())["sweeps"]
    strict, loose = found["epsilon"]
    assert (strict["value"], sorted(strict["drowning"]), loose["drowning"]) == (0.001, toy.LABELS, [])
    assert loose["accuracy"]["mean"] > 0.9
    assert len(found["sites"][0]["accuracy"]["runs"]) == 2
    assert len((tmp_path / "out" / "plan.csv").read_text().splitlines()) == 4
    assert Image.open(tmp_path / "out" / "plan.png").width > 600
    assert "Gain in Accuracy" in capsys.readouterr().out


def test_schedules_are_scored_in_every_round_beside_the_default(tmp_path, capsys):
    flags = ["--every", "3", "--seeds", 1, "--backend", "local", "--out", tmp_path / "out"]
    assert run_here("server.planner", toy.scenario(tmp_path, rounds=5, sites=2), *flags) == 0
    found = json.loads((tmp_path / "out" / "plan.json").read_text())
    default, [slow] = found["default_schedule"]["every"], found["sweeps"]["every"]
    assert (default["models"], slow["models"]) == ([1, 2, 4, 5], [3, 5])
    first, second, third, fourth, last = (each["mean"] for each in slow["by_round"])
    assert (first, second, third, last) == (None, None, fourth, slow["accuracy"]["mean"])
    assert slow["over_rounds"]["mean"] == pytest.approx((1 / 4 + 1 / 4 + third + fourth + last) / 5)
    assert default["by_round"][0]["mean"] > 0.5
    assert re.search(r"default +[\d.]+% +1, 2, 4, 5", capsys.readouterr().out)


def test_a_sweep_of_the_secure_sum_states_its_terms(tmp_path, capsys):
    path = toy.scenario(tmp_path, rounds=1, sites=6, privacy={"epsilon": 0.25, "delta": 1e-6})
    flags = ["--colluders", "1,5", "--seeds", 1, "--backend", "local", "--out", tmp_path / "out"]
    assert run_here("server.planner", path, *flags) == 0
    few, many = json.loads((tmp_path / "out" / "plan.json").read_text())["sweeps"]["colluders"]
    assert (len(few["drowning"]), len(many["drowning"])) == (0, 4)
    assert "No more than 1 site may side with the server" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--epsilon", "1,x"], "not a list of numbers"),
        (["--epsilon", ""], "not a list of numbers"),
        (["--epsilon", "0"], "no usable epsilon"),
        (["--epsilon", "nan"], "finite"),
        (["--sites", "1.5"], "whole numbers"),
        (["--joining", "inf"], "whole numbers"),
        (["--release-every", "4"], "1 to 3, the number of rounds"),
        (["--expect", "7=10"], "not one of the labels"),
        (["--expect", "0=-1"], "no number of records"),
        (["--expect", "9", "--sites", "2"], "takes no sweep"),
        (["--seeds", "1", "--out", "toy.npz"], "cannot be created"),
    ],
)
def test_bad_flags_are_refused(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert run_here("server.planner", toy.scenario(tmp_path), "--backend", "local", *arguments) == 2
    assert message in capsys.readouterr().err


def test_the_default_folder_keeps_earlier_results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder_for(None, "x-plan") / "plan.json").write_text("{}")
    assert folder_for(None, "x-plan").name == "x-plan-2"


def test_encoders_are_compared(tmp_path, capsys):
    given = [
        "dpvger",
        "plan",
        toy.scenario(tmp_path),
        "--backend=local",
        "--seeds=2",
        "--out",
        tmp_path / "out",
    ]
    assert run_here(*given, "--encoders", "pixels, dct") == 0
    points = json.loads((tmp_path / "out/plan.json").read_text())["sweeps"]["encoders"]
    assert [point["value"] for point in points] == ["pixels", "dct"]
    assert min(point["accuracy"]["mean"] for point in points) > 0.5
    assert run_here(*given, "--encoders", "pixel") == 2
    assert "--encoders pixel" in capsys.readouterr().err
