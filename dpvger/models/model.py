"""A trained classifier with its study: predicts, saves and loads."""

import math
import os
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from scipy.special import ndtri, stdtrit
from torch import Tensor

from dpvger.base import files
from dpvger.base.devices import CPU, pick_device
from dpvger.base.disk import read_limited, write_atomically
from dpvger.base.files import MAX_BYTES, MODEL_FILE, MODEL_FORMAT, Array
from dpvger.base.yaml_file import validated
from dpvger.encoders.choice import encoder_of
from dpvger.errors import InputError
from dpvger.models.classifiers import CLASSIFIERS, Classifier, Regression, Shape
from dpvger.models.families import PERIODS, Numbers, Times, family_of
from dpvger.studies.encoder_settings import attach
from dpvger.studies.study import Study

CHUNK_ROWS = 16384
SHAPE_DOUBT = 0.3  # Of a log cumulative hazard between two ends, as a share of its way from the nearer.


@dataclass(frozen=True)
class Prediction:
    """`probabilities` has a row per record and a column per label; a label yet to arrive has 0.

    `outcome` is the label that scores such as sensitivity are about, if there is one. With a `threshold`, it
    is predicted from that probability.
    """

    labels: tuple[str, ...]
    probabilities: Array
    outcome: str | None = None
    threshold: float | None = None

    def take(self, rows: Array | slice) -> Self:
        return replace(self, probabilities=self.probabilities[rows])

    @property
    def position(self) -> int | None:
        """Of `outcome`, in `labels`."""
        return None if self.outcome is None else self.labels.index(self.outcome)

    @property
    def choices(self) -> Array:
        """The position in `labels` of each row's prediction."""
        probabilities = self.probabilities
        if (index := self.position) is not None and self.threshold is not None:
            probabilities = probabilities.copy()
            probabilities[:, index] = np.where(probabilities[:, index] >= self.threshold, 2, -1)
        places: Array = probabilities.argmax(1)
        return places

    @property
    def predictions(self) -> Array:
        """The name of each row's most probable label, unless `threshold` decides otherwise."""
        names: Array = np.array(self.labels)[self.choices]
        return names

    @property
    def uncertainty(self) -> Array:
        """Predictive entropy, from 0 (certain) to 1 (all labels equally likely)."""
        logs = np.log(self.probabilities.clip(min=1e-30))
        entropy: Array = -(self.probabilities * logs).sum(1) / math.log(len(self.labels))
        return np.abs(entropy).clip(max=1)


@dataclass(frozen=True)
class Forecast:
    """What a model of `data.outcome` says of each record.

    Attributes:
        value: The risk of the event by a time, or the predicted number: on a log scale, its geometric mean.
        low: The lower end of a 95% interval: of that risk, or of the number that the record will have.
        high: Its upper end.
        spread: The deviation behind that interval: of the log hazard, or of a position between the bounds.
    """

    value: Array
    low: Array
    high: Array
    spread: Array

    def take(self, rows: Array | slice) -> Self:
        return type(self)(*(each[rows] for each in vars(self).values()))


class _Header(Shape):
    study: Study
    counts: dict[str, Annotated[int, Field(ge=1, le=10**15)]]
    private: bool
    releases: tuple[tuple[str, int, str], ...]
    log_odds: tuple[float, ...] | None = None
    half_life: float | None = Field(default=None, gt=0)
    probe: tuple[float, ...] = ()
    intervals: bool = False
    followed: int = Field(default=PERIODS, ge=0, le=PERIODS, exclude_if=lambda given: given == PERIODS)

    @model_validator(mode="before")
    @classmethod
    def _with_a_kind(cls, given: Any) -> Any:
        """Formats 1 and 2 name none: their keys tell it."""
        if not isinstance(given, dict):
            return given
        return {
            "kind": "regression" if "pairs" in given else "subspaces" if "rank" in given else "network"
        } | given


@dataclass(frozen=True)
class Model:
    """`counts` holds the noisy count of each stratum that has arrived, in the order of the network's outputs.

    `releases` maps (site, round) to the SHA-256 of each release that the model was trained on. With
    private scores, `log_odds` is the mean and deviation that sites should expect of the model's. `half_life`
    is the one by which the releases were weighted, so that all that describes the model can do the same.
    A table's `probe` says where sites measure next. With `intervals`, a regression's draws give sound ones.
    Records were `followed` through so many periods of a time to an event. Later risks have no upper end.
    """

    study: Study
    network: Classifier = field(repr=False)
    counts: dict[str, int]
    private: bool
    releases: dict[tuple[str, int], str] = field(repr=False)
    log_odds: tuple[float, ...] | None = field(default=None, repr=False)
    half_life: float | None = field(default=None, repr=False)
    probe: tuple[float, ...] = field(default=(), repr=False)
    intervals: bool = field(default=False, repr=False)
    followed: int = field(default=PERIODS, repr=False)

    @property
    def outcome(self) -> str | None:
        """The label that scores such as sensitivity are about, if the study has one."""
        return self.study.outcome

    def predict(self, records: Any, at: float | None = None) -> Prediction | Forecast:
        """Takes an array of images, or a table's rows. Probabilities reflect each label's prevalence.

        A study with `data.outcome` gets a `Forecast`: of the number, or of the risk by the time `at`, which
        is by default the horizon.
        """
        # Not at the top: a site's trusted code scores models, and must load no reader to do so.
        from dpvger.data.notes import warn_of_changes
        from dpvger.data.reading import as_records

        reading = as_records(self.study.data, records)
        warn_of_changes(reading)
        values = reading.records.values
        return self.forecast(values, at) if self.study.data.outcome or at else self.predict_values(values)

    def forecast(self, values: Array, at: float | None = None) -> Forecast:
        """For rows of `Records.values`. One with no value at all is taken for the cohort's average row."""
        encoder, centre, found = encoder_of(self.study), self.network.centre, []
        for start in range(0, max(len(values), 1), CHUNK_ROWS):
            vectors = encoder.encode(rows := values[start : start + CHUNK_ROWS], centre.device)
            vectors[torch.tensor(np.isnan(rows)).all(1)] = centre
            found.append(vars(self.forecast_vectors(vectors, at)).values())
        return Forecast(*map(np.concatenate, zip(*found, strict=True)))

    def forecast_vectors(self, vectors: Tensor, at: float | None = None) -> Forecast:
        """A risk is the mean over the draws of the weights."""
        family, network = family_of(self.study), self.network
        if at is not None and not (isinstance(family, Times) and 0 < at <= family.ends[-1]):
            remedy = "Leave it out, as the study has no time to an event"
            if isinstance(family, Times):
                remedy = f"Give one above 0 and up to the horizon, {family.ends[-1]:g}"
            raise InputError(f"at: the model gives no risk by the time {at:g}. {remedy}.")
        assert isinstance(network, Regression)
        weights, reach = network.weights.cpu().double().numpy(), stdtrit(Regression.DRAWS // 2, 0.975)
        features, sides = network.features(vectors.to(network.centre)).cpu().double().numpy(), np.c_[[-1, 1]]
        own = features @ weights[:, :-1, 0].T
        if isinstance(family, Numbers):
            own += weights[:, -1, 0]
            errors = (features @ weights[:, :-1, 1].mean(0) + weights[:, -1, 1].mean()).clip(max=0)
            spread = np.sqrt(own.var(1) + np.exp(2 * errors))
            low, high = family.number(own.mean(1) + sides * ndtri(0.975) * spread)
            return Forecast(family.number(own.mean(1)), low, high, spread)
        assert isinstance(family, Times)
        logs, last = weights[:, -1], family.ends[self.followed - 1] if self.followed else 0
        known, (levels, doubt) = own + logs[:, self.followed - 1], _between(family.ends, logs, at)
        own += levels
        spread = np.hypot(own.std(1), doubt)
        low, high = own.mean(1) + sides * reach * spread
        if (at or family.ends[-1]) > last:
            low, high = np.minimum(low, known.mean(1) - reach * known.std(1)), high + np.inf
        each, low, high = (-np.expm1(-np.exp(it.clip(max=30))) for it in (own, low, high))
        return Forecast(each.mean(1), low, high, spread)

    def predict_values(self, values: Array) -> Prediction:
        """A table's row with no value at all gets the labels' prevalence, not that of a typical row."""
        encoder, device = encoder_of(self.study), self.network.centre.device
        starts = range(0, max(len(values), 1), CHUNK_ROWS)
        chunks = (encoder.encode(values[start : start + CHUNK_ROWS], device) for start in starts)
        weights = np.concatenate([self._by_stratum(each) for each in chunks])
        if self.study.data.columns:
            weights[np.isnan(values).all(1)] = list(self.counts.values())
        return self._prediction(weights)

    def ends(self, values: Array, targets: Array) -> Array:
        """For each row, the 95% interval of its probability of the label at its place in `targets`.

        It is NaN for a row with no value, and for a model without `intervals`.
        """
        network, ends = self.network, np.full((len(values), 2), np.nan)
        if not (self.intervals and isinstance(network, Regression)):
            return ends
        places = torch.tensor(self.study.positions(self.counts))
        log_prior = torch.tensor(list(self.counts.values())).log().to(network.centre)
        for start in range(0, len(values), CHUNK_ROWS // 4):
            rows = slice(start, start + CHUNK_ROWS // 4)
            vectors = encoder_of(self.study).encode(values[rows], network.centre.device)
            logits = network.logits(vectors, log_prior).cpu()
            own = torch.tensor(targets[rows]) == places[:, None]
            odds = logits.where(own, -math.inf).logsumexp(1) - logits.where(~own, -math.inf).logsumexp(1)
            half = stdtrit(len(odds) // 2, 0.975) * odds.std(0, correction=0)  # Draws come in pairs.
            ends[rows] = (odds.mean(0) + torch.stack([-half, half])).sigmoid().T
        ends[np.isnan(values).all(1)] = np.nan
        return ends

    def predict_vectors(self, vectors: Tensor) -> Prediction:
        return self._prediction(self._by_stratum(vectors))

    def _prediction(self, weights: Array) -> Prediction:
        """From a row for each record, in proportion to its probability of each label that has arrived."""
        study, found = self.study, np.zeros((len(weights), len(self.study.labels)))
        found[:, study.positions(self.counts)] = weights
        threshold = next(iter((study.cutoff or {}).values()), None)
        return Prediction(study.labels, found / found.sum(1, keepdims=True), study.outcome, threshold)

    def _by_stratum(self, vectors: Tensor) -> Array:
        device = self.network.centre.device
        log_prior = torch.tensor(list(self.counts.values()), dtype=torch.float32, device=device).log()
        parts = [self.network.probabilities(part.to(device), log_prior) for part in vectors.split(CHUNK_ROWS)]
        return torch.cat(parts).cpu().double().numpy()

    def to_bytes(self) -> bytes:
        shape, arrays = self.network.state()
        if attachment := self.study.encoder.attachment():
            arrays["attachment"] = np.frombuffer(attachment, np.uint8)
        header = _Header(
            **dict(shape),
            study=self.study,
            counts=self.counts,
            private=self.private,
            releases=tuple((*key, sha256) for key, sha256 in sorted(self.releases.items())),
            log_odds=self.log_odds,
            half_life=self.half_life,
            probe=self.probe,
            intervals=self.intervals,
            followed=self.followed,
        )
        return files.pack("model", MODEL_FORMAT, self.study.digest, header.model_dump(mode="json"), arrays)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), self.to_bytes())


def _between(ends: Array, logs: Array, at: float | None) -> tuple[Array, float]:
    """Each draw's log cumulative hazard at a time, from those at the `ends`; and the deviation of that guess.

    It follows a Weibull curve between two ends, and before the first the curve through the first three.
    """
    places, mean = np.log(ends), logs.mean(0)
    shape = np.clip((mean[2] - mean[0]) / (places[2] - places[0]), 0.2, 3)
    place, rises = math.log(at or ends[-1]), np.diff(mean)
    if (before := place - places[0]) < 0:
        return logs[:, 0] + shape * before, -SHAPE_DOUBT * max(shape, 1) * before
    position = float(np.interp(place, places, np.arange(PERIODS)))
    part = position - (start := min(int(position), PERIODS - 2))
    return logs[:, start : start + 2] @ [1 - part, part], SHAPE_DOUBT * rises[start] * min(part, 1 - part)


def evened(model: Model, probabilities: Array) -> Array:
    """The probabilities that the model would give if the labels that it has met were equally common."""
    ratios = probabilities / [model.counts.get(label, 1) for label in model.study.labels]
    even: Array = ratios / ratios.sum(1, keepdims=True)
    return even


def load_model(path: str | os.PathLike[str], device: str = "cpu") -> Model:
    """Opens a model file, or the one in a run's folder. Raises InputError if it is damaged or foreign."""
    file = Path(path) / MODEL_FILE if Path(path).is_dir() else Path(path)
    return parse_model(read_limited(file, MAX_BYTES), str(file), pick_device(device))


def parse_model(data: bytes, source: str, device: torch.device = CPU) -> Model:
    contents = files.unpack(data, "model", MODEL_FORMAT, source)
    header = validated(_Header, contents.header, source)
    study, sizes = header.study, header.sizes
    if "attachment" in contents.arrays:
        attach(contents.arrays.pop("attachment").tobytes())
    try:
        family, known = family_of(study), set(header.counts) <= set(study.labels)
        outputs = PERIODS if isinstance(family, Times) else family.outputs
        ends = (encoder_of(study).dimension, outputs if study.data.outcome else len(header.counts))
        known &= header.kind == Regression.kind or not study.data.outcome
        if contents.digest != study.digest or (sizes[0], sizes[-1]) != ends or not known:
            raise ValueError("it does not agree with the study that it names")
        if sum(a * b for a, b in pairwise(sizes)) > len(data):
            raise ValueError("it is too short for the network that it describes")
        if header.kind not in CLASSIFIERS:
            raise ValueError("its classifier is of no known kind")
        network = CLASSIFIERS[header.kind].blank(header)
        shapes = {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
        files.check_arrays(contents.arrays, shapes, 1e12)
    except ValueError as error:
        raise InputError(f"{source}: cannot be used: {error}. Get a fresh copy.") from None
    network.load_state_dict({name: torch.from_numpy(array) for name, array in contents.arrays.items()})
    releases = {(site, number): sha256 for site, number, sha256 in header.releases}
    extras = header.log_odds, header.half_life, header.probe, header.intervals, header.followed
    return Model(study, network.to(device), dict(header.counts), header.private, releases, *extras)
