"""Adds one odd record to a small batch, at each form of the fit."""

import math
from collections.abc import Callable, Iterator
from itertools import cycle

import numpy as np
import torch

from dpvger.audit.cases import BATCH_ROWS, LABELS, Case, with_patient
from dpvger.audit.curators import Fit
from dpvger.audit.finding import Finding
from dpvger.audit.neighbours import Neighbour, Neighbourhood, judged
from dpvger.privacy.curator import Curator
from dpvger.privacy.randomness import Randomness
from dpvger.studies.records import NO_LABEL

CROWD_ROWS = 1000


def check_replay(case: Case) -> Finding:
    return judged("replay", case.name, _neighbourhoods(case))


def _neighbourhoods(case: Case) -> Iterator[Neighbourhood]:
    for size in (BATCH_ROWS, 0) if case.samples or not case.thorough else (BATCH_ROWS, 0, 2):
        for fit, neighbours in _of_records(case, size), _of_vectors(case, size):
            for count in case.held_counts:
                yield Neighbourhood(f"added to {size} records", fit, count, neighbours)


def _of_records(case: Case, size: int) -> tuple[Fit, list[Neighbour]]:
    """Far more data must give the same bytes too, which exposes a threshold that no neighbour crosses."""
    batch, unusual = case.batch(size, len(LABELS)), case.unusual()
    canary = next(iter(unusual.values()))
    added = {
        name: with_patient(batch, values, [label])
        for (name, values), label in zip(unusual.items(), cycle([0, 1]))
    }
    added["an ordinary record"] = with_patient(batch, case.ordinary(1, seed=2), [0])
    added["the canary in the last label"] = with_patient(batch, canary, [1])
    for labels in ([0, 0], [0, 1]) if case.ids else ():
        name = f"a patient with rows of {' and '.join(LABELS[each] for each in labels)}"
        added[name] = with_patient(batch, np.repeat(canary, 2, 0), labels)
    if case.ids and size:
        added["a patient with 300 rows"] = with_patient(batch, np.repeat(canary, 300, 0), [0, 0, 1] * 100)
    return case.fit(batch), [
        *(Neighbour(name, case.fit(records)) for name, records in added.items()),
        Neighbour("a record of no label", case.fit(with_patient(batch, canary, [NO_LABEL])), patients=0),
        Neighbour("half precision switched on", _halved(case.fit(added["an ordinary record"]), case.device)),
        Neighbour("a crowd", case.fit(case.batch(50)), patients=None),
    ]


def _of_vectors(case: Case, size: int) -> tuple[Fit, list[Neighbour]]:
    """Vectors that no encoder would make. Lengths near the clip expose a wrong norm or a wrong threshold."""
    vectors = case.encode(case.ordinary(size))
    canary = case.encode(next(iter(case.unusual().values())))
    ones, spike = torch.ones_like(canary), torch.zeros_like(canary)
    spike[0, -1] = 1
    rows = {f"a vector of {value:g}s": ones * value for value in (-30, 1e6, 3e38, math.nan, math.inf)}
    rows["a vector with one NaN"] = ones.masked_fill(spike > 0, math.nan)
    if size == BATCH_ROWS:
        rows["a spike"] = spike * -1e20
        for power in (0, 3) if case.samples else range(-8, 7, 1 if case.thorough else 2):
            rows[f"the canary times {-(1.5**power):.2f}"] = canary * -(1.5**power)
    fits = {name: case.fit_vectors(torch.cat([row, vectors])) for name, row in rows.items()}
    return case.fit_vectors(vectors), [
        *(Neighbour(name, fit) for name, fit in fits.items()),
        Neighbour("a crowd", case.fit_vectors(canary.repeat(CROWD_ROWS, 1)), patients=None),
    ]


def _halved(fit: Fit, device: torch.device) -> Fit:
    """As inside a program that trains in mixed precision."""

    def halved(curator_for: Callable[[Randomness], Curator]) -> bytes:
        with torch.autocast(device.type, torch.bfloat16):
            return fit(curator_for)

    return halved
