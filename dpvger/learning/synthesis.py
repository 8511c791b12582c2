"""Synthetic records from the releases alone. That is post-processing, and costs no budget."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from dpvger.base.devices import CPU
from dpvger.base.files import Array
from dpvger.data import limits
from dpvger.encoders.choice import encoder_of
from dpvger.errors import InputError
from dpvger.learning.regression import regression_of
from dpvger.learning.replay import Replay
from dpvger.studies.records import Records
from dpvger.studies.schema import Column
from dpvger.studies.study import Study

if TYPE_CHECKING:
    from pandas import DataFrame

CHUNK_ROWS = 4096
DIGITS = 4  # Of a number, counted from the first digit of its column's range or, on a log scale, least value.


def synthetic_records(replay: Replay, rows: int, seed: int = 0) -> Records:
    """In random order, with each label as common as its noisy count says.

    A table's rows are drawn from its cohort, and then their labels from the cohort's regression.
    """
    study, encoder = replay.study, encoder_of(replay.study)
    sample = encoder.decode(torch.zeros(1, encoder.dimension))
    if sample is None:
        raise InputError(
            f"{study.name}: its encoder, {study.encoder.kind}, cannot be undone, so it gives no synthetic "
            "records. For images, run a study with `encoder: dct` or `pixels`."
        )
    if not 1 <= rows <= (most := min(limits.MAX_ROWS, limits.MAX_RECORD_BYTES // sample.nbytes)):
        raise InputError(f"rows: is {rows:,}. Ask for 1 to {most:,}, and use another seed for more.")
    random, counts = np.random.default_rng(seed), np.array(list(replay.counts.values()))
    drawn = random.permutation((counts.cumsum() / counts.sum()).searchsorted((np.arange(rows) + 0.5) / rows))
    values = np.empty((rows, *sample.shape[1:]), sample.dtype)
    if pool := replay.cohort_pool:
        for label, population in enumerate(pool.cohort().populations):
            values[drawn == label] = population.values(int((drawn == label).sum()), random)
        # Noise leaves each label with bumps of its own, which a flexible model would learn.
        regression, log_prior = regression_of(pool.cohort(), seed), torch.tensor(counts).float().log()
        for start in range(0, rows, CHUNK_ROWS):
            part = slice(start, start + CHUNK_ROWS)
            totals = regression.probabilities(encoder.encode(values[part], CPU), log_prior).numpy().cumsum(1)
            drawn[part] = (totals[:, :-1] < random.random((len(totals), 1))).sum(1)
    else:
        draw, seeded, step = (
            replay.sampler(CPU),
            torch.Generator().manual_seed(seed),
            CHUNK_ROWS // len(counts),
        )
        places = [np.flatnonzero(drawn == label) for label in range(len(counts))]
        for start in range(0, max(map(len, places)), step):
            for own, vectors in zip(places, draw(step, seeded)[0].split(step), strict=True):
                if len(chosen := own[start : start + step]):
                    values[chosen] = encoder.decode(vectors[: len(chosen)])
    return Records(values, np.array([study.labels.index(label) for label in replay.labels])[drawn])


def as_frame(study: Study, records: Records) -> "DataFrame":
    """Categories and labels are spelt as the study reads them: a group of values by the first of them."""
    import pandas as pd

    schema = study.data
    labels = _cells(Column(values=schema.labels), records.labels)
    if schema.image:
        images = records.values[..., 0] if schema.image.channels == 1 else records.values
        return pd.DataFrame({"image": list(images), "label": labels})
    pairs = zip(schema.columns.items(), records.values.T, strict=True)
    cells = {name: _cells(column, values) for (name, column), values in pairs}
    name = schema.label or "label"
    while name in cells:
        name += "_"
    return pd.DataFrame({**cells, name: labels})


def _cells(column: Column, values: Array) -> Any:
    import pandas as pd

    if column.values:
        names = [(*column.values.get(name, ()), name)[0] for name in column.categories]
        return pd.Categorical.from_codes(np.nan_to_num(values, nan=-1).astype(int), pd.Index(names))
    assert column.min is not None
    assert column.max is not None
    first = int(np.floor(np.log10(column.min if column.scale else column.max - column.min)))
    numbers = (
        values.astype(float).round(0 if column.integer else DIGITS - 1 - first).clip(column.min, column.max)
    )
    return pd.array(numbers, "Int64") if column.integer else numbers + 0.0
