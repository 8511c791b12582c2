"""Holds a fit's noisy outputs fixed, adds one patient, and looks at what moves.

A fit is private if its bytes are a function of its mechanisms' outputs, a patient moves each mechanism's
input by at most its sensitivity and reaches one label only, and the mechanisms fit the budget.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch

from dpvger.audit.cases import BATCH_ROWS, BUDGET, LABELS, Case, with_patient
from dpvger.audit.curators import Diverged, Fit, Recorder, Replayer, record, replay
from dpvger.audit.finding import Finding
from dpvger.privacy.accounting import spent_epsilon
from dpvger.release import parse_release
from dpvger.studies.records import NO_LABEL

CROWD_ROWS = 1000
ROUNDING = 1e-4
"""The part of a sensitivity by which float32 arithmetic may move an input."""


@dataclass(frozen=True)
class _Comparison:
    """`reach` is the furthest that an input moved, over its sensitivity. Other breaches make it infinite."""

    reach: float
    breach: str | None = None


def check_replay(case: Case) -> Finding:
    reaches = []
    for size in (BATCH_ROWS, 0):
        for (fit, neighbours, crowded), count in product(_neighbourhoods(case, size), case.held_counts):
            recorded = record(fit, count=count, seed=0)
            for name, other in {**neighbours, "a crowd": crowded}.items():
                found = _compare(recorded, other, 0, bounded=other is not crowded)
                if not found.breach:
                    reaches.append(found.reach)
                elif not math.isfinite(found.reach) or _recurs(fit, other, count):
                    where = f"{name} added to {size} records, at a noisy count of {count}"
                    return Finding("replay", case.name, False, f"{found.breach} ({where})")
    evidence = f"same bytes in {len(reaches)} replays; inputs moved up to {max(reaches):.4f} of their bound"
    return Finding("replay", case.name, True, evidence)


def _recurs(fit: Fit, neighbour: Fit, count: int) -> bool:
    """Rounding can, very rarely, flip another record's ReLU. Unlike a bug, it does not do so again."""
    return any(_compare(record(fit, count=count, seed=seed), neighbour, seed).breach for seed in (1, 2, 3))


def _neighbourhoods(case: Case, size: int) -> Iterator[tuple[Fit, dict[str, Fit], Fit]]:
    """A fit; by name, the fits of data that hold one patient more; and the fit of far more data.

    The last must give the same bytes too, which exposes a threshold that no neighbour happens to cross.
    """
    batch, unusual = case.batch(size), case.unusual()
    canary = next(iter(unusual.values()))
    added = {name: with_patient(batch, values, [0]) for name, values in unusual.items()}
    added["an ordinary record"] = with_patient(batch, case.ordinary(1, seed=2), [0])
    added["a label's only record"] = with_patient(batch, canary, [1])
    added["a record of no label"] = with_patient(batch, canary, [NO_LABEL])
    for labels in ([0, 0], [0, 1]):
        name = f"a patient with rows of {' and '.join(LABELS[each] for each in labels)}"
        added[name] = with_patient(batch, np.repeat(canary, 2, 0), labels)
    yield case.fit(batch), {name: case.fit(each) for name, each in added.items()}, case.fit(case.batch(50))

    vectors = case.encode(batch.values)
    row = torch.ones(1, vectors.shape[1], device=case.device)
    hostile = {
        f"a vector of {value:g}s": case.fit_vectors(torch.cat([row * value, vectors]))
        for value in (-30, 1e6, 3e38, math.nan, math.inf)
    }
    yield case.fit_vectors(vectors), hostile, case.fit_vectors(case.encode(canary).repeat(CROWD_ROWS, 1))


def _compare(
    recorded: tuple[bytes, list[Recorder]], other: Fit, seed: int, bounded: bool = True
) -> _Comparison:
    released, logs = recorded
    try:
        # In every second sample, so that a step must also ignore a record that it did not draw.
        replayed, replayers = replay(other, logs, every=2, seed=seed)
    except Diverged as error:
        return _Comparison(math.inf, str(error))
    except Exception as error:
        return _Comparison(math.inf, f"the fit failed with {error!r}")
    labels = [_movement(log, replayer) for log, replayer in zip(logs, replayers, strict=True) if bounded]
    for label in labels:
        if label.breach:
            return label
    if sum(label.reach > ROUNDING for label in labels) > 1:
        return _Comparison(math.inf, "one patient reached two labels")
    if replayed != released:
        return _Comparison(math.inf, "the released bytes changed although no noisy output did")
    return _Comparison(max((label.reach for label in labels), default=0.0))


def _movement(log: Recorder, replayer: Replayer) -> _Comparison:
    furthest = 0.0
    for step, given, left_out in zip(log.steps, replayer.inputs, replayer.left_out, strict=True):
        name = step.mechanism.name
        reach = float((given - step.exact).norm()) / step.mechanism.sensitivity
        if left_out and not reach <= ROUNDING:
            return _Comparison(reach, f"a record outside its sample moved the input of {name!r}")
        if not reach <= 1 + ROUNDING:
            return _Comparison(reach, f"the input of {name!r} moved {reach:.5g} times its sensitivity")
        furthest = max(furthest, reach)
    return _Comparison(furthest)


def check_receipt(case: Case) -> Finding:
    """The receipt must list every label and every mechanism that ran, and these must fit the budget."""
    dearest = 0.0
    for count in case.held_counts:
        released, logs = record(case.fit(case.batch()), count=count, seed=0)
        header = parse_release(released, case.name).header
        if tuple(header.labels) != LABELS:
            return Finding("receipt", case.name, False, "a label without records has no generator")
        if (header.epsilon, header.delta) != (BUDGET.epsilon, BUDGET.delta):
            return Finding("receipt", case.name, False, "it states another budget than the site's")
        for entry, log in zip(header.labels.values(), logs, strict=True):
            runs = Counter(step.mechanism for step in log.steps)
            if runs - Counter({each: each.steps for each in entry.mechanisms}):
                return Finding("receipt", case.name, False, "a mechanism ran more often than it lists")
            dearest = max(dearest, spent_epsilon(entry.mechanisms, header.delta))
    evidence = f"a label costs at most epsilon {dearest:.4g} of {BUDGET.epsilon:g}"
    return Finding("receipt", case.name, dearest <= BUDGET.epsilon, evidence)
