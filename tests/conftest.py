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
