"""Follows the tutorials that start from a CSV file, as a reader would."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest

from tests.support.commands import ROOT, run_here


def words(output):
    """Without the tables' rules, which depend on the terminal, or the clipping, which follows the encoder."""
    return re.findall(r"\w+", re.sub(r"Rows clipped.*", "", output))


@pytest.fixture
def follow(tmp_path, monkeypatch, capsys):
    def following(name, scenario):
        for path in (ROOT / "docs/tutorials").glob("*.csv"):
            shutil.copy(path, tmp_path)
        monkeypatch.chdir(tmp_path)
        page = (ROOT / "docs/tutorials" / name).read_text("utf-8")
        blocks = re.findall(r"```(\w*)\n(.*?)```", page, re.DOTALL)
        for kind, text in blocks:
            if kind == "sh":
                assert run_here(*shlex.split(text)) == 0, text
            elif kind == "yaml":
                Path(scenario).write_text(text)
            elif kind == "text":
                assert words(text) == words(capsys.readouterr().out)
        return blocks

    return following


def test_the_tutorial_goes_from_a_csv_file_to_a_survival_curve(follow, capsys):
    """Its noise is secret, so the margins are wide."""
    follow("survival.md", "dialysis.yaml")
    screen = " ".join(capsys.readouterr().out.split())
    assert "Time All records fistula catheter" in screen
    assert 1.2 < float(re.search(r"catheter ([\d.]+) \(", screen)[1]) < 3.5
    assert 0.55 < json.loads(Path("runs/dialysis/results.json").read_text())["final"]["c_index"] < 0.72
    assert pd.read_csv("risks.csv").risk.mean() == pytest.approx(0.26, abs=0.1)


def test_the_tutorial_goes_from_a_csv_file_to_predictions(follow):
    blocks = follow("csv-to-predictions.md", "admissions.yaml")
    assert "final" in json.loads(Path("runs/admissions/results.json").read_text())
    predictions = pd.read_csv("predictions.csv")
    assert blocks[-1][1].startswith(",".join(predictions.columns))
    assert predictions.patient.tolist() == [30001, 30002, 30003]
    assert predictions.p_readmitted.between(0, 1).all()
