import os
from contextlib import closing

import pytest
from hypothesis import HealthCheck, settings

from dpvger.base.machine import forbid_calls_home

forbid_calls_home()
# The tests' tensors are tiny, and threads that wait on a busy machine cost far more than they give.
os.environ.setdefault("OMP_NUM_THREADS", "1")
for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):  # Tests read what commands print, as plain text.
    os.environ.pop(name, None)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def worker():
    from sites.service.worker import Worker

    with closing(Worker("gaussian")) as shared:
        yield shared


@pytest.fixture
def ward_with(tmp_path, worker):
    from tests.support.ward import Ward

    wards = []

    def make(name="north", **choices):
        wards.append(Ward.create(tmp_path, worker, name, **choices))
        return wards[-1]

    yield make
    for ward in wards:
        ward.stop()


@pytest.fixture
def ward(ward_with):
    return ward_with()


@pytest.fixture(scope="session")
def _installed_examples(tmp_path_factory):
    from tests.support.plugins import install

    return install(tmp_path_factory.mktemp("examples"))


@pytest.fixture
def examples(_installed_examples):
    """The encoder `thumbnail` and the generator `spheres`: installed, but not yet allowed."""
    from tests.support.plugins import on_path

    with on_path(_installed_examples) as folder:
        yield folder


@pytest.fixture
def dpvger(tmp_path, monkeypatch, capsys):
    """Runs a command beside the folders of a server and three sites, which have not approved each other."""
    from tests.support.commands import run_here
    from tests.support.summing import NAMES, STUDY

    def run(line, *more, status=0):
        assert run_here("dpvger", *line.split(), *more) == status, capsys.readouterr()
        return "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    run(f"server study study.yaml {STUDY} --column age=0:100 --colluders 1 --every 2 --period", "1 hour")
    run("server init hub --study study.yaml --host 127.0.0.1")
    for name in NAMES:
        where = "--invitation hub/invitation.json"
        assert f"{name}.keys.json" in run(f"site init {name} --name {name} {where} --epsilon 1 --delta 1e-6")
        run(f"server admit hub {name}/{name}.keys.json")
        with (tmp_path / name / "site.yaml").open("a") as file:
            file.write("settle: 0 s\n")
    return run


@pytest.fixture
def study(dpvger, tmp_path, worker):
    from tests.support.summing import Study

    made = Study(tmp_path, worker)
    yield made
    for ward in made.wards:
        ward.stop()
