import json
import subprocess
import sys
import zipfile

import pytest

from tests.support.commands import ROOT, environment, line


@pytest.mark.slow
def test_a_wheel_runs_a_shipped_scenario_on_its_own_mnist_from_any_folder(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "installed")
    small = ["rounds=[{labels: [0, 1]}]", "sites=1", "classifier={hidden: [16], steps: 50}"]
    command = line(
        "server.simulate", "three_hospitals", "--backend=local", *(f"--set={each}" for each in small)
    )
    variables = environment(PYTHONPATH=str(tmp_path / "installed"), DPVGER_DATA_DIR=str(tmp_path / "nothing"))
    run = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    results = json.loads((tmp_path / "runs/three_hospitals/results.json").read_text())
    assert results["sites"]["site1"]["arrived"] == 5923 + 6742
    assert results["final"]["accuracy"] > 0.9
