"""How the product meets Flower: the bundle that pyproject.toml declares, and the two adapters."""

import io
import re
import subprocess
import sys
import zipfile

import pytest
from flwr.cli.build import build_fab_from_disk

from server.operate.new_server import create_server, create_study
from tests.support.commands import ROOT, environment
from tests.support.rig import STUDY

ONE_TURN = """
import sys
from pathlib import Path
from flwr.app import Context, RecordDict
import server.service.flower_app as bundled
from server.simulate.consortium import LocalGrid

class Grid(LocalGrid):
    turns = 0
    def get_nodes(self):
        self.turns += 1
        return [] if self.turns == 1 else sys.exit(0)

assert Path(bundled.__file__).is_relative_to(Path.cwd())
bundled.app(Grid({}), Context(1, 1, {}, RecordDict(), {"server": sys.argv[1]}))
"""


@pytest.mark.slow
def test_the_server_app_runs_from_the_bundle_alone_and_writes_its_report(tmp_path):
    bundle = zipfile.ZipFile(io.BytesIO(build_fab_from_disk(ROOT)))
    bundle.extractall(tmp_path / "app")
    templates = {str(path.relative_to(ROOT)) for path in (ROOT / "server/report/templates").iterdir()}
    assert {name for name in bundle.namelist() if not name.endswith(".py")} == {
        "pyproject.toml",
        ".info/CONTENT",
        *templates,
    }
    create_study(tmp_path / "study.yaml", STUDY)
    path = create_server(
        tmp_path / "hub",
        tmp_path / "study.yaml",
        ["127.0.0.1"],
        {"listen": "127.0.0.1:9092", "poll": "0.1 s"},
    )
    command, variables = [sys.executable, "-c", ONE_TURN, path], environment(PYTHONPATH=str(tmp_path / "app"))
    ran = subprocess.run(command, cwd=tmp_path / "app", env=variables, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert "Report of the server" in (tmp_path / "hub/report.html").read_text()


def test_only_one_adapter_on_each_side_imports_flowers_internals():
    internal = re.compile(r"^\s*(from|import) flwr(?!\.(app|clientapp|serverapp) import)", re.MULTILINE)
    sources = [path for package in ("dpvger", "sites", "server") for path in (ROOT / package).rglob("*.py")]
    users = {path for path in sources if internal.search(path.read_text())}
    assert users - set((ROOT / "server/service/link").iterdir()) == {ROOT / "sites/service/link.py"}
