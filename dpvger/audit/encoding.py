"""Checks that a record's vector depends on that record alone, which every sensitivity assumes."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dpvger.audit.cases import Case
from dpvger.audit.finding import Finding
from dpvger.audit.neighbours import ROUNDING
from dpvger.audit.sizes import chunk_edges
from dpvger.base.files import Array
from dpvger.encoders.choice import encoder_of
from dpvger.encoders.pretrained import BATCH
from dpvger.errors import InputError
from dpvger.studies.records import Records, joined

_MOST_VALUES = 400_000  # More than an encoder takes in one chunk.
_IMAGES = ({"height": 28, "width": 28}, {"height": 29, "width": 43, "channels": 3})


def check_encoder(case: Case) -> Finding:
    shapes = _IMAGES if case.plan.study.data.image else ()
    moved = []
    for each in (
        case,
        *(replace(case, data={"image": shape}) for shape in shapes if case.suits({"image": shape})),
    ):
        size = each.ordinary(1).size
        # A small image may cost as much as a large one, so only the large ones fill a chunk.
        moved.append(_movement(each, 50 if shapes and each is case else _MOST_VALUES // size))
    return _judged(case.encoder, float(torch.tensor(moved).max()))


def check_pretrained(model: str, device: torch.device) -> Finding:
    """A model from elsewhere may mix a batch's rows, or draw random numbers."""
    if not 0 < len(model) <= 500:
        raise InputError("--pretrained: give the model's name on the hub, or its folder.")
    data, settings = {"image": _IMAGES[0]}, {"model": model}
    case = Case(
        model, {"kind": "gaussian"}, "pretrained", data=data, encoder_settings=settings, device=device
    )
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
