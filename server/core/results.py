"""`results.json`, in the parts that a simulation and a real server share."""

import json
import platform
from collections.abc import Iterable, Sequence
from importlib.metadata import distributions
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dpvger
from dpvger.base.disk import write_atomically
from dpvger.federation.study_file import StudyFile
from dpvger.release import Header
from dpvger.studies.calendar import Aggregation, written
from server.core.index import PendingSum

if TYPE_CHECKING:
    from server.core.library import Library

FORMAT = 1
FILE = "results.json"
Json = dict[str, Any]
_PACKAGES = ("torch", "numpy", "opacus", "flwr", "ray")  # Those that are installed have their version noted.


def results_of(library: "Library", rounds: list[Json]) -> Json:
    """`rounds` holds each round's number and scores. A site's epsilon is the largest on its receipts."""
    from dpvger.estimate.drift import findings_of  # The status uses the rest of this module without PyTorch.
    from dpvger.models.scores import forgetting

    stopped = _stopped(library)
    history = [
        {it: each["labels"][it]["accuracy"] for it in stopped if it in each.get("labels", ())}
        for each in rounds
    ]
    headers = [header for site in library.sites for header in library.receipts(site).values()]
    packages = {name: each.version for name in _PACKAGES for each in islice(distributions(name=name), 1)}
    return {
        "format": FORMAT,
        "name": library.study.name,
        "private": library.replay.private,
        "final": {**(rounds[-1] if rounds else {}), "forgetting": forgetting(history), "stopped": stopped},
        "rounds": rounds,
        "sites": {site: _site(library, site) for site in library.sites},
        **aggregation_of(library.aggregation, library.totals, library.pending),
        **findings_of(library.replay, library.evaluation),
        "outside_code": sorted({name for header in headers for name in header.outside_code}),
        "noisy_counts": library.replay.counts,
        "study": library.study.model_dump(mode="json"),
        "versions": {"dpvger": dpvger.__version__, "python": platform.python_version(), **packages},
    }


def _stopped(library: "Library") -> list[str]:
    """The labels that some site released, and left out of its latest release. Only they can be forgotten."""
    gone: set[str] = set()
    for receipts in map(library.receipts, library.sites):
        gone |= {label for each in receipts.values() for label in each.labels} - set(
            receipts[max(receipts)].labels
        )
    return [label for label in library.study.labels if label in gone]


def _site(library: "Library", site: str) -> Json:
    headers = library.receipts(site).values()
    return {
        "epsilon": max(header.epsilon for header in headers),
        "delta": max(header.delta for header in headers),
        "unit": library.study.data.unit,
        "generator": ", ".join(sorted({header.generator for header in headers})),
        "public_data": any(header.public_data for header in headers),
        "releases": sorted(library.receipts(site)),
        **({"aggregation": "secure"} if any(header.sum for header in headers) else {}),
    }


def aggregation_of(
    aggregation: Aggregation | None, totals: dict[str, Header], pending: dict[str, PendingSum]
) -> Json:
    """A sum's `noise` is its variance over that of one plain release. None is `missing` of a spoiled one."""
    if aggregation is None:
        return {}
    opened = [
        {
            "name": name,
            "round": receipt.round,
            "members": {site: [each.first, each.last] for site, each in receipt.members.items()},
            "noise": sum(each.part for each in receipt.members.values()),
        }
        for name, header in totals.items()
        if (receipt := header.sum)
    ]
    unopened = [
        {
            "name": name,
            "round": each.roster.round,
            "members": sorted(each.roster.members),
            "missing": each.missing,
        }
        for name, each in pending.items()
    ]
    in_order = itemgetter("round", "name")
    sums = {"sums": sorted(opened, key=in_order), "unopened": sorted(unopened, key=in_order)}
    return {"aggregation": {**aggregation.model_dump(), **sums}}


def next_model(study: StudyFile, newest: int, plain: Iterable[Sequence[int]]) -> Json | None:
    """The `round` by whose end, `at`, a model is due after that of round `newest`. None after the last.

    `plain` holds the rounds of each site's plain releases. One that is off the schedule keeps its own pace.
    """
    timetable, every = study.timetable, study.aggregation.every if study.aggregation else None
    if timetable.last and newest >= timetable.last:
        return None
    paces = (sorted([0, 0, *rounds])[-2:] for rounds in plain)
    own = (2 * b - a for a, b in paces if any(timetable.latest_due(it, every) != it for it in (a, b)))
    round = min([timetable.next_due(newest + 1, every), *(each for each in own if each > newest)])
    return {"round": round, "at": written(study.calendar().end(round))}


def write_json(path: Path, value: Json) -> None:
    write_atomically(path, (json.dumps(value, indent=1, allow_nan=False) + "\n").encode())
