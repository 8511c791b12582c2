import os
from contextlib import closing

import pytest
from hypothesis import HealthCheck, settings

from dpvger.base.offline import forbid_calls_home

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
