"""Whether a site will score the model that it holds. The server is not trusted, and no record has a say."""

import hashlib
import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from dpvger.base import files
from dpvger.errors import InputError
from dpvger.studies.evaluation import Binning
from dpvger.studies.study import Study

MAX_MODEL_BYTES = 16 << 20
MAX_HEADER_BYTES = 4 << 20
# A model may cost what one hidden layer of WIDEST does, and so many weights more.
WIDEST, SPARE_WEIGHTS = 512, 1 << 16


@dataclass(frozen=True)
class HeldModel:
    """`data` is the model with the site's own study in place of the one that it names."""

    binning: Binning
    data: bytes = field(repr=False)


def held_model(data: bytes, study: Study) -> HeldModel | None:
    """None for a model that is damaged, foreign, has met only one label, or could make a fit slow."""
    if len(data) > MAX_MODEL_BYTES or int.from_bytes(data[:8], "little") > MAX_HEADER_BYTES:
        return None
    try:
        contents = files.unpack(data, "model", files.MODEL_FORMAT, "the model")
        header, known = contents.header, tuple(contents.header["counts"])
        if (
            contents.digest != study.digest
            or not set(known) <= set(study.labels)
            or _is_slow(header["sizes"])
        ):
            return None
        centre, spread = header.get("log_odds") or _usual_log_odds(header["counts"], study)
        binning = Binning(
            model=hashlib.sha256(data).hexdigest(),
            labels=len(study.labels),
            known=known,
            centre=centre,
            spread=spread,
            cut=_cut(header["study"].get("threshold"), study),
        )
        own = {**header, "study": study.model_dump(mode="json"), "releases": []}
        return HeldModel(binning, files.pack("model", contents.format, study.digest, own, contents.arrays))
    except (InputError, ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return None


def _cut(threshold: Any, study: Study) -> float:
    """From the model's threshold and not the site's, so that all sites that hold a model bin alike."""
    if not threshold or len(study.labels) > 2:
        return 0.5
    [(label, at)] = (study.model_copy(update={"threshold": threshold}).cutoff or {}).items()
    return float(at if label == study.labels[1] else 1 - at)


def _is_slow(sizes: Any) -> bool:
    """Loading the model checks that the first and last size are the study's."""
    layers = [int(each) for each in sizes]
    weights = sum(a * b for a, b in pairwise(layers))
    return sum(layers[1:-1]) > 2 * WIDEST or weights > WIDEST * (layers[0] + layers[-1]) + SPARE_WEIGHTS


def _usual_log_odds(counts: dict[str, int], study: Study) -> tuple[float, float]:
    """For a model that does not state its own."""
    if len(study.labels) > 2:
        return 0.0, 2.0
    return math.log(counts[study.labels[1]] / counts[study.labels[0]]), 1.0
