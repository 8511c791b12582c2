"""A site needs none of the simulator's packages, and imports none of them where they are installed."""

import ast
import re
import subprocess
import sys
import venv
from importlib.metadata import distribution, packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.commands import ROOT, environment, wait_until
from tests.support.rig import Rig, rows

LISTED = [name for name in (ROOT / "requirements-site.txt").read_text().splitlines() if name[0] != "#"]
ALL_OF_A_SITE = """
import pkgutil, sys
import sites, dpvger.data.reading, dpvger.measure.batch, dpvger.learning.predictions, opacus.accountants
from dpvger.measure.settings import GENERATORS
from dpvger.studies.encoder_settings import ENCODERS

for name in (each.name for each in pkgutil.walk_packages(sites.__path__, "sites.")):
    __import__(name)
for kind in (*ENCODERS.values(), *GENERATORS.values()):
    pkgutil.resolve_name(kind.code)
print(*{name.partition(".")[0] for name in sys.modules})
"""


def needed(requirements, found=None):
    """The installed packages that pip would take for these requirements, by name."""
    found = {} if found is None else found
    for requirement in requirements:
        package = distribution(requirement.name)
        name, extras = canonicalize_name(package.name), ["", *requirement.extras]
        if name not in found or requirement.extras:
            found[name] = package
            own = map(Requirement, package.requires or ())
            needed(
                [it for it in own if not it.marker or any(it.marker.evaluate({"extra": e}) for e in extras)],
                found,
            )
    return found


def environment_of(packages, folder):
    """A new virtual environment that holds links to just these packages. Returns its Python."""
    venv.create(folder, symlinks=True)
    [home] = folder.glob("lib/*/site-packages")
    tops = {file.parts[0]: each.locate_file(file.parts[0]) for each in packages for file in each.files}
    for name in tops.keys() - {"..", "__pycache__"}:
        (home / name).symlink_to(tops[name])
    return folder / "bin/python"


def test_the_list_has_whatever_a_sites_code_may_import():
    elsewhere = ("dpvger/paper", "dpvger/export", "dpvger/data/named.py", "dpvger/encoders/backbone.py")
    files = [path for name in ("dpvger", "sites") for path in (ROOT / name).rglob("*.py")]
    imported = set()
    for path in (path for path in files if not str(path.relative_to(ROOT)).startswith(elsewhere)):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported.add(getattr(node, "module", node.names[0].name).partition(".")[0])
    packages, owners = needed(map(Requirement, LISTED)), packages_distributions()
    outside = imported - sys.stdlib_module_names - {"dpvger", "sites"}
    assert {"torch", "flwr"} < outside
    assert not [name for name in outside if not packages.keys() & map(canonicalize_name, owners[name])]
    assert not packages.keys() & {"ray", "matplotlib", "scikit-learn"}


@pytest.mark.slow
def test_a_site_imports_neither_ray_nor_matplotlib_nor_the_servers_code():
    run = subprocess.run(
        [sys.executable, "-c", ALL_OF_A_SITE], env=environment(), capture_output=True, text=True
    )
    assert "flwr" in run.stdout.split(), run.stderr
    assert not set(run.stdout.split()) & {"ray", "matplotlib", "server", "sklearn"}


@pytest.mark.slow
def test_a_site_with_only_its_own_packages_releases_and_predicts(tmp_path):
    python = environment_of(needed(map(Requirement, LISTED)).values(), tmp_path / "venv")
    plan = [python, "-m", "dpvger", "plan", "three_hospitals", "--epsilon=1", "--out", tmp_path]
    refusal = subprocess.run(plan, env=environment(), capture_output=True, text=True).stderr
    assert re.fullmatch(r"Error: this needs \w+, which is not installed.*\n", refusal)
    with Rig(tmp_path) as rig:
        site = rig.add_site("north")
        rig.server.start()
        site.start(python)
        site.says("Connected")
        site.drop(rows(range(40)))
        wait_until(lambda: list(site.folder.glob("records/*")))
        rig.close_intake(1)
        wait_until(site.receipts)
        rig.open_round(2)
        wait_until((site.folder / "model.safetensors").exists)
    (new := tmp_path / "new.csv").write_text(rows([0, 1]))
    predict = ["site", "predict", site.config.path, new, "--out", tmp_path / "out.csv"]
    subprocess.run([python, "-m", "dpvger", *predict], env=environment(), check=True)
    _, young, old = (tmp_path / "out.csv").read_text().splitlines()
    assert ("home" in young, "readmitted" in old) == (True, True)
