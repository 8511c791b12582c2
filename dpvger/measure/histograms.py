"""Exact histograms of a model's scores on a batch. Whatever the model does, one record moves them little.

A matrix product may round a row differently when the batch has another size, or the row another place in it.
A hostile model could blow that up, so that one added record moved many others to new bins. Here every product
has one shape, and a record's place in it follows from its own values.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch

from dpvger.base.devices import bounded_time, full_precision
from dpvger.base.files import Array
from dpvger.encoders.base import CHUNK_VALUES
from dpvger.encoders.choice import encoder_of
from dpvger.measure.job import HeldModel
from dpvger.models.families import Numbers
from dpvger.models.model import Model, evened, parse_model
from dpvger.studies.evaluation import (
    MOMENT_WEIGHTS,
    OTHER,
    OWN,
    PERIOD_ENDS,
    RIGHT,
    WRONG,
    Binning,
    Evaluation,
)
from dpvger.studies.records import Records
from dpvger.studies.schema import Survival
from dpvger.studies.study import Study

PLACES = 256
Part = tuple[Array | int, Array | int, Array | float]
"""For each record, a cell's row and bin, and what it adds there."""


def histograms(
    study: Study, evaluation: Evaluation, held: HeldModel, records: Records, device: torch.device
) -> Array:
    """For each of the study's labels, cells of `evaluation.shape`; empty if the model does not load.

    A record moves each histogram of its own label by a length of at most 1, in a way that follows from the
    model and the record alone. That of a class adds 1 to one cell.
    """
    binning = held.binning
    cells = np.zeros((len(study.labels), *evaluation.shape(study.data, binning.labels)))
    records = records.take((records.labels >= 0) & (records.labels < binning.labels))
    if (model := _loaded(held)) is None or not len(records):
        return cells
    keys = _keys(records.values)
    with full_precision(device):
        chances = _probabilities(model, records.values, keys, device)
    scored = np.isfinite(chances).all(1)
    parts: Iterable[Part]
    if not study.data.outcome:
        parts = (
            (*each, 1.0) for each in _bins(model, chances, records.labels, keys, binning, evaluation.bins)
        )
    else:
        assert records.outcomes is not None
        parts = _outcome_parts(study, chances[:, 0], records.outcomes, binning, evaluation.bins)
    for part in parts:
        for group in _groups(study, evaluation, records.values):
            kept = scored & (group >= 0)
            *places, amounts = (each[kept] for each in np.broadcast_arrays(records.labels, group, *part))
            np.add.at(cells, tuple(places), amounts)
    return cells


def _loaded(held: HeldModel) -> Model | None:
    """All that a model can make fail fails here, before it sees a record: later calls have these shapes."""
    try:
        model = parse_model(held.data, "the model")
        with bounded_time():
            _predicted(model, torch.zeros(PLACES, encoder_of(model.study).dimension))
    except Exception as error:
        if isinstance(error, MemoryError) or (type(error) is RuntimeError and "allocate" in str(error)):
            raise  # A lack of memory may follow from the batch, so the fit is redone unseen.
        return None
    return model


def _predicted(model: Model, vectors: torch.Tensor) -> Array:
    """A column for each label's probability, or one for a risk or a number."""
    if model.study.data.outcome:
        return model.forecast_vectors(vectors).value[:, None]
    return model.predict_vectors(vectors).probabilities


def _keys(values: Array) -> Array:
    """Two words of each record's hash. One 16-bit image makes a whole batch 16-bit, which must not show."""
    rows = (row * np.uint16(257) if row.dtype == np.uint8 else row for row in values)
    digests = b"".join(hashlib.sha256(row.tobytes()).digest()[:16] for row in rows)
    return np.frombuffer(digests, "<u8").reshape(-1, 2)


def _probabilities(model: Model, values: Array, keys: Array, device: torch.device) -> Array:
    """What `model.predict_values` gives, up to rounding. Equal records are scored once."""
    _, first, back = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    encoder, places = encoder_of(model.study), min(max(CHUNK_VALUES // values[0].size, 1), PLACES)
    vectors = _in_places(lambda rows: encoder.encode(rows, device).cpu().numpy(), values, first, keys, places)
    with bounded_time():
        chances = _in_places(lambda rows: _predicted(model, torch.tensor(rows)), vectors, first, keys, PLACES)
    chances, data = chances[first[back]], model.study.data
    if data.columns and not data.outcome and (blank := np.isnan(values).all(1)).any():
        counts = np.array([model.counts.get(label, 0) for label in model.study.labels])
        chances[blank] = counts / counts.sum()
    return chances


def _in_places(
    function: Callable[[Array], Array], rows: Array, wanted: Array, keys: Array, size: int
) -> Array:
    """`function` of the `wanted` rows, in calls of `size` rows. A row's key gives its place in a call."""
    places = (keys[:, 0] % np.uint64(size)).astype(int)
    wanted = wanted[np.argsort(places[wanted])]
    calls = np.arange(len(wanted)) - np.searchsorted(places[wanted], places[wanted])
    found = None
    for some in np.split(wanted[np.argsort(calls)], np.bincount(calls).cumsum()[:-1]):
        padded = np.zeros((size, *rows.shape[1:]), rows.dtype)
        padded[places[some]] = rows[some]
        answers = function(padded)
        found = np.zeros((len(rows), answers.shape[1]), answers.dtype) if found is None else found
        found[some] = answers[places[some]]
    assert found is not None
    return found


def _bins(
    model: Model, chances: Array, truth: Array, keys: Array, binning: Binning, bins: int
) -> Iterator[tuple[Array, Array]]:
    """For each histogram, each record's row and bin."""
    edges, each, row = binning.edges(bins), np.arange(len(truth)), np.zeros(len(truth), int)
    if binning.labels == 2:
        yield row, np.searchsorted(edges, chances[:, 1])
        return
    known, even = (
        np.array([model.study.labels.index(label) for label in binning.known]),
        evened(model, chances),
    )
    rivals = known[(keys[:, 1] % np.uint64(len(known) - 1)).astype(int)]
    rivals[rivals == truth] = known[-1]
    yield row + OWN, np.searchsorted(edges, even[each, truth])
    yield row + OTHER, np.searchsorted(edges, even[each, rivals])
    confidence = np.searchsorted(binning.confidence_edges(bins)[1:-1], chances.max(1))
    yield np.where(chances.argmax(1) == truth, RIGHT, WRONG), confidence


def _outcome_parts(
    study: Study, given: Array, outcomes: Array, binning: Binning, bins: int
) -> Iterator[Part]:
    """For a number, see `Binning.limits`. For a time, a life table for each bin of the `given` risk.

    One who is censored within a period is divided between its two ends, which keeps the time at risk.
    """
    given, outcomes = np.nan_to_num(given), np.nan_to_num(outcomes.astype(float))
    if isinstance(outcome := study.data.outcome, Survival):
        place = np.interp(outcomes[:, 0] / outcome.horizon, PERIOD_ENDS, range(len(PERIOD_ENDS)))
        period, event = (np.ceil(place).astype(int) - 1).clip(0), outcomes[:, 1] == 1
        lasted, risk = np.where(event, 0, place - period), np.searchsorted(binning.edges(bins), given)
        yield 2 * period + event, risk, 1 - lasted
        yield 2 * period + 2, risk, lasted
    elif outcome:
        truth, predicted = map(Numbers(outcome).position, (outcomes[:, 0], given))
        gap, square, limits = (
            truth - np.clip(binning.centre, 0, 1),
            (truth - predicted) ** 2,
            binning.limits(),
        )
        for column, left in enumerate((np.ones(len(gap)), gap, gap**2 - square, square)):
            for row, limit in enumerate(limits[:, column]):
                yield row, column, MOMENT_WEIGHTS[row, column] * (left / limit).clip(-1, 1)
                left = left - left.clip(-limit, limit)


def _groups(study: Study, evaluation: Evaluation, values: Array) -> Iterator[Array]:
    """For all records and then for each column of subgroups, each record's group; -1 where it has none."""
    yield np.zeros(len(values), int)
    start = 1
    for name, cuts in evaluation.subgroups.items():
        cells = values[:, list(study.data.columns).index(name)]
        size = len(cuts) + 1 if cuts else len(study.data.columns[name].categories)
        found = np.searchsorted(np.array(cuts, cells.dtype), cells, "right") if cuts else cells
        yield np.where(~np.isnan(cells) & (found >= 0) & (found < size), start + found, -1).astype(int)
        start += size
