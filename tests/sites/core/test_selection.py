"""Contract line 2 across rounds: the row that a patient gives depends on their own rows alone."""

import numpy as np
import pytest

from dpvger.studies.calendar import Timetable
from dpvger.studies.records import NO_LABEL
from tests.support import toy
from tests.support.hospital import Fits, open_site, pass_round

DECLARED = [["0", "1"], ["2"], ["1", "3"], None]


def history(seed, patients, rows):
    """Two deliveries a round, of shuffled rows with any label."""
    random = np.random.default_rng(seed)
    deliveries = []
    for number in range(2 * len(DECLARED)):
        records = toy.records(rows, seed=number, ids=random.integers(patients, size=rows))
        records.labels[random.random(rows) < 0.15] = NO_LABEL
        deliveries.append((number // 2 + 1, records))
    return deliveries


def fitted(folder, deliveries, every):
    """The rows of each release. The site restarts in every round."""
    fits = Fits()
    for round in range(1, len(DECLARED) + 1):
        site = open_site(folder, fits, timetable=Timetable(4, DECLARED), retention=3, release_every=every)
        for number, (arrival, records) in enumerate(deliveries):
            if arrival == round:
                site.deliver(f"export {number}", records, round)
        pass_round(site, round)
        site.close()
    return [
        sorted(zip(job.records.labels.tolist(), map(bytes, job.records.values), strict=True))
        for job in fits.jobs
    ]


def expected(deliveries, every):
    """Patient by patient: the first row of a batch, in the first batch that declares its label."""
    batches = [[] for _ in range(0, len(DECLARED), every)]
    firsts = {}
    for round, records in deliveries:
        for patient, label, values in zip(records.ids, records.labels.tolist(), records.values, strict=True):
            firsts.setdefault(patient, {}).setdefault((round - 1) // every, (label, bytes(values)))
    for own in firsts.values():
        for batch, row in own.items():
            names = [name for each in DECLARED[batch * every :][:every] for name in each or toy.LABELS]
            if str(row[0]) in names:
                batches[batch].append(row)
                break
    return [sorted(rows) for rows in batches]


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize(("seed", "patients", "rows"), [(0, 12, 6), (1, 40, 20), (2, 2500, 700)])
def test_each_patient_gives_at_most_one_row_chosen_from_their_own(tmp_path, seed, patients, rows, every):
    """The largest history has more ids than the ledger looks up at once."""
    deliveries = history(seed, patients, rows)
    assert fitted(tmp_path, deliveries, every) == expected(deliveries, every)
