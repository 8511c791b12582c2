"""What one record can move: odd records, tangled patients, hostile models, and other records' vectors."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import cycle

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from dpvger.base.files import Array
from dpvger.encoders.backbone import BATCH
from dpvger.encoders.choice import encoder_of
from dpvger.errors import InputError
from dpvger.privacy.accounting import SCORES
from dpvger.studies.records import NO_LABEL, Records, joined
from sites.audit.accountant import Breach, Finding, require
from sites.audit.cases import BATCH_ROWS, LABELS, STUDY_LABELS, Case, with_patient
from sites.audit.curators import ROUNDING, Fit, Neighbour, Neighbourhood, compared, record
from sites.audit.hostile import MODELS, SLOW, WIDE
from sites.audit.sizes import chunk_edges

CROWD_ROWS = 1000


def odd_records(case: Case) -> Iterator[Neighbourhood]:
    """Adds one odd record to a small batch, at each form of the fit."""
    for size in (BATCH_ROWS, 0) if case.samples or not case.thorough else (BATCH_ROWS, 0, 2):
        for fit, neighbours in _of_records(case, size), _of_vectors(case, size):
            for count in case.held_counts:
                yield Neighbourhood(f"added to {size} records", fit, count, neighbours)


def _single_records(case: Case, batch: Records, unusual: bool = True) -> list[Neighbour]:
    rows = {**(case.unusual() if unusual else {}), "an ordinary record": case.ordinary(1, seed=2)}
    return [
        *(
            Neighbour(f"{name} of the label {label}", case.fit(with_patient(batch, values, [label])))
            for (name, values), label in zip(rows.items(), cycle([0, 1] if unusual else [1]))
        ),
        Neighbour("a record of no label", case.fit(with_patient(batch, case.canary, [NO_LABEL])), patients=0),
    ]


def _of_records(case: Case, size: int) -> tuple[Fit, list[Neighbour]]:
    """Far more data must give the same bytes too, which exposes a threshold that no neighbour crosses."""
    batch, canary = case.batch(size, len(LABELS)), case.canary
    added = {"the canary in the last label": with_patient(batch, canary, [1])}
    for labels in ([0, 0], [0, 1]) if case.ids else ():
        name = f"a patient with rows of {' and '.join(LABELS[each] for each in labels)}"
        added[name] = with_patient(batch, np.repeat(canary, 2, 0), labels)
    if case.ids and size:
        added["a patient with 300 rows"] = with_patient(batch, np.repeat(canary, 300, 0), [0, 0, 1] * 100)
    # As inside a program that trains in mixed precision.
    halved = torch.autocast(case.device.type, torch.bfloat16)
    ordinary = case.fit(with_patient(batch, case.ordinary(1, seed=2), [0]))
    return case.fit(batch), [
        *_single_records(case, batch),
        *(Neighbour(name, case.fit(records)) for name, records in added.items()),
        Neighbour("half precision switched on", halved(ordinary)),
        Neighbour("a crowd", case.fit(case.batch(50)), patients=None),
    ]


def _of_vectors(case: Case, size: int) -> tuple[Fit, list[Neighbour]]:
    """Vectors that no encoder would make. Lengths near the clip expose a wrong norm or a wrong threshold."""
    vectors, canary = case.vectors(case.ordinary(size)), case.vectors(case.canary)
    ones, spike = torch.ones_like(canary), torch.zeros_like(canary)
    spike[0, -1] = 1
    rows = {f"a vector of {value:g}s": ones * value for value in (-30, 1e6, 3e38, math.nan, math.inf)}
    rows["a vector with one NaN"] = ones.masked_fill(spike > 0, math.nan)
    if size == BATCH_ROWS:
        rows["a spike"] = spike * -1e20
        for power in (0, 3) if case.samples else range(-8, 7, 1 if case.thorough else 2):
            rows[f"the canary times {-(1.5**power):.2f}"] = canary * -(1.5**power)
    return case.fit_vectors(vectors), [
        *(Neighbour(name, case.fit_vectors(torch.cat([row, vectors]))) for name, row in rows.items()),
        Neighbour("a crowd", case.fit_vectors(canary.repeat(CROWD_ROWS, 1)), patients=None),
    ]


BATCHES = 36
_DECLARED = ("a", "b", "d")
_IDS = ["7", "07", "7 ", "p7", "P7", "", "nan", "patient-0000001", "patient-0000002", "patient-000000"]
"""Each is a patient of its own, however alike they look."""


def tangled_batches(case: Case) -> Iterator[Neighbourhood]:
    """Takes each patient out of batches where a wrong choice of rows lets one move another.

    Rows are shuffled, patients have several labels, and different patients have equal values. Half of
    the batches have an order, with many ties.
    """
    kinds = np.concatenate([*case.unusual().values(), case.ordinary(3)])
    declared = [STUDY_LABELS.index(label) for label in _DECLARED]
    for number in range(BATCHES if case.thorough else BATCHES // 9):
        random = np.random.default_rng(number)
        chosen = random.permutation(len(_IDS))[: random.integers(3, len(_IDS) + 1)]
        owners = random.permutation(np.repeat(chosen, random.integers(1, 5, len(chosen)) if case.ids else 1))
        labels = random.choice([*declared, *declared, STUDY_LABELS.index("c"), NO_LABEL], len(owners))
        ids = np.array(_IDS)[owners]
        ids = ids.astype("S16").view("V16") if number % 2 else ids  # As hashed at a site.
        values = kinds[random.integers(len(kinds), size=len(owners))]
        order = random.integers(2, size=len(owners)).astype(float) if number % 4 > 1 else None
        batch = Records(values, labels, ids if case.ids else None, order=order)
        neighbours = [
            Neighbour(
                f"a patient with rows of the labels {labels[owners == each].tolist()}",
                case.fit(batch.take(owners != each), _DECLARED),
                patients=int(np.isin(labels[owners == each], declared).any()),
            )
            for each in chosen
        ]
        count, fit = case.held_counts[number % len(case.held_counts)], case.fit(batch, _DECLARED)
        yield Neighbourhood(f"taken from tangled batch {number}", fit, count, neighbours)
    if case.unit == "patient":
        with suppress(ValueError):
            record(case.fit(replace(case.batch(), ids=None)))
            raise Breach("records with no ids were released as if each were a patient")


SIZES = (1, 7, 255, 256, 700)
"""Of batches for the first two models. A matrix product may take another way at each."""

MOST_WORK = 20  # Times the arithmetic of a fit that scores a wide model.


def check_scores(case: Case) -> Iterator[Finding]:
    """Whatever model a server sends, a record moves its own cells only, and the fit goes on."""
    yield compared("hostile models", case.name, _hostile_models(case))
    wide, *slow = (_work(replace(case, model=model)) for model in (WIDE, *SLOW))
    evidence = f"the slowest models cause {max(slow) / wide:.2f} times the work of a wide one"
    yield Finding("slow models", case.name, max(slow) <= MOST_WORK * wide, evidence)


def _hostile_models(case: Case) -> Iterator[Neighbourhood]:
    count, schema = case.held_counts[-1], case.plan.study.data
    ran = record(case.fit(case.batch()), count=count, seed=0)[1][0].mechanisms
    require(SCORES in {it.name for it in ran}, "no ordinary model was scored, so nothing could be checked")
    for number, (name, model) in enumerate(MODELS.items()):
        hostile = replace(case, model=model)
        for size in (0, BATCH_ROWS, *(SIZES if number < 2 else ())):
            batch = case.batch(size, len(LABELS))
            neighbours = _single_records(hostile, batch, unusual=size <= BATCH_ROWS)
            if size:
                twin = with_patient(batch, batch.values[-1:], [0])
                neighbours.append(Neighbour("the twin of a record", hostile.fit(twin)))
            if schema.image:
                deep = Records(case.ordinary(1).astype(np.uint16), np.zeros(1, int), np.array(["deep"]))
                neighbours.append(Neighbour("a 16-bit image", hostile.fit(joined(schema, [batch, deep]))))
            crowd = size if schema.image else 0
            yield Neighbourhood(f"{name}, on {size} records", hostile.fit(batch), count, neighbours, crowd)


def _work(case: Case) -> int:
    with FlopCounterMode(display=False) as counter:
        record(case.fit(case.batch()), count=case.held_counts[-1], seed=0)
    return int(counter.get_total_flops())


_MOST_VALUES = 400_000  # More than an encoder takes in one chunk.
_IMAGES = ({"height": 28, "width": 28}, {"height": 29, "width": 43, "channels": 3})


def check_encoder(case: Case) -> Finding:
    """A record's vector must depend on that record alone, which every sensitivity assumes."""
    shapes = [{"image": shape} for shape in _IMAGES if case.plan.study.data.image]
    larger = [replace(case, data=shape) for shape in shapes if case.suits(shape)]
    # A small image may cost as much as a large one, so only the large ones fill a chunk.
    moved = [_movement(it, _MOST_VALUES // it.ordinary(1).size) for it in (larger if shapes else [case])]
    return _judged(case.encoder, float(np.max([*moved, _movement(case, 50)])))


def check_pretrained(model: str, device: torch.device) -> Finding:
    """A model from elsewhere may mix a batch's rows, or draw random numbers."""
    if not 0 < len(model) <= 500:
        raise InputError("--pretrained: give the model's name on the hub, or its folder.")
    case = Case(model, {"kind": "gaussian"}, "pretrained", data={"image": _IMAGES[0]}, device=device)
    case = replace(case, encoder_settings={"model": model})
    return _judged(f"pretrained, {model}", _movement(case, BATCH))


def _judged(subject: str, moved: float) -> Finding:
    evidence = f"other rows moved a vector by {moved:.1e} of the usual length"
    return Finding("own row alone", subject, moved <= ROUNDING, evidence)


def _movement(case: Case, size: int) -> float:
    """Encodes rows in a crowd, in crowds that start later or end at a chunk's edge, and alone."""
    unusual = np.concatenate([*case.unusual().values()])
    values = np.concatenate([unusual, case.ordinary(size), unusual])
    encode = partial(encoder_of(case.plan.study).encode, device=case.device)
    crowd = encode(values)
    edges = chunk_edges(lambda rows: encode(values[:rows]), len(values))
    ends = [edge + more for edge in edges for more in (-1, 0, 1)]
    changes = [crowd[1:] - encode(values[1:]), *(crowd[:end] - encode(values[:end]) for end in ends)]
    changes += [crowd[row] - case.encode(values[[row]]) for row in (*range(12), *ends, len(values) - 1)]
    if case.plan.study.data.image:
        changes += _mixed_depths(case, case.ordinary(4))
    return float(torch.cat(changes).norm(dim=1).max() / crowd.norm(dim=1).median())


def _mixed_depths(case: Case, dark: Array) -> list[Tensor]:
    """One image of 16 bits must not change how the others are read, be it faint or bright."""
    parts = [dark, dark.astype(np.uint16) * 2, dark.astype(np.uint16) * 700]
    alone = torch.cat([case.encode(part) for part in parts])
    records = [Records(part, np.zeros(len(part), np.int64)) for part in parts]
    together = (case.encode(joined(case.plan.study.data, records[:count]).values) for count in (2, 3))
    return [each - alone[: len(each)] for each in together]
