"""A run's folder: which scenario it belongs to, and how far it has come."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path

import numpy as np

from dpvger.base.disk import PARTIAL, exclusive, remove_partial_files
from dpvger.errors import InputError
from dpvger.studies.study import first_difference
from server.core.results import Json, write_json
from server.scenarios.scenario import Scenario
from server.scenarios.sources import Stream

FORMAT = 1
FILE = "run.json"
LOCK = "run.lock"


def identity_of(scenario: Scenario, stream: Stream, reproducible: bool) -> Json:
    """What must not change while a run lasts: else a record could be dealt, and paid for, twice."""
    free: Json = {"resources": True, "sites": {"__all__": {"resources"}}, "threshold": True, "card": True}
    arrivals, digest = stream.arrivals, hashlib.sha256()
    records = arrivals.records
    for array in (records.values, records.labels, arrivals.sites, arrivals.rounds, stream.test.values):
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    if records.ids is not None:
        digest.update("\n".join(records.ids.tolist()).encode())
    settings = scenario.model_dump(mode="json", exclude_defaults=True, exclude=free)
    return {**settings, "--reproducible": reproducible, "records": digest.hexdigest()}


@dataclass
class RunFolder:
    path: Path
    identity: Json
    rounds: list[Json]

    def save(self) -> None:
        write_json(self.path / FILE, {"format": FORMAT, "identity": self.identity, "rounds": self.rounds})


def default_folder(identity: Json) -> Path:
    """runs/NAME, unless another scenario has it; then runs/NAME-2, and so on."""
    first = Path("runs", identity["name"])
    paths = chain([first], (first.with_name(f"{first.name}-{number}") for number in count(2)))
    return next(path for path in paths if _is_free(path, identity))


def _is_free(path: Path, identity: Json) -> bool:
    try:
        _stored_rounds(path, identity)
    except InputError:
        return False
    return True


@contextmanager
def open_run(path: Path, identity: Json) -> Iterator[RunFolder]:
    _stored_rounds(path, identity)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot be created ({error.strerror}). Choose another --out.") from None
    with exclusive(path / LOCK, f"{path}: another run is using this folder. Wait, or choose another --out."):
        run = RunFolder(path, identity, _stored_rounds(path, identity))
        remove_partial_files(path)
        run.save()
        yield run


def _stored_rounds(path: Path, identity: Json) -> list[Json]:
    """Raises InputError unless the folder is new, or holds this very run."""
    file = path / FILE
    if not file.exists():
        if path.exists() and (path.is_file() or any(_foreign(entry) for entry in path.iterdir())):
            raise InputError(f"{path}: holds something that is not a run. Choose a new folder with --out.")
        return []
    try:
        stored = json.loads(file.read_bytes())
        version, known, rounds = stored["format"], stored["identity"], list(stored["rounds"])
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{file}: is damaged. Restore it, or choose a new folder with --out.") from None
    if version != FORMAT:
        raise InputError(f"{file}: has format {version}; this dpvger reads {FORMAT}. Upgrade dpvger.")
    if key := first_difference(identity, known):
        other = "on other data" if key == "records" else f"of a scenario that differs in `{key}`"
        raise InputError(
            f"{path}: holds a run {other}. Undo the change to resume it, or choose a new folder with --out."
        )
    return rounds


def _foreign(entry: Path) -> bool:
    return entry.name != LOCK and not entry.name.endswith(PARTIAL)
