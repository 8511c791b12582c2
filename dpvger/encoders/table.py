"""The encoder for rows of a table."""

import math

import torch
from torch import Tensor

from dpvger.base.files import Array
from dpvger.encoders.base import Encoder
from dpvger.studies.schema import Column
from dpvger.studies.study import Study


class Table(Encoder):
    """Numbers scaled by their public bounds, categories and bins as centred one-hots, missing values as 0."""

    def __init__(self, study: Study) -> None:
        self._columns = list(study.data.columns.values())
        self._widths = [len(column.categories) or column.bins or 1 for column in self._columns]
        self.dimension = sum(self._widths)
        # A little over the length of a row whose numbers are each a sixth of their range from typical.
        self.bound = 1.15 * math.sqrt(sum(1 - 1 / width or 1 for width in self._widths))

    def _encode(self, chunk: Tensor) -> Tensor:
        parts = [
            (_category if column.categories else _binned if column.bins else _number)(column, cells[:, None])
            for column, cells in zip(self._columns, chunk.T, strict=True)
        ]
        return torch.cat(parts, 1)

    def decode(self, vectors: Tensor) -> Array:
        cells = []
        for column, part in zip(self._columns, vectors.split(self._widths, 1), strict=True):
            if column.categories:
                cells.append(part.argmax(1).float())
            elif column.bins:
                low, high, _ = _bounds(column)
                cells.append(low + (part.argmax(1) + 0.5) * (high - low) / column.bins)
            else:
                low, high, centre = _bounds(column)
                cells.append((part[:, 0] * (high - low) / 6 + centre).clamp(low, high))
        return torch.stack(cells, 1).cpu().numpy()


def _bounds(column: Column) -> tuple[float, float, float]:
    assert column.min is not None
    assert column.max is not None
    return column.min, column.max, (column.min + column.max) / 2 if column.typical is None else column.typical


def _number(column: Column, cells: Tensor) -> Tensor:
    low, high, centre = _bounds(column)
    return ((cells.clamp(low, high) - centre) * 6 / (high - low)).nan_to_num(0.0)


def _binned(column: Column, cells: Tensor) -> Tensor:
    """A value is shared between the two bins whose middles are nearest, so its effect has no jumps."""
    assert column.bins is not None
    low, high, _ = _bounds(column)
    position = ((cells - low) * column.bins / (high - low) - 0.5).clamp(0, column.bins - 1)
    shares = (1 - (position - torch.arange(column.bins, device=cells.device)).abs()).relu()
    return (shares - 1 / column.bins).nan_to_num(0.0)


def _category(column: Column, cells: Tensor) -> Tensor:
    size = len(column.categories)
    hot = (cells == torch.arange(size, device=cells.device)).float()
    return hot if size == 1 else hot - hot.mean(1, keepdim=True)
