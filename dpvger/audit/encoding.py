"""Checks that a record's vector depends on that record alone, which every sensitivity assumes."""

from dataclasses import replace

import numpy as np
import torch

from dpvger.audit.cases import Case
from dpvger.audit.finding import Finding
from dpvger.audit.replaying import ROUNDING
from dpvger.encoders.choice import encoder_of
from dpvger.encoders.pretrained import BATCH
from dpvger.errors import InputError

_ROWS = 400  # Of the larger images, more than an encoder takes in one chunk.
_IMAGES = ({"height": 28, "width": 28}, {"height": 29, "width": 43, "channels": 3})


def check_encoder(case: Case) -> Finding:
    shapes = _IMAGES if case.plan.study.data.image else ()
    cases = [case, *(replace(case, data={"image": shape}) for shape in shapes)]
    return _judged(case.encoder, float(torch.tensor([_movement(each, _ROWS) for each in cases]).max()))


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
    """Encodes rows in a crowd, in the same crowd with a row less, and alone by a new encoder."""
    values = np.concatenate([*case.unusual().values(), case.ordinary(size)])
    encoder = encoder_of(case.plan.study)
    crowd = encoder.encode(values, case.device)
    shifted = encoder.encode(values[1:], case.device)
    rows = [*range(8), len(values) - 1]
    alone = torch.cat([case.encode(values[[row]]) for row in rows])
    changes = torch.cat([crowd[1:] - shifted, crowd[rows] - alone])
    return float(changes.norm(dim=1).max() / crowd.norm(dim=1).median())
