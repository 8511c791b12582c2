"""`results.json`, in the parts that a simulation and a real server share."""

import json
import platform
from importlib.metadata import distributions
from itertools import islice
from pathlib import Path
from typing import Any

import dpvger
from dpvger.base.disk import write_atomically
from dpvger.learning.metrics import forgetting
from server.core.library import Library

FORMAT = 1
FILE = "results.json"
Json = dict[str, Any]
_PACKAGES = ("torch", "numpy", "opacus", "flwr", "ray")  # Those that are installed have their version noted.


def results_of(library: Library, rounds: list[Json]) -> Json:
    """`rounds` holds each round's number and scores. A site's epsilon is the largest on its receipts."""
    history = [{label: own["accuracy"] for label, own in each["labels"].items()} for each in rounds]
    headers = [header for own in library.headers.values() for header in own.values()]
    packages = {name: each.version for name in _PACKAGES for each in islice(distributions(name=name), 1)}
    return {
        "format": FORMAT,
        "name": library.study.name,
        "private": library.replay.private,
        "final": {**(rounds[-1] if rounds else {}), "forgetting": forgetting(history)},
        "rounds": rounds,
        "sites": {site: _site(library, site) for site in sorted(library.headers)},
        "outside_code": sorted({name for header in headers for name in header.outside_code}),
        "noisy_counts": library.replay.counts,
        "study": library.study.model_dump(mode="json"),
        "versions": {"dpvger": dpvger.__version__, "python": platform.python_version(), **packages},
    }


def _site(library: Library, site: str) -> Json:
    headers = library.headers[site].values()
    return {
        "epsilon": max(header.epsilon for header in headers),
        "delta": max(header.delta for header in headers),
        "unit": library.study.data.unit,
        "generator": ", ".join(sorted({header.generator for header in headers})),
        "public_data": any(header.public_data for header in headers),
        "releases": sorted(library.headers[site]),
    }


def write_json(path: Path, value: Json) -> None:
    write_atomically(path, (json.dumps(value, indent=1, allow_nan=False) + "\n").encode())
