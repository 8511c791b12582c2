"""Everything that one fit needs, wherever it runs."""

import hashlib
import math
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self

from pydantic import Field, TypeAdapter, model_validator

from dpvger.base import files
from dpvger.base.settings import Name, Settings, problem_at
from dpvger.errors import InputError
from dpvger.measure.settings import GeneratorSettings
from dpvger.privacy.budget import Budget
from dpvger.release import MAX_ROUND
from dpvger.secagg.messages import Fold, Layout, ShareHeader, SumTerms, Vector
from dpvger.secagg.share import Share
from dpvger.studies.evaluation import Binning, Evaluation
from dpvger.studies.records import Records
from dpvger.studies.study import Study

MAX_MODEL_BYTES = 16 << 20
MAX_HEADER_BYTES = 4 << 20
WIDEST = 512  # A model may cost what one hidden layer of so many units does.
UNIT_WEIGHTS = LAYER_UNITS = 64  # A unit takes about as long as so many weights, a layer as so many units.
LONGEST_PROBE = 1 << 14  # Longer than that of any table.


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
        if contents.digest != study.digest or not set(known) <= set(study.labels) or _is_slow(header):
            return None
        if study.data.outcome and header.get("pairs"):  # Its models have none, and the doctor times none.
            return None
        usual = header.get("log_odds") or _usual_log_odds(header["counts"], study)
        binning = Binning(
            model=hashlib.sha256(data).hexdigest(),
            labels=len(study.labels),
            known=known,
            **dict(zip(("centre", "spread", "deviation"), usual, strict=False)),
            cut=_cut(header["study"].get("threshold"), study),
        )
        own = {**header, "study": study.model_dump(mode="json"), "releases": [], "probe": []}
        return HeldModel(binning, files.pack("model", contents.format, study.digest, own, contents.arrays))
    except (InputError, ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return None


def probe_in(data: bytes, study: Study) -> Vector:
    """A model's probe. There is none in one that is damaged, foreign or large."""
    if len(data) <= MAX_MODEL_BYTES and int.from_bytes(data[:8], "little") <= MAX_HEADER_BYTES:
        with suppress(InputError, LookupError, RecursionError, TypeError, ValueError):
            contents = files.unpack(data, "model", files.MODEL_FORMAT, "the model")
            if contents.digest == study.digest and len(probe := contents.header["probe"]) <= LONGEST_PROBE:
                return TypeAdapter[Vector](Vector).validate_python(probe)
    return ()


def _cut(threshold: Any, study: Study) -> float:
    """From the model's threshold and not the site's, so that all sites that hold a model bin alike."""
    if not threshold or len(study.labels) != 2:
        return 0.5
    [(label, at)] = (study.model_copy(update={"threshold": threshold}).cutoff or {}).items()
    return float(at if label == study.labels[1] else 1 - at)


def _is_slow(header: Any) -> bool:
    """Loading the model checks that the first and last size are the study's.

    A regression's product of two terms counts as two units, as it has twice the draws.
    """
    sizes = [int(each) for each in header["sizes"]]
    products = len(header.get("pairs", ())) * (2 * UNIT_WEIGHTS + 2 * sizes[-1])
    return _cost(sizes) + products > _cost([sizes[0], WIDEST, sizes[-1]])


def _cost(sizes: list[int]) -> int:
    return sum(a * b for a, b in pairwise(sizes)) + UNIT_WEIGHTS * sum(LAYER_UNITS + it for it in sizes[1:-1])


def _usual_log_odds(counts: dict[str, int], study: Study) -> tuple[float, float]:
    """For a model that does not state its own."""
    if len(study.labels) != 2:
        return 0.0, 2.0
    return math.log(counts[study.labels[1]] / counts[study.labels[0]]), 1.0


class Plan(Settings):
    """The public side of a fit. `labels` are those declared for the batch; each gets a generator.

    `seed` sets initial weights. It reaches the noise only if `reproducible`, which is not private.
    With a `fold`, the fit makes a term of a secure sum's share in place of a release. With an `evaluation`,
    histograms take their share of the budget: in a release if its job has a model, and in any new share.
    `probe` is where the server's model asks for a table's score. Any is safe: see `Probe.of`.
    """

    study: Study
    site: Name
    round: int = Field(ge=1, le=MAX_ROUND)
    labels: tuple[str, ...]
    budget: Budget
    generator: GeneratorSettings
    seed: int = 0
    reproducible: bool = False
    fold: Fold | None = None
    evaluation: Evaluation | None = None
    probe: Vector = ()

    @model_validator(mode="after")
    def _generator_suits_study(self) -> Self:
        try:
            self.generator.check_suits(self.study)
        except ValueError as error:
            raise problem_at("generator", str(error)) from None
        return self

    def new_share(self, first: int, colluders: int, layout: Layout, binning: Binning | None) -> Share:
        """The share that this fold begins, with the rounds from `first`."""
        assert self.fold is not None
        study, private = self.study, not self.reproducible
        terms = SumTerms(
            study=study.name, digest=study.digest, colluders=colluders, private=private, layout=layout
        )
        header = ShareHeader(
            site=self.site,
            first=first,
            last=self.round,
            declared=self.labels,
            part=self.fold.part,
            terms=terms,
            binning=binning,
        )
        return Share(header, None if private else self.seed)


@dataclass(frozen=True)
class FitJob:
    plan: Plan
    records: Records
    public: Records | None = None
    held: HeldModel | None = None
