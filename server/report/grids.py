"""The report's tables of cells: the timeline, the map of forgetting and the confusion matrix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dpvger.base.files import Array
from dpvger.learning.model import Prediction
from server.core.results import Json
from server.report.guarantee import in_sums

MOST_COLUMNS = 24  # As many as fit across a printed page.
MOST_MISTAKES = 5


@dataclass
class Events:
    """What happened at one site in the rounds of one column. A batch that is `folded` waits in its share."""

    arrived: int = 0
    folded: int = 0
    released: int = 0
    deleted: int = 0
    offline: int = 0


@dataclass(frozen=True)
class Timeline:
    """`width` is the number of rounds to a column, and `starts` holds each column's first."""

    width: int
    starts: range
    sites: dict[str, list[Events]]


def timeline(results: Json) -> Timeline | None:
    """A site without a timeline of its own is drawn from its releases, which is all that a server knows."""
    logs = {
        name: site.get("timeline") or [{"round": round, "released": True} for round in site["releases"]]
        for name, site in results["sites"].items()
    }
    rounds = [entry["round"] for log in logs.values() for entry in log]
    if not rounds:
        return None
    last = max(results.get("round", 0), *rounds)
    width = math.ceil(last / MOST_COLUMNS)
    starts = range(1, last + 1, width)
    sites = {name: [Events() for _ in starts] for name in logs}
    sums = results.get("aggregation", {}).get("sums", ())
    sent = {(name, share[1]) for each in sums for name, share in each["members"].items()}
    for name, log in logs.items():
        summed = "timeline" in results["sites"][name] and in_sums(results["sites"][name])
        for entry in log:
            kept = summed and (name, entry["round"]) not in sent
            events = sites[name][(entry["round"] - 1) // width]
            events.arrived += entry.get("arrived", 0)
            events.folded += entry["released"] and kept
            events.released += entry["released"] and not kept
            events.deleted += entry.get("deleted", 0)
            events.offline += entry.get("offline", False)
    return Timeline(width, starts, sites)


@dataclass(frozen=True)
class Memory:
    """One label's accuracy in each round shown, and its drop from its best round to the last."""

    accuracies: list[float | None]
    drop: float


@dataclass(frozen=True)
class ForgettingMap:
    rounds: list[int]
    labels: dict[str, Memory]


def forgetting_map(rounds: Sequence[Json], labels: Sequence[str]) -> ForgettingMap | None:
    """A long run shows evenly spaced rounds that end with the last. Drops count every round."""
    step = max(1, math.ceil(len(rounds) / MOST_COLUMNS))
    shown = slice((len(rounds) - 1) % step, None, step)
    memories = {}
    for label in labels:
        history = [each.get("labels", {}).get(label, {}).get("accuracy") for each in rounds]
        if known := [accuracy for accuracy in history if accuracy is not None]:
            memories[label] = Memory(history[shown], max(known) - known[-1])
    return ForgettingMap([each["round"] for each in rounds[shown]], memories) if memories else None


@dataclass(frozen=True)
class Confusion:
    """`counts[i][j]` records of `labels[i]` were called `labels[j]`, out of `totals[i]`.

    `omitted` labels had fewer mistakes than those shown. `mistakes` holds (true, predicted, records).
    """

    labels: list[str]
    counts: list[list[int]]
    totals: list[int]
    omitted: int
    mistakes: list[tuple[str, str, int]]


def confusion(prediction: Prediction, truth: Array) -> Confusion:
    names, size = prediction.labels, len(prediction.labels)
    counts = np.bincount(truth * size + prediction.choices, minlength=size**2)
    counts = counts.reshape(size, size)
    wrong = counts - np.diag(counts.diagonal())
    present = np.flatnonzero(counts.sum(0) + counts.sum(1))
    worst = np.argsort(-(wrong.sum(0) + wrong.sum(1))[present], kind="stable")
    shown = np.sort(present[worst[:MOST_COLUMNS]])
    commonest = (divmod(cell, size) for cell in np.argsort(-wrong, None, kind="stable")[:MOST_MISTAKES])
    return Confusion(
        labels=[names[index] for index in shown],
        counts=counts[np.ix_(shown, shown)].tolist(),
        totals=counts.sum(1)[shown].tolist(),
        omitted=len(present) - len(shown),
        mistakes=[(names[i], names[j], int(wrong[i, j])) for i, j in commonest if wrong[i, j]],
    )
