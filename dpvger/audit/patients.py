"""Takes each patient out of tangled batches, where a wrong choice of rows lets one patient move another."""

from collections.abc import Iterator

import numpy as np

from dpvger.audit.cases import STUDY_LABELS, Case
from dpvger.audit.curators import record
from dpvger.audit.finding import Finding
from dpvger.audit.neighbours import Breach, Neighbour, Neighbourhood, judged
from dpvger.studies.records import NO_LABEL, Records

BATCHES = 36
_DECLARED = ("a", "b", "d")
_IDS = ["7", "07", "7 ", "p7", "P7", "", "nan", "patient-0000001", "patient-0000002", "patient-000000"]
"""Each is a patient of its own, however alike they look."""


def check_patients(case: Case) -> Finding:
    return judged("patients", case.name, _neighbourhoods(case))


def _neighbourhoods(case: Case) -> Iterator[Neighbourhood]:
    """Rows are shuffled, patients have several labels, and different patients have equal values."""
    kinds = np.concatenate([*case.unusual().values(), case.ordinary(3)])
    declared = [STUDY_LABELS.index(label) for label in _DECLARED]
    for number in range(BATCHES if case.thorough else BATCHES // 9):
        random = np.random.default_rng(number)
        chosen = random.permutation(len(_IDS))[: random.integers(3, len(_IDS) + 1)]
        owners = random.permutation(np.repeat(chosen, random.integers(1, 5, len(chosen)) if case.ids else 1))
        labels = random.choice([*declared, *declared, STUDY_LABELS.index("c"), NO_LABEL], len(owners))
        ids = np.array(_IDS)[owners]
        ids = ids.astype("S16").view("V16") if number % 2 else ids  # As hashed at a site.
        batch = Records(
            kinds[random.integers(len(kinds), size=len(owners))], labels, ids if case.ids else None
        )
        neighbours = [
            Neighbour(
                f"a patient with rows of the labels {labels[owners == each].tolist()}",
                case.fit(batch.take(owners != each), _DECLARED),
                patients=int(np.isin(labels[owners == each], declared).any()),
            )
            for each in chosen
        ]
        count = case.held_counts[number % len(case.held_counts)]
        yield Neighbourhood(
            f"taken from tangled batch {number}", case.fit(batch, _DECLARED), count, neighbours
        )
    if case.unit == "patient" and _fits_without_ids(case):
        raise Breach("records with no ids were released as if each were a patient")


def _fits_without_ids(case: Case) -> bool:
    batch = case.batch()
    try:
        record(case.fit(Records(batch.values, batch.labels)))
    except ValueError:
        return False
    return True
