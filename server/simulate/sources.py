"""Reads a scenario's data, and splits off the test and public records."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

import dpvger.data
from dpvger.data.reading import read_records
from dpvger.data.records import Records
from dpvger.data.schema import Schema
from dpvger.study import Study
from dpvger.yaml_file import validated
from server.simulate.arrivals import Arrivals, deal, lots
from server.simulate.scenario import Scenario


@dataclass(frozen=True)
class Stream:
    """All that a run needs of its data. `test_sites` holds each test record's site, or -1."""

    study: Study
    arrivals: Arrivals
    test: Records
    test_sites: np.ndarray
    public: Records | None
    notes: tuple[str, ...] = ()


def load_stream(scenario: Scenario, path: Path) -> Stream:
    """`path` is the scenario's file, which relative paths start from."""
    data = scenario.data
    source = path.parent / data.source
    if data.source == "mnist":
        source = Path(dpvger.data.__file__).parent / "embedded" / "mnist.npz"
    schema = {key: getattr(data, key) for key in Schema.model_fields}
    with np.load(source) as file:
        height, width = file["test_images"].shape[1:3]
    schema["image"] = data.image or {"height": height, "width": width}
    study = validated(Study, {"name": scenario.name, "data": schema, "encoder": scenario.encoder}, str(path))
    train, test = (read_records(source, study.data, part).records for part in ("train", "test"))
    public = None
    if data.public_share:
        chosen = lots(train, scenario.seed, "public") < data.public_share
        public, train = train.take(chosen), train.take(~chosen)
    return Stream(study, deal(scenario, train), test, deal(scenario, test).sites, public)
