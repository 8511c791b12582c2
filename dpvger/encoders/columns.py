"""The encoders for rows of a table. `table` and `curves` are two choices of a basis for each column."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from dpvger.base.files import Array
from dpvger.encoders.base import Encoder
from dpvger.studies.encoder_settings import VectorsSettings
from dpvger.studies.schema import Column
from dpvger.studies.study import Study

# Stored releases rest on these.
SLOPE = 2.0
WAVES = (0.3, 0.4, 0.25)  # Of cos(k pi u). Falling weights make fine detail cost little of the norm.
CATEGORY = 0.7
MISSING = 0.7
LINE_RANGE = 6  # A number's one term under `table` changes by so much from bound to bound.
POINTS = 49
SKEWED = 0.25  # The usual position of a number whose bounds start at about zero, as a count's or a dose's do.
USUAL_SPREAD = 0.15  # Of a number's position between its bounds.


class Term(IntEnum):
    """What an entry of a vector is: a number's first, its others, a category's, or the mark of no value."""

    TREND, BEND, LEVEL, FLAG = range(4)


@dataclass(frozen=True)
class Block(ABC):
    """One column's part of a vector: the entries `span`. A subclass is a basis.

    A cell is a number, or a category's position, or NaN for missing. The basis gives 0 for a missing one.

    Attributes:
        flagged: Whether a last entry, after those of the basis, marks a missing value.
        rising: Whether the first entry rises with the column's number.
    """

    column: Column
    span: slice
    flagged: ClassVar[bool] = False
    rising: ClassVar[bool] = False

    @staticmethod
    def width(column: Column) -> int:
        """How many entries the column takes in this basis."""
        return len(column.categories) or column.bins or 1

    @property
    def terms(self) -> list[Term]:
        """The meaning of each entry."""
        size = self.span.stop - self.span.start - self.flagged
        own = [Term.LEVEL] * size if self.column.categories else [Term.TREND] + [Term.BEND] * (size - 1)
        return own + [Term.FLAG] * self.flagged

    def encode(self, cells: Tensor) -> Tensor:
        """A row of entries for each cell."""
        missing = cells[:, None].isnan()
        terms = torch.where(missing, 0, self._basis(cells[:, None]))
        return torch.cat([terms, missing.to(cells) * MISSING], 1) if self.flagged else terms

    @abstractmethod
    def _basis(self, cells: Tensor) -> Tensor: ...

    def decode(self, entries: Tensor) -> Tensor:
        """The nearest cell to each row."""
        cells = self.cells().to(entries)
        return cells[torch.cdist(entries, self.encode(cells)).argmin(1)]

    def position(self, cells: Tensor) -> Tensor:
        """Where numbers lie between the bounds, from 0 to 1, on the column's scale."""
        low, high = self._bounds()
        values = cells.double().clamp(self.column.min, self.column.max)
        return (((values.log() if self.column.scale else values) - low) / (high - low)).to(cells)

    def cells(self) -> Tensor:
        """In float64: every category, or evenly placed numbers from bound to bound, and then NaN.

        An `integer` column's are rounded, and so may repeat.
        """
        size = len(self.column.categories)
        cells = torch.arange(size).double() if size else self.number(_positions())
        return torch.cat([cells, cells.new_full((1,), math.nan)])

    def number(self, positions: Tensor) -> Tensor:
        """Undoes `position`."""
        low, high = self._bounds()
        values = low + positions * (high - low)
        values = (values.exp() if self.column.scale else values).clamp(self.column.min, self.column.max)
        return values.round() if self.column.integer else values

    def usual(self, spread: float = USUAL_SPREAD) -> Tensor:
        """Shares of a number's `cells`, short of NaN, in a bell about `typical` or a guess at it."""
        typical, (low, high) = self.column.typical, self._bounds()
        guess = SKEWED if not self.column.scale and 0 <= low <= high / 20 else 0.5
        middle = guess if typical is None else self.position(torch.tensor(typical, dtype=torch.float64))
        return (-(((_positions() - middle) / spread) ** 2) / 2).softmax(0)

    def _bounds(self) -> tuple[float, float]:
        low, high = self.column.bounds
        return (math.log(low), math.log(high)) if self.column.scale else (low, high)


def _positions() -> Tensor:
    return torch.linspace(0, 1, POINTS, dtype=torch.float64)


def _one_hot(column: Column, cells: Tensor) -> Tensor:
    return (cells == torch.arange(len(column.categories), device=cells.device)).to(cells)


class Line(Block):
    """A number less its typical value, in sixths of its range."""

    rising = True

    def _basis(self, cells: Tensor) -> Tensor:
        low, high = self._bounds()
        return ((cells.clamp(low, high) - self._centre()) * LINE_RANGE / (high - low)).nan_to_num(0.0)

    def decode(self, entries: Tensor) -> Tensor:
        low, high = self._bounds()
        return (entries[:, 0] * (high - low) / LINE_RANGE + self._centre()).clamp(low, high)

    def _centre(self) -> float:
        return sum(self._bounds()) / 2 if self.column.typical is None else self.column.typical


class Hats(Block):
    """A number is shared between the two bins whose middles are nearest, so its effect has no jumps."""

    def _basis(self, cells: Tensor) -> Tensor:
        (low, high), bins = self._bounds(), self.width(self.column)
        position = ((cells - low) * bins / (high - low) - 0.5).clamp(0, bins - 1)
        shares = (1 - (position - torch.arange(bins, device=cells.device)).abs()).relu()
        return (shares - 1 / bins).nan_to_num(0.0)

    def decode(self, entries: Tensor) -> Tensor:
        low, high = self._bounds()
        return low + (entries.argmax(1) + 0.5) * (high - low) / self.width(self.column)


class OneHot(Block):
    """A category as a centred one-hot."""

    def _basis(self, cells: Tensor) -> Tensor:
        hot = _one_hot(self.column, cells)
        return hot if hot.shape[1] == 1 else hot - hot.mean(1, keepdim=True)

    def decode(self, entries: Tensor) -> Tensor:
        return entries.argmax(1).float()


class _Flagged(Block):
    flagged = True

    @staticmethod
    def width(column: Column) -> int:
        return column.terms


class Contrasts(_Flagged):
    """A category as a centred and shortened one-hot. Two categories need one entry."""

    def _basis(self, cells: Tensor) -> Tensor:
        if (size := len(self.column.categories)) == 2:
            return (cells - 0.5) * (CATEGORY * math.sqrt(2))
        return (_one_hot(self.column, cells) - 1 / size) * CATEGORY


class Cosines(_Flagged):
    """A smooth curve of a number's position, shifted so that usual values lie near zero."""

    rising = True

    def _basis(self, cells: Tensor) -> Tensor:
        return self._curve(self.position(cells)) - self._origin.to(cells)

    @cached_property
    def _origin(self) -> Tensor:
        return self.usual() @ self._curve(_positions()[:, None])

    def _curve(self, positions: Tensor) -> Tensor:
        """The first term keeps a slope at the bounds, where a skewed column has most of its values."""
        orders = range(1, self.span.stop - self.span.start)
        weights = [WAVES[k - 1] if k <= len(WAVES) else WAVES[-1] * len(WAVES) / k for k in orders]
        waves = (positions * positions.new_tensor(orders) * math.pi).cos() * positions.new_tensor(weights)
        return torch.cat([SLOPE * positions - waves[:, :1], waves[:, 1:]], 1)


class ColumnEncoder(Encoder):
    """Each column by itself, side by side. `blocks` has them by name, in the study's order."""

    def __init__(self, study: Study) -> None:
        self.blocks: dict[str, Block] = {}
        self.dimension = 0
        for name, column in study.data.columns.items():
            basis, start = self._basis_of(column), self.dimension
            self.dimension += basis.width(column)
            self.blocks[name] = basis(column, slice(start, self.dimension))
        self.bound = self._usual_length(list(study.data.columns.values()))

    @abstractmethod
    def _basis_of(self, column: Column) -> type[Block]: ...

    @abstractmethod
    def _usual_length(self, columns: list[Column]) -> float: ...

    def _encode(self, chunk: Tensor) -> Tensor:
        pairs = zip(self.blocks.values(), chunk.T, strict=True)
        return torch.cat([block.encode(cells) for block, cells in pairs], 1)

    def decode(self, vectors: Tensor) -> Array:
        return torch.stack([it.decode(vectors[:, it.span]) for it in self.blocks.values()], 1).cpu().numpy()


class Table(ColumnEncoder):
    """Straight lines, or bins. A missing value looks like a typical one."""

    def _basis_of(self, column: Column) -> type[Block]:
        return OneHot if column.categories else Hats if column.bins else Line

    def _usual_length(self, columns: list[Column]) -> float:
        """A little over the length of a row whose numbers are each a sixth of their range from typical."""
        return 1.15 * math.sqrt(sum(1 - 1 / Block.width(column) or 1 for column in columns))


class Curves(ColumnEncoder):
    """An additive model's basis expansion, with a mark for each missing value."""

    def _basis_of(self, column: Column) -> type[Block]:
        return Contrasts if column.categories else Cosines

    def _usual_length(self, columns: list[Column]) -> float:
        """About the median length of a row. The server undoes what clipping to it does."""
        squares = 0.0  # Not by `sum`, whose rounding differs between versions of Python.
        for size in (len(column.categories) for column in columns):
            squares += 0.9 * CATEGORY**2 * (1 - 1 / max(size, 2)) if size else 0.45
        return math.sqrt(squares)


class Vectors(Encoder):
    """Features that users computed: 0 for a missing value, and scaled down to the bound if longer."""

    def __init__(self, study: Study) -> None:
        assert isinstance(study.encoder, VectorsSettings)
        self.dimension, self.bound = study.encoder.length, study.encoder.bound

    def _encode(self, chunk: Tensor) -> Tensor:
        rows = chunk.nan_to_num(0.0).double()
        lengths: Tensor = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
        return (rows * (self.bound / lengths.clamp(min=self.bound))).float()

    def decode(self, vectors: Tensor) -> Array:
        return vectors.cpu().numpy()
