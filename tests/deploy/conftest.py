from contextlib import closing

import pytest

from sites.worker import Worker
from tests.deploy.ward import Ward


@pytest.fixture(scope="package")
def worker():
    with closing(Worker("gaussian")) as shared:
        yield shared


@pytest.fixture
def ward_with(tmp_path, worker):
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
