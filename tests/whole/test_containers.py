"""What is checked of the container files without an engine."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from itertools import product
from pathlib import Path

import yaml

from tests.support.commands import ROOT, run_here

PACKAGES = ("dpvger", "server", "sites")
PLACES = ("", "runs", "deploy", "scenarios", *PACKAGES, "dpvger/data/embedded", "server/report/templates")
SECRETS = ("site.key", "site.yaml", "ledger.sqlite", "inbox/a.csv", "inbox/IM0001", "report.md", ".env")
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


def context_of(root):
    """The files that .dockerignore lets through: the last pattern that matches a path or a parent decides."""
    rules = []
    for line in re.findall(r"^[^#\n].*", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        pattern = re.escape(line.lstrip("!")).replace(r"\*\*/", "(.+/)?").replace(r"\*", "[^/]*")
        rules.insert(0, (re.compile(f"{pattern}(/.*)?").fullmatch, line.startswith("!")))
    files = (path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file())
    return {file for file in files if next((kept for matches, kept in rules if matches(file)), True)}


def test_an_image_gets_the_whole_package_and_nothing_that_a_party_left_in_the_clone(tmp_path):
    clone, context, image = (tmp_path / name for name in ("clone", "context", "image"))
    for name in (*PACKAGES, "scenarios", "deploy"):
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__"))
    for file in filter(Path.is_file, ROOT.iterdir()):
        shutil.copy(file, clone)
    package = {it.relative_to(clone).as_posix() for name in PACKAGES for it in (clone / name).rglob("*.*")}
    for place, name in product(PLACES, SECRETS):
        (file := clone / place / "SECRET" / name).parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    for place, suffix in product(PLACES, (".key", ".csv", ".sqlite", ".npz")):
        (clone / place / f"SECRET{suffix}").touch()
    for file in context_of(clone):
        (context / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(clone / file, context / file)
    assert {it.name for it in context.rglob("*") if it.is_file() and "SECRET" in str(it)} == {"IM0001"}

    for *sources, target in map(str.split, re.findall(r"^COPY (.*)", STAGES["source"], re.MULTILINE)):
        (image / target).mkdir(parents=True, exist_ok=True)
        for path in (path for source in sources for path in context.glob(source)):
            shutil.copytree(path, image / target, dirs_exist_ok=True) if path.is_dir() else shutil.copy(
                path, image / target
            )
    subprocess.run(
        re.findall(r"^RUN (.*)", STAGES["source"], re.MULTILINE)[0], shell=True, cwd=image, check=True
    )
    assert not list(image.rglob("SECRET*"))
    later = "".join(stage for name, stage in STAGES.items() if name != "source")
    copied = ["constraints.txt requirements-site.txt /src/", "--from=source /src /src"]
    assert re.findall(r"^(?:COPY|ADD) (.*)", later, re.MULTILINE) == copied

    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=image, check=True)
    with zipfile.ZipFile(*image.glob("dist/*.whl")) as wheel:
        assert package | {"server/scenarios/shipped/sepsis.yaml"} <= set(wheel.namelist())
