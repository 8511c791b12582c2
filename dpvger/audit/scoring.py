"""Private scores. Whatever model a server sends, a record moves its own cells only, and the fit goes on."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from torch.utils.flop_counter import FlopCounterMode

from dpvger.audit.cases import BATCH_ROWS, LABELS, Case, with_patient
from dpvger.audit.curators import record
from dpvger.audit.finding import Finding
from dpvger.audit.models import MODELS, SLOW, WIDE
from dpvger.audit.neighbours import Breach, Neighbour, Neighbourhood, judged
from dpvger.privacy.splitting import SCORES
from dpvger.studies.records import NO_LABEL, Records, joined

SIZES = (1, 7, 255, 256, 700)
"""Of batches for the first two models. A matrix product may take another way at each."""

MOST_WORK = 20  # Times the arithmetic of a fit that scores a wide model.


def check_scores(case: Case) -> Iterator[Finding]:
    yield judged("hostile models", case.name, _neighbourhoods(case))
    wide, *slow = (_work(replace(case, model=model)) for model in (WIDE, *SLOW))
    evidence = f"the slowest models cause {max(slow) / wide:.2f} times the work of a wide one"
    yield Finding("slow models", case.name, max(slow) <= MOST_WORK * wide, evidence)


def _neighbourhoods(case: Case) -> Iterator[Neighbourhood]:
    count, unusual = case.held_counts[-1], case.unusual()
    logs = record(case.fit(case.batch()), count=count, seed=0)[1]
    if not any(step.mechanism.name == SCORES for step in logs[0].steps):
        raise Breach("an ordinary model was not scored, so nothing could be checked")
    for number, (name, model) in enumerate(MODELS.items()):
        hostile = replace(case, model=model)
        for size in (0, BATCH_ROWS, *(SIZES if number < 2 else ())):
            batch = case.batch(size, len(LABELS))
            added = {
                f"{what} of the label {label}": with_patient(batch, values, [label])
                for label, (what, values) in zip([0, 1] * 2, unusual.items(), strict=False)
                if size <= BATCH_ROWS
            }
            added["an ordinary record"] = with_patient(batch, case.ordinary(1, seed=2), [1])
            if size:
                added["the twin of a record"] = with_patient(batch, batch.values[-1:], [0])
            if case.plan.study.data.image:
                deep = Records(case.ordinary(1).astype(np.uint16), np.zeros(1, int), np.array(["deep"]))
                added["an image of 16 bits"] = joined(case.plan.study.data, [batch, deep])
            neighbours = [Neighbour(what, hostile.fit(records)) for what, records in added.items()]
            unlabelled = with_patient(batch, case.ordinary(1, seed=2), [NO_LABEL])
            neighbours.append(Neighbour("a record of no label", hostile.fit(unlabelled), patients=0))
            crowd = size if case.plan.study.data.image else 0
            yield Neighbourhood(f"{name}, on {size} records", hostile.fit(batch), count, neighbours, crowd)


def _work(case: Case) -> int:
    with FlopCounterMode(display=False) as counter:
        record(case.fit(case.batch()), count=case.held_counts[-1], seed=0)
    return int(counter.get_total_flops())
