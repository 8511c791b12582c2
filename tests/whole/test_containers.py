"""What is checked of the container files without an engine."""

import json
import re
import shutil
import subprocess
import sys
import zipfile

import yaml

from tests.support.commands import ROOT, run_here

STAGES = dict(
    re.findall(r"FROM \S+ AS (\w+)\n((?:(?!FROM ).*\n)*)", (ROOT / "deploy/Dockerfile").read_text())
)


def test_no_party_runs_as_root_sees_anothers_folder_or_opens_a_port():
    services = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]
    parties = {name: each for name, each in services.items() if each["build"]["target"] != "demo"}
    for party in parties.values():
        stage, [volume] = STAGES[party["build"]["target"]], party["volumes"]
        assert re.findall(r"^USER (.*)", stage, re.MULTILINE) == ["10001"]
        *command, folder = json.loads(re.findall(r"^CMD (.*)", stage, re.MULTILINE)[0])
        assert run_here("dpvger", *command, "--help") == 0
        assert volume.endswith(f":{folder}")
        assert not party.keys() & {"ports", "user", "privileged"}
    assert len({party["volumes"][0] for party in parties.values()}) == len(parties) == 4


def test_the_files_that_enter_an_image_are_enough_to_build_the_package(tmp_path):
    for pattern in re.findall(r"^!(.*)", (ROOT / "deploy/Dockerfile.dockerignore").read_text(), re.MULTILINE):
        for path in ROOT.glob(pattern):
            (copy := tmp_path / path.relative_to(ROOT)).parent.mkdir(exist_ok=True)
            (shutil.copytree if path.is_dir() else shutil.copy)(path, copy)
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=tmp_path, check=True)
    with zipfile.ZipFile(*tmp_path.glob("dist/*.whl")) as wheel:
        assert {"sites/admin.py", "dpvger/data/embedded/mnist.npz"} <= set(wheel.namelist())
