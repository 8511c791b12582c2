import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from PIL import Image

from dpvger.base.devices import CPU
from dpvger.base.disk import exclusive
from dpvger.paper import experiment
from dpvger.paper.curves import CURVES
from dpvger.paper.experiment import Runs, findings
from dpvger.paper.learner import Learner
from tests.support.commands import run_here

split_mnist = cache(experiment.split_mnist)


@pytest.fixture
def paper(tmp_path, monkeypatch):
    monkeypatch.setattr(experiment, "split_mnist", split_mnist)
    return lambda *flags: run_here("dpvger.paper", "--out", tmp_path / "out", *flags)


def read(tmp_path, name):
    return json.loads((tmp_path / "out" / name).read_text())


@pytest.mark.slow
def test_a_quick_trial_writes_the_figure_and_five_fractions_for_each_curve(paper, tmp_path):
    names = ["vger", "dp_public_1", "coreset", "vcl", "gaussian_dct_1"]
    assert paper("--quick", "--curves", ",".join(names)) == 0
    curves = read(tmp_path, "paper.json")
    assert list(curves) == names
    assert all(len(each) == 5 and all(0 <= x <= 1 for x in each) for each in curves.values())
    assert curves["coreset"][0] > 0.8
    with Image.open(tmp_path / "out" / "figure1.png") as figure:
        assert figure.format == "PNG"


def test_it_resumes_after_a_failure_and_averages_seeds(paper, tmp_path, monkeypatch):
    calls = []

    def accuracies(curve, split, seed, device):
        calls.append((curve.method, seed))
        if len(calls) == 3:
            raise OSError("The disk is full")
        return [seed / 2] * 5

    monkeypatch.setattr(experiment, "accuracies", accuracies)
    flags = "--quick", "--curves", "vcl", "--curves", "joint", "--seeds", 2
    assert paper(*flags) == 1
    assert read(tmp_path, "paper.json") == {"vcl": [0] * 5, "joint": [0] * 5}
    assert paper(*flags) == 0
    assert calls == [("vcl", 0), ("joint", 0), ("vcl", 1), ("vcl", 1), ("joint", 1)]
    assert read(tmp_path, "paper.json") == {"vcl": [0.25] * 5, "joint": [0.25] * 5}


def test_bad_input_exits_with_2_and_keeps_the_folder(paper, tmp_path, capsys):
    saved = (
        '{"format": 1, "quick": true, "validation": false, "curves": {"vcl": {"0": [1, 0.5, 0.3, 0.2, 0.2]}}}'
    )
    runs = tmp_path / "out" / "runs.json"
    runs.parent.mkdir()
    for contents, flags, remedy in [
        (saved, ["--curves", "vgr"], "Did you mean 'vger'"),
        (saved, [], "made with --quick"),
        (saved, ["--quick", "--validation"], "made without --validation"),
        (saved[:-3], ["--quick"], "is damaged"),
    ]:
        runs.write_text(contents)
        assert paper(*flags) == 2
        assert remedy in capsys.readouterr().err
        assert runs.read_text() == contents
    with exclusive(runs.parent / ".lock", ""):
        assert paper() == 2
    assert "another run" in capsys.readouterr().err


def test_public_records_are_one_in_a_hundred_and_never_also_private(monkeypatch):
    split, seen = split_mnist(validation=False, quick=True), []
    learn = Learner.learn

    def spy(self, records, labels, **options):
        seen.append(({each.tobytes() for each in records}, {each.tobytes() for each in options["public"][0]}))
        return learn(self, records, labels, **options)

    monkeypatch.setattr(Learner, "learn", spy)
    next(experiment.accuracies(replace(experiment.shortened(CURVES["dp_public_1"]), steps=1), split, 0, CPU))
    ((private, public),) = seen
    assert len(public) == pytest.approx(len(split.train) / 100, abs=3)
    assert len(private) > 500
    assert private.isdisjoint(public)
    assert not np.array_equal(experiment.public_rows(split.train, 0), experiment.public_rows(split.train, 1))


def test_findings_are_reported_as_they_come_out():
    finals = {
        "dp_public_1": [0.9, 0.8],
        "dp_public_2": [0.95, 0.95],
        "coreset": [0.85, 0.85],
        "vger": [0.95, 0.95],
        "dp_no_public_5": [0.94],
    }
    curves = {name: {seed: [each] * 5 for seed, each in enumerate(own)} for name, own in finals.items()}
    assert [verdict for *_, verdict in findings(Runs(quick=False, validation=False, curves=curves))] == [
        "mixed (1 of 2 seeds)",
        "holds (2 of 2 seeds)",
        "holds (2 of 2 seeds)",
        "does not hold (0 of 1 seeds)",
    ]
