"""Follows docs/tutorials/csv-to-predictions.md as a reader would."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pandas as pd

from tests.support.commands import ROOT, run_here


def words(output):
    """Without the tables' rules, which depend on the terminal, or the clipping, which follows the encoder."""
    return re.findall(r"\w+", re.sub(r"Rows clipped.*", "", output))


def test_the_tutorial_goes_from_a_csv_file_to_predictions(tmp_path, monkeypatch, capsys):
    for name in ("admissions.csv", "new_patients.csv"):
        shutil.copy(ROOT / "docs/tutorials" / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/tutorials/csv-to-predictions.md").read_text("utf-8")
    blocks = re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL)
    for kind, text in blocks:
        if kind == "sh":
            assert run_here(*shlex.split(text)) == 0, text
        elif kind == "yaml":
            Path("admissions.yaml").write_text(text)
        elif kind == "text":
            assert words(text) == words(capsys.readouterr().out)
    assert "final" in json.loads(Path("runs/admissions/results.json").read_text())
    predictions = pd.read_csv("predictions.csv")
    assert blocks[-1][1].startswith(",".join(predictions.columns))
    assert predictions.patient.tolist() == [30001, 30002, 30003]
    assert predictions.p_readmitted.between(0, 1).all()
