"""A --reproducible run makes the releases that version 0.1.0 made of the same scenario."""

import json
from pathlib import Path

import pytest

from dpvger.base.files import unpack
from tests.support.commands import run_here

SAMPLES = Path(__file__).parent / "1"


def contents(path):
    """All of a release, but for the last digits of its receipt, which follow the machine's maths library."""
    found = unpack(path.read_bytes(), "release", 1, path.name)
    header = json.loads(json.dumps(found.header), parse_float=lambda text: f"{float(text):.8g}")
    return found.digest, json.dumps(header), {name: array.tobytes() for name, array in found.arrays.items()}


@pytest.mark.slow
def test_seeded_releases_are_those_of_the_first_version(tmp_path):
    scenario = SAMPLES / "simulation/toy.yaml"
    assert (
        run_here("dpvger", "simulate", scenario, "--reproducible", "--backend=local", "--out", tmp_path) == 0
    )
    stored, made = (
        {path.name: contents(path) for path in folder.iterdir()}
        for folder in (SAMPLES / "reproducible", tmp_path / "releases")
    )
    assert made == stored != {}
