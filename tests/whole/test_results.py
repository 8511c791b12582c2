"""The manual's figures come from benchmarks/results.json, and benchmarks store theirs in it."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from benchmarks.results import PAGES, TABLE, cells, filled, stored
from tests.support.commands import ROOT, environment

# For each row of the README's results: the entry, row and column of each figure, from left to right.
HEADLINES = [
    [
        ("compare-three_hospitals", key, "Accuracy")
        for key in ("dpvger", "DP-FedAvg, absent labels masked", "All data pooled")
    ],
    [("sum-accuracy", "mnist-100-every-1", column) for column in ("Score", "One site")],
    [
        ("accuracy", key, column)
        for column in ("Accuracy (range)", "Published")
        for key in ("mnist-dct", "fashion-dct")
    ],
    [("schedules", "blood", it) for it in ("Summed, default", "Summed, every round", "One site, once")],
    [("scans", "blood", "Score")],
    [("reference", key, "Accuracy") for key in ("both", "descent", "descent-whitened")],
    [("reference", "frozen", "Accuracy")],
    [("scans", "x-rays-frozen", "Score")],
    *(
        [
            ("tables", f"{table}: curves", "1 site"),
            ("peers", table, "DP-EBM"),
            ("peers", table, "DP-FedAvg"),
            ("tables", f"{table}: curves", "No privacy"),
        ]
        for table in ("adult", "stroke_countries")
    ),
]


def numbers(text):
    return [round(float(it) / (100 if sign else 1), 6) for it, sign in re.findall(r"(\d+\.\d+)(%?)", text)]


def test_each_entry_stands_once_in_the_pages_as_it_is_stored():
    pages, entries = [page.read_text("utf-8") for page in PAGES.glob("*.md")], stored()
    assert sorted(name for page in pages for name in TABLE.findall(page)) == sorted(entries)
    for page in pages:
        assert page == filled(page, entries), "Run: python -m benchmarks.results"


def test_the_readmes_figures_are_the_stored_ones():
    section = (ROOT / "README.md").read_text("utf-8").partition("## Results")[2].partition("\n## ")[0]
    rows, entries = re.findall(r"^\|[^|]*\|[^|]*\|(.*)", section, re.MULTILINE)[2:], stored()
    assert [numbers(row) for row in rows] == [
        [numbers(cells(entries[name], key)[column])[0] for name, key, column in row] for row in HEADLINES
    ]


def test_each_command_names_a_benchmark_that_records_its_entry():
    for name, entry in stored().items():
        for module in re.findall(r"benchmarks\.(\w+)", " ".join(entry["commands"])):
            source = (ROOT / f"benchmarks/{module}.py").read_text("utf-8")
            assert re.search(rf'record\(f?"{re.sub("^compare-.*", "compare-", name)}', source), name


@pytest.mark.parametrize(
    ("asked", "options", "kept"), [("1", [], True), ("", [], False), ("1", ["--runs", "1"], False)]
)
def test_figures_are_stored_only_on_request_and_by_the_stated_method(tmp_path, asked, options, kept):
    shutil.copytree(PAGES, tmp_path / "docs/results")
    (folder := tmp_path / "benchmarks").mkdir()
    (folder / "__init__.py").touch()
    for name in ("results.py", "results.json"):
        shutil.copy(ROOT / "benchmarks" / name, folder)
    (folder / "accuracy.py").write_text(
        "from benchmarks.results import record\nrecord('accuracy', 'mnist-0.2', 0.5, 0.4, 0.6, 0.123456789)"
    )
    command = [sys.executable, "-m", "benchmarks.accuracy", *options]
    subprocess.run(command, cwd=tmp_path, env=environment(DPVGER_STORE=asked), check=True)
    expected = stored()
    if kept:
        expected["accuracy"]["rows"]["mnist-0.2"][2:6] = [0.5, 0.4, 0.6, 0.12346]
    assert json.loads((folder / "results.json").read_text("utf-8")) == expected
    row = "| | (0.2, 1.7e-6) | 50.0% (40.0%-60.0%) | 0.123 | 86.2% |"
    assert (row in (tmp_path / "docs/results/images.md").read_text("utf-8")) == kept
