"""What the generators replay, decoded. It comes from the releases alone, so it is as private as they are."""

import base64
import io
from dataclasses import dataclass, field

import numpy as np
import torch
from PIL import Image

from dpvger.base.files import Array
from dpvger.encoders.choice import encoder_of
from dpvger.estimate.pool import Replay
from dpvger.studies.schema import Column
from server.report.charts import MOST_LINES, Axis, Chart, Line

PICTURES = 8
PICTURE_SIDE = 96
MOST_PICTURED = 40
ROWS = 2000
HISTOGRAM_BINS = 16


@dataclass(frozen=True)
class Replayed:
    """Of the commonest `labels`: strips of pictures as base64 PNG, or the distributions of columns.

    `categories` holds, by column and category, each label's share of rows.
    """

    labels: list[str]
    omitted: int
    pictures: dict[str, str] = field(default_factory=dict)
    numbers: list[Chart] = field(default_factory=list)
    categories: dict[str, dict[str, list[float]]] = field(default_factory=dict)


def replayed(replay: Replay) -> Replayed | None:
    """None if nothing has been released, or the encoder cannot be undone."""
    encoder, columns = encoder_of(replay.study), replay.study.data.columns
    if not replay.labels or encoder.decode(torch.zeros(1, encoder.dimension)) is None:
        return None
    counts = replay.counts
    commonest = sorted(counts, key=lambda label: -counts[label])[: MOST_LINES if columns else MOST_PICTURED]
    labels, omitted = [label for label in counts if label in commonest], len(counts) - len(commonest)
    strata = np.flatnonzero(np.isin(replay.labels, labels)).repeat(ROWS if columns else PICTURES)
    values = replay.values(strata, np.random.default_rng(0), 0)
    rows = dict(zip(labels, np.split(values, len(labels)), strict=True))
    if not columns:
        return Replayed(labels, omitted, {name: _strip(own) for name, own in rows.items()})
    result = Replayed(labels, omitted)
    for index, (name, column) in enumerate(columns.items()):
        cells = {label: own[:, index] for label, own in rows.items()}
        if column.categories:
            result.categories[name] = {
                category: [float(np.mean(own == position)) for own in cells.values()]
                for position, category in enumerate(column.categories)
            }
        else:
            result.numbers.append(_histogram(name, column, cells))
    return result


def _strip(images: Array) -> str:
    strip = Image.fromarray(np.hstack(list(images if images.shape[3] == 3 else images[..., 0])))
    strip.thumbnail((PICTURE_SIDE * len(images), PICTURE_SIDE))
    file = io.BytesIO()
    strip.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def _histogram(name: str, column: Column, cells: dict[str, Array]) -> Chart:
    assert column.min is not None
    assert column.max is not None
    spaced, axis = (np.geomspace, Axis.ratios) if column.scale else (np.linspace, Axis.over)
    edges = spaced(column.min, column.max, (column.bins or HISTOGRAM_BINS) + 1)
    lines = []
    for label, own in cells.items():
        shares = np.histogram(own.astype(float).clip(column.min, column.max), edges)[0] / len(own)
        lines.append(Line(label, edges.repeat(2)[1:-1].tolist(), shares.repeat(2).tolist(), label=label))
    highest = max(0.05, *(max(line.ys) for line in lines))
    return Chart(name, axis("", column.min, column.max), Axis.over("Rows", 0, highest, "%"), lines)
