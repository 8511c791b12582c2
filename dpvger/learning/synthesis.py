"""Synthetic records, from the releases alone and so at no cost in budget, as files that their study reads."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image

from dpvger.base.disk import write_atomically
from dpvger.base.files import Array
from dpvger.data import limits
from dpvger.data.cells import choosing
from dpvger.data.images import folders
from dpvger.encoders.choice import encoder_of
from dpvger.encoders.grid import Grid, grids_of
from dpvger.errors import InputError
from dpvger.estimate.pool import Replay
from dpvger.models.model import Model
from dpvger.studies.records import Records
from dpvger.studies.schema import Column, Number, Schema, Survival
from dpvger.studies.spelling import inert, name_key
from dpvger.studies.study import Study

if TYPE_CHECKING:
    from pandas import DataFrame

FIRST_DAY = "2000-01-01"  # Releases hold no dates.
DIGITS = 4  # Of a number, counted from the first digit of its column's spread or, on a log scale, its `min`.


def synthetic_records(replay: Replay, rows: int, seed: int = 0, model: Model | None = None) -> Records:
    """In random order, with each label as common as its noisy count says.

    A table's rows are drawn from its cohort, and then their outcomes from the cohort's regression. A `model`
    that holds that regression saves fitting it again.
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
    values = replay.values(drawn, random, seed)
    if replay.cohort and study.data.outcome:
        return Records(values, drawn, outcomes=replay.cohort.outcomes(values, random))
    chances, targets = None, study.positions(replay.labels)
    if model and model.intervals and (model.releases, model.half_life) == (replay.releases, replay.half_life):
        chances = model.predict_values(values).probabilities[:, targets]
    elif replay.cohort:
        chances = replay.cohort.chances(values)
    if chances is not None:  # Noise leaves each label with bumps of its own, which a model would learn.
        drawn = (chances.cumsum(1)[:, :-1] < random.random((rows, 1))).sum(1)
    return Records(values, targets[drawn])


def as_frame(study: Study, records: Records) -> "DataFrame":
    """Categories and labels are spelt as the study reads them: a group of values by the first of them."""
    import pandas as pd

    schema = study.data
    labels = _cells(Grid(Column(values=schema.labels)), records.labels)
    if schema.image:
        images = records.values[..., 0] if schema.image.channels == 1 else records.values
        return pd.DataFrame({"image": list(images), "label": labels})
    pairs = zip(schema.columns, grids_of(schema), records.values.T, strict=True)
    cells = {name: _cells(grid, values) for name, grid, values in pairs}
    if schema.outcome and records.outcomes is not None:
        return pd.DataFrame(cells | _outcome_cells(schema.outcome, schema, records.outcomes))
    name = schema.label or "label"
    while name in cells:
        name += "_"
    return pd.DataFrame({**cells, name: labels})


def _outcome_cells(outcome: Survival | Number, schema: Schema, outcomes: Array) -> dict[str, Any]:
    if isinstance(outcome, Number):
        return {outcome.column: _cells(Grid(outcome.measure, schema.missing), outcomes[:, 0])}
    events = outcomes[:, 1].astype(int)
    if outcome.codes:
        named = {name: texts[::-1] for name, texts in outcome.events.items()}
        events = _cells(Grid(Column(values=named)), events)
    times = outcomes[:, 0].astype(float).round(DIGITS + 1 - int(np.floor(np.log10(outcome.horizon))))
    times = np.where(outcomes[:, 0] < np.float32(outcome.horizon), times, outcome.horizon)
    if outcome.time:
        return {outcome.time: times, outcome.event: events}
    days = np.minimum(np.ceil(times), np.where(outcomes[:, 1], np.floor(outcome.horizon), np.inf))
    dates = (np.datetime64(FIRST_DAY) + days.astype(int)).astype(str)
    ends = dict.fromkeys(outcome.end, np.where(outcomes[:, 1], dates, "")) | {outcome.end[-1]: dates}
    return {outcome.start or "": FIRST_DAY, **ends, outcome.event: events}


def _cells(grid: Grid, values: Array) -> Any:
    import pandas as pd

    if (column := grid.column).values:
        names = [(*column.values.get(name, ()), name)[0] for name in column.categories]
        return pd.Categorical.from_codes(np.nan_to_num(values, nan=-1).astype(int), pd.Index(names))
    # Bounds may be far wider than the values, as those of `vectors` are.
    present = values[~np.isnan(values)].astype(float)
    spread = (np.ptp(present) or abs(present[0])) if len(present) else 0
    low, high = column.bounds
    size = low if column.scale else min(spread or np.inf, high - low)
    first = int(np.floor(np.log10(size)))
    places = 0 if column.integer else DIGITS - 1 - first
    numbers, own = values.astype(float).round(places).clip(low, high), grid.numbers[grid.cells(values)]
    numbers = np.where(own.astype(np.float32) == values, own, numbers)  # A cell's number is round already.
    allowed, coded = grid.numbers[:-1][grid.possible], grid.is_code(numbers)
    numbers[coded] = allowed[np.abs(numbers[coded, None] - allowed).argmin(1)]
    return pd.array(numbers, "Int64") if column.integer else numbers + 0.0


def check_target(study: Study, out: Path, force: bool) -> None:
    """Synthetic records look like real ones, so no file is taken to be an earlier output."""
    suffix, image = out.suffix.lower(), study.data.image
    if suffix not in (("", ".npz") if image else (".csv", ".txt")):
        wanted = "images. Name an .npz file or a new folder" if image else "a table. Name a .csv file"
        raise InputError(f"{out}: cannot hold {wanted} with --out.")
    if suffix and out.is_file():
        if out.stat().st_size and not force:
            raise InputError(f"{out}: exists. Choose another --out, or replace it with --force.")
    elif out.exists() and (suffix or not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out}: is in the way. Choose another --out.")


def write_records(study: Study, records: Records, out: Path) -> None:
    """A folder gets PNG files, and a table of their labels."""
    frame = as_frame(study, records)
    try:
        (out.parent if out.suffix else out).mkdir(parents=True, exist_ok=True)
        if not study.data.image:
            write_atomically(out.resolve(), _as_csv(_past_filters(frame, study.data), study.data))
        elif out.suffix:
            file, labels = io.BytesIO(), np.array(frame["label"], str)
            np.savez_compressed(file, images=np.stack(list(frame["image"])), labels=labels)
            write_atomically(out.resolve(), file.getvalue())
        else:
            frame.insert(0, folders.FILE, [f"{index:07d}.png" for index in range(len(frame))])
            for name, image in zip(frame[folders.FILE], frame.pop("image"), strict=True):
                Image.fromarray(image).save(out / name)
            write_atomically(out / folders.LABELS, _as_csv(frame, study.data))
    except OSError as error:
        raise InputError(f"{out}: cannot be written ({error.strerror}). Choose another --out.") from None


def _past_filters(frame: "DataFrame", schema: Schema) -> "DataFrame":
    """With a cell that passes, in each column that is only read to choose rows."""
    passing: dict[str, Any] = dict.fromkeys(choosing(schema), FIRST_DAY) | dict.fromkeys(
        schema.drop, "synthetic"
    )
    for name, kept in schema.keep.items():
        passing[name] = inert(kept.values[0]) if kept.values else kept.max if kept.min is None else kept.min
    written = set(map(name_key, frame.columns))
    return frame.assign(**{name: cell for name, cell in passing.items() if name_key(name) not in written})


def _as_csv(frame: "DataFrame", schema: Schema) -> bytes:
    """With the study's decimal mark. A byte-order mark overrules any `encoding` that it names."""
    for name in frame.select_dtypes("category"):
        frame[name] = frame[name].map(inert, na_action="ignore")
    mark, header = schema.decimal or ".", list(map(inert, frame.columns))
    text = frame.to_csv(index=False, header=header, sep=";" if mark == "," else ",", decimal=mark)
    return text.encode("utf-8-sig" if schema.encoding else "utf-8", "replace")
